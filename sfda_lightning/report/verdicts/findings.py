"""A verdict's findings: those of the recorded diagnosis, and those that the report adds."""

from dataclasses import dataclass
from typing import Any, Literal

from sfda_lightning.records import Record
from sfda_lightning.report.verdicts.estimates import (
    RecordedValue,
    get_head_metric_before_training,
    get_last_trained_point,
    get_metric_with_error,
    get_point_before_training,
    get_task_metric_key_and_title,
    is_run_at_chance,
    is_score_at_chance,
    is_scored_on_training_data,
)

_HINT_KINDS = ("still_improving", "freezable_layers")  # all other kinds are faults
# The score's paired error is tiny on many rows, and an older record may have no errors at all.
_MIN_DECLINE = 0.03


@dataclass(frozen=True)
class VerdictFinding:
    name: str
    message: str
    advice: str = ""
    evidence: str = ""
    severity: Literal["good", "hint", "fault"] = "fault"  # also a CSS class


def collect_findings(record: Record) -> list[VerdictFinding]:
    diagnosis = record["diagnosis"] or []
    findings = [_build_verdict_finding(entry) for entry in diagnosis]
    has_collapsed = any(entry["kind"] == "collapsed" for entry in diagnosis)
    is_trained = bool(get_last_trained_point(record))
    last = record["history"][-1] if record["history"] else {}
    if last.get("diverged") and not has_collapsed:
        message = f"The features are NaN at epoch {last['epoch']:.3g}."
        findings.insert(0, VerdictFinding("diverged", message, "Lower the learning rate."))
    elif is_trained and is_run_at_chance(record) and not has_collapsed:
        message = "Neither the features nor the predictions follow the labels beyond noise."
        advice = "Check that the labels belong to the inputs, or score more rows."
        frozen = get_point_before_training(record)
        if frozen and not is_score_at_chance(record, frozen):
            advice = "The frozen features did, so lower the learning rate."
        # "not_helping" advises freezing the backbone, which cannot fix uninformative features.
        findings = [
            _build_verdict_finding(entry) for entry in diagnosis if entry["kind"] != "not_helping"
        ]
        findings.insert(0, VerdictFinding("at chance", message, advice))
    has_fault = any(finding.severity == "fault" for finding in findings)
    if record["finished"] is False:
        message = "Training is still going, or was cut short, so this verdict may change."
        findings.append(VerdictFinding("unfinished", message, severity="hint"))
    elif not has_fault and (message := _describe_decline_from_start(record)):
        advice = "Lower the learning rate."
        if is_scored_on_training_data(record):  # the head may have begun as a fit to these rows
            advice = "Pass validation data, to see whether new data is affected too."
        findings.insert(0, VerdictFinding("below start", message, advice))
    if not findings and record["diagnosis"] is not None and is_trained:
        message = "The diagnosis found no fault."
        if is_scored_on_training_data(record):
            message = "The diagnosis found no fault, but training data cannot show overfitting."
        findings.append(VerdictFinding("healthy", message, severity="good"))
    return findings


def _describe_decline_from_start(record: Record) -> str:
    """Describe a significant decline from the first point to the last, or return "".

    The most direct metric that changed significantly decides: the head's, the probe's or the score.
    """
    frozen = get_point_before_training(record)
    last = get_last_trained_point(record)
    key, name = get_task_metric_key_and_title(record)
    subjects = {key: f"The model's {name}"}
    if len(set(record["definitions"])) == 1:
        subjects |= {f"probe_{key}": f"The probe's {name}", "score": "The features' score"}
    for metric_key, subject in subjects.items():
        before = get_metric_with_error(frozen, metric_key)
        after = get_metric_with_error(last, metric_key)
        if before is None or after is None:
            continue
        change = after - before
        if metric_key == "score" and "gain_error" in last:
            change = RecordedValue(change.value, last["gain_error"])
        needs_min_decline = metric_key == "score" or change.standard_error is None
        if change.is_within_noise or abs(change.value) <= needs_min_decline * _MIN_DECLINE:
            continue
        if change.value < 0:
            return (
                f"{subject} ends at {after.formatted_value}, below its "
                f"{before.formatted_value} before training."
            )
        # An untrained head rises even while the features get worse.
        if metric_key != key or get_head_metric_before_training(record):
            return ""
    return ""


def _build_verdict_finding(entry: dict[str, Any]) -> VerdictFinding:
    """Convert an entry of any ``kind``, including one that a later release introduces."""
    evidence = ", ".join(
        f"{name.replace('_', ' ')} {_format_evidence_value(value)}"
        for name, value in entry["evidence"].items()
    )
    return VerdictFinding(
        name=entry["kind"].replace("_", " "),
        message=entry["message"],
        advice=entry["advice"],
        evidence=evidence,
        severity="hint" if entry["kind"] in _HINT_KINDS else "fault",
    )


def _format_evidence_value(value: Any) -> str:
    if value is None:
        return "unknown"
    return f"{value:.3g}" if isinstance(value, int | float) else str(value)
