"""Compare FineTuner's default recipe with a sweep of fixed recipes.

``python -m benchmarks.recipe TARGET ...`` runs the sweep, after ``benchmarks.ground_truth`` has
run the default. Without targets it only prints the tables, from the files in results/.
"""

import argparse
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.common import (
    RESULTS_DIRECTORY,
    append_result,
    has_result,
    print_header,
    print_row,
    read_results,
)
from benchmarks.ground_truth import (
    FINETUNES_PATH,
    IMAGE_SIZE_BY_CATEGORY,
    LIGHT_BACKBONES,
    find_targets,
    get_target_name,
    parse_category,
    parse_half_accuracies,
    read_accuracies,
    run_finetune,
)
from sfda_lightning.finetune import FineTuner
from sfda_lightning.finetune.recipe.batch_norm import list_batch_norms
from sfda_lightning.finetune.recipe.learning_rates import compute_median_weight_rms
from sfda_lightning.finetune.recipe.rules import Recipe

SWEEP_PATH = RESULTS_DIRECTORY / "sweep.csv"


class ZeroHeadFineTuner(FineTuner):
    """A zero-initialized head, no BatchNorm recalibration, one backbone rate, and no clipping."""

    def __init__(self, backbone, num_classes, image_size, relative_rate):
        super().__init__(backbone, num_classes, image_size)
        rate = relative_rate * compute_median_weight_rms(self.backbone.feature_parameters)
        self.update_training_metadata(recipe=Recipe((rate,), 3e-3, gradient_clip=0.0))

    def initialize_model_and_choose_recipe(self):
        return self.recipe


def create_fisher_head_module(model, class_count, image_size):
    """Use the Fisher classifier as the head, frozen BatchNorm, and one low backbone rate."""
    module = FineTuner(model, class_count, image_size, head_learning_rate=3e-4, batch_norm="frozen")
    relative_rate = 0.002 if list_batch_norms(module) else 0.001
    weight_scale = compute_median_weight_rms(module.backbone.feature_parameters)
    module.hparams["learning_rate"] = relative_rate * weight_scale
    return module


RECIPES = {
    "zero-slow": partial(ZeroHeadFineTuner, relative_rate=0.002),
    "zero-fast": partial(ZeroHeadFineTuner, relative_rate=0.008),
    "fisher-frozen": create_fisher_head_module,
}


def parse_accuracy_percent(row):
    return 50 * sum(parse_half_accuracies(row))


def print_comparison(default_rows, sweep):
    """Print, by model, the default's test accuracy and the best test accuracy of the sweep."""
    comparisons = defaultdict(list)
    for row in default_rows:
        if accuracies := sweep.get((row["target"], row["model"])):
            comparison = parse_accuracy_percent(row), max(accuracies.values()), len(accuracies)
            comparisons[row["model"]].append(comparison)
    print_header("Model", "targets", "sweep runs", "default", "best of sweep", "gain", "worst")
    comparisons["all"] = [row for rows in comparisons.values() for row in rows]
    for model, rows in comparisons.items():
        default, best, run_counts = np.array(rows).T
        gains = default - best
        means = f"{default.mean():.1f}", f"{best.mean():.1f}", f"{gains.mean():+.1f}"
        print_row(model, len(rows), int(run_counts.sum()), *means, f"{gains.min():+.1f}")
    gains, overheads = [], []
    for row in default_rows:
        gains.append(parse_accuracy_percent(row) - 100 * float(row["frozen_accuracy"]))
        overheads.append(float(row["preparation_seconds"]) / float(row["cpu_seconds"]))
    print(
        f"\nOver the frozen held-out accuracy, in {len(gains)} runs: {np.mean(gains):+.1f} on "
        f"average and {min(gains):+.1f} at worst. Choosing took {np.mean(overheads):.0%} of a run, "
        f"and at most {max(overheads):.0%}.\n"
    )


def print_tables():
    sweep = defaultdict(dict)
    for row in read_results(SWEEP_PATH):
        sweep[row["target"], row["model"]][row["recipe"]] = parse_accuracy_percent(row)
    default_rows = [row for row in read_results(FINETUNES_PATH) if row["seed"] == "0"]
    for category in IMAGE_SIZE_BY_CATEGORY:
        rows = [row for row in default_rows if parse_category(row["target"]) == category]
        if any((row["target"], row["model"]) in sweep for row in rows):
            print_comparison(rows, sweep)
    first_accuracies = read_accuracies(seed=0)
    changes = [
        100 * (accuracy - first_accuracies[target][model])
        for target, accuracies in read_accuracies(seed=1).items()
        for model, accuracy in accuracies.items()
    ]
    if changes:
        std = np.sqrt(np.mean(np.square(changes)) / 2)
        print(f"The seed's standard deviation is {std:.1f} points, over {len(changes)} repeats.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path, nargs="*")
    parser.add_argument("--models", nargs="+", default=LIGHT_BACKBONES)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    arguments = parser.parse_args()
    targets = find_targets(*arguments.targets)
    for target, model, recipe in product(targets, arguments.models, arguments.recipes):
        key = {"target": get_target_name(target), "model": model, "recipe": recipe}
        if not has_result(SWEEP_PATH, key):
            append_result(SWEEP_PATH, key | run_finetune(target, model, 0, RECIPES[recipe]))
    print_tables()


if __name__ == "__main__":
    main()
