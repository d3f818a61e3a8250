"""Read the merged weight matrix of a layer that has an adapter, such as LoRA.

The matrix comes from the response of a copy of the layer to probe inputs, so the adapter's library,
attribute names and scale do not matter. ``adapter_detection.py`` finds such layers.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sfda_lightning.callbacks.weights.layer_weights import (
    LayerCopier,
    LayerWeight,
    promote_to_float32,
)
from sfda_lightning.runtime.compat import use_highest_matmul_precision
from sfda_lightning.runtime.sampling import fork_seeded_rng

# A matrix is its own sketch up to `_SKETCH_ENTRIES`. A larger one keeps `_MIN_SKETCH_ROWS` or more.
_SKETCH_ENTRIES, _MIN_SKETCH_ROWS = 2**15, 64
_CHUNK_ENTRIES = 2**23


@contextmanager
def use_probe_settings(device: torch.device) -> Iterator[None]:
    """Run copies of layers in eager mode and full precision, and restore the random generators.

    With autocast or TF32, the rounding error of a merged weight would exceed its change in a step.
    """
    convolution_flags = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(fork_seeded_rng(device, 0))
        if device.type == "cuda":
            precision = convolution_flags.fp32_precision
            stack.callback(setattr, convolution_flags, "fp32_precision", precision)
            convolution_flags.fp32_precision = "ieee"
        if device.type in ("cpu", "cuda", "mps", "xpu"):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(use_highest_matmul_precision())
        yield


@dataclass
class AdaptedLayer:
    """A module that applies one matrix, which it derives from a base weight and an adapter.

    Call the methods under :func:`use_probe_settings`.
    """

    name: str
    module: nn.Module
    weights: dict[str, LayerWeight]  # all those in `module`, by their names in the model
    base_name: str

    @property
    def base(self) -> LayerWeight:
        return self.weights[self.base_name]

    @property
    def device(self) -> torch.device:
        return next(iter(self.base.parameters.values())).device

    @property
    def row_count(self) -> int:
        return self.base.shape[0]

    def read_unmerged_weight(self, name: str) -> Tensor:
        """Return a copy of one of ``weights``, as it is in training mode."""
        _, copies = self._copy_unmerged_module()
        return copies[name].to(self.weights[name].read_value().dtype)

    def copy_module(self, replacements: Mapping[str, Tensor] | None = None) -> nn.Module:
        """Return a copy in evaluation mode, with the values in ``replacements`` for its weights."""
        duplicate, copies = self._copy_unmerged_module()
        for name, weight in copies.items():
            if replacements is not None and name in replacements:
                weight.copy_(replacements[name])
        duplicate.eval()
        return duplicate

    def compute_rows(self, duplicate: nn.Module, indices: Tensor) -> Tensor:
        """Return rows of the merged matrix of ``duplicate``."""
        raise NotImplementedError

    def compute_weight_rows(self, duplicate: nn.Module, indices: Tensor) -> Tensor:
        """Return ``merged[indices].flatten(1)``, where ``merged`` has the base weight's layout."""
        return self.compute_rows(duplicate, indices)

    def compute_sketch(self) -> Tensor:
        """Return a CountSketch of the rows. It preserves squared distances in expectation."""
        row_budget = max(_MIN_SKETCH_ROWS, _SKETCH_ENTRIES // self._column_count)
        signs = self._row_signs.to(self.device)
        return self._sum_rows_by_bucket(self.copy_module(), signs, min(self.row_count, row_budget))

    def compute_distance(self, replacements: Mapping[str, Tensor]) -> Tensor:
        """Return the exact norm of the change that ``replacements`` make to the merged matrix."""
        current = self.copy_module()
        replaced = self.copy_module(replacements)
        indices = torch.arange(self.row_count, device=self.device)
        norms = [
            (self.compute_rows(current, chunk) - self.compute_rows(replaced, chunk)).norm()
            for chunk in indices.split(max(1, _CHUNK_ENTRIES // self._entries_per_row))
        ]
        return torch.stack(norms).norm()

    def _sum_rows_by_bucket(self, duplicate: nn.Module, signs: Tensor, bucket_count: int) -> Tensor:
        """Add row ``i``, times ``signs[i]``, to bucket ``i % bucket_count``."""
        matrix = self.compute_rows(duplicate, torch.arange(self.row_count, device=self.device))
        padded = nn.functional.pad(matrix * signs[:, None], (0, 0, 0, -len(signs) % bucket_count))
        return padded.unflatten(0, (-1, bucket_count)).sum(0)

    def _copy_unmerged_module(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """Return a copy in training mode, and its weights."""
        copier = LayerCopier()
        duplicate = copier.copy_layer(self.module)
        for weight in self.weights.values():
            if weight.formula is not None:
                _replace_with_parameter(copier.copy_object(weight.layer), weight)
        duplicate.train()  # in evaluation mode, some layers merge the adapter into the base weight
        copies = {
            name: getattr(copier.copy_object(weight.layer), weight.attribute).detach()
            for name, weight in self.weights.items()
        }
        return duplicate, copies

    @property
    def _column_count(self) -> int:
        return self.base.shape.numel() // self.row_count

    @property
    def _entries_per_row(self) -> int:
        """The number of tensor entries that ``compute_rows`` allocates for each index."""
        return self._column_count

    @cached_property
    def _row_signs(self) -> Tensor:
        # Each layer has its own signs, so that the errors of their sketches average out.
        generator = torch.Generator("cpu").manual_seed(zlib.crc32(self.name.encode()))
        bits = torch.randint(2, (self.row_count,), generator=generator, device="cpu")
        return (2.0 * bits - 1).to(self.device)


class AdaptedParametrization(AdaptedLayer):
    """``module`` is a ``ParametrizationList``, which returns the merged weight."""

    def compute_rows(self, duplicate: nn.Module, indices: Tensor) -> Tensor:
        return duplicate().reshape(self.row_count, -1)[indices]


class AdaptedEmbedding(AdaptedLayer):
    def compute_rows(self, duplicate: nn.Module, indices: Tensor) -> Tensor:
        return duplicate(indices[None])[0]


@dataclass
class AdaptedLinear(AdaptedLayer):
    """An affine layer. Its matrix is [W | b]: the Jacobian, and the output for a zero input."""

    is_transposed: bool = False  # the base weight has the shape (inputs, outputs)
    has_sequence_axis: bool = False  # the module takes (batch, sequence, features)

    @property
    def row_count(self) -> int:
        return self.base.shape[self.is_transposed]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one probe input."""
        return (self.base.shape[not self.is_transposed],)

    def compute_outputs(self, duplicate: nn.Module, inputs: Tensor) -> Tensor:
        """Return one vector of ``row_count`` outputs for each probe input."""
        return duplicate(inputs[None])[0] if self.has_sequence_axis else duplicate(inputs)

    def select_input_columns(self, inputs: Tensor) -> Tensor:
        """Return the entries of each probe input that W multiplies."""
        return inputs

    def compute_rows(self, duplicate: nn.Module, indices: Tensor) -> Tensor:
        one_hot = indices[:, None] == torch.arange(self.row_count, device=self.device)
        return self.combine_rows(duplicate, one_hot)

    def combine_rows(self, duplicate: nn.Module, coefficients: Tensor) -> Tensor:
        """Return ``coefficients @ matrix``, from a backward pass."""
        dtype = next(duplicate.parameters()).dtype
        coefficients = coefficients.to(dtype)
        inputs = coefficients.new_zeros(len(coefficients), *self.input_shape).requires_grad_()
        with torch.enable_grad():
            outputs = self.compute_outputs(duplicate, inputs.clone())
            (gradients,) = torch.autograd.grad(outputs, inputs, coefficients)
        biases = (coefficients * outputs).sum(1, keepdim=True)
        return torch.cat([self.select_input_columns(gradients), biases], dim=1)

    def compute_weight_rows(self, duplicate: nn.Module, indices: Tensor) -> Tensor:
        if self.is_transposed:
            all_indices = torch.arange(self.row_count, device=self.device)
            return self.compute_rows(duplicate, all_indices).T[indices]
        return self.compute_rows(duplicate, indices)[:, :-1]

    def _sum_rows_by_bucket(self, duplicate: nn.Module, signs: Tensor, bucket_count: int) -> Tensor:
        indices = torch.arange(self.row_count, device=self.device)
        is_in_bucket = indices[:bucket_count, None] == indices % bucket_count
        return self.combine_rows(duplicate, is_in_bucket * signs)

    @property
    def _entries_per_row(self) -> int:
        return self._column_count + self.row_count


class AdaptedConvolution(AdaptedLinear):
    """A convolution, read at one output position whose receptive field includes no padding."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.base.shape[1] * self._group_count, *(axis.stop for axis in self._patch)

    def compute_outputs(self, duplicate: nn.Module, inputs: Tensor) -> Tensor:
        outputs = duplicate(inputs)
        axes = zip(outputs.shape[2:], self._get_setting("stride", 1), self._patch, strict=True)
        # With stride 1 the input is one patch, so the position is central under any padding.
        position = [
            (size - 1) // 2 if stride == 1 else (patch.start + padding) // stride
            for (size, stride, patch), padding in zip(axes, self._padding, strict=True)
        ]
        return outputs[..., *position]

    def select_input_columns(self, inputs: Tensor) -> Tensor:
        return inputs[slice(None), slice(None), *self._patch].flatten(1)

    def compute_weight_rows(self, duplicate: nn.Module, indices: Tensor) -> Tensor:
        blocks = (
            super().compute_weight_rows(duplicate, indices).unflatten(1, (self._group_count, -1))
        )
        groups = indices // (self.row_count // self._group_count)
        return blocks[torch.arange(len(indices), device=self.device), groups]

    @property
    def _column_count(self) -> int:
        return self._group_count * math.prod(self.base.shape[1:])

    @property
    def _group_count(self) -> int:
        return getattr(self.base.layer, "groups", 1)

    @property
    def _padding(self) -> tuple[int, ...]:
        return self._get_setting("padding", 0)

    @property
    def _patch(self) -> list[slice]:
        """The first receptive field inside the input, for each spatial axis."""
        strides = self._get_setting("stride", 1)
        dilations = self._get_setting("dilation", 1)
        patch = []
        for axis, size in enumerate(self.base.shape[2:]):
            start = -self._padding[axis] % strides[axis]
            patch.append(slice(start, start + dilations[axis] * (size - 1) + 1, dilations[axis]))
        return patch

    def _get_setting(self, name: str, default: int) -> tuple[int, ...]:
        """Return a setting of the base layer, for each spatial axis."""
        value = getattr(self.base.layer, name, default)
        if isinstance(value, str):  # "valid" is 0, and "same" implies stride 1
            value = default
        return (value,) * (len(self.base.shape) - 2) if isinstance(value, int) else tuple(value)


class _Constant(nn.Module):
    def __init__(self, value: nn.Parameter) -> None:
        super().__init__()
        self.value = value

    def forward(self) -> Tensor:
        return self.value


def _replace_with_parameter(duplicate: nn.Module, weight: LayerWeight) -> None:
    """Store the current value of a computed ``weight`` in a copy of its layer."""
    value = nn.Parameter(promote_to_float32(weight.read_value()), requires_grad=False)
    if parametrize.is_parametrized(duplicate, weight.attribute):
        # Not `remove_parametrizations`, which modifies the class that the original layer shares.
        duplicate.get_submodule("parametrizations").add_module(weight.attribute, _Constant(value))
    else:
        setattr(duplicate, weight.attribute, value)
