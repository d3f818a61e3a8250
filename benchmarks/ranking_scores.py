"""Score every backbone and control on every target's training images, by every measure.

Run with ``python -m benchmarks.ranking_scores TARGET ...`` after ``benchmarks.ground_truth``.
"""

import argparse
import warnings
from pathlib import Path

import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from benchmarks.common import RESULTS_DIRECTORY, append_result, has_result
from benchmarks.features import extract_target_features
from benchmarks.ground_truth import (
    find_targets,
    get_image_size,
    get_target_name,
    is_large,
    read_accuracies,
)
from sfda_lightning.backbones import Backbone, load_backbone
from sfda_lightning.backbones.vision.timm_backbone import TimmBackbone
from sfda_lightning.extraction.forward import compute_pretrained_head_softmax
from sfda_lightning.functional import scores, sfda, sfda_details
from sfda_lightning.measures import MEASURES
from sfda_lightning.probing.probes import score_multi_stage_features
from sfda_lightning.probing.sample_labels import SampleLabels

SCORES_PATH = RESULTS_DIRECTORY / "scores.csv"
CONTROL_MODELS = ("4 × 4 thumbnail", "untrained two-layer network", "untrained ResNet-18")
CONTROL_TRANSFORMS = {
    "32 columns kept": lambda features: features[:, torch.randperm(features.shape[1])[:32]],
    "half the columns copied": lambda features: torch.cat([features, features[:, ::2]], 1),
}
SUBSET_FRACTION = 1 / 4  # of a large target, to measure how accuracy grows with the sample count


def create_control_model(name, image_size):
    torch.manual_seed(0)
    resnet = TimmBackbone(timm.create_model("resnet18"), image_size)
    layers = nn.Sequential(nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU())
    thumbnail = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten())
    models = [Backbone(thumbnail, resnet.transform), Backbone(layers, resnet.transform), resnet]
    return models[CONTROL_MODELS.index(name)]


def compute_logistic_accuracy(features, labels):
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=100))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return cross_val_score(model, features.numpy(), labels.numpy(), cv=folds).mean()


def compute_probe_accuracies(result, labels, groups):
    """Return the held-out accuracy of the final features, and of all stages."""
    multi_stage = score_multi_stage_features(result.stages, SampleLabels(labels, labels, groups))
    return sfda_details(result.features, labels, groups=groups).accuracy, multi_stage.accuracy


def score_model(target, name):
    """Return the model's row of scores.csv, without the key columns."""
    is_control = name in CONTROL_MODELS
    model = create_control_model(name, get_image_size(target)) if is_control else name
    results, labels, _, groups = extract_target_features(target, {name: model}, with_test=False)
    result = results[name]
    features = result.features
    inputs_by_kind = {"features": features}
    source_head = None if is_control else load_backbone(name).source_head
    if source_head is not None:
        inputs_by_kind["source_probabilities"] = compute_pretrained_head_softmax(
            source_head, features
        )
    values = {"baseline": SampleLabels(labels, labels).majority_class_accuracy} | dict.fromkeys(
        MEASURES
    )
    for measure, spec in MEASURES.items():
        inputs = inputs_by_kind.get(spec.input_kind)
        if inputs is not None:
            measure_groups = groups if spec.group_handling == "held_out" else None
            values |= scores(inputs, labels, [measure], groups=measure_groups)
    values["logistic"] = compute_logistic_accuracy(features, labels)
    accuracies = compute_probe_accuracies(result, labels, groups)
    values["accuracy"], values["multi_stage_accuracy"] = accuracies
    values["sample_accuracy"] = None
    if is_large(target):
        rows = slice(int(SUBSET_FRACTION * len(labels)))
        subset = result[rows], labels[rows], None if groups is None else groups[rows]
        values["sample_accuracy"] = max(compute_probe_accuracies(*subset))
    torch.manual_seed(0)
    for control, transform in CONTROL_TRANSFORMS.items():
        values[control] = sfda(transform(features), labels, groups=groups)
    return {
        "samples": len(labels),
        "parameters": result.parameter_count,
        "width": features.shape[1],
        **{key: "" if value is None else f"{float(value):.6g}" for key, value in values.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path, nargs="+")
    accuracies = read_accuracies()
    for target in find_targets(*parser.parse_args().targets):
        for model in [*accuracies[get_target_name(target)], *CONTROL_MODELS]:
            key = {"target": get_target_name(target), "model": model}
            if not has_result(SCORES_PATH, key):
                append_result(SCORES_PATH, key | score_model(target, model))


if __name__ == "__main__":
    main()
