from functools import cache

import pytest
import torch

from tests.devices import simulator

_register_device_once = cache(simulator.register_device)


@pytest.fixture
def gpu():
    """The simulated device, with the capabilities of CUDA."""
    device = _register_device_once()
    simulator.reset_hardware()
    torch.manual_seed(0)
    return device


@pytest.fixture(params=["with float64", "without float64"])
def device(request, gpu):
    """The simulated device, with float64 like CUDA and without it like MPS."""
    simulator.hardware.has_float64 = request.param == "with float64"
    return gpu
