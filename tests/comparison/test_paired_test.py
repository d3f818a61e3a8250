import pytest
import torch
from scipy.stats import binomtest, permutation_test

from sfda_lightning.comparison.paired_test import compute_paired_p_value
from sfda_lightning.data import LabeledDataset


def make_dataset(targets, **fields):
    row_count = len(targets)
    return LabeledDataset(range(row_count), torch.arange(row_count), targets, ("a", "b"), **fields)


@pytest.mark.parametrize(("win_count", "loss_count"), [(4, 0), (12, 3), (5, 5)])
@pytest.mark.parametrize("group_size", [1, 3])
def test_accuracy_matches_mcnemar_on_groups(win_count, loss_count, group_size):
    is_first_correct = torch.tensor([1] * win_count + [0] * loss_count + [1] * 20)
    is_second_correct = torch.tensor([0] * win_count + [1] * loss_count + [1] * 20)
    groups = torch.arange(len(is_first_correct)).repeat_interleave(group_size)
    dataset = make_dataset(torch.ones_like(groups), groups=groups if group_size > 1 else None)
    p_value = compute_paired_p_value(
        [is_first_correct[groups]], [is_second_correct[groups]], dataset
    )
    assert p_value == pytest.approx(binomtest(win_count, win_count + loss_count).pvalue, abs=0.025)


def test_r2_over_seeds_matches_scipy():
    targets = torch.randn(10, 1, dtype=torch.float64)
    first = targets + 0.3 * torch.randn(2, 10, 1)
    second = targets + 0.5 * torch.randn(2, 10, 1)
    error_differences = ((first - targets).square() - (second - targets).square()).mean((0, 2))
    expected = permutation_test(
        [error_differences.numpy()], lambda values: values.mean(), permutation_type="samples"
    )
    p_value = compute_paired_p_value(first, second, make_dataset(targets, task="regression"))
    assert p_value == pytest.approx(expected.pvalue, abs=0.04)
