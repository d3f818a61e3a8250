"""Pass captured features to the SFDAMetric, and convert its result to the values to log."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from sfda_lightning.callbacks.capture.captured import CapturedRows, HeadResults
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.statistics.frozen_comparison import (
    MAX_TRACKED_DIMENSIONS,
    SubsetSnapshot,
    select_rows_for_fisher_embedding,
)
from sfda_lightning.callbacks.statistics.uncertainty import (
    PROBE_INFLATION,
    SCORE_INFLATION,
    compute_clustered_standard_error,
    compute_jackknife_error,
)
from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.functional import SFDAResult, UnscorableError
from sfda_lightning.functional.task_scores import compute_r2_or_average_precision
from sfda_lightning.metric import SFDAMetric


def _get_per_layer_metric_keys(layers: Sequence[str]) -> list[str]:
    """Return a logged key for each layer. A single layer is logged only as ``score``."""
    return [f"layer/{name}" for name in layers] if len(layers) > 1 else []


def get_score_metric_keys(metric: SFDAMetric, layers: Sequence[str]) -> list[str]:
    """Return the logged keys that depend on the score's definition. For all, higher is better."""
    keys = ["score", "first_pass", "second_pass", *_get_per_layer_metric_keys(layers)]
    if metric.options.variant == "heldout" and metric.options.task == "classification":
        keys.append("probe_accuracy")
    return keys


def reset_and_update_metric(
    metric: SFDAMetric,
    rows: CapturedRows,
    training: CapturedRows | None,
    runner: SubsetRunner,
    device: torch.device,
    layer_index: int = -1,
) -> None:
    """Replace the state of ``metric`` with one layer of the scored ``rows`` and of ``training``."""
    reader = runner.plan.label_reader
    metric.options = replace(
        metric.options, task=reader.task, ignore_index=reader.ignored_label_sentinel
    )
    metric.reset()
    groups = runner.groups if metric.options.variant == "heldout" else None
    metric.update(
        rows.features[layer_index].to(device), reader.fill_ignored_labels(rows.labels), groups
    )
    if training is not None:
        labels = reader.fill_ignored_labels(torch.cat([rows.labels, training.labels]))
        metric.add_training_rows(
            training.features[layer_index].to(device), labels[len(rows.labels) :]
        )


def score_captured_layers(
    metric: SFDAMetric,
    rows: CapturedRows,
    training: CapturedRows | None,
    runner: SubsetRunner,
    device: torch.device,
) -> tuple[dict[str, float], SubsetSnapshot]:
    """Score each layer on ``device``. The last layer gives ``score``, and stays in ``metric``."""
    layer_keys = _get_per_layer_metric_keys(
        [source.layer for source in runner.plan.feature_sources]
    )
    values = {}
    for layer_index, key in enumerate(layer_keys[:-1]):
        reset_and_update_metric(metric, rows, training, runner, device, layer_index)
        values[key] = metric.compute_details().score.item()
    if training is not None:
        reset_and_update_metric(metric, rows, None, runner, device)
        with suppress(UnscorableError):  # every class may have one scored row
            baseline = metric.compute_details()
            error = _compute_score_error(_build_per_sample_snapshot(baseline, rows, runner))
            values["margin_without_training"] = (baseline.score - baseline.chance).item()
            values["margin_without_training_error"] = error
    reset_and_update_metric(metric, rows, training, runner, device)
    result = metric.compute_details(projection=metric.options.task == "classification")
    values |= dict.fromkeys([*layer_keys[-1:], "score"], result.score.item())
    first_pass, second_pass = result.pass_scores[[0, -1]].tolist()
    values.update(
        first_pass=first_pass,
        second_pass=second_pass,
        gap=first_pass - second_pass,
        shrinkage=result.shrinkage[0].item(),
        chance=result.chance.item(),
    )
    if metric.options.variant == "heldout":
        values["outliers"] = result.num_outliers.item()
    snapshot = _build_per_sample_snapshot(result, rows, runner)
    return values | _evaluate_probe_and_head(snapshot, result), snapshot


