"""Export a directory for ``timm.create_model("local-dir:DIRECTORY", pretrained=True)``."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from sfda_lightning.backbones.vision.timm_backbone import (
    build_timm_from_config,
    get_classifier_heads,
)
from sfda_lightning.deploy.formats.common import (
    fold_target_scaling_into_head,
    require_image_preprocessor,
)
from sfda_lightning.finetune import FineTuner

_USAGE = """\
import timm
from PIL import Image, ImageOps

OPEN_IMAGE
model = timm.create_model("local-dir:" + DIRECTORY, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
pixel_values = transform(image)[None]
outputs = model(pixel_values)[0]
print(dict(zip(model.pretrained_cfg["label_names"], outputs.tolist())))
"""


def write(module: FineTuner, labels: tuple[str, ...], directory: Path) -> str:
    """Write the directory, and return code that loads it."""
    architecture = module.backbone.to_config()
    architecture["arguments"]["num_classes"] = len(labels)
    if architecture["built_size"] != architecture["image_size"]:
        architecture["arguments"] |= _get_swin_window_arguments(module.backbone.module)
    backbone = build_timm_from_config(architecture | {"built_size": architecture["image_size"]})
    model = backbone.module
    try:
        _copy_used_layers_and_reset_rest(module, model)
    except RuntimeError as error:
        raise ValueError(
            "This model's layers were resized from another image size, which timm's config cannot "
            "describe. Fine-tune it with the `image_size` of its pretrained weights."
        ) from error
    _copy_head_into_classifiers(module, model)

    weights = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
    save_file(weights, directory / "model.safetensors")
    pretrained_config = architecture["config"] | require_image_preprocessor(module).to_timm_config()
    arguments = backbone.model_args or {}
    config = {
        "architecture": pretrained_config.pop("architecture"),
        "num_classes": len(labels),
        "num_features": model.num_features,
        "label_names": labels,
        "model_args": {name: value for name, value in arguments.items() if name != "num_classes"},
        "pretrained_cfg": pretrained_config | {"num_classes": len(labels)},
    }
    (directory / "config.json").write_text(json.dumps(config, indent=2))
    return _USAGE


def _get_swin_window_arguments(model: nn.Module) -> dict[str, Any]:
    """Return ``window_size`` for a resized Swin, whose windows timm scales with the image size."""
    blocks = [stage.blocks[0] for stage in getattr(model, "layers", ()) if hasattr(stage, "blocks")]
    sizes = [block.window_size for block in blocks if hasattr(block, "window_size")]
    return {"window_size": sizes} if sizes else {}


def _copy_used_layers_and_reset_rest(module: FineTuner, model: nn.Module) -> None:
    """Copy the layers that the features use. Set the others to the identity or to zero."""
    trained_layers = dict(module.backbone.module.named_modules())
    head_layers = {
        layer for classifier in get_classifier_heads(model) for layer in classifier.modules()
    }
    for name, layer in model.named_modules():
        trained: Any = trained_layers.get(name)
        parameters = dict(layer.named_parameters(recurse=False))
        # FineTuner has frozen the layers that the features do not use.
        is_used = trained is not None and _has_own_trainable_parameters(
            trained
        ) == _has_own_trainable_parameters(layer)
        if is_used and layer not in head_layers:
            for key, value in [*parameters.items(), *layer.named_buffers(recurse=False)]:
                value.copy_(getattr(trained, key))
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):  # as in LeViT's head
            layer.reset_parameters()
            layer.weight.mul_((1 + layer.eps) ** 0.5)
        else:
            for value in parameters.values():
                value.zero_()


def _has_own_trainable_parameters(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters(recurse=False))


def _copy_head_into_classifiers(module: FineTuner, model: nn.Module) -> None:
    """Copy the trained head into each output layer; a distilled model averages two."""
    weight, bias = fold_target_scaling_into_head(module)
    for classifier in get_classifier_heads(model):
        for layer in classifier.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.shape[:2] == weight.shape:
                layer.weight.copy_(weight.reshape(layer.weight.shape))
                layer.bias = nn.Parameter(bias.clone())
