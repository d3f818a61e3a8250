"""Held-out ridge regression, the counterpart of the Fisher classifier for real-valued targets."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from sfda_lightning.functional.fisher.holdout_groups import batch_indices_by_group_size
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures, RowBlock

_PENALTIES = [10.0**power for power in range(-4, 5)]  # times tr S_T


def predict_heldout_ridge(
    samples: LabeledFeatures, target: Tensor, groups: Tensor | None, is_scored: Tensor | None
) -> Tensor:
    """Predict each entry of the (N,) ``target`` from a fit without its sample or its group.

    The penalty minimizes the held-out error of the samples in ``is_scored``, or of all if it is
    None. It scales with tr S_T, not with the width, so duplicating the columns has no effect. With
    the hat matrix H = Z (Zᵀ Z + penalty)⁻¹ Zᵀ of the principal coordinates Z, a group's residuals e
    become (I − H_gg)⁻¹ e when it is held out.
    """
    samples = samples.to_float64()
    sample_count = samples.sample_count
    variances, axes = torch.linalg.eigh(samples.total_covariance)
    variances = variances.clamp(min=0)
    penalties = variances.new_tensor(_PENALTIES) * variances.sum().clamp(min=1e-280)
    # (Zᵀ Z + penalty)⁻¹ is diagonal. The last column of Z is the intercept, which is not penalized.
    inverse = 1 / (sample_count * variances + penalties[:, None])
    inverse = pad(inverse, (0, 1), value=1 / sample_count)

    centered_target = target - samples.collectives.all_reduce_sum(target.sum()) / sample_count
    moments = torch.zeros_like(variances)
    for rows in samples.blocks:
        moments += centered_target[rows] @ samples.read_centered_features(rows)
    weights = inverse * pad(samples.collectives.all_reduce_sum(moments) @ axes, (0, 1))

    blocks: Sequence[tuple[RowBlock, int]] = [(rows, 1) for rows in samples.blocks]
    if groups is not None:
        blocks = [
            (rows.flatten(), rows.shape[1])
            for rows in batch_indices_by_group_size(groups, len(axes))
        ]
    errors = target.new_zeros((len(penalties), len(target)))
    for block, group_size in blocks:
        z = pad(samples.read_centered_features(block) @ axes, (0, 1), value=1.0)
        residuals = centered_target[block] - weights @ z.T
        errors[:, block] = _compute_heldout_ridge_residuals(residuals, z, inverse, group_size)
    scored_errors = errors if is_scored is None else errors[:, is_scored]
    squared_errors = samples.collectives.all_reduce_sum(scored_errors.square().sum(1))
    best_index = squared_errors.argmin(0, keepdim=True)
    return target - errors[best_index][0]


def _compute_heldout_ridge_residuals(
    residuals: Tensor, z: Tensor, inverse: Tensor, size: int
) -> Tensor:
    """Return (I − H_gg)⁻¹ e for each penalty, for groups of ``size`` consecutive rows."""
    if size == 1:
        return residuals / (1 - inverse @ z.square().T)
    errors = []
    identity = torch.eye(min(size, z.shape[1]), dtype=z.dtype, device=z.device)
    for e, diagonal in zip(residuals.unflatten(1, (-1, size, 1)), inverse, strict=True):
        v = (z * diagonal.sqrt()).unflatten(0, (-1, size))  # H_gg = V Vᵀ
        if size <= z.shape[1]:
            errors.append(torch.linalg.solve(identity - v @ v.mT, e))
        else:  # the Woodbury identity gives a smaller system
            errors.append(e + v @ torch.linalg.solve(identity - v.mT @ v, v.mT @ e))
    return torch.stack(errors).flatten(1)
