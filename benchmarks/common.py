"""Timing, synthetic features, result files and table output, shared by the benchmarks."""

import csv
import math
import os
import platform
import time
from pathlib import Path

import torch

RESULTS_DIRECTORY = Path(__file__).parent / "results"
# (sample count, feature count, class count)
SHAPES = [(500, 2048, 10), (2000, 512, 2), (10000, 2048, 100), (50000, 768, 10), (20000, 1280, 397)]


def measure_best_time(function, *, budget_seconds=2.0, max_calls=100):
    """Return the shortest duration of repeated calls, and the last call's result."""
    durations = []
    while sum(durations) < budget_seconds and len(durations) < max_calls:
        start_time = time.perf_counter()
        result = function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations), result


def make_features(
    sample_count, feature_count, class_count, *, ill_conditioned=False, imbalance=0.0
):
    """Return features and labels of overlapping classes, with a backbone's power-law spectrum.

    The features pass through a ReLU, or with ``ill_conditioned`` through a LayerNorm, which makes
    S_W singular. The frequency of class k is proportional to ``k ** -imbalance``.
    """
    generator = torch.Generator().manual_seed(0)
    class_weights = torch.arange(1.0, class_count + 1) ** -imbalance
    labels = torch.multinomial(class_weights, sample_count, replacement=True, generator=generator)
    labels[: 2 * class_count] = torch.arange(2 * class_count) % class_count
    spectrum = torch.arange(1.0, feature_count + 1) ** -0.5
    mixing = torch.randn(feature_count, feature_count, generator=generator)
    mixing = spectrum[:, None] * mixing / spectrum.norm()
    centers = torch.randn(class_count, feature_count, generator=generator)
    centers = centers * 0.1 * math.sqrt(1 + math.log(class_count))
    features = torch.empty(sample_count, feature_count)
    for block, block_labels in zip(features.split(8192), labels.split(8192), strict=True):
        noise = torch.randn(block.shape, generator=generator)
        block.copy_((noise + centers[block_labels]) @ mixing)
    if ill_conditioned:
        return torch.nn.functional.layer_norm(features, (feature_count,)), labels
    return features.relu_(), labels


def read_results(path):
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def has_result(path, key):
    """Whether a stored row has all the column values in ``key``."""
    columns = {name: str(value) for name, value in key.items()}
    return any(columns.items() <= row.items() for row in read_results(path))


def append_result(path, row):
    """Write ``row`` immediately, so that an interrupted benchmark keeps its results."""
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)
    print_row(*row.values())


def format_shape(shape):
    return "{} × {}, {}".format(*shape)


def print_hardware():
    cpu_name = platform.processor()
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        lines = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        cpu_name = lines[0].split(": ")[1] if lines else cpu_name
    print(f"{cpu_name}, {os.cpu_count()} cores, torch {torch.__version__}\n")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names):
    print_row(*names)
    print("|" + "---|" * len(names))
