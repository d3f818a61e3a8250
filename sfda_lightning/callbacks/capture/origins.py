"""Propagate the origin of tensors through torch operations."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfda_lightning.callbacks.capture.hooks import RowLayout, list_row_layouts
from sfda_lightning.callbacks.capture.labels import BatchPath
from sfda_lightning.callbacks.capture.losses import PAIRWISE_LOSSES
from sfda_lightning.callbacks.capture.trace import TensorOrigin
from sfda_lightning.runtime.batches import strip_tensor_subclass
from sfda_lightning.runtime.compat import list_nested_tensors

_MATMULS = {"matmul", "__matmul__", "mm", "bmm", "einsum", "linear", "cdist", "cosine_similarity"}
_PRODUCTS = _MATMULS | PAIRWISE_LOSSES
_REORDERING_OPS = {"flip", "flipud", "roll", "sort", "stack", "cat"}
_SLICING_OPS = {"__getitem__", "chunk", "narrow", "split", "tensor_split"}


class OriginTable:
    """The origin of each live tensor."""

    def __init__(self) -> None:
        self._by_tensor = WeakIdKeyDictionary()
        # `as_subclass` is invisible to a `TorchFunctionMode`, but keeps the storage.
        self._by_storage = WeakIdKeyDictionary()

    def set_origin(self, tensor: Tensor, origin: TensorOrigin) -> None:
        self._by_tensor[tensor] = origin
        if type(tensor) not in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            self._by_storage[_get_storage(tensor)] = origin

    def merge_origins(self, values: Any) -> TensorOrigin:
        """Return the union of the origins of all tensors in ``values``."""
        merged = None
        for tensor in list_nested_tensors(values):
            origin = self._by_tensor.get(tensor)
            if origin is None and self._by_storage and tensor.layout == torch.strided:
                origin = self._by_storage.get(_get_storage(tensor))
            if origin is not None:
                merged = origin if merged is None else merged | origin
        return merged or TensorOrigin()

    def compute_result_origin(
        self, name: str, args: Any, kwargs: Any, label_paths: frozenset[BatchPath]
    ) -> TensorOrigin:
        """Return the origin of the result of the operation ``name``."""
        if name.endswith("_like") or name.startswith("new_"):
            return TensorOrigin()
        if name == "to" or name.endswith("_as"):  # the second tensor gives only a dtype or a shape
            return self.merge_origins(args[:1])
        index = _find_row_index(name, args, kwargs) if args else None
        source = TensorOrigin() if index is None else self.merge_origins(args[0])
        if source.layers or source.batch_paths:  # the rows keep their meaning, whatever the index
            if getattr(index, "dtype", None) == torch.bool:
                return source
            is_by_labels = bool(self.merge_origins(index).batch_paths & label_paths)
            return source | TensorOrigin(is_reordered=True, is_ordered_by_labels=is_by_labels)
        origin = self.merge_origins((args, kwargs))
        if origin.layers and name in _PRODUCTS:
            return origin | TensorOrigin(is_product=True)
        return origin | TensorOrigin(is_reordered=True) if name in _REORDERING_OPS else origin


def find_slice_layout(name: str, args: Any, result: Tensor, batch_size: int) -> RowLayout | None:
    """Return the layout of ``result`` in ``args[0]``, if it is a slice of one row per sample."""
    if name not in _SLICING_OPS or not args or result.layout != torch.strided:
        return None
    source, result = strip_tensor_subclass(args[0]), strip_tensor_subclass(result)
    if source.ndim < 2 or result.shape != (batch_size, *source.shape[1:]):
        return None
    for layout in list_row_layouts(len(source), batch_size) if len(source) > batch_size else ():
        view = layout.select_views(source, batch_size)[0]
        if view.data_ptr() == result.data_ptr() and view.stride() == result.stride():
            return layout
    return None


def _get_storage(tensor: Tensor) -> torch.UntypedStorage:
    return strip_tensor_subclass(tensor).untyped_storage()


def _find_row_index(name: str, args: Any, kwargs: Any) -> Any:
    """Return the index with which an operation selects whole rows of ``args[0]``, or None."""
    if name == "__getitem__":
        index, *others = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
        is_vector = isinstance(index, list) or getattr(index, "ndim", None) == 1
        return index if is_vector and not list_nested_tensors(others) else None
    if name in ("index_select", "gather"):
        arguments = dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
        return arguments["index"] if arguments["dim"] == 0 else None
    return None
