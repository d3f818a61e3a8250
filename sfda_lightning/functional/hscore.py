"""H-score: the between-class covariance relative to the total covariance."""

from functools import partial

import torch
from torch import Tensor

from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.inputs.measure_inputs import (
    MeasureInputs,
    validate_and_compute_measure,
)
from sfda_lightning.functional.inputs.options import SFDAOptions
from sfda_lightning.functional.linalg import precision
from sfda_lightning.functional.linalg.products import compute_squared_norms
from sfda_lightning.functional.linalg.whitening import create_whitener


def hscore(
    features: Tensor,
    target: Tensor,
    *,
    shrinkage: float | None = None,
    ignore_index: int | None = None,
) -> Tensor:
    """Compute the H-score (Bao et al. 2019), by default shrunk (Ibrahim et al. 2022).

    With total covariance S_T, between-class covariance S_B and s = tr S_T / D::

        plain:   tr(S_T⁻¹ S_B)
        shrunk:  tr(((1 − a) S_T + a s I)⁻¹ (1 − a) S_B) · N / (N − 1)

    The last factor follows the published implementations.

    Args:
        features: (N, D) floats.
        target: (N,) or (N, 1) integer labels.
        shrinkage: The weight a from 0 to 1, or None for Ledoit and Wolf's estimate. 0 gives the
            plain H-score, which is C − 1 for any features when N ≤ D.
        ignore_index: A label whose samples are left out.

    Returns:
        A 0-d tensor from 0 to about C − 1. Higher is better.

    Example:
        >>> import torch
        >>> features = torch.tensor([[0.0], [2.0], [4.0], [6.0]])  # S_B = 4 and S_T = 5
        >>> hscore(features, torch.tensor([0, 0, 1, 1]), shrinkage=0)
        tensor(0.8000)
    """
    SFDAOptions(shrinkage=shrinkage)  # raises if it is out of range
    return validate_and_compute_measure(
        partial(compute, shrinkage=shrinkage), features, target, ignore_index=ignore_index
    )


def compute(inputs: MeasureInputs, shrinkage: float | None = None) -> Tensor:
    """Return the plain H-score if ``shrinkage`` is 0, otherwise the shrunk H-score."""
    if shrinkage == 0:
        return _compute_plain_hscore(inputs.samples_in_span.to_float64())
    return precision.run_with_float64_fallback(
        _compute_shrunk_hscore, inputs.samples_in_span, shrinkage
    )


def _compute_plain_hscore(samples: LabeledFeatures) -> Tensor:
    """Return tr(S_T⁺ S_B), with the pseudo-inverse in case S_T is singular."""
    variances, axes = torch.linalg.eigh(samples.total_covariance)
    between = (samples.compute_between_covariance_factor() @ axes).square().sum(0)
    is_nonzero = variances > variances[-1] * len(variances) * torch.finfo(variances.dtype).eps
    return torch.where(is_nonzero, between / variances, 0).sum()


def _compute_shrunk_hscore(samples: LabeledFeatures, shrinkage: float | None) -> Tensor:
    covariance = samples.total_covariance
    variance = covariance.trace() / samples.width  # s
    if variance == 0:
        return variance
    if shrinkage is None:
        weight = _estimate_ledoit_wolf_shrinkage(samples, variance)
    else:
        weight = variance.new_tensor(shrinkage)
    precision.require_float64_if_ridge_is_tiny(covariance, weight * variance, samples.dtype)
    shrunk = (covariance * (1 - weight)).to(samples.dtype)
    shrunk.diagonal().add_(weight.clamp(min=1e-12) * variance)
    root = samples.compute_between_covariance_factor().to(samples.dtype)
    trace = create_whitener(shrunk).whiten(root).double().square().sum()
    # The published implementations divide S_B by N − 1, and S_T by N.
    return (1 - weight) * trace * samples.sample_count / (samples.sample_count - 1)


def _estimate_ledoit_wolf_shrinkage(samples: LabeledFeatures, variance: Tensor) -> Tensor:
    """Return a = (sampling variance of S_T) / ‖S_T − s I‖², clipped to [0, 1]."""
    fourth_powers = variance.new_zeros(())
    for block in samples.blocks:
        centered = samples.read_centered_features(block)
        fourth_powers += compute_squared_norms(centered).double().square().sum()
    squared_norm = samples.total_covariance.norm().square()
    sampling_variance = (fourth_powers / samples.sample_count - squared_norm) / samples.sample_count
    anisotropy = squared_norm - samples.width * variance**2
    is_anisotropic = anisotropy > 1e-12 * squared_norm
    return torch.where(is_anisotropic, sampling_variance / anisotropy, 0).clamp(0, 1)
