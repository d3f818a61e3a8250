from contextlib import closing, contextmanager

import torch
from rich.progress import Progress
from torch import nn
from torch.utils.data import TensorDataset

from sfda_lightning.data import read_data
from sfda_lightning.extraction.cache import Cache, get_default_cache_directory
from sfda_lightning.extraction.extractor import Extractor
from sfda_lightning.runtime.collectives import SINGLE_PROCESS
from tests.helpers import make_blobs


class ColumnSlice(nn.Module):
    def __init__(self, start, stop):
        super().__init__()
        self.start = start
        self.stop = stop

    def forward(self, inputs):
        return inputs[:, self.start : self.stop]


def assert_same_scores(first, second):
    actual = {row.model: [row.score, row.low, row.high] for row in first}
    expected = {row.model: [row.score, row.low, row.high] for row in second}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def make_signal_and_noise(sample_count, separation=2.0):
    """Return three classes, with 8 informative columns followed by 16 noise columns."""
    signal, target = make_blobs([sample_count // 3] * 3, 8, separation, dtype=torch.float32)
    return TensorDataset(torch.cat([signal, torch.randn(len(signal), 16)], 1), target)


@contextmanager
def open_extractor(data, *requests, precision="32-true"):
    dataset = read_data(data).train
    cache = Cache(get_default_cache_directory(), SINGLE_PROCESS)
    progress = Progress(disable=True)
    extractor = Extractor(dataset, cache, torch.device("cpu"), progress, None, precision)
    with closing(extractor):
        extractor.load_models_and_decode_samples(list(requests), seed=0)
        yield extractor
