"""NLEEP: LEEP for features, with a Gaussian mixture in place of the source head."""

from functools import partial

import torch
from torch import Tensor

from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.inputs.measure_inputs import (
    MeasureInputs,
    validate_and_compute_measure,
)
from sfda_lightning.functional.linalg.gaussian_mixture import fit_gmm_responsibilities, fit_k_means
from sfda_lightning.functional.linalg.products import compute_pairwise_inner_products

COMPONENTS_PER_CLASS = 5
PCA_VARIANCE = 0.8
MAX_COVARIANCE_ENTRIES = 2**30  # components × axes², which the mixture holds in memory


def nleep(
    features: Tensor, target: Tensor, *, seed: int = 0, ignore_index: int | None = None
) -> Tensor:
    """Compute NLEEP (Li et al. 2021), a form of :func:`leep` that needs no source head.

    It fits a mixture of 5 C Gaussians with full covariances to the principal components that
    hold 80% of the variance. With θ_iz the probability that sample i comes from Gaussian z::

        P(y | z) = Σ_{i: y_i = y} θ_iz / Σ_i θ_iz        NLEEP = mean_i log Σ_z P(y_i | z) θ_iz

    Args:
        features: (N, D) floats.
        target: (N,) or (N, 1) integer labels.
        seed: Seeds the k-means clustering from which the mixture starts.
        ignore_index: A label whose samples are left out.

    Returns:
        A 0-d tensor, at most 0. Higher is better.

    Example:
        >>> import torch
        >>> target = torch.arange(200) % 2
        >>> noise = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
        >>> bool(nleep(noise + 10 * target[:, None], target) > -0.01 > nleep(noise, target))
        True
    """
    return validate_and_compute_measure(
        partial(compute, seed=seed), features, target, ignore_index=ignore_index
    )


def compute(inputs: MeasureInputs, seed: int = 0) -> Tensor:
    """Return NLEEP, summing only over the (sample, Gaussian) pairs whose θ is not negligible."""
    samples = inputs.samples_in_span
    points = _project_to_principal_axes(samples)
    class_count = len(samples.class_counts)
    component_count = min(COMPONENTS_PER_CLASS * class_count, samples.sample_count)
    if component_count * points.shape[1] ** 2 > MAX_COVARIANCE_ENTRIES:
        raise ValueError(
            f"NLEEP would need {component_count:,} Gaussians in {points.shape[1]:,} dimensions, "
            f"over the limit of {MAX_COVARIANCE_ENTRIES:,} covariance entries. Score fewer "
            "classes, or use SFDA."
        )
    clusters = fit_k_means(points, component_count, seed)
    rows, components, theta = fit_gmm_responsibilities(points, clusters, component_count)
    pair_codes = components * class_count + samples.labels[rows]  # (z, y)
    _, pairs = pair_codes.unique(return_inverse=True)
    joint = torch.zeros_like(theta).index_add_(0, pairs, theta)[pairs]
    marginal = theta.new_zeros(component_count).index_add_(0, components, theta)[components]
    likelihoods = theta.new_zeros(samples.sample_count)
    likelihoods.index_add_(0, rows, theta * joint / marginal)
    return likelihoods.log().mean()


def _project_to_principal_axes(samples: LabeledFeatures) -> Tensor:
    """Project onto the fewest principal axes whose variance fraction exceeds ``PCA_VARIANCE``."""
    variances, axes = torch.linalg.eigh(samples.total_covariance.to(samples.dtype))
    explained = variances.flip(0).double().cumsum(0)
    axis_count = int((explained <= PCA_VARIANCE * explained[-1]).sum()) + 1
    axes = axes.flip(1)[:, :axis_count].T.contiguous()
    return torch.cat(
        [
            compute_pairwise_inner_products(samples.read_centered_features(block), axes)
            for block in samples.blocks
        ]
    )