def _build_per_sample_snapshot(
    result: SFDAResult, rows: CapturedRows, runner: SubsetRunner
) -> SubsetSnapshot:
    reader = runner.plan.label_reader
    order = runner.keys.argsort()
    labels = reader.fill_ignored_labels(rows.labels)[order]
    weights = result.weights.cpu()[order]
    head = rows.head
    if head is not None and labels.ndim == 1:
        # Positive for a projector.
        unused_output_count = max(head.output_count, 2) - 1 - labels.max()
        if unused_output_count < 0 or (unused_output_count and runner.plan.is_output_guessed):
            head = None
    groups = torch.arange(len(order), device="cpu")
    if runner.groups is not None:
        groups = runner.groups[order].unique(return_inverse=True)[1]
    snapshot = SubsetSnapshot(
        task=reader.task,
        gathered_indices=order,
        labels=labels,
        is_known=labels != reader.ignored_label_sentinel,
        groups=groups,
        weights=weights,
        sample_scores=(result.contributions.cpu()[order] / weights).where(weights > 0, 0).float(),
        confidence=result.confidences[0].cpu()[order].float(),
        probe_predictions=None if result.predictions is None else result.predictions.cpu()[order],
        head=head and HeadResults(head.predictions[order], head.losses[order], head.output_count),
    )
    if result.projection is None:
        return snapshot
    tracked = order[select_rows_for_fisher_embedding(labels)]
    features = rows.features[-1]
    # A row whose label is ignored may contain NaN.
    features = features[tracked.to(features.device)].cpu().double().nan_to_num(0, 0, 0)
    embedding = features @ result.projection[:, :MAX_TRACKED_DIMENSIONS].cpu().double()
    centered = (embedding - embedding.mean(0)).float()
    held_out = None if result.coordinates is None else result.coordinates.cpu()[tracked, :2].float()
    return replace(snapshot, embedding=centered, held_out_embedding=held_out)


def _evaluate_probe_and_head(snapshot: SubsetSnapshot, result: SFDAResult) -> dict[str, float]:
    """Return the probe's and the head's task metric, the head's loss, and the standard errors."""
    key = METRIC_NAMES[snapshot.task]
    values = {"score_error": _compute_score_error(snapshot)}
    if snapshot.probe_predictions is not None:
        _, probe_error = _compute_task_metric(snapshot, snapshot.probe_predictions)
        values[f"probe_{key}"] = getattr(result, key).item()
        values[f"probe_{key}_error"] = PROBE_INFLATION * probe_error
    if (head := snapshot.head) is not None:
        values[key], values[f"{key}_error"] = _compute_task_metric(snapshot, head.predictions)
        values["loss"] = head.losses[snapshot.labeled_row_mask].double().mean().item()
    return values


def _compute_score_error(snapshot: SubsetSnapshot) -> float:
    return SCORE_INFLATION * compute_clustered_standard_error(
        snapshot.sample_scores, snapshot.weights, snapshot.groups
    )


def _compute_task_metric(snapshot: SubsetSnapshot, predictions: Tensor) -> tuple[float, float]:
    """Return the task's metric over the known labels, and its standard error."""
    if snapshot.task == "classification":
        is_correct = (predictions == snapshot.labels).double()
        error = compute_clustered_standard_error(is_correct, snapshot.is_known, snapshot.groups)
        return is_correct[snapshot.is_known].mean().item(), error
    is_valid = snapshot.is_known & ~predictions.isnan()

    def compute_macro_average(weights: Tensor) -> Tensor:
        columns = zip(predictions.double().T, snapshot.labels.double().T, is_valid.T, strict=True)
        scores = [
            compute_r2_or_average_precision(
                snapshot.task, predicted[mask], target[mask], weights[..., mask]
            )
            for predicted, target, mask in columns
        ]
        return torch.stack(scores).nanmean(0)

    value = compute_macro_average(snapshot.labeled_row_mask).item()
    return value, compute_jackknife_error(compute_macro_average, snapshot.groups)
