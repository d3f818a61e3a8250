"""k-NN: the leave-one-out accuracy of a nearest-neighbor classifier."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, normalize

from sfda_lightning.choices import check_positive
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.inputs.measure_inputs import (
    MeasureInputs,
    validate_and_compute_measure,
)
from sfda_lightning.functional.linalg import precision
from sfda_lightning.functional.linalg.products import (
    compute_gram_matrix,
    compute_pairwise_inner_products,
    get_blas_row_padding,
)

_DEFAULT_K = 5
_CPU_BLOCK_SIZE = 1008  # not a power of two, which would map the rows to the same cache sets
_GPU_BLOCK_SIZE = 4096
_MAX_POOLED_K = 8  # beyond this, `topk` is faster than k passes


def knn(
    features: Tensor, target: Tensor, *, k: int = _DEFAULT_K, ignore_index: int | None = None
) -> Tensor:
    """Compute the leave-one-out accuracy of k nearest neighbors, by cosine similarity.

    ::

        k-NN = mean_i [ y_i is the most common label among the k samples j ≠ i nearest to x_i ]

    Ties between labels are broken by the nearest sample.

    Args:
        features: (N, D) floats.
        target: (N,) or (N, 1) integer labels.
        k: The number of neighbors. At most N − 1 are used.
        ignore_index: A label whose samples are left out.

    Returns:
        A 0-d tensor from 0 to 1. Higher is better.

    Example:
        >>> import torch
        >>> features = torch.tensor([[1.0, 0.0], [1.0, 0.1], [1.0, 0.5], [0.0, 1.0]])
        >>> knn(features, torch.tensor([0, 0, 1, 1]), k=1)  # the third sample is misclassified
        tensor(0.7500)
    """
    check_positive(k=k)
    return validate_and_compute_measure(
        partial(compute, k=k), features, target, ignore_index=ignore_index
    )


def compute(inputs: MeasureInputs, k: int = _DEFAULT_K) -> Tensor:
    """Return the fraction of samples whose neighbors' majority vote is correct."""
    samples = inputs.samples
    k = min(k, samples.sample_count - 1)
    votes = precision.run_with_float64_fallback(_find_neighbor_labels, samples, k)
    sorted_votes = votes.sort(1).values
    ends = torch.searchsorted(sorted_votes, votes, right=True)
    counts = ends - torch.searchsorted(sorted_votes, votes)
    predictions = votes.gather(1, counts.argmax(1, keepdim=True))[:, 0]
    return (predictions == samples.labels).double().mean()


def _find_neighbor_labels(samples: LabeledFeatures, k: int) -> Tensor:
    """Return the (N, k) labels of each sample's neighbors, nearest first."""
    step = max(k + 1, _CPU_BLOCK_SIZE if samples.labels.is_cpu else _GPU_BLOCK_SIZE)
    blocks = [slice(start, start + step) for start in range(0, samples.sample_count, step)]
    directions = [
        _normalize_rows_to_unit_length(samples.read_raw_features(block)) for block in blocks
    ]
    precision.require_float64_if_nearly_parallel(directions)
    similarities = directions[0].new_full((samples.sample_count, k), -torch.inf)
    labels = samples.labels.new_zeros((samples.sample_count, k))

    def update_nearest_neighbors(
        queries: slice, candidates: slice, cosines: Tensor, indices: Tensor
    ) -> None:
        similarities[queries], nearest = torch.cat([similarities[queries], cosines], 1).topk(k)
        merged = torch.cat([labels[queries], samples.labels[candidates][indices]], 1)
        labels[queries] = merged.gather(1, nearest)

    # The matrix of cosines is symmetric, so each block below the diagonal is used twice.
    for i, block in enumerate(blocks):
        for j, other_block in enumerate(blocks[:i]):
            cosines = compute_pairwise_inner_products(directions[i], directions[j])
            update_nearest_neighbors(block, other_block, *cosines.topk(k))
            update_nearest_neighbors(other_block, block, *_find_column_topk(cosines, k))
        cosines = compute_gram_matrix(directions[i]).fill_diagonal_(-torch.inf)
        update_nearest_neighbors(block, block, *_find_column_topk(cosines, k))
    return labels


def _normalize_rows_to_unit_length(rows: Tensor) -> Tensor:
    row_count, width = rows.shape
    padded_width = width + get_blas_row_padding(width, rows.dtype, rows.device)
    out = rows.new_empty((row_count, padded_width))[:, :width]
    return normalize(rows, dim=1, eps=precision.get_norm_epsilon(rows.dtype), out=out)


def _find_column_topk(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return ``values.T.topk(k)``, with k capped at the row count. May overwrite ``values``."""
    k = min(k, len(values))
    if not values.is_cpu or k > _MAX_POOLED_K:
        return values.T.topk(k)
    # On a CPU, max pooling with the columns as channels is torch's only vectorized argmax.
    # Each thread pools one chunk of the rows.
    channels = values[None, None].permute(0, 3, 1, 2)
    output_size = (1, torch.get_num_threads())
    top_values, top_rows = [], []
    for _ in range(k):
        chunk_maxima, chunk_rows = adaptive_max_pool2d(channels, output_size, return_indices=True)
        maxima, chunks = chunk_maxima[0, :, 0].max(1, keepdim=True)
        top_values.append(maxima)
        top_rows.append(chunk_rows[0, :, 0].gather(1, chunks))
        values.scatter_(0, top_rows[-1].T, -torch.inf)
    return torch.cat(top_values, 1), torch.cat(top_rows, 1)
