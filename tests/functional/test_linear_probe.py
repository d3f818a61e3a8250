import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import RidgeCV

from sfda_lightning.functional.fisher.linear_probe import fit_linear_probe
from tests.helpers import make_blobs


@pytest.mark.parametrize("width", [8, 200])
def test_classifier_matches_sklearn_lda(width):
    features, target = make_blobs([40] * 3, width, separation=3)
    features = features + 5
    probe = fit_linear_probe(features, target, "classification", 3)
    lda = LinearDiscriminantAnalysis("lsqr", shrinkage=width / (width + 120)).fit(features, target)
    actual = features @ probe.weight.T + probe.bias
    actual = np.asarray(actual - actual[:, :1])
    expected = lda.decision_function(features)
    expected = expected - expected[:, :1]
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=1e-6)


def test_heldout_accuracy():
    noise, labels = make_blobs([100] * 4, 600, separation=0)
    probe = fit_linear_probe(noise, labels, "classification", 4)
    assert probe.accuracy == pytest.approx(0.25, abs=0.07)
    features, target = make_blobs([600] * 4, 16, separation=2)
    probe = fit_linear_probe(features[::2], target[::2], "classification", 4)
    predictions = (features[1::2] @ probe.weight.T + probe.bias).argmax(1)
    test_accuracy = (predictions == target[1::2]).double().mean()
    assert probe.accuracy == pytest.approx(test_accuracy.item(), abs=0.04)


def test_separable_classes_log_odds_limit():
    features, target = make_blobs([30, 30], 8, separation=100)
    probe = fit_linear_probe(features, target, "classification", 2)
    logits = features @ probe.weight.T + probe.bias
    assert logits.diff().abs().median() == pytest.approx(10, rel=0.1)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=5).filter(any), st.integers(1, 12))
def test_finite_head_for_small_classes(counts, width):
    probe = fit_linear_probe(*make_blobs(counts, width), "classification", len(counts))
    assert probe.weight.shape == (len(counts), width)
    assert probe.weight.isfinite().all()
    assert probe.bias.isfinite().all()


@pytest.mark.parametrize("width", [10, 90])
def test_regression_matches_sklearn_ridge_cv(width):
    features = torch.randn(60, width, dtype=torch.float64)
    target = 3 + features[:, :2] + torch.randn(60, 2)
    probe = fit_linear_probe(features, target, "regression", 2)
    scale = torch.linalg.svdvals(features - features.mean(0)).square().mean().item()
    ridge = RidgeCV(scale * np.logspace(-3, 3, 13)).fit(features, target)
    np.testing.assert_allclose(probe.weight, ridge.coef_, atol=1e-6)
    np.testing.assert_allclose(probe.bias, ridge.intercept_, atol=1e-6)


def test_multilabel_log_odds():
    target = (torch.rand(20_000, 1) < 0.2).double()
    probe = fit_linear_probe(torch.randn(20_000, 1) + 2 * target, target, "multilabel", 1)
    assert (probe.weight.item(), probe.bias.item()) == pytest.approx((2, np.log(0.25) - 2), abs=0.1)
