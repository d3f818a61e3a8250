"""List a module's weights under the names, and with the values, that its layers use.

Pruning, weight normalization and spectral normalization replace the parameter ``weight`` with
others, from which they compute it. The attribute is stale until the next forward pass, or reading
it updates buffers, so the value is computed here from its source tensors.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from sfda_lightning.runtime.compat import list_forward_hooks, strip_torch_compile_prefix
from sfda_lightning.runtime.copying import ObjectCopier
from sfda_lightning.runtime.sampling import fork_seeded_rng

_HOOK_REGISTRIES = [
    name for name, value in vars(nn.Module()).items() if "hooks" in name and value == {}
]


@dataclass(frozen=True)
class LayerWeight:
    """The tensor ``layer.<attribute>``: a parameter, or ``formula`` applied to source tensors."""

    layer: nn.Module
    attribute: str
    parameters: dict[str, Tensor]  # the sources, by their names in `layer`
    buffers: dict[str, Tensor] = field(default_factory=dict)
    formula: Callable[[Any], Tensor] | None = None  # takes an object with the sources as attributes

    @property
    def is_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters.values())

    @property
    def shape(self) -> torch.Size:
        """The shape of the largest source parameter."""
        return max(self.parameters.values(), key=Tensor.numel).shape

    def has_replaced_buffers(self) -> bool:
        """Whether ``layer`` has other buffers than it had, as after each round of pruning."""
        return any(getattr(self.layer, key, None) is not old for key, old in self.buffers.items())

    @torch.no_grad()
    def read_value(self, replacements: Mapping[str, Tensor] | None = None) -> Tensor:
        """Return the value, with ``replacements`` for source parameters. Do not modify it."""
        if self.formula is None:
            return self.parameters[self.attribute].detach()
        sources = {
            name: promote_to_float32((replacements or {}).get(name, source)).to(source.device)
            for name, source in (self.parameters | self.buffers).items()
        }
        return self.formula(SimpleNamespace(**sources))


def list_layer_weights(module: nn.Module, prefix: str = "") -> dict[str, LayerWeight]:
    """Return the non-lazy weights, by their names without the ``torch.compile`` prefix."""
    layers = dict(module.named_modules(prefix=prefix))
    weights = {}
    source_names: set[str] = set()
    for layer_name, layer in layers.items():
        for weight in _iter_computed_weights(layer):
            weights[join_names(layer_name, weight.attribute)] = weight
            source_names.update(join_names(layer_name, name) for name in weight.parameters)
    for name, parameter in module.named_parameters(prefix):
        if name not in source_names and not nn.parameter.is_lazy(parameter):
            layer_name, _, attribute = name.rpartition(".")
            weights[name] = LayerWeight(layers[layer_name], attribute, {attribute: parameter})
    return {strip_torch_compile_prefix(name): weight for name, weight in weights.items()}


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))


def promote_to_float32(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)


def has_trainable_formula(parametrizations: parametrize.ParametrizationList) -> bool:
    """Whether a parametrization has parameters of its own, which makes it an adapter."""
    return any(True for step in parametrizations.children() for _ in step.parameters())


class LayerCopier(ObjectCopier):
    """Copies a layer without its hooks, with its weights in at least float32."""

    def copy_layer(self, layer: nn.Module) -> nn.Module:
        for sublayer in layer.modules():
            for name in _HOOK_REGISTRIES:
                self._register_copy(getattr(sublayer, name), OrderedDict())
        duplicate = self.copy_object(layer)
        for tensor in [*duplicate.parameters(), *duplicate.buffers()]:
            tensor.requires_grad = False
            # A clone, because large tensors are shared, and `train` or `forward` may write to them.
            tensor.data = promote_to_float32(tensor.data).clone()
        return duplicate


def _iter_computed_weights(layer: nn.Module) -> Iterator[LayerWeight]:
    def make_weight(
        name: str, suffixes: list[str], buffer_suffixes: list[str], formula: Callable[[Any], Tensor]
    ) -> LayerWeight:
        parameters = {name + suffix: getattr(layer, name + suffix) for suffix in suffixes}
        buffers = {name + suffix: getattr(layer, name + suffix) for suffix in buffer_suffixes}
        return LayerWeight(layer, name, parameters, buffers, formula)

    hooks = list_forward_hooks(layer)
    for hook in hooks:
        if isinstance(hook, WeightNorm):
            yield make_weight(hook.name, ["_g", "_v"], [], hook.compute_weight)
        elif isinstance(hook, SpectralNorm):
            formula = partial(hook.compute_weight, do_power_iteration=False)
            yield make_weight(hook.name, ["_orig"], ["_u", "_v"], formula)
    for buffer_name, _ in layer.named_buffers(recurse=False) if hooks else ():
        name = buffer_name.removesuffix("_mask")
        if name != buffer_name and hasattr(layer, f"{name}_orig"):
            yield make_weight(name, ["_orig"], ["_mask"], partial(_apply_pruning_mask, name))
    if parametrize.is_parametrized(layer):
        for name, steps in layer.get_submodule("parametrizations").named_children():
            assert isinstance(steps, parametrize.ParametrizationList)
            prefix = f"parametrizations.{name}"
            parameters: dict[str, Tensor] = dict(steps.named_parameters(prefix))
            if parameters and not has_trainable_formula(steps):
                formula = partial(_evaluate_parametrizations, steps, prefix)
                yield LayerWeight(layer, name, parameters, formula=formula)


def _apply_pruning_mask(name: str, sources: Any) -> Tensor:
    return getattr(sources, f"{name}_orig") * getattr(sources, f"{name}_mask")


def _evaluate_parametrizations(steps: nn.Module, prefix: str, sources: Any) -> Tensor:
    duplicate = LayerCopier().copy_layer(steps).eval()
    for name, parameter in duplicate.named_parameters(prefix):
        parameter.copy_(getattr(sources, name))
    with fork_seeded_rng(parameter.device, 0):
        return duplicate().detach()
