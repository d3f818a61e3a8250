"""Linear heads in closed form, calibrated on leave-one-out predictions."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sfda_lightning.choices import Task
from sfda_lightning.functional.fisher.calibration import fit_temperature_scaling
from sfda_lightning.functional.fisher.discriminant import (
    FisherDiscriminant,
    compute_mean_within_class_variance,
)
from sfda_lightning.functional.fisher.heldout import compute_class_balanced_weights
from sfda_lightning.functional.fisher.holdout_groups import (
    HoldoutGroups,
    batch_indices_by_group_size,
)
from sfda_lightning.functional.fisher.leave_group_out import LeaveGroupOut
from sfda_lightning.functional.fisher.leave_one_out import HeldOutFit, LeaveOneOut
from sfda_lightning.functional.fisher.logits import HeldOutLogits
from sfda_lightning.functional.inputs.labeled_features import build_labeled_features
from sfda_lightning.runtime.collectives import SINGLE_PROCESS

_MIN_LOGIT_SCALE = 0.01  # a head with zero weights propagates no gradient to the backbone
# The limit on the median log odds between a sample's top two classes. Without it, separable classes
# get weights so large that a small change in the features flips every prediction.
_MAX_LOG_ODDS = 10
_PENALTIES = [10 ** (power / 2) for power in range(-6, 7)]  # times the mean squared singular value


@dataclass(frozen=True)
class LinearProbe:
    """The head ``features @ weight.T + bias``, with its leave-one-out accuracy if a classifier."""

    weight: Tensor
    bias: Tensor
    accuracy: float | None = None


def fit_linear_probe(
    features: Tensor, target: Tensor, task: Task, output_count: int, groups: Tensor | None = None
) -> LinearProbe:
    """Fit the Fisher classifier to class labels, or ridge regression to (N, K) targets.

    Samples with equal ``groups`` are held out together.
    """
    features = features.double()
    mean = features.mean(0)
    if task == "classification":
        probe = _fit_fisher_classifier(features - mean, target, output_count, groups)
    else:
        probe = _fit_ridge_regression_probe(
            features - mean, target.double(), groups, as_logits=task == "multilabel"
        )
    return replace(probe, bias=probe.bias - probe.weight @ mean)


def _fit_fisher_classifier(
    features: Tensor, labels: Tensor, class_count: int, groups: Tensor | None
) -> LinearProbe:
    """Fit the logits b δ_c + log q_c, with λ = D / (D + N) and b calibrated by leave-one-out."""
    counts = labels.bincount(minlength=class_count)
    sums = features.new_zeros(class_count, features.shape[1]).index_add_(0, labels, features)
    means = sums / counts.clamp(min=1)[:, None]
    log_priors = counts.double().clamp(min=0.01).log()
    log_priors -= log_priors.max()
    group_counts = HoldoutGroups.from_labels(labels, groups).labels.bincount(minlength=class_count)
    if (
        group_counts >= 2
    ).sum() < 2:  # too few samples to hold out, so classify by the nearest mean
        weight = means / features.square().sum(1).mean().clamp(min=1e-300)
        return LinearProbe(weight, log_priors - (weight * means).sum(1) / 2)

    # A class with one group cannot be held out. Its weights use the other classes' covariance.
    index = (group_counts[labels] >= 2).nonzero()[:, 0]
    samples = build_labeled_features(features, labels, index, SINGLE_PROCESS)[0]
    holdout = HoldoutGroups.from_labels(samples.labels, None if groups is None else groups[index])
    shrinkage = features.new_tensor(samples.width / (samples.width + len(holdout.labels)))
    variance = compute_mean_within_class_variance(samples, samples.varying_width)
    discriminant = FisherDiscriminant(samples, shrinkage, variance)
    fit: HeldOutFit = (
        LeaveOneOut(discriminant) if groups is None else LeaveGroupOut(discriminant, holdout)
    )
    b = fit_temperature_scaling(
        HeldOutLogits(fit), compute_class_balanced_weights(samples)
    ).inverse_temperature
    distances = torch.cat([fit.compute_heldout_class_distances(block) for block in fit.blocks])
    predictions = (samples.class_counts.log() - b / 2 * distances).argmax(1)
    median_margin = distances.topk(2, largest=False).values.diff().median().item() / 2
    b = min(max(b, _MIN_LOGIT_SCALE), _MAX_LOG_ODDS / max(median_margin, 1e-300))
    weight = (
        discriminant.whitener.map_weights_to_feature_space(discriminant.whitener.whiten(means)) * b
    )
    accuracy = (
        predictions == torch.cat([samples.labels[block] for block in fit.blocks])
    ).sum().item() / len(labels)
    return LinearProbe(weight, log_priors - (weight * means).sum(1) / 2, accuracy)


def _fit_ridge_regression_probe(
    features: Tensor, target: Tensor, groups: Tensor | None, as_logits: bool
) -> LinearProbe:
    """Fit ridge regression with the penalty that minimizes leave-one-out error, from one SVD."""
    left, singular_values, right = torch.linalg.svd(features, full_matrices=False)
    eigenvalues = singular_values.square()
    mean = target.mean(0)
    projected = left.T @ (target - mean)
    blocks = []
    if groups is not None and len(groups.unique()) > 1:
        blocks = batch_indices_by_group_size(groups, left.shape[1])

    def compute_heldout_errors(penalty: Tensor) -> Tensor:
        filter_factors = eigenvalues / (eigenvalues + penalty)
        leverage = left.square() @ filter_factors + 1 / len(features)
        residuals = target - mean - left @ (filter_factors[:, None] * projected)
        errors = residuals / (1 - leverage).clamp(min=1e-12)[:, None]
        for rows in blocks:  # (I − H_GG)⁻¹ r_G for each group G, where H is the hat matrix
            hat = left[rows] * filter_factors @ left[rows].mT + 1 / len(features)
            identity = torch.eye(rows.shape[1], dtype=hat.dtype, device=hat.device)
            errors[rows] = torch.linalg.solve((1 + 1e-12) * identity - hat, residuals[rows])
        return errors

    penalties = [factor * eigenvalues.mean().clamp(min=1e-300) for factor in _PENALTIES]
    penalty = min(penalties, key=lambda value: compute_heldout_errors(value).square().sum().item())
    probe = LinearProbe((projected.T * singular_values / (eigenvalues + penalty)) @ right, mean)
    if not as_logits:
        return probe
    return _rescale_probe_to_log_odds(probe, target - compute_heldout_errors(penalty), target)


def _rescale_probe_to_log_odds(
    probe: LinearProbe, predictions: Tensor, target: Tensor
) -> LinearProbe:
    """Rescale each output to log odds, by a one-dimensional LDA of its held-out ``predictions``."""
    indicators = one_hot(target.round().long(), 2).double()  # (N, K, 2)
    counts = indicators.sum(0).clamp(min=0.5)
    means = (indicators * predictions[..., None]).sum(0) / counts
    variance = (predictions - (indicators * means).sum(2)).square().mean(0).clamp(min=1e-12)
    slope = ((means[:, 1] - means[:, 0]) / variance).clamp(_MIN_LOGIT_SCALE, 2 * _MAX_LOG_ODDS)
    bias = slope * (probe.bias - means.mean(1)) + (counts[:, 1] / counts[:, 0]).log()
    return LinearProbe(probe.weight * slope[:, None], bias)
