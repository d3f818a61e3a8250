"""Transformed samples in a temporary file, so that each is decoded once for all models."""

import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.modality import Preprocessor, UnreadableSampleError

_MAX_SCRATCH_BYTES = 8 * 10**9  # triage's 5,000 images at 224 px, for ten preprocessors
_MAX_FREE_SPACE_FRACTION = 0.5


class ScratchSpace:
    """The bytes that one process's stores may write to ``directory``, or else to the system's."""

    def __init__(self, directory: Path | None, process_count: int) -> None:
        self.directory = directory or Path(tempfile.gettempdir())
        free_bytes = shutil.disk_usage(self.directory).free
        total_bytes = min(_MAX_SCRATCH_BYTES, _MAX_FREE_SPACE_FRACTION * free_bytes)
        self._remaining_bytes = total_bytes / process_count
        self._lock = threading.Lock()

    def reserve_bytes(self, byte_count: int) -> bool:
        """Return whether ``byte_count`` more bytes may be written, and if so count them."""
        with self._lock:
            if byte_count > self._remaining_bytes:
                return False
            self._remaining_bytes -= byte_count
            return True


class _Location(NamedTuple):
    offset: int | None  # None if the sample is not in the file
    shape: torch.Size
    dtype: torch.dtype


class SampleStore:
    """One preprocessor's outputs. The file has no name, so a killed run leaves nothing behind.

    Samples that do not fit in ``space``, or on the disk, are decoded again whenever they are read.

    Attributes:
        is_thread_safe: Whether ``read_samples`` may run on other threads than the caller's.
    """

    def __init__(
        self, dataset: LabeledDataset, preprocessor: Preprocessor, space: ScratchSpace
    ) -> None:
        self.preprocessor = preprocessor
        self.is_thread_safe = True
        self._dataset = dataset
        self._space = space
        self._error: Exception | None = None
        self._file: FileIO | None = None
        self._lock = threading.Lock()
        self._locations: dict[int, _Location] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._locations

    def transform_and_store_sample(self, index: int, sample: Any) -> None:
        """Transform and store a sample. An error is deferred to the models that read this store."""
        if self._error is not None or index in self:
            return
        try:
            values = self._transform_sample(sample)
            offset = self._append_to_file(values)
        except Exception as error:
            self._error = error
            return
        self._locations[index] = _Location(offset, values.shape, values.dtype)
        if offset is None:
            self.is_thread_safe = self._dataset.has_files and self.preprocessor.is_thread_safe

    def read_samples(self, indices: Sequence[int]) -> dict[int, Tensor]:
        self._raise_deferred_error()
        return {index: self._read_sample(index) for index in indices}

    def sort_indices_by_sample_size(self, indices: Sequence[int]) -> list[int]:
        """Return the indices from the largest sample down, so that batches need little padding."""
        self._raise_deferred_error()
        return sorted(indices, key=lambda index: -self._locations[index].shape.numel())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _transform_sample(self, sample: Any) -> Tensor:
        return self.preprocessor.transform_sample(sample).detach().cpu().contiguous()

    def _append_to_file(self, values: Tensor) -> int | None:
        """Return the offset at which ``values`` was written, or None if there is no room."""
        if not self._space.reserve_bytes(values.nbytes):
            return None
        with self._lock, suppress(OSError):  # a quota, or another process, may fill the disk first
            if self._file is None:
                # Unbuffered, so that a failed write leaves nothing to flush before a read.
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._space.directory)  # noqa: SIM115
            offset = self._file.seek(0, 2)
            if self._file.write(_view_tensor_as_bytes(values)) == values.nbytes:
                return offset
        return None

    def _read_sample(self, index: int) -> Tensor:
        offset, shape, dtype = self._locations[index]
        if offset is None:
            return self._decode_sample_again(index)
        assert self._file is not None
        values = torch.empty(shape, dtype=dtype, device="cpu")
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(_view_tensor_as_bytes(values))
        return values

    def _decode_sample_again(self, index: int) -> Tensor:
        try:
            (sample,) = self._dataset.decode_variants(index, [self.preprocessor])
        except (UnreadableSampleError, OSError) as error:
            name = self._dataset.sample_names[index]
            raise OSError(f"{name} became unreadable during the run: {error}") from error
        return self._transform_sample(sample)

    def _raise_deferred_error(self) -> None:
        if self._error is not None:
            raise self._error


def _view_tensor_as_bytes(values: Tensor) -> memoryview:
    return values.flatten().view(torch.uint8).numpy().data
