"""Float32 input, at sizes that take the float32 path unless it is unsafe."""

from functools import partial

import pytest
import torch

from sfda_lightning.functional import hscore, knn, logme, sfda, sfda_details
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures
from sfda_lightning.functional.linalg import products
from sfda_lightning.functional.linalg.devices import has_full_precision_float32_matmul
from sfda_lightning.functional.linalg.whitening import create_whitener
from tests.helpers import make_blobs

SAMPLE_COUNT = 3000
WIDTH = 200


def make_ill_conditioned_data(kind, strength):
    target = torch.arange(SAMPLE_COUNT) % 4
    features = torch.randn(SAMPLE_COUNT, WIDTH) + 0.1 * torch.randn(4, WIDTH)[target]
    rotation = torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    if kind == "spectrum":
        features = features * torch.logspace(0, -strength, WIDTH) @ rotation
    elif kind == "signal in the weakest direction":
        features = torch.randn(SAMPLE_COUNT, WIDTH)
        features[:, 0] = (features[:, 0] + target) * 10**-strength
        features = features @ rotation
    elif kind == "distant class":
        features += (target == 0)[:, None] * 10**strength * torch.randn(WIDTH)
    elif kind == "offset":
        features += 10**strength
        features[0] = 0
    elif kind == "layer norm":
        features = torch.nn.functional.layer_norm(features, (WIDTH,)) * 10 ** (1 - strength)
    return 3 * features, target


@pytest.mark.parametrize(
    "kind", ["spectrum", "signal in the weakest direction", "distant class", "offset", "layer norm"]
)
@pytest.mark.parametrize("strength", [1, 1.5, 2, 3, 5])
def test_float32_float64_agreement(kind, strength):
    features, target = make_ill_conditioned_data(kind, strength)
    for options in ({}, {"shrinkage": 1e-5}, {"variant": "released"}):
        actual = sfda_details(features, target, **options).pass_scores
        expected = sfda_details(features.double(), target, **options).pass_scores
        torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=0)
    for measure in (logme, hscore):
        expected = measure(features.double(), target).item()
        assert measure(features, target).item() == pytest.approx(expected, abs=1e-4, rel=1e-4)


@pytest.mark.parametrize("distance", [80, 160])
@pytest.mark.parametrize("variant", ["heldout", "released"])
@pytest.mark.parametrize("rounds", [2, 6])
def test_float32_mixed_class_distances(distance, variant, rounds):
    target = torch.arange(SAMPLE_COUNT) % 10
    for _ in range(4):
        centers = torch.randn(10, WIDTH) * distance / WIDTH**0.5
        centers[:2] = centers[2:4] + 0.14 * torch.randn(2, WIDTH)
        features = 0.1 * (centers[target] + torch.randn(SAMPLE_COUNT, WIDTH))
        actual = sfda_details(features, target, variant=variant, rounds=rounds).pass_scores
        expected = sfda_details(
            features.double(), target, variant=variant, rounds=rounds
        ).pass_scores
        torch.testing.assert_close(actual.double(), expected, atol=5e-5, rtol=0)


@pytest.mark.skipif(not has_full_precision_float32_matmul(torch.device("cpu")), reason="no oneDNN")
def test_initial_dtype_float32():
    features, target = make_ill_conditioned_data("spectrum", 1)
    assert (
        LabeledFeatures.from_features(features, target, target.bincount().double()).dtype
        == torch.float32
    )


@pytest.mark.skipif(not has_full_precision_float32_matmul(torch.device("cpu")), reason="no oneDNN")
@pytest.mark.parametrize("use_convolution", [False, True])
@pytest.mark.parametrize("variant", ["heldout", "released"])
def test_wide_factorization_kernels(monkeypatch, use_convolution, variant):
    monkeypatch.setattr(products, "cpu_has_bfloat16", lambda: use_convolution)
    features, target = make_blobs([1000, 800, 900], 601, separation=2, dtype=torch.float32)
    actual = sfda_details(features, target, variant=variant).confidences
    expected = sfda_details(features.double(), target, variant=variant).confidences
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=0)
    covariance = features.T.cov()
    whitened = create_whitener(covariance.clone()).whiten(features)
    torch.testing.assert_close(whitened.T.cov(), torch.eye(601), atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_autocast_matmul_precision_invariance(precision):
    features, target = make_ill_conditioned_data("spectrum", 1)

    def compute_scores():
        measures = [sfda, partial(sfda, variant="released"), logme, hscore, knn]
        return [measure(features, target) for measure in measures]

    expected = compute_scores()
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert compute_scores() == expected
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("group_size", "group_effect"), [(3, 0), (8, 30), (100, 1), (700, 2)])
def test_grouped_float32_float64_agreement(group_size, group_effect):
    features, target = make_blobs([1400] * 3, 160, separation=2)
    groups = torch.randperm(len(target)) // group_size
    features += group_effect * torch.randn(len(target), 160, dtype=features.dtype)[groups] / 10
    actual = sfda(features.float(), target, groups=groups).item()
    expected = sfda(features, target, groups=groups).item()
    assert actual == pytest.approx(expected, abs=1e-5)
    assert expected > 0.34
