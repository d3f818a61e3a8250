"""Rows that the classifier is fitted to, and that are not scored."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, r2_score

from sfda_lightning import SFDAMetric
from tests.functional.references import compute_heldout_sfda, predict_ridge_by_refitting
from tests.helpers import make_blobs


def make_shuffled_blobs(width, separation=2.0, seed=0):
    features, target = make_blobs([40, 25, 35], width, separation, seed)
    order = torch.randperm(100, generator=torch.Generator().manual_seed(0))
    return features[order], target[order]


def compute_details(features, target, scored_count, groups=None, **options):
    metric = SFDAMetric(**options)
    metric.add_training_rows(features[scored_count:], target[scored_count:])
    metric.update(features[:scored_count], target[:scored_count], groups)
    return metric.compute_details()


@pytest.mark.parametrize("width", [6, 120])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_classification_matches_refits(width, is_grouped):
    features, target = make_shuffled_blobs(width, separation=1.5 if width == 6 else 3)
    groups = torch.arange(30) // 2 if is_grouped else None
    result = compute_details(features, target, 30, groups, rounds=2)
    group_ids = np.arange(100)
    group_ids[:30] //= 1 + is_grouped
    confidences, posteriors, _ = compute_heldout_sfda(
        features.numpy(), target.numpy(), group_ids, rounds=2, scored_count=30
    )
    labels = target[:30].numpy()
    np.testing.assert_allclose(result.confidences, confidences, atol=2e-5)
    class_scores = [confidences[-1, labels == label].mean() for label in range(3)]
    assert result.score.item() == pytest.approx(np.mean(class_scores), abs=1e-5)
    assert result.score > result.chance + 0.01
    assert result.predictions.tolist() == posteriors.argmax(1).tolist()
    assert result.accuracy.item() == pytest.approx((posteriors.argmax(1) == labels).mean())


def test_regression_matches_refits():
    features = make_shuffled_blobs(8)[0][:50]
    values = features[:, 0] + torch.randn(50, generator=torch.Generator().manual_seed(1))
    result = compute_details(features, values, 30, task="regression")
    expected = predict_ridge_by_refitting(features.numpy(), values.numpy(), np.arange(50), 30)[:30]
    np.testing.assert_allclose(result.predictions[:, 0], expected, atol=1e-6)
    assert result.r2.item() == pytest.approx(r2_score(values[:30], expected))


def test_multilabel_matches_binary_tasks():
    features, labels = make_shuffled_blobs(8)
    target = torch.stack([labels == 0, labels == 1], 1).long()
    result = compute_details(features, target, 30, task="multilabel")
    scores = [compute_details(features, column, 30).score.item() for column in target.T]
    assert result.score.item() == pytest.approx(np.mean(scores))
    expected = average_precision_score(target[:30], result.predictions)
    assert result.mean_average_precision.item() == pytest.approx(expected)


@pytest.mark.parametrize("extra_rows", ["unscored class", "copies of scored rows", "outlier"])
def test_excluded_training_rows(extra_rows):
    features, target = make_shuffled_blobs(8)
    extra_features, extra_target = {
        "unscored class": (features[:20] + 1, torch.full((20,), 7)),
        "copies of scored rows": (features[:20], target[:20]),
        "outlier": (1e4 * features[:1], target[:1]),
    }[extra_rows]
    result = compute_details(
        torch.cat([features, extra_features]), torch.cat([target, extra_target]), 30
    )
    expected = compute_details(features, target, 30)
    for name in ("score", "chance", "accuracy", "weights", "num_outliers"):
        torch.testing.assert_close(getattr(result, name), getattr(expected, name))


@pytest.mark.parametrize("rows_per_class", [1, 6])
def test_memorized_noise_scores_chance(rows_per_class):
    """The training rows are perfectly separated, and the scored rows hold no information."""
    scored_count = 10 * rows_per_class
    target = torch.arange(scored_count + 200) % 10
    results = []
    for seed in range(20):
        features = torch.randn(len(target), 32, generator=torch.Generator().manual_seed(seed))
        features[scored_count:] = (
            0.1 * features[scored_count:] + 5 * torch.eye(32)[target[scored_count:]]
        )
        results.append(compute_details(features, target, scored_count))
    assert np.mean([result.score for result in results]) == pytest.approx(0.1, abs=0.003)
    assert np.mean([result.accuracy for result in results]) == pytest.approx(0.1, abs=0.04)


def test_training_rows_errors_and_reset():
    features, target = make_shuffled_blobs(8)
    with pytest.raises(ValueError, match='requires `variant="heldout"`'):
        SFDAMetric(variant="released").add_training_rows(features, target)
    metric = SFDAMetric()
    metric.add_training_rows(features, target)
    with pytest.raises(ValueError, match="has 4 columns, but earlier batches had 8"):
        metric.update(features[:, :4], target)
    metric.reset()
    metric.update(features[:, :4], target)
