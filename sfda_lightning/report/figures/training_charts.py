"""Line charts that overlay the runs' curves."""

from sfda_lightning.records import Run, split_record_by_score_definition
from sfda_lightning.report.figures.chart import Axis, Chart, ChartPoint, Series, build_series
from sfda_lightning.report.verdicts.comparison import (
    quote_run_name,
    select_runs_with_loss_thresholds,
)
from sfda_lightning.report.verdicts.estimates import (
    format_truncated_name_list,
    get_checkpoint_point,
    get_head_metric_before_training,
    get_metric_with_error,
    get_valid_history_points,
)
from sfda_lightning.report.verdicts.repeats import group_repeats

CENSORED_NOTE = "A cross marks a threshold that was not reached."
# By key: the axis label, and the caption's sentence on it.
SCORE_QUANTITIES = {
    "score": ("score", "The score rises as the features separate the classes better."),
    "gap": ("ConfMix gap", "The gap is what the score loses when ConfMix blurs hard samples."),
}
PROGRESS_QUANTITIES = {
    "step": ("steps", "A step is one update of the weights."),
    "distance": ("distance", "Distance is how far the weights are from their start."),
    "information": (
        "information (nats)",
        "Information measures the change in the weights against a Gaussian prior.",
    ),
}


def chart_metric_by_epoch(runs: list[Run], key: str, name: str) -> Chart:
    def list_points(run: Run) -> list[ChartPoint]:
        if not run.sfda_records:
            return []
        record = run.sfda_records[0]
        checkpoint = get_checkpoint_point(record)
        # An untrained head's point would flatten the curves.
        has_start = key.startswith("probe_") or get_head_metric_before_training(record)
        return [
            ChartPoint(
                point["epoch"], value.value, None, value.interval, is_checkpoint=point is checkpoint
            )
            for point in get_valid_history_points(record)
            if (value := get_metric_with_error(point, key)) and (point["step"] or has_start)
        ]

    series = build_series(runs, list_points)
    caption = "Bands are 95% intervals."
    if any(point.is_checkpoint for entry in series for point in entry.points):
        caption += " A ring marks the saved checkpoint, at which the runs are compared."
    axes = Axis("epoch", "count"), Axis(name, "percent" if key.endswith("accuracy") else "linear")
    return Chart(f"all_{key}", f"Each run's {name}", caption, "line", *axes, series)


def chart_score_by_progress(runs: list[Run], definition: str, key: str, x_key: str) -> Chart | None:
    """Chart a key of ``SCORE_QUANTITIES`` against one of ``PROGRESS_QUANTITIES``."""

    def list_points(run: Run) -> list[ChartPoint]:
        if definition not in run.definitions:
            return []
        record = split_record_by_score_definition(run.sfda_records[0])[definition]
        # Only the steps that both callbacks measured have a distance and a score.
        x_record = record if x_key == "step" else run.reachability
        x_points = get_valid_history_points(x_record, x_key) if x_record else []
        x_by_step = {point["step"]: point[x_key] for point in x_points}
        return [
            ChartPoint(x_by_step[point["step"]], point[key])
            for point in get_valid_history_points(record)
            if point["step"] in x_by_step and key in point
        ]

    series = build_series(runs, list_points)
    if not any(point.y for entry in series for point in entry.points):
        return None
    y_label, y_meaning = SCORE_QUANTITIES[key]
    x_label, x_meaning = PROGRESS_QUANTITIES[x_key]
    is_by_step = x_key == "step"
    chart_key = f"all_{key}" if is_by_step else f"{key}_by_{x_key}"
    title = f"{y_label[0].upper()}{y_label[1:]} against {x_label}"
    axes = Axis(x_label, "count" if is_by_step else "symlog"), Axis(y_label)
    return Chart(chart_key, title, y_meaning if is_by_step else x_meaning, "line", *axes, series)


def chart_first_passage(runs: list[Run], threshold: float | None) -> Chart:
    """Chart the steps to each loss threshold, and name the fastest run to ``threshold``."""
    timed_runs = select_runs_with_loss_thresholds(runs)

    def list_points(run: Run) -> list[ChartPoint]:
        if run not in timed_runs:
            return []
        return [
            ChartPoint(loss, run.step_count if step is None else step, is_censored=step is None)
            for loss, step in run.first_passage.items()
        ]

    caption = "There is no threshold that half of these runs reached."
    if threshold is not None:
        steps = _get_steps_to_loss_by_run(timed_runs, threshold)
        min_step = min(steps.values())
        fastest = format_truncated_name_list(
            [quote_run_name(run) for run in steps if steps[run] == min_step]
        )
        missed = [quote_run_name(run) for run in timed_runs if run not in steps]
        caption = f"{fastest} reached a training loss of {threshold:g} first, at step {min_step:,}"
        caption += f"; {format_truncated_name_list(missed)} never did." if missed else "."
    x_axis = Axis("training loss threshold", "reversed_log")
    y_axis = Axis("steps to reach it", "count")
    series = build_series(runs, list_points)
    caption += f" {CENSORED_NOTE}"
    return Chart("all_first_passage", "First passage", caption, "line", x_axis, y_axis, series)


def chart_arrivals(runs: list[Run], threshold: float) -> Chart:
    """Chart the share of each configuration's repeats that have reached ``threshold``, by step."""
    series = []
    repeated_runs = []
    for index, repeats in enumerate(group_repeats(runs)):
        members = [run for run in repeats.runs if run.reachability]
        if len(members) < 2:
            continue
        steps = sorted(_get_steps_to_loss_by_run(members, threshold).values())
        points = [ChartPoint(step, count / len(members)) for count, step in enumerate([0, *steps])]
        points.append(ChartPoint(max(run.step_count for run in members), points[-1].y))
        series.append(Series(repeats.name, index, members[0], points))
        repeated_runs += members
    reached_count = len(_get_steps_to_loss_by_run(repeated_runs, threshold))
    caption = (
        f"Of {len(repeated_runs)} runs that repeat a configuration, {reached_count} reached a "
        f"training loss of {threshold:g}."
    )
    axes = Axis("steps", "count"), Axis(f"share of runs below loss {threshold:g}", "percent")
    return Chart("arrivals", "Share of seeds that reach the loss", caption, "step", *axes, series)


def _get_steps_to_loss_by_run(runs: list[Run], threshold: float) -> dict[Run, int]:
    """Return the first-passage step of each run that reached ``threshold``."""
    return {run: step for run in runs if (step := run.first_passage[threshold]) is not None}
