"""The resizing, cropping and normalization that a pretrained vision model expects."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from PIL import Image, ImageOps
from timm.data import create_transform
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import default_collate
from torchvision.transforms import CenterCrop, Compose

from sfda_lightning.data.modality import Batch, Preprocessor
from sfda_lightning.modalities.image.augmentation import (
    CANDIDATES,
    PRESETS,
    SYMMETRIES,
    augment_pixels,
)
from sfda_lightning.modalities.image.pixels import as_pil_image

_TRAINING_CROP_PCT = 0.92


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    """Resizes and crops each image to uint8, and normalizes whole batches on their device.

    Attributes:
        size: The output's height and width.
        crop_pct, crop_mode, interpolation, mean, std: As in timm's data config.
        floor_crop: Round an odd crop margin down, as transformers does. timm rounds to even.
        max_aspect_ratio: An image with a larger ratio of sides is squashed and not cropped. Only
            a checkpoint that was trained that way sets it.
    """

    size: tuple[int, int]
    crop_pct: float
    crop_mode: str
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    floor_crop: bool = False
    max_aspect_ratio: float | None = None

    main_input_name = "pixel_values"
    augmentation_presets = PRESETS
    augmentation_candidates = CANDIDATES
    augmentation_symmetries = SYMMETRIES

    def transform_sample(self, sample: Any) -> Tensor:
        image = as_pil_image(sample)
        if self.channel_count == 1:
            image = image.convert("L")
        if self.max_aspect_ratio and max(image.size) > self.max_aspect_ratio * min(image.size):
            image = ImageOps.expand(image.resize(self.size[::-1]), self.crop_margin)
        return self._resize_and_crop(image)

    def augment_sample(self, sample: Any, generator: random.Random) -> Tensor:
        """Resize slightly larger than ``size``, and crop at a random position."""
        enlarged = self._pre_random_crop_preprocessor.transform_sample(sample)
        height, width = self.size
        top = int(generator.random() * (enlarged.shape[1] - height + 1))
        left = int(generator.random() * (enlarged.shape[2] - width + 1))
        return enlarged[:, top : top + height, left : left + width]

    def augment_batch(self, batch: Batch, names: Sequence[str], is_certain: bool = False) -> Batch:
        return {"pixel_values": augment_pixels(batch["pixel_values"], names, is_certain)}

    def collate_batch(self, samples: Sequence[Tensor]) -> Batch:
        return {"pixel_values": default_collate(list(samples))}

    def convert_to_model_input(self, batch: Batch) -> Batch:
        pixels = batch["pixel_values"]
        if pixels.ndim == 4:  # `normalize_uint8_pixels` rejects any other shape
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        return {"pixel_values": self.normalize_uint8_pixels(pixels)}

    def normalize_uint8_pixels(self, pixels: Tensor) -> Tensor:
        """Convert (N, C, H, W) uint8 pixels to floats, with ``mean`` and ``std`` applied."""
        if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[1] != self.channel_count:
            raise ValueError(
                f"The model takes a uint8 batch of shape (N, {self.channel_count}, height, width), "
                f"and normalizes it itself; got {pixels.dtype} of shape {tuple(pixels.shape)}. "
                "Prepare it with `torch.stack([model.preprocessing(image) for image in images])`."
            )
        # The compiler's placeholder tensors must not be cached for real batches.
        get_constants = _create_mean_std_tensor if torch.compiler.is_compiling() else _get_constants
        mean, std = get_constants(tuple(self.mean), tuple(self.std), pixels.device)
        return pixels.float().sub_(mean).div_(std)

    def make_example_batch(self, batch_size: int) -> Batch:
        """Return smooth random images."""
        generator = torch.Generator("cpu").manual_seed(0)
        coarse = torch.rand(batch_size, self.channel_count, 6, 6, generator=generator, device="cpu")
        return {"pixel_values": (255 * interpolate(coarse, self.size, mode="bilinear")).byte()}

    def get_cache_key(self) -> Hashable:
        if self.crop_mode == "border":  # pads with the mean
            return self
        return replace(self, mean=(0.0,) * self.channel_count, std=(1.0,) * self.channel_count)

    def to_config(self) -> dict[str, Any]:
        return asdict(self)

    def to_timm_config(self) -> dict[str, Any]:
        return {
            "input_size": (self.channel_count, *self.size),
            "interpolation": self.interpolation,
            "mean": self.mean,
            "std": self.std,
            "crop_pct": self.crop_pct,
            "crop_mode": self.crop_mode,
        }

    @property
    def channel_count(self) -> int:
        return len(self.mean)

    @property
    def keeps_whole_frame(self) -> bool:
        return self.crop_mode == "squash" and self.crop_pct == 1

    @property
    def crop_margin(self) -> tuple[int, int]:
        """The pixels that the crop removes at the left and the top, at the aspect of ``size``."""
        top, left = (int(max(side / self.crop_pct - side, 0) / 2) for side in self.size)
        return left, top

    @cached_property
    def _resize_and_crop(self) -> Callable[[Image.Image], Tensor]:
        steps = create_transform(**self.to_timm_config(), normalize=False).transforms
        if self.floor_crop:
            floor_crop = partial(_crop_center_with_floor, size=self.size)
            steps = [floor_crop if type(step) is CenterCrop else step for step in steps]
        return Compose(steps)

    @cached_property
    def _pre_random_crop_preprocessor(self) -> ImagePreprocessor:
        height, width = (int(side / min(self.crop_pct, _TRAINING_CROP_PCT)) for side in self.size)
        return replace(self, size=(height, width), crop_pct=1.0)


def _create_mean_std_tensor(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> Tensor:
    return torch.tensor([mean, std], device=device)[..., None, None] * 255


_get_constants = lru_cache(maxsize=64)(_create_mean_std_tensor)  # a copy to a GPU synchronizes it


def _crop_center_with_floor(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    height, width = size
    top = int((image.height - height) / 2)
    left = int((image.width - width) / 2)
    return image.crop((left, top, left + width, top + height))
