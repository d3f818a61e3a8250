import base64
import json
import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from scipy.stats import weightedtau
from torch.utils.data import TensorDataset

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.records import RECORD_VERSION, read_run_record, read_runs
from sfda_lightning.report.figures.several_runs import (
    build_comparison_charts,
    plot_run_comparison_panels,
)
from sfda_lightning.report.figures.single_run import plot_all_run_panels
from sfda_lightning.report.page import write_html_report
from sfda_lightning.report.verdicts.verdict import build_run_verdict
from tests.callbacks.helpers import VAL, DivergenceCallback, Net, fit_module, make_val_loader

CLASS_NAMES = ["<script>alert(1)</script>", "$\\frac$ & co", "_猫"]


def record_run(*extra_callbacks, **settings):
    dataset = TensorDataset(*VAL.tensors)
    dataset.classes = CLASS_NAMES
    callback = SFDACallback()
    fit_module(
        [callback, ReachabilityCallback(), *extra_callbacks],
        val=make_val_loader(dataset),
        **settings,
    )
    return callback.record_path.parent


def test_single_run_axis_labels_and_escaping():
    (run,) = read_runs([record_run()])
    panels = plot_all_run_panels(run)
    expected_keys = {"score", "gap", "fisher_space", "difficulty", "first_passage", "information"}
    assert expected_keys <= {panel.key for panel in panels}
    assert all(axes.get_ylabel() for panel in panels for axes in panel.figure.axes)
    assert all(panel.figure.axes[-1].get_xlabel() for panel in panels)
    write_html_report(Path("page.html"), [run])
    page = Path("page.html").read_text()
    svgs = [
        ElementTree.fromstring(base64.b64decode(data))
        for data in re.findall(r"base64,([^\"]+)", page)
    ]
    text = "".join(fragment for svg in svgs for fragment in svg.itertext())
    assert all(name in text for name in CLASS_NAMES)
    assert "<script" not in page


@pytest.mark.parametrize("is_noise", [False, True])
def test_captions_claim_no_progress_on_noise(is_noise):
    inputs, labels = VAL.tensors
    shuffled = labels[torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))]
    callback = SFDACallback()
    fit_module(
        [callback], val=make_val_loader(TensorDataset(inputs, shuffled if is_noise else labels))
    )
    (run,) = read_runs([callback.record_path])
    verdict = build_run_verdict(run)
    text = " ".join([verdict.summary, *(panel.caption for panel in plot_all_run_panels(run))])
    claims = set(re.findall(r"rose|above|most often|were learned|turned", text))
    assert not claims if is_noise else claims >= {"rose", "most often"}
    assert ("at chance" in [finding.name for finding in verdict.findings]) == is_noise


def test_report_killed_and_diverged_runs():
    class OutOfMemoryNet(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                raise MemoryError

    with pytest.raises(MemoryError):
        record_run(module=OutOfMemoryNet())
    with pytest.warns(UserWarning, match="NaN"):
        record_run(DivergenceCallback())
    killed, diverged = sorted(read_runs(["."]), key=lambda run: run.epoch_count)
    assert (killed.epoch_count, diverged.get_final_metric("score")) == (1, None)
    write_html_report(Path("page.html"), [killed, diverged])
    assert "Not ranked, for want of a final score" in Path("page.html").read_text()


def test_comparison_tau_and_first_passage_cdf():
    for zeroed_count in (0, 0, 1, 2, 3, 4):
        module = Net()
        module.body[0].weight.data[:, :zeroed_count] = 0
        module.hparams["zeroed_inputs"] = zeroed_count
        record_run(module=module)
    runs = read_runs(["lightning_logs"])
    for seed, run in enumerate(runs):
        run.about["seed"] = seed
    panels = {panel.key: panel for panel in plot_run_comparison_panels(runs)}
    repeat_counts = Counter(run.configuration for run in runs)
    distinct_runs = {run.configuration: run for run in runs}.values()
    tau = weightedtau(
        [run.frozen_score for run in distinct_runs],
        [run.get_final_metric("accuracy") for run in distinct_runs],
    )
    assert f"Kendall τ is {tau.statistic:.2f}" in panels["prediction"].caption

    cdf_axes = panels["arrivals"].figure.axes[0]
    threshold = float(cdf_axes.get_ylabel().split()[-1])
    steps = [run.first_passage[threshold] for run in runs]
    repeat_steps = [
        step for step, run in zip(steps, runs, strict=True) if repeat_counts[run.configuration] > 1
    ]
    (line,) = cdf_axes.lines
    assert line.get_xydata().tolist() == [
        [0, 0],
        [repeat_steps[0], 0.5],
        [repeat_steps[1], 1],
        [runs[0].step_count, 1],
    ]
    (chart,) = [
        chart for chart in build_comparison_charts(runs)["reachability"] if chart.key == "time"
    ]
    assert {series.run: (series.points[0].x, series.points[0].y) for series in chart.series} == {
        run: (run.frozen_score, run.step_count if step is None else step)
        for run, step in zip(runs, steps, strict=True)
    }


def test_read_runs_rejects_invalid_records():
    record = json.loads((record_run() / "sfda.record.json").read_text())
    for content, message in [
        (record | {"version": RECORD_VERSION + 1}, "Upgrade"),
        ({"version": 1}, "not a run record"),
    ]:
        Path("other.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=message):
            read_runs(["other.json"])


@pytest.mark.parametrize("version", [1, 2])
def test_record_migration_adds_keys(version):
    directory = Path(__file__).parents[1] / "released/0.1.0/run"
    record = json.loads((directory / "sfda.record.json").read_text())
    if version == 2:
        record |= {"version": 2, "definitions": ["heldout-2"] * len(record["history"])}
        record["history"][-1]["fisher_accuracy"] = 0.25
    Path("old.json").write_text(json.dumps(record))
    migrated = read_run_record(Path("old.json"))
    assert (migrated["version"], migrated["task"], migrated["failures"]) == (
        RECORD_VERSION,
        "classification",
        [],
    )
    assert {migrated[key] for key in ("finished", "expected", "diagnosis", "errors")} == {None}
    assert migrated["about"] == record["about"] | {"name": None, "data": None, "layer": None}
    assert migrated["history"][-1].get("probe_accuracy") == {1: None, 2: 0.25}[version]
    reachability = read_run_record(directory / "reachability.record.json")
    assert (reachability["task"], reachability["about"]["data"]) == ("classification", None)
