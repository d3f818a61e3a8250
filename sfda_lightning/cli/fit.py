"""``sfda fit``: LightningCLI over ``FineTuner`` and ``ImageDataModule``."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, RichProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from sfda_lightning import records
from sfda_lightning.callbacks import ReachabilityCallback, SFDACallback
from sfda_lightning.callbacks.recording.base import RecordingCallback
from sfda_lightning.callbacks.recording.checkpoints import get_model_checkpoint
from sfda_lightning.callbacks.recording.identity import get_run_directory
from sfda_lightning.callbacks.recording.wandb_output import get_wandb_loggers
from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.cli.console import format_sfda_command_line, print_lines
from sfda_lightning.cli.fit_arguments import USAGE
from sfda_lightning.cli.test import format_evaluation_lines
from sfda_lightning.data import DataOptions
from sfda_lightning.data.modality import UnreadableSampleError
from sfda_lightning.deploy import evaluate
from sfda_lightning.deploy.loading import (
    check_checkpoint_resumes_model,
    resolve_ambiguous_labels_for_resume,
)
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import get_default_precision
from sfda_lightning.outputs import annotate_disk_full_error

# Lightning's warnings about settings that this command chooses deliberately.
_IGNORED_WARNINGS = (
    ".*(does not have many workers|smaller than the logging interval|LeafSpec|across ranks is zero"
    "|`tensorboardX` has been removed|in eval mode at the start of training)"
)
_EARLY_STOPPING_PATIENCE = 5  # validations; the loss often rises during the warm-up


class _EpochCountProgressBar(RichProgressBar):
    """Numbers the epochs from 1, as the diagnosis and the report do. Lightning starts at 0."""

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        super().on_train_batch_start(trainer, *args)
        if self.progress is not None and self.train_progress_bar_id is not None:
            total = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
            description = f"Epoch {trainer.current_epoch + 1}{total}"
            self.progress.update(self.train_progress_bar_id, description=description)


class _FitCLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")
        parser.link_arguments("data.task", "model.task", apply_on="instantiate")
        parser.add_lightning_class_args(SFDACallback, "sfda")
        parser.add_lightning_class_args(ReachabilityCallback, "reachability")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to resume from.")
        parser.add_argument("--early_stopping", type=bool, default=False)
        parser.add_argument("--refit", type=bool, default=False)
        parser.set_defaults({"trainer.log_every_n_steps": 10})

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        if trainer.precision is None and trainer.plugins is None:
            trainer.precision = get_default_precision(trainer.accelerator)
        if trainer.default_root_dir and trainer.get("logger.init_args.save_dir") == ".":
            trainer["logger.init_args.save_dir"] = trainer.default_root_dir
        if self.config.refit and str(trainer.strategy).startswith(("ddp_spawn", "ddp_fork")):
            raise ValueError(
                "--refit needs the first run's state in the main process. Use "
                f"`--trainer.strategy ddp`, got {trainer.strategy!r}."
            )
        data, checkpoint_path = self.config.data, self.config.ckpt_path
        if checkpoint_path and Path(checkpoint_path).is_file():
            options = DataOptions(**{key: data[key] for key in vars(DataOptions()) if key in data})
            options = resolve_ambiguous_labels_for_resume(Path(checkpoint_path), data.path, options)
            data.task, data.unlabelled = options.task, options.unlabelled
        if trainer.max_epochs is None and trainer.max_steps == -1:
            trainer.max_epochs = -1  # `FineTuner` then chooses the length
            reachability = self.config.reachability
            reachability.every_n_epochs = max(2, reachability.every_n_epochs)  # for its cost

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        trainer: Any = super().instantiate_trainer(**kwargs)
        if not self.config.trainer.callbacks:  # then any progress bar is Lightning's default
            trainer.callbacks = [
                _EpochCountProgressBar() if isinstance(item, RichProgressBar) else item
                for item in trainer.callbacks
            ]
        if self.config.model.train == "head":  # there is no training to observe
            callbacks = trainer.callbacks
            trainer.callbacks = [
                item for item in callbacks if not isinstance(item, RecordingCallback)
            ]
        if self.config.early_stopping:  # not strict, as a run may have no validation data
            stopping = EarlyStopping(
                "val/calibrated_loss", patience=_EARLY_STOPPING_PATIENCE, strict=False
            )
            trainer.callbacks.insert(0, stopping)
        return trainer


class _SaveConfigWithRun(SaveConfigCallback):
    """Save the config per run: Lightning uses one path for all W&B runs, and fails if it exists."""

    def save_config(self, trainer: Any, pl_module: Any, stage: str) -> None:
        directory = get_run_directory(trainer)
        directory.mkdir(parents=True, exist_ok=True)
        self.parser.save(self.config, directory / self.config_filename, overwrite=True)


def run_command(arguments: list[str]) -> int:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _IGNORED_WARNINGS)
        cli = _build_lightning_cli(arguments)
        with suppress(SIGTERMException):  # Lightning's exit status would be 0
            _fit_model(cli)
            if cli.config.refit and not _was_interrupted(cli):
                cli = _refit_on_all_data(cli, arguments)
        if _was_interrupted(cli):
            print("Terminated by SIGTERM.", file=sys.stderr)
            return 128 + signal.SIGTERM
        if cli.trainer.is_global_zero:
            _evaluate_and_print_fit_summary(cli)
    return 0


def _was_interrupted(cli: _FitCLI) -> bool:
    return cli.trainer.received_sigterm or cli.trainer.interrupted


def _refit_on_all_data(first: _FitCLI, arguments: list[str]) -> _FitCLI:
    """Start a second run, with the first one's choices, on the validation images too."""
    if not first.datamodule.splits.val:
        return first
    if first.trainer.is_global_zero:
        _evaluate_and_print_fit_summary(first, is_final=False)
        print_lines("", "Training again, on the validation images too.")
        for logger in get_wandb_loggers(first.trainer):
            logger.experiment.finish()  # or the next logger would share its run and directory
    cli = _build_lightning_cli([*arguments, "--ckpt_path=null", "--early_stopping=false"])
    cli.datamodule.merge_validation_into_training()
    cli.model.adopt_run_settings(first.model, cli.trainer)
    with suppress(SIGTERMException):
        _fit_model(cli)
    return cli


