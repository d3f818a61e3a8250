"""The decision, table and charts of several runs, on the page and in W&B."""

import json
import math
from pathlib import Path

import pytest
import torch
import wandb

from sfda_lightning import SFDACallback
from sfda_lightning.records import RECORD_VERSION, read_runs
from sfda_lightning.report.figures.several_runs import build_comparison_charts
from sfda_lightning.report.tables import build_runs_table
from sfda_lightning.report.verdicts.comparison import build_group_verdict, group_comparable_runs
from sfda_lightning.report.verdicts.repeats import group_repeats
from tests.callbacks.helpers import Net, fit_module
from tests.helpers import ROOT, read_wandb_run
from tests.report.helpers import get_visible_html, make_history, run_report, write_run


def write_backbone_run(model, seed, accuracies, frozen_score, passage_step, **overrides):
    """Write both records. Reachability skips step 10, and its values are linear in the step."""
    directory = f"runs/{model}-{seed}"
    history = [point | {"gap": 0.05} for point in make_history(accuracies)]
    history[0]["score"] = frozen_score
    about = {"name": None, "model": model, "configuration": "", "seed": seed}
    run = write_run(directory, history, about, **overrides)
    points = [
        {"epoch": step / 10, "step": step, "distance": step / 4, "information": 3 * step + 1}
        | {"complexity": 2.0 + step}
        for step in (0, 20)
    ]
    record = {
        "version": RECORD_VERSION,
        "kind": "reachability",
        "prefix": "reachability",
        "task": "classification",
        "about": run.about,
        "history": points,
        "prior_width": 0.01,
        "beta": 0.1,
        "outside_theory": ["the learning rate changes"],
        "first_passage": {"thresholds": [1.0], "steps": [passage_step]},
    }
    Path(directory, "reachability.record.json").write_text(json.dumps(record))


@pytest.fixture
def runs():
    """The large model's first seed peaks at its checkpoint, and ends below the small model."""
    large = {
        "cost": {"parameters": 4_000_000, "training_seconds": 12.0, "images_per_second": None},
        "expected": {"accuracy": 0.85, "low": 0.8, "high": 0.95},
    }
    saved = {
        "checkpoint": {"path": "best.ckpt", "step": 10, "monitor": None},
        "test": {"test/accuracy": 0.875},
    }
    write_backbone_run("large", 0, [0.1, 0.92, 0.5], 0.55, 5, **large, **saved)
    write_backbone_run("large", 1, [0.1, 0.5, 0.88], 0.55, None, **large)
    write_backbone_run("small", 0, [0.1, 0.5, 0.89], 0.45, 15, cost={"parameters": 1_000_000})
    (group,) = group_comparable_runs(read_runs(["runs"]))
    return group.runs


def test_decision_averages_repeats_at_their_checkpoints(runs):
    margin = 100 * 1.96 * math.hypot(0.01, 0.02)  # over rows, and over the two seeds
    assert build_group_verdict(runs).summary == (
        f"Use “large”. It has the highest validation accuracy, 90.0% ± {margin:.1f}, but its lead "
        "over “small” is within noise. Its checkpoint's test accuracy is 87.5%. The smallest of "
        "them is “small”, with 0.25 times the parameters, at 89.0%."
    )
    columns = build_runs_table(runs).columns
    assert columns["validation accuracy"] == ["92.0% ± 2.0", "88.0% ± 2.0", "89.0% ± 2.0"]
    assert columns["test accuracy"] == ["87.5%", "", ""]
    assert columns["params"] == ["4.0M", "4.0M", "1.0M"]
    assert columns["training time"] == ["12.0 s", "12.0 s", ""]
    assert columns["epoch"] == ["1", "2", "2"]
    assert "images/s" not in columns


def test_equal_seeds_are_not_repeats(runs):
    assert [len(repeats.runs) for repeats in group_repeats(runs)] == [2, 1]
    runs[1].about["seed"] = 0
    assert [len(repeats.runs) for repeats in group_repeats(runs)] == [1, 1, 1]


