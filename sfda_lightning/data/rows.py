"""Detect a table's path column, and from it the header and the data rows."""

from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from sfda_lightning.data.files import has_image_suffix, select_evenly_spaced
from sfda_lightning.data.locating import ImageLocator, iter_image_file_locators
from sfda_lightning.data.names import (
    find_segmentation_mask_keyword,
    format_truncated_list,
    split_name_into_words,
    strip_case_and_punctuation,
)
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.table_io import Rows, convert_frame_to_rows, read_table_rows_as_strings

_PATH_WORDS = {"path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img"}
_HEADER_WORDS = {*_PATH_WORDS, "id", "label", "labels", "class", "target", "split"}
_MAX_HEADER_CANDIDATES = 50
_SAMPLE_ROW_COUNT = 200
_MAX_LISTED_COLUMNS = 40
_FRAME_FILE = Path("DataFrame")  # names a frame in messages, and resolves its paths from "."


@dataclass
class LabelTable:
    """The rows of a table that refer to an image, as columns of strings.

    Attributes:
        source: The table's name in error messages.
        paths: Each row's file, or for a dataset's labels the item's name.
        columns: The cells of every column except the path column.
        locations: Each row's file and line, for error messages.
        left_out: The reason for each excluded row, by path or location.
        notes: How class names with several spellings were read.
    """

    source: str
    path_column: str
    paths: list[Any]
    columns: dict[str, list[str]]
    locations: list[str]
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def resolve_column_name(self, name: str) -> str:
        """Return the column that matches ``name``, ignoring case and punctuation."""
        if name in self.columns:
            return name
        matches = [
            column
            for column in self.columns
            if strip_case_and_punctuation(column) == strip_case_and_punctuation(name)
        ]
        if len(matches) != 1:
            raise self.make_table_error(f"expected one column named {name!r}, got {len(matches)}.")
        return matches[0]

    def resolve_column_names(self, names: str) -> list[str]:
        """Resolve comma-separated ``names``, or one name that contains a comma."""
        is_single = any(
            strip_case_and_punctuation(names) == strip_case_and_punctuation(column)
            and "," in column
            for column in self.columns
        )
        requested = [names] if is_single else names.split(",")
        return [self.resolve_column_name(name) for name in requested if name]

    def drop_rows(self, mask: list[bool], reason: str) -> None:
        """Remove the rows where ``mask`` is true, and record ``reason`` in ``left_out``."""
        if all(mask):
            raise self.make_table_error(f"every row has {reason}.")
        self.left_out |= {str(path): reason for path in compress(self.paths, mask)}
        keep = [not is_dropped for is_dropped in mask]
        self.paths = list(compress(self.paths, keep))
        self.locations = list(compress(self.locations, keep))
        self.columns = {name: list(compress(cells, keep)) for name, cells in self.columns.items()}

    def make_table_error(self, message: str, row: int | None = None) -> ValueError:
        if row is not None:
            return ValueError(f"{self.locations[row]}: {message}")
        names = format_truncated_list([self.path_column, *self.columns], _MAX_LISTED_COLUMNS)
        return ValueError(f"{self.source}: {message} Its columns are {names}.")


def read_label_table(file: Path, options: DataOptions) -> LabelTable:
    """Read a table, and resolve each row's image path."""
    return _parse_table_rows(file, read_table_rows_as_strings(file), options)


def read_frame_table(frame: Any, options: DataOptions) -> LabelTable:
    """Like ``read_label_table``, for a pandas DataFrame."""
    return _parse_table_rows(_FRAME_FILE, convert_frame_to_rows(frame), options)


def _format_row_location(file: Path, line: int) -> str:
    return f"{file}, row {line - 1}" if file is _FRAME_FILE else f"{file}, line {line}"


