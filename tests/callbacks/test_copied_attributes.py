"""Objects that cannot be pickled, or that are reached by name, do not affect or abort a run."""

import itertools
import random
import sqlite3
import threading
from functools import reduce
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import wandb
from torch.utils.data import Dataset

from sfda_lightning import SFDACallback
from sfda_lightning.runtime.copying import ObjectCopier
from sfda_lightning.runtime.loaders import DataSource
from tests.callbacks.helpers import (
    TRAIN,
    Net,
    compute_expected_score,
    fit_module,
    make_train_loader,
    make_val_loader,
)
from tests.callbacks.test_stateful_steps import StatefulNet, assert_run_unchanged, increment_item

RNG = None  # a global variable, as in a training script


class AttributeMapping(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class UnpicklableObject:
    def __init__(self):
        self.counts = [0]

    def __getstate__(self):
        raise NotImplementedError


def repeat_batches(loader):
    while True:
        yield from loader


def create_seeded_loader():
    return make_train_loader(batch_size=1, generator=torch.Generator().manual_seed(0))


def read_next_label(module):
    return next(module.state)[1]


def create_wandb_config(_):
    config = wandb.sdk.wandb_config.Config()
    config.update({"scale": 1})
    return config


def create_thread_local(_):
    state = threading.local()
    state.count = 0
    return state


def double_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return 2 * tensor


STATES = {
    "loader iterator": (lambda _: iter(create_seeded_loader()), read_next_label),
    "cycle": (lambda _: itertools.cycle(create_seeded_loader()), read_next_label),
    "generator": (lambda _: repeat_batches(create_seeded_loader()), read_next_label),
    "generator expression": (lambda _: (row for row in create_seeded_loader()), read_next_label),
    "attribute mapping": (
        lambda _: AttributeMapping(count=0),
        lambda net: increment_item(net.state, "count") + net.state.count,
    ),
    "frozen dict": (lambda _: FrozenDict(scale=1), lambda net: net.state["scale"]),
    "mapping proxy": (
        lambda _: MappingProxyType({0: [0]}),
        lambda net: increment_item(net.state[0]),
    ),
    "dict view": (lambda _: {0: 1}.values(), lambda net: sum(net.state)),
    "long dict": (
        lambda _: {key: [0] for key in range(2000)},
        lambda net: increment_item(net.state.get(7)) + increment_item(dict(net.state)[8]),
    ),
    "unpicklable": (lambda _: UnpicklableObject(), lambda net: increment_item(net.state.counts)),
    "thread local": (create_thread_local, lambda net: increment_item(vars(net.state), "count")),
    "wandb config": (create_wandb_config, lambda net: float(net.state.scale)),
    "script function": (
        lambda _: torch.jit.script(double_tensor),
        lambda net: net.state(torch.ones(())),
    ),
    "deep nesting": (
        lambda _: reduce(lambda tail, _: SimpleNamespace(tail=tail), range(1000), None),
        lambda _: 0,
    ),
}


@pytest.mark.parametrize("case", STATES)
def test_attribute_that_deepcopy_mishandles(case):
    assert_run_unchanged(lambda: StatefulNet(*STATES[case]))


def test_long_dict_is_copied_on_read():
    class CountedValue:
        copy_count = 0

        def __deepcopy__(self, memo):
            CountedValue.copy_count += 1
            return CountedValue()

    original = {key: CountedValue() for key in range(2000)}
    duplicate = ObjectCopier().copy_object(original)
    assert duplicate[7] is duplicate[7] is not original[7]
    assert CountedValue.copy_count == 1


@pytest.mark.skipif(pd.__version__.startswith("2."), reason="requires copy-on-write")
def test_data_frame_is_copied_on_write():
    original = pd.DataFrame(np.zeros((4, 2)))
    duplicate = ObjectCopier().copy_object(original)
    assert np.shares_memory(duplicate.to_numpy(), original.to_numpy())
    duplicate.iloc[0, 0] = 1
    assert not original.to_numpy().any()


def test_connection_is_named_in_the_error():
    module = StatefulNet(
        lambda _: sqlite3.connect(":memory:"),
        lambda net: float(net.state.execute("select 1").fetchone()[0]),
    )
    with pytest.raises(ValueError, match=r"`Connection`, which cannot be copied.*feature_fn="):
        fit_module([SFDACallback()], module, val=None)
    module.state.close()


@pytest.mark.parametrize(
    ("create_rng", "draw_value"),
    [
        (np.random.default_rng, lambda: RNG.random()),
        (np.random.RandomState, lambda: RNG.random()),
        (random.Random, lambda: RNG.random()),
        (torch.Generator().manual_seed, lambda: torch.rand((), generator=RNG)),
    ],
    ids=["numpy", "legacy numpy", "python", "torch"],
)
def test_generator_in_global_variable(create_rng, draw_value, monkeypatch):
    class AugmentedDataset(Dataset):
        def __len__(self):
            return len(TRAIN)

        def __getitem__(self, index):
            return TRAIN[index][0] + 0.1 * draw_value(), TRAIN[index][1]

    def create_module():
        monkeypatch.setitem(globals(), "RNG", create_rng(0))
        return StatefulNet(lambda _: None, lambda _: draw_value())

    assert_run_unchanged(create_module, lambda: {"train": make_train_loader(AugmentedDataset())})


def test_sampler_state_advances_between_listed_epochs():
    class ShufflingSampler:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.rng.permutation(32))

    sampler = ShufflingSampler()
    source = DataSource(make_val_loader(sampler=sampler), 1, "validation")
    assert source.list_batch_indices_per_epoch(2) == [[list(sampler)], [list(sampler)]]


def test_replayed_rows_are_not_paired_with_the_labels():
    class ReplayNet(Net):
        recent_batches = ()

        def compute_loss(self, batch):
            self.recent_batches = (*self.recent_batches[-3:], batch)
            fields = zip(*self.recent_batches, strict=True)
            return super().compute_loss(list(map(torch.cat, fields)))

    callback = SFDACallback()
    _, module = fit_module([callback], ReplayNet())
    assert callback.history[-1]["score"] == compute_expected_score(module)


def test_global_wandb_log_is_not_called_by_traces(tmp_path):
    class DirectLoggingNet(Net):
        def validation_step(self, batch, batch_idx):
            wandb.log({"direct": batch_idx})
            super().validation_step(batch, batch_idx)

    with wandb.init(mode="offline", dir=tmp_path) as run:
        fit_module([SFDACallback()], DirectLoggingNet(), max_epochs=1, num_sanity_val_steps=0)
        assert run.step == len(make_val_loader())
