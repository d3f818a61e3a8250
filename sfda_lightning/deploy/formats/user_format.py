"""Export a user's module as ONNX, the only format that holds its code too."""

import copy
from pathlib import Path
from typing import Any

import torch

from sfda_lightning.backbones.vision.default_transform import DefaultTransform
from sfda_lightning.deploy.formats import image_code, onnx_format
from sfda_lightning.deploy.formats.usage_check import check_usage_code
from sfda_lightning.extraction.forward import ForwardPass
from sfda_lightning.finetune import FineTuner
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor

_IMAGE_CODE = "import json\nfrom PIL import Image\n\nOPEN_IMAGE\n"
_SAMPLE_CODE = "pixels = SAMPLE  # one sample after the model's transform\n"
_PRINT_CODE = """\
labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
print(dict(zip(labels, onnx_outputs.tolist())))
"""


def expose_default_preprocessor(module: FineTuner) -> None:
    """Replace a default transform with the equivalent ``ImagePreprocessor``, if there is one."""
    backbone = module.backbone
    transform = backbone.transform
    if not isinstance(transform, DefaultTransform):
        return
    preprocessor = transform.preprocessor
    is_rgb = transform.channel_order in (None, list(range(preprocessor.channel_count)))
    if is_rgb and backbone.input_shape in (None, (preprocessor.channel_count, *preprocessor.size)):
        module.backbone = copy.copy(backbone)  # the user's model shares it
        module.backbone.transform = preprocessor


def write(module: FineTuner, metadata: dict[str, Any], directory: Path) -> str:
    """Write ``model.onnx``, and return code that runs it."""
    preprocessor = module.preprocessing
    with ForwardPass(module.backbone, torch.device("cpu")).enter_hooked_inference_mode():
        onnx_format.write(module, metadata, directory / "model.onnx")
        if not (isinstance(preprocessor, ImagePreprocessor) and preprocessor.keeps_whole_frame):
            return "import json" + image_code.ONNX_CODE.format(pixels=_SAMPLE_CODE) + _PRINT_CODE
        usage = image_code.write(module, _IMAGE_CODE, directory)
        usage += image_code.generate_onnx_usage(module) + _PRINT_CODE
        check_usage_code(module, metadata["labels"], usage, directory)
    return usage