def _parse_table_rows(file: Path, rows: Rows, options: DataOptions) -> LabelTable:
    if len(rows) < 2:
        raise ValueError(f"{file} has no rows of images and labels.")
    locator, candidates = _find_candidate_path_columns(file, rows, options)
    header_line, header = _find_table_header_row(rows, locator, candidates[0])
    body = {line: row for line, row in rows.items() if line > header_line and row != header}
    names = _validate_rows_and_name_columns(file, header, body, has_fixed_width=0 in rows)
    _reject_second_header(file, header, body, candidates[0])
    if options.path_column:
        requested = strip_case_and_punctuation(options.path_column)
        indices = [
            index
            for index in candidates
            if index in names and strip_case_and_punctuation(names[index]) == requested
        ]
        if not indices or not any(
            locator.find_files_matching_cell(row[indices[0]]) for row in body.values()
        ):
            raise ValueError(
                f"{file}: --path-column must be a column of images, got {options.path_column!r}. "
                "Its columns are "
                f"{format_truncated_list(list(names.values()), _MAX_LISTED_COLUMNS)}."
            )
        path_index = indices[0]
    else:
        if names.keys().isdisjoint(candidates):  # a data frame's index has no name
            names[candidates[0]] = str(candidates[0] + 1)
        path_index = _infer_path_column(file, names, body, locator, candidates)
    path_column = names.pop(path_index)

    paths, left_out = {}, {}
    for line, row in body.items():
        cell = row[path_index]
        if path := locator.resolve_cell_to_image_file(cell, row, file):
            paths[line] = path
        elif has_image_suffix(cell):  # a missing file, which decoding reports
            paths[line] = locator.join_cell_to_root_directory(cell)
        else:  # totals, units or a comment
            left_out[_format_row_location(file, line)] = "names no image file"
    columns = {name: [body[line][index] for line in paths] for index, name in names.items()}
    locations = [_format_row_location(file, line) for line in paths]
    return LabelTable(str(file), path_column, list(paths.values()), columns, locations, left_out)


def _find_candidate_path_columns(
    file: Path, rows: Rows, options: DataOptions
) -> tuple[ImageLocator, list[int]]:
    """Return the locator with the most matches, and the columns that it matches, best first."""
    sample = select_evenly_spaced(list(rows.values()), _SAMPLE_ROW_COUNT)
    top_rows = list(rows.values())[:_MAX_HEADER_CANDIDATES]
    columns = {index: {row[index] for row in sample} - {""} for index in range(len(top_rows[0]))}
    requested = strip_case_and_punctuation(options.path_column or "")
    preferred = []
    if not options.path_column:  # row numbers can match file stems by chance
        for index, cells in columns.items():
            if 2 * sum(map(has_image_suffix, cells)) > len(sample):
                preferred.append(index)
    elif not requested.isdecimal():
        for row in top_rows[:5]:
            preferred += [
                index
                for index, cell in enumerate(row)
                if cell and strip_case_and_punctuation(cell) == requested
            ]

    best_locator = None
    best_counts: dict[int, int] = {}
    for locator in iter_image_file_locators(file, options.images):
        counts = {
            index: locator.count_cells_matching_files(columns[index])
            for index in preferred or columns
        }
        if max(counts.values()) > max(best_counts.values(), default=0):
            best_locator, best_counts = locator, counts
        if 2 * max(counts.values()) >= len(sample):
            break
    if best_locator is None:
        header = list(filter(None, max(top_rows, key=_count_filled_cells)))
        last_row = list(filter(None, sample[-1]))
        remedy = "Pass the image directory as --images."
        if {"{…}", "<bytes>"}.intersection(last_row):
            remedy = "For images stored in cells, pass a Hugging Face `Dataset` in Python."
        raise ValueError(
            f"{file}: no column refers to image files under {options.images or file.parent}. "
            f"Its columns are {format_truncated_list(header, _MAX_LISTED_COLUMNS)}, and its last "
            f"row is {format_truncated_list(last_row)}. {remedy}"
        )
    candidates = sorted(best_counts, key=lambda index: -best_counts[index])
    if not options.path_column:
        max_count = max(best_counts.values())
        candidates = [index for index in candidates if 2 * best_counts[index] > max_count]
    return best_locator, candidates


