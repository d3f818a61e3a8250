"""Cross-validated linear probes, which predict each training row without having seen it."""

import torch
from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.functional.fisher.linear_probe import fit_linear_probe

FOLD_COUNT = 4


class HeldOutProbe:
    """Rows with equal ``groups`` share a fold. There must be at least ``FOLD_COUNT`` groups."""

    def __init__(
        self, features: Tensor, targets: Tensor, groups: Tensor, task: Task, output_count: int
    ) -> None:
        self._folds = groups.unique(return_inverse=True)[1] % FOLD_COUNT
        self._probes = []
        for fold in range(FOLD_COUNT):
            rows = self._folds != fold
            self._probes.append(fit_linear_probe(features[rows], targets[rows], task, output_count))

    def compute_outputs(self, features: Tensor) -> Tensor:
        """Return logits or values. Row i of ``features`` must be a view of training row i."""
        features = features.cpu().double()
        outputs = torch.stack([features @ probe.weight.T + probe.bias for probe in self._probes])
        rows = torch.arange(len(features), device="cpu")
        return outputs[self._folds[rows], rows]
