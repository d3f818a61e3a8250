"""Locate and read the labels in a user's batch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.callbacks.capture.losses import convert_index_lists_to_indicators
from sfda_lightning.choices import Task
from sfda_lightning.runtime.batches import strip_tensor_subclass, unpack_inputs_and_labels

BatchFunction = Callable[[Any], tuple[Any, Tensor]]
BatchPath = tuple[Any, ...]  # the keys and indices that lead to a tensor in a batch

DEFAULT_IGNORE_INDEX = -100
_UNKNOWN_TARGET = -(2**24)  # exact in float32, and far from any real target


def iter_tensors_with_paths(batch: Any, path: BatchPath = ()) -> Iterator[tuple[BatchPath, Tensor]]:
    """Yield the path and value of every tensor in nested tuples, lists, dicts and dataclasses."""
    if isinstance(batch, Tensor):
        yield path, batch
    for key, child in _get_container_items(batch).items():
        yield from iter_tensors_with_paths(child, (*path, key))


def find_attention_mask(batch: Any) -> Tensor | None:
    """Return the tensor under the key that tokenizers use to mark padding, if there is one."""
    tensors = iter_tensors_with_paths(batch)
    masks = [tensor for path, tensor in tensors if path[-1:] == ("attention_mask",)]
    return strip_tensor_subclass(masks[0]) if len(masks) == 1 else None


def _get_container_items(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, tuple | list):
        return dict(enumerate(batch))
    if is_dataclass(batch):
        return vars(batch)
    return batch if isinstance(batch, Mapping) else {}


def has_label_shape(value: Any) -> bool:
    """Whether ``value`` is a tensor with one scalar or one vector per sample."""
    return isinstance(value, Tensor) and (value.ndim in (1, 2) or value.shape[1:].numel() == 1)


def _get_batch_item_by_path(batch: Any, path: BatchPath) -> Any:
    for key in path:
        batch = _get_container_items(batch)[key]
    return batch


@dataclass(frozen=True)
class LabelMask:
    """A tensor in the batch that marks which labels are ignored."""

    path: BatchPath
    marks_known: bool  # if true, zeros mark the ignored labels; if false, nonzeros do


@dataclass(frozen=True)
class LabelReader:
    """The location of the labels in a batch, and how to interpret them."""

    batch_fn: BatchFunction | None = None
    path: BatchPath | None = None  # None for the conventional key or index
    task: Task = "classification"
    ignore_index: int | None = DEFAULT_IGNORE_INDEX  # the callback's argument
    loss_ignore_index: int | None = None  # the traced loss's argument
    negatives_are_classes: bool = False
    has_index_lists: bool = False  # a row lists the indices of its labels
    mask: LabelMask | None = None

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """Return the inputs and the unconverted labels. Either may be None."""
        if self.batch_fn is not None:
            return self.batch_fn(batch)
        inputs, labels = unpack_inputs_and_labels(batch) or (None, None)
        if self.path is not None:
            labels = _get_batch_item_by_path(batch, self.path)
        if inputs is None or inputs is labels:
            candidates = (
                tensor for _, tensor in iter_tensors_with_paths(batch) if tensor is not labels
            )
            inputs = max(candidates, key=Tensor.numel, default=None)
        return inputs, labels

    def __call__(self, batch: Any) -> Tensor:
        """Return a copy of the labels: (N,) integers for classification, else (N, K) floats."""
        labels = self.split_batch(batch)[1]
        if not has_label_shape(labels) or not labels.ndim:
            raise ValueError(_format_missing_labels_error(batch))
        labels = strip_tensor_subclass(labels).detach().reshape(len(labels), -1)
        if self.has_index_lists:
            return convert_index_lists_to_indicators(labels)
        if self.task == "classification":
            return _convert_to_class_indices(labels, batch)
        labels = labels.to(torch.float32, copy=True)
        if self.task == "multilabel" and self.negatives_are_classes:
            labels = labels.clamp(min=0)
        if self.mask is not None:
            mask = strip_tensor_subclass(_get_batch_item_by_path(batch, self.mask.path))
            is_zero = mask.reshape(labels.shape) == 0
            labels = labels.masked_fill(is_zero if self.mask.marks_known else ~is_zero, torch.nan)
        return labels

    @property
    def ignored_label_sentinel(self) -> int:
        """The sentinel that replaces ignored labels."""
        if self.task != "classification":
            return _UNKNOWN_TARGET
        return DEFAULT_IGNORE_INDEX if self.ignore_index is None else self.ignore_index

    def fill_ignored_labels(self, labels: Tensor) -> Tensor:
        """Replace every ignored label with the sentinel. ``labels`` must cover all rows."""
        ignored_values = [self.ignore_index, self.loss_ignore_index]
        if self.task == "regression":  # −100 is a valid target
            ignored_values = [value for value in ignored_values if value != DEFAULT_IGNORE_INDEX]
        is_unknown = labels.isnan()
        for value in ignored_values:
            if value is not None:
                is_unknown |= labels == value
        if self.task == "multilabel":
            is_unknown |= labels < 0
            labels = labels.round()  # removes label smoothing
        elif self.task == "classification" and not self.negatives_are_classes:
            # −1 marks an unlabeled row, unless the classes are −1 and 1.
            nonnegative_class_count = len(labels[(labels >= 0) & ~is_unknown].unique())
            is_unknown |= (labels < 0) & (nonnegative_class_count > 1)
        return labels.masked_fill(is_unknown, self.ignored_label_sentinel)

    def compute_labeled_row_mask(self, labels: Tensor) -> Tensor:
        """Return a mask of the rows with at least one label that is not ignored."""
        return (
            (self.fill_ignored_labels(labels) != self.ignored_label_sentinel)
            .reshape(len(labels), -1)
            .any(1)
        )


def _convert_to_class_indices(labels: Tensor, batch: Any) -> Tensor:
    if labels.shape[1] > 1:  # one-hot, possibly smoothed
        sums_to_one = ((labels.sum(1) - 1).abs() < 0.02).all()
        if not (sums_to_one and (labels >= 0).all()):
            raise ValueError(_format_missing_labels_error(batch))
        return labels.argmax(1)
    if labels.is_floating_point() and labels.frac().any():
        example = labels[labels.frac() != 0][0].item()
        raise ValueError(
            f'Class labels must be integers, got {example:g}. Pass `task="regression"`.'
        )
    return labels[:, 0].to(torch.int64, copy=True)


def _format_missing_labels_error(batch: Any) -> str:
    """Describe ``batch``, and suggest a ``batch_fn`` for its most likely inputs and labels."""
    tensors = dict(iter_tensors_with_paths(batch))
    input_path = max(tensors, key=lambda path: tensors[path].numel(), default=None)
    candidates = [
        path
        for path, tensor in tensors.items()
        if path != input_path and tensor.ndim and tensor.shape[1:].numel() == 1
    ]
    message = (
        f"Cannot find one label per sample in a batch of the form {_format_batch_structure(batch)}."
    )
    if input_path is None or not candidates:
        return (
            f"{message} Pass `dataloader=` with labeled data, or a `batch_fn=` that maps a batch "
            "to its inputs and a tensor of labels."
        )
    # Class labels repeat, unlike ids, and are not constant.
    label_path = max(
        candidates, key=lambda path: 1 < len(tensors[path].unique()) < len(tensors[path])
    )
    accessors = ", ".join(
        _format_batch_index_expression(batch, path) for path in (input_path, label_path)
    )
    return f"{message} Specify their location, as in `batch_fn=lambda batch: ({accessors})`."


def _format_batch_index_expression(batch: Any, path: BatchPath) -> str:
    expression = "batch"
    for key in path:
        expression += f".{key}" if is_dataclass(batch) else f"[{key!r}]"
        batch = _get_container_items(batch)[key]
    return expression


def _format_batch_structure(batch: Any) -> str:
    """Format the structure, dtypes and shapes of ``batch``."""
    if isinstance(batch, Tensor):
        return f"{str(batch.dtype).removeprefix('torch.')}{list(batch.shape)}"
    if isinstance(batch, Mapping):
        entries = (f"{key!r}: {_format_batch_structure(value)}" for key, value in batch.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(batch, tuple | list) and len(batch) <= 6:
        return "(" + ", ".join(map(_format_batch_structure, batch)) + ")"
    return type(batch).__name__
