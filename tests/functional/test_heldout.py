import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sfda_lightning.functional import UnscorableError, sfda, sfda_details
from sfda_lightning.functional.fisher import discriminant, logits
from sfda_lightning.functional.linalg import products
from tests.functional.references import compute_heldout_sfda
from tests.helpers import make_blobs

problems = st.builds(
    make_blobs,
    counts=st.lists(st.integers(3, 25), min_size=2, max_size=5),
    width=st.integers(1, 80),
    separation=st.floats(0, 4),
    seed=st.integers(0, 1000),
)


def assert_matches_refits(features, target, groups, rounds):
    result = sfda_details(features, target, groups=groups, rounds=rounds)
    group_ids = np.arange(len(target)) if groups is None else groups.numpy()
    confidences, posteriors, coordinates = compute_heldout_sfda(
        features.numpy(), target.numpy(), group_ids, rounds
    )
    np.testing.assert_allclose(result.confidences, confidences, atol=2e-5)
    class_scores = [confidences[-1, target == label].mean() for label in target.unique()]
    assert result.score.item() == pytest.approx(np.mean(class_scores), abs=1e-5)
    assert result.contributions.sum().item() == pytest.approx(result.score.item())
    assert result.predictions.tolist() == posteriors.argmax(1).tolist()
    assert result.accuracy.item() == pytest.approx((posteriors.argmax(1) == target.numpy()).mean())
    np.testing.assert_allclose(result.prediction_probabilities, posteriors.max(1), atol=2e-5)
    signs = np.sign((result.coordinates.numpy() * coordinates).sum(0))
    np.testing.assert_allclose(result.coordinates, signs * coordinates, atol=1e-6)
    return result


@pytest.mark.parametrize(
    ("counts", "width"), [([25, 30], 5), ([20, 6, 30, 4], 12), ([10, 12, 8], 50)]
)
@pytest.mark.parametrize("grouping", ["rows", "rows as groups", "small", "across classes"])
def test_closed_form_matches_refits(counts, width, grouping):
    features, target = make_blobs(counts, width, separation=4.5 if width > 20 else 1.8, seed=3)
    index = torch.arange(len(target))
    groups = {
        "rows": None,
        "rows as groups": index,
        "small": (index * 0.6).long(),
        "across classes": index % 4,
    }[grouping]
    result = assert_matches_refits(features, target, groups, rounds=3)
    assert result.pass_scores[0] > result.pass_scores[1] > result.chance + 1e-3


@given(problems, st.integers(0, 2), st.booleans())
def test_random_problems_match_refits(problem, rounds, grouped):
    features, target = problem
    groups = torch.arange(len(target)) // 2 if grouped else None
    assert_matches_refits(features, target, groups, rounds)


@pytest.mark.parametrize(
    ("counts", "width"),
    [
        ([10, 10], 512),
        ([50, 50], 100),
        ([95, 5], 64),
        ([2] * 10, 64),
        ([6] * 50, 512),
        ([200] + [3] * 9, 8),
        ([600, 600], 3),
    ],
)
@pytest.mark.parametrize("rounds", [1, 2, 4])
def test_noise_scores_near_chance(counts, width, rounds):
    excess = [
        sfda(*make_blobs(counts, width, 0, seed), rounds=rounds).item() - 1 / len(counts)
        for seed in range(12)
    ]
    assert np.mean(excess) == pytest.approx(0, abs=0.015)
    assert max(np.abs(excess)) < 0.08


@pytest.mark.parametrize("repeat_count", [2, 5, 30])
@pytest.mark.parametrize("binary", [False, True])
def test_duplicated_rows_shuffled_labels(repeat_count, binary):
    features, target = make_blobs([30] * 4, 200, separation=10)
    order = torch.randperm(len(target), generator=torch.Generator().manual_seed(0))
    target = target[order].repeat(repeat_count)
    target[:6] = (target[:6] + 1) % 4  # a few duplicates have conflicting labels, as in real data
    if binary:
        features = features.sign()
    result = sfda_details(features.repeat(repeat_count, 1), target)
    assert result.score.item() == pytest.approx(0.25, abs=0.02)
    assert result.accuracy < 0.4


