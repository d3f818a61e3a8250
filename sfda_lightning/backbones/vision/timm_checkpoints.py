"""Load a user's checkpoint into a timm architecture."""

import argparse
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.backbones.options import MAX_IMAGE_SIZE
from sfda_lightning.backbones.vision.timm_backbone import (
    TimmBackbone,
    create_timm_model,
    get_classifier_heads,
    get_patch_size,
    remove_loading_arguments,
)

StateDict = dict[str, Tensor]

# In order of preference: among several copies of a network, trainers evaluate the first of these.
_PREFERRED_PREFIXES = (
    r"(^|[._])ema[._]",
    r"^state_dict\.",
    r"^model_state_dict\.",
    r"^model\.",
    r"^teacher\.",
)
_MAX_NESTING_DEPTH = 4
_OPTIONAL_BUFFER = "num_batches_tracked"
# The options of timm's train.py that are keys of `pretrained_cfg`, or arguments of the model.
_DATA_OPTIONS = ("mean", "std", "crop_pct", "interpolation")
_MODEL_OPTIONS = {"gp": "global_pool", "bn_eps": "bn_eps"}


def load_timm_checkpoint(
    path: Path, checkpoint: dict[str, Any], architecture: str | None, image_size: int | None
) -> Backbone:
    """Load all weights except the classifier's, under any nesting and key prefix."""
    hyperparameters = get_hyperparameters(checkpoint)
    options = _get_training_options(checkpoint)
    saved_name = hyperparameters.get("backbone") or checkpoint.get("arch") or options.get("model")
    if architecture is None or str(saved_name).startswith(f"{architecture}."):
        architecture = saved_name  # with its tag, which selects the default mean and std
    if not isinstance(architecture, str):
        raise ValueError(f"{path} does not name its architecture. Pass it as in resnet18={path}.")
    model_args = _get_model_arguments(options)
    trained_size = _get_trained_size(options)
    first_size = hyperparameters.get("image_size")
    if not isinstance(first_size, int):
        first_size = trained_size[0] if trained_size else image_size
    if trained_size and trained_size[0] != trained_size[1]:
        first_size = None
        if getattr(timm.get_pretrained_cfg(architecture), "fixed_input_size", False):
            model_args["img_size"] = trained_size
    module, built_size, model_args = _load_model_at_trained_image_size(
        path, dict(_flatten_nested_state_dict(checkpoint)), architecture, first_size, model_args
    )
    needs_resize = image_size not in (None, built_size) and _has_fixed_input_size(module)
    if needs_resize and not hasattr(module, "set_input_size"):
        weights = module.state_dict()
        module, built_size = create_timm_model(architecture, image_size, True, weights, model_args)
    data_config = {key: options[key] for key in _DATA_OPTIONS if key in options}
    module.pretrained_cfg.update(data_config)  # type: ignore[union-attr, operator]
    backbone = TimmBackbone(module, built_size, model_args)
    backbone.disable_pretrained_classifier()
    if image_size is not None:
        backbone.set_input_image_size(image_size)
    elif trained_size and built_size is None:
        backbone.transform = replace(backbone.transform, size=trained_size)
    return backbone


