import logging

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sfda_lightning.backbones import Backbone
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.recipe.batch_norm import list_batch_norms, recalibrate_batch_norms
from sfda_lightning.finetune.recipe.learning_rates import (
    compute_median_weight_rms,
    measure_learning_rates,
)
from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.finetune.training.batches import get_default_worker_count
from sfda_lightning.runtime.collectives import SINGLE_PROCESS
from tests.finetune.helpers import concatenate_batches, fit_fine_tuner, write_color_table


def get_peak_rates(trainer):
    return [group["max_lr"] for group in trainer.optimizers[0].param_groups]


@torch.no_grad()
def test_batch_norm_recalibration_preserves_outputs():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)
    )
    images, held_out = 3 + 2 * torch.randn(2, 24, 3, 8, 8)
    expected = model.eval()(images)
    expected_held_out = model(held_out)
    with recalibrate_batch_norms(list_batch_norms(model), SINGLE_PROCESS):
        for batch in images.split(10):
            model(batch)
    torch.testing.assert_close(model(held_out), expected_held_out, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.train()(images), expected, atol=1e-4, rtol=0)


def test_learning_rates_scale_with_weights():
    layers = [nn.Linear(64, 64, bias=False) for _ in range(5)]
    backbone = Backbone(nn.Sequential(*layers))
    inputs = torch.randn(32, 64)
    head = torch.randn(64)

    def measure_rates():
        return measure_learning_rates(
            backbone,
            lambda features: (features @ head).square().mean(),
            *inputs.chunk(2),
            feature_change_factor=0.1,
        )

    original_rates = measure_rates()
    with torch.no_grad():  # the network's function is unchanged
        layers[0].weight /= 2
        layers[1].weight *= 2
    weights = [layer.weight.clone() for layer in layers]
    ratios = [new / old for new, old in zip(measure_rates(), original_rates, strict=True)]
    assert ratios == pytest.approx([0.5, 2, 1, 1, 1], rel=0.05)
    for layer, weight in zip(layers, weights, strict=True):
        assert torch.equal(layer.weight, weight)
    assert all(layer.weight.grad is None for layer in layers)


def test_initial_head_accuracy_and_recipe_log(image_directory, tiny_models, caplog):
    class InitialAccuracyRecorder(Callback):
        def on_train_start(self, trainer, module):
            images, labels = concatenate_batches(trainer.datamodule.val_dataloader())
            with torch.no_grad():
                self.accuracy = (module(images).argmax(1) == labels).float().mean()

    logging.getLogger("lightning.pytorch.sfda").addHandler(caplog.handler)
    recorder = InitialAccuracyRecorder()
    data = ImageDataModule(image_directory, val_fraction=0.5)
    module, trainer = fit_fine_tuner(tiny_models[1], data, epochs=3, callbacks=[recorder])
    logging.getLogger("lightning.pytorch.sfda").removeHandler(caplog.handler)
    assert recorder.accuracy > 0.6
    assert get_peak_rates(trainer) == [*module.recipe.learning_rates, 1e-3]
    assert f"{get_peak_rates(trainer)[0]:.1e}" in caplog.text
    assert f"{module.recipe.frozen_accuracy:.1%}" in caplog.text


def test_recipe_for_uninformative_features(tiny_models):
    images = torch.randint(256, (64, 3, 32, 32)).byte()
    labels = torch.arange(64) % 16
    module = FineTuner(tiny_models[1], num_classes=16, image_size=32)
    with torch.no_grad():  # make the features so sensitive that the measured rate is nearly 0
        module.backbone.module.patch_embed.proj.weight /= 1000
        module.backbone.module.patch_embed.proj.bias.zero_()
        module.backbone.module.pos_embed.zero_()
    weight_scale = compute_median_weight_rms(module.backbone.feature_parameters)
    create_quiet_trainer(max_epochs=1, accelerator="cpu").fit(
        module, DataLoader(TensorDataset(images, labels), 16)
    )
    assert module.recipe.head_learning_rate == 3e-3
    min_rate = 0.003 * (1 - module.recipe.frozen_accuracy) * weight_scale
    assert min(module.recipe.learning_rates) == pytest.approx(min_rate)


def test_long_run_relearns_head_without_batch_norm(image_directory, tiny_models):
    class HeadNormRecorder(Callback):
        def on_train_start(self, trainer, module):
            self.norm = module.head.weight.norm().item()
            trainer.should_stop = True

    def measure_initial_head(backbone, epochs):
        recorder = HeadNormRecorder()
        module, _ = fit_fine_tuner(backbone, image_directory, epochs, callbacks=[recorder])
        return recorder.norm, module.recipe.head_learning_rate

    resnet, vit = tiny_models
    short_norm, short_rate = measure_initial_head(vit, epochs=9)
    long_norm, long_rate = measure_initial_head(vit, epochs=200)
    _, batch_norm_rate = measure_initial_head(resnet, epochs=200)
    assert (short_rate, long_rate, batch_norm_rate) == (1e-3, 3e-3, 1e-3)
    assert long_norm == pytest.approx(short_norm / 10, rel=1e-3)


