"""Read a model's provenance from its checkpoint, or from its export on disk or on the Hub."""

import json
import re
from pathlib import Path
from typing import Any

import timm

from sfda_lightning.backbones.checkpoint_file import read_checkpoint
from sfda_lightning.backbones.hub import download_optional_file
from sfda_lightning.data.provenance import Provenance
from sfda_lightning.records.fine_tuner import (
    EXPORT_MANIFEST_NAME,
    METADATA_KEY,
    migrate_checkpoint_metadata,
)


def read_provenance(name: str) -> Provenance:
    """Return the provenance of any name that ``load_backbone`` takes, without building a model."""
    if timm.is_model(name) and "=" not in name:
        return Provenance()
    architecture, separator, filename = name.partition("=")
    is_weights_file = separator and timm.is_model(architecture)
    path = Path(filename if is_weights_file else name.removeprefix("local-dir:")).expanduser()
    if path.is_dir():
        return _read_export_provenance(path / EXPORT_MANIFEST_NAME)
    if path.suffix == ".safetensors":
        return _read_export_provenance(path.with_name(EXPORT_MANIFEST_NAME), path.name)
    if path.is_file():
        stored = _get_stored_provenance(read_checkpoint(path))
        return Provenance() if stored is None else Provenance.from_dict(stored)
    repository = re.sub("^hf[-_]hub:", "", name)
    if repository == name and "/" not in name:
        return Provenance()
    return _read_export_provenance(download_optional_file(repository, EXPORT_MANIFEST_NAME))


def _read_export_provenance(path: Path | None, weights_name: str | None = None) -> Provenance:
    """Read the manifest at ``path``, if there is one and it lists the file ``weights_name``."""
    try:
        manifest = json.loads(path.read_bytes()) if path and path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Export the model again.") from error
    files = manifest.get("files") if isinstance(manifest, dict) else None
    if not files or (weights_name and weights_name not in files):
        return Provenance()
    stored = manifest.get("provenance")  # without it, the training samples are unknown
    return Provenance.from_dict(stored) if stored else Provenance(is_complete=False)


def _get_stored_provenance(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """A ``FineTuner``'s state dict holds its metadata too, so it may be saved alone or nested."""
    containers = [checkpoint]
    for state_dict in (checkpoint, *checkpoint.values()):
        containers += getattr(state_dict, "_metadata", {}).values()
    for container in containers:
        metadata = container.get(METADATA_KEY)
        if isinstance(metadata, dict) and "version" in metadata:
            return migrate_checkpoint_metadata(metadata)["provenance"]
    return None
