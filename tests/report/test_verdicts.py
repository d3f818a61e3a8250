import math

import pytest
from rich.console import Console

from sfda_lightning.records import read_runs
from sfda_lightning.report.figures.curves import plot_head_and_probe_metric
from sfda_lightning.report.tables import build_runs_table
from sfda_lightning.report.terminal import print_run_tables_and_verdicts
from sfda_lightning.report.verdicts.comparison import build_group_verdict, group_comparable_runs
from sfda_lightning.report.verdicts.verdict import build_run_verdict
from tests.report.helpers import (
    DIVERGED_POINT,
    get_visible_html,
    make_history,
    run_report,
    write_run,
)

MARGIN = 1.96 * math.hypot(0.01, 0.01)  # 95% margin of a difference between two runs
OVERFITTING = {
    "kind": "overfitting",
    "message": "It peaked <early>.",
    "advice": "Stop at epoch 1.",
    "epoch": 1.0,
    "evidence": {"best_epoch": 1.0},
}


@pytest.mark.parametrize(
    ("final_accuracy", "gain_text", "relation"),
    [
        (0.9, "20.0 points above", "above"),
        (0.7 + 1.02 * MARGIN, "2.8 points above", "inside"),
        (0.7 + 0.98 * MARGIN, "within noise of", "inside"),
        (0.86, "16.0 points above", "within noise of"),
        (0.5, "20.0 points below", "below"),
    ],
)
def test_summary_baseline_and_triage_interval(final_accuracy, gain_text, relation):
    expected = {"accuracy": 0.75, "low": 0.65, "high": 0.85}
    run = write_run(history=make_history([0.7, final_accuracy]), expected=expected)
    summary = build_run_verdict(run).summary
    assert f"{final_accuracy:.1%} ± 2.0, {gain_text} its 70.0% before training" in summary
    assert f"expected 75.0%, and the run is {relation} its 90% interval" in summary


def test_head_is_not_compared_with_probe():
    for initial_accuracy in (0.1, 0.9):  # an untrained head, and a trained one with no gain
        history = make_history([initial_accuracy, 0.9])
        history = [point | {"probe_accuracy": 0.5} for point in history]
        summary = build_run_verdict(write_run(history=history)).summary
        assert "within noise" in summary
        assert "points above" not in summary


def test_findings_in_page_and_terminal(capsys):
    write_run(diagnosis=[OVERFITTING])
    page = run_report("run")
    output = capsys.readouterr().out
    above_figures = get_visible_html(page).partition("<figure>")[0]
    for text in ("It peaked <early>.", "Stop at epoch 1.", "rose from 70.0% to 80.0%"):
        assert text in output
        assert text in above_figures
    assert "best epoch 1" in above_figures
    assert "<early>" not in page
    assert "healthy" not in output


FAILURE = {"epoch": 1.0, "step": 10, "error": "OutOfMemoryError"}


@pytest.mark.parametrize(
    ("overrides", "expected_finding", "expected_text"),
    [
        (
            {"task": "regression", "history": make_history([-40, 0.9], "r2")},
            "healthy",
            "R² is 0.900",
        ),
        (
            {"task": "multilabel", "history": make_history(metric="mean_average_precision")},
            "healthy",
            "mAP is 0.900 ± 0.020. A probe on its features rose from 0.700 to 0.800",
        ),
        (
            {"history": make_history(has_head=False)},
            "healthy",
            "probe on the features has accuracy 80.0%",
        ),
        ({"history": [*make_history(), DIVERGED_POINT]}, "diverged", "NaN at epoch 3"),
        ({"finished": False}, "unfinished", "may change"),
        (
            {"history": make_history([0.1]), "finished": False},
            "unfinished",
            "Only the frozen features",
        ),
        ({"history": [], "failures": [FAILURE]}, "", "OutOfMemoryError"),
        ({"history": make_history()[1:]}, "healthy", "accuracy is 90.0% ± 2.0."),
    ],
)
def test_verdict_per_run_type(overrides, expected_finding, expected_text, capsys):
    run = write_run(**overrides)
    assert build_runs_table([run]).columns.get("finding", [""]) == [expected_finding]
    assert expected_text in get_visible_html(run_report("run"))
    assert expected_text in capsys.readouterr().out


@pytest.mark.parametrize("lead", [0.98 * MARGIN, 1.02 * MARGIN])
def test_group_verdict_lead_significance(lead):
    for name, final_accuracy in {"a": 0.5, "b": 0.9, "c": 0.9 - lead}.items():
        write_run(name, make_history([0.1, final_accuracy]))
    write_run("d", [*make_history([0.1, 0.99]), DIVERGED_POINT])
    (group,) = group_comparable_runs(read_runs(["."]))
    assert [run.name for run in group.runs] == ["b", "c", "a", "d"]
    verdict = build_group_verdict(group.runs)
    assert verdict.summary.startswith("Use “b”. It has the highest validation accuracy, 90.0%")
    assert ("ahead of “c”, beyond noise" in verdict.summary) == (lead > MARGIN)
    assert ("lead over “c” is within noise" in verdict.summary) == (lead < MARGIN)
    assert "“d”" in verdict.caveats[0]


