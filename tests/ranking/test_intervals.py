from itertools import pairwise

import numpy as np
import pytest
import torch

from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.selection.intervals import compute_score_with_jackknife
from tests.helpers import make_blobs


def test_interval_coverage_and_false_win_rate():
    target = torch.arange(90) % 3
    labels = SampleLabels(target, target)
    centers = 1.6 * torch.eye(3, 10)
    results = [
        compute_score_with_jackknife(torch.randn(90, 10) + centers[target], labels, "sfda")
        for _ in range(80)
    ]
    scores = [result.score for result in results]
    intervals = [result.interval for result in results]
    assert np.mean([low <= np.mean(scores) <= high for low, high in intervals]) >= 0.88
    half_width = np.mean(np.diff(intervals) / 2)
    assert half_width / np.std(scores) == pytest.approx(2.2, rel=0.3)
    has_winner = [
        first.is_significantly_higher(second) or second.is_significantly_higher(first)
        for first, second in pairwise(results)
    ]
    assert np.mean(has_winner) <= 0.12


def test_paired_comparison_with_overlapping_intervals():
    features, target = make_blobs([100] * 3, 6, separation=2)
    noisy_features = features + 0.4 * torch.randn_like(features)
    labels = SampleLabels(target, target)
    better = compute_score_with_jackknife(features, labels, "sfda")
    worse = compute_score_with_jackknife(noisy_features, labels, "sfda")
    assert better.interval[0] < worse.interval[1]
    assert better.is_significantly_higher(worse)
