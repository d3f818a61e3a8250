"""Fine-tune with ``sfda fit``'s defaults at 224 px, as ground truth for the rankings.

``python -m benchmarks.native_ground_truth TARGET ... [--models NAME ...]`` skips stored runs, so it
resumes. Each row has the accuracy on both halves of the test images, whose agreement bounds that of
any ranking.
"""

import argparse
from pathlib import Path

import torch
from lightning.pytorch import seed_everything

from benchmarks.common import RESULTS_DIRECTORY, append_result, has_result
from benchmarks.ground_truth import (
    LIGHT_BACKBONES,
    CpuTimer,
    find_targets,
    get_target_name,
    measure_half_accuracies,
)
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import (
    create_quiet_trainer,
    get_default_precision,
    silence_lightning,
)

RESULTS_PATH = RESULTS_DIRECTORY / "finetuned_224.csv"
IMAGE_SIZE = 224
EPOCH_COUNT = 15  # the default on a CPU, fixed so that rows from any device are comparable


def run_default_finetune(target, model):
    seed_everything(0, verbose=False)
    data = ImageDataModule(target)
    module = FineTuner(model, data.num_classes, IMAGE_SIZE)
    timer = CpuTimer()
    settings = {"max_epochs": EPOCH_COUNT, "precision": get_default_precision("auto")}
    with silence_lightning():
        create_quiet_trainer(callbacks=[timer], **settings).fit(module, data)
    return {
        "augmentation": ", ".join(module.recipe.augmentations),
        "frozen_accuracy": f"{module.recipe.frozen_accuracy:.4f}",
        **measure_half_accuracies(module, data),
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "cpu_seconds": f"{timer.total_seconds:.0f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", default=LIGHT_BACKBONES[:6])
    arguments = parser.parse_args()
    for model in arguments.models:
        for target in find_targets(*arguments.targets):
            key = {"target": get_target_name(target), "model": model}
            if not has_result(RESULTS_PATH, key):
                append_result(RESULTS_PATH, key | run_default_finetune(target, model))


if __name__ == "__main__":
    main()
