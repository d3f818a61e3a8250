"""Tell similarity that is a property of the domain, as with a fixed camera, from copying."""

import torch
from torch import Tensor

from sfda_lightning.data.labeled_dataset import LabeledDataset
from sfda_lightning.data.matches import Matches

_MIN_CLUSTER_SIZE = 10  # above the number of copies that an augmented export usually makes
_MIN_COMMON_CLUSTER_SIZE = 4  # enough if most samples are in such clusters
_MIN_CLASS_FRACTION = 1 / 3
_MIN_RELATIVE_LABEL_VARIANCE = 0.25
_MIN_MINORITY_COUNT = 2  # a single sample with another label is a conflict


def drop_domain_similar_pairs(dataset: LabeledDataset, matches: Matches) -> Tensor:
    """Return the pairs whose cluster neither spans labels nor covers much of a class.

    Copies of one sample have its label, and are a small part of its class.
    """
    sizes = matches.clusters.bincount()
    spans_labels = _find_clusters_spanning_labels(dataset, matches.clusters)
    spans_labels &= sizes >= _MIN_COMMON_CLUSTER_SIZE
    is_domain = _find_clusters_covering_class(dataset, matches.clusters)
    if sizes[spans_labels].sum() > len(dataset) / 2:  # other clusters have one label by chance
        is_domain |= sizes >= _MIN_COMMON_CLUSTER_SIZE
    spans_labels &= sizes >= _MIN_CLUSTER_SIZE
    pair_clusters = matches.clusters[matches.pairs[:, 0]]
    # A loose chain of similar samples can also span labels, and may contain real copies.
    is_dropped = is_domain[pair_clusters] | (spans_labels[pair_clusters] & ~matches.is_sparse)
    return matches.pairs[~is_dropped]


def _find_clusters_covering_class(dataset: LabeledDataset, clusters: Tensor) -> Tensor:
    """Return a mask over the clusters. In regression, all samples form one class."""
    strata = torch.zeros_like(clusters) if dataset.task == "regression" else dataset.strata
    _, classes, class_sizes = strata.unique(return_inverse=True, return_counts=True)
    cell_clusters, cell_classes, counts = _count_samples_by_cluster_and_label(clusters, classes)
    is_large = counts >= _MIN_CLUSTER_SIZE
    is_large &= counts / class_sizes[cell_classes].double() > _MIN_CLASS_FRACTION
    return torch.isin(torch.arange(int(clusters.max()) + 1), cell_clusters[is_large])


def _find_clusters_spanning_labels(dataset: LabeledDataset, clusters: Tensor) -> Tensor:
    """Return a mask of the clusters in which the labels vary comparably to the dataset's."""
    sizes = clusters.bincount()
    labels = dataset.targets.unique(dim=0, return_inverse=True)[1]
    cell_clusters, _, counts = _count_samples_by_cluster_and_label(clusters, labels)
    majority_counts = torch.zeros_like(sizes).scatter_reduce(0, cell_clusters, counts, "amax")
    if dataset.task == "classification":  # the Gini impurity is the variance of one-hot labels
        variances = 1 - cell_clusters.bincount(counts.double().square()) / sizes.square()
        total_variance = 1 - (labels.bincount() / len(labels)).square().sum()
        relative_variances = variances / total_variance
    else:
        relative_variances = _compute_relative_target_variances(dataset.targets, clusters)
    has_minority = sizes - majority_counts >= _MIN_MINORITY_COUNT
    return has_minority & (relative_variances > _MIN_RELATIVE_LABEL_VARIANCE)


def _compute_relative_target_variances(targets: Tensor, clusters: Tensor) -> Tensor:
    """Return each cluster's variance over the dataset's, for the column where that is largest."""
    sizes = clusters.bincount()
    largest = torch.zeros(len(sizes), dtype=torch.float64)
    for column in targets.T:
        values = column.double() - column.double().mean()
        means = clusters.bincount(values) / sizes
        variances = clusters.bincount((values - means[clusters]).square()) / sizes
        largest = largest.fmax(variances / values.square().mean())  # a constant column gives NaN
    return largest


def _count_samples_by_cluster_and_label(
    clusters: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cluster, the label and the count of each non-empty cell of their cross table."""
    label_count = int(labels.max()) + 1
    cells, counts = (clusters * label_count + labels).unique(return_counts=True)
    return cells // label_count, cells % label_count, counts
