import json
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer


def save_timm_model(directory, architecture, **model_args):
    """Save a timm model with random weights, and return the name that loads it."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=5, **model_args)
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.any():  # such as the last scale of a residual block
                weight.normal_(0, 0.1)
    Path(directory).mkdir()
    save_file(model.state_dict(), f"{directory}/model.safetensors")
    keys = ("input_size", "fixed_input_size", "classifier", "first_conv")
    config = {"architecture": architecture, "num_classes": 5, "model_args": model_args}
    config["pretrained_cfg"] = {key: model.pretrained_cfg[key] for key in keys}
    Path(directory, "config.json").write_text(json.dumps(config))
    return f"local-dir:{directory}"


def fit_fine_tuner(
    backbone,
    data,
    epochs=1,
    checkpoint=None,
    callbacks=(),
    trainer_settings=None,
    image_size=32,
    **options,
):
    """Fit a `FineTuner(**options)`, and return it with its Trainer."""
    torch.manual_seed(0)
    data = data if isinstance(data, ImageDataModule) else ImageDataModule(data)
    module = FineTuner(backbone, data.num_classes, image_size, **options)
    defaults = {"max_epochs": epochs, "accelerator": "cpu", "callbacks": list(callbacks)}
    fitted_trainer = create_quiet_trainer(**defaults | (trainer_settings or {}))
    fitted_trainer.fit(module, data, ckpt_path=checkpoint)
    return module, fitted_trainer


def concatenate_batches(loader):
    """Return all pixels and all targets of one of `ImageDataModule`'s loaders."""
    inputs, targets = zip(*loader, strict=True)
    return torch.cat([batch["pixel_values"] for batch in inputs]), torch.cat(targets)


def write_color_table(directory, row_count=80):
    """Write solid-color images, with a large-valued `redness` and `tags` for bright channels."""
    rng = np.random.default_rng(0)
    lines = ["path,redness,tags"]
    Path(directory).mkdir()
    for index in range(row_count):
        color = rng.choice([50, 200], 3) + rng.uniform(-30, 30, 3)
        pixels = color + rng.normal(0, 5, (32, 32, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{directory}/{index}.png")
        tags = [name for name, level in zip(("red", "green"), color, strict=False) if level > 128]
        lines.append(f"{index}.png,{5000 + 10 * color[0]:.1f},{'|'.join(tags or ['dark'])}")
    Path(directory, "labels.csv").write_text("\n".join(lines))
    return Path(directory, "labels.csv")
