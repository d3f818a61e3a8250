"""The rule for classes that the head does not predict."""

from collections import Counter
from collections.abc import Sequence

from scipy.stats import poisson

from sfda_lightning.callbacks.diagnosis.curves import RunCurves
from sfda_lightning.callbacks.diagnosis.findings import DiagnosisFinding, make_finding
from sfda_lightning.records import get_class_name

_ADVICE = "Sample every class equally often in training, as `WeightedRandomSampler` can."
_MAX_PREDICTION_RATIO = 0.1  # of a class's predictions to its rows
_SIGNIFICANCE_LEVEL = 0.05  # for all classes together
_MIN_CLASS_ROWS, _MIN_POOLED_ROWS, _MIN_POOLED_FRACTION = 3, 15, 0.25
_MAX_NAMES_SHOWN = 10


def detect_ignored_classes(
    curves: RunCurves, class_names: Sequence[str]
) -> DiagnosisFinding | None:
    if not (curves.finished and curves.has_enough_steps_to_diagnose):
        return None
    row_counts, prediction_counts = curves.row_counts, curves.prediction_counts
    ignored = _select_ignored_classes(row_counts, prediction_counts)
    if not ignored:
        return None
    names = ", ".join(
        f"`{get_class_name(class_names, label)}`" for label in ignored[:_MAX_NAMES_SHOWN]
    )
    if len(ignored) > _MAX_NAMES_SHOWN:
        names += f" and {len(ignored) - _MAX_NAMES_SHOWN} more"
    row_count = sum(row_counts[label] for label in ignored)
    prediction_count = sum(prediction_counts[label] for label in ignored)
    return make_finding(
        "ignored_classes",
        curves.last,
        f"The head {'almost never' if prediction_count else 'never'} predicts {len(ignored)} of "
        f"the {len(row_counts)} classes, with {row_count:,} of the {row_counts.total():,} scored "
        f"rows: {names}.",
        _ADVICE,
        classes=len(ignored),
        rows=row_count,
        predictions=prediction_count,
        relative_frequency=row_count / len(ignored) * len(row_counts) / row_counts.total(),
    )


def _select_ignored_classes(row_counts: Counter[int], prediction_counts: Counter[int]) -> list[int]:
    """Return the classes with too few predictions to be explained by sampling, largest first."""
    candidates = [
        label
        for label, row_count in row_counts.most_common()
        if row_count >= _MIN_CLASS_ROWS
        and prediction_counts[label] <= _MAX_PREDICTION_RATIO * row_count
    ]
    # Classes that are too small to test one by one can be significant together.
    min_pooled_rows = max(_MIN_POOLED_ROWS, _MIN_POOLED_FRACTION * row_counts.total())
    if sum(row_counts[label] for label in candidates) >= min_pooled_rows:
        return candidates
    # The null hypothesis is a hard class, which is predicted half as often as it occurs.
    return [
        label
        for label in candidates
        if poisson.cdf(prediction_counts[label], row_counts[label] / 2)
        < _SIGNIFICANCE_LEVEL / len(row_counts)
    ]
