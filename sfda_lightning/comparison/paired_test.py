"""A paired permutation test of two models' predictions on the same rows."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from sfda_lightning.data import LabeledDataset
from sfda_lightning.functional.task_scores import compute_task_metric

SIGNIFICANCE_LEVEL = 0.05
_PERMUTATION_COUNT = 999
_TOLERANCE = 1e-6  # equal differences may round differently


def compute_paired_p_value(
    first: Sequence[Tensor], second: Sequence[Tensor], dataset: LabeledDataset
) -> float:
    """Return the two-sided p-value of the difference in the task's metric, averaged over seeds.

    ``first`` and ``second`` hold each seed's predictions. A permutation exchanges the models'
    predictions for random groups of rows. For accuracy without groups, this is McNemar's test.
    """
    groups = torch.arange(len(dataset)) if dataset.groups is None else dataset.groups
    distinct_groups, group_indices = groups.unique(return_inverse=True)
    pairs = [torch.stack(pair) for pair in zip(first, second, strict=False)]  # a seed may fail
    rows = torch.arange(len(dataset))

    def compute_mean_metric(sides: Tensor) -> float:
        task, targets = dataset.task, dataset.targets
        return fmean(compute_task_metric(task, pair[sides, rows], targets) for pair in pairs)

    def compute_difference(sides: Tensor) -> float:
        return abs(compute_mean_metric(sides) - compute_mean_metric(1 - sides))

    observed = compute_difference(torch.zeros_like(rows))
    generator = torch.Generator().manual_seed(0)
    extreme_count = 0
    for _ in range(_PERMUTATION_COUNT):
        group_sides = torch.randint(2, distinct_groups.shape, generator=generator)
        extreme_count += compute_difference(group_sides[group_indices]) >= observed - _TOLERANCE
    return (extreme_count + 1) / (_PERMUTATION_COUNT + 1)
