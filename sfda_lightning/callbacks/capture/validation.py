"""Capture the subset's features while Lightning runs its validation loop."""

import math
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from sfda_lightning.callbacks.capture.adapter import ModelAdapter, ModelHints
from sfda_lightning.callbacks.capture.captured import CapturedBatches
from sfda_lightning.callbacks.capture.hooks import FeatureHooks
from sfda_lightning.callbacks.capture.planning import Planner
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner, build_shared_forward_plan
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.loaders import (
    get_training_loader_source,
    get_validation_loader_source,
    wrap_user_dataloader,
)

_DEFAULT_MAX_SAMPLES = {"validation": 10_000, "given": 10_000, "training": 2_000}


class ValidationCapture:
    """The callback's interface to a validation run. This base class captures nothing.

    No method raises. If a run returns no batches, the callback makes an extra pass over the subset
    and reports any error from that pass.
    """

    follows_validation = False  # if false, the callback scores after each training epoch
    _captured: CapturedBatches | None = None

    def start_validation_capture(self, module: LightningModule, collect: bool) -> None:
        """Begin a validation run, and capture its batches if ``collect`` is true."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        """Run before ``validation_step``."""

    def on_validation_batch_end(self) -> None:
        """Run after ``validation_step``."""

    def finish_validation_capture(self) -> CapturedBatches | None:
        """End the run and return its batches, or None if any of them failed."""
        captured = self._captured
        self._captured = None
        return captured


class HookCapture(ValidationCapture):
    """Copies the features out of the user's ``validation_step``, so no extra pass is needed."""

    def __init__(self, runner: SubsetRunner) -> None:
        self._runner = runner
        self._hooks = FeatureHooks(runner.plan.feature_sources, runner.plan.output_source)
        self._hook_stack = ExitStack()
        self._labels: Tensor | None = None
        self._row_offset = 0

    def start_validation_capture(self, module: LightningModule, collect: bool) -> None:
        # Attach even if `collect` is false: compiled code keeps the hooks of its first run.
        self._hook_stack.enter_context(self._hooks.register_feature_hooks(module, stop_early=False))
        self._captured = CapturedBatches(self._runner.plan.label_reader.task) if collect else None
        self._row_offset = 0

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        self._hooks.clear_captured_features(batch)
        self._labels = None
        if self._captured is not None and dataloader_idx == (self._runner.source.index or 0):
            try:
                self._labels = self._runner.plan.label_reader(batch)
            except Exception:
                self._captured = None

    def on_validation_batch_end(self) -> None:
        if self._captured is None or self._labels is None:
            return
        batch_size = len(self._labels)
        mask = self._runner.subset.get_subset_mask_for_batch(self._row_offset, batch_size)
        self._row_offset += batch_size
        try:
            self._captured.store_masked_batch_rows(
                *self._hooks.pop_features_and_outputs(batch_size), self._labels, mask
            )
        except Exception:
            self._captured = None

    def finish_validation_capture(self) -> CapturedBatches | None:
        self._hook_stack.close()
        self._hooks.clear_captured_features()
        return super().finish_validation_capture()


class ExtraPassCapture(ValidationCapture):
    """Makes an extra pass over the subset just before the first validation batch.

    At that point ``WeightAveraging`` has swapped in its weights, regardless of callback order.
    """

    def __init__(self, runner: SubsetRunner) -> None:
        self._runner = runner
        self._module: LightningModule | None = None

    def start_validation_capture(self, module: LightningModule, collect: bool) -> None:
        self._module = module if collect else None

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        if self._module is not None and batch_idx == dataloader_idx == 0:
            with suppress(Exception):
                self._captured = self._runner.capture_subset_in_extra_pass(self._module)


def build_runner_and_capture(
    module: LightningModule,
    hints: ModelHints,
    dataloader: Iterable | None,
    dataloader_idx: int,
    max_samples: int | None,
    collectives: Collectives,
) -> tuple[SubsetRunner, ValidationCapture] | None:
    """Choose the data, the features and the capture strategy; return None without data."""
    trainer = module.trainer
    validation = get_validation_loader_source(trainer, dataloader_idx)
    batch_counts = collectives.all_gather_object(validation.batch_count if validation else 0)
    source = validation if any(batch_counts) else None
    if dataloader is not None:
        source = wrap_user_dataloader(trainer, dataloader)
    if source is None and trainer.train_dataloader is None:
        return None
    source = source or get_training_loader_source(trainer)
    plan = build_shared_forward_plan(
        module, source, hints, collectives, Planner.plan_feature_extraction
    )
    assert plan is not None
    adapter = ModelAdapter(plan, source, hints.feature_fn)
    max_samples = max_samples or _DEFAULT_MAX_SAMPLES[source.kind]
    runner = SubsetRunner(module, adapter, max_samples, collectives)
    capture = _choose_capture_strategy(runner, batch_counts)
    # A process without validation batches never reaches the validation hooks.
    capture.follows_validation = all(batch_counts)
    return runner, capture


def _choose_capture_strategy(runner: SubsetRunner, batch_counts: list[float]) -> ValidationCapture:
    """Return the cheapest applicable strategy, given the validation batch count of each rank."""
    if not all(batch_counts):
        return ValidationCapture()
    is_validation = runner.source.kind == "validation" and runner.plan.method == "validation_step"
    if (
        is_validation
        and runner.subset.loader_mask is not None
        and not runner.plan.runs_single_samples
    ):
        return HookCapture(runner)
    # All processes must join an extra pass, but a stream may be empty on one of them.
    if runner.collectives.is_single_process or math.inf not in batch_counts:
        return ExtraPassCapture(runner)
    return ValidationCapture()
