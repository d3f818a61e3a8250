"""Compare backbones by fine-tuning those that triage ranks highest."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from sfda_lightning.backbones import ModelOptions
from sfda_lightning.choices import Crop, Task, check_positive
from sfda_lightning.comparison.choice import rank_finished_runs, record_test_result
from sfda_lightning.comparison.job import FineTuneJob
from sfda_lightning.comparison.planning import SharedSettings, resolve_model_directory
from sfda_lightning.comparison.result import Comparison
from sfda_lightning.comparison.scheduling import run_unfinished_jobs
from sfda_lightning.data import Data, DataOptions
from sfda_lightning.deploy import evaluate
from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.extraction.processes import launch_job_on_devices
from sfda_lightning.finetune import ImageDataModule
from sfda_lightning.outputs import check_output_path_is_safe_to_write
from sfda_lightning.ranking.triage import triage
from sfda_lightning.records import read_runs
from sfda_lightning.report.page import write_html_report
from sfda_lightning.report.verdicts.verdict import Verdict

_DEFAULT_TOP_K = 3


def compare(
    data: Data | ImageDataModule,
    models: str | Sequence[str] | None = None,
    *,
    top_k: int | None = None,
    seed_count: int = 1,
    max_epochs: int | None = None,
    image_size: int | None = None,
    crop: Crop | None = None,
    max_params: float | None = None,
    label: str | None = None,
    task: Task | None = None,
    images: str | os.PathLike | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    unlabelled: str | None = None,
    output: str | os.PathLike = "sfda-compare",
    wandb: str | None = None,
    accelerator: str = "auto",
    devices: int = 1,
    progress: bool = True,
) -> Comparison:
    """Fine-tune triage's best models on one split, choose a winner, and write the report.

    The winner is chosen on the validation split, and only it is run on the test split. A finished
    run in ``output`` is reused if its data, weights and settings are the same.

    Args:
        data: What ``triage`` takes, or an ``ImageDataModule``.
        models: Model names or timm wildcards. By default triage's shortlist.
        top_k: The number of models to fine-tune. By default all ``models``, or else 3.
        seed_count: The number of runs of each model, with seeds from 0. They share the split.
        max_epochs: The length of each run. By default ``FineTuner`` chooses it.
        image_size, crop, max_params: As in :func:`~sfda_lightning.triage`.
        label, task, images, path_column, split_column, group_column, unlabelled: Override what is
            inferred about the data. See :func:`~data.read_data`.
        output: The directory of the runs and the report.
        wandb: Log each fine-tune to this W&B project, in one group.
        accelerator: ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"mps"``.
        devices: The number of fine-tunes to run at once, each in a process with its own GPU.
        progress: Show what was read, and each run's progress.

    Returns:
        The comparison. A model that cannot be loaded or trained is listed under its ``failed``.
    """
    check_positive(top_k=top_k, seed_count=seed_count, max_epochs=max_epochs, devices=devices)
    model_options = ModelOptions(image_size, crop)
    names = models if isinstance(models, list | tuple) else [models]
    if models is not None and not all(isinstance(name, str) for name in names):
        raise TypeError("`models` must be a list of names. Train your own module with `FineTuner`.")
    device_type = _resolve_device_type(accelerator, devices)
    output_directory = Path(output).expanduser()
    report_path = output_directory / "report.html"
    check_output_path_is_safe_to_write(report_path, "report")
    options = DataOptions(label, task, images, path_column, split_column, group_column, unlabelled)
    datamodule = _create_datamodule(data, options)
    splits = datamodule.splits
    if not splits.val:
        raise ValueError("`data` has no validation images to choose by. Add a val split.")

    ranking = triage(
        replace(splits, val=None, test=None),
        models,
        max_params=max_params,
        accelerator=accelerator,
        progress=progress,
        **vars(model_options),
    )
    settings = SharedSettings(datamodule, model_options, max_epochs, device_type, wandb)
    jobs: list[FineTuneJob] = []
    failed = list(ranking.failed)
    for entry in ranking.ranking[: top_k or (None if models else _DEFAULT_TOP_K)]:
        try:
            parent = resolve_model_directory(entry.model, settings, output_directory / "runs")
        except Exception as error:
            failed.append(ModelFailure.from_error(entry.model, error))
            continue
        for seed in range(seed_count):
            jobs.append(FineTuneJob(settings, entry, seed, parent / f"seed-{seed}"))
    failed += run_unfinished_jobs(jobs, devices, progress)
    jobs = [job for job in jobs if job.is_finished]
    if not jobs:
        reasons = " ".join(f"{failure.model}: {failure.error}" for failure in failed)
        raise ValueError(f"No model could be fine-tuned. {reasons}")

    runs, p_values = rank_finished_runs(jobs, splits.val)
    test = None
    notes = []
    if splits.test:
        try:
            checkpoint_path = runs[0].checkpoint_path
            test = evaluate(
                checkpoint_path, datamodule.source, accelerator=accelerator, progress=False
            )
        except ValueError as error:
            notes.append(f"Test metrics are missing: {error}")
    record_test_result(jobs, runs[0], test)
    group = settings.wandb_group
    comparison = Comparison(
        runs, p_values, len(splits.val), test, failed, notes, ranking, report_path, group
    )
    verdict = Verdict(comparison.summary, [], [f"Its checkpoint is {runs[0].checkpoint_path}"])
    records = read_runs(job.directory for job in jobs)
    write_html_report(report_path, records, ranking.to_dict(), verdict=verdict)
    if wandb and group:
        from sfda_lightning.report.wandb_comparison import log_comparison_to_wandb

        log_comparison_to_wandb(records, wandb, group, verdict)
    return comparison


def _resolve_device_type(accelerator: str, devices: int) -> str:
    device_type = launch_job_on_devices(lambda device, _: device.type, accelerator, 1, 1)
    if device_type != "cpu" and devices > torch.accelerator.device_count():
        raise ValueError(
            f"`devices` must be at most the number of {device_type} devices, "
            f"{torch.accelerator.device_count()}, got {devices}."
        )
    return device_type


def _create_datamodule(data: Data | ImageDataModule, options: DataOptions) -> ImageDataModule:
    if not isinstance(data, ImageDataModule):
        return ImageDataModule(data, **options.specified_options)
    if names := list(options.specified_options):
        raise ValueError(f"`data` is an ImageDataModule, so pass {names} to its constructor.")
    return data
