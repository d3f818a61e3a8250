"""``sfda audit``."""

from functools import partial
from pathlib import Path
from typing import Any

from sfda_lightning.auditing import audit
from sfda_lightning.cli.console import redirect_stdout_to_stderr
from sfda_lightning.cli.output import (
    check_output_paths,
    make_csv_and_html_writers,
    run_writers_deferring_errors,
)


def run_command(
    json: bool = False, csv: Path | None = None, html: Path | None = None, **options: Any
) -> int:
    check_output_paths({"table of findings": csv, "report": html})
    with redirect_stdout_to_stderr():
        result = audit(**options)
    print_result = partial(print, result.to_json() if json else result, flush=True)
    run_writers_deferring_errors([print_result, *make_csv_and_html_writers(result, csv, html)])
    return 1 if result.failed else 0
