"""Seeding, and stratified sampling that keeps every class in a subset."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from sfda_lightning.choices import Task

MIN_SAMPLES_PER_CLASS = 10


@contextmanager
def fork_seeded_rng(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's generators for the CPU and ``device``, and restore them on exit."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        torch.default_generator.manual_seed(seed)
        if devices:
            backend = torch.get_device_module(device)
            # MPS has no `device` context, and a third-party backend may lack `manual_seed`.
            device_context = getattr(backend, "device", nullcontext)
            manual_seed = getattr(backend, "manual_seed", None) or backend.manual_seed_all
            with device_context(device):
                manual_seed(seed)
        yield


def assign_quartiles(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return each value's quartile, from 0 to 3. Equal values always share one.

    If ``mask`` is given, only ``values[mask]`` determine the quartile boundaries.
    """
    _, codes, counts = values.unique(return_inverse=True, return_counts=True)
    if mask is not None:
        counts = codes[mask].bincount(minlength=len(counts))
    doubled_midranks = 2 * counts.cumsum(0) - counts
    return (doubled_midranks * 4 // (2 * counts.sum()))[codes]


def assign_strata(targets: Tensor, task: Task) -> Tensor:
    """Return each sample's stratum: its class, its first target's quartile, or its rarest label.

    A multi-label sample with no label gets −1.
    """
    if task == "classification":
        return targets
    if task == "regression":
        return assign_quartiles(targets[:, 0])
    rarity = targets / targets.sum(0).clamp(min=1)
    return torch.where(targets.bool().any(1), rarity.argmax(1), -1)


def compute_indices_within_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's zero-based index within its class, and that class's size."""
    _, codes, counts = labels.unique(return_inverse=True, return_counts=True)
    sorted_indices = codes.argsort(stable=True).argsort()
    class_offsets = counts.cumsum(0) - counts
    return sorted_indices - class_offsets[codes], counts[codes]


def compute_group_ids_and_strata(strata: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each sample's group, numbered from 0, and the highest stratum in each group.

    Without ``groups``, each sample is a separate group.
    """
    if groups is None:
        return torch.arange(len(strata), device=strata.device), strata
    unique_groups, group_ids = groups.unique(return_inverse=True)
    max_strata = strata.new_zeros(len(unique_groups))
    max_strata.scatter_reduce_(0, group_ids, strata, "amax", include_self=False)
    return group_ids, max_strata


def make_stratified_permutation(labels: Tensor, seed: int = 0) -> Tensor:
    """Shuffle the samples' indices so that every prefix is a stratified subset.

    The first ``MIN_SAMPLES_PER_CLASS`` samples of the classes are taken round-robin, so that a
    small subset keeps the rare classes. The rest follow in proportion to the class frequencies.
    """
    generator = torch.Generator("cpu").manual_seed(seed)
    permutation = torch.randperm(len(labels), generator=generator, device="cpu").to(labels.device)
    labels = labels[permutation]
    index_in_class, class_sizes = compute_indices_within_class(labels)
    # Round-robin takes two samples at a time: a held-out score cannot use a singleton class.
    classes, codes = labels.unique(return_inverse=True)
    round_robin_key = index_in_class // 2 + codes.double() / len(classes) - MIN_SAMPLES_PER_CLASS
    proportional_key = (index_in_class.double() + 0.5) / class_sizes
    key = torch.where(index_in_class < MIN_SAMPLES_PER_CLASS, round_robin_key, proportional_key)
    return permutation[key.argsort(stable=True)]


def sample_stratified_indices(labels: Tensor, size: int | None, seed: int = 0) -> Tensor:
    """Return the ascending indices of a stratified subset of at most ``size`` samples."""
    if size is None or len(labels) <= size:
        return torch.arange(len(labels), device=labels.device)
    return make_stratified_permutation(labels, seed)[:size].sort().values
