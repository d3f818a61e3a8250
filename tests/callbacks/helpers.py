import copy
import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.functional import sfda
from tests.helpers import make_blobs

_ALL = make_blobs([100] * 3, 10, separation=2, dtype=torch.float32)
_ORDER = torch.randperm(300, generator=torch.Generator().manual_seed(0))
TRAIN = TensorDataset(*(tensor[_ORDER[:99]] for tensor in _ALL))
VAL = TensorDataset(*(tensor[_ORDER[99:]] for tensor in _ALL))  # 201 rows


class NetMixin:
    """Has no `forward`, and scales its input inside the steps."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.body = nn.Sequential(
            nn.Linear(10, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.2)
        )
        self.last = nn.Linear(16, 3)
        self.steps_seen = []

    def compute_loss(self, batch):
        return cross_entropy(self.last(self.body(2 * batch[0])), batch[1])

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.steps_seen.append(dataloader_idx)
        self.log("batch", float(batch_idx))
        self.log("val_loss", self.compute_loss(batch))

    def configure_optimizers(self):
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.SGD(trainable, 0.1)


class Net(NetMixin, LightningModule):
    pass


class PlateauNet(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "sfda/score"}


class NoisyDataset(Dataset):
    """Adds noise from the global generator and from a private one."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        inputs, label = TRAIN[index]
        inputs = inputs + 0.1 * torch.randn(10)
        return inputs + 0.1 * torch.randn(10, generator=self.generator), label


class StreamDataset(IterableDataset):
    def __init__(self, rows, endless=False):
        self.rows = rows
        self.endless = endless

    def __iter__(self):
        yield from self.rows
        while self.endless:
            yield from self.rows


class DivergenceCallback(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.body[0].weight.data.fill_(torch.nan)


def make_train_loader(dataset=TRAIN, **options):
    return DataLoader(dataset, **{"batch_size": 11, "shuffle": True} | options)


def make_val_loader(dataset=VAL, **options):
    return DataLoader(dataset, 32, **options)


def fit_module(callbacks, module=None, train=None, val=True, ckpt_path=None, **settings):
    module = Net() if module is None else module
    seed_everything(0, verbose=False)
    settings = {"max_epochs": 2, "accelerator": "cpu", "num_sanity_val_steps": 2} | settings
    trainer = create_quiet_trainer(callbacks=list(callbacks), **settings)
    val = make_val_loader() if val is True else val
    trainer.fit(module, make_train_loader() if train is None else train, val, ckpt_path=ckpt_path)
    return trainer, module


def compute_expected_score(module, dataset=VAL, layers=slice(None), tolerance=1e-4, **options):
    """Return the score that `sfda` gives without the callback, as a `pytest.approx`."""
    inputs, labels = dataset.tensors
    with torch.no_grad():
        features = copy.deepcopy(module.body).cpu().float().eval()[layers](2 * inputs)
    return pytest.approx(sfda(features, labels, **options).item(), abs=tolerance)


def read_logged_rows(csv_logger):
    return list(csv.DictReader(Path(csv_logger.log_dir, "metrics.csv").read_text().splitlines()))


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
