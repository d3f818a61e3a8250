"""Estimate the Fisher information and the gradient noise from a few per-sample gradients."""

from collections.abc import Iterator

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sfda_lightning.callbacks.statistics.training_subset import SubsetOutputs, TrainingSubset
from sfda_lightning.runtime.compat import (
    add_scaled_tensors_,
    add_squared_tensors_,
    compute_tensor_norms,
)


def _draw_importance_sample(mass: Tensor, count: int) -> Iterator[tuple[int, int, float]]:
    """Draw ``count`` positions in proportion to ``mass``, by systematic sampling.

    Σ multiplicity · weight · f(position), over the draws, estimates Σ f over all positions.
    """
    total = mass.sum()
    if total > 0:
        offset = torch.rand((), dtype=mass.dtype, device="cpu")  # seeded equally on all processes
        points = (offset + torch.arange(count, device="cpu")) * (total / count)
        positions = torch.searchsorted(mass.cumsum(0), points).clamp(max=len(mass) - 1)
        for position, multiplicity in zip(*positions.unique(return_counts=True), strict=True):
            weight = total / (count * mass[position])
            yield int(position), int(multiplicity), float(weight)


def estimate_fisher_diagonal(
    subset: TrainingSubset,
    model: LightningModule,
    parameters: list[Tensor],
    outputs: SubsetOutputs,
    draw_count: int,
) -> list[Tensor]:
    """Estimate F_ii = E[(Jᵀ ∂²L/∂z² J)_ii] over the subset's rows, with J = ∂z/∂w.

    For cross-entropy that is E[g_i²], with labels drawn from the model. Most of a confident
    model's Fisher information comes from a few rows, so its terms are importance-sampled.
    """
    collectives = subset.runner.collectives
    mass = subset.objective.compute_hessian_term_weights(outputs.values) / len(outputs.values)
    draws = list(_draw_importance_sample(mass.flatten(), draw_count))

    def accumulate_fisher_diagonal() -> list[Tensor]:
        diagonal = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        for position, multiplicity, weight in draws:
            row, term = divmod(position, mass.shape[1])
            direction = subset.objective.compute_hessian_term_direction(outputs.values[row], term)
            if gradients := subset.compute_sample_parameter_gradients(
                model, parameters, row, direction
            ):
                scale = multiplicity * weight * mass[row, term].item()
                add_squared_tensors_(diagonal, gradients, scale)
        return diagonal

    return collectives.all_reduce_sum_in_place(
        collectives.run_and_sync_errors_across_ranks(accumulate_fisher_diagonal)
    )


def estimate_gradient_noise(
    subset: TrainingSubset,
    model: LightningModule,
    parameters: list[Tensor],
    outputs: SubsetOutputs,
    draw_count: int,
) -> Tensor:
    """Estimate E‖g‖² − ‖E g‖² of per-sample gradients g, for each parameter tensor.

    Rows are importance-sampled in proportion to ‖∂L/∂z‖, with their true labels.
    """
    collectives = subset.runner.collectives
    output_gradients = subset.objective.compute_output_gradients(outputs.values, outputs.targets)
    norms = output_gradients.norm(dim=1)
    draws = list(_draw_importance_sample(norms, draw_count))

    def accumulate_gradient_moments() -> list[Tensor]:
        mean = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        squares = mean[0].new_zeros((2, len(parameters)))
        for row, multiplicity, weight in draws:
            if gradients := subset.compute_sample_parameter_gradients(
                model, parameters, row, output_gradients[row]
            ):
                scale = weight / len(norms)
                norm = norms[row].item()
                add_scaled_tensors_(mean, gradients, multiplicity * scale * norm)
                squared = (compute_tensor_norms(gradients) * norm).square()
                squares.add_(torch.stack([scale * squared, scale**2 * squared]), alpha=multiplicity)
        return [squares, *mean]

    moments = collectives.all_reduce_sum_in_place(
        collectives.run_and_sync_errors_across_ranks(accumulate_gradient_moments)
    )
    (mean_square, self_products), *mean = moments
    # Excluding each draw's product with itself makes the squared mean unbiased.
    cross_products = compute_tensor_norms(mean).square() - self_products
    squared_mean = cross_products * draw_count / max(1, draw_count - 1)
    return (mean_square - squared_mean).cpu().double()
