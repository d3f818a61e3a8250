"""The part of triage that every process runs: feature extraction, scoring and short fine-tunes."""

from contextlib import closing
from dataclasses import replace
from itertools import compress

import torch

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.duplicates import find_duplicates_with_mixed_labels
from sfda_lightning.extraction.cache import Cache
from sfda_lightning.extraction.extractor import Extractor
from sfda_lightning.extraction.progress import create_progress_bar
from sfda_lightning.extraction.sample_index import SampleIndex
from sfda_lightning.measures import HELDOUT_SFDA, MEASURES
from sfda_lightning.ranking.ordering import build_ranking
from sfda_lightning.ranking.result import Ranking
from sfda_lightning.ranking.seen_samples import exclude_seen_samples
from sfda_lightning.ranking.selection.ensemble import choose_ensemble
from sfda_lightning.ranking.selection.frozen_rounds import FrozenRounds, count_groups_by_class
from sfda_lightning.ranking.selection.model_scores import ModelScores
from sfda_lightning.ranking.selection.settings import TriageSettings
from sfda_lightning.ranking.selection.short_finetune_rounds import ShortFineTuneRounds
from sfda_lightning.runtime.collectives import Collectives


def run_triage_job(
    settings: TriageSettings, device: torch.device, collectives: Collectives
) -> Ranking:
    sampling_notes = _describe_subsampling(settings)
    settings, failures, seen_notes = exclude_seen_samples(settings)
    progress = create_progress_bar(settings.progress and collectives.rank == 0)
    cache = Cache(settings.cache_directory, collectives)
    extractor = Extractor(
        settings.dataset, cache, device, progress, settings.validation_dataset, settings.precision
    )
    extractor.failures += failures
    with progress, closing(extractor):
        refuses_groups = MEASURES[settings.measure].group_handling == "refused"
        requests = extractor.load_models_and_decode_samples(
            settings.requests, settings.seed, refuses_groups
        )
        frozen = FrozenRounds(settings, extractor)
        frozen.run_frozen_scoring_rounds(requests)
        finetunes = ShortFineTuneRounds(frozen)
        finetunes.run_short_finetune_rounds()

    failed_names = {failure.model for failure in extractor.failures}
    models = [model for model in frozen.models.values() if model.name not in failed_names]
    ranking = build_ranking(models, extractor.failures, frozen.labels, settings.measure)
    sample_notes = sampling_notes + seen_notes
    sample_notes += _build_sample_selection_notes(settings, models, frozen.dataset, extractor.index)
    audit_notes = _build_audit_notes(ranking, models, frozen.dataset, extractor.index)
    ranking = replace(
        ranking,
        available=len(settings.population),
        skipped=extractor.index.decoding.get_decode_errors_by_name(extractor.index.dataset),
        notes=frozen.notes + finetunes.notes + sample_notes + audit_notes,
        audition_cost=finetunes.relative_cost,
    )
    if settings.ensemble_size and models:
        requests_by_name = {request.name: request for request in requests}
        features = [
            extractor.extract_model_outputs(requests_by_name[row.model], ranking.samples).features
            for row in ranking
        ]
        labels = frozen.labels[: ranking.samples]
        members = choose_ensemble(features, labels, settings.ensemble_size, settings.ensemble_rule)
        ranking = replace(ranking, ensemble=[ranking[index].model for index in members])
    return ranking


def _describe_subsampling(settings: TriageSettings) -> list[str]:
    if len(settings.dataset) == len(settings.population):
        return []
    return [
        f"{len(settings.dataset):,} of {len(settings.population):,} "
        f"{settings.dataset.modality.plural_noun} were sampled by class, with seed {settings.seed}."
    ]


def _build_sample_selection_notes(
    settings: TriageSettings, models: list[ModelScores], scored: LabeledDataset, index: SampleIndex
) -> list[str]:
    """Return notes on which samples the scores are computed from."""
    notes = []
    noun = scored.modality.plural_noun
    group_handling = MEASURES[settings.measure].group_handling
    readable_count = sum(row < len(settings.dataset) for row in index.decoding.digests)
    if duplicate_count := readable_count - len(scored):
        kind = "exact or near" if group_handling == "refused" else "exact"
        copies = "copy" if duplicate_count == 1 else "copies"
        notes.append(f"{duplicate_count:,} {kind} {copies} of other {noun} counted once.")
    if scored.groups is not None and group_handling == "held_out":
        notes.append(
            f"The {noun} form {len(scored.groups.unique()):,} groups, each held out whole."
        )
    singletons = []
    if settings.measure == HELDOUT_SFDA and scored.task == "classification":
        singletons = list(compress(scored.classes, count_groups_by_class(scored) == 1))
    if singletons:
        unit = "sample" if scored.groups is None else "group"
        notes.append(
            f"{len(singletons):,} classes with a single {unit} were left out: "
            f"{', '.join(singletons[:10])}."
        )
    names = scored.sample_names
    for model in models:
        if rows := model.estimate.outliers:
            notes.append(
                f"{model.name}'s score leaves out {len(rows):,} {noun} whose features are "
                f"gross outliers: {', '.join(names[row] for row in rows[:5])}."
            )
    if len({model.estimate.sample_count for model in models}) > 1:
        notes.append(f"Models that the race dropped score lower partly from having fewer {noun}.")
    return notes


def _build_audit_notes(
    ranking: Ranking, models: list[ModelScores], scored: LabeledDataset, index: SampleIndex
) -> list[str]:
    """Return a note that counts what ``sfda audit`` would list among the scored samples."""
    noun = scored.modality.plural_noun
    groups = index.duplicate_groups[index.order[: len(scored)]]
    group_sizes = groups.unique(return_counts=True)[1]
    has_labels = scored.task != "regression"
    conflict_count = (
        len(find_duplicates_with_mixed_labels(groups, scored.targets)) if has_labels else 0
    )
    issues = next((model.label_issues for model in models if model.name == ranking[0].model), None)
    counts = {
        f"{noun} in groups of near copies": int(group_sizes[group_sizes > 1].sum()),
        "such groups with conflicting labels": conflict_count,
        f"validation {noun} left out for leaking": index.leaked_count,
        "suspect labels": len(issues.suspect_indices) if issues else 0,
    }
    findings = [f"{name}: {count:,}" for name, count in counts.items() if count]
    classes = scored.classes
    if issues and issues.confused_pairs and len(classes) > 2:
        first, second, count = issues.confused_pairs[0]
        findings.append(f"most confused: {classes[first]} and {classes[second]} ({count:,})")
    return [f"Audit: {'; '.join(findings)}. `sfda audit` lists the files."] if findings else []
