"""SFDA: self-challenging Fisher discriminant analysis."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from sfda_lightning.choices import PaperRule, Task, Variant
from sfda_lightning.functional.fisher.classification import compute_classification_sfda
from sfda_lightning.functional.fisher.multi_target import average_sfda_over_target_columns
from sfda_lightning.functional.fisher.result import SFDAResult, slice_per_row_result_fields
from sfda_lightning.functional.inputs.checks import (
    cast_to_output_dtype_and_device,
    get_non_ignored_target_mask,
    validate_and_convert_inputs,
)
from sfda_lightning.functional.inputs.measure_inputs import (
    MeasureInputs,
    enter_measure_compute_context,
)
from sfda_lightning.functional.inputs.options import SCORE_ONLY, OutputOptions, SFDAOptions
from sfda_lightning.runtime.collectives import SINGLE_PROCESS, Collectives


def sfda(
    features: Tensor,
    target: Tensor,
    *,
    variant: Variant = "heldout",
    shrinkage: float | PaperRule | None = None,
    rounds: int = 1,
    ignore_index: int | None = None,
    groups: Tensor | None = None,
    task: Task = "classification",
) -> Tensor:
    """Score how well ``features`` would fine-tune to ``target``. Higher is better.

    SFDA is self-challenging Fisher discriminant analysis (Shao et al. 2022, arXiv:2207.03036).
    One pass fits LDA with a shrunk within-class covariance, which gives each sample x a
    confidence p, the probability of its true class y::

        S̃ = (1 − λ) S_W + λ t I        δ_c = −½ (x − μ_c)ᵀ S̃⁻¹ (x − μ_c)        p from softmax(δ)

    ConfMix then makes the task harder. It moves x to p·x + (1 − p)·o_y, where o_y is the average
    of the other classes' means, and the samples are classified again. The score averages the last
    p, or for ``"paper"`` log p. docs/method.md gives λ, t, the calibration of p and the average
    for each variant.

    Args:
        features: (N, D) floats.
        target: (N,) or (N, 1) integer labels; or see ``task``.
        variant: ``"heldout"`` classifies each sample with a fit without it, applies ConfMix in that
            fit's Fisher space, and weights classes equally. It ranges from chance (1/C) to 1,
            and is not an accuracy: :func:`sfda_details` returns that. It counts duplicate samples
            once, and excludes gross outliers and any class with a single sample.
            ``"released"`` is the authors' code and ``"paper"`` their equations; both count
            every sample.
        shrinkage: A fixed λ in [0, 1], or None for the variant's default rule. ``"paper"`` also
            takes ``"within"`` (its default), ``"between"`` and ``"sigmoid"``.
        rounds: The number of ConfMix rounds. 0 scores the regularized discriminant alone.
        ignore_index: A label whose samples are excluded.
        groups: (N,) integers, such as patient or video ids. A group is held out as a whole.
        task: ``"regression"`` takes (N,) or (N, K) real targets, and ``"multilabel"`` (N, K)
            zeros and ones.

    Returns:
        A 0-d tensor on the features' device: float64 for float64 features, else float32.

    Raises:
        UnscorableError: A ``ValueError`` for NaN or inf, one class, or too few samples.

    Example:
        >>> import torch
        >>> target = torch.arange(90) % 3
        >>> noise = torch.randn(90, 512, generator=torch.Generator().manual_seed(0))
        >>> round(sfda(noise, target).item(), 2)
        0.33
        >>> round(sfda(noise + target[:, None], target).item(), 2)
        1.0
    """
    options = SFDAOptions(variant, shrinkage, rounds, ignore_index, task)
    return compute_sfda_result(options, features, target, groups).score


def sfda_details(
    features: Tensor,
    target: Tensor,
    *,
    variant: Variant = "heldout",
    shrinkage: float | PaperRule | None = None,
    rounds: int = 1,
    ignore_index: int | None = None,
    groups: Tensor | None = None,
    task: Task = "classification",
    projection: bool = False,
    process_group: ProcessGroup | None = None,
) -> SFDAResult:
    """Compute :func:`sfda`, along with the held-out accuracy, predictions and coordinates.

    Args:
        features, target, variant, shrinkage, rounds, ignore_index, groups, task: As in
            :func:`sfda`.
        projection: Also return the Fisher projection.
        process_group: Score the samples of all these processes together. Every process must call
            with the same feature width and dtype, even if it has no samples, and receives
            per-row results for its local rows.

    Returns:
        An :class:`SFDAResult`, whose tensors are on the features' device.

    Example:
        >>> import torch
        >>> target = torch.tensor([0, 2, 7]).repeat(10)
        >>> result = sfda_details(torch.randn(30, 8), target, projection=True)
        >>> result.classes.tolist(), result.confidences.shape, result.projection.shape
        ([0, 2, 7], torch.Size([2, 30]), torch.Size([8, 2]))
        >>> result = sfda_details(torch.randn(30, 8) + 9 * target[:, None], target)
        >>> result.accuracy, result.predictions[:3], result.coordinates.shape
        (tensor(1.), tensor([0, 2, 7]), torch.Size([30, 2]))
    """
    options = SFDAOptions(variant, shrinkage, rounds, ignore_index, task)
    outputs = OutputOptions(predictions=True, projection=projection)
    return compute_sfda_result(
        options, features, target, groups, outputs, Collectives(process_group)
    )


def compute_sfda_result(
    options: SFDAOptions,
    features: Any,
    target: Any,
    groups: Any = None,
    outputs: OutputOptions = SCORE_ONLY,
    collectives: Collectives = SINGLE_PROCESS,
    is_scored: Tensor | None = None,
) -> SFDAResult:
    """Like :func:`sfda_details`, for a caller that already holds its ``SFDAOptions``.

    The rows outside the mask ``is_scored`` only enter the fit, and have no per-row results. Either
    all processes pass a mask, or none does.
    """
    features, target, groups = collectives.run_and_sync_errors_across_ranks(
        partial(validate_and_convert_inputs, options, features, target, groups)
    )
    with enter_measure_compute_context(options, features, target, groups, collectives) as inputs:
        if is_scored is not None:
            inputs = replace(inputs, is_scored=is_scored.to(inputs.features.device))
        result = _dispatch_sfda_by_task(inputs, options, outputs)
        if inputs.is_scored is not None:
            result = slice_per_row_result_fields(result, inputs.is_scored)
    fields = {name: value for name, value in vars(result).items() if value is not None}
    return SFDAResult(
        **{name: cast_to_output_dtype_and_device(value, features) for name, value in fields.items()}
    )


def compute(inputs: MeasureInputs, variant: Variant = "heldout") -> Tensor:
    """Return one variant's score, with its default options."""
    options = SFDAOptions(variant, ignore_index=inputs.ignore_index, task=inputs.task)
    return _dispatch_sfda_by_task(inputs, options, SCORE_ONLY).score


