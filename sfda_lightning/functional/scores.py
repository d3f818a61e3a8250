"""Several measures in one call, selected by their names in ``MEASURES``."""

from collections.abc import Iterable
from importlib import import_module

import torch
from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.functional.inputs.measure_inputs import (
    MeasureInputs,
    validate_and_compute_measure,
)
from sfda_lightning.measures import Measure, get_measure_or_raise


def scores(
    features: Tensor,
    target: Tensor,
    measures: Iterable[str],
    *,
    groups: Tensor | None = None,
    task: Task = "classification",
    ignore_index: int | None = None,
) -> dict[str, Tensor]:
    """Compute several measures with their default options, sharing the class statistics.

    Args:
        features: (N, D) floats. For ``"leep"``, the source head's probabilities.
        target: (N,) or (N, 1) integer labels; or see ``task``.
        measures: Names from :data:`sfda_lightning.measures.MEASURES`, such as ``"sfda"``,
            ``"released"``, ``"logme"`` or ``"knn"``.
        groups: (N,) integers, such as patient ids. ``"sfda"`` holds each group out as a whole,
            ``"knn"`` rejects groups, and the other measures ignore them.
        task: The kind of target, as in :func:`sfda`.
        ignore_index: A label whose samples are left out.

    Returns:
        A 0-d tensor for each name, in the order given.

    Example:
        >>> import torch
        >>> list(scores(torch.randn(60, 8), torch.arange(60) % 3, ["sfda", "logme"]))
        ['sfda', 'logme']
    """
    requested = {name: get_measure_or_raise(name, task, groups is not None) for name in measures}
    if not requested:
        return {}

    def compute_requested_measures(inputs: MeasureInputs) -> Tensor:
        return torch.stack([_compute_measure(measure, inputs) for measure in requested.values()])

    values = validate_and_compute_measure(
        compute_requested_measures,
        features,
        target,
        groups=groups,
        task=task,
        ignore_index=ignore_index,
    )
    return dict(zip(requested, values, strict=True))


def _compute_measure(measure: Measure, inputs: MeasureInputs) -> Tensor:
    # Not `getattr(functional, name)`: the public function shadows its module.
    module = import_module(f"{__package__}.{measure.module}")
    return module.compute(inputs, **measure.options)
