"""Apply the rules to a history, and select the findings whose advice is compatible."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sfda_lightning.callbacks.diagnosis.backbone import (
    detect_freezable_layers,
    detect_no_score_gain,
    detect_ongoing_improvement,
    detect_unchanged_backbone,
)
from sfda_lightning.callbacks.diagnosis.batch_norm import detect_batch_norm_drift
from sfda_lightning.callbacks.diagnosis.classes import detect_ignored_classes
from sfda_lightning.callbacks.diagnosis.curves import Confusion, RunCurves
from sfda_lightning.callbacks.diagnosis.degradation import (
    detect_divergence,
    detect_end_below_start,
    detect_feature_score_drop,
    detect_head_metric_drop,
    detect_overfitting,
    has_score_dropped_early,
)
from sfda_lightning.callbacks.diagnosis.findings import (
    LOWER_BACKBONE_RATE_ADVICE,
    LOWER_RATE_ADVICE,
    RAISE_HEAD_RATE_ADVICE,
    DiagnosisFinding,
)
from sfda_lightning.callbacks.diagnosis.head import detect_head_worse_than_probe
from sfda_lightning.choices import Task


def diagnose(
    history: Sequence[Mapping[str, float]],
    task: Task,
    finished: bool,
    probe_has_more_data: bool = False,
    *,
    confusion: Confusion | None = None,
    class_names: Sequence[str] = (),
) -> list[DiagnosisFinding]:
    """Return a run's findings, most serious first. A healthy run has none.

    Args:
        history: The points of ``SFDACallback.history`` whose scores are comparable.
        task: The type of the targets.
        finished: Whether training has ended. If false, only persistent faults are reported.
        probe_has_more_data: Whether the probe learns from far more rows than the model does.
        confusion: The head's last confusion matrix, as in a run record's ``errors``.
        class_names: The names for the indices in ``confusion``.

    Example:
        >>> frozen = {"epoch": 0, "score": 0.7, "gain": 0, "gap": 0, "chance": 0.1}
        >>> last = frozen | {"epoch": 5, "score": 0.2, "gain": -0.5}
        >>> history = [point | {"score_error": 0.02} for point in (frozen, last)]
        >>> [finding.kind for finding in diagnose(history, "classification", finished=True)]
        ['collapsed']
    """
    curves = RunCurves(history, task, finished, probe_has_more_data, confusion or ())
    if divergence := detect_divergence(curves):
        return [divergence]
    findings = list(filter(None, _detect_training_faults(curves)))
    if ignored_classes := detect_ignored_classes(curves, class_names):
        findings = _add_ignored_classes(curves, findings, ignored_classes)
    if not any(finding.kind == "not_moving" for finding in findings):
        findings += filter(None, [detect_freezable_layers(curves)])
    return findings


def _detect_training_faults(curves: RunCurves) -> list[DiagnosisFinding | None]:
    """Omit findings that a more serious fault explains, or whose advice contradicts its fix."""
    head_lag = detect_head_worse_than_probe(curves)
    overfitting = detect_overfitting(curves)
    collapse = detect_feature_score_drop(curves)
    # Overfitting also degrades the features, but later in the run, and it needs a different fix.
    if overfitting and not (collapse and has_score_dropped_early(curves)):
        return [overfitting]
    degradation = collapse or detect_head_metric_drop(curves)
    # A lagging head explains a low accuracy, but not a low score.
    degradation = degradation or detect_end_below_start(curves, ignore_head=bool(head_lag))
    # An undertrained head already explains a lack of gain.
    not_helping = None if head_lag else detect_no_score_gain(curves)
    head_advice = head_lag.advice if head_lag else None
    if drift := detect_batch_norm_drift(curves, degradation or not_helping):
        # No learning rate causes this drift, so the head's may also be too low.
        return [drift, head_lag if head_advice == RAISE_HEAD_RATE_ADVICE else None]
    if degradation:
        return [degradation]
    if head_advice in (LOWER_RATE_ADVICE, LOWER_BACKBONE_RATE_ADVICE):
        return [head_lag]
    not_moving = detect_unchanged_backbone(curves)
    return [head_lag, not_moving or not_helping or detect_ongoing_improvement(curves)]


def _add_ignored_classes(
    curves: RunCurves, findings: list[DiagnosisFinding], ignored_classes: DiagnosisFinding
) -> list[DiagnosisFinding]:
    """Decide whether the ignored classes are the cause of ``findings``, or an effect."""
    kinds = [finding.kind for finding in findings]
    if "collapsed" in kinds:
        return findings
    # A much lower loss on the training data means that it has few rows of these classes.
    if curves.last["train_loss"] < curves.last["loss"] / 3:
        drift = [finding for finding in findings if finding.kind == "batch_norm_drift"]
        return [*drift, ignored_classes]
    is_rare = ignored_classes.evidence["relative_frequency"] < 0.5
    if findings and not is_rare:
        ignored_classes = replace(ignored_classes, advice=findings[0].advice)
    return [*findings, ignored_classes]
