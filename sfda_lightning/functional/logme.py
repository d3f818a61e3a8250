"""LogME: the logarithm of the maximum evidence of a Bayesian linear model."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sfda_lightning.choices import Task
from sfda_lightning.functional.inputs.checks import (
    UnscorableError,
    check_feature_matrix_size,
    check_target_values,
    get_non_ignored_target_mask,
)
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.inputs.measure_inputs import (
    MeasureInputs,
    validate_and_compute_measure,
)
from sfda_lightning.functional.linalg import precision
from sfda_lightning.functional.linalg.products import compute_gram_matrix

_EPSILON = 1e-5  # the authors' value, which keeps α and β finite when the fit is exact
_MAX_ITERATIONS = 100


def logme(
    features: Tensor,
    target: Tensor,
    *,
    task: Task = "classification",
    ignore_index: int | None = None,
) -> Tensor:
    """Compute LogME, the logarithm of maximum evidence (You et al. 2021).

    Each column y of the target is modeled as X w plus noise of precision β, with the prior
    w ~ Normal(0, I / α) on the weights::

        LogME = max_{α, β} log Normal(y; 0, X Xᵀ / α + I / β) / N

    That is averaged over the columns. Class labels are first encoded as one-hot columns.
    When N < D, LogME also scores noise highly.

    Args:
        features: X, (N, D) floats.
        target: (N,) or (N, 1) integer labels; or see ``task``.
        task: ``"regression"`` takes (N,) or (N, K) real targets, and ``"multilabel"`` (N, K)
            zeros and ones. Constant columns are skipped.
        ignore_index: A label whose samples are left out; for the other tasks, the value that
            marks an unknown entry.

    Returns:
        A 0-d tensor, with no bounds. Higher is better.

    Example:
        >>> import torch
        >>> features = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
        >>> bool(logme(features, features[:, 0] > 0) > logme(features, torch.arange(200) % 2))
        True
    """
    return validate_and_compute_measure(
        compute, features, target, task=task, ignore_index=ignore_index
    )


def compute(inputs: MeasureInputs) -> Tensor:
    """Return LogME for any task."""
    if inputs.task == "classification":
        return precision.run_with_float64_fallback(_maximize_log_evidence, inputs.samples, None)
    values = inputs.target.double()
    is_known = get_non_ignored_target_mask(values, inputs.ignore_index)
    check_feature_matrix_size(int(is_known.any(1).sum()), inputs.features.shape[1])
    check_target_values(values[is_known], inputs.task)
    # Columns that are known for the same samples share one decomposition.
    column_groups = [(values, is_known[:, 0])]
    if (is_known != is_known[:, :1]).any():
        column_groups = list(zip(values.split(1, 1), is_known.T, strict=True))
    results = [_compute_logme_of_target_columns(inputs.features, *group) for group in column_groups]
    evidences = [evidence for evidence in results if evidence is not None]
    if not evidences:
        raise UnscorableError("Every column of `target` is constant; at least one must vary.")
    return torch.stack(evidences).mean()


def _compute_logme_of_target_columns(
    features: Tensor, values: Tensor, is_known: Tensor
) -> Tensor | None:
    """Return the mean evidence of the non-constant columns. A constant one would inflate it."""
    values = values[is_known]
    values = values[:, (values != values[:1]).any(0)]
    if not values.numel():
        return None
    labels = torch.zeros_like(values[:, 0], dtype=torch.int64)  # a single class
    counts = values.new_tensor([len(values)])
    index = None if is_known.all() else is_known.nonzero()[:, 0]
    samples = LabeledFeatures.from_features(features, labels, counts, index)
    return precision.run_with_float64_fallback(_maximize_log_evidence, samples, values)


def _maximize_log_evidence(samples: LabeledFeatures, values: Tensor | None) -> Tensor:
    """Maximize over α and β by fixed-point iteration, for ``values`` or, if None, one-hot labels.

    With X = U diag(σ) Vᵀ, the evidence depends only on ``spectrum``, σ², and on each column's
    ``projections``, (Uᵀ y)².
    """
    squares = samples.class_counts if values is None else values.square().sum(0)  # ‖y‖²
    is_wide = samples.sample_count < samples.width
    if is_wide:
        samples = samples.to_float64()
        spectrum, projections = _decompose_gram_matrix(samples, values)
    else:
        spectrum, projections = _decompose_second_moment(samples, values)
    unexplained = (squares - projections.sum(1)).clamp(min=0)

    ridge = torch.ones_like(squares)  # α / β
    for iteration in range(_MAX_ITERATIONS):
        shrinkage = ridge[:, None] / (spectrum + ridge[:, None])
        residuals = projections * shrinkage.square()
        gamma = len(spectrum) - shrinkage.sum(1)  # the effective number of parameters
        weight_norm = residuals @ spectrum / ridge**2  # ‖w‖²
        error = residuals.sum(1) + unexplained  # ‖y − X w‖²
        alpha = gamma.clamp(min=1e-12) / (weight_norm + _EPSILON)
        beta = (samples.sample_count - gamma).clamp(min=1e-12) / (error + _EPSILON)
        previous_ridge = ridge
        ridge = alpha / beta
        if iteration % 4 == 3 and (ridge / previous_ridge - 1).abs().max() < 1e-3:
            break
    if not is_wide:
        precision.require_float64_if_eigenvalue_tiny(
            spectrum, ridge, samples.within_covariance, samples.sample_count
        )

    log_determinant = (spectrum / ridge[:, None]).log1p().sum(1)
    log_normalizer = samples.sample_count * (beta / (2 * math.pi)).log() - log_determinant
    return (log_normalizer - beta * error - alpha * weight_norm).mean() / (2 * samples.sample_count)


def _decompose_second_moment(
    samples: LabeledFeatures, values: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return σ² and (Uᵀ y)² from the D × D matrix Xᵀ X = N S_W + Σ n_c μ_c μ_cᵀ."""
    means = samples.unshifted_class_means
    sums = means * samples.class_counts[:, None]  # yᵀ X, for one-hot y
    second_moment = torch.addmm(
        samples.within_covariance.double(), means.T, sums, beta=samples.sample_count
    )
    spectrum, vectors = torch.linalg.eigh(second_moment)
    if values is not None:
        block_sums = [
            values[block].T @ samples.read_raw_features(block).double() for block in samples.blocks
        ]
        sums = torch.stack(block_sums).sum(0)
    is_nonzero = _get_nonzero_eigenvalue_mask(spectrum)
    return spectrum * is_nonzero, torch.where(is_nonzero, (sums @ vectors).square() / spectrum, 0)


def _decompose_gram_matrix(
    samples: LabeledFeatures, values: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return σ² and (Uᵀ y)² from the N × N matrix X Xᵀ."""
    spectrum, vectors = torch.linalg.eigh(
        compute_gram_matrix(samples.read_raw_features(slice(None)))
    )
    values = one_hot(samples.labels).double() if values is None else values
    return spectrum * _get_nonzero_eigenvalue_mask(spectrum), (values.T @ vectors).square()


def _get_nonzero_eigenvalue_mask(spectrum: Tensor) -> Tensor:
    """Return a mask of the ascending eigenvalues that exceed their rounding error."""
    return spectrum > spectrum[-1] * torch.finfo(spectrum.dtype).eps * 10
