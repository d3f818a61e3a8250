"""Run by test_module.py: FineTuner under DDP, on a backbone with unused parameters."""

import os
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer
from tests.finetune.helpers import (
    concatenate_batches,
    fit_fine_tuner,
    save_timm_model,
    write_color_table,
)

SETTINGS = {"devices": 2, "strategy": "ddp", "enable_checkpointing": True}


def fit_with_ddp(checkpoint=None):
    data = ImageDataModule(sys.argv[1], batch_size=8, val_fraction=0.25)
    checkpointer = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    return fit_fine_tuner(
        "local-dir:model", data, 2, checkpoint, [checkpointer], SETTINGS, image_size=64
    )


def check_fork_returns_metadata():
    data = ImageDataModule(write_color_table("colors"), label="redness")
    module, _ = fit_fine_tuner(
        "local-dir:model",
        data,
        trainer_settings={"devices": 2, "strategy": "ddp_fork"},
        image_size=64,
    )
    assert (module.task, module.classes) == ("regression", ("redness",))
    assert module.eval()(module.preprocessing(data.splits.val[0][0])[None]).item() > 4000


def check_validation_ignores_padding(module, trainer):
    """The sampler pads 15 samples to 16, and the repeated one must not count."""
    metrics = trainer.callback_metrics
    images, labels = concatenate_batches(trainer.datamodule.val_dataloader())
    logits = module.eval()(images) * module.objective.temperature
    assert len(labels) == 15
    correct_count = (logits.argmax(1) == labels).sum().item()
    assert metrics["val/accuracy"] == pytest.approx(correct_count / 15)
    expected_loss = module.objective.compute_loss(logits, labels).item()
    padded_rows = [*range(15), 0]
    padded_loss = module.objective.compute_loss(logits[padded_rows], labels[padded_rows]).item()
    error = abs(metrics["val/loss"].item() - expected_loss)
    assert error < 0.1 * abs(padded_loss - expected_loss), (metrics, expected_loss, padded_loss)


def check_user_loader_is_recorded_whole():
    module = FineTuner("local-dir:model", 3, 64, learning_rate=1e-4)
    loader = DataLoader(Subset(ImageFolder(sys.argv[1], module.preprocessing), range(15, 26)), 4)
    create_quiet_trainer(max_steps=1, accelerator="cpu", devices=2, strategy="ddp").fit(
        module, loader
    )
    assert len(module.metadata.trained_on) == 11
    assert module.trainer.strategy.broadcast(module.provenance) == module.provenance


def flatten_parameters(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def main():
    if not Path("model").exists():
        model_args = {"embed_dim": [16, 32, 32], "depth": [1, 1, 1], "num_heads": [1, 1, 1]}
        save_timm_model("model", "efficientvit_m0", **model_args)
        environment = dict(os.environ)
        check_fork_returns_metadata()
        os.environ.clear()
        os.environ.update(environment)
    module, trainer = fit_with_ddp()
    weights = flatten_parameters(module)
    assert torch.equal(*trainer.strategy.all_gather(weights))
    assert trainer.strategy.broadcast(module.recipe) == module.recipe
    assert module.recipe.batch_norm == "train"
    if trainer.is_global_zero:
        check_validation_ignores_padding(module, trainer)

    resumed, _ = fit_with_ddp("saved/epoch=0.ckpt")
    assert torch.equal(flatten_parameters(resumed), weights)
    check_user_loader_is_recorded_whole()

    if trainer.is_global_zero:
        save_timm_model("fused", "test_efficientnet")
    trainer.strategy.barrier()
    with pytest.raises(ValueError, match="sync_batchnorm"):
        fit_fine_tuner(
            "local-dir:fused",
            trainer.datamodule,
            trainer_settings=SETTINGS | {"sync_batchnorm": True},
        )
    print("all checks passed")


if __name__ == "__main__":
    main()
