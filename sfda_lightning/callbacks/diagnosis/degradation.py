"""The rules for a run that gets worse."""

import math

from sfda_lightning.callbacks.diagnosis.criteria import (
    LENIENT_Z,
    MIN_EFFECT,
    SMALL_WEIGHT_CHANGE,
    STRICT_Z,
    compute_score_above_chance,
    holds_throughout_fault_window,
    is_above_chance,
    is_significant_score_gain,
)
from sfda_lightning.callbacks.diagnosis.curves import HistoryPoint, RunCurves
from sfda_lightning.callbacks.diagnosis.findings import (
    LOWER_BACKBONE_RATE_ADVICE,
    LOWER_RATE_ADVICE,
    RAISE_BACKBONE_RATE_ADVICE,
    DiagnosisFinding,
    format_epoch,
    format_metric_start_and_end,
    make_finding,
)


def detect_divergence(curves: RunCurves) -> DiagnosisFinding | None:
    if not curves.diverged_points:
        return None
    first = curves.diverged_points[0]
    message = f"The features have not been finite since {format_epoch(first)}."
    return make_finding("collapsed", first, message, LOWER_RATE_ADVICE, diverged=1)


def detect_end_below_start(curves: RunCurves, ignore_head: bool) -> DiagnosisFinding | None:
    """Report a final score or head metric below its initial value, by less than a collapse."""
    frozen, last = curves.frozen, curves.last
    if not (curves.finished and curves.has_enough_steps_to_diagnose):
        return None
    score_drop = -curves.compute_score_change(frozen, last)
    head_drop = -curves.compute_change_since_start(curves.head_key)
    probe_drop = -curves.compute_change_since_start(curves.probe_key)
    # Training is expected to gain, so one standard error suffices where the score agrees.
    z_score = 1 if score_drop.value > 0 else LENIENT_Z
    has_head_dropped = head_drop.is_significantly_positive(z_score, MIN_EFFECT)
    if has_head_dropped and not ignore_head and is_above_chance(curves, frozen):
        key, name, drop = curves.head_key, curves.metric_name, head_drop
        advice = LOWER_RATE_ADVICE
        if 0 < last["weight_change"] < SMALL_WEIGHT_CHANGE:  # only the head has been trained
            advice = RAISE_BACKBONE_RATE_ADVICE
    elif is_significant_score_gain(curves, score_drop) and not probe_drop.value < 0:
        key, name, drop = "score", "score", score_drop
        advice = _choose_lower_rate_advice(last)
    else:
        return None
    return make_finding(
        "below_start",
        last,
        f"The run ended below its start: the {name} fell "
        f"{format_metric_start_and_end(key, frozen, last)}.",
        advice,
        start=frozen[key],
        last=last[key],
        error=drop.error,
    )


def detect_feature_score_drop(curves: RunCurves) -> DiagnosisFinding | None:
    best, last = curves.find_point_with_max_value("score"), curves.last
    fraction = 0.2 if curves.finished else 0.5
    if not holds_throughout_fault_window(
        curves, lambda point: _has_score_dropped(curves, point, fraction)
    ):
        return None
    # A regression score separates the target's quartiles, so it can drop while R² improves.
    if curves.head_key == "r2" and last[curves.probe_key] >= best[curves.probe_key]:
        return None
    # While BatchNorm's running statistics lag the weights, the score dips but the loss decreases.
    if (
        not curves.finished
        and last["train_loss"] < 0.75 * curves.fault_window_points[0]["train_loss"]
    ):
        return None
    return make_finding(
        "collapsed",
        last,
        "The features got worse: the score fell "
        f"{format_metric_start_and_end('score', best, last)}.",
        _choose_lower_rate_advice(last),
        best_score=best["score"],
        score=last["score"],
        error=curves.compute_score_change(best, last).error,
    )


def _choose_lower_rate_advice(point: HistoryPoint) -> str:
    """Spare the head, which a lower rate would leave untrained."""
    if point["weight_change"] > 1:
        return "Divide the backbone's learning rate by 100."
    return LOWER_BACKBONE_RATE_ADVICE


