"""The thresholds and significance tests that the rules share.

A difference must exceed both several standard errors and a minimum effect size. Healthy runs warm
up, dip and recover, so until training ends a fault must also persist.
"""

import math
from collections.abc import Callable

from sfda_lightning.callbacks.diagnosis.curves import CurveEstimate, HistoryPoint, RunCurves

STRICT_Z, LENIENT_Z = 3.0, 2.0  # standard errors; lenient where a second curve must agree
MIN_EFFECT = 0.03  # as a fraction of the range from chance to a perfect score
# Relative changes. Healthy fine-tuning changes the weights by 1% to 10%, and the features by 100%.
NEGLIGIBLE_WEIGHT_CHANGE, SMALL_WEIGHT_CHANGE, EXPLODED_WEIGHT_CHANGE = 1e-4, 2e-3, 10
LARGE_WEIGHT_CHANGE = 0.08
SMALL_FEATURE_CHANGE = 0.15


def get_weight_change(curves: RunCurves) -> float:
    """Return NaN if only biases or norm layers are trained, as ``weight_change`` excludes them."""
    change = curves.last["weight_change"]
    return math.nan if change == 0 and curves.get_metric_maximum("learning_rate") > 0 else change


def compute_score_above_chance(point: HistoryPoint) -> CurveEstimate:
    return CurveEstimate(point["score"] - point["chance"], point["score_error"])


def is_significant_score_gain(curves: RunCurves, change: CurveEstimate) -> bool:
    return change.is_significantly_positive(
        LENIENT_Z, MIN_EFFECT * curves.chance_to_perfect_score_range
    )


def is_above_chance(curves: RunCurves, point: HistoryPoint) -> bool:
    """Whether the score, or the probe's accuracy, shows that the features follow the labels."""
    min_effect = MIN_EFFECT * curves.chance_to_perfect_score_range
    if compute_score_above_chance(point).is_significantly_positive(STRICT_Z, min_effect):
        return True
    probe = point.get_value_with_standard_error(curves.probe_key)
    probe_lead = probe - CurveEstimate(curves.majority_fraction, 0)
    return probe_lead.is_significantly_positive(STRICT_Z, MIN_EFFECT)


def has_fit_training_data(point: HistoryPoint) -> bool:
    return point["train_loss"] < 0.5 * point["loss"]


def holds_throughout_fault_window(
    curves: RunCurves, predicate: Callable[[HistoryPoint], bool]
) -> bool:
    return bool(curves.fault_window_points) and all(map(predicate, curves.fault_window_points))
