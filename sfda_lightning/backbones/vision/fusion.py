"""Fold each BatchNorm into the convolution before it, with the weights in channels-last layout."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame, pad_same
from torch import Tensor, nn
from torch.nn.functional import conv2d
from torch.nn.utils import fuse_conv_bn_weights

from sfda_lightning.backbones.fusion import Forward, Fusion

# Types are matched exactly, since a subclass may compute something else.
_CONVOLUTIONS = (nn.Conv2d, Conv2dSame)
_NORMS = (nn.BatchNorm2d, BatchNormAct2d)


class ConvolutionFusion(Fusion):
    """Hooks cannot see a second reader of a convolution's output, so a fold may be wrong."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._norms: dict[nn.Module, nn.Module | None] = {}  # by convolution
        self._call_counts: Counter[nn.Module] = Counter()
        # The convolution that ran last, its output, and a copy of that.
        self._pending: tuple[nn.Module, Tensor, Tensor] | None = None

    @contextmanager
    def trace_fusable_layers(self, hooked_layers: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self.model.modules():
                is_leaf = not any(layer.children()) and type(layer) is not nn.Identity
                if is_leaf or type(layer) in _NORMS:
                    hooks.enter_context(
                        layer.register_forward_pre_hook(self._count_call_and_pair_conv_with_norm)
                    )
                if type(layer) in _CONVOLUTIONS and _has_explicit_zero_padding(layer):
                    hooks.enter_context(
                        layer.register_forward_hook(self._record_convolution_output)
                    )
            for layer in hooked_layers:
                hooks.enter_context(layer.register_forward_hook(self._clear_pending_convolution))
            yield

    def build_fused_forward_functions(
        self, dtype: torch.dtype
    ) -> Iterator[tuple[nn.Module, Forward]]:
        yield from super().build_fused_forward_functions(dtype)
        for convolution, norm in self._norms.items():
            if self._call_counts[convolution] != 1:
                continue
            if norm is not None and self._call_counts[norm] == 1:
                yield convolution, _build_fused_conv_forward(convolution, norm, dtype)
                yield norm, getattr(norm, "act", nn.Identity())
            else:
                yield convolution, _build_fused_conv_forward(convolution, None, dtype)

    def _count_call_and_pair_conv_with_norm(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        self._call_counts[layer] += 1
        if self._pending and type(layer) in _NORMS and layer.track_running_stats:
            convolution, output, original_output = self._pending
            # The copy reveals an in-place change, such as the addition of a shortcut.
            if inputs[0] is output and torch.equal(output, original_output):
                self._norms[convolution] = layer
        self._clear_pending_convolution()

    def _record_convolution_output(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self._norms[layer] = None
        self._pending = layer, output, output.clone()

    def _clear_pending_convolution(self, *_: Any) -> None:
        self._pending = None


def _has_explicit_zero_padding(convolution: Any) -> bool:
    return convolution.padding_mode == "zeros" and not isinstance(convolution.padding, str)


def _build_fused_conv_forward(layer: Any, norm: Any, dtype: torch.dtype) -> Forward:
    weight, bias = layer.weight, layer.bias
    if norm is not None:
        weight, bias = fuse_conv_bn_weights(
            weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
    weight = weight.to(dtype, memory_format=torch.channels_last)
    settings = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    convolve = partial(conv2d, weight=weight, bias=bias, **settings)
    return partial(_pad_and_convolve, layer, convolve) if type(layer) is Conv2dSame else convolve


def _pad_and_convolve(layer: Any, convolve: Forward, maps: Tensor) -> Tensor:
    return convolve(pad_same(maps, layer.kernel_size, layer.stride, layer.dilation))
