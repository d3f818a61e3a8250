"""Figures of the values that ``SFDACallback`` records, by epoch."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sfda_lightning.records import Record
from sfda_lightning.report.figures.panel import (
    FIGURE_SIZE,
    Panel,
    add_legend,
    append_callback_prefix_to_title,
    create_curve_figure,
    draw_curve_with_error_band,
    fit_y_limits_to_curves,
    get_metric_xy_values,
    set_epoch_axis,
)
from sfda_lightning.report.verdicts.estimates import (
    describe_metric_change,
    format_stale_metric_note,
    get_comparable_expected_accuracy,
    get_earlier_checkpoint_point,
    get_last_valid_history_point,
    get_metric_with_error,
    get_task_metric_key_and_title,
    get_valid_history_points,
    is_run_at_chance,
    is_score_at_chance,
    is_scored_on_training_data,
)
from sfda_lightning.report.verdicts.verdict import describe_score_change

_RATE_LABELS = {"learning_rate": "backbone\nLR", "head_learning_rate": "head\nLR"}


def _create_axes_with_lr_subplot(
    record: Record, y_label: str, *rate_keys: str
) -> tuple[Figure, Axes]:
    """Return axes above a subplot of the first learning rate in ``rate_keys`` that was recorded."""
    figure = Figure(FIGURE_SIZE, layout="constrained")
    rate_key = next((key for key in rate_keys if get_valid_history_points(record, key)), None)
    if rate_key is None:
        axes = bottom_axes = figure.add_subplot()
    else:
        axes, bottom_axes = figure.subplots(2, sharex=True, height_ratios=[5, 1])
        epochs, rates = get_metric_xy_values(record, rate_key)
        bottom_axes.plot(epochs, rates, ".-", color="0.35", linewidth=1)
        peak = max(rates)
        scale = peak or 1
        bottom_axes.set(ylabel=_RATE_LABELS[rate_key], ylim=(-0.15 * scale, 1.2 * scale))
        bottom_axes.set_yticks([0, peak], ["0", f"{peak:.2g}"])
    axes.set_ylabel(y_label)
    set_epoch_axis(bottom_axes)
    diverged_epochs = [point["epoch"] for point in record["history"] if point.get("diverged")]
    if diverged_epochs:
        axes.axvline(diverged_epochs[0], color="C3", linestyle=":")
        xy = (diverged_epochs[0], 0.03)
        axes.annotate("diverged", xy, xycoords=("data", "axes fraction"), ha="right", color="C3")
    return figure, axes


def plot_head_and_probe_metric(record: Record) -> Panel | None:
    """Plot the task's metric (accuracy, R² or mAP) for the head and the probe."""
    head_key, name = get_task_metric_key_and_title(record)
    keys = [key for key in (head_key, f"probe_{head_key}") if get_valid_history_points(record, key)]
    if not keys:
        return None
    rate_keys = ["head_learning_rate"] if head_key in keys else []
    figure, axes = _create_axes_with_lr_subplot(record, name, *rate_keys, "learning_rate")
    artists: dict[str, Any] = {}
    for key in keys:
        label, color = ("head", "C0") if key == head_key else ("probe", "C1")
        artists[label] = draw_curve_with_error_band(axes, record, key, color=color)
    if saved := get_earlier_checkpoint_point(record):
        artists["saved checkpoint"] = axes.axvline(saved["epoch"], color="0.4", linestyle="-.")
    expected = get_comparable_expected_accuracy(record)
    if expected:
        line = axes.axhline(expected["accuracy"], color="C2", linestyle="--", linewidth=1.2)
        artists["triage expected"] = line
        if expected["low"] is not None and expected["high"] is not None:
            span = axes.axhspan(expected["low"], expected["high"], color="C2", alpha=0.1, lw=0)
            artists["triage expected"] = (span, line)
    if head_key == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    fit_y_limits_to_curves(axes, [(record, key) for key in keys], *filter(None, expected.values()))
    add_legend(figure, list(artists.values()), list(artists))
    title = name if name == "mAP" else name[0].upper() + name[1:]
    caption = _describe_head_and_probe_metric(record, head_key)
    if is_scored_on_training_data(record):
        caption += " These are training rows, so memorizing raises the curves too."
    return Panel("accuracy", append_callback_prefix_to_title(record, title), caption, figure)


