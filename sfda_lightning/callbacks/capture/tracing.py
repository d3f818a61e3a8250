"""Run one step and record its data flow from the batch through the layers to the loss."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sfda_lightning.callbacks.capture.hooks import get_named_layers
from sfda_lightning.callbacks.capture.labels import (
    BatchPath,
    LabelMask,
    LabelReader,
    has_label_shape,
    iter_tensors_with_paths,
)
from sfda_lightning.callbacks.capture.losses import LossCall
from sfda_lightning.callbacks.capture.origins import OriginTable, find_slice_layout
from sfda_lightning.callbacks.capture.trace import Comparison, ModuleCall, TensorOrigin, Trace
from sfda_lightning.callbacks.weights.adapter_detection import classify_adapted_modules
from sfda_lightning.runtime.batches import strip_tensor_subclass
from sfda_lightning.runtime.compat import list_nested_tensors

_WEIGHTED_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_MASK_OPS = {"mul", "__mul__", "__rmul__", "__getitem__", "where", "masked_select"}
_MAX_COMPARISONS_PER_HEAD = 8


def trace_step_dataflow(
    module: nn.Module, step: Callable[[], object], batch: Any, reader: LabelReader
) -> Trace:
    """Trace ``step``, which runs on ``batch``. ``module`` must be a disposable copy."""
    tracer = _Tracer(batch, classify_adapted_modules(module))
    with tracer:  # records which batch tensors a `batch_fn` derives the labels from
        labels = reader.split_batch(batch)[1]
    tracer.set_default_labels(labels if has_label_shape(labels) else None)
    vars(module)["manual_backward"] = tracer.record_training_loss
    with ExitStack() as stack:
        for name, layer in get_named_layers(module).items():
            if not isinstance(layer, torch.jit.ScriptModule):  # which does not support hooks
                hook = partial(tracer.record_module_call, name)
                stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        try:
            with tracer:
                result = step()
            tracer.record_training_loss(
                result.get("loss") if isinstance(result, Mapping) else result
            )
        except Exception as error:  # the partial trace may be sufficient
            tracer.trace.error = error
    return tracer.trace


def has_weight_matrix(layer: nn.Module) -> bool:
    if isinstance(layer, _WEIGHTED_LAYERS):
        return True
    return not any(layer.children()) and any(weight.ndim > 1 for weight in layer.parameters())


def has_same_values(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal, ignoring shape, dtype and device."""
    return torch.equal(first.flatten().float().cpu(), second.flatten().float().cpu())


def _try_reshape_to_matrix(value: Any) -> Tensor | None:
    """Reshape a tensor to (rows, width), or return None if a further axis is not of size 1."""
    if not isinstance(value, Tensor) or not value.ndim or value.shape[2:].numel() != 1:
        return None
    value = strip_tensor_subclass(value).detach()
    return value[:, None] if value.ndim == 1 else value.flatten(1)


def _copy_operand(tensor: Tensor) -> Tensor:
    return strip_tensor_subclass(tensor).detach().clone()


