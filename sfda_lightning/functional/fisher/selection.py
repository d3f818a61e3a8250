"""Selection of the samples for a held-out fit, and the mapping between them and the input rows."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.distinct_samples import (
    DistinctSamples,
    deduplicate_and_drop_small_classes,
)
from sfda_lightning.functional.inputs.labeled_features import (
    LabeledFeatures,
    build_labeled_features,
)
from sfda_lightning.functional.inputs.measure_inputs import MeasureInputs

_MIN_DISTANCE_RATIO = 10  # to the largest of the classes' geometric means of ‖x − μ‖
_MIN_SCATTER_FRACTION = 0.05  # of Σ ‖x − μ‖²


@dataclass(frozen=True)
class SampleSelection:
    """The input without duplicates, gross outliers and classes too small to hold out."""

    inputs: MeasureInputs
    samples: LabeledFeatures
    classes: Tensor  # the original labels, which `samples` encodes as 0 to C − 1
    distinct: DistinctSamples
    outliers: Tensor  # a mask over `inputs.index`; False for the duplicates of an outlier

    @classmethod
    def select_scorable_samples(cls, inputs: MeasureInputs) -> SampleSelection:
        """Select among the rows whose label is not ``ignore_index``."""
        features, target, index = inputs.features, inputs.target, inputs.index
        samples, classes = inputs.samples, inputs.classes
        collectives = inputs.collectives
        labels = samples.labels
        groups = None if inputs.groups is None else inputs.groups[index]
        distinct = deduplicate_and_drop_small_classes(features, index, labels, groups, collectives)
        outliers = torch.zeros_like(distinct.is_selected)
        distinct = _drop_classes_without_scored_samples(inputs, distinct, groups)
        if any(collectives.all_gather_object(not distinct.is_selected.all())):
            selected_index = index[distinct.is_selected]
            samples, classes = build_labeled_features(features, target, selected_index, collectives)
        while True:  # an extreme outlier can mask a smaller one
            is_outlier = _find_gross_outliers(samples)
            if not any(collectives.all_gather_object(bool(is_outlier.any()))):
                return cls(inputs, samples, classes, distinct, outliers)
            outliers.masked_scatter_(distinct.is_selected, is_outlier)
            distinct = distinct.drop_samples_and_small_classes(
                is_outlier, labels, groups, collectives
            )
            distinct = _drop_classes_without_scored_samples(inputs, distinct, groups)
            selected_index = index[distinct.is_selected]
            samples, classes = build_labeled_features(features, target, selected_index, collectives)

    @property
    def groups(self) -> Tensor | None:
        """The group id of each selected sample."""
        return (
            None
            if self.inputs.groups is None
            else self.index_by_selected_samples(self.inputs.groups)
        )

    @property
    def is_scored(self) -> Tensor | None:
        """A mask of the selected samples that represent a scored row, or None if all do."""
        if self.inputs.is_scored is None:
            return None
        return self.index_by_selected_samples(self.duplicate_counts) > 0

    def index_by_selected_samples(self, values: Tensor) -> Tensor:
        """Return the selected samples' entries of ``values``, which has one per input row."""
        return values if self.samples.index is None else values[self.samples.index]

    def expand_to_input_rows(self, values: Tensor) -> Tensor:
        """Invert ``index_by_selected_samples``. An excluded row gets 0."""
        if self.samples.index is not None:
            values = scatter_rows_into_zeros(values, self.samples.index, len(self.inputs.target))
        return self._broadcast_to_duplicates(values[self.inputs.index])

    @property
    def duplicate_counts(self) -> Tensor:
        """The number of scored occurrences of each input row, over all processes."""
        if self.inputs.is_scored is not None:
            return self._broadcast_to_duplicates(self.inputs.is_scored[self.inputs.index].long())
        ones = torch.ones_like(self.inputs.target)
        return ones.index_copy_(0, self.inputs.index, self.distinct.duplicate_counts)

    @property
    def outlier_row_mask(self) -> Tensor:
        """A mask of the scored input rows that are gross outliers."""
        mask = self._broadcast_to_duplicates(self.outliers.long()) > 0
        return mask if self.inputs.is_scored is None else mask & self.inputs.is_scored

    def _broadcast_to_duplicates(self, values: Tensor) -> Tensor:
        """Give each input row the sum over its duplicates. ``values`` follows ``inputs.index``."""
        sums = self.distinct.sum_over_duplicates(values, self.inputs.collectives)
        return scatter_rows_into_zeros(sums, self.inputs.index, len(self.inputs.target))


def _drop_classes_without_scored_samples(
    inputs: MeasureInputs, distinct: DistinctSamples, groups: Tensor | None
) -> DistinctSamples:
    """Drop such classes: their means would be far from every scored sample, even for noise."""
    if inputs.is_scored is None:
        return distinct
    labels = inputs.samples.labels
    scored_counts = distinct.sum_over_duplicates(
        inputs.is_scored[inputs.index].long(), inputs.collectives
    )
    scored_labels = labels[distinct.is_selected & (scored_counts > 0)]
    is_dropped = ~torch.isin(labels[distinct.is_selected], scored_labels)
    return distinct.drop_samples_and_small_classes(is_dropped, labels, groups, inputs.collectives)


def _find_gross_outliers(samples: LabeledFeatures) -> Tensor:
    """Return a mask of this process's samples whose ‖x − μ‖ exceeds both thresholds.

    Such samples would dominate the means, the covariance and the score.
    """
    center = (samples.frequencies @ samples.means.double()).to(samples.dtype)
    distances = samples.class_counts.new_zeros(len(samples.labels))
    for block in samples.blocks:
        distances[block] = torch.linalg.vector_norm(
            samples.read_features_before_confmix(block) - center, dim=1
        )
        # ‖x − μ‖ ≤ diameter, so a partial scatter sum can already exclude every sample.
        if (
            samples.collectives.is_single_process
            and _MIN_SCATTER_FRACTION * distances.square().sum() >= samples.diameter**2
        ):
            return torch.zeros_like(distances, dtype=torch.bool)
    log_distances = distances.clamp(min=1e-300).log()
    typical_distance = samples.average_by_class(log_distances[:, None]).double().exp().max()
    squares = distances.square()
    scatter = samples.collectives.all_reduce_sum(squares.sum())
    is_distant = distances > _MIN_DISTANCE_RATIO * typical_distance
    return is_distant & (squares > _MIN_SCATTER_FRACTION * scatter)


def scatter_rows_into_zeros(values: Tensor, index: Tensor, row_count: int) -> Tensor:
    """Return ``row_count`` rows, with ``values`` at ``index`` and zeros elsewhere."""
    return values.new_zeros((row_count, *values.shape[1:])).index_copy_(0, index, values)
