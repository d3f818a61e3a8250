"""Grouping of comparable runs, and the verdict on each group."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

from sfda_lightning.records import Point, Run
from sfda_lightning.report.verdicts.estimates import (
    RecordedValue,
    format_count_with_noun,
    format_truncated_name_list,
    get_split_metric_key_and_title,
    get_task_metric_key_and_title,
    get_test_metric,
    is_run_at_chance,
    is_score_at_chance,
    is_scored_on_training_data,
)
from sfda_lightning.report.verdicts.repeats import (
    get_compared_point,
    group_repeats,
    rank_configurations,
    rank_runs,
)
from sfda_lightning.report.verdicts.verdict import (
    Verdict,
    build_run_verdict,
    get_thresholds_below_initial_loss,
)

_COST_CRITERIA = (
    ("images_per_second", max, "fastest", "speed"),
    ("parameters", min, "smallest", "parameters"),
)


@dataclass(frozen=True)
class RunGroup:
    """Runs that scored the same layer on the same rows, best first."""

    runs: list[Run]
    title: str = ""  # empty if this is the only group
    reason: str = ""  # why it is not comparable with the preceding groups


def group_comparable_runs(runs: Sequence[Run]) -> list[RunGroup]:
    """Return the groups, largest first."""
    runs_by_key: dict[tuple[Hashable, Hashable], list[Run]] = defaultdict(list)
    for run in runs:
        runs_by_key[_get_dataset_identity_key(run), run.about.get("layer")].append(run)
    groups = sorted(runs_by_key.values(), key=len, reverse=True)
    if len(groups) == 1:
        return [RunGroup(_sort_runs_best_first(groups[0]))]
    return [
        RunGroup(
            _sort_runs_best_first(members),
            title=(
                f"Group {index + 1} of {len(groups)}: {format_count_with_noun(len(members), 'run')}"
            ),
            reason=_explain_why_not_comparable(members[0], [group[0] for group in groups[:index]]),
        )
        for index, members in enumerate(groups)
    ]


def _get_dataset_identity_key(run: Run) -> Hashable:
    record = run.records[0]
    if run.about["data"] is not None:
        return record["kind"], record["task"], run.about["data"]
    if record["kind"] != "sfda":
        return run.configuration
    # Without a data hash, use the description, which contains the layer and the row count.
    labels = (record["samples"] or {}).get("labels", ())
    return record["description"], tuple(record["classes"]), tuple(labels)


def _get_scored_rows_key(run: Run) -> Hashable:
    """Return a key of the scored rows alone, or None if the record has no hash of them."""
    fingerprint = run.about.get("scored_data", run.about["data"])
    return fingerprint and (run.records[0]["kind"], run.records[0]["task"], fingerprint)


def _explain_why_not_comparable(run: Run, preceding: list[Run]) -> str:
    """Explain why ``run`` is in a new group. ``preceding`` has one run of each earlier group."""
    if not preceding:
        return "Runs are compared only if they scored the same layer on the same rows."
    for number, other in enumerate(preceding, 1):
        if _get_dataset_identity_key(other) == _get_dataset_identity_key(run):
            return (
                f"Not compared with group {number}, which has the same rows: the layer scored "
                f"here is {run.about['layer']}, and there {other.about['layer']}."
            )
    for number, other in enumerate(preceding, 1):
        if _get_scored_rows_key(run) and _get_scored_rows_key(run) == _get_scored_rows_key(other):
            counts = [member.about.get("training_rows", 0) for member in (run, other)]
            return (
                f"Not compared with group {number}, which scored the same rows: the score's "
                f"classifier learned from other training rows, {counts[0]:,} "
                f"here and {counts[1]:,} there."
            )
    if not run.sfda_records:
        reason = "no SFDACallback recorded which rows were scored here"
    elif any(other.about["data"] is None for other in (run, *preceding)):
        reason = "an earlier release recorded too little to show that the data is the same"
    else:
        reason = "other rows were scored here"
    return f"Not compared with the {'group' if len(preceding) == 1 else 'groups'} above: {reason}."


def select_shared_metric(runs: Sequence[Run]) -> tuple[str, str] | None:
    """Return the key and display name of the most direct metric that all scored runs have."""
    points = {run: point for run in runs if (point := get_compared_point(run))}
    if not points:
        return None
    record = next(iter(points)).sfda_records[0]
    key, name = get_split_metric_key_and_title(record)
    candidates = {key: name, f"probe_{key}": f"probe {get_task_metric_key_and_title(record)[1]}"}
    if len({_get_score_definition(run, point) for run, point in points.items()}) == 1:
        candidates["score"] = "score"
    for key, name in candidates.items():
        if all(key in point for point in points.values()):
            return key, name
    return None


def _get_score_definition(run: Run, point: Point) -> str:
    record = run.sfda_records[0]
    return record["definitions"][record["history"].index(point)]


def _sort_runs_best_first(runs: list[Run]) -> list[Run]:
    """Sort configurations by their mean, and each one's repeats by their own value."""
    if (metric := select_shared_metric(runs)) is None:
        return runs
    values = rank_runs(runs, metric[0])
    groups = [repeats.runs for repeats in group_repeats(list(values))]
    groups.sort(key=lambda members: -fmean(values[run].value for run in members))
    return [*chain(*groups), *(run for run in runs if run not in values)]


