"""Compare frozen triage with a plain timm loop, at 224 px on JPEGs of 1024 × 768 pixels.

Run with ``python -m benchmarks.triage SOURCE``. The JPEGs are made from the class directories
under SOURCE. ``--images 4000`` is ten times the default size.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.baseline import compute_sklearn_sfda
from benchmarks.common import print_hardware, print_header, print_row
from benchmarks.ground_truth import LIGHT_BACKBONES
from benchmarks.photographs import write_photographs
from sfda_lightning import triage

IMAGE_SIZE = 224


def extract_with_timm(directory, models, batch_size, worker_count):
    """Return a pair of features and labels for each model."""
    outputs = []
    for name in models:
        has_fixed_size = timm.get_pretrained_cfg(name).fixed_input_size
        options = {"img_size": IMAGE_SIZE} if has_fixed_size else {}
        model = timm.create_model(name, pretrained=True, num_classes=0, **options).eval()
        config = timm.data.resolve_model_data_config(model)
        config["input_size"] = (3, IMAGE_SIZE, IMAGE_SIZE)
        dataset = ImageFolder(directory, timm.data.create_transform(**config))
        loader = DataLoader(dataset, batch_size, num_workers=worker_count)
        with torch.no_grad():
            outputs.append((torch.cat([model(images) for images, _ in loader]), dataset.targets))
    return outputs


def time_call(function, *arguments, **keywords):
    """Return the wall-clock and CPU seconds, including child processes, and the call's result."""
    wall_start = time.perf_counter()
    cpu_start = sum(os.times()[:4])
    result = function(*arguments, **keywords)
    return torch.tensor([time.perf_counter() - wall_start, sum(os.times()[:4]) - cpu_start]), result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--models", nargs="+", default=LIGHT_BACKBONES[:6], help="timm names")
    parser.add_argument("--batch-size", type=int, default=64, help="of the plain loop")
    parser.add_argument("--workers", type=int, default=0, help="of the plain loop's DataLoader")
    arguments = parser.parse_args()
    models = arguments.models
    for name in models:  # so that no timing includes a download
        timm.create_model(name, pretrained=True)
    print_hardware()
    print(f"{arguments.images:,} images; {', '.join(models)}\n")
    print_header("Run", "time", "processor time", "speed-up")

    def print_times(name, times):
        speedup = baseline_times[0] / times[0]
        print_row(name, *(f"{seconds:.1f} s" for seconds in times), f"{speedup:.1f}×")

    with tempfile.TemporaryDirectory() as directory:
        image_directory = Path(directory, "images")
        write_photographs(arguments.source, image_directory, arguments.images)
        baseline_times, outputs = time_call(
            extract_with_timm, image_directory, models, arguments.batch_size, arguments.workers
        )
        print_times("plain loop, features only", baseline_times)
        scoring_times, _ = time_call(lambda: [compute_sklearn_sfda(*output) for output in outputs])
        print_times("plain loop, scored by scikit-learn", baseline_times + scoring_times)
        for cache_state in ("cold", "cached"):
            times, ranking = time_call(
                triage,
                image_directory,
                models,
                image_size=IMAGE_SIZE,
                max_samples=arguments.images,
                audition=False,
                cache=Path(directory, "cache"),
                accelerator="cpu",
                progress=False,
            )
            if ranking.failed:
                raise SystemExit(ranking.failed)
            print_times(f"triage --no-audition, {cache_state}", times)


if __name__ == "__main__":
    main()
