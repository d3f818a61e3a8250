"""Prediction quality: accuracy, mean average precision or R², by task."""

import torch
from torch import Tensor

from sfda_lightning.choices import Task


def compute_r2_or_average_precision(
    task: Task, predictions: Tensor, targets: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Return one column's R² or average precision, or NaN if it is undefined for ``targets``.

    With (R, N) ``weights`` there are R results, one for each weighting of the N rows.
    """
    weights = torch.ones_like(targets) if weights is None else weights.to(targets.dtype)
    if task == "regression":
        mean = (weights @ targets / weights.sum(-1))[..., None]
        total_squares = (weights * (targets - mean).square()).sum(-1)
        residual_squares = weights @ (targets - predictions).square()
        return (1 - residual_squares / total_squares).where(total_squares > 0, torch.nan)
    # Average, over the positives, the precision among the rows ranked at least as high.
    thresholds, ranks = (-predictions).unique(return_inverse=True)
    zeros = weights.new_zeros((*weights.shape[:-1], len(thresholds)))
    positives = zeros.index_add(-1, ranks, weights * targets.round())
    precisions = positives.cumsum(-1) / zeros.index_add(-1, ranks, weights).cumsum(-1)
    return (positives * precisions).nansum(-1) / positives.sum(-1)


def compute_per_column_r2_or_ap(task: Task, predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the R² or average precision of each of the K columns."""
    targets = targets.to(predictions.dtype).reshape(predictions.shape)
    pairs = zip(predictions.T, targets.T, strict=True)
    return torch.stack([compute_r2_or_average_precision(task, *pair) for pair in pairs])


def compute_task_metric(task: Task, predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the accuracy for classification, otherwise the mean of the column scores."""
    if task == "classification":
        return (predictions == targets).float().mean()
    return compute_per_column_r2_or_ap(task, predictions, targets).nanmean()
