"""SFDA for regression and multi-label targets, as an average over classification tasks."""

from dataclasses import replace

import torch
from torch import Tensor

from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.functional.fisher.classification import compute_classification_sfda
from sfda_lightning.functional.fisher.result import SFDAResult
from sfda_lightning.functional.fisher.ridge import predict_heldout_ridge
from sfda_lightning.functional.fisher.selection import SampleSelection
from sfda_lightning.functional.inputs.checks import (
    UnscorableError,
    check_feature_matrix_size,
    check_target_values,
    get_non_ignored_target_mask,
)
from sfda_lightning.functional.inputs.duplicates import (
    assign_duplicate_ids,
    assign_ids_to_distinct_pairs,
)
from sfda_lightning.functional.inputs.measure_inputs import MeasureInputs
from sfda_lightning.functional.inputs.options import OutputOptions, SFDAOptions
from sfda_lightning.functional.inputs.span import project_to_sample_span
from sfda_lightning.functional.task_scores import compute_r2_or_average_precision
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.sampling import assign_quartiles

_IGNORE_INDEX = -1


def average_sfda_over_target_columns(
    inputs: MeasureInputs, options: SFDAOptions, outputs: OutputOptions
) -> SFDAResult:
    """Convert each target column to class labels, and average over the scorable columns."""
    values, local_rows = inputs.collectives.all_gather(inputs.target.double())
    check_feature_matrix_size(len(values), inputs.features.shape[1])
    known_mask = get_non_ignored_target_mask(values, inputs.ignore_index)
    check_target_values(values[known_mask], inputs.task)

    with_predictions = outputs.predictions and options.variant == "heldout"
    column_outputs = OutputOptions(predictions=with_predictions and inputs.task == "multilabel")
    predictions = torch.full_like(values, torch.nan)
    results = []
    task_scores = []
    errors = []
    for column, is_known, predicted in zip(values.T, known_mask.T, predictions.T, strict=True):
        labels = torch.full_like(column, _IGNORE_INDEX, dtype=torch.int64)
        if inputs.task == "multilabel":
            labels[is_known] = column[is_known].long()
        elif is_known.any():
            is_counted = None
            if options.variant == "heldout":  # this variant counts duplicates once
                is_counted = _mask_first_occurrences(inputs, column, is_known, local_rows)
            labels[is_known] = assign_quartiles(column[is_known], is_counted)
        column_inputs = replace(
            inputs, target=labels[local_rows], task="classification", ignore_index=_IGNORE_INDEX
        )
        try:
            results.append(compute_classification_sfda(column_inputs, options, column_outputs))
        except UnscorableError as error:
            errors.append(error)
            continue
        if with_predictions:
            if inputs.task == "multilabel":
                local_values = _get_positive_probability(results[-1])
            else:
                known_mean = column[is_known].mean()
                local_values = _predict_heldout_regression(
                    column_inputs, column[local_rows], known_mean
                )
            predicted[is_known] = inputs.collectives.all_gather(local_values)[0][is_known]
            mask = is_known if inputs.is_scored is None else is_known & inputs.is_scored
            task_scores.append(
                compute_r2_or_average_precision(inputs.task, predicted[mask], column[mask])
            )
    if not results:
        raise UnscorableError(
            f"No column of `target` can be scored as class labels. Column 0: {errors[0]}"
        )
    result = _average_sfda_results(results, inputs.collectives)
    if not with_predictions:
        return result
    task_metric = {METRIC_NAMES[inputs.task]: torch.stack(task_scores).mean()}
    return replace(result, predictions=predictions[local_rows], **task_metric)


def _get_positive_probability(result: SFDAResult) -> Tensor:
    probabilities, labels = result.prediction_probabilities, result.predictions
    assert probabilities is not None
    assert labels is not None
    return probabilities.where(labels == 1, 1 - probabilities)


def _predict_heldout_regression(inputs: MeasureInputs, values: Tensor, mean: Tensor) -> Tensor:
    """Predict ``values`` from the samples that the score selects. Other rows get ``mean``."""
    selection = SampleSelection.select_scorable_samples(inputs)
    samples = project_to_sample_span(selection.samples).samples
    centered_values = selection.index_by_selected_samples(values) - mean
    offsets = predict_heldout_ridge(samples, centered_values, selection.groups, selection.is_scored)
    return mean + selection.expand_to_input_rows(offsets)


def _mask_first_occurrences(
    inputs: MeasureInputs, column: Tensor, is_known: Tensor, local_rows: slice
) -> Tensor:
    """Return a mask over the labeled rows: True for the first of each (features, value) pair."""
    index = is_known[local_rows].nonzero()[:, 0]
    ids = assign_duplicate_ids(inputs.features, index, inputs.collectives)[0]
    ids = assign_ids_to_distinct_pairs(ids, column[is_known].unique(return_inverse=True)[1])
    row_indices = torch.arange(len(ids), device=ids.device)
    first_indices = row_indices.scatter_reduce(0, ids, row_indices, "amin", include_self=False)
    return first_indices[ids] == row_indices


def _average_sfda_results(results: list[SFDAResult], collectives: Collectives) -> SFDAResult:
    def average_result_field(name: str) -> Tensor:
        return torch.stack([getattr(result, name) for result in results]).mean(0)

    weights = average_result_field("weights")
    weighted = torch.stack([result.confidences * result.weights for result in results]).mean(0)
    outliers = torch.stack([result.outliers for result in results]).any(0)
    return SFDAResult(
        score=average_result_field("score"),
        pass_scores=average_result_field("pass_scores"),
        shrinkage=average_result_field("shrinkage"),
        confidences=weighted / weights.clamp(min=1e-300),
        weights=weights,
        contributions=average_result_field("contributions"),
        outliers=outliers,
        num_outliers=collectives.all_reduce_sum(outliers.sum()),
        classes=torch.cat([result.classes for result in results]).unique(),
        chance=average_result_field("chance"),
    )
