"""Content hashes, for cache keys."""

import hashlib
from typing import Any

import torch
from torch import Tensor


def hash_values(*values: Any) -> str:
    """Hash tensors by their bytes, and anything else by its ``repr``."""
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            hasher.update(f"{value.dtype}{value.shape}".encode())
            flat = value.detach().cpu().contiguous().flatten()
            hasher.update(flat.view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(value).encode(errors="backslashreplace") + b"\0")
    return hasher.hexdigest()[:32]
