"""Use a user's module as a named model is used: same input size, and no classifier."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.backbones.options import ModelOptions
from sfda_lightning.backbones.vision.default_transform import (
    build_default_transform,
    resize_position_embeddings,
)
from sfda_lightning.backbones.vision.timm_backbone import get_classifier_heads
from sfda_lightning.data.modality import Batch

UserModel = nn.Module | tuple[nn.Module, Callable[[Any], Tensor]]

# Each library's package, and the attributes in which its models keep their classifier.
_HEAD_NAMES = {
    "timm.models.": (),  # timm has `get_classifier`
    "torchvision.models.": ("fc", "classifier", "head", "heads"),
    "transformers.models.": ("classifier",),
}
_MAX_FEATURE_COUNT = 8192  # a wider input is a flattened feature map, as in VGG
_FORWARD_LOCK = threading.Lock()  # threads share a layer's hooks, and the compiler's stance


class ClassifierInputBackbone(Backbone):
    """Returns the input of the submodule ``classifier_name``, or the output if it is not the head.

    A library declares its models' heads. Any other layer is a head only if it gives the output.
    """

    classifier_name: str
    is_declared: bool
    is_head: bool | None = None  # decided once, as training mode and tracing change the outputs

    @property
    def feature_parameters(self) -> list[nn.Parameter]:
        classifier = self.module.get_submodule(self.classifier_name)
        parent = self.module.get_submodule(self.classifier_name.rpartition(".")[0])
        if isinstance(parent, nn.Sequential):  # the layers after it are unused too
            classifier = nn.ModuleList(list(parent)[list(parent).index(classifier) :])
        unused = set(classifier.parameters() if self.is_declared else ())
        return [parameter for parameter in self.module.parameters() if parameter not in unused]

    def extract_features(self, batch: Batch) -> Tensor:
        calls: list[Any] = []
        classifier = self.module.get_submodule(self.classifier_name)
        with (
            _FORWARD_LOCK,
            torch.compiler.set_stance("force_eager"),  # compiled code skips a new hook
            classifier.register_forward_hook(lambda *call: calls.append(call)),
        ):
            features = self.pool_layer_output(self.module(*batch.values()), batch)
        if len(calls) == 1:
            _, inputs, logits = calls[0]
            if self.is_head is None:
                self.is_head = self.is_declared or _is_logits_or_activation(features, logits)
            if self.is_head:
                return self.pool_layer_output(inputs[0], batch)
        return features


def _is_logits_or_activation(output: Tensor, logits: Tensor) -> bool:
    activations = logits.softmax(-1), logits.log_softmax(-1), logits.sigmoid()
    return output is logits or any(torch.equal(output, values) for values in activations)


def is_module_with_transform(model: Any) -> bool:
    """Return whether ``model`` is (module, transform), and not a tuple of two models."""
    if not (isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], nn.Module)):
        return False
    # torchvision's transforms are modules too, but have no parameters.
    has_parameters = isinstance(model[1], nn.Module) and bool(list(model[1].parameters()))
    return callable(model[1]) and not has_parameters


def adapt_user_backbone(
    model: UserModel, options: ModelOptions, class_count: int, in_place: bool = False
) -> Backbone:
    """Return a backbone with a default transform and no classifier.

    It shares the module, unless that must be resized and ``in_place`` is False.
    """
    backbone = _convert_to_backbone(model)
    if type(backbone) is not Backbone:  # a subclass defines its own features
        return backbone
    module, transform = backbone.module, backbone.transform
    if transform is None:
        module, image_size = resize_position_embeddings(module, options.image_size, in_place)
        transform = build_default_transform(module, list(_find_library_models(module)), image_size)
    declared_head = _find_library_head(module)
    head = declared_head or _find_layer_with_class_outputs(module, class_count)
    head_name = next((name for name, layer in module.named_modules() if layer is head), None)
    cache_key = backbone.cache_key
    if cache_key is not None:
        cache_key = repr([cache_key, head_name, transform if backbone.transform is None else None])
    if head_name is None:
        adapted = Backbone(module, transform, backbone.name, cache_key)
    else:
        adapted = ClassifierInputBackbone(module, transform, backbone.name, cache_key)
        adapted.classifier_name = head_name
        adapted.is_declared = declared_head is not None
    adapted.has_own_transform = backbone.has_own_transform
    adapted.provenance = backbone.provenance
    return adapted


def _convert_to_backbone(model: Any) -> Backbone:
    if is_module_with_transform(model):
        return Backbone(*model)
    if isinstance(model, nn.Module):
        return model if isinstance(model, Backbone) else Backbone(model)
    raise TypeError(
        f"A model must be a name, a module or (module, transform), got {type(model).__name__}."
    )


def _get_library(module: nn.Module) -> str | None:
    packages = [cls.__module__ for cls in type(module).__mro__]
    return next((name for name in _HEAD_NAMES for path in packages if path.startswith(name)), None)


def _find_library_models(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost submodules that timm, torchvision or transformers define as models."""
    if _get_library(module):
        yield module
        return
    for child in module.children():
        yield from _find_library_models(child)


def _find_library_head(module: nn.Module) -> nn.Module | None:
    """Return the classifier's first dense layer, if ``module`` holds one library model."""
    models = list(_find_library_models(module))
    if len(models) != 1:
        return None
    head_names = _HEAD_NAMES[_get_library(models[0]) or ""]
    heads = [child for name, child in models[0].named_children() if name in head_names]
    if hasattr(models[0], "get_classifier"):
        heads = list(get_classifier_heads(models[0]))
    for head in heads:
        for layer in _list_weighted_layers(head):
            if getattr(layer, "in_features", 0) <= _MAX_FEATURE_COUNT:
                return layer
    return None


def _find_layer_with_class_outputs(module: nn.Module, class_count: int) -> nn.Module | None:
    """Return the last layer, if it has ``class_count`` outputs and is not the only one."""
    layers = _list_weighted_layers(module)
    is_head = len(layers) > 1 and getattr(layers[-1], "out_features", None) == class_count
    return layers[-1] if is_head else None


def _list_weighted_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
