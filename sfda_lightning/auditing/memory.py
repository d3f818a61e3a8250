"""Refuse an audit that cannot fit in memory, before it decodes the samples."""

import os
from contextlib import closing, suppress
from pathlib import Path

import torch

from sfda_lightning.data import LabeledDataset
from sfda_lightning.extraction.cache import Cache
from sfda_lightning.extraction.extractor import Extractor
from sfda_lightning.extraction.progress import create_progress_bar
from sfda_lightning.extraction.request import ExtractionRequest
from sfda_lightning.runtime.collectives import Collectives

_MIN_CHECKED_SAMPLE_COUNT = 20_000  # below which loading the models twice is not worth it
_TRIAL_SAMPLE_COUNT = 8
_SCAN_BYTES_PER_SAMPLE = 23_000  # measured; the allocator keeps it after duplicates are found
_FEATURE_COPY_COUNT = 3  # at the peak, while the features are gathered and cached
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_audit_fits_in_memory(
    dataset: LabeledDataset,
    requests: list[ExtractionRequest],
    device: torch.device,
    collectives: Collectives,
) -> None:
    limit_bytes = get_memory_limit()
    if limit_bytes is None or len(dataset) < _MIN_CHECKED_SAMPLE_COUNT:
        return
    feature_bytes = _measure_feature_bytes_per_sample(dataset, requests, device, collectives)
    sample_bytes = _SCAN_BYTES_PER_SAMPLE + _FEATURE_COPY_COUNT * feature_bytes
    if len(dataset) * sample_bytes > limit_bytes:
        noun = dataset.modality.plural_noun
        alternative = ", or pass fewer or smaller `models`" if feature_bytes else ""
        raise ValueError(
            f"An audit of {len(dataset):,} {noun} needs about "
            f"{len(dataset) * sample_bytes / 1e9:,.1f} GB of memory, and the limit here is "
            f"{limit_bytes / 1e9:,.1f} GB. Audit fewer than {limit_bytes // sample_bytes:,} {noun} "
            f"at a time{alternative}."
        )


def get_memory_limit() -> int | None:
    """Return the bytes of physical memory or the container's limit, or None if neither is known."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(ValueError, OSError):  # the file says "max" if there is no limit
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def _measure_feature_bytes_per_sample(
    dataset: LabeledDataset,
    requests: list[ExtractionRequest],
    device: torch.device,
    collectives: Collectives,
) -> int:
    """Run the models on a few samples. The audit itself reports any failure."""
    subset = dataset.subset(torch.arange(0, len(dataset), len(dataset) // _TRIAL_SAMPLE_COUNT))
    extractor = Extractor(subset, Cache(None, collectives), device, create_progress_bar(False))
    stages: list[torch.Tensor] = []
    with closing(extractor), suppress(ValueError):  # none of the subset is readable
        extractor.run_per_model_and_record_failures(
            extractor.load_models_and_decode_samples(requests, seed=0),
            lambda request: stages.extend(extractor.extract_model_outputs(request).stages),
        )
    return sum(stage[0].nbytes for stage in stages)
