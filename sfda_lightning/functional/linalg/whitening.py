"""Whitening: coordinates in which a covariance matrix S = L Lᵀ is the identity."""

from __future__ import annotations

import torch
from torch import Tensor

from sfda_lightning.functional.linalg import precision
from sfda_lightning.functional.linalg.products import (
    compute_gram_matrix,
    compute_pairwise_inner_products,
    multiply_by_triangular_transpose,
)


def create_whitener(covariance: Tensor) -> _TriangularSolver | _ExplicitInverse:
    """Compute the lower Cholesky factor L of ``covariance``, which may be overwritten.

    The result's ``whiten`` returns L⁻¹ x for each row x. Its ``map_weights_to_feature_space``
    returns L⁻ᵀ w for each row w: the weights that give w·(L⁻¹ x) when applied to x.
    """
    if covariance.dtype == torch.float32:
        return _ExplicitInverse(covariance)
    return _TriangularSolver(covariance)


class _TriangularSolver:
    """Solves with L, which stays accurate at any condition number."""

    def __init__(self, covariance: Tensor) -> None:
        self.upper, error_code = torch.linalg.cholesky_ex(covariance, upper=True)
        # Rounding can make a singular matrix indefinite, even with a tiny ridge.
        jitter = torch.finfo(covariance.dtype).eps * covariance.trace()
        while error_code:
            covariance.diagonal().add_(jitter)
            self.upper, error_code = torch.linalg.cholesky_ex(covariance, upper=True)
            jitter = 10 * jitter

    def whiten(self, vectors: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.upper.T, vectors.T, upper=False).T

    def map_weights_to_feature_space(self, weights: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.upper, weights.T, upper=True).T


class _ExplicitInverse:
    """Multiplies by L⁻¹, which is faster than solving but needs good conditioning."""

    def __init__(self, covariance: Tensor) -> None:
        self.inverse = torch.zeros_like(covariance)
        _compute_inverse_cholesky_factor(covariance, self.inverse)
        precision.require_float64_if_ill_conditioned(covariance, self.inverse)

    def whiten(self, vectors: Tensor) -> Tensor:
        return multiply_by_triangular_transpose(vectors, self.inverse)

    def map_weights_to_feature_space(self, weights: Tensor) -> Tensor:
        return compute_pairwise_inner_products(self.inverse.T, weights).T


def _compute_inverse_cholesky_factor(matrix: Tensor, out: Tensor) -> None:
    """Write M = L⁻¹ to ``out``, recursing on 2 × 2 blocks so that the work is matrix products.

    M₁₁ comes from S₁₁, and M₂₂ from S₂₂ − L₂₁ L₂₁ᵀ with L₂₁ = S₂₁ M₁₁ᵀ. M₂₁ = −M₂₂ L₂₁ M₁₁.
    """
    if len(matrix) <= 256:
        upper, error_code = torch.linalg.cholesky_ex(matrix, upper=True)
        precision.require_float64_if_cholesky_failed(error_code)
        identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        out.copy_(torch.linalg.solve_triangular(upper, identity, upper=True).T)
        return
    middle = len(matrix) // 2
    top, bottom = slice(middle), slice(middle, None)
    m11, m22 = out[top, top], out[bottom, bottom]
    _compute_inverse_cholesky_factor(matrix[top, top], m11)
    l21 = multiply_by_triangular_transpose(matrix[bottom, top], m11)
    _compute_inverse_cholesky_factor(matrix[bottom, bottom] - compute_gram_matrix(l21), m22)
    # Reversing its rows and columns makes the upper triangle M₁₁ᵀ a lower one.
    l21_m11 = multiply_by_triangular_transpose(l21.flip(1), m11.T.flip(0, 1)).flip(1)
    out[bottom, top] = multiply_by_triangular_transpose(l21_m11.T, m22).neg_().T
