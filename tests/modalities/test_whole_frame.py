"""A named model sees the whole frame by default, and a checkpoint keeps its own preprocessing."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import ImageOps
from timm.data import create_transform, resolve_model_data_config

from sfda_lightning import triage
from sfda_lightning.backbones import load_backbone
from sfda_lightning.cli import main
from sfda_lightning.deploy import export
from sfda_lightning.deploy.loading import load_fine_tuner
from sfda_lightning.extraction.cache import compute_model_fingerprint
from sfda_lightning.finetune import FineTuner
from tests.backbones.helpers import save_transformers_model
from tests.helpers import make_tinted_image

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(params=["timm", "transformers"])
def model_name(request, tiny_models):
    if request.param == "timm":
        return tiny_models[1]
    processor = transformers.BitImageProcessor(
        size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32}
    )
    save_transformers_model("ResNet", processor)
    return "model"


def test_corners_are_visible(model_name):
    whole = load_backbone(model_name, 32).preprocessing
    cropped = load_backbone(model_name, 32, crop="model").preprocessing
    for shape in [(64, 64), (54, 96), (400, 60)]:
        for row, column in [(0, 0), (0, -2), (-2, 0), (-2, -2)]:
            pixels = np.zeros((*shape, 3), np.uint8)
            pixels[row:, column:][:2, :2] = 255
            assert whole(pixels).any()
            if shape[0] != shape[1]:
                assert not cropped(pixels).any()


def test_model_crop_matches_timm(tiny_models):
    backbone = load_backbone(tiny_models[1], crop="model")
    transform = create_transform(**resolve_model_data_config(backbone.module), normalize=False)
    for size in [(71, 50), (40, 200)]:
        image = make_tinted_image(0, 0, size)
        assert torch.equal(backbone.preprocessing(image), transform(image))


def test_crop_changes_cache_keys(tiny_models):
    whole, cropped = (load_backbone(tiny_models[1], crop=crop) for crop in (None, "model"))
    assert whole.preprocessing.get_cache_key() != cropped.preprocessing.get_cache_key()
    assert compute_model_fingerprint(whole, True) != compute_model_fingerprint(cropped, True)


def test_invalid_crop_raises(tiny_models):
    with pytest.raises(ValueError, match="`crop` must be one of 'none', 'model', got True"):
        FineTuner(tiny_models[1], 2, crop=True)


def test_crop_propagates_from_triage_to_checkpoint(image_directory, tiny_models):
    command = triage(image_directory, tiny_models[1], image_size=32, crop="model").command
    assert main([*shlex.split(command)[1:], "--epochs=1", "--accelerator=cpu"]) == 0
    checkpoint = str(next(Path("lightning_logs").rglob("*.ckpt")))
    expected = load_backbone(tiny_models[1], 32, crop="model").preprocessing
    assert load_fine_tuner(checkpoint).preprocessing == expected
    assert load_backbone(checkpoint).preprocessing == expected
    assert load_backbone(checkpoint, crop="none").preprocessing.keeps_whole_frame


@pytest.mark.parametrize("release", ["0.1.0", "5ec7dd7"])
def test_released_checkpoint_keeps_crop(release):
    shutil.copytree(RELEASED / "0.1.0/backbone", "backbone")
    checkpoint = RELEASED / release / "fine_tuner.ckpt"
    module = load_fine_tuner(checkpoint)
    preprocessors = [module.preprocessing, load_backbone(str(checkpoint)).preprocessing]
    if release == "5ec7dd7":  # its state dict has metadata, but no preprocessing
        fresh = FineTuner("local-dir:backbone", 10, 32)
        fresh.load_state_dict(torch.load(checkpoint)["state_dict"])
        preprocessors.append(fresh.preprocessing)
    transform = create_transform(32, crop_pct=0.875, interpolation="bicubic", normalize=False)
    usage = export(checkpoint, "out").usage
    for size in [(71, 50), (200, 40)]:
        image = make_tinted_image(0, 0, size)
        is_squashed = release == "5ec7dd7" and size == (200, 40)
        expected = transform(ImageOps.expand(image.resize((32, 32)), 2) if is_squashed else image)
        assert all(torch.equal(preprocessor(image), expected) for preprocessor in preprocessors)
        image.save("image.png")
        namespace = {"PATH": "image.png"}
        exec(usage, namespace)
        logits = module(expected[None])[0]
        torch.testing.assert_close(namespace["outputs"], logits, atol=1e-4, rtol=1e-4)
