"""Find augmented, re-encoded and consecutive-frame versions of an image, without a model."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sfda_lightning.data.matches import Matches, find_connected_components
from sfda_lightning.modalities.image.pixels import as_pil_image
from sfda_lightning.modalities.image.similarity import alignment, whole_frame
from sfda_lightning.modalities.image.similarity.neighbors import (
    NEAREST_COUNT,
    Neighbors,
    find_aligned_neighbors,
)

_MAX_RATIO_TO_REFERENCE = 0.25
_MAX_RATIO_TO_RANDOM = 0.1
_MAX_DISTANCE = 0.3  # a correlation of 0.955
_MAX_CLUSTER_DISTANCE = 0.15  # a correlation of 0.989
_MAX_ALIGNABLE_DISTANCE = 1.0  # a correlation of 0.5, below which the alignment has failed
_MIN_SHARED_EDGE_FRACTION = 0.7
_MAX_ISOLATED_LINK_COUNT = 2
_MIN_SCENE_DENSITY = 0.9
_BATCH_SIZE = 256

# Takes thumbnails, their neighbors, and the neighbors' symmetries and warps. Returns a mask.
_PairPredicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def make_thumbnail(image: Any) -> Tensor | None:
    """Return a (3, 32, 32) uint8 thumbnail, or None if ``image`` is another kind of data."""
    with suppress(ValueError, TypeError):
        if not isinstance(image, Image.Image) and np.ndim(image) < 2:
            return None
        size = (alignment.THUMBNAIL_SIZE,) * 2
        resized = as_pil_image(image).resize(size, Image.Resampling.BOX, reducing_gap=2)
        return torch.from_numpy(np.array(resized.convert("RGB"))).permute(2, 0, 1)
    return None


@torch.no_grad()
def match_thumbnails(thumbnails: Tensor) -> Matches:
    """Return the near duplicates, and the clusters of images that show one scene."""
    if len(thumbnails) < 3:
        return Matches.from_pairs(torch.zeros(0, 2, dtype=torch.int64), len(thumbnails))
    neighbors = find_aligned_neighbors(thumbnails)
    is_close = _find_close_neighbors(neighbors)
    is_linked = is_close | (neighbors.distances < _MAX_CLUSTER_DISTANCE)
    gray = neighbors.gray[:, None]
    is_alignable = ~is_linked & (neighbors.distances < _MAX_ALIGNABLE_DISTANCE)
    is_linked |= _filter_neighbors(gray, neighbors, is_alignable, _shares_aligned_edges)
    # Also without alignment, which a large defect or a moving object distorts.
    is_linked |= _filter_neighbors(gray, neighbors, ~is_linked, _shares_edges)
    clusters = find_connected_components(neighbors.list_pairs(is_linked), len(thumbnails))

    is_duplicate = _filter_neighbors(thumbnails, neighbors, is_close, _has_equal_frame)
    order = neighbors.distances[is_duplicate].argsort(stable=True)
    pairs = neighbors.list_pairs(is_duplicate)[order]
    is_sparse = _find_images_in_sparse_regions(is_linked, clusters)
    return Matches(pairs, is_sparse[pairs].any(1), clusters)


def _find_images_in_sparse_regions(is_linked: Tensor, clusters: Tensor) -> Tensor:
    """Return a mask of the images that have few links, or whose cluster is only a chain.

    An exposure of one scene resembles all its nearest neighbors. Distinct objects of one kind
    resemble only some of theirs, although those links may connect them all.
    """
    linked_fractions = is_linked[:, :NEAREST_COUNT].double().mean(1)
    densities = clusters.bincount(linked_fractions) / clusters.bincount()
    is_isolated = is_linked.sum(1) <= _MAX_ISOLATED_LINK_COUNT
    return is_isolated | (densities[clusters] < _MIN_SCENE_DENSITY)


def _find_close_neighbors(neighbors: Neighbors) -> Tensor:
    """Return a mask of the neighbors that are much closer than similar, or random, images are."""
    distances = neighbors.distances
    reference_distances = distances[:, NEAREST_COUNT:].mean(1)
    thresholds = (_MAX_RATIO_TO_REFERENCE * reference_distances).clamp(max=_MAX_DISTANCE)
    is_close = distances < thresholds[:, None].minimum(thresholds[neighbors.indices])
    # The pair's larger threshold, since a random image may come from the same video.
    thresholds = _MAX_RATIO_TO_RANDOM * neighbors.random_distances
    return is_close | (distances < thresholds[:, None].maximum(thresholds[neighbors.indices]))


def _filter_neighbors(
    thumbnails: Tensor, neighbors: Neighbors, mask: Tensor, predicate: _PairPredicate
) -> Tensor:
    """Return the (N, K) ``mask`` without the neighbors for which ``predicate`` is false."""
    result = torch.zeros_like(mask)
    if not mask.any():
        return result
    for batch in mask.nonzero().split(_BATCH_SIZE):
        rows, columns = batch.T
        result[rows, columns] = predicate(
            thumbnails[rows].float(),
            thumbnails[neighbors.indices[rows, columns]].float(),
            neighbors.symmetries[rows, columns],
            neighbors.warps[rows, columns],
        )
    return result


def _shares_edges(images: Tensor, others: Tensor, *_: Tensor) -> Tensor:
    return whole_frame.measure_shared_edges(images[:, 0], others[:, 0]) > _MIN_SHARED_EDGE_FRACTION


def _shares_aligned_edges(
    images: Tensor, others: Tensor, symmetries: Tensor, warps: Tensor
) -> Tensor:
    aligned, _ = alignment.warp_images(alignment.apply_symmetries(others, symmetries), warps)
    return _shares_edges(images, aligned)


def _has_equal_frame(images: Tensor, others: Tensor, symmetries: Tensor, warps: Tensor) -> Tensor:
    aligned, is_defined = alignment.warp_images(
        alignment.apply_symmetries(others, symmetries), warps
    )
    return whole_frame.compare_aligned_frames(images, aligned, is_defined)
