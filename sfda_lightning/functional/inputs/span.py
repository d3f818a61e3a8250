"""Change of basis to the span of the samples, which makes S_W N × N instead of D × D if N < D."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.linalg.products import compute_gram_matrix


@dataclass(frozen=True)
class SampleSpan:
    """Samples in an orthonormal basis, which preserves their pairwise distances."""

    samples: LabeledFeatures
    # (1, ..., 1) in that basis, up to scale. The released rule for λ starts from it.
    ones_direction: Tensor
    basis: Tensor | None  # (D, N + 1), if `with_basis` is set and the basis changed


def project_to_sample_span(samples: LabeledFeatures, *, with_basis: bool = False) -> SampleSpan:
    """Change to a basis of the samples and (1, ..., 1) if N < D. Otherwise keep the basis."""
    ones = samples.class_counts.new_ones(samples.width)
    if samples.sample_count >= samples.width or not samples.collectives.is_single_process:
        return SampleSpan(samples, ones, None)
    values = samples.to_float64().read_features_before_confmix(slice(None))
    scale = values.norm() / values.numel() ** 0.5
    values = torch.cat([values, ones[None] * torch.where(scale > 0, scale, 1)])
    basis = None
    coordinates = None if with_basis else _compute_cholesky_coordinates(values)
    if coordinates is None:
        q, r = torch.linalg.qr(values.T, mode="reduced" if with_basis else "r")
        basis = q if with_basis else None
        coordinates = r.T
    projected = replace(samples, features=coordinates[:-1].contiguous(), index=None, origin=None)
    return SampleSpan(projected, coordinates[-1], basis)


def _compute_cholesky_coordinates(values: Tensor) -> Tensor | None:
    """Return Rᵀ of Xᵀ = Q R at half the cost, from X Xᵀ = Rᵀ R; None if that is nearly singular."""
    gram = compute_gram_matrix(values)
    upper, error_code = torch.linalg.cholesky_ex(gram, upper=True)
    is_accurate = upper.diagonal().min().square() > 1e-8 * gram.diagonal().max()
    return upper.T if is_accurate & (error_code == 0) else None
