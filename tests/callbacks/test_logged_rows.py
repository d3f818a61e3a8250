"""Each point is one row of the loggers, whatever the schedule and the order of the callbacks."""

from datetime import timedelta

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger

from sfda_lightning import ReachabilityCallback, SFDACallback
from tests.callbacks.helpers import Net, fit_module, read_logged_rows

COLUMNS = {"S": "sfda/score", "R": "reachability/distance", "V": "val_loss"}


def create_callbacks(**options):
    reachability = ReachabilityCallback(max_samples=9, gradient_samples=1, **options)
    return [SFDACallback(max_samples=30, **options), reachability]


def fit_and_describe_rows(callbacks, module=None, **settings):
    """Return each row that has one of `COLUMNS` as its step and their initials, as in "8SRV"."""
    logger = CSVLogger("logs")
    callbacks = [LearningRateMonitor(), *callbacks]
    settings = {"log_every_n_steps": 1, "num_sanity_val_steps": 0} | settings
    fit_module(callbacks, module, logger=logger, limit_val_batches=1, **settings)
    rows = read_logged_rows(logger)
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted(steps)
    initials = ["".join(name for name, key in COLUMNS.items() if row.get(key)) for row in rows]
    return " ".join(f"{step}{names}" for step, names in zip(steps, initials, strict=True) if names)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("settings", "expected_rows"),
    [
        ({}, "0SR 8SRV 17SRV"),
        ({"val": None}, "0SR 8SR 17SR"),
        ({"val": []}, "0SR 8SR 17SR"),
        ({"max_steps": 14}, "0SR 8SRV 13SR"),
        ({"val_check_interval": 0.5}, "0SR 3SRV 7SRV 12SRV 16SRV 17SR"),
        ({"val_check_interval": timedelta(0), "limit_train_batches": 1}, "0SR 0SRV 1SRV"),
        ({"check_val_every_n_epoch": 2, "max_epochs": 3}, "0SR 8R 17SRV 26SR"),
        ({"accumulate_grad_batches": 2, "val_check_interval": 5}, "0SR 2SRV 7SRV 9SR"),
    ],
)
def test_rows_per_schedule(settings, expected_rows, order):
    assert fit_and_describe_rows(create_callbacks()[::order], **settings) == expected_rows


@pytest.mark.parametrize(
    ("settings", "expected_rows"),
    [({"max_epochs": 3}, "0SR 8V 17SRV 26SRV"), ({"max_steps": 9}, "0SR 8SRV")],
)
def test_rows_with_every_n_epochs(settings, expected_rows):
    assert fit_and_describe_rows(create_callbacks(every_n_epochs=2), **settings) == expected_rows


def test_early_stop_at_skipped_point_repeats_validation_row():
    stopper = EarlyStopping("val_loss", stopping_threshold=1e9)
    callbacks = [SFDACallback(), ReachabilityCallback(every_n_epochs=5), stopper]
    assert fit_and_describe_rows(callbacks, max_epochs=9) == "0SR 8SV 8SRV"


def test_rows_with_several_instances():
    logger = CSVLogger("logs")
    fit_module([*create_callbacks(), *create_callbacks()], logger=logger, max_steps=14)
    keys = ["sfda/score", "sfda/2/score", "reachability/loss", "reachability/2/loss"]
    assert [all(row[key] for key in keys) for row in read_logged_rows(logger)] == [True] * 3


@pytest.mark.parametrize(
    ("settings", "expected_rows"),
    [({}, "17SRV"), ({"val_check_interval": 6}, "14SRV 17SR")],
)
def test_rows_after_resuming(settings, expected_rows):
    trainer, _ = fit_module(create_callbacks(), max_epochs=1, enable_checkpointing=True, **settings)
    path = trainer.checkpoint_callback.best_model_path
    assert fit_and_describe_rows(create_callbacks(), ckpt_path=path, **settings) == expected_rows


def test_rows_with_two_optimizers():
    class TwoOptimizerNet(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            loss = self.compute_loss(batch)
            self.manual_backward(loss)
            self.log("loss", loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.body, self.last)]

    callbacks = [SFDACallback(every_n_steps=6), ReachabilityCallback()]
    rows = fit_and_describe_rows(callbacks, TwoOptimizerNet(), max_steps=26)
    assert rows == "0SR 2S 5S 8SRV 11S 12SR"


def test_interrupted_validation_logs_pending_point():
    class InterruptedNet(Net):
        def on_validation_epoch_start(self):
            raise MemoryError

    logger = CSVLogger("logs")
    with pytest.raises(MemoryError):
        fit_module(create_callbacks(), InterruptedNet(), logger=logger, num_sanity_val_steps=0)
    assert [row["step"] for row in read_logged_rows(logger) if row[COLUMNS["R"]]] == ["0", "8"]


class WeightNegation(Callback):
    """Swaps weights in the hooks that most third-party EMA callbacks use."""

    def on_validation_start(self, trainer, module):
        module.last.weight.data.neg_()

    on_validation_end = on_validation_start


@pytest.mark.parametrize("swapper_class", [WeightAveraging, WeightNegation])
def test_reachability_measures_trained_weights(swapper_class):
    def fit_and_get_history(*other_callbacks):
        module = Net()
        module.body[1] = torch.nn.Identity()  # no buffers to average
        callback = ReachabilityCallback()
        fit_module([*other_callbacks, callback], module, max_steps=14)
        return callback.history

    assert fit_and_get_history(swapper_class()) == fit_and_get_history()


def test_reachability_omits_overwritten_last_point():
    module = Net()
    module.body[1] = torch.nn.Identity()
    callback = ReachabilityCallback(every_n_epochs=5)
    stopper = EarlyStopping("val_loss", stopping_threshold=1e9)
    fit_module([WeightAveraging(), callback, stopper], module)
    assert [point["step"] for point in callback.history] == [0]


@pytest.mark.parametrize(
    "settings", [{}, {"val_check_interval": 3}, {"check_val_every_n_epoch": 2}, {"val": None}]
)
def test_reachability_monitors(settings):
    class PlateauNet(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": key}

    key = "reachability/distance"
    _, callback = create_callbacks(every_n_epochs=5)
    stopper = EarlyStopping(key, mode="max")
    checkpointing = ModelCheckpoint(monitor=key, mode="max")
    callbacks = [stopper, checkpointing, callback]
    trainer, _ = fit_module(callbacks, PlateauNet(), enable_checkpointing=True, **settings)
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    best_values = [stopper.best_score.item(), checkpointing.best_model_score.item(), scheduler.best]
    assert best_values == pytest.approx([callback.history[-1]["distance"]] * 3)
