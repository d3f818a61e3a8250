"""Adaptation: a model's gain in a short fine-tune, relative to the other models' gains."""

import math
from collections.abc import Sequence
from statistics import fmean

from sfda_lightning.functional import SFDAResult

_SMOOTHING = 0.02  # keeps the log odds finite at chance and at a perfect score
_TRUE_GAIN_STD = 0.1  # across models, on one dataset


def compute_log_odds_gain(before: SFDAResult, after: SFDAResult) -> tuple[float, float]:
    """Return the gain in the log odds of the score on the same samples, and its variance."""
    score_range = 1 - after.chance.item()
    skill_before = max((before.score - before.chance).item() / score_range, 0)
    skill_after = max((after.score - after.chance).item() / score_range, 0)
    gain = _compute_smoothed_log_odds(skill_after) - _compute_smoothed_log_odds(skill_before)
    changes = after.contributions - before.contributions
    variance = (changes - after.weights * changes.sum()).square().sum().item()
    mean_skill = (skill_before + skill_after) / 2
    slope = (1 / (mean_skill + _SMOOTHING) + 1 / (1 - mean_skill + _SMOOTHING)) / score_range
    return gain, 2 * variance * slope**2  # doubled, as each sample also affects the others' fits


def _compute_smoothed_log_odds(skill: float) -> float:
    return math.log((skill + _SMOOTHING) / (1 - skill + _SMOOTHING))


def center_and_shrink_gains(gains: Sequence[float], variances: Sequence[float]) -> list[float]:
    """Center ``gains``, and shrink them by the fraction of their variance that is noise."""
    reliability = _TRUE_GAIN_STD**2 / (_TRUE_GAIN_STD**2 + fmean(variances))
    return [reliability * (gain - fmean(gains)) for gain in gains]
