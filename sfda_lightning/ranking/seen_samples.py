"""Keep a fine-tuned model from being scored on the samples that it was trained on."""

from dataclasses import replace

import torch
from torch import Tensor

from sfda_lightning.backbones import Backbone
from sfda_lightning.backbones.provenance_files import read_provenance
from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.decoding import decode_and_fingerprint_samples
from sfda_lightning.data.duplicates import find_duplicate_groups
from sfda_lightning.data.fingerprints import Fingerprints
from sfda_lightning.data.leaks import match_samples_to_records
from sfda_lightning.data.provenance import Provenance
from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.extraction.request import ExtractionRequest
from sfda_lightning.ranking.selection.settings import TriageSettings

_SUFFICIENT_SAMPLE_COUNT = 300  # with fewer unseen samples, at least half must remain


def exclude_seen_samples(
    settings: TriageSettings,
) -> tuple[TriageSettings, list[ModelFailure], list[str]]:
    """Return settings whose samples no model was trained on, the models left out, and notes.

    All models are scored on the same samples, so one that would leave too few is left out.
    """
    training, validation = settings.dataset, settings.validation_dataset
    noun = training.modality.plural_noun
    provenances = {request.name: _get_provenance(request) for request in settings.requests}
    notes = [
        f"{name} does not list all its training {noun}. If they are here, its score is too high."
        for name, provenance in provenances.items()
        if not provenance.is_complete
    ]
    notes += [
        f"{name} records only the digests of its training {noun}. If re-encoded copies of them, "
        f"or other {noun} of their groups, are here, its score is too high."
        for name, provenance in provenances.items()
        if provenance.has_digest_only_run
    ]
    records = {name: value.training for name, value in provenances.items() if value.training}
    if not records:
        return settings, [], notes

    dataset = training.concatenate(validation) if validation else training
    report = decode_and_fingerprint_samples(dataset)
    duplicate_groups = find_duplicate_groups(dataset, report)
    fingerprints = Fingerprints.from_report(dataset, report)
    seen_masks = {}
    for name, model_records in records.items():
        matches = match_samples_to_records(dataset, fingerprints, model_records)
        seen_masks[name] = matches.compute_seen_mask(dataset, duplicate_groups)

    failures = []
    is_kept = torch.ones(len(dataset), dtype=torch.bool)
    for name, is_seen in sorted(seen_masks.items(), key=lambda item: int(item[1].sum())):
        if not _has_enough_samples(training, (is_kept & ~is_seen)[: len(training)]):
            reason = (
                f"It was trained on {int(is_seen[: len(training)].sum()):,} of these "
                f"{len(training):,} {noun}, or on their copies or groups, and too few others "
                f"remain to score it. Rank it on other {noun}, or measure it with `sfda test`."
            )
            failures.append(ModelFailure(name, reason))
        elif is_seen.any():
            is_kept &= ~is_seen
            notes.append(
                f"{int(is_seen.sum()):,} {noun} are left out for every model, since {name} was "
                "trained on them, or on their copies or groups."
            )
    failed_names = {failure.model for failure in failures}
    unseen_settings = replace(
        settings,
        dataset=training.subset(is_kept[: len(training)]),
        validation_dataset=(validation and validation.subset(is_kept[len(training) :])) or None,
        requests=[request for request in settings.requests if request.name not in failed_names],
    )
    return unseen_settings, failures, notes


def _get_provenance(request: ExtractionRequest) -> Provenance:
    provenance = Provenance()
    if isinstance(request.model, str):
        try:
            return read_provenance(request.model)
        except (ValueError, OSError):  # loading the model raises again, and that is reported
            return provenance
    for layer in request.model.modules():  # a user's module may wrap a fine-tuned backbone
        if isinstance(layer, Backbone):
            provenance = provenance.extend(layer.provenance)
    return provenance


def _has_enough_samples(dataset: LabeledDataset, is_kept: Tensor) -> bool:
    """A held-out score also needs two samples of each class."""
    if is_kept.sum() < min(len(dataset) / 2, _SUFFICIENT_SAMPLE_COUNT):
        return False
    if dataset.task != "classification":
        return True
    counts = dataset.targets.bincount()
    kept_counts = dataset.targets[is_kept].bincount(minlength=len(counts))
    return bool((kept_counts[counts >= 2] >= 2).all())
