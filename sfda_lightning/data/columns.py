"""Infer which columns of a table hold the splits, the labels and the groups."""

import re

import numpy as np
import torch
from torch import Tensor

from sfda_lightning.data.cells import BOOLEANS, normalize_cell
from sfda_lightning.data.files import has_image_suffix
from sfda_lightning.data.group_names import encode_group_values, is_group_column_name
from sfda_lightning.data.missing import MISSING_VALUES, is_missing_label
from sfda_lightning.data.names import (
    find_split_in_name,
    format_truncated_list,
    parse_split_name,
    split_name_into_words,
    strip_case_and_punctuation,
)
from sfda_lightning.data.rows import LabelTable

_LIKELY_LABEL = re.compile(r"(class|target|label|tag)(e?s|name|id|idx|index)?")
_POSSIBLE_LABEL = re.compile(r"(category|diagnosis|dx|species|breed|grade|disease|finding)\w*")
_COMMENT = re.compile(r"(remark|note|comment)s?")


def has_label_column(table: LabelTable) -> bool:
    names = map(strip_case_and_punctuation, table.columns)
    return any(_LIKELY_LABEL.fullmatch(name) or _POSSIBLE_LABEL.fullmatch(name) for name in names)


def is_class_column_name(name: str) -> bool:
    """Whether the name suggests classes. `target` and `y` are as often quantities."""
    key = strip_case_and_punctuation(name)
    is_label = _LIKELY_LABEL.fullmatch(key) or _POSSIBLE_LABEL.fullmatch(key)
    return (bool(is_label) and key != "target") or split_name_into_words(name)[-1:] == ["id"]


def infer_split_column(table: LabelTable, excluded: list[str]) -> str | None:
    """Return the column named `split`, or else the one whose cells or name indicate splits."""
    candidates = []
    for name, cells in table.columns.items():
        if name in excluded or _LIKELY_LABEL.fullmatch(strip_case_and_punctuation(name)):
            continue
        if strip_case_and_punctuation(name) == "split":
            return name
        values = set(cells) - {""}
        splits = list(filter(None, map(parse_split_name, values)))
        if (
            len(set(splits)) > 1
            or (splits and (_is_split_column_name(name) or len(splits) == len(values)))
            or (values and strip_case_and_punctuation(name) == "partition")
            or (_is_boolean_split_column(name, cells) and len(split_name_into_words(name)) > 1)
        ):
            candidates.append(name)
    varying = [name for name in candidates if len(set(table.columns[name])) > 1]
    candidates = varying or candidates[:1]
    if len({tuple(parse_split_column(table, name)) for name in candidates}) > 1:
        raise table.make_table_error(
            f"{format_truncated_list(candidates)} define different splits. Choose one with "
            "--split-column."
        )
    return candidates[0] if candidates else None


def reject_ambiguous_split_columns(table: LabelTable, excluded: list[str]) -> None:
    """Raise for a column such as `test` or `set`, which may be a split or an image attribute."""
    for name, cells in table.columns.items():
        may_be_split = _is_boolean_split_column(name, cells) or _is_split_column_name(name)
        if name not in excluded and may_be_split and 1 < len(set(cells)) <= 3:
            raise table.make_table_error(
                f"{name!r} may be a split column. Pass --split-column {name}, or "
                "--split-column '' if it is not."
            )


def _is_split_column_name(name: str) -> bool:
    if strip_case_and_punctuation(name) in (
        "set",
        "subset",
        "usage",
        "phase",
    ) or "split" in split_name_into_words(name):
        return True
    splits = set(map(parse_split_name, split_name_into_words(name))) - {None}
    return len(splits) > 1  # as in `train_test`


def _is_boolean_split_column(name: str, cells: list[str]) -> bool:
    """Whether this is a boolean column that is named after a split, such as `is_valid`."""
    stem = "".join(
        word for word in split_name_into_words(name) if word not in ("is", "in", "for", "use")
    )
    return bool(parse_split_name(stem)) and _get_distinct_normalized_cells(cells) <= {*BOOLEANS}


def _get_distinct_normalized_cells(cells: list[str]) -> set[str]:
    return {normalize_cell(cell).lower() for cell in set(cells) if cell}


def parse_split_column(table: LabelTable, column: str) -> list[str]:
    """Return "train", "val" or "test" for each row, or "" where the cell is empty."""
    cells = table.columns[column]
    true_split = find_split_in_name(column)
    false_split = "test" if true_split == "train" else "train"
    splits = {}
    for cell in set(cells):
        flag = BOOLEANS.get(normalize_cell(cell).lower())
        if true_split and flag is not None:
            splits[cell] = true_split if flag else false_split
        elif split := find_split_in_name(cell):
            splits[cell] = split
    if "train" in splits.values():  # otherwise the empty cells may be the training rows
        splits[""] = ""
    for row, cell in enumerate(cells):
        if cell not in splits:
            raise table.make_table_error(
                f"{column} must be train, val or test, got {cell!r}. Correct it, or ignore the "
                "column with --split-column ''.",
                row,
            )
    return [splits[cell] for cell in cells]


