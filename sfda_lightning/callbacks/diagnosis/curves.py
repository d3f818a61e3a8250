"""A run's history as curves with standard errors, which the diagnosis rules compare.

A missing value reads as NaN. Every comparison with NaN is false, so a rule that lacks an input
reports no finding.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from sfda_lightning.choices import METRIC_NAMES, Task
from sfda_lightning.records import compute_unconfirmed_score_drop, get_frozen_score, has_valid_score

Confusion = Sequence[Sequence[int]]  # a (label, prediction, count) for each nonzero cell

_MIN_STEPS = 10
_MIN_FAULT_DURATION = {"epoch": 3, "step": 1000}  # during training; the shorter one applies


class HistoryPoint(dict[str, float]):
    """One point of the history. Missing and infinite values read as NaN."""

    def __init__(self, values: Mapping[str, float]) -> None:
        super().__init__({key: float(item) for key, item in values.items() if math.isfinite(item)})

    def __missing__(self, key: str) -> float:
        return math.nan

    def get_value_with_standard_error(self, key: str) -> CurveEstimate:
        return CurveEstimate(self[key], self[f"{key}_error"])


@dataclass(frozen=True)
class CurveEstimate:
    """A value and its standard error."""

    value: float
    error: float

    def __sub__(self, other: CurveEstimate) -> CurveEstimate:
        """Assume independence, which overestimates the error for scores of the same rows."""
        return CurveEstimate(self.value - other.value, math.hypot(self.error, other.error))

    def __neg__(self) -> CurveEstimate:
        return CurveEstimate(-self.value, self.error)

    def is_significantly_positive(self, z_score: float, min_effect: float) -> bool:
        return self.value > z_score * self.error and self.value > min_effect

    def compute_upper_confidence_bound(self, z_score: float) -> float:
        return self.value + z_score * self.error


class RunCurves:
    """The scored points of a run.

    Attributes:
        points: The points with a valid score, in order.
        frozen: The point before training. Empty if there is none.
        last: The latest point with a valid score. Empty if there is none.
        diverged_points: The trailing points whose features are not finite.
        head_key: The key of the head's accuracy, R² or mean average precision.
        probe_key: The key of the same metric for the probe.
        metric_name: That metric's name in messages.
        row_counts: The number of scored rows of each class. Empty without a confusion matrix.
        prediction_counts: The number of rows for which the head last predicted each class.
    """

    def __init__(
        self,
        history: Sequence[Mapping[str, float]],
        task: Task,
        finished: bool,
        probe_has_more_data: bool,
        confusion: Confusion,
    ) -> None:
        points = [HistoryPoint(point) for point in history]
        self.points = [point for point in points if has_valid_score(point)]
        self.last = self.points[-1] if self.points else HistoryPoint({})
        has_frozen = get_frozen_score(points) is not None
        self.frozen = points[0] if has_frozen else HistoryPoint({})
        self.diverged_points: list[HistoryPoint] = []
        while points and points[-1]["diverged"] > 0:
            self.diverged_points.insert(0, points.pop())
        self.head_key = METRIC_NAMES[task]
        self.probe_key = f"probe_{self.head_key}"
        self.metric_name = "R²" if self.head_key == "r2" else self.head_key.replace("_", " ")
        self.row_counts: Counter[int] = Counter()
        self.prediction_counts: Counter[int] = Counter()
        for label, prediction, count in confusion:
            self.row_counts[label] += count
            self.prediction_counts[prediction] += count
        self.finished = finished
        self.probe_has_more_data = probe_has_more_data

    @property
    def has_enough_steps_to_diagnose(self) -> bool:
        """False for a smoke test, which is too short for the model to learn."""
        return self.last["step"] >= _MIN_STEPS

    @property
    def majority_fraction(self) -> float:
        """The accuracy of always predicting the largest class."""
        return max(self.row_counts.values(), default=math.nan) / (self.row_counts.total() or 1)

    @property
    def chance_to_perfect_score_range(self) -> float:
        """The distance from chance to a perfect score, which is 0 for a log probability."""
        chance = self.last["chance"]
        return 1 - chance if chance >= 0 else -chance

    @property
    def fault_window_points(self) -> list[HistoryPoint]:
        """The points at which a fault must hold. Empty until ``_MIN_FAULT_DURATION`` has passed."""
        if self.finished:
            return self.points[-1:]
        starts = {key: self.last[key] - duration for key, duration in _MIN_FAULT_DURATION.items()}
        windows = [self.get_points_since(start, key) for key, start in starts.items()]
        return min(filter(None, windows), key=len, default=[])

    def get_points_since(self, start: float, key: str = "epoch") -> list[HistoryPoint]:
        """Return the points from the last one with ``point[key] <= start``, if there is one."""
        indices = [index for index, point in enumerate(self.points) if point[key] <= start + 1e-9]
        return self.points[indices[-1] :] if indices else []

    def find_nearest_interior_point(self, epoch: float) -> HistoryPoint:
        """Return the point nearest to ``epoch``, excluding ``frozen`` and ``last``."""
        points = self.points[bool(self.frozen) : -1]
        return min(points, key=lambda point: abs(point["epoch"] - epoch), default=HistoryPoint({}))

    def find_point_with_max_value(self, key: str) -> HistoryPoint:
        """Return the first point with the highest value of ``key``."""
        points = (point for point in self.points if key in point)
        return max(points, key=lambda point: point[key], default=HistoryPoint({}))

    def get_metric_maximum(self, key: str) -> float:
        return self.find_point_with_max_value(key)[key]

    def compute_score_change(self, start: HistoryPoint, end: HistoryPoint) -> CurveEstimate:
        """Return the change in score, with the smaller of its paired and unpaired errors."""
        change = end.get_value_with_standard_error("score") - start.get_value_with_standard_error(
            "score"
        )
        paired_error = end["gain_error"] + (0 if start is self.frozen else start["gain_error"])
        error = paired_error if paired_error < change.error else change.error
        # Memorized training rows lower the score, and that part of a drop is never significant.
        bias = compute_unconfirmed_score_drop(start, end)
        return CurveEstimate(change.value, bias if bias > error else error)

    def compute_change_since_start(self, key: str) -> CurveEstimate:
        """Return ``last[key] - frozen[key]``, with its paired error if that was recorded."""
        start = self.frozen.get_value_with_standard_error(key)
        change = self.last.get_value_with_standard_error(key) - start
        return CurveEstimate(change.value, self.last.get(f"{key}_change_error", change.error))

    def is_learning_rate_warming_up(self, key: str) -> bool:
        """Whether the learning rate logged as ``key`` increased within ``fault_window_points``."""
        return any(before[key] < after[key] for before, after in pairwise(self.fault_window_points))
