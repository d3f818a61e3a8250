"""Accumulate features, labels and head results over batches, then gather them across ranks."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from sfda_lightning.callbacks.capture.objectives import OBJECTIVES
from sfda_lightning.choices import Task
from sfda_lightning.runtime.collectives import Collectives


@dataclass(frozen=True)
class HeadResults:
    """Per-row predictions and losses of the model's head, on the CPU."""

    predictions: Tensor  # (N,) classes, or (N, K) logits or values for the other tasks
    losses: Tensor
    output_count: int  # the number of head outputs


@dataclass(frozen=True)
class CapturedRows:
    """The rows of all processes, in reading order."""

    features: list[Tensor]  # by layer
    labels: Tensor  # on the CPU
    head: HeadResults | None


@dataclass
class CapturedBatches:
    """The local results of one pass over the subset, with one list entry per batch."""

    task: Task
    on_cpu: bool = False  # if false, the features stay on the model's device
    features: list[list[Tensor]] = field(default_factory=list)  # by batch, then by layer
    labels: list[Tensor] = field(default_factory=list)
    heads: list[HeadResults] = field(default_factory=list)

    def store_masked_batch_rows(
        self, features: list[Tensor], outputs: Tensor | None, labels: Tensor, mask: Tensor
    ) -> None:
        """Store the rows for which ``mask`` is true."""
        # Indexing copies, which is required because a CUDA graph reuses its output memory. Only
        # CUDA has finished reading the temporary index when a non-blocking copy returns.
        device = features[0].device
        rows = mask.nonzero()[:, 0].to(device, non_blocking=device.type == "cuda")
        storage_device = "cpu" if self.on_cpu else device
        self.features.append([layer[rows].to(storage_device) for layer in features])
        labels = labels.to(device)[rows]
        self.labels.append(labels)
        objective = OBJECTIVES[self.task]
        if outputs is not None and objective.supports_output_label_shapes(outputs, labels):
            outputs = outputs.detach()[rows]
            losses = objective.compute_per_sample_losses(outputs, labels)
            predictions = objective.compute_predictions(outputs)
            self.heads.append(HeadResults(predictions, losses, outputs.shape[1]))

    def get_local_labels(self) -> Tensor:
        """Return the labels of all local batches, on the CPU."""
        return torch.cat(self.labels).cpu() if self.labels else torch.zeros(0, device="cpu")

    def all_gather_rows(self, collectives: Collectives) -> CapturedRows | None:
        """Return the rows of all processes, or None if there are none. Consumes ``features``."""
        # Anything that can fail on a single process runs before the all-gather.
        on_cpu = not collectives.is_single_process
        local_rows = collectives.run_and_sync_errors_across_ranks(
            lambda: self._concatenate_batches(on_cpu)
        )
        shards = [rows for rows in collectives.all_gather_object(local_rows) if rows is not None]
        if len(shards) <= 1:
            return next(iter(shards), None)
        return collectives.run_and_sync_errors_across_ranks(lambda: _concatenate_rank_rows(shards))

    def _concatenate_batches(self, on_cpu: bool) -> CapturedRows | None:
        if not self.labels:
            return None
        layers = []
        while self.features[0]:  # layer by layer, so that only one is in memory twice
            layer = torch.cat([batch.pop(0) for batch in self.features])
            layers.append(layer.cpu() if on_cpu else layer)
        head = (
            _concatenate_head_results(self.heads) if len(self.heads) == len(self.labels) else None
        )
        return CapturedRows(layers, self.get_local_labels(), head)


def _concatenate_rank_rows(shards: list[CapturedRows]) -> CapturedRows:
    layers = zip(*(shard.features for shard in shards), strict=True)
    heads = [shard.head for shard in shards if shard.head is not None]
    return CapturedRows(
        [torch.cat(layer) for layer in layers],
        torch.cat([shard.labels for shard in shards]),
        _concatenate_head_results(heads) if len(heads) == len(shards) else None,
    )


def _concatenate_head_results(heads: list[HeadResults]) -> HeadResults:
    predictions = torch.cat([head.predictions for head in heads]).cpu()
    losses = torch.cat([head.losses for head in heads]).cpu()
    return HeadResults(predictions, losses, heads[0].output_count)
