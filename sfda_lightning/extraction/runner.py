"""The one batch runner, which triage, the audit, test and predict share."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import starmap
from statistics import median_low
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sfda_lightning.backbones import Backbone
from sfda_lightning.backbones.fusion import Fusion
from sfda_lightning.data.modality import Batch
from sfda_lightning.extraction.forward import ForwardPass, Outputs
from sfda_lightning.runtime.compat import list_forward_hooks
from sfda_lightning.runtime.threads import map_with_prefetch

_CPU_ELEMENTS_PER_THREAD = 5 * 2**17  # small enough to stay in the cache
_CUDA_BATCH_ELEMENTS = 2**25
_DEFAULT_BATCH_ELEMENTS = 2**22
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 256
_MAX_WORKERS = 4  # more would wait for the GIL
_TRUSTED_LIBRARIES = ("sfda_lightning.", "timm.", "torch.nn.", "torchvision.", "transformers.")
_MAX_FUSION_ERROR = 0.01  # above the rounding of TF32, which CUDA's convolutions use
_MAX_HALF_ERROR = 0.3  # above the rounding of bfloat16, which reaches 0.2 in MobileNets


class SampleReader(Protocol):
    is_thread_safe: bool

    def read_samples(self, indices: Sequence[int]) -> dict[int, Tensor]:
        """Return the transformed samples by index, without the unreadable ones."""


@dataclass(frozen=True)
class InferenceResult:
    """The outputs of a run, with a row for each of ``indices``.

    Attributes:
        seconds_per_sample: The time of the forward pass alone, after warming up.
        dtype: The precision that every batch ran in.
    """

    indices: list[int]
    outputs: Outputs
    seconds_per_sample: float
    dtype: torch.dtype


class _BatchResult(NamedTuple):
    indices: list[int]  # of the readable samples
    outputs: Outputs
    seconds_per_sample: float
    requested_count: int = 0  # including the unreadable samples
    is_warm: bool = False  # a full batch, after its worker's first


def run_inference(
    forward: ForwardPass,
    reader: SampleReader,
    indices: Sequence[int],
    dtype: torch.dtype = torch.float32,
    advance: Callable[[int], None] = lambda count: None,
    is_dtype_checked: bool = False,
    postprocess: Callable[[Outputs], Outputs] = dict,
) -> InferenceResult:
    """Run a model on the samples at ``indices``, of which the first should be the largest.

    The batch size is halved whenever memory runs out. A half ``dtype`` falls back to float32 for
    all samples if it overflows on any or, unless ``is_dtype_checked``, if it distorts the first.
    ``advance`` receives the number of samples in each finished batch, and ``postprocess`` maps
    the outputs of each batch to those that are kept.
    """
    first_sample = next(_iterate_samples(reader, indices), None)
    if first_sample is None:
        return InferenceResult([], {}, 0.0, dtype)
    is_trusted = _has_only_trusted_library_layers(forward.backbone)
    is_parallel = is_trusted and reader.is_thread_safe and forward.device.type == "cpu"
    worker_count = _choose_worker_count(len(indices)) if is_parallel else 1
    results = []
    with _split_torch_threads_among_workers(worker_count), forward.enter_hooked_inference_mode():
        batch_size = _choose_batch_size(first_sample, len(indices), forward.device, worker_count)
        checked_dtype = torch.float32 if is_dtype_checked else dtype
        fusion, is_dtype_accurate = _verify_fusion_and_half_precision(
            forward, first_sample, is_trusted, checked_dtype
        )
        dtype = dtype if is_dtype_accurate else torch.float32
        stream = _run_inference_with_oom_retry(
            forward, reader, indices, batch_size, dtype, worker_count
        )
        with _fuse_layers(fusion, dtype), closing(stream):
            for result in stream:
                if dtype != torch.float32 and not _are_all_outputs_finite(result.outputs):
                    break
                outputs = postprocess(result.outputs) if result.indices else {}
                results.append(result._replace(outputs=outputs))
                advance(result.requested_count)
    done_count = sum(result.requested_count for result in results)
    if done_count < len(indices):  # half precision overflowed
        advance(-done_count)
        return run_inference(forward, reader, indices, advance=advance, postprocess=postprocess)
    return _merge_inference_batch_results(results, dtype, worker_count)


def concatenate_outputs(chunks: Sequence[Outputs]) -> Outputs:
    """Concatenate the outputs by name. A stage that is missing from any chunk is dropped."""
    names = [name for name in chunks[0] if all(name in chunk for chunk in chunks)]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in names}


def _merge_inference_batch_results(
    results: list[_BatchResult], dtype: torch.dtype, worker_count: int
) -> InferenceResult:
    results = [result for result in results if result.indices]
    if not results:  # the first sample became unreadable too
        return InferenceResult([], {}, 0.0, dtype)
    warm_times = [result.seconds_per_sample for result in results if result.is_warm]
    seconds = median_low(warm_times or [min(result.seconds_per_sample for result in results)])
    indices = [index for result in results for index in result.indices]
    outputs = concatenate_outputs([result.outputs for result in results])
    return InferenceResult(indices, outputs, seconds / worker_count, dtype)


def _iterate_samples(reader: SampleReader, indices: Sequence[int]) -> Iterator[Tensor]:
    for index in indices:
        yield from reader.read_samples([index]).values()


def _choose_batch_size(
    sample: Tensor, sample_count: int, device: torch.device, worker_count: int
) -> int:
    """Leave each worker at least two full batches, since its first also tunes kernels."""
    if device.type == "cpu":
        element_limit = _CPU_ELEMENTS_PER_THREAD * torch.get_num_threads()
    else:
        element_limit = _CUDA_BATCH_ELEMENTS if device.type == "cuda" else _DEFAULT_BATCH_ELEMENTS
    batch_size = max(_MIN_BATCH_SIZE, element_limit // max(1, sample.numel()))
    return min(batch_size, _MAX_BATCH_SIZE, max(1, sample_count // (2 * worker_count)))


def _choose_worker_count(sample_count: int) -> int:
    """Return how many batches to run at once, each on an equal share of torch's threads.

    That beats one batch on all threads, which synchronize after every small operation.
    """
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return 1  # only OpenMP gives each thread its own thread pool
    limit = max(1, min(_MAX_WORKERS, sample_count // (2 * _MIN_BATCH_SIZE)))
    return max(count for count in range(1, limit + 1) if torch.get_num_threads() % count == 0)


def _has_only_trusted_library_layers(backbone: Backbone) -> bool:
    """A user's layers and hooks need not be safe to fuse, or to call from several threads."""
    for layer in backbone.modules():
        if not type(layer).__module__.startswith(_TRUSTED_LIBRARIES) or "forward" in vars(layer):
            return False
        # transformers leaves hooks on a model that was once asked for its hidden states.
        hook_modules = [str(getattr(hook, "__module__", "")) for hook in list_forward_hooks(layer)]
        if not all(module.startswith("transformers.") for module in hook_modules):
            return False
    return backbone.has_builtin_preprocessing


