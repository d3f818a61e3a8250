"""Wrote the files in 0.1.0/, when run in that directory with commit 63b5ba9 installed."""

import json
from pathlib import Path

import timm
import torch
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import save_file

from sfda_lightning import ReachabilityCallback, SFDACallback, triage
from sfda_lightning.finetune import FineTuner, ImageDataModule, plain_trainer

torch.manual_seed(0)
arguments = {"channels": [8, 8, 8, 8], "stem_width": 4}
model = timm.create_model("test_resnet", num_classes=2, **arguments)
Path("backbone").mkdir()
save_file(model.state_dict(), "backbone/model.safetensors")
config = {"architecture": "test_resnet", "num_classes": 2, "model_args": arguments}
config["pretrained_cfg"] = {"input_size": [3, 32, 32], "classifier": "fc"}
Path("backbone/config.json").write_text(json.dumps(config))

data = ImageDataModule("digits", max_train_samples=64)
module = FineTuner("local-dir:backbone", 10, 32)
callbacks = [SFDACallback(max_samples=40), ReachabilityCallback(max_samples=16)]
logger = CSVLogger(".", name="", version="run")
trainer = plain_trainer(max_epochs=2, callbacks=callbacks, logger=logger, accelerator="cpu")
trainer.fit(module, data)
trainer.save_checkpoint("fine_tuner.ckpt")
images = next(iter(data.val_dataloader()))[0][:2]
save_file({"images": images, "logits": module.eval()(images).detach()}, "expected.safetensors")
for name in ("metrics.csv", "hparams.yaml"):
    Path("run", name).unlink()

ranking = triage("digits", ["local-dir:backbone", "typo"], max_samples=100, cache=False)
Path("ranking.json").write_text(ranking.to_json())
ranking.save_csv("ranking.csv")
