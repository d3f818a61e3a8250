import pytest
import torch
from sklearn.metrics import average_precision_score, r2_score

from sfda_lightning.functional.task_scores import compute_r2_or_average_precision


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("task", "reference"), [("regression", r2_score), ("multilabel", average_precision_score)]
)
def test_weighted_scores_match_scikit_learn(task, reference, seed):
    noise = torch.rand(5, 60, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    targets = noise[0] if task == "regression" else noise[0].round()
    predictions = (noise[0] + noise[1]).round(decimals=1)  # rounding creates ties
    weights = noise[2:] > 0.4
    expected = [reference(targets[rows], predictions[rows]) for rows in weights]
    assert compute_r2_or_average_precision(
        task, predictions, targets, weights
    ).tolist() == pytest.approx(expected)
    assert compute_r2_or_average_precision(task, predictions, torch.zeros_like(targets)).isnan()
