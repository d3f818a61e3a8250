"""One fine-tune of a comparison, and the files that it leaves."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from safetensors.torch import save

from sfda_lightning.callbacks import ReachabilityCallback, SFDACallback
from sfda_lightning.comparison.planning import SharedSettings
from sfda_lightning.finetune import FineTuner
from sfda_lightning.finetune.trainer import (
    create_quiet_trainer,
    fit_and_reraise_signals,
    get_default_precision,
    silence_lightning,
)
from sfda_lightning.outputs import annotate_disk_full_error, write_atomically
from sfda_lightning.ranking.result import RankedModel
from sfda_lightning.records.run_files import RECORD_SUFFIX, set_record_entry


@dataclass(frozen=True)
class FineTuneJob:
    """One model and seed. The name of ``directory`` has a hash of the run's other inputs."""

    settings: SharedSettings
    entry: RankedModel
    seed: int
    directory: Path

    @property
    def name(self) -> str:
        return f"{self.entry.model} (seed {self.seed})"

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / "model.ckpt"

    @property
    def record_path(self) -> Path:
        return self.directory / f"sfda{RECORD_SUFFIX}"

    @property
    def predictions_path(self) -> Path:
        return self.directory / "validation.safetensors"

    @property
    def is_finished(self) -> bool:
        paths = self.checkpoint_path, self.record_path, self.predictions_path
        return all(path.is_file() for path in paths)


def run_fine_tune(job: FineTuneJob, device_index: int, show_progress_bar: bool) -> None:
    """Train as ``sfda fit`` does, and store the cost and the validation predictions."""
    settings, entry = job.settings, job.entry
    job.predictions_path.unlink(missing_ok=True)  # written last, so it marks a finished run
    seed_everything(job.seed, workers=True, verbose=False)
    data = copy(settings.data)  # shares the decoded split, but not the state of a run
    model = FineTuner(entry.model, data.num_classes, task=data.task, **vars(settings.model_options))
    low, high = entry.expected_low, entry.expected_high
    callbacks = [
        SFDACallback(
            expected_accuracy=entry.expected_accuracy,
            expected_interval=None if low is None or high is None else (low, high),
        ),
        ReachabilityCallback(every_n_epochs=1 if settings.max_epochs else 2),
        ModelCheckpoint(
            job.directory,
            job.checkpoint_path.stem,
            every_n_epochs=settings.max_epochs,
            enable_version_counter=False,
        ),
    ]
    with (
        silence_lightning(),
        annotate_disk_full_error(job.directory),
        _open_wandb_loggers(job) as wandb_loggers,
    ):
        trainer = create_quiet_trainer(
            accelerator=settings.device_type,
            devices=[device_index] if settings.device_type == "cuda" else 1,
            precision=get_default_precision(settings.device_type),
            plugins=[LightningEnvironment()],  # a run is one process, under SLURM too
            default_root_dir=job.directory,
            max_epochs=settings.max_epochs or -1,
            callbacks=callbacks,
            logger=[CSVLogger(job.directory, name="", version=""), *wandb_loggers],
            log_every_n_steps=10,
            enable_checkpointing=True,
            enable_progress_bar=show_progress_bar,
        )
        start_time = time.perf_counter()
        fit_and_reraise_signals(trainer, model, data)
        cost = {
            "parameters": entry.parameters,
            "training_seconds": time.perf_counter() - start_time,
            "images_per_second": entry.images_per_second,
        }
        for logger in wandb_loggers:
            logger.log_hyperparams({"recipe": model.recipe and asdict(model.recipe)})
        outputs = torch.cat(trainer.predict(model, data.val_dataloader())).float()  # type: ignore[arg-type]
    if not outputs.isfinite().all():
        raise ValueError("The model's predictions on the validation split are not finite.")
    predictions = outputs.argmax(1) if data.task == "classification" else outputs
    set_record_entry(job.record_path, "cost", cost)
    write_atomically(job.predictions_path, save({"predictions": predictions}))


@contextmanager
def _open_wandb_loggers(job: FineTuneJob) -> Iterator[list[Logger]]:
    """Yield a logger with a W&B run of its own, or none without a project."""
    settings, data = job.settings, job.settings.data
    if settings.wandb_project is None:
        yield []
        return
    import wandb

    config = {
        "seed": job.seed,
        "max_epochs": settings.max_epochs,
        "batch_size": data.batch_size,
        "device_type": settings.device_type,
        "splits": {name: len(split) for name, split in data.splits.datasets_by_split_name.items()},
        "triage": asdict(job.entry),
    }
    with wandb.init(
        project=settings.wandb_project,
        group=settings.wandb_group,
        name=job.name,
        job_type="fine-tune",
        config=config,
        reinit="create_new",  # the caller may have a run open
    ) as run:
        run.define_metric("*", step_metric="trainer/global_step")
        yield [WandbLogger(experiment=run)]
