"""Infer the labels, the task and the output layer from a traced loss."""

from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.callbacks.capture.hooks import (
    OUTPUT_ACTIVATIONS,
    FeatureSource,
    RowLayout,
    list_row_layouts,
)
from sfda_lightning.callbacks.capture.labels import LabelReader, has_label_shape
from sfda_lightning.callbacks.capture.losses import LossCall
from sfda_lightning.callbacks.capture.trace import Comparison, Trace
from sfda_lightning.callbacks.capture.tracing import has_same_values
from sfda_lightning.choices import Task
from sfda_lightning.runtime.batches import strip_tensor_subclass
from sfda_lightning.runtime.tasks import guess_task

_SUBTRACTIONS = {"sub", "subtract", "rsub", "__sub__", "__rsub__"}


def infer_label_reader(
    default_reader: LabelReader, batch: Any, trace: Trace, task: Task | None
) -> LabelReader:
    """Update ``default_reader`` with the label path, task and ignored labels in ``trace``."""
    loss = trace.loss
    call = loss.loss_call if loss else None
    reader = replace(default_reader, mask=trace.mask)
    if loss is not None and loss.label_path is not None:
        reader = replace(reader, path=loss.label_path)
    inputs, labels = reader.split_batch(batch)
    if not has_label_shape(labels):
        return reader
    # A tensor with the inputs' shape is a second view, which `reader` rejects as class labels.
    if loss is None and not reader.batch_fn and getattr(inputs, "shape", None) == labels.shape:
        return reader
    labels = strip_tensor_subclass(labels)
    if task is None:
        task = (
            _infer_task_from_loss_call(call, labels)
            if call
            else _guess_custom_loss_task(trace, labels)
        )
    if task == "multilabel" and call is not None and call.takes_index_lists:
        return replace(reader, task=task, has_index_lists=True)
    if task == "multilabel":  # −1 means "unknown" if 0 also occurs, and "absent" otherwise
        is_signed = bool((labels < 0).any() and (labels != 0).all())
        return replace(reader, task=task, negatives_are_classes=is_signed)
    comparisons = _list_value_comparisons(trace)
    offset = _infer_label_offset(labels, comparisons[0]) if comparisons else 0
    if call is not None and call.ignore_index is not None and offset is not None:
        reader = replace(reader, loss_ignore_index=call.ignore_index - offset)
    # With an offset, the step may map the classes −1, 0, 1 to 0, 1, 2.
    negatives_are_classes = reader.ignore_index is None or offset != 0
    return replace(reader, task=task, negatives_are_classes=negatives_are_classes)


def _infer_task_from_loss_call(call: LossCall, labels: Tensor) -> Task:
    if labels.shape[1:].numel() > 1:
        return call.task
    # A scalar label is a class under any loss that receives it as one-hot or as binary.
    is_one_hot = call.target.numel() > len(labels)
    return "regression" if call.task == "regression" and not is_one_hot else "classification"


def _guess_custom_loss_task(trace: Trace, labels: Tensor) -> Task:
    comparisons = _list_value_comparisons(trace)
    has_one_output = any(item.outputs.numel() == len(labels) for item in comparisons[:1])
    is_binary = labels.abs().max() <= 1
    return "regression" if has_one_output and not is_binary else guess_task(labels)


def _list_value_comparisons(trace: Trace) -> list[Comparison]:
    """Return the head's loss, or else the operations of a custom loss on its logits or values."""
    if trace.loss is not None:
        return [trace.loss]
    return [item for item in trace.comparisons if item.outputs.numel()]


def _infer_label_offset(labels: Tensor, comparison: Comparison) -> int | None:
    """Return ``target - labels`` over the nonnegative labels, or None if it is not constant."""
    labels, target = labels.flatten(), comparison.target.flatten()
    if len(target) != len(labels):
        return 0
    if comparison.is_target_reordered:
        labels, target = labels.msort(), target.msort()
    differences = target.float() - labels.float()
    offsets = differences[labels >= 0].unique().tolist() or [0]
    return round(offsets[0]) if len(offsets) == 1 else None


