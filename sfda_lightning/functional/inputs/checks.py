"""Validation of features and targets, shared by every measure."""

from typing import Any

import torch
from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.functional.inputs.options import SFDAOptions
from sfda_lightning.functional.linalg.devices import device_supports_float64
from sfda_lightning.functional.linalg.products import split_rows_into_block_slices
from sfda_lightning.runtime.collectives import Collectives

MAX_CLASSES = 50_000
MAX_MATRIX_SIDE = 16_384  # limit on min(N, D), the size of the matrix to factorize
MAX_MAGNITUDE = 1e60  # fourth powers must fit in float64


class UnscorableError(ValueError):
    """The arguments are well formed, but their values cannot be scored.

    The causes are NaN or inf, extreme magnitudes, one class, and too few samples. Catch it to
    skip such a batch or model, while malformed arguments still raise.

    Example:
        >>> import torch
        >>> from sfda_lightning.functional import sfda
        >>> try:
        ...     sfda(torch.randn(8, 4), torch.zeros(8))
        ... except UnscorableError as error:
        ...     print(error)
        `target` holds only one class (label 0). A score needs rows from at least two classes.
    """


class InvalidValuesError(UnscorableError):
    """NaN, inf or extreme magnitudes. Any other ``UnscorableError`` means insufficient data."""


