import os

import pytest
import timm
import torch
from hypothesis import settings
from timm.models._hub import save_for_hf
from torch.nn.modules.module import register_module_forward_hook

from sfda_lightning import Backbone
from tests.helpers import write_class_directories

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
if "PYTEST_XDIST_WORKER" in os.environ:  # the xdist workers already use every core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Names of two very small timm models with random weights, which need no download."""
    names = []
    for architecture in ("test_resnet", "test_vit"):
        torch.manual_seed(0)
        directory = tmp_path_factory.mktemp("models") / architecture
        save_for_hf(
            timm.create_model(architecture, num_classes=7), directory, safe_serialization=True
        )
        names.append(f"local-dir:{directory}")
    return names


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("images"))


@pytest.fixture
def wandb_teardown():
    """End the W&B run and service that a program leaves open until its process exits."""
    import wandb

    wandb.teardown()  # an earlier test's service would keep that test's working directory
    yield
    wandb.finish()
    wandb.teardown()


@pytest.fixture
def forward_batch_sizes():
    """The size of each batch that a backbone runs, excluding the single-sample checks."""
    batch_sizes = []

    def record_batch_size(module, args, output):
        if isinstance(module, Backbone) and len(output) > 1:
            batch_sizes.append(len(output))

    with register_module_forward_hook(record_batch_size):
        yield batch_sizes
