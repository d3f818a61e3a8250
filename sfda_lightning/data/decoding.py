"""Decode each sample once, to find the unreadable ones and the duplicates."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sfda_lightning.data.labeled_dataset import LabeledDataset
from sfda_lightning.data.modality import Fingerprint, UnreadableSampleError
from sfda_lightning.runtime.sampling import make_stratified_permutation, sample_stratified_indices
from sfda_lightning.runtime.threads import count_cpu_cores_per_rank, map_with_prefetch

_MAX_THREADS = 8


@dataclass(frozen=True)
class DecodingReport:
    """By index: the digest and signature of each readable sample, and the error of each other."""

    digests: dict[int, str] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    signatures: dict[int, Any] = field(default_factory=dict, compare=False)

    def record_digest_and_signature(self, dataset: LabeledDataset, index: int, sample: Any) -> None:
        self.digests[index] = dataset.modality.compute_digest(sample)
        if dataset.groups_near_duplicates:
            signature = dataset.modality.compute_signature(sample)
            if signature is not None:
                self.signatures[index] = signature

    def get_decode_errors_by_name(self, dataset: LabeledDataset) -> dict[str, str]:
        """Return each unreadable sample's name, with the reason."""
        names = dataset.sample_names
        return {names[index]: reason for index, reason in sorted(self.errors.items())}

    def list_deduplicated_indices(self, dataset: LabeledDataset) -> list[int]:
        """Return the readable indices, without later duplicates that have the same target."""
        first_indices: dict[tuple[str, str], int] = {}
        targets = dataset.targets.tolist()
        for index in sorted(self.digests):
            first_indices.setdefault((self.digests[index], str(targets[index])), index)
        if not first_indices:
            name, reason = next(iter(self.get_decode_errors_by_name(dataset).items()))
            noun = dataset.modality.plural_noun
            raise ValueError(f"None of the {len(dataset)} {noun} can be read. {name}: {reason}")
        return list(first_indices.values())


def decode_and_fingerprint_samples(
    dataset: LabeledDataset,
    indices: Iterable[int] | None = None,
    reduced_for: Fingerprint | None = None,
) -> DecodingReport:
    """Compute digests and signatures: at full fidelity, or at that which ``reduced_for`` needs."""
    report = DecodingReport()

    def fingerprint_sample(index: int) -> None:
        if reduced_for is None:
            sample = dataset.decode_sample(index)
        else:
            (sample,) = dataset.decode_variants(index, [reduced_for])
        report.record_digest_and_signature(dataset, index, sample)

    indices = range(len(dataset)) if indices is None else indices
    report.errors.update(visit_samples_collecting_errors(dataset, indices, fingerprint_sample))
    return report


def visit_samples_collecting_errors(
    dataset: LabeledDataset,
    indices: Iterable[int],
    visit: Callable[[int], None],
    is_thread_safe: bool = True,
) -> dict[int, str]:
    """Call ``visit`` with each index, and return the reason for each sample that it cannot read."""
    errors = {}

    def visit_and_record_error(index: int) -> None:
        try:
            visit(index)
        except (UnreadableSampleError, OSError) as error:
            errors[index] = str(error)

    # A user's dataset may be bound to its thread, as a database connection is.
    uses_threads = is_thread_safe and dataset.has_files
    thread_count = min(_MAX_THREADS, count_cpu_cores_per_rank()) if uses_threads else 0
    for _ in map_with_prefetch(
        visit_and_record_error, indices, thread_count, prefetch_count=16 * thread_count
    ):
        pass
    return errors


def compute_file_digest(path: Path) -> str:
    """Hash a file's bytes. For a file that cannot be opened, return its path and the error."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        return f"{path}: {error.strerror}"


def subsample_without_duplicate_files(
    dataset: LabeledDataset, size: int, seed: int
) -> LabeledDataset:
    """Return a stratified sample in which identical files count once."""
    paths = dataset.paths
    if len(dataset) <= size or paths is None:
        return dataset.subset(sample_stratified_indices(dataset.strata, size, seed))
    first_indices: dict[tuple[str, str], int] = {}
    for index in make_stratified_permutation(dataset.strata, seed).tolist():
        key = compute_file_digest(paths[index]), str(dataset.targets[index].tolist())
        first_indices.setdefault(key, index)
        if len(first_indices) == size:
            break
    return dataset.subset(torch.tensor(sorted(first_indices.values())))
