"""The record of a failed model, in the results of triage and the audit."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFailure:
    """A model that could not be loaded, run or scored. The field names are stored keys."""

    model: str
    error: str

    @classmethod
    def from_error(cls, model: str, error: Exception) -> ModelFailure:
        is_self_explanatory = isinstance(error, ValueError | OSError | ImportError)
        reason = str(error) if is_self_explanatory else f"{type(error).__name__}: {error}"
        return cls(model, textwrap.shorten(reason, width=600))
