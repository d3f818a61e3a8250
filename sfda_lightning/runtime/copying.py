"""Copy everything that a user's module or data loader can reach through its attributes.

``copy.deepcopy`` is not enough. It shares closures and weak references, through which the copy
would change the original. It fails on open files and on non-leaf tensors, and it duplicates a
dataset of any size.
"""

from __future__ import annotations

import copy
import io
import threading
import warnings
import weakref
from collections.abc import Iterator
from enum import Enum
from functools import cache
from inspect import Signature
from pathlib import PurePath
from pickle import PicklingError
from queue import Queue, SimpleQueue
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sfda_lightning.runtime.compat import COMPILER_MODULE, disable_persistent_workers
from sfda_lightning.runtime.shared_memory import SharedMemory, has_plain_storage
from sfda_lightning.runtime.stubs import NoOp, ReadOnlyStub

T = TypeVar("T")

# Trainable parameters are always cloned. Other tensors and arrays are shared beyond this total.
MAX_COPIED_BYTES = 2**28
_MAX_EAGER_LIST_LENGTH = 1000

_SCALAR_TYPES = frozenset({NoneType, bool, int, float, complex, str, bytes})
_IMMUTABLE_TYPES = (
    *(type, ModuleType, CodeType, Enum, PurePath, Signature, range),
    *(np.number, np.dtype, torch.dtype, torch.device, torch.Size),
)
_LOCK_FACTORIES = {type(factory()): factory for factory in (threading.Lock, threading.RLock)}

# Types are also classified by the prefix of the module that defines one of their base classes.
_SHARED_MODULES = ("pyarrow", "tokenizers", COMPILER_MODULE)  # immutable, or only a cache
_STUBBED_MODULES = tuple(
    f"{package}.{module}"
    for package in ("lightning.pytorch", "pytorch_lightning")
    for module in ("loggers", "loops.loop", "strategies", "trainer.trainer")
)
_TRACKER_MODULES = (
    *("aim", "clearml", "comet_ml", "mlflow", "neptune", "wandb"),
    *("tensorboardX", "torch.utils.tensorboard"),
)
_HANDLE_MODULES = ("concurrent", "multiprocessing", "socket")


