"""The rules for a head that does not use what the features contain."""

import math

from sfda_lightning.callbacks.diagnosis.criteria import (
    EXPLODED_WEIGHT_CHANGE,
    LARGE_WEIGHT_CHANGE,
    LENIENT_Z,
    MIN_EFFECT,
    STRICT_Z,
    has_fit_training_data,
    holds_throughout_fault_window,
    is_above_chance,
)
from sfda_lightning.callbacks.diagnosis.curves import HistoryPoint, RunCurves
from sfda_lightning.callbacks.diagnosis.findings import (
    LOWER_BACKBONE_RATE_ADVICE,
    LOWER_RATE_ADVICE,
    RAISE_HEAD_RATE_ADVICE,
    DiagnosisFinding,
    make_finding,
)


def detect_head_worse_than_probe(curves: RunCurves) -> DiagnosisFinding | None:
    last = curves.last
    head_key, probe_key = curves.head_key, curves.probe_key

    def is_head_worse_than_probe(point: HistoryPoint) -> bool:
        # 20% below the probe or, near a perfect value, 50% more errors than the probe.
        min_lag = max(MIN_EFFECT, min(0.2 * point[probe_key], 0.5 * (1 - point[probe_key])))
        if curves.probe_has_more_data:  # the probe then outperforms even a well-trained head
            min_lag = math.inf if has_fit_training_data(point) else 0.2 * point[probe_key]
        lag = point.get_value_with_standard_error(probe_key) - point.get_value_with_standard_error(
            head_key
        )
        return lag.is_significantly_positive(STRICT_Z, min_lag) and is_above_chance(curves, point)

    if not (
        curves.has_enough_steps_to_diagnose
        and holds_throughout_fault_window(curves, is_head_worse_than_probe)
    ):
        return None
    if not curves.finished:
        first = curves.fault_window_points[0]
        is_improving = last[head_key] - first[head_key] > 0.2 * (first[probe_key] - first[head_key])
        has_dropped = _has_head_metric_dropped(curves)
        if is_improving or has_dropped or curves.is_learning_rate_warming_up("head_learning_rate"):
            return None
    return make_finding(
        "head_lagging",
        last,
        f"The head's {curves.metric_name} is {last[head_key]:.3f}, but a linear probe of the same "
        f"features reaches {last[probe_key]:.3f}.",
        _choose_advice(curves),
        head=last[head_key],
        probe=last[probe_key],
        error=(
            last.get_value_with_standard_error(probe_key)
            - last.get_value_with_standard_error(head_key)
        ).error,
    )


def _choose_advice(curves: RunCurves) -> str:
    last = curves.last
    if last["head_learning_rate"] == 0 and curves.get_metric_maximum("head_learning_rate") == 0:
        return "Give the head's parameters to the optimizer, with a rate above 0."
    if last["weight_change"] > EXPLODED_WEIGHT_CHANGE or _has_head_metric_dropped(curves):
        return LOWER_RATE_ADVICE
    if last["weight_change"] > LARGE_WEIGHT_CHANGE:  # the head cannot follow the features
        return LOWER_BACKBONE_RATE_ADVICE
    if has_fit_training_data(last):  # the head has learned, but from other data than the probe
        return "Check that the training data is labeled and preprocessed like the scored data."
    return RAISE_HEAD_RATE_ADVICE


def _has_head_metric_dropped(curves: RunCurves) -> bool:
    key = curves.head_key
    best = curves.find_point_with_max_value(key).get_value_with_standard_error(key)
    drop = best - curves.last.get_value_with_standard_error(key)
    return drop.is_significantly_positive(LENIENT_Z, MIN_EFFECT)
