"""Test models with a fixed backbone, a configurable head and configurable steps."""

from itertools import pairwise

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.functional import sfda
from tests.callbacks.helpers import VAL, fit_module

INPUTS, LABELS = VAL.tensors
REGRESSION_TARGETS = INPUTS[:, :2] + 0.5 * INPUTS[:, 2:4]
MULTILABEL_TARGETS = (INPUTS[:, :3] > 0).float()


def make_mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class TrainOnlyModel(LightningModule):
    def __init__(self, training_fn, **factories):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*make_mlp(10, 20, 16), nn.Tanh())
        self.training_fn = training_fn
        for name, factory in factories.items():
            setattr(self, name, factory())

    def training_step(self, batch):
        return self.training_fn(self, batch)

    def configure_optimizers(self):
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return torch.optim.SGD(weights, lr=0.05)


class StepModel(TrainOnlyModel):
    def __init__(self, training_fn, validation_fn=None, **factories):
        super().__init__(training_fn, **factories)
        self.validation_fn = validation_fn or training_fn

    def validation_step(self, batch):
        self.validation_fn(self, batch)


def make_loader(*columns):
    return DataLoader(list(zip(*columns, strict=True)), batch_size=32)


def fit_with_callbacks(model, data, train_data=None, **options):
    """Train for one epoch, and return the last history point of each callback."""
    sfda_callback = SFDACallback(**options)
    reachability = ReachabilityCallback(max_samples=201)
    fit_module([sfda_callback, reachability], model, train_data or data, data, max_epochs=1)
    return sfda_callback.history[-1], reachability.history[-1]


@torch.no_grad()
def approx_backbone_score(model, labels=LABELS, **options):
    return pytest.approx(sfda(model.net(INPUTS), labels, **options).item(), abs=1e-4)


def compute_cross_entropy(model, batch):
    return cross_entropy(model.head(model.net(batch[0])), batch[1])
