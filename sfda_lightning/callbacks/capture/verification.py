"""Adjust a plan until each row that it captures belongs to its sample, or else reject it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sfda_lightning.callbacks.capture.adapter import ForwardPlan, ModelAdapter
from sfda_lightning.callbacks.capture.correspondence import (
    Correspondence,
    RowMismatchError,
    RowProbe,
    contains_rows,
)
from sfda_lightning.callbacks.capture.hooks import FeatureSource, RowLayout, list_row_layouts
from sfda_lightning.callbacks.capture.labels import LabelReader, iter_tensors_with_paths
from sfda_lightning.callbacks.capture.trace import Trace
from sfda_lightning.runtime.batches import map_tensors, select_batch_rows_to_device
from sfda_lightning.runtime.isolation import use_disposable_copy
from sfda_lightning.runtime.loaders import DataSource, move_batch_to_device

_PROBE_SAMPLE_COUNT = 8


def select_probe_batch(
    model: LightningModule, source: DataSource, batch: Any, reader: LabelReader
) -> Any:
    """Return ``batch``, or random rows if it has a constant field, by which sorting is a no-op."""
    batch_size = len(reader(batch))
    fields = [
        tensor for _, tensor in iter_tensors_with_paths(batch) if tensor.shape == (batch_size,)
    ]
    has_constant_field = batch_size > 1 and any(len(set(field.tolist())) == 1 for field in fields)
    if has_constant_field and source.is_map_style_loader:
        indices = np.random.default_rng(0).permutation(len(source.dataset))[:batch_size].tolist()
        with suppress(Exception):  # a batch sampler may group the rows that can be collated
            (loaded,) = source.iter_batches(indices, batch_size)
            return map_tensors(Tensor.clone, move_batch_to_device(model, source, loaded))
    return batch


class PlanVerifier:
    """Verifies plans for one method. ``head_trace`` is the part of ``trace`` behind the head."""

    def __init__(
        self,
        module: LightningModule,
        model: LightningModule,
        source: DataSource,
        batch: Any,
        traces: tuple[Trace, Trace],
    ) -> None:
        self._module = module
        self._model = model  # a disposable copy of `module`
        self._source = source
        self._batch = batch
        self._trace, self._head_trace = traces

    def verify_plan(
        self, plan: ForwardPlan, supervised_layout: RowLayout | None, is_supervised: bool
    ) -> ForwardPlan:
        """Return ``plan`` with the calls and rows that belong to the samples, or a fallback.

        Raises:
            RowMismatchError: If there are no such rows.
        """
        calls = [self._list_candidate_calls(source) for source in plan.hooked_sources]
        first_choice = plan.replace_hooked_sources([candidates[0] for candidates in calls])
        comparisons = self._head_trace.comparisons
        if not _can_select_samples(self._batch, plan.label_reader):
            if any(item.is_target_reordered for item in comparisons[:1]):
                raise RowMismatchError
            return first_choice
        probed_plan = plan
        if calls:
            sources = tuple(source for candidates in calls for source in candidates)
            probed_plan = replace(plan, feature_sources=sources, output_source=None)
        select_plan = partial(_select_plan, plan, calls, supervised_layout, is_supervised)
        probe = self._create_probe(probed_plan, self._compute_rows)
        selected = select_plan(probe)
        if selected is None and not probe.is_reproducible():
            selected = select_plan(self._create_probe(probed_plan, self._compute_rows_on_new_copy))
        # Sorting by a label that is rare does not change the order of most batches.
        is_sorted = any(item.origin.is_ordered_by_labels for item in comparisons[:1])
        is_complete = selected and bool(selected.output_source) == bool(plan.output_source)
        if is_sorted or not is_complete:
            selected = self._find_equivalent_plan(first_choice, probe) or selected
        if selected is None:
            for source in plan.hooked_sources:
                if source.layer not in self._trace.first_calls:
                    raise ValueError(f"Layer {source.layer!r} did not run.")
            raise RowMismatchError
        return selected

    def _list_candidate_calls(self, source: FeatureSource) -> list[FeatureSource]:
        """Return the calls that lead to the head's loss, or else all, with the likeliest first."""
        calls = [call for call in self._trace.calls if call.name == source.layer]
        origins = [item.origin for item in self._head_trace.comparisons if item.origin.reads_inputs]
        candidates = [call for origin in origins for call in calls if call.is_upstream_of(origin)]
        candidates = candidates or sorted(calls, key=lambda call: not call.origin.reads_inputs)
        indices = dict.fromkeys(call.index for call in candidates) or [0]
        call_count = None if self._trace.error else len(calls)
        return [replace(source, call_index=index, call_count=call_count) for index in indices]

    def _create_probe(self, plan: ForwardPlan, compute_rows: Callable[..., Any]) -> RowProbe:
        reader = plan.label_reader
        labels = reader(self._batch).cpu()
        # Evenly spaced in the order of the labels, so that the rarest class is likely included.
        rows = labels.reshape(len(labels), -1)[:, 0].argsort(stable=True)
        count = min(len(rows), _PROBE_SAMPLE_COUNT)
        positions = torch.linspace(0, len(rows) - 1, count, device="cpu").round().long()
        create_probe = partial(
            RowProbe, partial(compute_rows, plan), self._batch, reader, self._model.device
        )
        with suppress(Exception):  # the model may have a fixed batch size
            probe = create_probe(rows[positions])
            probe.get_original_rows()
            return probe
        return create_probe(rows)

    def _compute_rows(
        self, plan: ForwardPlan, batch: Any, model: LightningModule | None = None
    ) -> Sequence[Tensor | None]:
        """Return all rows of each hooked source, or else the loss's arguments."""
        model = model or self._model
        if not plan.hooked_sources:
            adapter = ModelAdapter(plan, self._source)
            outputs, targets = adapter.compute_outputs_and_targets(model, batch)
            return [torch.cat([outputs.float(), targets.reshape(len(targets), -1).float()], 1)]
        plan = replace(plan, feature_sources=plan.hooked_sources, output_source=None)
        adapter = ModelAdapter(plan, self._source)
        if plan.runs_single_samples:
            plan = replace(plan, runs_single_samples=False)
            samples = adapter.split_into_samples(model, batch)
            columns = zip(*(self._compute_rows(plan, sample) for sample in samples), strict=True)
            return [torch.cat(column) for column in columns]
        hooks = adapter.run_step_with_feature_hooks(model, batch, masks_padding=False)
        return [hook.features for hook in hooks.feature_hooks]

    def _compute_rows_on_new_copy(self, plan: ForwardPlan, batch: Any) -> Sequence[Tensor | None]:
        """Start from the same state each time, as a private generator or a queue requires."""
        random_state = torch.get_rng_state()
        with use_disposable_copy(self._module) as model:
            torch.set_rng_state(random_state)  # which differs between trials
            return self._compute_rows(plan, batch, model)

    def _find_equivalent_plan(self, plan: ForwardPlan, probe: RowProbe) -> ForwardPlan | None:
        """Return a plan that yields the same rows as ``plan`` does, in the batch's order."""
        step_rows = self._compute_rows(plan, probe.select_original_batch())
        single_plan = replace(plan, runs_single_samples=True)  # one sample has only one order
        single_rows = self._compute_verified_rows(single_plan)
        has_same_rows = partial(_has_same_rows, probe.sample_count)
        # `forward` is faster, but may lack the step's preprocessing.
        if plan.method != "forward" and plan.hooked_sources:
            sources = [replace(source, call_index=0) for source in plan.hooked_sources]
            forward_plan = replace(plan.replace_hooked_sources(sources), method="forward")
            rows = self._compute_verified_rows(forward_plan)
            if has_same_rows(rows, step_rows) or has_same_rows(rows, single_rows):
                return forward_plan
        return single_plan if has_same_rows(single_rows, step_rows) else None

    def _compute_verified_rows(self, plan: ForwardPlan) -> Sequence[Tensor | None]:
        """Return the rows of the probe's samples, or [] unless each belongs to its sample."""
        with suppress(Exception):  # the module may have no `forward`, or need several samples
            probe = self._create_probe(plan, self._compute_rows)
            rows = probe.get_original_rows()
            results = [
                probe.measure_correspondence(index, RowLayout()) for index in range(len(rows))
            ]
            feature_results = results[: len(plan.feature_sources)]
            if all(results) and Correspondence.UNOBSERVABLE not in feature_results:
                return rows
        return []