def test_chart_data(runs):
    sections = build_comparison_charts(runs).values()
    points = {chart.key: chart.series[0].points for charts in sections for chart in charts}
    expected_coordinates = {
        "prediction": [(0.55, 0.92)],
        "expected": [(0.85, 0.92)],
        "score_by_distance": [(0, 0.55), (5, 0.7)],
        "gap_by_information": [(1, 0.05), (61, 0.05)],
        "arrivals": [(0, 0), (5, 0.5), (20, 0.5)],
        "time": [(0.55, 5)],
        "complexity": [(0.55, 12)],  # interpolated at the checkpoint's step
    }
    for key, coordinates in expected_coordinates.items():
        assert [(point.x, point.y) for point in points[key]] == coordinates
    assert points["prediction"][0].x_interval == pytest.approx((0.55 - 0.0196, 0.55 + 0.0196))
    assert points["prediction"][0].y_interval == pytest.approx((0.92 - 0.0196, 0.92 + 0.0196))
    assert points["expected"][0].x_interval == (0.8, 0.95)


def test_report_to_offline_wandb_group(runs, monkeypatch, wandb_teardown):
    monkeypatch.setattr("sfda_lightning.report.page._MAX_PLOTTED_RUNS", 0)  # for speed
    with wandb.init(dir=Path("user").absolute()) as user_run:
        page = get_visible_html(run_report("runs", "--wandb", "project"))
        assert wandb.run is user_run
    first_screen, _, remainder = page.partition("During training")
    assert "Use “large”" in first_screen
    assert "nats" not in first_screen
    assert "nats" in remainder

    outputs = {}
    for directory in Path(user_run.dir).parents[3].rglob("offline-run-*"):
        history, summary = read_wandb_run(directory)
        outputs[summary.get("run") or summary.get("verdict", "")[:3]] = directory, history
    assert set(outputs) == {*(run.name for run in runs), "Use", ""}
    directory, history = outputs[runs[0].name]
    keys = [f"comparison/score_by_distance/{label}" for label in ("distance", "score")]
    assert [[row[key] for key in keys] for row in history if keys[0] in row] == [
        [0, 0.55],
        [5, 0.7],
    ]
    scatter = json.loads(next(directory.rglob("expected_table*.json")).read_text())
    assert scatter["data"][0][:4] == [0.85, 0.92, 0.8, 0.95]
    table = json.loads(next(outputs["Use"][0].rglob("table*.json")).read_text())
    assert table["columns"] == list(build_runs_table(runs).columns)
    assert [row[1] for row in table["data"]] == [0.92, 0.88, 0.89]


def test_released_records_have_comparison_charts():
    for group in group_comparable_runs(read_runs([ROOT / "tests/released"])):
        assert all(
            build_comparison_charts(group.runs)[name] for name in ("training", "reachability")
        )
        assert "params" not in build_runs_table(group.runs).columns


def test_cost_continues_after_resume():
    first, resumed = SFDACallback(), SFDACallback()
    trainer, module = fit_module([first], max_epochs=1)
    trainer.save_checkpoint("run.ckpt")
    cost = read_runs([first.record_path])[0].sfda_records[0]["cost"]
    assert cost["parameters"] == sum(weight.numel() for weight in module.parameters())
    checkpoint = torch.load("run.ckpt")
    state = checkpoint["callbacks"]["SFDACallback[sfda]"]
    assert 0 < cost["training_seconds"] == state["training_seconds"]
    state["training_seconds"] = 1000.0
    torch.save(checkpoint, "run.ckpt")
    fit_module([resumed], ckpt_path="run.ckpt")
    assert read_runs([resumed.record_path])[0].sfda_records[0]["cost"]["training_seconds"] > 1000


@pytest.mark.parametrize(("learning_rate", "expected_count"), [(None, 1), (0.1, 2)])
def test_configuration_ignores_measured_rates_and_key_order(learning_rate, expected_count):
    hyperparameters = [("learning_rate", learning_rate), ("width", 16), ("depth", 1)]
    for rate, items in [(0.1, hyperparameters), (0.2, hyperparameters[::-1])]:
        module = Net()
        module.hparams.update(items)
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), rate)  # noqa: B023
        fit_module([SFDACallback()], module, max_steps=1)
    runs = read_runs(["."])
    assert len({run.configuration for run in runs}) == expected_count
    assert {run.about["settings"]["optimizer/learning_rate_0"] for run in runs} == {0.1, 0.2}
