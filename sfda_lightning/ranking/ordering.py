"""Sort the models' results into a ``Ranking``, with ranks and ties."""

from collections.abc import Sequence

from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.measures import HELDOUT_SFDA, MEASURES, SCORE_DEFINITION
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.advice import TIE_TOLERANCE, add_advice
from sfda_lightning.ranking.result import RankedModel, Ranking
from sfda_lightning.ranking.selection.model_scores import ModelScores


def build_ranking(
    models: Sequence[ModelScores],
    failures: list[ModelFailure],
    labels: SampleLabels,
    measure: str,
    is_paired: bool = True,
) -> Ranking:
    """Sort the models and add advice. ``is_paired`` means that they share their samples."""
    ordered = sorted(models, key=lambda model: model.name)
    ordered.sort(key=lambda model: model.sort_key, reverse=True)
    if is_paired:  # the models that a race dropped come last
        ordered.sort(key=lambda model: model.estimate.sample_count, reverse=True)
    ranks = _assign_ranks_with_ties(ordered, is_paired)
    bounds = MEASURES[measure].bounds
    rows = [
        _build_ranking_row(model, rank, bounds) for model, rank in zip(ordered, ranks, strict=True)
    ]
    sample_count = ordered[0].estimate.sample_count if ordered else len(labels)
    has_classes = labels.task == "classification"
    scored = labels[:sample_count]
    ranking = Ranking(
        measure=measure,
        task=labels.task,
        samples=sample_count,
        available=len(labels),
        classes=len(labels.target.unique()) if has_classes else labels.target.shape[1],
        chance=_compute_chance_score(ordered, scored, measure),
        decisive=False,
        advice="",
        ranking=rows,
        failed=failures,
        baseline=scored.majority_class_accuracy if has_classes and ordered else None,
        score_definition=SCORE_DEFINITION if measure == HELDOUT_SFDA else measure,
    )
    return add_advice(ranking, ordered, labels.plural_noun)


def _assign_ranks_with_ties(ordered: list[ModelScores], is_paired: bool) -> list[int]:
    """Return ranks from 1. A tie extends until its first model is ahead of the next model."""

    def outranks_model(first: ModelScores, other: ModelScores) -> bool:
        if is_paired and first.estimate.sample_count > other.estimate.sample_count:
            return True
        if first.expected and other.expected:
            return first.expected.value - other.expected.value > TIE_TOLERANCE
        return first.is_clearly_better(other, is_paired)

    ranks = []
    tie_start = 0
    for index, model in enumerate(ordered):
        if outranks_model(ordered[tie_start], model):
            tie_start = index
        ranks.append(tie_start + 1)
    return ranks


def _build_ranking_row(model: ModelScores, rank: int, bounds: tuple[float, float]) -> RankedModel:
    low, high = (
        None if end is None else min(max(end, bounds[0]), bounds[1])
        for end in model.estimate.interval
    )
    return RankedModel(
        model.name,
        rank,
        model.estimate.score,
        low,
        high,
        model.estimate.sample_count,
        model.parameter_count,
        model.samples_per_second,
        audition=model.short_finetune_accuracy,
        adaptation=model.adaptation,
        accuracy=model.estimate.accuracy,
        multi_stage_accuracy=model.probe.value if model.probe else None,
        validation_accuracy=model.validation.value if model.validation else None,
        expected_accuracy=model.expected.value if model.expected else None,
        expected_low=model.expected.low if model.expected else None,
        expected_high=model.expected.high if model.expected else None,
    )


def _compute_chance_score(
    models: list[ModelScores], labels: SampleLabels, measure: str
) -> float | None:
    """Return the score of uninformative features, or None if it depends on the model."""
    if models and models[0].estimate.chance is not None:
        return models[0].estimate.chance  # it counts only the classes that were scored
    formula = MEASURES[measure].chance_formula
    if formula is None or labels.task != "classification":
        return None
    priors = labels.target.unique(return_counts=True)[1].double() / len(labels)
    if formula == "balanced":
        return 1 / len(priors) if models else None
    return float(priors @ (priors if formula == "probability" else priors.log()))
