"""``sfda test``."""

from json import dumps
from pathlib import Path
from typing import Any

from sfda_lightning.choices import METRIC_NAMES, Task
from sfda_lightning.cli.console import (
    format_sfda_command_line,
    print_lines,
    redirect_stdout_to_stderr,
)
from sfda_lightning.data.names import format_truncated_list
from sfda_lightning.deploy import evaluate
from sfda_lightning.report.tables import TextTable
from sfda_lightning.report.terminal import create_console, print_table

_MAX_TABLE_ROWS = 5
_MAX_LISTED_CLASSES = 12
_SPLIT_TITLES = {"test": "Test", "val": "Validation", "all": "Overall"}
_METRIC_TITLES = {
    "accuracy": "accuracy",
    "mean_average_precision": "mean average precision",
    "r2": "R²",
}
_COLUMNS = {
    "samples": ("images", "{:,}"),
    "precision": ("precision", "{:.1%}"),
    "recall": ("recall", "{:.1%}"),
    "f1": ("F1", "{:.1%}"),
    "taken_for": ("most often taken for", "{}"),
    "average_precision": ("average precision", "{:.1%}"),
    "r2": ("R²", "{:.3f}"),
    "mean_absolute_error": ("mean absolute error", "{:.4g}"),
}


def run_command(checkpoint: Path, data: str, json: bool = False, **options: Any) -> int:
    with redirect_stdout_to_stderr():
        result = evaluate(checkpoint, data, **options)
    if json:
        print(dumps(result, indent=2, allow_nan=False))
        return 0
    print_lines(*format_evaluation_lines(_SPLIT_TITLES[result["split"]], result))
    if not result["lists_all_training_samples"]:
        print_lines(
            "The checkpoint does not list all its training images, so some of these may be those."
        )
    if result["task"] != "regression":
        print_lines(
            f"Macro precision: {result['macro_precision']:.1%}, "
            f"recall: {result['macro_recall']:.1%}, F1: {result['macro_f1']:.1%}",
            f"Expected calibration error: {result['calibration_error']:.3f}",
        )
    print_lines(*(f"Skipped: {name}: {reason}\n" for name, reason in result["skipped"].items()))
    print_table(_build_worst_classes_table(result), create_console())
    if result["task"] == "classification":
        _print_confusion_matrix(result["confusion_matrix"])
    print_lines(f"Next: {format_sfda_command_line('export', checkpoint, 'exported')}")
    return 0


def format_evaluation_lines(title: str, result: dict[str, Any]) -> list[str]:
    """Return the figure without leaks, the one on the whole split, and what they can hide."""
    whole_split = _format_metric(result["task"], result["whole_split"])
    lines = [f"{title} {format_evaluation_summary(result)}", f"  On the whole split, {whole_split}"]
    if "balanced_accuracy" in result:
        lines.insert(1, f"  Balanced accuracy: {result['balanced_accuracy']:.1%}")
    if result.get("ignored_classes"):
        names = format_truncated_list(result["ignored_classes"], _MAX_LISTED_CLASSES)
        lines.append(f"  Ignored classes, never or almost never predicted: {names}")
    if result.get("has_digest_only_run"):
        lines.append(
            "  The checkpoint has only the digests of some training images. Unless those are in "
            "DATA, their re-encoded copies and their groups cannot be recognized."
        )
    return lines


def format_evaluation_summary(result: dict[str, Any]) -> str:
    text = _format_metric(result["task"], result)
    if result["trained_on"]:
        text += f", leaving out {result['trained_on']:,} that the model was trained on"
    if result["leaked"]:
        text += f"; left out for leaking from the training images: {result['leaked']:,}"
    return text


def _format_metric(task: Task, figures: dict[str, Any]) -> str:
    metric = METRIC_NAMES[task]
    format_spec = ".3f" if metric == "r2" else ".1%"
    score, low, high = (format(figures[key], format_spec) for key in (metric, "low", "high"))
    text = f"{_METRIC_TITLES[metric]}: {score} (95% interval {low} to {high})"
    return f"{text} on {figures['samples']:,} images"


def _build_worst_classes_table(result: dict[str, Any]) -> TextTable:
    rows = result["classes"][:_MAX_TABLE_ROWS]
    name_header = "class" if "accuracy" in result else "target"
    columns = {name_header: [row["name"] for row in rows]}
    for key, (header, pattern) in _COLUMNS.items():
        if key in rows[0]:
            columns[header] = ["" if row[key] is None else pattern.format(row[key]) for row in rows]
    class_count = len(result["classes"])
    if class_count == len(rows):
        return TextTable("Worst first", columns)
    return TextTable(f"The worst {len(rows)} of {class_count:,}", columns)


def _print_confusion_matrix(matrix: dict[str, Any] | None) -> None:
    if matrix is None or len(matrix["classes"]) > _MAX_LISTED_CLASSES:
        return
    # The headers are indices: names would not fit, and rich parses markup in a header.
    columns = {"class": [f"{index}: {name}" for index, name in enumerate(matrix["classes"])]}
    for index, counts in enumerate(zip(*matrix["counts"], strict=True)):
        columns[str(index)] = list(map(str, counts))
    title = "Confusion matrix: a row for each label, a column for each prediction"
    print_table(TextTable(title, columns), create_console())
