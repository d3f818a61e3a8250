"""Compare ``sfda fit``'s defaults with those of another checkout.

``python -m benchmarks.default_recipe CHECKOUT TARGET:MODEL ...`` runs the command in both, on one
thread, and tests both checkpoints with this code. Stored runs are skipped. Without arguments it
only prints the table.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.common import (
    RESULTS_DIRECTORY,
    append_result,
    has_result,
    print_header,
    print_row,
    read_results,
)
from benchmarks.ground_truth import get_target_name
from sfda_lightning.deploy import evaluate

RESULTS_PATH = RESULTS_DIRECTORY / "default_recipe.csv"
IMAGE_SIZE = 96
MAX_TRAIN_SAMPLES = 400
METRICS = ("accuracy", "balanced_accuracy", "calibration_error")


def run_fit_command(checkout, target, model, options):
    command = [sys.executable, "-m", "sfda_lightning", "fit", str(target), "--model", model]
    command += [f"--image-size={IMAGE_SIZE}", f"--data.max_train_samples={MAX_TRAIN_SAMPLES}"]
    command += options
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        process = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True, check=True
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        checkpoint = Path(directory, re.search(r"Checkpoint: (\S+)", process.stdout)[1])
        result = evaluate(checkpoint, target, progress=False)
    augmentation = re.search(r"augmentation: (.*)\.", process.stderr)
    return {name: f"{result[name]:.4f}" for name in METRICS} | {
        "cpu_seconds": round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime),
        "augmentation": augmentation[1] if augmentation else "",
    }


def print_table():
    runs = {(row["target"], row["model"], row["code"]): row for row in read_results(RESULTS_PATH)}
    print_header("Target", "model", "accuracy", "balanced", "calibration error", "CPU time")
    pairs = []
    for (target, model, code), new in runs.items():
        if code != "baseline" and (old := runs.get((target, model, "baseline"))):
            values = [(100 * float(old[name]), 100 * float(new[name])) for name in METRICS]
            ratio = int(new["cpu_seconds"]) / int(old["cpu_seconds"])
            cells = [f"{before:.1f} → {after:.1f}" for before, after in values]
            name = model.partition(".")[0] + ("" if code == "current" else f", `{code}`")
            print_row(target, name, *cells, f"{ratio:.1f}×")
            if code == "current":
                pairs.append((values, ratio))
    means = [
        map(fmean, zip(*column, strict=True))
        for column in zip(*(pair[0] for pair in pairs), strict=True)
    ]
    cells = [f"{before:.1f} → {after:.1f}" for before, after in means]
    print_row("mean", "", *cells, f"{fmean(ratio for _, ratio in pairs):.1f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("cases", nargs="*", metavar="TARGET:MODEL")
    parser.add_argument("--option", help="a variant of the current code, such as --crop=model")
    arguments = parser.parse_args()
    variant = arguments.option or "current"
    checkouts = {"baseline": arguments.checkout, variant: Path(__file__).parent.parent}
    for case in arguments.cases:
        target, model = case.split(":", 1)
        target = Path(target).resolve()
        for code, checkout in checkouts.items():
            key = {"target": get_target_name(target), "model": model, "code": code}
            options = [code] if code.startswith("--") else []
            if not has_result(RESULTS_PATH, key):
                append_result(
                    RESULTS_PATH, key | run_fit_command(checkout.resolve(), target, model, options)
                )
    print_table()


if __name__ == "__main__":
    main()
