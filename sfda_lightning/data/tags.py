"""Parse cells that hold several labels, such as "cat|dog", "['cat', 'dog']" or "[1, 0, 1]"."""

import re
from collections import Counter
from collections.abc import Sequence

from sfda_lightning.choices import Task
from sfda_lightning.data.cells import (
    BOOLEANS,
    NUMBER_WITH_THOUSANDS,
    is_number_or_boolean,
    normalize_cell,
    parse_list_cell,
)
from sfda_lightning.data.missing import MISSING_VALUES, is_missing_label
from sfda_lightning.data.rows import LabelTable

_MIN_MULTILABEL_FRACTION = 0.02


def parse_multilabel_cells(cells: list[str]) -> list[list[str]]:
    """Split every cell at the column's separator, which is a space only if it has no other."""
    values = set(cells)
    if any(re.search("[|;]", value) for value in values):
        separators = "|;"
    elif any("," in value or parse_list_cell(value) is not None for value in values):
        separators = ","
    else:
        separators = " "
    tags = {value: _split_cell_into_labels(value, separators) for value in values}
    known_tags = {tag for labels in tags.values() for tag in labels}
    for value in values:  # "cat, dog" among cells like "cat|dog"
        labels = _split_cell_into_labels(value, "|;,")
        if separators != " " and known_tags.issuperset(labels):
            tags[value] = labels
    return [tags[cell] for cell in cells]


def _split_cell_into_labels(cell: str, separators: str) -> list[str]:
    labels = parse_list_cell(cell)
    if labels is None:
        labels = list(map(normalize_cell, re.split(f"[{separators}]", cell)))
    return list(filter(None, labels))


def unwrap_single_label_lists(cells: list[str]) -> list[str]:
    """Rewrite "['cat']" as "cat", and "cat|" too if another cell is "cat"."""
    values = set(cells)
    unwrapped = {}
    for value in values:
        tag, *other_tags = _split_cell_into_labels(value, "|;") or [value]
        is_literal = re.match(r"""[\[({] ?(b?['"]|[-.\d]|True|False)""", value)
        is_wrapped = is_literal or (tag in values and re.search(r"[|;\]]", value))
        unwrapped[value] = tag if is_wrapped and not other_tags else value
    return [unwrapped[cell] for cell in cells]


def split_vector_cells(
    table: LabelTable, cells: list[str], task: Task | None
) -> list[list[str]] | None:
    """Return each cell's items if the cells are numeric vectors, or None if they are not.

    A vector has one value for each target, where a list of tags has the indices of those that
    apply. Missing cells become vectors of missing items.
    """
    values = [value for value in dict.fromkeys(cells) if not is_missing_label(value)]
    are_lists = all(parse_list_cell(value) is not None for value in values)
    vectors = dict(zip(values, parse_multilabel_cells(values), strict=True))
    items = {item.lower() for vector in vectors.values() for item in vector} - MISSING_VALUES
    lengths = Counter(map(len, vectors.values()))
    if max(lengths, default=0) < 2 or not items or not all(map(is_number_or_boolean, items)):
        return None
    length = lengths.most_common(1)[0][0]
    is_binary = items <= BOOLEANS.keys()
    if not are_lists:  # "0,5" and "1 000" are numbers, and "1.5|2.5" may be two tags
        is_number = [is_number_or_boolean(value) for value in values]
        is_number += [bool(NUMBER_WITH_THOUSANDS.fullmatch(value)) for value in values]
        is_vector = is_binary or (len(lengths) == 1 and any("." in item for item in items))
        if any(is_number) or not (is_vector or task == "regression"):
            return None

    are_indices = all(map(str.isdecimal, items))
    if len(lengths) > 1:
        if are_indices and task != "regression" and (not is_binary or max(lengths) == 2):
            return None
        if task == "multilabel" and not is_binary:
            return None
        value = next(value for value in values if len(vectors[value]) != length)
        raise table.make_table_error(
            f"expected {length} values in each cell, got {len(vectors[value])} in {value!r}.",
            cells.index(value),
        )
    if not is_binary and task in ("multilabel", "classification"):
        if not items <= {"-1", "0", "1"}:
            return None
    elif are_indices and not is_binary and task is None:
        raise table.make_table_error(
            f"{values[0]!r} may be class indices or a vector of values. Pass --task multilabel or "
            "--task regression.",
            cells.index(values[0]),
        )
    return [vectors.get(cell, [""] * length) for cell in cells]


def is_multilabel(table: LabelTable, cells: list[str]) -> bool:
    """Whether ``cells`` hold several labels and not multi-word names. Raise if it is ambiguous."""
    tag_lists = parse_multilabel_cells(cells)
    rows = [row for row, tags in enumerate(tag_lists) if len(set(tags)) > 1]
    if not rows:
        return not all(tag_lists)
    cell = cells[rows[0]]
    if parse_list_cell(cell) is not None:
        return True
    is_single_outlier = len(rows) == 1 and len(cells) > 10
    is_rare = is_single_outlier or len(rows) < _MIN_MULTILABEL_FRACTION * len(cells)
    is_compositional = do_label_sets_extend_each_other(tag_lists)
    match = re.search("[|;]", cell) or re.search(",", cell)
    separator = match[0] if match else None
    if not is_rare and separator and (is_compositional or separator == "|"):
        return True
    if is_compositional or separator in ("|", ";") or _are_tags_recombined(tag_lists, separator):
        raise table.make_table_error(
            f"{cell!r} could be one label or several, like {len(rows):,} of {len(cells):,} rows. "
            "Correct it, or pass --task multilabel or --task classification.",
            rows[0],
        )
    return False


def do_label_sets_extend_each_other(tag_lists: Sequence[Sequence[str]]) -> bool:
    """Whether at least a third of the multi-tag sets are another set plus one reused tag."""
    distinct = set(map(frozenset, tag_lists))
    tag_counts = Counter(tag for tags in distinct for tag in tags)
    multi_tag_sets = [tags for tags in distinct if len(tags) > 1]
    composed_count = 0
    for tags in multi_tag_sets:
        composed_count += any(tag_counts[tag] > 1 and tags - {tag} in distinct for tag in tags)
    return 3 * composed_count >= len(multi_tag_sets)


def _are_tags_recombined(tag_lists: list[list[str]], separator: str | None) -> bool:
    """Whether most parts occur in several cells, in a way that the words of names do not."""
    distinct = set(map(tuple, tag_lists))
    tag_counts = Counter(tag for tags in distinct for tag in tags)
    if all(map(str.isdecimal, tag_counts)):
        return True
    reused = {tag for tag, count in tag_counts.items() if count > 1}
    # In "red apple" and "green pear", a word is always first or always last.
    changes_position = {tags[0] for tags in distinct} & {
        tag for tags in distinct for tag in tags[1:]
    }
    return 2 * len(reused) > len(tag_counts) and bool(separator or changes_position)
