"""Each variant's rule for the shrinkage λ. σ(S) is the largest eigenvalue of S."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sfda_lightning.choices import PaperRule
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.linalg import precision
from sfda_lightning.functional.linalg.products import compute_pairwise_inner_products


def compute_heldout_shrinkage(observation_counts: Tensor, width: int) -> Tensor:
    """Return λ = D / (D + n), where n is the number of independent observations.

    S̃ is then a multiple of S_W + (tr S_W / n) I, which does not contain D. So the
    regularization is independent of the width, and duplicating every column has no effect.
    """
    return width / (width + observation_counts.sum())


def compute_released_shrinkage(samples: LabeledFeatures, ones: Tensor) -> Tensor:
    """Return λ = exp(−5 σ(S_W)), with the authors' six power iterations from S_W·``ones``."""
    within = samples.within_covariance

    def multiply_by_within_covariance(vector: Tensor) -> Tensor:
        return compute_pairwise_inner_products(within, vector[None].to(within.dtype))[:, 0].double()

    start = multiply_by_within_covariance(normalize(ones, dim=0, eps=1e-300))
    with precision.synchronize_float64_retry(samples):
        precision.require_float64_if_row_sums_cancel(within, start)
    current = normalize(torch.where(start.any(), start, within.diagonal()), dim=0, eps=1e-300)
    # Further iterations only increase σ, and for σ > 5, λ is already clamped to `MIN_SHRINKAGE`.
    if (sigma := multiply_by_within_covariance(current).norm()) > 5:
        return torch.exp(-5 * sigma)
    for _ in range(6):
        previous, current = (
            current,
            normalize(multiply_by_within_covariance(current), dim=0, eps=1e-300),
        )
    return torch.exp(-5 * current @ multiply_by_within_covariance(previous))


def compute_paper_shrinkage(samples: LabeledFeatures, rule: PaperRule) -> Tensor:
    """Return λ by one of the paper's three rules.

    ``"within"`` is exp(−4 N σ(S_W)), ``"between"`` is exp(−4 N σ(S_B)), and ``"sigmoid"`` is
    sigmoid(4 N σ(S_B)). The factor N appears because the paper uses unnormalized scatter matrices.
    """
    if rule == "within":
        covariance = samples.within_covariance.double()
    else:
        root = samples.compute_between_covariance_factor()
        covariance = root @ root.T if len(root) < root.shape[1] else root.T @ root
    # σ is at least the largest diagonal entry, and on real features that already makes λ 0 or 1.
    exponent = 4 * samples.sample_count * covariance.diagonal().max()
    if exponent < 40:
        exponent = 4 * samples.sample_count * torch.linalg.eigvalsh(covariance)[-1]
    return torch.sigmoid(exponent) if rule == "sigmoid" else torch.exp(-exponent)
