"""Name each run's directory by a hash of its inputs, so that only an identical run is reused."""

import re
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sfda_lightning.backbones import ModelOptions, load_backbone
from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.decoding import compute_file_digest
from sfda_lightning.data.provenance import serialize_modality
from sfda_lightning.extraction.cache import CODE_DIGEST, compute_model_fingerprint
from sfda_lightning.finetune import ImageDataModule
from sfda_lightning.runtime.hashing import hash_values

_MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class SharedSettings:
    """What every fine-tune of a comparison has in common."""

    data: ImageDataModule
    model_options: ModelOptions
    max_epochs: int | None
    device_type: str
    wandb_project: str | None

    @cached_property
    def key(self) -> str:
        """A hash of the settings, and of the training and validation samples in their order."""
        data = self.data
        values = [self.model_options, self.max_epochs, self.device_type, data.batch_size]
        datasets = filter(None, [data.splits.train, data.splits.val])
        return hash_values(*values, data.selection.train_groups, *map(_hash_dataset, datasets))

    @property
    def wandb_group(self) -> str | None:
        return self.wandb_project and f"compare-{self.key[:8]}"


def resolve_model_directory(model: str, settings: SharedSettings, parent: Path) -> Path:
    """Return the directory of a model's runs. Raise if it cannot use the shared split."""
    backbone = load_backbone(model, **vars(settings.model_options))
    data = copy(settings.data)
    data.select_samples(backbone.provenance, is_same_run=False)
    shared, own = settings.data.splits.val, data.splits.val
    if not (own and shared and own.indices.equal(shared.indices)):
        raise ValueError(
            "It was already trained on some of the validation images, so it cannot be compared "
            "on them. Use `sfda fit`, which holds out others."
        )
    fingerprint = compute_model_fingerprint(backbone, is_loaded_by_name=True)
    key = hash_values(CODE_DIGEST, settings.key, model, fingerprint)
    name = re.sub(r"[^\w.]+", "-", model)[-_MAX_NAME_LENGTH:].strip("-.")
    return parent / f"{name}-{key[:12]}"


def _hash_dataset(dataset: LabeledDataset) -> str:
    if dataset.paths:
        digests = list(map(compute_file_digest, dataset.paths))
    else:
        samples = map(dataset.decode_sample, range(len(dataset)))
        digests = list(map(dataset.modality.compute_digest, samples))
    labels = dataset.task, dataset.classes, dataset.targets, dataset.groups
    return hash_values(digests, serialize_modality(dataset.modality), *labels)
