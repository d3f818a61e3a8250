import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.baseline import compute_sklearn_sfda
from sfda_lightning.functional import sfda
from sfda_lightning.functional.fisher.mixed_scatter import compute_covariance_after_confmix
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from tests.functional.references import compute_covariances
from tests.helpers import make_blobs


def make_confidences(p_max, row_count, unsaturated_fraction):
    confidence = torch.full((row_count,), p_max, dtype=torch.float64)
    is_unsaturated = torch.rand(row_count) < unsaturated_fraction
    return confidence * torch.where(is_unsaturated, torch.rand(row_count), 1)


@given(st.lists(st.integers(60, 99), min_size=2, max_size=5), st.integers(1, 20), st.floats(0, 0.2))
def test_update_matches_recomputed_scatter(counts, width, unsaturated_fraction):
    features, target = make_blobs(counts, width, separation=5)
    features += 7
    samples = LabeledFeatures.from_features(features, target, target.bincount().double())
    for _ in range(2):
        confidence = make_confidences(0.6, len(target), unsaturated_fraction)
        means = torch.stack([features[target == label].mean(0) for label in target.unique()])
        other_means = (means.sum(0) - means) / (len(means) - 1)
        features = confidence[:, None] * features + (1 - confidence[:, None]) * other_means[target]
        within = compute_covariance_after_confmix(samples, confidence, 0.6)
        expected = compute_covariances(features.numpy(), target.numpy())[0]
        torch.testing.assert_close(within, torch.tensor(expected))
        samples = samples.apply_confmix(confidence, within)


def test_update_skipped_when_unsaturated():
    features, target = make_blobs([200, 200], 4)
    samples = LabeledFeatures.from_features(features, target, target.bincount().double())
    confidence = make_confidences(p_max=0.6, row_count=400, unsaturated_fraction=0.7)
    assert compute_covariance_after_confmix(samples, confidence, p_max=0.6) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("separation", [6, 8, 12])
def test_nearly_saturated_matches_sklearn(dtype, separation):
    features, target = make_blobs([900, 700, 800, 600], 200, separation, dtype=dtype)
    target[:20] = 1  # rows that never saturate
    expected = compute_sklearn_sfda(features.double(), target, rounds=2)
    score = sfda(features, target, variant="released", rounds=2)
    assert score.item() == pytest.approx(expected, abs=1e-6)
