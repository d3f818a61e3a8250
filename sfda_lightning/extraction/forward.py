"""One batch through a model: its precision, its final features and inner layers' outputs."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.backbones import Backbone
from sfda_lightning.backbones.stages import select_intermediate_blocks
from sfda_lightning.choices import Precision
from sfda_lightning.data.modality import Batch
from sfda_lightning.extraction.request import FEATURES, LAYER_PREFIX, STAGES
from sfda_lightning.runtime.compat import cpu_has_native_bfloat16
from sfda_lightning.runtime.modes import use_evaluation_mode

MAX_FEATURE_WIDTH = 65_536
_MAX_STAGE_WIDTH = 4096
_DTYPES = {"32-true": torch.float32, "16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}

Outputs = dict[str, Tensor]


class ForwardPass:
    """Maps a collated batch to named outputs on the CPU. It can be called from any thread.

    It runs on ``device`` inside ``enter_hooked_inference_mode``. ``layer_outputs`` are the inner
    layers to return too, as in ``ExtractionRequest.outputs``.
    """

    def __init__(
        self, backbone: Backbone, device: torch.device, layer_outputs: Sequence[str] = ()
    ) -> None:
        self.backbone = backbone
        self.device = device
        self.layers = find_layers_to_hook(backbone, layer_outputs)
        self._current = threading.local()

    @contextmanager
    def enter_hooked_inference_mode(self) -> Iterator[None]:
        """Move, hook and put the model in evaluation mode, and restore it on exit."""
        original_device = next(self.backbone.parameters(), torch.zeros(0)).device
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(use_evaluation_mode(self.backbone))
            stack.callback(self.backbone.to, original_device)
            self.backbone.to(self.device)
            for name, layer in self.layers.items():
                hook = (
                    self._try_store_stage_output
                    if name.startswith(STAGES)
                    else self._pool_and_store_layer_output
                )
                stack.enter_context(layer.register_forward_hook(partial(hook, name)))
            yield

    @torch.no_grad()
    def __call__(self, batch: Batch, batch_size: int, dtype: torch.dtype) -> Outputs:
        outputs: Outputs = {}
        self._current.outputs = outputs
        self._current.batch_size = batch_size
        batch = {name: values.to(self.device) for name, values in batch.items()}
        self._current.batch = batch
        is_half = dtype.itemsize == 2
        with torch.autocast(self.device.type, dtype if is_half else None, enabled=is_half):
            self._pool_and_store_layer_output(FEATURES, self.backbone, batch, self.backbone(batch))
        for name in sorted(self.layers.keys() - outputs.keys()):
            if not name.startswith(STAGES):
                raise ValueError(f"The forward pass never runs {name}. Name another layer.")
        return {name: values.cpu() for name, values in outputs.items()}

    def _pool_and_store_layer_output(
        self, name: str, layer: nn.Module, inputs: Any, output: Any
    ) -> None:
        if name in self._current.outputs:
            raise ValueError(f"{name} runs more than once in a forward pass. Name its parent.")
        values = self.backbone.pool_layer_output(output, self._current.batch)
        if len(values) != self._current.batch_size or values.shape[1] > MAX_FEATURE_WIDTH:
            raise ValueError(
                f"The model gave {name} of shape {tuple(values.shape)} for "
                f"{self._current.batch_size} samples. Pool them to one row each, of at most "
                f"{MAX_FEATURE_WIDTH:,} values."
            )
        # Copied at once, since a later in-place operation may overwrite it.
        self._current.outputs[name] = values.to(torch.float32, copy=True)

    def _try_store_stage_output(self, name: str, *hook_arguments: Any) -> None:
        with suppress(ValueError):  # a stage is optional, unlike a layer that was named
            self._pool_and_store_layer_output(name, *hook_arguments)
            if self._current.outputs[name].shape[1] > _MAX_STAGE_WIDTH:
                del self._current.outputs[name]


def find_layers_to_hook(backbone: Backbone, layer_outputs: Sequence[str]) -> dict[str, nn.Module]:
    """Return the submodule behind each ``"layer:NAME"``, and behind each of the ``"stages"``."""
    stages = select_intermediate_blocks(backbone.module) if STAGES in layer_outputs else []
    layers = {f"{STAGES}:{index}": layer for index, layer in enumerate(stages)}
    for output in layer_outputs:
        if output == STAGES:
            continue
        try:
            layers[output] = backbone.module.get_submodule(output.removeprefix(LAYER_PREFIX))
        except AttributeError as error:
            raise ValueError(
                f"No such layer: {error}. Use a name from the model's `named_modules()`."
            ) from error
    return layers


@torch.no_grad()
def compute_pretrained_head_softmax(head: nn.Module, features: Tensor) -> Tensor:
    """Return softmax(W x + b) of a pretrained classifier: a linear layer or a 1 × 1 convolution."""
    weight = head.get_parameter("weight").flatten(1)
    return torch.nn.functional.linear(features, weight, head.bias).softmax(1)  # type: ignore[arg-type]


def select_forward_dtype(
    precision: Precision, device: torch.device, has_builtin_preprocessing: bool
) -> torch.dtype:
    """Return the autocast dtype, or float32 to disable autocast.

    ``"auto"`` selects half precision on devices where it is faster, except for a user's module,
    whose inputs may have any range.
    """
    if precision != "auto":
        return _DTYPES[precision]
    if not has_builtin_preprocessing:
        return torch.float32
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7:
        return torch.float16  # as fast as bfloat16 on tensor cores, with three more mantissa bits
    if device.type == "cpu" and cpu_has_native_bfloat16():
        return torch.bfloat16
    return torch.float32
