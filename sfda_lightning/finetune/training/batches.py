"""Batches of preprocessed samples, whose order and augmentation a resumed run reproduces."""

import os
import random
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, default_collate

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.modality import Batch, Preprocessor, UnreadableSampleError

_MAX_WORKER_COUNT = 8


class PreprocessedDataset(Dataset):
    """Transforms each sample, and augments it if ``seed`` is not None.

    The index ``epoch * len(dataset) + row`` then seeds the augmentation, so that it is the same in
    any worker and after a resume.
    """

    def __init__(
        self, dataset: LabeledDataset, preprocessor: Preprocessor, seed: int | None = None
    ) -> None:
        self.dataset = dataset
        self.preprocessor = preprocessor
        # The callbacks disable attributes with such a name to read rows without augmentation.
        self.augmentation_seed = seed
        # The attributes that the callbacks read from any dataset.
        self.classes = dataset.classes
        self.groups = dataset.groups
        self.paths = dataset.paths
        self.targets = dataset.strata

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = index % len(self)
        try:
            sample, target = self.dataset[row]
        except UnreadableSampleError as error:
            raise UnreadableSampleError(
                f"{self.dataset.sample_names[row]} can no longer be read ({error}). Restore it, or "
                "resume with `--ckpt_path`, which skips the files that are unreadable by then."
            ) from error
        target = target.float() if target.is_floating_point() else target  # MPS has no float64
        if self.augmentation_seed is None:
            return self.preprocessor.transform_sample(sample), target
        generator = random.Random(f"{self.augmentation_seed} {index}")
        return self.preprocessor.augment_sample(sample, generator), target

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.__getitem__, range(len(self)))


def collate_labeled_samples(
    preprocessor: Preprocessor, items: Sequence[tuple[Tensor, Tensor]]
) -> tuple[Batch, Tensor]:
    samples, targets = zip(*items, strict=True)
    return preprocessor.collate_batch(samples), default_collate(list(targets))


class ResumableSampler(DistributedSampler):
    """Yields one process's shard of a permutation, as indices for ``PreprocessedDataset``.

    ``start`` is the epoch and sample offset to resume at. Lightning creates a resumed run's first
    iterator before it calls ``set_epoch``, and does not skip the completed batches.
    """

    def __init__(
        self, dataset: Dataset, world_size: int, rank: int, seed: int, start: tuple[int, int]
    ) -> None:
        super().__init__(dataset, world_size, rank, seed=seed)
        self.start = start
        self.epoch = start[0]

    def __iter__(self) -> Iterator[int]:
        offset = self.epoch * len(self.dataset)  # type: ignore[arg-type]
        start_epoch, start_sample = self.start
        skip_count = start_sample if self.epoch == start_epoch else 0
        return (offset + row for row in islice(super().__iter__(), skip_count, None))

    def __getstate__(self) -> dict[str, Any]:
        # The callbacks choose their fixed subset from a copy, which must see whole epochs.
        return vars(self) | {"start": (0, 0)}


def get_default_worker_count(device: torch.device, process_count: int) -> int:
    """Return the loader workers per process: 0 on a CPU, where they would compete with training."""
    # Outside Linux workers are spawned, which breaks a script without a `__main__` guard.
    if device.type == "cpu" or sys.platform != "linux":
        return 0
    cores_per_process = len(os.sched_getaffinity(0)) // process_count
    return min(_MAX_WORKER_COUNT, max(0, cores_per_process - 1))
