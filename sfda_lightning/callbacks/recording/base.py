"""The base class of both callbacks: key prefixes, logging, checkpoint state and the run record."""

import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import Callback, LightningModule, Trainer

from sfda_lightning.callbacks.recording import monitors
from sfda_lightning.callbacks.recording.checkpoints import CheckpointTracker
from sfda_lightning.callbacks.recording.identity import build_run_metadata, get_run_directory
from sfda_lightning.callbacks.recording.metric_buffer import MetricBuffer, write_shared_row
from sfda_lightning.callbacks.recording.wandb_output import WandbWriter
from sfda_lightning.records import (
    RECORD_SUFFIX,
    RECORD_VERSION,
    Point,
    Record,
    add_test_metrics_to_record,
    check_format_version,
    write_run_record,
)
from sfda_lightning.records.migrations import migrate_callback_state
from sfda_lightning.runtime.collectives import SINGLE_PROCESS, Collectives
from sfda_lightning.runtime.compat import (
    count_started_batches,
    count_started_batches_in_epoch,
    is_stop_condition_met,
    is_validation_scheduled,
)
from sfda_lightning.runtime.loaders import DataSource

_logger = logging.getLogger("lightning.pytorch.sfda")  # inherits the level of Lightning's logger
_SHARDING_STRATEGIES = ("FSDP", "DeepSpeed", "ModelParallel", "XLA")


