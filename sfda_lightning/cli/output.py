"""Print, save and log the result of a ranking or an audit."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from torch import distributed

from sfda_lightning.cli.console import redirect_stdout_to_stderr
from sfda_lightning.outputs import check_output_path_is_safe_to_write
from sfda_lightning.ranking.result import Ranking
from sfda_lightning.report.terminal import create_console, print_ranking


def run_ranking_command(
    compute_ranking: Callable[..., Ranking],
    json: bool = False,
    csv: Path | None = None,
    html: Path | None = None,
    wandb: str | None = None,
    **options: Any,
) -> int:
    check_output_paths({"ranking": csv, "report": html}, options.get("config"))
    with redirect_stdout_to_stderr():
        ranking = compute_ranking(**options)

    is_distributed = distributed.is_available() and distributed.is_initialized()
    if not is_distributed or distributed.get_rank() == 0:
        steps: list[Callable[[], None]] = [partial(_print_ranking_as_text_or_json, ranking, json)]
        steps += make_csv_and_html_writers(ranking, csv, html)
        if wandb is not None:
            steps.append(partial(_log_to_wandb, ranking, wandb))
        run_writers_deferring_errors(steps)
    return 0 if ranking.ranking else 1


def check_output_paths(paths: dict[str, Path | None], config_path: Path | None = None) -> None:
    """Raise if two outputs share a file, or if one of ``paths``, keyed by kind, is not writable."""
    real_paths = [os.path.realpath(path) for path in (*paths.values(), config_path) if path]
    for real_path in real_paths:
        if real_paths.count(real_path) > 1:
            raise ValueError(f"Output paths must be distinct, got {real_path} more than once.")
    for kind, path in paths.items():
        if path is not None:
            check_output_path_is_safe_to_write(path, kind)


def make_csv_and_html_writers(
    result: Any, csv: Path | None, html: Path | None
) -> list[Callable[[], None]]:
    writers = ((csv, result.save_csv), (html, result.save_html))
    return [
        partial(_save_file_and_print_path, save, path) for path, save in writers if path is not None
    ]


def run_writers_deferring_errors(steps: list[Callable[[], None]]) -> None:
    """Defer errors until every step has run, so that one failed output does not block the rest."""
    error_messages = []
    for step in steps:
        try:
            step()
        except (OSError, ValueError) as error:
            error_messages.append(str(error))
    if error_messages:
        raise OSError("\n".join(error_messages))


def _print_ranking_as_text_or_json(ranking: Ranking, json: bool) -> None:
    if json:
        print(ranking.to_json(), flush=True)
        return
    # Capture first: rich exits the process when it writes to a closed pipe.
    console = create_console()
    with console.capture() as captured:
        print_ranking(ranking.to_dict(), console)
    print(captured.get(), end="", flush=True)


def _save_file_and_print_path(save: Callable[[Path], None], path: Path) -> None:
    save(path)
    print(f"Wrote {path}", file=sys.stderr)


def _log_to_wandb(ranking: Ranking, project: str) -> None:
    import wandb

    try:
        with redirect_stdout(sys.stderr), wandb.init(project=project, job_type="triage") as run:
            ranking.log_to_wandb(run)
    except wandb.Error as error:
        raise OSError(f"Could not log to W&B: {error}") from error
