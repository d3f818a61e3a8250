"""Standard errors over the scored rows. The rows of one group count as one observation."""

from collections.abc import Callable

import torch
from torch import Tensor

# Held-out terms are not independent: each row affects the other rows' classifiers and, for the
# score, their calibration. These are measured ratios of the true to the naive standard error.
SCORE_INFLATION, PROBE_INFLATION = 2.0, 1.2
_JACKKNIFE_BLOCK_COUNT = 20


def compute_clustered_standard_error(values: Tensor, weights: Tensor, groups: Tensor) -> float:
    """Return the standard error of a weighted mean. ``groups`` are numbered from 0."""
    weights = weights.double() / weights.sum()
    values = values.double().where(weights > 0, 0)
    deviations = weights * (values - weights @ values)
    group_sums = deviations.new_zeros(len(groups)).index_add_(0, groups, deviations)
    group_count = len(groups[weights > 0].unique())
    return float((group_sums.square().sum() * group_count / max(1, group_count - 1)).sqrt())


def compute_jackknife_error(statistic: Callable[[Tensor], Tensor], groups: Tensor) -> float:
    """Return the standard error of ``statistic``, which maps (R, N) row masks to R values."""
    generator = torch.Generator("cpu").manual_seed(0)
    permutation = torch.randperm(int(groups.max()) + 1, generator=generator, device="cpu")
    blocks = permutation[groups] % _JACKKNIFE_BLOCK_COUNT
    values = statistic(blocks != blocks.unique()[:, None])
    return float((values.var(correction=0) * (len(values) - 1)).sqrt())
