"""Device arithmetic capabilities, and isolation from the user's autocast and TF32 settings."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from sfda_lightning.functional.linalg.products import uses_convolution_for_matmul
from sfda_lightning.runtime.compat import use_highest_matmul_precision

_PROBE_MATRIX_SIZE = 128  # libraries skip the tensor cores for very small products


@contextmanager
def disable_autocast_tf32_and_grad(device: torch.device) -> Iterator[torch.device]:
    """Turn off autograd, autocast and TF32, and yield the device to compute on.

    Yields the CPU if ``device`` lacks float64, as MPS does: class statistics use float64 even
    when the products use float32.
    """
    device = device if device_supports_float64(device) else torch.device("cpu")
    tf32_guard = nullcontext() if device.type == "cpu" else _TF32_GUARD
    with torch.no_grad(), torch.autocast(device.type, enabled=False), tf32_guard:
        yield device


def device_supports_float64(device: torch.device) -> bool:
    """Whether ``device`` can compute in float64."""
    try:
        torch.ones((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):  # MPS raises the first, and some Intel GPUs the second
        return False
    return True


def has_full_precision_float32_matmul(device: torch.device) -> bool:
    """Whether float32 products on ``device`` have full precision under the current settings."""
    if device.type != "cpu":
        # Run a probe, since a driver or a backend can round regardless of torch's flags.
        identity = torch.eye(_PROBE_MATRIX_SIZE, dtype=torch.float32, device=device)
        last_bit_set = torch.full_like(identity, 1 + torch.finfo(torch.float32).eps)
        return torch.equal(last_bit_set @ identity, last_bit_set)
    if not uses_convolution_for_matmul(torch.float32, device):
        return True
    onednn = torch.backends.mkldnn
    setting = getattr(getattr(onednn, "conv", None), "fp32_precision", "none")
    is_reduced = setting not in ("none", "ieee") or getattr(onednn, "allow_tf32", False)
    return bool(onednn.enabled) and not is_reduced


class _TF32Guard:
    """Reference-counted context that disables TF32, since torch's flags are process-wide."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entry_count = 0
        self.exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.entry_count:
                self.exit_stack.enter_context(use_highest_matmul_precision())
            self.entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self.lock:
            self.entry_count -= 1
            if not self.entry_count:
                self.exit_stack.close()


_TF32_GUARD = _TF32Guard()
