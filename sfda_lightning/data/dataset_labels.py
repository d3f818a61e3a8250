"""Encode the labels of a dataset's items, by the same rules as a table's."""

import reprlib
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.data.missing import (
    find_sentinels,
    format_ambiguous_marker_message,
    parse_unlabeled_option,
)
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.rows import LabelTable
from sfda_lightning.data.table_io import convert_cell_to_string, convert_to_builtin
from sfda_lightning.data.targets import parse_targets_dropping_unlabeled
from sfda_lightning.runtime.tasks import guess_task, is_one_hot

ClassNames = tuple[str, ...]


@dataclass(frozen=True)
class EncodedLabels:
    """The targets of the items at ``indices``. The other items have no label."""

    indices: list[int]
    targets: Tensor
    classes: ClassNames
    task: Task
    class_aliases: ClassNames = ()
    notes: list[str] = field(default_factory=list)


def encode_item_labels(
    labels: dict[int, Any],
    item_names: list[str],
    class_names: ClassNames | None,
    options: DataOptions,
    are_index_lists: bool = False,
) -> EncodedLabels:
    """Encode the label of each item index. ``class_names`` names the values of integer labels."""
    values = _stack_numeric_labels(list(labels.values()))
    if values is None:
        return _encode_as_table_cells(labels, item_names, class_names, options)
    expects_tags = options.task == "multilabel" or (are_index_lists and values.shape[1] > 1)
    if expects_tags and values.min() >= 0 and values.max() > 1 and not (values % 1).any():
        labels = dict(zip(labels, values.long().tolist(), strict=True))
        options = replace(options, task=options.task or "multilabel")
        return _encode_as_table_cells(labels, item_names, class_names, options)
    is_labeled = _compute_labeled_mask(values, class_names, options)
    indices = list(compress(labels, is_labeled.tolist()))
    return _encode_vectors(values[is_labeled], indices, class_names, options)


def _stack_numeric_labels(labels: list[Any]) -> Tensor | None:
    """Return the (N, K) values, or None if the labels are not numbers or differ in length."""
    try:
        rows = [torch.as_tensor(label, dtype=torch.float64).flatten() for label in labels]
        return torch.stack(rows)
    except (TypeError, ValueError, RuntimeError):
        return None


def _encode_as_table_cells(
    labels: dict[int, Any],
    item_names: list[str],
    class_names: ClassNames | None,
    options: DataOptions,
) -> EncodedLabels:
    names_by_index = dict(enumerate(class_names or ()))
    cells = []
    for index, label in labels.items():
        value = convert_to_builtin(label)
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float) for item in items):
            raise TypeError(
                "A label must be a name, a number or a flat list of either, got "
                f"{reprlib.repr(label)} for {item_names[index]}."
            )
        items = [names_by_index.get(item, item) for item in items]
        cells.append(convert_cell_to_string(items if isinstance(value, list) else items[0]))
    locations = [item_names[index] for index in labels]
    table = LabelTable("The dataset", "image", locations, {"label": cells}, locations)
    targets, classes, task = parse_targets_dropping_unlabeled(table, ["label"], options)
    indices = [index for index in labels if item_names[index] not in table.left_out]
    return EncodedLabels(indices, targets, classes, task, notes=table.notes)


def _encode_vectors(
    values: Tensor, indices: list[int], class_names: ClassNames | None, options: DataOptions
) -> EncodedLabels:
    task = options.task or guess_task(values)
    column_count = values.shape[1]
    if column_count > 1 and "," in (options.label or ""):
        class_names = tuple(str(options.label).split(","))
    if task != "classification":
        if not values.isfinite().all():
            value = values[~values.isfinite()][0].item()
            raise ValueError(
                f"Targets must be finite, got {value}. To exclude such items, pass "
                f"unlabelled='{value}'."
            )
        classes = aliases = tuple(map(str, range(column_count)))
        if class_names and len(class_names) == column_count:
            classes = class_names
        return EncodedLabels(indices, values, classes, task, aliases)

    if is_one_hot(values):
        values = values.argmax(1, keepdim=True)
    if values.shape[1] > 1 or (values % 1 != 0).any():
        received = f"{values.shape[1]} values" if values.shape[1] > 1 else "non-integer values"
        raise ValueError(
            f"Classification needs one integer or string label per item, got {received}."
        )
    class_ids, targets = values[:, 0].long().unique(return_inverse=True)
    classes = aliases = tuple(map(str, class_ids.tolist()))
    if class_names and class_ids[0] >= 0 and class_ids[-1] < len(class_names):
        classes = tuple(class_names[class_id] for class_id in class_ids.tolist())
    return EncodedLabels(indices, targets, classes, task, aliases)


def _compute_labeled_mask(
    values: Tensor, class_names: ClassNames | None, options: DataOptions
) -> Tensor:
    """Return the rows without an ``unlabelled`` value. By default, raise for a likely sentinel."""
    # float32 stores -999.9 inexactly, so values are compared as text of 7 digits.
    columns = [{value: f"{value:.7g}" for value in column.unique().tolist()} for column in values.T]
    if options.unlabelled is None:
        named_indices = set(map(str, range(len(class_names or ()))))
        texts = [list(column.values()) for column in columns]
        if sentinels := find_sentinels(texts, options.task) - named_indices:
            raise ValueError(format_ambiguous_marker_message(sorted(sentinels)))
    markers = parse_unlabeled_option(options)
    marked = [value for column in columns for value, text in column.items() if text in markers]
    is_marked = torch.isin(values, values.new_tensor(marked))
    if "nan" in markers:
        is_marked |= values.isnan()
    if is_marked.any(1).all():
        raise ValueError(f"None of the dataset's {len(values):,} items has a label.")
    return ~is_marked.any(1)
