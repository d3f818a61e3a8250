"""Summaries, tables and figures for runs that log to Weights & Biases."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.statistics.frozen_comparison import SubsetSnapshot
from sfda_lightning.callbacks.statistics.prediction_errors import (
    format_label_or_prediction,
    select_hardest_rows,
)
from sfda_lightning.callbacks.statistics.run_comparison import RunComparison
from sfda_lightning.records import Record
from sfda_lightning.runtime.compat import get_logger_prefix, list_nested_tensors

WandbTable = tuple[list[str], list[list[Any]]]  # the header and the rows


def get_wandb_loggers(trainer: Trainer) -> list[Any]:
    # Match by name, because `lightning.pytorch` and `pytorch_lightning` define separate classes.
    return [
        logger
        for logger in trainer.loggers
        if any(base.__name__ == "WandbLogger" for base in type(logger).__mro__)
    ]


@dataclass(frozen=True)
class WandbWriter:
    """Writes one callback's outputs. Each table, image and figure can fail without the others.

    Attributes:
        prefix: The callback's prefix, which follows the logger's own in each key.
        step: The step of the tables' and figures' rows.
        warn_on_error: Takes a description of an action, and turns its exception into a warning.
    """

    trainer: Trainer
    prefix: str
    step: int
    warn_on_error: Callable[[str], AbstractContextManager[None]]

    @property
    def _loggers(self) -> list[Any]:
        return get_wandb_loggers(self.trainer) if self.trainer.is_global_zero else []

    def update_summary(self, values: dict[str, Any]) -> None:
        """Add the ``values`` that are not None to each W&B run's summary."""
        for logger in self._loggers:
            # `log_metrics` adds the logger's prefix to history keys, but the summary bypasses it.
            prefixes = filter(None, [get_logger_prefix(logger), self.prefix])
            prefix = logger.LOGGER_JOIN_CHAR.join(prefixes)
            entries = {
                f"{prefix}/{key}": value for key, value in values.items() if value is not None
            }
            with self.warn_on_error("update the W&B summary"):
                logger.experiment.summary.update(entries)

    def log_figures(self, record: Record) -> None:
        """Log the figures that ``sfda report`` draws for ``record``."""
        if not self._loggers:
            return
        with self.warn_on_error("send the figures to W&B"):
            # matplotlib is slow to import
            from sfda_lightning.report.figures.single_run import list_panel_plotters

            for plot_panel in list_panel_plotters(record):
                with self.warn_on_error("send a figure to W&B"):
                    self._log_panel(plot_panel())

    def log_tables(
        self,
        runner: SubsetRunner,
        comparison: RunComparison,
        record: Record,
        module: LightningModule,
        log_images: bool,
    ) -> None:
        """Log the findings, the classes and the hardest samples. All processes call it."""
        snapshot = comparison.snapshot
        inputs: dict[int, Tensor] = {}
        if log_images and get_wandb_loggers(self.trainer):
            with self.warn_on_error("load the hardest samples' images"):
                inputs = _all_gather_hardest_images(runner, snapshot, module)
        if not self._loggers:
            return
        self._log_table("findings", partial(_build_findings_table, record))
        if snapshot is None:
            return
        is_comparable = len(set(record["definitions"])) == 1
        difficulty = comparison.frozen_comparison.state.get("difficulty") if is_comparable else None
        candidates = {
            "frozen_confidence": None if difficulty is None else 1 - difficulty,
            "confidence": snapshot.confidence,
            "accuracy": snapshot.is_correct,
        }
        columns = {key: values.double() for key, values in candidates.items() if values is not None}
        images = {}
        for key, pixels in inputs.items():
            with self.warn_on_error("convert a sample to a W&B image"):
                images[key] = _convert_to_wandb_image(pixels)
        arguments = runner, snapshot, columns
        self._log_table("hardest", partial(_build_hardest_samples_table, *arguments, images))
        if snapshot.task == "classification":
            self._log_table("classes", partial(_build_per_class_metrics_table, *arguments))

    def _log_panel(self, panel: Any) -> None:
        if panel is None or panel.figure is None:
            return
        key = f"{self.prefix}/figures/{panel.key}"
        pixels = panel.render_rgb_array()
        for logger in self._loggers:
            logger.log_image(key, [pixels], step=self.step, caption=[panel.caption])

    def _log_table(self, name: str, build_table: Callable[[], WandbTable]) -> None:
        key = f"{self.prefix}/{name}"
        for logger in self._loggers:
            with self.warn_on_error(f"send the table {key} to W&B"):
                logger.log_table(key, *build_table(), step=self.step)


