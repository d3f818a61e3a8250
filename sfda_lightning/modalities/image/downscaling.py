"""Fast paths from a large photograph to the size that a preprocessor needs."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from sfda_lightning.data.modality import Fingerprint, Preprocessor
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor

_BASE_SIDE = 768  # enough for 224-pixel models, which then share one decoding with the digest
_FINGERPRINT_SIDES = {"digest": _BASE_SIDE, "signature": 128}
_OVERSAMPLING = 3  # so that the model's resampling filter dominates the decoder's
_MIN_PIXEL_COUNT = 2**18  # on smaller images, Pillow is as fast as torch


def get_min_jpeg_decode_size(consumer: Preprocessor | Fingerprint) -> int | None:
    """Return the side to which a JPEG may be reduced. A user's transform gets every pixel."""
    if isinstance(consumer, str):
        return _FINGERPRINT_SIDES[consumer]
    if not isinstance(consumer, ImagePreprocessor):
        return None
    required_side = _OVERSAMPLING * int(max(consumer.size) / consumer.crop_pct)
    # The decoder reduces by powers of two, so models of similar size share a decoding.
    return _BASE_SIDE * 2 ** max(0, math.ceil(math.log2(required_side / _BASE_SIDE)))


def downscale_image_per_preprocessor(
    image: Any, consumers: Iterable[Preprocessor | Fingerprint]
) -> Iterator[Any]:
    """Yield the image for each consumer, where possible already at the size before its crop.

    torch vectorizes Pillow's filters. Rarely, a pixel differs by one gray level.
    """
    pixels = None
    for consumer in consumers:
        if not isinstance(consumer, ImagePreprocessor) or not _can_downscale_with_torch(
            image, consumer
        ):
            yield image
            continue
        if pixels is None:
            pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
        size = _get_size_before_crop(image, consumer)
        resized = interpolate(pixels, size, mode=consumer.interpolation, antialias=True)
        yield Image.fromarray(resized[0].permute(1, 2, 0).numpy())


def _can_downscale_with_torch(image: Any, preprocessor: ImagePreprocessor) -> bool:
    if not isinstance(image, Image.Image) or image.mode != "RGB":
        return False
    height, width = (int(side / preprocessor.crop_pct) for side in preprocessor.size)
    is_square_crop = preprocessor.crop_mode == "center" and height == width
    return (
        (is_square_crop or preprocessor.crop_mode == "squash")
        and image.width * image.height >= _MIN_PIXEL_COUNT
        and preprocessor.max_aspect_ratio is None
        and preprocessor.interpolation in ("bilinear", "bicubic")
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )


def _get_size_before_crop(image: Image.Image, preprocessor: ImagePreprocessor) -> tuple[int, int]:
    height, width = (int(side / preprocessor.crop_pct) for side in preprocessor.size)
    if preprocessor.crop_mode == "squash":
        return height, width
    shorter_side = min(image.size)
    return height * image.height // shorter_side, width * image.width // shorter_side
