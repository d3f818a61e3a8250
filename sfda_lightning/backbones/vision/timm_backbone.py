"""timm models."""

import difflib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import infer_imagenet_subset, resolve_model_data_config
from timm.models import get_arch_pretrained_cfgs, load_model_config_from_hf
from torch import Tensor, nn

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.backbones.vision.backbone import VisionBackbone
from sfda_lightning.data.modality import Batch
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor
from sfda_lightning.runtime.pooling import pool_features

# The keys of timm's `pretrained_cfg` that define the structure. The others locate the weights.
_STRUCTURE_KEYS = ("architecture", "input_size", "fixed_input_size", "first_conv", "classifier")
# Arguments of `create_model` that read files, which a checkpoint must not set.
_LOADING_ARGUMENTS = ("checkpoint_path", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay")
_MAX_EMBEDDING_WIDTH = 4096


class TimmBackbone(VisionBackbone):
    """A timm model. It keeps its unused classifier, without which timm loads non-strictly."""

    def __init__(
        self, module: nn.Module, image_size: int | None, model_args: dict[str, Any] | None = None
    ) -> None:
        super().__init__(module, build_timm_preprocessor(module, image_size))
        self.model_args = model_args
        self.image_size = image_size
        self.built_size = image_size  # a resized Swin differs from one built at that size
        self.has_source_head = True
        for head in get_classifier_heads(module):
            head.requires_grad_(False)

    def extract_features(self, batch: Batch) -> Tensor:
        model: Any = self.module  # every timm model has these two methods
        feature_maps = model.forward_features(batch["pixel_values"])
        return pool_features(model.forward_head(feature_maps, pre_logits=True), model)

    @property
    def source_head(self) -> nn.Module | None:
        head = get_classifier_heads(self.module)[0]
        is_linear = self.has_source_head and isinstance(head, nn.Linear | nn.Conv2d)
        return head if is_linear and not _has_projection_head(self.module) else None

    @torch.no_grad()
    def disable_pretrained_classifier(self) -> None:
        self.has_source_head = False
        for head in get_classifier_heads(self.module):
            for parameter in head.parameters():
                parameter.zero_()  # random values would change the cache key on every load

    def set_input_image_size(self, image_size: int) -> None:
        if image_size == self.image_size:
            return
        self.image_size = round_to_patch_multiple(image_size, get_patch_size(self.module))
        if hasattr(self.module, "set_input_size"):
            self.module.set_input_size(img_size=(self.image_size,) * 2)  # type: ignore[operator]
        super().set_input_image_size(self.image_size)

    @property
    def feature_parameters(self) -> list[nn.Parameter]:
        heads = get_classifier_heads(self.module)
        unused = {parameter for head in heads for parameter in head.parameters()}
        return [parameter for parameter in self.module.parameters() if parameter not in unused]

    def to_config(self) -> dict[str, Any]:
        model: Any = self.module
        config = model.pretrained_cfg
        model_args = _read_model_args(config) | (self.model_args or {})
        return {
            "library": "timm",
            "config": {key: config[key] for key in _STRUCTURE_KEYS if key in config},
            "arguments": model_args | {"num_classes": model.num_classes},
            "built_size": self.built_size,
            "image_size": self.image_size,
            **self.get_checkpoint_settings(),
        }


def build_timm_preprocessor(module: nn.Module, image_size: int | None) -> ImagePreprocessor:
    """Return the preprocessor that the model's ``pretrained_cfg`` describes."""
    config = resolve_model_data_config(module)
    channel_count = getattr(module, "in_chans", config["input_size"][0])
    return ImagePreprocessor(
        (image_size, image_size) if image_size else tuple(config["input_size"][1:]),
        config["crop_pct"],
        config["crop_mode"],
        config["interpolation"],
        _adapt_to_channel_count(config["mean"], channel_count),
        _adapt_to_channel_count(config["std"], channel_count),
    )


def _adapt_to_channel_count(values: Sequence[float], channel_count: int) -> tuple[float, ...]:
    """Average statistics that are for another number of channels, as timm's loader does."""
    if len(values) == channel_count:
        return tuple(values)
    return (sum(values) / len(values),) * channel_count


def remove_loading_arguments(model_args: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in model_args.items() if key not in _LOADING_ARGUMENTS}


def _read_model_args(config: dict[str, Any]) -> dict[str, Any]:
    """Return the ``model_args`` in the config.json of a model's directory or Hub repository."""
    if config.get("source") == "local-dir":
        return json.loads(Path(config["file"], "config.json").read_bytes()).get("model_args") or {}
    if config.get("source") == "hf-hub":
        return load_model_config_from_hf(config["hf_hub_id"])[2]
    return {}


def _has_projection_head(module: Any) -> bool:
    """Whether the head outputs an embedding, as CLIP's does, rather than class logits.

    timm reports both widths as ``num_classes``. The head is a projection if timm publishes this
    architecture with a head of the same width and no class names.
    """
    config = module.pretrained_cfg
    width = module.num_classes
    if config.get("label_names") or infer_imagenet_subset(module) or width > _MAX_EMBEDDING_WIDTH:
        return False
    variants = get_arch_pretrained_cfgs(config["architecture"]).values()
    return any(variant.num_classes == width and not variant.label_names for variant in variants)


def get_classifier_heads(module: nn.Module) -> tuple[nn.Module, ...]:
    heads = module.get_classifier()  # type: ignore[operator]
    return heads if isinstance(heads, tuple) else (heads,)


def round_to_patch_multiple(image_size: int, patch_size: int) -> int:
    return max(1, round(image_size / patch_size)) * patch_size


def get_patch_size(module: nn.Module) -> int:
    patch_size = getattr(getattr(module, "patch_embed", None), "patch_size", 1)
    return patch_size if isinstance(patch_size, int) else patch_size[0]


def create_timm_model(
    name: str,
    image_size: int | None,
    pretrained: bool,
    weights: dict[str, Tensor] | None = None,
    model_args: dict[str, Any] | None = None,
) -> tuple[nn.Module, int | None]:
    """Return the model, and ``image_size`` rounded to a multiple of its patch size.

    ``weights`` replace the published weights, so that timm resamples them to that size.
    """
    if ":" not in name:
        _check_model_name(name, needs_download=pretrained and weights is None)
    overlay = {"pretrained_cfg_overlay": {"state_dict": dict(weights)}} if weights else {}
    module, kwargs = _create_timm_model_with_image_size(
        name, image_size, pretrained=pretrained, **overlay, **(model_args or {})
    )
    module.pretrained_cfg.pop("state_dict", None)  # type: ignore[union-attr, operator]
    if image_size is not None and "img_size" in kwargs:
        rounded_size = round_to_patch_multiple(image_size, get_patch_size(module))
        if rounded_size != image_size:
            return create_timm_model(name, rounded_size, pretrained, weights, model_args)
    return module, image_size


def _check_model_name(name: str, needs_download: bool) -> None:
    needs_published_weights = needs_download or "." in name  # a tag follows the dot
    if timm.is_model(name) and (timm.is_model_pretrained(name) or not needs_published_weights):
        return
    matches = difflib.get_close_matches(name, timm.list_pretrained(), n=3, cutoff=0.5)
    hint = f"Did you mean {', '.join(matches)}?" if matches else "See `timm.list_pretrained()`."
    raise ValueError(f"timm has no pretrained model named {name!r}. {hint}")


def _create_timm_model_with_image_size(
    name: str, image_size: int | None, **kwargs: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Return the model and its keyword arguments, which include ``img_size`` if it accepts one."""
    if image_size is not None:
        sized_kwargs: dict[str, Any] = kwargs | {"img_size": image_size}
        try:
            return timm.create_model(name, **sized_kwargs), sized_kwargs
        except TypeError as error:
            if "img_size" not in str(error):  # convolutional models have no such argument
                raise
    return timm.create_model(name, **kwargs), kwargs


def load_timm_backbone(name: str, image_size: int | None) -> Backbone:
    return TimmBackbone(*create_timm_model(name, image_size, pretrained=True))


def build_timm_from_config(config: dict[str, Any]) -> TimmBackbone:
    name = config["config"]["architecture"]
    if not timm.is_model(name):
        raise ValueError(f"This version of timm has no architecture {name!r}. Upgrade timm.")
    safe_kwargs = remove_loading_arguments(config["arguments"])
    module, model_args = _create_timm_model_with_image_size(
        name, config["built_size"], pretrained_cfg=dict(config["config"]), **safe_kwargs
    )
    del model_args["pretrained_cfg"]
    backbone = TimmBackbone(module, config["built_size"], model_args)
    if config["image_size"] is not None:
        backbone.set_input_image_size(config["image_size"])
    backbone.transform = ImagePreprocessor(**config["preprocessing"])
    return backbone
