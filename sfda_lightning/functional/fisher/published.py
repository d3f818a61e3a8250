"""The two published variants, which score the classifier on its own training samples."""

import math

import torch
from torch import Tensor

from sfda_lightning.choices import PaperRule
from sfda_lightning.functional.fisher.discriminant import (
    FisherDiscriminant,
    compute_mean_within_class_variance,
)
from sfda_lightning.functional.fisher.mixed_scatter import compute_covariance_after_confmix
from sfda_lightning.functional.fisher.result import PassResult
from sfda_lightning.functional.fisher.shrinkage import (
    compute_paper_shrinkage,
    compute_released_shrinkage,
)
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.linalg.products import compute_pairwise_inner_products


def run_released_sfda_passes(
    samples: LabeledFeatures,
    ones: Tensor,
    shrinkage: Tensor | None,
    rounds: int,
    with_projection: bool,
) -> list[PassResult]:
    """Follow the authors' code: the score is the mean posterior, and p is softmax(posterior)."""
    if shrinkage is None:
        shrinkage = compute_released_shrinkage(samples, ones)
    passes = []
    for index in range(rounds + 1):
        variance = compute_mean_within_class_variance(samples, samples.width)
        discriminant = FisherDiscriminant(samples, shrinkage, variance)
        log_posterior, p = _compute_true_class_posteriors(
            discriminant, second_softmax=index < rounds
        )
        project = with_projection and index == 0
        passes.append(
            _build_sfda_pass_result(discriminant, log_posterior.exp(), log_posterior, project)
        )
        if index < rounds:
            p_max = math.e / (math.e + len(samples.class_counts) - 1)  # from a one-hot posterior
            samples = samples.apply_confmix(p, compute_covariance_after_confmix(samples, p, p_max))
    return passes


def run_paper_sfda_passes(
    samples: LabeledFeatures, rule: Tensor | PaperRule, rounds: int, with_projection: bool
) -> list[PassResult]:
    """Follow the paper: the score is the mean log posterior. ``rule`` is a name or a fixed λ."""
    passes = []
    for index in range(rounds + 1):
        shrinkage = compute_paper_shrinkage(samples, rule) if isinstance(rule, str) else rule
        discriminant = FisherDiscriminant(samples, shrinkage, 1.0)
        log_posterior, _ = _compute_true_class_posteriors(discriminant, second_softmax=False)
        project = with_projection and index == 0
        passes.append(_build_sfda_pass_result(discriminant, log_posterior, log_posterior, project))
        samples = samples.apply_confmix(passes[-1].confidence)  # p is the posterior
    return passes


def _compute_true_class_posteriors(
    discriminant: FisherDiscriminant, second_softmax: bool
) -> tuple[Tensor, Tensor]:
    """Return log softmax(δ)_y, and softmax(softmax(δ))_y if ``second_softmax``, else zeros."""
    samples = discriminant.samples
    log_priors = samples.frequencies.log().to(samples.dtype)
    true_log_posterior, double_softmax = samples.class_counts.new_zeros((2, len(samples.labels), 1))
    for block in samples.blocks:
        labels = samples.labels[block]
        # δ_c = ⟨r, μ_c⟩ − ½ ⟨μ_y − μ_c, μ_y − μ_c⟩ + log q_c, up to a constant. Using x instead
        # of r would cause catastrophic cancellation between nearby classes.
        logits = compute_pairwise_inner_products(
            samples.read_within_class_residuals(block), discriminant.coefficients
        )
        logits.sub_(discriminant.compute_class_mean_distances(labels), alpha=0.5).add_(log_priors)
        log_posterior = logits.log_softmax(1)
        true_log_posterior[block] = log_posterior.gather(1, labels[:, None])
        if second_softmax:
            posterior = log_posterior.clamp_(min=-60).exp_()  # the clamp avoids slow denormals
            double_softmax[block] = torch.softmax(posterior, 1).gather(1, labels[:, None])
    return true_log_posterior[:, 0], double_softmax[:, 0]


def _build_sfda_pass_result(
    discriminant: FisherDiscriminant, sample_scores: Tensor, log_posterior: Tensor, project: bool
) -> PassResult:
    samples = discriminant.samples
    return PassResult(
        score=samples.collectives.all_reduce_sum(sample_scores.sum()) / samples.sample_count,
        shrinkage=discriminant.shrinkage,
        confidence=log_posterior.exp(),
        sample_scores=sample_scores,
        projection=discriminant.compute_fisher_projection(samples.frequencies) if project else None,
    )