def test_ranking_falls_back_to_probe():
    write_run("supervised", make_history([0.1, 0.99]))
    write_run("self-supervised", make_history(has_head=False))
    (group,) = group_comparable_runs(read_runs(["."]))
    summary = build_group_verdict(group.runs).summary
    assert "Use “self-supervised”. It has the highest probe accuracy, 80" in summary


def test_grouping_by_data_and_layer(capsys):
    write_run("a")
    write_run("b", diagnosis=[OVERFITTING])
    write_run("c", about={"layer": "stem"})
    write_run("d", make_history([0.1, 0.99]), about={"data": "b"})
    groups = group_comparable_runs(read_runs(["."]))
    assert [[run.name for run in group.runs] for group in groups] == [["a", "b"], ["c"], ["d"]]
    page = get_visible_html(run_report("."))
    output = capsys.readouterr().out
    for text in ("here is stem, and there backbone", "other rows were scored", "overfitting"):
        assert text in page
        assert text in output
    assert page.count("<figure>") == 2  # the first group's accuracies and scores


def test_narrow_terminal_drops_trailing_columns():
    run = write_run("mobilenetv3_small_100.lamb_in1k", diagnosis=[OVERFITTING])
    console = Console(width=80, record=True)
    print_run_tables_and_verdicts([run], console)
    row = console.export_text().splitlines()[3]
    assert row.split() == [run.name, "90.0%", "±", "2.0", "overfitting"]


def test_run_name_disambiguation():
    write_run("x/0", about={"name": "sweep"})
    write_run("x/1", about={"name": "sweep"})
    write_run("y", about={"name": "pair", "model": "small"})
    write_run("z", about={"name": "pair", "model": "large"})
    write_run("zz", about={"name": None})
    names = ["sweep (0)", "sweep (1)", "pair (small)", "pair (large)", "net"]
    assert [run.name for run in read_runs(["."])] == names


def test_training_accuracy_is_not_headlined():
    expected = {"accuracy": 0.75, "low": 0.65, "high": 0.85}
    runs = [write_run(name, source="training", expected=expected) for name in "ab"]
    verdict = build_run_verdict(runs[0])
    assert "accuracy on new data is unknown" in verdict.summary
    assert "90.0%" not in verdict.summary
    assert "training accuracy is 90.0%" in verdict.caveats[0]
    assert build_group_verdict(runs).summary.endswith("none can be called best.")
    columns = build_runs_table(runs).columns
    assert "training accuracy" in columns
    assert "expected" not in columns
    panel = plot_head_and_probe_metric(runs[0].sfda_records[0])
    assert panel.title == "Training accuracy"
    assert len(panel.figure.axes[0].lines) == 2  # the head and the probe, without triage's line


@pytest.mark.parametrize(
    ("head_values", "last_values", "diagnosis", "expected_findings"),
    [
        ([0.7, 0.7 - 1.02 * MARGIN], {}, [], ["below start"]),
        ([0.7, 0.7 - 0.98 * MARGIN], {}, [], ["healthy"]),
        ([0.7, 0.5], {}, None, ["below start"]),
        ([0.7, 0.5], {}, [OVERFITTING], ["overfitting"]),
        ([0.1, 0.6], {"probe_accuracy": 0.6}, [], ["below start"]),
        ([0.7, 0.9], {"probe_accuracy": 0.6}, [], ["healthy"]),
        ([0.7, 0.7], {"probe_accuracy": 0.7, "score": 0.4}, [], ["below start"]),
        ([0.7, 0.7], {"probe_accuracy": 0.7, "score": 0.475}, [], ["healthy"]),
    ],
)
def test_run_below_its_start_is_not_healthy(head_values, last_values, diagnosis, expected_findings):
    history = make_history(head_values)
    history[-1] |= last_values
    verdict = build_run_verdict(write_run(history=history, diagnosis=diagnosis))
    assert [finding.name for finding in verdict.findings] == expected_findings


def test_unknown_finding_kind(capsys):
    evidence = {"class_names": ["ant", "bee"], "count": 2}
    write_run(diagnosis=[OVERFITTING | {"kind": "future_kind", "evidence": evidence}])
    page = get_visible_html(run_report("run"))
    assert '<span class="tag fault">future kind</span>' in page
    assert "class names ['ant', 'bee'], count 2" in page
    assert "Future kind: It peaked" in capsys.readouterr().out
