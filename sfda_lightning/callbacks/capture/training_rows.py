"""A fixed sample of training rows, and the model's features of them."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sfda_lightning.callbacks.capture.captured import CapturedBatches, CapturedRows
from sfda_lightning.callbacks.capture.labels import iter_tensors_with_paths
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.capture.training_data import (
    UnusableTrainingDataError,
    compute_default_row_count,
    drop_overlapping_indices,
    get_compatible_training_source,
    list_epoch_indices,
    make_evaluation_source,
)
from sfda_lightning.runtime.batches import map_tensors
from sfda_lightning.runtime.collectives import SINGLE_PROCESS, Collectives
from sfda_lightning.runtime.isolation import use_evaluation_context
from sfda_lightning.runtime.loaders import DataSource
from sfda_lightning.runtime.sampling import sample_stratified_indices

# A row's dataset index, and the rank that holds that dataset, or None if every process does.
RowKey = tuple[int, int | None]

_MAX_CACHE_BYTES = 2**29
_POOL_FACTOR = 10  # stratify within this multiple of the requested rows


def select_training_rows(
    module: LightningModule, scored: SubsetRunner, row_count: int | None, max_total: int
) -> list[RowKey]:
    """Return ``row_count`` rows, or if it is None as many as the budget allows. Collective."""
    collectives = scored.collectives
    run_synchronized = collectives.run_and_sync_errors_across_ranks
    source = run_synchronized(partial(get_compatible_training_source, scored))
    with use_evaluation_context(module):  # a sampler may draw from the global generators
        indices, epoch_row_count = run_synchronized(partial(list_epoch_indices, source))
    is_shared = collectives.is_single_process or source.uses_distributed_sampler
    is_shared = all(collectives.all_gather_object(is_shared))
    if is_shared:
        indices = list(chain.from_iterable(collectives.all_gather_object(indices)))
    indices = sorted(set(indices))
    distinct_count = len(indices) if is_shared else sum(collectives.all_gather_object(len(indices)))
    epoch_row_count = min(sum(collectives.all_gather_object(epoch_row_count)), distinct_count)
    if row_count is None:
        row_count = compute_default_row_count(epoch_row_count, len(scored.keys), max_total)
    local_row_count = row_count if is_shared else row_count // collectives.world_size
    if not local_row_count:
        return []
    scored_indices = list(map(scored.subset.convert_row_key_to_dataset_index, scored.keys.tolist()))

    def sample_local_indices() -> list[int]:
        pool_size = _POOL_FACTOR * local_row_count + len(scored_indices)
        pool = sample_stratified_indices(torch.zeros(len(indices), device="cpu"), pool_size)
        candidates = [indices[position] for position in pool.tolist()]
        candidates = drop_overlapping_indices(source.dataset, candidates, scored, scored_indices)
        if len(candidates) <= local_row_count:
            return candidates
        runner = _build_runner(module, scored, source, candidates, local_row_count, SINGLE_PROCESS)
        return runner.subset.keys.tolist()

    samples = collectives.all_gather_object(run_synchronized(sample_local_indices))
    if not any(samples):
        raise UnusableTrainingDataError("every training row overlaps the scored rows")
    if is_shared:
        return [(index, None) for index in samples[0]]
    return [(index, rank) for rank, sample in enumerate(samples) for index in sample]


class TrainingRows:
    """Runs the scored rows' plan on the training rows ``keys``. All methods are collective."""

    def __init__(self, module: LightningModule, scored: SubsetRunner, keys: list[RowKey]) -> None:
        collectives = scored.collectives
        source = collectives.run_and_sync_errors_across_ranks(
            partial(get_compatible_training_source, scored)
        )
        positions = [
            position
            for position, (_, rank) in enumerate(keys)
            if collectives.rank == (position % collectives.world_size if rank is None else rank)
        ]
        indices = [keys[position][0] for position in positions]
        self.keys = keys
        self._runner = _build_runner(module, scored, source, indices, len(keys), collectives)
        all_positions = list(chain.from_iterable(collectives.all_gather_object(positions)))
        self._order = torch.tensor(all_positions, device="cpu").argsort()
        self._cached_batches: list[Any] | None = None

    def capture_rows(self, module: LightningModule, save_memory: bool = False) -> CapturedRows:
        """Return the features and labels of all processes, in the order of ``keys``."""
        runner = self._runner
        captured = CapturedBatches(runner.plan.label_reader.task, on_cpu=True)

        def capture_batches() -> None:
            for batch in self._iter_batches(model, save_memory):
                labels = runner.plan.label_reader(batch)
                features, _ = runner.adapter.extract_features(model, batch)
                mask = torch.ones(len(labels), dtype=torch.bool, device="cpu")
                captured.store_masked_batch_rows(features, None, labels, mask)

        with runner.isolate_module(module) as model:
            runner.collectives.run_and_sync_errors_across_ranks(capture_batches)
        rows = captured.all_gather_rows(runner.collectives)
        row_count = 0 if rows is None else len(rows.labels)
        if rows is None or row_count != len(self.keys):
            raise UnusableTrainingDataError(
                f"{len(self.keys)} training samples yielded {row_count} rows"
            )
        return select_captured_rows(rows, self._order)

    def compute_fingerprint(self, labels: Tensor) -> str:
        """Return a hash of the rows that does not depend on the model or on the process count."""
        files = [Path(self._runner.file_paths[row] or "").name for row in self._order.tolist()]
        return f"{zlib.crc32(ascii((self.keys, files, labels.tolist())).encode()):08x}"

    def _iter_batches(self, model: LightningModule, save_memory: bool) -> Iterator[Any]:
        """Yield the batches, from host memory after the first pass if they fit the cache."""
        if self._cached_batches is not None and not save_memory:
            for batch in self._cached_batches:
                yield _copy_batch_to_device(batch, model.device)
            return
        batches = []
        byte_count = 0.0
        for batch, _ in self._runner.iter_batches(model, save_memory):
            # A batch of a custom type shows no tensors, and cannot be copied.
            sizes = [
                tensor.numel() * tensor.element_size()
                for _, tensor in iter_tensors_with_paths(batch)
            ]
            byte_count += sum(sizes) or math.inf
            if byte_count <= _MAX_CACHE_BYTES:
                batches.append(_copy_batch_to_device(batch, "cpu"))
            yield batch
        self._cached_batches = batches if byte_count <= _MAX_CACHE_BYTES else None


def select_captured_rows(rows: CapturedRows, index: Tensor) -> CapturedRows:
    """Return the features and labels at ``index``, which is a mask or a list of positions."""
    return CapturedRows([layer[index] for layer in rows.features], rows.labels[index], None)


def _copy_batch_to_device(batch: Any, device: Any) -> Any:
    """Always copy, because a step may modify its batch in place."""
    return map_tensors(lambda tensor: tensor.to(device, copy=True), batch)


def _build_runner(
    module: LightningModule,
    scored: SubsetRunner,
    source: DataSource,
    indices: list[int],
    max_samples: int,
    collectives: Collectives,
) -> SubsetRunner:
    evaluation_source = collectives.run_and_sync_errors_across_ranks(
        partial(make_evaluation_source, source.dataset, indices, scored)
    )
    adapter = replace(scored.adapter, source=evaluation_source)
    return SubsetRunner(module, adapter, max_samples, collectives)
