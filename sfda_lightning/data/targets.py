"""Parse a table's label cells as classes, real values or label sets."""

import torch
from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.data.cells import (
    NUMBER,
    find_unsupported_structure,
    normalize_cell,
    normalize_text,
    parse_list_cell,
)
from sfda_lightning.data.class_names import unify_table_spellings
from sfda_lightning.data.columns import is_class_column_name
from sfda_lightning.data.labeled_dataset import encode_names_as_indices
from sfda_lightning.data.missing import drop_unlabeled_rows, is_missing_label
from sfda_lightning.data.numeric import (
    infer_task_from_numbers,
    parse_numeric_columns,
    reject_formatted_numbers,
)
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.rows import LabelTable
from sfda_lightning.data.tags import (
    is_multilabel,
    parse_multilabel_cells,
    split_vector_cells,
    unwrap_single_label_lists,
)
from sfda_lightning.runtime.tasks import guess_task, is_one_hot

Targets = tuple[Tensor, tuple[str, ...], Task]  # with the names of their classes or columns

_MAX_UNQUESTIONED_CLASSES = 20


def parse_targets_dropping_unlabeled(
    table: LabelTable, columns: list[str], options: DataOptions
) -> Targets:
    """Drop the unlabeled rows. Return the targets, their class or column names, and the task."""
    for name in columns:
        table.columns[name] = _normalize_label_cells(table, name)
    if len(columns) > 1:
        return _parse_multicolumn_targets(table, columns, options)
    (column,) = columns
    if vectors := split_vector_cells(table, table.columns[column], options.task):
        return _parse_vector_targets(table, column, vectors, options)

    cells = table.columns[column]
    empty_location = table.locations[cells.index("")] if "" in cells else None
    lists = [parse_list_cell(cell) for cell in set(cells) if not is_missing_label(cell)]
    lengths = {items if items is None else len(items) for items in lists}
    if options.task != "multilabel" and lengths <= {None, 1}:
        table.columns[column] = unwrap_single_label_lists(cells)
    drop_unlabeled_rows(table, columns, options)
    cells = table.columns[column]
    task = options.task or _infer_task_from_label_cells(table, cells, lengths == {1})
    if task == "regression":
        return parse_numeric_columns(table, columns), (column,), task
    if task == "classification":
        return *_encode_classes(table, column, options), task
    if empty_location and options.unlabelled is None:
        raise ValueError(
            f"{empty_location}: an empty cell may mean that no label applies, or that the image "
            "is unlabeled. Write [] for the first, or pass --unlabelled '' for the second."
        )
    return *_encode_multi_hot(table, parse_multilabel_cells(cells), options), task


def _normalize_label_cells(table: LabelTable, column: str) -> list[str]:
    cells = table.columns[column]
    normalized = {cell: normalize_text(cell) for cell in cells}
    for cell, text in normalized.items():
        problem = find_unsupported_structure(text)
        if "\n" in cell and parse_list_cell(text) is None:  # NumPy wraps long arrays
            problem = "a line break"
        if problem:
            raise table.make_table_error(
                f"the {column!r} cell contains {problem}. Write a name, a number or a flat list.",
                cells.index(cell),
            )
    return [normalized[cell] for cell in cells]


def _infer_task_from_label_cells(table: LabelTable, cells: list[str], has_one_label: bool) -> Task:
    reject_formatted_numbers(table, cells)
    values = set(cells)
    numbers = set(filter(NUMBER.fullmatch, values))
    if numbers != values and not has_one_label and is_multilabel(table, cells):
        return "multilabel"
    if 2 * len(numbers) <= len(values):
        return "classification"
    return infer_task_from_numbers(table, cells)


def _encode_classes(
    table: LabelTable, column: str, options: DataOptions
) -> tuple[Tensor, tuple[str, ...]]:
    labels = list(map(normalize_cell, table.columns[column]))
    if options.task is None and not is_class_column_name(column):
        _reject_quantities_and_identifiers(table, column, labels)
    classes = unify_table_spellings(table, [[label] for label in labels], options)
    return encode_names_as_indices([classes[label] for label in labels])


def _reject_quantities_and_identifiers(table: LabelTable, column: str, labels: list[str]) -> None:
    """Raise for many values that are mostly unique, or are whole numbers but not class indices."""
    values = set(labels)
    if len(values) <= _MAX_UNQUESTIONED_CLASSES:
        return
    are_indices = values <= set(map(str, range(len(values) + 1)))
    may_be_quantities = all(map(NUMBER.fullmatch, values)) and not are_indices
    if may_be_quantities or 2 * len(values) > len(labels):
        raise table.make_table_error(
            f"{column!r} has {len(values):,} distinct values in {len(labels):,} rows, which may be "
            "quantities or IDs. Pass --task regression, --task classification or another --label."
        )


def _parse_vector_targets(
    table: LabelTable, column: str, vectors: list[list[str]], options: DataOptions
) -> Targets:
    """Read each index of the vectors as a column of its own."""
    names = [f"{column}[{index}]" for index in range(len(vectors[0]))]
    table.columns |= dict(zip(names, map(list, zip(*vectors, strict=True)), strict=True))
    targets, classes, task = _parse_multicolumn_targets(table, names, options)
    for name in names:
        del table.columns[name]
    return targets, tuple(name[len(column) + 1 : -1] for name in classes), task


def _parse_multicolumn_targets(
    table: LabelTable, columns: list[str], options: DataOptions
) -> Targets:
    drop_unlabeled_rows(table, columns, options)
    task = options.task
    values = parse_numeric_columns(table, columns)
    if task != "regression" and values.abs().eq(1).all():  # -1 encodes false
        values = values.clamp(min=0)
    is_zero_row = ~values.any(1)
    has_few_zero_rows = 0 < is_zero_row.sum() < 0.1 * len(values)
    if task is None and has_few_zero_rows and is_one_hot(values[~is_zero_row]):
        raise table.make_table_error(
            "the label columns are one-hot, but this row has no 1. Delete such rows, or pass "
            "--task multilabel.",
            int(is_zero_row.nonzero()[0]),
        )
    task = task or guess_task(values)
    if task != "classification":
        return values, tuple(columns), task
    if not is_one_hot(values):
        raise table.make_table_error(
            f"classification needs one column or one-hot ones, got {columns}."
        )
    return *encode_names_as_indices([columns[index] for index in values.argmax(1).tolist()]), task


def _encode_multi_hot(
    table: LabelTable, tag_lists: list[list[str]], options: DataOptions
) -> tuple[Tensor, tuple[str, ...]]:
    """Return an (N, K) indicator matrix, and the K tag names."""
    classes = unify_table_spellings(table, tag_lists, options)
    rows = [row for row, tags in enumerate(tag_lists) for _ in tags]
    columns, names = encode_names_as_indices([classes[tag] for tags in tag_lists for tag in tags])
    targets = torch.zeros(len(tag_lists), len(names), dtype=torch.float64)
    targets[rows, columns] = 1
    return targets, names