@pytest.mark.parametrize(
    ("value_count", "mislabeled_count"), [(3, 0), (3, 1), (3, 6), (3, 150), (12, 24)]
)
def test_discrete_feature_frequencies(value_count, mislabeled_count):
    category = torch.arange(600) % value_count
    target = (category + (torch.arange(600) < mislabeled_count)) % 3
    result = sfda_details(torch.eye(value_count)[category], target)
    assert result.accuracy.item() == pytest.approx(1 - mislabeled_count / 600)
    assert result.score > 1 - 3 * mislabeled_count / 600 - 1e-6
    torch.testing.assert_close(result.weights, 1 / (3 * target.bincount()[target]))


def test_uninformative_discrete_features():
    generator = torch.Generator().manual_seed(0)
    category, target = torch.randint(4, (2, 600), generator=generator)
    assert sfda(torch.eye(4)[category], target).item() == pytest.approx(0.25, abs=0.01)


def test_groups_prevent_near_duplicate_leakage():
    features, target = make_blobs([20, 20], 100, separation=0)
    features = features.repeat(4, 1) + 0.01 * torch.randn(160, 100)
    target = target.repeat(4)
    groups = torch.arange(40).repeat(4)
    assert sfda(features, target) > 0.95
    assert sfda(features, target, groups=groups).item() == pytest.approx(0.5, abs=0.03)


def test_noise_with_few_groups():
    features, target = make_blobs([90, 60], 100, separation=0)
    groups = torch.arange(150) // 30
    assert sfda(features, target, groups=groups).item() == pytest.approx(0.5, abs=0.05)


def test_score_increases_with_separation():
    scores = [
        sfda(*make_blobs([150, 150], 256, separation)).item() for separation in (1.2, 1.5, 1.8, 2.1)
    ]
    assert min(np.diff([0.5, *scores])) > 0.003


@pytest.mark.parametrize("counts", [[50, 50], [200, 3], [3] * 10, [100, 100, 2]])
@pytest.mark.parametrize("width", [16, 512])
def test_separable_imbalanced_classes(counts, width):
    assert sfda(*make_blobs(counts, width, separation=25)) > 0.98


@pytest.mark.parametrize("row_count", [40, 400])
def test_label_column_among_noise(row_count):
    target = torch.arange(row_count) % 2
    assert sfda(torch.cat([torch.randn(row_count, 8), target[:, None]], 1), target) > 0.98


@given(problems, st.floats(-20, 20), st.floats(-1e3, 1e3))
def test_similarity_transform_invariance(problem, exponent, offset):
    features, target = problem
    width = features.shape[1]
    rotation = torch.linalg.qr(torch.randn(width, width, dtype=features.dtype)).Q
    constant_columns = torch.full((len(features), 3), 7.0)
    transformed = torch.cat([features @ rotation + offset, constant_columns], 1) * 10**exponent
    expected = sfda(features, target).item()
    assert sfda(transformed, target).item() == pytest.approx(expected, abs=1e-5)


@given(problems, st.integers(0, 60))
def test_permutation_duplicate_relabel_invariance(problem, repeat_count):
    features, target = problem
    index = torch.cat([torch.arange(len(target)), torch.randint(len(target), (repeat_count,))])
    index = index[torch.randperm(len(index))]
    before = sfda_details(features, target)
    after = sfda_details(features[index], 1000 - 7 * target[index])
    torch.testing.assert_close(after.score, before.score, atol=1e-6, rtol=0)
    torch.testing.assert_close(after.confidences, before.confidences[:, index], atol=1e-5, rtol=0)
    assert after.weights.sum().item() == pytest.approx(1)


@given(problems)
def test_determinism_and_global_rng_state(problem):
    state = torch.get_rng_state()
    assert sfda(*problem) == sfda(*problem)
    assert torch.equal(torch.get_rng_state(), state)


def test_deduplication_compares_all_columns():
    features, target = make_blobs([20, 20], 10)
    padded = torch.cat([torch.zeros(40, 32), features], 1)
    expected = sfda(features, target).item()
    assert sfda(padded, target).item() == pytest.approx(expected)
    with_negative_zeros = torch.cat([padded, torch.cat([-torch.zeros(40, 32), features], 1)])
    assert sfda(with_negative_zeros, target.repeat(2)).item() == pytest.approx(expected)


def test_singleton_class_excluded():
    features, target = make_blobs([20, 1, 20], 6)
    result = sfda_details(features, target)
    assert result.classes.tolist() == [0, 2]
    assert (result.chance, result.weights[20], result.num_outliers) == (0.5, 0, 0)
    assert result.score == sfda(features[target != 1], target[target != 1])
    with pytest.raises(UnscorableError, match="two distinct rows"):
        sfda(features[:21], target[:21])