def _get_training_options(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were set, if ``args`` is from a script that trains a timm model."""
    options = checkpoint.get("args")
    options = vars(options) if isinstance(options, argparse.Namespace) else options
    if not isinstance(options, Mapping):
        return {}
    name = options.get("model")
    if not isinstance(name, str) or not (timm.is_model(name) or name == checkpoint.get("arch")):
        return {}
    return {key: value for key, value in options.items() if value not in (None, "")}


def _get_model_arguments(options: dict[str, Any]) -> dict[str, Any]:
    model_args = remove_loading_arguments(options.get("model_kwargs", {}))
    return model_args | {
        name: options[key] for key, name in _MODEL_OPTIONS.items() if key in options
    }


def _get_trained_size(options: dict[str, Any]) -> tuple[int, int] | None:
    """Return the input's (height, width), from a side, or a shape that ends in those two."""
    size = options.get("input_size") or options.get("img_size")
    size = size or options.get("model_kwargs", {}).get("img_size")
    if size is None:
        return None
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def get_hyperparameters(checkpoint: dict[str, Any]) -> Mapping[str, Any]:
    """Return the hyperparameters that Lightning saved, if any."""
    hyperparameters = checkpoint.get("hyper_parameters")
    return hyperparameters if isinstance(hyperparameters, Mapping) else {}


def _load_model_at_trained_image_size(
    path: Path,
    tensors: StateDict,
    architecture: str,
    first_size: int | None,
    model_args: dict[str, Any],
) -> tuple[nn.Module, int | None, dict[str, Any]]:
    """Return the model, its input size and its arguments. Position embeddings match one size."""
    pending_sizes = list(dict.fromkeys([first_size, None]))  # None is the architecture's default
    while pending_sizes:
        size = pending_sizes.pop(0)
        try:
            module, built_size = create_timm_model(architecture, size, False, None, model_args)
        except (AssertionError, RuntimeError):  # the architecture does not support this size
            if size is None:
                raise
            continue
        weights = _select_weights_by_best_key_prefix(module, tensors)
        mismatches = _find_mismatched_keys(module, weights)
        if not mismatches:
            body = _get_weights_without_classifier(module)
            module.load_state_dict({key: weights.get(key, body[key]) for key in body}, strict=False)
            return module, built_size, model_args
        inferred_args = _infer_model_arguments(path, module, weights)
        if inferred_args.keys() - model_args.keys():
            model_args = inferred_args | model_args
            pending_sizes.insert(0, size)
        elif size is None:
            pending_sizes += _estimate_trained_image_sizes(module, weights)
            default_mismatches = mismatches
    raise ValueError(
        f"{path} does not match {architecture}: {len(default_mismatches)} weights are missing, "
        f"unexpected or of a different shape, such as {default_mismatches[0]}. Name the "
        "architecture that it was saved from."
    )


def _infer_model_arguments(path: Path, module: Any, weights: StateDict) -> dict[str, Any]:
    """Return the pooling and the channel count, where the weights show others than ``module``'s."""
    model_args: dict[str, Any] = {}
    expected = module.state_dict()
    has_fc_norm = "fc_norm.weight" in weights  # average pooling moves the final `norm` there
    if hasattr(module, "fc_norm") and has_fc_norm != ("fc_norm.weight" in expected):
        model_args["global_pool"] = "avg" if has_fc_norm else "token"
    stem = module.pretrained_cfg.get("first_conv")
    key = f"{stem[0] if isinstance(stem, tuple) else stem}.weight"
    if key in weights and key in expected and weights[key].shape[2:] == expected[key].shape[2:]:
        channel_count = 3 * weights[key].shape[1] // expected[key].shape[1]
        if channel_count not in (1, 3):
            raise ValueError(
                f"{path} takes {channel_count} channels, but images are read as RGB or grayscale. "
                "To rank it, pass the module to `triage`, with a dataset of float tensors."
            )
        if channel_count == 1:
            model_args["in_chans"] = 1
    return model_args


def _flatten_nested_state_dict(
    mapping: Mapping, prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of nested dictionaries, with their keys joined by dots."""
    for key, value in mapping.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value  # torch.compile adds it
        elif isinstance(value, Mapping) and depth < _MAX_NESTING_DEPTH:
            yield from _flatten_nested_state_dict(value, f"{prefix}{key}.", depth + 1)


def _get_classifier_names(module: nn.Module) -> list[str]:
    return [name for name, child in module.named_modules() if child in get_classifier_heads(module)]


def _get_weights_without_classifier(module: nn.Module) -> StateDict:
    """Return the state dict without the classifier's entries."""
    heads = tuple(f"{name}." for name in _get_classifier_names(module))
    return {key: value for key, value in module.state_dict().items() if not key.startswith(heads)}


def _select_weights_by_best_key_prefix(module: nn.Module, tensors: StateDict) -> StateDict:
    """Return the tensors under the prefix that matches most keys of ``module``, unprefixed."""
    required_keys = {
        key for key in _get_weights_without_classifier(module) if not key.endswith(_OPTIONAL_BUFFER)
    }
    match_counts: Counter[str] = Counter()
    for key in tensors:
        offsets = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        match_counts.update(key[:offset] for offset in offsets if key[offset:] in required_keys)
    max_count = max(match_counts.values(), default=0)
    networks = {
        prefix: {
            key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)
        }
        for prefix, count in match_counts.items()
        if count == max_count
    }
    prefixes = [
        prefix for prefix in networks if not _find_mismatched_keys(module, networks[prefix])
    ]
    if not prefixes:
        return next(iter(networks.values()), {})
    for pattern in _PREFERRED_PREFIXES:
        prefixes = [prefix for prefix in prefixes if re.search(pattern, prefix)] or prefixes
    selected, *others = (networks[prefix] for prefix in prefixes)
    keys = required_keys & selected.keys()
    if not all(torch.equal(selected[key], other[key]) for other in others for key in keys):
        raise ValueError(
            f"The checkpoint contains several networks, under {prefixes}. Save one separately."
        )
    return selected


def _find_mismatched_keys(module: nn.Module, weights: StateDict) -> list[str]:
    """Return the keys of the model's body that are missing, unexpected or of a different shape."""
    expected = _get_weights_without_classifier(module)
    head_roots = {name.split(".")[0] for name in _get_classifier_names(module)}
    # A custom head may have replaced timm's whole head, including its LayerNorm.
    optional_prefixes = tuple(
        f"{name}."
        for name, layer in module.named_modules()
        if name.split(".")[0] in head_roots and isinstance(layer, nn.LayerNorm)
    )
    mismatches = []
    for key, value in expected.items():
        is_missing = key not in weights and not key.startswith(optional_prefixes)
        has_wrong_shape = key in weights and weights[key].shape != value.shape
        if (is_missing or has_wrong_shape) and not key.endswith(_OPTIONAL_BUFFER):
            mismatches.append(key)
    # ResNet-34 has every weight of ResNet-18, so extra weights inside the body are a mismatch too.
    # So are those of a layer or token that this architecture omits, such as CLIP's `norm_pre`.
    roots = {key.split(".")[0] for key in expected}
    roots |= {name for name, child in module.named_children() if isinstance(child, nn.Identity)}
    buffers = dict(module.named_buffers())
    for key in weights:
        is_in_body = key.split(".")[0] in roots - head_roots or getattr(module, key, True) is None
        if is_in_body and key not in expected and key not in buffers:
            mismatches.append(key)
    return mismatches


def _has_fixed_input_size(module: Any) -> bool:
    return bool(module.pretrained_cfg.get("fixed_input_size"))


def _estimate_trained_image_sizes(module: Any, weights: StateDict) -> list[int]:
    """Return the three likeliest image sizes. Position embeddings grow with the size squared."""
    ratios = [
        (weights[key].numel() / value.numel()) ** 0.5
        for key, value in _get_weights_without_classifier(module).items()
        if key in weights and weights[key].shape != value.shape
    ]
    if not ratios or not _has_fixed_input_size(module):
        return []
    ratio = min(ratios) if min(ratios) < 1 else max(ratios)
    estimate = ratio * module.pretrained_cfg["input_size"][-1]
    patch_size = get_patch_size(module)
    stride = patch_size if patch_size >= 8 else 32  # the total stride of a hierarchical model
    sizes = range(stride, MAX_IMAGE_SIZE + 1, stride)
    return sorted(sizes, key=lambda size: abs(size - estimate))[:3]
