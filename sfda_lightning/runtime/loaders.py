"""Access the Trainer's data loaders through copies, so that their state does not change."""

from __future__ import annotations

import gc
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from sfda_lightning.runtime.batches import map_tensors
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.compat import list_validation_loaders
from sfda_lightning.runtime.copying import MAX_COPIED_BYTES, ObjectCopier
from sfda_lightning.runtime.isolation import use_evaluation_context
from sfda_lightning.runtime.stubs import UncopyableError

_END = object()
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


@dataclass(frozen=True)
class DataSource:
    """A data loader, and the number of batches that the Trainer reads from it."""

    loader: Any
    batch_count: float  # inf for a stream of unknown length
    kind: str  # "validation", "training" or "given"
    index: int | None = None  # `dataloader_idx`, if there are several validation loaders
    datamodule_hooks: tuple[str, ...] = ()  # the transfer hooks that the datamodule overrides

    @property
    def dataset(self) -> Any:
        return getattr(self.loader, "dataset", None)

    @property
    def is_map_style_loader(self) -> bool:
        """Whether rows can be read by index. If not, the data is treated as a stream."""
        return (
            isinstance(self.loader, DataLoader)
            and not isinstance(self.dataset, IterableDataset)
            and self.loader.batch_sampler is not None
            and hasattr(self.dataset, "__len__")
        )

    @property
    def uses_distributed_sampler(self) -> bool:
        """Whether all processes have the same dataset, split by a ``DistributedSampler``."""
        batch_sampler = self.loader.batch_sampler
        samplers = (self.loader.sampler, getattr(batch_sampler, "sampler", None))
        return any(isinstance(sampler, DistributedSampler) for sampler in samplers)

    def count_samples_across_ranks(self, collectives: Collectives) -> int | None:
        """Return the sample count over all processes, or None if it is unknown."""
        try:
            local_count = len(self.loader.sampler if self.is_map_style_loader else self.dataset)
        except TypeError:
            local_count = 0
        total = sum(collectives.all_gather_object(local_count))
        is_padded = self.is_map_style_loader and self.uses_distributed_sampler
        return (min(total, len(self.dataset)) if is_padded else total) or None

    def list_batch_indices_for_epoch(self, epoch: int) -> list[list[int]]:
        """Return the dataset indices of each batch in ``epoch``, ignoring ``batch_count``."""
        sampler = self._create_copier().copy_object(self.loader).batch_sampler
        for candidate in (sampler, getattr(sampler, "sampler", None)):
            if hasattr(candidate, "set_epoch"):
                candidate.set_epoch(epoch)  # type: ignore[union-attr]
        if type(sampler) is BatchSampler and self.kind != "validation":
            sampler.drop_last = False
        return [list(map(int, batch)) for batch in islice(sampler, len(self.dataset))]

    def iter_batches(self, indices: list[int] | None = None, batch_size: int = 1) -> Iterator[Any]:
        """Iterate over the rows at ``indices``, or else over the loader as the Trainer does."""
        copier = self._create_copier()
        try:
            batches = self._iter_copied_loader(copier, indices, batch_size)
            while True:
                with copier.shared_memory.copy_on_write(), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                    batch = next(batches, _END)
                if batch is _END:
                    return
                # A batch may be a view of shared memory, and a step may modify it.
                yield batch if copier.shared_memory.is_empty else map_tensors(Tensor.clone, batch)
        except ValueError as error:
            self._raise_if_uncopyable(error)
            raise
        finally:
            copier.forget_copies()

    def _iter_copied_loader(
        self, copier: ObjectCopier, indices: list[int] | None, batch_size: int
    ) -> Iterator[Any]:
        loader = copier.copy_object(self._initial_loader)
        if indices is None:
            stop = None if math.isinf(self.batch_count) else int(self.batch_count)
            yield from islice(loader, stop)
        elif indices:
            vars(loader)["batch_sampler"] = BatchSampler(indices, batch_size, drop_last=False)
            yield from loader

    @cached_property
    def _initial_loader(self) -> Any:
        """A stream's state at its first use, so that each pass yields the same rows."""
        if self.is_map_style_loader:
            return self.loader
        return self._create_copier().copy_object(self.loader)

    def _create_copier(self) -> ObjectCopier:
        return ObjectCopier(shares_handles=True, shares_files=self.is_map_style_loader)

    def _raise_if_uncopyable(self, error: ValueError) -> None:
        if isinstance(error, UncopyableError):
            raise UncopyableError(
                f"An extra pass would use up the {self.kind} data: {error}. Pass a separate "
                "`dataloader=` to the callback, which can be iterated more than once."
            ) from None
        if "read-only" in str(error):
            raise UncopyableError(
                f"Reading the {self.kind} data modifies its NumPy arrays, which exceed the "
                f"{MAX_COPIED_BYTES >> 20} MiB that an extra pass copies. Copy each sample before "
                "modifying it, or set `num_workers=1`."
            ) from error