def _has_same_rows(
    sample_count: int, first: Sequence[Tensor | None], second: Sequence[Tensor | None]
) -> bool:
    """Whether each tensor of ``first`` has a row per sample, and includes those of ``second``."""
    return len(first) == len(second) > 0 and all(
        candidates is not None
        and rows is not None
        and candidates.shape == (sample_count, rows.shape[1])
        and contains_rows(candidates, rows)
        for candidates, rows in zip(first, second, strict=True)
    )


def _select_plan(
    plan: ForwardPlan,
    calls: list[list[FeatureSource]],
    supervised_layout: RowLayout | None,
    is_supervised: bool,
    probe: RowProbe,
) -> ForwardPlan | None:
    """Choose a call and a layout for each source. An output that has none is removed."""
    if not calls:
        return plan if probe.measure_correspondence(0, RowLayout()) else None
    probed_sources = [source for candidates in calls for source in candidates]

    def select_source(candidates: list[FeatureSource], is_output: bool) -> FeatureSource | None:
        unobservable_source = None
        for source in candidates:
            index = probed_sources.index(source)
            rows = probe.get_original_rows()[index]
            layouts = [RowLayout(), *filter(None, [supervised_layout])]
            if rows is not None and not is_output and len(rows) > probe.sample_count:
                layouts += _list_view_layouts(len(rows), probe.sample_count, is_supervised)
            for layout in layouts:
                result = probe.measure_correspondence(index, layout)
                if result == Correspondence.VERIFIED:
                    return replace(source, layout=layout)
                if result == Correspondence.UNOBSERVABLE:
                    unobservable_source = unobservable_source or replace(source, layout=layout)
        return unobservable_source

    feature_count = len(plan.feature_sources)
    sources = [select_source(item, index == feature_count) for index, item in enumerate(calls)]
    if None in sources[: feature_count or 1]:
        return None
    return plan.replace_hooked_sources([source for source in sources if source])


def _list_view_layouts(row_count: int, batch_size: int, is_supervised: bool) -> list[RowLayout]:
    """A classifier's views are averaged. Of a self-supervised model's, the first is used."""
    view_count = row_count // batch_size
    averages = [RowLayout(view_count, None, is_adjacent) for is_adjacent in (False, True)]
    return [*(averages if is_supervised else []), *list_row_layouts(row_count, batch_size)]


def _can_select_samples(batch: Any, reader: LabelReader) -> bool:
    """Whether selecting rows selects the inputs, unlike in graphs or time-major sequences."""
    labels = reader.split_batch(batch)[1]
    if len(labels) == 1:
        return True
    rows = torch.zeros(1, dtype=torch.int64, device="cpu")
    sample = select_batch_rows_to_device(batch, rows, len(labels), labels.device)
    sample_size = _count_elements(sample) - labels[:1].numel()
    return sample_size <= 0.75 * (_count_elements(batch) - labels.numel())


def _count_elements(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape))
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(_count_elements, value)) if isinstance(value, tuple | list) else 1
