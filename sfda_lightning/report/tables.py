"""Tables of plain-text cells, shared by the terminal output and the page."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sfda_lightning.measures import SCORE_DEFINITION
from sfda_lightning.records import Record, Run
from sfda_lightning.report.verdicts.comparison import (
    find_common_loss_threshold,
    get_cost,
)
from sfda_lightning.report.verdicts.estimates import (
    RecordedValue,
    get_comparable_expected_accuracy,
    get_point_before_training,
    get_split_metric_key_and_title,
    get_task_metric_key_and_title,
    get_test_metric,
    is_scored_on_training_data,
)
from sfda_lightning.report.verdicts.repeats import get_compared_metric, get_compared_point
from sfda_lightning.report.verdicts.verdict import build_run_verdict

_MAX_SKIPPED_REMARKS = 20
_FROZEN_COLUMNS = {
    "classification": ("frozen accuracy", "{:.1%}"),
    "regression": ("frozen R²", "{:.3f}"),
    "multilabel": ("frozen mAP", "{:.3f}"),
}


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: dict[str, list[str]]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*self.columns.values(), strict=True))


@dataclass(frozen=True)
class Column:
    """Plain values for W&B, and the same as text. A missing value is None, and its cell empty."""

    values: list[Any]
    cells: list[str]


def escape_spreadsheet_formula(cell: Any) -> Any:
    """Quote text that a spreadsheet would evaluate. Signed numbers such as -1 are unchanged."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[-+][0-9.]+", cell) else cell


def _format_cells(values: Iterable[Any], template: str = "{}") -> list[str]:
    return ["" if value is None else template.format(value) for value in values]


def _format_parameter_count(count: float | None) -> str:
    if count is None:
        return ""
    return f"{count / 1e6:.1f}M" if count >= 1e5 else f"{count:,}"


def _drop_empty_columns(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: cells for name, cells in columns.items() if any(cells)}


def build_ranking_table(ranking: dict[str, Any]) -> TextTable:
    def get_column(key: str) -> list[Any]:
        return [row.get(key) for row in ranking["ranking"]]  # a stored ranking may lack `key`

    def format_intervals(low_key: str, high_key: str, spec: str) -> list[str]:
        bounds = zip(get_column(low_key), get_column(high_key), strict=True)
        return ["" if low is None else f"{low:{spec}} to {high:{spec}}" for low, high in bounds]

    task = ranking["task"]
    target = f"{ranking['classes']:,} classes" if task == "classification" else task
    dataset = f"{ranking['samples']:,} samples, {target}"
    title = f"{ranking['measure']} on {dataset}"
    has_expected = any(value is not None for value in get_column("expected_accuracy"))
    if has_expected:
        title = f"Accuracy to expect after fine-tuning, from {dataset}"
    elif ranking["chance"] is not None:
        title += f", chance score {ranking['chance']:.3f}"

    ranks = get_column("rank")
    sample_counts = get_column("samples")
    frozen_header, frozen_template = _FROZEN_COLUMNS[task]
    columns = {
        "rank": [f"{rank}=" if ranks.count(rank) > 1 else str(rank) for rank in ranks],
        "model": get_column("model"),
        "expected": _format_cells(get_column("expected_accuracy"), "{:.1%}"),
        "90% interval": format_intervals("expected_low", "expected_high", ".0%"),
        frozen_header: _format_cells(get_column("accuracy"), frozen_template),
        "frozen validation": _format_cells(get_column("validation_accuracy"), "{:.1%}"),
        "audition": _format_cells(get_column("audition"), "{:.1%}" if has_expected else "{:.3f}"),
        "frozen score": _format_cells(get_column("score"), "{:.3f}"),
        "95% interval": [] if has_expected else format_intervals("low", "high", ".3f"),
        "images": _format_cells(sample_counts, "{:,}") if len(set(sample_counts)) > 1 else [],
        "params": [_format_parameter_count(count) for count in get_column("parameters")],
        "images/s": _format_cells(get_column("images_per_second"), "{:,.0f}"),
    }
    return TextTable(title, _drop_empty_columns(columns))


