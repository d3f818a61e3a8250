"""The output transform, the loss and the metric of each task."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from sfda_lightning.choices import Task


class Objective(nn.Module):
    """Maps the head's outputs to logits or values, and computes the loss.

    For regression the head predicts z-scores, so that one learning rate suits any unit.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, task: Task, output_count: int) -> None:
        super().__init__()
        self.task = task
        self.temperature = 1.0  # 1 during training
        self.register_buffer("mean", torch.zeros(output_count))
        self.register_buffer("scale", torch.ones(output_count))
        self.register_load_state_dict_pre_hook(_add_missing_buffers_to_state_dict)

    def forward(self, outputs: Tensor) -> Tensor:
        self.check_dtype_holds_targets(self.mean.dtype)
        if self.task == "regression":
            return outputs.float() * self.scale + self.mean
        return outputs if self.temperature == 1 else outputs.float() / self.temperature

    def check_dtype_holds_targets(self, dtype: torch.dtype) -> None:
        """Lightning casts the targets to a true precision's dtype before any hook can keep them."""
        if self.task == "regression" and dtype.itemsize < 4:
            raise ValueError(
                f"Regression needs float32 targets, but 'bf16-true', '16-true' and `half()` round "
                f"them to 2 or 3 digits, got {dtype}. Use `precision='bf16-mixed'` or '16-mixed'."
            )

    def fit_and_standardize_targets(self, targets: Tensor) -> Tensor:
        """Store the mean and std of (N, K) regression targets, and return their z-scores."""
        scale, mean = torch.std_mean(targets.double(), 0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(scale > 0, scale, 1))
        return (targets - self.mean.to(targets.device)) / self.scale.to(targets.device)

    def compute_loss(
        self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0, reduction: str = "mean"
    ) -> Tensor:
        """Return the loss. ``outputs`` is the result of ``forward``."""
        outputs = outputs.float()
        if self.task == "classification":
            loss = cross_entropy(outputs, targets, reduction=reduction, label_smoothing=smoothing)
            # Less its minimum, so that a run's loss can still pass any threshold.
            return (
                loss - _compute_smoothed_entropy(smoothing, outputs.shape[1]) if smoothing else loss
            )
        targets = targets.float().reshape(outputs.shape)
        if self.task == "multilabel":
            targets = targets + smoothing * (0.5 - targets) if smoothing else targets
            return binary_cross_entropy_with_logits(outputs, targets, reduction=reduction)
        return mse_loss(outputs / self.scale, targets / self.scale, reduction=reduction)

    def apply_output_activation(self, outputs: Tensor) -> Tensor:
        """Convert the result of ``forward`` to probabilities. Regression values are unchanged."""
        outputs = outputs.float()
        if self.task == "regression":
            return outputs
        return outputs.softmax(1) if self.task == "classification" else outputs.sigmoid()


def _compute_smoothed_entropy(smoothing: float, class_count: int) -> float:
    other = smoothing / class_count
    label = 1 - smoothing + other
    return -label * math.log(label) - (class_count - 1) * other * math.log(other)


def _add_missing_buffers_to_state_dict(
    objective: Objective, state: Any, prefix: str, *_: Any
) -> None:
    for name, buffer in objective.named_buffers():  # a state dict may hold only the weights
        state.setdefault(prefix + name, buffer)
