"""Test whether random labels slow training and raise complexity, and hard samples are learned late.

Run with ``python -m benchmarks.reachability TARGETS``.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch
from lightning.pytorch import seed_everything

from benchmarks.common import print_header, print_row
from benchmarks.ground_truth import find_targets
from benchmarks.recipe import ZeroHeadFineTuner
from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.data import Splits, read_data
from sfda_lightning.finetune import ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer, silence_lightning

MODEL = "mobilenetv3_small_100.lamb_in1k"
LOSS_THRESHOLDS = (1, 0.7, 0.5)


def fit_with_callback(splits, callback, epoch_count, image_size, seed=0):
    seed_everything(seed, verbose=False)
    data = ImageDataModule(splits, val_fraction=0)
    module = ZeroHeadFineTuner(MODEL, data.num_classes, image_size, relative_rate=0.008)
    with silence_lightning():
        create_quiet_trainer(max_epochs=epoch_count, callbacks=[callback]).fit(module, data)


def randomize_labels(dataset, fraction, seed):
    generator = torch.Generator().manual_seed(seed)
    is_random = torch.randperm(len(dataset), generator=generator) < fraction * len(dataset)
    random_labels = torch.randint(len(dataset.classes), (len(dataset),), generator=generator)
    return replace(dataset, targets=torch.where(is_random, random_labels, dataset.targets))


def measure_label_noise_effect(target, seed_count):
    print(f"\n{target.name}: mean ± standard deviation over {seed_count} seeds\n")
    step_columns = [f"steps to {loss}" for loss in LOSS_THRESHOLDS]
    print_header("Random labels", *step_columns, "final C_β", "information, nats")
    for fraction in (0, 0.1, 0.25, 0.5):
        rows = []
        for seed in range(seed_count):
            splits = Splits(randomize_labels(read_data(target).train, fraction, seed))
            callback = ReachabilityCallback(every_n_epochs=12, save_record=False)
            fit_with_callback(splits, callback, epoch_count=12, image_size=64, seed=seed)
            steps = [callback.first_passage[loss] for loss in LOSS_THRESHOLDS]
            last_point = callback.history[-1]
            rows.append([*steps, last_point["complexity"], last_point["information"]])
        print_row(f"{fraction:.0%}", *map(format_mean_and_std, zip(*rows, strict=True)))


def format_mean_and_std(values):
    if None in values:
        return f"not reached in {values.count(None)} of {len(values)}"
    digits = 1 if np.mean(values) < 10 else 0
    return f"{np.mean(values):,.{digits}f} ± {np.std(values, ddof=1):,.{digits}f}"


def measure_difficulty_correlation(targets):
    print("\nRank correlation of frozen difficulty with the epoch learned for good\n")
    print_header("Target", "test images", "training images")
    for target in targets:
        splits = read_data(target)
        cells = []
        for val in (splits.test, splits.train):
            callback = SFDACallback(save_record=False)
            fit_with_callback(Splits(splits.train, val), callback, epoch_count=6, image_size=96)
            cells.append(f"{callback.history[-1].get('difficulty_correlation', np.nan):.2f}")
        print_row(target.name, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets")
    parser.add_argument("--noisy", default="fashion_mnist", help="the target to mislabel")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    targets = find_targets(arguments.targets)
    noisy_target = next(target for target in targets if target.name == arguments.noisy)
    measure_label_noise_effect(noisy_target, arguments.seeds)
    measure_difficulty_correlation(targets)


if __name__ == "__main__":
    main()
