"""Choose the rows that a callback measures, reproducibly and for any number of processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from sfda_lightning.runtime.batches import strip_tensor_subclass
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.loaders import DataSource
from sfda_lightning.runtime.sampling import sample_stratified_indices

# If the processes have different datasets, a row's key is `index + rank * _RANK_STRIDE`.
_RANK_STRIDE = 2**40
# If labels require loading the samples, stratify within `_POOL_FACTOR * max_samples` rows.
_POOL_FACTOR = 10

# Returns a batch's class labels, or for the other tasks any integers by which to stratify.
StrataReader = Callable[[Any], Tensor]


@dataclass(frozen=True)
class FixedSubset:
    """The local shard of the subset. Tensors are on the CPU."""

    source: DataSource
    keys: Tensor  # row ids that are unique across processes, in reading order
    indices: Tensor | None  # dataset indices; None for a stream
    loader_mask: Tensor | None  # selects the rows in loader order; None if that order varies
    batch_size: int

    def iter_batches_with_subset_mask(
        self, prepare_batch: Callable[[Any], Any], read_labels: StrataReader
    ) -> Iterator[tuple[Any, Tensor]]:
        """Yield each batch with a mask of its rows that belong to the subset."""
        if self.indices is not None:
            batches = self.source.iter_batches(self.indices.tolist(), self.batch_size)
            for batch in map(prepare_batch, batches):
                yield batch, torch.ones(len(read_labels(batch)), dtype=torch.bool, device="cpu")
            return
        assert self.loader_mask is not None
        offset = 0
        for batch in map(prepare_batch, self.source.iter_batches()):
            if offset >= len(self.loader_mask):
                return
            mask = self.get_subset_mask_for_batch(offset, len(read_labels(batch)))
            offset += len(mask)
            if mask.any():
                yield batch, mask

    def get_subset_mask_for_batch(self, offset: int, batch_size: int) -> Tensor:
        """Return the subset mask of the batch that starts at loader row ``offset``."""
        assert self.loader_mask is not None
        mask = self.loader_mask[offset : offset + batch_size]
        return torch.cat([mask, mask.new_zeros(batch_size - len(mask))])

    @staticmethod
    def convert_row_key_to_dataset_index(key: int) -> int:
        """Return a row's index in the dataset or stream of its process."""
        return key % _RANK_STRIDE

    @property
    def groups(self) -> Tensor | None:
        """The group id of each row, if the dataset has a tensor named ``groups``."""
        groups = getattr(self.source.dataset, "groups", None)
        if not isinstance(groups, Tensor) or self.indices is None:
            return None
        return strip_tensor_subclass(groups)[self.indices]


def select_fixed_stratified_subset(
    source: DataSource, max_samples: int, read_strata: StrataReader, collectives: Collectives
) -> FixedSubset:
    """Select all rows, or a stratified sample of ``max_samples``. Every process must call this."""
    if not source.is_map_style_loader:
        return _select_iterable_loader_subset(source, max_samples, read_strata, collectives)
    batches = source.list_batch_indices_for_epoch(epoch=0)
    has_fixed_order = batches == source.list_batch_indices_for_epoch(
        epoch=1
    ) and not _can_loader_order_vary(source)
    has_fixed_order = all(collectives.all_gather_object(has_fixed_order))
    indices = _flatten_batch_indices(batches[: int(min(source.batch_count, len(batches)))])
    if not has_fixed_order:
        max_samples = min(max_samples, sum(collectives.all_gather_object(len(indices))))
        indices = _flatten_batch_indices(batches)
    # A loader passed as `dataloader=` is the same on every process; the Trainer's may not be.
    is_shared_dataset = source.uses_distributed_sampler or source.kind == "given"
    keys = indices if is_shared_dataset else indices + _RANK_STRIDE * collectives.rank
    batch_size = max(map(len, batches), default=1)

    all_keys, local_rows = collectives.all_gather_on_cpu(keys)
    # DistributedSampler pads with repeated rows. Keep only the first occurrence of each.
    unique_keys, inverse = all_keys.unique(return_inverse=True)
    positions = torch.arange(len(all_keys), device="cpu")
    first_positions = torch.empty_like(unique_keys)
    first_positions.scatter_reduce_(0, inverse, positions, "amin", include_self=False)
    mask = (first_positions[inverse] == positions)[local_rows]
    if len(unique_keys) > max_samples:
        strata = _get_strata_from_dataset_targets(source.dataset)
        if any(collectives.all_gather_object(strata is None)) and source.kind == "training":
            pool = sample_stratified_indices(
                torch.zeros_like(unique_keys), _POOL_FACTOR * max_samples
            )
            mask &= torch.isin(keys, unique_keys[pool])
        if strata is None:
            loader = source.iter_batches(indices[mask].tolist(), batch_size)
            strata = torch.cat([indices[:0], *(read_strata(batch).cpu() for batch in loader)])
        else:
            strata = strata[indices[mask]]
        mask &= torch.isin(
            keys, _sample_stratified_row_keys(keys[mask], strata, max_samples, collectives)
        )
    order = slice(None) if has_fixed_order else keys[mask].argsort()
    loader_mask = mask if has_fixed_order else None
    return FixedSubset(source, keys[mask][order], indices[mask][order], loader_mask, batch_size)


