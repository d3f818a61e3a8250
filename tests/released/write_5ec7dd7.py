"""Wrote the files in 5ec7dd7/, when run in that directory with commit 5ec7dd7 installed."""

import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import torch
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from safetensors.torch import save_file

from sfda_lightning import ReachabilityCallback, SFDACallback, audit, triage
from sfda_lightning.cli import main
from sfda_lightning.deploy import export, predict
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import quiet_trainer

BACKBONE = "local-dir:backbone"


def fit_digits(run_name, epoch_count, checkpoint_path=None):
    torch.manual_seed(0)
    data = ImageDataModule("digits", max_train_samples=64)
    module = FineTuner(BACKBONE, 10, 32)
    callbacks = [
        SFDACallback(max_samples=40, expected_accuracy=0.5, expected_interval=(0.4, 0.6)),
        ReachabilityCallback(max_samples=16),
    ]
    logger = CSVLogger(".", name="", version=run_name)
    trainer = quiet_trainer(
        max_epochs=epoch_count, callbacks=callbacks, logger=logger, accelerator="cpu"
    )
    trainer.fit(module, data, ckpt_path=checkpoint_path)
    for name in ("metrics.csv", "hparams.yaml"):
        Path(run_name, name).unlink()
    return module, trainer


shutil.copytree("../0.1.0/backbone", "backbone")

module, trainer = fit_digits("run", 3)
trainer.save_checkpoint("fine_tuner.ckpt")
image = Image.effect_mandelbrot((48, 32), (-2, -1, 1, 1), 50).convert("RGB")
image.save("image.png")
images = torch.stack([module.preprocessing(image), module.preprocessing(image.rotate(90))])
save_file({"images": images, "logits": module.eval()(images).detach()}, "expected.safetensors")
prediction = predict("fine_tuner.ckpt", "image.png", accelerator="cpu").rows[0]
Path("prediction.json").write_text(json.dumps(prediction))

resumed_module, _ = fit_digits("resumed", 4, "fine_tuner.ckpt")
weights = {name: value.contiguous() for name, value in resumed_module.state_dict().items()}
save_file(weights, "resumed/weights.safetensors")

with Path("test.json").open("w") as file, redirect_stdout(file):
    main(["test", "fine_tuner.ckpt", "digits", "--json", "--accelerator", "cpu"])
export("fine_tuner.ckpt", "exported")
Path("exported/model.safetensors").unlink()

options = {"accelerator": "cpu", "precision": "32-true", "cache": False}
ranking = triage("digits", [BACKBONE, "typo"], max_samples=100, **options)
Path("ranking.json").write_text(ranking.to_json())
ranking.save_csv("ranking.csv")
Path("audit.json").write_text(audit("digits", [BACKBONE], **options).to_json())

shutil.rmtree("backbone")