class _Tracer(TorchFunctionMode):
    """Propagates a ``TensorOrigin`` through every torch operation, and fills in ``trace``."""

    def __init__(self, batch: Any, adapted_roles: dict[nn.Module, str]) -> None:
        super().__init__()
        self.trace = Trace()
        self._adapted_roles = adapted_roles
        self._batch_tensors = dict(iter_tensors_with_paths(batch))
        self._candidate_masks: dict[BatchPath, Tensor] = {}
        self._labels: Tensor | None = None
        self._parameter_aliases = WeakIdKeyDictionary()
        self._origins = OriginTable()
        self._merge_origins = self._origins.merge_origins
        for path, tensor in self._batch_tensors.items():
            self._origins.set_origin(tensor, TensorOrigin(batch_paths=frozenset([path])))
        self._input_paths: set[BatchPath] = set()
        self._layer_names: dict[nn.Module, str] = {}
        self._call_counts: Counter[str] = Counter()
        self._loss_count = 0
        self._loss_terms: list[tuple[TensorOrigin, Tensor]] = []
        self._is_paused = False

    def set_default_labels(self, labels: Tensor | None) -> None:
        label_paths = self.trace.label_paths = self._merge_origins(labels).batch_paths
        self._labels = None if labels is None else _copy_operand(labels)
        # A matrix in the labels' position may be a second view.
        has_scalar_labels = labels is not None and labels.shape[1:].numel() == 1
        for path, tensor in self._batch_tensors.items():
            if path not in label_paths or not has_scalar_labels or tensor.shape[1:].numel() > 1:
                self._origins.set_origin(
                    tensor, TensorOrigin(batch_paths=frozenset([path]), reads_inputs=True)
                )
            is_like_labels = labels is not None and tensor.shape == labels.shape
            # One scalar per sample may be a group or an id.
            if is_like_labels and path not in label_paths and not has_scalar_labels:
                self._candidate_masks[path] = _copy_operand(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        operands = list_nested_tensors((args, kwargs))
        origin = self._origins.compute_result_origin(name, args, kwargs, self.trace.label_paths)
        if call := LossCall.parse_loss_call(func, args, kwargs):
            self._record_loss_call(call)
        elif origin.batch_paths & self.trace.label_paths and not origin.is_product:
            self._record_custom_comparison(name, operands)
        if self._candidate_masks and (call or name in _MASK_OPS):
            self._record_label_mask(operands)
        result = func(*args, **kwargs)
        self._record_parameter_writes(name, args, result)
        if name == "broadcast_tensors":  # as `torch.distributions` calls on values and parameters
            for tensor, operand in zip(result, operands, strict=True):
                self._origins.set_origin(tensor, self._merge_origins(operand))
            return result
        if _is_first_scalar_loss(result, origin):
            origin |= TensorOrigin(is_loss_term=True)
            self._loss_terms.append((origin, result))
            result = result.clone()  # the step may accumulate the other terms in place
        for tensor in list_nested_tensors(args[0] if name == "__setitem__" else result):
            self._origins.set_origin(tensor, origin)
            if self._labels is not None and origin.layers:
                layout = find_slice_layout(name, args, tensor, len(self._labels))
                if layout is not None:
                    self._origins.set_origin(
                        tensor, replace(origin, row_layouts=frozenset([layout]))
                    )
        return result

    def record_module_call(
        self, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        """Forward hook. A layer with several names counts as weighted only under the first."""
        self._is_paused = True
        inputs = list_nested_tensors((args, kwargs))
        origin = self._merge_origins(inputs)
        role = self._adapted_roles.get(layer)
        has_weights = role != "inner" if role else has_weight_matrix(layer)
        is_weighted = has_weights and self._layer_names.setdefault(layer, name) == name
        input_matrix = _try_reshape_to_matrix(inputs[0]) if inputs and is_weighted else None
        output_matrix = _try_reshape_to_matrix(output)
        call = ModuleCall(
            name,
            position=len(self.trace.calls),
            index=self._call_counts[name],
            origin=origin,
            input=None if input_matrix is None else inputs[0],
            output=None if output_matrix is None else output_matrix.clone(),
            is_weighted=is_weighted,
            is_dense=(role == "dense" or isinstance(layer, nn.Linear)) and input_matrix is not None,
        )
        self.trace.calls.append(call)
        self._call_counts[name] += 1
        if is_weighted:
            label_paths = self._record_layer_inputs(origin)
            origin = replace(
                origin, layers=frozenset([name]), batch_paths=label_paths, is_product=False
            )
        for _, tensor in iter_tensors_with_paths(output):
            output_origin = origin if is_weighted else self._merge_origins(tensor)
            self._origins.set_origin(
                tensor, output_origin | TensorOrigin(call_bits=1 << call.position)
            )
        self._is_paused = False

    def record_training_loss(self, loss: Any, *args: Any, **kwargs: Any) -> None:
        """Add each term's coefficient in ``loss`` to the weights. Replaces the backward pass."""
        if not isinstance(loss, Tensor) or not loss.requires_grad or not self._loss_terms:
            return
        self._is_paused = True
        weights = self.trace.loss_weights
        with suppress(RuntimeError):  # an in-place operation has overwritten a saved tensor
            terms = [term for _, term in self._loss_terms]
            gradients = torch.autograd.grad(
                loss, terms, torch.ones_like(loss), retain_graph=True, allow_unused=True
            )
            for (origin, term), gradient in zip(self._loss_terms, gradients, strict=True):
                for name in origin.layers if gradient is not None else ():
                    # A negative term is a log-likelihood, whose coefficient is negative too.
                    weight = abs(gradient.item()) if term.item() < 0 else gradient.item()
                    weights[name] = weights.get(name, 0) + weight
        self._is_paused = False

    def _record_layer_inputs(self, origin: TensorOrigin) -> frozenset[BatchPath]:
        """Return the paths of the labels that a weighted layer reads, as a margin head does."""
        trace = self.trace
        has_matrix_labels = self._labels is not None and self._labels.shape[1:].numel() > 1
        if not origin.layers:  # a first layer takes inputs, and at most a class to embed
            tensors = self._batch_tensors
            trace.label_paths -= {
                path
                for path in origin.batch_paths
                if has_matrix_labels or tensors[path].shape[1:].numel() > 1
            }
        self._input_paths |= origin.batch_paths - trace.label_paths
        return origin.batch_paths & trace.label_paths

    def _record_loss_call(self, call: LossCall) -> None:
        index = self._loss_count
        self._loss_count += 1
        origin = self._merge_origins(call.input)
        target_origin = self._merge_origins(call.target)
        paths = target_origin.batch_paths
        uses_labels = bool(paths & self.trace.label_paths)
        if target_origin.layers or paths & self._input_paths or call.target.ndim > 2:
            # A teacher's output, a reconstruction, or a dense target such as a segmentation.
            if uses_labels and call.target.ndim <= 2 and not origin.is_product:
                self.trace.comparisons.append(Comparison(origin))
            return
        label_path = next(iter(paths)) if len(paths) == 1 else None
        if paths and not uses_labels and label_path is None:
            return
        if not paths:  # built outside torch, or else constant, or the indices of a contrastive loss
            if self._labels is None or origin.is_product:
                return
            values = _copy_operand(call.target).flatten().msort()
            if not has_same_values(values, self._labels.flatten().msort()):
                return
            uses_labels = len(self._labels.unique()) > 1
        comparison = Comparison(
            origin,
            _copy_operand(call.outputs),
            _copy_operand(call.decoded_target),
            is_target_reordered=target_origin.is_reordered,
            uses_default_labels=uses_labels,
            label_path=label_path,
            loss_call=call,
            loss_index=index,
        )
        self.trace.comparisons.append(comparison)

    def _record_custom_comparison(self, name: str, operands: list[Tensor]) -> None:
        """Record an operation that takes both a layer's output and the labels."""
        pairs = [(tensor, self._merge_origins(tensor)) for tensor in operands]
        output_pairs = [pair for pair in pairs if pair[1].layers and not pair[1].is_loss_term]
        target_pairs = [
            (tensor, origin)
            for tensor, origin in pairs
            if not origin.layers and origin.batch_paths & self.trace.label_paths
        ]
        if not output_pairs or not target_pairs:
            return
        (outputs, origin), (target, target_origin) = output_pairs[0], target_pairs[0]
        comparisons = self.trace.comparisons
        previous_count = sum(bool(item.origin.layers & origin.layers) for item in comparisons)
        is_weighting = previous_count and origin.batch_paths & self.trace.label_paths
        if is_weighting or previous_count >= _MAX_COMPARISONS_PER_HEAD:
            return
        if not outputs.is_floating_point() or target.dtype == torch.bool:
            comparisons.append(Comparison(origin))
            return
        copies = _copy_operand(outputs), _copy_operand(target)
        comparisons.append(Comparison(origin, *copies, name, target_origin.is_reordered))

    def _record_parameter_writes(self, name: str, args: Any, result: Any) -> None:
        """Detect an operation that overwrites a parameter, also through ``data`` or ``detach``."""
        aliases = self._parameter_aliases
        if any(
            isinstance(item, nn.Parameter) or item in aliases
            for item in list_nested_tensors(args[:1])
        ):
            if name in ("__get__", "detach") and isinstance(result, Tensor):
                aliases[result] = True
            self.trace.overwrites_weights |= name in ("__set__", "copy_", "_foreach_copy_")

    def _record_label_mask(self, operands: list[Tensor]) -> None:
        """Detect another batch tensor that selects or weights the labels."""
        if not self._merge_origins(operands).batch_paths & self.trace.label_paths:
            return
        for tensor, (path, mask) in product(operands, self._candidate_masks.items()):
            origin = self._merge_origins(tensor)
            if not origin.layers and origin.batch_paths == {path}:
                is_nonzero = strip_tensor_subclass(tensor) != 0
                if has_same_values(is_nonzero, mask != 0):
                    self.trace.mask = self.trace.mask or LabelMask(path, marks_known=True)
                elif has_same_values(is_nonzero, mask == 0):
                    self.trace.mask = self.trace.mask or LabelMask(path, marks_known=False)


def _is_first_scalar_loss(result: Any, origin: TensorOrigin) -> bool:
    is_supervised = bool(origin.layers and origin.batch_paths) and not origin.is_loss_term
    return is_supervised and isinstance(result, Tensor) and result.requires_grad and not result.ndim
