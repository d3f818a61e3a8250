"""Score the subset on rank 0, propagate a failure on any process to all, and retry once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sfda_lightning.callbacks.capture.captured import CapturedBatches, CapturedRows
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.statistics.frozen_comparison import SubsetSnapshot
from sfda_lightning.callbacks.statistics.scoring import (
    reset_and_update_metric,
    score_captured_layers,
)
from sfda_lightning.callbacks.statistics.training_sample import TrainingSample
from sfda_lightning.functional import UnscorableError
from sfda_lightning.metric import SFDAMetric

CompareFunction = Callable[[SubsetSnapshot, CapturedRows], dict[str, float]]


@dataclass(frozen=True)
class ScoringFailure:
    """The reason for a missing score. ``diverged`` is true if the model's features caused it."""

    message: str
    diverged: bool = False


class SubsetScorer:
    """Scoring is a collective operation: all processes take part, and get the same result."""

    def __init__(self, runner: SubsetRunner) -> None:
        self._runner = runner
        self._collectives = runner.collectives
        self._expected_labels: Tensor | None = None
        self._has_scored = False

    def score_subset(
        self,
        metric: SFDAMetric,
        module: LightningModule,
        captured: CapturedBatches | None,
        training_sample: TrainingSample,
        compare: CompareFunction,
    ) -> dict[str, float] | ScoringFailure:
        """Score ``captured``, or the batches of an extra pass if it is None or incomplete.

        After an error, such as out of memory, retry with smaller batches and features on the CPU.
        """
        for save_memory in (False, True):
            metric.reset()  # so that a failure leaves no stale rows
            try:
                if not self._is_complete(captured):
                    captured = None
                    # Both kinds of rows need the same weights. The first point's have not changed.
                    if self._expected_labels is not None:
                        training_sample.discard_prefetched_features()
                rows = self._capture_and_all_gather_rows(module, captured, save_memory)
                training = training_sample.pop_features(module, save_memory)
                device = torch.device("cpu") if save_memory else module.device
                return self._score_on_rank_zero(metric, rows, training, device, compare)
            except Exception as error:
                failure = ScoringFailure(f"{type(error).__name__}: {error}")
            captured = rows = training = None  # type: ignore[assignment]
        return failure

    def _is_complete(self, captured: CapturedBatches | None) -> bool:
        is_complete = self._collectives.run_and_sync_errors_across_ranks(
            lambda: self._has_all_local_rows(captured)
        )
        return all(self._collectives.all_gather_object(is_complete))

    def _capture_and_all_gather_rows(
        self, module: LightningModule, captured: CapturedBatches | None, save_memory: bool
    ) -> CapturedRows:
        collectives = self._collectives
        if captured is None:
            captured = self._runner.capture_subset_in_extra_pass(module, save_memory)
        if self._expected_labels is None:
            self._expected_labels = collectives.run_and_sync_errors_across_ranks(
                captured.get_local_labels
            ).nan_to_num()
        rows = captured.all_gather_rows(collectives)
        if rows is None or len(rows.labels) != len(self._runner.keys):
            raise ValueError(
                f"The data must yield the same {len(self._runner.keys)} rows in every pass, got "
                f"{0 if rows is None else len(rows.labels)}."
            )
        return rows

    def _has_all_local_rows(self, captured: CapturedBatches | None) -> bool:
        if captured is None:
            return False
        labels = captured.get_local_labels().nan_to_num()
        if self._expected_labels is None:
            return len(labels) == len(self._runner.subset.keys)
        return torch.equal(labels, self._expected_labels)

    def _score_on_rank_zero(
        self,
        metric: SFDAMetric,
        rows: CapturedRows,
        training: CapturedRows | None,
        device: torch.device,
        compare: CompareFunction,
    ) -> dict[str, float] | ScoringFailure:
        def compute_scores_if_rank_zero() -> dict[str, float] | ScoringFailure | None:
            if self._collectives.rank > 0:
                reset_and_update_metric(metric, rows, training, self._runner, torch.device("cpu"))
                return None
            try:
                values, snapshot = score_captured_layers(
                    metric, rows, training, self._runner, device
                )
            except UnscorableError as error:
                # The rows are fixed, so after one success only the model can make them unscorable.
                is_finite = all(layer.isfinite().all() for layer in rows.features)
                return ScoringFailure(str(error), diverged=self._has_scored or not is_finite)
            finally:
                metric.cpu()  # frees GPU memory for training
            self._has_scored = True
            return values | compare(snapshot, rows)

        local_result = self._collectives.run_and_sync_errors_across_ranks(
            compute_scores_if_rank_zero
        )
        return self._collectives.all_gather_object(local_result)[0]  # type: ignore[return-value]
