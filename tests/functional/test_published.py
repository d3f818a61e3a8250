import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.baseline import compute_sklearn_sfda
from sfda_lightning.functional import hscore, logme, sfda, sfda_details
from tests.functional.references import compute_covariances, compute_paper_sfda
from tests.helpers import make_blobs

ORACLE_DIRECTORY = os.environ.get("SFDA_ORACLE_DIR")


@pytest.mark.parametrize(
    ("counts", "width"), [([40, 60], 8), ([30, 9, 50, 14], 20), ([12, 14, 9], 60)]
)
@pytest.mark.parametrize("scale", [0.05, 0.3, 5])
@pytest.mark.parametrize("rounds", [0, 1, 3])
def test_released_matches_sklearn(counts, width, scale, rounds):
    features, target = make_blobs(counts, width)
    features = scale * (features + 2)
    expected = compute_sklearn_sfda(features, target, rounds=rounds)
    score = sfda(features, target, variant="released", rounds=rounds)
    assert score.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("shrinkage", [0.01, 0.5, 1.0])
def test_released_fixed_shrinkage_singleton_class(shrinkage):
    features, target = make_blobs([30, 20, 1], 70)
    with pytest.warns(UserWarning, match="one sample"):
        expected = compute_sklearn_sfda(features, target, shrinkage)
    score = sfda(features, target, variant="released", shrinkage=shrinkage)
    assert score.item() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("rule", ["within", "between", "sigmoid", 0.3])
@pytest.mark.parametrize(("width", "scale"), [(2, 1), (12, 1), (12, 0.03), (150, 0.01)])
def test_paper_matches_generalized_eigensolver(rule, width, scale):
    features, target = make_blobs([30, 20, 25, 15], width)
    expected, shrinkage = compute_paper_sfda(scale * features.numpy(), target.numpy(), rule)
    result = sfda_details(scale * features, target, variant="paper", shrinkage=rule)
    assert result.score.item() == pytest.approx(expected, rel=1e-6, abs=1e-9)
    assert result.shrinkage[-1].item() == pytest.approx(shrinkage)


@pytest.mark.parametrize("width", [2, 10, 200])
def test_projection_solves_generalized_eigenproblem(width):
    features, target = make_blobs([30, 20, 25, 15], width)
    result = sfda_details(features, target, variant="released", shrinkage=0.2, projection=True)
    projection = result.projection.numpy()
    within, between = compute_covariances(features.numpy(), target.numpy())
    shrunk = 0.8 * within + 0.2 * np.trace(within) / width * np.eye(width)
    eigenvalues = np.diag(projection.T @ between @ projection)
    assert projection.shape == (width, min(width, 3))
    np.testing.assert_allclose(
        projection.T @ shrunk @ projection, np.eye(len(eigenvalues)), atol=1e-9
    )
    np.testing.assert_allclose(between @ projection, shrunk @ projection * eigenvalues, atol=1e-9)
    assert list(eigenvalues) == sorted(eigenvalues, reverse=True)


@pytest.mark.skipif(not ORACLE_DIRECTORY, reason="set SFDA_ORACLE_DIR to the reference directory")
def test_real_features_match_oracle():
    cases = json.loads((Path(ORACLE_DIRECTORY) / "expected.json").read_text())
    assert cases
    for name, expected in cases.items():
        arrays = np.load(Path(ORACLE_DIRECTORY) / f"{name}.npz")
        features = torch.from_numpy(arrays["features"])
        target = torch.from_numpy(arrays["target"])
        result = sfda_details(features, target, variant="released")
        assert result.score.item() == pytest.approx(expected["sfda_released"], abs=1e-5)
        assert result.shrinkage[0].item() == pytest.approx(
            expected["sfda_released_lambda"], rel=1e-5
        )
        assert hscore(features, target).item() == pytest.approx(expected["hscore_shrunk"], abs=1e-3)
        # With N ≤ D the fit is exact, and LogME depends on the stopping rule.
        if len(features) > features.shape[1]:
            assert logme(features, target).item() == pytest.approx(expected["logme"], abs=1e-3)
