"""Score frozen models: on all samples at once, or in rounds under a race or a budget."""

import time
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from sfda_lightning.backbones.loading import is_hub_model
from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.duplicates import merge_user_and_duplicate_groups
from sfda_lightning.extraction.extractor import Extractor
from sfda_lightning.extraction.request import ExtractionRequest, ExtractionResult
from sfda_lightning.measures import MEASURES
from sfda_lightning.probing.label_issues import LabelIssues
from sfda_lightning.probing.probes import (
    ProbeAccuracy,
    compute_probe_validation_accuracy,
    score_multi_stage_features,
)
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.selection.budget import MIN_SAMPLE_COUNT
from sfda_lightning.ranking.selection.expected_accuracy import (
    ModelCovariates,
    estimate_finetuned_accuracies,
)
from sfda_lightning.ranking.selection.intervals import ScoreEstimate, compute_score_with_jackknife
from sfda_lightning.ranking.selection.model_scores import ModelScores
from sfda_lightning.ranking.selection.settings import TriageSettings

_MIN_SHORT_FINETUNE_SAMPLES = 1000  # with fewer, its held-out set is too small to be informative
_MAX_SHORT_FINETUNE_MODELS = 12
_FIRST_RACE_ROUND_SAMPLES = 300
_FIRST_ROUND_SAMPLES_PER_CLASS = 5


