"""Find the layers that add an adapter to a base weight, by their behavior.

A module qualifies if, for random values of its weights, it applies a single matrix that is the base
weight plus a term from its other weights. A nonlinear adapter has no merged matrix, and fails.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from sfda_lightning.callbacks.weights.adapters import (
    AdaptedConvolution,
    AdaptedEmbedding,
    AdaptedLayer,
    AdaptedLinear,
    AdaptedParametrization,
    use_probe_settings,
)
from sfda_lightning.callbacks.weights.layer_weights import (
    LayerWeight,
    has_trainable_formula,
    list_layer_weights,
    promote_to_float32,
)
from sfda_lightning.runtime.compat import strip_torch_compile_prefix

_PROBE_COUNT = 8
_TOLERANCE = 1e-2  # relative
_MIN_BASE_CORRELATION = 0.9  # below 1, as DoRA rescales the rows
_NORMALIZATION_LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def find_adapted_layers(module: nn.Module) -> list[AdaptedLayer]:
    """Return the innermost submodules that apply a base weight and an adapter as one matrix."""
    adapted_layers = []
    is_excluded: dict[nn.Module, bool] = {}  # whether a layer disqualifies its ancestors

    def visit_layer(name: str, layer: nn.Module) -> bool:
        if layer not in is_excluded:
            children = layer.named_children()
            exclusions = [visit_layer(f"{name}.{key}", child) for key, child in children]
            is_excluded[layer] = any(exclusions) or _is_activation_or_normalization(layer)
            if not is_excluded[layer] and (adapted := _detect_adapter(name, layer)):
                adapted_layers.append(adapted)
                is_excluded[layer] = True
        return is_excluded[layer]

    for name, child in module.named_children():
        visit_layer(name, child)
    return adapted_layers


def classify_adapted_modules(module: nn.Module) -> dict[nn.Module, str]:
    """Return the role of each submodule that is an adapted layer, or is inside one.

    An adapted layer counts as one weighted layer, "dense" or "other". The rest are "inner".
    """
    roles = {}
    for adapted in find_adapted_layers(module):
        roles.update(dict.fromkeys(adapted.module.modules(), "inner"))
        if not isinstance(adapted, AdaptedParametrization):  # whose owner is the weighted layer
            roles[adapted.module] = "dense" if type(adapted) is AdaptedLinear else "other"
    return roles


def _is_activation_or_normalization(layer: nn.Module) -> bool:
    is_batch_norm = "track_running_stats" in vars(layer)  # affine in evaluation mode only
    is_normalization = is_batch_norm or isinstance(layer, _NORMALIZATION_LAYERS)
    return is_normalization or type(layer).__module__ == nn.ReLU.__module__


def _detect_parametrization(name: str, module: ParametrizationList) -> AdaptedLayer | None:
    if not (module.is_tensor and has_trainable_formula(module)):
        return None
    weights = list_layer_weights(module, name)
    candidate = AdaptedParametrization(name, module, weights, f"{name}.original")
    with suppress(Exception), use_probe_settings(candidate.device):
        if candidate.row_count and candidate.copy_module()().shape == candidate.base.shape:
            return candidate
    return None


def _detect_adapter(name: str, module: nn.Module) -> AdaptedLayer | None:
    name = strip_torch_compile_prefix(name)
    if isinstance(module, ParametrizationList):
        return _detect_parametrization(name, module)
    if isinstance(module, LightningModule) or not _has_custom_forward(module):
        return None
    weights = list_layer_weights(module, name)
    for base_name in _list_possible_bases(module, weights):
        for candidate in _iter_candidates(name, module, weights, base_name):
            # Most modules reject the probe inputs, with any type of exception.
            with use_probe_settings(candidate.device), suppress(Exception):
                if _has_adapter_term(candidate) and _has_base_term(candidate):
                    return candidate
    return None


def _has_custom_forward(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule) or type(module).__name__ == "OptimizedModule":
        return False
    return not (getattr(module.forward, "__module__", None) or "").startswith("torch.")


def _list_possible_bases(module: nn.Module, weights: dict[str, LayerWeight]) -> list[str]:
    """Select by size and trainability, so that few modules of a plain model are ever probed."""
    matrices = {name: weight for name, weight in weights.items() if len(weight.shape) > 1}
    owners = {module, *module.children()}
    names = []
    for name, base in matrices.items():
        if base.layer not in owners:
            continue
        others = [weight for weight in matrices.values() if weight is not base]
        has_factors = any(other.shape.numel() < base.shape.numel() for other in others)
        is_frozen_base = not base.is_trainable and any(other.is_trainable for other in others)
        has_sibling_delta = any(
            other.layer is base.layer and other.shape == base.shape for other in others
        )
        if (has_factors and len(others) > 1) or is_frozen_base or has_sibling_delta:
            names.append(name)
    return sorted(names, key=lambda name: matrices[name].is_trainable)


def _iter_candidates(
    name: str, module: nn.Module, weights: dict[str, LayerWeight], base_name: str
) -> Iterator[AdaptedLayer]:
    """Yield each way in which ``module`` might apply its base weight."""
    base = weights[base_name]
    fields = name, module, weights, base_name
    if isinstance(base.layer, nn.Embedding):
        yield AdaptedEmbedding(*fields)
    elif len(base.shape) > 2:
        yield AdaptedConvolution(*fields)
    else:
        layouts = [False] if isinstance(base.layer, nn.Linear) else [False, True]
        for is_transposed, has_sequence_axis in product(layouts, [True, False]):
            yield AdaptedLinear(*fields, is_transposed, has_sequence_axis)


def _has_adapter_term(candidate: AdaptedLayer) -> bool:
    """Whether the module applies a nonzero matrix when its base weight is zero."""
    replacements = _draw_random_weights(candidate)
    replacements[candidate.base_name].zero_()
    duplicate = candidate.copy_module(replacements)
    rows = candidate.compute_weight_rows(duplicate, _draw_row_indices(candidate))
    return bool(rows.norm() > 0) and _is_single_matrix(candidate, duplicate)


def _has_base_term(candidate: AdaptedLayer) -> bool:
    """Whether negating the base weight changes the module's matrix by a multiple of that weight."""
    replacements = _draw_random_weights(candidate)
    base = replacements[candidate.base_name].normal_()
    duplicate = candidate.copy_module(replacements)
    negated = candidate.copy_module(replacements | {candidate.base_name: -base})
    indices = _draw_row_indices(candidate)
    rows = candidate.compute_weight_rows(duplicate, indices)
    change = rows - candidate.compute_weight_rows(negated, indices)
    correlation = torch.cosine_similarity(change.flatten(), base[indices].flatten(), dim=0)
    return bool(correlation > _MIN_BASE_CORRELATION) and _is_single_matrix(candidate, duplicate)


