"""The path of the weights, and the first-passage times of the training loss."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.callbacks.weights.adapter_detection import find_adapted_layers
from sfda_lightning.callbacks.weights.adapters import AdaptedLayer, use_probe_settings
from sfda_lightning.callbacks.weights.layer_weights import (
    LayerWeight,
    join_names,
    list_layer_weights,
)
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.compat import add_scaled_tensors_, compute_tensor_norms, copy_tensors_


def get_trainable_parameters(module: nn.Module) -> list[Tensor]:
    parameters = _get_initialized_parameters(module).values()
    return [parameter for parameter in parameters if parameter.requires_grad]


def _get_initialized_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if not nn.parameter.is_lazy(parameter)
    }


class Trajectory:
    """The initial weights w₀, on the CPU, and the length of the piecewise linear path from them.

    Distances are between effective weights. Of an adapted layer, ``initial_weights`` holds only the
    trainable tensors, from which the layer's initial matrix is computed again.
    """

    def __init__(self, weights: dict[str, Tensor] | None = None, length: float = 0.0) -> None:
        self.initial_weights = {name: weight.cpu() for name, weight in (weights or {}).items()}
        self._length: Tensor | float = length
        self._clear_module_references()

    def track_parameters(self, module: nn.Module) -> None:
        """Track each weight that is trainable, or was before the run was resumed."""
        self._module: nn.Module | None = module
        parameter_ids = {name: id(p) for name, p in _get_initialized_parameters(module).items()}
        if parameter_ids != self._parameter_ids or any(
            weight.has_replaced_buffers() for weight in self._computed_weights
        ):
            self._parameter_ids: dict[str, int] = parameter_ids
            self._update_weight_list(module)
        for name, weight in list(self._untracked_weights.items()):
            if weight.is_trainable or name in self.initial_weights:
                del self._untracked_weights[name]
                if name in self._adapted_by_weight:
                    self._track_adapted_weight(name, self._adapted_by_weight[name])
                else:
                    self._track_direct_weight(name, weight)

    def release_parameter_references(self) -> None:
        """Drop the references to the model, and keep the length so far."""
        self._length = self.length
        self._clear_module_references()

    @torch.no_grad()
    def accumulate_weight_path_length(self) -> None:
        """Add the straight line from the end of the last segment to the current weights."""
        self._update_tracked_weights()
        norms = []
        if self._parameters:
            previous = [self._previous_values[name] for name in self._parameters]
            weights = list(self._parameters.values())
            add_scaled_tensors_(previous, weights, -1)
            norms.append(compute_tensor_norms(previous).float().norm())
            copy_tensors_(previous, weights)
        for name, value in self._iter_computed_values():
            norms.append(_compute_distance(value, self._previous_values[name]))
            self._previous_values[name] = value
        if norms:
            self._length = self._length + torch.stack(norms).norm()

    @property
    def length(self) -> float:
        """The length of the path up to the current weights."""
        self._update_tracked_weights()
        values = chain(self._parameters.items(), self._iter_computed_values())
        norms = [_compute_distance(value, self._previous_values[name]) for name, value in values]
        return float(self._length) + _combine_norms(norms)

    @property
    def distance(self) -> float:
        """‖w − w₀‖."""
        self._update_tracked_weights()
        norms = [
            _compute_distance(weight.read_value(), self.initial_weights[name])
            for name, weight in self._direct_weights.items()
        ]
        for adapted in self._adapted_layers.values():
            with use_probe_settings(adapted.device):
                norms.append(adapted.compute_distance(self.initial_weights).float())
        return _combine_norms(norms)

    def _clear_module_references(self) -> None:
        self._module = None
        self._parameter_ids = {}
        self._weights: dict[str, LayerWeight] = {}
        self._computed_weights: list[LayerWeight] = []
        self._adapted_by_weight: dict[str, AdaptedLayer] = {}
        self._untracked_weights: dict[str, LayerWeight] = {}
        # What is tracked. `_parameters` has those of `_direct_weights` that are not computed.
        self._adapted_layers: dict[str, AdaptedLayer] = {}
        self._direct_weights: dict[str, LayerWeight] = {}
        self._parameters: dict[str, Tensor] = {}
        # At the end of the last segment. For an adapted layer, a sketch of its matrix.
        self._previous_values: dict[str, Tensor] = {}

    def _update_tracked_weights(self) -> None:
        if self._module is not None:
            self.track_parameters(self._module)

    def _update_weight_list(self, module: nn.Module) -> None:
        """List the weights again, after parameters or pruning masks were renamed or replaced."""
        adapted_layers = find_adapted_layers(module)
        weights = list_layer_weights(module)
        for adapted in adapted_layers:  # adds the further names of shared parameters
            weights |= adapted.weights
        old_names = {
            parameter: name
            for name, weight in self._weights.items()
            for parameter in weight.parameters.values()
        }
        for name, weight in weights.items():
            if name not in self.initial_weights:
                self._recover_initial_value(name, weight, old_names)
            elif self.initial_weights[name].shape != weight.read_value().shape:  # a new layer
                del self.initial_weights[name]
                self._previous_values.pop(name, None)
        self._weights = weights
        self._computed_weights = [weight for weight in weights.values() if weight.formula]
        self._adapted_by_weight = {
            name: adapted for adapted in adapted_layers for name in adapted.weights
        }
        self._untracked_weights = dict(weights)
        self._adapted_layers = {}
        self._direct_weights = {}
        self._parameters = {}

    def _recover_initial_value(
        self, name: str, weight: LayerWeight, old_names: dict[Tensor, str]
    ) -> None:
        """Set the initial value of a weight that has moved without being tracked as ``name``."""
        layer_name = name.rpartition(".")[0]
        stored_sources = {
            key: self.initial_weights.pop(join_names(layer_name, key))
            for key in weight.parameters
            if join_names(layer_name, key) in self.initial_weights
        }
        old_name = old_names.get(next(iter(weight.parameters.values())))
        if stored_sources:  # a checkpoint has `weight_orig` in place of `weight`
            self.initial_weights[name] = weight.read_value(stored_sources).cpu()
        elif old_name in self.initial_weights:  # an adapter was added, or tied weights were pruned
            self.initial_weights[name] = self.initial_weights[old_name]
        elif old_name is not None and weight.buffers:  # a frozen weight may have been pruned
            old_value = self._weights[old_name].read_value()
            if _compute_distance(weight.read_value(), old_value) > 0:
                self.initial_weights[name] = old_value.to("cpu", copy=True)
                if old_name not in self._adapted_by_weight:
                    self._previous_values[name] = old_value.clone()

    def _track_direct_weight(self, name: str, weight: LayerWeight) -> None:
        self._direct_weights[name] = weight
        if weight.formula is None:
            self._parameters[name] = weight.parameters[weight.attribute]
        if name not in self.initial_weights:
            self.initial_weights[name] = weight.read_value().to("cpu", copy=True)
        if name not in self._previous_values:
            self._previous_values[name] = weight.read_value().clone()

    def _track_adapted_weight(self, name: str, adapted: AdaptedLayer) -> None:
        with use_probe_settings(adapted.device):
            if name not in self.initial_weights:
                self.initial_weights[name] = adapted.read_unmerged_weight(name).cpu()
            if adapted.name not in self._adapted_layers:
                sketch = adapted.compute_sketch()
                if self._previous_values.setdefault(adapted.name, sketch).shape != sketch.shape:
                    self._previous_values[adapted.name] = sketch
        self._adapted_layers[adapted.name] = adapted

    def _iter_computed_values(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each computed weight, and the sketch of each adapted layer."""
        for name, weight in self._direct_weights.items():
            if weight.formula is not None:
                yield name, weight.read_value()
        if self._adapted_layers:
            with use_probe_settings(next(iter(self._adapted_layers.values())).device):
                sketches = {
                    name: adapted.compute_sketch() for name, adapted in self._adapted_layers.items()
                }
            yield from sketches.items()


