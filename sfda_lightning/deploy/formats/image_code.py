"""Export the decoder that ``predict`` runs, and generate the usage code that calls it."""

import inspect
from pathlib import Path

from sfda_lightning.backbones.vision.timm_backbone import TimmBackbone
from sfda_lightning.deploy.formats.common import require_image_preprocessor
from sfda_lightning.finetune import FineTuner
from sfda_lightning.modalities.image import decoder

_READ_CODE = """\
read_image = runpy.run_path(DIRECTORY + "/read_image.py")["read_image"]
image = read_image(PATH, bit_depth={bit_depth})
"""
_SQUASH_CODE = """\
if max(image.size) > {ratio} * min(image.size):  # a long image is not cropped
    image = ImageOps.expand(image.resize({size}), {margin})
"""
_RESIZE_CODE = """\
pixels = np.atleast_3d(image.resize({size}, Image.Resampling.{interpolation})) / 255
pixels = ((pixels - {mean}) / {std}).transpose(2, 0, 1)
"""
_TIMM_CROP_CODE = "pixels = transform(image)\n"
_TRANSFORMERS_CROP_CODE = (
    'pixels = AutoImageProcessor.from_pretrained(DIRECTORY)(image)["pixel_values"][0]\n'
)
ONNX_CODE = """
import numpy as np
import onnxruntime

{pixels}session = onnxruntime.InferenceSession(DIRECTORY + "/model.onnx")
onnx_outputs = session.run(None, {{"pixel_values": np.asarray(pixels, np.float32)[None]}})[0][0]
"""


def write(module: FineTuner, usage: str, directory: Path) -> str:
    """Write ``read_image.py``, and return ``usage`` with code in place of ``OPEN_IMAGE``."""
    (directory / "read_image.py").write_text(inspect.getsource(decoder), encoding="utf-8")
    preprocessor = require_image_preprocessor(module)
    code = _READ_CODE.format(**module.metadata.modality.get_decoding_settings())
    if preprocessor.channel_count == 1:
        code += 'image = image.convert("L")\n'
    if ratio := preprocessor.max_aspect_ratio:
        size = preprocessor.size[::-1]  # Pillow takes (width, height)
        code += _SQUASH_CODE.format(ratio=ratio, size=size, margin=preprocessor.crop_margin)
    return "import runpy\n" + usage.replace("OPEN_IMAGE\n", code)


def generate_onnx_usage(module: FineTuner) -> str:
    """Return lines that follow the library's usage code. Only a crop needs that library."""
    preprocessor = require_image_preprocessor(module)
    if preprocessor.keeps_whole_frame:
        pixels = _RESIZE_CODE.format(
            size=preprocessor.size[::-1],
            interpolation=preprocessor.interpolation.upper(),
            mean=preprocessor.mean,
            std=preprocessor.std,
        )
    elif isinstance(module.backbone, TimmBackbone):
        pixels = _TIMM_CROP_CODE
    else:
        pixels = _TRANSFORMERS_CROP_CODE
    return ONNX_CODE.format(pixels=pixels)
