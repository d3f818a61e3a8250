"""Split, map and index batches of any layout."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from sfda_lightning.runtime.compat import map_pytree_leaves

_INPUT_KEYS = ("image", "images", "img", "imgs", "input", "inputs", "x", "features", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y", "class", "cls", "class_id")


def unpack_inputs_and_labels(
    batch: Any, input_keys: tuple[str, ...] | None = None
) -> tuple[Any, Any] | None:
    """Return (inputs, labels) of one item or a whole batch, or None if its layout is unknown.

    In a dict, ``input_keys`` take precedence over the default keys. If ``input_keys`` is None,
    the inputs are optional, and are None if several entries could hold them.
    """
    if isinstance(batch, tuple) and hasattr(batch, "_asdict"):
        by_name = unpack_inputs_and_labels(batch._asdict(), input_keys)
        return (
            by_name
            if by_name and by_name[0] is not None
            else unpack_inputs_and_labels(tuple(batch))
        )
    if isinstance(batch, tuple | list):
        return (batch[0], batch[1]) if len(batch) >= 2 else None
    if not isinstance(batch, Mapping):
        return None
    keys = {str(key).lower(): key for key in batch}
    label_key = next((keys[name] for name in _LABEL_KEYS if name in keys), None)
    if label_key is None:
        return None
    other_keys = [key for key in batch if key != label_key]
    matching_keys = [keys[name] for name in (*(input_keys or ()), *_INPUT_KEYS) if name in keys]
    if matching_keys or len(other_keys) == 1:
        inputs = batch[(matching_keys or other_keys)[0]]
    elif "input_ids" in batch:  # a tokenizer's output
        inputs = {key: batch[key] for key in other_keys}
    elif input_keys is None:
        inputs = None
    else:
        return None
    return inputs, batch[label_key]


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Return a batch with ``function`` applied to each tensor. Other values are unchanged."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        return _map_container_items(partial(map_tensors, function), leaf)

    return map_pytree_leaves(map_leaf, batch)


def strip_tensor_subclass(tensor: Tensor) -> Tensor:
    """Return a plain tensor with the same memory, as a subclass may redefine any operation."""
    # A subclass with its own dispatch is a wrapper, and has no memory without it.
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor if type(tensor) is Tensor or is_wrapper else tensor.as_subclass(Tensor)


def select_batch_rows_to_device(batch: Any, rows: Tensor, batch_size: int, device: Any) -> Any:
    """Copy a batch to ``device``, keeping ``rows`` of the tensors and lists of ``batch_size``."""

    def has_one_row_per_sample(value: Any) -> bool:
        return isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (batch_size,)

    def is_sample_list(value: Any) -> bool:
        """Whether ``value`` holds strings or ragged samples, as opposed to fields or views."""
        if value is batch or type(value) not in (list, tuple) or len(value) != batch_size:
            return False
        return not all(map(has_one_row_per_sample, value))

    def select_rows(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensor = strip_tensor_subclass(value)
            is_stripped = tensor is not value
            if has_one_row_per_sample(tensor):
                tensor = tensor[rows.to(tensor.device)]
            tensor = tensor.to(device)
            if is_stripped:  # the step may need the subclass and its metadata
                tensor = tensor.as_subclass(type(value))
                vars(tensor).update(select_rows(vars(value)))
            return tensor
        if has_one_row_per_sample(value):
            return value[rows.tolist()]
        if is_sample_list(value):
            samples = type(value)(value[row] for row in rows.tolist())
            return map_tensors(lambda tensor: tensor.to(device, copy=True), samples)
        return _map_container_items(select_rows, value)

    return select_rows(batch)


def _map_container_items(function: Callable[[Any], Any], container: Any) -> Any:
    """Return a copy with ``function`` applied to each item. Any other value is unchanged."""
    if isinstance(container, tuple | list):
        items = map(function, container)
        return getattr(container, "_make", type(container))(items)
    if isinstance(container, MutableMapping) or is_dataclass(container):  # such as a BatchEncoding
        container = copy.copy(container)
        fields = container if isinstance(container, MutableMapping) else vars(container)
        for key, value in list(fields.items()):
            fields[key] = function(value)
    return container
