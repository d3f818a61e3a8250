"""Add low-rank adapters (LoRA) to a backbone, and merge them into its weights."""

import copy
from collections import Counter
from importlib.util import find_spec
from typing import Any

from torch import nn

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.records.fine_tuner import is_fine_tuner_checkpoint

_RANK = 16  # checkpoints rely on this, and on the choice of layers


def add_adapters(backbone: Backbone) -> None:
    """Freeze ``backbone`` and add trainable adapters, in place, unless it already has some."""
    if not find_spec("peft"):
        raise ImportError("`train='lora'` needs the lora extra: `pip install peft`.")
    from sfda_lightning.backbones.lora_layer import LoraLayer

    if _find_adapted_layers(backbone):
        return
    layers = _select_layers_to_adapt(backbone)
    if not layers:
        raise ValueError(
            f"`train='lora'` needs a trainable linear or convolution submodule, and "
            f"{backbone.name} has none. Use `train='full'`."
        )
    backbone.requires_grad_(False)
    for name, layer in layers.items():
        backbone.module.set_submodule(name, LoraLayer(layer, _RANK))


def merge_adapters(backbone: Backbone) -> Backbone:
    """Return a copy with plain layers of weight W + BA, or ``backbone`` if it has no adapters."""
    merged = copy.deepcopy(backbone) if _find_adapted_layers(backbone) else backbone
    for name, layer in _find_adapted_layers(merged).items():
        layer.merge()
        merged.set_submodule(name, layer.get_base_layer())
    return merged


def merge_adapters_in_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Merge the adapters in the state dict of a ``FineTuner``, in place and without peft."""
    hyperparameters = checkpoint.get("hyper_parameters")
    if not isinstance(hyperparameters, dict) or hyperparameters.get("train") != "lora":
        return
    if not is_fine_tuner_checkpoint(hyperparameters):  # other adapters may have another scale
        return
    weights = checkpoint["state_dict"]
    for key in [key for key in weights if ".base_layer." in key]:
        layer_name, _, attribute = key.partition(".base_layer.")
        value = weights.pop(key)
        if attribute == "weight":
            down = weights.pop(f"{layer_name}.lora_A.default.weight").float()
            up = weights.pop(f"{layer_name}.lora_B.default.weight").float()
            value = value + (up @ down).view_as(value)
        weights[f"{layer_name}.{attribute}"] = value


def _find_adapted_layers(backbone: Backbone) -> dict[str, Any]:
    layers = backbone.named_modules()
    return {name: layer for name, layer in layers if hasattr(layer, "get_base_layer")}


def _select_layers_to_adapt(backbone: Backbone) -> dict[str, Any]:
    """Return the linear layers, and the convolutions too if those hold most of the weights."""
    use_counts = Counter(weight for _, weight in backbone.named_parameters(remove_duplicate=False))
    weights = {
        weight
        for weight in backbone.feature_parameters
        # Tied weights cannot be merged, and an adapter is larger than a depthwise kernel.
        if weight.requires_grad and use_counts[weight] == 1 and weight.shape[1:2] != (1,)
    }
    excluded_names = ("", getattr(backbone, "classifier_name", ""))
    layers: dict[str, Any] = {
        name: layer
        for name, layer in backbone.module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and layer.weight in weights
        and name not in excluded_names
    }
    linear_layers = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Linear)}
    linear_size = sum(layer.weight.numel() for layer in linear_layers.values())
    total_size = sum(layer.weight.numel() for layer in layers.values())
    return linear_layers if 2 * linear_size > total_size else layers
