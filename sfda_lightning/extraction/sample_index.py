"""Decode the samples, find their duplicates, and put them in the order that results follow."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, partial

import torch
from rich.progress import Progress

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.decoding import (
    DecodingReport,
    compute_file_digest,
    visit_samples_collecting_errors,
)
from sfda_lightning.data.duplicates import (
    compute_leak_mask,
    find_duplicate_groups,
    split_groups_by_target,
)
from sfda_lightning.data.modality import Fingerprint, Preprocessor
from sfda_lightning.extraction.cache import CODE_DIGEST, Cache
from sfda_lightning.extraction.sample_store import SampleStore, ScratchSpace
from sfda_lightning.runtime.hashing import hash_values
from sfda_lightning.runtime.sampling import (
    compute_indices_within_class,
    make_stratified_permutation,
)


class SampleIndex:
    """Call ``scan_and_order_samples`` first and ``close`` last. Each process decodes its shard.

    Attributes:
        dataset: The training samples, followed by the validation samples.
        order: The indices of the readable, distinct samples, such that every prefix is a
            stratified sample. The validation samples come last.
        decoding: Each sample's digest or decoding error.
        duplicate_groups: Each sample's group of exact and near duplicates.
        leaked_count: The number of validation samples that ``order`` omits as leaks.
    """

    def __init__(
        self,
        training: LabeledDataset,
        validation: LabeledDataset | None,
        cache: Cache,
        progress: Progress,
    ) -> None:
        self.dataset = training if validation is None else training.concatenate(validation)
        self.cache = cache
        self.collectives = cache.collectives
        self.progress = progress
        self.order: list[int] = []
        self.decoding = DecodingReport()
        self.duplicate_groups = torch.arange(len(self.dataset))
        self.leaked_count = 0
        self._validation_start = len(training)
        self._stores: dict[Hashable, SampleStore] = {}
        self._is_from_cache = False

    @property
    def training_sample_count(self) -> int:
        """The number of indices at the start of ``order`` that are not validation samples."""
        return sum(index < self._validation_start for index in self.order)

    @property
    def training_digests(self) -> list[str]:
        """The sorted digests of all readable training samples, in ``order`` or not."""
        digests = self.decoding.digests
        return sorted(digests[index] for index in digests if index < self._validation_start)

    def scan_and_order_samples(
        self,
        preprocessors: Sequence[Preprocessor],
        seed: int,
        drop_near_duplicates: bool,
        use_cache: bool = True,
    ) -> None:
        """Take the digests from the cache, or else decode, which also fills the stores."""
        self._is_from_cache = use_cache and self._load_cached_dataset_scan()
        if not self._is_from_cache:
            self._hash_samples_and_find_duplicates(preprocessors)
        self._deduplicate_and_order_samples(seed, drop_near_duplicates)

    def decode_samples_into_stores(self, preprocessors: Sequence[Preprocessor]) -> bool:
        """Decode what a cached scan skipped. Return whether all of ``order`` is readable."""
        if not (self._is_from_cache and preprocessors):
            return True
        decode = partial(
            self._decode_and_store_samples,
            preprocessors,
            self.select_indices_for_this_rank(self.order),
        )
        return not any(
            self.collectives.all_gather_object(
                self.collectives.run_and_sync_errors_across_ranks(decode)
            )
        )

    def get_or_fill_sample_store(
        self, preprocessor: Preprocessor, required: Iterable[int] = ()
    ) -> SampleStore:
        """Return a preprocessor's outputs, after decoding any ``required`` ones that it lacks."""
        key = preprocessor.get_cache_key()
        if key not in self._stores:
            self._stores[key] = SampleStore(self.dataset, preprocessor, self._scratch_space)
        missing = [index for index in required if index not in self._stores[key]]
        if missing:
            self._decode_and_store_samples([preprocessor], missing)
        return self._stores[key]

    def select_indices_for_this_rank(self, indices: Iterable[int]) -> list[int]:
        """Return the indices that this process decodes and runs."""
        rank, world_size = self.collectives.rank, self.collectives.world_size
        return [index for index in indices if index % world_size == rank]

    def close(self) -> None:
        """Delete the stored samples."""
        for store in self._stores.values():
            store.close()

    @cached_property
    def _scratch_space(self) -> ScratchSpace:
        return ScratchSpace(self.cache.scratch_directory, self.collectives.world_size)

    @cached_property
    def _cache_key(self) -> str | None:
        """The cache key of ``decoding``, or None if there is no cache or there are no files."""
        dataset = self.dataset
        if self.cache.directory is None or not dataset.paths:
            return None
        settings = CODE_DIGEST, dataset.modality.get_cache_key(), dataset.groups_near_duplicates
        labels = dataset.task, dataset.targets  # which decide what similarity forms a group
        return hash_values(*settings, *labels, *map(compute_file_digest, dataset.paths))

    def _load_cached_dataset_scan(self) -> bool:
        """Load an earlier scan, unless a sample that failed in it is now readable."""
        entry = self.cache.read_cache_entry(self._cache_key) if self._cache_key else None
        if entry is None:
            return False
        metadata, tensors = entry
        failed_indices = list(map(int, metadata["errors"]))  # JSON's keys are strings
        retry = partial(self._decode_and_store_samples, [], failed_indices, DecodingReport())
        errors = self.collectives.run_on_rank_zero_and_broadcast(retry)
        if len(errors) < len(failed_indices):
            return False
        digests = {int(index): value for index, value in metadata["digests"].items()}
        self.decoding = DecodingReport(digests, errors)
        self.duplicate_groups = tensors["duplicate_groups"]
        return True

    def _hash_samples_and_find_duplicates(self, preprocessors: Sequence[Preprocessor]) -> None:
        """Decode every sample, to hash it and to find its duplicates."""
        local_report = DecodingReport()
        shard = self.select_indices_for_this_rank(range(len(self.dataset)))
        decode = partial(self._decode_and_store_samples, preprocessors, shard, local_report)
        local_report.errors.update(self.collectives.run_and_sync_errors_across_ranks(decode))
        report = DecodingReport()
        for rank_report in self.collectives.all_gather_object(local_report):
            report.digests.update(rank_report.digests)
            report.errors.update(rank_report.errors)
            report.signatures.update(rank_report.signatures)
        find_groups = partial(find_duplicate_groups, self.dataset, report)
        self.duplicate_groups = self.collectives.run_on_rank_zero_and_broadcast(find_groups)
        self.decoding = DecodingReport(report.digests, report.errors)
        if self._cache_key:
            metadata = {"digests": report.digests, "errors": report.errors}
            tensors = {"duplicate_groups": self.duplicate_groups}
            self.cache.write_cache_entry(self._cache_key, metadata, tensors)

    def _decode_and_store_samples(
        self,
        preprocessors: Sequence[Preprocessor],
        indices: list[int],
        report: DecodingReport | None = None,
    ) -> dict[int, str]:
        """Fill the preprocessors' stores and ``report``, and return the decoding errors."""
        stores = list(dict.fromkeys(map(self.get_or_fill_sample_store, preprocessors)))
        consumers: list[Preprocessor | Fingerprint] = [store.preprocessor for store in stores]
        if report is not None:  # a variant of its own, so that digests do not depend on the models
            consumers.append("digest")
        description = f"Decoding {self.dataset.modality.plural_noun}"
        task = self.progress.add_task(description, total=len(indices))

        def decode_and_store_sample(index: int) -> None:
            variants = self.dataset.decode_variants(index, consumers)
            if report is not None:
                report.record_digest_and_signature(self.dataset, index, variants[-1])
            for store, variant in zip(stores, variants, strict=False):
                store.transform_and_store_sample(index, variant)
            self.progress.advance(task)

        is_thread_safe = all(preprocessor.is_thread_safe for preprocessor in preprocessors)
        try:
            return visit_samples_collecting_errors(
                self.dataset, indices, decode_and_store_sample, is_thread_safe
            )
        finally:
            self.progress.remove_task(task)

    def _deduplicate_and_order_samples(self, seed: int, drop_near_duplicates: bool) -> None:
        # Sorted by content first, so that neither file names nor a table's row order matters.
        distinct = self.decoding.list_deduplicated_indices(self.dataset)
        indices = torch.tensor(sorted(distinct, key=self.decoding.digests.__getitem__))
        is_training = torch.arange(len(self.dataset)) < self._validation_start
        is_leaked = compute_leak_mask(self.dataset, self.duplicate_groups, is_training)
        self.leaked_count = int(is_leaked.sum())
        training = indices[is_training[indices]]
        validation = indices[~(is_training | is_leaked)[indices]]
        if drop_near_duplicates:
            duplicate_ids = split_groups_by_target(self.duplicate_groups, self.dataset.targets)
            index_in_group, _ = compute_indices_within_class(duplicate_ids[training])
            training = training[index_in_group == 0]
        training = training[make_stratified_permutation(self.dataset.strata[training], seed)]
        self.order = training.tolist() + validation.tolist()
