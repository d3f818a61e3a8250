"""Infer from one batch how to get a model's labels, features and predictions."""

from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sfda_lightning.callbacks.capture.adapter import ForwardPlan, ModelAdapter, ModelHints
from sfda_lightning.callbacks.capture.correspondence import RowMismatchError
from sfda_lightning.callbacks.capture.head import (
    AmbiguousHeadError,
    find_backbone_output,
    find_head_input,
)
from sfda_lightning.callbacks.capture.hooks import (
    FeatureSource,
    check_layer_names,
    get_named_layers,
)
from sfda_lightning.callbacks.capture.labels import LabelReader, has_label_shape
from sfda_lightning.callbacks.capture.step_analysis import StepAnalysis
from sfda_lightning.callbacks.capture.supervision import (
    find_prediction_source,
    find_supervised_layout,
    infer_label_reader,
)
from sfda_lightning.callbacks.capture.trace import Trace
from sfda_lightning.callbacks.capture.tracing import trace_step_dataflow
from sfda_lightning.callbacks.capture.verification import PlanVerifier, select_probe_batch
from sfda_lightning.runtime.batches import map_tensors, select_batch_rows_to_device
from sfda_lightning.runtime.isolation import use_disposable_copy
from sfda_lightning.runtime.loaders import DataSource

# `validation_step` has priority because it includes the user's preprocessing.
_METHODS = ("validation_step", "forward", "training_step")


