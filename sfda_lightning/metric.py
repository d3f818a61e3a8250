"""SFDA as a torchmetrics metric."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from sfda_lightning.choices import PaperRule, Task, Variant
from sfda_lightning.functional import SFDAResult, UnscorableError
from sfda_lightning.functional.inputs.checks import (
    InvalidValuesError,
    cast_to_output_dtype_and_device,
    check_target_values,
    get_non_ignored_target_mask,
    validate_and_convert_inputs,
)
from sfda_lightning.functional.inputs.options import SCORE_ONLY, OutputOptions, SFDAOptions
from sfda_lightning.functional.sfda import compute_sfda_result
from sfda_lightning.runtime.collectives import SINGLE_PROCESS, Collectives
from sfda_lightning.runtime.compat import plot_metric, set_metric_forward_cache

_STATE_NAMES = ("features", "target", "groups", "training_features", "training_target")
_ALL_BATCHES = slice(None)
_LAST_BATCH = slice(-1, None)


class SFDAMetric(Metric):
    """Accumulate features and labels, and score them all with :func:`~functional.sfda`.

    The value does not depend on the batching, or on how the rows are spread over processes.
    Calling the metric stores the batch and returns that batch's score. If the batch cannot be
    scored alone (one class, too few rows, NaN), it returns the lowest possible score: 0, or the
    most negative float32 for ``"paper"``.

    Args:
        variant: ``"heldout"``, ``"released"`` or ``"paper"``.
        shrinkage: A fixed λ from 0 to 1, a rule of ``"paper"``, or None for the variant's default.
        rounds: Rounds of ConfMix. 0 is plain regularized Fisher discriminant analysis.
        ignore_index: A label whose rows are left out.
        task: ``"classification"``, ``"regression"`` or ``"multilabel"``.
        kwargs: The keywords of :class:`torchmetrics.Metric`, except ``dist_sync_fn``.

    Example:
        >>> metric = SFDAMetric()
        >>> for label in range(3):
        ...     metric.update(torch.randn(20, 8) + 10 * label, torch.full((20,), label))
        >>> round(metric.compute().item(), 2)
        1.0
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    features: list[Tensor]
    target: list[Tensor]
    groups: list[Tensor]
    training_features: list[Tensor]
    training_target: list[Tensor]

    def __init__(
        self,
        *,
        variant: Variant = "heldout",
        shrinkage: float | PaperRule | None = None,
        rounds: int = 1,
        ignore_index: int | None = None,
        task: Task = "classification",
        **kwargs: Any,
    ) -> None:
        # A cached value on one process would leave the others waiting for it.
        super().__init__(**{"compute_with_cache": False} | kwargs)
        self.options = SFDAOptions(variant, shrinkage, rounds, ignore_index, task)
        for state in _STATE_NAMES:
            self.add_state(state, [], dist_reduce_fx="cat")

    def update(self, features: Tensor, target: Tensor, groups: Tensor | None = None) -> None:
        """Store a copy of (N, D) features, N labels and, if rows come in groups, N group ids.

        Args:
            features: (N, D) floats.
            target: N labels, or the values that ``task`` requires.
            groups: N integers, such as patient ids, whose samples are held out together.
        """
        features, target, groups = validate_and_convert_inputs(
            self.options, features, target, groups
        )
        self._check_batch_matches_state(features, target)
        if self.features and (groups is not None) != bool(self.groups):
            raise ValueError("Pass `groups` with every batch or with none.")
        self.features.append(features.clone())
        self.target.append(target.clone())
        if groups is not None:
            self.groups.append(groups.clone())

    def add_training_rows(self, features: Tensor, target: Tensor) -> None:
        """Store a copy of rows that the classifier is fitted to, and that are not scored.

        They make the score of a few held-out rows more precise, and have no per-row results. They
        must not include near duplicates of the rows of ``update``, or members of their groups.

        Args:
            features: (N, D) floats.
            target: N labels, or the values that ``task`` requires.

        Example:
            >>> metric = SFDAMetric()
            >>> target = torch.arange(300) % 3
            >>> features = torch.randn(300, 8) + 10 * target[:, None]
            >>> metric.update(features[:12], target[:12])
            >>> metric.add_training_rows(features[12:], target[12:])
            >>> metric.compute_details().predictions.shape
            torch.Size([12])
        """
        if self.options.variant != "heldout":
            raise ValueError(
                f'`add_training_rows` requires `variant="heldout"`, got "{self.options.variant}", '
                "which scores the rows that it is fitted to."
            )
        features, target, _ = validate_and_convert_inputs(self.options, features, target, None)
        self._check_batch_matches_state(features, target)
        self.training_features.append(features.clone())
        self.training_target.append(target.clone())

    def forward(self, features: Tensor, target: Tensor, groups: Tensor | None = None) -> Tensor:
        """Store a batch, and return its score, or the lowest possible score if it has none."""
        # A MetricCollection shares these lists among its members, and then calls each of them.
        self.features, self.target, self.groups = [*self.features], [*self.target], [*self.groups]
        self.update(features, target, groups)
        try:
            value = self._score_batches(_LAST_BATCH, self.dist_sync_on_step).score
        except UnscorableError:
            value = self._make_score_tensor(self.options.score_lower_bound)
        set_metric_forward_cache(self, value)
        return value

    def compute(self) -> Tensor:
        """Return the score of every row that any process has stored since the last reset.

        If there are too few rows or classes, as in Lightning's sanity check, this warns, keeps the
        rows and returns NaN. Invalid input, such as non-finite features, raises.
        """
        try:
            return self._score_batches(_ALL_BATCHES, self.sync_on_compute).score
        except InvalidValuesError:
            raise
        except UnscorableError as error:
            # Level 2 is the wrapper that torchmetrics puts around `compute`.
            warnings.warn(f"`SFDAMetric.compute` returns NaN: {error}", stacklevel=3)
            return self._make_score_tensor(torch.nan)

    def compute_details(self, projection: bool = False) -> SFDAResult:
        """Compute the score, and with it the held-out accuracy, predictions and outliers.

        Args:
            projection: Also return the Fisher projection.

        Returns:
            What :func:`~functional.sfda_details` returns. Its per-row values are those of this
            process's rows, in the order in which they were stored.

        Raises:
            UnscorableError: For any rows that cannot be scored, including too few.

        Example:
            >>> metric = SFDAMetric()
            >>> metric.update(torch.randn(30, 8), torch.arange(30) % 3)
            >>> details = metric.compute_details(projection=True)
            >>> details.confidences.shape, details.projection.shape
            (torch.Size([2, 30]), torch.Size([8, 2]))
        """
        outputs = OutputOptions(predictions=True, projection=projection)
        return self._score_batches(_ALL_BATCHES, self.sync_on_compute, outputs)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot one value or a sequence of them; by default the current one."""
        return plot_metric(self, val, ax)

    def sync(self, dist_sync_fn: Callable | None = None, *args: Any, **kwargs: Any) -> None:
        """Gather nothing: ``compute`` all-reduces class statistics, far smaller than the rows."""
        _reject_dist_sync_fn(dist_sync_fn)

    def unsync(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since ``sync`` leaves the states unchanged."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dist_sync_fn":  # as a keyword of the constructor, or assigned later
            _reject_dist_sync_fn(value)
        super().__setattr__(name, value)

    def _check_batch_matches_state(self, features: Tensor, target: Tensor) -> None:
        stored_features = self.features or self.training_features
        stored_target = self.target or self.training_target
        if stored_features and features.shape[1] != stored_features[0].shape[1]:
            raise ValueError(
                f"`features` has {features.shape[1]} columns, but earlier batches had "
                f"{stored_features[0].shape[1]}. Call `reset()`, or use one metric for each model."
            )
        if stored_target and target.shape[1:] != stored_target[0].shape[1:]:
            raise ValueError(
                f"`target` has {target.shape[1]} columns, but had {stored_target[0].shape[1]} in "
                "earlier batches."
            )
        if self.options.task == "multilabel":
            is_known = get_non_ignored_target_mask(target, self.options.ignore_index)
            check_target_values(target[is_known].float(), "multilabel")

    def _make_score_tensor(self, value: float) -> Tensor:
        """Return ``value`` with the dtype and device of a score."""
        result = torch.tensor(value, dtype=torch.float32, device="cpu")
        if not self.features:
            return result.to(self.device)
        return cast_to_output_dtype_and_device(result, self.features[-1])

    def _score_batches(
        self, batches: slice, sync: bool, outputs: OutputOptions = SCORE_ONLY
    ) -> SFDAResult:
        """Score these stored ``batches``, with those of the other processes if ``sync`` is set."""
        collectives = SINGLE_PROCESS
        if sync and self.distributed_available_fn():
            collectives = Collectives(self.process_group or torch.distributed.group.WORLD)
        device = self.device
        # NCCL supports only GPU tensors.
        if self.features and (collectives.is_single_process or not self.compute_on_cpu):
            device = self.features[batches][0].device
        features = collectives.concatenate_local_batches(self.features[batches], device)
        target = collectives.concatenate_local_batches(self.target[batches], device)
        groups = collectives.concatenate_local_batches(self.groups[batches], device)
        if features is None:
            raise UnscorableError("There are no rows to score. Call `update` before `compute`.")
        if any(collectives.all_gather_object(groups is not None and len(groups) != len(features))):
            raise ValueError("Pass `groups` on every process or on none.")
        is_scored = None
        training_features = collectives.concatenate_local_batches(self.training_features, device)
        training_target = collectives.concatenate_local_batches(self.training_target, device)
        if training_features is not None and training_target is not None and target is not None:
            row_count = len(features) + len(training_features)
            is_scored = torch.arange(row_count, device=device) < len(features)
            features = torch.cat([features, training_features])
            target = torch.cat([target, training_target])
            if groups is not None:
                groups = _append_singleton_groups(groups, len(training_features), collectives)
        return compute_sfda_result(
            self.options, features, target, groups, outputs, collectives, is_scored
        )

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> nn.Module:
        # Apply device moves but never dtype casts: bfloat16 would round label 257 to 256.
        super()._apply(fn, exclude_state=_STATE_NAMES)
        for state in _STATE_NAMES:
            device = "cpu" if self.compute_on_cpu else self.device
            setattr(self, state, [batch.to(device) for batch in getattr(self, state)])
        return self


def _append_singleton_groups(groups: Tensor, count: int, collectives: Collectives) -> Tensor:
    """Return ``groups`` and ``count`` more ids, each unique over all processes."""
    first_id = max(collectives.all_gather_object(max(groups.tolist(), default=0))) + 1
    indices = torch.arange(count, device=groups.device)
    return torch.cat([groups, first_id + indices * collectives.world_size + collectives.rank])


def _reject_dist_sync_fn(function: Callable | None) -> None:
    if function is not None:
        raise ValueError(
            "SFDAMetric does not support `dist_sync_fn`: it all-reduces class statistics through "
            "torch.distributed, and does not gather its states. Pass `process_group=` to choose "
            "the processes, or pass `sync_on_compute=False` and gather the rows before `update`."
        )