def _compute_distance(value: Tensor, origin: Tensor) -> Tensor:
    return (value.detach().float() - origin.to(value.device)).norm()


def _combine_norms(norms: list[Tensor]) -> float:
    return torch.stack(norms).norm().item() if norms else 0.0


class FirstPassage:
    """For each threshold, the first step at which the loss's moving average is below it."""

    def __init__(self, thresholds: Sequence[float], state: dict[str, Any] | None = None) -> None:
        state = state or {}
        restored = dict(zip(state.get("thresholds", []), state.get("steps", []), strict=True))
        self.steps: dict[float, int | None] = {
            float(threshold): restored.get(threshold) for threshold in thresholds
        }
        self._recent_losses: list[float] = state.get("recent", [])
        self._pending_losses = [torch.tensor(loss) for loss in state.get("pending", [])]
        self._pending_steps: list[int] = state.get("pending_steps", [])

    def enqueue_step_loss(self, loss: Tensor, step: int) -> None:
        """Queue a batch's loss on its device, to avoid a device synchronization."""
        self._pending_losses.append(loss)
        self._pending_steps.append(step)

    def check_queued_losses_for_crossings(
        self, window: int, collectives: Collectives, device: torch.device
    ) -> bool:
        """Consume the queued losses, averaged over processes. Return whether there were any."""
        loss_count = min(collectives.all_gather_object(len(self._pending_losses)))
        if loss_count:
            losses = torch.stack([loss.to(device) for loss in self._pending_losses[:loss_count]])
            means = (collectives.all_reduce_sum(losses) / collectives.world_size).tolist()
            for loss, step in zip(means, self._pending_steps, strict=False):
                self._recent_losses = [*self._recent_losses, loss][-window:]
                if len(self._recent_losses) == window:
                    self.record_loss_threshold_crossings(sum(self._recent_losses) / window, step)
        self._pending_losses = []
        self._pending_steps = []
        return loss_count > 0

    def record_loss_threshold_crossings(self, loss: float, step: int) -> None:
        """Record ``step`` for each unreached threshold above ``loss``."""
        for threshold, first_step in self.steps.items():
            if first_step is None and loss < threshold:
                self.steps[threshold] = step

    def serialize_threshold_steps(self) -> dict[str, Any]:
        """Return the run record's ``first_passage``."""
        return {"thresholds": list(self.steps), "steps": list(self.steps.values())}

    def state_dict(self) -> dict[str, Any]:
        return self.serialize_threshold_steps() | {
            "recent": self._recent_losses,
            "pending": [loss.item() for loss in self._pending_losses],
            "pending_steps": list(self._pending_steps),
        }
