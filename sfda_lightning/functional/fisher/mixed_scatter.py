"""A fast path for the released variant: S_W after ConfMix, as an update of S_W before it.

That variant's p has an upper bound P, at which most samples of real features saturate.
With e = p − p̄_y, g = μ_y − o_y and m the class mean of p·r, a mixed residual is p·r + e·g − m, so

    N·S_W′ = P²·N·S_W − Σ (P² − p²) r rᵀ − Σ_c n_c m mᵀ + H + Hᵀ
    H = Σ_c (Σ p e r + ½ g Σ e²) gᵀ, with the inner sums over class c

Only the first sum is expensive, and it needs only the samples with p < P.
"""

from itertools import chain

import torch
from torch import Tensor

from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.linalg import precision
from sfda_lightning.functional.linalg.products import (
    accumulate_outer_products,
    compute_pairwise_inner_products,
    split_rows_into_block_slices,
)


def compute_covariance_after_confmix(
    samples: LabeledFeatures, confidence: Tensor, p_max: float
) -> Tensor | None:
    """Return S_W after ConfMix with ``confidence``, or None if recomputing it would be faster."""
    tolerance = precision.get_confidence_equality_tolerance(samples.features.dtype)
    unsaturated = (confidence < (1 - tolerance) * p_max).nonzero()[:, 0]
    unsaturated_count = sum(samples.collectives.all_gather_object(len(unsaturated)))
    class_count, width = samples.means.shape
    if unsaturated_count + 6 * class_count > samples.sample_count / 2:
        return None

    p = confidence.to(samples.dtype)
    counts = samples.class_counts[:, None].to(samples.dtype)
    e = p - samples.average_by_class(p[:, None])[samples.labels, 0]
    sum_p_r, sum_p_e_r = samples.sum_by_class(samples.read_within_class_residuals, p, p * e)
    scale = (p_max**2 - confidence**2).clamp(min=0).sqrt().to(samples.dtype)
    blocks = (
        unsaturated[rows]
        for rows in split_rows_into_block_slices(len(unsaturated), width, unsaturated.device)
    )
    residuals = (
        samples.read_within_class_residuals(block).mul_(scale[block, None]) for block in blocks
    )
    # Σ_c n_c m mᵀ is added on rank 0 only, because an all-reduce follows.
    mean_terms = [sum_p_r / counts.sqrt()] if samples.collectives.rank == 0 else []
    downdate = accumulate_outer_products(
        chain(residuals, mean_terms), torch.zeros_like(samples.within_covariance)
    )
    g = (samples.means - samples.means.mean(0)) * (class_count / (class_count - 1))
    sum_e_squared = counts * samples.average_by_class(e[:, None] ** 2)
    h = compute_pairwise_inner_products(
        torch.addcmul(sum_p_e_r, g, sum_e_squared, value=0.5).T, g.T
    )
    update = samples.collectives.all_reduce_sum(downdate).neg_().add_(h).add_(h.T)
    return update.div_(samples.sample_count).add_(samples.within_covariance, alpha=p_max**2)
