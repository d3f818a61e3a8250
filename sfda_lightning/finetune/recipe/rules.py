"""A run's hyperparameters, and their choice from the probe's accuracy and the step count."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from sfda_lightning.backbones import Backbone
from sfda_lightning.choices import BatchNormMode, OptimizerName
from sfda_lightning.data.modality import Batch
from sfda_lightning.finetune.recipe.learning_rates import measure_learning_rates

TRIAL_SAMPLE_COUNT = 32  # half for the trial step's gradient, and half to measure its effect
_BATCH_NORM_RATE_FACTOR = 3.5  # batch statistics cancel most of a step's effect
_DEFAULT_PROBE_ERROR = 0.3  # assumed if the probe has no accuracy
# The logit scale and the head's rate. Even a probe that is kept is scaled down: it overfits its
# training samples, which would leave the backbone little gradient.
PROBE_HEAD_SETTINGS = (0.3, 1e-3)
_RELEARNED_HEAD_SETTINGS = (0.03, 3e-3)
_RELEARN_ERROR_RANGE = (0.45, 0.6)
_RELEARN_STEP_RANGE = (150, 300)
# Poor features need large updates, however sensitive they are. Their minimum rate is this fraction
# of the typical weight times the probe's error, phased in over the range of errors below.
_MIN_WEIGHT_CHANGE = 0.003
_MIN_RATE_ERROR_RANGE = (0.35, 0.45)
_OVERRIDABLE_FIELDS = ("head_learning_rate", "batch_norm", "label_smoothing")
# The epochs for up to this many samples. They fall with the square root of a larger count.
_FULL_LENGTH_SAMPLE_COUNT = 2000
_EPOCH_RANGE_BY_DEVICE = {"cpu": (6, 15), "accelerator": (8, 25)}


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a run.

    Attributes:
        learning_rates: The peak rate of each layer group of the backbone, from input to output.
        head_learning_rate: The head's peak rate.
        batch_norm: ``"train"`` for batch statistics, or ``"frozen"`` for the running statistics.
        gradient_clip: The maximum gradient norm, unless the Trainer has a ``gradient_clip_val``.
        frozen_accuracy: The initial head's leave-one-out accuracy on the training samples.
        seed: Seeds dropout, so that a resumed run is exact.
        augmentations: The names of the random transforms of each training batch.
        label_smoothing: The share of each class target that is spread over all classes.
        logit_offsets: What the loss adds to each class's logit, to correct for imbalance.
        optimizer: AdamW with one cycle, or plain SGD at a constant rate.
        epoch_count: The run's length, if the Trainer sets none.
        keeps_best: Whether the best validated weights are shipped instead of the last.
        is_calibrated: Whether a temperature is fitted to the validation data.
    """

    learning_rates: tuple[float, ...]
    head_learning_rate: float
    batch_norm: BatchNormMode = "train"
    gradient_clip: float = 1.0
    frozen_accuracy: float | None = None
    seed: int = 0
    augmentations: tuple[str, ...] = ()
    label_smoothing: float = 0.0
    logit_offsets: tuple[float, ...] = ()
    optimizer: OptimizerName = "adamw"
    epoch_count: int | None = None
    keeps_best: bool = True
    is_calibrated: bool = True

    def apply_hyperparameter_overrides(self, hparams: Any) -> Recipe:
        """Return a copy with those of ``FineTuner``'s ``hparams`` that are not None."""
        changes = {name: hparams[name] for name in _OVERRIDABLE_FIELDS}
        if hparams["learning_rate"] is not None:
            changes["learning_rates"] = (hparams["learning_rate"],) * len(self.learning_rates)
        return replace(self, **{key: value for key, value in changes.items() if value is not None})

    def format_hyperparameter_summary(self, has_batch_norm: bool) -> str:
        rates = ", ".join(f"{rate:.1e}" for rate in dict.fromkeys(self.learning_rates))
        text = f"peak learning rates {rates} for the backbone"
        text += f" and {self.head_learning_rate:.1e} for the head"
        if not (any(self.learning_rates) or self.head_learning_rate):
            text = "a linear probe, with no gradient updates"
        if has_batch_norm:
            status = "are updated from your data" if self.batch_norm == "train" else "are frozen"
            text += f"; BatchNorm's statistics {status}"
        if self.frozen_accuracy is not None:
            text += f"; the head started at {self.frozen_accuracy:.1%} held-out accuracy"
        if self.logit_offsets:
            text += "; the loss corrects for rare classes"
        return f"{text}; augmentation: {', '.join(self.augmentations) or 'none'}"


def choose_epoch_count(sample_count: int, device_type: str) -> int:
    """Return the length of a run for which the Trainer sets none."""
    minimum, maximum = _EPOCH_RANGE_BY_DEVICE["cpu" if device_type == "cpu" else "accelerator"]
    epoch_count = maximum * (_FULL_LENGTH_SAMPLE_COUNT / sample_count) ** 0.5
    return round(min(maximum, max(minimum, epoch_count)))


def choose_head_logit_scale_and_lr(
    accuracy: float | None, batch_norm_fraction: float, step_count: int
) -> tuple[float, float]:
    """Return the scale of the probe's logits, and the head's peak learning rate.

    The head is relearned if the probe is inaccurate or the run is long. With BatchNorm the features
    drift little during training, so the probe is kept.
    """
    relearn_weight = 0.0
    if accuracy is not None:
        max_weight = 1 - batch_norm_fraction
        error_weight = np.interp((1 - accuracy) * max_weight, _RELEARN_ERROR_RANGE, (0, 1))
        step_weight = np.interp(step_count, _RELEARN_STEP_RANGE, (0, max_weight))
        relearn_weight = float(max(error_weight, step_weight))
    ranges = zip(PROBE_HEAD_SETTINGS, _RELEARNED_HEAD_SETTINGS, strict=True)
    logit_scale, head_rate = (float(np.interp(relearn_weight, (0, 1), ends)) for ends in ranges)
    return logit_scale, head_rate


def choose_backbone_learning_rates(
    backbone: Backbone,
    compute_loss: Callable[[Tensor, Tensor], Tensor],
    inputs: Batch,
    targets: Tensor,
    accuracy: float | None,
    batch_norm_fraction: float,
    optimizer: OptimizerName,
) -> list[float]:
    """Return each layer group's peak rate. ``compute_loss`` takes features and targets."""
    error = _DEFAULT_PROBE_ERROR if accuracy is None else 1 - accuracy
    min_change_per_error = float(np.interp(error, _MIN_RATE_ERROR_RANGE, (0, _MIN_WEIGHT_CHANGE)))
    half_size = max(1, len(targets) // 2)
    return measure_learning_rates(
        backbone,
        lambda features: compute_loss(features, targets[:half_size]),
        gradient_batch={name: values[:half_size] for name, values in inputs.items()},
        evaluation_batch={name: values[-half_size:] for name, values in inputs.items()},
        feature_change_factor=_BATCH_NORM_RATE_FACTOR**batch_norm_fraction,
        min_weight_change=error * min_change_per_error,
        optimizer=optimizer,
    )
