"""Compare pairs of thumbnails by their edges and colors, out to their borders."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from sfda_lightning.modalities.image.similarity import alignment

_SIGMA = 0.8
_MIN_EDGE_SLOPE = 1.5  # in gray levels per pixel, above sensor noise
_MAX_RELATIVE_SLOPE_ERROR = 0.3
_MAX_GAIN = 2
_MAX_FILL_LEVEL = 12
_MIN_SQUARED_FILL_RADIUS = 0.8  # of the half side; a rotation fills nothing nearer the center
_MIN_LUMA_ERROR = 20  # in gray levels
_MIN_RELATIVE_LUMA_ERROR = 0.5  # of the standard deviation
_MAX_DIFFERING_AREA = 0.1  # allows for a watermark, and for misalignment at the border
_MIN_CHROMA = 10  # in gray levels, below which hue is mostly white balance
_MIN_HUE_COSINE = 0.5  # 60°, beyond the hue jitter of common augmentations
_MIN_RECOLORED_AREA = 0.01


def measure_shared_edges(first: Tensor, second: Tensor) -> Tensor:
    """Return the fraction of the edge pixels in either grayscale image that both images share."""
    first_slopes, second_slopes = _compute_gradients(first), _compute_gradients(second)
    first_energies, second_energies = first_slopes.square().sum(0), second_slopes.square().sum(0)
    ratios = (first_energies / second_energies).nanmedian(1, keepdim=True).values
    gains = ratios.sqrt().clamp(1 / _MAX_GAIN, _MAX_GAIN)  # lighting changes between exposures
    energies = first_energies.maximum(gains.square() * second_energies)
    errors = (first_slopes - gains * second_slopes).square().sum(0)
    is_edge = energies > _MIN_EDGE_SLOPE**2
    is_shared = is_edge & (errors < _MAX_RELATIVE_SLOPE_ERROR**2 * energies)
    return is_shared.sum(1) / is_edge.sum(1).clamp(min=1)


def _compute_gradients(images: Tensor) -> Tensor:
    """Return the (2, N, P) gradients of the blurred images, at every second row and column."""
    blur = alignment.make_blur_matrix(_SIGMA)
    slope = torch.gradient(blur, dim=0)[0][::2]
    blur = blur[::2]
    return torch.stack([slope @ images @ blur.T, blur @ images @ slope.T]).flatten(2)


def compare_aligned_frames(first: Tensor, second: Tensor, is_defined: Tensor) -> Tensor:
    """Return whether (N, 3, size, size) images agree in luma and hue where ``is_defined``.

    Brightness, contrast, saturation and the corners that a rotation filled do not count.
    """
    is_compared = is_defined & ~_find_corner_fill(first) & ~_find_corner_fill(second)
    weights = is_compared / is_compared.sum((1, 2), keepdim=True).clamp(min=1)
    first, second = alignment.blur_images(first, _SIGMA), alignment.blur_images(second, _SIGMA)
    first_luma, second_luma = alignment.to_grayscale(first), alignment.to_grayscale(second)
    first_chroma, second_chroma = first - first_luma[:, None], second - second_luma[:, None]
    has_equal_hue = _compare_hue(first_chroma, second_chroma, weights)
    return has_equal_hue & _compare_luma(first_luma, second_luma, weights)


def _find_corner_fill(images: Tensor) -> Tensor:
    """Return masks of the pixels in or next to the black corners that a rotation leaves."""
    axis = torch.linspace(-1, 1, alignment.THUMBNAIL_SIZE)
    is_outer = axis[:, None].square() + axis.square() > _MIN_SQUARED_FILL_RADIUS
    is_fill = is_outer & (images.amax(1) < _MAX_FILL_LEVEL)
    return max_pool2d(is_fill.float(), 5, 1, 2).bool()


def _compare_luma(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Return whether nearly every value of ``first`` occurs within a pixel in ``second``."""
    first, first_std = _center_values(first, weights)
    second, second_std = _center_values(second, weights)
    second = second * first_std / second_std.clamp(min=1)
    excess = first - max_pool2d(second, 3, 1, 1)
    deficit = -max_pool2d(-second, 3, 1, 1) - first
    tolerances = (_MIN_RELATIVE_LUMA_ERROR * first_std).clamp(min=_MIN_LUMA_ERROR)
    is_different = excess.maximum(deficit) > tolerances
    return (weights * is_different).sum((1, 2)) <= _MAX_DIFFERING_AREA


def _center_values(images: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract each image's weighted mean, and also return its standard deviation."""
    centered = images - (weights * images).sum((1, 2), keepdim=True)
    return centered, (weights * centered.square()).sum((1, 2), keepdim=True).sqrt()


def _compare_hue(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Return whether the chroma vectors point the same way where both images are colored."""
    norm_products = (first.square().sum(1) * second.square().sum(1)).sqrt()
    is_colored = norm_products > _MIN_CHROMA**2
    is_recolored = is_colored & ((first * second).sum(1) < _MIN_HUE_COSINE * norm_products)
    # Relative to the colored area, so that a small object on a gray background counts.
    max_areas = ((weights * is_colored).sum((1, 2)) / 2).clamp(
        _MIN_RECOLORED_AREA, _MAX_DIFFERING_AREA
    )
    return (weights * is_recolored).sum((1, 2)) <= max_areas
