"""The rules for a backbone that changes too little, or to no effect."""

from itertools import pairwise, takewhile

from sfda_lightning.callbacks.diagnosis.criteria import (
    EXPLODED_WEIGHT_CHANGE,
    LARGE_WEIGHT_CHANGE,
    LENIENT_Z,
    MIN_EFFECT,
    NEGLIGIBLE_WEIGHT_CHANGE,
    SMALL_FEATURE_CHANGE,
    SMALL_WEIGHT_CHANGE,
    STRICT_Z,
    compute_score_above_chance,
    get_weight_change,
    is_above_chance,
    is_significant_score_gain,
)
from sfda_lightning.callbacks.diagnosis.curves import CurveEstimate, RunCurves
from sfda_lightning.callbacks.diagnosis.findings import (
    LOWER_BACKBONE_RATE_ADVICE,
    RAISE_BACKBONE_RATE_ADVICE,
    DiagnosisFinding,
    format_epoch,
    format_metric_start_and_end,
    format_weight_and_feature_changes,
    make_finding,
)


def detect_unchanged_backbone(curves: RunCurves) -> DiagnosisFinding | None:
    last = curves.last
    if last["trainable_fraction"] == 0:  # frozen on purpose
        return None
    # Test the weights first: BatchNorm's statistics change the features of constant weights.
    is_static = get_weight_change(curves) < NEGLIGIBLE_WEIGHT_CHANGE
    if curves.finished:
        has_gain = is_significant_score_gain(
            curves, curves.compute_score_change(curves.frozen, last)
        )
        has_exploded = last["weight_change"] > EXPLODED_WEIGHT_CHANGE
        if not (has_gain or has_exploded):
            is_static |= last["feature_change"] < SMALL_FEATURE_CHANGE
    else:  # a backbone with a learning rate of 0 may be unfrozen later
        is_static &= last["learning_rate"] > 0 and not curves.is_learning_rate_warming_up(
            "learning_rate"
        )
    if not (is_static and curves.fault_window_points and _is_score_gain_detectable(curves)):
        return None
    advice = RAISE_BACKBONE_RATE_ADVICE
    if get_weight_change(curves) == 0:
        advice = "Unless you meant to train only the head, unfreeze the backbone and optimize it."
    return make_finding(
        "not_moving",
        last,
        f"The backbone has hardly moved: by {format_epoch(last)}, "
        f"{format_weight_and_feature_changes(last)}.",
        advice,
        weight_change=last["weight_change"],
        feature_change=last["feature_change"],
    )


def detect_no_score_gain(curves: RunCurves) -> DiagnosisFinding | None:
    frozen, last = curves.frozen, curves.last
    if last["trainable_fraction"] == 0:
        return None
    gain = curves.compute_score_change(frozen, last)
    # With too few rows, the error is too large to rule out a gain.
    is_ruled_out = gain.compute_upper_confidence_bound(LENIENT_Z) < _compute_useful_gain(curves)
    if not (curves.finished and _is_score_gain_detectable(curves) and is_ruled_out):
        return None
    # Memorized training rows can hide a gain, which the scored rows alone would show.
    start, end = (
        point.get_value_with_standard_error("margin_without_training") for point in (frozen, last)
    )
    if (end - start).value >= _compute_useful_gain(curves):
        return None
    # The head is fitted to the training data, so it may show a gain that a small probe misses.
    head_gain = last.get_value_with_standard_error(
        curves.head_key
    ) - frozen.get_value_with_standard_error(curves.probe_key)
    if is_significant_score_gain(curves, gain) or head_gain.is_significantly_positive(
        LENIENT_Z, MIN_EFFECT
    ):
        return None
    message = (
        f"Training did not improve the features: the score went from {frozen['score']:.3f} to "
        f"{last['score']:.3f}"
    )
    advice = "Keep the backbone frozen, in evaluation mode, and train only a linear head."
    if last["weight_change"] > LARGE_WEIGHT_CHANGE:
        advice = LOWER_BACKBONE_RATE_ADVICE
    elif last["weight_change"] < SMALL_WEIGHT_CHANGE:
        advice = RAISE_BACKBONE_RATE_ADVICE
    if _is_always_at_chance(curves):
        # With many classes and few rows of each, the score stays near chance on informative labels.
        accuracies = [(last, curves.head_key), (last, curves.probe_key), (frozen, curves.probe_key)]
        majority = CurveEstimate(curves.majority_fraction, 0)
        leads = [point.get_value_with_standard_error(key) - majority for point, key in accuracies]
        if any(lead.is_significantly_positive(LENIENT_Z, MIN_EFFECT) for lead in leads):
            return None
        if frozen[curves.probe_key] > 2 * majority.value:
            return None
        message += f", and chance is {last['chance']:.3f}"
        # A model memorizes random labels, unless its rate is too high to fit anything.
        if advice != LOWER_BACKBONE_RATE_ADVICE or last["train_loss"] < 0.9 * last["loss"]:
            advice = "Check that the labels belong to the inputs."
    return make_finding(
        "not_helping",
        last,
        f"{message}.",
        advice,
        frozen_score=frozen["score"],
        score=last["score"],
        error=gain.error,
    )


