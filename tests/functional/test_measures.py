import sys
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn.covariance import ledoit_wolf
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors

from sfda_lightning import functional
from sfda_lightning.functional import hscore, knn, leep, logme, nleep, scores, sfda
from sfda_lightning.functional.linalg.gaussian_mixture import fit_k_means
from sfda_lightning.measures import MEASURES, Measure
from sfda_lightning.runtime.sampling import sample_stratified_indices
from tests.functional.references import compute_covariances
from tests.helpers import make_blobs


def maximize_evidence(features, column):
    def compute_loss(log_variances):
        weight_variance, noise_variance = np.exp(log_variances)
        covariance = weight_variance * features @ features.T + noise_variance * np.eye(
            len(features)
        )
        return -multivariate_normal.logpdf(column, cov=covariance) / len(features)

    return -minimize(compute_loss, [-3, -2], method="Nelder-Mead").fun


def compute_reference_leep(source, target):
    joint = np.eye(target.max() + 1)[target].T @ source
    conditional = joint / joint.sum(0).clip(1e-300)
    predictions = source @ conditional.T
    return np.log(predictions[np.arange(len(target)), target]).mean()


@pytest.mark.parametrize(("width", "rank"), [(8, 8), (90, 12)])
def test_logme_matches_scipy(width, rank):
    features, target = make_blobs([20, 25, 15], rank, separation=2)
    features = (features + 4) @ torch.randn(rank, width, dtype=features.dtype)
    expected = np.mean(
        [maximize_evidence(features.numpy(), column) for column in np.eye(3)[target].T]
    )
    assert logme(features, target).item() == pytest.approx(expected, abs=1e-3)
    assert logme(features, torch.eye(3)[target], task="multilabel").item() == pytest.approx(
        expected, abs=1e-3
    )
    values = features[:, 0] + torch.randn(60)
    expected = maximize_evidence(features.numpy(), values.numpy())
    assert logme(features, values, task="regression").item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("width", [8, 90])
def test_hscore_matches_numpy(width):
    features, target = make_blobs([20, 25, 15], width)
    features = features * torch.linspace(0.2, 3, width)
    within, between = compute_covariances(features.numpy(), target.numpy())
    plain = np.trace(np.linalg.pinv(within + between, 1e-12) @ between)
    covariance, weight = ledoit_wolf(features.numpy())
    shrunk = np.trace(np.linalg.solve(covariance, (1 - weight) * between)) * 60 / 59
    assert hscore(features, target, shrinkage=0).item() == pytest.approx(plain)
    assert hscore(features, target).item() == pytest.approx(shrunk)


def test_leep_values_and_validation():
    features, target = make_blobs([20, 25, 15], 9, separation=3)
    probabilities = features.softmax(1)
    expected = compute_reference_leep(probabilities.numpy(), target.numpy())
    assert leep(probabilities, target).item() == pytest.approx(expected)
    with pytest.raises(ValueError, match="softmax"):
        leep(features, target)


@pytest.mark.parametrize(("counts", "width"), [([300, 200], 4), ([80] * 5, 60), ([1500, 1500], 30)])
def test_nleep_matches_scikit_learn(counts, width):
    features, target = make_blobs(counts, width, separation=2)
    points = PCA(0.8).fit_transform(features.numpy())
    component_count = 5 * len(counts)
    assignments = fit_k_means(torch.from_numpy(points), component_count, seed=0).numpy()
    clusters = [points[assignments == index] for index in range(component_count)]
    ridge = 1e-6 * np.eye(points.shape[1])
    covariances = [np.cov(cluster.T, bias=True) + ridge for cluster in clusters]
    mixture = GaussianMixture(
        component_count,
        weights_init=[len(cluster) / len(target) for cluster in clusters],
        means_init=[cluster.mean(0) for cluster in clusters],
        precisions_init=[np.linalg.pinv(covariance, hermitian=True) for covariance in covariances],
    ).fit(points)
    expected = compute_reference_leep(mixture.predict_proba(points), target.numpy())
    assert nleep(features, target).item() == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("k", [1, 4, 5, 12])
