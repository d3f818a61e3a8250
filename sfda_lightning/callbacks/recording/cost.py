"""A run record's ``cost``."""

import time
from typing import Any

from torch import nn


class TrainingCost:
    """Counts the parameters, and times the fit, with its validation, across resumes.

    Args:
        previous_seconds: The time before this fit, or None if its checkpoint does not store it.
    """

    def __init__(self, previous_seconds: float | None = 0.0) -> None:
        self._previous_seconds = previous_seconds
        self._start_time: float | None = None
        self._parameter_count: int | None = None

    @property
    def training_seconds(self) -> float | None:
        if self._previous_seconds is None or self._start_time is None:
            return self._previous_seconds
        return self._previous_seconds + time.monotonic() - self._start_time

    def start_timer(self, module: nn.Module) -> None:
        self._parameter_count = _count_parameters(module)
        self._start_time = time.monotonic()

    def stop_timer(self) -> None:
        self._previous_seconds = self.training_seconds
        self._start_time = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "parameters": self._parameter_count,
            "training_seconds": self.training_seconds,
            "images_per_second": None,  # inference speed, which the callback does not measure
        }


def _count_parameters(module: nn.Module) -> int:
    """Count as triage does, without the pretrained classifier that a ``Backbone`` keeps unused."""
    weights = set(module.parameters())
    for layer in module.modules():
        if isinstance(used_weights := getattr(layer, "feature_parameters", None), list):
            weights -= set(layer.parameters()) - set(used_weights)
    return sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))
