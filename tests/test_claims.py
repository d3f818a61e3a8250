"""Checks of the claims in docs/method.md, through the public functions.

Run with ``make verify``.
"""

import numpy as np
import pytest
import torch

from sfda_lightning.functional import sfda, sfda_details
from tests.functional.references import (
    average_other_means,
    compute_class_means,
    compute_covariances,
)
from tests.helpers import make_blobs


def test_confmix_uses_per_sample_difficulty():
    features, target = make_blobs([60] * 3, 10, separation=1.5)
    options = {"variant": "paper", "shrinkage": 0.1}
    result = sfda_details(features, target, **options)
    means = compute_class_means(features.numpy(), target.numpy())
    other_means = torch.from_numpy(average_other_means(means))[target]

    def compute_mixed_confidences(difficulty):
        mixed = torch.lerp(features, other_means, difficulty[:, None])
        return sfda_details(mixed, target, rounds=0, **options).confidences[0]

    difficulty = 1 - result.confidences[0]
    torch.testing.assert_close(compute_mixed_confidences(difficulty), result.confidences[1])
    uniformly_mixed = compute_mixed_confidences(difficulty.mean().expand(180))
    assert (uniformly_mixed - result.confidences[1]).abs().max() > 0.2


@pytest.mark.parametrize(("width", "class_count"), [(20, 2), (20, 6), (3, 6)])
def test_projection_rank_and_posterior_invariance(width, class_count):
    features, target = make_blobs([40] * class_count, width, separation=1.5)
    options = {"variant": "paper", "shrinkage": 0, "rounds": 0}
    result = sfda_details(features, target, projection=True, **options)
    rank = torch.linalg.matrix_rank(result.projection)
    assert result.projection.shape[1] == rank == min(width, class_count - 1)
    projected = sfda_details(features @ result.projection, target, **options)
    torch.testing.assert_close(projected.confidences, result.confidences)


def test_paper_shrinkage_rules_saturate():
    features, target = make_blobs([60] * 3, 10)
    shrinkages = {
        rule: sfda_details(features, target, variant="paper", shrinkage=rule).shrinkage[0].item()
        for rule in ("within", "between", "sigmoid")
    }
    assert shrinkages == {"within": 1e-10, "between": 1e-10, "sigmoid": 1}


def test_full_shrinkage_between_class_eigenvectors():
    features, target = make_blobs([60] * 4, 10, separation=2)
    result = sfda_details(features, target, variant="paper", shrinkage=1, projection=True)
    projection = result.projection.numpy()
    between = compute_covariances(features.numpy(), target.numpy())[1]
    eigenvectors = np.linalg.eigh(between)[1][:, :-4:-1]
    np.testing.assert_allclose(np.abs(projection.T @ eigenvectors), np.eye(3), atol=1e-8)


def test_full_shrinkage_accuracy_vs_anisotropy():
    target = torch.arange(4000) % 2
    isotropic = torch.randn(4000, 10, dtype=torch.float64) + 0.8 * target[:, None]
    accuracy_drops = []
    for exponent in (0, 1, 2):
        features = isotropic * torch.logspace(0, exponent, 10)
        accuracies = []
        for shrinkage in (0, 1):
            result = sfda_details(features, target, variant="paper", shrinkage=shrinkage, rounds=0)
            accuracies.append((result.confidences[0] > 0.5).double().mean())
        accuracy_drops.append((accuracies[0] - accuracies[1]).item())
    assert abs(accuracy_drops[0]) < 0.005
    assert min(np.diff(accuracy_drops)) > 0.03


@pytest.mark.parametrize("counts", [[50] * 2, [6] * 50])
def test_only_released_saturates_on_noise(counts):
    features, target = make_blobs(counts, 512, separation=0)
    assert sfda(features, target, variant="released") > 0.999
    assert sfda(features, target).item() == pytest.approx(1 / len(counts), abs=0.01)
