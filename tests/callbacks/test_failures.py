"""A failed measurement is retried, and is never logged as a valid score."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import TensorDataset

from sfda_lightning import ReachabilityCallback, SFDACallback, SFDAMetric
from sfda_lightning.records import read_run_record
from tests.callbacks.helpers import (
    VAL,
    Net,
    PlateauNet,
    assert_same_weights,
    compute_expected_score,
    fit_module,
    make_val_loader,
    read_logged_rows,
)


def make_failing_feature_fn(should_fail):
    def compute_features(module, inputs):
        if should_fail(module, inputs):
            raise torch.OutOfMemoryError("feature allocation failed")
        return module.body(2 * inputs)

    return compute_features


def test_out_of_memory_retry(recwarn):
    callback = SFDACallback(
        feature_fn=make_failing_feature_fn(
            lambda module, inputs: module.global_step and len(inputs) > 8
        )
    )
    _, module = fit_module([callback])
    assert [point["step"] for point in callback.history] == [0, 9, 18]
    assert callback.history[-1]["score"] == compute_expected_score(module)
    assert not [warning for warning in recwarn if "SFDA" in str(warning.message)]


def test_monitors_skip_failed_point():
    callback = SFDACallback(
        feature_fn=make_failing_feature_fn(lambda module, _: module.global_step in (9, 27, 36))
    )
    early_stopping = EarlyStopping("sfda/score", mode="max", patience=1, divergence_threshold=0.1)
    checkpointing = ModelCheckpoint(monitor="sfda/score", mode="min")
    logger = CSVLogger("logs")
    settings = {"max_epochs": 4, "enable_checkpointing": True, "logger": logger}
    with pytest.warns(UserWarning, match="could not score step .*feature allocation failed"):
        _, module = fit_module([callback, early_stopping, checkpointing], PlateauNet(), **settings)
    assert_same_weights(module, fit_module([], max_epochs=4)[1])  # no early stop or rate reduction
    assert [point["step"] for point in callback.history] == [0, 18]
    expected_best = pytest.approx(callback.history[1]["score"])
    assert checkpointing.best_model_score == early_stopping.best_score == expected_best
    rows = read_logged_rows(logger)
    assert [row["sfda/score"] == "nan" for row in rows if row["sfda/score"]] == [0, 1, 0, 1, 1]
    failures = read_run_record(callback.record_path)["failures"]
    assert {failure["step"] for failure in failures} == {9, 27, 36}
    assert (early_stopping.check_finite, early_stopping.wait_count) == (True, 0)


def test_failure_does_not_affect_other_instance():
    failing = SFDACallback(feature_fn=make_failing_feature_fn(lambda module, _: module.global_step))
    working = SFDACallback()
    early_stopping = EarlyStopping("sfda/2/score", mode="max")
    with pytest.warns(UserWarning, match="feature allocation failed"):
        fit_module([failing, working, early_stopping])
    assert early_stopping.best_score == pytest.approx(working.history[-1]["score"])


def test_monitors_skip_failed_reachability_point():
    class FailingGradientNet(Net):
        def validation_step(self, batch):
            if self.global_step == 9 and torch.is_grad_enabled():
                raise torch.OutOfMemoryError("gradient allocation failed")
            self.compute_loss(batch)

    callback = ReachabilityCallback()
    early_stopping = EarlyStopping("reachability/complexity", patience=1)
    with pytest.warns(UserWarning, match="gradient allocation failed"):
        fit_module([callback, early_stopping], FailingGradientNet())
    assert early_stopping.best_score == pytest.approx(callback.history[2]["complexity"])


@pytest.mark.parametrize("computes_manually", [False, True])
def test_logged_metric_single_class(computes_manually):
    """A single class is tolerated in the sanity check, and gives NaN in a real validation."""

    class LoggingNet(Net):
        def __init__(self):
            super().__init__()
            self.metric = SFDAMetric()

        def validation_step(self, batch):
            self.metric.update(self.body(2 * batch[0]), batch[1])
            if not computes_manually:
                self.log("score", self.metric)

        def on_validation_epoch_end(self):
            if computes_manually:
                self.log("score", self.metric.compute())
                self.metric.reset()

    sorted_loader = make_val_loader(TensorDataset(*VAL[VAL.tensors[1].argsort()]))
    trainer, module = fit_module([], LoggingNet(), val=sorted_loader, num_sanity_val_steps=1)
    assert trainer.callback_metrics["score"].item() == compute_expected_score(module)
    with pytest.warns(UserWarning, match="only one class"):
        trainer, _ = fit_module([], LoggingNet(), val=sorted_loader, limit_val_batches=1)
    assert trainer.callback_metrics["score"].isnan()
