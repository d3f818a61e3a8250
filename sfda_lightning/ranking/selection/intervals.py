"""The sampling error of a score, from a ten-fold jackknife."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import fmean

import torch
from scipy.special import stdtrit
from torch import Tensor

from sfda_lightning.functional import UnscorableError, scores, sfda_details
from sfda_lightning.measures import HELDOUT_SFDA, MEASURES
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.runtime.sampling import compute_group_ids_and_strata

_FOLD_COUNT = 10
# Relative to the variance of the held-out terms alone. Each sample also affects the calibration
# and the others' classifiers, which can double it. benchmarks/coverage.py checks the result.
_VARIANCE_INFLATION = 3
_SCORE_TOLERANCE = 1e-4  # scores closer than this count as equal


def _assign_jackknife_folds(labels: SampleLabels) -> Tensor:
    """Return each sample's fold. Folds are stratified, and a group stays in one fold."""
    group_of_sample, strata = compute_group_ids_and_strata(labels.strata, labels.groups)
    return (strata.argsort(stable=True).argsort() % _FOLD_COUNT)[group_of_sample]


@dataclass(frozen=True)
class ScoreEstimate:
    """A score with its jackknife replicates.

    Attributes:
        replicates: The score with each fold left out, or None if the rest cannot be scored.
        chance: For the default SFDA, its chance level. The score lies between that and 1.
        accuracy: For the default SFDA, the held-out accuracy, R² or mean average precision.
        outliers: For the default SFDA, the indices of the samples excluded as gross outliers.
    """

    score: float
    replicates: list[float | None]
    sample_count: int
    feature_count: int
    chance: float | None = None
    accuracy: float | None = None
    outliers: list[int] = field(default_factory=list)

    @property
    def interval(self) -> tuple[float | None, float | None]:
        """The 95% interval, or (None, None) if there are too few replicates."""
        margin = _compute_jackknife_error_margin(self._variance_stabilized_replicates)
        if margin is None:
            return None, None
        if self.chance is None:
            return self.score - margin, self.score + margin
        # At either end of the scale the replicates are all equal, but the true variance is not 0.
        margin = max(margin, 1 / math.sqrt(self.sample_count))
        center = self._apply_arcsine_transform(self.score)
        angles = max(center - margin, 0), min(center + margin, math.pi / 2)
        low, high = (self.chance + (1 - self.chance) * math.sin(angle) ** 2 for angle in angles)
        return min(low, self.score), max(high, self.score)

    def is_significantly_higher(self, other: ScoreEstimate) -> bool:
        """Return whether this score is significantly higher, in a test paired by fold."""
        pairs = zip(
            self._variance_stabilized_replicates, other._variance_stabilized_replicates, strict=True
        )
        differences = [
            None if first is None or second is None else first - second for first, second in pairs
        ]
        margin = _compute_jackknife_error_margin(differences)
        lead = self._apply_arcsine_transform(self.score) - other._apply_arcsine_transform(
            other.score
        )
        return margin is not None and lead > margin and self.score - other.score > _SCORE_TOLERANCE

    def _apply_arcsine_transform(self, score: float) -> float:
        """Return arcsin √((score − chance) / (1 − chance)), whose variance is nearly constant."""
        if self.chance is None:
            return score
        return math.asin(math.sqrt(min(max((score - self.chance) / (1 - self.chance), 0), 1)))

    @property
    def _variance_stabilized_replicates(self) -> list[float | None]:
        scale = 1 if self.chance is None else math.sqrt(_VARIANCE_INFLATION)
        return [
            None if value is None else self._apply_arcsine_transform(value) * scale
            for value in self.replicates
        ]


def _compute_jackknife_error_margin(replicates: list[float | None]) -> float | None:
    """Return the 95% half-width t · √((K − 1) · mean (θ_k − mean θ)²) of K replicates θ_k."""
    values = [value for value in replicates if value is not None]
    if len(values) < max(3, len(replicates) // 2):
        return None
    mean = fmean(values)
    variance = (len(replicates) - 1) * fmean((value - mean) ** 2 for value in values)
    return float(stdtrit(len(values) - 1, 0.975)) * math.sqrt(variance)


def compute_score_with_jackknife(
    features: Tensor, labels: SampleLabels, measure: str
) -> ScoreEstimate:
    """Score all the samples, and again without each fold."""
    folds = _assign_jackknife_folds(labels)
    if measure == HELDOUT_SFDA:
        return _jackknife_heldout_score(features, labels, folds)
    takes_groups = MEASURES[measure].group_handling == "held_out"

    def score_subset(mask: Tensor) -> float:
        inputs = features[mask.to(features.device)]
        subset = labels[mask]
        groups = subset.groups if takes_groups else None
        results = scores(inputs, subset.target, [measure], groups=groups, task=subset.task)
        return results[measure].item()

    score = score_subset(folds >= 0)
    replicates: list[float | None] = []
    for fold in folds.unique():
        try:
            replicates.append(score_subset(folds != fold))
        except UnscorableError:
            replicates.append(None)
    return ScoreEstimate(score, replicates, len(labels), features.shape[1])


def _jackknife_heldout_score(
    features: Tensor, labels: SampleLabels, folds: Tensor
) -> ScoreEstimate:
    """The default score is a weighted mean over held-out samples, so replicates need no refit."""
    result = sfda_details(features, labels.target, groups=labels.groups, task=labels.task)
    terms = torch.stack([result.contributions, result.weights], 1).cpu().double()
    sums = [terms[folds != fold].sum(0).tolist() for fold in folds[terms[:, 1] > 0].unique()]
    accuracy = result.mean_average_precision if result.r2 is None else result.r2
    if labels.task == "classification" and result.predictions is not None:
        is_correct = result.predictions.cpu() == labels.target.flatten()
        accuracy = labels.weights[is_correct].sum().clamp(max=1)
    assert accuracy is not None
    return ScoreEstimate(
        result.score.item(),
        [total / weight if weight else None for total, weight in sums],
        len(labels),
        features.shape[1],
        result.chance.item(),
        accuracy.item(),
        result.outliers.nonzero()[:, 0].tolist(),
    )
