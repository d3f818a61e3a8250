"""Measure whether the diagnosis's advice works when followed, and its false alarms.

``python -m benchmarks.diagnosis TARGET ...`` trains each planned run, diagnoses it, and trains it
again with each finding's advice applied. A TARGET has train/ and test/. Stored runs are not trained
again, so the command resumes, and after a change to the rules it trains only the new reruns.
Without a TARGET it trains nothing, and summarizes the stored runs under the current rules.
"""

import argparse
import zlib
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.advice import apply_advice
from benchmarks.common import RESULTS_DIRECTORY, print_header, print_row
from benchmarks.fault_injection import RunSettings
from benchmarks.run_store import RunStore
from sfda_lightning.callbacks.diagnosis import diagnose

# Each model's normalization, and its usual backbone rates for AdamW and SGD.
MODELS = {
    "mobilenetv3_small_100.lamb_in1k": ("BatchNorm", 3e-4, 1e-4),
    "convnext_atto.d2_in1k": ("LayerNorm", 2e-4, 5e-4),
    "resnet18.a1_in1k": ("BatchNorm", 1e-3, 2e-2),
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": ("LayerNorm", 1e-4, 5e-4),
}
FAULTS_PER_GROUP = 3
MIN_ACCURACY_CHANGE = 0.02
MAX_HEALTHY_GAP = 0.05  # to the best planned run of the same target and model
MAX_HEALTHY_UNPREDICTED_FRACTION = 0.03


@dataclass(frozen=True)
class AdviceOutcome:
    """The effect of following one finding's advice."""

    run: dict
    kind: str
    advice: str
    accuracy_change: float
    is_cleared: bool

    @property
    def is_improved(self):
        return self.accuracy_change >= MIN_ACCURACY_CHANGE

    @property
    def is_worse(self):
        return self.accuracy_change <= -MIN_ACCURACY_CHANGE


def plan_runs(target, model):
    """Return three usual recipes, and a sample of the faulty ones that the names determine."""
    _, adamw_rate, sgd_rate = MODELS[model]
    adamw = RunSettings("AdamW", adamw_rate, 3e-3, one_cycle=True)
    sgd = RunSettings("SGD", sgd_rate, 1e-2, one_cycle=True)
    faults = [
        RunSettings("AdamW", 1e-3, 1e-3),
        RunSettings(learning_rate=1e-2),
        replace(adamw, rare_classes=True),
        RunSettings("SGD", 1e-2, 1e-2),
        RunSettings("AdamW", 1e-3, 1e-3, frozen_backbone=True),
        RunSettings(learning_rate=1e-6),
        RunSettings("AdamW", 1e-4, 1e-4),
        RunSettings(rare_classes=True),
        RunSettings("SGD", 1e-3, 1e-3),
        RunSettings("AdamW", 1e-2, 1e-2),
        RunSettings(label_noise=0.4, epochs=6),
        RunSettings("AdamW", 1e-5, 1e-5),
        RunSettings(head_learning_rate=0.1),
        replace(adamw, one_cycle=False, epochs=2, every_n_steps=5),
    ]
    seed = zlib.crc32(f"{target} {model}".encode()) % 10_000
    chosen = [faults[(seed + offset) % len(faults)] for offset in range(FAULTS_PER_GROUP)]
    return [
        replace(settings, seed=seed, validation_count=60 if (seed + index) % 3 == 0 else 200)
        for index, settings in enumerate([RunSettings(), adamw, sgd, *chosen])
    ]


def diagnose_run(run, point_count=None):
    """Return the final findings, or those during training after ``point_count`` points."""
    training_count, probe_row_count = run["row_counts"]
    probe_has_more_data = probe_row_count > 1.5 * training_count
    if point_count is not None:
        return diagnose(run["history"][:point_count], "classification", False, probe_has_more_data)
    return diagnose(
        run["history"], "classification", True, probe_has_more_data, confusion=run["confusion"]
    )


def list_kinds_at_any_time(run):
    """Return the kinds of the final findings, and of those printed during training."""
    findings = diagnose_run(run)
    for point_count in range(1, len(run["history"]) + 1):
        findings += diagnose_run(run, point_count)
    return sorted({finding.kind for finding in findings})