class Planner:
    """Builds a ``ForwardPlan`` by tracing the module's methods, lazily and at most once each.

    ``module`` is the user's, and is only inspected. Every step runs on a disposable copy of it.
    """

    def __init__(
        self, module: LightningModule, source: DataSource, batch: Any, hints: ModelHints
    ) -> None:
        check_layer_names(module, [*hints.layers, *filter(None, [hints.head])])
        self._module = module
        self._source = source
        self._batch = batch
        self._hints = hints
        self._default_reader = LabelReader(hints.batch_fn, ignore_index=hints.ignore_index)
        methods = [name for name in _METHODS if _overrides_lightning_method(module, name)]
        self._steps = StepAnalysis(module, methods or ["forward"], self._trace_method, hints.head)
        self._probe_batch: Any = None

    def plan_feature_extraction(self) -> ForwardPlan:
        """Return the plan for the first method that yields features."""
        self._label_reader(self._batch)  # raises a more specific error if the labels cannot be read
        if self._hints.feature_fn is not None:
            return self._plan_feature_function()
        errors: dict[str, Exception] = {}
        for method in self._steps.methods:
            if method == "forward" and _has_row_mismatch(errors):
                continue  # the verifier has tried it, and it computes other features than the step
            try:
                plan = self._build_feature_plan(method)
                with use_disposable_copy(self._module) as model:
                    return self._verify_feature_plan(model, plan)
            except AmbiguousHeadError:
                raise
            except Exception as error:
                errors[method] = self._steps.get_trace(method).error or error
        advice = self._format_feature_layer_advice(suggest_layer=not _has_row_mismatch(errors))
        message = (
            f"Cannot find this model's features ({_format_errors_by_method(errors)}). {advice}"
        )
        raise ValueError(message) from next(iter(errors.values()), None)

    def plan_gradient_computation(self) -> ForwardPlan | None:
        """Return a plan with differentiable outputs, or None if the model predicts no labels."""
        if not has_label_shape(self._label_reader.split_batch(self._batch)[1]):
            return None
        errors = {}
        for method in self._steps.methods:
            # A step that swaps in averaged weights does not run the weights being trained.
            if method == "validation_step" and self._steps.get_trace(method).overwrites_weights:
                continue
            plan = self._build_prediction_plan(method)
            if plan is None:
                continue
            try:
                with use_disposable_copy(self._module) as model:
                    plan = self._verify_rows(model, plan)
                    self._check_plan_is_differentiable(model, plan)
                return plan
            except Exception as error:
                errors[method] = error
        if errors and not _has_row_mismatch(errors):
            raise ValueError(
                f"Cannot compute this model's gradients ({_format_errors_by_method(errors)})."
            )
        return None

    def _plan_feature_function(self) -> ForwardPlan:
        trace = self._steps.loss_trace
        layers = [name for name in trace.layer_calls if name not in trace.terminal_weighted_layers]
        plan = ForwardPlan("feature_fn", self._label_reader, stages=(tuple(layers),))
        adapter = ModelAdapter(plan, self._source, self._hints.feature_fn)
        with use_disposable_copy(self._module) as model:
            adapter.extract_features(model, self._copy_batch())
        return plan

    def _verify_feature_plan(self, model: LightningModule, plan: ForwardPlan) -> ForwardPlan:
        plan = self._verify_rows(model, plan)
        if not plan.runs_single_samples:  # a whole batch may differ from the probe's few samples
            ModelAdapter(plan, self._source).extract_features(model, self._copy_batch())
        return plan

    def _verify_rows(self, model: LightningModule, plan: ForwardPlan) -> ForwardPlan:
        reader = self._label_reader
        plan = replace(plan, needs_gradients=self._steps.needs_gradients(plan.method))
        if self._probe_batch is None:
            self._probe_batch = select_probe_batch(model, self._source, self._batch, reader)
        head_trace = self._steps.get_head_trace(plan.method)
        traces = self._steps.get_trace(plan.method), head_trace
        head = next(iter(head_trace.terminal_weighted_layers), "")
        layout = find_supervised_layout(head_trace, head, len(reader(self._batch)))
        verifier = PlanVerifier(self._module, model, self._source, self._probe_batch, traces)
        return verifier.verify_plan(plan, layout, bool(self._steps.loss_trace.comparisons))

    def _check_plan_is_differentiable(self, model: LightningModule, plan: ForwardPlan) -> None:
        adapter = ModelAdapter(plan, self._source)
        with torch.enable_grad():
            try:
                outputs, _ = adapter.compute_outputs_and_targets(
                    model, self._select_two_labeled_samples()
                )
            except RuntimeError:  # with a fixed batch size, the loss can still be measured
                outputs, _ = adapter.compute_outputs_and_targets(model, self._copy_batch())
            _check_gradient_flow(model, outputs)

    def _build_feature_plan(self, method: str) -> ForwardPlan:
        hints = self._hints
        try:
            head, is_guess = self._steps.find_classifier(method)
        except AmbiguousHeadError:
            if not hints.layers:
                raise
            head, is_guess = None, False
        if not hints.layers and self._steps.bypasses_trained_head(method):
            raise ValueError("it does not run the head that is trained")
        trace = self._steps.get_head_trace(method)
        sources = [FeatureSource(name, is_input=False) for name in hints.layers]
        sources = sources or [self._infer_feature_source(trace, head, is_guess)]
        output_source = self._find_output_source(head, trace) if head else None
        if any(source.layer not in trace.first_calls for source in sources):
            trace = self._steps.get_trace(method)
        layers = tuple(trace.layer_calls)
        ends = [_count_layers_before_features(trace, source) for source in sources]
        feeds_hidden_layer = sources[0].is_input and sources[0].layer in trace.hidden_layers
        is_traced_head = hints.head in trace.layer_calls
        return ForwardPlan(
            method,
            self._label_reader,
            feature_sources=tuple(sources),
            output_source=output_source,
            is_output_guessed=is_guess,
            stages=tuple(layers[start:end] for start, end in pairwise([0, *ends])),
            head_layers=layers[max(ends) :],
            skips_hidden_layers=not hints.head and feeds_hidden_layer,
            is_inside_head=is_traced_head and find_head_input(trace, str(hints.head)) != sources[0],
        )

    def _infer_feature_source(
        self, trace: Trace, head: str | None, is_guess: bool
    ) -> FeatureSource:
        if self._hints.head is not None:
            return FeatureSource(self._hints.head, is_input=True)
        if head is None or (
            is_guess and not self._output_width_matches_labels(trace.outputs[head])
        ):
            source = find_backbone_output(trace, self._steps.optimized_layers)
            if source is not None:
                return source
        if head is None:
            raise ValueError("cannot infer the feature layer")
        return find_head_input(trace, head)

    def _build_prediction_plan(self, method: str) -> ForwardPlan | None:
        self._steps.check_head_is_unambiguous()
        trace = self._steps.get_head_trace(method)
        loss = trace.loss
        if loss is not None and _covers_all_samples(loss.outputs, self._label_reader(self._batch)):
            return ForwardPlan(method, self._label_reader, loss_index=loss.loss_index)
        head, is_guess = self._steps.find_classifier(method)
        source = None if head is None or is_guess else self._find_output_source(head, trace)
        return (
            None
            if source is None
            else ForwardPlan(method, self._label_reader, output_source=source)
        )

    def _find_output_source(self, head: str, trace: Trace) -> FeatureSource | None:
        """Return the output that predicts the labels in the batch's encoding."""
        reader, loss_trace = self._label_reader, self._steps.loss_trace
        label_paths = trace.label_paths if reader.path is None else {reader.path}
        if head in trace.layer_calls and trace.layer_calls[head].origin.batch_paths & label_paths:
            return None  # a margin head
        source = find_prediction_source(loss_trace, head, reader(self._batch), reader.task)
        return source if source is not None and source.layer in trace.first_calls else None

    def _output_width_matches_labels(self, outputs: Tensor) -> bool:
        labels = self._label_reader(self._batch)
        return outputs.shape[1] == (labels.shape[1] if labels.ndim > 1 else labels.max() + 1)

    @cached_property
    def _label_reader(self) -> LabelReader:
        trace = self._steps.loss_trace
        return infer_label_reader(self._default_reader, self._batch, trace, self._hints.task)

    def _trace_method(self, method: str, with_gradients: bool) -> Trace:
        reader = self._default_reader
        adapter = ModelAdapter(
            ForwardPlan(method, reader, needs_gradients=with_gradients), self._source
        )
        with use_disposable_copy(self._module) as model:
            batch = self._copy_batch()
            step = partial(adapter.call_planned_module_method, model, batch)
            return trace_step_dataflow(model, step, batch, reader)

    def _copy_batch(self) -> Any:
        """Return a fresh copy, because a step may modify its batch in place."""
        return map_tensors(Tensor.clone, self._batch)

    def _select_two_labeled_samples(self) -> Any:
        """Return two labeled samples, which are enough to test a backward pass."""
        is_labeled = self._label_reader.compute_labeled_row_mask(
            self._label_reader(self._batch)
        ).cpu()
        rows = is_labeled.argsort(descending=True, stable=True)[:2]
        return select_batch_rows_to_device(self._batch, rows, len(is_labeled), self._module.device)

    def _format_feature_layer_advice(self, suggest_layer: bool) -> str:
        """Suggest a ``layer`` that ran in a trace, or else a ``feature_fn``."""
        batch_size = len(self._label_reader(self._batch))
        for trace in map(self._steps.get_trace, self._steps.methods) if suggest_layer else ():
            names = [name for name, output in trace.outputs.items() if len(output) == batch_size]
            names = [name for name in names if name not in trace.terminal_weighted_layers] or names
            names = [name for name in names or trace.layer_calls if "decoder" not in name]
            if names:
                return f"Pass the layer that outputs them, as in `layer={names[-1]!r}`."
        children = ", ".join(name for name in get_named_layers(self._module) if "." not in name)
        return (
            "Pass `feature_fn=lambda module, inputs: ...` to compute them from the module's "
            f"layers ({children})."
        )


