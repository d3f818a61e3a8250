"""Cached feature extraction, for benchmarks that score the same images many times."""

from contextlib import closing

import torch
from rich.progress import Progress

from benchmarks.ground_truth import get_image_size
from sfda_lightning.backbones import ModelOptions
from sfda_lightning.data import read_data
from sfda_lightning.data.duplicates import merge_user_and_duplicate_groups
from sfda_lightning.extraction.cache import Cache, get_default_cache_directory
from sfda_lightning.extraction.extractor import Extractor
from sfda_lightning.extraction.model_list import build_extraction_requests
from sfda_lightning.extraction.request import FEATURES, STAGES
from sfda_lightning.runtime.collectives import SINGLE_PROCESS


def extract_target_features(target, models, with_test=True):
    """Return each model's result, the labels, a mask of the training images, and their groups.

    The training images come first, and every prefix of them is a stratified sample.
    """
    splits = read_data(target)
    test = splits.test if with_test else None
    cache = Cache(get_default_cache_directory(), SINGLE_PROCESS)
    extractor = Extractor(splits.train, cache, torch.device("cpu"), Progress(disable=True), test)
    with closing(extractor):
        requests = build_extraction_requests(
            models, ModelOptions(get_image_size(target)), (FEATURES, STAGES)
        )
        requests = extractor.load_models_and_decode_samples(requests, seed=0)
        if extractor.failures:
            raise RuntimeError(extractor.failures)
        results = {request.name: extractor.extract_model_outputs(request) for request in requests}
    order = torch.tensor(extractor.index.order)
    is_train = order < len(splits.train)
    train_rows = order[is_train]
    duplicate_groups = extractor.index.duplicate_groups[train_rows]
    groups = merge_user_and_duplicate_groups(splits.train.subset(train_rows), duplicate_groups)
    return results, extractor.index.dataset.targets[order], is_train, groups
