"""Compare each point of a run with the frozen point, from before the first update."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sfda_lightning.callbacks.capture.captured import CapturedRows
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.statistics.frozen_comparison import FrozenComparison, SubsetSnapshot
from sfda_lightning.callbacks.statistics.prediction_errors import summarize_prediction_errors
from sfda_lightning.callbacks.statistics.weights import (
    select_evenly_spaced,
    subsample_stage_weights,
)

_SKETCH_ROWS, _SKETCH_COLUMNS = 256, 32


@dataclass
class RunComparison:
    """The state that persists between the points of a run. Only rank 0 updates it."""

    frozen_comparison: FrozenComparison = field(default_factory=FrozenComparison)
    # The frozen weights and features, as small named sketches that keep checkpoints small.
    sketches: dict[str, Tensor] = field(default_factory=dict)
    snapshot: SubsetSnapshot | None = None  # of the latest point
    errors: dict[str, Any] | None = None  # of the latest point
    fingerprint: str | None = None

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> RunComparison:
        sketches = {name: sketch.cpu() for name, sketch in state["movement"].items()}
        return cls(FrozenComparison(state["dynamics"]), sketches)

    def state_dict(self) -> dict[str, Any]:
        return {"dynamics": dict(self.frozen_comparison.state), "movement": dict(self.sketches)}

    def update(
        self,
        snapshot: SubsetSnapshot,
        rows: CapturedRows,
        runner: SubsetRunner,
        module: LightningModule,
        epoch: float | None,
        with_angles: bool,
    ) -> dict[str, float]:
        """Add a point, and return the values to log. ``epoch`` is None for the frozen point."""
        stages = subsample_stage_weights(module, runner.plan.stages)
        weight_sketches = {name: sketch for stage in stages for name, sketch in stage.items()}
        is_scored = (
            snapshot.scored_row_mask
            if epoch is None
            else self._get_baseline_scored_row_mask(snapshot)
        )
        scored_rows = snapshot.gathered_indices[is_scored]
        feature_sketches = {
            f"features/{index}": _compute_random_feature_projection(features, scored_rows)
            for index, features in enumerate(rows.features)
        }
        if epoch is None:
            self.frozen_comparison = FrozenComparison.from_snapshot(snapshot)
            self.sketches = weight_sketches | feature_sketches
        self.errors = summarize_prediction_errors(snapshot, runner)
        self.snapshot = snapshot
        self.fingerprint = self.fingerprint or runner.compute_subset_fingerprint(rows.labels)

        feature_changes = [self._compute_change(*item) for item in feature_sketches.items()]
        changes = {
            "weight_change": self._compute_rms_change(weight_sketches),
            "feature_change": feature_changes[-1],
        }
        if len(feature_changes) > 1:
            layers = zip(runner.plan.feature_sources, stages, feature_changes, strict=True)
            for source, stage, feature_change in layers:
                changes[f"weight_change/{source.layer}"] = self._compute_rms_change(stage)
                changes[f"feature_change/{source.layer}"] = feature_change
        values = {key: change for key, change in changes.items() if change is not None}
        if with_angles:
            values |= self.frozen_comparison.compute_fisher_subspace_angles(snapshot)
        return values | self.frozen_comparison.update(snapshot, epoch or 0.0)

    def _compute_rms_change(self, sketches: dict[str, Tensor]) -> float | None:
        """Return the root mean square of the relative changes of ``sketches``."""
        changes = [self._compute_change(name, sketch) for name, sketch in sketches.items()]
        squares = [change**2 for change in changes if change is not None]
        return (sum(squares) / len(squares)) ** 0.5 if squares else None

    def _compute_change(self, name: str, sketch: Tensor) -> float | None:
        """Return ‖x − x₀‖ / ‖x₀‖. Any change from x₀ = 0, as in an adapter, counts as 1."""
        frozen = self.sketches.get(name)
        if frozen is None or frozen.shape != sketch.shape:
            return None
        return float((sketch - frozen).norm()) / (float(frozen.norm()) or float(sketch.norm()) or 1)

    def _get_baseline_scored_row_mask(self, snapshot: SubsetSnapshot) -> Tensor:
        """Return the frozen point's mask of scored rows, so that later outliers do not alter it."""
        mask = self.frozen_comparison.state.get("scored", snapshot.scored_row_mask)
        return mask if len(mask) == len(snapshot.scored_row_mask) else snapshot.scored_row_mask


def _compute_random_feature_projection(features: Tensor, rows: Tensor) -> Tensor:
    """Return a fixed, centered random projection of an evenly spaced subset of ``rows``."""
    subset = features[select_evenly_spaced(rows, _SKETCH_ROWS).to(features.device)].cpu().double()
    generator = torch.Generator("cpu").manual_seed(0)
    shape = subset.shape[1], _SKETCH_COLUMNS
    sketch = subset @ torch.randn(shape, generator=generator, dtype=subset.dtype, device="cpu")
    return (sketch - sketch.mean(0)).float()
