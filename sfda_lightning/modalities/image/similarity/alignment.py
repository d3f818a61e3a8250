"""Distances between grayscale thumbnails, after alignment by a flip, rotation and affine warp."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, normalize, pad

THUMBNAIL_SIZE = 32
_GRID_EXTENT = 0.62  # of the half side; only the center stays visible under rotation and cropping
_COARSE_SIGMA, _FINE_SIGMA = 2.0, 0.8
_COARSE_GRID_SIZE, _FINE_GRID_SIZE = 10, 18
_ITERATION_COUNT = 3
_MAX_STEP = 0.2
_MIN_BLUR_WEIGHT = 1e-9  # smaller weights give subnormal floats, which are very slow to multiply
_DAMPING, _RELATIVE_DAMPING = 0.2, 0.01


def to_grayscale(images: Tensor) -> Tensor:
    """Return the luma of (N, 3, height, width) images, which JPEG keeps at full resolution."""
    return images.float().movedim(1, -1) @ torch.tensor([0.299, 0.587, 0.114])


def make_blur_matrix(sigma: float) -> Tensor:
    coordinates = torch.arange(THUMBNAIL_SIZE, dtype=torch.float32)
    offsets = (coordinates[:, None] - coordinates) / sigma
    weights = (-offsets.square() / 2).softmax(1)
    return weights * (weights > _MIN_BLUR_WEIGHT)


def blur_images(images: Tensor, sigma: float) -> Tensor:
    kernel = make_blur_matrix(sigma)
    return kernel @ images @ kernel.T


def stack_flips_and_rotations(images: Tensor) -> Tensor:
    """Return the eight flips and 90° rotations of each image, along a new second axis."""
    flips = images, images.flip(-1)
    return torch.stack([flip.rot90(turns, (-2, -1)) for flip in flips for turns in range(4)], 1)


def standardize_pixels(images: Tensor) -> Tensor:
    """Flatten images to mean 0 and norm 1, which removes brightness and contrast."""
    pixels = images.flatten(-2)
    return normalize(pixels - pixels.mean(-1, keepdim=True), dim=-1, eps=1.0)


def _make_homogeneous_coordinate_grid(grid_size: int) -> Tensor:
    """Return (grid_size², 3) homogeneous coordinates (x, y, 1)."""
    axis = torch.linspace(-_GRID_EXTENT, _GRID_EXTENT, grid_size)
    y, x = torch.cartesian_prod(axis, axis).T
    return torch.stack([x, y, torch.ones_like(x)], 1)


def _resample_images_on_grid(images: Tensor, grid_size: int, warps: Tensor | None = None) -> Tensor:
    """Return (N, grid_size, grid_size) values on the grid, after the (N, 3, 3) affine ``warps``."""
    warps = torch.eye(3).expand(len(images), 3, 3) if warps is None else warps
    grid = (_make_homogeneous_coordinate_grid(grid_size) @ warps[:, :2].mT).unflatten(
        1, (grid_size, grid_size)
    )
    return grid_sample(images[:, None], grid, padding_mode="border", align_corners=False)[:, 0]


@dataclass(frozen=True)
class _AlignmentTemplate:
    """Reference images, with the terms that inverse compositional Lucas–Kanade precomputes."""

    pixels: Tensor  # (N, P), standardized
    jacobian: Tensor  # (N, 6, P), of `pixels` with respect to the affine parameters
    pseudoinverse: Tensor  # (N, 6, P), maps a residual to the damped Gauss–Newton step

    @classmethod
    def from_images(cls, images: Tensor, grid_size: int) -> _AlignmentTemplate:
        values = _resample_images_on_grid(images, grid_size)
        pixels = standardize_pixels(values)
        norms = values.flatten(1).std(1) * grid_size
        gradients = torch.gradient(images, spacing=2 / THUMBNAIL_SIZE, dim=(2, 1))  # x, then y
        slopes = [
            _resample_images_on_grid(gradient, grid_size).flatten(1)[:, None]
            for gradient in gradients
        ]
        jacobian = torch.cat(
            [slope * _make_homogeneous_coordinate_grid(grid_size).T for slope in slopes], 1
        )
        jacobian = (jacobian - jacobian.mean(2, keepdim=True)) / norms.clamp(min=1)[:, None, None]
        jacobian -= jacobian @ pixels[..., None] * pixels[:, None]
        hessian = jacobian @ jacobian.mT
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        diagonal += _DAMPING + _RELATIVE_DAMPING * diagonal.mean(1, keepdim=True)
        return cls(pixels, jacobian, torch.linalg.solve(hessian, jacobian))


def make_standardized_coarse_views(images: Tensor) -> Tensor:
    """Return the blurred, standardized grid samples that ``compute_tangent_distances`` takes."""
    values = _resample_images_on_grid(blur_images(images, _COARSE_SIGMA), _COARSE_GRID_SIZE)
    return standardize_pixels(values).view_as(values)


def compute_tangent_distances(images: Tensor, views: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N, K) first-order distances to the candidates' ``views``, and the best symmetries."""
    template = _AlignmentTemplate.from_images(blur_images(images, _COARSE_SIGMA), _COARSE_GRID_SIZE)
    residuals = (
        stack_flips_and_rotations(views).flatten(-2).flatten(1, 2) - template.pixels[:, None]
    )
    steps = residuals @ template.pseudoinverse.mT
    explained = (residuals @ template.jacobian.mT * steps).sum(2)
    distances = residuals.square().sum(2) - explained
    return distances.unflatten(1, (8, -1)).min(1)


