"""Scatter charts of what was known before training against each run's outcome."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

import numpy as np
from scipy.stats import weightedtau

from sfda_lightning.records import Run
from sfda_lightning.report.figures.chart import Axis, Chart, ChartPoint, Series, build_series
from sfda_lightning.report.figures.panel import get_metric_xy_values
from sfda_lightning.report.verdicts.comparison import find_runs_tied_with_best
from sfda_lightning.report.verdicts.estimates import (
    get_comparable_expected_accuracy,
    get_metric_with_error,
    get_point_before_training,
    is_score_at_chance,
)
from sfda_lightning.report.verdicts.repeats import (
    get_compared_metric,
    get_compared_point,
    rank_configurations,
)

_MIN_CONFIGURATIONS_FOR_CORRELATION = 5
_PERMUTATION_COUNT = 500


def chart_metric_vs_expected_accuracy(runs: list[Run], name: str) -> Chart | None:
    def list_points(run: Run) -> list[ChartPoint]:
        accuracy = get_compared_metric(run, "accuracy")
        if accuracy is None or not (expected := get_comparable_expected_accuracy(run.records[0])):
            return []
        interval = None if expected["low"] is None else (expected["low"], expected["high"])
        return [ChartPoint(expected["accuracy"], accuracy.value, interval, accuracy.interval)]

    if not (series := build_series(runs, list_points)):
        return None
    mean_error = fmean(abs(point.y - point.x) for entry in series for point in entry.points)
    caption = (
        f"Triage was off by {100 * mean_error:.1f} points on average. Runs above the dotted line "
        "did better than expected. Horizontal bars are 90% intervals, and vertical ones 95%."
    )
    axes = Axis("expected accuracy", "percent"), Axis(name, "percent")
    title = f"Expected accuracy against {name}"
    return Chart("expected", title, caption, "scatter", *axes, series, has_diagonal=True)


def chart_metric_vs_frozen_score(
    runs: list[Run], definition: str, key: str, name: str
) -> Chart | None:
    def get_outcome(run: Run) -> ChartPoint | None:
        result = get_compared_metric(run, key)
        return None if result is None else ChartPoint(0, result.value, y_interval=result.interval)

    if not (series := _pair_with_frozen_score(runs, definition, get_outcome)):
        return None
    results = rank_configurations(runs, key)
    caption = _describe_prediction(series, f"by {name}", sign=1)
    if len(find_runs_tied_with_best(results)) == len(results) - 1:
        caption = f"All runs are within noise of the best. {caption}"
    axis = Axis(name, "percent" if key.endswith("accuracy") else "linear")
    return _build_chart("prediction", caption, axis, series)


def chart_steps_vs_frozen_score(runs: list[Run], definition: str, threshold: float) -> Chart | None:
    def get_outcome(run: Run) -> ChartPoint | None:
        if not run.reachability:
            return None
        step = run.first_passage[threshold]
        return ChartPoint(0, run.step_count if step is None else step, is_censored=step is None)

    if not (series := _pair_with_frozen_score(runs, definition, get_outcome)):
        return None
    caption = _describe_prediction(series, "by fewest steps", sign=-1)
    if any(entry.points[0].is_censored for entry in series):
        caption += " A cross marks a run that ended before it reached that loss."
    return _build_chart("time", caption, Axis(f"steps to loss {threshold:g}", "count"), series)


def chart_complexity_vs_frozen_score(runs: list[Run], definition: str) -> Chart | None:
    def get_outcome(run: Run) -> ChartPoint | None:
        step = get_compared_point(run).get("step")
        if step is None or not run.reachability:
            return None
        steps, values = get_metric_xy_values(run.reachability, "complexity", "step")
        if not (steps and steps[0] <= step <= steps[-1]):
            return None
        # `every_n_epochs` may have skipped the checkpoint's step.
        return ChartPoint(0, float(np.interp(step, steps, values)))

    if not (series := _pair_with_frozen_score(runs, definition, get_outcome)):
        return None
    caption = _describe_prediction(series, "by lowest complexity", sign=-1)
    caption += " Complexity is the training loss plus a charge for the information in the weights."
    return _build_chart("complexity", caption, Axis("complexity", "log"), series)


def _build_chart(key: str, caption: str, y_axis: Axis, series: list[Series]) -> Chart:
    title = f"Frozen score against {y_axis.label}"
    return Chart(key, title, caption, "scatter", Axis("frozen score"), y_axis, series)


def _pair_with_frozen_score(
    runs: list[Run], definition: str, get_outcome: Callable[[Run], ChartPoint | None]
) -> list[Series]:
    """Set each outcome's ``x`` to the frozen score. Return [] if there is nothing to compare."""

    def list_points(run: Run) -> list[ChartPoint]:
        if run.frozen_score is None or run.definitions[0] != definition:
            return []
        score = get_metric_with_error(run.sfda_records[0]["history"][0], "score")
        outcome = get_outcome(run)
        if score is None or outcome is None:
            return []
        return [replace(outcome, x=score.value, x_interval=score.interval)]

    series = build_series(runs, list_points)
    has_distinct_scores = len({f"{entry.points[0].x:.3f}" for entry in series}) > 1
    return series if has_distinct_scores and len({entry.name for entry in series}) > 1 else []


def _describe_prediction(series: list[Series], criterion: str, sign: int) -> str:
    """Describe how the frozen score orders the configurations. A higher ``sign * y`` is better."""
    records = [entry.run.sfda_records[0] for entry in series]
    if all(is_score_at_chance(record, get_point_before_training(record)) for record in records):
        return "No frozen score can be told from chance, so they predict nothing."
    censored_y = max(entry.points[0].y for entry in series) + 1
    pairs_by_name = defaultdict(list)
    for entry in series:
        (point,) = entry.points
        outcome = censored_y if point.is_censored else point.y
        pairs_by_name[entry.name].append((point.x, sign * outcome))
    # Repeats are averaged, as they are not independent.
    scores, outcomes = np.transpose([np.mean(pairs, axis=0) for pairs in pairs_by_name.values()])
    index = scores.round(3).argmax()  # runs from one backbone tie after rounding
    rank = 1 + (outcomes > outcomes[index]).sum()
    return (
        f"“{list(pairs_by_name)[index]}” has the highest frozen score, and ranks {rank} of "
        f"{len(scores)} {criterion}. {_describe_correlation(scores, outcomes)}"
    )


def _describe_correlation(scores: np.ndarray, outcomes: np.ndarray) -> str:
    if len(scores) < _MIN_CONFIGURATIONS_FOR_CORRELATION:
        return "That is too few for a correlation."
    tau = weightedtau(scores, outcomes).statistic
    if math.isnan(tau):
        return "The runs all tie, so there is no correlation."
    rng = np.random.default_rng(0)
    permutations = (rng.permutation(outcomes) for _ in range(_PERMUTATION_COUNT))
    p_value = fmean(weightedtau(scores, values).statistic >= tau for values in permutations)
    return (
        f"The two orders' weighted Kendall τ is {tau:.2f}, where 1 is full agreement; "
        f"{p_value:.0%} of random orders do as well."
    )
