"""Training runs and their records, in the current format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Point = dict[str, float]  # the values measured at one `epoch` and `step`
Record = dict[str, Any]  # one callback's JSON file; docs/report.md lists its keys


@dataclass(eq=False)
class Run:
    """The records that the callbacks of one training run wrote."""

    directory: Path
    name: str = ""
    sfda_records: list[Record] = field(default_factory=list)
    reachability: Record | None = None

    @property
    def records(self) -> list[Record]:
        return [*self.sfda_records, *filter(None, [self.reachability])]

    @property
    def about(self) -> dict[str, Any]:
        return self.records[0]["about"]

    @property
    def configuration(self) -> str:
        """A key that is equal for runs that differ only in their seed."""
        return self.about["model"] + self.about["configuration"]

    @property
    def frozen_score(self) -> float | None:
        return get_frozen_score(self._score_history)

    @property
    def definitions(self) -> list[str]:
        """The distinct score definitions, in order. The frozen score has the first."""
        return list(dict.fromkeys(self.sfda_records[0]["definitions"] if self.sfda_records else []))

    @property
    def first_passage(self) -> dict[float, int | None]:
        passage = (self.reachability or {})["first_passage"]
        return dict(zip(passage["thresholds"], passage["steps"], strict=True))

    @property
    def epoch_count(self) -> float:
        return max((point["epoch"] for point in self._last_points), default=0.0)

    @property
    def step_count(self) -> int:
        return max((int(point["step"]) for point in self._last_points), default=0)

    @property
    def final_point(self) -> Point:
        """The first ``SFDACallback``'s last point. Empty if it has no valid score."""
        history = self._score_history
        return history[-1] if history and has_valid_score(history[-1]) else {}

    def get_final_metric(self, key: str) -> float | None:
        """Return ``key`` of the last point, or None if that point has no valid score."""
        return self.final_point.get(key)

    @property
    def _score_history(self) -> list[Point]:
        return self.sfda_records[0]["history"] if self.sfda_records else []

    @property
    def _last_points(self) -> list[Point]:
        return [record["history"][-1] for record in self.records if record["history"]]


def get_class_name(class_names: Sequence[str] | None, label: int) -> str:
    return str(class_names[label] if class_names and 0 <= label < len(class_names) else label)


def has_valid_score(point: Point) -> bool:
    """Whether ``point`` has a measured score, and not the placeholder of a diverged model."""
    return "score" in point and "diverged" not in point and "failed" not in point


def get_frozen_score(history: Sequence[Point]) -> float | None:
    """Return the score before training, or None if ``history`` has no valid one at epoch 0."""
    first = history[0] if history else {}
    return first["score"] if has_valid_score(first) and first["epoch"] == 0 else None


def compute_unconfirmed_score_drop(start: Point, end: Point) -> float:
    """Return the part of the score's drop between two points that the scored rows do not confirm.

    Training rows tell the score's classifier less once the model has memorized them, which lowers
    the score even if no held-out feature changes. ``margin_without_training`` is immune to that.
    """
    start_reference = start.get("margin_without_training")
    end_reference = end.get("margin_without_training", 0)
    if start_reference is None or end_reference <= 1e-6:
        return 0.0
    retained_fraction = end_reference / max(end_reference, start_reference)
    expected_margin = retained_fraction * (start["score"] - start["chance"])
    return max(0.0, expected_margin - (end["score"] - end["chance"]))


def split_record_by_score_definition(record: Record) -> dict[str, Record]:
    """Split an ``SFDACallback`` record into one record for each score definition."""
    segments: dict[str, Record] = {}
    for definition, point in zip(record["definitions"], record["history"], strict=True):
        segment = segments.setdefault(definition, record | {"history": [], "definitions": []})
        segment["history"].append(point)
        segment["definitions"].append(definition)
    return segments
