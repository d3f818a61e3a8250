import json
from pathlib import Path

import pytest
import wandb
from lightning.pytorch.loggers import WandbLogger
from torch import nn
from torch.utils.data import TensorDataset

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.records import read_runs
from tests.callbacks.helpers import VAL, Net, fit_module, make_val_loader
from tests.helpers import read_wandb_run


@pytest.mark.parametrize("log_images", [False, True])
def test_offline_run_outputs(log_images, tmp_path):
    images = TensorDataset(VAL.tensors[0].view(-1, 1, 2, 5), VAL.tensors[1])
    images.classes = ["ant", "bee", "cat"]
    callback = SFDACallback(log_images=log_images)
    module = Net()
    module.body.insert(0, nn.Flatten())
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    fit_module(
        [callback, ReachabilityCallback()],
        module,
        make_val_loader(images),
        make_val_loader(images),
        logger=logger,
    )
    files_directory = Path(logger.experiment.dir)
    wandb.finish()
    history, summary = read_wandb_run(files_directory.parent)

    scores = [point["score"] for point in callback.history]
    keys = {"sfda/score", "reachability/loss", "val_loss"}
    rows = [(row["trainer/global_step"], keys & set(row)) for row in history if keys & set(row)]
    assert rows == [(0, keys - {"val_loss"}), (6, keys), (13, keys)]
    steps = [row["trainer/global_step"] for row in history]
    assert steps == sorted(steps)
    assert [row["sfda/score"] for row in history if "sfda/score" in row] == pytest.approx(scores)
    assert (summary["sfda/frozen_score"], summary["sfda/best_score"]) == (scores[0], max(scores))
    assert summary["reachability/first_passage/0.01"] == "not reached"

    classes, hardest = (
        json.loads(next(files_directory.rglob(f"{name}_*.table.json")).read_text())
        for name in ("classes", "hardest")
    )
    counts = VAL.tensors[1].bincount().tolist()
    assert [row[:2] for row in classes["data"]] == [
        list(pair) for pair in zip(images.classes, counts, strict=True)
    ]
    assert all(images.classes[VAL.tensors[1][row[0]]] == row[1] for row in hardest["data"])
    assert ("image" in hardest["columns"]) == log_images
    figures = {
        path.parent.parent.name
        for path in files_directory.rglob("*.png")
        if path.parent.name == "figures"
    }
    assert figures == {"sfda", "reachability"}
    assert log_images or all(
        path.parent.name == "figures" for path in files_directory.rglob("*.png")
    )
    assert callback.record_path.parent.name == logger.version


def test_logger_prefixes_share_one_run(tmp_path):
    run = wandb.init(dir=tmp_path, name="study")
    callbacks = {prefix: SFDACallback() for prefix in ("fold0", "cv/fold1")}
    with run:
        for prefix, callback in callbacks.items():
            logger = WandbLogger(experiment=run, prefix=prefix)
            fit_module([callback], logger=logger, max_steps=4)
    history, summary = read_wandb_run(Path(run.dir).parent)

    keys = {key for row in [*history, summary] for key in row if "sfda/" in key}
    assert all(key.startswith(("fold0-sfda/", "cv/fold1-sfda/")) for key in keys)
    for prefix, callback in callbacks.items():
        assert summary[f"{prefix}-sfda/frozen_score"] == callback.frozen_score
        for name in ("classes", "figures/score"):
            assert any(key.startswith(f"{prefix}-sfda/{name}") for key in keys)
    assert {run.name for run in read_runs(["."])} == {"study/fold0", "study/cv/fold1"}


def test_failing_outputs_do_not_discard_others(tmp_path):
    class RejectingLogger(WandbLogger):
        def log_metrics(self, metrics, step=None):
            if {"sfda/findings", "sfda/figures/accuracy"} & set(metrics):
                raise OSError("upload rejected")
            super().log_metrics(metrics, step)

    inputs, labels = VAL.tensors
    loader = make_val_loader(TensorDataset(inputs.view(-1, 5, 2, 1), labels))  # five channels
    module = Net()
    module.body.insert(0, nn.Flatten())
    logger = RejectingLogger(save_dir=tmp_path, offline=True)
    with logger.experiment as run, pytest.warns(UserWarning, match="upload rejected"):
        fit_module([SFDACallback(log_images=True)], module, loader, loader, logger=logger)
    history, _ = read_wandb_run(Path(run.dir).parent)
    for name in ("hardest", "classes", "figures/score"):
        assert any(key.startswith(f"sfda/{name}") for row in history for key in row)
    hardest = json.loads(next(Path(run.dir).rglob("hardest_*.table.json")).read_text())
    assert "image" in hardest["columns"]
