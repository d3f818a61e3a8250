"""The training rows that the score's classifier learns from, besides the scored rows."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule

from sfda_lightning.callbacks.capture.captured import CapturedRows
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.capture.training_data import MAX_FIT_ROWS, UnusableTrainingDataError
from sfda_lightning.callbacks.capture.training_rows import (
    TrainingRows,
    select_captured_rows,
    select_training_rows,
)
from sfda_lightning.callbacks.statistics.training_checks import find_usable_training_rows


class TrainingSample:
    """Chooses the rows once for a curve, and captures their features for each point.

    The methods are collective, and do nothing if the curve uses no training rows.

    Attributes:
        state: What a checkpoint stores, or None without training rows: the rows' ``keys``, the
            mask ``is_usable`` over them, and their ``fingerprint``.
    """

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.state = state
        self._rows: TrainingRows | None = None
        self._prefetched: CapturedRows | None = None

    @property
    def row_count(self) -> int:
        return sum(self.state["is_usable"]) if self.state else 0

    @property
    def description_suffix(self) -> str:
        """The phrase that follows the description of the scored rows."""
        return f", with {self.row_count:,} training rows in the fit" if self.state else ""

    def describe_data(self, scored_fingerprint: str | None) -> dict[str, Any]:
        """Return the entries of a record's ``about`` that identify the rows."""
        if self.state is None:
            return {"data": scored_fingerprint}
        return {
            "data": f"{scored_fingerprint}-{self.state['fingerprint']}",
            "scored_data": scored_fingerprint,
            "training_rows": self.row_count,
        }

    def choose_rows(
        self,
        module: LightningModule,
        scored: SubsetRunner,
        row_count: int | None,
        max_samples: int | None,
    ) -> str | None:
        """Choose and check the rows of a new curve. Return the reason if they cannot be used."""
        self.state = None
        max_total = min(MAX_FIT_ROWS, max_samples or MAX_FIT_ROWS)
        has_few_rows = scored.source.kind == "validation" and 3 * len(scored.keys) <= 2 * max_total
        if scored.source.kind == "training" or not (
            has_few_rows if row_count is None else row_count
        ):
            return None
        try:
            if keys := select_training_rows(module, scored, row_count, max_total):
                self._check_and_store_rows(module, scored, TrainingRows(module, scored, keys))
        except UnusableTrainingDataError as error:
            return str(error)
        except Exception as error:
            return f"loading training rows like scored rows raised {type(error).__name__}: {error}"
        return None

    def restore_rows(self, module: LightningModule, scored: SubsetRunner) -> bool:
        """Load the rows of ``state``, and return whether the training data still has them."""
        if self.state is None:
            return True
        with suppress(Exception):
            rows = TrainingRows(module, scored, list(map(tuple, self.state["keys"])))
            if (
                rows.compute_fingerprint(rows.capture_rows(module).labels)
                == self.state["fingerprint"]
            ):
                self._rows = rows
                return True
        return False

    def prefetch_features(self, module: LightningModule) -> None:
        """Capture the features while validation's weights, such as averaged ones, are in place."""
        self._prefetched = None
        if self._rows is not None:
            with suppress(Exception):  # `pop_features` tries again, and raises
                self._prefetched = self._rows.capture_rows(module)

    def discard_prefetched_features(self) -> None:
        self._prefetched = None

    def pop_features(self, module: LightningModule, save_memory: bool) -> CapturedRows | None:
        """Return the usable rows' prefetched features, or else those of a new pass."""
        if self._rows is None or self.state is None:
            return None
        rows = self._prefetched or self._rows.capture_rows(module, save_memory)
        self._prefetched = None
        return select_captured_rows(rows, torch.tensor(self.state["is_usable"], device="cpu"))

    def _check_and_store_rows(
        self, module: LightningModule, scored: SubsetRunner, rows: TrainingRows
    ) -> None:
        collectives = scored.collectives
        training = rows.capture_rows(module)
        scored_rows = scored.capture_subset_in_extra_pass(module).all_gather_rows(collectives)
        assert scored_rows is not None
        is_usable = collectives.run_on_rank_zero_and_broadcast(
            lambda: find_usable_training_rows(scored_rows, training, scored).tolist()
        )
        fingerprint = rows.compute_fingerprint(training.labels)
        self.state = {"keys": rows.keys, "is_usable": is_usable, "fingerprint": fingerprint}
        self._rows = rows
        self._prefetched = training
