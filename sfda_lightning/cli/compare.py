"""``sfda compare``."""

from typing import Any

from sfda_lightning.cli.console import (
    format_sfda_command_line,
    print_lines,
    redirect_stdout_to_stderr,
)
from sfda_lightning.cli.test import format_evaluation_lines
from sfda_lightning.comparison import Comparison, compare
from sfda_lightning.report.tables import TextTable, build_ranking_table
from sfda_lightning.report.terminal import create_console, print_table

_VALIDATION_COLUMNS = {
    "classification": ("validation", ".1%"),
    "multilabel": ("validation mAP", ".3f"),
    "regression": ("validation R²", ".3f"),
}


def run_command(json: bool = False, **options: Any) -> int:
    with redirect_stdout_to_stderr():
        comparison = compare(**options)
    if json:
        print(comparison.to_json())
        return 0
    print_table(build_ranking_table(comparison.ranking.to_dict()), create_console())
    print_table(_build_comparison_table(comparison), create_console())
    lines = [f"Failed: {failure.model}: {failure.error}" for failure in comparison.failed]
    lines += [comparison.summary, *comparison.notes]
    if comparison.test is not None:
        lines += format_evaluation_lines("Test", comparison.test)
    lines += ["", f"Report: {comparison.report_path}"]
    if comparison.cheapest is not comparison.best:
        lines.append(f"Cheapest tied checkpoint: {comparison.cheapest.checkpoint_path}")
    checkpoint_path = comparison.best.checkpoint_path
    export_directory = comparison.report_path.with_name("exported")
    command = format_sfda_command_line("export", checkpoint_path, export_directory)
    print_lines(*lines, f"Checkpoint: {checkpoint_path}", f"Next: {command}")
    return 0


def _build_comparison_table(comparison: Comparison) -> TextTable:
    runs = comparison.runs
    metric_header, metric_format = _VALIDATION_COLUMNS[comparison.ranking.task]
    values_and_formats: dict[str, tuple[list[Any], str]] = {
        "model": ([run.model for run in runs], ""),
        "seed": ([run.seed for run in runs], ""),
        "frozen score": ([run.frozen_score for run in runs], ".3f"),
        "expected": ([run.expected_accuracy for run in runs], ".1%"),
        metric_header: ([run.validation_accuracy for run in runs], metric_format),
        "p-value": ([comparison.p_values.get(run.model) for run in runs], ".3f"),
        "images/s": ([run.cost["images_per_second"] for run in runs], ",.0f"),
    }
    columns = {
        header: ["" if value is None else format(value, format_spec) for value in values]
        for header, (values, format_spec) in values_and_formats.items()
    }
    return TextTable("Fine-tuned, best first", columns)