def find_supervised_layout(trace: Trace, head: str, batch_size: int) -> RowLayout | None:
    """Return which rows meet the labels, if the model also runs on others in the same call."""
    sliced_layouts = trace.comparisons[0].origin.row_layouts if trace.comparisons else frozenset()
    if len(sliced_layouts) == 1:
        return next(iter(sliced_layouts))
    outputs = trace.outputs.get(head)
    if outputs is None or len(outputs) <= batch_size:
        return None

    def is_compared(layout: RowLayout) -> bool:
        rows = layout.select_views(outputs, batch_size)[0].float()
        variants = [rows, rows.log_softmax(1), rows.softmax(1), rows.sigmoid(), rows.exp()]
        return any(
            _is_close(variant, item.outputs.float().reshape(rows.shape), 1e-4)
            for item in _list_value_comparisons(trace)
            for variant in variants
            if item.outputs.numel() == rows.numel()
        )

    layouts = list(filter(is_compared, list_row_layouts(len(outputs), batch_size)))
    return layouts[0] if len(layouts) == 1 else None


def find_prediction_source(
    trace: Trace, head: str, labels: Tensor, task: Task
) -> FeatureSource | None:
    """Return the output of ``head`` or a later layer that the step treats as predicting ``labels``.

    Return None if the step changes the meaning of the outputs or of the labels.
    """
    supervised_layout = find_supervised_layout(trace, head, len(labels)) or RowLayout()
    comparisons = _list_value_comparisons(trace)
    if head not in trace.outputs or not comparisons:
        return FeatureSource(head, is_input=False)
    if trace.loss is None and task == "regression":  # a likelihood may take any parameter
        comparisons = [item for item in comparisons if item.operation in _SUBTRACTIONS]
    # A custom loss may take probabilities or log-probabilities, so only its target is checked.
    takes_raw_outputs = trace.loss is not None or task == "regression"
    names = list(trace.outputs)
    activations = [None, *OUTPUT_ACTIVATIONS] if task == "regression" else [None]
    for activation, name in product(activations, names[names.index(head) :]):
        outputs = trace.outputs[name].float()
        layout = supervised_layout if len(outputs) > len(labels) else RowLayout()
        if len(labels) == 1 and layout == RowLayout():
            outputs = outputs.reshape(1, -1)
        if not layout.accepts_row_count(len(outputs), len(labels)):
            continue
        outputs = layout.select_views(outputs, len(labels))[0]
        outputs = OUTPUT_ACTIVATIONS[activation](outputs) if activation else outputs
        for item in comparisons:
            arguments = item.outputs.float() if takes_raw_outputs else outputs, item.target.float()
            if _outputs_match_loss_arguments(outputs, labels, *arguments, task) or (
                item.is_target_reordered and _contains_loss_arguments(outputs, labels, *arguments)
            ):
                return FeatureSource(name, is_input=False, layout=layout, activation=activation)
    return None


def _is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return bool((first - second).norm() <= tolerance * second.norm())


def _contains_loss_arguments(
    outputs: Tensor, labels: Tensor, loss_input: Tensor, target: Tensor
) -> bool:
    """Whether the step only dropped or reordered entries, and left their values unchanged."""
    return bool(torch.isin(loss_input, outputs).all() and torch.isin(target, labels.float()).all())


def _outputs_match_loss_arguments(
    outputs: Tensor, labels: Tensor, loss_input: Tensor, target: Tensor, task: Task
) -> bool:
    """Whether ``outputs`` relates to ``labels`` as ``loss_input`` relates to ``target``."""
    is_full_target = target.numel() in (labels.numel(), outputs.numel())
    if loss_input.numel() != outputs.numel() or not is_full_target:
        return _contains_loss_arguments(outputs, labels, loss_input, target)
    loss_input = loss_input.reshape(outputs.shape)
    target = target.reshape(len(labels), -1)
    if task == "regression":
        if not target.shape == labels.shape == outputs.shape:
            return False
        is_known = ~labels.isnan()
        if torch.equal(target[is_known], labels[is_known]):
            return _is_close(outputs[is_known], loss_input[is_known], 0.01)
        # The loss may scale the residuals of each column.
        residuals = (outputs - labels).where(is_known, 0)
        loss_residuals = (loss_input - target).where(is_known, 0)
        is_parallel = torch.cosine_similarity(residuals, loss_residuals, dim=0) > 0.999
        return bool((is_parallel | ~residuals.any(0)).all())
    if task == "multilabel" or outputs.shape[1] == 1:
        labels = labels.reshape(target.shape)
        has_same_labels = has_same_values(labels[labels >= 0] > 0.5, target[labels >= 0] > 0.5)
        return has_same_labels and has_same_values(outputs > 0, loss_input > 0)
    classes = target[:, 0] if target.shape[1] == 1 else target.argmax(1)
    # Compare values instead of argmax indices, which rounding can change among near ties.
    is_maximum = loss_input.gather(1, outputs.argmax(1, keepdim=True))[:, 0] == loss_input.amax(1)
    return bool(is_maximum.all()) and has_same_values(labels[labels >= 0], classes[labels >= 0])
