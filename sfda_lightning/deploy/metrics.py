"""The confidence interval of a task score, and the metrics of each class or target column."""

from collections import Counter
from itertools import compress
from typing import Any

import torch
from scipy.stats import binomtest
from torch import Tensor
from torchmetrics.functional import classification

from sfda_lightning.choices import Task
from sfda_lightning.data import LabeledDataset
from sfda_lightning.functional.task_scores import compute_per_column_r2_or_ap, compute_task_metric
from sfda_lightning.runtime.sampling import compute_group_ids_and_strata

_RESAMPLE_COUNT = 200
_MIN_PREDICTED_RATIO = 0.2  # of a class's sample count; a class with fewer predictions is ignored
_MAX_CONFUSION_CLASSES = 1000
_CLASS_METRICS = {
    "precision": classification.multilabel_precision,
    "recall": classification.multilabel_recall,
    "f1": classification.multilabel_f1_score,
}


def compute_metric_confidence_interval(
    task: Task, predictions: Tensor, dataset: LabeledDataset
) -> tuple[float, float]:
    """Return a 95% interval: Wilson's for an accuracy, and otherwise a bootstrap's over groups.

    For an accuracy on grouped samples, it spans both intervals.
    """
    bounds: list[float] = []
    if task == "classification":
        correct_count = int((predictions == dataset.targets).sum())
        bounds += binomtest(correct_count, len(dataset)).proportion_ci(method="wilson")
    if task != "classification" or dataset.groups is not None:
        group_ids, group_strata = compute_group_ids_and_strata(dataset.strata, dataset.groups)
        group_count = len(group_strata)
        generator = torch.Generator().manual_seed(0)
        scores = []
        for _ in range(_RESAMPLE_COUNT):
            drawn_groups = torch.randint(group_count, (group_count,), generator=generator)
            repeat_counts = drawn_groups.bincount(minlength=group_count)[group_ids]
            indices = torch.arange(len(dataset)).repeat_interleave(repeat_counts)
            scores.append(compute_task_metric(task, predictions[indices], dataset.targets[indices]))
        bounds += torch.stack(scores).nanquantile(torch.tensor([0.025, 0.975])).tolist()
    return float(min(bounds)), float(max(bounds))


def compute_detailed_metrics(outputs: dict[str, Tensor], dataset: LabeledDataset) -> dict[str, Any]:
    """Return the task's other metrics from the ``outputs`` of ``predict_dataset``."""
    predictions = outputs["predictions"]
    if dataset.task == "classification":
        return _compute_multiclass_metrics(predictions, outputs["confidences"], dataset)
    if dataset.task == "multilabel":
        return _compute_multilabel_metrics(predictions, dataset)
    errors = (predictions - dataset.targets).abs().mean(0).tolist()
    rows = [
        {"name": dataset.classes[column], "r2": score, "mean_absolute_error": errors[column]}
        for column, score in _list_column_scores(predictions, dataset)
    ]
    return {"classes": rows}


def _compute_multiclass_metrics(
    predictions: Tensor, confidences: Tensor, dataset: LabeledDataset
) -> dict[str, Any]:
    # torchmetrics' multiclass functions allocate N × K² values under deterministic algorithms.
    labels = torch.arange(len(dataset.classes))
    class_rows, summary = _compute_class_metrics(
        predictions[:, None] == labels, dataset.targets[:, None] == labels, dataset
    )
    rows = []
    for label in dataset.targets.unique().tolist():
        counts = Counter(predictions[dataset.targets == label].tolist())
        row = class_rows[label]
        row["accuracy"] = counts.pop(label, 0) / row["samples"]
        row["taken_for"] = dataset.classes[counts.most_common(1)[0][0]] if counts else None
        rows.append(row)
    confusion = None
    if len(labels) <= _MAX_CONFUSION_CLASSES:
        cells = (dataset.targets * len(labels) + predictions).bincount(minlength=len(labels) ** 2)
        confusion = {
            "classes": list(dataset.classes),
            "counts": cells.view(len(labels), -1).tolist(),
        }
    error = classification.binary_calibration_error(confidences, predictions == dataset.targets)
    return {
        "balanced_accuracy": sum(row["accuracy"] for row in rows) / len(rows),
        **summary,
        "calibration_error": error.item(),
        "classes": sorted(rows, key=lambda row: row["accuracy"]),
        "confusion_matrix": confusion,
    }


def _compute_multilabel_metrics(probabilities: Tensor, dataset: LabeledDataset) -> dict[str, Any]:
    is_predicted, is_true = probabilities > 0.5, dataset.targets > 0.5
    class_rows, summary = _compute_class_metrics(is_predicted, is_true, dataset)
    rows = [
        class_rows[column] | {"average_precision": score}
        for column, score in _list_column_scores(probabilities, dataset)
    ]
    errors = list(map(classification.binary_calibration_error, probabilities.T, is_true.T))
    cell_indices = 2 * is_true.T + is_predicted.T
    counts = [column.bincount(minlength=4).view(2, 2).tolist() for column in cell_indices]
    return {
        **summary,
        "calibration_error": torch.stack(errors).mean().item(),
        "classes": rows,
        "confusion_matrix": {"classes": list(dataset.classes), "counts": counts},
    }


def _compute_class_metrics(
    is_predicted: Tensor, is_true: Tensor, dataset: LabeledDataset
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return a row for each of the K classes, and their summary, from two (N, K) masks."""
    sample_counts, predicted_counts = is_true.sum(0), is_predicted.sum(0)
    is_present = sample_counts + predicted_counts > 0
    is_ignored = predicted_counts < _MIN_PREDICTED_RATIO * sample_counts
    columns = {"samples": sample_counts, "predicted": predicted_counts}
    summary: dict[str, Any] = {}
    for key, compute_metric in _CLASS_METRICS.items():
        columns[key] = compute_metric(
            is_predicted, is_true, len(dataset.classes), average=None, validate_args=False
        ).reshape(-1)  # torchmetrics squeezes the result of a single label
        summary[f"macro_{key}"] = columns[key][is_present].mean().item()
    summary["ignored_classes"] = list(compress(dataset.classes, is_ignored.tolist()))
    rows = [
        {"name": name} | {key: values[index].item() for key, values in columns.items()}
        for index, name in enumerate(dataset.classes)
    ]
    return rows, summary


def _list_column_scores(predictions: Tensor, dataset: LabeledDataset) -> list[tuple[int, float]]:
    """Return each column's index and its R² or average precision, if defined, lowest first."""
    scores = compute_per_column_r2_or_ap(dataset.task, predictions, dataset.targets)
    columns = scores.argsort()[: int(scores.isfinite().sum())]  # NaN sorts last
    return [(column, scores[column].item()) for column in columns.tolist()]
