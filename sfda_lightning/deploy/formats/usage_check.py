"""Run an export's usage code on an image file, and compare each step with the model."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from sfda_lightning.deploy.formats.common import (
    build_mismatch_error,
    check_outputs_match_model,
    require_image_preprocessor,
)
from sfda_lightning.finetune import FineTuner

_PIXEL_TOLERANCE = 2.0  # mean absolute error in gray levels, since libraries round differently
_NAME = "The exported usage code"


def check_usage_code(
    module: FineTuner, labels: tuple[str, ...], usage: str, directory: Path
) -> None:
    """Raise unless ``usage`` sets the model's ``pixel_values``, and prints its outputs by label."""
    preprocessor = require_image_preprocessor(module)
    height, width = preprocessor.size
    image = to_pil_image(preprocessor.make_example_batch(1)["pixel_values"][0])
    image = image.resize((3 * width, 2 * height))  # so that the resize and the crop matter
    variables, printed = _run_usage_code(usage, directory, image)
    if list(printed) != list(dict.fromkeys(labels)):
        raise build_mismatch_error(_NAME, "labels")
    # The model gets the same pixels, so that rounding in the resize does not widen the tolerance.
    if "outputs" in variables:
        pixel_values = variables["pixel_values"]
        _check_pixels(module, image, pixel_values)
        check_outputs_match_model(module, pixel_values, variables["outputs"][None], _NAME)
    if "onnx_outputs" in variables:
        pixel_values = torch.as_tensor(variables["pixels"]).float()[None]
        _check_pixels(module, image, pixel_values)
        outputs = torch.as_tensor(variables["onnx_outputs"])[None]
        check_outputs_match_model(module, pixel_values, outputs, _NAME)


def _run_usage_code(
    usage: str, directory: Path, image: Image.Image
) -> tuple[dict[str, Any], dict[str, float]]:
    """Return the code's variables, and the outputs that it prints."""
    image_path = directory / "example.png"
    image.save(image_path)
    printed: dict[str, float] = {}
    variables = {"DIRECTORY": str(directory), "PATH": str(image_path), "print": printed.update}
    try:
        exec(usage, variables)
    except Exception as error:
        raise build_mismatch_error(_NAME, f"outputs ({type(error).__name__}: {error})") from error
    image_path.unlink()
    return variables, printed


def _check_pixels(module: FineTuner, image: Image.Image, actual: Tensor) -> None:
    preprocessor = require_image_preprocessor(module)
    expected = preprocessor.normalize_uint8_pixels(preprocessor(image)[None])
    if actual.shape != expected.shape:
        raise build_mismatch_error(_NAME, "input size")
    gray_levels = (actual - expected) * 255 * torch.tensor(preprocessor.std)[:, None, None]
    if not gray_levels.abs().mean() < _PIXEL_TOLERANCE:
        raise build_mismatch_error(_NAME, "preprocessing")
