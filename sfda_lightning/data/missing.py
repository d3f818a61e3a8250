"""Find the values that mean "no label", and those that may."""

import re
import shlex
from collections import Counter
from itertools import chain
from statistics import median

from sfda_lightning.choices import Task
from sfda_lightning.data.cells import BOOLEANS, NUMBER, normalize_cell, parse_number
from sfda_lightning.data.names import format_truncated_list
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.rows import LabelTable

_MISSING_LABELS = {"", "nan", "n/a", "<na>", "null", "?", "unlabeled", "unlabelled"}
_MISSING_NUMBERS = {"na", "-", "none", "inf", "-inf"}  # missing only in a numeric column
MISSING_VALUES = _MISSING_LABELS | _MISSING_NUMBERS

_SPREADSHEET_ERROR = re.compile(r"#n/a|#[a-z/0]+[!?]")
# NA is also North America. "none" and "unknown" are common classes, so they are not listed.
_PLACEHOLDER = re.compile(r"na|n\.a\.?|[-–—]+|\?\?+|tb[dc]|todo|\\n")
_SENTINEL = re.compile(r"-(1|9|100)|-?99+([.,]9+)?|255")
_LIST_OF_NUMBERS = re.compile(r"\[\]|[\[({]?(?=.*\d)([-+\d.,;|'’ ]|(?<=\d)[eE])+[\])}]?")
_OUTLIER_GAP = 10  # in multiples of the other values' range
_MAX_LISTED_MARKERS = 20


def is_missing_label(cell: str) -> bool:
    return cell.lower() in _MISSING_LABELS or bool(_SPREADSHEET_ERROR.match(cell.lower()))


def parse_unlabeled_option(options: DataOptions) -> set[str]:
    return {normalize_cell(value) for value in (options.unlabelled or "").split(",")}


def drop_unlabeled_rows(table: LabelTable, columns: list[str], options: DataOptions) -> None:
    """Drop the rows without a label. Raise for a value that may or may not be a label."""
    cells = {name: list(map(normalize_cell, table.columns[name])) for name in columns}
    rows = list(zip(*cells.values(), strict=True))
    counts = Counter(chain.from_iterable(rows))
    missing = set(filter(is_missing_label, counts))
    missing_numbers = {value for value in counts if value.lower() in _MISSING_NUMBERS}
    labels = {value: counts[value] for value in counts.keys() - missing - missing_numbers}
    if len(columns) > 1:  # one binary column may have 0 and 1, and another True and False
        words = set(filter(str.isalpha, BOOLEANS))
        labels = {value: count for value, count in labels.items() if value.lower() not in words}
    stray_words = _find_words_among_numbers(labels)
    if all(map(NUMBER.fullmatch, labels.keys() - stray_words)):
        kept_words = stray_words.intersection(options.known_classes)
        if options.unlabelled is not None:
            kept_words = stray_words - parse_unlabeled_option(options)
        if not kept_words:  # the column is then numeric
            missing |= missing_numbers
        ambiguous = stray_words | find_sentinels(list(cells.values()), options.task)
    else:
        ambiguous = stray_words | _find_placeholders(counts, columns[0])

    ambiguous -= set(options.known_classes)
    if options.unlabelled is not None:
        missing |= parse_unlabeled_option(options)
    elif ambiguous:
        row = next(row for row, values in enumerate(rows) if ambiguous.intersection(values))
        in_row_order = [value for value in counts if value in ambiguous]
        raise table.make_table_error(format_ambiguous_marker_message(in_row_order), row)
    # Among several columns an empty cell may mean 0, so by default it does not drop its row.
    quantifier = all if options.unlabelled is None else any
    table.drop_rows([quantifier(cell in missing for cell in row) for row in rows], "no label")


def format_ambiguous_marker_message(values: list[str]) -> str:
    argument = shlex.quote(",".join(values[:_MAX_LISTED_MARKERS]))
    return (
        f"{format_truncated_list(list(map(repr, values)))} may be a label or a missing value. To "
        f"exclude such rows, pass --unlabelled={argument}. To keep them, pass --unlabelled ''."
    )


def find_sentinels(columns: list[list[str]], task: Task | None) -> set[str]:
    """Return the numbers, such as -1 or 999, that lie apart from the rest of their column."""
    value_sets = [set(cells) for cells in columns]
    value_sets.append(set().union(*value_sets))  # -1 may share a column with only 0 or only 1
    sentinels = set()
    for values in value_sets:
        numbers = {value: parse_number(value) for value in values if NUMBER.fullmatch(value)}
        if task != "regression" or not set(numbers.values()) <= {-1, 0, 1}:
            sentinels |= _find_conventional_sentinels(numbers)
        sentinels |= _find_extreme_outliers(numbers)
    return sentinels


def _find_conventional_sentinels(numbers: dict[str, float]) -> set[str]:
    candidates = set(filter(_SENTINEL.fullmatch, numbers))
    others = [number for value, number in numbers.items() if value not in candidates]
    if len(others) < 2:
        return set()
    low, high = min(others), max(others)
    return {
        value
        for value in candidates
        if numbers[value] < 0 <= low or _is_isolated(numbers[value], (low, high), 2)
    }


def _find_extreme_outliers(numbers: dict[str, float]) -> set[str]:
    """Return a whole minimum or maximum that is far from all else, such as -32768."""
    values = sorted(numbers, key=numbers.__getitem__)
    if len(values) < 10:
        return set()
    inner_range = numbers[values[1]], numbers[values[-2]]
    extremes = [value for value in (values[0], values[-1]) if numbers[value].is_integer()]
    return {value for value in extremes if _is_isolated(numbers[value], inner_range, _OUTLIER_GAP)}


def _is_isolated(number: float, bounds: tuple[float, float], range_multiple: float) -> bool:
    low, high = bounds
    return max(low - number, number - high) > range_multiple * (high - low)


def _find_words_among_numbers(counts: dict[str, int]) -> set[str]:
    """Return the words in a column of mostly numbers, unless they form a series like J, Q, K."""
    numeric = {value for value in counts if _LIST_OF_NUMBERS.fullmatch(value)}
    words = counts.keys() - numeric
    number_counts = [counts[value] for value in numeric]
    if numeric <= {"[]"}:
        return set()
    has_numeric_majority = 2 * sum(number_counts) > sum(counts.values())
    if len(words) < 3:
        return words if has_numeric_majority or len(numeric) > len(words) else set()
    is_series = 2 * min(counts[word] for word in words) >= median(number_counts) > 1
    return words if has_numeric_majority and not is_series else set()


def _find_placeholders(counts: Counter[str], column: str) -> set[str]:
    """Return the values among names that are placeholders, or a repeated header."""
    placeholders = {value for value in counts if _PLACEHOLDER.fullmatch(value.lower())}
    if "None" in counts and not any(value[:1].isupper() for value in counts if value != "None"):
        placeholders.add("None")  # as Python prints it, unlike the other names
    max_stray_count = median(counts.values()) / 3  # a column `tumor` can have a class "tumor"
    headers = {value for value in counts if value.casefold() == column.casefold()}
    return placeholders | {value for value in headers if counts[value] <= max_stray_count}
