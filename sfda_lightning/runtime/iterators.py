"""Replace an iterator whose position cannot be copied with a new one over copies of its sources."""

import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, GeneratorType
from typing import Any

from sfda_lightning.runtime.compat import create_loader_from_iterator, is_loader_iterator


def is_restartable(item: Any) -> bool:
    """Whether ``item`` is a loader's iterator, or a generator that has all of its arguments."""
    if type(item) is not GeneratorType:
        return is_loader_iterator(item)
    if item.gi_frame is None:
        return False
    arguments = inspect.getargvalues(item.gi_frame)
    names = [*arguments.args, *item.gi_code.co_freevars]
    has_variadic_arguments = arguments.varargs or arguments.keywords
    return not has_variadic_arguments and all(name in arguments.locals for name in names)


def restart_iterator(item: Any, copy_object: Callable[[Any], Any]) -> Iterator[Any]:
    """Iterate as ``item`` did from its start. Nothing is copied before the first ``next``."""
    if type(item) is not GeneratorType:
        yield from copy_object(create_loader_from_iterator(item))
        return
    code, frame = item.gi_code, item.gi_frame
    assert frame is not None
    variables = dict(frame.f_locals)
    closure = tuple(CellType(variables[name]) for name in code.co_freevars)
    function = copy_object(FunctionType(code, frame.f_globals, closure=closure))
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    args = [copy_object(variables[name]) for name in names[: code.co_argcount]]
    kwargs = {name: copy_object(variables[name]) for name in names[code.co_argcount :]}
    yield from function(*args, **kwargs)
