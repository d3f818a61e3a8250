"""The result of ``compare``."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sfda_lightning.comparison.paired_test import SIGNIFICANCE_LEVEL
from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.ranking.result import Ranking
from sfda_lightning.records import Point

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ComparedRun:
    """One finished fine-tune. docs/compare.md describes the fields."""

    model: str
    seed: int
    frozen_score: float | None
    expected_accuracy: float | None
    validation_accuracy: float
    first_passage: dict[float, int | None]
    history: list[Point]
    checkpoint_path: Path
    cost: dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """The runs, by their model's mean validation metric and then their own, best first.

    docs/compare.md describes the fields.
    """

    runs: list[ComparedRun]
    p_values: dict[str, float]
    validation_samples: int
    test: dict[str, Any] | None
    failed: list[ModelFailure]
    notes: list[str]
    ranking: Ranking
    report_path: Path
    wandb_group: str | None

    @property
    def best(self) -> ComparedRun:
        return self.runs[0]

    @property
    def tied_models(self) -> list[str]:
        """The other models that the paired test cannot tell from the winner."""
        return [model for model, p_value in self.p_values.items() if p_value > SIGNIFICANCE_LEVEL]

    @property
    def cheapest(self) -> ComparedRun:
        """The best run of the model with the fastest inference, among the winner and its ties."""
        candidates = [run for run in self.runs if run.model in (self.best.model, *self.tied_models)]
        return max(candidates, key=lambda run: run.cost["images_per_second"] or 0)

    @property
    def summary(self) -> str:
        """The decision, in sentences."""
        winner = f"Winner: {self.best.model}."
        rows = f"on {self.validation_samples:,} validation images"
        if not self.p_values:
            return f"{winner} No other model was fine-tuned."
        if not self.tied_models:
            return f"{winner} It beats every other model in a paired test {rows}."
        return (
            f"{winner} It is tied with {', '.join(self.tied_models)}: a paired test {rows} "
            f"cannot tell them apart.\nCheapest of the tied models: {self.cheapest.model}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the properties, with the format's ``version``."""
        return {
            "version": FORMAT_VERSION,
            "summary": self.summary,
            "best": asdict(self.best),
            "cheapest": asdict(self.cheapest),
            "tied_models": self.tied_models,
            **asdict(self),
            "ranking": self.ranking.to_dict(),
        }

    def to_json(self) -> str:
        """Return ``to_dict()`` as JSON, which is what ``--json`` prints."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False, default=str)