def _is_always_at_chance(curves: RunCurves) -> bool:
    return not (is_above_chance(curves, curves.frozen) or is_above_chance(curves, curves.last))


def _compute_useful_gain(curves: RunCurves) -> float:
    """Return the gain in score that must be ruled out for ``not_helping``."""
    lead = compute_score_above_chance(curves.frozen).value
    max_gain = curves.chance_to_perfect_score_range - lead
    is_usual_change = SMALL_WEIGHT_CHANGE <= curves.last["weight_change"] <= LARGE_WEIGHT_CHANGE
    # Nothing else then points to a fault. Near chance, a small gain is worth points of accuracy.
    if is_usual_change and not _is_always_at_chance(curves):
        return 0.15 * min(max_gain, lead)
    return 0.25 * max_gain


def detect_ongoing_improvement(curves: RunCurves) -> DiagnosisFinding | None:
    last = curves.last
    # An annealed run always improves around its midpoint and then flattens, so compare later.
    has_annealed = last["learning_rate"] < 0.25 * curves.get_metric_maximum("learning_rate")
    late = curves.find_nearest_interior_point(last["epoch"] * 0.8)
    start = late if has_annealed else curves.find_nearest_interior_point(last["epoch"] * 0.5)
    if not curves.finished or last["loss"] > start["loss"]:
        return None
    key = name = "score"
    increase = curves.compute_score_change(start, last)
    if not is_significant_score_gain(curves, increase):
        key, name = curves.head_key, curves.metric_name
        increase = last.get_value_with_standard_error(key) - start.get_value_with_standard_error(
            key
        )
        # Annealing alone improves the head.
        if has_annealed or not increase.is_significantly_positive(LENIENT_Z, MIN_EFFECT):
            return None
    second_half = curves.get_points_since(last["epoch"] * 0.5)
    drops = (-curves.compute_score_change(*pair) for pair in pairwise(second_half))
    is_recovery = any(drop.is_significantly_positive(STRICT_Z, 0) for drop in drops)
    if last[key] <= late[key] or is_recovery:
        return None
    return make_finding(
        "still_improving",
        last,
        f"The {name} was still rising at the end: {format_metric_start_and_end(key, start, last)}.",
        "Train for twice as long.",
        earlier=start[key],
        last=last[key],
        error=increase.error,
    )


def detect_freezable_layers(curves: RunCurves) -> DiagnosisFinding | None:
    last = curves.last
    names = [key.removeprefix("layer/") for key in last if key.startswith("layer/")]
    limits = {"weight_change": SMALL_WEIGHT_CHANGE, "feature_change": SMALL_FEATURE_CHANGE}

    def is_layer_unchanged(name: str) -> bool:
        return any(last[f"{key}/{name}"] < min(0.05 * last[key], limits[key]) for key in limits)

    # Freezing shortens the backward pass only for consecutive layers that start at the input.
    freezable = list(takewhile(is_layer_unchanged, names[:-1]))
    if not (curves.finished and freezable):
        return None
    layer = freezable[-1]
    return make_finding(
        "freezable_layers",
        last,
        f"Fine-tuning left the layers up to `{layer}` alone: there "
        f"{format_weight_and_feature_changes(last, f'/{layer}')}, and in the whole backbone "
        f"{format_weight_and_feature_changes(last)}.",
        f"Set `requires_grad=False` up to and including `{layer}`, if you have not yet.",
        layers=len(freezable),
        weight_change=last[f"weight_change/{layer}"],
        feature_change=last[f"feature_change/{layer}"],
    )


def _is_score_gain_detectable(curves: RunCurves) -> bool:
    """Whether the run has enough steps, and its score is significantly below a perfect score."""
    upper_bound = compute_score_above_chance(curves.last).compute_upper_confidence_bound(LENIENT_Z)
    return (
        curves.has_enough_steps_to_diagnose
        and upper_bound < (1 - MIN_EFFECT) * curves.chance_to_perfect_score_range
    )
