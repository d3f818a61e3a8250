"""Recorded values with their standard errors, and significance tests on them.

A point that a record lacks is an empty dict.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.records import Point, Record, has_valid_score

Z_95 = 1.96
_Z_ABOVE_GUESSING = 3.0  # small counts are skewed, so 1.96 gives too many false positives
_METRIC_TITLES = {"accuracy": "accuracy", "r2": "R²", "mean_average_precision": "mAP"}


@dataclass(frozen=True)
class RecordedValue:
    value: float
    standard_error: float | None = None
    is_percent: bool = False

    def __str__(self) -> str:
        if self.standard_error is None:
            return self.formatted_value
        margin = f"{100 * self.margin:.1f}" if self.is_percent else f"{self.margin:.3f}"
        return f"{self.formatted_value} ± {margin}"

    def __sub__(self, other: RecordedValue) -> RecordedValue:
        """Assume independence, which overstates the error if two models' mistakes correlate."""
        standard_error = None
        if self.standard_error is not None and other.standard_error is not None:
            standard_error = math.hypot(self.standard_error, other.standard_error)
        return RecordedValue(self.value - other.value, standard_error, self.is_percent)

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval, or 0 without a standard error."""
        return Z_95 * (self.standard_error or 0)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of a score, accuracy or R², none of which exceeds 1."""
        if self.standard_error is None:
            return None
        low = self.value - self.margin
        return max(0, low) if self.is_percent else low, min(1, self.value + self.margin)

    @property
    def formatted_value(self) -> str:
        return f"{self.value:.1%}" if self.is_percent else f"{self.value:.3f}"

    @property
    def formatted_absolute_difference(self) -> str:
        """The absolute value of a difference."""
        magnitude = abs(self.value)
        return f"{100 * magnitude:.1f} points" if self.is_percent else f"{magnitude:.3f}"

    @property
    def is_within_noise(self) -> bool:
        """Whether a difference has a 95% interval, and that interval contains zero."""
        return self.standard_error is not None and abs(self.value) <= self.margin


def get_metric_with_error(point: Point, key: str) -> RecordedValue | None:
    if key not in point:
        return None
    return RecordedValue(point[key], point.get(f"{key}_error"), key.endswith("accuracy"))


def is_scored_on_training_data(record: Record) -> bool:
    return record.get("source") == "training"


def get_task_metric_key_and_title(record: Record) -> tuple[str, str]:
    """Return the key and the display name of the head's metric."""
    key = METRIC_NAMES[record["task"]]
    qualifier = "training " if is_scored_on_training_data(record) else ""
    return key, qualifier + _METRIC_TITLES[key]


def get_split_metric_key_and_title(record: Record) -> tuple[str, str]:
    """Return the head's metric, with "validation" in its display name if that is its split."""
    key, name = get_task_metric_key_and_title(record)
    return key, f"validation {name}" if record.get("source") == "validation" else name


def get_test_metric(record: Record) -> RecordedValue | None:
    """Return the task's metric on the test split, if ``sfda fit`` or ``Trainer.test`` logged it."""
    key = METRIC_NAMES[record["task"]]
    metrics = record.get("test") or {}
    return get_metric_with_error(metrics, f"test/{key}") or get_metric_with_error(
        metrics, f"test_{key}"
    )


def get_comparable_expected_accuracy(record: Record) -> dict[str, Any]:
    """Return triage's estimate of held-out accuracy, or {} if the rows are not held out."""
    return {} if is_scored_on_training_data(record) else record["expected"] or {}


def get_valid_history_points(record: Record, *keys: str) -> list[Point]:
    """Return the points that contain all ``keys``, without those where scoring failed."""
    points = [point for point in record["history"] if all(key in point for key in keys)]
    return list(filter(has_valid_score, points)) if record["kind"] == "sfda" else points


def get_point_before_training(record: Record) -> Point:
    points = get_valid_history_points(record)
    return points[0] if points and points[0]["step"] == 0 else {}


