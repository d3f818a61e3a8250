"""Let a copy read large arrays and tensors without copying them, and keep its writes off them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sfda_lightning.runtime.compat import (
    intercept_operators,
    list_written_tensors,
    map_pytree_leaves,
)

_StorageKey = tuple[torch.device, int, int]  # the device, the address and the byte count


class SharedMemory:
    """The memory that a copy shares with its original. Tensors in it are copied on write."""

    def __init__(self) -> None:
        self._regions: set[_StorageKey] = set()
        self._private_storages: dict[_StorageKey, torch.UntypedStorage] = {}
        self._guard_stack: ExitStack | None = None

    def share_tensor(self, tensor: Tensor) -> Tensor:
        """Return an alias of ``tensor``, which is safe to write to inside ``copy_on_write``."""
        self._add_region(_get_storage_key(tensor))
        return tensor.data  # unlike `detach`, it has a separate version counter

    def share_array(self, array: np.ndarray) -> np.ndarray:
        """Return a read-only view of ``array``."""
        # `torch.from_numpy` ignores the flag, so the array's memory is guarded as well.
        start = array.ctypes.data
        extents = zip(array.shape, array.strides, strict=True)
        byte_count = array.itemsize + sum((size - 1) * stride for size, stride in extents)
        self._add_region((torch.device("cpu"), start, byte_count))
        view = array.view()
        view.flags.writeable = False
        return view

    @property
    def is_empty(self) -> bool:
        return not self._regions

    @contextmanager
    def copy_on_write(self) -> Iterator[None]:
        """Redirect each operator that writes to shared memory, and later reads, to a clone."""
        with ExitStack() as self._guard_stack:
            if not self.is_empty:  # the guard slows every operator, so it starts on demand
                self._start_guard()
            try:
                yield
            finally:
                self._guard_stack = None

    def free_private_storages(self) -> None:
        self._private_storages.clear()

    def _add_region(self, region: _StorageKey) -> None:
        if self.is_empty:
            self._start_guard()
        self._regions.add(region)

    def _start_guard(self) -> None:
        if self._guard_stack is not None:
            self._guard_stack.enter_context(intercept_operators(self._run_operator))

    def _run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for tensor in filter(has_plain_storage, list_written_tensors(operator, args, kwargs)):
            key = _get_storage_key(tensor)
            if key not in self._private_storages and self._is_shared(key):
                self._private_storages[key] = tensor.untyped_storage().clone()
        if self._private_storages:
            args, kwargs = map_pytree_leaves(self._redirect_to_private_storage, (args, kwargs))
        return operator(*args, **kwargs)

    def _is_shared(self, key: _StorageKey) -> bool:
        device, address, _ = key
        return any(
            device == region_device and start <= address < start + byte_count
            for region_device, start, byte_count in self._regions
        )

    def _redirect_to_private_storage(self, value: Any) -> Any:
        if not has_plain_storage(value):
            return value
        storage = self._private_storages.get(_get_storage_key(value))
        if storage is None:
            return value
        return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def has_plain_storage(value: Any) -> bool:
    """Whether ``value`` is a dense tensor or parameter, and of no other subclass."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def _get_storage_key(tensor: Tensor) -> _StorageKey:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()
