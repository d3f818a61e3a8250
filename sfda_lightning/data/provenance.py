"""The samples that a model's weights were trained on, in every run that led to them."""

from __future__ import annotations

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from sfda_lightning.data.fingerprints import Fingerprints, encode_sketches
from sfda_lightning.data.labeled_dataset import LabeledDataset
from sfda_lightning.data.modality import Modality
from sfda_lightning.data.names import strip_case_and_punctuation
from sfda_lightning.runtime.hashing import hash_values


@dataclass(frozen=True)
class SampleRecord:
    """Identifies a set of samples by their content. All fields are JSON values.

    Attributes:
        digests: Each sample's digest.
        modality: The result of ``serialize_modality``. The digests depend on its settings.
        sketches: Each sample's sketch, from ``encode_sketches``, or "" if there are none.
        labels: Each sample's result of ``serialize_labels``, or empty if they are unknown.
        classes: The names of the classes, labels or regression targets.
        groups: The hashed group IDs, by the column's normalized name.
    """

    digests: tuple[str, ...] = field(repr=False)
    modality: dict[str, Any]
    sketches: str = field(default="", repr=False)
    labels: tuple[str, ...] = field(default=(), repr=False)
    classes: tuple[str, ...] = ()
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict, repr=False)

    @classmethod
    def from_samples(
        cls, dataset: LabeledDataset, fingerprints: Fingerprints, indices: Iterable[int]
    ) -> SampleRecord:
        """Record the samples at ``indices``, with their labels if ``dataset`` has classes."""
        indices = sorted(indices, key=fingerprints.digests.__getitem__)
        labels = serialize_labels(dataset) if dataset.classes else None
        sample_groups = hash_group_names(dataset)
        groups = defaultdict(set)
        for index in indices:
            for column, group in sample_groups[index].items():
                groups[column].add(group)
        return cls(
            digests=tuple(fingerprints.digests[index] for index in indices),
            modality=serialize_modality(dataset.modality),
            sketches=encode_sketches(fingerprints.sketches[indices]),
            labels=tuple(labels[index] for index in indices) if labels else (),
            classes=tuple(map(str, dataset.classes)),
            groups={column: tuple(sorted(ids)) for column, ids in groups.items()},
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> SampleRecord:
        groups = {column: tuple(ids) for column, ids in stored.get("groups", {}).items()}
        sequences = {key: tuple(stored.get(key, ())) for key in ("digests", "labels", "classes")}
        sketches = stored.get("sketches", "")
        return cls(modality=stored["modality"], sketches=sketches, groups=groups, **sequences)


@dataclass(frozen=True)
class Provenance:
    """The default describes published weights, which have not been fine-tuned.

    Attributes:
        training: The training samples of each run, the latest last.
        is_complete: False if some run's training samples are unknown.
        validation: The samples that the latest run held out from its training split.
        source_count: The number of distinct samples in that split before any were held out.
    """

    training: tuple[SampleRecord, ...] = ()
    is_complete: bool = True
    validation: SampleRecord | None = None
    source_count: int = 0

    @property
    def lists_all_training_samples(self) -> bool:
        return self.is_complete and bool(self.training)

    @property
    def has_digest_only_run(self) -> bool:
        """Whether only exact copies of some run's samples are recognized, as with an export."""
        return any(not (record.sketches or record.groups) for record in self.training)

    def extend(self, later: Provenance) -> Provenance:
        """Return the provenance after the further training that ``later`` describes."""
        earlier = [record for record in self.training if record not in later.training]
        is_complete = self.is_complete and later.is_complete
        return replace(later, training=(*earlier, *later.training), is_complete=is_complete)

    def redact_private_fields(self) -> Provenance:
        """Keep only the training digests, for files that may be published.

        Labels are private, sketches are lossy images, and hashed group IDs can be enumerated.
        """
        training = (SampleRecord(record.digests, record.modality) for record in self.training)
        return Provenance(tuple(training), self.is_complete)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "training": [dict(vars(record)) for record in self.training],
            "validation": self.validation and dict(vars(self.validation)),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Provenance:
        training = tuple(map(SampleRecord.from_dict, stored["training"]))
        validation = stored["validation"] and SampleRecord.from_dict(stored["validation"])
        return cls(training, stored["is_complete"], validation, stored["source_count"])


def serialize_modality(modality: Modality) -> dict[str, Any]:
    """Return the arguments of ``create_modality``."""
    return {"name": modality.name, **modality.get_decoding_settings()}


def serialize_labels(dataset: LabeledDataset) -> list[str]:
    """Return each sample's class names, or its regression targets, as a JSON list."""
    if dataset.task == "classification":
        labels = [json.dumps([name]) for name in dataset.classes]
        return [labels[target] for target in dataset.targets.tolist()]
    if dataset.task == "regression":
        return list(map(json.dumps, dataset.targets.double().tolist()))
    names = ([dataset.classes[i] for i in row.nonzero()[:, 0].tolist()] for row in dataset.targets)
    return [sys.intern(json.dumps(sorted(row))) for row in names]


def hash_group_names(dataset: LabeledDataset) -> list[dict[str, str]]:
    """Return each sample's hashed group IDs by column. `PatientID` and `patient` are one column."""
    return [
        {_normalize_column_name(column): hash_values(name) for column, name in names.items()}
        for names in dataset.list_group_names()
    ]


def _normalize_column_name(column: str) -> str:
    return re.sub(r"(?<=...)u?id$", "", strip_case_and_punctuation(column))
