"""Learning rates from the sensitivity of the features to a step, and their schedule.

Adam changes every weight by about the learning rate. The effect on the features varies 100-fold
between models, and severalfold between datasets and between layers. So each layer group takes one
trial step, and gets a rate that is inversely proportional to its sensitivity.
"""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer

from sfda_lightning.data.modality import Batch

LAYER_GROUP_COUNT = 5
_TARGET_FEATURE_CHANGE = 0.75  # relative, extrapolated from the trial step to the peak rate
_CONSTANT_RATE_FACTOR = 0.1  # of the peak, as there is no warm-up and no annealing
_MAX_RATE_RATIO = 4  # to the median group, since a low sensitivity may rise during training
_MAX_WEIGHT_CHANGE = 0.03  # per step, as a fraction of the typical weight
_MAX_NORM_TO_SPREAD_RATIO = 5
_INITIAL_WEIGHT_CHANGE = 1e-4  # of the first trial step, as a fraction of the typical weight
_TRIAL_FEATURE_CHANGE = 0.05  # still nearly linear, and well above TF32's rounding error


def split_into_layer_groups(parameters: Sequence[Any], group_count: int) -> list[list[Any]]:
    """Split ``parameters`` into consecutive groups of nearly equal length."""
    bounds = [math.ceil(len(parameters) * index / group_count) for index in range(group_count + 1)]
    return [list(parameters[start:stop]) for start, stop in pairwise(bounds)]


def compute_median_weight_rms(parameters: Sequence[Tensor]) -> float:
    """Return the median root mean square of the nonzero weight matrices."""
    matrices = (parameter.detach().float() for parameter in parameters if parameter.ndim > 1)
    mean_squares = torch.stack([matrix.square().mean() for matrix in matrices])
    return mean_squares[mean_squares > 0].median().sqrt().item()


def measure_learning_rates(
    backbone: Any,
    compute_loss: Callable[[Tensor], Tensor],
    gradient_batch: Batch,
    evaluation_batch: Batch,
    feature_change_factor: float = 1.0,
    min_weight_change: float = 0.0,
    optimizer: str = "adamw",
) -> list[float]:
    """Return a peak rate for each layer group, without modifying the weights.

    Args:
        backbone: A :class:`Backbone` in evaluation mode.
        compute_loss: Maps the features of ``gradient_batch`` to the loss.
        gradient_batch: The sign of the gradient on this batch is the trial step's direction.
        evaluation_batch: The batch on which the change in the features is measured.
        feature_change_factor: Multiplies the target change in the features.
        min_weight_change: The minimum rate, as a fraction of the typical weight.
        optimizer: For ``"sgd"`` the trial step follows the gradient, and the rates are constant.
    """
    trainable = set(backbone.feature_parameters)
    parameters = {name: value for name, value in backbone.named_parameters() if value in trainable}
    names = [name for name, parameter in parameters.items() if parameter.requires_grad]
    if not names:
        return [0.0] * LAYER_GROUP_COUNT
    # Detached, so that DDP sees no backward pass; in float32, or rounding would cancel the step.
    weights = {
        name: value.detach().float() if value.is_floating_point() else value
        for name, value in [*backbone.named_parameters(), *backbone.named_buffers()]
    }
    leaves = [weights[name].requires_grad_() for name in names]
    with torch.enable_grad():
        loss = compute_loss(_compute_features_with_weights(backbone, weights, gradient_batch))
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    # The directions have entries of about 1, so a rate is a typical weight's change in a step.
    gradient_rms = (
        torch.cat([gradient.flatten() for gradient in gradients]).square().mean().sqrt()
        if optimizer == "sgd"
        else None
    )
    directions = {
        name: gradient.sign_() if gradient_rms is None else gradient.div_(gradient_rms + 1e-30)
        for name, gradient in zip(names, gradients, strict=True)
    }
    groups = split_into_layer_groups(list(parameters), LAYER_GROUP_COUNT)
    groups = [[name for name in group if name in directions] for group in groups]
    with torch.no_grad():
        baseline = _compute_features_with_weights(backbone, weights, evaluation_batch)
    feature_scale = baseline.norm()
    spread = (baseline - baseline.mean(0)).norm()
    if spread > 1e-6 * feature_scale:  # for similar samples, the spread is the relevant scale
        feature_scale = feature_scale.minimum(_MAX_NORM_TO_SPREAD_RATIO * spread)

    @torch.no_grad()
    def measure_feature_change_per_lr(trial_rate: float, ratios: Sequence[float]) -> float:
        """Return the relative change in the features per unit of learning rate."""
        updated_weights = {
            name: weights[name].sub(directions[name], alpha=trial_rate * ratio)
            for group, ratio in zip(groups, ratios, strict=True)
            for name in group
            if ratio
        }
        features = _compute_features_with_weights(
            backbone, weights | updated_weights, evaluation_batch
        )
        change = (features - baseline).norm() / feature_scale
        return max(change.nan_to_num(0).item() / trial_rate, 1e-12)

    weight_scale = compute_median_weight_rms(list(parameters.values()))
    max_rate = _MAX_WEIGHT_CHANGE * weight_scale
    initial_rate = _INITIAL_WEIGHT_CHANGE * weight_scale
    initial_sensitivity = measure_feature_change_per_lr(initial_rate, [1] * LAYER_GROUP_COUNT)
    trial_rate = min(_TRIAL_FEATURE_CHANGE / initial_sensitivity, max_rate)

    one_hot_ratios = torch.eye(LAYER_GROUP_COUNT, device="cpu").tolist()
    sensitivities = [measure_feature_change_per_lr(trial_rate, ratios) for ratios in one_hot_ratios]
    median = statistics.median(compress(sensitivities, groups))  # a group may be empty
    ratios = [min(median / sensitivity, _MAX_RATE_RATIO) for sensitivity in sensitivities]

    target_change = feature_change_factor * _TARGET_FEATURE_CHANGE
    base_rate = min(target_change / measure_feature_change_per_lr(trial_rate, ratios), max_rate)
    if gradient_rms is not None:
        return [
            _CONSTANT_RATE_FACTOR * base_rate * ratio / (gradient_rms.item() + 1e-30)
            for ratio in ratios
        ]
    return [max(base_rate * ratio, min_weight_change * weight_scale) for ratio in ratios]


def _compute_features_with_weights(
    backbone: nn.Module, weights: dict[str, Tensor], batch: Batch
) -> Tensor:
    backbone.train().eval()  # clears the attention biases that LeViT caches in evaluation mode
    return functional_call(backbone, weights, (batch,))


class ResumableOneCycleLR(torch.optim.lr_scheduler.OneCycleLR):
    """Restores only the step index, so that a run can resume with more epochs or other rates."""

    def __init__(self, optimizer: Optimizer, peak_rates: list[float], step_count: int) -> None:
        super().__init__(optimizer, peak_rates, max(4, step_count), cycle_momentum=False)
        self._settings = [
            {key: group[key] for key in ("initial_lr", "max_lr", "min_lr", "weight_decay")}
            for group in optimizer.param_groups
        ]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, settings in zip(self.optimizer.param_groups, self._settings, strict=True):
            group.update(settings)
        self.last_epoch = min(state_dict["last_epoch"], self.total_steps - 1) - 1
        with warnings.catch_warnings():  # torch warns if the optimizer has not stepped yet
            warnings.simplefilter("ignore", UserWarning)
            self.step()
