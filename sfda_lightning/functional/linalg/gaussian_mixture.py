"""The Gaussian mixture behind NLEEP: full covariances, fitted by EM from k-means.

In high dimensions a point belongs to very few components, so EM stores and processes only the
(point, component) pairs whose responsibility is not negligible.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sfda_lightning.functional.linalg.products import (
    compute_pairwise_inner_products,
    compute_squared_norms,
    split_rows_into_block_slices,
)

_RIDGE = 1e-6
_TOLERANCE = 1e-3  # on the mean log likelihood
_MAX_ITERATIONS = 100
_MAX_LOG_DENSITY_GAP = 15.0  # a pair this far below its point's maximum is dropped
_BOUND_AXIS_COUNT = 16  # coordinates used for the cheap upper bound on a density


class Responsibilities(NamedTuple):
    """The sparse matrix of P(component | point), with one entry for each stored pair."""

    rows: Tensor  # point indices
    components: Tensor
    values: Tensor


def fit_k_means(points: Tensor, cluster_count: int, seed: int) -> Tensor:
    """Return each point's cluster, by Lloyd's iteration from a k-means++ initialization."""
    squared_norms = compute_squared_norms(points)[:, 0]
    centers = _sample_initial_k_means_centers(points, squared_norms, cluster_count, seed)
    blocks = split_rows_into_block_slices(len(points), cluster_count, points.device)
    for _ in range(_MAX_ITERATIONS):
        half_squares = compute_squared_norms(centers).T / 2
        affinities = (
            compute_pairwise_inner_products(points[block], centers).sub_(half_squares)
            for block in blocks
        )
        clusters = torch.cat([affinity.max(1).indices for affinity in affinities])
        sizes = clusters.bincount(minlength=cluster_count)[:, None]
        sums = torch.zeros_like(centers).index_add_(0, clusters, points)
        previous_centers = centers
        centers = torch.where(sizes > 0, sums / sizes, centers)
        # A loose tolerance is enough, since EM refines the result.
        if (centers - previous_centers).square().sum(1).mean() <= 1e-4 * squared_norms.mean():
            break
    return clusters


def _sample_initial_k_means_centers(
    points: Tensor, squared_norms: Tensor, cluster_count: int, seed: int
) -> Tensor:
    """Sample points in proportion to their squared distance to the nearest center (k-means++)."""
    generator = torch.Generator("cpu").manual_seed(seed)
    draws = torch.rand(cluster_count, generator=generator, dtype=torch.float64, device="cpu")
    draws = draws.to(points.device)
    min_distances = torch.ones_like(squared_norms)
    center_indices: list[Tensor] = []
    # The batch grows with `center_count`, which saves passes over the points.
    while (center_count := sum(map(len, center_indices))) < cluster_count:
        cumulative = min_distances.double().cumsum(0)
        batch = draws[center_count : center_count + 1 + center_count // 16]
        indices = torch.searchsorted(cumulative, batch * cumulative[-1]).clamp(max=len(points) - 1)
        products = compute_pairwise_inner_products(points, points[indices])
        distances = (squared_norms[indices] - 2 * products).amin(1) + squared_norms
        if center_count:
            distances = distances.minimum(min_distances)
        min_distances = distances.clamp(min=0)
        center_indices.append(indices)
    return points[torch.cat(center_indices)]


def fit_gmm_responsibilities(
    points: Tensor, clusters: Tensor, component_count: int
) -> Responsibilities:
    """Run EM, starting from the hard assignment ``clusters``."""
    rows = torch.arange(len(points), device=points.device)
    current = Responsibilities(rows, clusters, torch.ones_like(rows, dtype=torch.float64))
    previous_log_likelihood = -torch.inf
    for _ in range(_MAX_ITERATIONS):
        current, log_likelihood = _GaussianMixture(points, current, component_count).run_e_step()
        if abs(log_likelihood - previous_log_likelihood) < _TOLERANCE:
            break
        previous_log_likelihood = log_likelihood
    return current


class _GaussianMixture:
    """One iteration's weights π, means and covariances Σ. The constructor is the M step."""

    def __init__(
        self, points: Tensor, responsibilities: Responsibilities, component_count: int
    ) -> None:
        self.points = points
        self.component_count = component_count
        self.responsibilities = responsibilities
        rows, components, values = responsibilities
        width = points.shape[1]
        self.means = points.new_zeros((component_count, width))
        self.whiteners = points.new_zeros((component_count, width, width))  # L⁻¹, where Σ = L Lᵀ
        # log π − ½ log det Σ
        self.log_normalizers = values.new_full((component_count,), -torch.inf)
        identity = torch.eye(width, dtype=torch.float64, device=points.device)
        for batch, pairs, is_valid in self._batch_components_by_size(components):
            weights = (values[pairs] * is_valid)[..., None]
            members = points[rows[pairs]].double()
            mass = weights.sum(1, keepdim=True).clamp(min=1e-15)
            means = (weights * members).sum(1, keepdim=True) / mass
            centered = members.sub_(means).mul_((weights / mass).sqrt())
            ridge = _RIDGE + 1e-13 * centered.square().sum((1, 2), keepdim=True)
            lower = torch.linalg.cholesky(torch.baddbmm(ridge * identity, centered.mT, centered))
            inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
            half_log_det = lower.diagonal(dim1=1, dim2=2).log().sum(1)
            self.means[batch] = means[:, 0].to(points.dtype)
            self.whiteners[batch] = inverse.to(points.dtype)
            self.log_normalizers[batch] = (mass[:, 0, 0] / len(points)).log() - half_log_det

    def run_e_step(self) -> tuple[Responsibilities, float]:
        """Return the new responsibilities, and the mean log likelihood up to a constant."""
        rows, components, _ = self.responsibilities
        maxima = self._compute_max_log_density_per_point(
            rows, self._compute_log_densities(rows, components)
        )
        candidates = self._find_likely_point_component_pairs(maxima - _MAX_LOG_DENSITY_GAP)
        # Include the previous pairs, so that every point has at least one.
        pairs = torch.cat([rows * self.component_count + components, candidates]).unique()
        rows, components = pairs // self.component_count, pairs % self.component_count
        log_densities = self._compute_log_densities(rows, components)
        maxima = self._compute_max_log_density_per_point(rows, log_densities)
        is_kept = log_densities >= maxima[rows] - _MAX_LOG_DENSITY_GAP
        densities = (log_densities - maxima[rows])[is_kept].exp()
        rows, components = rows[is_kept], components[is_kept]
        totals = torch.zeros_like(maxima).index_add_(0, rows, densities)
        log_likelihood = (totals.log() + maxima).mean().item()
        return Responsibilities(rows, components, densities / totals[rows]), log_likelihood

    def _compute_log_densities(self, rows: Tensor, components: Tensor) -> Tensor:
        """Return log π − ½ log det Σ − ½ ‖L⁻¹ (x − mean)‖² for each pair."""
        result = self.log_normalizers[components]
        for batch, pairs, is_valid in self._batch_components_by_size(components):
            centered = (self.points[rows[pairs]] - self.means[batch, None]).double()
            whitened = centered @ self.whiteners[batch].double().mT
            result[pairs[is_valid]] -= compute_squared_norms(whitened)[..., 0][is_valid] / 2
        return result

    def _find_likely_point_component_pairs(self, threshold: Tensor) -> Tensor:
        """Return row · component_count + component where the log density may reach ``threshold``.

        A few coordinates of L⁻¹ (x − mean) bound its norm from below, and so the density from
        above. If a component has fewer points than dimensions, the last few exclude all other
        points. If they leave too many candidates, the search restarts with every coordinate.
        """
        width = self.points.shape[1]
        max_pairs_per_point = self.component_count // 8 + 2
        for axis_count in dict.fromkeys([min(_BOUND_AXIS_COUNT, width), width]):
            whiteners = self.whiteners[:, -axis_count:]
            offsets = (whiteners * self.means[:, None]).sum(2).flatten()
            stacked = whiteners.flatten(0, 1).contiguous()
            candidates = []
            for block in split_rows_into_block_slices(
                len(self.points), len(stacked), threshold.device
            ):
                whitened = compute_pairwise_inner_products(self.points[block], stacked).sub_(
                    offsets
                )
                whitened = whitened.unflatten(1, (-1, axis_count))
                # 0.495 instead of ½, so that rounding cannot exclude a pair.
                bounds = self.log_normalizers - 0.495 * compute_squared_norms(whitened)[..., 0]
                rows, components = (bounds >= threshold[block, None]).nonzero(as_tuple=True)
                candidates.append((rows + block.start) * self.component_count + components)
                if axis_count < width and len(rows) > max_pairs_per_point * len(whitened):
                    break
            else:
                break
        return torch.cat(candidates)

    def _compute_max_log_density_per_point(self, rows: Tensor, values: Tensor) -> Tensor:
        maxima = values.new_full((len(self.points),), -torch.inf)
        return maxima.scatter_reduce_(0, rows, values, "amax")

    def _batch_components_by_size(self, components: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Batch the components that have similar numbers of pairs.

        A batch holds B components, the (B, max_size) indices of their pairs, and a mask that is
        False on the padding.
        """
        width = self.points.shape[1]
        pair_order = components.argsort(stable=True)
        sizes = components.bincount(minlength=self.component_count)
        starts = sizes.cumsum(0) - sizes
        size_order = sizes.argsort(descending=True)
        sorted_sizes = sizes[size_order].tolist()
        batches = []
        offset = 0
        while offset < self.component_count and (max_size := sorted_sizes[offset]):
            batch_size = max(1, 2**19 // (width * max(width, max_size)))
            batch = size_order[offset : offset + batch_size]
            steps = torch.arange(max_size, device=components.device)
            is_valid = steps < sizes[batch, None]
            batches.append((batch, pair_order[(starts[batch, None] + steps) * is_valid], is_valid))
            offset += len(batch)
        return batches
