"""Read class names and file paths from a user's dataset."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def get_class_names(dataset: Any) -> list[str]:
    """Return ``dataset.classes``, or an empty list if there is no such attribute."""
    names = getattr(unwrap_subset_datasets(dataset, [])[0], "classes", None)
    return [str(name) for name in names] if isinstance(names, list | tuple) else []


def get_sample_file_paths(dataset: Any, indices: Sequence[int]) -> list[str | None]:
    """Return absolute paths from ``dataset.paths`` or torchvision's ``dataset.samples``."""
    dataset, indices = unwrap_subset_datasets(dataset, indices)
    if isinstance(dataset, ConcatDataset):
        parts = [get_sample_file_paths(part, range(len(part))) for part in dataset.datasets]  # type: ignore[arg-type]
        paths = list(chain.from_iterable(parts))
        return [paths[index] for index in indices]
    for attribute in ("paths", "samples"):
        entries = getattr(dataset, attribute, None)
        if isinstance(entries, list | tuple) and len(entries) == len(dataset):
            return [_extract_sample_file_path(entries[index]) for index in indices]
    return [None] * len(indices)


def unwrap_subset_datasets(dataset: Any, indices: Sequence[int]) -> tuple[Any, Sequence[int]]:
    """Return the dataset inside any ``Subset`` wrappers, and ``indices`` as indices into it."""
    while isinstance(dataset, Subset):
        indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    return dataset, indices


def _extract_sample_file_path(entry: Any) -> str | None:
    path = entry[0] if isinstance(entry, list | tuple) and entry else entry
    return str(Path(path).absolute()) if isinstance(path, str | os.PathLike) else None
