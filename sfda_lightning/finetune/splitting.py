"""Select the samples of each split, without unreadable samples, duplicates and leaks."""

from dataclasses import dataclass, replace

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from sfda_lightning.data import LabeledDataset, Splits
from sfda_lightning.data.decoding import DecodingReport, decode_and_fingerprint_samples
from sfda_lightning.data.duplicates import find_duplicate_groups, merge_user_and_duplicate_groups
from sfda_lightning.data.fingerprints import Fingerprints
from sfda_lightning.data.leaks import RecordMatches, find_evaluation_leaks, match_samples_to_records
from sfda_lightning.data.provenance import Provenance, SampleRecord
from sfda_lightning.runtime.sampling import (
    compute_group_ids_and_strata,
    compute_indices_within_class,
    make_stratified_permutation,
    sample_stratified_indices,
)


@dataclass(frozen=True)
class SplitSelection:
    """The samples of one run.

    Attributes:
        splits: The samples to train, validate and test on.
        train_groups: The training samples' groups, merged with those of near duplicates.
        held_out: The validation samples, leaks included, if they come from the training split.
        leaked_count: The number of validation samples that were dropped as leaks.
        provenance: The record of this run alone.
    """

    splits: Splits
    train_groups: Tensor | None
    held_out: LabeledDataset | None
    leaked_count: int
    provenance: Provenance