@pytest.mark.parametrize("grouped", [False, True])
def test_block_and_cache_size_invariance(monkeypatch, grouped):
    features, target = make_blobs([300] * 6, 8, separation=1.5)
    groups = torch.arange(len(target)) // 3 if grouped else None
    expected = sfda_details(features, target, groups=groups, rounds=2)
    monkeypatch.setattr(products, "BLOCK_ELEMENTS", {"cpu": 1})
    monkeypatch.setattr(logits, "MAX_CACHED_LOGITS", 4000)
    monkeypatch.setattr(discriminant, "MAX_CACHED_CLASSES", 2)
    actual = vars(sfda_details(features, target, groups=groups, rounds=2))
    torch.testing.assert_close(actual, vars(expected), atol=1e-5, rtol=0)


def test_pooled_class_logits_error(monkeypatch):
    features, target = make_blobs([4] * 500, 32, separation=4)
    expected = sfda(features, target).item()
    monkeypatch.setattr(logits, "MAX_CACHED_LOGITS", 500**2 - 1)
    assert 0 < sfda(features, target).item() - expected < 0.002


def test_regression_and_multilabel_reduction():
    features = torch.randn(400, 6, dtype=torch.float64)
    values = features[:, 0] + 0.3 * torch.randn(400)
    quartiles = values.argsort().argsort() // 100
    assert sfda(features, values.exp(), task="regression") == sfda(features, quartiles) > 0.5
    noise_score = sfda(features, torch.randn(400), task="regression")
    assert noise_score.item() == pytest.approx(0.25, abs=0.02)
    columns = [features[:, 0] > 0, features[:, 1] + values > 1, torch.zeros(400).bool()]
    labels = torch.stack(columns, 1)
    expected = (sfda(features, labels[:, 0]) + sfda(features, labels[:, 1])) / 2
    assert sfda(features, labels, task="multilabel").item() == pytest.approx(expected.item())


@pytest.mark.parametrize("factor", [100, 1e6])
def test_extreme_outlier_excluded(factor):
    features, target = make_blobs([100] * 3, 16, separation=3)
    features[0] *= factor
    result = sfda_details(torch.cat([features, features[:1]]), torch.cat([target, target[:1]]))
    assert result.score == sfda(features[1:], target[1:])
    assert (result.weights == 0).nonzero().flatten().tolist() == [0, 300]
    assert (result.outliers.nonzero().flatten().tolist(), result.num_outliers) == ([0, 300], 2)


def test_outlier_in_last_block(monkeypatch):
    monkeypatch.setattr(products, "BLOCK_ELEMENTS", {"cpu": 1})
    features, target = make_blobs([2000] * 2, 16)
    features[-1] = 16  # just over 5% of the scatter
    assert sfda_details(features, target).outliers.nonzero().flatten().tolist() == [3999]
    features[-1] = 14
    assert sfda_details(features, target).num_outliers == 0


def test_masked_outlier_excluded():
    features, target = make_blobs([100] * 3, 16, separation=3)
    features[:2] *= torch.tensor([[1e12], [1e6]])
    assert sfda(features, target) == sfda(features[2:], target[2:])
    assert sfda_details(features, target).outliers.nonzero().flatten().tolist() == [0, 1]


def test_collapsed_class_vs_duplicated_singleton():
    features, target = make_blobs([20] * 3, 6, separation=20)
    features[target == 2] = features[-1].clone()
    result = sfda_details(features, target)
    assert (result.classes.tolist(), result.score.item()) == ([0, 1, 2], pytest.approx(1))
    with pytest.raises(UnscorableError, match="single distinct row"):
        sfda(torch.randn(20, 8).repeat(2, 1), torch.arange(20).repeat(2))


def test_regression_duplicate_and_default_dtype_invariance():
    features = torch.randn(300, 6)
    values = features[:, 0] + 0.3 * torch.randn(300)
    expected = sfda(features, values, task="regression").item()
    index = torch.cat([torch.arange(300), values.argsort()[:60].repeat(5)])
    torch.set_default_dtype(torch.bfloat16)
    try:
        score = sfda(features[index], values[index], task="regression")
        assert score.item() == pytest.approx(expected)
    finally:
        torch.set_default_dtype(torch.float32)