def infer_label_columns(table: LabelTable, excluded: list[str]) -> list[str]:
    """Return the column named `label`, or else the only columns that can hold the labels."""
    columns = table.columns
    names = [name for name in columns if name not in excluded]
    explicit = [name for name in names if strip_case_and_punctuation(name) in ("label", "labels")]
    if len(explicit) == 1:
        return explicit
    names = [name for name in names if not all(map(has_image_suffix, columns[name]))]
    names = [name for name in names if not _COMMENT.fullmatch(name.lower())] or names
    non_groups = [name for name in names if not is_group_column_name(name)]
    # Without any other column, `subject` or `object` is the label.
    single_words = [name for name in names if len(split_name_into_words(name)) == 1]
    names = non_groups or [
        name
        for name in single_words
        if strip_case_and_punctuation(name) not in ("group", "patient")
    ]

    likely = [name for name in names if _LIKELY_LABEL.fullmatch(strip_case_and_punctuation(name))]
    possible = [
        name for name in names if _POSSIBLE_LABEL.fullmatch(strip_case_and_punctuation(name))
    ]
    are_indicators = bool(names) and all(_is_binary_label_column(columns[name]) for name in names)
    if len(names) == 1 or (are_indicators and not likely):
        return names
    values = {name: set(columns[name]) - {""} for name in names}
    candidates = likely + possible
    if possible and not likely:
        categorical = [name for name in names if 1 < len(values[name]) <= len(table.paths) / 2]
        candidates += [name for name in categorical if name not in possible]
    # A class index and a class name are the same label, and the name is more informative.
    if _are_columns_equivalent([columns[name] for name in candidates]):
        textual = [name for name in candidates if not all(map(str.isdecimal, values[name]))]
        return (textual or candidates)[:1]
    among = f" among {format_truncated_list(candidates)}" if candidates else ""
    raise table.make_table_error(f"cannot infer the label column{among}. Pass it as --label.")


def _is_binary_label_column(cells: list[str]) -> bool:
    values = _get_distinct_normalized_cells(cells) - MISSING_VALUES
    labels = {value for value in values if not is_missing_label(value)}
    return bool(labels) and labels <= {*BOOLEANS, "-1"}


def _are_columns_equivalent(columns: list[list[str]]) -> bool:
    """Whether there are columns, and they all group the rows identically."""
    combination_count = len(set(zip(*columns, strict=True)))
    return {len(set(cells)) for cells in columns} == {combination_count}


def infer_group_columns(
    table: LabelTable, excluded: list[str], class_indices: Tensor | None
) -> list[str]:
    """Return the columns that identify a patient, a video or a similar unit."""
    names = [name for name, cells in table.columns.items() if name not in excluded and any(cells)]
    if explicit := [name for name in names if strip_case_and_punctuation(name) == "group"]:
        return explicit
    group_columns = [name for name in names if is_group_column_name(name)]
    labels = [] if class_indices is None else class_indices.tolist()
    for name in group_columns or names:
        cells = table.columns[name]
        value_count = len(set(cells))
        if group_columns:  # `subject` or `case` may be a category, with too few values to hold out
            is_generic = (
                strip_case_and_punctuation(name) != "patient"
                and len(split_name_into_words(name)) == 1
            )
            is_ambiguous = is_generic and value_count < 5 and len(cells) > 20
        else:  # an ID that repeats and determines the label would leak it
            determines_label = len(set(zip(cells, labels, strict=False))) == value_count
            repeats_within_class = len(set(labels)) < value_count < 0.9 * len(cells)
            is_ambiguous = (
                split_name_into_words(name)[-1:] == ["id"]
                and determines_label
                and repeats_within_class
            )
        if is_ambiguous:
            raise table.make_table_error(
                f"{name!r} has {value_count:,} values, and may identify images to hold out "
                f"together. Pass --group-column {name}, or --group-column '' if it does not."
            )
    return group_columns


def encode_columns_as_group_ids(table: LabelTable, columns: list[str]) -> Tensor:
    """Assign one ID to rows that share a value in any column. Missing values match nothing."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    column_codes = [encode_group_values(table.columns[name]).numpy() for name in columns]
    # The nodes are each column's values. A row links its first value to its other values.
    row_count = len(table.paths)
    starts = np.tile(column_codes[0], len(columns))
    ends = np.concatenate([codes + row_count * index for index, codes in enumerate(column_codes)])
    graph = coo_array((np.ones(len(ends)), (starts, ends)), shape=(len(ends), len(ends)))
    _, components = csgraph.connected_components(graph)
    groups = components[column_codes[0]]
    if len(np.unique(groups)) <= min(len(np.unique(codes)) for codes in column_codes) / 2:
        raise table.make_table_error(
            f"{format_truncated_list(columns)} are not nested, and would merge most rows into one "
            "group. Pass the one whose IDs are unique across the table as --group-column."
        )
    return torch.from_numpy(groups).long()
