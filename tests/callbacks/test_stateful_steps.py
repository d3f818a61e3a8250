"""Steps and datasets with side effects give the same run with and without the callbacks."""

import itertools
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import Dataset

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.runtime import copying
from tests.callbacks.helpers import (
    TRAIN,
    Net,
    assert_same_weights,
    compute_expected_score,
    fit_module,
    make_train_loader,
    make_val_loader,
    read_logged_rows,
)


class StatefulNet(Net):
    """Scales its loss by a number that depends on how often the step has run."""

    validation_step = LightningModule.validation_step

    def __init__(self, create_state, advance_state):
        super().__init__()
        self.create_state = create_state
        self.advance_state = advance_state

    def on_fit_start(self):
        self.state = self.create_state(self)

    def training_step(self, batch, batch_idx):
        count = self.advance_state(self)
        return self.compute_loss(batch) / (1 + 0.1 * float(count))


def create_closure_counter(_):
    count = 0

    def increment():
        nonlocal count
        count += 1
        return count

    return increment


def increment_item(container, key=0):
    container[key] += 1
    return container[key]


def scale_learning_rate(module):
    module.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
    return 0


def shrink_parameter(module):
    module.last.weight.data.mul_(0.99)
    return 0


def increment_under_lock(module):
    with module.state.lock:
        return increment_item(vars(module.state), "count")


STATES = {
    "hparams": (lambda net: net.hparams.update(n=0), lambda net: increment_item(net.hparams, "n")),
    "data frame": (lambda _: pd.DataFrame({0: [0]}), lambda net: increment_item(net.state)[0]),
    "tensor": (lambda _: torch.zeros(5), lambda net: increment_item(net.state)),
    "long list": (lambda _: [[0] for _ in range(2000)], lambda net: increment_item(net.state[7])),
    "iterator": (lambda _: itertools.count(), lambda net: next(net.state)),
    "bound builtin": (lambda _: np.random.default_rng(0).random, lambda net: net.state()),
    "closure": (create_closure_counter, lambda net: net.state()),
    "weak reference": (weakref.ref, lambda net: shrink_parameter(net.state())),
    "parameter": (lambda _: None, shrink_parameter),
    "parameter group": (lambda _: None, scale_learning_rate),
    "lock": (lambda _: SimpleNamespace(lock=threading.Lock(), count=0), increment_under_lock),
}


def assert_run_unchanged(create_module, create_options=dict):
    _, expected = fit_module([], create_module(), **{"val": None} | create_options())
    callbacks = [SFDACallback(), ReachabilityCallback()]
    _, actual = fit_module(callbacks, create_module(), **{"val": None} | create_options())
    assert_same_weights(actual, expected)
    assert [point["score"] > 0.4 for point in callbacks[0].history] == [True] * 3
    assert all(point["fisher_trace"] > 0 for point in callbacks[1].history)


@pytest.mark.parametrize("case", STATES)
def test_stateful_step(case):
    assert_run_unchanged(lambda: StatefulNet(*STATES[case]))


@pytest.mark.parametrize("case", ["tensor", "parameter"])
def test_write_to_shared_tensor(case, monkeypatch):
    monkeypatch.setattr(copying, "MAX_COPIED_BYTES", 0)

    def create_module():
        module = StatefulNet(*STATES[case])
        module.last.weight.requires_grad_(False)
        return module

    assert_run_unchanged(create_module)


def test_copy_reads_its_own_writes(monkeypatch):
    monkeypatch.setattr(copying, "MAX_COPIED_BYTES", 0)
    tensor, array = torch.zeros(2, 2), np.zeros(3)
    copier = copying.ObjectCopier()
    with copier.shared_memory.copy_on_write():
        tensor_copy, array_copy = copier.copy_object([tensor, array])
        assert tensor_copy.data_ptr() == tensor.data_ptr()
        row = tensor_copy[1]
        tensor_copy.data += 3
        assert row.sum() == 6
        assert torch.from_numpy(array_copy[1:]).add_(1).sum() == 2
    assert not tensor.any()
    assert not array.any()


@pytest.mark.parametrize(
    "transform",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.2),
        parametrizations.spectral_norm,
        torch.jit.script,
    ],
    ids=["pruned", "parametrized", "scripted"],
)
def test_layers_that_deepcopy_mishandles(transform):
    def create_module():
        module = Net()
        module.body[0] = transform(module.body[0])
        return module

    assert_run_unchanged(create_module)