class FrozenRounds:
    """Decides how many samples each model is scored on, and stores the results.

    Attributes:
        dataset, labels: The distinct training samples, in an order whose prefixes are stratified.
        indices: Their indices in the extractor's dataset.
        models: The results of each model that has been scored.
        finetune_candidates: The best models, if short fine-tunes are enabled.
        notes: What was skipped, and why.
    """

    def __init__(self, settings: TriageSettings, extractor: Extractor) -> None:
        self.settings = settings
        self.extractor = extractor
        self.collectives = extractor.collectives
        order = torch.tensor(extractor.index.order)
        training_count = extractor.index.training_sample_count
        self.indices = order[:training_count]
        subset = settings.dataset.subset(self.indices)
        groups = merge_user_and_duplicate_groups(
            subset, extractor.index.duplicate_groups[self.indices]
        )
        self.dataset = replace(subset, groups=groups)
        if groups is not subset.groups:
            _check_enough_holdout_groups(self.dataset)
        is_subsampled = len(settings.dataset) < len(settings.population)
        population = settings.population if is_subsampled else self.dataset
        self.labels = SampleLabels.from_dataset(self.dataset, population)
        self._validation_labels: SampleLabels | None = None
        if settings.validation_dataset is not None and training_count < len(order):
            rows = order[training_count:] - len(settings.dataset)
            self._validation_labels = SampleLabels.from_dataset(settings.validation_dataset)[rows]
        self.notes: list[str] = []
        self.finetune_candidates: list[ExtractionRequest] = []
        self.models: dict[ExtractionRequest, ModelScores] = {}
        self._may_finetune = settings.short_finetune
        if self._may_finetune is None:
            has_enough_samples = training_count >= _MIN_SHORT_FINETUNE_SAMPLES
            self._may_finetune = settings.predicts_accuracy and has_enough_samples

    def run_frozen_scoring_rounds(self, requests: list[ExtractionRequest]) -> None:
        size = self._choose_first_round_sample_count()
        scored_size = 0
        noun = self.labels.plural_noun
        while size > scored_size and requests:
            start = time.perf_counter()
            requests = self.extractor.run_per_model_and_record_failures(
                requests, partial(self._extract_and_score_model, size)
            )
            elapsed = time.perf_counter() - start
            mean_seconds = elapsed / (size - scored_size) / max(1, len(requests))
            scored_size = size
            self._update_expected_accuracies(requests, size)
            coverage = f"{size:,} of {len(self.dataset):,} {noun}"
            if self.settings.race and size < len(self.dataset):
                scored_count = len(requests)
                requests = self._select_race_survivors(requests)
                if len(requests) == 1 < scored_count:
                    self.notes.append(f"The race was decided on {coverage}.")
                    break
            # The time of a cached round underestimates that of the next one.
            seconds_per_sample = sum(
                max(mean_seconds, self.models[request].seconds_per_sample) for request in requests
            )
            size = self._choose_next_round_sample_count(size, seconds_per_sample)
            if size == scored_size < len(self.dataset):
                self.notes.append(f"The budget allowed {coverage}.")
        if self._validation_labels is not None and scored_size < len(self.dataset):
            self.notes.append(f"So the validation {noun} were not checked for distribution shift.")

    def _select_race_survivors(self, requests: list[ExtractionRequest]) -> list[ExtractionRequest]:
        models = [self.models[request] for request in requests]
        return [
            request
            for request in requests
            if not any(other.is_clearly_better(self.models[request]) for other in models)
        ]

    def _choose_first_round_sample_count(self) -> int:
        has_budget = self.settings.budget.seconds is not None
        if not self.settings.race and not has_budget:
            return len(self.dataset)
        min_size = MIN_SAMPLE_COUNT if has_budget else _FIRST_RACE_ROUND_SAMPLES
        size = max(min_size, _FIRST_ROUND_SAMPLES_PER_CLASS * len(self.labels.strata.unique()))
        return size if 2 * size <= len(self.dataset) else len(self.dataset)

    def _choose_next_round_sample_count(self, size: int, seconds_per_sample: float) -> int:
        """Return the largest size that the budget allows; in a race, about twice ``size``."""
        full_size = len(self.dataset)
        target_size = 2 * size if self.settings.race and 3 * size <= full_size else full_size
        seconds = self.settings.budget.get_available_seconds(self.collectives)
        max_size = size + seconds / max(seconds_per_sample, 1e-9)
        if target_size == full_size:
            max_size -= len(self._validation_labels or ())
        max_size = self.collectives.all_gather_object(max_size)[0]
        if max_size >= target_size:
            return target_size
        return int(max_size) if max_size > 1.5 * size else size

    def _extract_and_score_model(self, size: int, request: ExtractionRequest) -> None:
        can_skip = self.models and request not in self.models
        if can_skip and self.settings.budget.get_available_seconds(self.collectives) <= 0:
            raise TimeoutError("The budget ran out first. Raise `budget`, or pass fewer models.")
        is_last_round = size == len(self.dataset)
        result = self.extractor.extract_model_outputs(request, None if is_last_round else size)
        label_sets = self.labels[:size], self._validation_labels
        digests = [labels.digest for labels in label_sets if labels]
        compute = partial(self._compute_frozen_feature_scores, result, size)
        scores = self.extractor.get_or_compute_cached_value(
            request, compute, self.settings.measure, digests
        )
        self.models[request] = ModelScores(
            request.name,
            ScoreEstimate(**scores["estimate"]),
            result.parameter_count,
            result.samples_per_second,
            probe=ProbeAccuracy(**scores["probe"]) if "probe" in scores else None,
            validation=ProbeAccuracy(**scores["validation"]) if "validation" in scores else None,
            label_issues=LabelIssues(**scores["label_issues"]) if "probe" in scores else None,
        )
        if is_last_round:
            self._shortlist_model_or_free_features(request)

    def _shortlist_model_or_free_features(self, request: ExtractionRequest) -> None:
        """Update ``finetune_candidates``, and free the features that no later step reads."""
        if self._may_finetune and self.models[request].parameter_count:
            self.finetune_candidates.append(request)
            self.finetune_candidates.sort(
                key=lambda other: -self.models[other].best_probe_accuracy.value
            )
            if len(self.finetune_candidates) <= _MAX_SHORT_FINETUNE_MODELS:
                return
            request = self.finetune_candidates.pop()
        if not self.settings.ensemble_size:
            self.extractor.free_model_and_outputs(request)

    def _compute_frozen_feature_scores(self, result: ExtractionResult, size: int) -> dict[str, Any]:
        """Score the first ``size`` samples, and return the results as JSON for the cache."""
        labels = self.labels[:size]
        training = result[:size]
        measure = self.settings.measure
        inputs = training.tensors[MEASURES[measure].input_kind].to(self.extractor.device)
        scores: dict[str, Any] = {"estimate": compute_score_with_jackknife(inputs, labels, measure)}
        if self.settings.predicts_accuracy:
            stages = [stage.to(self.extractor.device) for stage in training.stages]
            details = score_multi_stage_features(stages, labels)
            assert details.predictions is not None
            scores["probe"] = ProbeAccuracy.from_predictions(details.predictions, labels)
            scores["label_issues"] = LabelIssues.from_probe_result(details, labels.target)
        if self._validation_labels is not None and len(result.features) > size:
            scores["validation"] = compute_probe_validation_accuracy(
                training.features, labels.target, result.features[size:], self._validation_labels
            )
        return {name: asdict(value) for name, value in scores.items()}

    def _update_expected_accuracies(self, requests: list[ExtractionRequest], size: int) -> None:
        settings = self.settings
        if not settings.predicts_accuracy or not requests:
            return
        covariates = []
        for request in requests:
            model = self.models[request]
            name = request.model
            hub_name = name if isinstance(name, str) and is_hub_model(name) else None
            covariates.append(
                ModelCovariates(model.best_probe_accuracy, model.parameter_count or 0, hub_name)
            )
        sample_ratio = len(settings.population) / len(settings.dataset) * len(self.dataset) / size
        baseline = self.labels[:size].majority_class_accuracy
        intervals = estimate_finetuned_accuracies(
            covariates, baseline, sample_ratio, settings.prior
        )
        for request, interval in zip(requests, intervals, strict=True):
            self.models[request].expected = interval


def count_groups_by_class(dataset: LabeledDataset) -> torch.Tensor:
    """Return each class's number of groups, or else of samples. Holding one out needs two."""
    groups = torch.arange(len(dataset)) if dataset.groups is None else dataset.groups
    return torch.stack([dataset.targets, groups]).unique(dim=1)[0].bincount()


def _check_enough_holdout_groups(dataset: LabeledDataset) -> None:
    assert dataset.groups is not None
    if dataset.task == "classification" and (count_groups_by_class(dataset) >= 2).sum() < 2:
        noun = dataset.modality.plural_noun
        raise ValueError(
            f"The {len(dataset):,} {noun} are near copies of only {len(dataset.groups.unique()):,} "
            f"originals, too few to hold any out. Add other {noun}, or pass --group-column '' to "
            "count them all."
        )
