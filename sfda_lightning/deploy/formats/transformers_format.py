"""Export a directory for ``AutoModelForImageClassification`` and ``AutoImageProcessor``."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import pad

from sfda_lightning.backbones.vision.processors import INTERPOLATIONS
from sfda_lightning.deploy.formats.common import (
    check_outputs_match_model,
    fold_target_scaling_into_head,
    make_normalized_example_images,
    require_image_preprocessor,
)
from sfda_lightning.finetune import FineTuner
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor

_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_USAGE = """\
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

OPEN_IMAGE
model = AutoModelForImageClassification.from_pretrained(DIRECTORY)
processor = AutoImageProcessor.from_pretrained(DIRECTORY)
pixel_values = processor(image, return_tensors="pt")["pixel_values"]
outputs = model(pixel_values).logits[0]
print({model.config.id2label[index]: value for index, value in enumerate(outputs.tolist())})
"""
_USAGE_WITH_SEPARATE_HEAD = """\
from PIL import Image, ImageOps
from safetensors.torch import load_file
from transformers import AutoImageProcessor, AutoModel

OPEN_IMAGE
model = AutoModel.from_pretrained(DIRECTORY)
head = load_file(DIRECTORY + "/head.safetensors")
inputs = AutoImageProcessor.from_pretrained(DIRECTORY)(image, return_tensors="pt")
pixel_values = inputs["pixel_values"]
{patches}outputs = head["weight"] @ model(**inputs{arguments}).{features} + head["bias"]
print({{model.config.id2label[index]: value for index, value in enumerate(outputs.tolist())}})
"""
_PATCHIFY_CODE = """\
patches = pixel_values.unfold(2, {size}, {size}).unfold(3, {size}, {size})
inputs["pixel_values"] = patches.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
inputs["{mask}"] = patches.new_ones(inputs["pixel_values"].shape[:2]).int()
inputs["spatial_shapes"] = patches.new_tensor([patches.shape[2:4]]).long()
"""


def write(module: FineTuner, labels: tuple[str, ...], directory: Path) -> str:
    """Write the directory, and return code that loads it."""
    source: Any = module.backbone.module
    source.config.id2label = dict(enumerate(labels))
    source.config.label2id = {label: index for index, label in enumerate(labels)}
    preprocessor = require_image_preprocessor(module)
    if hasattr(source.config, "pretrained_cfg"):  # a wrapped timm model reads these keys instead
        source.config.num_classes = len(labels)
        source.config.label_names = list(labels)
        source.config.pretrained_cfg |= preprocessor.to_timm_config()
    _build_image_processor(preprocessor).save_pretrained(directory)
    if module.backbone.patch_mask_name:
        return _export_backbone_and_head_separately(module, directory)
    try:
        model = _convert_to_transformers_classifier(module)
    except (ValueError, RuntimeError):
        # Some classifiers, such as CLIP's, do not read the features that were trained.
        return _export_backbone_and_head_separately(module, directory)
    model.save_pretrained(directory)
    return _USAGE


def _convert_to_transformers_classifier(module: FineTuner) -> Any:
    from transformers import AutoModelForImageClassification

    source: Any = module.backbone.module
    weights = source.state_dict()
    config = copy.deepcopy(source.config)
    config.problem_type = _PROBLEM_TYPES[module.task]
    embeddings = getattr(source, "embeddings", None)
    if (
        module.backbone.forward_kwargs
        and getattr(embeddings, "position_embeddings", None) is not None
    ):
        # Stored at the trained size, so that the caller can omit `interpolate_pos_encoding`.
        size = require_image_preprocessor(module).size
        output = source(torch.zeros(1, config.num_channels, *size), interpolate_pos_encoding=True)
        resized = source.embeddings.interpolate_pos_encoding(output.last_hidden_state, *size)
        weights["embeddings.position_embeddings"] = resized
        config.image_size = size[0] if size[0] == size[1] else size

    model = AutoModelForImageClassification.from_config(config).float().eval()
    model.base_model.load_state_dict(weights, strict=False)
    weight, bias = fold_target_scaling_into_head(module)
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    # DINOv2's classifier reads the class token concatenated with the mean patch token.
    head.weight.copy_(pad(weight, (0, head.in_features - weight.shape[1])))
    head.bias.copy_(bias)
    images = make_normalized_example_images(module, 3)
    check_outputs_match_model(module, images, model(images).logits, "transformers' classifier")
    return model


def _export_backbone_and_head_separately(module: FineTuner, directory: Path) -> str:
    backbone: Any = module.backbone
    weight, bias = fold_target_scaling_into_head(module)
    backbone.module.save_pretrained(directory)
    save_file({"weight": weight, "bias": bias}, directory / "head.safetensors")
    arguments = "".join(f", {name}={value}" for name, value in backbone.forward_kwargs.items())
    pixel_values = make_normalized_example_images(module, 1)
    inputs = backbone.build_model_input_tensors(pixel_values)
    output = backbone.module(**inputs, **backbone.forward_kwargs)
    if backbone.uses_class_token:
        features = "last_hidden_state[0, 0]"
    elif output.get("pooler_output") is not None:
        features = "pooler_output[0].flatten()"
    elif output.last_hidden_state.ndim == 3:
        features = "last_hidden_state[0].mean(0)"
    else:
        features = "last_hidden_state[0].mean((1, 2))"
    patches = _PATCHIFY_CODE.format(size=backbone.patch_size, mask=backbone.patch_mask_name)
    return _USAGE_WITH_SEPARATE_HEAD.format(
        patches=patches if backbone.patch_mask_name else "", arguments=arguments, features=features
    )


def _build_image_processor(preprocessor: ImagePreprocessor) -> Any:
    """Express ``preprocessor`` as BiT's processor, which only resizes, crops and normalizes."""
    from transformers import BitImageProcessor

    height, width = preprocessor.size
    resized = {
        "height": math.floor(height / preprocessor.crop_pct),
        "width": math.floor(width / preprocessor.crop_pct),
    }
    keeps_aspect_ratio = preprocessor.crop_mode == "center"
    resample_codes = {name: code for code, name in INTERPOLATIONS.items()}
    return BitImageProcessor(
        size={"shortest_edge": min(resized.values())} if keeps_aspect_ratio else resized,
        crop_size={"height": height, "width": width},
        resample=resample_codes[preprocessor.interpolation],
        image_mean=list(preprocessor.mean),
        image_std=list(preprocessor.std),
    )
