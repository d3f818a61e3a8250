"""The training loss and the learning rates between two logged points."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from sfda_lightning.callbacks.capture.hooks import get_named_layers
from sfda_lightning.callbacks.statistics.optimizers import get_parameter_groups


def get_step_loss(trainer: Trainer, outputs: Any) -> Tensor | None:
    """Return the loss that ``training_step`` returned, if any, on its original device."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if not isinstance(loss, Tensor):
        return None
    # Lightning has divided the loss by `accumulate_grad_batches`.
    return loss.detach().float().mean() * trainer.accumulate_grad_batches


def estimate_samples_per_epoch(trainer: Trainer) -> float:
    """Estimate the number of training samples per epoch over all processes; inf if unknown."""
    batch_size = getattr(trainer.train_dataloader, "batch_size", None) or math.inf
    return trainer.num_training_batches * batch_size * trainer.world_size


class TrainingProgress:
    """Accumulates per-step values without synchronizing with the device."""

    def __init__(self) -> None:
        self._loss_sum: Tensor | float = 0.0
        self._loss_count = 0
        self._is_reported = False
        self._rates: list[Any] = []  # by parameter group, at the last step

    def accumulate_training_loss(self, loss: Tensor | None) -> None:
        if self._is_reported:
            self._loss_sum = 0.0
            self._loss_count = 0
            self._is_reported = False
        if loss is not None:
            self._loss_sum = self._loss_sum + loss
            self._loss_count += 1

    def record_learning_rates(self, trainer: Trainer) -> None:
        self._rates = [group.get("lr") for group in get_parameter_groups(trainer.optimizers)]

    def summarize_loss_and_learning_rates(
        self, trainer: Trainer, module: nn.Module, layers_by_key: Mapping[str, Sequence[str]]
    ) -> dict[str, float]:
        """Return the mean loss since the last point, and each key's highest learning rate."""
        self._is_reported = True
        values = {}
        if self._loss_count:
            values["train_loss"] = float(self._loss_sum) / self._loss_count
        groups = get_parameter_groups(trainer.optimizers)
        rates = self._rates + [group.get("lr") for group in groups[len(self._rates) :]]
        layers = get_named_layers(module)
        for key, names in layers_by_key.items():
            parameters = (parameter for name in names for parameter in layers[name].parameters())
            trained = {parameter for parameter in parameters if parameter.requires_grad}
            layer_rates = [
                rate
                for rate, group in zip(rates, groups, strict=False)
                if not trained.isdisjoint(group["params"])
            ]
            if names and None not in layer_rates:
                values[key] = max(map(float, layer_rates), default=0.0)
        return values
