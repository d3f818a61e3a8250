"""Subsample the weight matrices that a module's layers apply, for ``weight_change``."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sfda_lightning.callbacks.capture.hooks import get_named_layers
from sfda_lightning.callbacks.weights.adapter_detection import find_adapted_layers
from sfda_lightning.callbacks.weights.adapters import AdaptedLayer, use_probe_settings
from sfda_lightning.callbacks.weights.layer_weights import LayerWeight, list_layer_weights

_WEIGHT_ROWS, _WEIGHTS_PER_TENSOR = 16, 256


def subsample_stage_weights(
    module: nn.Module, stages: Sequence[Sequence[str]]
) -> list[dict[str, Tensor]]:
    """Return evenly spaced entries of each effective weight matrix, for each list of layer names.

    A merged matrix has the name and the entries that its base weight has without the adapter.
    """
    layers = get_named_layers(module)
    adapted_by_weight = {
        name: adapted for adapted in find_adapted_layers(module) for name in adapted.weights
    }

    def subsample_weights(layer_names: Sequence[str]) -> dict[str, Tensor]:
        sketches = {}
        for layer_name in layer_names:
            for name, weight in list_layer_weights(layers[layer_name], layer_name).items():
                adapted = adapted_by_weight.get(name)
                key = f"weights/{adapted.base_name if adapted else name}"
                if key in sketches or len(weight.shape) < 2:
                    continue
                rows = _read_merged_rows(adapted) if adapted else _read_rows(weight)
                entries = select_evenly_spaced(rows.flatten(), _WEIGHTS_PER_TENSOR)
                sketches[key] = entries.to("cpu", torch.float32, copy=True)
        return sketches

    return [subsample_weights(layer_names) for layer_names in stages]


def _read_rows(weight: LayerWeight) -> Tensor:
    return select_evenly_spaced(weight.read_value(), _WEIGHT_ROWS)


def _read_merged_rows(adapted: AdaptedLayer) -> Tensor:
    all_indices = torch.arange(adapted.base.shape[0], device=adapted.device)
    indices = select_evenly_spaced(all_indices, _WEIGHT_ROWS)
    with use_probe_settings(adapted.device):
        return adapted.compute_weight_rows(adapted.copy_module(), indices)


def select_evenly_spaced(values: Tensor, count: int) -> Tensor:
    # An odd stride visits every position of a kernel whose size is a power of two.
    return values[:: max(1, len(values) // count) | 1]
