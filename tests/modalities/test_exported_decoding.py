"""``predict`` decodes each file independently of the others, and exported code agrees with it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sfda_lightning.deploy import export, predict
from sfda_lightning.finetune import FineTuner
from sfda_lightning.modalities.image.modality import ImageModality
from tests.backbones.helpers import save_transformers_model
from tests.helpers import make_tinted_image
from tests.modalities.image_files import make_mistyped_exif, save_16_bit_png


@pytest.fixture
def paths():
    """Write a file of each pixel type."""
    Path("images").mkdir()
    image = make_tinted_image(1, 0, size=(71, 50))
    gray = np.asarray(image.convert("L")).astype(np.uint16)
    image.save("images/mistyped_exif.jpg", exif=make_mistyped_exif(6))
    image.convert("CMYK").save("images/cmyk.tif")
    image.quantize().save("images/palette.png", transparency=0)
    Image.fromarray(gray.astype(np.float32) / 255).save("images/float.tif")
    Image.fromarray(gray.astype(np.int32) * 16).save("images/int32.tif")
    Image.fromarray((gray * 16).astype(">u2")).save("images/big_endian.tif")
    save_16_bit_png(gray * 2, "images/dark.png")
    save_16_bit_png(gray * 257, "images/full_range.png")
    save_16_bit_png(np.asarray(image).astype(np.uint16) * 16, "images/12_bit_color.png")
    return sorted(Path("images").iterdir())


def create_regressor(model_name, bit_depth, crop=None):
    torch.manual_seed(0)
    module = FineTuner(model_name, 1, 32, task="regression", crop=crop)
    torch.nn.init.normal_(module.head.weight)
    module.update_training_metadata(modality=ImageModality(bit_depth))
    return module


def predict_values(module, paths):
    return np.array([row["predicted_0"] for row in predict(module, paths, accelerator="cpu").rows])


@pytest.mark.parametrize("bit_depth", [None, 12])
def test_prediction_is_independent_of_other_files(tiny_models, paths, bit_depth):
    module = create_regressor(tiny_models[1], bit_depth)
    dark, full_range = predict_values(module, ["images/dark.png", "images/full_range.png"])
    assert predict_values(module, "images/dark.png") == pytest.approx([dark], abs=1e-5)
    # Only the training scale tells a dark image from a bright one with fewer bits.
    assert (dark == pytest.approx(full_range, abs=1e-5)) == (bit_depth is None)


@pytest.mark.parametrize(
    ("library", "bit_depth", "crop"),
    [("timm", 12, None), ("timm", None, "model"), ("transformers", None, None)],
)
def test_usage_code_matches_predict(tiny_models, paths, library, bit_depth, crop):
    if library == "transformers":
        save_transformers_model("ResNet")
    module = create_regressor(tiny_models[1] if library == "timm" else "model", bit_depth, crop)
    onnx = bit_depth is not None  # once, since it is slow
    usage = export(module, "out", onnx=onnx).usage
    expected = predict_values(module, paths)
    # transformers' resizing differs from Pillow's by one gray level at some pixels.
    tolerance = (0.001 if library == "timm" else 0.02) * np.ptp(expected)
    for path, value in zip(paths, expected, strict=True):
        namespace = {"PATH": path}
        exec(usage, namespace)
        for name in ["outputs", "onnx_outputs"][: 1 + onnx]:
            assert namespace[name].item() == pytest.approx(value, abs=tolerance), path
