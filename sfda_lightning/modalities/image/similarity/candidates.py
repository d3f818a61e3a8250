"""Nearest neighbors of thumbnails, by a descriptor that is invariant to flips and 90° rotations."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from sfda_lightning.modalities.image.similarity import alignment

_DESCRIPTOR_SIZE = 64
_BATCH_SIZE = 1024
_CELL_SIZE = 1000
_SEARCHED_CELL_COUNT = 5
_BRIGHTNESS_OFFSET = 8  # in gray levels, so that noise in a black image is not amplified


def find_near_duplicate_candidates(thumbnails: Tensor, count: int) -> Tensor:
    """Return the (N, count) indices of each thumbnail's nearest neighbors, for ``count < N``.

    The descriptors are partitioned into Voronoi cells around random centers, and each is compared
    only with those near its cell. So time and memory grow about linearly in N.
    """
    descriptors = _compute_thumbnail_descriptors(thumbnails)
    generator = torch.Generator().manual_seed(0)
    cell_count = max(1, len(descriptors) // _CELL_SIZE)
    centers = descriptors[torch.randperm(len(descriptors), generator=generator)[:cell_count]]
    nearest_cells = _find_nearest_neighbor_indices(
        descriptors, centers, min(cell_count, _SEARCHED_CELL_COUNT)
    )
    candidates = torch.empty(len(descriptors), count, dtype=torch.int64)
    for cell in nearest_cells[:, 0].unique():
        queries = (nearest_cells[:, 0] == cell).nonzero()[:, 0]
        pool = (nearest_cells == cell).any(1).nonzero()[:, 0]
        if len(pool) <= count:
            pool = torch.arange(len(descriptors))
        neighbors = pool[
            _find_nearest_neighbor_indices(descriptors[queries], descriptors[pool], count + 1)
        ]
        is_query = neighbors == queries[:, None]
        query_last_order = is_query.byte().argsort(dim=1, stable=True)
        candidates[queries] = neighbors.gather(1, query_last_order[:, :count])
    return candidates


def _find_nearest_neighbor_indices(queries: Tensor, pool: Tensor, count: int) -> Tensor:
    bias = pool.square().sum(1) / -2  # the largest q·p − |p|²/2 has the smallest |q − p|
    batches = queries.split(_BATCH_SIZE)
    return torch.cat([torch.addmm(bias, batch, pool.T).topk(count).indices for batch in batches])


def _compute_thumbnail_descriptors(thumbnails: Tensor) -> Tensor:
    """Concatenate the feature groups with equal weights, then project and half-whiten them."""
    groups = []
    for batches in zip(
        *map(_extract_luma_and_color_features, thumbnails.split(_BATCH_SIZE)), strict=True
    ):
        group = torch.cat(batches)
        group -= group.mean(0)
        rms_norm = group.square().sum(1).mean().sqrt()
        groups.append(group / rms_norm.clamp(min=1e-3))
    features = torch.cat(groups, 1)
    variances, axes = torch.linalg.eigh((features.T @ features).double())
    scales = variances[-_DESCRIPTOR_SIZE:].clamp(min=1e-6) ** 0.25
    return features @ (axes[:, -_DESCRIPTOR_SIZE:] / scales).float()


def _extract_luma_and_color_features(thumbnails: Tensor) -> list[Tensor]:
    """Return the luma layout, the chroma layout and the color quantiles."""
    margin = alignment.THUMBNAIL_SIZE // 8  # rotation and cropping change the border most
    center = slice(margin, -margin)
    pixels = thumbnails.float()
    brightness = pixels[..., center, center].mean((1, 2, 3), keepdim=True)
    pixels /= brightness + _BRIGHTNESS_OFFSET
    coarse = adaptive_avg_pool2d(alignment.blur_images(pixels, 1.5)[..., center, center], 6)
    gray = alignment.to_grayscale(coarse)
    luma = alignment.standardize_pixels(gray).view_as(gray)
    chroma = coarse - gray[:, None]
    quantiles = pixels[..., center, center].flatten(2).sort(2).values[..., 18::36]
    return [
        _make_flip_rotation_invariant(luma),
        _make_flip_rotation_invariant(chroma),
        quantiles.flatten(1),
    ]


def _make_flip_rotation_invariant(layouts: Tensor) -> Tensor:
    rows, columns = torch.triu_indices(3, 3)  # an eighth of the square, which the symmetries tile
    return (
        alignment.stack_flips_and_rotations(layouts)[..., rows, columns].sort(1).values.flatten(1)
    )
