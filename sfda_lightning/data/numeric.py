"""Parse label columns of numbers, and tell quantities from class indices."""

import re

import torch
from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.data.cells import (
    BOOLEANS,
    NUMBER,
    NUMBER_WITH_THOUSANDS,
    normalize_text,
    parse_number,
)
from sfda_lightning.data.rows import LabelTable
from sfda_lightning.data.tags import do_label_sets_extend_each_other
from sfda_lightning.runtime.tasks import guess_task

_QUANTITY = re.compile(r"[$€£¥]? ?[-+]?\d[\d.,]* ?(%|[$€£¥]|°?[^\W\d_]{0,4}[23]?)")


def reject_formatted_numbers(table: LabelTable, cells: list[str]) -> None:
    """Raise for a column of numbers with thousands separators or units, which are not names."""
    values = set(cells)
    numbers = set(filter(NUMBER.fullmatch, values))
    with_thousands = set(filter(NUMBER_WITH_THOUSANDS.fullmatch, values)) - numbers
    with_units = set(filter(_QUANTITY.fullmatch, values)) - numbers - with_thousands
    if not any(re.search(r"\d[.,]\d|[%$€£¥]", value) for value in with_units):
        with_units = set()  # "4a" and "9mm" are names
    for formatted, cause in [(with_thousands, "thousands separators"), (with_units, "units")]:
        if formatted and 2 * len(formatted | numbers) > len(values):
            row = next(row for row, cell in enumerate(cells) if cell in formatted)
            raise table.make_table_error(
                f"{cells[row]!r} looks like a number with {cause}. Remove them, or pass "
                "--task classification or --task multilabel.",
                row,
            )


def infer_task_from_numbers(table: LabelTable, cells: list[str]) -> Task:
    """Return the task for a column of mostly numbers. Raise if a comma has several readings."""
    with_comma = [cell for cell in cells if "," in cell]
    # A decimal comma occurs in most cells. An occasional comma separates labels or thousands.
    if with_comma and (2 * len(with_comma) < len(cells) or _may_be_index_pairs(cells)):
        raise table.make_table_error(
            f"{with_comma[0]!r} could have a decimal mark, a thousands separator or two labels. "
            "Pass --task regression or --task multilabel.",
            cells.index(with_comma[0]),
        )
    numbers = [parse_number(value) for value in set(cells) if NUMBER.fullmatch(value)]
    return guess_task(torch.tensor(numbers, dtype=torch.float64))


def _may_be_index_pairs(cells: list[str]) -> bool:
    parts = [value.split(",") for value in set(cells)]
    pairs = [pair for pair in parts if len(pair) == 2]
    if {part for pair in parts for part in pair} == {"0", "1"}:
        return len({pair[1] for pair in pairs}) > 1
    if any(first == second for first, second in pairs) or len({pair[1] for pair in pairs}) < 2:
        return False
    return do_label_sets_extend_each_other(parts)


def parse_numeric_columns(table: LabelTable, columns: list[str]) -> Tensor:
    """Return (N, K) values from booleans, or from numbers with a decimal point or comma."""
    values = []
    for name in columns:
        cells = list(map(normalize_text, table.columns[name]))
        uses_decimal_point = any("." in cell for cell in cells)
        for row, cell in enumerate(cells):
            is_number = NUMBER.fullmatch(cell) and not (uses_decimal_point and "," in cell)
            if not is_number and cell.lower() not in BOOLEANS:
                raise table.make_table_error(
                    f"column {name!r} must hold numbers, got {cell!r}. Use one kind of decimal "
                    f"mark, with no units or thousands separators; or pass --unlabelled={cell!r} "
                    "to exclude such rows, or --task classification.",
                    row,
                )
        _reject_ambiguous_decimal_marks(table, cells)
        values.append(list(map(parse_number, cells)))
    return torch.tensor(values, dtype=torch.float64).T


def _reject_ambiguous_decimal_marks(table: LabelTable, cells: list[str]) -> None:
    """Raise if every mark could separate thousands: "1,250", or "1.250" beside "980"."""
    marked = [cell for cell in cells if "." in cell or "," in cell]
    if not marked or not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) for cell in marked):
        return
    has_hundreds = any(re.fullmatch(r"[-+]?\d{3}", cell) for cell in cells)
    if "," in marked[0] or has_hundreds:
        raise table.make_table_error(
            f"{marked[0]!r} could have a decimal mark or a thousands separator. Remove thousands "
            "separators, or write every number with a decimal point.",
            cells.index(marked[0]),
        )