def _count_filled_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def _contains_any_keyword(name: str, vocabulary: set[str]) -> bool:
    return not vocabulary.isdisjoint(
        [strip_case_and_punctuation(name), *split_name_into_words(name)]
    )


def _find_table_header_row(
    rows: Rows, locator: ImageLocator, path_index: int
) -> tuple[int, list[str]]:
    """Return the line and cells of the likeliest header above the first image, or ``(-1, [])``."""
    if 0 in rows:
        return 0, rows[0]
    min_cell_count = 2 if any(_count_filled_cells(row) > 1 for row in rows.values()) else 1
    scores: dict[int, tuple[int, int]] = {}
    for line, row in rows.items():
        if has_image_suffix(row[path_index]) or locator.find_files_matching_cell(row[path_index]):
            break
        cell_count = _count_filled_cells(row)
        if cell_count >= min_cell_count and len(scores) < _MAX_HEADER_CANDIDATES:
            keyword_count = sum(_contains_any_keyword(cell, _HEADER_WORDS) for cell in row)
            scores[line] = keyword_count, cell_count
    header_line = max(scores, key=scores.__getitem__, default=-1)
    return header_line, rows.get(header_line, [])


def _reject_second_header(file: Path, header: list[str], body: Rows, path_index: int) -> None:
    """Raise where concatenated tables have other columns, or the same ones in another order."""
    names = list(map(strip_case_and_punctuation, header))
    if not names or not names[path_index]:
        return
    for line, row in body.items():
        if has_image_suffix(row[path_index]):
            continue
        cells = list(map(strip_case_and_punctuation, row))
        is_header = cells[path_index] == names[path_index] and _count_filled_cells(row) > 1
        if cells != names and (is_header or sorted(cells) == sorted(names)):
            raise ValueError(
                f"{_format_row_location(file, line)}: a second header has other columns than the "
                f"first, got {format_truncated_list(list(filter(None, row)))}. Use the same "
                "columns in the same order throughout."
            )


def _validate_rows_and_name_columns(
    file: Path, header: list[str], body: Rows, has_fixed_width: bool
) -> dict[int, str]:
    """Validate the rows, and return the column names by index: "1", "2", ... without a header."""
    for line, row in body.items():
        if any("\n" in cell and any(map(has_image_suffix, cell.split(","))) for cell in row):
            raise ValueError(f"{file}, line {line}: a quote is never closed on this line.")
    reference_rows = [header] if any(header) else body.values()
    width = max(index + 1 for row in reference_rows for index, cell in enumerate(row) if cell)
    for line, row in body.items():
        if any(row[width:]) and not has_fixed_width:
            raise ValueError(
                f"{file}, line {line}: more cells than the header's {width}. "
                "Put quotes around a cell that contains the delimiter."
            )
    if not any(header):
        return {index: str(index + 1) for index in range(width)}
    for name in filter(None, header):
        if header.count(name) > 1:
            raise ValueError(f"{file} has two columns named {name!r}. Rename one.")
    return {index: name for index, name in enumerate(header) if name}


def _infer_path_column(
    file: Path, names: dict[int, str], body: Rows, locator: ImageLocator, candidates: list[int]
) -> int:
    """Choose among ``candidates`` by name, unless they all refer to the same files."""
    indices = [index for index in candidates if index in names]
    indices = [
        index for index in indices if not find_segmentation_mask_keyword(names[index])
    ] or indices
    indices = [
        index for index in indices if strip_case_and_punctuation(names[index]) == "path"
    ] or indices
    sample = select_evenly_spaced(list(body.values()), _SAMPLE_ROW_COUNT)
    matches = [
        [locator.find_files_matching_cell(row[index]) for row in sample] for index in indices
    ]
    if all(files == matches[0] for files in matches):
        return indices[0]
    conventional = [index for index in indices if _contains_any_keyword(names[index], _PATH_WORDS)]
    if len(conventional) != 1:
        raise ValueError(
            f"{file}: the columns {format_truncated_list([names[index] for index in indices])} all "
            "refer to image files. Choose one with --path-column."
        )
    return conventional[0]
