"""Replace layers' ``forward`` methods with faster ones, for the duration of an inference run.

The weights are never written to. The caller must compare the outputs with the plain model's.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

Forward = Callable[[Tensor], Tensor]


class Fusion:
    """Casts linear layers' weights once, which autocast would repeat for every batch."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def trace_fusable_layers(
        self, hooked_layers: Iterable[nn.Module]
    ) -> AbstractContextManager[None]:
        """Observe one plain forward pass. The outputs of ``hooked_layers`` must not change."""
        return nullcontext()

    @contextmanager
    def fuse_layers(self, dtype: torch.dtype) -> Iterator[None]:
        """Use the faster methods. For a half ``dtype``, run the model under autocast."""
        with ExitStack() as stack:
            for layer, forward in self.build_fused_forward_functions(dtype):
                vars(layer)["forward"] = forward
                stack.callback(vars(layer).pop, "forward")
            yield

    def build_fused_forward_functions(
        self, dtype: torch.dtype
    ) -> Iterator[tuple[nn.Module, Forward]]:
        if dtype == torch.float32:
            return
        for layer in self.model.modules():
            if type(layer) is nn.Linear:
                yield layer, partial(linear, weight=layer.weight.to(dtype), bias=layer.bias)
