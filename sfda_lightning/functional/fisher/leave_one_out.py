"""Leave-one-out distances to the class means, in closed form.

The fit without a sample keeps λ, t and the divisor N fixed.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.discriminant import FisherDiscriminant
from sfda_lightning.functional.inputs.labeled_features import RowBlock
from sfda_lightning.functional.linalg.products import (
    compute_pairwise_inner_products,
    compute_squared_norms,
)


class HeldOutFit(ABC):
    """A discriminant, updated for each sample as if that sample or its group had been held out."""

    blocks: Sequence[RowBlock]  # a partition of the samples, for `compute_heldout_class_distances`

    def __init__(self, discriminant: FisherDiscriminant) -> None:
        self.discriminant = discriminant
        self.samples = discriminant.samples
        weight = (1 - discriminant.shrinkage) / self.samples.sample_count
        self.scatter_weight = weight.to(self.samples.dtype)  # the weight of each r rᵀ in S̃

    @abstractmethod
    def compute_heldout_class_distances(self, block: RowBlock) -> Tensor:
        """Return −2 δ_c as (samples, C): squared distances, corrected for noise in the means."""

    def whiten_residuals(self, block: RowBlock) -> Tensor:
        """Return r = x − μ_y, in coordinates where ⟨a, b⟩ is the Euclidean inner product."""
        return self.discriminant.whitener.whiten(self.samples.read_within_class_residuals(block))


class LeaveOneOut(HeldOutFit):
    """A rank-one (Sherman–Morrison) update of S̃ for each sample.

    With ⟨a, b⟩ = aᵀ S̃⁻¹ b, k = n_y / (n_y − 1), α = (1 − λ) k / N, and m_c the size of class c
    without the sample::

        d_c = x − μ_c for c ≠ y,    d_y = k r
        −2 δ_c = [ ⟨d_c, d_c⟩ + α ⟨d_c, r⟩² / (1 − α ⟨r, r⟩) ] / (1 + 1 / m_c)
    """

    def __init__(self, discriminant: FisherDiscriminant) -> None:
        super().__init__(discriminant)
        self.blocks = self.samples.blocks
        self.counts = self.samples.class_counts.to(self.samples.dtype)

    def compute_heldout_class_distances(self, block: RowBlock) -> Tensor:
        # A name `a_b` is the inner product ⟨a, b⟩, so `d_r` is ⟨d_c, r⟩ for every class c.
        labels = self.samples.labels[block][:, None]
        k = 1 + 1 / (self.counts[labels] - 1)
        r = self.whiten_residuals(block)
        r_r = compute_squared_norms(r)

        # ⟨x − μ_c, r⟩ = ⟨r, r⟩ + ⟨μ_y, r⟩ − ⟨μ_c, r⟩
        means_r = compute_pairwise_inner_products(r, self.discriminant.means)
        d_r = torch.sub(r_r + means_r.gather(1, labels), means_r, out=means_r)
        d_d = (
            self.discriminant.compute_class_mean_distances(labels[:, 0])
            .sub_(r_r)
            .add_(d_r, alpha=2)
        )
        d_r.scatter_(1, labels, k * r_r)
        d_d.scatter_(1, labels, k**2 * r_r)

        alpha = self.scatter_weight * k
        denominator = (1 - alpha * r_r).clamp_(min=torch.finfo(r_r.dtype).eps)
        distances = d_d.addcmul_(d_r.square_(), alpha / denominator)
        true_distances = distances.gather(1, labels) / k  # 1 + 1 / m_y is k
        return distances.div_(1 + 1 / self.counts).scatter_(1, labels, true_distances)
