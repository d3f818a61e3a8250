"""Substitutes for the objects that a disposable copy must not reach, such as the Trainer."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Self


class UncopyableError(ValueError):
    """Code that ran on a copy needs an object that cannot be copied."""


class NoOp:
    """Accepts any call on any attribute and does nothing. Reading data from it raises."""

    def __init__(self, type_name: str = "logger") -> None:
        self._type_name = type_name

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):  # libraries probe for protocols such as `__array__`
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Self:
        return self

    __getitem__ = __setitem__ = __enter__ = __iter__ = __call__

    def __exit__(self, *args: Any) -> None:
        pass

    def __bool__(self) -> bool:
        return False

    def __next__(self) -> NoReturn:
        raise UncopyableError(f"it reads from a `{self._type_name}`, which cannot be copied")


class ReadOnlyStub:
    """Has copies of ``original``'s attributes, made on first access, and methods that do nothing.

    Properties are evaluated on the stub, so no code runs on ``original``.
    """

    experiment = NoOp()  # a logger's property would start a run

    def __init__(self, original: Any, copy_object: Callable[[Any], Any]) -> None:
        self._stub_original = original
        self._stub_copy_object = copy_object

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance(self.logger, WandbLogger)`
        return type(self._stub_original)

    def __getattr__(self, name: str) -> Any:
        original = self._stub_original
        value = inspect.getattr_static(original, name)
        if isinstance(value, property) and value.fget is not None:
            return value.fget(self)
        if inspect.isroutine(value):
            return NoOp(type(original).__name__)
        vars(self)[name] = self._stub_copy_object(value)
        return vars(self)[name]
