"""Measure how early the score predicts the final accuracy and the order of a learning rate sweep.

``python -m benchmarks.sweep_pruning TARGET ...`` trains the runs that are not stored yet, where
each TARGET has train/ and test/. It then prints its tables from the stored histories.
"""

import argparse
import json
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.stats import kendalltau, sem

from benchmarks.common import RESULTS_DIRECTORY, print_header, print_row
from benchmarks.fault_injection import RunSettings, run_training
from benchmarks.run_store import round_value

RESULTS_PATH = RESULTS_DIRECTORY / "sweep_pruning.jsonl"
MODELS = [
    "mobilenetv3_small_100.lamb_in1k",
    "convnext_atto.d2_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
]
SWEEPS = {
    f"{name} {rate:g}": RunSettings(
        recipe,
        rate,
        head_rate,
        one_cycle=True,
        image_size=64,
        training_count=300,
        validation_count=300,
        every_n_steps=8,
    )
    for name, recipe, head_rate in [("plain", "AdamW", 2e-3), ("FineTuner", "FineTuner", None)]
    for rate in (2e-5, 1e-4, 5e-4, 2.5e-3)
}
PREDICTORS = ["score", "probe_accuracy", "accuracy"]


def read_runs():
    """Return {(target, model, name): run}. A run's history has one list per key."""
    lines = RESULTS_PATH.read_text().splitlines() if RESULTS_PATH.exists() else []
    return {(run["target"], run["model"], run["name"]): run for run in map(json.loads, lines)}


def train_missing_runs(targets, models):
    for target, model, (name, settings) in product(targets, models, SWEEPS.items()):
        if (target.name, model, name) in read_runs():
            continue
        result = run_training(target, model, settings)
        history = {
            key: [round_value(point.get(key, 0)) for point in result["history"]]
            for key in ["step", *PREDICTORS]
        }
        run = {"target": target.name, "model": model, "name": name}
        run |= {"final_head": round_value(result["accuracy"]), "history": history}
        with RESULTS_PATH.open("a") as file:
            print(json.dumps(run, separators=(",", ":")), file=file)


def print_sweeps(runs):
    steps = next(iter(runs.values()))["history"]["step"][1:]
    for recipes in (["plain"], ["FineTuner"], ["plain", "FineTuner"]):
        sweeps, targets = defaultdict(list), defaultdict(list)
        for (target, model, name), run in runs.items():
            if (recipe := name.split()[0]) in recipes:
                sweeps[target, model, recipe].append(run)
                targets[target, recipe].append(run)
        for title, measure, groups in [
            ("Pearson's r with the final accuracy, over a target's runs", compute_pearson, targets),
            ("Kendall's τ with the final order of a sweep", compute_kendall, sweeps),
            ("Points lost by keeping only a sweep's leader", compute_regret, sweeps),
        ]:
            if not groups:
                continue
            print(f"\n{' and '.join(recipes)}: {title} (mean of {len(groups)})\n")
            print_header("step", *PREDICTORS, "score - accuracy")
            for step in steps:
                columns = [
                    [measure(*get_early_and_final(group, step, key)) for group in groups.values()]
                    for key in PREDICTORS
                ]
                means = [f"{fmean(column):.2f}" for column in columns]
                differences = np.subtract(columns[0], columns[-1])
                difference = f"{differences.mean():+.2f} ± {sem(differences):.2f}"
                print_row(f"{step:.0f}", *means, difference)


def get_early_and_final(runs, step, key):
    """Return each run's latest value of ``key`` at ``step``, and its final held-out accuracy."""
    pairs = []
    for run in runs:
        index = np.searchsorted(run["history"]["step"], step, side="right") - 1
        pairs.append((run["history"][key][index], run["final_head"]))
    return np.array(pairs).T


def compute_pearson(early, final):
    return np.corrcoef(early, final)[0, 1]


def compute_kendall(early, final):
    return np.nan_to_num(kendalltau(early, final).statistic)


def compute_regret(early, final):
    return 100 * (final.max() - final[early == early.max()].mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path, nargs="*")
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    train_missing_runs(arguments.targets, arguments.models)
    print_sweeps(read_runs())


if __name__ == "__main__":
    main()