def test_explicit_arguments_override_recipe(image_directory, tiny_models):
    overrides = {"learning_rate": 1e-5, "head_learning_rate": 0.02, "batch_norm": "frozen"}
    module, trainer = fit_fine_tuner(tiny_models[0], image_directory, **overrides)
    assert get_peak_rates(trainer) == [1e-5] * 5 + [0.02]
    assert not any(layer.running_mean.any() for layer in list_batch_norms(module))
    trainer.save_checkpoint("one.ckpt")
    module, trainer = fit_fine_tuner(
        tiny_models[0], image_directory, epochs=2, checkpoint="one.ckpt", learning_rate=3e-5
    )
    assert get_peak_rates(trainer) == [3e-5] * 5 + [0.02]
    assert not any(layer.running_mean.any() for layer in list_batch_norms(module))


@pytest.mark.parametrize(("batch_size", "mode"), [(4, "frozen"), (16, "train")])
def test_small_batches_freeze_batch_norm(image_directory, tiny_models, batch_size, mode):
    module, _ = fit_fine_tuner(tiny_models[0], ImageDataModule(image_directory, batch_size))
    assert module.recipe.batch_norm == mode
    assert list_batch_norms(module)[0].running_mean.any() == (mode == "train")


@pytest.mark.parametrize(("augment", "max_test_pass_count"), [("none", 0), ("auto", 4 * 128)])
def test_recipe_cost_and_no_validation_access(tiny_models, augment, max_test_pass_count):
    class PassCounter(Callback):
        pass_count = 0  # per sample; a backward pass counts as two forward passes

        def setup(self, trainer, module, stage):
            self.hook = module.backbone.register_forward_hook(self.count_passes)

        def count_passes(self, backbone, inputs, features):
            self.pass_count += len(features) * (3 if features.requires_grad else 1)

        def on_fit_start(self, trainer, module):
            self.hook.remove()

    data = ImageDataModule("digits", max_train_samples=300)
    for index in data.splits.val.indices.tolist():
        data.splits.val.sources[index] = None  # decoding a validation sample now raises
    counter = PassCounter()
    fit_fine_tuner(
        tiny_models[1],
        data,
        epochs=2,
        callbacks=[counter],
        trainer_settings={"limit_val_batches": 0},
        augment=augment,
    )
    training_pass_count = 2 * 3 * 300
    assert 0 < counter.pass_count < training_pass_count / 3 + max_test_pass_count


@pytest.mark.parametrize(
    ("label", "metric"), [("redness", "r2"), ("tags", "mean_average_precision")]
)
def test_regression_and_multilabel_fit(tiny_models, label, metric):
    data = ImageDataModule(write_color_table("data"), label=label)
    module, trainer = fit_fine_tuner(tiny_models[1], data, epochs=4)
    assert trainer.callback_metrics[f"val/{metric}"] > 0.9
    predictions = torch.cat(trainer.predict(module, data))
    targets = data.splits.val.targets
    assert (predictions - targets).abs().mean() < 0.5 * targets.std()


def test_custom_loaders(tiny_models):
    labels = torch.arange(48) % 3
    images = (torch.rand(48, 3, 32, 32) * 60 + 60 * labels[:, None, None, None]).byte()
    loader = DataLoader(TensorDataset(images, labels), batch_size=16)
    module = FineTuner(tiny_models[1], num_classes=3, image_size=32)
    trainer = create_quiet_trainer(max_steps=6, accelerator="cpu")
    trainer.fit(module, loader)
    assert torch.equal(torch.cat(trainer.predict(module, DataLoader(images, 20))).argmax(1), labels)
    with pytest.raises(ValueError, match=r"from 0 to 2\. .* integers from 0 to 1"):
        create_quiet_trainer(max_steps=6, accelerator="cpu").fit(
            FineTuner(tiny_models[1], 2, 32), loader
        )


@pytest.mark.parametrize(
    ("device_type", "process_count", "expected"), [("cpu", 1, 0), ("cuda", 1, 8), ("cuda", 4, 3)]
)
def test_default_worker_count(monkeypatch, device_type, process_count, expected):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    assert get_default_worker_count(torch.device(device_type), process_count) == expected
