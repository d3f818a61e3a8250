"""Each sample's predicted class and Fisher coordinates, computed from the held-out logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.discriminant import FisherDiscriminant
from sfda_lightning.functional.fisher.logits import HeldOutLogits
from sfda_lightning.functional.linalg.products import (
    compute_gram_matrix,
    compute_pairwise_inner_products,
)

MAX_AXES = 8
_MIN_EIGENVALUE_RATIO = 1e-8  # to the largest eigenvalue; an axis below it is rounding error


@dataclass(frozen=True)
class HeldOutPredictions:
    """The predictions for the local samples, each from the fit that excludes it."""

    labels: Tensor  # the most probable class, from 0 to C − 1
    probabilities: Tensor  # of that class
    coordinates: Tensor  # (N, axes), centered


def predict_classes_and_coordinates(
    logits: HeldOutLogits, inverse_temperature: float, priors: Tensor
) -> HeldOutPredictions:
    """Classify by softmax(b δ + log q), with ``priors`` q, and map δ to Fisher coordinates."""
    samples = logits.samples
    axes = _compute_fisher_axes(logits.fit.discriminant).to(samples.dtype)
    log_priors = priors.log().to(samples.dtype)
    labels = torch.zeros_like(samples.labels)
    probabilities = samples.class_counts.new_zeros(len(labels))
    coordinates = samples.class_counts.new_zeros((len(labels), len(axes)))
    for block, block_logits in logits.iter_logit_blocks():
        coordinates[block] = compute_pairwise_inner_products(block_logits, axes).double()
        log_joint = torch.add(log_priors, block_logits, alpha=inverse_temperature)
        maxima, labels[block] = log_joint.max(1)
        terms = log_joint.sub_(maxima[:, None]).clamp_(min=-80).exp_()  # avoids slow denormals
        probabilities[block] = terms.sum(1).double().reciprocal()
    center = samples.collectives.all_reduce_sum(coordinates.sum(0)) / samples.sample_count
    return HeldOutPredictions(labels, probabilities, coordinates - center)


def _compute_fisher_axes(discriminant: FisherDiscriminant) -> Tensor:
    """Return the (axes, C) map from logits to the leading Fisher coordinates, up to an offset.

    With whitened class means M = P Σ Vᵀ, a whitened sample w has the coordinates Vᵀ w and the
    logits δ = M w + constants. So the coordinates are Σ⁻¹ Pᵀ δ.
    """
    means = discriminant.means.double()
    means = means - means.mean(0)
    class_count, width = means.shape
    axis_count = min(MAX_AXES, class_count - 1, discriminant.samples.width)
    is_wide = class_count <= width
    eigenvalues, vectors = torch.linalg.eigh(compute_gram_matrix(means if is_wide else means.T))
    eigenvalues = eigenvalues.flip(0)[:axis_count, None]
    vectors = vectors.flip(1).T[:axis_count]
    axes = vectors / eigenvalues.sqrt() if is_wide else vectors @ means.T / eigenvalues
    axes = axes.where(eigenvalues > _MIN_EIGENVALUE_RATIO * eigenvalues[0].abs(), 0)
    # The sign of an eigenvector is arbitrary, so put class 0 on the negative side.
    return axes.where(axes[:, :1] <= 0, -axes)
