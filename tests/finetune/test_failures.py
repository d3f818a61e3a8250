import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

from sfda_lightning.backbones.checkpoint_file import read_checkpoint
from sfda_lightning.cli import main
from sfda_lightning.deploy import evaluate
from sfda_lightning.finetune import FineTuner, ImageDataModule
from tests.finetune.helpers import fit_fine_tuner, write_color_table
from tests.helpers import write_class_directories


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_regression_rejects_true_half_precision(tiny_models, precision):
    data = ImageDataModule(write_color_table("data", 12), label="redness")
    with pytest.raises(ValueError, match="bf16-mixed"):
        fit_fine_tuner(tiny_models[1], data, trainer_settings={"precision": precision})


def test_numpy_hyperparameters_are_stored_as_builtins(image_directory, tiny_models):
    data = ImageDataModule(image_directory, max_train_samples=np.int64(16), seed=0)
    options = {"learning_rate": np.float64(1e-4), "weight_decay": np.array(0.5, np.float32)}
    stopping = EarlyStopping("val/loss", patience=np.int64(2))
    _, trainer = fit_fine_tuner(
        np.str_(tiny_models[1]), data, callbacks=[stopping], image_size=np.int64(32), **options
    )
    trainer.save_checkpoint("run.ckpt")
    module = FineTuner.load_from_checkpoint("run.ckpt", weights_only=True)
    assert (module.hparams.learning_rate, module.hparams.weight_decay) == (1e-4, 0.5)
    with pytest.raises(TypeError, match="on an instance"):
        module.load_from_checkpoint("run.ckpt")


def test_corrupt_checkpoint_is_rejected(image_directory, tiny_models):
    module, trainer = fit_fine_tuner(tiny_models[1], image_directory, learning_rate=1e-4)
    trainer.save_checkpoint("run.ckpt")
    content = bytearray(Path("run.ckpt").read_bytes())
    content[content.index(module.head.weight.detach().numpy().tobytes())] ^= 1
    Path("run.ckpt").write_bytes(content)
    for load in (
        lambda: evaluate("run.ckpt", image_directory),
        lambda: FineTuner("run.ckpt", 3),
        lambda: FineTuner.load_from_checkpoint("run.ckpt"),
        lambda: fit_fine_tuner(tiny_models[1], image_directory, 2, "run.ckpt"),
    ):
        with pytest.raises(ValueError, match=r"run\.ckpt is corrupt"):
            load()


def test_checkpoint_without_checksums_loads():
    if not hasattr(torch.serialization, "set_crc32_options"):
        pytest.skip("This version of torch always writes checksums.")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"weight": torch.ones(3)}, "weights.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_checkpoint(Path("weights.pt"))["weight"].sum() == 3


class TerminateProcess(Callback):
    def on_train_batch_end(self, *_):
        os.kill(os.getpid(), signal.SIGTERM)


class DeleteImage(Callback):
    def on_train_epoch_start(self, trainer, _):
        trainer.datamodule.splits.val.paths[0].unlink()


def run_fit_command(model, *options):
    settings = ["--image-size=32", "--accelerator=cpu", "--learning-rate=1e-4", "--epochs=1"]
    if not Path("data").exists():
        write_class_directories(Path("data"), 10)
    return main(["fit", "data", "--model", model, *settings, *options])


def test_fit_exit_status_after_sigterm(tiny_models):
    status = run_fit_command(tiny_models[1], f"--trainer.callbacks={__name__}.TerminateProcess")
    assert status == 128 + signal.SIGTERM


def test_fit_names_deleted_image(tiny_models, capsys):
    options = f"--trainer.callbacks={__name__}.DeleteImage", "--data.num_workers=1"
    assert run_fit_command(tiny_models[1], *options) == 1
    message = capsys.readouterr().err.partition("sfda fit: error: ")[2]
    assert re.match(r"data/ant/\d+\.png can no longer be read", message)


def test_fit_agrees_with_test_and_rejects_invalid_resume(tiny_models, capsys):
    assert run_fit_command(tiny_models[1], "--data.max_train_samples=12") == 0
    (figure,) = re.findall(r"Validation accuracy: .* on 6 images", capsys.readouterr().out)
    checkpoint = next(Path().rglob("*.ckpt"))
    assert main(["test", str(checkpoint), "data"]) == 0
    assert figure in capsys.readouterr().out

    assert run_fit_command(tiny_models[0], f"--ckpt_path={checkpoint}") == 1
    assert "Repeat the model" in capsys.readouterr().err
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1000])
    assert run_fit_command(tiny_models[1], f"--ckpt_path={checkpoint}") == 1
    assert "corrupt or truncated" in capsys.readouterr().err
