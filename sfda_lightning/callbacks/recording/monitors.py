"""The callbacks and schedulers that track the best value of a logged key."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau


def get_monitored_metric_keys(trainer: Trainer, prefix: str, all_prefixes: list[str]) -> set[str]:
    """Return the keys under ``prefix`` that a callback or a scheduler monitors.

    A key belongs to the longest of ``all_prefixes`` that matches, so ``sfda/2/score`` is not
    under ``sfda``.
    """
    monitors = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    keys = {str(getattr(monitor, "monitor", "")) for monitor in monitors}
    nested_prefixes = tuple(f"{other}/" for other in all_prefixes if len(other) > len(prefix))
    return {
        key for key in keys if key.startswith(f"{prefix}/") and not key.startswith(nested_prefixes)
    }


@contextmanager
def skip_nan_check(trainer: Trainer, keys: Collection[str]) -> Iterator[None]:
    """Make the monitors of ``keys`` skip one NaN. On exit they are as if it had not been logged.

    No logged value can do this: ``EarlyStopping`` and ``ReduceLROnPlateau`` count every value as
    better or not better, and a missing key raises. ``ModelCheckpoint`` ranks NaN last.
    """
    stoppers = [stopper for stopper in trainer.early_stopping_callbacks if stopper.monitor in keys]
    finite_checkers = [stopper for stopper in stoppers if stopper.check_finite]
    for stopper in stoppers:
        stopper.check_finite = False
        stopper.wait_count -= 1  # the check increments it again
    for scheduler in _get_plateau_schedulers(trainer, keys):
        scheduler.num_bad_epochs -= 1
    try:
        yield
    finally:
        for stopper in finite_checkers:
            stopper.check_finite = True


def list_monitor_reset_instructions(trainer: Trainer, keys: Collection[str]) -> list[str]:
    """Return reset instructions for each monitor of ``keys`` that already has a best value."""
    monitors: list[tuple[object, Any, str]] = []  # with its best value and how to reset it
    for early_stopping in trainer.early_stopping_callbacks:
        if early_stopping.monitor in keys:
            advice = 'delete its entry from the checkpoint\'s "callbacks"'
            monitors.append((early_stopping, early_stopping.best_score, advice))
    for checkpointing in trainer.checkpoint_callbacks:
        if getattr(checkpointing, "monitor", None) in keys:
            best_score = getattr(checkpointing, "best_model_score", None)
            monitors.append((checkpointing, best_score, "pass a new `dirpath`"))
    for scheduler in _get_plateau_schedulers(trainer, keys):
        advice = 'delete "best" from its entry in the checkpoint\'s "lr_schedulers"'
        monitors.append((scheduler, scheduler.best, advice))
    return [
        f"{type(monitor).__name__} still holds the old definition's best value, {best_value:.4g}; "
        f"to reset it, {advice} and resume again."
        for monitor, best_value, advice in monitors
        if best_value is not None and math.isfinite(best_value)
    ]


def _get_plateau_schedulers(trainer: Trainer, keys: Collection[str]) -> list[ReduceLROnPlateau]:
    configs = trainer.lr_scheduler_configs
    schedulers = [config.scheduler for config in configs if config.monitor in keys]
    return [scheduler for scheduler in schedulers if isinstance(scheduler, ReduceLROnPlateau)]
