"""A finding, and the phrases that the rules share."""

import math
from dataclasses import dataclass

from sfda_lightning.callbacks.diagnosis.curves import HistoryPoint

LOWER_RATE_ADVICE = "Divide the learning rate by 10."
LOWER_BACKBONE_RATE_ADVICE = "Divide the backbone's learning rate by 10."
RAISE_HEAD_RATE_ADVICE = "Multiply the head's learning rate by 10."
RAISE_BACKBONE_RATE_ADVICE = "Multiply the backbone's learning rate by 10."


@dataclass(frozen=True)
class DiagnosisFinding:
    """A fault detected in a run's curves, and the recommended fix.

    Attributes:
        kind: ``batch_norm_drift``, ``collapsed``, ``overfitting``, ``below_start``,
            ``head_lagging``, ``not_moving``, ``not_helping``, ``ignored_classes``,
            ``still_improving`` or ``freezable_layers``.
        message: One sentence that states the evidence, with this run's values.
        advice: One recommended action.
        epoch: The epoch of the evidence. For ``overfitting``, the best epoch.
        evidence: The values that the rule compared.
    """

    kind: str
    message: str
    advice: str
    epoch: float
    evidence: dict[str, float]


def make_finding(
    kind: str, point: HistoryPoint, message: str, advice: str, **evidence: float
) -> DiagnosisFinding:
    finite = {name: float(value) for name, value in evidence.items() if math.isfinite(value)}
    return DiagnosisFinding(kind, message, advice, point.get("epoch", 0.0), finite)


def format_epoch(point: HistoryPoint) -> str:
    return f"epoch {round(point.get('epoch', 0.0), 2):g}"


def format_metric_start_and_end(key: str, start: HistoryPoint, end: HistoryPoint) -> str:
    before, after = (f"{point[key]:.3f} at {format_epoch(point)}" for point in (start, end))
    return f"from {before} to {after}"


def format_weight_and_feature_changes(point: HistoryPoint, key_suffix: str = "") -> str:
    changes = {name: point[f"{name}_change{key_suffix}"] for name in ("weight", "feature")}
    return " and ".join(
        f"the {name}s changed by {format_percent(change)}"
        for name, change in changes.items()
        if change >= 0
    )


def format_percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
