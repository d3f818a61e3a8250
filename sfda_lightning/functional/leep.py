"""LEEP: the log expected empirical prediction."""

import torch
from torch import Tensor

from sfda_lightning.functional.inputs.measure_inputs import (
    MeasureInputs,
    validate_and_compute_measure,
)


def leep(probabilities: Tensor, target: Tensor, *, ignore_index: int | None = None) -> Tensor:
    """Compute LEEP, the log expected empirical prediction (Nguyen et al. 2020).

    The source head (the model's pretrained classifier) assigns sample i a probability θ_iz for
    each source class z. From these, LEEP predicts the target label y::

        P(y | z) = Σ_{i: y_i = y} θ_iz / Σ_i θ_iz        LEEP = mean_i log Σ_z P(y_i | z) θ_iz

    Args:
        probabilities: (N, Z) outputs of the source head, after the softmax.
        target: (N,) or (N, 1) integer labels.
        ignore_index: A label whose samples are left out.

    Returns:
        A 0-d tensor, at most 0. Higher is better.

    Example:
        >>> import torch
        >>> target = torch.tensor([0, 0, 1, 1])
        >>> leep(torch.eye(2)[target], target), leep(torch.full((4, 2), 0.5), target)
        (tensor(0.), tensor(-0.6931))
    """
    return validate_and_compute_measure(compute, probabilities, target, ignore_index=ignore_index)


def compute(inputs: MeasureInputs) -> Tensor:
    """Return LEEP, for features that are the source head's probabilities."""
    samples = inputs.samples.to_float64()
    joint = samples.unshifted_class_means * samples.class_counts[:, None]
    conditional = joint / joint.sum(0).clamp(min=1e-300)  # P(y | z)
    log_likelihood = joint.new_zeros(())
    is_invalid = joint.new_zeros((), dtype=torch.bool)
    for block in samples.blocks:
        source = samples.read_raw_features(block)
        is_invalid |= (source.min() < 0) | ((source.sum(1) - 1).abs().max() > 0.02)
        log_likelihood += (conditional[samples.labels[block]] * source).sum(1).log().sum()
    if is_invalid:
        raise ValueError(
            "LEEP requires the source head's `probabilities`: non-negative rows that sum to 1. "
            "Pass `logits.softmax(1)`, or use `nleep` for features."
        )
    return log_likelihood / samples.sample_count
