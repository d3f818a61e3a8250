"""Replace an export's files, and no others. An export that is killed leaves a usable directory."""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sfda_lightning.outputs import annotate_disk_full_error
from sfda_lightning.records.fine_tuner import EXPORT_MANIFEST_NAME

_MANIFEST_KEYS = {"version", "files", "task", "labels"}
_STAGING_PATTERN = re.compile(r"\.sfda-export-[0-9a-f]{32}")


def list_replaceable_files(directory: Path) -> list[Path]:
    """Return an earlier export's files. Raise if one is edited, or if there are only others."""
    if not directory.exists():
        return []
    manifest = _read_manifest(directory)
    if manifest is None:
        entries = sorted(directory.iterdir()) if directory.is_dir() else [directory]
        if others := [path for path in entries if not _STAGING_PATTERN.fullmatch(path.name)]:
            raise FileExistsError(
                f"Cannot export to {directory}: {others[0]} is not part of an export. Pass a new "
                "or empty directory."
            )
        return []
    files = [path for path in directory.iterdir() if path.name in manifest["files"]]
    stored_checksums = manifest.pop("sha256", {})
    for name, checksum in _compute_checksums(files, manifest).items():
        if stored_checksums.get(name, checksum) != checksum:
            raise FileExistsError(
                f"{directory / name} has changed since it was exported. Pass another directory, "
                "or delete this one."
            )
    return files


@contextmanager
def open_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary subdirectory, and delete those that killed exports have left."""
    staging = directory / f".sfda-export-{uuid.uuid4().hex}"
    with annotate_disk_full_error(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for path in list(directory.iterdir()):
            if _STAGING_PATTERN.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        except SafetensorError as error:
            raise OSError(
                f"Could not write the weights to {directory} ({error}). Free some space, or use "
                "another directory."
            ) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def move_files_into_directory(
    staging: Path, directory: Path, manifest: dict[str, Any]
) -> list[Path]:
    """Write the manifest, replace the earlier export, and return the new files' paths."""
    files = sorted(staging.iterdir())
    previous_files = list_replaceable_files(directory)
    for path in (directory / file.name for file in files):
        if path.exists() and path not in previous_files:
            raise FileExistsError(f"The export would replace {path}. Move it.")
    manifest = manifest | {"files": [file.name for file in files]}
    manifest["sha256"] = _compute_checksums(files, manifest)
    manifest_path = staging / EXPORT_MANIFEST_NAME
    manifest_path.write_text(json.dumps(manifest, indent=2))
    for file in files:
        with suppress(OSError):  # some file systems have no modes
            shutil.copymode(manifest_path, file)  # safetensors ignores the umask
    # In this order, every file matches the manifest beside it, wherever the process is killed.
    for path in previous_files:
        path.unlink()
    return [file.replace(directory / file.name) for file in [manifest_path, *files]]


def _read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return None if the file is missing, or is another file with the manifest's name."""
    try:
        manifest = json.loads((directory / EXPORT_MANIFEST_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.keys() >= _MANIFEST_KEYS else None


def _compute_checksums(files: list[Path], manifest: dict[str, Any]) -> dict[str, str]:
    """Return the SHA-256 of each file, and of ``manifest``, which must not hold them yet."""
    checksums = {EXPORT_MANIFEST_NAME: hashlib.sha256(json.dumps(manifest).encode()).hexdigest()}
    for path in files:
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums
