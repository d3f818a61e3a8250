"""Regularized Fisher discriminant analysis, the classifier that every variant fits."""

from functools import cached_property

import torch
from torch import Tensor

from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.linalg import precision
from sfda_lightning.functional.linalg.products import compute_squared_distances
from sfda_lightning.functional.linalg.whitening import create_whitener

MIN_SHRINKAGE = 1e-10
MAX_CACHED_CLASSES = 2048  # up to this C, the C × C distances between class means are cached


def compute_mean_within_class_variance(samples: LabeledFeatures, width: int) -> Tensor:
    """Return t = tr S_W / ``width``, kept positive even if S_W is zero."""
    trace = samples.within_covariance.diagonal().double().sum()
    trace = trace.maximum(1e-12 * samples.means.double().square().sum() / len(samples.class_counts))
    return torch.where(trace > 0, trace / max(width, 1), 1)


class FisherDiscriminant:
    """LDA with the covariance S̃ = (1 − λ) S_W + λ t I, for ``shrinkage`` λ and ``variance`` t.

    Attributes:
        whitener: Maps to coordinates in which ⟨a, b⟩ = aᵀ S̃⁻¹ b is the Euclidean inner product.
        means: The (C, D) class means in those coordinates, centered on their unweighted average.
    """

    def __init__(
        self, samples: LabeledFeatures, shrinkage: Tensor, variance: Tensor | float
    ) -> None:
        self.samples = samples
        self.shrinkage = shrinkage.clamp(min=MIN_SHRINKAGE)
        covariance = samples.within_covariance * (1 - self.shrinkage)
        covariance.diagonal().add_(self.shrinkage * variance)
        with precision.synchronize_float64_retry(samples):
            self.whitener = create_whitener(covariance)
            self.means = self.whitener.whiten(samples.means - samples.means.mean(0))
            precision.require_float64_if_logits_cancel(self)

    @cached_property
    def coefficients(self) -> Tensor:
        """S̃⁻¹ μ_c for each centered class mean: the (C, D) weights of the linear classifier."""
        return self.whitener.map_weights_to_feature_space(self.means).contiguous()

    def compute_class_mean_distances(self, labels: Tensor) -> Tensor:
        """Return ⟨μ_y − μ_c, μ_y − μ_c⟩ for each y in ``labels`` and every class c."""
        if len(self.means) <= MAX_CACHED_CLASSES:
            return self._pairwise_class_mean_distances.index_select(0, labels)
        return compute_squared_distances(self.means[labels], self.means)

    @cached_property
    def _pairwise_class_mean_distances(self) -> Tensor:
        return compute_squared_distances(self.means, self.means).fill_diagonal_(0)

    def compute_fisher_projection(self, priors: Tensor) -> Tensor:
        """Return U, the top min(D, C − 1) solutions of S_B u = v S̃ u, with Uᵀ S̃ U = I."""
        means = self.means.double()
        root = (means - priors @ means) * priors.sqrt()[:, None]  # rootᵀ root is S_B, whitened
        directions = torch.linalg.svd(root.T, full_matrices=False).U.T[: len(means) - 1]
        return self.whitener.map_weights_to_feature_space(
            directions.to(self.samples.dtype)
        ).T.double()