def get_last_valid_history_point(record: Record, *keys: str) -> Point:
    """Return the last valid point that contains all ``keys``."""
    points = get_valid_history_points(record, *keys)
    return points[-1] if points else {}


def get_last_trained_point(record: Record) -> Point:
    point = get_last_valid_history_point(record)
    return point if point and point["step"] > 0 else {}


def get_checkpoint_point(record: Record) -> Point:
    """Return the valid point that has the weights of the saved checkpoint."""
    step = (record.get("checkpoint") or {}).get("step")
    points = [point for point in get_valid_history_points(record) if point["step"] == step]
    return points[-1] if points else {}


def get_earlier_checkpoint_point(record: Record) -> Point:
    """Return the saved checkpoint's point, unless it is the record's last."""
    point = get_checkpoint_point(record)
    return point if point and point is not record["history"][-1] else {}


def get_head_metric_before_training(record: Record) -> RecordedValue | None:
    """Return the head's metric before training, unless significantly below the frozen probe's."""
    frozen_point = get_point_before_training(record)
    key, _ = get_task_metric_key_and_title(record)
    head = get_metric_with_error(frozen_point, key)
    probe = get_metric_with_error(frozen_point, f"probe_{key}")
    if head is None or probe is None:
        return None
    return head if head.value >= probe.value or (head - probe).is_within_noise else None


def is_score_at_chance(record: Record, point: Point) -> bool:
    """Whether the score is known to be within noise of that of uninformative features."""
    if record["variant"] != "heldout" or not {"score_error", "chance"} <= set(point):
        return False
    return point["score"] - point["chance"] <= Z_95 * point["score_error"] + 1e-6  # for rounding


def is_better_than_guessing(confusion: list[list[int]]) -> bool:
    """Whether significantly more predictions are correct than after a random permutation."""
    label_counts: Counter[int] = Counter()
    prediction_counts: Counter[int] = Counter()
    for label, prediction, count in confusion:
        label_counts[label] += count
        prediction_counts[prediction] += count
    row_count = label_counts.total()
    correct_count = sum(count for label, prediction, count in confusion if label == prediction)
    pair_count = sum(count * prediction_counts[label] for label, count in label_counts.items())
    expected_count = pair_count / row_count
    deviation = math.sqrt(expected_count * (1 - expected_count / row_count))
    # The 1 is a continuity correction, for many classes and few rows.
    return correct_count - 1 > expected_count + _Z_ABOVE_GUESSING * deviation


def is_run_at_chance(record: Record) -> bool:
    """Whether both the features and the head are within noise of chance at the last point."""
    point = get_last_valid_history_point(record)
    if not is_score_at_chance(record, point):
        return False
    if confusion := (record["errors"] or {}).get("confusion"):
        return not is_better_than_guessing(confusion)
    return point.get("r2", 0) <= Z_95 * point.get("r2_error", 0)


def describe_metric_change(
    before: RecordedValue, after: RecordedValue, difference: RecordedValue | None = None
) -> str:
    """Use "rose" or "fell" only if ``difference`` is significant, and "went" otherwise."""
    difference = difference or after - before
    endpoints = f"from {before.formatted_value} to {after.formatted_value}"
    if difference.standard_error is None:
        return f"went {endpoints}"
    if difference.is_within_noise:
        return f"went {endpoints}, which is within noise"
    return f"{'rose' if difference.value > 0 else 'fell'} {endpoints}"


def format_stale_metric_note(record: Record, key: str) -> str:
    """Return a sentence with a leading space if ``key`` ends before the record's last point."""
    point = get_last_valid_history_point(record, key)
    if not point or point is record["history"][-1]:
        return ""
    return f" This is as of epoch {point['epoch']:.3g}, the last that could be measured."


def format_count_with_noun(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated_name_list(names: list[str], max_count: int = 4) -> str:
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