class MutatingDataset(Dataset):
    """Adds to its stored samples in place, and closes its file when it is collected."""

    def __init__(self, convert):
        self.inputs = convert(TRAIN.tensors[0].clone())
        self.file = Path(__file__).open()  # noqa: SIM115

    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        self.file.seek(0)
        sample = self.inputs[index]
        sample += 0.01
        return sample, TRAIN[index][1]

    def __del__(self):
        self.file.close()


class ShufflingLoader:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        for rows in torch.randperm(len(TRAIN), generator=self.generator).split(11):
            yield TRAIN[rows]


@pytest.mark.parametrize("max_bytes", [0, 2**20])
def test_dataset_that_edits_its_tensor(max_bytes, monkeypatch):
    monkeypatch.setattr(copying, "MAX_COPIED_BYTES", max_bytes)
    assert_run_unchanged(Net, lambda: {"train": make_train_loader(MutatingDataset(torch.clone))})


def test_dataset_that_edits_its_array(monkeypatch):
    def create_options():
        return {"train": make_train_loader(MutatingDataset(torch.Tensor.numpy))}

    assert_run_unchanged(Net, create_options)
    monkeypatch.setattr(copying, "MAX_COPIED_BYTES", 0)
    with pytest.raises(ValueError, match="num_workers=1"):
        fit_module([SFDACallback()], val=None, **create_options())


def test_custom_loader_with_generator():
    assert_run_unchanged(Net, lambda: {"train": ShufflingLoader()})


def test_uncopyable_iterator_rejected_before_training():
    module = StatefulNet(lambda _: (index for index in range(99)), lambda net: next(net.state))
    with pytest.raises(ValueError, match=r"`generator`, which cannot be copied.*feature_fn="):
        fit_module([SFDACallback()], module, val=None)
    assert next(module.state) == 0
    callback = SFDACallback(feature_fn=lambda net, inputs: net.body(2 * inputs))
    fit_module([callback], module, val=None)
    assert callback.history[-1]["score"] == compute_expected_score(module, TRAIN)


def test_feature_function_that_closes_over_the_module():
    module = Net()
    callback = SFDACallback(feature_fn=lambda _, inputs: module.body(2 * inputs))
    fit_module([callback], module)
    assert_same_weights(module, fit_module([])[1])
    assert callback.history[-1]["score"] == compute_expected_score(module)


def test_layer_outside_the_module_is_not_run():
    class ClosureNet(Net):
        def compute_loss(self, batch):
            return Net.compute_loss(module, batch)

    module = ClosureNet()
    with pytest.raises(ValueError, match="not through `self`"):
        fit_module([SFDACallback()], module, num_sanity_val_steps=0)
    assert_same_weights(module, Net())


def test_direct_logger_calls_written_once(tmp_path):
    class DirectLoggingNet(Net):
        def validation_step(self, batch, batch_idx):
            assert isinstance(self.logger, CSVLogger)
            self.logger.log_metrics({"direct": batch_idx}, step=self.global_step)
            self.logger.experiment.log_metrics({"direct": batch_idx}, step=self.global_step)
            super().validation_step(batch, batch_idx)

    def count_rows(callbacks):
        logger = CSVLogger(tmp_path)
        fit_module(callbacks, DirectLoggingNet(), logger=logger)
        return sum(bool(row["direct"]) for row in read_logged_rows(logger))

    assert count_rows([SFDACallback(), ReachabilityCallback()]) == count_rows([]) > 0


def test_datamodule_hooks_run_on_a_copy():
    class CountingDataModule(LightningDataModule):
        def __init__(self):
            super().__init__()
            self.calls = []

        def train_dataloader(self):
            return make_train_loader()

        def val_dataloader(self):
            self.calls.append("val_dataloader")
            return make_val_loader()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.calls.append("transfer")
            return batch[0] / 2, batch[1]

    def list_calls(callbacks):
        data = CountingDataModule()
        trainer = create_quiet_trainer(
            callbacks=callbacks, max_epochs=1, accelerator="cpu", num_sanity_val_steps=0
        )
        trainer.fit(Net(), data)
        return data.calls

    callback = SFDACallback()
    assert list_calls([callback]) == list_calls([])
    halved = Net()
    halved.body.insert(0, nn.Identity())
    halved.body[0].register_forward_hook(lambda _, __, output: output / 2)
    assert callback.frozen_score == compute_expected_score(halved)
