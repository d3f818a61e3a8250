"""Vision models from Hugging Face's transformers, an optional extra."""

import inspect
import json
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.backbones.vision.backbone import VisionBackbone
from sfda_lightning.backbones.vision.processors import (
    UnsupportedProcessorError,
    infer_equivalent_preprocessor,
    read_declared_preprocessing,
)
from sfda_lightning.backbones.vision.timm_backbone import round_to_patch_multiple
from sfda_lightning.data.modality import Batch
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor
from sfda_lightning.runtime.pooling import pool_features


class TransformersBackbone(VisionBackbone):
    """Returns the pooled output, or the class token if the weights include no pooler."""

    def __init__(
        self, module: nn.Module, preprocessing: ImagePreprocessor, uses_class_token: bool
    ) -> None:
        super().__init__(module, preprocessing)
        self.uses_class_token = uses_class_token
        parameter_names = list(inspect.signature(module.forward).parameters)
        is_resizable = "interpolate_pos_encoding" in parameter_names
        self.forward_kwargs = {"interpolate_pos_encoding": True} if is_resizable else {}
        # The name of the padding mask argument, if the model takes patches as SigLIP 2 does.
        mask_names = [name for name in parameter_names if name.endswith("attention_mask")]
        takes_patches = mask_names and "spatial_shapes" in parameter_names
        self.patch_mask_name = mask_names[0] if takes_patches else None
        # A masked autoencoder drops most patches, selected by `noise`, even in evaluation mode.
        self.takes_noise = "noise" in parameter_names and hasattr(module.config, "mask_ratio")
        if self.takes_noise:
            module.config.mask_ratio = 0.0  # type: ignore[union-attr]
        for name, parameter in module.named_parameters():
            if name.endswith("mask_token"):  # DDP rejects unused trainable parameters
                parameter.requires_grad_(False)

    def extract_features(self, batch: Batch) -> Tensor:
        output = self.module(
            **self.build_model_input_tensors(batch["pixel_values"]), **self.forward_kwargs
        )
        if self.uses_class_token:
            return output.last_hidden_state[:, 0]
        return pool_features(output, self.module)

    def build_model_input_tensors(self, images: Tensor) -> dict[str, Tensor]:
        """Return the model's tensor arguments for a batch of normalized images."""
        side = self.patch_size
        batch_size = images.shape[0]
        grid_shape = [images.shape[2] // side, images.shape[3] // side]
        patch_count = grid_shape[0] * grid_shape[1]
        if self.patch_mask_name:
            patches = images.reshape(batch_size, -1, grid_shape[0], side, grid_shape[1], side)
            patches = patches.permute(0, 2, 4, 3, 5, 1)
            spatial_shapes = torch.tensor([grid_shape], device=images.device)
            return {
                "pixel_values": patches.reshape(batch_size, patch_count, -1),
                self.patch_mask_name: images.new_ones(batch_size, patch_count, dtype=torch.int32),
                "spatial_shapes": spatial_shapes.expand(batch_size, -1),
            }
        inputs = {"pixel_values": images}
        if self.takes_noise and side > 1:  # increasing noise preserves the order of the patches
            inputs["noise"] = torch.arange(patch_count, device=images.device).expand(batch_size, -1)
        return inputs

    @property
    def patch_size(self) -> int:
        """The side of the model's square patches, or 1 if it has none."""
        patch_size = getattr(self.module.config, "patch_size", 1)
        return patch_size if isinstance(patch_size, int) else 1

    def set_input_image_size(self, image_size: int) -> None:
        super().set_input_image_size(round_to_patch_multiple(image_size, self.patch_size))

    def adapt_backbone_for_training(self) -> None:
        """Train on the class token, as does the classifier that the model is exported to."""
        super().adapt_backbone_for_training()
        self._bypass_dense_pooler(True)

    def get_checkpoint_settings(self) -> dict[str, Any]:
        return super().get_checkpoint_settings() | {"class_token": self.uses_class_token}

    def restore_checkpoint_settings(self, settings: dict[str, Any]) -> None:
        super().restore_checkpoint_settings(settings)
        self._bypass_dense_pooler(settings.get("class_token", self.uses_class_token))

    def _bypass_dense_pooler(self, bypass: bool) -> None:
        """Bypass a pooler that has a dense layer, which transformers' classifiers omit."""
        if hasattr(getattr(self.module, "pooler", None), "dense"):
            self.uses_class_token = bypass
            self.module.get_submodule("pooler").requires_grad_(not bypass)

    def to_config(self) -> dict[str, Any]:
        model: Any = self.module
        return {
            "library": "transformers",
            "config": json.loads(model.config.to_json_string(use_diff=False)),
            "has_pooler": getattr(model, "pooler", True) is not None,
            **self.get_checkpoint_settings(),
        }


def build_transformers_from_config(config: dict[str, Any]) -> Backbone:
    try:
        from transformers import AutoConfig, AutoModel
    except ImportError as error:
        raise ImportError(
            "This is a transformers model: run `pip install transformers`."
        ) from error
    model_config = AutoConfig.for_model(**config["config"])
    module = _get_float32_vision_encoder(
        AutoModel.from_config(model_config, trust_remote_code=False)
    )
    if not config["has_pooler"]:
        module.pooler = None
    preprocessing = ImagePreprocessor(**config["preprocessing"])
    return TransformersBackbone(module, preprocessing, config["class_token"])


def _get_float32_vision_encoder(model: Any) -> Any:
    return getattr(model, "vision_model", model).float()


def load_transformers_backbone(name: str, image_size: int | None) -> Backbone:
    try:
        from transformers import AutoImageProcessor, AutoModel
    except ImportError as error:
        raise ImportError(
            f"{name} is a transformers model: run `pip install transformers`."
        ) from error
    model, loading_info = AutoModel.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False
    )
    module = _get_float32_vision_encoder(model)
    prefix = "" if module is model else "vision_model."  # an image classifier has no text encoder
    missing_keys = [
        key
        for key in loading_info["missing_keys"]
        if key.startswith(prefix) and not key.endswith("mask_token")
    ]
    required_keys = sorted(key for key in missing_keys if "pooler" not in key)
    if required_keys:
        raise ValueError(f"{name} lacks {len(required_keys)} weights, such as {required_keys[0]}.")
    is_pooler_missing = bool(missing_keys)
    if is_pooler_missing:
        module.pooler = None
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    config_size = getattr(module.config, "image_size", None)
    default_side = config_size if isinstance(config_size, int) else 224
    channel_count = getattr(module.config, "num_channels", 3)
    declared = None
    with suppress(KeyError, TypeError):
        declared = read_declared_preprocessing(processor.to_dict())
    unsupported_reason = None
    try:
        preprocessing, channel_order = infer_equivalent_preprocessor(
            processor, channel_count, default_side
        )
    except UnsupportedProcessorError as error:
        if declared is None:
            raise
        # The model can still load a checkpoint, which stores its own preprocessor config.
        preprocessing = declared
        unsupported_reason = str(error)
    else:
        if channel_order != sorted(channel_order):
            _reorder_input_channels(module, channel_order, name)
    backbone = TransformersBackbone(module, preprocessing, uses_class_token=is_pooler_missing)
    backbone.declared_preprocessing = declared.to_config() if declared else None
    backbone.unsupported_reason = unsupported_reason
    if image_size is not None:
        backbone.set_input_image_size(image_size)
    return backbone


@torch.no_grad()
def _reorder_input_channels(module: nn.Module, channel_order: list[int], name: str) -> None:
    """Permute the first convolution's input channels, so that a model trained on BGR takes RGB.

    The features do not change, and no other code, including exports, depends on the order.
    """
    convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    stems = [layer for layer in convolutions if layer.in_channels == 3]
    if len(stems) != 1 or stems[0].groups != 1:
        raise ValueError(
            f"{name} expects a channel order other than RGB, and has no single input convolution "
            "to reorder. To rank it, pass `(module, transform)` to `triage`."
        )
    weight = stems[0].weight
    weight.copy_(weight[:, [channel_order.index(channel) for channel in range(3)]])
