"""Infer the task from the targets, for tables, datasets and feature files."""

from torch import Tensor

from sfda_lightning.choices import Task


def guess_task(targets: Tensor) -> Task:
    """Return the most likely task for numeric ``targets`` of shape (N,) or (N, K).

    With K > 1, binary targets are classification if one-hot and multi-label otherwise, and
    non-binary targets are regression. A single column is regression if it has a finite non-integer
    value, and classification otherwise. Reporting NaN and inf is left to the caller.

    Example:
        >>> import torch
        >>> examples = [3.0, 7.0], [3.0, 7.5], [[1, 1]], [[0, 2]]
        >>> [guess_task(torch.tensor(targets)) for targets in examples]
        ['classification', 'regression', 'multilabel', 'regression']
    """
    if is_one_hot(targets):
        return "classification"
    if targets.shape[1:].numel() > 1:
        return "multilabel" if ((targets == 0) | (targets == 1)).all() else "regression"
    if targets.is_floating_point() and (targets.isfinite() & (targets % 1 != 0)).any():
        return "regression"
    return "classification"


def is_one_hot(targets: Tensor) -> bool:
    """Whether ``targets`` has at least two columns, and each row a single 1 among zeros."""
    if targets.ndim != 2 or targets.shape[1] < 2:
        return False
    return bool(((targets == 0) | (targets == 1)).all() and (targets.sum(1) == 1).all())
