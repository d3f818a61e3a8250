"""The record of one step: its module calls, and where it compares their outputs with labels."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from sfda_lightning.callbacks.capture.hooks import RowLayout
from sfda_lightning.callbacks.capture.labels import BatchPath, LabelMask
from sfda_lightning.callbacks.capture.losses import LossCall

_EMPTY = torch.zeros(0, device="cpu")


@dataclass(frozen=True)
class TensorOrigin:
    """The layers and the batch tensors from which a tensor was computed."""

    layers: frozenset[str] = frozenset()  # the nearest weighted layers
    batch_paths: frozenset[BatchPath] = frozenset()  # of these, only labels pass through a layer
    # A matrix product followed `layers`, so the tensor's columns are not their outputs.
    is_product: bool = False
    call_bits: int = 0  # bit i is set if the module call at position i is upstream
    reads_inputs: bool = False  # a batch tensor other than the labels is upstream
    is_reordered: bool = False  # an upstream operation may have permuted the rows
    is_ordered_by_labels: bool = False
    row_layouts: frozenset[RowLayout] = frozenset()  # of slices that keep one row per sample
    is_loss_term: bool = False  # a scalar loss is upstream

    def __or__(self, other: TensorOrigin) -> TensorOrigin:
        return TensorOrigin(*(value | vars(other)[name] for name, value in vars(self).items()))


@dataclass(frozen=True)
class ModuleCall:
    """One call of a submodule."""

    name: str
    position: int  # among the calls of all modules, in the order in which they returned
    index: int  # among the calls of this module
    origin: TensorOrigin  # of the inputs
    input: Tensor | None  # None unless it has one vector per sample
    output: Tensor | None  # likewise
    is_weighted: bool  # the layer has a weight matrix
    is_dense: bool

    def is_upstream_of(self, origin: TensorOrigin) -> bool:
        return bool(origin.call_bits >> self.position & 1)


@dataclass(frozen=True)
class Comparison:
    """An operation on the model's output and on labels from the batch."""

    origin: TensorOrigin  # of the output
    outputs: Tensor = _EMPTY  # empty unless they are logits or values
    target: Tensor = _EMPTY
    operation: str = ""
    is_target_reordered: bool = False
    uses_default_labels: bool = True
    label_path: BatchPath | None = None
    loss_call: LossCall | None = None  # None unless the operation is one of torch's losses
    loss_index: int | None = None  # among all loss calls of the step


@dataclass
class Trace:
    """The record of one step. The dicts hold each module's first call, in the order of return."""

    calls: list[ModuleCall] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    # For each layer that reaches the training loss, its coefficient there. Needs autograd.
    loss_weights: dict[str, float] = field(default_factory=dict)
    label_paths: frozenset[BatchPath] = frozenset()  # of the default labels
    mask: LabelMask | None = None
    overwrites_weights: bool = False
    error: Exception | None = None

    @cached_property
    def first_calls(self) -> dict[str, ModuleCall]:
        calls: dict[str, ModuleCall] = {}
        for call in self.calls:
            calls.setdefault(call.name, call)
        return calls

    @cached_property
    def layer_calls(self) -> dict[str, ModuleCall]:
        """The weighted layers."""
        return {name: call for name, call in self.first_calls.items() if call.is_weighted}

    @cached_property
    def outputs(self) -> dict[str, Tensor]:
        """The outputs of shape (rows, width)."""
        calls = self.first_calls.values()
        return {call.name: call.output for call in calls if call.output is not None}

    @cached_property
    def hidden_layers(self) -> set[str]:
        """The weighted layers that feed another."""
        return {name for call in self.calls if call.is_weighted for name in call.origin.layers}

    @cached_property
    def terminal_weighted_layers(self) -> list[str]:
        """The weighted layers that feed no other and output one vector per sample."""
        names = [name for name in self.layer_calls if name not in self.hidden_layers]
        return [name for name in names if name in self.outputs]

    @property
    def loss(self) -> Comparison | None:
        """The first comparison that is one of torch's losses."""
        return next((item for item in self.comparisons if item.loss_call), None)

    def list_upstream_calls(self, origin: TensorOrigin) -> list[ModuleCall]:
        return [call for call in self.calls if call.is_upstream_of(origin)]

    def select_head(self, layers: Collection[str]) -> Trace:
        """Return only the comparisons of ``layers``, and the calls upstream of the best of them.

        That excludes teachers, other heads, and calls on generated inputs.
        """
        comparisons = [
            item
            for item in self.comparisons
            if not item.origin.layers.isdisjoint(layers) or not (layers or item.origin.layers)
        ]
        comparisons.sort(key=_rank_comparison, reverse=True)
        origins = [item.origin for item in comparisons] or [
            call.origin | TensorOrigin(call_bits=1 << call.position)
            for call in self.calls
            if call.name in layers and call.origin.reads_inputs
        ]
        # Scripted modules and NumPy interrupt the data flow, which leaves the upstream unknown.
        if not origins or not origins[0].reads_inputs:
            return replace(self, comparisons=comparisons)
        calls = self.list_upstream_calls(origins[0])
        if not calls:
            return replace(self, comparisons=comparisons)
        names = {call.name for call in calls}
        # A container that computes the loss, and an activation after the head, return later.
        later_calls = [call for call in self.calls[calls[-1].position :] if call.name not in names]
        calls += [call for call in later_calls if _is_container_or_activation(call, calls[-1])]
        return replace(self, calls=calls, comparisons=comparisons)


def _rank_comparison(comparison: Comparison) -> tuple[bool, ...]:
    is_loss = comparison.loss_call is not None
    has_one_head = len(comparison.origin.layers) == 1
    return comparison.origin.reads_inputs, is_loss, comparison.uses_default_labels, has_one_head


def _is_container_or_activation(call: ModuleCall, last_call: ModuleCall) -> bool:
    is_container = last_call.name.startswith(f"{call.name}.")
    return not call.is_weighted and (is_container or last_call.is_upstream_of(call.origin))
