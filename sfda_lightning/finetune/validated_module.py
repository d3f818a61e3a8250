"""Validation and testing, with the calibration and the choice of weights that depend on them."""

import logging
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DistributedSampler

from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.finetune.preparation import compute_loader_outputs
from sfda_lightning.finetune.training.selection import WeightSelection, fit_temperature
from sfda_lightning.finetune.training.supervised_module import LabeledBatch, SupervisedModule
from sfda_lightning.functional.task_scores import compute_task_metric
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.loaders import get_validation_loader_source, wrap_user_dataloader

_logger = logging.getLogger("lightning.pytorch.sfda")  # shown and silenced with Lightning's own


class ValidatedModule(SupervisedModule):
    """Logs metrics for each loader. The first validation loader selects weights and temperature."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.selection = WeightSelection()
        self._batch_results: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._accuracies_by_step: dict[int, list[float]] = {}

    @property
    def selected_step(self) -> int | None:
        """The step of the weights that a checkpoint ships, if they are not the latest."""
        return self.selection.step if self.selection.is_latest_worse else None

    def on_fit_start(self) -> None:
        self.objective.temperature = 1.0

    def on_train_start(self) -> None:
        if self.global_step == 0 and self._keeps_best_weights:
            self._validate_outside_loop()

    def validation_step(
        self, batch: LabeledBatch, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> Tensor:
        outputs = self(batch[0])
        self._batch_results[dataloader_idx].append((outputs.detach().float(), batch[1]))
        return self.objective.compute_loss(outputs, batch[1])

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        results = self._log_metrics("val", self.trainer.val_dataloaders)
        is_fitting = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if is_fitting and results:
            self.log("val/calibrated_loss", self._update_selection(*results[0]), sync_dist=True)

    def on_test_epoch_end(self) -> None:
        results = self._log_metrics("test", self.trainer.test_dataloaders)
        datamodule = getattr(self.trainer, "datamodule", None)
        if results and hasattr(datamodule, "create_leaked_test_loader"):
            if loader := datamodule.create_leaked_test_loader():  # type: ignore[union-attr]
                results.append(
                    compute_loader_outputs(self, wrap_user_dataloader(self.trainer, loader))
                )
            metric = self._compute_metric(*map(torch.cat, zip(*results, strict=True)))
            name = METRIC_NAMES[self.objective.task]
            self.log(f"test/whole_split_{name}", metric, sync_dist=True)

    def on_train_epoch_end(self) -> None:
        # `max_steps` may end an epoch without a validation, and `ModelCheckpoint` saves next.
        if self.global_step == self.trainer.max_steps:
            self._validate_last_weights()

    def on_train_end(self) -> None:
        self._validate_last_weights()
        self._apply_selection()
        step = self.global_step if self.selected_step is None else self.selected_step
        if accuracies := self._accuracies_by_step.get(step):
            self._log_info(
                "on validation, the correction for rare classes took accuracy from {:.1%} to "
                "{:.1%}, and balanced accuracy from {:.1%} to {:.1%}".format(*accuracies)
            )

    def on_fit_end(self) -> None:
        self._apply_selection()  # Lightning skips `on_train_end` if it resumes a finished run

    def _validate_last_weights(self) -> None:
        is_validated = self.selection.latest_step == self.global_step
        if self.recipe and self.recipe.is_calibrated and not is_validated:
            self._validate_outside_loop()

    def _apply_selection(self) -> None:
        """Load the weights and the temperature to ship. A second call changes nothing."""
        selection = self.selection
        if selection.prefers_earlier_weights(self.global_step) and selection.last_weights is None:
            selection.load_best_weights(self)
            origin = f"step {selection.step}" if selection.step else "the initial linear probe"
            self._log_info(f"keeping the weights of {origin}, which validated best")
        self.objective.temperature = selection.get_temperature(self.global_step)

    @property
    def _keeps_best_weights(self) -> bool:
        return bool(self.recipe and self.recipe.keeps_best)

    def has_weight_selection_callback(self) -> bool:
        """Whether the user selects or averages weights with callbacks of their own."""
        trainer: Any = self.trainer
        averaging_types = (WeightAveraging, StochasticWeightAveraging)
        is_averaged = any(isinstance(callback, averaging_types) for callback in trainer.callbacks)
        is_selected = any(
            getattr(callback, "monitor", None) or getattr(callback, "save_top_k", 0) not in (0, 1)
            for callback in trainer.checkpoint_callbacks
        )
        return is_averaged or is_selected

    def _validate_outside_loop(self) -> None:
        source = get_validation_loader_source(self.trainer, 0)
        if source is not None and all(self._collectives.all_gather_object(source.batch_count)):
            self._update_selection(*compute_loader_outputs(self, source))

    @property
    def _collectives(self) -> Collectives:
        return Collectives.from_world_size(self.trainer.world_size)

    def _update_selection(self, outputs: Tensor, targets: Tensor) -> float:
        """Calibrate the current weights, offer them as the best, and return their loss."""
        objective = self.objective
        outputs, targets = outputs.to(self.device), targets.to(self.device)
        is_calibrated = self.recipe and self.recipe.is_calibrated and outputs.isfinite().all()
        temperature = fit_temperature(objective, outputs, targets) if is_calibrated else 1.0
        losses = objective.compute_loss(outputs / temperature, targets, reduction="none")
        losses = losses.reshape(len(losses), -1).mean(1)
        candidate = self if self._keeps_best_weights else None
        metric = self._compute_metric(outputs, targets).item()
        self.selection.update(candidate, self.global_step, losses, metric, temperature)
        if self.recipe and self.recipe.logit_offsets and targets.ndim == 1:
            unadjusted = outputs + outputs.new_tensor(self.recipe.logit_offsets)
            pairs = zip(
                *(_compute_accuracies(z, targets) for z in (unadjusted, outputs)), strict=True
            )
            self._accuracies_by_step[self.global_step] = [value for pair in pairs for value in pair]
        return losses.mean().item()

    def _log_metrics(self, stage: str, loaders: Any) -> list[tuple[Tensor, Tensor]]:
        """Log the metrics of each loader, and return its outputs and targets."""
        loaders = CombinedLoader(loaders).flattened
        results = []
        for index, loader in enumerate(loaders):
            if (result := self._gather_results(index, loader)) is None:
                continue
            results.append(result)
            outputs, targets = result
            task = self.objective.task
            metric = self._compute_metric(outputs, targets)
            suffix = f"/loader_{index}" if len(loaders) > 1 else ""
            self.log(f"{stage}/{METRIC_NAMES[task]}{suffix}", metric, True, sync_dist=True)
            loss = self.objective.compute_loss(outputs, targets)
            self.log(f"{stage}/loss{suffix}", loss, sync_dist=True)
            if task == "classification" and self.recipe and self.recipe.logit_offsets:
                balanced = _compute_accuracies(outputs, targets)[1]
                self.log(f"{stage}/balanced_accuracy{suffix}", balanced, sync_dist=True)
        return results

    def _compute_metric(self, outputs: Tensor, targets: Tensor) -> Tensor:
        task = self.objective.task
        predictions = self.objective.apply_output_activation(outputs)
        predictions = predictions.argmax(1) if task == "classification" else predictions
        return compute_task_metric(task, predictions, targets).float()

    def _gather_results(self, index: int, loader: Any) -> tuple[Tensor, Tensor] | None:
        row_count = None
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler):  # it pads each shard with repeated samples
            size = len(sampler.dataset)  # type: ignore[arg-type]
            row_count = len(range(sampler.rank, size, sampler.num_replicas))
        columns = zip(*self._batch_results.pop(index, []), strict=True)
        shard = [torch.cat(column)[:row_count].cpu() for column in columns]
        shards = list(filter(None, self._collectives.all_gather_object(shard)))
        if not shards:
            return None
        outputs, targets = (
            torch.cat(column).to(self.device) for column in zip(*shards, strict=True)
        )
        return outputs, targets

    def _log_info(self, message: str) -> None:
        if self.trainer.is_global_zero:
            _logger.info("FineTuner: %s.", message)


def _compute_accuracies(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the accuracy, and its mean over the classes in ``labels``."""
    logits, labels = logits.cpu()[labels.cpu() >= 0], labels.cpu()[labels.cpu() >= 0]
    is_correct = (logits.argmax(1) == labels).float()
    recalls = labels.bincount(is_correct) / labels.bincount()
    return is_correct.mean().item(), recalls.nanmean().item()