def _has_score_dropped(curves: RunCurves, point: HistoryPoint, fraction: float) -> bool:
    """Whether ``point`` has lost ``fraction`` of an earlier best score's margin over chance."""
    best = curves.find_point_with_max_value("score")
    min_drop = max(
        fraction * compute_score_above_chance(best).value,
        MIN_EFFECT * curves.chance_to_perfect_score_range,
    )
    drop = -curves.compute_score_change(best, point)
    return point["epoch"] > best["epoch"] and drop.is_significantly_positive(STRICT_Z, min_drop)


def has_score_dropped_early(curves: RunCurves) -> bool:
    """Whether the score lost half of its margin while the training loss was still high."""
    threshold = 0.7 * curves.get_metric_maximum("train_loss")
    early_points = (point for point in curves.points if point["train_loss"] > threshold)
    return any(_has_score_dropped(curves, point, 0.5) for point in early_points)


def detect_head_metric_drop(curves: RunCurves) -> DiagnosisFinding | None:
    key = curves.head_key
    best, last = curves.find_point_with_max_value(key), curves.last
    drop = best.get_value_with_standard_error(key) - last.get_value_with_standard_error(key)
    has_dropped = drop.is_significantly_positive(STRICT_Z, max(0.2 * best[key], MIN_EFFECT))
    if not (curves.finished and has_dropped and is_above_chance(curves, best)):
        return None
    if is_significant_score_gain(
        curves, curves.compute_score_change(best, last)
    ):  # the head only lags the features
        return None
    trend = format_metric_start_and_end(key, best, last)
    return make_finding(
        "collapsed",
        last,
        f"The head got worse: its {curves.metric_name} fell {trend}.",
        LOWER_RATE_ADVICE,
        best=best[key],
        last=last[key],
        error=drop.error,
    )


def detect_overfitting(curves: RunCurves) -> DiagnosisFinding | None:
    rates = [point["learning_rate"] for point in curves.points if "learning_rate" in point]
    has_warmed_up = bool(rates) and rates[0] < max(rates) / 2
    is_annealing = has_warmed_up and rates[-2:] != [rates[-1]] * 2
    if is_annealing and not curves.finished:  # accuracy dips near the peak rate, and recovers
        return None
    key = curves.head_key
    best, last = curves.find_point_with_max_value(key), curves.last
    later = [point for point in curves.get_points_since(best["epoch"]) if "train_loss" in point]
    max_train_loss = max((point["train_loss"] for point in later), default=math.nan)
    min_loss = min((point["loss"] for point in curves.points if "loss" in point), default=math.nan)

    def has_worse_metric_and_loss(point: HistoryPoint) -> bool:
        drop = best.get_value_with_standard_error(key) - point.get_value_with_standard_error(key)
        return (
            drop.is_significantly_positive(LENIENT_Z, MIN_EFFECT) and point["loss"] > 1.1 * min_loss
        )

    if not (
        holds_throughout_fault_window(curves, has_worse_metric_and_loss)
        and last["train_loss"] < 0.9 * last["loss"]
        and last["train_loss"] < 0.7 * max_train_loss
        and is_above_chance(curves, best)
    ):
        return None
    advice = f"Stop at {format_epoch(best)}, or use its checkpoint."
    if best is curves.frozen:
        advice = "Keep the model as it was before training."
    return make_finding(
        "overfitting",
        best,
        f"The {curves.metric_name} was best at {format_epoch(best)}, with {best[key]:.3f}, and "
        f"fell to {last[key]:.3f} while the training loss fell from {max_train_loss:.3g} to "
        f"{last['train_loss']:.3g}.",
        advice,
        best_epoch=best["epoch"],
        best=best[key],
        last=last[key],
        error=(
            best.get_value_with_standard_error(key) - last.get_value_with_standard_error(key)
        ).error,
    )
