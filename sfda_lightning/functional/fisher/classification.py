"""SFDA for class labels: select the samples, run the variant, and map results to input rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.heldout import (
    compute_class_balanced_weights,
    run_heldout_sfda_passes,
)
from sfda_lightning.functional.fisher.predictions import HeldOutPredictions
from sfda_lightning.functional.fisher.published import (
    run_paper_sfda_passes,
    run_released_sfda_passes,
)
from sfda_lightning.functional.fisher.result import PassResult, SFDAResult
from sfda_lightning.functional.fisher.selection import SampleSelection, scatter_rows_into_zeros
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.inputs.measure_inputs import MeasureInputs
from sfda_lightning.functional.inputs.options import OutputOptions, SFDAOptions
from sfda_lightning.functional.inputs.span import project_to_sample_span
from sfda_lightning.functional.linalg import precision


def compute_classification_sfda(
    inputs: MeasureInputs, options: SFDAOptions, outputs: OutputOptions
) -> SFDAResult:
    """Score the samples of all processes. Per-row results cover only the local rows."""
    if options.variant == "heldout":
        return _compute_heldout_sfda(inputs, options, outputs)
    return _compute_released_or_paper_sfda(inputs, options, outputs.projection)


def _compute_heldout_sfda(
    inputs: MeasureInputs, options: SFDAOptions, outputs: OutputOptions
) -> SFDAResult:
    """Score the samples that can be held out."""
    selection = SampleSelection.select_scorable_samples(inputs)
    classes = selection.classes
    is_scored = selection.is_scored
    samples = precision.upcast_if_variant_needs_float64(
        selection.samples, options.variant, options.rounds
    )
    span = project_to_sample_span(samples, with_basis=outputs.projection)
    priors = inputs.samples.frequencies[torch.searchsorted(inputs.classes, classes)]
    passes, predictions = precision.run_with_float64_fallback(
        run_heldout_sfda_passes,
        span.samples,
        selection.groups,
        is_scored,
        _get_fixed_shrinkage(options, samples),
        options.rounds,
        outputs.projection,
        priors if outputs.predictions else None,
    )
    weights = selection.expand_to_input_rows(
        compute_class_balanced_weights(samples, is_scored)
    ) / selection.duplicate_counts.clamp(min=1)
    chance = torch.full_like(passes[0].score, 1 / len(classes))
    result = _build_sfda_result_from_passes(
        passes, selection.expand_to_input_rows, span.basis, weights, classes, chance
    )
    outliers = selection.outlier_row_mask
    result = replace(
        result, outliers=outliers, num_outliers=inputs.collectives.all_reduce_sum(outliers.sum())
    )
    return (
        result
        if predictions is None
        else _add_predictions_and_accuracy(result, predictions, selection)
    )


def _add_predictions_and_accuracy(
    result: SFDAResult, predictions: HeldOutPredictions, selection: SampleSelection
) -> SFDAResult:
    """Add the predictions and their accuracy. An unscored row gets the most frequent class."""
    inputs = selection.inputs
    index = inputs.index
    is_scored = result.weights > 0
    max_prior, majority_class = inputs.samples.frequencies.max(0, keepdim=True)
    labels = selection.expand_to_input_rows(selection.classes[predictions.labels])
    labels = labels.where(is_scored, inputs.classes[majority_class])[index]
    probabilities = selection.expand_to_input_rows(predictions.probabilities)
    probabilities[index] = probabilities.where(is_scored, max_prior)[index]
    is_correct = labels == inputs.target[index]
    row_count = inputs.samples.sample_count
    if inputs.is_scored is not None:
        is_correct = is_correct[inputs.is_scored[index]]
        row_count = len(is_correct)
    correct_count = inputs.collectives.all_reduce_sum(is_correct.sum())
    return replace(
        result,
        accuracy=correct_count.double() / row_count,
        predictions=inputs.target.index_copy(0, index, labels),
        prediction_probabilities=probabilities,
        coordinates=selection.expand_to_input_rows(predictions.coordinates),
    )


def _compute_released_or_paper_sfda(
    inputs: MeasureInputs, options: SFDAOptions, with_projection: bool
) -> SFDAResult:
    """Score every sample with the ``"released"`` or the ``"paper"`` variant."""
    samples = precision.upcast_if_variant_needs_float64(
        inputs.samples, options.variant, options.rounds
    )
    span = project_to_sample_span(samples, with_basis=with_projection)
    shrinkage = _get_fixed_shrinkage(options, samples)
    priors = samples.frequencies
    if options.variant == "released":
        passes = precision.run_with_float64_fallback(
            run_released_sfda_passes,
            span.samples,
            span.ones_direction,
            shrinkage,
            options.rounds,
            with_projection,
        )
        chance = priors @ priors
    else:
        rule = options.shrinkage if isinstance(options.shrinkage, str) else "within"
        passes = run_paper_sfda_passes(
            span.samples, rule if shrinkage is None else shrinkage, options.rounds, with_projection
        )
        chance = priors @ priors.log()
    map_to_rows = partial(scatter_rows_into_zeros, index=inputs.index, row_count=len(inputs.target))
    weights = map_to_rows(priors.new_full(samples.labels.shape, 1 / samples.sample_count))
    return _build_sfda_result_from_passes(
        passes, map_to_rows, span.basis, weights, inputs.classes, chance
    )


def _get_fixed_shrinkage(options: SFDAOptions, samples: LabeledFeatures) -> Tensor | None:
    """Return ``options.shrinkage`` as a tensor, or None if a rule determines λ."""
    if options.shrinkage is None or isinstance(options.shrinkage, str):
        return None
    return samples.class_counts.new_tensor(float(options.shrinkage))


def _build_sfda_result_from_passes(
    passes: list[PassResult],
    map_to_rows: Callable[[Tensor], Tensor],
    basis: Tensor | None,
    weights: Tensor,
    classes: Tensor,
    chance: Tensor,
) -> SFDAResult:
    """Stack the results of ``passes``, with per-sample values mapped back to the input rows."""
    projection = passes[0].projection
    confidences = torch.stack([result.confidence for result in passes], 1)
    return SFDAResult(
        score=passes[-1].score,
        pass_scores=torch.stack([result.score for result in passes]),
        shrinkage=torch.stack([result.shrinkage for result in passes]),
        confidences=map_to_rows(confidences).T.contiguous(),
        weights=weights,
        contributions=weights * map_to_rows(passes[-1].sample_scores),
        outliers=torch.zeros_like(weights, dtype=torch.bool),
        num_outliers=classes.new_zeros(()),
        classes=classes,
        chance=chance,
        projection=projection if basis is None or projection is None else basis @ projection,
    )
