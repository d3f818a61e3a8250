"""Send the metrics that all callbacks measured at the same weights to the loggers as one row.

A point after a validation or an epoch joins Lightning's own row, through ``module.log``. Lightning
has no row for the other points, so the last callback writes one for all callbacks.
"""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from sfda_lightning.runtime.compat import get_logger_step


class MetricBuffer:
    """One callback's metrics since the current training batch started.

    Attributes:
        pending: The metrics that the loggers have not received yet.
        logged: The metrics that they have received.
        step: The step of Lightning's rows for this batch.
    """

    def __init__(self) -> None:
        self.pending: dict[str, float] = {}
        self.logged: dict[str, Any] = {}
        self.step = 0
        self._metrics_before_validation: dict[str, Any] = {}

    def start_training(self, trainer: Trainer) -> None:
        self.step = max(0, get_logger_step(trainer) - 1)  # a resumed run's last batch

    def start_batch(self, trainer: Trainer) -> None:
        self.step = get_logger_step(trainer)
        self.logged = {"epoch": trainer.current_epoch}

    def start_validation(self, trainer: Trainer) -> None:
        self._metrics_before_validation = dict(trainer.logged_metrics)

    def finish_validation(self, trainer: Trainer) -> None:
        """Add the epoch-level metrics of Lightning's validation row to ``logged``."""
        monitorable_keys = trainer.callback_metrics.keys()
        for key, value in trainer.logged_metrics.items():
            if key in monitorable_keys and value is not self._metrics_before_validation.get(key):
                self.logged[key] = value

    def update_callback_metrics(self, trainer: Trainer) -> None:
        """Pass ``pending`` to the monitors, and not yet to the loggers."""
        for key, value in self.pending.items():
            trainer.callback_metrics[key] = torch.tensor(value)

    def log_through_module(self, module: LightningModule) -> None:
        """Pass ``pending`` to the monitors and to Lightning's next row."""
        for key, value in self.pending.items():
            module.log(
                key,
                value,
                prog_bar=key.endswith("/score"),
                reduce_fx="max",
                add_dataloader_idx=False,
                # All processes hold the same value. Together these two arguments skip both the
                # all-reduce and Lightning's warning about its absence.
                sync_dist=True,
                rank_zero_only=True,
            )
        self.mark_as_logged()

    def mark_as_logged(self) -> None:
        self.logged |= self.pending
        self.pending = {}


def write_shared_row(trainer: Trainer, buffers: list[MetricBuffer]) -> None:
    """Write the pending metrics of all ``buffers`` with one ``log_metrics`` call per logger.

    The row repeats metrics that were already logged at the same weights. There are some only if
    a callback with ``every_n_epochs > 1`` skipped the point at which training then stopped early.
    """
    if not any(buffer.pending for buffer in buffers):
        return
    row: dict[str, Any] = {}
    for buffer in buffers:
        buffer.mark_as_logged()
        row |= buffer.logged
    row = {key: value.item() if hasattr(value, "item") else value for key, value in row.items()}
    for logger in trainer.loggers:
        logger.log_metrics(row, step=buffers[-1].step)
        logger.save()