def validate_and_convert_inputs(
    options: SFDAOptions, features: Any, target: Any, groups: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the arguments as tensors, after the shape and dtype checks that apply to any batch."""
    features, target = _validate_features_and_target(features, target)
    if groups is not None and options.variant != "heldout":
        raise ValueError(
            f'`groups` requires `variant="heldout"`, got "{options.variant}", which holds out no '
            "samples."
        )
    if options.task == "classification":
        target = _validate_labels(target, features)
    else:
        target = _validate_target_matrix(target, options.task)
    if groups is not None:
        groups = _validate_labels(groups, features, "groups")
    return features, target, groups


def _convert_to_tensor(values: Any, name: str) -> Tensor:
    """Return a detached tensor from a tensor, an array or a list."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        strides = getattr(values, "strides", None) or [0]
        # torch does not support negative strides.
        return torch.as_tensor(values.copy() if min(strides) < 0 else values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"`{name}` must be a tensor or an array of numbers, got {type(values).__name__} "
            f"({error}). Encode names as integers first."
        ) from error


def _validate_features_and_target(features: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Return (N, D) float features and N targets of any kind, on the features' device."""
    features = _convert_to_tensor(features, "features")
    target = _convert_to_tensor(target, "target")
    looks_like_labels = features.ndim == 1 or (
        features.shape[1:] == (1,) and not features.is_floating_point()
    )
    if looks_like_labels and target.ndim == 2 and target.is_floating_point():
        raise ValueError(
            "`features` and `target` look swapped: pass the (N, D) features first and the labels "
            f"second. Got shapes {tuple(features.shape)} and {tuple(target.shape)}."
        )
    if features.ndim != 2 or features.shape[1] == 0:
        raise ValueError(
            f"`features` must have shape (N, D) with D ≥ 1, got {tuple(features.shape)}. "
            "Pool or flatten each sample to one vector."
        )
    if not features.is_floating_point():
        raise TypeError(f"`features` must be floats, got {features.dtype}. Call `.float()`.")
    if target.ndim == 0 or len(target) != len(features):
        raise ValueError(
            f"`features` and `target` differ in length: got {len(features)} rows and a `target` of "
            f"shape {tuple(target.shape)}. Pass one label per row."
        )
    if features.element_size() == 1:  # torch has no arithmetic on float8
        features = features.bfloat16()
    if target.dtype == torch.float64 and not device_supports_float64(features.device):
        target = target.float()
    return features, target.to(features.device)


def _validate_labels(labels: Any, features: Tensor, name: str = "target") -> Tensor:
    """Return one int64 per row of ``features``, from a vector or a column of integer values."""
    labels = _convert_to_tensor(labels, name)
    if labels.shape not in ((len(features),), (len(features), 1)):
        hint = ""
        if name == "target":
            hint = (
                " Are the arguments swapped? For one-hot labels pass `target.argmax(1)`; "
                'for several labels per row, `sfda` and `logme` take `task="multilabel"`.'
            )
        raise ValueError(
            f"`{name}` must have shape ({len(features)},) or ({len(features)}, 1), "
            f"got {tuple(labels.shape)}.{hint}"
        )
    if labels.is_complex() or (labels.is_floating_point() and (labels % 1 != 0).any()):
        regression_hint = ' For a continuous target, `sfda` and `logme` take `task="regression"`.'
        hint = regression_hint if name == "target" else ""
        raise TypeError(f"`{name}` must hold integers, got fractional values, NaN or inf.{hint}")
    return labels.flatten().to(features.device, torch.int64)


def _validate_target_matrix(target: Tensor, task: Task) -> Tensor:
    """Return a regression or multi-label target with shape (N, K)."""
    if target.ndim > 2 or target.is_complex() or 0 in target.shape[1:]:
        raise ValueError(
            f"A {task} `target` must be real, with shape (N,) or (N, K); "
            f"got {target.dtype} with shape {tuple(target.shape)}."
        )
    return target[:, None] if target.ndim == 1 else target


def get_non_ignored_target_mask(target: Tensor, ignore_index: int | None) -> Tensor:
    """Return a mask of the entries of ``target`` that are not ``ignore_index``."""
    if ignore_index is None:
        return torch.ones_like(target, dtype=torch.bool)
    return target != ignore_index


def check_target_values(target: Tensor, task: Task) -> None:
    """Require finite regression targets, and multi-label targets that are 0 or 1."""
    if not (target.abs() <= MAX_MAGNITUDE).all():
        raise InvalidValuesError(
            f"`target` has NaN, inf or magnitudes above {MAX_MAGNITUDE:.0e}. Drop those rows."
        )
    if task == "multilabel" and (is_invalid := (target != 0) & (target != 1)).any():
        raise ValueError(
            "A multilabel `target` must hold only zeros and ones, with one column per label, got "
            f"{target[is_invalid][0].item():g}."
        )


def validate_and_get_feature_min_max(
    features: Tensor, index: Tensor | None, collectives: Collectives
) -> tuple[Tensor, Tensor]:
    """Return the column minima and maxima of the rows at ``index``, or raise on invalid values."""
    row_count = len(features if index is None else index)
    slices = split_rows_into_block_slices(row_count, features.shape[1], features.device)
    blocks = slices if index is None else [index[rows] for rows in slices]
    extremes = features.new_full((2, features.shape[1]), -torch.inf, dtype=torch.float64)
    for block in blocks:
        values = features[block]
        extremes = extremes.maximum(torch.stack([-values.amin(0), values.amax(0)]))
    # NaN becomes inf first, since an all-reduce by maximum need not propagate it.
    extremes = collectives.all_reduce_max(extremes.nan_to_num(torch.inf, torch.inf, -torch.inf))
    magnitude, spread = torch.stack([extremes.max(), extremes.sum(0).max()]).tolist()
    if magnitude == torch.inf:
        invalid_row_count = extremes.new_zeros(())
        for block in blocks:
            invalid_row_count += (~features[block].isfinite()).any(1).sum()
        raise InvalidValuesError(
            f"`features` has NaN or inf in {int(collectives.all_reduce_sum(invalid_row_count))} "
            "row(s). Drop those rows, or check the model for divergence or half-precision overflow."
        )
    if magnitude > MAX_MAGNITUDE or 0 < spread < 1 / MAX_MAGNITUDE:
        raise InvalidValuesError(
            f"`features` must have a scale from {1 / MAX_MAGNITUDE:.0e} to {MAX_MAGNITUDE:.0e}, "
            f"got a magnitude of {magnitude:.0e} and a range of {spread:.0e}. Rescale them."
        )
    return -extremes[0], extremes[1]


def encode_labels_and_count_classes(
    labels: Tensor, collectives: Collectives
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorted classes, the local samples' class indices, and the class counts."""
    all_labels, local_rows = collectives.all_gather(labels)
    classes, codes, counts = all_labels.unique(return_inverse=True, return_counts=True)
    if len(classes) == 1:
        raise UnscorableError(
            f"`target` holds only one class (label {classes.item()}). "
            "A score needs rows from at least two classes."
        )
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"`target` has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}. "
            "Check that it holds labels and not row ids, or score a subset of the classes."
        )
    return classes, codes[local_rows], counts.double()


def check_feature_matrix_size(row_count: int, width: int) -> None:
    """Reject features that are empty or too large to factorize."""
    if row_count == 0:
        raise UnscorableError(
            "There are no rows to score: the input is empty, or every label is `ignore_index`."
        )
    if min(row_count, width) > MAX_MATRIX_SIDE:
        raise ValueError(
            f"`features` of shape ({row_count}, {width}) is over the limit: min(N, D) must be at "
            f"most {MAX_MATRIX_SIDE:,}. Pool the features, or score fewer rows."
        )


def cast_to_output_dtype_and_device(value: Tensor, features: Tensor) -> Tensor:
    """Return ``value`` on the features' device, as float64 if they are, otherwise as float32."""
    if value.is_floating_point():
        value = value.to(torch.promote_types(features.dtype, torch.float32))
    return value.to(features.device)
