"""Check that a model gives a sample the same features every time.

The check costs two forward passes, so it runs only for a model that draws random numbers.
"""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.data.modality import Batch
from sfda_lightning.runtime.batches import map_tensors
from sfda_lightning.runtime.modes import use_evaluation_mode

_TOLERANCE = 1e-3  # relative to the largest feature, which allows for another order of summation


class RandomFeaturesError(ValueError):
    """A model's features are random even in evaluation mode."""


def get_rng_states(device: torch.device) -> list[Any]:
    """Return a value that changes whenever Python, NumPy or torch draws a random number."""
    states = [torch.get_rng_state()]
    if device.type in ("cuda", "mps", "xpu"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    numpy_state = [np.asarray(field).tolist() for field in np.random.get_state()]
    return [random.getstate(), numpy_state, *(state.tolist() for state in states)]


@torch.no_grad()
def check_features_are_deterministic(backbone: Backbone, batch: Batch | Tensor) -> None:
    """Run ``batch`` twice in evaluation mode, and raise if the features differ."""
    device = next(backbone.parameters(), torch.zeros(0)).device

    def compute_features() -> Tensor:
        inputs = map_tensors(lambda values: values.to(device, copy=True), batch)
        return backbone(inputs).to(torch.float32, copy=True)

    with use_evaluation_mode(backbone):
        first = compute_features()
        second = compute_features()
    tolerance = _TOLERANCE * first.nan_to_num(0, 0, 0).abs().max().item()
    if first.shape != second.shape or not torch.allclose(first, second, 0, tolerance, True):
        raise RandomFeaturesError(
            "The model gives the same sample other features each time, even in evaluation mode. "
            "Turn off its random masking, dropout or noise."
        )


@torch.no_grad()
def smoke_test_backbone(backbone: Backbone) -> None:
    """Run a named model on one sample, and check its determinism if it draws random numbers."""
    device = next(backbone.parameters()).device
    batch = backbone.preprocessing.make_example_batch(1)
    rng_states = get_rng_states(device)
    backbone.eval()(map_tensors(lambda values: values.to(device), batch))
    if get_rng_states(device) != rng_states:
        check_features_are_deterministic(backbone, batch)
    backbone.train().eval()  # clears values that LeViT and others cache in evaluation mode