class RecordingCallback(Callback):
    """Logs points, keeps them in ``history`` and writes them to the run record.

    A point is a dict of the values measured at one ``epoch`` and ``step``. Subclasses extend
    ``_reset_state``, ``_restore_state``, ``_release_references`` and ``_build_run_record``. A hook
    that measures a point calls this class's hook last, which logs the point.
    """

    kind: ClassVar[str]

    def __init__(self, name: str | None, save_record: bool) -> None:
        self.name = name
        self.save_record = save_record
        self.history: list[Point] = []
        self.record_path: Path | None = None
        self.prefix = ""  # set in `setup`
        self.metric_buffer = MetricBuffer()
        self._checkpoint_tracker = CheckpointTracker()
        self._monitor_overrides = ExitStack()
        self._collectives = SINGLE_PROCESS
        self._about: dict[str, Any] = {}
        self._is_global_zero = True
        self._should_restore = True
        self._epochs_at_last_epoch_end = 0.0
        self._step_at_batch_start = 0
        self._has_training_ended = False

    @property
    def state_key(self) -> str:
        # Lightning needs distinct keys before `setup`, but saves and loads them only after it.
        return f"{type(self).__name__}[{self.prefix or id(self)}]"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage in ("fit", "validate"):
            self._reject_sharding_strategy(trainer)
        self.prefix = self._make_unique_metric_prefix(trainer)
        self._is_global_zero = trainer.is_global_zero
        self._collectives = Collectives.from_world_size(trainer.world_size)
        # `trainer.test(ckpt_path="best")` must not truncate the preceding fit's history.
        self._should_restore = stage == "fit" or not self.history
        self._has_training_ended = False
        self._epochs_at_last_epoch_end = 0.0
        self.metric_buffer = MetricBuffer()
        if stage == "fit" and trainer.global_step == 0:
            self._reset_state()  # a checkpoint, if there is one, is loaded after this

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._checkpoint_tracker.start_tracking(trainer)
        self.metric_buffer.start_training(trainer)
        self._write_row_if_last_callback(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._write_row(trainer)  # a point is pending only if its expected row never came
        self.metric_buffer.start_batch(trainer)
        self._record_best_checkpoint(trainer)
        self._step_at_batch_start = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_epoch_ending = trainer.is_last_batch or is_stop_condition_met(trainer)
        if not (is_epoch_ending or is_validation_scheduled(trainer)):
            self._write_row_if_last_callback(trainer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.metric_buffer.start_validation(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.metric_buffer.log_through_module(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.metric_buffer.finish_validation(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epochs_at_last_epoch_end = self._count_trained_epochs(trainer)
        # A callback that follows validation adds its last point in `on_train_end`.
        if self._is_last_epoch(trainer) and self._has_validation_batches(trainer):
            self.metric_buffer.update_callback_metrics(trainer)
        else:
            self.metric_buffer.log_through_module(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_training_ended = True
        self._record_best_checkpoint(trainer)
        self._finish_training(trainer, pl_module)
        self._write_row_if_last_callback(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics.items()
        self.record_test_metrics(
            {key: float(value) for key, value in metrics if key.startswith("test")}
        )

    def record_test_metrics(self, metrics: dict[str, float]) -> None:
        """Add ``metrics`` to the record of the preceding fit, if there is one."""
        if metrics and self.record_path is not None and self.record_path.is_file():
            with self._warn_on_error("write the run record"):
                add_test_metrics_to_record(self.record_path, metrics)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release_references()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if trainer.state.fn == "fit":
            with self._warn_on_error("log the last point"):
                self._record_best_checkpoint(trainer)
                self._write_row(trainer)
        self._release_references()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        entry = self._checkpoint_tracker.get_entry_during_save(trainer)
        checkpoint["callbacks"][self.state_key]["checkpoint"] = entry

    def state_dict(self) -> dict[str, Any]:
        return {"version": RECORD_VERSION, "history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format_version(state_dict.get("version"), f"The checkpoint's {self.state_key}")
        if self._should_restore:
            self._restore_state(migrate_callback_state(state_dict, self.kind))

    def _reject_sharding_strategy(self, trainer: Trainer) -> None:
        """Raise if the strategy shards the model."""
        class_names = [base.__name__ for base in type(trainer.strategy).__mro__]
        for strategy in _SHARDING_STRATEGIES:
            if any(strategy in name for name in class_names):
                raise ValueError(
                    f"{type(self).__name__} does not support {strategy}, because a single process "
                    'cannot run a sharded model. Use `strategy="ddp"`, or remove the callback.'
                )

    def _make_unique_metric_prefix(self, trainer: Trainer) -> str:
        """Return ``kind/name``, numbered if an earlier callback has the same kind and name."""
        duplicates = [
            callback
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            if getattr(callback, "kind", None) == self.kind and callback.name == self.name
        ]
        number = duplicates.index(self) + 1
        return "/".join(filter(None, [self.kind, self.name, str(number) if number > 1 else None]))

    def _restore_state(self, state: dict[str, Any]) -> None:
        """Load a checkpoint's ``state``, which is already in the current format."""
        self.history = state["history"]
        self._checkpoint_tracker = CheckpointTracker(state.get("checkpoint"))

    def _finish_training(self, trainer: Trainer, module: LightningModule) -> None:
        """Measure the last point if it is missing, and send the final outputs to W&B."""

    def _has_trained_since_last_point(self, trainer: Trainer) -> bool:
        """Whether the weights were updated after the last point was measured."""
        last_step = self.history[-1]["step"] if self.history else None
        return self._epochs_at_last_epoch_end > 0 and last_step != trainer.global_step

    def _reset_state(self) -> None:
        self.history = []
        self._checkpoint_tracker = CheckpointTracker()

    def _release_references(self) -> None:
        """Drop references to the model, data and process group, so that the callback pickles."""
        self._monitor_overrides.close()
        self._collectives = SINGLE_PROCESS

    def _build_run_record(self) -> Record:
        record: Record = {
            "kind": self.kind,
            "prefix": self.prefix,
            "about": self._about,
            "history": self.history,
        }
        if self._checkpoint_tracker.entry is not None:
            record["checkpoint"] = self._checkpoint_tracker.entry
        return record

    def _log_info(self, message: str) -> None:
        if self._is_global_zero:
            _logger.info("%s: %s", type(self).__name__, message)

    def _emit_warning(self, message: str, on_all_ranks: bool = False) -> None:
        if on_all_ranks or self._is_global_zero:
            warnings.warn(f"{type(self).__name__}: {message}", stacklevel=2)

    @contextmanager
    def _warn_on_error(self, action: str) -> Iterator[None]:
        """Turn an exception into a warning, so that a measurement never stops training."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self._emit_warning(
                f"could not {action}; training continues. {cause}", on_all_ranks=True
            )

    def _set_record_metadata_and_path(
        self, trainer: Trainer, module: LightningModule, source: DataSource, classes: list[str]
    ) -> None:
        """Describe the run, and choose the record's path."""
        data_key = source.count_samples_across_ranks(self._collectives), classes
        self._about = build_run_metadata(trainer, module, data_key)
        self.record_path = None
        if self.save_record and self._is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            name = self.prefix.replace("/", "-")
            self.record_path = get_run_directory(trainer) / f"{name}{RECORD_SUFFIX}"
            self._log_info(f"recording to {self.record_path}, for `sfda report`.")

    def _is_before_training(self, trainer: Trainer) -> bool:
        return trainer.state.fn == "fit" and count_started_batches(trainer) == 0

    def _has_validation_batches(self, trainer: Trainer) -> bool:
        """Whether every process has some, as far as is known. All processes must call it."""
        has_batches = trainer.val_dataloaders is None or any(trainer.num_val_batches)
        return all(self._collectives.all_gather_object(trainer.enable_validation and has_batches))

    def _is_last_epoch(self, trainer: Trainer) -> bool:
        return trainer.current_epoch + 1 == trainer.max_epochs or is_stop_condition_met(trainer)

    def _is_measurement_epoch(self, trainer: Trainer, interval: int) -> bool:
        return (
            (trainer.current_epoch + 1) % interval == 0
            or self._is_last_epoch(trainer)
            # A monitor would interpret a stale value as a plateau.
            or bool(self._get_monitored_keys(trainer))
        )

    def _get_monitored_keys(self, trainer: Trainer) -> set[str]:
        prefixes = [callback.prefix for callback in _list_recording_callbacks(trainer)]
        return monitors.get_monitored_metric_keys(trainer, self.prefix, prefixes)

    def _count_trained_epochs(self, trainer: Trainer) -> float:
        """Return the number of trained epochs, including the fraction of the current one."""
        if self._has_training_ended:
            return self._epochs_at_last_epoch_end
        started_count = count_started_batches_in_epoch(trainer)
        if math.isinf(trainer.num_training_batches):  # a stream's length is unknown until it ends
            return trainer.current_epoch + float(trainer.is_last_batch and started_count > 0)
        return trainer.current_epoch + started_count / trainer.num_training_batches

    def _has_crossed_step_interval(self, trainer: Trainer, interval: int) -> bool:
        """Whether ``global_step`` reached or passed a multiple of ``interval`` in this batch."""
        return trainer.global_step // interval > self._step_at_batch_start // interval

    def _get_epoch_and_step(self, trainer: Trainer) -> Point:
        return {"epoch": self._count_trained_epochs(trainer), "step": trainer.global_step}

    def _log_and_record_measurement(
        self, trainer: Trainer, values: dict[str, float], is_mid_epoch: bool = False
    ) -> None:
        """Queue one point for the loggers and the monitors, and if fitting, record it."""
        values = {key: value for key, value in values.items() if math.isfinite(value)}
        # Only the diagnosis and the figures use standard errors, so the loggers do not get them.
        metrics = {
            f"{self.prefix}/{key}": value
            for key, value in values.items()
            if not key.endswith("_error")
        }
        self.metric_buffer.pending |= metrics
        self._monitor_overrides.close()
        if is_mid_epoch:
            self.metric_buffer.update_callback_metrics(trainer)
        if trainer.state.fn == "fit":
            self._add_history_point(self._get_epoch_and_step(trainer) | values)
            self._save_run_record()

    def _log_missing_metrics_as_nan(self, trainer: Trainer, names: Iterable[str] = ()) -> None:
        """Queue NaN for ``names`` and the monitored keys, where a measurement has failed."""
        keys = self._get_monitored_keys(trainer) | {f"{self.prefix}/{name}" for name in names}
        missing_keys = sorted(keys - self.metric_buffer.pending.keys())
        self.metric_buffer.pending |= dict.fromkeys(missing_keys, math.nan)
        self._monitor_overrides.enter_context(monitors.skip_nan_check(trainer, missing_keys))

    def _write_row(self, trainer: Trainer) -> None:
        callbacks = _list_recording_callbacks(trainer)
        write_shared_row(trainer, [callback.metric_buffer for callback in callbacks])

    def _write_row_if_last_callback(self, trainer: Trainer) -> None:
        if self is _list_recording_callbacks(trainer)[-1]:
            self._write_row(trainer)

    def _create_wandb_writer(self, trainer: Trainer) -> WandbWriter:
        return WandbWriter(trainer, self.prefix, self.metric_buffer.step, self._warn_on_error)

    def _record_best_checkpoint(self, trainer: Trainer) -> None:
        if self._checkpoint_tracker.update_entry(trainer):
            self._save_run_record()

    def _save_run_record(self) -> None:
        if self.record_path is not None and self.history:
            with self._warn_on_error("write the run record"):
                write_run_record(self.record_path, self._build_run_record())

    def _add_history_point(self, point: Point) -> None:
        self.history = upsert_history_point(self.history, point)


def _list_recording_callbacks(trainer: Trainer) -> list[RecordingCallback]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if isinstance(callback, RecordingCallback)]


def upsert_history_point(history: list[Point], point: Point) -> list[Point]:
    """Return ``history`` plus ``point``, without an earlier point of the same epoch and step.

    A resumed run can measure its checkpoint's last point again.
    """
    position = point["epoch"], point["step"]
    return [*(other for other in history if (other["epoch"], other["step"]) != position), point]
