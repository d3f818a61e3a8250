"""The default variant, which scores each sample with a classifier fitted without it."""

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.calibration import fit_temperature_scaling
from sfda_lightning.functional.fisher.confmix import compute_confmix_confidences
from sfda_lightning.functional.fisher.discriminant import (
    FisherDiscriminant,
    compute_mean_within_class_variance,
)
from sfda_lightning.functional.fisher.holdout_groups import HoldoutGroups
from sfda_lightning.functional.fisher.leave_group_out import LeaveGroupOut
from sfda_lightning.functional.fisher.leave_one_out import LeaveOneOut
from sfda_lightning.functional.fisher.logits import HeldOutLogits
from sfda_lightning.functional.fisher.predictions import (
    HeldOutPredictions,
    predict_classes_and_coordinates,
)
from sfda_lightning.functional.fisher.result import PassResult
from sfda_lightning.functional.fisher.shrinkage import compute_heldout_shrinkage
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.runtime.collectives import Collectives


def run_heldout_sfda_passes(
    samples: LabeledFeatures,
    groups: Tensor | None,
    is_scored: Tensor | None,
    shrinkage: Tensor | None,
    rounds: int,
    with_projection: bool,
    priors: Tensor | None,
) -> tuple[list[PassResult], HeldOutPredictions | None]:
    """Run ``rounds`` + 1 passes, and predict each sample's class if ``priors`` is not None.

    ``samples`` must be filtered as in ``SampleSelection``. All of them enter the fit, and only
    those in ``is_scored`` enter the calibration, the significance, ConfMix's means and the score.
    """
    collectives = samples.collectives
    weights = compute_class_balanced_weights(samples, is_scored)
    holdout = HoldoutGroups.from_labels(samples.labels, groups)
    observation_counts = holdout.count_groups_per_class(len(samples.class_counts), collectives)
    logits = _fit_heldout_logits(samples, holdout, observation_counts, shrinkage, is_scored)
    calibration = fit_temperature_scaling(logits, weights)

    margins = calibration.margin
    if is_scored is not None:
        margins = margins[is_scored]
        scored_groups = None if groups is None else groups[is_scored]
        holdout = HoldoutGroups.from_labels(samples.labels[is_scored], scored_groups)
        observation_counts = holdout.count_groups_per_class(len(observation_counts), collectives)
    significance = _compute_margin_significance_weight(
        holdout.average_by_group_and_class(margins), holdout.labels, observation_counts, collectives
    )
    confidences = compute_confmix_confidences(logits, calibration, significance, rounds)
    discriminant = logits.fit.discriminant
    uniform_priors = torch.full_like(samples.class_counts, 1 / len(samples.class_counts))
    projection = discriminant.compute_fisher_projection(uniform_priors) if with_projection else None
    scores = collectives.all_reduce_sum(confidences @ weights)
    passes = [
        PassResult(score, discriminant.shrinkage, confidence, confidence, projection)
        for score, confidence in zip(scores, confidences, strict=True)
    ]
    if priors is None:
        return passes, None
    return passes, predict_classes_and_coordinates(logits, calibration.inverse_temperature, priors)


def compute_heldout_posteriors(samples: LabeledFeatures, groups: Tensor | None) -> Tensor:
    """Return softmax(b δ) before ConfMix, for ``samples`` as in ``run_heldout_sfda_passes``."""
    holdout = HoldoutGroups.from_labels(samples.labels, groups)
    observation_counts = holdout.count_groups_per_class(
        len(samples.class_counts), samples.collectives
    )
    logits = _fit_heldout_logits(samples, holdout, observation_counts, None)
    b = fit_temperature_scaling(logits, compute_class_balanced_weights(samples)).inverse_temperature
    posteriors = samples.means.new_empty((samples.sample_count, len(samples.class_counts)))
    for block, block_logits in logits.iter_logit_blocks():
        posteriors[block] = (b * block_logits).softmax(1)
    return posteriors


def compute_class_balanced_weights(
    samples: LabeledFeatures, is_scored: Tensor | None = None
) -> Tensor:
    """Return 1 / (C n_y), each sample's weight in a class-balanced average over ``is_scored``."""
    class_counts = samples.count_by_class(is_scored)
    weights = 1 / (len(class_counts) * class_counts[samples.labels])
    return weights if is_scored is None else weights * is_scored


def _fit_heldout_logits(
    samples: LabeledFeatures,
    holdout: HoldoutGroups,
    observation_counts: Tensor,
    shrinkage: Tensor | None,
    is_scored: Tensor | None = None,
) -> HeldOutLogits:
    width = samples.varying_width
    if shrinkage is None:
        shrinkage = compute_heldout_shrinkage(observation_counts, width)
    discriminant = FisherDiscriminant(
        samples, shrinkage, compute_mean_within_class_variance(samples, width)
    )
    if holdout.groups is None:
        return HeldOutLogits(LeaveOneOut(discriminant), is_scored)
    return HeldOutLogits(LeaveGroupOut(discriminant, holdout), is_scored)


def _compute_margin_significance_weight(
    margins: Tensor, labels: Tensor, counts: Tensor, collectives: Collectives
) -> Tensor:
    """Return 1 − exp(−(z / 3)⁴), where z is the t statistic of the class-balanced mean margin.

    A small sample of noise can be separable by chance, and calibration alone would then give a
    high score. This weight, in [0, 1], shrinks such confidences toward 1/C.
    """
    sums = torch.zeros_like(counts).index_add_(0, labels, margins)
    means = collectives.all_reduce_sum(sums) / counts
    degrees_of_freedom = counts.sum() - len(counts)
    centers = means[labels]
    if counts.min() < 2:  # such a class has no variance, so use the larger total variance
        degrees_of_freedom = counts.sum() - 1
        centers = means.mean()
    squared_deviations = (margins - centers).square()
    variance = collectives.all_reduce_sum(squared_deviations.sum()) / degrees_of_freedom
    # The variance estimate is itself uncertain on small samples.
    variance = variance * (degrees_of_freedom + 1) / (degrees_of_freedom - 1).clamp(min=1e-9)
    # Doubled because the margins are correlated: each sample is in every other sample's fit.
    squared_error = 2 * variance * counts.reciprocal().mean() / len(counts)
    z_squared = means.mean().clamp(min=0).square() / squared_error.clamp(min=1e-300)
    return -torch.expm1(-((z_squared / 9) ** 2))
