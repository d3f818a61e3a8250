"""Run the leading models' short fine-tunes: in one round, or in a race by successive halving."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from rich.markup import escape

from sfda_lightning.choices import REFERENCE_EPOCH_COUNT
from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.extraction.request import ExtractionRequest
from sfda_lightning.ranking.selection.adaptation import center_and_shrink_gains
from sfda_lightning.ranking.selection.expected_accuracy import shift_intervals_by_finetune_gains
from sfda_lightning.ranking.selection.frozen_rounds import FrozenRounds
from sfda_lightning.ranking.selection.short_finetune import MIN_STEPS, TRAINING_COST, ShortFineTune

_MIN_MODELS_TO_HALVE = 4
# Training runs an optimizer, and lacks the fused layers and half precision of the timed passes.
_TRAINING_OVERHEAD = 2
_HALF_PRECISION_SPEEDUP = 2


class ShortFineTuneRounds:
    """Updates the expected accuracies of the frozen rounds with short fine-tunes.

    Attributes:
        notes: What was skipped, and why.
        relative_cost: If any model was trained, triage's cost over that of fine-tuning them all.
    """

    def __init__(self, frozen: FrozenRounds) -> None:
        self.frozen = frozen
        self.settings = frozen.settings
        self.models = frozen.models
        self.finetune = ShortFineTune(frozen.dataset, frozen.settings.seed)
        self.notes: list[str] = []
        self.relative_cost: float | None = None

    def run_short_finetune_rounds(self) -> None:
        requests = self._sort_models_best_first(self.frozen.finetune_candidates)
        seconds = 0.0
        for step_count in self._plan_training_steps_per_round(len(requests)):
            pass_count = self.finetune.estimate_cost_in_forward_passes(step_count)
            costs = [pass_count * self.models[request].seconds_per_sample for request in requests]
            attempts = self._train_within_budget(requests, costs, step_count)
            seconds += sum(costs[: len(attempts)])
            results = {request: result for request, result in attempts.items() if result}
            if not results:
                break
            self._update_scores_from_finetunes(results)
            requests = self._sort_models_best_first(results)[: math.ceil(len(results) / 2)]
        if seconds:
            self.relative_cost = self._compute_triage_to_finetune_cost(seconds)
        elif self.settings.short_finetune:
            self.notes.append("No audition could be run, so this is the frozen ranking.")

    def _compute_triage_to_finetune_cost(self, seconds: float) -> float:
        models = self.models.values()
        seconds += sum(model.estimate.sample_count * model.seconds_per_sample for model in models)
        pass_count = REFERENCE_EPOCH_COUNT * TRAINING_COST * len(self.settings.population)
        return seconds / sum(pass_count * model.seconds_per_sample for model in models)

    def _update_scores_from_finetunes(
        self, results: dict[ExtractionRequest, Sequence[float]]
    ) -> None:
        """Apply one round's adaptations, replacing those of an earlier round for these models."""
        models: list[Any] = [self.models[request] for request in results]
        accuracies, gains, variances = zip(*results.values(), strict=True)
        adaptations = center_and_shrink_gains(gains, variances)
        pairs = zip(models, adaptations, strict=True)
        changes = [adaptation - (model.adaptation or 0) for model, adaptation in pairs]
        previous = [model.expected for model in models]
        baseline = self.frozen.labels.majority_class_accuracy
        updated = shift_intervals_by_finetune_gains(
            previous, changes, baseline, self.settings.prior
        )
        for index, model in enumerate(models):
            model.short_finetune_accuracy = accuracies[index]
            model.adaptation = adaptations[index]
            model.expected = updated[index]

    def _sort_models_best_first(
        self, requests: Iterable[ExtractionRequest]
    ) -> list[ExtractionRequest]:
        return sorted(requests, key=lambda request: self.models[request].sort_key, reverse=True)

    def _plan_training_steps_per_round(self, model_count: int) -> list[int]:
        """Return each round's step count. A single model is trained only on request."""
        min_model_count = 1 if self.settings.short_finetune else 2  # adaptation is a comparison
        if model_count < min_model_count or not self.finetune.has_enough_held_out_samples:
            return []
        step_count = self.finetune.full_step_count
        can_halve = model_count >= _MIN_MODELS_TO_HALVE and step_count > MIN_STEPS
        if self.settings.race and can_halve:
            return [max(MIN_STEPS, step_count // 4), step_count]
        return [step_count]

    def _train_within_budget(
        self, requests: list[ExtractionRequest], costs: list[float], step_count: int
    ) -> dict[ExtractionRequest, Sequence[float] | None]:
        """Train in order until the budget is used up. The first two are budgeted together."""
        collectives = self.frozen.collectives
        dtypes = map(self.frozen.extractor.get_inference_dtype, requests)
        is_half = any(dtype != torch.float32 for dtype in dtypes)
        overhead: float = _TRAINING_OVERHEAD * (_HALF_PRECISION_SPEEDUP if is_half else 1)
        attempts = {}
        for index, (request, cost) in enumerate(zip(requests, costs, strict=True)):
            seconds = overhead * (cost if index else sum(costs[:2]))
            if index != 1 and seconds > self.settings.budget.get_available_seconds(collectives):
                self.notes.append(f"The budget allowed auditioning {index} of {len(costs)} models.")
                break
            start = time.perf_counter()
            attempts[request] = self._try_cached_short_finetune(request, step_count)
            elapsed = collectives.all_gather_object(time.perf_counter() - start)[0]
            overhead = max(overhead, elapsed / max(cost, 1e-9))
        return attempts

    def _try_cached_short_finetune(
        self, request: ExtractionRequest, step_count: int
    ) -> Sequence[float] | None:
        """Return the result of ``ShortFineTune.run``, or None if it fails."""
        extractor = self.frozen.extractor
        indices = self.frozen.indices

        def train_model() -> Sequence[float]:
            training = self.finetune.select_training_batch_rows(step_count).flatten()
            rows = torch.cat([training, self.finetune.select_held_out_rows(step_count)]).unique()
            store = extractor.get_or_fill_sample_store(request, indices[rows].tolist())
            frozen = extractor.extract_model_outputs(request, len(indices))
            device, dtype = extractor.device, extractor.get_inference_dtype(request)
            return self.finetune.finetune_and_measure_gain(
                request, frozen, store, indices, step_count, device, dtype
            )

        task_id = extractor.progress.add_task(escape(f"Auditioning {request.name}"), total=None)
        try:
            key = "short_finetune", step_count, self.settings.seed, self.frozen.labels.digest
            return extractor.get_or_compute_cached_value(request, train_model, *key)
        except Exception as error:
            reason = ModelFailure.from_error(request.name, error).error
            if self.settings.short_finetune:
                extractor.failures.append(ModelFailure(request.name, f"in its audition: {reason}"))
            else:
                self.notes.append(
                    f"{request.name} is judged by its frozen features alone, as its audition "
                    f"failed: {reason}"
                )
            return None
        finally:
            extractor.progress.remove_task(task_id)
