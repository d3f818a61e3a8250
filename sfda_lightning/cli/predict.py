"""``sfda predict``."""

import csv as csv_format
import io
import sys
from json import dumps
from pathlib import Path
from typing import Any

from rich.console import Console

from sfda_lightning.cli.console import print_lines, redirect_stdout_to_stderr
from sfda_lightning.deploy import predict
from sfda_lightning.outputs import (
    check_output_path_is_safe_to_write,
    check_path_and_write_atomically,
)
from sfda_lightning.report.tables import escape_spreadsheet_formula
from sfda_lightning.report.terminal import escape_unprintable_characters

FORMAT_VERSION = 1
_OUTPUT_KIND = "table of predictions"


def run_command(
    checkpoint: Path, paths: list[str], csv: Path | None = None, json: bool = False, **options: Any
) -> int:
    if csv is not None:
        check_output_path_is_safe_to_write(csv, _OUTPUT_KIND)
    with redirect_stdout_to_stderr():
        predictions = predict(checkpoint, paths, **options)
    for name, reason in predictions.skipped.items():
        Console(stderr=True).print(
            escape_unprintable_characters(f"Skipped: {name}: {reason}"), soft_wrap=True
        )
    rows = predictions.rows
    if not rows:
        raise ValueError(f"None of the images in {', '.join(map(str, paths))} can be read.")
    if json:
        content = {"version": FORMAT_VERSION, **vars(predictions)}
        print(dumps(content, indent=2, allow_nan=False))
        return 0
    if csv is None:
        _print_prediction_table(rows)
        return 0
    try:
        check_path_and_write_atomically(csv, _OUTPUT_KIND, _encode_predictions_as_csv(rows))
    except OSError:
        _print_prediction_table(rows)  # so that the predictions are not lost
        raise
    print(f"Wrote {len(rows):,} predictions to {csv}", file=sys.stderr)
    return 0


def _format_float_cell(cell: Any, float_format: str = ".7g") -> str:
    return format(cell, float_format) if isinstance(cell, float) else cell


def _print_prediction_table(rows: list[dict[str, Any]]) -> None:
    """Pad the columns manually: on many rows, a rich table is slower than inference."""
    lines = [list(rows[0])]
    formats = [".7g" if name.startswith("predicted_") else ".3f" for name in rows[0]]
    lines += [list(map(_format_float_cell, row.values(), formats)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print_lines(*("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def _encode_predictions_as_csv(rows: list[dict[str, Any]]) -> bytes:
    buffer = io.StringIO()
    writer = csv_format.writer(buffer)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(
            [_format_float_cell(escape_spreadsheet_formula(cell)) for cell in row.values()]
        )
    return buffer.getvalue().encode(errors="surrogateescape")
