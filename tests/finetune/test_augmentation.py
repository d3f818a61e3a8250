from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image
from sklearn.datasets import load_digits
from torch.nn.functional import adaptive_avg_pool2d

from sfda_lightning.finetune.recipe.augmentation import choose_augmentations
from sfda_lightning.finetune.recipe.heldout_probe import HeldOutProbe
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor
from tests.finetune.helpers import fit_fine_tuner

PREPROCESSOR = ImagePreprocessor((32, 32), 1, "squash", "bilinear", (0,) * 3, (1,) * 3)
LABELS = torch.arange(128) % 2


def make_noise():
    return torch.randint(100, (128, 3, 32, 32), dtype=torch.uint8)


def make_tinted_images():
    images = make_noise()
    images[:, 0] += (60 * LABELS[:, None, None]).byte()
    return images, LABELS


def make_position_images():
    images = make_noise()
    for image, label in zip(images, LABELS, strict=True):
        image[:, :, 14 + 2 * label : 16 + 2 * label] = 255
    return images, LABELS


def make_digit_images():
    pixels, labels = (torch.tensor(array[:128]) for array in load_digits(return_X_y=True))
    images = (15 * pixels).byte().reshape(-1, 1, 8, 8).expand(-1, 3, -1, -1)
    return images.repeat_interleave(4, 2).repeat_interleave(4, 3), labels


def choose_from_pixels(images, labels):
    def compute_features(names):
        batch = {"pixel_values": images}
        batch = PREPROCESSOR.augment_batch(batch, names, is_certain=True) if names else batch
        return adaptive_avg_pool2d(batch["pixel_values"].float(), (4, 16)).flatten(1)

    probe = HeldOutProbe(
        compute_features(()), labels, torch.arange(128), "classification", int(labels.max()) + 1
    )
    return choose_augmentations(
        PREPROCESSOR, compute_features, lambda rows: probe.compute_outputs(rows).softmax(1), labels
    )


@pytest.mark.parametrize(
    ("make_images", "expected"),
    [
        (make_tinted_images, ("large crops", "horizontal flips", "vertical flips")),
        (make_position_images, ("vertical flips",)),
        (lambda: (make_noise(), LABELS), ()),
    ],
    ids=["color label", "position label", "noise"],
)
def test_auto_keeps_label_preserving_transforms(make_images, expected):
    assert choose_from_pixels(*make_images()) == expected


def test_auto_rejects_flips_of_digits():
    assert not [name for name in choose_from_pixels(*make_digit_images()) if "flips" in name]


def test_auto_on_regression_targets(tiny_models):
    lines = ["path,brightness"]
    for index, level in enumerate(np.random.default_rng(0).uniform(20, 230, 60)):
        pixels = level + np.random.default_rng(index).normal(0, 5, (32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(f"{index}.png")
        lines.append(f"{index}.png,{level:.2f}")
    Path("labels.csv").write_text("\n".join(lines))
    module, _ = fit_fine_tuner(tiny_models[1], "labels.csv")
    assert "horizontal flips" in module.recipe.augmentations


@pytest.mark.parametrize("options", [{"augment": "none"}, {"transform": torch.zeros_like}])
def test_training_inputs(image_directory, tiny_models, options):
    pairs = []

    class InputRecorder(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_index):
            inputs = module.augment_inputs(batch[0], module.recipe.augmentations)
            pairs.append((batch[0]["pixel_values"], inputs["pixel_values"]))

    _, trainer = fit_fine_tuner(
        tiny_models[1], image_directory, callbacks=[InputRecorder()], **options
    )
    transform = options.get("transform", torch.clone)
    assert all(torch.equal(transform(loaded), actual) for loaded, actual in pairs)
    trainer.save_checkpoint("run.ckpt")
    assert "transform" not in torch.load("run.ckpt", weights_only=True)["hyper_parameters"]
