"""Compare the ensemble rules by the test accuracy of averaged linear probes.

Run with ``python -m benchmarks.ensembles TARGETS``.
"""

import argparse
from typing import get_args

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import print_header, print_row
from benchmarks.features import extract_target_features
from benchmarks.ground_truth import LIGHT_BACKBONES, find_targets
from benchmarks.ranking import format_mean_difference
from sfda_lightning.choices import EnsembleRule
from sfda_lightning.functional import sfda
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.selection.ensemble import choose_ensemble

ENSEMBLE_SIZES = (2, 3, 4)
RULES = get_args(EnsembleRule)
BACKBONES = [*LIGHT_BACKBONES[:6], "resnet50.a1_in1k", "facebook/dinov2-small"]


def evaluate_ensembles(target):
    """Return the accuracies in percent, with a row for each size and a column for each rule."""
    results, labels, is_train, _ = extract_target_features(target, BACKBONES)
    train_labels = labels[is_train]
    splits = [(model.features[is_train], model.features[~is_train]) for model in results.values()]
    splits.sort(key=lambda split: -sfda(split[0], train_labels))
    train_features = [train for train, _ in splits]
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=500))
    posteriors = [probe.fit(train, train_labels).predict_proba(test) for train, test in splits]

    def compute_accuracy(size, rule):
        sample_labels = SampleLabels(train_labels, train_labels)
        members = choose_ensemble(train_features, sample_labels, size, rule)
        predictions = np.array(posteriors)[members].mean(0).argmax(1)
        return 100 * np.mean(predictions == labels[~is_train].numpy())

    return [[compute_accuracy(size, rule) for rule in RULES] for size in ENSEMBLE_SIZES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets")
    targets = find_targets(parser.parse_args().targets)
    table = np.array([evaluate_ensembles(target) for target in targets])
    top_accuracies = table[..., RULES.index("top")]
    print_header("Rule", *(f"K = {size}" for size in ENSEMBLE_SIZES), "less top's, 95%")
    for rule, accuracies in zip(RULES, table.transpose(2, 0, 1), strict=True):
        difference = format_mean_difference((accuracies - top_accuracies).mean(1))
        print_row(rule, *(f"{mean:.1f}" for mean in accuracies.mean(0)), difference)


if __name__ == "__main__":
    main()
