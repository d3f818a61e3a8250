"""Switch a user's module to evaluation mode, then restore its modes and weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# The `train` methods of these libraries do not modify weights.
_LIBRARY_PREFIXES = ("timm.", "torch.", "transformers.")


@contextmanager
def use_evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Call ``module.eval()``, and on exit restore each submodule's mode through its ``train``.

    A layer may override ``train``, as LoRA layers do to merge their weights. Unmerging adds
    rounding error, so the weights under such a layer are saved and restored.
    """
    modes = {layer: layer.training for layer in module.modules()}
    custom_layers = [layer for layer in modes if _overrides_train_method(layer)]
    with restore_weights_on_exit(
        {weight for layer in custom_layers for weight in layer.parameters()}
    ):
        try:
            module.eval()
            yield
        finally:
            module.train(modes[module])
            for layer, was_training in modes.items():  # parents first: `train` is recursive
                if layer.training != was_training:
                    layer.train(was_training)
                    layer.training = was_training  # an override may ignore the requested mode


@contextmanager
def restore_weights_on_exit(weights: Iterable[Tensor]) -> Iterator[None]:
    """Restore each weight's storage, values and ``requires_grad`` on exit, from a CPU copy."""
    saved = [
        (weight, weight.data, weight.data.to("cpu", copy=True), weight.requires_grad)
        for weight in weights
        if not nn.parameter.is_lazy(weight)
    ]
    try:
        yield
    finally:
        for weight, storage, values, requires_grad in saved:
            if not torch.equal(storage.cpu(), values):
                storage.copy_(values)
            weight.data = storage
            weight.requires_grad = requires_grad


def _overrides_train_method(layer: nn.Module) -> bool:
    return not type(layer).train.__module__.startswith(_LIBRARY_PREFIXES)
