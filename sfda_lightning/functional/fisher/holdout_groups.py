"""Groups of samples that are held out together, and the independent observations in them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_lightning.functional.linalg.products import split_rows_into_block_slices
from sfda_lightning.runtime.collectives import Collectives


@dataclass(frozen=True)
class HoldoutGroups:
    """A partition of the samples into observations that are treated as independent.

    If ``groups`` is None, each sample is an observation. Otherwise an observation is all the
    samples that share a group and a class, such as one patient's images of one diagnosis.
    """

    groups: Tensor | None  # (N,) the caller's group ids
    observation_ids: Tensor  # (N,) each sample's observation; consecutive within a group
    labels: Tensor  # each observation's class

    @classmethod
    def from_labels(cls, labels: Tensor, groups: Tensor | None) -> HoldoutGroups:
        if groups is None:
            return cls(None, torch.arange(len(labels), device=labels.device), labels)
        class_count = labels.max() + 1
        keys = groups.unique(return_inverse=True)[1] * class_count + labels
        keys, observation_ids = keys.unique(return_inverse=True)
        return cls(groups, observation_ids, keys % class_count)

    def count_groups_per_class(self, class_count: int, collectives: Collectives) -> Tensor:
        """Return the number of observations in each class, over all processes."""
        return collectives.all_reduce_sum(self.labels.bincount(minlength=class_count)).double()

    def average_by_group_and_class(self, values: Tensor) -> Tensor:
        """Return each observation's mean of the (N,) per-sample ``values``."""
        means = values.new_zeros(len(self.labels))
        return means.scatter_reduce_(0, self.observation_ids, values, "mean", include_self=False)


def batch_indices_by_group_size(groups: Tensor, width: int) -> list[Tensor]:
    """Return the sample indices as (G, M) blocks, each of G whole groups of M samples."""
    _, group_indices, group_sizes = groups.unique(return_inverse=True, return_counts=True)
    size_by_row = group_sizes[group_indices]
    order = (size_by_row * len(group_sizes) + group_indices).argsort(stable=True)  # size, group
    sizes, row_counts = size_by_row.unique(return_counts=True)
    blocks: list[Tensor] = []
    for size, rows in zip(sizes.tolist(), order.split(row_counts.tolist()), strict=True):
        rows_per_block = split_rows_into_block_slices(len(rows), width, order.device)[0].stop
        blocks.extend(rows.view(-1, size).split(max(1, rows_per_block // size)))
    return blocks
