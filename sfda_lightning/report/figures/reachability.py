"""Figures of the values that ``ReachabilityCallback`` records."""

from dataclasses import replace

from sfda_lightning.records import Record, Run
from sfda_lightning.report.figures.chart import plot_chart
from sfda_lightning.report.figures.panel import (
    Panel,
    create_axes,
    create_curve_figure,
    get_metric_xy_values,
)
from sfda_lightning.report.figures.training_charts import CENSORED_NOTE, chart_first_passage
from sfda_lightning.report.verdicts.estimates import format_stale_metric_note, is_run_at_chance
from sfda_lightning.report.verdicts.verdict import describe_lowest_loss_threshold_hit


def plot_steps_to_loss_thresholds(run: Run) -> Panel:
    caption = describe_lowest_loss_threshold_hit(run)
    if run.sfda_records and is_run_at_chance(run.sfda_records[0]):
        caption += " The scored rows are at chance, so no fall carried over to them."
    chart = chart_first_passage([run], threshold=None)
    return plot_chart(replace(chart, key="first_passage", caption=f"{caption} {CENSORED_NOTE}"))


def plot_loss_vs_weight_information(run: Run) -> Panel | None:
    record = run.reachability or {}
    nats, losses = get_metric_xy_values(record, "loss", x_key="information")
    if len(losses) < 2:
        return None
    figure, axes = create_axes(
        "information in the weights (nats)", "loss on the fixed training sample"
    )
    axes.plot(nats, losses, "o-")
    axes.locator_params("x", nbins=5)
    for name, index in {"start": 0, "end": -1}.items():
        axes.annotate(name, (nats[index], losses[index]), (5, 5), textcoords="offset points")
    endpoints = f"from {losses[0]:.3g} to {losses[-1]:.3g}"
    drops = [losses[0] - loss for loss in losses]
    caption = f"The weights took in {nats[-1]:,.0f} nats"
    if drops[-1] <= 0.05 * losses[0]:
        caption += f" and gained next to nothing: the loss went {endpoints}"
    elif run.sfda_records and is_run_at_chance(run.sfda_records[0]):
        caption += f" to bring the loss {endpoints}, and none of that shows on the scored rows"
    else:
        caption += f" to bring the training loss {endpoints}"
        index = next(index for index, drop in enumerate(drops) if drop >= 0.9 * drops[-1])
        if nats[index] < 0.95 * nats[-1]:
            fraction = nats[index] / nats[-1]
            caption += f", and the first {fraction:.0%} of them bought nine tenths of that fall"
    caption += "." + format_stale_metric_note(record, "information")
    return Panel("information", "Loss against information", caption, figure)


def plot_weight_path_length(record: Record) -> Panel | None:
    distances, path_lengths = get_metric_xy_values(record, "path_length", x_key="distance")
    if len(path_lengths) < 2:
        return None
    distance, path_length = distances[-1], path_lengths[-1]
    caption = "The weights have not moved."
    if path_length:
        caption = (
            f"The weights traveled {path_length:.3g} to end {distance:.3g} from their start, so "
            f"{max(0, 1 - distance / path_length):.0%} of their movement canceled out."
        )
    caption += format_stale_metric_note(record, "distance")
    labels = {"path_length": "path length", "distance": "distance from the start"}
    figure = create_curve_figure(record, "length in weight space", labels)
    return Panel("travel", "Distance and path length", caption, figure)


def plot_static_factor_exponent(record: Record) -> Panel | None:
    title = "The static factor, exp(−ΔV / 2T)"
    if reasons := ", and ".join(record["outside_theory"]):
        caption = f"It is left out: it assumes plain SGD at a constant rate, and here {reasons}."
        return Panel("static_factor", title, caption)
    labels = {"static_exponent": "the static factor's exponent"}
    if (figure := create_curve_figure(record, "−ΔV / 2T", labels)) is None:
        return None
    exponent = get_metric_xy_values(record, "static_exponent")[1][-1]
    if exponent > 1:
        meaning = "means that the training loss fell by more than the noise of SGD explains"
    else:
        meaning = "means that the training loss did not fall by more than the noise of SGD"
    caption = f"The exponent ends at {exponent:.3g}, which {meaning}."
    caption += format_stale_metric_note(record, "static_exponent")
    return Panel("static_factor", title, caption, figure)