def get_validation_loader_source(trainer: Trainer, index: int) -> DataSource | None:
    """Return the validation loader at ``index``, or None if there is no validation."""
    if trainer.state.fn == "fit" and not trainer.enable_validation:
        return None
    with use_evaluation_context(trainer.lightning_module):
        loaders = list_validation_loaders(trainer, _call_hook_on_copy)
    if not loaders:
        return None
    if not 0 <= index < len(loaders):
        raise ValueError(f"`dataloader_idx` must be in [0, {len(loaders) - 1}], got {index}.")
    loader, batch_count = loaders[index]
    loader_index = index if len(loaders) > 1 else None
    return _create_source(trainer, loader, batch_count, "validation", loader_index)


def get_training_loader_source(trainer: Trainer) -> DataSource:
    """Return the training loader, or the first of several."""
    loaders = trainer.train_dataloader
    if not hasattr(loaders, "flattened"):
        loaders = CombinedLoader(loaders)
    return _create_source(trainer, loaders.flattened[0], trainer.num_training_batches, "training")  # type: ignore[union-attr]


def wrap_user_dataloader(trainer: Trainer, loader: Any) -> DataSource:
    """Return the loader that was passed to the callback as ``dataloader=``."""
    return _create_source(trainer, loader, int(trainer.fast_dev_run) or math.inf, "given")  # type: ignore[attr-defined]


def move_batch_to_device(module: LightningModule, source: DataSource, batch: Any) -> Any:
    """Apply the precision conversion and the transfer hooks, as the evaluation loop does."""

    def call_hook(name: str, *args: Any) -> Any:
        owner = module.trainer.datamodule if name in source.datamodule_hooks else module  # type: ignore[attr-defined]
        return getattr(owner, name)(*args, source.index or 0)

    batch = module.trainer.precision_plugin.convert_input(batch)
    batch = call_hook("on_before_batch_transfer", batch)
    batch = call_hook("transfer_batch_to_device", batch, module.device)
    return call_hook("on_after_batch_transfer", batch)


def _create_source(
    trainer: Trainer, loader: Any, batch_count: float, kind: str, index: int | None = None
) -> DataSource:
    def is_overridden(name: str) -> bool:
        hook = getattr(trainer.datamodule, name, None)  # type: ignore[attr-defined]
        return hook is not None and not getattr(hook, "__qualname__", "").startswith("DataHooks.")

    return DataSource(
        loader, batch_count, kind, index, tuple(filter(is_overridden, _TRANSFER_HOOKS))
    )


def _call_hook_on_copy(owner: Any, name: str) -> Any:
    copier = ObjectCopier(shares_handles=True, shares_files=True)
    with copier.shared_memory.copy_on_write():
        result = getattr(copier.copy_object(owner), name)()
    copier.forget_copies()
    if isinstance(owner, torch.nn.Module) and owner.device.type != "cpu":
        gc.collect()  # the copied weights are in a reference cycle
    return result
