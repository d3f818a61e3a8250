"""The held-out predictions of ``sfda_details``, and the task metrics computed from them."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import average_precision_score, r2_score

from sfda_lightning.functional import knn, sfda_details
from tests.functional.references import compute_heldout_sfda, predict_ridge_by_refitting
from tests.helpers import make_blobs


def test_accuracy_matches_test_set():
    features, target = make_blobs([3000, 600, 400], 12, separation=1.2)
    lda = LinearDiscriminantAnalysis().fit(features[::2], target[::2])
    expected = lda.score(features[1::2], target[1::2])
    result = sfda_details(features[::2], target[::2])
    assert result.accuracy.item() == pytest.approx(expected, abs=0.025)


def test_predictions_for_unscored_rows():
    features, class_indices = make_blobs([20, 30, 10, 1], 6, separation=15)
    target = torch.tensor([70, -4, 9, 5])[class_indices]
    features[0] *= 1e4
    features[1] = torch.nan
    target[1] = -100
    order = torch.cat([torch.randperm(61), torch.tensor([2, 2, 55])])
    result = sfda_details(features[order], target[order], ignore_index=-100)
    unscored_rows = torch.tensor([0, 60])  # the outlier and the singleton class
    expected = target.index_fill(0, unscored_rows, -4)
    assert torch.equal(result.predictions, expected[order])
    assert result.accuracy.item() == pytest.approx(61 / 63)
    assert result.prediction_probabilities[order == 0].item() == pytest.approx(30 / 63)
    assert len(result.coordinates[order == 2].unique(dim=0)) == 1
    assert torch.equal(result.coordinates.any(1), result.weights > 0)


@pytest.mark.parametrize("counts", [[150] * 2, [30] * 10, [6] * 50])
def test_coordinates_cluster_only_with_signal(counts):
    features, target = make_blobs(counts, 512, separation=0)
    result = sfda_details(features, target, projection=True)
    chance = 1 / len(counts)
    assert result.coordinates.shape == (300, min(8, len(counts) - 1))
    padding = torch.full((300, 1), 100.0)  # makes cosine neighbors match Euclidean neighbors

    def compute_knn_accuracy(points):
        return knn(torch.cat([points - points.mean(0), padding], 1), target).item()

    assert compute_knn_accuracy(features @ result.projection[:, :8]) > 0.8
    assert compute_knn_accuracy(result.coordinates) < chance + 0.07
    assert result.accuracy < chance + 0.07
    separated = sfda_details(*make_blobs(counts, 512, separation=20))
    assert compute_knn_accuracy(separated.coordinates) > 0.9


def test_degenerate_axes_are_zero():
    target = torch.arange(60) % 4
    assert not sfda_details(torch.ones(60, 5), target).coordinates.any()
    collinear = (target + torch.randn(60)).double()[:, None].repeat(1, 5)
    assert sfda_details(collinear, target).coordinates.any(0).tolist() == [True, False, False]


@pytest.mark.parametrize("variant", ["released", "paper"])
def test_published_variants_have_no_predictions(variant):
    result = sfda_details(*make_blobs([20, 30], 6), variant=variant)
    assert result.accuracy is result.predictions is result.coordinates is None
    assert result.contributions.sum().item() == pytest.approx(result.score.item())


@pytest.mark.parametrize(("width", "group_size"), [(3, 1), (60, 1), (60, 3), (3, 7)])
def test_regression_matches_ridge_refits(width, group_size):
    features = make_blobs([36], width)[0] + 5
    noise = make_blobs([36], 2, seed=1)[0]
    signal = torch.stack([features[:, 0] - features[:, 1], 100 + 9 * features.sum(1)], 1)
    values = signal + 0.5 * noise
    groups = torch.arange(36) // group_size
    result = sfda_details(
        features, values, task="regression", groups=groups if group_size > 1 else None
    )
    columns = [
        predict_ridge_by_refitting(features.numpy(), column.numpy(), groups.numpy())
        for column in values.T
    ]
    expected = np.stack(columns, 1)
    np.testing.assert_allclose(result.predictions, expected, atol=1e-5)
    assert result.r2.item() == pytest.approx(r2_score(values, expected))
    assert result.accuracy is None


def test_duplicated_rows_random_target_r2():
    features = make_blobs([100], 300)[0]
    values = make_blobs([100], 1, seed=1)[0]
    result = sfda_details(features.repeat(3, 1), values.repeat(3, 1), task="regression")
    assert result.r2.item() == pytest.approx(0, abs=0.05)


def test_multilabel_matches_refits():
    features = make_blobs([80], 6)[0]
    noisy = features[:, :3] + make_blobs([80], 3, seed=1)[0]
    labels = torch.cat([noisy > torch.tensor([0, 1, -1]), torch.zeros(80, 1)], 1).long()
    labels[:10, 1] = -1
    result = sfda_details(features, labels, task="multilabel", ignore_index=-1)
    precisions = []
    for column, actual in zip(labels.T[:3], result.predictions.T, strict=False):
        is_known = column >= 0
        groups = np.arange(int(is_known.sum()))
        _, posteriors, _ = compute_heldout_sfda(
            features[is_known].numpy(), column[is_known].numpy(), groups
        )
        expected = posteriors[:, 1]
        np.testing.assert_allclose(actual[is_known], expected, atol=1e-5)
        precisions.append(average_precision_score(column[is_known], expected))
    assert result.mean_average_precision.item() == pytest.approx(np.mean(precisions))
    assert result.predictions.isnan().sum(0).tolist() == [0, 10, 0, 80]


def test_constant_features_average_precision():
    labels = torch.arange(100)[:, None] % 5 == 0
    result = sfda_details(torch.ones(100, 4), labels, task="multilabel")
    assert result.mean_average_precision.item() == pytest.approx(0.2)
