"""Suspect labels and confused classes, from the held-out posteriors."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from sfda_lightning.functional import SFDAResult

_MAX_RELATIVE_CONFIDENCE = 0.5  # relative to chance, so uninformative features flag no label
_MAX_CONFUSED_PAIRS = 10


@dataclass(frozen=True)
class LabelIssues:
    """Label problems, as sample indices and class indices.

    Attributes:
        suspect_indices: The samples whose label is improbable, the least probable first.
        suggested_classes: The most probable class of each suspect.
        confidences: The probability of each suspect's given label, under equal class priors.
        confused_pairs: [class, other class, errors in either direction], the most errors first.
    """

    suspect_indices: list[int]
    suggested_classes: list[int]
    confidences: list[float]
    confused_pairs: list[list[int]]

    @classmethod
    def from_probe_result(cls, result: SFDAResult, target: Tensor) -> LabelIssues:
        assert result.predictions is not None
        predictions = result.predictions.cpu()
        confidence = result.confidences[0].cpu()
        is_wrong = (predictions != target) & (result.weights.cpu() > 0)
        is_improbable = confidence < _MAX_RELATIVE_CONFIDENCE * result.chance.item()
        rows = (is_wrong & is_improbable).nonzero()[:, 0]
        rows = rows[confidence[rows].argsort(stable=True)]
        errors = zip(target[is_wrong].tolist(), predictions[is_wrong].tolist(), strict=True)
        pair_counts = Counter(sorted((min(pair), max(pair)) for pair in errors))
        confused = [[*pair, count] for pair, count in pair_counts.most_common(_MAX_CONFUSED_PAIRS)]
        return cls(rows.tolist(), predictions[rows].tolist(), confidence[rows].tolist(), confused)
