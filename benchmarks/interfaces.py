"""Time the remaining public functions and commands, each relative to a baseline call.

Run with ``python -m benchmarks.interfaces``.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import (
    make_features,
    measure_best_time,
    print_hardware,
    print_header,
    print_row,
)
from sfda_lightning import ReachabilityCallback, SFDACallback, SFDAMetric
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer, silence_lightning
from sfda_lightning.functional import scores, sfda


def compare_times(name, function, baseline_name, baseline):
    seconds, _ = measure_best_time(function, budget_seconds=1)
    baseline_seconds, _ = measure_best_time(baseline, budget_seconds=1)
    print_row(name, f"{1e3 * seconds:,.0f} ms", baseline_name, f"{seconds / baseline_seconds:.2f}")


def compute_metric(features, labels, use_forward):
    metric = SFDAMetric()
    add_batch = metric if use_forward else metric.update
    for batch in zip(features.split(32), labels.split(32), strict=True):
        add_batch(*batch)
    return metric.compute()


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], capture_output=True)


def time_functions():
    features, labels = make_features(12000, 640, 30)
    baseline = partial(sfda, features, labels)
    cases = {
        "float16": partial(sfda, features.half(), labels),
        "every row twice": partial(sfda, features.repeat(2, 1), labels.repeat(2)),
        "groups of 8": partial(baseline, groups=torch.arange(len(labels)) // 8),
        "paper": partial(baseline, variant="paper"),
        "1,000 classes": partial(sfda, *make_features(12000, 640, 1000)),
        "imbalance of 900 to 1": partial(sfda, *make_features(12000, 640, 30, imbalance=2)),
        "ten times the rows": partial(sfda, *make_features(120000, 640, 30)),
        "40 × 96, 4 classes": partial(sfda, *make_features(40, 96, 4)),
        "`SFDAMetric.update`, batches of 32": partial(compute_metric, features, labels, False),
        "calling `SFDAMetric`, batches of 32": partial(compute_metric, features, labels, True),
    }
    for name, function in cases.items():
        compare_times(name, function, "12,000 × 640 float32, 30 classes", baseline)
    measures = ["sfda", "released", "logme", "hscore"]
    compare_times(
        "`scores` of four measures",
        partial(scores, features, labels, measures),
        "four calls",
        lambda: [scores(features, labels, [measure]) for measure in measures],
    )


def time_commands(directory):
    features, labels = make_features(3000, 640, 30)
    np.savez(directory / "features.npz", features=features, target=labels)
    with silence_lightning():
        callbacks = [SFDACallback(), ReachabilityCallback()]
        trainer = create_quiet_trainer(
            max_epochs=2, callbacks=callbacks, default_root_dir=directory
        )
        trainer.fit(FineTuner("mobilenetv3_small_100", 10, 32), ImageDataModule("digits", 128))
    cases = {
        "`sfda --help`": ["--help"],
        "a mistyped option": ["triage", "digits", "--modles"],
        "`sfda score`, 3,000 × 640": ["score", directory / "features.npz"],
        "`sfda report`, one run": ["report", directory, "-o", directory / "page.html"],
    }
    for name, arguments in cases.items():
        command = partial(run_python, "-m", "sfda_lightning", *arguments)
        compare_times(name, command, "`import torch`", partial(run_python, "-c", "import torch"))


def main():
    print_hardware()
    print_header("Call", "time", "against", "ratio")
    time_functions()
    with tempfile.TemporaryDirectory() as directory:
        time_commands(Path(directory))


if __name__ == "__main__":
    main()
