"""Choose the trained head among the layers whose outputs a step compares with labels."""

from collections.abc import Callable, Collection, Mapping

from lightning.pytorch import LightningModule
from torch import nn

from sfda_lightning.callbacks.capture.head import count_backbone_layers
from sfda_lightning.callbacks.capture.hooks import get_named_layers
from sfda_lightning.callbacks.capture.trace import Comparison, Trace
from sfda_lightning.callbacks.capture.tracing import has_weight_matrix

_WEIGHT_TOLERANCE = 0.01  # relative; covers rounding in half precision


def list_optimized_layers(module: LightningModule) -> set[str]:
    """Return the layers with a parameter that an optimizer updates."""
    trainable = {weight for weight in module.parameters() if weight.requires_grad}
    groups = [group for optimizer in module.trainer.optimizers for group in optimizer.param_groups]
    # `Trainer.validate` has no optimizers, and a sharded one may hold other tensors.
    optimized = trainable & {weight for group in groups for weight in group["params"]} or trainable
    return {
        name
        for name, layer in get_named_layers(module).items()
        if not optimized.isdisjoint(layer.parameters(recurse=has_weight_matrix(layer)))
    }


def list_head_candidates(traces: Collection[Trace]) -> list[str]:
    """Return the layers whose outputs are compared with labels, each once."""
    names = [
        name
        for trace in traces
        for comparison in trace.comparisons
        for name in sorted(comparison.origin.layers)
        # Features also meet the labels, as in a nearest-neighbor evaluation.
        if comparison.loss_call or name in trace.terminal_weighted_layers
    ]
    return list(dict.fromkeys(names))


def has_unused_alternative(module: nn.Module, trace: Trace, head: str) -> bool:
    """Whether a layer with as many outputs as ``head`` did not run, as if ``head`` were a copy."""
    layers = get_named_layers(module)
    used_layers = {layers[name] for name in trace.first_calls}
    width = getattr(layers[head], "out_features", None)
    return width is not None and any(
        getattr(layer, "out_features", None) == width and layer not in used_layers
        for layer in layers.values()
    )


class HeadSelector:
    """Weighs the evidence in the traces of ``validation_step`` and ``training_step``."""

    def __init__(self, traces: Mapping[str, Trace], optimized_layers: set[str]) -> None:
        self._traces = list(traces.values())
        self._validation = traces.get("validation_step", Trace())
        training = traces.get("training_step", Trace())
        self._loss_weights = {} if training.error else training.loss_weights
        self._optimized_layers = optimized_layers

    def select_trained_layers(self) -> tuple[list[str], bool]:
        """Return the layers that the evidence favors, and whether they are rival heads.

        Several layers that are not rivals feed the same loss.
        """
        names = list_head_candidates(self._traces)
        if any(self._optimized_layers & set(trace.layer_calls) for trace in self._traces):
            names = [name for name in names if self.depends_on_optimized_layer(name)]
        validated_layers = list_head_candidates([self._validation])
        criteria: list[Callable[[str], bool]] = [
            lambda name: name in self._loss_weights,
            lambda name: name in validated_layers,
            lambda name: name in self._optimized_layers,
            lambda name: any(item.uses_default_labels for item in self._list_comparisons(name)),
            lambda name: name in self._validation.layer_calls,
        ]
        for criterion in criteria:
            names = list(filter(criterion, names)) or names
        if len(names) <= 1:
            return names, False
        # The weights and the depths must not contradict each other.
        heaviest = self._select_heaviest(names)
        names = [name for name in self._select_deepest(names) if name in heaviest] or names
        return names, len(names) > 1 and not self._have_only_joint_losses(names)

    def depends_on_optimized_layer(self, name: str) -> bool:
        """Whether training changes the output of layer ``name``."""
        return any(
            call.name in self._optimized_layers
            for trace in self._traces
            for call in trace.select_head([name]).calls
        )

    def _list_comparisons(self, name: str) -> list[Comparison]:
        comparisons = [item for trace in self._traces for item in trace.comparisons]
        return [item for item in comparisons if name in item.origin.layers]

    def _select_heaviest(self, names: list[str]) -> list[str]:
        weights = {name: self._loss_weights.get(name, 0) for name in names}
        largest = max(weights.values())
        threshold = largest - _WEIGHT_TOLERANCE * abs(largest)
        return [name for name in names if weights[name] >= threshold]

    def _select_deepest(self, names: list[str]) -> list[str]:
        """Exclude each head that branches off the backbone of a deeper one."""
        upstream_layers, depths = {}, {}
        for name in names:
            trace = next(trace for trace in self._traces if name in trace.layer_calls)
            branch = trace.select_head([name])
            upstream_layers[name] = set(branch.layer_calls)
            depths[name] = count_backbone_layers(branch, name)

        def is_auxiliary(name: str, other: str) -> bool:
            shares_layers = not upstream_layers[name].isdisjoint(upstream_layers[other])
            return shares_layers and depths[other] > depths[name]

        return [name for name in names if not any(is_auxiliary(name, other) for other in names)]

    def _have_only_joint_losses(self, names: list[str]) -> bool:
        comparisons = [item for name in names for item in self._list_comparisons(name)]
        return all(item.origin.layers.issuperset(names) for item in comparisons)
