"""Run the user's model on a fixed subset of the data."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sfda_lightning.callbacks.capture.adapter import ForwardPlan, ModelAdapter, ModelHints
from sfda_lightning.callbacks.capture.captured import CapturedBatches
from sfda_lightning.callbacks.capture.labels import BatchFunction
from sfda_lightning.callbacks.capture.planning import Planner
from sfda_lightning.runtime.batches import map_tensors
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.datasets import get_class_names, get_sample_file_paths
from sfda_lightning.runtime.isolation import use_disposable_copy, use_evaluation_context
from sfda_lightning.runtime.loaders import DataSource, move_batch_to_device
from sfda_lightning.runtime.subset import select_fixed_stratified_subset

_LOW_MEMORY_BATCH_DIVISOR = 4


def build_shared_forward_plan(
    module: LightningModule,
    source: DataSource,
    hints: ModelHints,
    collectives: Collectives,
    build_plan: Callable[[Planner], ForwardPlan | None],
) -> ForwardPlan | None:
    """Return the plan built from the first batch of the lowest rank that has data."""

    def build_local_plans() -> list[ForwardPlan | None]:
        for batch in source.iter_batches():
            with use_disposable_copy(module) as model:
                batch = map_tensors(Tensor.clone, move_batch_to_device(model, source, batch))
            plan = build_plan(Planner(module, source, batch, hints))
            return [plan and _replace_batch_fn(plan, None)]  # `batch_fn` may not be picklable
        return []

    with use_evaluation_context(module):
        local_plans = collectives.run_and_sync_errors_across_ranks(build_local_plans)
    for plan in chain.from_iterable(collectives.all_gather_object(local_plans)):
        return plan and _replace_batch_fn(plan, hints.batch_fn)
    raise ValueError(f"The {source.kind} data is empty.")


def _replace_batch_fn(plan: ForwardPlan, batch_fn: BatchFunction | None) -> ForwardPlan:
    return replace(plan, label_reader=replace(plan.label_reader, batch_fn=batch_fn))


class SubsetRunner:
    """Chooses a fixed subset and runs the model on it.

    The constructor and the methods are collective: every process must call them.

    Attributes:
        keys: The row keys of all processes, in gather order.
        groups: The group id of each row, or None if the dataset has no groups.
        files: The file path of each row, or None where it is unknown.
    """

    def __init__(
        self,
        module: LightningModule,
        adapter: ModelAdapter,
        max_samples: int,
        collectives: Collectives,
    ) -> None:
        self.trainer: Trainer = module.trainer
        self.adapter = adapter
        self.plan = adapter.plan
        self.source = adapter.source
        self.collectives = collectives
        with self.isolate_module(module) as model:
            read_strata = partial(self._read_stratification_labels, model)
            self.subset = select_fixed_stratified_subset(
                self.source, max_samples, read_strata, collectives
            )
        self.keys = collectives.all_gather_on_cpu(self.subset.keys)[0]
        groups: list[Any] = collectives.all_gather_object(self.subset.groups)
        self.groups = None if any(shard is None for shard in groups) else torch.cat(groups)
        local_files: list[str | None] = [None] * len(self.subset.keys)
        if self.subset.indices is not None:
            local_files = get_sample_file_paths(self.source.dataset, self.subset.indices.tolist())
        self.file_paths = list(chain.from_iterable(collectives.all_gather_object(local_files)))
        self.class_names = get_class_names(self.source.dataset)

    @property
    def description(self) -> str:
        """A phrase that names the scored features and rows."""
        sources, index = self.plan.feature_sources, self.source.index
        layers = ", ".join(repr(source.layer) for source in sources) or "feature_fn"
        features = sources[0] if len(sources) == 1 else f"the output of {layers}"
        data = {
            "validation": "validation data" if index is None else f"validation loader {index}",
            "training": "a fixed subset of the training data, as there is no validation data",
            "given": "the given dataloader",
        }[self.source.kind]
        return f"{features} on {len(self.keys):,} rows of {data}"

    def compute_subset_fingerprint(self, labels: Tensor) -> str:
        """Return a hash of the subset's rows that does not depend on the model."""
        order = self.keys.argsort()
        files = [Path(self.file_paths[row] or "").name for row in order.tolist()]
        # In-memory inputs have no file names, but no model-specific transform has modified them.
        inputs = getattr(self.source.dataset, "tensors", [None])[0]
        has_inputs = isinstance(inputs, Tensor) and len(inputs) > 0
        first_values = inputs[0].flatten()[:64].tolist() if has_inputs else None
        metadata = self.source.kind == "training", self.class_names, files, labels[order].tolist()
        return f"{zlib.crc32(ascii((metadata, first_values)).encode()):08x}"

    def isolate_module(self, module: LightningModule) -> AbstractContextManager[LightningModule]:
        """Return a context manager that yields a disposable copy of ``module``."""
        return use_disposable_copy(module, self.collectives)

    def iter_batches(
        self, model: LightningModule, save_memory: bool = False
    ) -> Iterator[tuple[Any, Tensor]]:
        """Yield each batch on the model's device, with a mask of its rows in the subset."""
        divisor = _LOW_MEMORY_BATCH_DIVISOR if save_memory else 1
        subset = replace(self.subset, batch_size=max(1, self.subset.batch_size // divisor))
        return subset.iter_batches_with_subset_mask(
            partial(move_batch_to_device, model, self.source), self.plan.label_reader
        )

    def capture_subset_in_extra_pass(
        self, module: LightningModule, save_memory: bool = False
    ) -> CapturedBatches:
        """Run the model on the whole subset, outside Lightning's loops."""
        captured = CapturedBatches(self.plan.label_reader.task, on_cpu=save_memory)

        def capture_batches() -> None:
            for batch, mask in self.iter_batches(model, save_memory):
                labels = self.plan.label_reader(batch)
                captured.store_masked_batch_rows(
                    *self.adapter.extract_features(model, batch), labels, mask
                )

        with self.isolate_module(module) as model:
            self.collectives.run_and_sync_errors_across_ranks(capture_batches)
        return captured

    def _read_stratification_labels(self, model: LightningModule, batch: Any) -> Tensor:
        # Transfer hooks may restructure a batch, so labels are read after them, as in a step.
        labels = self.plan.label_reader(move_batch_to_device(model, self.source, batch))
        return labels if labels.ndim == 1 else labels.new_zeros(len(labels), dtype=torch.int64)
