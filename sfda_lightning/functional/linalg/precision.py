"""The choice between float32 and float64.

Float32 is twice as fast on a CPU, and up to 64 times on a GPU, but too imprecise for
ill-conditioned features:

1. ``select_initial_compute_dtype`` picks float32 where it saves time, and
   ``upcast_if_variant_needs_float64`` overrides that for the options that are known to need
   float64.
2. The measures pass intermediate results to the ``check_*`` functions. These do nothing in
   float64, and raise where float32 rounding could affect the score.
3. ``run_with_float64_fallback`` catches the error and recomputes. With several processes the checks
   run inside ``synchronize_float64_retry``, so that either all processes retry or none does.

A routine without a float32 implementation (LEEP, the plain H-score, the decompositions for N < D)
uses ``samples.to_float64()``, and needs no check.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, Self, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from sfda_lightning.functional.linalg.devices import has_full_precision_float32_matmul
from sfda_lightning.functional.linalg.products import (
    compute_pairwise_inner_products,
    compute_squared_distances,
)
from sfda_lightning.runtime.collectives import Collectives

T = TypeVar("T")
SamplesT = TypeVar("SamplesT", bound="_Samples")
Arguments = TypeVarTuple("Arguments")

# Float32 is used only within all of these limits.
MIN_OPERATIONS = 1e8  # N·min(N, D)², below which float64 is as fast
MAX_SPREAD = 1e8  # the widest range of a column, and its reciprocal
MAX_RELEASED_ROUNDS = 2  # each round can multiply rounding errors by ten
MAX_MEAN_TO_VARIANCE = 1e4  # Σ_j max_c μ_cj² / tr S_W
MAX_AMPLIFICATION = 1e6  # Σ_j S_jj (S⁻¹)_jj, which multiplies the rounding errors in S
MAX_GROUP_AMPLIFICATION = 100  # how much tr S̃⁻¹ grows without a group, in whitened coordinates
MAX_CANCELLATION = 2e3  # the score moves by at most 5e-9 times this, so by 1e-5
MIN_POWER_ITERATION_START = 1e-3  # ‖S_W v‖ for the unit start vector v, over the mean variance
MIN_RIDGE = 1e-5  # as a fraction of the largest variance
MIN_EIGENVALUE_TO_ERROR = 300  # the smallest regularized eigenvalue over its rounding error
MAX_MEAN_DIRECTION = 0.995  # the norm of the mean of the samples' unit vectors


class _NeedsFloat64Error(Exception):
    """Raised by a check and always caught by ``run_with_float64_fallback``."""


# The attributes read from ``inputs`` and ``fisher`` objects, whose modules import this one.


class _Samples(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def collectives(self) -> Collectives: ...
    @property
    def has_singular_within_covariance(self) -> bool: ...
    def compute_residual_scales(self) -> Tensor: ...
    def to_float64(self) -> Self: ...


class _Discriminant(Protocol):
    @property
    def samples(self) -> _Samples: ...
    @property
    def coefficients(self) -> Tensor: ...
    def compute_class_mean_distances(self, labels: Tensor) -> Tensor: ...


# Dtype selection


def select_initial_compute_dtype(
    features: Tensor, sample_count: int, spread: float, collectives: Collectives
) -> torch.dtype:
    """Return the dtype to try first. ``spread`` is the largest range of any column."""
    use_float32 = (
        features.dtype != torch.float64
        and sample_count * min(sample_count, features.shape[1]) ** 2 >= MIN_OPERATIONS
        and 1 / MAX_SPREAD < spread < MAX_SPREAD
        and has_full_precision_float32_matmul(features.device)
    )
    return torch.float32 if all(collectives.all_gather_object(use_float32)) else torch.float64


def upcast_if_variant_needs_float64(samples: SamplesT, variant: str, rounds: int) -> SamplesT:
    """Return ``samples``, in float64 if SFDA with these options always needs it."""
    if variant == "released":
        needs_float64 = samples.has_singular_within_covariance or rounds > MAX_RELEASED_ROUNDS
    else:
        needs_float64 = variant == "paper"  # its score is an unbounded logarithm
    return samples.to_float64() if needs_float64 else samples


def run_with_float64_fallback(
    compute: Callable[[SamplesT, *Arguments], T], samples: SamplesT, *arguments: *Arguments
) -> T:
    """Return ``compute(samples, *arguments)``, recomputed in float64 if a check fails."""
    try:
        return compute(samples, *arguments)
    except _NeedsFloat64Error:
        pass  # leaving the handler frees the first attempt's matrices
    return compute(samples.to_float64(), *arguments)


@contextmanager
def synchronize_float64_retry(samples: _Samples) -> Iterator[None]:
    """Fail a check on every process if it fails on one. The block must make no collective call.

    The processes check the same all-reduced numbers, but their devices may round differently.
    """
    has_failed = False
    try:
        yield
    except _NeedsFloat64Error:
        has_failed = True
    if samples.dtype == torch.float32:
        has_failed = any(samples.collectives.all_gather_object(has_failed))
    _require_float64_if(has_failed)


# Tolerances that depend on the dtype


def get_confidence_equality_tolerance(feature_dtype: torch.dtype) -> float:
    """Return the relative gap within which a confidence counts as equal to its upper bound."""
    # The sample's term of S_W changes by twice this gap, regardless of the conditioning.
    return 1e-10 if feature_dtype == torch.float64 else 1e-5


def get_norm_epsilon(dtype: torch.dtype) -> float:
    """Return the lower bound for a norm that is used as a divisor."""
    return 1e-300 if dtype == torch.float64 else 1e-30


# Checks


def require_float64_if_means_are_large(means: Tensor, within: Tensor) -> None:
    """Reject float32 if a class lies so far from the origin that x − μ_y loses precision."""
    if within.dtype == torch.float32:
        _require_float64_if(means.square().amax(0).sum() > MAX_MEAN_TO_VARIANCE * within.trace())


def require_float64_if_cholesky_failed(error_code: Tensor) -> None:
    """Reject float32 if ``cholesky_ex`` reports that a matrix is not positive definite."""
    _require_float64_if(error_code)


def compute_cholesky_or_require_float64(matrices: Tensor, source_dtype: torch.dtype) -> Tensor:
    """Factorize float64 matrices that were computed from values in ``source_dtype``."""
    check_errors = source_dtype == torch.float64
    lower, error_codes = torch.linalg.cholesky_ex(matrices, check_errors=check_errors)
    if source_dtype == torch.float32:
        _require_float64_if(error_codes.any())
    return lower


def require_float64_if_group_dominates(inverse_factor: Tensor, source_dtype: torch.dtype) -> None:
    """Reject float32 if holding out a group removes nearly all the variance in some direction."""
    if source_dtype == torch.float32:
        growth = inverse_factor.square().sum((1, 2)) - inverse_factor.shape[1]
        _require_float64_if(not growth.max() <= MAX_GROUP_AMPLIFICATION)


def require_float64_if_ill_conditioned(covariance: Tensor, inverse_factor: Tensor) -> None:
    """Reject float32 if S = L Lᵀ is ill-conditioned, given L⁻¹."""
    if covariance.dtype == torch.float32:
        variances = covariance.diagonal()[None]
        amplification = compute_pairwise_inner_products(inverse_factor.square(), variances).sum()
        _require_float64_if(not amplification <= MAX_AMPLIFICATION)  # NaN fails too


def require_float64_if_logits_cancel(discriminant: _Discriminant) -> None:
    """Reject float32 if two classes' logits differ only by a cancellation of large terms."""
    if discriminant.samples.dtype != torch.float32:
        return
    terms = discriminant.coefficients * discriminant.samples.compute_residual_scales()
    for labels in torch.arange(len(terms), device=terms.device).split(2048):  # bounds the memory
        allowed = MAX_CANCELLATION * (discriminant.compute_class_mean_distances(labels) + 1e-2)
        _require_float64_if(not (compute_squared_distances(terms[labels], terms) <= allowed).all())


