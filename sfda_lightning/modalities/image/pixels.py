"""Convert files, arrays and tensors to RGB images, or report why they are unreadable."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image, to_tensor

from sfda_lightning.data.files import has_image_suffix
from sfda_lightning.data.modality import UnreadableSampleError
from sfda_lightning.modalities.image import decoder

UNKNOWN_FORMAT_REASON = "not an image in a format that Pillow reads"
# Pillow also recognizes these, which are documents, videos or arrays.
_NON_IMAGE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
MAX_PIXEL_COUNT = 80_000_000
MAX_ASPECT_RATIO = 100
_IS_REDUCED_KEY = "sfda_reduced"  # a key of Pillow's `info`


def is_image_file(path: Path) -> bool:
    """Check the suffix first, and the file's content if that is not an image suffix."""
    if has_image_suffix(path.name):
        return True
    if not path.is_file():
        return False
    try:
        with Image.open(path) as image:
            return image.format not in _NON_IMAGE_FORMATS
    except Exception:  # Pillow's parsers raise many exception types
        return False


def open_image(
    path: Path, bit_depth: int | None = None, min_side: int | None = None
) -> Image.Image:
    """Read a file as RGB, or raise ``UnreadableSampleError`` with the reason.

    With ``min_side``, a JPEG is decoded at the smallest scale of 1/2, 1/4 and 1/8 that keeps both
    sides at least that long.
    """
    with _report_errors_as_unreadable(), Image.open(path) as image:
        full_size = image.size
        _check_image_size_limits(*full_size)
        if min_side:
            image.draft(None, (min_side, min_side))
        is_reduced = image.size != full_size
        decoded = decoder.decode_image_file(image, bit_depth)
    decoded.info[_IS_REDUCED_KEY] = is_reduced
    return decoded


@contextmanager
def _report_errors_as_unreadable() -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError as error:
        raise UnreadableSampleError(UNKNOWN_FORMAT_REASON) from error
    except Exception as error:  # Pillow's decoders raise many exception types
        raise UnreadableSampleError(getattr(error, "strerror", None) or str(error)) from error


def was_decoded_at_reduced_size(image: Any) -> bool:
    """Whether ``open_image`` decoded this image at less than its full size."""
    return isinstance(image, Image.Image) and image.info.get(_IS_REDUCED_KEY, False)


def _check_image_size_limits(width: int, height: int) -> None:
    is_too_elongated = max(width, height) > MAX_ASPECT_RATIO * min(width, height)
    if width * height > MAX_PIXEL_COUNT or is_too_elongated:
        raise UnreadableSampleError(
            f"{width} × {height} pixels is over the limit of {MAX_PIXEL_COUNT // 10**6} megapixels "
            f"or an aspect ratio of {MAX_ASPECT_RATIO}:1; downscale or tile it"
        )


class _ArrayWithBitDepth(np.ndarray):
    bit_depth: int | None = None


def scale_or_tag_image_bit_depth(image: Any, bit_depth: int | None) -> Any:
    """Scale a PIL image. An array is only tagged, since a user's transform needs raw values."""
    if isinstance(image, Image.Image):
        with _report_errors_as_unreadable():
            return decoder.convert_to_rgb(image, bit_depth)
    if bit_depth is None or read_high_depth_pixels(image) is None:
        return image
    is_tensor = isinstance(image, torch.Tensor)
    view: Any = image.detach() if is_tensor else image.view(_ArrayWithBitDepth)
    view.bit_depth = bit_depth
    return view


def read_high_depth_pixels(image: Any) -> np.ndarray | None:
    """Return the pixels of a file, image or array if they are integers of more than 8 bits."""
    if isinstance(image, str | Path):
        with Image.open(image) as opened:
            _check_image_size_limits(*opened.size)
            if decoder.is_16_bit_color(opened):
                return decoder.read_16_bit_color(image)
            return read_high_depth_pixels(opened)
    if isinstance(image, Image.Image):
        return np.asarray(image) if image.mode.startswith("I") else None
    if isinstance(image, torch.Tensor):
        image = None if image.is_floating_point() else image.numpy(force=True)
    is_integer_array = isinstance(image, np.ndarray) and image.dtype.kind in "iu"
    return image if is_integer_array and image.itemsize > 1 and image.ndim > 1 else None


def as_pil_image(image: Any) -> Image.Image:
    """Convert a dataset's array or tensor to an RGB PIL image. A PIL image passes unchanged."""
    if isinstance(image, Image.Image):
        return image
    bit_depth = getattr(image, "bit_depth", None)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    pixels = np.asarray(image)
    if pixels.ndim == 3 and len(pixels) in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    with _report_errors_as_unreadable():
        converted = to_pil_image(decoder.scale_to_uint8(pixels, bit_depth))
        decoder.check_bands(converted, len(converted.getbands()))
    return decoder.convert_to_rgb(converted)


def as_float_tensor(image: Any) -> torch.Tensor:
    """Scale PIL images and integer arrays to floats from 0 to 1. Floats pass unchanged."""
    if not isinstance(image, Image.Image):
        pixels = torch.as_tensor(image)
        if pixels.is_floating_point():
            return pixels
    return to_tensor(as_pil_image(image))
