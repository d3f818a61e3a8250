"""Changes that add no information must not raise the score of a real backbone's features."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d

from sfda_lightning.functional import sfda, sfda_details

BACKBONE = "mobilenetv3_small_100.lamb_in1k"
TOLERANCE = 0.005  # on the score, for a change that preserves the information


def draw_polygon(side_count, rng):
    """Draw a regular polygon with random position, size, angle and color on a noisy background."""
    background = rng.normal(rng.uniform(40, 110, 3), 20, (64, 64, 3))
    image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    circle = (*rng.uniform(24, 40, 2), rng.uniform(12, 22))
    color = tuple(rng.integers(120, 255, 3).tolist())
    ImageDraw.Draw(image).regular_polygon(circle, side_count, rng.uniform(0, 360), color)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


@pytest.fixture(scope="module")
def dataset():
    """Return images, backbone features and labels, with more feature columns than images."""
    rng = np.random.default_rng(0)
    target = torch.arange(300) % 5
    images = torch.stack([draw_polygon((3, 4, 5, 6, 30)[label], rng) for label in target])
    with torch.no_grad():
        backbone = timm.create_model(BACKBONE, pretrained=True, num_classes=0).eval()
        return images, backbone(images * 4 - 2), target


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("column_count", [8, 32, 128, 512])
def test_dropped_columns_no_gain(dataset, column_count, seed):
    _, features, target = dataset
    generator = torch.Generator().manual_seed(seed)
    columns = torch.randperm(features.shape[1], generator=generator)[:column_count]
    tolerance = TOLERANCE if column_count > 128 else 0
    assert sfda(features[:, columns], target) < sfda(features, target) + tolerance


@pytest.mark.parametrize("width", [16, 200, 1024])
def test_column_duplication_invariance(dataset, width):
    _, features, target = dataset
    features = features[:, :width].double()
    before = sfda_details(features, target)
    after = sfda_details(features.repeat(1, 4), target)
    torch.testing.assert_close(after.confidences, before.confidences, atol=1e-5, rtol=0)
    assert torch.equal(after.predictions, before.predictions)


def test_partial_column_duplication_no_gain(dataset):
    _, features, target = dataset
    extended = torch.cat([features, features[:, :256].repeat(1, 3)], 1)
    assert sfda(extended, target) < sfda(features, target) + TOLERANCE


@pytest.mark.parametrize("scale", [0.1, 0.3, 1, 3])
def test_noise_columns_no_gain(dataset, scale):
    _, features, target = dataset
    noise = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    extended = torch.cat([features, scale * features.var(0).mean().sqrt() * noise], 1)
    assert sfda(extended, target) < sfda(features, target) + TOLERANCE


@torch.no_grad()
def test_pretrained_exceeds_untrained_baselines(dataset):
    images, features, target = dataset
    torch.manual_seed(0)
    shallow = nn.Sequential(nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU())
    controls = [
        adaptive_avg_pool2d(images, 4).flatten(1),
        shallow(images).mean((2, 3)),
        timm.create_model(BACKBONE, num_classes=0).eval()(images),
    ]
    assert max(sfda(control, target) for control in controls) < sfda(features, target) - 0.05
