"""Attribute a loss to BatchNorm's running statistics, which no learning rate controls."""

from sfda_lightning.callbacks.diagnosis.criteria import (
    LARGE_WEIGHT_CHANGE,
    MIN_EFFECT,
    NEGLIGIBLE_WEIGHT_CHANGE,
    SMALL_FEATURE_CHANGE,
    is_significant_score_gain,
)
from sfda_lightning.callbacks.diagnosis.curves import HistoryPoint, RunCurves
from sfda_lightning.callbacks.diagnosis.findings import (
    DiagnosisFinding,
    format_epoch,
    format_metric_start_and_end,
    format_percent,
    make_finding,
)

_MIN_STATISTICS_CHANGE = 0.05  # in standard deviations of an activation
# Statistics that only follow the weights have a ratio of 1 to 3, and drifting ones 8 or more.
_MIN_STATISTICS_TO_WEIGHT_RATIO = 5


def detect_batch_norm_drift(
    curves: RunCurves, symptom: DiagnosisFinding | None
) -> DiagnosisFinding | None:
    """Explain a dip of the score, or else ``symptom``, by statistics that outpaced the weights."""
    # Judge the first dip, since the weights keep moving after the statistics have converged.
    dip = _find_unrecovered_dip(curves)
    if dip and (curves.finished or symptom) and _have_statistics_outpaced_weights(dip):
        trend = format_metric_start_and_end("score", curves.frozen, dip)
        message = f"The score fell {trend}, and did not end clearly above its start."
        evidence = {"frozen_score": curves.frozen["score"], "score": dip["score"]}
        return _make_drift_finding(dip, message, evidence)
    if symptom is None or not _have_statistics_outpaced_weights(curves.last):
        return None
    # Constant statistics tolerate only low rates, so advise them only if something was lost.
    score_drop = curves.frozen["score"] - curves.last["score"]
    has_lost_score = score_drop > MIN_EFFECT * curves.chance_to_perfect_score_range
    if symptom.kind == "not_helping" and not has_lost_score:
        return None
    return _make_drift_finding(curves.last, symptom.message, symptom.evidence)


def _find_unrecovered_dip(curves: RunCurves) -> HistoryPoint | None:
    """Return the first point significantly below the frozen score, unless the run has a gain."""
    if is_significant_score_gain(curves, curves.compute_score_change(curves.frozen, curves.last)):
        return None
    for point in curves.points:
        if is_significant_score_gain(curves, -curves.compute_score_change(curves.frozen, point)):
            return point
    return None


def _have_statistics_outpaced_weights(point: HistoryPoint) -> bool:
    statistics_change, weight_change = point["batch_norm_change"], point["weight_change"]
    if "batch_norm_change" not in point:
        # Unmeasured statistics are the only explanation for new features from constant weights.
        has_new_features = point["feature_change"] > SMALL_FEATURE_CHANGE
        return has_new_features and weight_change < NEGLIGIBLE_WEIGHT_CHANGE
    min_change = max(_MIN_STATISTICS_CHANGE, _MIN_STATISTICS_TO_WEIGHT_RATIO * weight_change)
    return statistics_change > min_change and weight_change < LARGE_WEIGHT_CHANGE


def _make_drift_finding(
    point: HistoryPoint, message: str, evidence: dict[str, float]
) -> DiagnosisFinding:
    changes = {key: point[key] for key in ("batch_norm_change", "weight_change")}
    message += (
        f" By {format_epoch(point)} the weights had changed by "
        f"{format_percent(point['weight_change'])}"
    )
    if "batch_norm_change" in point:
        message += (
            f", and BatchNorm's running statistics by {point['batch_norm_change']:.2g} standard "
            "deviations"
        )
    advice = "Keep the backbone's BatchNorm layers in evaluation mode."
    return make_finding("batch_norm_drift", point, f"{message}.", advice, **evidence | changes)
