"""Random transforms of uint8 batches, which run on the batch's device."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torchvision.transforms import v2

PRESETS = {
    "light": ("small crops",),
    "strong": ("large crops", "horizontal flips", "color jitter"),
}
# Each tuple holds alternatives, of which the first that preserves the labels is used.
CANDIDATES = (
    ("large crops", "small crops"),
    ("horizontal flips",),
    ("vertical flips",),
)
SYMMETRIES = frozenset({"horizontal flips", "vertical flips"})
_CROP_SCALES = {"small crops": (0.8, 1.0), "large crops": (0.4, 1.0)}
_CROP_PROBABILITY = 0.8  # a crop is enlarged and so blurred, unlike the images in evaluation


def augment_pixels(pixels: Tensor, names: Sequence[str], is_certain: bool) -> Tensor:
    """Transform each image independently. With ``is_certain``, no transform is ever skipped."""
    transform = _create_pipeline(tuple(names), tuple(pixels.shape[-2:]), is_certain)
    return torch.stack([transform(image) for image in pixels])


@cache
def _create_pipeline(names: tuple[str, ...], size: tuple[int, int], is_certain: bool) -> Callable:
    steps = [_create_transform(name, size) for name in names]
    return v2.Compose([step if is_certain else v2.RandomApply([step], p) for step, p in steps])


def _create_transform(name: str, size: tuple[int, int]) -> tuple[Callable, float]:
    """Return the transform, and the probability with which training applies it."""
    if name in _CROP_SCALES:
        aspect = size[1] / size[0]
        ratio = aspect * 3 / 4, aspect * 4 / 3
        crop = v2.RandomResizedCrop(size, _CROP_SCALES[name], ratio, v2.InterpolationMode.BICUBIC)
        return crop, _CROP_PROBABILITY
    transforms = {
        "horizontal flips": v2.RandomHorizontalFlip(p=1),
        "vertical flips": v2.RandomVerticalFlip(p=1),
        "color jitter": v2.ColorJitter(0.3, 0.3, 0.3),
    }
    return transforms[name], 0.5
