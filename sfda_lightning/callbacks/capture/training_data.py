"""Choose training rows that do not overlap the scored rows, and load them like the scored rows."""

import copy
import re
from collections.abc import Sized
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.runtime.datasets import (
    get_class_names,
    get_sample_file_paths,
    unwrap_subset_datasets,
)
from sfda_lightning.runtime.loaders import DataSource, get_training_loader_source

MAX_FIT_ROWS = 1000  # scored and training rows together, by default
_LARGE_EPOCH_ROWS = 5000
_AUGMENTATION_ATTRIBUTE = re.compile("transform|aug|tfm")


class UnusableTrainingDataError(ValueError):
    """The classifier cannot learn from the training data. The message is the reason."""


def compute_default_row_count(epoch_row_count: int, scored_row_count: int, max_total: int) -> int:
    """Return the number of training rows to use, each of which costs a forward pass per point.

    From ``_LARGE_EPOCH_ROWS`` on, the budget is 1% of the epoch's rows. It is larger for a shorter
    epoch, where the pass takes little time and the rows are most of the data.
    """
    small_epoch_budget = MAX_FIT_ROWS - MAX_FIT_ROWS * epoch_row_count // _LARGE_EPOCH_ROWS
    budget = max(small_epoch_budget, epoch_row_count // 100)
    row_count = min(budget, epoch_row_count, max_total - scored_row_count)
    # Fewer rows would not improve the fit enough to justify an extra pass.
    return row_count if 2 * row_count >= scored_row_count else 0


def get_compatible_training_source(scored: SubsetRunner) -> DataSource:
    """Return the training loader, if its rows can be read by index and have the scored classes."""
    source = get_training_loader_source(scored.trainer)
    for candidate in (source, scored.source):
        if not candidate.is_map_style_loader:
            raise UnusableTrainingDataError(f"the {candidate.kind} data cannot be read by index")
    name_pairs = zip(get_class_names(source.dataset), scored.class_names, strict=False)
    if any(first != second for first, second in name_pairs):
        raise UnusableTrainingDataError("the two datasets have different `classes`")
    return source


def list_epoch_indices(source: DataSource) -> tuple[list[int], int]:
    """Return the indices that the local sampler yields, and how many of them an epoch reads."""
    (batches,) = source.list_batch_indices_per_epoch(epoch_count=1)
    # Count a last batch that `drop_last` omits, so that the result ignores the batch size.
    is_limited = source.batch_count < len(batches) - 1
    epoch_batches = batches[: int(source.batch_count)] if is_limited else batches
    return list(chain.from_iterable(batches)), sum(map(len, epoch_batches))


def drop_overlapping_indices(
    dataset: Any, indices: list[int], scored: SubsetRunner, scored_indices: list[int]
) -> list[int]:
    """Drop the rows that share a sample, a file or a group with a scored row."""
    base, base_indices = unwrap_subset_datasets(dataset, indices)
    scored_base, scored_base_indices = unwrap_subset_datasets(scored.source.dataset, scored_indices)
    scored_paths = set(filter(None, scored.file_paths))
    paths = get_sample_file_paths(dataset, indices)
    overlaps = torch.tensor(
        [path in scored_paths for path in paths], dtype=torch.bool, device="cpu"
    )
    if _have_same_samples(base, scored_base):
        overlaps |= torch.isin(
            torch.tensor(base_indices, device="cpu"),
            torch.tensor(scored_base_indices, device="cpu"),
        )
    groups = getattr(base, "groups", None)
    scored_groups = getattr(scored_base, "groups", None)
    if isinstance(groups, Tensor) and isinstance(scored_groups, Tensor):
        scored_groups = (
            scored_groups[list(scored_base_indices)] if scored.groups is None else scored.groups
        )
        overlaps |= torch.isin(groups[list(base_indices)], scored_groups).cpu()
    return [index for index, overlap in zip(indices, overlaps.tolist(), strict=True) if not overlap]


def make_evaluation_source(dataset: Any, indices: list[int], scored: SubsetRunner) -> DataSource:
    """Return a loader of ``indices`` with the scored data's transforms and ``collate_fn``."""
    scored_base = unwrap_subset_datasets(scored.source.dataset, [])[0]
    loader = DataLoader(
        _copy_with_transforms_of(dataset, scored_base),
        batch_size=max(scored.subset.batch_size, 1),
        sampler=indices,
        collate_fn=scored.source.loader.collate_fn,
    )
    return replace(scored.source, loader=loader, batch_count=len(loader), kind="training")


def _have_same_samples(first: Any, second: Any) -> bool:
    """Whether the datasets are one object, or share a container with one entry for each row."""
    if first is second:
        return True
    if len(first) != len(second):
        return False
    second_ids = set(map(id, getattr(second, "__dict__", {}).values()))
    return any(
        id(value) in second_ids and isinstance(value, Sized) and _get_length(value) == len(first)
        for value in getattr(first, "__dict__", {}).values()
    )


def _get_length(value: Sized) -> int | None:
    return None if getattr(value, "ndim", None) == 0 else len(value)


def _copy_with_transforms_of(dataset: Any, template: Any) -> Any:
    """Return a shallow copy with ``template``'s augmentation settings, if it has the same type."""
    if isinstance(dataset, Subset):
        subset = copy.copy(dataset)
        subset.dataset = _copy_with_transforms_of(dataset.dataset, template)
        return subset
    if type(dataset) is not type(template):
        return dataset
    settings = {
        name: value
        for name, value in getattr(template, "__dict__", {}).items()
        if _AUGMENTATION_ATTRIBUTE.search(name)
        and (value is None or callable(value) or isinstance(value, int | float | str))
    }
    if not settings:
        return dataset
    dataset = copy.copy(dataset)
    vars(dataset).update(settings)
    return dataset
