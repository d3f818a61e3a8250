"""Train a copy of a model for a few dozen steps, and probe it on held-out samples."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sfda_lightning.data import LabeledDataset
from sfda_lightning.extraction.forward import ForwardPass
from sfda_lightning.extraction.request import STAGES, ExtractionRequest, ExtractionResult
from sfda_lightning.extraction.runner import run_inference
from sfda_lightning.extraction.sample_store import SampleStore
from sfda_lightning.probing.probes import score_multi_stage_features
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.selection.adaptation import compute_log_odds_gain
from sfda_lightning.runtime.sampling import fork_seeded_rng, sample_stratified_indices

TRAINING_COST = 3  # of a training step, in forward passes
MIN_STEPS = 4
_MAX_STEPS = 48
_BATCH_SIZE = 16
_MAX_HELD_OUT_COUNT = 1000
_PARTIAL_RUN_HELD_OUT_COUNT = 500
_PREPARATION_COST = 240  # in single-sample forward passes: BatchNorm calibration and trial steps


@dataclass(frozen=True)
class ShortFineTune:
    """A training and a held-out set that all models share. Rows are indices into ``dataset``."""

    dataset: LabeledDataset
    seed: int

    @cached_property
    def training_and_held_out_rows(self) -> tuple[Tensor, Tensor]:
        """The shuffled training rows, and the held-out rows."""
        rows = replace(self.dataset, indices=torch.arange(len(self.dataset)))
        training, held_out = rows.split_holdout(
            min(1 / 2, _MAX_HELD_OUT_COUNT / len(rows)), self.seed
        )
        generator = torch.Generator().manual_seed(self.seed)
        permutation = torch.randperm(len(training), generator=generator)
        return training.indices[permutation], held_out.indices

    @property
    def has_enough_held_out_samples(self) -> bool:
        held_out_counts = self.dataset.targets[self.training_and_held_out_rows[1]].bincount()
        return bool((held_out_counts >= 2).sum() >= 2)

    @property
    def full_step_count(self) -> int:
        """The length of a full run, which repeats no sample unless there are very few."""
        return min(
            _MAX_STEPS, max(MIN_STEPS, len(self.training_and_held_out_rows[0]) // _BATCH_SIZE)
        )

    def select_held_out_rows(self, step_count: int) -> Tensor:
        """Return the rows to probe. A run shorter than ``full_step_count`` may get a subset."""
        rows = self.training_and_held_out_rows[1]
        size = len(rows) if step_count == self.full_step_count else _PARTIAL_RUN_HELD_OUT_COUNT
        return rows[sample_stratified_indices(self.dataset.targets[rows], size, self.seed)]

    def estimate_cost_in_forward_passes(self, step_count: int) -> int:
        """Return the cost for one model, in single-sample forward passes."""
        training_cost = TRAINING_COST * _BATCH_SIZE * step_count
        return training_cost + len(self.select_held_out_rows(step_count)) + _PREPARATION_COST

    def select_training_batch_rows(self, step_count: int) -> Tensor:
        """Return the training rows, with shape (step_count, batch size)."""
        rows = self.training_and_held_out_rows[0]
        return rows[torch.arange(step_count * _BATCH_SIZE) % len(rows)].view(-1, _BATCH_SIZE)

    def finetune_and_measure_gain(
        self,
        request: ExtractionRequest,
        frozen: ExtractionResult,
        store: SampleStore,
        store_indices: Tensor,
        step_count: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> tuple[float, float, float]:
        """Train, and return the multi-stage accuracy, the gain in log odds and its variance.

        ``store_indices`` gives each row's index in ``store``. Training is in float32, and ``dtype``
        is the precision of the forward passes that gave ``frozen``.
        """
        # Lightning is slow to import, and a cached result does not need it.
        from sfda_lightning.finetune.short_finetune import run_short_finetune

        training = self.training_and_held_out_rows[0]
        held_out = self.select_held_out_rows(step_count)
        targets = self.dataset.targets
        with fork_seeded_rng(device, self.seed), torch.inference_mode(False):
            backbone = request.load_backbone()
            if not request.is_loaded_by_name:
                backbone = copy.deepcopy(backbone)
            batches = []
            for rows in self.select_training_batch_rows(step_count):
                indices = store_indices[rows].tolist()
                samples = store.read_samples(indices)
                inputs = store.preprocessor.collate_batch([samples[index] for index in indices])
                batches.append((inputs, targets[rows]))
            features = frozen.features[training]
            run_short_finetune(backbone, features, targets[training], batches, device, self.seed)
        forward = ForwardPass(backbone, device, [STAGES])
        outputs = run_inference(forward, store, store_indices[held_out].tolist(), dtype).outputs
        trained = {name: values for name, values in outputs.items() if name in frozen.tensors}
        labels = SampleLabels.from_dataset(self.dataset)[held_out]
        before, after = (
            score_multi_stage_features([stage.to(device) for stage in result.stages], labels)
            for result in (frozen[held_out], replace(frozen, tensors=trained))
        )
        assert after.accuracy is not None
        return after.accuracy.item(), *compute_log_odds_gain(before, after)
