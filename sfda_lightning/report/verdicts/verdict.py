"""The verdict on one run: a summary, findings with advice, and caveats."""

import re
from dataclasses import dataclass, field

from sfda_lightning.records import Point, Record, Run, split_record_by_score_definition
from sfda_lightning.report.verdicts.estimates import (
    RecordedValue,
    describe_metric_change,
    format_count_with_noun,
    get_checkpoint_point,
    get_earlier_checkpoint_point,
    get_head_metric_before_training,
    get_last_trained_point,
    get_metric_with_error,
    get_point_before_training,
    get_split_metric_key_and_title,
    get_task_metric_key_and_title,
    get_valid_history_points,
    is_run_at_chance,
    is_score_at_chance,
    is_scored_on_training_data,
)
from sfda_lightning.report.verdicts.findings import VerdictFinding, collect_findings


@dataclass(frozen=True)
class Verdict:
    summary: str
    findings: list[VerdictFinding] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def build_run_verdict(run: Run) -> Verdict:
    """Return the verdict on the record of the run's first ``SFDACallback``."""
    if run.sfda_records:
        return build_record_verdict(run.sfda_records[0])
    advice = "Add SFDACallback to the run for its accuracy and a diagnosis."
    return Verdict(f"{describe_lowest_loss_threshold_hit(run)} {advice}")


def build_record_verdict(record: Record) -> Verdict:
    return Verdict(
        _format_verdict_summary(record), collect_findings(record), _collect_caveats(record)
    )


def _get_initial_loss(run: Run) -> float | None:
    history = (run.reachability or {})["history"]
    return history[0].get("loss") if history and history[0]["step"] == 0 else None


def get_thresholds_below_initial_loss(run: Run) -> list[float]:
    """Return the loss thresholds below the initial loss, in descending order."""
    initial_loss = _get_initial_loss(run)
    thresholds = sorted(run.first_passage, reverse=True)
    return [loss for loss in thresholds if initial_loss is None or loss < initial_loss]


def describe_lowest_loss_threshold_hit(run: Run) -> str:
    """Describe the lowest threshold that the training loss reached, and the step."""
    initial_loss = _get_initial_loss(run)
    thresholds = get_thresholds_below_initial_loss(run)
    if not thresholds:
        return f"The training loss began at {initial_loss:.3g}, below every threshold."
    reached = [loss for loss in thresholds if run.first_passage[loss] is not None]
    missed = [loss for loss in thresholds if loss not in reached]
    subject = "The training loss"
    if initial_loss is not None:
        subject += f" began at {initial_loss:.3g} and"
    if not reached:
        return (
            f"{subject} never fell below {missed[0]:g} in "
            f"{format_count_with_noun(run.step_count, 'step')}."
        )
    step = run.first_passage[reached[-1]]
    suffix = f", but never below {missed[0]:g}" if missed else ""
    return f"{subject} fell below {reached[-1]:g} at step {step:,} of {run.step_count:,}{suffix}."


def _format_verdict_summary(record: Record) -> str:
    """Describe the saved checkpoint if it was scored, and otherwise the last point."""
    last = get_last_trained_point(record)
    if not get_valid_history_points(record):
        return "No point of this run could be scored."
    if is_scored_on_training_data(record):
        return _describe_missing_validation(record)
    if not last:
        return _describe_frozen_point(record)
    point = get_earlier_checkpoint_point(record) or last
    return _describe_reported_points(record) + _describe_expected_accuracy(record, point)


def _describe_missing_validation(record: Record) -> str:
    _, name = get_task_metric_key_and_title({"task": record["task"]})
    summary = f"This run has no validation data, so its {name} on new data is unknown."
    if expected := record["expected"]:
        summary += f" Triage expected {expected['accuracy']:.1%}, which this run cannot check."
    return summary


def _describe_frozen_point(record: Record) -> str:
    key, name = get_task_metric_key_and_title(record)
    frozen = get_point_before_training(record)
    probe = get_metric_with_error(frozen, f"probe_{key}")
    suffix = f", and a probe on them has {name} {probe}" if probe else ""
    return (
        f"Only the frozen features were scored: {get_metric_with_error(frozen, 'score')}{suffix}."
    )


def _describe_reported_points(record: Record) -> str:
    """Describe the last point, after the saved checkpoint's if that is another."""
    last = get_last_trained_point(record)
    has_diverged = record["history"][-1].get("diverged")
    if not (saved := get_earlier_checkpoint_point(record)):
        opening = f"At epoch {last['epoch']:.3g}"
        if has_diverged:
            opening = f"Before it diverged, at epoch {last['epoch']:.3g},"
        return f"{opening} {_describe_point(record, last)}."
    text = (
        f"In the saved checkpoint, from epoch {saved['epoch']:.3g}, "
        f"{_describe_point(record, saved)}."
    )
    if saved is last:
        return text
    return f"{text} At epoch {last['epoch']:.3g} {_describe_main_metric(record, last)}."


def _describe_main_metric(record: Record, point: Point) -> str:
    key, name = get_task_metric_key_and_title(record)
    if head := get_metric_with_error(point, key):
        return f"the model's {get_split_metric_key_and_title(record)[1]} is {head}"
    if probe := get_metric_with_error(point, f"probe_{key}"):
        return f"a probe on the features has {name} {probe}"
    return f"the score is {get_metric_with_error(point, 'score')}"


