"""Group exact and near duplicates, and find the samples that leak between splits."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from sfda_lightning.data.decoding import DecodingReport
from sfda_lightning.data.domain_similarity import drop_domain_similar_pairs
from sfda_lightning.data.labeled_dataset import LabeledDataset

_MAX_GROUP_FRACTION = 0.5  # of the mean class size, so similar samples cannot chain into one group
_MIN_GROUP_SIZE_LIMIT = 32
_REGRESSION_TOLERANCE = 0.1  # targets within this many standard deviations are the same label


def find_duplicate_groups(dataset: LabeledDataset, report: DecodingReport) -> Tensor:
    """Return each sample's duplicate group, identified by the index of one of its members.

    Similarity that is a property of the domain forms no group. A group may have several labels:
    it is then held out together, but only members with equal labels duplicate each other.
    """
    first_indices: dict[str, int] = {}
    groups = list(range(len(dataset)))
    for index, digest in sorted(report.digests.items()):
        groups[index] = first_indices.setdefault(digest, index)
    # Sort by digest, so that the result depends on neither file names nor row order.
    indices = [index for _, index in sorted(first_indices.items()) if index in report.signatures]
    if not indices:
        return torch.tensor(groups, dtype=torch.int64)
    matches = dataset.modality.match_signatures([report.signatures[index] for index in indices])
    pairs = drop_domain_similar_pairs(dataset.subset(torch.tensor(indices)), matches)
    index_pairs = torch.tensor(indices)[pairs].tolist()
    sizes = Counter(first_indices.values())  # exact duplicates count once
    return _merge_groups_up_to_size_limit(
        groups, sizes, index_pairs, _compute_group_size_limit(dataset)
    )


def _compute_group_size_limit(dataset: LabeledDataset) -> float:
    class_count = len(dataset.strata.unique())
    return max(_MIN_GROUP_SIZE_LIMIT, _MAX_GROUP_FRACTION * len(dataset) / class_count)


def _merge_groups_up_to_size_limit(
    groups: list[int], sizes: Counter[int], pairs: Iterable[Iterable[int]], size_limit: float
) -> Tensor:
    """Merge the groups of each pair of indices in turn, unless that exceeds ``size_limit``."""
    roots = DisjointSet(groups)
    for pair in pairs:
        first, second = (roots[groups[index]] for index in pair)
        merged_size = sizes[first] + sizes[second]
        if first != second and merged_size <= size_limit:
            roots.merge(first, second)
            sizes[roots[first]] = merged_size
    return torch.tensor([roots[group] for group in groups])


def merge_user_and_duplicate_groups(
    dataset: LabeledDataset, duplicate_groups: Tensor
) -> Tensor | None:
    """Merge ``dataset.groups`` with ``duplicate_groups``. None means that nothing is grouped."""
    has_duplicates = len(duplicate_groups.unique()) < len(duplicate_groups)
    if not has_duplicates or not dataset.groups_near_duplicates:
        return dataset.groups
    groups = duplicate_groups.tolist()
    if dataset.groups is not None:
        first_indices: dict[int, int] = {}
        pairs = [
            (index, first_indices.setdefault(group, index)) for index, group in enumerate(groups)
        ]
        sizes = Counter(dataset.groups.tolist())
        size_limit = max(_compute_group_size_limit(dataset), 2 * max(sizes.values()))
        groups = _merge_groups_up_to_size_limit(
            dataset.groups.tolist(), sizes, pairs, size_limit
        ).tolist()
    # Negative IDs cannot collide with the `groups` of another split.
    group_ids: dict[int, int] = {}
    return torch.tensor([group_ids.setdefault(group, -1 - len(group_ids)) for group in groups])


def split_groups_by_target(duplicate_groups: Tensor, targets: Tensor) -> Tensor:
    """Return IDs that are equal for the samples with the same duplicate group and target."""
    _, target_ids = targets.unique(dim=0, return_inverse=True)
    return duplicate_groups * len(targets) + target_ids


def compute_label_tolerance(dataset: LabeledDataset) -> Tensor:
    """Return the largest difference, for each target, at which two labels count as the same."""
    if dataset.task != "regression":
        return torch.zeros(())
    return _REGRESSION_TOLERANCE * dataset.targets.double().std(0, correction=0)


def find_duplicate_sources(
    dataset: LabeledDataset, duplicate_groups: Tensor, is_seen: Tensor
) -> Tensor:
    """Return each unseen sample's first seen duplicate with the same label, or else -1."""
    tolerance = compute_label_tolerance(dataset)
    targets = dataset.targets.reshape(len(dataset), -1)
    sources = torch.full((len(dataset),), -1)
    is_duplicate = torch.isin(duplicate_groups, duplicate_groups[is_seen]) & ~is_seen
    groups = duplicate_groups.tolist()
    seen_indices = defaultdict(list)
    for index in is_seen.nonzero()[:, 0].tolist():
        seen_indices[groups[index]].append(index)
    for index in is_duplicate.nonzero()[:, 0].tolist():
        candidates = torch.tensor(seen_indices[groups[index]])
        differences = targets[candidates].double() - targets[index].double()
        candidates = candidates[(differences.abs() <= tolerance).all(1)]
        if len(candidates):
            sources[index] = candidates[0]
    return sources


def compute_leak_mask(dataset: LabeledDataset, duplicate_groups: Tensor, is_seen: Tensor) -> Tensor:
    """Return a mask of the unseen samples that duplicate a seen one or share its group.

    A duplicate with another label does not leak. A shared ``dataset.groups`` ID always does.
    """
    is_leaked = find_duplicate_sources(dataset, duplicate_groups, is_seen) >= 0
    if dataset.groups is not None:
        is_leaked |= torch.isin(dataset.groups, dataset.groups[is_seen])
    return is_leaked & ~is_seen


def find_duplicates_with_mixed_labels(duplicate_groups: Tensor, targets: Tensor) -> Tensor:
    """Return the duplicate groups whose members have different targets."""
    _, target_ids = targets.unique(dim=0, return_inverse=True)
    distinct_pairs = torch.stack([duplicate_groups, target_ids]).unique(dim=1)
    groups, target_counts = distinct_pairs[0].unique(return_counts=True)
    return groups[target_counts > 1]