@pytest.mark.parametrize("class_size", [20, 337, 750])  # 3 × 337 leaves a last block of 3 samples
def test_knn_matches_scikit_learn(k, class_size):
    features, target = make_blobs([class_size] * 3, 7)
    neighbors = NearestNeighbors(n_neighbors=k, metric="cosine").fit(features + 1).kneighbors()[1]
    votes = [Counter(row).most_common(1)[0][0] for row in target.numpy()[neighbors]]
    assert knn(features + 1, target, k=k).item() == pytest.approx(np.mean(votes == target.numpy()))


def test_registry_matches_public_functions():
    features, target = make_blobs([50] * 3, 10)
    features = features.softmax(1)  # LEEP requires probabilities
    expected = {
        variant: sfda(features, target, variant=variant) for variant in ("released", "paper")
    }
    for measure in (sfda, logme, hscore, leep, nleep, knn):
        expected[measure.__name__] = measure(features, target)
    expected["hscore-plain"] = hscore(features, target, shrinkage=0)
    assert scores(features, target, MEASURES) == expected
    # Importing a measure's module must not replace the function of the same name.
    assert all(callable(getattr(functional, name)) for name in functional.__all__)


def test_shared_statistics_consistency():
    features, target = make_blobs([50] * 3, 10)
    expected = {
        "sfda": sfda(features, target),
        "released": sfda(features, target, variant="released"),
        "logme": logme(features, target),
    }
    expected |= {
        "hscore": hscore(features, target),
        "nleep": nleep(features, target),
        "knn": knn(features, target),
    }
    assert scores(features, target, expected) == expected


def test_register_custom_measure(tmp_path, monkeypatch):
    (tmp_path / "compactness.py").write_text(
        "def compute(inputs, power):\n    return inputs.samples.within_covariance.trace() ** "
        "power\n"
    )
    monkeypatch.setattr(functional, "__path__", [*functional.__path__, str(tmp_path)])
    monkeypatch.setitem(MEASURES, "compact", Measure("compactness", {"power": -2}))
    features, target = make_blobs([20] * 3, 5, dtype=torch.float32)
    try:
        actual = scores(features, target, ["compact", "sfda"], ignore_index=2)
    finally:
        sys.modules.pop("sfda_lightning.functional.compactness", None)
        vars(functional).pop("compactness", None)
    within = compute_covariances(features[:40].numpy(), target[:40].numpy())[0]
    assert actual["compact"].item() == pytest.approx(np.trace(within) ** -2, rel=1e-5)
    assert actual["compact"].dtype == torch.float32
    with pytest.raises(ValueError, match="compact needs class labels"):
        scores(features, features[:, 0], ["compact"], task="regression")


def test_stratified_sample_class_counts():
    labels = torch.arange(3).repeat_interleave(torch.tensor([6000, 3000, 7]))
    sample = sample_stratified_indices(labels, 307)
    assert labels[sample].bincount().tolist() == [200, 100, 7]
    assert torch.equal(sample, sample_stratified_indices(labels, 307))
    assert not torch.equal(sample, sample_stratified_indices(labels, 307, seed=1))


def test_logme_constant_and_ignored_targets():
    features, target = make_blobs([30] * 3, 5, separation=2)
    label_matrix = torch.cat([torch.eye(3)[target][:, :2], torch.zeros(90, 1)], 1)
    label_matrix[:10, 0] = label_matrix[80:, 1] = -1
    first_score = logme(features[10:], label_matrix[10:, 0], task="regression")
    second_score = logme(features[:80], label_matrix[:80, 1], task="regression")
    actual = logme(features, label_matrix, task="multilabel", ignore_index=-1)
    assert actual.item() == pytest.approx((first_score + second_score).item() / 2)


def test_knn_float32_large_offset():
    features, target = make_blobs([600] * 3, 256, dtype=torch.float32)
    assert knn(features + 300, target).item() == pytest.approx(
        knn((features + 300).double(), target).item()
    )