def _verify_fusion_and_half_precision(
    forward: ForwardPass, sample: Tensor, may_fuse: bool, dtype: torch.dtype
) -> tuple[Fusion | None, bool]:
    """Return a fusion that reproduces the plain outputs of ``sample``, and if ``dtype`` does."""
    fusion = forward.backbone.create_layer_fusion() if may_fuse else None
    if fusion is None and dtype == torch.float32:
        return None, True
    collate_batch = forward.backbone.preprocessing.collate_batch
    with fusion.trace_fusable_layers(forward.layers.values()) if fusion else nullcontext():
        expected = forward(collate_batch([sample]), 1, torch.float32)

    def matches_float32_outputs(dtype: torch.dtype, tolerance: float) -> bool:
        try:
            with _fuse_layers(fusion, dtype):
                actual = forward(collate_batch([sample]), 1, dtype)
            return all(
                (actual[name] - values).float().norm() <= tolerance * values.float().norm()
                for name, values in expected.items()
            )
        except Exception:  # such as an operation without a kernel; the plain pass succeeded
            return False

    if fusion is not None and not matches_float32_outputs(torch.float32, _MAX_FUSION_ERROR):
        fusion = None
    return fusion, dtype == torch.float32 or matches_float32_outputs(dtype, _MAX_HALF_ERROR)


def _fuse_layers(fusion: Fusion | None, dtype: torch.dtype) -> AbstractContextManager[None]:
    return nullcontext() if fusion is None else fusion.fuse_layers(dtype)


def _are_all_outputs_finite(outputs: Outputs) -> bool:
    return all(values.isfinite().all() for values in outputs.values())


def _run_inference_with_oom_retry(
    forward: ForwardPass,
    reader: SampleReader,
    indices: Sequence[int],
    batch_size: int,
    dtype: torch.dtype,
    worker_count: int,
) -> Generator[_BatchResult, None, None]:
    """Yield each batch's result. If memory runs out, resume with half of ``batch_size``."""
    done_count = 0
    while done_count < len(indices):
        starts = range(done_count, len(indices), batch_size)
        batches = [indices[start : start + batch_size] for start in starts]
        try:
            with closing(
                _run_inference_batches(forward, reader, batches, dtype, worker_count)
            ) as stream:
                for batch_index, result in enumerate(stream):
                    requested_count = len(batches[batch_index])
                    is_warm = batch_index >= worker_count and len(result.indices) == batch_size
                    done_count += requested_count
                    yield result._replace(requested_count=requested_count, is_warm=is_warm)
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
            batch_size //= 2


def _run_inference_batches(
    forward: ForwardPass,
    reader: SampleReader,
    batches: list[Sequence[int]],
    dtype: torch.dtype,
    worker_count: int,
) -> Generator[_BatchResult, None, None]:
    collate_batch = forward.backbone.preprocessing.collate_batch

    def read_batch(indices: Sequence[int]) -> tuple[list[int], Batch]:
        samples = reader.read_samples(indices)
        return list(samples), collate_batch(list(samples.values())) if samples else {}

    def run_timed_forward_pass(indices: list[int], batch: Batch) -> _BatchResult:
        if not indices:
            return _BatchResult([], {}, 0.0)
        start = time.perf_counter()
        outputs = forward(batch, len(indices), dtype)
        return _BatchResult(indices, outputs, (time.perf_counter() - start) / len(indices))

    if worker_count == 1:  # on the caller's thread, while another reads the next batch
        prefetch_threads = 1 if reader.is_thread_safe else 0
        with closing(map_with_prefetch(read_batch, batches, prefetch_threads, 1)) as prefetched:
            yield from starmap(run_timed_forward_pass, prefetched)
    else:
        # A new thread takes torch's thread count when it first queries it.
        yield from map_with_prefetch(
            lambda indices: run_timed_forward_pass(*read_batch(indices)),
            batches,
            worker_count,
            4 * worker_count,
            torch.get_num_threads,
        )


@contextmanager
def _split_torch_threads_among_workers(worker_count: int) -> Iterator[None]:
    """Give this thread, and those that start meanwhile, an equal share of torch's threads."""
    if worker_count == 1:
        yield
        return
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count // worker_count)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
