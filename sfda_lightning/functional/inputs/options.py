"""The options that define a score, validated once for the function, the metric and the callback."""

from dataclasses import dataclass
from numbers import Integral, Real

import torch

from sfda_lightning.choices import PaperRule, Task, Variant, check_choice


@dataclass(frozen=True)
class SFDAOptions:
    """The keywords of :func:`~sfda_lightning.functional.sfda`, validated on construction."""

    variant: Variant = "heldout"
    shrinkage: float | PaperRule | None = None
    rounds: int = 1
    ignore_index: int | None = None
    task: Task = "classification"

    def __post_init__(self) -> None:
        check_choice("variant", self.variant, Variant)
        check_choice("task", self.task, Task)
        if isinstance(self.shrinkage, str) and self.variant == "paper":
            check_choice("shrinkage", self.shrinkage, PaperRule)
        elif self.shrinkage is not None and not (
            isinstance(self.shrinkage, Real) and 0 <= float(self.shrinkage) <= 1
        ):
            raise ValueError(
                f"`shrinkage` must be None or a number from 0 to 1, got {self.shrinkage!r}. "
                'Only `sfda` with `variant="paper"` takes named rules.'
            )
        if not isinstance(self.rounds, Integral) or not 0 <= self.rounds <= 100:
            raise ValueError(f"`rounds` must be an integer from 0 to 100, got {self.rounds!r}.")
        if self.ignore_index is not None and not isinstance(self.ignore_index, Integral):
            raise ValueError(f"`ignore_index` must be an integer, got {self.ignore_index!r}.")

    @property
    def score_lower_bound(self) -> float:
        """A finite lower bound on this variant's score."""
        return torch.finfo(torch.float32).min if self.variant == "paper" else 0.0


@dataclass(frozen=True)
class OutputOptions:
    """Outputs to compute in addition to the score. Each costs time, so both default to off."""

    predictions: bool = False
    projection: bool = False


SCORE_ONLY = OutputOptions()
