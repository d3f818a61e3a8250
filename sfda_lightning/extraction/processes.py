"""Run one job on several devices or nodes, through Lightning Fabric."""

import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from sfda_lightning.runtime.collectives import SINGLE_PROCESS, Collectives

T = TypeVar("T")


def launch_job_on_devices(
    job: Callable[[torch.device, Collectives], T], accelerator: str, devices: int, num_nodes: int
) -> T:
    """Return the job's result. Under torchrun or SLURM every process returns it."""
    if devices == num_nodes == 1 and accelerator in ("auto", "cpu"):
        # Importing Lightning would take longer than a run from the cache.
        device = torch.accelerator.current_accelerator(check_available=True)
        if accelerator == "cpu" or device is None:
            device = torch.device("cpu")
        return job(device, SINGLE_PROCESS)
    from lightning.fabric import Fabric

    backends = {"cuda": torch.cuda, "gpu": torch.accelerator, "mps": torch.mps}
    if not backends.get(accelerator, torch.cpu).is_available():
        raise ValueError(
            f"`accelerator` is {accelerator!r}, but this machine has no {accelerator} device. "
            "Use the cpu accelerator."
        )
    is_launched_externally = "LOCAL_RANK" in os.environ or int(os.getenv("SLURM_NTASKS", 1)) > 1
    if is_launched_externally or num_nodes > 1:
        strategy = "ddp"
    else:
        strategy = "ddp_spawn" if devices > 1 else "auto"
    fabric = Fabric(
        accelerator=accelerator, devices=devices, num_nodes=num_nodes, strategy=strategy
    )
    output = fabric.launch(partial(_run_job_in_fabric_process, job, strategy == "ddp_spawn"))
    if output.error is not None:
        raise output.error
    return output.result


def _run_job_in_fabric_process(
    job: Callable[[torch.device, Collectives], T], is_spawned: bool, fabric: Any
) -> SimpleNamespace:
    """Run ``job`` and wrap its result, since Fabric would rebuild a frozen dataclass."""
    if is_spawned:  # as torchrun does, so that the ranks divide the CPU cores
        os.environ["LOCAL_WORLD_SIZE"] = str(fabric.world_size)
    collectives = Collectives.from_world_size(fabric.world_size)
    try:
        return SimpleNamespace(result=job(fabric.device, collectives), error=None)
    except ValueError as error:  # invalid input, which raises on every rank
        return SimpleNamespace(error=error)