def _build_findings_table(record: Record) -> WandbTable:
    header = ["kind", "epoch", "message", "advice"]
    return header, [[finding[key] for key in header] for finding in record["diagnosis"]]


def _convert_to_wandb_image(pixels: Tensor) -> Any:
    """Scale ``pixels`` of shape (channels, height, width) to 8 bits: RGB, or else grayscale."""
    import wandb

    if len(pixels) != 3:
        pixels = pixels.mean(0, keepdim=True)
    pixels = pixels - pixels.min()
    pixels = (pixels * (255 / pixels.max().clamp(min=1e-9))).byte()
    return wandb.Image(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy())


def _build_per_class_metrics_table(
    runner: SubsetRunner, snapshot: SubsetSnapshot, columns: dict[str, Tensor]
) -> WandbTable:
    rows = []
    for label in snapshot.labels[snapshot.scored_row_mask].unique():
        mask = snapshot.scored_row_mask & (snapshot.labels == label)
        means = [values[mask].mean().item() for values in columns.values()]
        rows.append(
            [
                format_label_or_prediction(label, snapshot, runner.class_names),
                int(mask.sum()),
                *means,
            ]
        )
    return ["class", "samples", *columns], rows


def _build_hardest_samples_table(
    runner: SubsetRunner,
    snapshot: SubsetSnapshot,
    columns: dict[str, Tensor],
    images: dict[int, Any],
) -> WandbTable:
    """File names can be as sensitive as images, so they are included only with ``images``."""
    rows = []
    for row in select_hardest_rows(snapshot).tolist():
        index = int(snapshot.gathered_indices[row])
        key = int(runner.keys[index])
        label = format_label_or_prediction(snapshot.labels[row], snapshot, runner.class_names)
        cells: list[Any] = [key, label, *(values[row].item() for values in columns.values())]
        if images:
            cells.append(images.get(key))
            cells.append(Path(runner.file_paths[index] or "").name)
        rows.append(cells)
    return ["row", "class", *columns, *(["image", "file"] if images else [])], rows


def _all_gather_hardest_images(
    runner: SubsetRunner, snapshot: SubsetSnapshot | None, module: LightningModule
) -> dict[int, Tensor]:
    """Return the hardest samples' model inputs by key, from the processes that hold them."""
    collectives = runner.collectives
    hardest_keys = []
    if snapshot is not None:  # only the first process has one
        indices = snapshot.gathered_indices[select_hardest_rows(snapshot)]
        hardest_keys = runner.keys[indices].tolist()
    requested_keys = set(collectives.all_gather_object(hardest_keys)[0])
    local_keys = iter(runner.subset.keys.tolist())
    local_images: dict[int, Tensor] = {}

    def collect_local_hardest_images() -> None:
        for batch, mask in runner.iter_batches(model):
            inputs = runner.plan.label_reader.split_batch(batch)[0]
            images = [tensor for tensor in list_nested_tensors(inputs) if tensor.ndim == 4]
            for index, key in zip(mask.nonzero()[:, 0].tolist(), local_keys, strict=False):
                if key in requested_keys and images:
                    local_images[key] = images[0][index].float().cpu().clone()

    with runner.isolate_module(module) as model:
        collectives.run_and_sync_errors_across_ranks(collect_local_hardest_images)
    gathered = collectives.all_gather_object(local_images)
    return {key: image for images in gathered for key, image in images.items()}