def _describe_head_and_probe_metric(record: Record, head_key: str) -> str:
    subjects = {head_key: "the model's head", f"probe_{head_key}": "a probe on its features"}
    last = get_last_valid_history_point(record)
    if is_run_at_chance(record):
        results = [
            f"{subjects[key]} at {get_metric_with_error(last, key)}"
            for key in subjects
            if key in last
        ]
        return f"The run ends with {' and '.join(results)}, which cannot be told from chance."
    sentences = []
    for key, subject in subjects.items():
        values = [
            value
            for point in get_valid_history_points(record)
            if (value := get_metric_with_error(point, key))
        ]
        if values:
            change = (
                describe_metric_change(values[0], values[-1]) if values[1:] else f"is {values[0]}"
            )
            sentences.append(f"{subject.capitalize()} {change}.")
    if final := get_metric_with_error(last, head_key):
        best_point = max(
            get_valid_history_points(record, head_key), key=lambda point: point[head_key]
        )
        best = get_metric_with_error(best_point, head_key)
        if best and best.standard_error is not None and not (best - final).is_within_noise:
            epoch = best_point["epoch"]
            sentences.append(
                f"The head was best at epoch {epoch:.3g}, with {best.formatted_value}."
            )
    return " ".join(sentences)


def plot_score_by_epoch(record: Record) -> Panel:
    title = append_callback_prefix_to_title(record, "SFDA score")
    if not (points := get_valid_history_points(record)):
        return Panel("score", title, "No point could be scored.")
    first, last = points[0], points[-1]
    figure, axes = _create_axes_with_lr_subplot(record, "score", "learning_rate")
    layers = [key.removeprefix("layer/") for key in last if key.startswith("layer/")]
    artists = {
        layers[-1] if layers else "score": draw_curve_with_error_band(
            axes, record, "score", color="C4"
        )
    }
    for index, layer in enumerate(layers[:-1]):
        artists[layer] = draw_curve_with_error_band(
            axes, record, f"layer/{layer}", color=f"C{5 + index}"
        )
    scores = [point["score"] for point in points]
    chance = last.get("chance")
    # A chance line far below the curve would flatten the curve.
    if chance is not None and min(scores) - chance <= (max(scores) - chance) / 2 + 0.05:
        artists["chance"] = axes.plot(*get_metric_xy_values(record, "chance"), ":", color="0.4")[0]
    add_legend(figure, list(artists.values()), list(artists))

    if is_score_at_chance(record, first) and is_score_at_chance(record, last):
        caption = f"The score ends at {last['score']:.3f}, which noise would also earn."
    elif first is last:
        caption = f"The features' score is {get_metric_with_error(last, 'score')}."
    else:
        caption = f"The features' score {describe_score_change(first, last)}."
    if chance is not None:
        caption += f" Chance is {chance:.3f}."
    if record["variant"] != "heldout":
        caption += " This variant is not held out, so noise can score as high."
    return Panel("score", title, caption, figure)


def plot_loss(record: Record) -> Panel | None:
    labels = {"train_loss": "training", "loss": "the scored rows"}
    if (figure := create_curve_figure(record, "loss", labels)) is None:
        return None
    sentences = []
    for key, subject in {"train_loss": "training loss", "loss": "loss on the scored rows"}.items():
        epochs, losses = get_metric_xy_values(record, key)
        if losses:
            lowest = min(losses)
            sentence = f"The {subject} ends at {losses[-1]:.3g}"
            if losses[-1] > 1.05 * lowest:
                lowest_epoch = epochs[losses.index(lowest)]
                sentence += f", after a low of {lowest:.3g} at epoch {lowest_epoch:.3g}"
            sentences.append(f"{sentence}.")
    caption = " ".join(sentences) + format_stale_metric_note(record, "score")
    return Panel("loss", append_callback_prefix_to_title(record, "Loss"), caption, figure)


def plot_backbone_change(record: Record) -> Panel | None:
    last = get_last_valid_history_point(record)
    labels = {"weight_change": "weights", "feature_change": "features"}
    layer_labels = {
        key: f"{label}, {key.partition('/')[2]}"
        for prefix, label in labels.items()
        for key in last
        if key.startswith(f"{prefix}/")
    }
    changes = [f"{label} by {last[key]:.1%}" for key, label in labels.items() if key in last]
    figure = create_curve_figure(record, "relative change", layer_labels or labels)
    if not changes or figure is None:
        return None
    figure.axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    title = append_callback_prefix_to_title(record, "Change from the frozen backbone")
    caption = f"Training changed the backbone's {' and its '.join(changes)}."
    return Panel("movement", title, caption, figure)


def plot_confmix_gap(record: Record) -> Panel | None:
    epochs, gaps = get_metric_xy_values(record, "gap")
    labels = {"first_pass": "before ConfMix", "second_pass": "after ConfMix"}
    figure = create_curve_figure(record, "score of the pass", labels) if any(gaps) else None
    if figure is None:
        return None
    _, second_pass = get_metric_xy_values(record, "second_pass")
    axes = figure.axes[0]
    axes.fill_between(
        *get_metric_xy_values(record, "first_pass"), second_pass, color="0.5", alpha=0.15
    )
    costs = dict.fromkeys(f"{gaps[index]:.3f} at epoch {epochs[index]:.3g}" for index in (0, -1))
    caption = f"Blurring hard samples with ConfMix costs the score {' and '.join(costs)}."
    return Panel("gap", append_callback_prefix_to_title(record, "The ConfMix gap"), caption, figure)
