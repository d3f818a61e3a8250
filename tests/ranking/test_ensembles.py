import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.stats import zscore
from torch.utils.data import TensorDataset

from sfda_lightning import triage
from sfda_lightning.functional import sfda, sfda_details
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.selection.ensemble import (
    _compute_aligned_embeddings,
    compute_model_complementarity,
    score_ensemble_candidates,
)
from tests.helpers import make_blobs
from tests.ranking.helpers import ColumnSlice


@pytest.mark.parametrize(("rule", "second"), [("top", "identical"), ("greedy", "other")])
def test_ensemble_rule_members(rule, second):
    target = torch.arange(600) % 4
    inputs = torch.randn(600, 3) + torch.stack(
        [4.0 * (target % 2), 3.0 * (target // 2), 0 * target], 1
    )
    models = {
        "first": ColumnSlice(0, 1),
        "identical": ColumnSlice(0, 1),
        "other": ColumnSlice(1, 2),
        "noise": ColumnSlice(2, 3),
    }
    ranking = triage(TensorDataset(inputs, target), models, ensemble=2, ensemble_rule=rule)
    assert ranking.ensemble == ["first", second]


def test_complementarity_matches_nuclear_norm():
    inputs, target = make_blobs([30] * 4, 6, separation=3)
    rotated = inputs @ torch.linalg.qr(torch.randn(6, 6, dtype=inputs.dtype)).Q
    embeddings = [
        _compute_aligned_embeddings(
            features, target, sfda_details(features, target, projection=True)
        )
        for features in (inputs, rotated, inputs + torch.randn_like(inputs))
    ]
    torch.testing.assert_close(embeddings[0], embeddings[1])
    stacked = np.stack(embeddings, 1)
    full_norm = np.linalg.norm(stacked, "nuc", axis=(1, 2)).mean()
    expected = full_norm - np.linalg.norm(stacked[:, :2], "nuc", axis=(1, 2)).mean()
    assert compute_model_complementarity(embeddings)[2].item() == pytest.approx(expected, abs=1e-6)


def compute_numpy_fisher_embedding(inputs, target):
    """Solve S_B u = v S̃ u for balanced classes, and rotate the class means toward the axes."""
    sample_count, feature_count = inputs.shape
    class_count = target.max() + 1
    inputs = inputs - inputs.mean(0)
    means = np.stack([inputs[target == label].mean(0) for label in range(class_count)])
    within = np.cov((inputs - means[target]).T, bias=True)
    between = means.T @ means / class_count
    shrinkage = feature_count / (feature_count + sample_count)
    isotropic = np.trace(within) / feature_count * np.eye(feature_count)
    shrunk = (1 - shrinkage) * within + shrinkage * isotropic
    directions = scipy.linalg.eigh(between, shrunk)[1][:, 1 - class_count :]
    return inputs @ directions @ scipy.linalg.polar((means @ directions).T)[0]


def test_complementarity_rule_matches_numpy():
    target = torch.arange(120) % 4
    signal = torch.stack([4.0 * (target % 2), 3.0 * (target // 2), 2.0 * (target == 0)], 1)
    inputs = torch.randn(120, 16) + signal @ torch.eye(16)[[0, 5, 10]]
    models = {
        "first": ColumnSlice(0, 4),
        "overlapping": ColumnSlice(0, 5),
        "second": ColumnSlice(5, 9),
        "third": ColumnSlice(9, 12),
        "noise": ColumnSlice(12, 16),
    }
    features = [model(inputs).double() for model in models.values()]
    embeddings = [
        compute_numpy_fisher_embedding(matrix.numpy(), target.numpy()) for matrix in features
    ]
    stacked = np.stack(embeddings, 1)
    norm_drops = [
        np.linalg.norm(stacked, "nuc", (1, 2))
        - np.linalg.norm(stacked * mask[:, None], "nuc", (1, 2))
        for mask in 1 - np.eye(len(models))
    ]
    scores = [sfda(matrix, target).item() for matrix in features]
    expected = 0.5 * zscore(scores, ddof=1) + 0.5 * zscore(np.mean(norm_drops, 1), ddof=1)
    actual = score_ensemble_candidates(features, SampleLabels(target, target))
    np.testing.assert_allclose(actual, expected, atol=1e-5)

    ranking = triage(
        TensorDataset(inputs, target), models, ensemble=3, ensemble_rule="complementarity"
    )
    assert ranking.ensemble == [list(models)[index] for index in np.argsort(-expected)[:3]]
    assert ranking.ensemble != [row.model for row in ranking][:3]
