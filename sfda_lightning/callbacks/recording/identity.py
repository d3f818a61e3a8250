"""A run's name, configuration hash and output directory."""

import math
import os
import re
import time
import uuid
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule, Trainer

from sfda_lightning.callbacks.recording.wandb_output import get_wandb_loggers
from sfda_lightning.callbacks.statistics.optimizers import get_parameter_groups
from sfda_lightning.runtime.compat import get_logger_prefix

_PER_RUN_HYPERPARAMETER = re.compile(r"(^|_)(seed|run|dir)($|_)")
_LEARNING_RATE_HYPERPARAMETERS = {"learning_rate", "lr"}
# The callbacks of one Trainer share a directory, also without a logger.
_fallback_directories: WeakKeyDictionary[Trainer, Path] = WeakKeyDictionary()


def build_run_metadata(trainer: Trainer, module: LightningModule, data_key: Any) -> dict[str, Any]:
    """Return a run record's ``about``. The repr of ``data_key`` identifies the dataset."""
    backbone = module.hparams.get("backbone") or module.hparams.get("model_name")
    return {
        "model": backbone if isinstance(backbone, str) else type(module).__name__,
        "configuration": _hash_run_configuration(trainer, module, data_key),
        "name": _get_run_name(trainer) if trainer.is_global_zero else None,
        "data": None,
        "seed": os.environ.get("PL_GLOBAL_SEED"),  # set by `seed_everything`
        "settings": _collect_run_settings(trainer, module),
    }


def _collect_run_settings(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    """Return the scalar hyperparameters and Trainer settings, which become a W&B config."""
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    optimizer_settings = {}
    if trainer.optimizers:
        optimizer = trainer.optimizers[0]
        optimizer_settings = {"name": type(optimizer).__name__, **optimizer.defaults}
        optimizer_settings.pop("lr", None)  # the parameter groups override it
    for index, rate in enumerate(_list_learning_rates(trainer)):
        optimizer_settings[f"learning_rate_{index}"] = rate
    names = "max_epochs", "max_steps", "precision", "accumulate_grad_batches", "world_size"
    sections = {
        "model": module.hparams,
        "data": getattr(datamodule, "hparams", {}),
        "optimizer": optimizer_settings,
        "trainer": {name: getattr(trainer, name) for name in names},
    }
    return {
        f"{section}/{key}": value
        for section, settings in sections.items()
        for key, value in settings.items()
        if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    }


def _get_run_name(trainer: Trainer) -> str | None:
    """Return the W&B run's name and the logger's ``prefix``, or a logger's custom name."""
    for logger in get_wandb_loggers(trainer):
        parts = [logger.experiment.name, get_logger_prefix(logger)]
        run_name = "/".join(part for part in parts if isinstance(part, str) and part)
        if run_name:
            return run_name
    for logger in trainer.loggers:
        names = [logger.name, logger.version] if logger.log_dir else []
        custom_names = [
            name for name in names if isinstance(name, str) and name not in ("", "lightning_logs")
        ]
        if custom_names:
            return "/".join(custom_names)
    return None


def _list_learning_rates(trainer: Trainer) -> list[Any]:
    """Return each parameter group's rate before its schedule, or its peak under a cyclic one."""
    groups = get_parameter_groups(trainer.optimizers)
    return [group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in groups]


def _hash_run_configuration(trainer: Trainer, module: LightningModule, data_key: Any) -> str:
    """Return a hash that is equal for runs that differ only in their seed."""
    hyperparameters = {
        str(key): value
        for key, value in module.hparams.items()
        if isinstance(value, int | float | str) and not _PER_RUN_HYPERPARAMETER.search(str(key))
    }
    shapes = [
        weight.shape for weight in module.parameters() if not torch.nn.parameter.is_lazy(weight)
    ]
    optimizers = [
        (type(optimizer).__name__, optimizer.defaults | {"lr": None})
        for optimizer in trainer.optimizers
    ]
    learning_rates = _list_learning_rates(trainer)
    # A module whose rate is None measures its own, and the result varies with the seed.
    if any(module.hparams.get(key, 0) is None for key in _LEARNING_RATE_HYPERPARAMETERS):
        learning_rates = []
    data = data_key, trainer.num_training_batches, trainer.max_epochs, trainer.max_steps
    # Under LightningCLI, the order of `hparams` varies between runs.
    configuration = sorted(hyperparameters.items()), shapes, optimizers, learning_rates, data
    return f"{zlib.crc32(ascii(configuration).encode()):08x}"


def get_run_directory(trainer: Trainer) -> Path:
    """Return the logger's directory for this run, with a subdirectory for a W&B ``prefix``."""
    directory = _get_logger_directory(trainer)
    # Loggers with different prefixes can share one W&B run, and therefore its directory.
    for logger in get_wandb_loggers(trainer):
        if prefix := get_logger_prefix(logger):
            return directory / f"prefix={quote(prefix, safe='')}"
    return directory


def _get_logger_directory(trainer: Trainer) -> Path:
    logger = trainer.logger
    if logger is not None:
        directory = logger.log_dir
        if directory is None and logger.version is not None:
            save_directory = logger.save_dir or trainer.default_root_dir
            directory = f"{save_directory}/{logger.name}/{logger.version}"
        if directory is not None and "://" not in str(directory):
            return Path(directory)
    root = Path() if "://" in trainer.default_root_dir else Path(trainer.default_root_dir)
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    return _fallback_directories.setdefault(trainer, root / "lightning_logs" / name)
