"""Read a datamodule's frozen training features through triage's cache."""

from contextlib import closing, suppress

import torch

from sfda_lightning.backbones import Backbone, ModelOptions, load_backbone
from sfda_lightning.extraction.cache import (
    Cache,
    compute_model_fingerprint,
    resolve_cache_directory,
)
from sfda_lightning.extraction.extractor import Extractor
from sfda_lightning.extraction.progress import create_progress_bar
from sfda_lightning.extraction.request import FEATURES, STAGES, ExtractionRequest
from sfda_lightning.finetune.datamodule import ImageDataModule
from sfda_lightning.finetune.probe_choices import RecipeInputs
from sfda_lightning.runtime.collectives import Collectives


def matches_named_model(backbone: Backbone, model: str, options: ModelOptions) -> bool:
    """Whether ``backbone`` has the weights, pooling and preprocessing that triage would load."""
    with suppress(OSError, ValueError):  # a checkpoint loads without its original model
        expected = compute_model_fingerprint(load_backbone(model, **vars(options)), True)
        return compute_model_fingerprint(backbone, True) == expected
    return False


def load_cached_training_features(
    data: ImageDataModule, model: str, options: ModelOptions, device: torch.device
) -> RecipeInputs:
    """Return what triage has cached, and compute and cache the rest. Collective."""
    collectives = Collectives.from_world_size(data.trainer.world_size if data.trainer else 1)
    cache = Cache(resolve_cache_directory(True), collectives)
    request = ExtractionRequest(model, model, options, (FEATURES, STAGES))
    train = data.splits.train
    is_subsampled = 2 * len(train) < len(data.source.train)
    dataset, validation = (train, None) if is_subsampled else (data.source.train, data.source.val)
    extractor = Extractor(dataset, cache, device, create_progress_bar(False), validation)
    with closing(extractor):
        if not extractor.load_models_and_decode_samples([request], seed=0):
            raise ValueError(f"Cannot extract the features: {extractor.failures[0]}")
        features = extractor.extract_model_outputs(request).features
    source_indices = extractor.index.dataset.indices[extractor.index.order].tolist()
    row_by_source = {source: row for row, source in enumerate(source_indices)}
    rows = torch.tensor([row_by_source.get(source, -1) for source in train.indices.tolist()])
    is_found = rows >= 0
    groups = data.selection.train_groups
    groups = None if groups is None else groups[is_found]
    return RecipeInputs(features[rows[is_found]], train.targets[is_found], [], groups)
