"""Decide which values of a group column name one group, for tables, datasets and directories."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from sfda_lightning.data.cells import normalize_cell
from sfda_lightning.data.labeled_dataset import encode_names_as_indices
from sfda_lightning.data.missing import MISSING_VALUES
from sfda_lightning.data.names import strip_case_and_punctuation

_GROUP_COLUMN = re.compile(
    r"(?:(?P<person>patient|subject|participant|person|individual|case)"
    r"|(?P<unit>group|lesion|study|series|slide|specimen|video|clip|sequence|object))"
    r"s?(instance)?(id|uid|no|nr|num|number|name|code)?|pid"
)


def is_group_column_name(column: str) -> bool:
    return bool(_GROUP_COLUMN.fullmatch(strip_case_and_punctuation(column)))


def get_group_unit(column: str) -> str:
    """Return what a normalized column name identifies: "slide" for "slideno", or "person"."""
    match = _GROUP_COLUMN.fullmatch(column)
    return (match["unit"] or "person") if match else column


def encode_group_values(values: Iterable[Any]) -> Tensor:
    """Return an ID for each value. "P1" and "p1" are one group, and a missing value is its own."""
    cells = [normalize_cell(str(value)) for value in values]
    # The IDs follow the order of the original spellings, on which a seeded split depends.
    spellings = {_normalize_group_name(cell): cell for cell in sorted(set(cells))}
    names = enumerate(map(_normalize_group_name, cells))
    return encode_names_as_indices([spellings[name] if name else f"\0{i}" for i, name in names])[0]


def collect_group_names(columns: Mapping[str, Iterable[Any]]) -> dict[int, dict[str, str]]:
    """Return each row's normalized value in each of ``columns``, without the missing ones."""
    group_names: dict[int, dict[str, str]] = {}
    for column, values in columns.items():
        for row, name in enumerate(map(_normalize_group_name, values)):
            if name:
                group_names.setdefault(row, {})[column] = name
    return group_names


def _normalize_group_name(value: Any) -> str:
    name = normalize_cell(str(value)).lower()
    return "" if name in MISSING_VALUES else name