class ObjectCopier:
    """Copies object graphs. An object that is reached twice is copied once.

    The Trainer, its strategy and its loggers become stubs, and experiment trackers no-ops.

    Args:
        shares_handles: Share the objects that cannot be copied, such as database connections,
            which a dataset only reads. Otherwise they become no-ops, as iterators always do.
        shares_files: Share open files too. Their position is state, unless every read seeks.
    """

    def __init__(self, shares_handles: bool = False, shares_files: bool = False) -> None:
        self.shared_memory = SharedMemory()
        self._shares_handles = shares_handles
        self._shares_files = shares_files
        self._copies: dict[int, Any] = {}  # by id, as the memo of `copy.deepcopy`
        self._originals: list[Any] = []  # so that no id is reused
        self._clones: list[Tensor] = []
        self._remaining_bytes = MAX_COPIED_BYTES

    def copy_object(self, item: T) -> T:
        if type(item) in _SCALAR_TYPES:
            return item
        if id(item) not in self._copies:
            self._register_copy(item, self._create_copy(item))
        return self._copies[id(item)]

    def free_cloned_tensors(self) -> None:
        """Empty the cloned tensors now, as reference cycles would keep them in device memory."""
        for tensor in self._clones:
            tensor.data = tensor.new_empty(0)
        self.forget_copies()

    def forget_copies(self) -> None:
        self._copies.clear()
        self._originals.clear()
        self._clones.clear()
        self.shared_memory.free_private_storages()

    def _register_copy(self, item: Any, duplicate: T) -> T:
        """Record ``duplicate``. A container does so before it is filled, which ends cycles."""
        self._originals.append(item)
        self._copies[id(item)] = duplicate
        return duplicate

    def _create_copy(self, item: Any) -> Any:
        kind: Any = type(item)
        if kind in (list, _LazyCopyList, tuple, dict):
            return self._copy_container(item)
        if kind in weakref.ProxyTypes:  # before `isinstance`, which a proxy forwards
            return self.copy_object(item.__repr__.__self__)
        if isinstance(item, Tensor):
            return self._copy_tensor(item)
        if isinstance(item, nn.Module | Optimizer):
            return self._copy_module_or_optimizer(item)
        if isinstance(item, (*_IMMUTABLE_TYPES, NoOp)) or _is_defined_in(kind, _SHARED_MODULES):
            return item
        if isinstance(item, np.ndarray):
            is_copied = self._reserve_bytes(item.nbytes)
            return item.copy("K") if is_copied else self.shared_memory.share_array(item)
        if isinstance(item, FunctionType | MethodType | BuiltinMethodType | weakref.ref):
            return self._copy_function_or_reference(item)
        if kind is ReadOnlyStub or _is_defined_in(kind, _STUBBED_MODULES):
            return item if kind is ReadOnlyStub else ReadOnlyStub(item, self.copy_object)
        if isinstance(item, Queue | SimpleQueue) or _is_defined_in(kind, _TRACKER_MODULES):
            return NoOp(kind.__name__)
        if isinstance(item, threading.Thread) or _is_defined_in(kind, _HANDLE_MODULES):
            return self._replace_uncopyable(item)
        if kind in _LOCK_FACTORIES:
            return _LOCK_FACTORIES[kind]()
        if isinstance(item, DataLoader):
            return self._copy_data_loader(item)
        return self._copy_by_protocol(item)

    def _copy_container(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(self.copy_object, item))
        if isinstance(item, dict):
            mapping: dict[Any, Any] = self._register_copy(item, {})
            for key, value in list(item.items()):
                mapping[self.copy_object(key)] = self.copy_object(value)
            return mapping
        if len(item) > _MAX_EAGER_LIST_LENGTH:
            return _LazyCopyList(list.copy(item), self)
        values: list[Any] = self._register_copy(item, [])
        values.extend(map(self.copy_object, item))
        return values

    def _reserve_bytes(self, byte_count: int) -> bool:
        if byte_count > self._remaining_bytes:
            return False
        self._remaining_bytes -= byte_count
        return True

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if not has_plain_storage(tensor):
            is_parameter = isinstance(tensor, nn.Parameter)
            return copy.deepcopy(tensor) if is_parameter else tensor.detach().clone()
        if tensor.requires_grad or self._reserve_bytes(tensor.nbytes):
            duplicate = tensor.detach().clone()
        else:
            duplicate = self.shared_memory.share_tensor(tensor)
        if isinstance(tensor, nn.Parameter):
            duplicate = nn.Parameter(duplicate, tensor.requires_grad)
        self._clones.append(duplicate)
        return self._copy_attributes(tensor, duplicate)

    def _copy_attributes(self, item: Any, duplicate: T) -> T:
        self._register_copy(item, duplicate)
        for name, value in list(vars(item).items()):
            vars(duplicate)[name] = self.copy_object(value)
        return duplicate

    def _copy_module_or_optimizer(self, item: nn.Module | Optimizer) -> Any:
        if isinstance(item, nn.parallel.DistributedDataParallel):
            return self.copy_object(item.module)
        if isinstance(item, torch.jit.ScriptModule):  # its state is in C++
            script = copy.deepcopy(item)
            for original_layer, layer in zip(item.modules(), script.modules(), strict=True):
                for name, parameter in original_layer.named_parameters(recurse=False):
                    setattr(layer, name, self.copy_object(parameter))
            return script
        # Not by their `__getstate__`, which drops attributes or raises.
        return self._copy_attributes(item, _disable_finalizer(object.__new__(type(item))))

    def _copy_data_loader(self, loader: DataLoader) -> DataLoader:
        duplicate = self._register_copy(loader, _disable_finalizer(object.__new__(type(loader))))
        vars(duplicate).update(vars(loader))  # DataLoader rejects assignment to its samplers
        disable_persistent_workers(duplicate)
        has_standard_workers = loader.num_workers and type(loader).__iter__ is DataLoader.__iter__
        if has_standard_workers:  # each worker process has its own copy
            for item in (loader.dataset, loader.collate_fn, loader.worker_init_fn):
                self._register_copy(item, self._copies.get(id(item), item))
        vars(duplicate).update(self.copy_object(dict(vars(duplicate))))
        duplicate.generator = torch.Generator("cpu").manual_seed(0)
        return duplicate

    def _copy_function_or_reference(self, item: Any) -> Any:
        if isinstance(item, FunctionType):
            return self._copy_function(item)
        if isinstance(item, weakref.ref):
            target = item()
            return item if target is None else type(item)(self.copy_object(target))
        owner = self.copy_object(item.__self__)
        if owner is item.__self__:
            return item
        if isinstance(item, BuiltinMethodType) or type(owner) in (ReadOnlyStub, NoOp):
            return getattr(owner, item.__name__, NoOp())
        return MethodType(self.copy_object(item.__func__), owner)

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Copy the closure, the default arguments, and the modules in global variables."""
        namespace = function.__globals__
        names = function.__code__.co_names
        modules = {
            key: namespace[key] for key in names if isinstance(namespace.get(key), nn.Module)
        }
        is_local = "<" in function.__code__.co_qualname
        if not modules and (not is_local or namespace.get(function.__name__) is function):
            return function
        # The cells are filled last, as they may lead back to this function.
        cells = function.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new_cells:
            self._register_copy(cell, CellType())
        closure = tuple(self._copies[id(cell)] for cell in cells)
        namespace = dict(namespace) if modules else namespace
        duplicate = FunctionType(function.__code__, namespace, function.__name__, None, closure)
        duplicate.__qualname__ = function.__qualname__
        self._copy_attributes(function, duplicate)
        duplicate.__defaults__ = self.copy_object(function.__defaults__)
        duplicate.__kwdefaults__ = self.copy_object(function.__kwdefaults__)
        namespace.update(self.copy_object(modules))
        for cell in new_cells:
            if cell != CellType():  # which is empty
                self._copies[id(cell)].cell_contents = self.copy_object(cell.cell_contents)
        return duplicate

    def _copy_by_protocol(self, item: Any) -> Any:
        """Copy ``item`` as the ``copy`` module would, but its contents with this copier."""
        try:
            if hasattr(type(item), "__deepcopy__"):
                return item.__deepcopy__(self._copies)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                reduced = item.__reduce_ex__(4)
        except (TypeError, ValueError, RuntimeError, PicklingError):
            return self._replace_uncopyable(item)
        if isinstance(reduced, str):  # the name of a global constant
            return item
        fields: list[Any] = [*reduced, None, None, None]  # the last three are optional
        construct, args, state, elements, entries = fields[:5]
        duplicate = construct(*map(self.copy_object, args))
        if duplicate is item:
            return item
        self._register_copy(item, _disable_finalizer(duplicate))
        if state is not None:
            _set_object_state(duplicate, self.copy_object(state))
        for element in elements or ():
            duplicate.append(self.copy_object(element))
        for key, value in entries or ():
            duplicate[self.copy_object(key)] = self.copy_object(value)
        return duplicate

    def _replace_uncopyable(self, item: Any) -> Any:
        if isinstance(item, io.IOBase):
            is_shared = self._shares_files
        else:
            is_shared = self._shares_handles and not isinstance(item, Iterator)
        return item if is_shared else NoOp(type(item).__name__)


class _LazyCopyList(list):
    """A long list that copies each element when it is read, as a pass reads few samples."""

    def __init__(self, values: list[Any], copier: ObjectCopier) -> None:
        super().__init__(values)
        self._copier = copier

    def __getitem__(self, index: Any) -> Any:
        return self._copier.copy_object(super().__getitem__(index))

    def __iter__(self) -> Iterator[Any]:
        return map(self._copier.copy_object, super().__iter__())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list.copy(self),)

    def pop(self, index: Any = -1) -> Any:
        return self._copier.copy_object(super().pop(index))


def copy_object_graph(item: T) -> T:
    """Return a copy of ``item`` for reading. Its large frozen tensors may be shared."""
    return ObjectCopier().copy_object(item)


@cache
def _is_defined_in(kind: type, module_names: tuple[str, ...]) -> bool:
    prefixes = tuple(f"{name}." for name in module_names)
    return any(f"{base.__module__}.".startswith(prefixes) for base in kind.__mro__)


def _set_object_state(item: Any, state: Any) -> None:
    if hasattr(type(item), "__setstate__"):
        item.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(item).update(attributes)
    for name, value in slots.items():
        object.__setattr__(item, name, value)


def _disable_finalizer(duplicate: T) -> T:
    """Keep a copy's ``__del__`` from closing a handle or deleting a file of the original."""
    kind: Any = type(duplicate)
    if isinstance(getattr(kind, "__del__", None), FunctionType):
        object.__setattr__(duplicate, "__class__", _derive_class_without_finalizer(kind))
    return duplicate


@cache
def _derive_class_without_finalizer(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": NoOp()})
