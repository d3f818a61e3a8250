"""Compare SFDA's time with two scikit-learn fits, and with the matrix-product floor.

The floor is the time of the N·D² matrix products alone, at this machine's peak rate.
Run with ``python -m benchmarks.core``.
"""

import argparse
from collections import defaultdict
from functools import partial
from statistics import geometric_mean

import torch
from torch.overrides import TorchFunctionMode

from benchmarks.baseline import compute_sklearn_sfda
from benchmarks.common import (
    SHAPES,
    format_shape,
    make_features,
    measure_best_time,
    print_hardware,
    print_header,
    print_row,
)
from sfda_lightning.functional import sfda
from sfda_lightning.functional.linalg.products import compute_pairwise_inner_products

VARIANTS = ("released", "heldout")
FLOOR_OPERATIONS = 2  # times N·D², for either variant


def measure_flops(dtype):
    """Return the operations per second of a large product, by the kernel that SFDA uses."""
    left = torch.randn(4096, 1024, dtype=dtype)
    right = torch.randn(1024, 1024, dtype=dtype)
    seconds, _ = measure_best_time(partial(compute_pairwise_inner_products, left, right))
    return 2 * left.numel() * len(right) / seconds


def detect_cholesky_dtype(function):
    """Return the dtype of the last matrix that ``function`` factors."""
    dtypes = []

    class RecordCholeskyDtypes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.linalg.cholesky_ex:
                dtypes.append(args[0].dtype)
            return func(*args, **kwargs or {})

    with RecordCholeskyDtypes():
        function()
    return dtypes[-1]


def compare_with_sklearn(ill_conditioned, flops_by_dtype):
    columns = [f"{name}{suffix}" for name in VARIANTS for suffix in ("", " speed-up", " ÷ floor")]
    print_header("N × D, C", "scikit-learn", *columns, "released, error")
    speedups, overheads = defaultdict(list), defaultdict(list)
    for shape in SHAPES:
        features, labels = make_features(*shape, ill_conditioned=ill_conditioned)
        compute_baseline = partial(compute_sklearn_sfda, features.double().numpy(), labels)
        baseline_seconds, expected = measure_best_time(compute_baseline)
        operation_count = FLOOR_OPERATIONS * len(features) * features.shape[1] ** 2
        cells, scores = [], {}
        for variant in VARIANTS:
            compute_score = partial(sfda, features, labels, variant=variant)
            dtype = detect_cholesky_dtype(compute_score)
            seconds, scores[variant] = measure_best_time(compute_score)
            floor_seconds = operation_count / flops_by_dtype[dtype]
            speedups[variant].append(baseline_seconds / seconds)
            overheads[variant].append(seconds / floor_seconds)
            cells += [
                f"{seconds * 1e3:.0f} ms",
                f"{speedups[variant][-1]:.1f}×",
                f"{overheads[variant][-1]:.1f} (float{torch.finfo(dtype).bits})",
            ]
        error = abs(scores["released"].item() - expected)
        print_row(format_shape(shape), f"{baseline_seconds:.2f} s", *cells, f"{error:.0e}")
    means = [
        ("", f"**{geometric_mean(speedups[name]):.1f}×**", f"{geometric_mean(overheads[name]):.2f}")
        for name in VARIANTS
    ]
    print_row("geometric mean", "", *means[0], *means[1], "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["well", "ill"], help="one kind of conditioning")
    arguments = parser.parse_args()
    print_hardware()
    flops = {dtype: measure_flops(dtype) for dtype in (torch.float32, torch.float64)}
    print(", ".join(f"{dtype}: {rate / 1e9:.0f} GFLOP/s" for dtype, rate in flops.items()))
    for conditioning in [arguments.only] if arguments.only else ["well", "ill"]:
        print(f"\n{conditioning.capitalize()}-conditioned float32 input\n")
        compare_with_sklearn(conditioning == "ill", flops)


if __name__ == "__main__":
    main()
