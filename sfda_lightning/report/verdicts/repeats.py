"""The point at which runs are compared, and the grouping of runs that differ only in their seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from sfda_lightning.records import Point, Run
from sfda_lightning.report.verdicts.estimates import (
    RecordedValue,
    get_checkpoint_point,
    get_metric_with_error,
)


@dataclass(frozen=True)
class Repeats:
    """The runs of one configuration. ``name`` is the model's, or else the first run's."""

    name: str
    runs: list[Run]


def get_compared_point(run: Run) -> Point:
    """Return the saved checkpoint's point, or else a valid last point with ``step > 0``, or {}."""
    if not run.sfda_records:
        return {}
    last = run.final_point if run.final_point.get("step") else {}
    return get_checkpoint_point(run.sfda_records[0]) or last


def get_compared_metric(run: Run, key: str) -> RecordedValue | None:
    return get_metric_with_error(get_compared_point(run), key)


def group_repeats(runs: Sequence[Run]) -> list[Repeats]:
    """Group ``runs`` by configuration, in their order."""
    runs_by_configuration = defaultdict(list)
    for run in runs:
        runs_by_configuration[run.configuration].append(run)
    groups = []
    for members in runs_by_configuration.values():
        seeds = [run.about["seed"] for run in members if run.about.get("seed") is not None]
        # Runs with one seed differ in something that the configuration's hash does not cover.
        groups += [members] if len(set(seeds)) == len(seeds) else [[run] for run in members]
    model_counts = Counter(members[0].about["model"] for members in groups)
    repeats = []
    for members in groups:
        model = members[0].about["model"]
        is_named_by_model = len(members) > 1 and model_counts[model] == 1
        repeats.append(Repeats(model if is_named_by_model else members[0].name, members))
    return repeats


def rank_runs(runs: Sequence[Run], key: str) -> dict[Run, RecordedValue]:
    """Return the compared value of ``key`` for each run that has one, in descending order."""
    return _sort_descending(
        {run: value for run in runs if (value := get_compared_metric(run, key))}
    )


def rank_configurations(runs: Sequence[Run], key: str) -> dict[Run, RecordedValue]:
    """Return the mean over each configuration's repeats, in descending order.

    Each key is a copy of the configuration's best run, with the configuration's name.
    """
    values = rank_runs(runs, key)
    means = {}
    for repeats in group_repeats(list(values)):
        best = replace(repeats.runs[0], name=repeats.name)
        means[best] = _average_repeats([values[run] for run in repeats.runs])
    return _sort_descending(means)


def _sort_descending(results: dict[Run, RecordedValue]) -> dict[Run, RecordedValue]:
    return dict(sorted(results.items(), key=lambda item: -item[1].value))


def _average_repeats(results: list[RecordedValue]) -> RecordedValue:
    """Repeats share their rows, so the error over rows stays, and that over seeds adds to it."""
    if len(results) == 1:
        return results[0]
    values = [result.value for result in results]
    row_errors = [result.standard_error for result in results if result.standard_error is not None]
    seed_error = stdev(values) / math.sqrt(len(values))
    error = math.hypot(fmean(row_errors), seed_error) if row_errors else None
    return RecordedValue(fmean(values), error, results[0].is_percent)