def _dispatch_sfda_by_task(
    inputs: MeasureInputs, options: SFDAOptions, outputs: OutputOptions
) -> SFDAResult:
    if outputs.projection and inputs.task != "classification":
        raise ValueError(f'`projection` requires `task="classification"`, got {inputs.task!r}.')
    score_inputs = (
        compute_classification_sfda
        if inputs.task == "classification"
        else average_sfda_over_target_columns
    )
    if not _should_all_gather_features(inputs):
        return score_inputs(inputs, options, outputs)
    gather = inputs.collectives.all_gather
    features, local_rows = gather(inputs.features)
    gathered = replace(
        inputs,
        features=features,
        target=gather(inputs.target)[0],
        groups=None if inputs.groups is None else gather(inputs.groups)[0],
        collectives=SINGLE_PROCESS,
        is_scored=None if inputs.is_scored is None else gather(inputs.is_scored.long())[0].bool(),
    )
    return slice_per_row_result_fields(score_inputs(gathered, options, outputs), local_rows)


def _should_all_gather_features(inputs: MeasureInputs) -> bool:
    """Return whether to all-gather the samples instead of all-reducing their statistics."""
    if inputs.collectives.is_single_process:
        return False
    if inputs.is_scored is not None:
        return True
    # With N ≤ D the features are smaller than S_W, and a group may span several processes.
    is_known = get_non_ignored_target_mask(inputs.target, inputs.ignore_index)
    label_counts = inputs.collectives.all_reduce_sum(is_known.sum(0))
    return inputs.groups is not None or int(label_counts.max()) <= inputs.features.shape[1]
