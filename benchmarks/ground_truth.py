"""Fine-tune every backbone on every target, as the ground truth for the rankings.

Run with ``python -m benchmarks.ground_truth TARGET ...``, where each TARGET has train/ and test/,
or is a directory of such targets. Stored runs are skipped, so it can be interrupted and resumed.
Targets in a directory named ``native`` run at 224 px, the backbones' pretraining size.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import torch
from lightning.pytorch import Callback, seed_everything

from benchmarks.common import RESULTS_DIRECTORY, append_result, has_result, read_results
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer, silence_lightning

LIGHT_BACKBONES = [
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "convnext_atto.d2_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
    "deit_tiny_patch16_224.fb_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
]
BACKBONES = [
    *LIGHT_BACKBONES,
    "resnet50.a1_in1k",
    "facebook/dinov2-small",
    "convnext_pico.d1_in1k",
    "mobilenetv2_100.ra_in1k",
    "convnext_tiny.fb_in22k_ft_in1k",
]
MIN_LARGE_TRAIN_COUNT = 1000  # a large target gets fewer backbones, pixels and epochs
IMAGE_SIZE_BY_CATEGORY = {"small": 96, "large": 64, "native": 224}
EPOCH_COUNT = 6
LARGE_EPOCH_COUNT = 3
FINETUNES_PATH = RESULTS_DIRECTORY / "finetuned.csv"


def find_targets(*directories):
    """Return those of ``directories``, and of their children, that have train/ and test/."""
    paths = [path for root in map(Path, directories) for path in [root, *root.iterdir()]]
    return sorted(path for path in paths if (path / "train").is_dir() and (path / "test").is_dir())


def is_large(target):
    return sum(1 for _ in target.glob("train/*/*")) >= MIN_LARGE_TRAIN_COUNT


def get_category(target):
    if target.parent.name == "native":
        return "native"
    return "large" if is_large(target) else "small"


def get_target_name(target):
    return f"{get_category(target)}/{target.name}".removeprefix("small/")


def parse_category(target_name):
    return target_name.rpartition("/")[0] or "small"


def get_image_size(target):
    return IMAGE_SIZE_BY_CATEGORY[get_category(target)]


class CpuTimer(Callback):
    def setup(self, *_, **__):
        self.start_time = time.process_time()

    def on_train_start(self, *_):
        self.preparation_seconds = time.process_time() - self.start_time

    def on_train_end(self, *_):
        self.total_seconds = time.process_time() - self.start_time


def measure_half_accuracies(module, data):
    module.cpu().eval()
    with torch.no_grad():
        matches = [module(inputs).argmax(1) == labels for inputs, labels in data.test_dataloader()]
    is_correct = torch.cat(matches).double()
    return {
        "accuracy_even": f"{is_correct[0::2].mean():.4f}",
        "accuracy_odd": f"{is_correct[1::2].mean():.4f}",
    }


def run_finetune(target, model, seed, create_module=FineTuner):
    """Return one run's settings and cost, and its accuracy on each half of the test images."""
    seed_everything(seed, verbose=False)
    data = ImageDataModule(target, val_fraction=0, group_column="")
    epoch_count = LARGE_EPOCH_COUNT if is_large(target) else EPOCH_COUNT
    module = create_module(model, data.num_classes, get_image_size(target))
    timer = CpuTimer()
    with silence_lightning():
        create_quiet_trainer(max_epochs=epoch_count, callbacks=[timer]).fit(module, data)
    frozen_accuracy = module.recipe.frozen_accuracy
    return {
        "image_size": get_image_size(target),
        "epochs": epoch_count,
        "learning_rates": " ".join(f"{rate:.1e}" for rate in module.recipe.learning_rates),
        "frozen_accuracy": "" if frozen_accuracy is None else f"{frozen_accuracy:.4f}",
        **measure_half_accuracies(module, data),
        "preparation_seconds": f"{timer.preparation_seconds:.1f}",
        "cpu_seconds": f"{timer.total_seconds:.1f}",
    }


def parse_half_accuracies(row):
    return float(row["accuracy_even"]), float(row["accuracy_odd"])


def read_half_accuracies(seed=0):
    """Return {target: {model: the accuracy on each half of the test images}}."""
    accuracies = defaultdict(dict)
    for row in read_results(FINETUNES_PATH):
        if int(row["seed"]) == seed:
            accuracies[row["target"]][row["model"]] = parse_half_accuracies(row)
    return dict(accuracies)


def read_accuracies(seed=0):
    return {
        target: {model: sum(halves) / 2 for model, halves in models.items()}
        for target, models in read_half_accuracies(seed).items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for target in find_targets(*arguments.targets):
        for model in arguments.models or (LIGHT_BACKBONES if is_large(target) else BACKBONES):
            key = {"target": get_target_name(target), "model": model, "seed": arguments.seed}
            if not has_result(FINETUNES_PATH, key):
                append_result(FINETUNES_PATH, key | run_finetune(target, model, arguments.seed))


if __name__ == "__main__":
    main()
