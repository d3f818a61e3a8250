"""Measure how often triage's 95% interval covers the mean score of independent samples.

Run with ``python -m benchmarks.coverage TARGETS``. The samples are drawn from Gaussian classes
with the means and the within-class covariance of a real backbone's features on each target.
"""

import argparse
from itertools import cycle, permutations

import numpy as np
import torch

from benchmarks.common import print_header, print_row
from benchmarks.features import extract_target_features
from benchmarks.ground_truth import find_targets
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.selection.intervals import compute_score_with_jackknife

MODELS = ["convnext_atto.d2_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "resnet18.a1_in1k"]
SAMPLE_COUNTS = [150, 300, 300, 1500, 300]


def simulate_estimates(features, labels, sample_count, repeat_count):
    means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
    covariance_root = torch.linalg.qr((features - means[labels]) / len(labels) ** 0.5).R
    classes = torch.arange(sample_count) % len(means)
    estimates = []
    for _ in range(repeat_count):
        noise = torch.randn(sample_count, len(covariance_root)) @ covariance_root
        estimates.append(
            compute_score_with_jackknife(
                means[classes] + noise, SampleLabels(classes, classes), "sfda"
            )
        )
    return estimates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets")
    parser.add_argument("--repeats", type=int, default=60)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print_header("Target", "D", "N", "mean score", "its spread", "covered", "false wins")
    rates = []
    targets = find_targets(arguments.targets)
    for target, model, sample_count in zip(targets, cycle(MODELS), cycle(SAMPLE_COUNTS)):
        results, labels, *_ = extract_target_features(target, [model])
        features = results[model].features
        trials = simulate_estimates(features, labels, sample_count, arguments.repeats)
        scores = [trial.score for trial in trials]
        intervals = [trial.interval for trial in trials]
        coverage = np.mean([low <= np.mean(scores) <= high for low, high in intervals])
        wins = [first.is_significantly_higher(second) for first, second in permutations(trials, 2)]
        rates.append((coverage, 2 * np.mean(wins)))  # either member of a pair may win
        print_row(
            target.name,
            features.shape[1],
            sample_count,
            f"{np.mean(scores):.3f}",
            f"{np.std(scores):.3f}",
            *(f"{rate:.0%}" for rate in rates[-1]),
        )
    print_row("all", "", "", "", "", *(f"**{rate:.1%}**" for rate in np.mean(rates, 0)))


if __name__ == "__main__":
    main()
