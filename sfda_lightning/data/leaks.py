"""Find the samples that leak from a model's training data, for triage, fit and test alike."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfda_lightning.data.decoding import DecodingReport, decode_and_fingerprint_samples
from sfda_lightning.data.duplicates import (
    compute_label_tolerance,
    compute_leak_mask,
    find_duplicate_groups,
)
from sfda_lightning.data.fingerprints import Fingerprints, find_matching_sketches
from sfda_lightning.data.group_names import get_group_unit
from sfda_lightning.data.labeled_dataset import LabeledDataset
from sfda_lightning.data.modality import create_modality
from sfda_lightning.data.provenance import (
    Provenance,
    SampleRecord,
    hash_group_names,
    serialize_labels,
)
from sfda_lightning.runtime.hashing import hash_values


@dataclass(frozen=True)
class RecordMatches:
    """Masks of the samples that match some ``SampleRecord``.

    Attributes:
        is_exact: The sample has a recorded digest.
        is_copy: It has a recorded digest or sketch.
        has_same_label: It is a copy, and the recorded label does not contradict its label.
        shares_group: It has a recorded group ID.
    """

    is_exact: Tensor
    is_copy: Tensor
    has_same_label: Tensor
    shares_group: Tensor

    def compute_seen_mask(self, dataset: LabeledDataset, duplicate_groups: Tensor) -> Tensor:
        """Return the samples that are linked to a recorded one, whatever their labels."""
        return _compute_linked_mask(dataset, duplicate_groups, self.is_copy) | self.shares_group

    def compute_leak_mask(
        self, dataset: LabeledDataset, duplicate_groups: Tensor, is_training: Tensor
    ) -> Tensor:
        """Return the samples that leak from a recorded one, or from one in ``is_training``.

        A sample leaks if it shares a group, or is a duplicate with the same label.
        """
        is_source = self.has_same_label | is_training
        return (
            self.shares_group | is_source | compute_leak_mask(dataset, duplicate_groups, is_source)
        )


def match_samples_to_records(
    dataset: LabeledDataset, fingerprints: Fingerprints, records: Iterable[SampleRecord]
) -> RecordMatches:
    """Compare the samples that have ``fingerprints``, and the groups of all samples."""
    matches = RecordMatches(*torch.zeros(4, len(dataset), dtype=torch.bool))
    for record in records:
        comparable = _fingerprint_as_recorded(dataset, fingerprints, record)
        rows_by_digest = defaultdict(list)
        for row, digest in enumerate(record.digests):
            rows_by_digest[digest].append(row)
        digests = comparable.digests
        rows = {i: rows_by_digest[digests[i]] for i in digests if digests[i] in rows_by_digest}
        matches.is_exact[list(rows)] = True
        others = [index for index in digests if index not in rows] if record.sketches else []
        sketch_rows = find_matching_sketches(comparable.sketches[others], record.sketches).tolist()
        rows |= {index: [row] for index, row in zip(others, sketch_rows, strict=True) if row >= 0}
        matches.is_copy[list(rows)] = True
        matches.has_same_label[_select_indices_with_same_label(dataset, record, rows)] = True
        matches.shares_group[_select_indices_in_recorded_groups(dataset, record)] = True
    return matches


def find_evaluation_leaks(
    split: LabeledDataset,
    report: DecodingReport,
    train_split: LabeledDataset | None,
    provenance: Provenance,
) -> tuple[Tensor, Tensor]:
    """Return masks of ``split``: the training samples, and all samples that leak, those included.

    The samples of ``train_split`` count as training samples if ``provenance`` lists them, or if it
    does not list every training sample.
    """
    count = len(split)
    dataset = split.concatenate(train_split) if train_split else split
    is_evaluated = torch.arange(len(dataset)) < count
    is_training = ~is_evaluated & (not provenance.lists_all_training_samples)
    train_indices = range(count, len(dataset))
    if not provenance.lists_all_training_samples:
        train_report = decode_and_fingerprint_samples(dataset, train_indices)
    else:  # the records find the exact duplicates, so only signatures are needed
        indices = train_indices if dataset.groups_near_duplicates else ()
        train_report = decode_and_fingerprint_samples(dataset, indices, "signature")

    fingerprints = Fingerprints.from_report(dataset, report)
    matches = match_samples_to_records(dataset, fingerprints, provenance.training)
    duplicate_groups = torch.arange(len(dataset))
    if train_split or matches.is_copy.any():
        train_report.digests.update(report.digests)
        train_report.signatures.update(report.signatures)
        duplicate_groups = find_duplicate_groups(dataset, train_report)
    # An exact digest needs a full decode, so only the samples linked to evaluated ones get one.
    is_linked = _compute_linked_mask(dataset, duplicate_groups, is_evaluated) & ~is_evaluated
    if provenance.lists_all_training_samples and is_linked.any():
        linked_report = decode_and_fingerprint_samples(dataset, is_linked.nonzero()[:, 0].tolist())
        linked = Fingerprints.from_report(dataset, linked_report)
        fingerprints = Fingerprints.merge([fingerprints, linked])
        matches = match_samples_to_records(dataset, fingerprints, provenance.training)
        if not all(record.labels for record in provenance.training):
            # A copy in `train_split` has the label that the record lacks, so that copy decides.
            linked_digests = set(linked.digests.values())
            copies = [index for index, digest in report.digests.items() if digest in linked_digests]
            matches.has_same_label[copies] = False
    is_leaked = matches.compute_leak_mask(dataset, duplicate_groups, is_training)
    return (matches.is_exact & is_leaked)[:count], is_leaked[:count]


def _compute_linked_mask(dataset: LabeledDataset, duplicate_groups: Tensor, mask: Tensor) -> Tensor:
    is_linked = torch.isin(duplicate_groups, duplicate_groups[mask])
    if dataset.groups is not None:
        is_linked |= torch.isin(dataset.groups, dataset.groups[mask])
    return is_linked


def _fingerprint_as_recorded(
    dataset: LabeledDataset, fingerprints: Fingerprints, record: SampleRecord
) -> Fingerprints:
    """Return ``fingerprints``, or new ones if ``record`` was made with other decoding settings."""
    recorded = create_modality(**record.modality)
    modality = dataset.modality.match_training_decoding(recorded, dataset.has_files)
    if modality.get_cache_key() == dataset.modality.get_cache_key():
        return fingerprints
    dataset = replace(dataset, modality=modality)
    report = decode_and_fingerprint_samples(dataset, fingerprints.digests)
    return Fingerprints.from_report(dataset, report)


def _select_indices_with_same_label(
    dataset: LabeledDataset, record: SampleRecord, rows_by_index: dict[int, list[int]]
) -> list[int]:
    """Labels that cannot be compared, as after a class is renamed, count as the same."""
    if not record.labels or not rows_by_index:
        return list(rows_by_index)
    labels = serialize_labels(dataset)
    tolerance = compute_label_tolerance(dataset)
    recorded_classes = set(record.classes)

    def is_same_label(label: str, recorded_label: str) -> bool:
        if label == recorded_label:
            return True
        values, recorded_values = json.loads(label), json.loads(recorded_label)
        if dataset.task != "regression":
            return not recorded_classes.issuperset(values)
        if list(map(type, values)) != list(map(type, recorded_values)):
            return True
        differences = torch.tensor([values, recorded_values], dtype=torch.float64).diff(dim=0)
        return bool((differences.abs() <= tolerance).all())

    return [
        index
        for index, rows in rows_by_index.items()
        if any(is_same_label(labels[index], record.labels[row]) for row in rows)
    ]


def _select_indices_in_recorded_groups(dataset: LabeledDataset, record: SampleRecord) -> list[int]:
    """Compare the columns of equal name, or else, if the data has a recorded class, all columns."""
    if not record.groups:
        return []
    sample_groups = hash_group_names(dataset)
    columns = {column for groups in sample_groups for column in groups}
    recorded = {column: set(ids) for column, ids in record.groups.items()}
    if columns.isdisjoint(recorded) and not set(dataset.classes).isdisjoint(record.classes):
        names = {name for row in dataset.list_group_names() for name in row.values()}
        numbers = set(map(hash_values, filter(str.isdecimal, names)))
        recorded = {column: _collect_comparable_ids(column, record, numbers) for column in columns}
    return [
        index
        for index, groups in enumerate(sample_groups)
        if any(group in recorded.get(column, ()) for column, group in groups.items())
    ]


def _collect_comparable_ids(column: str, record: SampleRecord, numbers: set[str]) -> set[str]:
    """``numbers`` compare only within one unit: patient 7 is subject 7, but is not slide 7."""
    comparable: set[str] = set()
    for recorded_column, ids in record.groups.items():
        has_same_unit = get_group_unit(recorded_column) == get_group_unit(column)
        comparable |= set(ids) if has_same_unit else set(ids) - numbers
    return comparable
