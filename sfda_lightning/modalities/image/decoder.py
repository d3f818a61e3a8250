"""Decode any image to 8-bit RGB. Exports include this file, so it imports only NumPy and Pillow."""

import os
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image

_SATURATED_VALUE = 65535
_HOT_PIXEL_FRACTION = 1e-4
_MAX_CLIPPED_FRACTION = 0.01
_FAINT_GRAY_LEVEL = 200  # a foreground above this gray level is barely visible on white
_MIN_VISIBLE_FRACTION = 0.02  # of the foreground, which must be darker for a white background
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_REDUCED_RESOLUTION_FLAG = 1  # in TIFF's NewSubfileType tag


def read_image(path: str | os.PathLike, bit_depth: int | None = None) -> Image.Image:
    """Read a file as RGB. ``bit_depth`` is the number of bits that 16-bit training images used."""
    with Image.open(path) as image:
        return decode_image_file(image, bit_depth)


def decode_image_file(image: Any, bit_depth: int | None) -> Image.Image:
    """Like ``read_image``, for a file that ``Image.open`` has opened and not yet loaded."""
    if image.format == "TIFF":
        _check_single_page(image)
    if bit_depth != 16 and is_16_bit_color(image):
        rgb = Image.fromarray(scale_to_uint8(read_16_bit_color(image.filename), bit_depth))
        image.paste(Image.merge(image.mode, [*rgb.split(), *image.split()[3:]]))
    return convert_to_rgb(image, bit_depth)


def convert_to_rgb(image: Any, bit_depth: int | None = None) -> Image.Image:
    """Return a copy with its EXIF orientation applied, 8-bit pixels and no transparency."""
    if image.format == "TIFF":
        check_bands(image, image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1))
    image = _apply_exif_orientation(image)
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(image)
        is_transparent = pixels == image.info.get("transparency")
        scaled = np.where(is_transparent, 255, scale_to_uint8(pixels, bit_depth))
        image = Image.fromarray(scaled.astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = Image.new("RGBA", image.size, _select_background_color(image))
        image = Image.alpha_composite(background, image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_single_page(image: Any) -> None:
    for index in range(1, image.n_frames):
        image.seek(index)
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_RESOLUTION_FLAG:
            raise ValueError(
                f"a TIFF with {image.n_frames} pages; save each page as a file, or merge up to "
                "three as RGB"
            )
    image.seek(0)


def check_bands(image: Image.Image, stored_band_count: int) -> None:
    """Reject a band of data, such as infrared, that Pillow drops or takes for transparency."""
    has_extra_band = stored_band_count > len(image.getbands())
    if image.mode in ("LA", "RGBA"):
        # TIFF writers declare any fourth band as alpha, and an array declares nothing.
        transparent_count, *partial_counts, opaque_count = image.getchannel("A").histogram()
        is_alpha = opaque_count > 0 and transparent_count + opaque_count > sum(partial_counts)
        has_extra_band |= not is_alpha
    if has_extra_band:
        raise ValueError(
            f"{stored_band_count} bands, but a model takes gray or RGB; select one or three "
            "bands, or save it as PNG if the last band is transparency"
        )


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Unlike ``ImageOps.exif_transpose``, do not rewrite the EXIF block, which may be malformed."""
    image.load()  # applies and removes a TIFF's orientation
    method = None
    with suppress(Exception):  # Pillow's parser raises many exception types
        method = _TRANSPOSE_BY_ORIENTATION.get(image.getexif()[ExifTags.Base.Orientation])
    if method is None:
        return image.copy()
    transposed = image.transpose(method)
    # EXIF and XMP are dropped, so that a second conversion does not rotate again.
    transposed.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
    return transposed


def _select_background_color(image: Image.Image) -> str:
    """Return white, unless nearly all of the foreground would be invisible on it."""
    histogram = image.convert("L").histogram(mask=image.getchannel("A"))
    visible_count = sum(histogram[:_FAINT_GRAY_LEVEL])
    return "black" if visible_count < _MIN_VISIBLE_FRACTION * sum(histogram) else "white"


def is_16_bit_color(image: Any) -> bool:
    return (
        image.mode in ("RGB", "RGBA")
        and image.format in ("PNG", "TIFF")
        # Pillow divides premultiplied color, "RGBa", by alpha, so its bytes cannot be joined.
        and any(";16" in str(tile[3]) and "RGBa" not in str(tile[3]) for tile in image.tile)
    )


def read_16_bit_color(path: str | os.PathLike) -> np.ndarray:
    """Decode twice: Pillow keeps the high bytes, or the low ones if the byte order is swapped."""
    swapped_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    low_channels = [0, 1, 2]
    with Image.open(path) as high, Image.open(path) as low:
        for index, tile in enumerate(low.tile):
            arguments: Any = tile.args
            raw_mode, *options = arguments if isinstance(arguments, tuple) else [arguments]
            raw_mode = raw_mode[:-1] + swapped_order[raw_mode[-1]]
            if raw_mode == "LA;16L":  # not in Pillow; as "RGBA", the low gray byte is green
                raw_mode, low_channels = "RGBA", [1, 1, 1]
            low.tile[index] = tile._replace(args=(raw_mode, *options) if options else raw_mode)
        return np.asarray(high)[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., low_channels]


def count_used_bits(pixels: np.ndarray, ignored_fraction: float = _HOT_PIXEL_FRACTION) -> int:
    """Return the bits, at least 8, of all but the saturated and the brightest few pixels."""
    unsaturated = np.where(pixels.astype(np.int32) == _SATURATED_VALUE, 0, pixels)
    peak = np.quantile(unsaturated, 1 - ignored_fraction, method="higher")
    return max(8, int(peak).bit_length())


def _is_too_bright(pixels: np.ndarray, bit_depth: int) -> bool:
    """Whether ``bit_depth`` would clip most pixels, or some of them by more than one bit."""
    if int(pixels.max()).bit_length() <= bit_depth:  # skips the slower tests for most images
        return False
    is_mostly_clipped = count_used_bits(pixels, 0.5) > bit_depth
    return is_mostly_clipped or count_used_bits(pixels, _MAX_CLIPPED_FRACTION) > bit_depth + 1


def scale_to_uint8(pixels: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Scale floats from [0, 1], and integers from ``bit_depth`` bits.

    An image is scaled from the bits that it uses if ``bit_depth`` is None or too low for it.
    """
    is_float = pixels.dtype.kind == "f"
    max_value = 1.001 if is_float else _SATURATED_VALUE
    if not ((pixels >= 0) & (pixels <= max_value)).all():
        raise ValueError(
            "pixel values must be from 0 to 1 (floats) or 0 to 65535 (integers), got "
            f"{pixels.min():.3g} to {pixels.max():.3g}; remove any normalization, since each "
            "model applies its own"
        )
    if is_float:
        return (pixels * 255).round().astype(np.uint8)
    if pixels.itemsize == 1:
        return pixels.astype(np.uint8)
    if bit_depth is None or _is_too_bright(pixels, bit_depth):
        bit_depth = count_used_bits(pixels)
    return np.minimum(pixels >> (bit_depth - 8), 255).astype(np.uint8)