def _flatten_batch_indices(batches: list[list[int]]) -> Tensor:
    return torch.tensor(list(chain.from_iterable(batches)), dtype=torch.int64, device="cpu")


def _can_loader_order_vary(source: DataSource) -> bool:
    """Detect a shuffle that repeated its order by chance, and workers that yield out of order."""
    shuffles = any(word in type(source.loader.sampler).__name__ for word in ("Random", "Wrapper"))
    return shuffles or not getattr(source.loader, "in_order", True)


def _select_iterable_loader_subset(
    source: DataSource, max_samples: int, read_strata: StrataReader, collectives: Collectives
) -> FixedSubset:
    batch_strata = [torch.zeros(0, dtype=torch.int64, device="cpu")]
    row_count = 0
    for batch in source.iter_batches():
        batch_strata.append(read_strata(batch).cpu())
        row_count += len(batch_strata[-1])
        if source.kind != "validation" and row_count >= _POOL_FACTOR * max_samples:
            break  # the stream may be infinite
    keys = torch.arange(row_count, device="cpu")
    is_local = torch.ones_like(keys, dtype=torch.bool)
    if source.kind == "given":  # the same on every process
        is_local = keys % collectives.world_size == collectives.rank
    else:
        keys += _RANK_STRIDE * collectives.rank
    strata = torch.cat(batch_strata)[is_local]
    sampled_keys = _sample_stratified_row_keys(keys[is_local], strata, max_samples, collectives)
    mask = is_local & torch.isin(keys, sampled_keys)
    return FixedSubset(source, keys[mask], None, mask, max(map(len, batch_strata)))


def _sample_stratified_row_keys(
    keys: Tensor, strata: Tensor, max_samples: int, collectives: Collectives
) -> Tensor:
    """Return the keys of a stratified sample of the rows of all processes."""
    all_keys, order = collectives.all_gather_on_cpu(keys)[0].sort()
    all_strata = collectives.all_gather_on_cpu(strata)[0][order]
    return all_keys[sample_stratified_indices(all_strata, max_samples)]


def _get_strata_from_dataset_targets(dataset: Any) -> Tensor | None:
    """Return strata from the labels that ``dataset`` stores, if any. They may be approximate."""
    if isinstance(dataset, Subset):
        strata = _get_strata_from_dataset_targets(dataset.dataset)
        return None if strata is None else strata[torch.as_tensor(dataset.indices, device="cpu")]
    is_tensor_dataset = isinstance(dataset, TensorDataset)
    if is_tensor_dataset and len(dataset.tensors) != 2:
        return None
    targets = dataset.tensors[1] if is_tensor_dataset else getattr(dataset, "targets", ())
    try:
        labels = strip_tensor_subclass(torch.as_tensor(targets, device="cpu"))
    except (TypeError, ValueError, RuntimeError):
        return None
    if labels.shape[:1] != (len(dataset),):
        return None
    is_class = labels.ndim == 1 and not (labels.is_floating_point() and labels.frac().any())
    return labels.long() if is_class else torch.zeros(len(labels), dtype=torch.int64, device="cpu")