def _describe_point(record: Record, point: Point) -> str:
    """Describe the main metric of ``point``, and its change from the frozen point."""
    key, _ = get_task_metric_key_and_title(record)
    frozen = get_point_before_training(record)
    frozen_probe = get_metric_with_error(frozen, f"probe_{key}")
    head = get_metric_with_error(point, key)
    probe = get_metric_with_error(point, f"probe_{key}")
    summary = _describe_main_metric(record, point)
    if is_run_at_chance(record) and is_score_at_chance(record, point):
        summary += ", which cannot be told from chance"
    elif head and (baseline := get_head_metric_before_training(record)):
        summary += (
            f", {_format_above_or_below_phrase(head - baseline)} its {baseline.formatted_value} "
            "before training"
        )
        if frozen and "gain" in point and (head - baseline).is_within_noise:
            summary += f". The features' score {describe_score_change(frozen, point)}"
    # The probe is fitted on the scored rows only, so it is never compared with the head.
    elif frozen_probe and probe and head:
        summary += f". A probe on its features {describe_metric_change(frozen_probe, probe)}"
    elif frozen_probe and probe:
        summary += (
            f", {_format_above_or_below_phrase(probe - frozen_probe)} the frozen "
            f"{frozen_probe.formatted_value}"
        )
    elif frozen and len(split_record_by_score_definition(record)) == 1:
        summary += f". The features' score {describe_score_change(frozen, point)}"
    return summary


def _format_above_or_below_phrase(gain: RecordedValue) -> str:
    if gain.is_within_noise:
        return "within noise of"
    return f"{gain.formatted_absolute_difference} {'above' if gain.value >= 0 else 'below'}"


def describe_score_change(first: Point, last: Point) -> str:
    """If ``first`` is the frozen point, use the standard error that is paired by row."""
    before = get_metric_with_error(first, "score")
    after = get_metric_with_error(last, "score")
    assert before is not None
    assert after is not None
    is_paired = first["step"] == 0 and "gain_error" in last
    return describe_metric_change(
        before, after, get_metric_with_error(last, "gain") if is_paired else None
    )


def _describe_expected_accuracy(record: Record, point: Point) -> str:
    """Return a sentence with a leading space on triage's prediction, if the record has one."""
    if not (expected := record["expected"]):
        return ""
    sentence = f" Triage expected {expected['accuracy']:.1%}"
    low, high = expected["low"], expected["high"]
    if low is None or high is None:
        return f"{sentence}."
    interval = f"90% interval of {low:.1%} to {high:.1%}"
    accuracy = get_metric_with_error(point, "accuracy")
    if accuracy is None:
        return f"{sentence}, with a {interval}."
    excess = accuracy - RecordedValue(min(max(accuracy.value, low), high), 0)
    relation = "above" if excess.value > 0 else "below"
    if excess.value == 0:
        relation = "inside"
    elif excess.is_within_noise:
        relation = "within noise of"
    subject = "the run is so far" if record["finished"] is False else "the run is"
    if get_earlier_checkpoint_point(record):
        subject = "the checkpoint is"
    return f"{sentence}, and {subject} {relation} its {interval}."


def _describe_checkpoint(record: Record) -> str:
    """Return a caveat if the saved checkpoint is not that of the last point, and otherwise ""."""
    checkpoint = record.get("checkpoint")
    last = get_last_trained_point(record)
    if not checkpoint or not last:
        return ""
    criterion = f", the best by {checkpoint['monitor']}" if checkpoint["monitor"] else ""
    text = f"The saved checkpoint is {checkpoint['path']}{criterion}."
    if not (saved := get_checkpoint_point(record)):
        step = "Its step is unknown"
        if checkpoint["step"] is not None:
            step = f"Its step, {checkpoint['step']:,}, has no score"
        return f"{text} {step}, so this report describes epoch {last['epoch']:.3g}."
    if saved is last:
        return ""
    return f"{text} The findings and the samples describe the run up to epoch {last['epoch']:.3g}."


def _collect_caveats(record: Record) -> list[str]:
    caveats = []
    failures = record["failures"]
    # A point marked "failed" has no entry in `failures`, so its cause is unknown.
    failure_count = len(failures) + sum("failed" in point for point in record["history"])
    if failure_count:
        caveats.append(f"Scoring failed at {failure_count:,} of the points, which are left out.")
    if failures:
        last = failures[-1]
        caveats[-1] += f" The last was at epoch {last['epoch']:.3g}: {last['error']}"
    if is_scored_on_training_data(record) and get_valid_history_points(record):
        describe = (
            _describe_reported_points if get_last_trained_point(record) else _describe_frozen_point
        )
        caveats.append(
            f"{describe(record)} The scored rows are training data, so memorizing raises these "
            "figures too. Pass validation data to measure more than that."
        )
    if test_metrics := record.get("test"):
        figures = ", ".join(
            f"{re.sub('[/_]', ' ', name)} {get_metric_with_error(test_metrics, name)}"
            for name in test_metrics
        )
        caveats.append(f"Measured after training: {figures}.")
    if checkpoint_caveat := _describe_checkpoint(record):
        caveats.append(checkpoint_caveat)
    if record["diagnosis"] is None:
        caveats.append(
            "An earlier release wrote this record, without a diagnosis or standard errors, so "
            "any difference here may be noise."
        )
    return caveats
