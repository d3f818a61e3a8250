"""Each thumbnail's neighbors, aligned to it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sfda_lightning.modalities.image.similarity import alignment
from sfda_lightning.modalities.image.similarity.candidates import find_near_duplicate_candidates

NEAREST_COUNT = 6  # the candidates with the smallest tangent distance, which are aligned
_CANDIDATE_COUNT = 32
_ALWAYS_ALIGNED_COUNT = 2  # the nearest by descriptor, so that consecutive video frames link
_REFERENCE_RANKS = (11, 23)  # the candidates that represent similar but unrelated images
_RANDOM_COUNT = 3  # random images, the reference if all candidates are frames of one video
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Neighbors:
    """Column k describes each image's k-th neighbor: the nearest ones, then the reference ones.

    Attributes:
        gray: (N, size, size) The grayscale thumbnails.
        indices, distances: (N, K)
        symmetries, warps: (N, K) and (N, K, 3, 3), which align the neighbor to the image.
        random_distances: (N,) The median distance to random images.
    """

    gray: Tensor
    indices: Tensor
    distances: Tensor
    symmetries: Tensor
    warps: Tensor
    random_distances: Tensor

    def list_pairs(self, mask: Tensor) -> Tensor:
        """Return the (pair_count, 2) image indices where the (N, K) ``mask`` is true."""
        return torch.stack([mask.nonzero()[:, 0], self.indices[mask]], 1)


def find_aligned_neighbors(thumbnails: Tensor) -> Neighbors:
    image_count = len(thumbnails)
    candidate_count = min(_CANDIDATE_COUNT, image_count - 1)
    candidates = find_near_duplicate_candidates(thumbnails, candidate_count)
    batches = thumbnails.split(_BATCH_SIZE)
    gray = torch.cat([alignment.to_grayscale(batch).round().byte() for batch in batches])
    batches = gray.split(_BATCH_SIZE)
    views = torch.cat(
        [alignment.make_standardized_coarse_views(batch.float()) for batch in batches]
    )
    ranks = [min(rank, candidate_count - 1) for rank in (*range(NEAREST_COUNT), *_REFERENCE_RANKS)]
    count = len(ranks)
    distances = torch.empty(image_count, count + _RANDOM_COUNT)
    warps = torch.empty(*distances.shape, 3, 3)
    symmetries = torch.empty(image_count, count, dtype=torch.int64)
    generator = torch.Generator().manual_seed(0)
    partners = torch.randint(image_count, distances.shape, generator=generator)
    for rows in torch.arange(image_count).split(_BATCH_SIZE):
        images = gray[rows].float()
        estimates, best = alignment.compute_tangent_distances(images, views[candidates[rows]])
        estimates[:, :_ALWAYS_ALIGNED_COUNT] = -1
        selected = estimates.argsort(dim=1, stable=True)[:, ranks]
        partners[rows, :count] = candidates[rows].gather(1, selected)  # the rest stay random
        symmetries[rows] = best.gather(1, selected)
        distances[rows], warps[rows] = alignment.align_candidates(
            images, gray[partners[rows]].float(), pad(symmetries[rows], (0, _RANDOM_COUNT))
        )
    random_distances = distances[:, count:].median(1).values
    return Neighbors(
        gray,
        partners[:, :count],
        distances[:, :count],
        symmetries,
        warps[:, :count],
        random_distances,
    )
