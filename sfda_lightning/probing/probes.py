"""The accuracy of linear probes: on all of a model's stages, and on the validation split."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_lightning.functional import SFDAResult, sfda_details
from sfda_lightning.functional.fisher.linear_probe import fit_linear_probe
from sfda_lightning.probing.sample_labels import SampleLabels

_MAX_CONCATENATED_FEATURES = 16_384
_MIN_RELATIVE_STD = 1e-3  # limits the amplification of a nearly constant feature


@dataclass(frozen=True)
class ProbeAccuracy:
    """An accuracy, and the number of independent samples that would give the same variance."""

    value: float
    effective_count: float

    @classmethod
    def from_predictions(cls, predictions: Tensor, labels: SampleLabels) -> ProbeAccuracy:
        """Errors that are correlated within ``labels.groups`` reduce ``effective_count``."""
        is_correct = predictions.cpu() == labels.target
        weights = labels.weights
        accuracy = min(weights[is_correct].sum().item(), 1.0)
        effective_count = 1 / weights.square().sum().item()  # Kish's effective sample size
        if labels.groups is not None:
            residuals = weights * (is_correct.double() - accuracy)
            groups, group_indices = labels.groups.unique(return_inverse=True)
            design_effect = len(residuals) / len(groups)
            if is_correct.any() and not is_correct.all():
                clustered_variance = group_indices.bincount(residuals).square().sum()
                design_effect = (clustered_variance / residuals.square().sum()).item()
            effective_count /= max(design_effect, 1)
        return cls(accuracy, effective_count)

    @property
    def standard_error(self) -> float:
        """The Agresti-Coull standard error, which is positive even if ``value`` is 1."""
        adjusted = (self.value * self.effective_count + 2) / (self.effective_count + 4)
        return (adjusted * (1 - adjusted) / (self.effective_count + 4)) ** 0.5


def score_multi_stage_features(stages: list[Tensor], labels: SampleLabels) -> SFDAResult:
    """Score the concatenated features of ``stages``.

    Fine-tuning changes the last layers, so it can use information that only earlier stages keep.
    """
    while stages[1:] and sum(stage.shape[1] for stage in stages) > _MAX_CONCATENATED_FEATURES:
        stages = stages[1:]
    features = torch.cat([_standardize_stage_features(stage) for stage in stages], 1)
    return sfda_details(features, labels.target, groups=labels.groups)


def _standardize_stage_features(features: Tensor) -> Tensor:
    """Give the columns equal variances that sum to 1, so that a wide stage does not dominate."""
    std, mean = torch.std_mean(features, 0)
    std = (std + _MIN_RELATIVE_STD * std.mean()).clamp(min=1e-30)
    return (features - mean) / (std * features.shape[1] ** 0.5)


def compute_probe_validation_accuracy(
    features: Tensor, target: Tensor, validation_features: Tensor, validation_labels: SampleLabels
) -> ProbeAccuracy:
    """Fit a linear probe to ``features``, and evaluate it on ``validation_features``."""
    probe = fit_linear_probe(features, target, "classification", int(target.max()) + 1)
    predictions = (validation_features.double() @ probe.weight.T + probe.bias).argmax(1)
    return ProbeAccuracy.from_predictions(predictions, validation_labels)
