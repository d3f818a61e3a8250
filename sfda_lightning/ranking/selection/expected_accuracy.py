"""The accuracy to expect after fine-tuning, from a frozen probe and a prior fitted to past runs.

Every gain is a shift in the log odds of (accuracy − baseline) / (1 − baseline), where the baseline
is the most frequent class's frequency. The gain is zero when accuracy == baseline, and an accuracy
never exceeds 1.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from sfda_lightning.probing.probes import ProbeAccuracy

_MAX_POOLING_GAP = 0.25  # a model further than this below the best is estimated by its probe alone
_NORMAL_QUANTILE = 1.645  # of a 90% interval


@dataclass(frozen=True)
class Prior:
    """The coefficients that ``benchmarks/prior.py`` fits to past runs, in log odds.

    A model effect is a model's fine-tuned accuracy relative to other models' on the same data.

    Attributes:
        gain: Of fine-tuning over the multi-stage probe.
        gain_per_log_samples: Added if fine-tuning gets more samples than the probe had.
        model_effect_per_log_parameters: The slope of the model effect against model size.
        typical_log_parameters: The size whose model effect is 0.
        model_effect_weight: The fraction of an estimate that is determined by the model effect.
        gain_per_adaptation: The gain of a full run per unit of adaptation in a short fine-tune.
        margin: The half-width of the 90% interval, without the probe's sampling error.
        models: For each known model, the residuals ``gain`` and ``model_effect``.
    """

    gain: float
    gain_per_log_samples: float
    model_effect_per_log_parameters: float
    typical_log_parameters: float
    model_effect_weight: float
    gain_per_adaptation: float
    margin: float
    models: dict[str, dict[str, float]]

    def get_model_prior_residual(self, model: str | None, key: str) -> float:
        name = (model or "").removeprefix("hf-hub:").removeprefix("timm/")
        return self.models.get(name, {}).get(key, 0.0)


@cache
def load_accuracy_prior(path: Path) -> Prior:
    return Prior(**json.loads(path.read_bytes()))


@dataclass(frozen=True)
class ModelCovariates:
    """One model's probe accuracy, its parameter count, and its name on a hub, if it has one."""

    probe: ProbeAccuracy
    parameter_count: int
    pretrained_name: str | None = None


@dataclass(frozen=True)
class AccuracyInterval:
    """An expected accuracy after fine-tuning, with its 90% interval."""

    value: float
    low: float
    high: float

    def recenter_interval(self, value: float) -> AccuracyInterval:
        """Return the interval translated to ``value``, and clipped to [0, 1]."""
        points = (point + value - self.value for point in (self.value, self.low, self.high))
        return AccuracyInterval(*(min(max(point, 0), 1) for point in points))


def convert_accuracy_to_log_odds(accuracy: float, baseline: float) -> float:
    skill = min(max((accuracy - baseline) / (1 - baseline), 1e-9), 1 - 1e-9)
    return math.log(skill / (1 - skill))


def shift_accuracy_by_log_odds(accuracy: float, gain: float, baseline: float) -> float:
    """Return the accuracy whose log odds exceed those of ``accuracy`` by ``gain``."""
    return baseline + (1 - baseline) / (
        1 + math.exp(-convert_accuracy_to_log_odds(accuracy, baseline) - gain)
    )


def estimate_finetuned_accuracies(
    models: Sequence[ModelCovariates], baseline: float, sample_ratio: float, prior: Prior
) -> list[AccuracyInterval]:
    """Return each model's expected accuracy after fine-tuning.

    Fine-tuning reduces the differences between frozen models, and a probe is noisy. So estimates
    for hub models are shrunk toward what their model effects predict. A user's module or file has
    no model effect, since it may not even be trained.

    Args:
        models: All probed on the same samples.
        baseline: The frequency of the most frequent class among those samples.
        sample_ratio: The sample count of fine-tuning, divided by that of the probes.
        prior: The coefficients fitted to past runs.
    """
    sample_gain = prior.gain_per_log_samples * math.log(sample_ratio)
    values, model_effects = [], {}
    for index, model in enumerate(models):
        gain = sample_gain
        if model.parameter_count:  # otherwise only the head can be trained
            gain += prior.gain + prior.get_model_prior_residual(model.pretrained_name, "gain")
        if model.parameter_count and model.pretrained_name:
            log_size = math.log(model.parameter_count) - prior.typical_log_parameters
            residual = prior.get_model_prior_residual(model.pretrained_name, "model_effect")
            model_effects[index] = prior.model_effect_per_log_parameters * log_size + residual
        values.append(shift_accuracy_by_log_odds(model.probe.value, gain, baseline))
    pooled = [index for index in model_effects if values[index] > max(values) - _MAX_POOLING_GAP]
    if pooled:
        pooled_accuracy = fmean(
            shift_accuracy_by_log_odds(values[index], -model_effects[index], baseline)
            for index in pooled
        )
        for index in pooled:
            predicted = shift_accuracy_by_log_odds(pooled_accuracy, model_effects[index], baseline)
            values[index] += prior.model_effect_weight * (predicted - values[index])

    def build_accuracy_interval(value: float, model: ModelCovariates) -> AccuracyInterval:
        margin = math.hypot(prior.margin if model.parameter_count else 0, sample_gain / 2)
        sampling_margin = _NORMAL_QUANTILE * model.probe.standard_error
        low = value - math.hypot(
            shift_accuracy_by_log_odds(value, -margin, baseline) - value, sampling_margin
        )
        high = value + math.hypot(
            shift_accuracy_by_log_odds(value, margin, baseline) - value, sampling_margin
        )
        return AccuracyInterval(value, max(low, 0), min(high, 1))

    return list(map(build_accuracy_interval, values, models))


def shift_intervals_by_finetune_gains(
    intervals: list[AccuracyInterval], adaptations: list[float], baseline: float, prior: Prior
) -> list[AccuracyInterval]:
    """Raise the intervals of the models with above-average ``adaptations``, and lower the rest."""
    gains = [prior.gain_per_adaptation * (value - fmean(adaptations)) for value in adaptations]
    return [
        interval.recenter_interval(shift_accuracy_by_log_odds(interval.value, gain, baseline))
        for interval, gain in zip(intervals, gains, strict=True)
    ]
