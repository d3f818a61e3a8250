"""Reduce a layer's output to one feature vector per sample."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sfda_lightning.runtime.batches import strip_tensor_subclass


def pool_features(output: Any, layer: nn.Module, mask: Tensor | None = None) -> Tensor:
    """Return (N, D) from vectors, token sequences (N, T, D) or maps (N, D, H, W), by averaging.

    An (N, T) ``mask`` is 0 at the padding of token sequences, which is then left out.
    """
    output = _select_feature_tensor_from_output(output, layer)
    if not isinstance(output, Tensor) or output.ndim < 2:
        is_tensor = isinstance(output, Tensor)
        actual = f"shape {tuple(output.shape)}" if is_tensor else type(output).__name__
        raise ValueError(f"Features must be a tensor with a row for each sample, got {actual}.")
    output = strip_tensor_subclass(output)
    if output.ndim == 2:
        return output
    if mask is not None and output.shape[:-1] == mask.shape:
        weights = mask[..., None].to(output.dtype)
        return (output * weights).sum(1) / weights.sum(1).clamp(min=1)
    if _has_features_on_last_axis(output, layer):
        return output.flatten(1, -2).mean(1)
    return output.flatten(2).mean(2)


def _select_feature_tensor_from_output(output: Any, layer: nn.Module) -> Any:
    """Of several outputs, return the deepest if they are a network's stages, and else the first."""
    if isinstance(output, Mapping):
        for name in ("pooler_output", "last_hidden_state"):
            if output.get(name) is not None:
                return output[name]
        if output.get("feature_maps"):  # a transformers backbone's stages
            return output["feature_maps"][-1]
        values = [value for value in output.values() if value is not None]
    else:
        # torch 2.9 cannot compile `isinstance` with a union of types.
        values = list(output) if isinstance(output, (tuple, list)) else []
    if not values:
        return output
    is_pair = isinstance(output, tuple) and len(values) == 2  # (output, auxiliary output)
    if is_pair or not all(isinstance(value, Tensor) and value.ndim > 2 for value in values):
        return values[0]
    if hasattr(layer, "feature_info"):  # timm's `features_only`
        return values[-1]
    if any(value.ndim == 3 for value in values):
        return values[0]
    # Deeper maps are smaller, and axis 2 is spatial in both NCHW and NHWC. Ties go to the last
    # of a list, which is ordered by depth, and to the first of a dict, which is its main output.
    candidates = values if isinstance(output, Mapping) else values[::-1]
    return min(candidates, key=lambda feature_map: feature_map.shape[2])


def _has_features_on_last_axis(output: Tensor, layer: nn.Module) -> bool:
    """Return whether the feature axis of ``output`` is the last one, and not axis 1."""
    if output.ndim == 3:
        return output.shape[2] > 1 and not any(
            isinstance(module, nn.Conv1d) for module in layer.modules()
        )
    # Models such as Swin keep feature maps as (N, H, W, D), and normalize the last axis.
    return output.shape[1] == output.shape[2] != output.shape[-1] and any(
        isinstance(module, nn.LayerNorm) and module.normalized_shape == output.shape[-1:]
        for module in layer.modules()
    )
