"""The callback that logs how far the weights move, and how noisy their updates are."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from sfda_lightning.callbacks.capture.adapter import ModelAdapter, ModelHints
from sfda_lightning.callbacks.capture.labels import BatchFunction
from sfda_lightning.callbacks.capture.planning import Planner
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner, build_shared_forward_plan
from sfda_lightning.callbacks.recording.base import RecordingCallback
from sfda_lightning.callbacks.statistics.optimizers import OptimizerMonitor
from sfda_lightning.callbacks.statistics.progress import get_step_loss
from sfda_lightning.callbacks.statistics.subset_meter import SubsetMeter
from sfda_lightning.callbacks.statistics.training_subset import TrainingSubset
from sfda_lightning.callbacks.statistics.trajectory import (
    FirstPassage,
    Trajectory,
)
from sfda_lightning.choices import Task, check_choice, check_positive
from sfda_lightning.records import Record
from sfda_lightning.runtime.compat import is_validation_scheduled
from sfda_lightning.runtime.datasets import get_class_names
from sfda_lightning.runtime.loaders import get_training_loader_source, wrap_user_dataloader

_DEFAULT_THRESHOLDS = (4, 3, 2, 1.5, 1, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01)
_DEFAULT_MAX_SAMPLES = 96
_DEFAULT_GRADIENT_SAMPLES = 6
_LOSS_WINDOW_SAMPLES = 128  # first passage uses the mean training loss over this many samples


class ReachabilityCallback(RecordingCallback):
    """Log ``reachability/`` curves before training, at each validation and after other epochs.

    These are the quantities of Achille, Mbeng and Soatto (arXiv:1810.02440), who treat SGD as
    gradient descent with noise. With w₀ the starting weights, L the loss on a fixed subset, F the
    diagonal Fisher information and a_i = ρ² F_ii / β, the main ones are::

        distance    = ‖w − w₀‖
        information = ½ [ ‖w − w₀‖² / ρ² + Σ (log(1 + a_i) − a_i / (1 + a_i)) ]
        complexity  = L + ½ β [ ‖w − w₀‖² / ρ² + Σ log(1 + a_i) ]
        temperature = η s² / 2B

    w are the effective weights: adapters are merged, and pruning masks applied. F is over the
    trainable parameters. η is the learning rate, s² the variance of single-sample gradients and B
    the batch size. ``temperature`` is logged only for plain SGD at a constant rate, which its
    theory assumes. docs/reachability.md lists every logged key. Training is not affected: the final
    weights are bit-identical.

    Args:
        head: The head's name, if it cannot be inferred.
        batch_fn: ``batch -> (inputs, labels)``, if they cannot be inferred.
        dataloader: Take the fixed subset from this data instead of the training data.
        task: The type of the labels. By default it is inferred from the model's loss.
        max_samples: The size of the fixed subset, on which the loss is measured.
        gradient_samples: The number of per-sample gradients for the Fisher information. Half as
            many additional ones estimate s².
        prior_width: ρ, the prior's standard deviation about each pretrained weight. Keep it the
            same for runs that you compare.
        beta: β, the weight of the information term in the complexity. By default 1 over the number
            of training samples.
        thresholds: The training losses whose first passage is recorded.
        path_every_n_steps: The number of steps in each straight segment of the measured path.
        every_n_epochs: The interval in epochs. Ignored if a callback monitors a logged key.
        name: Log under ``reachability/NAME/``, to distinguish several instances.
        save_record: Write the file that ``sfda report`` reads.

    Attributes:
        history: A dict for each point of the curves: its ``epoch``, ``step`` and logged values.
        record_path: The path of the run record.

    Example:
        >>> import torch
        >>> from torch.utils.data import DataLoader
        >>> class Classifier(LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.head = torch.nn.Linear(4, 2)
        ...     def training_step(self, batch):
        ...         return torch.nn.functional.cross_entropy(self.head(batch[0]), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> data = DataLoader([(torch.randn(4) + label, label) for label in [0, 1] * 20], 8)
        >>> callback = ReachabilityCallback(save_record=False)
        >>> Trainer(
        ...     callbacks=[callback], max_epochs=1, accelerator="cpu", logger=False,
        ...     enable_checkpointing=False, enable_model_summary=False, enable_progress_bar=False,
        ... ).fit(Classifier(), data)
        >>> [(point["step"], point["distance"] > 0) for point in callback.history]
        [(0, False), (5, True)]
    """

    kind = "reachability"

    def __init__(
        self,
        *,
        head: str | None = None,
        batch_fn: BatchFunction | None = None,
        dataloader: Iterable | None = None,
        task: Task | None = None,
        max_samples: int = _DEFAULT_MAX_SAMPLES,
        gradient_samples: int = _DEFAULT_GRADIENT_SAMPLES,
        prior_width: float = 0.01,
        beta: float | None = None,
        thresholds: Sequence[float] = _DEFAULT_THRESHOLDS,
        path_every_n_steps: int = 10,
        every_n_epochs: int = 1,
        name: str | None = None,
        save_record: bool = True,
    ) -> None:
        super().__init__(name, save_record)
        check_positive(
            max_samples=max_samples,
            gradient_samples=gradient_samples,
            prior_width=prior_width,
            beta=beta,
            thresholds=min(thresholds, default=0),
            path_every_n_steps=path_every_n_steps,
            every_n_epochs=every_n_epochs,
        )
        check_choice("task", task or "classification", Task)
        self._hints = ModelHints(head=head, batch_fn=batch_fn, task=task)
        self.dataloader = dataloader
        self.max_samples = max_samples
        self.gradient_samples = gradient_samples
        self.prior_width = prior_width
        self.beta = beta
        self.thresholds = sorted(thresholds, reverse=True)
        self.path_every_n_steps = path_every_n_steps
        self.every_n_epochs = every_n_epochs
        self._subset_meter: SubsetMeter | None = None
        self._beta = 1.0
        self._batch_size = 1
        self._trained_path_length = 0.0
        self._reset_state()

    @property
    def first_passage(self) -> dict[float, int | None]:
        """The step at which the training loss first fell below each threshold, or None."""
        return dict(self._first_passage.steps)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_up_reachability_tracking(trainer, pl_module)
        if self._is_before_training(trainer):
            self._measure_and_log_reachability(trainer, pl_module)
        elif not self.history:
            self._emit_warning(
                "the checkpoint has no starting weights, so distances start from here."
            )
        super().on_train_start(trainer, pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        self._trajectory.track_parameters(pl_module)
        self._optimizer_monitor.update(trainer.optimizers)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = get_step_loss(trainer, outputs)
        if loss is not None:
            self._first_passage.enqueue_step_loss(loss, self._step_at_batch_start)
        if self._has_crossed_step_interval(trainer, self.path_every_n_steps):
            self._trajectory.accumulate_weight_path_length()
        # Measure before any validation hook can swap in averaged weights.
        is_due = is_validation_scheduled(trainer) and self._is_measurement_due(trainer)
        if is_due and self._has_validation_batches(trainer):
            self._measure_and_log_reachability(trainer, pl_module)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A timer or a later callback's `should_stop` can start an unscheduled validation.
        if trainer.state.fn != "fit" or trainer.sanity_checking or self.metric_buffer.pending:
            return
        if self._is_measurement_due(trainer) and not _may_skip_validation_on_a_rank(trainer):
            self._measure_and_log_reachability(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_measurement_due(trainer) and not self._has_measured_at_validation(trainer):
            self._measure_and_log_reachability(trainer, pl_module)
        self._trained_path_length = self._trajectory.length
        super().on_train_epoch_end(trainer, pl_module)

    def _finish_training(self, trainer: Trainer, module: LightningModule) -> None:
        # `WeightAveraging` overwrites the trained weights in its own `on_train_end`.
        has_trained_weights = self._trajectory.length == self._trained_path_length
        is_overwritten = any(self._collectives.all_gather_object(not has_trained_weights))
        if self._has_trained_since_last_point(trainer) and not is_overwritten:
            self._measure_and_log_reachability(trainer, module)
        summary = {
            f"first_passage/{threshold:g}": "not reached" if step is None else step
            for threshold, step in self.first_passage.items()
        }
        writer = self._create_wandb_writer(trainer)
        writer.update_summary(summary)
        writer.log_figures(self._build_run_record())

    def _has_measured_at_validation(self, trainer: Trainer) -> bool:
        """Whether a validation's point stands for this epoch. The last step always has its own."""
        if not (self._has_validation_batches(trainer) and self.history):
            return False
        if self._is_last_epoch(trainer):
            return self.history[-1]["step"] == trainer.global_step
        return self.history[-1]["epoch"] > trainer.current_epoch

    def _is_measurement_due(self, trainer: Trainer) -> bool:
        return self._is_measurement_epoch(trainer, self.every_n_epochs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "start": dict(self._trajectory.initial_weights),
            "path_length": self._trajectory.length,
            "first_passage": self._first_passage.state_dict(),
            "outside_theory": list(self._optimizer_monitor.outside_theory),
            "sample_sizes": [self.max_samples, self.gradient_samples],
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        super()._restore_state(state)
        self._trajectory = Trajectory(state["start"], state["path_length"])
        self._first_passage = FirstPassage(self.thresholds, state["first_passage"])
        self._optimizer_monitor = OptimizerMonitor(state["outside_theory"])
        # A resumed curve keeps its sample sizes, unless the user passed non-default ones.
        max_samples, gradient_samples = state["sample_sizes"]
        if self.max_samples == _DEFAULT_MAX_SAMPLES:
            self.max_samples = max_samples
        if self.gradient_samples == _DEFAULT_GRADIENT_SAMPLES:
            self.gradient_samples = gradient_samples

    def _set_up_reachability_tracking(self, trainer: Trainer, module: LightningModule) -> None:
        """Load the fixed subset, and record the starting weights."""
        training = get_training_loader_source(trainer)
        source = (
            training if self.dataloader is None else wrap_user_dataloader(trainer, self.dataloader)
        )
        collectives = self._collectives
        batch_size = getattr(training.loader, "batch_size", None)
        plan = build_shared_forward_plan(
            module, source, self._hints, collectives, Planner.plan_gradient_computation
        )
        subset = None
        if plan:
            runner = SubsetRunner(module, ModelAdapter(plan, source), self.max_samples, collectives)
            subset = TrainingSubset(runner, module)
            row_count = len(runner.keys)
            batch_size = batch_size or runner.subset.batch_size
            self._beta = self.beta or 1 / (
                training.count_samples_across_ranks(collectives) or row_count
            )
            outputs = f"of {plan.output_layer!r}" if plan.output_layer else "that the loss reads"
            self._log_info(
                f"measuring the outputs {outputs}, on a fixed subset of {row_count:,} rows."
            )
        else:
            self._log_info(
                "found no loss on labels, so it measures only the distance, the path and the "
                "first passage of the training loss."
            )
        self._batch_size = (batch_size or _LOSS_WINDOW_SAMPLES) * trainer.world_size
        if subset is not None:
            self._subset_meter = SubsetMeter(
                subset, self.gradient_samples, self.prior_width, self._beta, self._batch_size
            )
        self._trajectory.track_parameters(module)
        self._optimizer_monitor.update(trainer.optimizers)
        self._set_record_metadata_and_path(trainer, module, source, get_class_names(source.dataset))
        self._about["data"] = subset and subset.fingerprint

    def _measure_and_log_reachability(self, trainer: Trainer, module: LightningModule) -> None:
        """Measure everything at the current weights, and log one point."""
        self._trajectory.accumulate_weight_path_length()
        window = math.ceil(_LOSS_WINDOW_SAMPLES / self._batch_size)
        had_losses = self._first_passage.check_queued_losses_for_crossings(
            window, self._collectives, module.device
        )
        values = {"distance": self._trajectory.distance, "path_length": self._trajectory.length}
        if self._subset_meter is not None:
            with self._warn_on_error(f"measure everything at step {trainer.global_step}"):
                self._subset_meter.add_metrics(
                    values, module, self._optimizer_monitor, self.history
                )
        # Every process must log the same keys, even if only one failed in the last computation.
        values = self._collectives.all_gather_object(values)[0]
        if not had_losses and "loss" in values:
            self._first_passage.record_loss_threshold_crossings(values["loss"], trainer.global_step)
        values["within_theory"] = float(not self._optimizer_monitor.outside_theory)
        self._log_and_record_measurement(trainer, values)
        has_failed = self._subset_meter is not None and "gradient_variance" not in values
        is_monitored = not (self._is_before_training(trainer) or self._has_training_ended)
        # The monitors of a diverged model keep their last value, and so still stop the run.
        if has_failed and is_monitored and math.isfinite(values["distance"]):
            self._log_missing_metrics_as_nan(trainer)

    def _reset_state(self) -> None:
        super()._reset_state()
        self._trajectory = Trajectory()
        self._first_passage = FirstPassage(self.thresholds)
        self._optimizer_monitor = OptimizerMonitor()

    def _release_references(self) -> None:
        super()._release_references()
        self._trajectory.release_parameter_references()
        self._subset_meter = None

    def _build_run_record(self) -> Record:
        meter = self._subset_meter
        return super()._build_run_record() | {
            "task": meter and meter.subset.runner.plan.label_reader.task,
            "prior_width": self.prior_width,
            "beta": self._beta,
            "first_passage": self._first_passage.serialize_threshold_steps(),
            "outside_theory": self._optimizer_monitor.outside_theory,
        }


def _may_skip_validation_on_a_rank(trainer: Trainer) -> bool:
    """Whether a process may have no validation batch, and so never reach the validation hooks."""
    owners = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    flag = "allow_zero_length_dataloader_with_multiple_devices"
    return trainer.world_size > 1 and any(getattr(owner, flag, False) for owner in owners)
