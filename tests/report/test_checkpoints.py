"""The record names the saved checkpoint, and the verdict describes it."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from sfda_lightning import SFDACallback
from sfda_lightning.records import read_runs
from sfda_lightning.report.tables import build_runs_table
from sfda_lightning.report.verdicts.verdict import build_run_verdict
from tests.callbacks.helpers import VAL, Net, fit_module
from tests.report.helpers import DIVERGED_POINT, make_history, write_run


class PeakingNet(Net):
    """Its `error` is lowest after the second epoch, at step 18."""

    def on_validation_epoch_end(self):
        self.log("error", abs(self.current_epoch - 1.0))


def fit_and_read_run(*checkpoint_callbacks, module=None, **settings):
    callback = SFDACallback()
    settings = {"max_epochs": 3, "enable_checkpointing": True} | settings
    fit_module([*checkpoint_callbacks, callback], module or PeakingNet(), **settings)
    return read_runs([callback.record_path])[0]


@pytest.mark.parametrize(
    ("options", "expected_step"),
    [
        ({}, 27),
        ({"every_n_epochs": 2}, 18),
        ({"every_n_train_steps": 10, "filename": "fixed"}, 20),
        ({"monitor": "error", "filename": "fixed", "save_last": True}, 18),
        ({"monitor": "error", "save_top_k": -1, "save_weights_only": True}, 18),
    ],
)
def test_recorded_checkpoint(options, expected_step):
    checkpointing = ModelCheckpoint(**options)
    entry = fit_and_read_run(checkpointing).sfda_records[0]["checkpoint"]
    assert entry["path"] == checkpointing.best_model_path
    assert entry["step"] == torch.load(entry["path"])["global_step"] == expected_step


def test_verdict_describes_saved_checkpoint():
    checkpointing = ModelCheckpoint(monitor="error")
    run = fit_and_read_run(ModelCheckpoint("latest"), checkpointing)
    module = PeakingNet.load_from_checkpoint(checkpointing.best_model_path).eval()
    inputs, labels = VAL.tensors
    accuracy = (module.last(module.body(2 * inputs)).argmax(1) == labels).double().mean()
    assert accuracy != pytest.approx(run.get_final_metric("accuracy"))
    verdict = build_run_verdict(run)
    assert (
        f"checkpoint, from epoch 2, the model's validation accuracy is {accuracy:.1%}"
        in verdict.summary
    )
    assert checkpointing.best_model_path in verdict.caveats[0]
    assert build_runs_table([run]).columns["validation accuracy"][0].startswith(f"{accuracy:.1%}")


@pytest.mark.parametrize(
    ("resumed_name", "has_entry", "expected_step"),
    [("last", True, 18), ("best", False, 18), ("last", False, None)],
)
def test_checkpoint_after_resuming(resumed_name, has_entry, expected_step):
    options = {"dirpath": "saved", "filename": "best", "monitor": "error", "save_last": True}
    fit_and_read_run(ModelCheckpoint(**options), max_epochs=2)
    path = f"saved/{resumed_name}.ckpt"
    if not has_entry:  # as an earlier release saved it
        checkpoint = torch.load(path)
        del checkpoint["callbacks"]["SFDACallback[sfda]"]["checkpoint"]
        torch.save(checkpoint, path)
    run = fit_and_read_run(ModelCheckpoint(**options), ckpt_path=path)
    assert run.sfda_records[0]["checkpoint"]["step"] == expected_step


def test_checkpoint_of_interrupted_run():
    class InterruptedNet(PeakingNet):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                raise MemoryError

    with pytest.raises(MemoryError):
        fit_and_read_run(ModelCheckpoint(monitor="error"), module=InterruptedNet())
    assert read_runs(["."])[0].sfda_records[0]["checkpoint"]["step"] == 18


@pytest.mark.parametrize(
    ("step", "last_points", "expected_text"),
    [
        (
            10,
            [],
            "At epoch 2 the model's validation accuracy is 50.0% ± 2.0. Triage expected 80.0%",
        ),
        (10, [], "the checkpoint is inside its 90% interval"),
        (20, [], "the run is below its 90% interval"),
        (
            20,
            [DIVERGED_POINT],
            "saved checkpoint, from epoch 2, the model's validation accuracy is 50.0%",
        ),
        (15, [], "Its step, 15, has no score, so this report describes epoch 2."),
        (None, [], "Its step is unknown"),
    ],
)
def test_checkpoint_wording(step, last_points, expected_text):
    run = write_run(
        history=make_history([0.1, 0.8, 0.5]) + last_points,
        checkpoint={"path": "best.ckpt", "step": step, "monitor": None},
        expected={"accuracy": 0.8, "low": 0.7, "high": 0.9},
    )
    verdict = build_run_verdict(run)
    assert expected_text in " ".join([verdict.summary, *verdict.caveats])
