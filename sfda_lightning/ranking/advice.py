"""The advice text of a ranking. ``noun`` is the modality's plural noun for its samples."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from sfda_lightning.measures import HELDOUT_SFDA, MEASURES
from sfda_lightning.ranking.result import RankedModel, Ranking
from sfda_lightning.ranking.selection.model_scores import ModelScores

TIE_TOLERANCE = 0.01  # models whose expected accuracies are this close share a rank
_NO_SIGNAL_TEXT = "no model does clearly better than chance"
_BY_SCORE_TEXT = "by the score, which counts the classes equally"
_SATURATION_MARGIN = 1e-3  # a score this near its upper bound is saturated
_MIN_NOTABLE_SPEEDUP = 1.5
_BASELINE_Z_SCORE = 2.5  # above the usual 2, because the best of several models is tested
_MIN_SHIFT_DROP = 0.03
_SHIFT_Z_SCORE = 2.33  # one-sided 99%


def add_advice(ranking: Ranking, models: list[ModelScores], noun: str) -> Ranking:
    """Return ``ranking`` with its ``advice``, ``decisive`` and ``distribution_shift`` set."""
    reason = _explain_indecisive_ranking(ranking, models, noun)
    advice = f"There is no ranking: {reason}." if reason else _format_advice(ranking.ranking, noun)
    shift_warning = _describe_shift(models, noun)
    if shift_warning:
        advice += f"\n{shift_warning}"
    return replace(
        ranking, advice=advice, decisive=not reason, distribution_shift=bool(shift_warning)
    )


def _explain_indecisive_ranking(
    ranking: Ranking, models: list[ModelScores], noun: str
) -> str | None:
    """Return why the order of the rows is not reliable, or None if it is."""
    rows = ranking.ranking
    measure = ranking.measure
    if not rows:
        return "no model could be scored"
    spec = MEASURES[measure]
    too_wide = [
        model for model in models if model.estimate.feature_count >= model.estimate.sample_count
    ]
    if spec.fits_noise and too_wide:
        return (
            f"{measure} is saturated, since it fits even noise when a model has more features "
            f"({too_wide[0].estimate.feature_count:,}) than there are {noun}; use "
            f"{HELDOUT_SFDA}, or more {noun}"
        )
    saturated = [row for row in rows if row.score >= spec.bounds[1] - _SATURATION_MARGIN]
    if len(saturated) > 1 and measure != HELDOUT_SFDA:
        return f"{measure} is saturated (use {HELDOUT_SFDA}){_suggest_fastest_model(saturated)}"
    # A held-out score at its upper bound is a real lead over the models that are below it.
    if len(saturated) == len(rows) > 1:
        return (
            f"{measure} is saturated (every model separates these classes, and a linear probe is "
            f"enough){_suggest_fastest_model(rows)}"
        )
    if rows[0].low is None:
        return f"there are too few {noun} to tell how sure these scores are; add more to each class"
    if measure == HELDOUT_SFDA:
        reason = _explain_failure_to_beat_baseline(ranking, models, noun)
        if reason:
            return reason
    if len(rows) > 1 and all(row.rank == 1 for row in rows):
        suggestion = _suggest_fastest_model(rows)
        if rows[0].expected_accuracy is None:
            return f"the models differ by less than the sampling error{suggestion}"
        reason = f"all models should end within a point, at {_format_expected_accuracy(rows[0])}"
        return f"{reason}{suggestion}.{_suggest_linear_probe(rows)}".removesuffix(".")
    return None


def _explain_failure_to_beat_baseline(
    ranking: Ranking, models: list[ModelScores], noun: str
) -> str | None:
    """Return a reason if no model is clearly better than chance or the baseline."""
    rows = ranking.ranking
    chance = ranking.chance
    baseline = ranking.baseline
    beats_chance = chance is None or any((row.low or 0) > chance + 1e-6 for row in rows)
    if baseline is None or rows[0].expected_accuracy is None:
        return None if beats_chance else f"{_NO_SIGNAL_TEXT}; check the labels, or add {noun}"
    probes = [model.best_probe_accuracy for model in models]
    if any(probe.value - _BASELINE_Z_SCORE * probe.standard_error > baseline for probe in probes):
        return None
    trivial = f"the trivial baseline of always answering the most frequent class ({baseline:.0%})"
    if not beats_chance:
        return f"{_NO_SIGNAL_TEXT}, or than {trivial}; check the labels, or add {noun}"
    return (
        f"no model's accuracy is clearly above {trivial}, but {_BY_SCORE_TEXT}, start with "
        f"{max(rows, key=lambda row: row.score).model}"
    )


def get_recommended_model(ranking: Ranking) -> str | None:
    """Return the model that ``ranking.advice`` says to start with, if it names one."""
    rows = ranking.ranking
    if not rows or _NO_SIGNAL_TEXT in ranking.advice:
        return None
    if ranking.decisive:
        return rows[0].model
    if _BY_SCORE_TEXT in ranking.advice:
        return max(rows, key=lambda row: row.score).model
    return _find_fastest_model([row for row in rows if row.rank == 1]).model


def _find_fastest_model(rows: Sequence[RankedModel]) -> RankedModel:
    return max(rows, key=lambda row: row.images_per_second or 0)


def _suggest_fastest_model(rows: list[RankedModel]) -> str:
    fastest = _find_fastest_model(rows)
    return f", so start with the fastest, {fastest.model}" if fastest.images_per_second else ""


def _format_advice(rows: list[RankedModel], noun: str) -> str:
    """Name the model to fine-tune, and a faster one if it is tied with the best."""
    best = rows[0]
    tied = [row for row in rows[1:] if row.rank == 1]
    fastest = _find_fastest_model([best, *tied])
    speedup = (fastest.images_per_second or 0) / (best.images_per_second or 1)
    if best.expected_accuracy is not None:
        text = f"Fine-tune {best.model}: expect {_format_expected_accuracy(best)}."
        if fastest is not best:
            factor = f"{speedup:.1f} times" if speedup >= 1.1 else "about"
            text += f" {fastest.model} is within a point of it, and {factor} as fast."
        elif len(rows) > 1:
            text += " No faster model comes within a point of it."
        return text + _suggest_linear_probe(rows)
    if len(rows) == 1:
        return f"Only {best.model} was scored, so there is nothing to compare it with."
    if not tied:
        return (
            f"Fine-tune {best.model}: it scores clearly higher than {rows[1].model}, the runner-up."
        )
    if speedup >= _MIN_NOTABLE_SPEEDUP:
        return (
            f"Fine-tune {best.model}, or to save time {fastest.model}, which these {noun} cannot "
            f"tell from it and which is {speedup:.1f} times as fast."
        )
    tied_names = " or ".join(row.model for row in tied)
    return f"Fine-tune {best.model}, though these {noun} cannot tell it from {tied_names}."


def _format_expected_accuracy(row: RankedModel) -> str:
    interval = f"{row.expected_low:.0%} to {row.expected_high:.0%}"
    return f"{row.expected_accuracy:.0%} accuracy ({interval})"


def get_sufficient_probe_model(ranking: Ranking) -> str | None:
    """Return the model whose linear probe ``ranking.advice`` calls enough, if it does."""
    if "linear probe is enough" not in ranking.advice:
        return None
    return _find_best_probe(ranking.ranking).model


def _find_best_probe(rows: list[RankedModel]) -> RankedModel:
    return max(rows, key=lambda row: row.accuracy or 0)


def _suggest_linear_probe(rows: list[RankedModel]) -> str:
    best = _find_best_probe(rows)
    if (rows[0].expected_accuracy or 0) - (best.accuracy or 0) > TIE_TOLERANCE:
        return ""
    return f" A linear probe is enough: frozen, {best.model} reaches {best.accuracy:.0%}."


def _describe_shift(models: Sequence[ModelScores], noun: str) -> str | None:
    """Return a warning if the mean drop in validation accuracy exceeds one model's sampling error.

    The models' errors are correlated, so averaging hardly reduces the sampling error. The largest
    single drop is tested too, against a stricter bound.
    """
    held_out, validation, errors = {}, {}, []
    for model in models:
        if model.probe and model.validation:
            probe = replace(model.probe, value=model.estimate.accuracy or 0)
            held_out[model.name] = probe.value
            validation[model.name] = model.validation.value
            errors.append(math.hypot(probe.standard_error, model.validation.standard_error))
    if not errors:
        return None
    drops = {name: held_out[name] - validation[name] for name in held_out}
    error = fmean(errors)
    max_drop = max(drops.values())
    is_mean_small = fmean(drops.values()) < max(_MIN_SHIFT_DROP, _SHIFT_Z_SCORE * error)
    if is_mean_small and max_drop < 2 * _MIN_SHIFT_DROP + 3 * error:
        return None
    text = (
        f"Distribution shift: accuracy on the validation {noun} is up to {100 * max_drop:.0f} "
        f"points below the held-out accuracy, so expect less on {noun} like those."
    )
    if len(drops) == 1:
        return text
    # A model that is poor on both splits has a small drop, so only the better half is considered.
    names = sorted(validation, key=lambda name: -validation[name])
    robust = min(names[: math.ceil(len(names) / 2)], key=drops.__getitem__)
    text += f" {robust} suffers least, from {held_out[robust]:.0%} to {validation[robust]:.0%}"
    if names[0] != robust:
        text += f"; {names[0]} ends highest, at {validation[names[0]]:.0%}"
    return f"{text}."
