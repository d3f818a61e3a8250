"""The charts that compare runs, by section of the page."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

from sfda_lightning.records import Run
from sfda_lightning.report.figures import prediction_charts, training_charts
from sfda_lightning.report.figures.chart import Chart, plot_chart
from sfda_lightning.report.figures.panel import Panel, add_score_definition_to_panel
from sfda_lightning.report.verdicts.comparison import (
    find_common_loss_threshold,
    select_shared_metric,
)


def build_comparison_charts(runs: list[Run]) -> dict[str, list[Chart]]:
    """Return the charts of comparable ``runs`` under "outcome", "training" and "reachability"."""
    threshold = find_common_loss_threshold(runs)
    definitions = list(dict.fromkeys(name for run in runs for name in run.definitions))

    def chart_each_definition(build: Callable[..., Chart | None], *args: Any) -> list[Chart | None]:
        # Scores of different definitions never share a figure or a correlation.
        return [
            add_score_definition_to_panel(build(runs, name, *args), name, definitions)
            for name in definitions
        ]

    outcome: list[Chart | None] = []
    if (metric := select_shared_metric(runs)) and metric[0] != "score":
        outcome.append(training_charts.chart_metric_by_epoch(runs, *metric))
        outcome += chart_each_definition(prediction_charts.chart_metric_vs_frozen_score, *metric)
        if metric[0] == "accuracy":
            outcome.append(prediction_charts.chart_metric_vs_expected_accuracy(runs, metric[1]))

    training: list[Chart | None] = []
    for keys in product(training_charts.SCORE_QUANTITIES, training_charts.PROGRESS_QUANTITIES):
        training += chart_each_definition(training_charts.chart_score_by_progress, *keys)

    reachability: list[Chart | None] = [training_charts.chart_first_passage(runs, threshold)]
    if threshold:
        reachability.append(training_charts.chart_arrivals(runs, threshold))
        reachability += chart_each_definition(
            prediction_charts.chart_steps_vs_frozen_score, threshold
        )
    reachability += chart_each_definition(prediction_charts.chart_complexity_vs_frozen_score)

    sections = {"outcome": outcome, "training": training, "reachability": reachability}
    return {
        name: [_add_prior_caveat(chart) for chart in charts if chart and chart.series]
        for name, charts in sections.items()
    }


def plot_run_comparison_panels(runs: list[Run]) -> list[Panel]:
    sections = build_comparison_charts(runs).values()
    return [plot_chart(chart) for charts in sections for chart in charts]


def _add_prior_caveat(chart: Chart) -> Chart:
    """Extend the caption if ``chart`` depends on a prior that differs between its runs."""
    records = filter(None, (series.run.reachability for series in chart.series))
    priors = {(record["prior_width"], record["beta"]) for record in records}
    if len(priors) < 2 or not ("information" in chart.key or "complexity" in chart.key):
        return chart
    caveat = "These runs differ in `prior_width` or `beta`, so their values are not comparable."
    return replace(chart, caption=caveat)
