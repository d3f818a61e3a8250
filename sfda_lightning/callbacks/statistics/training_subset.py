"""A fixed subset of the training data, and the model's outputs and gradients on it."""

from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sfda_lightning.callbacks.capture.objectives import OBJECTIVES
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.runtime.batches import select_batch_rows_to_device


class SubsetOutputs(NamedTuple):
    """The rows of all processes, on the CPU."""

    values: Tensor  # (N, K) logits or regression values, in float64
    targets: Tensor


class TrainingSubset:
    """The subset's labeled rows, cached in host memory so that they are loaded only once."""

    def __init__(self, runner: SubsetRunner, module: LightningModule) -> None:
        self.runner = runner
        reader = runner.plan.label_reader
        self.objective = OBJECTIVES[reader.task]
        with runner.isolate_module(module) as model:
            batches = runner.collectives.run_and_sync_errors_across_ranks(
                lambda: [
                    _select_masked_rows_on_cpu(batch, mask)
                    for batch, mask in runner.iter_batches(model)
                ]
            )
        local_labels = [reader(batch) for batch in batches]
        labels = self._all_gather_and_concatenate(local_labels)
        is_labeled = reader.compute_labeled_row_mask(labels)
        if not is_labeled.any():
            raise ValueError(
                f"The loss ignores all {len(labels)} labels in the subset. Increase `max_samples`."
            )
        local_rows = runner.collectives.all_gather_on_cpu(runner.subset.keys)[1]
        local_mask = is_labeled[local_rows]
        masks = local_mask.split(list(map(len, local_labels))) if batches else ()
        self._batches = [
            (_select_masked_rows_on_cpu(batch, mask), int(mask.sum()))
            for batch, mask in zip(batches, masks, strict=True)
            if mask.any()
        ]
        keys = runner.keys[is_labeled]
        self._order = keys.argsort()
        rows = torch.searchsorted(keys[self._order], runner.subset.keys[local_mask]).tolist()
        locations = [(batch, size, index) for batch, size in self._batches for index in range(size)]
        self._local_locations = dict(zip(rows, locations, strict=True))
        self.fingerprint = runner.compute_subset_fingerprint(labels)

    def compute_outputs(self, model: LightningModule) -> SubsetOutputs:
        """Run ``model`` on every row."""

        def compute_local_outputs_and_targets() -> list[list[Tensor]]:
            return [
                [
                    tensor.cpu()
                    for tensor in self._run_model_on_rows(model, batch, size, torch.arange(size))
                ]
                for batch, size in self._batches
            ]

        pairs = self.runner.collectives.run_and_sync_errors_across_ranks(
            compute_local_outputs_and_targets
        )
        values = self._all_gather_and_concatenate([values for values, _ in pairs])
        targets = self._all_gather_and_concatenate([targets for _, targets in pairs])
        return SubsetOutputs(values[self._order].double(), targets[self._order])

    def compute_sample_parameter_gradients(
        self, model: LightningModule, parameters: list[Tensor], row: int, direction: Tensor
    ) -> list[Tensor] | None:
        """Return Jᵀu for ``row``, or None if another process holds that row.

        u is ``direction`` scaled to unit length, so that it does not underflow in half precision.
        """
        if row not in self._local_locations:
            return None
        batch, size, index = self._local_locations[row]
        with torch.enable_grad():
            outputs = self._run_model_on_rows(model, batch, size, torch.tensor([index]))[0]
        unit = (direction / direction.norm().clamp(min=1e-300)).to(outputs.dtype).to(outputs.device)
        gradients = torch.autograd.grad(outputs, parameters, unit[None], materialize_grads=True)
        return [gradient.to_dense().float() for gradient in gradients]

    def _run_model_on_rows(
        self, model: LightningModule, batch: Any, batch_size: int, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        selected = select_batch_rows_to_device(batch, rows, batch_size, model.device)
        return self.runner.adapter.compute_outputs_and_targets(model, selected)

    def _all_gather_and_concatenate(self, local_batches: list[Tensor]) -> Tensor:
        gathered = self.runner.collectives.all_gather_object(local_batches)
        return torch.cat([batch for batches in gathered for batch in batches])


def _select_masked_rows_on_cpu(batch: Any, mask: Tensor) -> Any:
    return select_batch_rows_to_device(batch, mask.nonzero()[:, 0], len(mask), "cpu")
