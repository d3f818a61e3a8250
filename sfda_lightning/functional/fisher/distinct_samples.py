"""Deduplication of the samples, and removal of classes that are too small to hold out.

Duplicates count once, because each would leak its label into the other's held-out fit. Discrete
features are exempt: their equal rows are different samples. A class is kept only if it still has a
mean after one observation is held out.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.holdout_groups import HoldoutGroups
from sfda_lightning.functional.inputs.checks import UnscorableError
from sfda_lightning.functional.inputs.duplicates import (
    assign_duplicate_ids,
    assign_ids_to_distinct_pairs,
)
from sfda_lightning.runtime.collectives import Collectives

_MIN_COLLAPSED_COUNT = 5  # equal rows that indicate a collapsed class rather than duplicates
_MIN_FREQUENT_COUNT = 10  # rows per frequent value; fewer may be one sample with several labels
_MIN_FREQUENT_FRACTION = 0.25


@dataclass(frozen=True)
class DistinctSamples:
    """One representative of each set of duplicates, in the classes that can be scored."""

    is_selected: Tensor  # a mask of the representatives among the local samples
    ids: Tensor  # for the samples of all processes; duplicates share an id
    local_rows: slice  # this process's range of `ids`
    has_duplicates: bool

    @property
    def duplicate_counts(self) -> Tensor:
        """The number of occurrences of each local sample, over all processes."""
        return self.ids.bincount()[self.ids[self.local_rows]]

    def sum_over_duplicates(self, values: Tensor, collectives: Collectives) -> Tensor:
        """Replace each of the local (N, …) ``values`` with the sum over its sample's duplicates."""
        if not self.has_duplicates:
            return values
        ids = self.ids[self.local_rows]
        sums = values.new_zeros((len(self.ids), *values.shape[1:])).index_add_(0, ids, values)
        return collectives.all_reduce_sum(sums)[ids]

    def drop_samples_and_small_classes(
        self, mask: Tensor, labels: Tensor, groups: Tensor | None, collectives: Collectives
    ) -> DistinctSamples:
        """Drop the selected samples where ``mask`` is True, and classes that become too small."""
        is_selected = self.is_selected.masked_scatter(self.is_selected, ~mask)
        is_selected = collectives.all_gather(is_selected)[0]
        is_selected = _drop_small_classes(is_selected, collectives.all_gather(labels)[0], groups)
        return replace(self, is_selected=is_selected[self.local_rows])


def deduplicate_and_drop_small_classes(
    features: Tensor, index: Tensor, labels: Tensor, groups: Tensor | None, collectives: Collectives
) -> DistinctSamples:
    """Select the representatives among ``features[index]``."""
    value_ids, local_rows = assign_duplicate_ids(features, index, collectives)
    labels = collectives.all_gather(labels)[0]
    ids = row_indices = torch.arange(len(value_ids), device=value_ids.device)
    has_equal_rows = int(value_ids.max()) + 1 < len(value_ids)
    has_duplicates = has_equal_rows and not _are_features_discrete(value_ids, labels)
    if has_duplicates:
        ids = assign_ids_to_distinct_pairs(value_ids, labels)
        multiplicity = ids.bincount()[ids]
        is_whole_class = multiplicity == labels.bincount()[labels]
        is_collapsed = is_whole_class & (multiplicity >= _MIN_COLLAPSED_COUNT)
        last_indices = torch.zeros_like(ids).scatter_reduce(0, ids, row_indices, "amax")[ids]
        ids = torch.where(is_collapsed, row_indices, last_indices)
    # Select the duplicate with the lowest group id, so that the row order has no effect.
    rank = row_indices if groups is None else groups.argsort(stable=True).argsort()
    is_selected = rank == rank.scatter_reduce(0, ids, rank, "amin")[ids]
    is_selected = _drop_small_classes(is_selected, labels, groups)
    return DistinctSamples(is_selected[local_rows], ids, local_rows, has_duplicates)


def _are_features_discrete(value_ids: Tensor, labels: Tensor) -> bool:
    """Return whether equal rows are values shared by many samples rather than duplicates.

    Either there are too few distinct rows to give each class two samples, or many rows have a
    frequent value that occurs with several labels, which duplication does not produce.
    """
    counts = value_ids.bincount()
    if len(counts) == 1:
        return True
    has_few_values = len(counts) < 2 * (int(labels.max()) + 1)
    if has_few_values and len(value_ids) >= _MIN_COLLAPSED_COUNT * len(counts):
        return True
    zeros = torch.zeros_like(counts)
    min_labels = zeros.scatter_reduce(0, value_ids, labels, "amin", include_self=False)
    max_labels = zeros.scatter_reduce(0, value_ids, labels, "amax", include_self=False)
    is_frequent = (counts >= _MIN_FREQUENT_COUNT) & (min_labels < max_labels)
    return int((counts * is_frequent).sum()) >= _MIN_FREQUENT_FRACTION * len(value_ids)


def _drop_small_classes(mask: Tensor, labels: Tensor, groups: Tensor | None) -> Tensor:
    """Clear ``mask`` for the classes with fewer than two observations."""
    holdout = HoldoutGroups.from_labels(labels[mask], None if groups is None else groups[mask])
    is_scorable = holdout.labels.bincount(minlength=int(labels.max()) + 1) >= 2
    if is_scorable.sum() < 2:
        unit = "distinct row" if groups is None else "group"
        raise UnscorableError(
            f"Too few samples: the held-out score needs two classes with at least two {unit}s "
            f"each, but {int((~is_scorable).sum())} of the {len(is_scorable)} classes have a "
            f"single {unit}. Add samples to those classes."
        )
    return mask & is_scorable[labels]
