"""Trace as few of a module's methods as it takes to identify the trained head."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from lightning.pytorch import LightningModule

from sfda_lightning.callbacks.capture.head import (
    AmbiguousHeadError,
    choose_classifier_layer,
    create_ambiguous_head_error,
)
from sfda_lightning.callbacks.capture.head_selection import (
    HeadSelector,
    has_unused_alternative,
    list_head_candidates,
    list_optimized_layers,
)
from sfda_lightning.callbacks.capture.hooks import get_named_layers
from sfda_lightning.callbacks.capture.trace import Trace


class StepAnalysis:
    """The traces of ``methods``, made on demand by ``trace_method(method, with_gradients)``."""

    def __init__(
        self,
        module: LightningModule,
        methods: Sequence[str],
        trace_method: Callable[[str, bool], Trace],
        head: str | None,
    ) -> None:
        self.methods = methods
        self.optimized_layers = list_optimized_layers(module)
        self._module = module
        self._trace_method = trace_method
        self._head = head
        self._traces: dict[str, Trace] = {}
        self._training_needs_gradients = False

    def get_trace(self, method: str) -> Trace:
        if method not in self._traces:
            self._traces[method] = self._trace_method(method, False)
        return self._traces[method]

    def get_head_trace(self, method: str) -> Trace:
        """Return the part of the trace that leads to the trained head and its loss."""
        layers, _ = self._selection
        return self.get_trace(method).select_head(layers)

    @cached_property
    def loss_trace(self) -> Trace:
        """The first trace with a known loss on the head, else the last with a custom one."""
        traces = []
        for method in self._steps:
            traces.append(self.get_head_trace(method))
            if traces[-1].loss is not None:
                return traces[-1]
        return next((trace for trace in reversed(traces) if trace.comparisons), traces[-1])

    def needs_gradients(self, method: str) -> bool:
        """Whether ``method`` fails without autograd, as it does with a gradient penalty."""
        return method == "training_step" and self._training_needs_gradients

    def check_head_is_unambiguous(self) -> None:
        layers, is_ambiguous = self._selection
        if is_ambiguous:
            raise create_ambiguous_head_error(layers)

    def bypasses_trained_head(self, method: str) -> bool:
        """Whether ``method`` evaluates another head or another network, such as a teacher."""
        layers, _ = self._selection
        trace = self.get_trace(method)
        if not layers or not trace.layer_calls or not set(layers).isdisjoint(trace.first_calls):
            return False
        shares_backbone = not set(trace.layer_calls).isdisjoint(self.loss_trace.layer_calls)
        return bool(list_head_candidates([trace])) or not shares_backbone

    def find_classifier(self, method: str) -> tuple[str | None, bool]:
        """Return the layer that predicts the labels, and whether it is only a guess."""
        if self._head is not None:
            return self._head, False
        self.check_head_is_unambiguous()
        layers, _ = self._selection
        trace = self.get_head_trace(method)
        choose_from = partial(
            choose_classifier_layer, trace, optimized_layers=self.optimized_layers
        )
        if trace.loss is not None:
            return None if trace.loss.origin.is_product else choose_from(layers), False
        loss = self.loss_trace.loss
        is_product = loss is not None and loss.origin.is_product
        if not is_product and (head := choose_from(layers)):
            return head, False
        has_training_trace = (
            "training_step" in self.methods and not self.get_trace("training_step").error
        )
        if method == "training_step" or (has_training_trace and (is_product or not layers)):
            return None, False  # training uses no labels, or no linear head
        try:
            return choose_from(trace.terminal_weighted_layers), True
        except AmbiguousHeadError:
            return None, False

    @property
    def _steps(self) -> Sequence[str]:
        return [method for method in self.methods if method != "forward"] or self.methods

    @cached_property
    def _selection(self) -> tuple[list[str], bool]:
        """The layers whose outputs predict the labels, and whether they are rival heads."""
        if self._head is not None:
            layers = get_named_layers(self._module)
            return [name for name in layers if f"{name}.".startswith(f"{self._head}.")], False
        first_trace = self.get_trace(self._steps[0])
        candidates = list_head_candidates([first_trace])
        is_conclusive = (
            len(candidates) == 1
            and first_trace.loss is not None
            and first_trace.error is None
            and candidates[0] in self.optimized_layers
            and not has_unused_alternative(self._module, first_trace, candidates[0])
        )
        if is_conclusive:
            return candidates, False
        if "training_step" in self.methods:
            # Gradients cost memory, so they are recorded only to compare heads or if the step
            # needs them.
            training_trace = self.get_trace("training_step")
            if training_trace.error or len(list_head_candidates([first_trace, training_trace])) > 1:
                gradient_trace = self._trace_method("training_step", True)
                if gradient_trace.error is None:
                    self._traces["training_step"] = gradient_trace
                    self._training_needs_gradients = training_trace.error is not None
        traces = {method: self._traces[method] for method in self._steps}
        return HeadSelector(traces, self.optimized_layers).select_trained_layers()
