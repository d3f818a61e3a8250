"""The callbacks do not affect training."""

import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.utils.data import default_collate
from torchmetrics.classification import MulticlassAccuracy

from sfda_lightning import ReachabilityCallback, SFDACallback
from tests.callbacks.helpers import (
    TRAIN,
    Net,
    NoisyDataset,
    StreamDataset,
    assert_same_weights,
    compute_expected_score,
    fit_module,
    make_train_loader,
    make_val_loader,
)
from tests.helpers import MergeOnEvalLinear


def make_frozen_net():
    net = Net()
    net.body.requires_grad_(False).eval()
    return net


def make_lazy_net():
    net = Net()
    net.last = nn.LazyLinear(3)
    return net


def make_weight_merging_net():
    net = Net()
    net.body[0] = MergeOnEvalLinear(10, 16)
    return net


def make_generator():
    return torch.Generator().manual_seed(5)


class NoisyCollator:
    def __init__(self):
        self.generator = make_generator()

    def __call__(self, samples):
        inputs, labels = default_collate(samples)
        return inputs + 0.1 * torch.randn(inputs.shape, generator=self.generator), labels


class ManualOptimizationNet(Net):
    validation_step = LightningModule.validation_step

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = make_generator()

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.lr_schedulers().step()
        self.optimizers().zero_grad()
        noise = 0.1 * torch.randn(10, generator=self.generator)
        self.manual_backward(self.compute_loss((batch[0] + noise, batch[1])))
        self.optimizers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


CASES = {
    "collator generator": lambda: {
        "val": None,
        "train": make_train_loader(collate_fn=NoisyCollator()),
    },
    "manual optimization": lambda: {"val": None, "module": ManualOptimizationNet()},
    "dropout and BatchNorm": dict,
    "frozen backbone": lambda: {"module": make_frozen_net()},
    "lazy head": lambda: {"module": make_lazy_net(), "num_sanity_val_steps": 0},
    "weight merging": lambda: {"module": make_weight_merging_net(), "num_sanity_val_steps": 0},
    "weight merging, no validation": lambda: {"module": make_weight_merging_net(), "val": None},
    "accumulation": lambda: {"accumulate_grad_batches": 2, "val_check_interval": 3},
    "no validation, augmented": lambda: {"val": None, "train": make_train_loader(NoisyDataset())},
    "persistent workers": lambda: {
        "val": None,
        "train": make_train_loader(NoisyDataset(), num_workers=1, persistent_workers=True),
    },
    "loader generators": lambda: {
        "train": make_train_loader(generator=(shared := make_generator())),
        "val": make_val_loader(shuffle=True, generator=shared),
    },
    "late validation": lambda: {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0},
    "mixed precision": lambda: {"precision": "bf16-mixed"},
    "true half precision": lambda: {"precision": "bf16-true"},
    "infinite stream": lambda: {
        "val": None,
        "train": make_train_loader(StreamDataset(TRAIN, endless=True), shuffle=False),
        "limit_train_batches": 9,
    },
}


def draw_from_global_generators():
    return torch.rand(1).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("case", CASES)
def test_weights_bit_identical(case):
    baseline_trainer, baseline_module = fit_module([], **CASES[case]())
    expected = draw_from_global_generators()
    sfda_callback = SFDACallback()
    reachability = ReachabilityCallback()
    trainer, module = fit_module([sfda_callback, reachability], **CASES[case]())
    assert draw_from_global_generators() == expected
    assert_same_weights(module, baseline_module)
    assert trainer.global_step == baseline_trainer.global_step > 0
    assert [layer.training for layer in module.modules()] == [
        layer.training for layer in baseline_module.modules()
    ]
    assert module.steps_seen == baseline_module.steps_seen
    assert all(point["score"] > 0.4 for point in sfda_callback.history)
    assert len(sfda_callback.history) >= 2
    assert all(point["fisher_trace"] > 0 for point in reachability.history)


def test_no_log_or_metric_leak():
    class StatefulValidationNet(Net):
        def __init__(self):
            super().__init__()
            self.accuracy = MulticlassAccuracy(3)
            self.call_count = 0
            self.outputs = {"val": []}

        def validation_step(self, batch):
            self.call_count += 1
            self.outputs["val"].append(batch)
            self.accuracy.update(self.last(self.body(batch[0])), batch[1])
            self.log("seen", 1.0)

    class StateCheckCallback(Callback):
        def on_train_epoch_start(self, trainer, module):
            assert module.call_count == 0
            assert module.accuracy.tp.sum() == 0
            assert module.accuracy.update_called is False
            assert module.outputs == {"val": []}
            assert "seen" not in trainer.callback_metrics

    callback = SFDACallback()
    fit_module(
        [callback, StateCheckCallback()],
        StatefulValidationNet(),
        max_epochs=1,
        num_sanity_val_steps=0,
    )
    assert callback.frozen_score > 0.4


def test_training_only_augmentation_disabled():
    class StageGatedNet(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [0 * batch[0], batch[1]] if self.trainer.training else batch

    gated = SFDACallback()
    baseline = SFDACallback()
    fit_module([gated], StageGatedNet(), max_epochs=1)
    fit_module([baseline], max_epochs=1)
    assert gated.frozen_score == baseline.frozen_score


def test_checkpoint_and_hook_cleanup():
    callbacks = [SFDACallback(), ReachabilityCallback()]
    trainer, module = fit_module(callbacks)
    trainer.save_checkpoint("run.ckpt")
    assert len(torch.load("run.ckpt", weights_only=True)["callbacks"]) == 2
    assert_same_weights(Net.load_from_checkpoint("run.ckpt", weights_only=True), module)
    assert not any(layer._forward_hooks for layer in module.modules())
    assert vars(module).keys() == vars(fit_module([])[1]).keys()
    assert pickle.loads(pickle.dumps(callbacks))[0].history == callbacks[0].history


def test_rnn_with_fp32_precision(request):
    conv = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, conv, "fp32_precision", conv.fp32_precision))
    conv.fp32_precision = "ieee"
    callback = SFDACallback()
    module = Net()
    module.unused = torch.nn.GRU(2, 2)
    fit_module([callback], module, max_epochs=1)
    assert callback.frozen_score == compute_expected_score(Net())
    assert torch.backends.cudnn.enabled