def _fit_model(cli: _FitCLI) -> None:
    checkpoint_path = cli.config.ckpt_path
    if checkpoint_path and Path(checkpoint_path).exists():  # it may also be "last" or a URL
        check_checkpoint_resumes_model(Path(checkpoint_path), cli.model)
    try:
        with annotate_disk_full_error(Path(cli.trainer.default_root_dir).absolute()):
            cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=checkpoint_path, weights_only=True)
    except UnreadableSampleError as error:  # a loader worker puts its traceback in the message
        message = str(error).rpartition(f"{UnreadableSampleError.__name__}: ")[2]
        raise UnreadableSampleError(message.strip()) from error


def _build_lightning_cli(arguments: list[str]) -> _FitCLI:
    # LightningCLI reads sys.argv. It is restored because DDP re-launches the script with it.
    original_argv = sys.argv
    sys.argv = [sys.argv[0], *arguments]
    try:
        return _FitCLI(
            FineTuner,
            ImageDataModule,
            run=False,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            save_config_callback=_SaveConfigWithRun,
            save_config_kwargs={"save_to_log_dir": False},
            parser_kwargs={"prog": "sfda fit", "usage": USAGE},
        )
    finally:
        sys.argv = original_argv


def _make_path_relative_to_cwd(path: str | Path) -> Path:
    path = Path(path).absolute()
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _evaluate_and_print_fit_summary(cli: _FitCLI, is_final: bool = True) -> None:
    """Evaluate the saved checkpoint, and print its metrics and the commands to run next."""
    trainer, datamodule = cli.trainer, cli.datamodule
    # Under ddp_spawn, only the datamodule's copies were split by the model's provenance.
    datamodule.select_samples(cli.model.provenance, is_same_run=True)
    splits = datamodule.splits
    best_path = getattr(get_model_checkpoint(trainer), "best_model_path", "")
    checkpoint = _make_path_relative_to_cwd(best_path) if Path(best_path).is_file() else None
    print_lines("", f"Checkpoint: {checkpoint or best_path or 'none was saved'}")
    if not splits.val and not cli.config.refit:
        print_lines(
            "There is no validation data, so the `sfda/` values and the diagnosis describe "
            "training rows, and not new data. Set --data.val_fraction above 0 to hold rows out."
        )
    model = checkpoint or cli.model
    accelerator = trainer.strategy.root_device.type
    # The data as it was read, leaks included, so that the figures are those of `sfda test`.
    data_by_title = {}
    if splits.val:
        validation = datamodule.selection.held_out or replace(datamodule.source, test=None)
        data_by_title["Validation"] = validation
    if splits.test and is_final:
        data_by_title["Test"] = datamodule.source
    for title, data in data_by_title.items():
        if cli.config.trainer.fast_dev_run:
            continue
        try:
            result = evaluate(model, data, accelerator=accelerator, progress=False)
            print_lines(*format_evaluation_lines(title, result))
        except ValueError as error:
            print_lines(f"{title} metrics are missing: {error}")
        else:
            if title == "Test":
                _log_test_metrics(trainer, result)
    if checkpoint is not None and is_final:
        print_lines("", *_format_next_commands(cli, checkpoint))


def _log_test_metrics(trainer: Any, result: dict[str, Any]) -> None:
    names = METRIC_NAMES[result["task"]], "balanced_accuracy"
    metrics = {f"test/{name}": result[name] for name in names if name in result}
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.global_step)
        logger.save()
    for callback in trainer.callbacks:
        if isinstance(callback, RecordingCallback):
            callback.record_test_metrics(metrics)


def _format_next_commands(cli: _FitCLI, checkpoint: Path) -> Iterator[str]:
    splits = cli.datamodule.splits
    run_path = _make_path_relative_to_cwd(get_run_directory(cli.trainer))
    if splits.val or splits.test:
        options = replace(cli.datamodule.options, task=None)  # the checkpoint stores the task
        command = format_sfda_command_line(
            "test", checkpoint, cli.config.data.path, *options.cli_arguments
        )
        yield f"Test in detail: {command}"
    paths = (splits.test or splits.val or splits.train).paths
    if paths:
        common_path = _make_path_relative_to_cwd(
            os.path.commonpath([path.absolute() for path in paths])
        )
        command = format_sfda_command_line(
            "predict", checkpoint, common_path, "--csv", "predictions.csv"
        )
        yield f"Predict: {command}"
    yield f"Export: {format_sfda_command_line('export', checkpoint, run_path / 'exported')}"
    if any(run_path.glob(f"*{records.RECORD_SUFFIX}")):
        yield f"See the curves: {format_sfda_command_line('report', run_path)}"
