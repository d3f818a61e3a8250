"""Scatter plots of the scored samples."""

import math

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sfda_lightning.records import Record, get_class_name
from sfda_lightning.report.figures.panel import (
    FIGURE_SIZE,
    Panel,
    add_legend,
    append_callback_prefix_to_title,
    create_axes,
    get_metric_xy_values,
)
from sfda_lightning.report.verdicts.estimates import (
    Z_95,
    describe_metric_change,
    get_last_valid_history_point,
    get_metric_with_error,
    get_point_before_training,
    is_score_at_chance,
)

_MAX_VECTOR_POINTS = 600  # larger scatter plots are rasterized


def _generate_scatter_jitter(count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.3, 0.3, count)


def plot_fisher_space(record: Record) -> Panel | None:
    samples = record["samples"]
    if not samples or not samples["labels"]:
        return None
    labels, class_indices = np.unique(samples["labels"], return_inverse=True)
    colormap = matplotlib.colormaps["tab10" if len(labels) <= 10 else "tab20"]
    colors = colormap(class_indices % colormap.N)
    rasterized = len(class_indices) > _MAX_VECTOR_POINTS
    figure = Figure(FIGURE_SIZE, layout="constrained")
    stage_names = {"before": "frozen", "after": "fine-tuned"}
    for axes, (stage, name) in zip(figure.subplots(1, 2), stage_names.items(), strict=True):
        points = np.array(samples[stage])
        is_binary = points.shape[1] == 1  # two classes have a single Fisher direction
        y_values = (
            class_indices + _generate_scatter_jitter(len(points)) if is_binary else points[:, 1]
        )
        axes.scatter(points[:, 0], y_values, s=7, c=colors, linewidths=0, rasterized=rasterized)
        axes.set(
            title=f"{name}, {'held out' if samples['held_out'][stage] else 'as fitted'}",
            xlabel="Fisher direction 1",
            ylabel="class" if is_binary else "Fisher direction 2",
        )
        if is_binary:
            axes.set_yticks([])
    if len(labels) <= colormap.N:
        markers = [axes.plot([], [], "o", color=colormap(index))[0] for index in range(len(labels))]
        names = [get_class_name(record["classes"], label) for label in labels.tolist()]
        add_legend(figure, markers, names)
    title = append_callback_prefix_to_title(record, "The Fisher space, before and after")
    return Panel("fisher_space", title, _describe_class_separation(record), figure)


def plot_difficulty_vs_learned_epoch(record: Record) -> Panel | None:
    samples = record["samples"]
    epochs, _ = get_metric_xy_values(record, "accuracy")
    if not samples or len(epochs) < 2:
        return None
    last_epoch = epochs[-1]
    spacing = max(last_epoch, 1e-9) / (len(epochs) - 1)
    unlearned_y = last_epoch + max(spacing, last_epoch / 8)
    learned_epochs = [unlearned_y if epoch is None else epoch for epoch in samples["learned"]]
    figure, axes = create_axes(
        "frozen difficulty (1 − confidence)", "epoch from which it stays correct"
    )
    y_values = np.array(learned_epochs) + _generate_scatter_jitter(len(learned_epochs)) * spacing
    rasterized = len(y_values) > _MAX_VECTOR_POINTS
    axes.scatter(samples["difficulty"], y_values, s=8, alpha=0.45, lw=0, rasterized=rasterized)
    all_ticks = MaxNLocator(6, integer=True).tick_values(0, last_epoch)
    ticks = [tick for tick in all_ticks if 0 <= tick <= last_epoch]
    axes.set_yticks([*ticks, unlearned_y], [*(f"{tick:g}" for tick in ticks), "not yet"])
    title = append_callback_prefix_to_title(record, "Difficulty against learning time")
    return Panel("difficulty", title, _describe_difficulty_correlation(record), figure)


def _describe_class_separation(record: Record) -> str:
    if not all(record["samples"]["held_out"].values()):
        return (
            "Axes that were fitted to these samples separate even noise, so clusters prove nothing."
        )
    frozen = get_point_before_training(record)
    last = get_last_valid_history_point(record)
    if is_score_at_chance(record, frozen) and is_score_at_chance(record, last):
        return "On neither side do the classes separate beyond chance."
    before = get_metric_with_error(frozen, "probe_accuracy")
    after = get_metric_with_error(last, "probe_accuracy")
    if not (before and after):
        return "Each sample is placed by axes that were fitted without it."
    caption = (
        f"With all Fisher directions, the held-out probe {describe_metric_change(before, after)}."
    )
    if "mean_angle" in last and not is_score_at_chance(record, last):
        caption += f" The directions turned by {last['mean_angle']:.0f}° on average."
    return caption


def _describe_difficulty_correlation(record: Record) -> str:
    correlation = get_last_valid_history_point(record).get("difficulty_correlation")
    if is_score_at_chance(record, get_point_before_training(record)):
        return "The frozen score cannot be told from chance, so these difficulties mean nothing."
    if correlation is None:
        return "The difficulties or the learning times are all equal, so they have no correlation."
    # Under independence, the standard error of a rank correlation is 1 / √(n − 1).
    if abs(correlation) * math.sqrt(len(record["samples"]["labels"]) - 1) <= Z_95:
        return f"The rank correlation is {correlation:.2f}, which is within noise."
    order = "later, as SFDA assumes" if correlation > 0 else "sooner, against what SFDA assumes"
    evidence = f"rank correlation {correlation:.2f}"
    return f"Samples that were hard when frozen were learned {order} ({evidence})."
