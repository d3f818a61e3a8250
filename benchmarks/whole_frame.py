"""The frozen held-out accuracy with the whole frame, paired with each model's own crop.

    python -m benchmarks.whole_frame TARGET [TARGET ...]

A target is a directory of class directories. ``squash`` is the default preprocessing, and
``border`` is timm's other way to keep the whole frame, by padding.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.common import print_hardware, print_header, print_row
from sfda_lightning.backbones import load_backbone
from sfda_lightning.data import read_data
from sfda_lightning.functional import sfda_details
from sfda_lightning.runtime.sampling import sample_stratified_indices

MODELS = ["mobilenetv3_small_100.lamb_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"]
CROP_MODES = ["squash", "border"]
BATCH_SIZE = 16


@torch.inference_mode()
def compute_correct_mask(backbone, preprocessor, dataset):
    """Return 1 for each image whose held-out prediction is correct, and 0 for the others."""
    features = []
    for indices in torch.arange(len(dataset)).split(BATCH_SIZE):
        images = [preprocessor(dataset.decode_sample(index)) for index in indices]
        features.append(backbone(torch.stack(images)))
    predictions = sfda_details(torch.cat(features), dataset.targets).predictions
    return (predictions == dataset.targets).float()


def format_difference(differences):
    """Format the mean of (model_count, image_count) differences, with a paired 95% interval."""
    per_image = 100 * differences.mean(0)
    return f"{per_image.mean():+.1f} ± {1.96 * per_image.std() / len(per_image) ** 0.5:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--max-samples", type=int, default=500)
    arguments = parser.parse_args()
    backbones = [load_backbone(name, crop="model") for name in arguments.models]
    print_hardware()
    print_header("target", "model", "own crop, %", *CROP_MODES)
    target_results = []  # each is (model_count, 1 + len(CROP_MODES), image_count)
    for target in arguments.targets:
        train = read_data(target).train
        dataset = train.subset(sample_stratified_indices(train.strata, arguments.max_samples, 0))
        model_results = []
        for backbone in backbones:
            own = backbone.preprocessing
            variants = [own, *(replace(own, crop_pct=1.0, crop_mode=mode) for mode in CROP_MODES)]
            masks = [compute_correct_mask(backbone, variant, dataset) for variant in variants]
            model_results.append(torch.stack(masks))
            print_result(target.name, backbone.name, model_results[-1][None])
        target_results.append(torch.stack(model_results))
    print_result("all", "all", torch.cat(target_results, 2))


def print_result(target_name, model_name, results):
    baseline, *variants = results.unbind(1)
    differences = [format_difference(variant - baseline) for variant in variants]
    print_row(target_name, model_name, f"{100 * baseline.mean():.1f}", *differences)


if __name__ == "__main__":
    main()
