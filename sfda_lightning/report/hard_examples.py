"""The page's list of a run's hardest samples."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sfda_lightning.records import Record
from sfda_lightning.report.verdicts.estimates import (
    format_count_with_noun,
    format_stale_metric_note,
    is_run_at_chance,
)

# Returns a data URL, and raises ValueError or OSError for an unreadable file.
PreviewRenderer = Callable[[Path], str]


def build_hard_samples_view(
    record: Record, render_preview: PreviewRenderer | None
) -> dict[str, Any] | None:
    """The samples' names are relative to ``directory``. ``preview_url`` is a data URL, or empty."""
    if not (rows := (record["errors"] or {}).get("hardest")):
        return None
    paths = [Path(row["file"]) for row in rows if row["file"]]
    try:
        directory = os.path.commonpath([path.parent for path in paths])
    except ValueError:  # no paths, or paths on different drives
        directory = ""
    samples = []
    for row in rows:
        name = row["file"] or f"row {row['row']}"
        if row["file"] and directory:
            name = str(Path(name).relative_to(directory))
        confidence = f"{row['confidence']:.1%}" if record["task"] == "classification" else ""
        preview_url = _try_render_preview(row["file"], render_preview)
        samples.append(row | {"name": name, "confidence": confidence, "preview_url": preview_url})

    caption = _format_hard_samples_caption(record) + format_stale_metric_note(record, "score")
    if is_run_at_chance(record):
        caption += " As the run is at chance, their order means nothing."
    missing_count = sum(not sample["preview_url"] for sample in samples)
    if render_preview and missing_count:
        reason = "could not be read" if paths else "is not recorded"
        caption += f" No thumbnail for {missing_count} of them, whose file {reason}."
    return {"samples": samples, "caption": caption, "directory": directory}


def _format_hard_samples_caption(record: Record) -> str:
    source = record["errors"]["source"]
    rows = record["errors"]["hardest"]
    if record["task"] != "classification":
        return f"The {source}'s worst predictions."
    caption = f"The {source} gets all of them right."
    if wrong_count := sum(row["label"] != row["prediction"] for row in rows):
        correct_count = len(rows) - wrong_count
        suffix = f", and {correct_count} that it gets right" if correct_count else ""
        caption = (
            f"{format_count_with_noun(wrong_count, 'sample')} that the {source} gets wrong{suffix}."
        )
    return f"{caption} In brackets: the probe's confidence in the label."


def _try_render_preview(file: str | None, render_preview: PreviewRenderer | None) -> str:
    if not file or render_preview is None:
        return ""
    try:
        return render_preview(Path(file)) if Path(file).is_file() else ""
    except (ValueError, OSError):
        return ""