def apply_symmetries(images: Tensor, symmetries: Tensor) -> Tensor:
    """Flip and rotate each of (N, channels, size, size) images by its index in ``symmetries``."""
    pixel_indices = torch.arange(THUMBNAIL_SIZE**2).view(1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    permutations = stack_flips_and_rotations(pixel_indices)[0].flatten(1)[symmetries]
    pixels = images.flatten(2)
    return pixels.gather(2, permutations[:, None].expand_as(pixels)).view_as(images)


def warp_images(images: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N, channels, size, size) images after ``warps``, and masks of the defined pixels."""
    grid = affine_grid(warps[:, :2], list(images.shape), align_corners=False)
    warped = grid_sample(images, grid, padding_mode="border", align_corners=False)
    return warped, grid.abs().amax(-1) < 1


def align_candidates(
    images: Tensor, candidates: Tensor, symmetries: Tensor
) -> tuple[Tensor, Tensor]:
    """Return (N, K) distances in [0, 2] to (N, K, size, size) ``candidates``, and the warps.

    Merely similar images share their low frequencies, so those are subtracted before comparing.
    """
    pair_shape = candidates.shape[:2]
    candidates = apply_symmetries(candidates.flatten(0, 1)[:, None], symmetries.flatten())[:, 0]
    warps = torch.eye(3).repeat(len(candidates), 1, 1)
    levels = []
    for sigma, grid_size in ((_COARSE_SIGMA, _COARSE_GRID_SIZE), (_FINE_SIGMA, _FINE_GRID_SIZE)):
        fixed, moving = blur_images(images, sigma), blur_images(candidates, sigma)
        levels.append((fixed, moving))
        template = _AlignmentTemplate.from_images(fixed, grid_size)
        for _ in range(_ITERATION_COUNT):
            warped = standardize_pixels(_resample_images_on_grid(moving, grid_size, warps))
            residuals = warped.unflatten(0, pair_shape) - template.pixels[:, None]
            step = residuals @ template.pseudoinverse.mT
            step = step.view(-1, 2, 3).clamp(-_MAX_STEP, _MAX_STEP)
            warps = warps @ (torch.eye(3) - pad(step, (0, 0, 0, 1)))
    fixed_detail, moving_detail = (fine - coarse for coarse, fine in zip(*levels, strict=True))
    reference = standardize_pixels(_resample_images_on_grid(fixed_detail, _FINE_GRID_SIZE))
    warped = standardize_pixels(_resample_images_on_grid(moving_detail, _FINE_GRID_SIZE, warps))
    # Derived from the correlation, so that an image without detail matches nothing.
    correlations = (warped.unflatten(0, pair_shape) * reference[:, None]).sum(2)
    return (2 - 2 * correlations).clamp(min=0).sqrt(), warps.unflatten(0, pair_shape)
