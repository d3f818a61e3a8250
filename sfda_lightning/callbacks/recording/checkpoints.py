"""Track which checkpoint ``ModelCheckpoint`` keeps as its best, and the step of its weights."""

import os
from typing import Any

from lightning.pytorch import Trainer

from sfda_lightning.runtime.compat import get_last_saved_step

CheckpointEntry = dict[str, Any]  # "path", "step" (None if unknown) and "monitor"


def get_model_checkpoint(trainer: Trainer) -> Any:
    """Return the first ``ModelCheckpoint`` with a ``monitor``, or else the first, or None."""
    # Match by attribute, because `lightning.pytorch` and `pytorch_lightning` have separate classes.
    candidates: list[Any] = [
        callback for callback in trainer.checkpoint_callbacks if getattr(callback, "save_top_k", 0)
    ]
    monitoring = [callback for callback in candidates if callback.monitor]
    return next(iter(monitoring or candidates), None)


class CheckpointTracker:
    """Polls ``ModelCheckpoint``, whose hooks run after those of all other callbacks.

    Attributes:
        entry: The run record's ``checkpoint``, or None if none has been saved.
    """

    def __init__(self, entry: CheckpointEntry | None = None) -> None:
        self.entry = entry
        self._best_path_and_score: tuple[str, float | None] = ("", None)
        self._last_saved_step: int | None = None  # None until tracking starts

    def start_tracking(self, trainer: Trainer) -> None:
        """Reconcile a restored ``entry`` with the restored ``ModelCheckpoint``."""
        callback = get_model_checkpoint(trainer)
        if callback is None:
            self.entry = None
            return
        self._best_path_and_score = _get_best_path_and_score(callback)
        self._last_saved_step = get_last_saved_step(callback)
        path = callback.best_model_path
        if not path:
            self.entry = None
        elif trainer.ckpt_path and os.path.realpath(trainer.ckpt_path) == os.path.realpath(path):
            self.entry = _build_entry(trainer, callback, trainer.global_step)
        elif self.entry is None or self.entry["path"] != path:
            self.entry = _build_entry(trainer, callback, None)

    def update_entry(self, trainer: Trainer) -> bool:
        """Account for a save that has completed since the last call. Return whether one has."""
        callback = get_model_checkpoint(trainer)
        if callback is None or self._last_saved_step in (None, get_last_saved_step(callback)):
            return False
        self._last_saved_step = get_last_saved_step(callback)
        # Without a monitor every save becomes the best, even if it reuses the path.
        if callback.best_model_path and (self._has_new_best(callback) or not callback.monitor):
            self.entry = _build_entry(trainer, callback, self._last_saved_step)
        self._best_path_and_score = _get_best_path_and_score(callback)
        return True

    def get_entry_during_save(self, trainer: Trainer) -> CheckpointEntry | None:
        """Return the value that ``entry`` will have once the save in progress has completed."""
        callback = get_model_checkpoint(trainer)
        if callback is None or self._last_saved_step is None or not self._has_new_best(callback):
            return self.entry
        return _build_entry(trainer, callback, trainer.global_step)

    def _has_new_best(self, callback: Any) -> bool:
        return _get_best_path_and_score(callback) != self._best_path_and_score


def _get_best_path_and_score(callback: Any) -> tuple[str, float | None]:
    score = callback.best_model_score
    return callback.best_model_path, None if score is None else float(score)


def _build_entry(trainer: Trainer, callback: Any, step: int | None) -> CheckpointEntry:
    # A `FineTuner` saves its best weights, which may be from an earlier step.
    selected_step = getattr(trainer.lightning_module, "selected_step", None)
    step = step if selected_step is None else selected_step
    return {"path": str(callback.best_model_path), "step": step, "monitor": callback.monitor}
