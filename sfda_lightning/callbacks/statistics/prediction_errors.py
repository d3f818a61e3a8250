"""The confusion matrix and the hardest samples of a snapshot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.statistics.frozen_comparison import SubsetSnapshot
from sfda_lightning.records import get_class_name

_MAX_HARDEST_ROWS = 32
_MAX_LABELS_SHOWN = 6


def select_hardest_rows(snapshot: SubsetSnapshot) -> Tensor:
    """Return the hardest scored rows: those the head misclassifies first, by probe confidence."""
    sort_keys = snapshot.confidence
    if snapshot.is_correct is not None:
        sort_keys = sort_keys + snapshot.is_correct
    elif snapshot.head is not None:
        sort_keys = -snapshot.head.losses
    row_count = min(_MAX_HARDEST_ROWS, int(snapshot.scored_row_mask.sum()))
    return sort_keys.where(snapshot.scored_row_mask, torch.inf).argsort(stable=True)[:row_count]


def summarize_prediction_errors(
    snapshot: SubsetSnapshot, runner: SubsetRunner
) -> dict[str, Any] | None:
    """Return the run record's ``errors``, from the head's predictions or else the probe's."""
    head = snapshot.head
    predictions = snapshot.probe_predictions if head is None else head.predictions
    if predictions is None:
        return None
    confusion = None
    if snapshot.task == "classification":
        pairs = torch.stack([snapshot.labels, predictions], 1)[snapshot.is_known]
        cells, counts = pairs.unique(dim=0, return_counts=True)
        confusion = torch.cat([cells, counts[:, None]], 1).tolist()
    elif snapshot.task == "multilabel" and head is not None:
        predictions = predictions.sigmoid()
    hardest = []
    for row in select_hardest_rows(snapshot).tolist():
        index = int(snapshot.gathered_indices[row])
        sample = {
            "row": runner.subset.convert_row_key_to_dataset_index(int(runner.keys[index])),
            "file": runner.file_paths[index],
            "label": format_label_or_prediction(snapshot.labels[row], snapshot, runner.class_names),
            "prediction": format_label_or_prediction(
                predictions[row], snapshot, runner.class_names
            ),
            "confidence": round(float(snapshot.confidence[row]), 4),
        }
        hardest.append(sample)
    source = "probe" if head is None else "head"
    return {"source": source, "confusion": confusion, "hardest": hardest}


def format_label_or_prediction(
    target: Tensor, snapshot: SubsetSnapshot, names: Sequence[str]
) -> str:
    """Format one row's class, label set or regression values. ``names`` are the class names."""
    if snapshot.task == "classification":
        return get_class_name(names, int(target))
    if snapshot.task == "multilabel":
        labels = (target > 0.5).nonzero()[:, 0].tolist()
        items = [get_class_name(names, label) for label in labels] or ["none"]
    else:
        items = [f"{value:.4g}" for value in target.tolist()]
    suffix = ", …" if len(items) > _MAX_LABELS_SHOWN else ""
    return ", ".join(items[:_MAX_LABELS_SHOWN]) + suffix
