"""Rebuild an object by the pickle protocol, also where its class restricts pickling."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

from sfda_lightning.runtime.stubs import NoOp

T = TypeVar("T")


def reconstruct_object(
    item: Any, copy_object: Callable[[Any], Any], register_copy: Callable[[Any, Any], Any]
) -> Any:
    """Copy ``item`` as the ``copy`` module would, but its contents with ``copy_object``."""
    reduced = _reduce_object(item)
    if isinstance(reduced, str):  # the name of a global constant
        return item
    fields: list[Any] = [*reduced, None, None, None]  # the last three are optional
    construct, args, state, elements, entries = fields[:5]
    duplicate = construct(*map(copy_object, args))
    if duplicate is item:
        return item
    register_copy(item, disable_finalizer(duplicate))
    if state is item:  # a dict with `self.__dict__ = self`
        object.__setattr__(duplicate, "__dict__", duplicate)
    elif state is not None:
        _set_object_state(duplicate, copy_object(state))
    for element in elements or ():
        duplicate.append(copy_object(element))
    for key, value in entries or ():
        _set_entry(duplicate, copy_object(key), copy_object(value))
    return duplicate


def disable_finalizer(duplicate: T) -> T:
    """Keep a copy's ``__del__`` from closing a handle or deleting a file of the original."""
    kind: Any = type(duplicate)
    if isinstance(getattr(kind, "__del__", None), FunctionType):
        object.__setattr__(duplicate, "__class__", _derive_class_without_finalizer(kind))
    return duplicate


def _reduce_object(item: Any) -> Any:
    kind = type(item)
    # With no `__setstate__` to undo it, a custom `__getstate__` only drops attributes or raises.
    is_lossy = isinstance(kind.__getstate__, FunctionType) and not hasattr(kind, "__setstate__")
    if is_lossy and kind.__new__ is object.__new__:
        return object.__new__, (kind,), object.__getstate__(item)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return item.__reduce_ex__(4)


def _set_object_state(item: Any, state: Any) -> None:
    if hasattr(type(item), "__setstate__"):
        item.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(item).update(attributes)
    for name, value in slots.items():
        object.__setattr__(item, name, value)


def _set_entry(mapping: Any, key: Any, value: Any) -> None:
    try:
        mapping[key] = value
    except Exception:  # a frozen configuration
        base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
        base.__setitem__(mapping, key, value)


@cache
def _derive_class_without_finalizer(kind: type) -> type:
    return type(kind)(kind.__name__, (kind,), {"__slots__": (), "__del__": NoOp()})