def build_group_verdict(runs: list[Run]) -> Verdict:
    if len(runs) == 1:
        return build_run_verdict(runs[0])
    if (metric := select_shared_metric(runs)) is None:
        return Verdict("These runs share no final accuracy or score, so none can be called best.")
    key, name = metric
    results = rank_runs(runs, key)
    means = rank_configurations(runs, key)
    best = next(iter(means))
    unranked = [quote_run_name(run) for run in runs if run not in results]
    unfinished = [
        quote_run_name(run) for run in results if run.sfda_records[0]["finished"] is False
    ]
    caveats = []
    if checkpoint := best.sfda_records[0].get("checkpoint"):
        caveats.append(f"The best checkpoint of {quote_run_name(best)} is {checkpoint['path']}")
    if len(means) < len(results):
        caveats.append("Runs that differ only in their seed are averaged. The table has each run.")
    if unranked:
        caveats.append(
            f"Not ranked, for want of a final score: {format_truncated_name_list(unranked)}."
        )
    if unfinished:
        caveats.append(
            f"Unfinished, and ranked as they stand: {format_truncated_name_list(unfinished)}."
        )
    if is_scored_on_training_data(best.sfda_records[0]):
        caveats.append("The scored rows are training data, so this ranks memorizing too.")
    if best.about["data"] is None:
        caveats.append(
            "An earlier release wrote these records. They are compared because their layer, "
            "classes and labels agree."
        )
    # The user continues with the best run, so only its actionable findings are shown.
    findings = [
        replace(finding, message=f"{quote_run_name(best)}: {finding.message}")
        for finding in build_run_verdict(best).findings
        if finding.advice
    ]
    return Verdict(_describe_decision(means, name), findings, caveats)


def find_runs_tied_with_best(results: dict[Run, RecordedValue]) -> list[Run]:
    """Return the other runs whose values are within noise of the first run's."""
    (_, best_value), *others = results.items()
    return [run for run, value in others if (best_value - value).is_within_noise]


def quote_run_name(run: Run) -> str:
    return f"“{run.name}”"


def _describe_decision(results: dict[Run, RecordedValue], metric_name: str) -> str:
    """Recommend the first run of ``results``, and state whether its lead is significant."""
    best = next(iter(results))
    record = best.sfda_records[0]
    if all(map(_is_compared_point_at_chance, results)):
        return "No run can be told from chance, so none is best."
    if is_scored_on_training_data(record):
        return "These runs have no validation data, so none can be called best."
    sentences = [f"Use {quote_run_name(best)}.", _describe_lead(results, metric_name)]
    if test_value := get_test_metric(record):
        _, name = get_task_metric_key_and_title(record)
        sentences.append(f"Its checkpoint's test {name} is {test_value}.")
    sentences.append(_describe_cheapest_tie(results))
    return " ".join(sentences).rstrip()


def _is_compared_point_at_chance(run: Run) -> bool:
    record = run.sfda_records[0]
    return is_run_at_chance(record) and is_score_at_chance(record, get_compared_point(run))


def _describe_lead(results: dict[Run, RecordedValue], metric_name: str) -> str:
    (_, best_value), *others = results.items()
    if not others:
        return f"Its {metric_name} is {best_value}, and no other configuration has one."
    prefix = f"It has the highest {metric_name}, {best_value}"
    if tied := [quote_run_name(run) for run in find_runs_tied_with_best(results)]:
        tied_names = (
            "all the others" if len(tied) == len(others) > 1 else format_truncated_name_list(tied)
        )
        return f"{prefix}, but its lead over {tied_names} is within noise."
    second, second_value = others[0]
    lead = best_value - second_value
    difference = lead.formatted_absolute_difference
    if lead.standard_error is None:
        return f"{prefix}. Without standard errors, its lead of {difference} may be noise."
    return f"{prefix}: {difference} ahead of {quote_run_name(second)}, beyond noise."


def _describe_cheapest_tie(results: dict[Run, RecordedValue]) -> str:
    """Name the fastest, or else the smallest, of the best run and those that tie with it."""
    best = next(iter(results))
    candidates = [best, *find_runs_tied_with_best(results)]
    for key, select, adjective, quantity in _COST_CRITERIA:
        costs = {run: get_cost(run, key) or 0 for run in candidates}
        if not all(costs.values()) or len(set(costs.values())) == 1:
            continue
        cheapest = select(costs, key=costs.__getitem__)
        if cheapest is best:
            return f"It is also the {adjective} of them."
        return (
            f"The {adjective} of them is {quote_run_name(cheapest)}, with "
            f"{costs[cheapest] / costs[best]:.2f} times the {quantity}, at "
            f"{results[cheapest].formatted_value}."
        )
    return ""


def get_cost(run: Run, key: str) -> float | None:
    """Return an entry of the record's optional ``cost``."""
    return (run.records[0].get("cost") or {}).get(key)


def select_runs_with_loss_thresholds(runs: Sequence[Run]) -> list[Run]:
    """Return the runs with first-passage times, or none if their tasks (and losses) differ."""
    tasks = {run: run.reachability["task"] for run in runs if run.reachability}
    return list(tasks) if len(set(tasks.values())) == 1 else []


def find_common_loss_threshold(runs: Sequence[Run]) -> float | None:
    """Return the lowest loss threshold that all timed runs track and at least half reached."""
    timed_runs = select_runs_with_loss_thresholds(runs)
    for threshold in sorted(
        {loss for run in timed_runs for loss in get_thresholds_below_initial_loss(run)}
    ):
        if all(threshold in run.first_passage for run in timed_runs):
            reached_count = sum(run.first_passage[threshold] is not None for run in timed_runs)
            if 2 * reached_count >= len(timed_runs):
                return threshold
    return None