def list_ranking_footnotes(ranking: dict[str, Any]) -> list[str]:
    """Return the lines below the table, except for the advice."""
    remarks = [f"Failed: {failure['model']}: {failure['error']}" for failure in ranking["failed"]]
    skipped = [f"Skipped: {name}: {reason}" for name, reason in ranking["skipped"].items()]
    remarks += skipped[:_MAX_SKIPPED_REMARKS]
    if omitted := skipped[_MAX_SKIPPED_REMARKS:]:
        remarks.append(f"Skipped {len(omitted):,} more, which --json lists.")
    if ranking["ensemble"]:
        remarks.insert(0, f"Ensemble: {', '.join(ranking['ensemble'])}")
    return remarks + ranking["notes"]


def build_runs_table(runs: list[Run]) -> TextTable:
    records = [run.sfda_records[0] for run in runs if run.sfda_records]
    title = "Outcome beside prediction"
    if any(map(is_scored_on_training_data, records)):
        title = "Outcome on training data"
    if len({name for run in runs for name in run.definitions}) > 1:
        title += "; scores of different definitions cannot be compared"
    columns = collect_run_columns(runs)
    return TextTable(title, {name: column.cells for name, column in columns.items()})


def collect_run_columns(runs: list[Run]) -> dict[str, Column]:
    """Return the nonempty columns for comparable ``runs``, with the most important first."""

    def collect(get_value: Callable[[Run], Any], template: str = "{}") -> Column:
        return _build_column(
            [get_value(run) if run.sfda_records else None for run in runs], template
        )

    def collect_record(get_value: Callable[[Record], Any], template: str = "{}") -> Column:
        return collect(lambda run: get_value(run.sfda_records[0]), template)

    record = next((run.sfda_records[0] for run in runs if run.sfda_records), None)
    record = record or {"task": "classification"}
    key, name = get_task_metric_key_and_title(record)
    probe_key = f"probe_{key}"
    frozen_header, frozen_template = _FROZEN_COLUMNS[record["task"]]
    parameter_counts = [get_cost(run, "parameters") for run in runs]
    findings = [[finding.name for finding in build_run_verdict(run).findings] for run in runs]
    models = [run.about["model"] for run in runs]
    columns = {
        "run": _build_column([run.name for run in runs]),
        get_split_metric_key_and_title(record)[1]: collect(partial(get_compared_metric, key=key)),
        f"probe {name}": collect(partial(get_compared_metric, key=probe_key)),
        f"test {name.removeprefix('training ')}": collect_record(get_test_metric),
        "finding": _build_column([", ".join(names) for names in findings]),
        "params": Column(parameter_counts, list(map(_format_parameter_count, parameter_counts))),
        "training time": collect(partial(get_cost, key="training_seconds"), "{:,.1f} s"),
        "images/s": collect(partial(get_cost, key="images_per_second"), "{:,.0f}"),
        "expected": collect_record(
            lambda record: get_comparable_expected_accuracy(record).get("accuracy"), "{:.1%}"
        ),
        frozen_header: collect_record(
            lambda record: get_point_before_training(record).get(probe_key), frozen_template
        ),
        "frozen score": collect(lambda run: run.frozen_score, "{:.3f}"),
        "score": collect(lambda run: get_compared_point(run).get("score"), "{:.3f}"),
        "definition": collect(lambda run: ", then ".join(run.definitions)),
        **_build_steps_to_loss_column(runs),
        "epoch": collect(lambda run: get_compared_point(run).get("epoch"), "{:.3g}"),
        "model": _build_column(models),
    }
    if all(key in point for point in map(get_compared_point, runs) if point):
        del columns[f"probe {name}"]
    if {name for run in runs for name in run.definitions} == {SCORE_DEFINITION}:
        del columns["definition"]
    if len(set(models)) == 1 or all(run.about["model"] in run.name for run in runs):
        del columns["model"]
    return {header: column for header, column in columns.items() if any(column.cells)}


def _build_column(values: list[Any], template: str = "{}") -> Column:
    plain_values = [value.value if isinstance(value, RecordedValue) else value for value in values]
    return Column(plain_values, _format_cells(values, template))


def _build_steps_to_loss_column(runs: list[Run]) -> dict[str, Column]:
    if (threshold := find_common_loss_threshold(runs)) is None:
        return {}
    steps = [run.first_passage[threshold] if run.reachability else None for run in runs]
    cells = [
        f"over {run.step_count:,}" if run.reachability and not cell else cell
        for run, cell in zip(runs, _format_cells(steps, "{:,}"), strict=True)
    ]
    return {f"steps to loss {threshold:g}": Column(steps, cells)}
