"""Run a step of the user's model on a batch, and read its features and outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sfda_lightning.callbacks.capture.hooks import (
    FeatureHooks,
    FeatureSource,
    copy_as_at_least_float32,
)
from sfda_lightning.callbacks.capture.labels import (
    DEFAULT_IGNORE_INDEX,
    BatchFunction,
    LabelReader,
    find_attention_mask,
)
from sfda_lightning.callbacks.capture.losses import StopAtLoss
from sfda_lightning.choices import Task
from sfda_lightning.runtime.batches import select_batch_rows_to_device
from sfda_lightning.runtime.isolation import StopForward, bind_function_to_copy
from sfda_lightning.runtime.loaders import DataSource
from sfda_lightning.runtime.pooling import pool_features

FeatureFunction = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class ModelHints:
    """The callback arguments that describe the model. Omitted ones are inferred by tracing."""

    layers: Sequence[str] = ()
    head: str | None = None
    feature_fn: FeatureFunction | None = None
    batch_fn: BatchFunction | None = None
    task: Task | None = None
    ignore_index: int | None = DEFAULT_IGNORE_INDEX


@dataclass(frozen=True)
class ForwardPlan:
    """How to get labels, features and predictions from a batch. Picklable, unlike the hints."""

    method: str  # "validation_step", "forward", "training_step" or "feature_fn"
    label_reader: LabelReader
    feature_sources: tuple[FeatureSource, ...] = ()
    output_source: FeatureSource | None = None  # the output that predicts the labels
    is_output_guessed: bool = False  # no traced operation compared the output with the labels
    loss_index: int | None = None  # read the predictions from this loss call instead of a layer
    # For each feature source, the weighted layers that run between the previous source and it.
    stages: tuple[tuple[str, ...], ...] = ()
    head_layers: tuple[str, ...] = ()
    skips_hidden_layers: bool = False  # the features are the input of an inferred MLP head
    is_inside_head: bool = False  # `ModelHints.head` is the last layer of an MLP
    runs_single_samples: bool = False  # because the step reorders a larger batch
    needs_gradients: bool = False  # the step fails without autograd

    @property
    def output_layer(self) -> str | None:
        return None if self.output_source is None else self.output_source.layer

    @property
    def hooked_sources(self) -> tuple[FeatureSource, ...]:
        """The feature sources, then the output source if there is one."""
        return (*self.feature_sources, *filter(None, [self.output_source]))

    def replace_hooked_sources(self, sources: Sequence[FeatureSource]) -> ForwardPlan:
        count = len(self.feature_sources)
        output_source = next(iter(sources[count:]), None)
        return replace(self, feature_sources=tuple(sources[:count]), output_source=output_source)


@dataclass(frozen=True)
class ModelAdapter:
    """Executes a ``ForwardPlan`` on the user's batches."""

    plan: ForwardPlan
    source: DataSource
    feature_fn: FeatureFunction | None = None

    def extract_features(
        self, module: LightningModule, batch: Any
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the features of each scored layer, and the head's output if there is one."""
        batch_size = len(self.plan.label_reader(batch))
        if self.plan.runs_single_samples and batch_size > 1:
            samples = self.split_into_samples(module, batch)
            layers, heads = zip(
                *(self.extract_features(module, item) for item in samples), strict=True
            )
            has_outputs = all(outputs is not None for outputs in heads)
            return list(map(torch.cat, zip(*layers, strict=True))), torch.cat(
                heads
            ) if has_outputs else None
        if self.feature_fn is None:
            return self.run_step_with_feature_hooks(module, batch).pop_features_and_outputs(
                batch_size
            )
        feature_fn = bind_function_to_copy(self.feature_fn, module)
        with module.trainer.precision_plugin.val_step_context():
            inputs, _ = self.plan.label_reader.split_batch(batch)
            features = pool_features(feature_fn(module, inputs), module, find_attention_mask(batch))
        if len(features) != batch_size:
            raise ValueError(
                f"`feature_fn` must return one row per label ({batch_size}), got {len(features)}."
            )
        return [copy_as_at_least_float32(features)], None

    def split_into_samples(self, module: LightningModule, batch: Any) -> list[Any]:
        """Return a batch of one for each sample."""
        batch_size = len(self.plan.label_reader(batch))
        return [
            select_batch_rows_to_device(batch, rows, batch_size, module.device)
            for rows in torch.arange(batch_size, device="cpu").split(1)
        ]

    def run_step_with_feature_hooks(
        self, module: LightningModule, batch: Any, masks_padding: bool = True
    ) -> FeatureHooks:
        """Run the step until every hooked layer has run."""
        hooks = FeatureHooks(self.plan.feature_sources, self.plan.output_source)
        with hooks.register_feature_hooks(module, stop_early=True), suppress(StopForward):
            hooks.clear_captured_features(batch if masks_padding else None)
            self.call_planned_module_method(module, batch)
        return hooks

    def compute_outputs_and_targets(
        self, module: LightningModule, batch: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the (N, K) logits or values that the loss receives, and their targets."""
        reader = self.plan.label_reader
        labels = reader(batch)
        if self.plan.loss_index is None:
            _, outputs = self.extract_features(module, batch)
            if outputs is None:
                raise ValueError(
                    f"The head {self.plan.output_layer!r} must output one row per sample."
                )
            return outputs, labels
        if self.plan.runs_single_samples and len(labels) > 1:
            samples = self.split_into_samples(module, batch)
            pairs = [self.compute_outputs_and_targets(module, sample) for sample in samples]
            return torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs])
        with StopAtLoss(self.plan.loss_index) as loss, suppress(StopForward):
            self.call_planned_module_method(module, batch)
        if loss.call is None:
            raise ValueError(f"`{self.plan.method}` returned before calling its loss function.")
        outputs = loss.call.outputs.reshape(len(labels), -1)
        target = loss.call.decoded_target
        if reader.task != "classification":
            # The step may fill in the unknown targets and mask their losses afterward.
            is_unknown = reader.fill_ignored_labels(labels) == reader.ignored_label_sentinel
            return outputs, target.reshape(outputs.shape).float().masked_fill(is_unknown, torch.nan)
        target = target.reshape(len(labels), -1)
        return outputs, target[:, 0].long() if target.shape[1] == 1 else target.argmax(1)

    def call_planned_module_method(self, module: LightningModule, batch: Any) -> Any:
        """Call ``plan.method`` with the arguments that its signature accepts."""
        with ExitStack() as stack:
            stack.enter_context(module.trainer.precision_plugin.val_step_context())
            if self.plan.needs_gradients:
                stack.enter_context(torch.enable_grad())
            if self.plan.method == "training_step" and not module.automatic_optimization:
                stack.enter_context(_RedirectBackward(module))
            if self.plan.method == "forward":
                inputs, _ = self.plan.label_reader.split_batch(batch)
                has_keywords = _can_bind_as_kwargs(module.forward, inputs)
                return module(**inputs) if has_keywords else module(inputs)
            step = getattr(module, self.plan.method)
            indices = {"batch_idx": 0, "dataloader_idx": self.source.index or 0}
            parameters = list(inspect.signature(step).parameters.values())[1:]
            keyword_kinds = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
            names = [item.name for item in parameters if item.kind not in keyword_kinds]
            by_position = zip(names, indices.values(), strict=False)
            return step(batch, *[indices.get(name, index) for name, index in by_position])


class _RedirectBackward(TorchFunctionMode):
    """Replaces ``loss.backward()`` with the copy's ``manual_backward``, which has no effect."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward:
            return self._module.manual_backward(args[0])
        return func(*args, **kwargs or {})


def _can_bind_as_kwargs(function: Callable[..., Any], inputs: Any) -> bool:
    """Whether ``inputs`` is a mapping that binds to ``function`` as keyword arguments."""
    if not isinstance(inputs, Mapping):
        return False
    try:
        inspect.signature(function).bind(**inputs)
    except TypeError:
        return False
    return True