class TrainValSplitter:
    """Decodes the training and validation samples once, so that splitting again is cheap.

    Masks and indices refer to the source's training samples, followed by its validation samples.
    """

    def __init__(
        self, source: Splits, val_fraction: float, max_train_samples: int | None, seed: int
    ) -> None:
        self._source = source
        self._val_fraction = val_fraction
        self._max_train_samples = max_train_samples
        self._seed = seed
        self._dataset = source.train.concatenate(source.val) if source.val else source.train
        report = _decode_samples_and_warn_unreadable(self._dataset)
        train_count = len(source.train)
        self._is_train = self._compute_distinct_mask(report, range(train_count))
        self._is_val = self._compute_distinct_mask(report, range(train_count, len(self._dataset)))
        self._duplicate_groups = find_duplicate_groups(self._dataset, report)
        self._fingerprints = Fingerprints.from_report(self._dataset, report)

    def select_samples(
        self, provenance: Provenance, is_same_run: bool, prevents_leaks: bool
    ) -> SplitSelection:
        """Split the samples so that a model with ``provenance`` has seen no validation sample.

        Args:
            provenance: What the model has been trained on so far.
            is_same_run: Keep the split of the latest run in ``provenance``.
            prevents_leaks: Also keep near duplicates of training samples out of validation.
        """
        matches = self._match_records(*provenance.training)
        latest = provenance.training[-1:] if is_same_run else ()
        was_trained = self._match_records(*latest).is_copy
        is_train = self._subsample(self._is_train, was_trained)
        # Against the whole training split, so that `max_train_samples` does not change validation.
        is_leaked = self._is_val & self._compute_leak_mask(matches, self._is_train) & prevents_leaks
        is_val = self._is_val & ~is_leaked
        is_held_out = torch.zeros_like(is_val)
        if not is_val.any() and self._val_fraction:
            recorded = provenance.validation if is_same_run else None
            is_held_out = self._compute_holdout_mask(matches, recorded, prevents_leaks)
            is_train = self._subsample(self._is_train & ~is_held_out, was_trained)
            # A recorded sample leaks if it now shares a group with a training sample.
            if recorded is not None and prevents_leaks:
                is_leaked |= is_held_out & self._compute_leak_mask(matches, is_train)
            is_val = is_held_out & ~is_leaked

        val = replace(self._dataset.subset(is_val), groups=self._get_groups(is_val, prevents_leaks))
        splits = replace(self._source, train=self._dataset.subset(is_train), val=val or None)
        run_provenance = Provenance(
            training=(self._record_samples(is_train),),
            validation=self._record_samples(is_held_out) if is_held_out.any() else None,
            source_count=int(self._is_train.sum()),
        )
        train_groups = self._get_groups(is_train, prevents_leaks)
        held_out = self._dataset.subset(is_held_out) or None
        return SplitSelection(splits, train_groups, held_out, int(is_leaked.sum()), run_provenance)

    def count_recorded_samples(self, record: SampleRecord) -> int:
        return int(self._match_records(record).is_copy.sum())

    def _compute_holdout_mask(
        self, matches: RecordMatches, recorded: SampleRecord | None, prevents_leaks: bool
    ) -> Tensor:
        """Hold out the ``recorded`` samples with any new members of their groups, or else draw."""
        is_seen = matches.is_exact
        if prevents_leaks:
            is_seen = matches.compute_seen_mask(self._dataset, self._duplicate_groups)
        is_seen = is_seen[self._is_train]
        groups = self._get_groups(self._is_train, prevents_leaks)
        candidates = replace(self._dataset.subset(self._is_train), groups=groups)
        if recorded is None:
            is_selected = self._draw_unseen_holdout(candidates, is_seen)
        else:
            found = self._match_records(recorded)
            is_selected = (found.is_exact | (found.is_copy & ~matches.is_exact))[self._is_train]
            if groups is not None:
                is_selected |= torch.isin(groups, groups[is_selected]) & ~is_seen
        return torch.zeros_like(self._is_train).masked_scatter(self._is_train, is_selected)

    def _draw_unseen_holdout(self, candidates: LabeledDataset, is_seen: Tensor) -> Tensor:
        """Return a mask of the seeded draw, or of up to as many unseen groups in each stratum."""
        rows = torch.arange(len(candidates))
        _, drawn = replace(candidates, indices=rows).split_holdout(self._val_fraction, self._seed)
        if not is_seen[drawn.indices].any():
            return torch.isin(rows, drawn.indices)
        group_ids, strata = compute_group_ids_and_strata(candidates.strata, candidates.groups)
        strata = strata - strata.min()
        quotas = strata[group_ids[drawn.indices].unique()].bincount(minlength=int(strata.max()) + 1)
        order = make_stratified_permutation(strata, self._seed)
        unseen = order[~torch.isin(order, group_ids[is_seen])]
        index_in_stratum, _ = compute_indices_within_class(strata[unseen])
        selected = unseen[index_in_stratum < quotas[strata[unseen]]]
        if len(selected) == 0:
            rank_zero_warn(
                "There is no validation split, because the model was already trained on all of "
                f"these {candidates.modality.plural_noun}, or on their copies or groups. Add new "
                "ones, or pass --group-column '' if equal group IDs are a coincidence."
            )
        return torch.isin(group_ids, selected)

    def _subsample(self, mask: Tensor, is_preferred: Tensor) -> Tensor:
        """Keep ``max_train_samples`` of ``mask``, first those in ``is_preferred``."""
        if self._max_train_samples is None:
            return mask
        is_sampled = torch.zeros_like(mask)
        for pool in (mask & is_preferred, mask & ~is_preferred):
            size = self._max_train_samples - int(is_sampled.sum())
            if size and pool.any():
                strata = self._dataset.subset(pool).strata
                rows = sample_stratified_indices(strata, size, self._seed)
                is_sampled[pool.nonzero()[rows, 0]] = True
        return is_sampled

    def _compute_distinct_mask(self, report: DecodingReport, indices: range) -> Tensor:
        """Deduplicate within ``indices`` only: a duplicate across splits counts as a leak."""
        digests = {i: digest for i, digest in report.digests.items() if i in indices}
        mask = torch.zeros(len(self._dataset), dtype=torch.bool)
        if indices:
            report = replace(report, digests=digests)
            mask[report.list_deduplicated_indices(self._dataset)] = True
        return mask

    def _compute_leak_mask(self, matches: RecordMatches, is_train: Tensor) -> Tensor:
        return matches.compute_leak_mask(self._dataset, self._duplicate_groups, is_train)

    def _get_groups(self, mask: Tensor, prevents_leaks: bool) -> Tensor | None:
        subset = self._dataset.subset(mask)
        if not (prevents_leaks and subset):
            return subset.groups
        return merge_user_and_duplicate_groups(subset, self._duplicate_groups[mask])

    def _match_records(self, *records: SampleRecord) -> RecordMatches:
        return match_samples_to_records(self._dataset, self._fingerprints, records)

    def _record_samples(self, mask: Tensor) -> SampleRecord:
        indices = mask.nonzero()[:, 0].tolist()
        return SampleRecord.from_samples(self._dataset, self._fingerprints, indices)


def split_off_leaked_samples(
    test: LabeledDataset, train: LabeledDataset, provenance: Provenance
) -> tuple[LabeledDataset, LabeledDataset]:
    """Return the distinct test samples that do not leak, and those that do."""
    report = _decode_samples_and_warn_unreadable(test)
    _, is_leaked = find_evaluation_leaks(test, report, train, provenance)
    distinct = torch.tensor(report.list_deduplicated_indices(test))
    return test.subset(distinct[~is_leaked[distinct]]), test.subset(distinct[is_leaked[distinct]])


def select_distinct_samples(dataset: LabeledDataset) -> LabeledDataset:
    report = _decode_samples_and_warn_unreadable(dataset)
    return dataset.subset(torch.tensor(report.list_deduplicated_indices(dataset)))


def _decode_samples_and_warn_unreadable(dataset: LabeledDataset) -> DecodingReport:
    report = decode_and_fingerprint_samples(dataset)
    for name, reason in report.get_decode_errors_by_name(dataset).items():
        rank_zero_warn(f"Skipping {name}: {reason}")
    return report