def _is_single_matrix(candidate: AdaptedLayer, duplicate: nn.Module) -> bool:
    """Whether the matrix read from ``duplicate`` predicts its outputs for other inputs."""
    if isinstance(candidate, AdaptedLinear):
        coefficients = torch.randn(_PROBE_COUNT, candidate.row_count, device=candidate.device)
        rows = candidate.combine_rows(duplicate, coefficients)
        inputs = 10 * rows.new_empty(_PROBE_COUNT, *candidate.input_shape).normal_()
        expected = (rows[:, :-1] * candidate.select_input_columns(inputs)).sum(1)
        actual = (coefficients * candidate.compute_outputs(duplicate, inputs)).sum(1) - rows[:, -1]
    else:  # an embedding must not depend on the position
        indices = _draw_row_indices(candidate)
        expected = candidate.compute_rows(duplicate, indices)
        actual = candidate.compute_rows(duplicate, indices.roll(1)).roll(-1, 0)
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def _draw_random_weights(candidate: AdaptedLayer) -> dict[str, Tensor]:
    """Return positive values, as an adapter's initial value of zero hides a nonlinearity."""
    return {
        name: torch.empty_like(promote_to_float32(weight.read_value())).uniform_(0.1, 0.15)
        for name, weight in candidate.weights.items()
    }


def _draw_row_indices(candidate: AdaptedLayer) -> Tensor:
    """Return enough indices to include a row of an adapter for one third of a fused matrix."""
    row_count = candidate.base.shape[0]
    return torch.randint(row_count, (4 * _PROBE_COUNT,), device=candidate.device)
