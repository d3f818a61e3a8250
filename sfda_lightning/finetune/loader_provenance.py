"""Record the training samples of a user's own loader, from the files that its dataset lists."""

from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import CombinedLoader

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.decoding import decode_and_fingerprint_samples
from sfda_lightning.data.fingerprints import Fingerprints
from sfda_lightning.data.modality import Modality
from sfda_lightning.data.provenance import Provenance, SampleRecord
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.datasets import get_sample_file_paths
from sfda_lightning.runtime.isolation import use_evaluation_context
from sfda_lightning.runtime.loaders import DataSource, get_training_loader_source


def record_training_loader(module: LightningModule, modality: Modality) -> Provenance:
    """Return the provenance of this run. All processes call this together."""
    collectives = Collectives.from_world_size(module.trainer.world_size)
    source = get_training_loader_source(module.trainer)
    row_count = len(source.dataset) if source.is_map_style_loader else 0
    files = get_sample_file_paths(source.dataset, range(row_count)) if row_count else []
    if not all(collectives.all_gather_object(any(files))):
        return Provenance(is_complete=False)
    with use_evaluation_context(module):
        sampled_files = _gather_sampled_files(source, files, collectives)
    paths = sorted(Path(path) for path in sampled_files if path is not None)
    indices = torch.arange(len(paths))
    dataset = LabeledDataset(paths, indices, torch.zeros_like(indices), (), modality=modality)

    def fingerprint_shard() -> Fingerprints:
        shard = range(collectives.rank, len(paths), collectives.world_size)
        return Fingerprints.from_report(dataset, decode_and_fingerprint_samples(dataset, shard))

    local_shard = collectives.run_and_sync_errors_across_ranks(fingerprint_shard)
    fingerprints = Fingerprints.merge(collectives.all_gather_object(local_shard))
    if not fingerprints.digests:
        return Provenance(is_complete=False)
    record = SampleRecord.from_samples(dataset, fingerprints, fingerprints.digests)
    has_one_loader = len(CombinedLoader(module.trainer.train_dataloader).flattened) == 1
    is_complete = has_one_loader and len(fingerprints.digests) == len(sampled_files)
    return Provenance((record,), is_complete)


def _gather_sampled_files(
    source: DataSource, files: list[str | None], collectives: Collectives
) -> set[str | None]:
    """Return the files that the sampler draws, or all of them if that varies between epochs."""

    def gather_files(local_files: list[str | None]) -> set[str | None]:
        return set().union(*collectives.all_gather_object(local_files))

    first, second = (
        gather_files([files[index] for batch in batches for index in batch])
        for batches in source.list_batch_indices_per_epoch(2)
    )
    # A copy of a sampler with its own generator repeats itself, even if it draws at random.
    sampler = source.loader.sampler
    draws_at_random = hasattr(sampler, "replacement") or source.loader.batch_size is None
    is_fixed = first == second and not draws_at_random
    return first if all(collectives.all_gather_object(is_fixed)) else gather_files(files)
