"""Leave-one-group-out distances to the class means, in closed form."""

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.discriminant import FisherDiscriminant
from sfda_lightning.functional.fisher.holdout_groups import (
    HoldoutGroups,
    batch_indices_by_group_size,
)
from sfda_lightning.functional.fisher.leave_one_out import HeldOutFit
from sfda_lightning.functional.inputs.labeled_features import RowBlock
from sfda_lightning.functional.linalg.precision import (
    compute_cholesky_or_require_float64,
    require_float64_if_group_dominates,
)
from sfda_lightning.functional.linalg.products import compute_pairwise_inner_products


class LeaveGroupOut(HeldOutFit):
    """An update of S̃ and of the class means for each group, in the span of its residuals r.

    With ‖·‖ and μ_c from the fit without the group, x̄ the mean of the sample's observation (see
    ``HoldoutGroups``), and m_c the number of observations that remain in class c::

        −2 δ_c = ‖x − μ_c‖² − ‖x̄ − μ_c‖² / (1 + m_c)

    A block holds G groups of M samples each, with at most K observations in a group. All vectors
    are whitened.
    """

    blocks: list[Tensor]

    def __init__(self, discriminant: FisherDiscriminant, holdout: HoldoutGroups) -> None:
        super().__init__(discriminant)
        assert holdout.groups is not None
        class_count, width = discriminant.means.shape
        self.observation_ids = holdout.observation_ids
        self.observation_counts = holdout.count_groups_per_class(
            class_count, self.samples.collectives
        )
        self.group_size = torch.zeros_like(holdout.groups)
        self.blocks = []
        for rows in batch_indices_by_group_size(holdout.groups, max(width, 4 * class_count)):
            self.group_size[rows] = rows.shape[1]
            self.blocks.append(rows.flatten())

    def compute_heldout_class_distances(self, block: RowBlock) -> Tensor:
        assert isinstance(block, Tensor)
        dtype = self.samples.dtype
        shape = (-1, int(self.group_size[block[0]]))  # (G, M)
        labels = self.samples.labels[block].view(shape)
        r, means = self._project_to_group_residual_span(
            self.whiten_residuals(block).unflatten(0, shape)
        )

        # Indicator matrices: `members` (G, K, M) of each observation's samples, and `classes`
        # (G, K, C) of its class. A group with fewer than K observations has zero rows.
        ids = self.observation_ids[block].view(shape)
        ids = ids - ids.amin(1, keepdim=True)
        members = r.new_zeros((len(ids), int(ids.max()) + 1, shape[1])).scatter_(1, ids[:, None], 1)
        sizes = members.sum(2, keepdim=True)
        observation_labels = labels.new_zeros(sizes.shape[:2]).scatter_(1, ids, labels)
        classes = members.new_zeros((*observation_labels.shape, len(self.observation_counts)))
        classes.scatter_(2, observation_labels[..., None], sizes.clamp(max=1))
        remaining_counts = self.samples.class_counts[observation_labels][..., None] - sizes

        # Removing the group shifts the class means, and lowers S̃ by `downdate.mT @ downdate`.
        shifts = members @ r / remaining_counts
        downdate = torch.cat([r, shifts * remaining_counts.sqrt()], 1) * self.scatter_weight.sqrt()
        true_means = means.gather(1, labels[..., None].expand_as(r))
        observation_means = members @ (r + true_means) / sizes.clamp(min=1)
        # The 1e-9 keeps this positive definite when λ is tiny and the group holds all of S_W.
        lower = compute_cholesky_or_require_float64(
            _add_to_diagonal(-downdate.mT @ downdate, 1 + 1e-9), dtype
        )
        identity = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
        whitening = torch.linalg.solve_triangular(lower, identity, upper=False)
        require_float64_if_group_dominates(whitening, dtype)
        vectors = torch.cat([r + true_means, observation_means, means - classes.mT @ shifts], 1)
        vectors = vectors @ whitening.mT
        points, refit_means = vectors.split([vectors.shape[1] - means.shape[1], means.shape[1]], 1)
        distances = _compute_squared_distances(points, refit_means)
        sample_distances, observation_distances = distances.split([shape[1], sizes.shape[1]], 1)
        noise_weight = 1 / (1 + self.observation_counts - classes.sum(1, keepdim=True))
        in_span = sample_distances - members.mT @ (observation_distances * noise_weight)
        # Orthogonal to the span, a sample equals its class mean and the update has no effect.
        orthogonal = self.discriminant.compute_class_mean_distances(labels.flatten()).unflatten(
            0, shape
        )
        orthogonal = orthogonal - _compute_squared_distances(true_means, means)
        return (in_span + orthogonal * (1 - noise_weight)).flatten(0, 1).to(dtype)

    def _project_to_group_residual_span(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """Return each group's residuals, and the class means, in a basis of those residuals."""
        means = self.discriminant.means
        if r.shape[1] >= r.shape[2]:
            return r.double(), means.double().expand(len(r), -1, -1)
        gram = (r @ r.mT).double()
        products = (
            compute_pairwise_inner_products(r.flatten(0, 1), means)
            .double()
            .unflatten(0, r.shape[:2])
        )
        # Jitter on the diagonal makes the residuals linearly independent.
        trace = gram.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
        jitter = (max(torch.finfo(r.dtype).eps, 1e-14) * trace).clamp(min=1e-200)
        lower = compute_cholesky_or_require_float64(_add_to_diagonal(gram, jitter), r.dtype)
        return lower, torch.linalg.solve_triangular(lower, products, upper=False).mT


def _add_to_diagonal(matrices: Tensor, value: Tensor | float) -> Tensor:
    matrices.diagonal(dim1=1, dim2=2).add_(value)
    return matrices


def _compute_squared_distances(points: Tensor, means: Tensor) -> Tensor:
    squared_norms = points.square().sum(2, keepdim=True) + means.square().sum(2)[:, None]
    return squared_norms.baddbmm_(points, means.mT, alpha=-2)
