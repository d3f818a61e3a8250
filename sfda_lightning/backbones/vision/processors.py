"""Convert a transformers image processor to an ``ImagePreprocessor`` by measuring its output.

Its settings are unreliable: LeViT's resizes to 8/7 of the declared size, and EfficientNet's
divides by ``image_std`` twice. Unlike the processor, an ``ImagePreprocessor`` can be resized,
augmented, shared between models and stored in a checkpoint.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor

# Keyed by the values of `PIL.Image.Resampling`.
INTERPOLATIONS = dict(enumerate(("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")))
# Libraries round ties differently. With a prime side, no resized pixel lies halfway between two
# source pixels, and at an aspect ratio of 2 the resized long side is an integer.
_PROBE_SHORT_SIDE = 479
_PROBE_LONG_SIDE = 2 * _PROBE_SHORT_SIDE
_TOLERANCE = 1.0  # mean absolute error in gray levels, since libraries round differently

_ImageTransform = Callable[[Image.Image], Tensor]


class UnsupportedProcessorError(ValueError):
    """No ``ImagePreprocessor`` reproduces the processor's output."""


def infer_equivalent_preprocessor(
    processor: Any, channel_count: int, default_side: int
) -> tuple[ImagePreprocessor, list[int]]:
    """Return the equivalent preprocessor, and the RGB index of each of the model's channels.

    A processor that preserves the aspect ratio is matched on square images, since a batch needs one
    shape. If it does not resize either, they are ``default_side`` pixels wide.
    """
    mode = "L" if channel_count == 1 else "RGB"
    process = partial(_run_image_processor, processor)
    height, width = process(Image.new(mode, (default_side, default_side))).shape[1:]
    sizes = [(_PROBE_LONG_SIDE, _PROBE_SHORT_SIDE), (_PROBE_SHORT_SIDE, _PROBE_LONG_SIDE)]
    if any(process(Image.new(mode, size)).shape[1:] != (height, width) for size in sizes):
        sizes = [(default_side, default_side)]
    mean, std, channel_order = _infer_mean_std_and_channel_order(process, mode, sizes[0])

    def process_and_denormalize(image: Image.Image) -> Tensor:
        values = process(image.convert(mode))[np.argsort(channel_order).tolist()]
        return 255 * (values * torch.tensor(std)[:, None, None] + torch.tensor(mean)[:, None, None])

    resized_height = _infer_height_before_crop(process_and_denormalize, sizes[0])
    noise = np.random.default_rng(0).integers(48, 208, (height // 2, width // 2, 3), np.uint8)
    probes = [Image.fromarray(noise).resize(size).convert(mode) for size in sizes]
    expected_outputs = [process_and_denormalize(probe) for probe in probes]
    # The declared interpolation is tried first, since several may match the probes.
    declared_interpolation = _get_declared_interpolation(processor.to_dict())
    for interpolation, floor_crop, height_offset, crop_mode in product(
        dict.fromkeys([declared_interpolation, *INTERPOLATIONS.values()]),
        (True, False),
        (0, -1, 1),
        ("center", "squash"),
    ):
        crop_pct = _compute_crop_pct(height, resized_height + height_offset)
        candidate = ImagePreprocessor(
            (height, width), crop_pct, crop_mode, interpolation, mean, std, floor_crop
        )
        if all(
            (candidate(probe) - expected).abs().mean() < _TOLERANCE
            for probe, expected in zip(probes, expected_outputs, strict=True)
        ):
            return candidate, channel_order
    raise _build_unsupported_processor_error(processor)


def read_declared_preprocessing(settings: dict[str, Any]) -> ImagePreprocessor:
    """Return the preprocessor that ``settings`` declare, which may differ from the measured one."""
    output_size = dict(settings["size"])
    shortest_edge = output_size.get("shortest_edge")
    resized_height = shortest_edge or output_size["height"]
    crop_pct = 1.0
    if settings.get("do_center_crop"):
        output_size = dict(settings["crop_size"])
        crop_pct = output_size["height"] / resized_height
    keeps_aspect_ratio = bool(shortest_edge)
    if shortest_edge and settings.get("crop_pct"):
        keeps_aspect_ratio = shortest_edge < 384
        crop_pct = settings["crop_pct"] if keeps_aspect_ratio else 1.0
    is_normalized = settings.get("do_normalize", True)
    return ImagePreprocessor(
        (output_size.get("height") or resized_height, output_size.get("width") or resized_height),
        crop_pct,
        "center" if keeps_aspect_ratio else "squash",
        _get_declared_interpolation(settings),
        tuple(settings["image_mean"]) if is_normalized else (0.0,) * 3,
        tuple(settings["image_std"]) if is_normalized else (1.0,) * 3,
        floor_crop=True,
    )


def _get_declared_interpolation(settings: dict[str, Any]) -> str:
    return INTERPOLATIONS.get(settings.get("resample", 3), "bicubic")


def _run_image_processor(processor: Any, image: Image.Image) -> Tensor:
    """Return the processor's output with shape (channels, height, width)."""
    inputs = processor(image, return_tensors="pt")
    pixels = inputs.get("pixel_values")
    if "spatial_shapes" in inputs:  # a padded sequence of patches, as in SigLIP 2
        row_count, column_count = inputs["spatial_shapes"][0].tolist()
        side = processor.patch_size
        patches = pixels[0, : row_count * column_count]
        grid = patches.reshape(row_count, column_count, side, side, -1).permute(4, 0, 2, 1, 3)
        return grid.reshape(-1, row_count * side, column_count * side).float()
    if pixels is None or pixels.shape[:-2] != (1, len(image.getbands())):
        raise _build_unsupported_processor_error(processor)
    return pixels[0].float()


def _infer_mean_std_and_channel_order(
    process: _ImageTransform, mode: str, size: tuple[int, int]
) -> tuple[tuple[float, ...], tuple[float, ...], list[int]]:
    """Return the mean and std in RGB order, and the channel order, from solid-color images."""

    def preprocess_solid_color_image(color: str) -> Tensor:
        pixels = process(Image.new(mode, size, color)).double()
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]

    def round_in_rgb_order(values: Tensor) -> tuple[float, ...]:
        # Six digits remove float32 rounding error, so that 0.485 is stored as 0.485.
        rgb_values = values[np.argsort(channel_order)].tolist()
        return tuple(float(f"{value + 0.0:.6g}") for value in rgb_values)

    black = preprocess_solid_color_image("black")
    channel_order = [0]
    if mode == "RGB":
        responses = [
            preprocess_solid_color_image(color) - black for color in ("red", "lime", "blue")
        ]
        channel_order = torch.stack(responses).abs().argmax(0).tolist()
    std = 1 / (preprocess_solid_color_image("white") - black)
    return round_in_rgb_order(-black * std), round_in_rgb_order(std), channel_order


def _infer_height_before_crop(process: _ImageTransform, size: tuple[int, int]) -> int:
    """Return the height before cropping, from the slope of a vertical black-to-white gradient."""
    width, height = size
    gradient = ((np.arange(height) + 0.5) * 255 / height).round().astype(np.uint8)
    pixels = process(Image.fromarray(np.repeat(gradient[:, None], width, 1)))
    rows = np.arange(pixels.shape[1] // 4, pixels.shape[1] * 3 // 4)  # excludes any padding
    slope = np.polyfit(rows, pixels[0, rows, pixels.shape[2] // 2].numpy(), 1)[0]
    # Resizing cannot give a slope outside this range; the caller then finds no match.
    return round(255 / slope) if 0.02 < slope < 64 else pixels.shape[1]


def _compute_crop_pct(crop_side: int, resized_side: int) -> float:
    """Return the ratio for which timm's ``floor(crop_side / ratio)`` equals ``resized_side``."""
    ratio = crop_side / resized_side
    return ratio if math.floor(crop_side / ratio) == resized_side else math.nextafter(ratio, 0)


def _build_unsupported_processor_error(processor: Any) -> UnsupportedProcessorError:
    return UnsupportedProcessorError(
        f"{type(processor).__name__} does more than resize, crop and normalize an image, so its "
        "model cannot be loaded by name. To rank it, pass `(module, transform)` to `triage`, with "
        "a transform that calls the processor."
    )
