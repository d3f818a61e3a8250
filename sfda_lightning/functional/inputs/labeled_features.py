"""Labeled features, read one block of samples at a time, and their class statistics."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from sfda_lightning.functional.inputs.checks import (
    check_feature_matrix_size,
    encode_labels_and_count_classes,
    validate_and_get_feature_min_max,
)
from sfda_lightning.functional.linalg import precision
from sfda_lightning.functional.linalg.products import (
    accumulate_outer_products,
    get_blas_row_padding,
    split_rows_into_block_slices,
)
from sfda_lightning.runtime.collectives import SINGLE_PROCESS, Collectives

RowBlock = slice | Tensor  # a subset of the samples, as a range or as indices


@dataclass(frozen=True)
class ConfMix:
    """The published variants' accumulated rounds of ConfMix, as one linear map of the features.

    Sample i of class y becomes ``scale[i]·x + Σ_l weights[i, l]·offsets[l, y]``. ``offsets[0]``
    is the mean of the class means, which is subtracted, and ``offsets[l]`` holds round l's o_c.
    """

    scale: Tensor  # (N,) the product of each round's p
    weights: Tensor  # (N, rounds + 1)
    offsets: Tensor  # (rounds + 1, C, D)


@dataclass(frozen=True)
class LabeledFeatures:
    """This process's samples, and statistics over the samples of all processes.

    The features are never copied in full. Each block is cast to ``dtype``, shifted by ``origin``
    and transformed by ``confmix`` when it is read.
    """

    features: Tensor  # owned by the caller; read-only
    index: Tensor | None  # the rows of `features` in use; None for all
    labels: Tensor  # 0 to C − 1
    class_counts: Tensor  # n_c, as (C,) float64
    origin: Tensor | None  # subtracted from each sample, so that an offset costs no precision
    width: int  # D, even when `features` holds coordinates in the samples' span
    varying_width: int  # the number of columns that are not constant
    diameter: float  # an upper bound on pairwise sample distances, before any ConfMix
    collectives: Collectives = SINGLE_PROCESS
    dtype: torch.dtype = torch.float64  # of the arithmetic
    confmix: ConfMix | None = None
    precomputed_within: Tensor | None = None  # S_W, if it was derived without reading the samples

    @classmethod
    def from_features(
        cls,
        features: Tensor,
        labels: Tensor,
        counts: Tensor,
        index: Tensor | None = None,
        collectives: Collectives = SINGLE_PROCESS,
    ) -> LabeledFeatures:
        """Validate the feature values, and select the origin and the dtype."""
        low, high = validate_and_get_feature_min_max(features, index, collectives)
        origin = torch.zeros_like(low).clamp(low, high)
        ranges = high - low
        is_shifted, varying_width, spread, diameter = torch.stack(
            [origin.any(), (ranges > 0).sum(), ranges.max(), ranges.norm()]
        ).tolist()
        return cls(
            features,
            index,
            labels,
            counts,
            origin=origin if is_shifted else None,
            width=features.shape[1],
            varying_width=int(varying_width),
            diameter=diameter,
            collectives=collectives,
            dtype=precision.select_initial_compute_dtype(
                features, int(counts.sum()), spread, collectives
            ),
        )

    def to_float64(self) -> LabeledFeatures:
        """Return the same samples with float64 arithmetic, whose statistics are cached too."""
        return self if self.dtype == torch.float64 else self._float64_samples

    @cached_property
    def _float64_samples(self) -> LabeledFeatures:
        return replace(self, dtype=torch.float64)

    def apply_confmix(self, confidence: Tensor, within: Tensor | None = None) -> LabeledFeatures:
        """Apply a round of ConfMix, x → p·x + (1 − p)·o_y, with its S_W if that is known."""
        p = confidence.to(self.dtype)
        means = self.means
        previous = self.confmix
        if previous is None:
            # Center first: mixing contracts the samples, so an offset would eventually dominate.
            center = means.mean(0).expand_as(means)
            means = means - center
            ones = torch.ones_like(p)
            previous = ConfMix(ones, -ones[:, None], center[None])
        other_means = (means.sum(0) - means) / (len(self.class_counts) - 1)  # o_c
        weights = torch.cat([previous.weights * p[:, None], 1 - p[:, None]], 1)
        offsets = torch.cat([previous.offsets, other_means[None]])
        confmix = ConfMix(previous.scale * p, weights, offsets)
        return replace(self, confmix=confmix, precomputed_within=within)

    # Reading samples

    @cached_property
    def blocks(self) -> list[slice]:
        """Ranges that together cover this process's samples."""
        width = max(self.features.shape[1], len(self.class_counts))
        return split_rows_into_block_slices(len(self.labels), width, self.features.device)

    def read_raw_features(self, block: RowBlock) -> Tensor:
        """Return untransformed samples. The result may share the caller's memory."""
        return self.features[block if self.index is None else self.index[block]].to(self.dtype)

    def read_features_before_confmix(self, block: RowBlock) -> Tensor:
        """Return x − origin, before any ConfMix. The result may share the caller's memory."""
        values = self.read_raw_features(block)
        return values if self.origin is None else values - self.origin.to(self.dtype)

    def read_centered_features(self, block: RowBlock) -> Tensor:
        """Return x − μ, for samples that have not been mixed."""
        return self.read_features_before_confmix(block) - (
            self.frequencies @ self.means.double()
        ).to(self.dtype)

    def read_within_class_residuals(self, block: RowBlock) -> Tensor:
        """Return r = x − μ_y, after any ConfMix."""
        values = self.read_features_before_confmix(block)
        labels = self.labels[block]
        if self.confmix is None:
            means = self._padded_class_means.index_select(0, labels)[:, : values.shape[1]]
            return torch.sub(values, means, out=means)
        class_vectors = self._confmix_offsets_and_class_means
        weights = pad(self.confmix.weights[block], (0, 1), value=-1.0)  # the −1 subtracts μ_y
        starts = torch.arange(0, len(class_vectors), len(self.class_counts), device=labels.device)
        shifts = embedding_bag(
            labels[:, None] + starts, class_vectors, mode="sum", per_sample_weights=weights
        )
        return shifts.addcmul_(values, self.confmix.scale[block, None])

    @cached_property
    def _padded_class_means(self) -> Tensor:
        padding = get_blas_row_padding(self.means.shape[1], self.dtype, self.means.device)
        return pad(self.means, (0, padding))

    @cached_property
    def _confmix_offsets_and_class_means(self) -> Tensor:
        """ConfMix's offsets and then the class means, stacked as blocks of C rows."""
        assert self.confmix is not None
        return torch.cat([*self.confmix.offsets, self.means])

    # Statistics

    @cached_property
    def sample_count(self) -> int:
        """The number of samples N, on all processes."""
        return int(self.class_counts.sum())

    @property
    def frequencies(self) -> Tensor:
        """q_c = n_c / N."""
        return self.class_counts / self.sample_count

    @cached_property
    def means(self) -> Tensor:
        """μ_c − origin, as (C, D), after any ConfMix."""
        scale = None if self.confmix is None else self.confmix.scale
        sums = self.sum_by_class(self.read_features_before_confmix, scale)[0]
        means = sums / self.class_counts[:, None].to(self.dtype)
        if self.confmix is not None:
            weights = self.average_by_class(self.confmix.weights)
            means += (weights.T[..., None] * self.confmix.offsets).sum(0)
        return means

    @property
    def unshifted_class_means(self) -> Tensor:
        """μ_c in the caller's coordinates and in float64, for samples that have not been mixed."""
        return self.means.double() + (0 if self.origin is None else self.origin)

    @cached_property
    def within_covariance(self) -> Tensor:
        """S_W = Σ r rᵀ / N, the within-class covariance."""
        width = self.means.shape[1]  # every process must join this all-reduce, even with no samples
        within = self.precomputed_within
        if within is None:
            scatter = self.features.new_zeros((width, width), dtype=self.dtype)
            accumulate_outer_products(map(self.read_within_class_residuals, self.blocks), scatter)
            within = self.collectives.all_reduce_sum(scatter).div_(self.sample_count)
        with precision.synchronize_float64_retry(self):
            precision.require_float64_if_means_are_large(self.means, within)
        return within

    @property
    def has_singular_within_covariance(self) -> bool:
        """Whether N − C, the maximum rank of S_W, is less than ``varying_width``."""
        return self.sample_count - len(self.class_counts) < self.varying_width

    def compute_residual_scales(self) -> Tensor:
        """Return the (D,) magnitudes of the terms that are summed to form a residual."""
        squares = self.within_covariance.diagonal() + self.means.square().amax(0)
        if self.confmix is not None:
            weights = self.confmix.weights.square().mean(0)[:, None]
            squares += (weights * self.confmix.offsets.square().amax(1)).sum(0)
        return squares.sqrt()

    def compute_between_covariance_factor(self) -> Tensor:
        """Return the (C, D) matrix B for which Bᵀ B is S_B, the between-class covariance."""
        means = self.means.double()
        return (means - self.frequencies @ means) * self.frequencies.sqrt()[:, None]

    @cached_property
    def total_covariance(self) -> Tensor:
        """S_T = S_W + S_B, the total covariance, in float64."""
        root = self.compute_between_covariance_factor()
        return torch.addmm(self.within_covariance.double(), root.T, root)

    def count_by_class(self, mask: Tensor | None) -> Tensor:
        """Return the (C,) float64 number of samples in ``mask``. None selects all samples."""
        if mask is None:
            return self.class_counts
        counts = self.labels[mask].bincount(minlength=len(self.class_counts))
        return self.collectives.all_reduce_sum(counts).double()

    def average_by_class(self, per_sample: Tensor) -> Tensor:
        """Return the (C, K) class averages of (N, K) values."""
        sums = self.class_counts.new_zeros((len(self.class_counts), per_sample.shape[1]))
        sums.index_add_(0, self.labels, per_sample.double())
        return (self.collectives.all_reduce_sum(sums) / self.class_counts[:, None]).to(self.dtype)

    def sum_by_class(
        self, read_block: Callable[[RowBlock], Tensor], *weightings: Tensor | None
    ) -> Tensor:
        """Return the (C, D) class sums of ``read_block``'s rows, for each (N,) weighting."""
        classes = torch.arange(len(self.class_counts), device=self.labels.device)
        shape = len(weightings), len(classes), self.features.shape[1]
        sums = self.features.new_zeros(shape, dtype=self.dtype)
        for block in self.blocks:
            values = read_block(block)
            labels, order = self.labels[block].sort(stable=True)
            starts = torch.searchsorted(labels, classes)
            for total, weights in zip(sums, weightings, strict=True):
                sorted_weights = None if weights is None else weights[block][order]
                total += embedding_bag(
                    order, values, starts, mode="sum", per_sample_weights=sorted_weights
                )
        return self.collectives.all_reduce_sum(sums)


def build_labeled_features(
    features: Tensor, target: Tensor, index: Tensor, collectives: Collectives
) -> tuple[LabeledFeatures, Tensor]:
    """Return the samples at ``index``, and the original label of each class index."""
    check_feature_matrix_size(sum(collectives.all_gather_object(len(index))), features.shape[1])
    classes, labels, counts = encode_labels_and_count_classes(target[index], collectives)
    subset = index if len(index) < len(features) else None
    return LabeledFeatures.from_features(features, labels, counts, subset, collectives), classes