def require_float64_if_row_sums_cancel(within: Tensor, start: Tensor) -> None:
    """Reject float32 if S_W's row sums, ``start``, cancel to rounding, as after LayerNorm."""
    if within.dtype == torch.float32:
        _require_float64_if(start.norm() < MIN_POWER_ITERATION_START * within.trace() / len(within))


def require_float64_if_ridge_is_tiny(covariance: Tensor, ridge: Tensor, dtype: torch.dtype) -> None:
    """Reject float32 if adding ``ridge`` to ``covariance``'s diagonal is lost to rounding."""
    if dtype == torch.float32:
        _require_float64_if(ridge < MIN_RIDGE * covariance.diagonal().max())


def require_float64_if_eigenvalue_tiny(
    spectrum: Tensor, ridge: Tensor, within: Tensor, sample_count: int
) -> None:
    """Reject float32 if an eigenvalue of Xᵀ X + ridge·I is near the rounding error of Xᵀ X."""
    if within.dtype == torch.float32:
        error = 1e-7 * sample_count * within.norm()
        _require_float64_if(spectrum.min() + ridge.min() < MIN_EIGENVALUE_TO_ERROR * error)


def require_float64_if_nearly_parallel(unit_vectors: list[Tensor]) -> None:
    """Reject float32 if these blocks of vectors are so nearly parallel that cosines would tie."""
    if unit_vectors[0].dtype == torch.float32:
        total = torch.stack([block.sum(0) for block in unit_vectors]).sum(0)
        _require_float64_if(total.norm() / sum(map(len, unit_vectors)) > MAX_MEAN_DIRECTION)


def _require_float64_if(condition: Tensor | bool) -> None:
    if condition:
        raise _NeedsFloat64Error
