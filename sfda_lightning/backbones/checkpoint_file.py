"""Read a checkpoint file without executing code from it."""

import argparse
import pickle
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from sfda_lightning.runtime import compat

_READ_ERRORS = (pickle.UnpicklingError, EOFError, OSError, RuntimeError, LookupError, ValueError)
_CORRUPT_FILE_REASON = "is corrupt, or is not a dictionary of weights"
_ZIP_MAGIC = b"PK\x03\x04"
_CHUNK_BYTES = 2**20


class _SkippedArray:
    """A placeholder for a NumPy array, such as an RNG state, since arrays can hold objects."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read tensors, builtins, NumPy scalars and paths. Reject any type that could run code."""
    if not path.is_file():
        raise FileNotFoundError(f"The checkpoint {path} does not exist.")
    verify_checkpoint_checksums(path)
    checkpoint = None
    reason = _CORRUPT_FILE_REASON
    with torch.serialization.safe_globals(_build_unpickling_allowlist()):
        try:
            if path.suffix == ".safetensors":
                return load_file(path)
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except (*_READ_ERRORS, SafetensorError) as error:
            reason = _explain_checkpoint_read_error(path, error)
    if not isinstance(checkpoint, dict):
        raise ValueError(
            f"{path} {reason}. Save only the weights, with "
            "`safetensors.torch.save_file(model.state_dict(), path)`."
        )
    return checkpoint


def verify_checkpoint_checksums(path: Path) -> None:
    """Raise if a ZIP checkpoint is truncated or fails a CRC-32, which ``torch.load`` ignores."""
    with path.open("rb") as file:
        if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
            return
    try:
        with zipfile.ZipFile(path) as archive:
            # `torch.serialization.set_crc32_options(False)` writes zeros.
            for entry in (entry for entry in archive.infolist() if entry.CRC):
                with archive.open(entry) as content:
                    while content.read(_CHUNK_BYTES):
                        pass
    except (zipfile.BadZipFile, zlib.error, *_READ_ERRORS) as error:
        raise ValueError(
            f"{path} is corrupt or truncated ({error}). Copy it again, or use another checkpoint."
        ) from error


def _explain_checkpoint_read_error(path: Path, error: Exception) -> str:
    with suppress(*_READ_ERRORS):
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if unsafe_globals:
            examples = ", ".join(sorted(unsafe_globals)[:3])
            return f"contains Python objects that could run code when loaded ({examples})"
    # That scan misses types that pickle does not name, such as NumPy dtypes, and non-zip files.
    if match := re.search(r"(?:but got <class '|GLOBAL )([\w.]+)", str(error)):
        return f"contains a type that `torch.load(weights_only=True)` rejects ({match[1]})"
    if f"Unsupported operand {pickle.FRAME[0]}" in str(error):
        return "was saved with `pickle_protocol` >= 4, which `weights_only=True` does not support"
    return _CORRUPT_FILE_REASON


def _build_unpickling_allowlist() -> list[Any]:
    """Return (type, pickled name) pairs for the metadata that training scripts commonly save."""
    scalar_constructor = np.float64().__reduce__()[0]
    allowed: dict[str, Any] = {"numpy.ndarray": _SkippedArray}
    allowed |= dict.fromkeys(compat.PICKLED_NUMPY_SCALARS, scalar_constructor)
    allowed |= dict.fromkeys(compat.PICKLED_NUMPY_ARRAYS, _SkippedArray)
    for module in compat.PICKLED_PATH_MODULES:
        for path_class in (PurePosixPath, PureWindowsPath):  # pure paths load on any platform
            class_names = path_class.__name__, path_class.__name__.removeprefix("Pure")
            allowed |= {f"{module}.{name}": path_class for name in class_names}
    dtype_classes = {type(np.dtype(code)) for code in "?SU" + np.typecodes["AllInteger"] + "efdg"}
    for cls in (argparse.Namespace, bytes, np.dtype, *dtype_classes):
        allowed[_get_pickled_name(cls)] = cls
    # Do not override the globals that the application has registered.
    registered_names = set(map(_get_pickled_name, torch.serialization.get_safe_globals()))
    return [(value, name) for name, value in allowed.items() if name not in registered_names]


def _get_pickled_name(safe_global: Any) -> str:
    """Return the qualified name of a type, a function, or a (type, name) pair."""
    if isinstance(safe_global, tuple):
        return safe_global[1]
    return f"{safe_global.__module__}.{safe_global.__qualname__}"
