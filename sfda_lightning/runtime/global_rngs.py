"""Give a copy its own state of the random number generators in global and class variables."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_RNG_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class GlobalRngs:
    """The generators that copied code can reach by name, such as ``rng = default_rng(0)``."""

    def __init__(self) -> None:
        self._visited_owners: set[Any] = set()
        self._inactive_states: dict[Any, Any] = {}  # the originals' inside `use_private_states`

    def register_class(self, kind: type) -> None:
        """Find the generators of ``kind``, of its bases and of the modules that define them."""
        for base in () if kind in self._visited_owners else kind.__mro__:
            self._register_namespace(base, vars(base))
            self.register_module(base.__module__)

    def register_module(self, name: str) -> None:
        self._register_namespace(name, getattr(sys.modules.get(name), "__dict__", {}))

    @contextmanager
    def use_private_states(self) -> Iterator[None]:
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def _register_namespace(self, owner: Any, namespace: Mapping[str, Any]) -> None:
        if owner in self._visited_owners:
            return
        self._visited_owners.add(owner)
        for value in list(namespace.values()):
            kind = type(value)  # `isinstance` would evaluate a lazy proxy
            if issubclass(kind, _RNG_TYPES) and kind is not random.SystemRandom:
                self._inactive_states.setdefault(value, _get_rng_state(value))

    def _swap_states(self) -> None:
        for rng, state in list(self._inactive_states.items()):
            self._inactive_states[rng] = _get_rng_state(rng)
            _set_rng_state(rng, state)


def _get_rng_state(rng: Any) -> Any:
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    if isinstance(rng, np.random.RandomState):
        return rng.get_state(legacy=False)
    return rng.getstate() if isinstance(rng, random.Random) else rng.get_state()


def _set_rng_state(rng: Any, state: Any) -> None:
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(rng, random.Random):
        rng.setstate(state)
    else:
        rng.set_state(state)
