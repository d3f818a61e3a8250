"""The callback that logs the SFDA score before and during fine-tuning.

How a validation batch becomes ``sfda/score``:

1. ``capture/planning.py`` finds the labels and the backbone, and ``subset_runner.py`` the rows.
2. ``capture/validation.py`` copies the backbone's output out of each batch with a forward hook.
3. ``statistics/scoring.py`` passes those features to the ``SFDAMetric`` and computes it.
4. ``recording/base.py`` logs the values, and ``score_history.py`` diagnoses and records them.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from sfda_lightning.callbacks.capture.adapter import FeatureFunction, ModelHints
from sfda_lightning.callbacks.capture.captured import CapturedBatches, CapturedRows
from sfda_lightning.callbacks.capture.labels import DEFAULT_IGNORE_INDEX, BatchFunction
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.capture.validation import (
    HookCapture,
    ValidationCapture,
    build_runner_and_capture,
)
from sfda_lightning.callbacks.recording import monitors
from sfda_lightning.callbacks.recording.score_history import ScoreRecordingCallback
from sfda_lightning.callbacks.recording.summary import parse_expected_accuracy
from sfda_lightning.callbacks.statistics.frozen_comparison import SubsetSnapshot
from sfda_lightning.callbacks.statistics.progress import (
    TrainingProgress,
    get_step_loss,
)
from sfda_lightning.callbacks.statistics.scorer import ScoringFailure, SubsetScorer
from sfda_lightning.callbacks.statistics.scoring import get_score_metric_keys
from sfda_lightning.callbacks.statistics.training_sample import TrainingSample
from sfda_lightning.choices import Task, Variant, check_choice, check_positive
from sfda_lightning.metric import SFDAMetric
from sfda_lightning.records import compute_unconfirmed_score_drop
from sfda_lightning.runtime.compat import is_compiled


class SFDACallback(ScoreRecordingCallback):
    """Log ``sfda/score`` before the first update and after each validation.

    The callback captures the backbone's features, which enter the head, passes them to an
    :class:`~sfda_lightning.SFDAMetric` and logs the result. The score of the initial weights,
    before the first update, is the frozen score. Training is not affected: the final weights are
    bit-identical.

    It also logs the gain over the frozen score, and the accuracies of the head and of a held-out
    probe; docs/callback.md lists every key. From these curves it diagnoses the run.

    Args:
        layer: Score this layer's output, or several layers' with a curve for each. By default the
            backbone's output.
        head: The head's name, if it cannot be inferred. Its input is scored.
        feature_fn: ``(module, inputs) -> features``, instead of ``layer`` and ``head``.
        batch_fn: ``batch -> (inputs, labels)``, if they cannot be inferred.
        dataloader: Score this data instead of the validation data.
        dataloader_idx: The index of the validation loader to score.
        task: The type of the labels. By default it is inferred from the model's loss.
        variant: ``"heldout"``, ``"released"`` or ``"paper"``.
        every_n_epochs: The interval in epochs. Ignored if a callback monitors the score.
        every_n_steps: Also score at this interval in optimizer steps, each time in an extra pass.
        max_samples: Score a stratified subset of at most this many rows. By default 10,000, or
            2,000 of the training data if there is no other data.
        training_samples: The number of training rows that the score's classifier also learns
            from, or 0 for none. By default it depends on the data, and is 0 unless there are few
            validation rows. Training rows are never scored.
        ignore_index: A label whose rows are excluded, in addition to those that the loss ignores.
        expected_accuracy: Triage's prediction, which the report compares with the final accuracy.
        expected_interval: The 90% interval of ``expected_accuracy``.
        log_images: Upload the hardest samples' images and file names to W&B.
        name: Log under ``sfda/NAME/``, to distinguish several instances.
        save_record: Write the file that ``sfda report`` reads.

    Attributes:
        metric: The ``SFDAMetric`` that computes the score. It holds the rows that were scored
            last (of the last layer, if there are several), so ``metric.compute()`` repeats the
            last logged score.
        diagnosis: The findings so far, most serious first, each with a ``kind``, a ``message``
            and ``advice``. It is empty for a healthy run.
        history: A dict for each point of the curve: its ``epoch``, ``step`` and logged values.
        definitions: For each point, the name of its score's definition. They differ only in a
            run resumed from a checkpoint with another definition, whose scores are not comparable.
        record_path: The path of the run record.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> class Classifier(LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.head = torch.nn.Linear(4, 2)
        ...     def training_step(self, batch):
        ...         return torch.nn.functional.cross_entropy(self.head(batch[0]), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> data = DataLoader([(torch.randn(4) + 9 * label, label) for label in [0, 1] * 20], 8)
        >>> callback = SFDACallback(save_record=False)
        >>> Trainer(
        ...     callbacks=[callback], max_epochs=1, accelerator="cpu", logger=False,
        ...     enable_checkpointing=False, enable_model_summary=False, enable_progress_bar=False,
        ... ).fit(Classifier(), data)
        >>> round(callback.frozen_score, 1), round(callback.metric.compute().item(), 1)
        (1.0, 1.0)
    """

    def __init__(
        self,
        *,
        layer: str | Sequence[str] | None = None,
        head: str | None = None,
        feature_fn: FeatureFunction | None = None,
        batch_fn: BatchFunction | None = None,
        dataloader: Iterable | None = None,
        dataloader_idx: int = 0,
        task: Task | None = None,
        variant: Variant = "heldout",
        every_n_epochs: int = 1,
        every_n_steps: int | None = None,
        max_samples: int | None = None,
        training_samples: int | None = None,
        ignore_index: int | None = DEFAULT_IGNORE_INDEX,
        expected_accuracy: float | None = None,
        expected_interval: tuple[float, float] | None = None,
        log_images: bool = False,
        name: str | None = None,
        save_record: bool = True,
    ) -> None:
        super().__init__(name, save_record)
        check_positive(
            every_n_epochs=every_n_epochs, every_n_steps=every_n_steps, max_samples=max_samples
        )
        check_choice("task", task or "classification", Task)
        _check_training_samples(training_samples, variant)
        layers = [layer] if isinstance(layer, str) else list(layer or [])
        if feature_fn is not None and (layers or head):
            raise ValueError(
                "`feature_fn` replaces `layer` and `head`, so pass one or the other, got "
                f"`feature_fn` with layer={layer!r} and head={head!r}."
            )
        self.metric = SFDAMetric(variant=variant, ignore_index=ignore_index)
        self.dataloader = dataloader
        self.dataloader_idx = dataloader_idx
        self.every_n_epochs = every_n_epochs
        self.every_n_steps = every_n_steps
        self.max_samples = max_samples
        self.training_samples = training_samples if variant == "heldout" else 0
        self.log_images = log_images
        self._expected = parse_expected_accuracy(expected_accuracy, expected_interval)
        self._hints = ModelHints(layers, head, feature_fn, batch_fn, task, ignore_index)
        self._runner = None
        self._scorer: SubsetScorer | None = None
        self._capture = ValidationCapture()
        self._reset_state()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage in ("fit", "validate"):
            self.metric.reset()
            self.metric.sync_on_compute = False  # the callback gathers all rows itself

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if is_compiled(pl_module):  # compiled code keeps the hooks of its first call
            self._set_up_feature_capture_once(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        runner = self._set_up_feature_capture_once(pl_module)
        assert runner is not None
        self._set_record_metadata_and_path(trainer, pl_module, runner.source, runner.class_names)
        frozen_labels = self._comparison.frozen_comparison.state.get("labels")
        self._summary.finish_score_definition_migration(
            runner.plan, frozen_labels, len(self.history)
        )
        self._set_up_training_sample(trainer, pl_module, runner)
        if self._summary.outdated_definitions and not self._current_definition_points:
            keys = {f"{self.prefix}/{key}" for key in [*self._score_metric_keys, "gap"]}
            advice = monitors.list_monitor_reset_instructions(trainer, keys)
            self._emit_warning(
                " ".join([self._summary.format_definition_change_warning(), *advice])
            )
        self._cost.start_timer(pl_module)
        if self._is_before_training(trainer):
            self._compute_and_log_score(trainer, pl_module)
        super().on_train_start(trainer, pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        self._progress.record_learning_rates(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._progress.accumulate_training_loss(get_step_loss(trainer, outputs))
        if self.every_n_steps and self._has_crossed_step_interval(trainer, self.every_n_steps):
            self._compute_and_log_score(trainer, pl_module, is_mid_epoch=True)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._set_up_feature_capture_once(pl_module)
        self._capture.start_validation_capture(pl_module, collect=self._should_score(trainer))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        is_scored_loader = self._runner and dataloader_idx == (self._runner.source.index or 0)
        follows_validation = is_scored_loader and self._capture.follows_validation
        if batch_idx == 0 and follows_validation and self._should_score(trainer):
            self._training_sample.prefetch_features(pl_module)
        self._capture.on_validation_batch_start(batch, batch_idx, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._capture.on_validation_batch_end()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        captured = self._capture.finish_validation_capture()
        if self._capture.follows_validation and self._should_score(trainer):
            self._compute_and_log_score(trainer, pl_module, captured)
        super().on_validation_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._capture.follows_validation and self._should_score(trainer):
            self._compute_and_log_score(trainer, pl_module)
        super().on_train_epoch_end(trainer, pl_module)

    def _finish_training(self, trainer: Trainer, module: LightningModule) -> None:
        self._cost.stop_timer()
        if self._has_trained_since_last_point(trainer):
            self._compute_and_log_score(trainer, module)
        if self._runner is not None and self._current_definition_points:
            self._update_diagnosis()
            self._save_run_record()
            self._log_wandb_summary(trainer)
            record = self._build_run_record()
            writer = self._create_wandb_writer(trainer)
            writer.log_tables(self._runner, self._comparison, record, module, self.log_images)
            writer.log_figures(record)

    @property
    def _score_metric_keys(self) -> list[str]:
        return get_score_metric_keys(self.metric, self._hints.layers)

    def _set_up_feature_capture_once(self, module: LightningModule) -> SubsetRunner | None:
        """Choose the data and the layer once, so that an error is raised before training."""
        if self._runner is None:
            data_options = self.dataloader, self.dataloader_idx, self.max_samples
            prepared = build_runner_and_capture(
                module, self._hints, *data_options, self._collectives
            )
            if prepared:
                self._runner, self._capture = prepared
                self._scorer = SubsetScorer(self._runner)
                suffix = "" if isinstance(self._capture, HookCapture) else ", in an extra pass"
                self._log_info(f"scoring {self._runner.description}{suffix}.")
        return self._runner

    def _set_up_training_sample(
        self, trainer: Trainer, module: LightningModule, runner: SubsetRunner
    ) -> None:
        """Choose the training rows. A resumed curve keeps its own, so that ``gain`` is valid."""
        sample = self._training_sample
        if self.history:
            if sample.restore_rows(module, runner):
                return
            definition = self._summary.definition
            self._summary.outdated_definitions = [
                f"{name} with other training rows" if name == definition else name
                for name in self.definitions
            ]
        reason = sample.choose_rows(module, runner, self.training_samples, self.max_samples)
        if not self._is_before_training(trainer):
            sample.discard_prefetched_features()
        if reason:
            self._log_info(f"the classifier learns from the scored rows alone, as {reason}.")
        elif sample.row_count:
            self._log_info(
                f"the classifier also learns from {sample.row_count:,} training rows, in an extra "
                "pass for each point. `training_samples=0` disables that."
            )

    def _should_score(self, trainer: Trainer) -> bool:
        if self._runner is None or trainer.sanity_checking:
            return False
        return trainer.state.fn != "fit" or self._is_measurement_epoch(trainer, self.every_n_epochs)

    def _compute_and_log_score(
        self,
        trainer: Trainer,
        module: LightningModule,
        captured: CapturedBatches | None = None,
        is_mid_epoch: bool = False,
    ) -> None:
        """Score the captured batches, or else those of an extra pass, and log one point."""
        runner = self._runner
        assert runner is not None
        assert self._scorer is not None
        is_fitting = trainer.state.fn == "fit"
        is_frozen = self._is_before_training(trainer) and not self._summary.outdated_definitions

        def compute_training_progress_metrics(
            snapshot: SubsetSnapshot, rows: CapturedRows
        ) -> dict[str, float]:
            if not is_fitting:
                return {}
            epoch = None if is_frozen else self._count_trained_epochs(trainer)
            # The definition determines λ, and therefore the Fisher space.
            with_angles = not self._summary.outdated_definitions
            layers_by_rate = {
                "learning_rate": [*chain(*runner.plan.stages)],
                "head_learning_rate": runner.plan.head_layers,
            }
            values = self._comparison.update(snapshot, rows, runner, module, epoch, with_angles)
            return values | self._progress.summarize_loss_and_learning_rates(
                trainer, module, layers_by_rate
            )

        values = self._scorer.score_subset(
            self.metric, module, captured, self._training_sample, compute_training_progress_metrics
        )
        if isinstance(values, ScoringFailure) and not values.diverged:
            self._handle_scoring_failure(trainer, values, is_mid_epoch)
            return
        if isinstance(values, ScoringFailure):
            self._emit_warning(
                f"the model has diverged, so it logs the lowest score. {values.message}"
            )
            values = dict.fromkeys(self._score_metric_keys, self.metric.options.score_lower_bound)
            values["diverged"] = 1.0
        if values.get("outliers"):
            self._emit_warning(
                "the score leaves out samples whose features are gross outliers. "
                f"`{self.prefix}/outliers` counts them, and "
                "`callback.metric.compute_details().outliers` marks them."
            )
        baseline = values["score"] if is_frozen and "diverged" not in values else self.frozen_score
        if baseline is not None and is_fitting:
            values["gain"] = max(values["score"] - baseline, torch.finfo(torch.float32).min)
            if "gain_error" in values and not is_frozen:
                bias = compute_unconfirmed_score_drop(self.history[0], values)
                values["gain_error"] = math.hypot(values["gain_error"], bias)
        self._log_and_record_measurement(trainer, values, is_mid_epoch)
        if is_fitting:
            self._log_wandb_summary(trainer)

    def _handle_scoring_failure(
        self, trainer: Trainer, failure: ScoringFailure, is_mid_epoch: bool
    ) -> None:
        """Report a failure that the model did not cause, and make monitors ignore it."""
        step = trainer.global_step
        self._emit_warning(
            f"could not score step {step}; training continues. {failure.message}", on_all_ranks=True
        )
        if trainer.state.fn == "fit":
            position = self._get_epoch_and_step(trainer)
            self._summary.failures.append(position | {"error": failure.message})
            self._save_run_record()
        if not (is_mid_epoch or self._has_training_ended or self._is_before_training(trainer)):
            self._log_missing_metrics_as_nan(trainer, ["score"])

    def _reset_state(self) -> None:
        super()._reset_state()
        self._progress = TrainingProgress()

    def _release_references(self) -> None:
        super()._release_references()
        self._cost.stop_timer()
        self._capture.finish_validation_capture()
        self._capture = ValidationCapture()
        self._progress = TrainingProgress()
        self._training_sample = TrainingSample(self._training_sample.state)
        self._runner = self._scorer = self._comparison.snapshot = None


def _check_training_samples(row_count: int | None, variant: Variant) -> None:
    if row_count is not None and (type(row_count) is not int or row_count < 0):
        raise ValueError(
            f"`training_samples` must be None or an integer of at least 0, got {row_count!r}."
        )
    if row_count and variant != "heldout":
        raise ValueError(
            f'`training_samples={row_count}` requires `variant="heldout"`, got "{variant}", which '
            "scores the rows that it is fitted to."
        )
