"""Compare the time of the other measures with the fastest third-party implementations.

transformer-ranker's estimators need only torch and torchmetrics, so install it without its
dependencies: ``pip install --no-deps --target DIRECTORY transformer-ranker==0.2.0``. Then run
``python -m benchmarks.measures DIRECTORY``.
"""

import argparse
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from types import ModuleType

import torch
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from benchmarks.common import (
    SHAPES,
    format_shape,
    make_features,
    measure_best_time,
    print_hardware,
    print_header,
    print_row,
)
from sfda_lightning.functional import hscore, knn, leep, logme, nleep

MEASURES = {"logme": logme, "hscore": hscore, "knn": partial(knn, k=3), "nleep": nleep}
SHAPES_BY_MEASURE = {
    # scikit-learn's GaussianMixture takes many minutes on the larger of SHAPES.
    "nleep": [(500, 2048, 10), (2000, 512, 2), (5000, 768, 10), (4000, 384, 40)],
    "knn": [shape for shape in SHAPES if shape[0] <= 20000],
}


def import_transformer_ranker(directory):
    """Return its estimators. Its ``__init__`` is skipped, because it imports every dependency."""
    package = sys.modules["transformer_ranker"] = ModuleType("transformer_ranker")
    package.__path__ = [str(directory / "transformer_ranker")]
    module = import_module("transformer_ranker.estimators")
    return {
        "logme": lambda *inputs: module.LogME().fit(*inputs),
        "hscore": lambda *inputs: module.HScore().fit(*inputs),
        "knn": lambda *inputs: module.NearestNeighbors().fit(*inputs),
    }


def compute_sklearn_nleep(features, labels):
    projected = PCA(0.8).fit_transform(features.double().numpy())
    mixture = GaussianMixture(5 * len(labels.unique()), random_state=0).fit(projected)
    return leep(torch.from_numpy(mixture.predict_proba(projected)), labels).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where transformer-ranker is installed")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    arguments = parser.parse_args()
    directory = arguments.directory
    if not (directory / "transformer_ranker").is_dir():
        parser.error(f"`directory` must contain transformer_ranker, got {directory}. See --help.")
    baselines = import_transformer_ranker(directory) | {"nleep": compute_sklearn_nleep}
    print_hardware()
    print_header("Measure", "N × D, C", "theirs", "ours", "speed-up", "their score", "our score")
    for name in arguments.only:
        speedups = []
        for shape in SHAPES_BY_MEASURE.get(name, SHAPES):
            inputs = make_features(*shape)
            seconds, score = measure_best_time(partial(MEASURES[name], *inputs))
            baseline_seconds, expected = measure_best_time(partial(baselines[name], *inputs))
            speedups.append(baseline_seconds / seconds)
            print_row(
                name,
                format_shape(shape),
                f"{1e3 * baseline_seconds:,.0f} ms",
                f"{1e3 * seconds:,.0f} ms",
                f"{speedups[-1]:.1f}×",
                f"{expected:.3f}",
                f"{score:.3f}",
            )
        print_row(name, "geometric mean", "", "", f"**{geometric_mean(speedups):.1f}×**", "", "")


if __name__ == "__main__":
    main()
