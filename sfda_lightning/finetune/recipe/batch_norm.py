"""Recalibrate BatchNorm's statistics on new data without changing the network's function.

In training mode BatchNorm uses batch statistics, so on new data the pretrained features change
before the first step. Frozen statistics preserve the features, but allow only small learning
rates. Here the new statistics (μ', σ') replace the old (μ, σ), and the affine parameters
compensate for the difference:

    γ' = γ σ' / σ        β' = β + γ (μ' − μ) / σ
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from sfda_lightning.choices import BatchNormMode
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.compat import uses_sync_batch_norm

_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORM_TYPES = (*_BATCH_NORM_TYPES, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# A layer's inputs are accumulated until both counts are reached.
_MIN_VALUE_COUNT = 4096  # per channel and process
_MIN_BATCH_COUNT = 4
_MOMENTUM = 0.1  # torch's default; some models set TensorFlow's 0.99, or a very small value


def list_batch_norms(model: nn.Module) -> list[Any]:
    layers = [layer for layer in model.modules() if isinstance(layer, _BATCH_NORM_TYPES)]
    return [layer for layer in layers if layer.track_running_stats]


def list_trainable_batch_norms(model: nn.Module) -> list[Any]:
    return [
        layer for layer in list_batch_norms(model) if layer.affine and layer.weight.requires_grad
    ]


def compute_batch_norm_fraction(model: nn.Module) -> float:
    """Return the fraction of the normalization layers that are trainable BatchNorm."""
    norm_count = sum(isinstance(layer, _NORM_TYPES) for layer in model.modules())
    return len(list_trainable_batch_norms(model)) / max(1, norm_count)


def set_batch_norm_mode(model: nn.Module, mode: BatchNormMode) -> None:
    """Apply ``mode`` to the trainable layers. The others always have frozen statistics."""
    trainable_layers = set(list_trainable_batch_norms(model))
    for layer in list_batch_norms(model):
        layer.train(mode == "train" and layer in trainable_layers)
        layer.momentum = _MOMENTUM


def check_sync_batchnorm_is_supported(module: Any) -> None:
    """Torch's conversion to SyncBatchNorm drops the activation that timm fuses into the layer."""
    has_fused_activation = any(isinstance(layer, BatchNormAct2d) for layer in module.modules())
    if uses_sync_batch_norm(module.trainer) and has_fused_activation:
        raise ValueError(
            "`sync_batchnorm=True` would remove this model's activations, which are part of its "
            "BatchNorm layers. Disable it; for small batches, set `batch_norm='frozen'`."
        )


@contextmanager
def recalibrate_batch_norms(layers: list[Any], collectives: Collectives) -> Iterator[None]:
    """Accumulate the statistics of each layer's inputs in this context, and apply them on exit."""
    # The count, the sum and the sum of squares, centered on the old mean to limit cancellation.
    sums = {layer: layer.running_mean.new_zeros(3, layer.num_features).float() for layer in layers}
    value_counts: dict[nn.Module, list[int]] = {layer: [] for layer in layers}

    def accumulate_input_statistics(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        counts = value_counts[layer]
        if len(counts) < _MIN_BATCH_COUNT or sum(counts) < _MIN_VALUE_COUNT:
            values = inputs[0].float().movedim(1, -1).flatten(0, -2) - layer.running_mean
            sums[layer][0] += len(values)
            sums[layer][1] += values.sum(0)
            sums[layer][2] += values.square_().sum(0)
            counts.append(len(values))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(accumulate_input_statistics))
        yield
    for layer in layers:
        value_count, value_sum, square_sum = collectives.all_reduce_sum(sums[layer])
        if value_count[0] > 1:
            mean_shift = value_sum / value_count
            variance = (square_sum / value_count - mean_shift**2).clamp(min=0)
            _reparameterize_batch_norm(layer, mean_shift, variance)


@torch.no_grad()
def _reparameterize_batch_norm(layer: Any, mean_shift: Tensor, variance: Tensor) -> None:
    gain = layer.weight / (layer.running_var + layer.eps).sqrt()
    layer.bias += gain * mean_shift
    layer.weight.copy_(gain * (variance + layer.eps).sqrt())
    layer.running_mean += mean_shift
    layer.running_var.copy_(variance)
