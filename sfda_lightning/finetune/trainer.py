"""Trainer settings for the runs that this package starts."""

import logging
import signal
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Suppress Lightning's advice on Trainer settings, which the user cannot change."""
    names = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero")
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def get_default_precision(accelerator: object) -> str:
    """Return mixed precision on a GPU with tensor cores, and float32 elsewhere."""
    if accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return "32-true"
    major_version = torch.cuda.get_device_capability()[0]
    if major_version >= 8:
        return "bf16-mixed"
    return "16-mixed" if major_version == 7 else "32-true"


def create_quiet_trainer(**settings: Any) -> Trainer:
    """Return a single-device Trainer without output. ``settings`` override these defaults."""
    defaults: dict[str, Any] = {
        "devices": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | settings)


class _AnyDeviceAccelerator(CPUAccelerator):
    """Accepts a device of any type, which the caller has already set up."""

    def setup_device(self, device: torch.device) -> None:
        pass


def train_one_epoch_silently(
    module: LightningModule, loader: DataLoader, device: torch.device
) -> None:
    """Train for one epoch inside another job: ignore its cluster, and re-raise its signals."""
    # Under SLURM, Lightning would resume from an `hpc_ckpt` file in the root directory.
    with silence_lightning(), tempfile.TemporaryDirectory() as empty_directory:
        trainer = create_quiet_trainer(
            strategy=SingleDeviceStrategy(device, accelerator=_AnyDeviceAccelerator()),
            plugins=[LightningEnvironment()],
            default_root_dir=empty_directory,
            max_epochs=1,
        )
        fit_and_reraise_signals(trainer, module, loader)


def fit_and_reraise_signals(trainer: Trainer, module: LightningModule, data: Any) -> None:
    """Fit, and pass SIGINT and SIGTERM on to the caller, where Lightning would exit."""
    interrupt_handler = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(module, data)
    except SystemExit as error:  # Lightning's response to both SIGINT and SIGTERM
        if isinstance(error.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, interrupt_handler)
            raise error.__context__ from None
        if not trainer.received_sigterm:
            raise
    if trainer.received_sigterm:
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM)