def follow_advice(store, run):
    """Yield an outcome for each of the run's findings, or None if its rerun is not available."""
    for finding in diagnose_run(run):
        settings = apply_advice(run, finding.advice)
        rerun = store.get_or_train_run(run["target"], run["model"], settings)
        if rerun is None:
            yield None
            continue
        is_cleared = all(other.kind != finding.kind for other in diagnose_run(rerun))
        change = rerun["accuracy"] - run["accuracy"]
        yield AdviceOutcome(run, finding.kind, finding.advice, change, is_cleared)


def is_healthy(run, group):
    """Decide from the held-out images and the planted faults alone, which no rule reads."""
    best_accuracy = max(other["accuracy"] for other in group)
    return (
        run["accuracy"] >= max(run["frozen_accuracy"], best_accuracy - MAX_HEALTHY_GAP)
        and run["unpredicted_fraction"] <= MAX_HEALTHY_UNPREDICTED_FRACTION
        and not (run["settings"].label_noise or run["settings"].rare_classes)
    )


def list_categories(run):
    return ["all", run["settings"].recipe, MODELS[run["model"]][0]]


def format_share(flags):
    return f"{sum(flags)} ({fmean(flags):.0%})"


def print_outcomes(outcomes):
    outcomes_by_row = defaultdict(list)
    for outcome in outcomes:
        for row in list_categories(outcome.run):
            outcomes_by_row[row].append(outcome)
    for outcome in outcomes:
        outcomes_by_row[f"`{outcome.kind}`"].append(outcome)
    columns = ["improved or cleared", "improved", "cleared", "worse", "mean change"]
    print_header("findings", "count", *columns)
    for row, items in outcomes_by_row.items():
        print_row(
            row,
            len(items),
            format_share([item.is_improved or item.is_cleared for item in items]),
            format_share([item.is_improved for item in items]),
            format_share([item.is_cleared for item in items]),
            format_share([item.is_worse for item in items]),
            f"{100 * fmean(item.accuracy_change for item in items):+.1f}",
        )


def print_alarms(groups):
    flags_by_row = defaultdict(list)
    for group in groups:
        for index, run in enumerate(group):
            rows = []
            if is_healthy(run, group):
                rows = [f"healthy, {category}" for category in list_categories(run)]
                # A faulty setting can leave the accuracy intact, and its finding is still true.
                if index < len(group) - FAULTS_PER_GROUP:
                    rows.append("healthy, with a usual recipe")
            elif run["accuracy"] < max(other["accuracy"] for other in group) - 0.1:
                rows = ["10 points below the best"]
            for row in rows:
                flags_by_row[row].append(bool(list_kinds_at_any_time(run)))
    print_header("runs", "count", "with a finding at any time")
    for row, flags in sorted(flags_by_row.items()):
        print_row(row, len(flags), format_share(flags))


def print_runs(groups, outcomes):
    print_header("target", "model", "settings", "accuracy", "healthy", "findings and outcomes")
    for group in groups:
        for run in group:
            changes = asdict(run["settings"]).items() - asdict(RunSettings()).items()
            results = {
                item.kind: f" {item.accuracy_change:+.2f}{' cleared' * item.is_cleared}"
                for item in outcomes
                if item.run is run
            }
            print_row(
                run["target"],
                run["model"].split("_")[0],
                " ".join(f"{key}={value}" for key, value in sorted(changes) if key != "seed"),
                f"{run['accuracy']:.2f}",
                is_healthy(run, group),
                ", ".join(kind + results.get(kind, "") for kind in list_kinds_at_any_time(run)),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path, nargs="*")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY / "diagnosis.jsonl")
    parser.add_argument("--list", action="store_true", help="also print a row for each run")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # collapsed networks are otherwise several times slower
    store = RunStore(arguments.results, arguments.targets)
    targets = list(dict.fromkeys([*store.directories, *(key[0] for key in store.runs)]))
    groups, outcomes = [], []
    # The model changes with each target, so that a partial benchmark covers all of both.
    for offset in range(len(MODELS)):
        for index, target in enumerate(targets):
            model = list(MODELS)[(index + offset) % len(MODELS)]
            runs = [store.get_or_train_run(target, model, run) for run in plan_runs(target, model)]
            if None not in runs:
                groups.append(runs)
                outcomes += [outcome for run in runs for outcome in follow_advice(store, run)]
    missing_count = outcomes.count(None)
    outcomes = list(filter(None, outcomes))
    if arguments.list:
        print_runs(groups, outcomes)
    print(f"\n{sum(map(len, groups))} planned runs; {missing_count} reruns are not trained yet.\n")
    print_outcomes(outcomes)
    print()
    print_alarms(groups)


if __name__ == "__main__":
    main()
