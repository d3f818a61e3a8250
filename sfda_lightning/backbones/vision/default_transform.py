"""The transform for a user's module that comes without one."""

import copy
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torchvision.transforms.functional import resize

from sfda_lightning.backbones.vision.processors import infer_equivalent_preprocessor
from sfda_lightning.backbones.vision.timm_backbone import (
    build_timm_preprocessor,
    get_patch_size,
    round_to_patch_multiple,
)
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor
from sfda_lightning.runtime.modes import use_evaluation_mode

_IMAGENET = ImagePreprocessor(
    (224, 224), 1.0, "squash", "bilinear", IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
)
_PROBE_VALUE = 0.75


@dataclass(frozen=True)
class DefaultTransform:
    """Resizes and normalizes images. A dataset's floats are only resized to ``image_size``."""

    preprocessor: ImagePreprocessor
    channel_order: list[int] | None
    image_size: int | None

    def __call__(self, sample: Any) -> Tensor:
        values = None if isinstance(sample, Image.Image) else torch.as_tensor(sample)
        if values is None or not values.is_floating_point():
            pixels = self.preprocessor.normalize_uint8_pixels(self.preprocessor(sample)[None])[0]
            return pixels[self.channel_order] if self.channel_order else pixels
        if self.image_size is not None and values.ndim == 3:
            return resize(values, [self.image_size] * 2)
        return values


def resize_position_embeddings(
    module: nn.Module, image_size: int | None, in_place: bool
) -> tuple[nn.Module, int | None]:
    """Return ``module``, resized if it holds a timm transformer, and the size that it takes."""
    names = [name for name, layer in module.named_modules() if hasattr(layer, "set_input_size")]
    if (
        image_size is None
        or not names
        or not hasattr(module.get_submodule(names[0]), "num_classes")
    ):
        return module, image_size
    module = module if in_place else copy.deepcopy(module)
    model: Any = module.get_submodule(names[0])
    image_size = round_to_patch_multiple(image_size, get_patch_size(model))
    model.set_input_size(img_size=(image_size, image_size))
    return module, image_size


def build_default_transform(
    module: nn.Module, library_models: list[nn.Module], image_size: int | None
) -> DefaultTransform | None:
    """Use the preprocessing of the first of ``library_models``, or else floats from 0 to 1."""
    if not library_models and image_size is None:
        return None
    preprocessor, channel_order = _IMAGENET, None
    if library_models:
        preprocessor, channel_order = _get_library_preprocessing(library_models[0])
    # A patch embedding follows the model's `img_size` argument, which `pretrained_cfg` does not.
    sizes = [layer.img_size for layer in module.modules() if isinstance(layer, PatchEmbed)]
    default_size = next(filter(None, sizes), preprocessor.size)
    size = (image_size, image_size) if image_size else default_size
    preprocessor = replace(preprocessor, size=size, crop_pct=1.0, crop_mode="squash")
    is_library_model = module in library_models
    if not is_library_model and (not library_models or _scales_own_input(module, preprocessor)):
        count = preprocessor.channel_count
        preprocessor = replace(preprocessor, mean=(0.0,) * count, std=(1.0,) * count)
        channel_order = None
    return DefaultTransform(preprocessor, channel_order, image_size)


def _get_library_preprocessing(model: Any) -> tuple[ImagePreprocessor, list[int] | None]:
    """Return the preprocessor and the channel order. torchvision's models all use ImageNet's."""
    if hasattr(model, "pretrained_cfg"):
        return build_timm_preprocessor(model, None), None
    config = getattr(model, "config", model)
    side = getattr(config, "image_size", None)
    side = side if isinstance(side, int) else _IMAGENET.size[0]
    if getattr(model, "name_or_path", None):
        from transformers import AutoImageProcessor

        with suppress(OSError, ValueError):  # there is no processor, or it is unsupported
            processor = AutoImageProcessor.from_pretrained(
                model.name_or_path, trust_remote_code=False
            )
            return infer_equivalent_preprocessor(
                processor, getattr(config, "num_channels", 3), side
            )
    return replace(_IMAGENET, size=(side, side)), None


@torch.no_grad()
def _scales_own_input(module: nn.Module, preprocessor: ImagePreprocessor) -> bool:
    """Whether a constant image has another value when it reaches the first convolution."""
    maxima = []

    def store_maximum_and_stop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        maxima.append(inputs[0].max().item())
        raise InterruptedError

    with ExitStack() as stack, suppress(Exception):  # extraction reports a module that fails
        weight = next(module.parameters())
        stack.enter_context(use_evaluation_mode(module))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                stack.enter_context(layer.register_forward_pre_hook(store_maximum_and_stop))
        module(weight.new_full((1, preprocessor.channel_count, *preprocessor.size), _PROBE_VALUE))
    return bool(maxima) and abs(maxima[0] - _PROBE_VALUE) > 1e-2
