"""Samples with their targets and splits, independent of the source format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from sfda_lightning.choices import Task
from sfda_lightning.data.modality import Fingerprint, Modality, Preprocessor, create_modality
from sfda_lightning.runtime.sampling import (
    assign_strata,
    compute_group_ids_and_strata,
    compute_indices_within_class,
    make_stratified_permutation,
)


class SampleView(Sequence):
    """The samples of several named datasets, without their labels, loaded on demand."""

    def __init__(self, datasets: dict[str, Any], get_sample: Callable[[Any], Any]) -> None:
        self._items: ConcatDataset = ConcatDataset(datasets.values())
        self._get_sample = get_sample
        self.names = [
            f"{name} item {index}".lstrip()
            for name, dataset in datasets.items()
            for index in range(len(dataset))
        ]

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._get_sample(self._items[index])


@dataclass(frozen=True)
class LabeledDataset(Dataset):
    """A dataset of (sample, target) pairs whose targets are available without decoding.

    Attributes:
        sources: Paths or in-memory samples. Subsets share this sequence.
        indices: (N,) The indices into ``sources`` that belong to this dataset.
        targets: (N,) indices into ``classes``, or (N, K) values for the other tasks.
        classes: The class names, or the names of the K columns.
        groups: (N,) Equal for samples that must be held out together, such as one patient's.
        task: How to interpret the targets.
        modality: Decodes the sources.
        groups_near_duplicates: Whether to detect near duplicates and hold them out together.
        group_names: By index into ``sources``, each group column's value. Unlike ``groups``, these
            can be compared between datasets.
        class_aliases: Another name by which a checkpoint may know each class, such as its index.

    Example:
        >>> indices = torch.arange(8)
        >>> dataset = LabeledDataset(["a.png"] * 8, indices, indices % 2, ("x", "y"))
        >>> training, held_out = dataset.split_holdout(0.5)
        >>> len(training), held_out.targets.bincount().tolist()
        (4, [2, 2])
    """

    sources: Sequence[Any]
    indices: Tensor
    targets: Tensor
    classes: tuple[str, ...]
    groups: Tensor | None = None
    task: Task = "classification"
    modality: Modality = field(default_factory=create_modality)
    groups_near_duplicates: bool = True
    group_names: Mapping[int, dict[str, str]] = field(default_factory=dict, repr=False)
    class_aliases: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        return self.decode_sample(index), self.targets[index]

    def decode_sample(self, index: int) -> Any:
        return self.modality.decode_sample(self.sources[int(self.indices[index])])

    def decode_variants(
        self, index: int, consumers: Sequence[Preprocessor | Fingerprint]
    ) -> list[Any]:
        """Return one sample for each consumer, with only the detail that it needs."""
        return self.modality.decode_variants(self.sources[int(self.indices[index])], consumers)

    @property
    def has_files(self) -> bool:
        """Whether the sources are paths, which any thread can read."""
        return isinstance(self.sources, list) and any(isinstance(s, Path) for s in self.sources[:1])

    @property
    def paths(self) -> list[Path] | None:
        """The samples' files, or None if the sources are not files."""
        if not self.has_files:
            return None
        return [self.sources[index] for index in self.indices.tolist()]

    @property
    def sample_names(self) -> list[str]:
        """Each sample's name for messages: its path, or else its index."""
        if paths := self.paths:
            return [str(path) for path in paths]
        if isinstance(self.sources, SampleView):
            return [self.sources.names[index] for index in self.indices.tolist()]
        return [f"item {index}" for index in self.indices.tolist()]

    @property
    def strata(self) -> Tensor:
        """Each sample's class, or its equivalent in other tasks, for stratified sampling."""
        return assign_strata(self.targets, self.task)

    def list_group_names(self) -> list[dict[str, str]]:
        """Return each sample's value in each group column."""
        return [self.group_names.get(index, {}) for index in self.indices.tolist()]

    def get_undecoded_samples(self) -> Any:
        """Return a lazy sequence of the sources at ``indices``."""
        return Subset(self.sources, self.indices.tolist())  # type: ignore[arg-type]

    def subset(self, index: Tensor) -> LabeledDataset:
        """Return the samples that ``index`` selects, as integer indices or a boolean mask."""
        groups = None if self.groups is None else self.groups[index]
        return replace(
            self, indices=self.indices[index], targets=self.targets[index], groups=groups
        )

    def concatenate(self, other: LabeledDataset) -> LabeledDataset:
        """Return this dataset's samples, followed by those of ``other``."""
        targets = torch.cat([self.targets, other.targets])
        groups = self._concatenate_group_ids(other)
        if other.sources is self.sources:
            indices = torch.cat([self.indices, other.indices])
            return replace(self, indices=indices, targets=targets, groups=groups)
        if self.paths and other.paths:
            sources: Any = self.paths + other.paths
        else:
            sources = ConcatDataset([self.get_undecoded_samples(), other.get_undecoded_samples()])
        indices = torch.arange(len(targets))
        rows = enumerate(self.list_group_names() + other.list_group_names())
        joined = replace(self, sources=sources, indices=indices, targets=targets, groups=groups)
        return replace(joined, group_names={index: names for index, names in rows if names})

    def _concatenate_group_ids(self, other: LabeledDataset) -> Tensor | None:
        if self.groups is None and other.groups is None:
            return None
        groups = torch.arange(len(self)) if self.groups is None else self.groups
        other_groups = torch.arange(len(other)) if other.groups is None else other.groups
        # Group IDs are comparable only between subsets of one grouped dataset.
        if other.sources is not self.sources or self.groups is None or other.groups is None:
            other_groups = other_groups + (groups.max() + 1 - other_groups.min())
        return torch.cat([groups, other_groups])

    def split_holdout(
        self, fraction: float, seed: int = 0
    ) -> tuple[LabeledDataset, LabeledDataset]:
        """Return (training, held out), with about ``fraction`` of each class's groups held out."""
        if not 0 < fraction < 1:
            raise ValueError(f"The held-out `fraction` must be in (0, 1), got {fraction}.")
        sample_groups, group_strata = compute_group_ids_and_strata(self.strata, self.groups)
        order = make_stratified_permutation(group_strata, seed)
        index_in_class, class_sizes = compute_indices_within_class(group_strata[order])
        # A held-out score needs two per class, so hold out two if that is at most half the class.
        min_counts = (class_sizes // 2).clamp(max=2)
        counts = (class_sizes * fraction).round().maximum(min_counts).minimum(class_sizes - 1)
        is_held_out = torch.isin(sample_groups, order[index_in_class < counts])
        return self.subset(~is_held_out), self.subset(is_held_out)


@dataclass(frozen=True)
class Splits:
    """The training split, and the validation and test splits if the data defines them.

    Attributes:
        columns: The column that was used for each of ``path``, ``label``, ``split`` and ``group``.
        left_out: Each file or row that is in no split, with the reason.
        notes: How class names with several spellings were read.

    Example:
        >>> from sfda_lightning.data import digits
        >>> splits = Splits(digits().train)
        >>> len(splits.train), splits.val, splits.test
        (1198, None, None)
    """

    train: LabeledDataset
    val: LabeledDataset | None = None
    test: LabeledDataset | None = None
    columns: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def datasets_by_split_name(self) -> dict[str, LabeledDataset]:
        """The non-empty splits, by name."""
        datasets = {"train": self.train, "val": self.val, "test": self.test}
        return {name: dataset for name, dataset in datasets.items() if dataset}

    def replace_dataset_fields(self, **changes: Any) -> Splits:
        """Return a copy with ``changes`` applied to the fields of each non-empty split."""
        datasets: dict[str, Any] = {
            name: replace(dataset, **changes)
            for name, dataset in self.datasets_by_split_name.items()
        }
        return replace(self, **datasets)


def encode_names_as_indices(names: Sequence[str]) -> tuple[Tensor, tuple[str, ...]]:
    """Return each name's index among the sorted distinct names, and those names."""
    distinct = tuple(sorted(set(names)))
    indices = {name: index for index, name in enumerate(distinct)}
    return torch.tensor([indices[name] for name in names], dtype=torch.int64), distinct


def partition_by_split_name(dataset: LabeledDataset, split_names: Sequence[str]) -> Splits:
    """Partition by each sample's split name. Without "train", "val" becomes the training split."""
    subsets = {
        split: dataset.subset(torch.tensor([name == split for name in split_names]))
        for split in set(split_names)
    }
    empty = dataset.subset(torch.arange(0))
    train = subsets.pop("train", None) or subsets.pop("val", empty)
    return Splits(train, subsets.get("val"), subsets.get("test"))