def _has_row_mismatch(errors: dict[str, Exception]) -> bool:
    return any(isinstance(error, RowMismatchError) for error in errors.values())


def _format_errors_by_method(errors: dict[str, Exception]) -> str:
    return "; ".join(f"{method}: {error}" for method, error in errors.items())


def _covers_all_samples(outputs: Tensor, labels: Tensor) -> bool:
    """Whether a loss's ``outputs`` have one row per sample, as opposed to a masked selection."""
    is_one_column = labels.shape[1:].numel() == 1
    return outputs.shape[:1] == labels.shape[:1] and (outputs.ndim > 1 or is_one_column)


def _count_layers_before_features(trace: Trace, source: FeatureSource) -> int:
    """Return the number of weighted layers that run before the features at ``source`` exist."""
    end = trace.first_calls[source.layer].position if source.layer in trace.first_calls else -1
    names = [name for name, call in trace.layer_calls.items() if call.position <= end]
    if source.is_input:
        names = [name for name in names if not f"{name}.".startswith(f"{source.layer}.")]
    return len(names)


def _check_gradient_flow(module: LightningModule, outputs: Tensor) -> None:
    """Reject a step that runs under ``no_grad`` or on an averaged copy of the model."""
    if not outputs.requires_grad:
        raise ValueError("the outputs have `requires_grad=False`")
    groups = [group for optimizer in module.trainer.optimizers for group in optimizer.param_groups]
    optimized = {weight for group in groups for weight in group["params"] if weight.requires_grad}
    weights = [weight for weight in module.parameters() if weight in optimized]
    if weights:
        gradients = torch.autograd.grad(outputs.sum(), weights, allow_unused=True)
        if all(gradient is None for gradient in gradients):
            raise ValueError("the outputs do not depend on any optimized parameter")


def _overrides_lightning_method(module: LightningModule, method: str) -> bool:
    # Compared by name: `lightning.pytorch` and `pytorch_lightning` have separate base classes.
    return not getattr(getattr(module, method), "__qualname__", "").startswith("LightningModule.")
