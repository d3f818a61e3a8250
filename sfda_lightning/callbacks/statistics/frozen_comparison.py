"""Compare the features during fine-tuning with the frozen features.

SFDA assumes that fine-tuning separates the classes and learns hard samples late. The principal
angles and the difficulty correlation measure how well a run matches these assumptions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from scipy.stats import spearmanr
from torch import Tensor

from sfda_lightning.callbacks.capture.captured import HeadResults
from sfda_lightning.callbacks.statistics.uncertainty import (
    SCORE_INFLATION,
    compute_clustered_standard_error,
)
from sfda_lightning.choices import Task
from sfda_lightning.runtime.sampling import sample_stratified_indices

MAX_TRACKED_ROWS = 2000
MAX_TRACKED_DIMENSIONS = 64


@dataclass(frozen=True)
class SubsetSnapshot:
    """Per-row results at one point in training, on the CPU. The row order is fixed for a run."""

    task: Task
    gathered_indices: Tensor  # each row's index in the gathered rows
    labels: Tensor
    is_known: Tensor  # false for ignored labels
    groups: Tensor  # numbered from 0
    weights: Tensor
    sample_scores: Tensor  # the score is their mean, weighted by `weights`
    confidence: Tensor  # p, the first pass's probability of the true class
    probe_predictions: Tensor | None  # held out; None for the published variants
    head: HeadResults | None
    # Classification only: the tracked rows' coordinates in the Fisher space fitted to all rows.
    embedding: Tensor | None = None
    held_out_embedding: Tensor | None = None  # two dimensions; default variant only

    @property
    def scored_row_mask(self) -> Tensor:
        """False for the rows that the score excludes."""
        return self.weights > 0

    @property
    def labeled_row_mask(self) -> Tensor:
        """False for the rows whose labels are all ignored."""
        return self.is_known.reshape(len(self.is_known), -1).any(1)

    @property
    def is_correct(self) -> Tensor | None:
        """Whether the head predicts each row's class. None without a classification head."""
        if self.head is None or self.task != "classification":
            return None
        return self.head.predictions == self.labels


def select_rows_for_fisher_embedding(labels: Tensor) -> Tensor:
    """Return the rows whose Fisher coordinates are stored. They depend only on ``labels``."""
    return sample_stratified_indices(labels, MAX_TRACKED_ROWS)


def compute_principal_angles(first: Tensor, second: Tensor) -> Tensor:
    """Return the principal angles, in degrees, between two embeddings of the same rows.

    They compare the column spaces, so they are invariant to invertible maps of the features.
    """
    bases = []
    for embedding in (first.double(), second.double()):
        centered = embedding - embedding.mean(0)
        vectors, singular_values, _ = torch.linalg.svd(centered, full_matrices=False)
        bases.append(vectors[:, singular_values > 1e-6 * singular_values[0]])
    cosines = torch.linalg.svdvals(bases[0].T @ bases[1])
    return cosines.clamp(max=1).acos().rad2deg()


class FrozenComparison:
    """Compares each snapshot with the snapshot from before the first update.

    ``state`` is saved in checkpoints, so it holds only tensors. Per row: ``labels``,
    ``scored_row_mask``, the frozen ``sample_scores``, ``difficulty`` (the frozen 1 − p) and
    ``learned`` (an epoch).
    For classification, the tracked rows' Fisher coordinates ``before`` training and ``after`` the
    latest epoch, and for the default variant also ``held_out_before`` and ``held_out_after``.
    A restored state may lack ``sample_scores`` and the held-out coordinates.
    """

    def __init__(self, state: dict[str, Tensor] | None = None) -> None:
        self.state = {key: value.cpu() for key, value in (state or {}).items()}

    @classmethod
    def from_snapshot(cls, frozen: SubsetSnapshot) -> FrozenComparison:
        state = {
            "labels": frozen.labels,
            "scored": frozen.scored_row_mask,
            "sample_scores": frozen.sample_scores,
            "difficulty": 1 - frozen.confidence,
            "learned": torch.full_like(frozen.confidence, math.inf),
            "before": frozen.embedding,
            "after": frozen.embedding,
            "held_out_before": frozen.held_out_embedding,
        }
        return cls({key: value for key, value in state.items() if value is not None})

    def compute_fisher_subspace_angles(self, snapshot: SubsetSnapshot) -> dict[str, float]:
        """Return the angles between the current and the frozen Fisher space, if both exist."""
        if not self._has_same_rows(snapshot) or snapshot.embedding is None:
            return {}
        angles = compute_principal_angles(self.state["before"], snapshot.embedding)
        if not len(angles):
            return {}
        return {"mean_angle": angles.mean().item(), "largest_angle": angles.max().item()}

    def update(self, snapshot: SubsetSnapshot, epoch: float) -> dict[str, float]:
        """Update ``state``, and return ``gain_error`` and ``difficulty_correlation`` if defined."""
        if not self._has_same_rows(snapshot):
            return {}
        state = self.state
        values: dict[str, float] = {}
        if "sample_scores" in state:
            gains = snapshot.sample_scores - state["sample_scores"]
            error = compute_clustered_standard_error(gains, snapshot.weights, snapshot.groups)
            values["gain_error"] = SCORE_INFLATION * error
        if snapshot.embedding is not None:
            state["after"] = snapshot.embedding
        if snapshot.held_out_embedding is not None:
            state["held_out_after"] = snapshot.held_out_embedding
        if snapshot.is_correct is not None:
            # The epoch since which the head has always been correct; inf while it is incorrect.
            state["learned"] = (
                state["learned"].clamp(max=epoch).where(snapshot.is_correct, math.inf)
            )
            difficulty = state["difficulty"][state["scored"]]
            learned = state["learned"][state["scored"]]
            if epoch > 0 and difficulty.min() < difficulty.max() and learned.min() < learned.max():
                values["difficulty_correlation"] = float(spearmanr(difficulty, learned).statistic)
        return values

    def serialize_tracked_samples(self) -> dict[str, Any] | None:
        """Return the run record's ``samples``. ``learned`` is None for a misclassified row."""
        state = self.state
        if "before" not in state:
            return None
        rows = select_rows_for_fisher_embedding(state["labels"])
        is_scored = state["scored"][rows]

        def to_rounded_list(values: Tensor) -> list[Any]:
            return values[is_scored].double().round(decimals=4).tolist()

        learned_epochs = to_rounded_list(state["learned"][rows])
        return {
            "labels": state["labels"][rows][is_scored].tolist(),
            "difficulty": to_rounded_list(state["difficulty"][rows]),
            "learned": [None if math.isinf(epoch) else epoch for epoch in learned_epochs],
            # Prefer held-out coordinates, because the fit to all rows separates even noise.
            "before": to_rounded_list(state.get("held_out_before", state["before"])[:, :2]),
            "after": to_rounded_list(state.get("held_out_after", state["after"])[:, :2]),
            "held_out": {key: f"held_out_{key}" in state for key in ("before", "after")},
        }

    def _has_same_rows(self, snapshot: SubsetSnapshot) -> bool:
        return bool(self.state) and torch.equal(self.state["labels"], snapshot.labels)
