"""The input to a measure's ``compute``: validated arguments and lazily computed statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.functional.inputs.checks import (
    InvalidValuesError,
    UnscorableError,
    cast_to_output_dtype_and_device,
    get_non_ignored_target_mask,
    validate_and_convert_inputs,
    validate_and_get_feature_min_max,
)
from sfda_lightning.functional.inputs.labeled_features import (
    LabeledFeatures,
    build_labeled_features,
)
from sfda_lightning.functional.inputs.options import SFDAOptions
from sfda_lightning.functional.inputs.span import project_to_sample_span
from sfda_lightning.functional.linalg.devices import disable_autocast_tf32_and_grad
from sfda_lightning.runtime.collectives import SINGLE_PROCESS, Collectives


@dataclass(frozen=True)
class MeasureInputs:
    """The arguments of one call, on one device.

    The properties need class labels. Each is computed on first use, and then shared by all the
    measures of the call.

    Attributes:
        features: (N, D) floats. The caller owns the memory, so never write to it.
        target: (N,) int64 labels for classification, otherwise (N, K) values.
        groups: (N,) int64 group ids, or None.
        task: The kind of target.
        ignore_index: The value in ``target`` that marks an unknown entry. The properties
            exclude those samples; ``features``, ``target`` and ``groups`` still hold them.
        collectives: The processes that hold the rest of the samples, if any.
        is_scored: (N,) False for the rows that SFDA's default variant only fits its classifier to,
            or None if there are none. It requires all rows on one process.
    """

    features: Tensor
    target: Tensor
    groups: Tensor | None = None
    task: Task = "classification"
    ignore_index: int | None = None
    collectives: Collectives = SINGLE_PROCESS
    is_scored: Tensor | None = None

    @cached_property
    def index(self) -> Tensor:
        """The indices of the samples that are not ignored."""
        return get_non_ignored_target_mask(self.target, self.ignore_index).nonzero()[:, 0]

    @property
    def samples(self) -> LabeledFeatures:
        """The samples at ``index``, with their class means and covariances."""
        return self._samples_and_classes[0]

    @property
    def classes(self) -> Tensor:
        """The (C,) labels in ``target`` that ``samples`` encodes as 0 to C − 1."""
        return self._samples_and_classes[1]

    @cached_property
    def samples_in_span(self) -> LabeledFeatures:
        """``samples`` in at most N + 1 columns, for measures invariant to rotation and offset."""
        return project_to_sample_span(self.samples).samples

    @cached_property
    def _samples_and_classes(self) -> tuple[LabeledFeatures, Tensor]:
        return build_labeled_features(self.features, self.target, self.index, self.collectives)


@contextmanager
def enter_measure_compute_context(
    options: SFDAOptions,
    features: Tensor,
    target: Tensor,
    groups: Tensor | None,
    collectives: Collectives = SINGLE_PROCESS,
) -> Iterator[MeasureInputs]:
    """Yield validated arguments on the compute device, with autograd, autocast and TF32 off."""
    with disable_autocast_tf32_and_grad(features.device) as device:
        features, target = features.to(device), target.to(device)
        groups = None if groups is None else groups.to(device)
        try:
            yield MeasureInputs(
                features, target, groups, options.task, options.ignore_index, collectives
            )
        except InvalidValuesError:
            raise
        except UnscorableError:
            # Invalid features take precedence. The class checks run before the features are read,
            # and multi-target scoring re-raises a column's error as the base class.
            is_known = get_non_ignored_target_mask(target, options.ignore_index)
            is_used = is_known if is_known.ndim == 1 else is_known.any(1)
            validate_and_get_feature_min_max(features, is_used.nonzero()[:, 0], collectives)
            raise


def validate_and_compute_measure(
    compute: Callable[[MeasureInputs], Tensor],
    features: Tensor,
    target: Tensor,
    *,
    groups: Tensor | None = None,
    task: Task = "classification",
    ignore_index: int | None = None,
) -> Tensor:
    """Validate the arguments, call ``compute``, and return its result on the features' device."""
    options = SFDAOptions(ignore_index=ignore_index, task=task)
    features, target, groups = validate_and_convert_inputs(options, features, target, groups)
    with enter_measure_compute_context(options, features, target, groups) as inputs:
        return cast_to_output_dtype_and_device(compute(inputs), features)
