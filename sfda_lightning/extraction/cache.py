"""An on-disk cache of results, keyed by a hash of all their inputs."""

import json
import os
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sfda_lightning.backbones import Backbone
from sfda_lightning.outputs import write_atomically
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.hashing import hash_values

CacheEntry = tuple[dict[str, Any], dict[str, Tensor]]  # JSON metadata, and named tensors


def hash_python_source_files(directory: Path) -> str:
    """Hash the names and contents of the Python files under ``directory``, recursively."""
    paths = sorted(path for path in directory.rglob("*.py") if path.is_file())
    return hash_values(
        *((path.relative_to(directory).as_posix(), path.read_bytes()) for path in paths)
    )


# Covers the whole package, because a list of the relevant files could become stale.
CODE_DIGEST = hash_python_source_files(Path(__file__).parents[1])
# The code between a sample and its features, which can change within a version.
_FEATURE_PACKAGES = ("backbones", "data", "extraction", "modalities", "runtime")
_FEATURE_CODE_DIGESTS = [
    hash_python_source_files(Path(__file__).parents[1] / package) for package in _FEATURE_PACKAGES
]


def compute_model_fingerprint(backbone: Backbone, is_loaded_by_name: bool) -> str | None:
    """Hash a model's weights, config and library versions, or return None if it has no identity.

    An object that the user passes may hold any code, so only its ``cache_key`` identifies it.
    """
    identity = backbone.to_config() if is_loaded_by_name else backbone.cache_key
    if identity is None:
        return None
    weights = [*backbone.state_dict().values(), *backbone.buffers()]
    for layer in backbone.modules():
        weights += [value for value in vars(layer).values() if isinstance(value, Tensor)]
    if not all(isinstance(weight, Tensor) and not weight.is_quantized for weight in weights):
        return None  # such as the packed weights of a quantized layer, which cannot be hashed
    config = backbone.preprocessing.to_config() if backbone.has_builtin_preprocessing else None
    libraries = {type(layer).__module__.partition(".")[0] for layer in backbone.modules()}
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in sorted(libraries)]
    return hash_values(
        _FEATURE_CODE_DIGESTS, torch.__version__, versions, identity, config, *weights
    )


def get_default_cache_directory() -> Path:
    """Return ``$SFDA_CACHE_DIR``, or else the user's cache directory."""
    return Path(os.environ.get("SFDA_CACHE_DIR") or platformdirs.user_cache_dir("sfda-lightning"))


def resolve_cache_directory(option: bool | str | os.PathLike) -> Path | None:
    """Return the directory that a ``cache`` argument selects, or None if caching is disabled."""
    if option is True:
        return get_default_cache_directory()
    return Path(option) if option else None


@dataclass(frozen=True)
class Cache:
    """Stores one safetensors file per key. It is disabled if ``directory`` is None.

    Only rank 0 reads and writes entries, so that all ranks agree on hits and misses.
    """

    directory: Path | None
    collectives: Collectives

    @property
    def scratch_directory(self) -> Path | None:
        """The directory for large temporary files, if writable. The system's may be in memory."""
        if self.directory is None:
            return None
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
        is_writable = self.directory.is_dir() and os.access(self.directory, os.W_OK)
        return self.directory if is_writable else None

    def read_cache_entry(self, key: str) -> CacheEntry | None:
        """Return an entry, or None if it is missing or corrupt."""
        return self.collectives.run_on_rank_zero_and_broadcast(
            lambda: self._read_and_verify_cache_file(key)
        )

    def write_cache_entry(
        self, key: str, metadata: dict[str, Any], tensors: dict[str, Tensor] | None = None
    ) -> None:
        """Store an entry. A failed write emits a warning and does not raise."""
        if self.directory is None or self.collectives.rank != 0:
            return
        tensors = tensors or {"empty": torch.zeros(0)}  # safetensors needs at least one
        metadata_json = json.dumps(metadata)
        checksum = _compute_cache_entry_checksum(key, metadata_json, tensors)
        content = save(tensors, {"metadata": metadata_json, "checksum": checksum})
        try:
            write_atomically(self._get_cache_entry_path(key), content)
        except OSError as error:
            warnings.warn(
                f"Could not write to the cache in {self.directory}: {error}", stacklevel=2
            )

    def _read_and_verify_cache_file(self, key: str) -> CacheEntry | None:
        if self.directory is None:
            return None
        try:
            with safe_open(self._get_cache_entry_path(key), "pt") as file:
                header = file.metadata()
                names = file.keys()
                tensors = {name: file.get_tensor(name).clone() for name in names}
            is_valid = header["checksum"] == _compute_cache_entry_checksum(
                key, header["metadata"], tensors
            )
        except (OSError, SafetensorError, KeyError, TypeError):
            return None
        return (json.loads(header["metadata"]), tensors) if is_valid else None

    def _get_cache_entry_path(self, key: str) -> Path:
        assert self.directory is not None
        return self.directory / f"{hash_values(key)}.safetensors"


def _compute_cache_entry_checksum(key: str, metadata_json: str, tensors: dict[str, Tensor]) -> str:
    names = sorted(tensors)
    return hash_values(key, metadata_json, names, *(tensors[name] for name in names))
