"""Long containers that copy each element when it is read, as a pass reads few of them."""

from collections.abc import Callable, Iterator
from typing import Any


class LazyCopyList(list):
    def __init__(self, values: list[Any], copy_object: Callable[[Any], Any]) -> None:
        super().__init__(list.__iter__(values))
        self._copy_object = copy_object

    def __getitem__(self, index: Any) -> Any:
        return self._copy_object(super().__getitem__(index))

    def __iter__(self) -> Iterator[Any]:
        return map(self._copy_object, super().__iter__())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list.copy(self),)

    def pop(self, index: Any = -1) -> Any:
        return self._copy_object(super().pop(index))


class LazyCopyDict(dict):
    """Its keys are shared with the original."""

    def __init__(self, entries: dict[Any, Any], copy_object: Callable[[Any], Any]) -> None:
        super().__init__(dict.items(entries))
        self._copy_object = copy_object

    def __getitem__(self, key: Any) -> Any:
        return self._copy_object(super().__getitem__(key))

    def __iter__(self) -> Iterator[Any]:  # overridden so that `dict(self)` calls `__getitem__`
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(super().items()),)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def pop(self, *args: Any) -> Any:
        return self._copy_object(super().pop(*args))

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()
