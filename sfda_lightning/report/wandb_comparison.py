"""The report's charts and table as one Weights & Biases group."""

import re
from collections.abc import Sequence
from typing import Any

import wandb

from sfda_lightning.records import Run
from sfda_lightning.report.figures.chart import Chart, Series
from sfda_lightning.report.figures.several_runs import build_comparison_charts
from sfda_lightning.report.tables import collect_run_columns
from sfda_lightning.report.verdicts.comparison import build_group_verdict, group_comparable_runs
from sfda_lightning.report.verdicts.verdict import Verdict


def log_comparison_to_wandb(
    runs: Sequence[Run], project: str, group: str, verdict: Verdict | None = None
) -> None:
    """Log a W&B run for each of ``runs``, and one with their table and verdict.

    W&B overlays the runs' charts, as they share their keys. An active W&B run is not affected.

    Raises:
        OSError: If W&B rejects a run, as it does without a login.
    """
    run_groups = group_comparable_runs(runs)
    try:
        for number, run_group in enumerate(run_groups, 1):
            # Runs that cannot be compared get other keys, and so other panels.
            prefix = "comparison" if number == 1 else f"comparison_{number}"
            _log_comparable_runs(run_group.runs, prefix, verdict, project=project, group=group)
    except wandb.Error as error:
        raise OSError(f"Could not log to W&B: {error}") from error


def _log_comparable_runs(
    runs: list[Run], prefix: str, verdict: Verdict | None, **settings: Any
) -> None:
    settings["reinit"] = "create_new"
    charts = [chart for charts in build_comparison_charts(runs).values() for chart in charts]
    columns = collect_run_columns(runs)
    rows = [list(row) for row in zip(*(column.values for column in columns.values()), strict=True)]
    for run, row in zip(runs, rows, strict=True):
        config = _build_config(run)
        with wandb.init(name=run.name, job_type="report", config=config, **settings) as wandb_run:
            wandb_run.summary.update(dict(zip(map(_format_key, columns), row, strict=True)))
            for chart in charts:
                for series in chart.series:
                    if series.run is run:
                        log_series = _log_scatter if chart.kind == "scatter" else _log_curve
                        log_series(wandb_run, f"{prefix}/{chart.key}", chart, series)
    with wandb.init(name=prefix, job_type="comparison", **settings) as wandb_run:
        wandb_run.summary["verdict"] = (verdict or build_group_verdict(runs)).summary
        wandb_run.log({f"{prefix}/table": wandb.Table(columns=list(columns), data=rows)})


def _format_key(label: str) -> str:
    """W&B reads a dot in a key as nesting, and a slash as a section."""
    return re.sub(r"\W+", "_", label).strip("_")


def _build_config(run: Run) -> dict[str, Any]:
    """Return the record's ``about`` with its ``settings``, which earlier releases lack."""
    config = dict(run.about)
    settings = config.pop("settings", {})
    return config | settings


def _log_curve(wandb_run: Any, key: str, chart: Chart, series: Series) -> None:
    """Log the points as history with an x axis of their own, which W&B draws as a line plot."""
    x_key = f"{key}/{_format_key(chart.x_axis.label)}"
    y_key = f"{key}/{_format_key(chart.y_axis.label)}"
    wandb_run.define_metric(x_key, hidden=True)
    wandb_run.define_metric(y_key, step_metric=x_key)
    points = [point for point in series.points if not point.is_censored]
    for index, point in enumerate(points):
        if chart.kind == "step" and index:  # W&B joins points with straight lines
            wandb_run.log({x_key: point.x, y_key: points[index - 1].y})
        wandb_run.log({x_key: point.x, y_key: point.y})


def _log_scatter(wandb_run: Any, key: str, chart: Chart, series: Series) -> None:
    """W&B's scatter plot has no error bars, so the intervals are only columns of its table."""
    labels = _format_key(chart.x_axis.label), _format_key(chart.y_axis.label)
    bounds = [f"{label}_{bound}" for label in labels for bound in ("low", "high")]
    rows = [
        [point.x, point.y, *(point.x_interval or (None, None)), *(point.y_interval or (None, None))]
        for point in series.points
        if not point.is_censored
    ]
    if rows:
        table = wandb.Table(columns=[*labels, *bounds], data=rows)
        wandb_run.log({key: wandb.plot.scatter(table, *labels, title=chart.title)})
