"""Read a data frame, or a CSV, JSON, Parquet or Excel file, as rows of strings."""

import io
import json
from pathlib import Path
from typing import Any

Rows = dict[int, list[str]]  # by line number; column names that are not a row of a file are line 0

_EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *_JSON_LINES_SUFFIXES, *_EXCEL_SUFFIXES)


def read_table_rows_as_strings(file: Path) -> Rows:
    """Return the non-empty rows, including any header, without type inference."""
    import pandas as pd  # slow to import

    suffix = file.suffix.lower()
    try:
        if suffix in _EXCEL_SUFFIXES:
            options: dict[str, Any] = {"header": None, "dtype": object, "na_filter": False}
            sheets = pd.read_excel(file, sheet_name=None, engine="calamine", **options)
            frame = _select_excel_sheet(sheets)
        elif suffix == ".parquet":
            frame = pd.read_parquet(file, dtype_backend="pyarrow")
        elif suffix == ".json":
            frame = pd.DataFrame(json.loads(file.read_text(encoding="utf-8-sig")), dtype=object)
        elif suffix in _JSON_LINES_SUFFIXES:
            text = io.StringIO(file.read_text(encoding="utf-8-sig"))
            # `dtype=False` turns off all type conversion, including that of dates.
            records = pd.read_json(text, lines=True, typ="series", dtype=False, precise_float=True)
            frame = pd.DataFrame(records.tolist(), dtype=object)
        else:
            frame = _parse_csv(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except Exception as error:  # each engine has its own exception types
        reason = str(error).strip()
        hint = " A quote is never closed." if "EOF inside string" in reason else ""
        hint += " Expected one JSON object per line." if suffix in _JSON_LINES_SUFFIXES else ""
        hint += " Expected a list with one object per image." if suffix == ".json" else ""
        raise ValueError(f"{file} cannot be read as a table: {reason}.{hint}") from error

    if suffix in (".parquet", ".json", *_JSON_LINES_SUFFIXES):
        return convert_frame_to_rows(frame)
    return _convert_cells_to_rows(frame)


def convert_frame_to_rows(frame: Any) -> Rows:
    """Return the column names and the non-empty rows, with the index unless it counts rows."""
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        is_row_number = name is None and values.dtype.kind in "iu"
        if not is_row_number and name not in frame.columns:
            frame = frame.assign(**{str(name or f"Unnamed: index {level}"): values})
    # pandas reads the index that it wrote to a CSV file as "Unnamed: 0".
    names = ["" if str(name).startswith("Unnamed: ") else str(name) for name in frame.columns]
    return {0: [name.strip() for name in names]} | _convert_cells_to_rows(frame)


def _convert_cells_to_rows(frame: Any) -> Rows:
    columns = [cells.astype(object).where(cells.notna(), "").tolist() for _, cells in frame.items()]
    rows = (list(map(convert_cell_to_string, row)) for row in zip(*columns, strict=True))
    return {line: row for line, row in enumerate(rows, 1) if any(row)}


def _select_excel_sheet(sheets: dict[str, Any]) -> Any:
    tables = {name: sheet for name, sheet in sheets.items() if sheet.shape[1] > 1}
    if len(tables) > 1:
        raise ValueError(f"expected one sheet, got {list(tables)}. Save only the label sheet")
    return next(iter((tables or sheets).values()))


def _parse_csv(text: str) -> Any:
    import pandas as pd

    if "\0" in text:  # pandas would truncate the cell there
        raise ValueError("it contains NUL characters. Save it as 'CSV UTF-8'")
    lines = [line for line in text.split("\n") if line.strip()] or [""]
    line_counts = {delimiter: sum(delimiter in line for line in lines) for delimiter in "\t;,|"}
    delimiter = max(line_counts, key=line_counts.__getitem__)
    uses_whitespace = 2 * line_counts[delimiter] < len(lines)
    column_count = max(len(line.split(None if uses_whitespace else delimiter)) for line in lines)
    return pd.read_csv(
        io.StringIO(text),
        sep=r"\s+" if uses_whitespace else delimiter,
        names=range(column_count + 1),  # so that a title above the header does not set the width
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )


def convert_cell_to_string(cell: Any) -> str:
    cell = convert_to_builtin(cell)
    if isinstance(cell, dict):  # Hugging Face's image type
        return cell.get("path") or "{…}"
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell).strip()


def convert_to_builtin(value: Any) -> Any:
    """Convert arrays, tuples and sets to lists, and the scalars in them to Python's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bytes):  # text from HDF5 or TensorFlow, or else an encoded image
        return repr(value) if len(value) < 256 else "<bytes>"
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(convert_to_builtin, value))
    return value
