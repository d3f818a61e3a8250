"""Measure the audit's recall of injected faults, and how its time grows with the image count.

Run with ``python -m benchmarks.audit STUDY TARGETS``. The ``labels`` study requires cleanlab.
"""

import argparse
import io
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import print_hardware, print_header, print_row
from benchmarks.features import extract_target_features
from benchmarks.fixed_camera import GENERATORS, generate_dataset
from benchmarks.ground_truth import find_targets
from sfda_lightning import audit
from sfda_lightning.choices import AUDIT_MODEL
from sfda_lightning.data import read_data
from sfda_lightning.data.decoding import decode_and_fingerprint_samples
from sfda_lightning.data.duplicates import compute_leak_mask, find_duplicate_groups
from sfda_lightning.probing.label_issues import LabelIssues
from sfda_lightning.probing.probes import score_multi_stage_features
from sfda_lightning.probing.sample_labels import SampleLabels

FLIPPED_FRACTION = 0.05
REPEAT_COUNT = 3
WARMUP_IMAGE_COUNT = 500
FIXED_CAMERA_IMAGE_COUNT = 360
IMAGE_COUNTS = (5000, 50_000)
rng = np.random.default_rng(0)


def resize_and_reencode(image):
    resized = image.resize([int(side * rng.uniform(0.6, 1)) for side in image.size])
    buffer = io.BytesIO()
    resized.save(buffer, "JPEG", quality=int(rng.integers(30, 80)))
    return Image.open(buffer)


def rotate_and_brighten(image, max_degrees):
    rotated = image.rotate(rng.uniform(-max_degrees, max_degrees), Image.Resampling.BILINEAR)
    return ImageEnhance.Brightness(rotated).enhance(rng.uniform(0.8, 1.2))


def crop_and_flip(image, max_fraction):
    size = np.array(image.size) * rng.uniform(1 - max_fraction, 1)
    corner = rng.uniform(0, image.size - size)
    cropped = image.crop((*corner, *(corner + size)))
    return ImageOps.mirror(cropped) if rng.random() < 0.5 else cropped


def crop_and_rotate(image):
    rotated = crop_and_flip(image, 0.2).rotate(90 * rng.integers(4), expand=True)
    return rotate_and_brighten(rotated, 10)


AUGMENTATIONS = {
    "resized and re-encoded": resize_and_reencode,
    "rotated up to 5°, brightness ±20%": partial(rotate_and_brighten, max_degrees=5),
    "rotated up to 15°, brightness ±20%": partial(rotate_and_brighten, max_degrees=15),
    "flipped, cropped up to 10%": partial(crop_and_flip, max_fraction=0.1),
    "flipped, cropped up to 20%": partial(crop_and_flip, max_fraction=0.2),
    "flipped, cropped up to 40%": partial(crop_and_flip, max_fraction=0.4),
    "quarter turns, 10° and 20% crops together": crop_and_rotate,
}


def measure_duplicate_recall(targets):
    """Make three near duplicates of every second image, and count the pairs that share a group."""
    datasets = {target.name: read_data(target).train for target in targets}
    print_header("Three copies of each image", "pairs found", "on the worst target")
    for name, augment in AUGMENTATIONS.items():
        recalls = []
        for dataset in datasets.values():
            rows = range(0, len(dataset), 2)
            samples = [(augment(dataset[row][0]), row % 4) for row in rows for _ in range(3)]
            duplicates = read_data(samples).train
            groups = find_duplicate_groups(
                duplicates, decode_and_fingerprint_samples(duplicates)
            ).view(-1, 3)
            recalls.append((groups == groups.roll(1, 1)).double().mean().item())
        print_row(name, f"{np.mean(recalls):.0%}", f"{min(recalls):.0%}")
    print()
    print_header("With nothing planted", "images in a group", "largest group")
    for name, dataset in datasets.items():
        sizes = find_duplicate_groups(dataset, decode_and_fingerprint_samples(dataset)).bincount()
        print_row(name, f"{sizes[sizes > 1].sum() / len(dataset):.0%}", int(sizes.max()))


def measure_fixed_camera_errors(targets):
    """Count the false matches among separate exposures, of which a third are the test split."""
    paths = [path for target in targets for path in sorted(target.glob("train/*/*"))]
    photos = [Image.open(paths[index]).convert("RGB") for index in rng.permutation(len(paths))[:40]]
    print_header("Fixed camera", "images in a group", "test images called leaks")
    for name in GENERATORS:
        dataset = generate_dataset(name, photos, FIXED_CAMERA_IMAGE_COUNT, rng)
        groups = find_duplicate_groups(dataset, decode_and_fingerprint_samples(dataset))
        sizes = groups.bincount()
        is_training = torch.arange(len(dataset)) % 3 > 0
        leaked_fraction = (
            compute_leak_mask(dataset, groups, is_training)[~is_training].double().mean()
        )
        print_row(name, f"{sizes[sizes > 1].sum() / len(dataset):.0%}", f"{leaked_fraction:.0%}")


def measure_label_recall(targets):
    """Flip K labels, and count them among each method's top K suspects."""
    from cleanlab.rank import get_label_quality_scores

    def rank_by_audit(stages, labels, groups):
        details = score_multi_stage_features(stages, SampleLabels(labels, labels, groups))
        return LabelIssues.from_probe_result(details, labels).suspect_indices

    def rank_by_cleanlab(stages, labels, groups, first_stage=0):
        model = make_pipeline(StandardScaler(), LogisticRegression())
        features = torch.cat(stages[first_stage:], 1)
        with warnings.catch_warnings(action="ignore"):
            probabilities = cross_val_predict(model, features, labels, method="predict_proba")
        return get_label_quality_scores(labels.numpy(), probabilities).argsort().tolist()

    methods = {
        "sfda audit": rank_by_audit,
        "cleanlab, the same stages": rank_by_cleanlab,
        "cleanlab, final features": partial(rank_by_cleanlab, first_stage=-1),
    }
    print_header("Target", "flipped", *methods, "listed with none flipped")
    table = []
    seconds = dict.fromkeys(methods, 0.0)
    for target in targets:
        results, labels, _, groups = extract_target_features(target, [AUDIT_MODEL], with_test=False)
        stages = results[AUDIT_MODEL].stages
        class_count = int(labels.max()) + 1
        flip_count = round(FLIPPED_FRACTION * len(labels))
        hit_counts = dict.fromkeys(methods, 0)
        for _ in range(REPEAT_COUNT):
            flipped_rows = torch.randperm(len(labels))[:flip_count]
            offsets = torch.randint(1, class_count, (flip_count,))
            noisy_labels = labels.clone()
            noisy_labels[flipped_rows] = (labels[flipped_rows] + offsets) % class_count
            for name, rank_suspects in methods.items():
                start_time = time.process_time()
                suspects = rank_suspects(stages, noisy_labels, groups)[:flip_count]
                seconds[name] += time.process_time() - start_time
                hit_counts[name] += len(set(suspects) & set(flipped_rows.tolist()))
        table.append([REPEAT_COUNT * flip_count, *hit_counts.values()])
        flagged_fraction = len(rank_by_audit(stages, labels, groups)) / len(labels)
        print_row(target.name, *table[-1], f"{flagged_fraction:.0%}")
    print_row("all", *np.sum(table, 0), "")
    print_row("seconds", "", *(f"{total:.1f}" for total in seconds.values()), "")


def write_mosaics(tiles, output_directory, image_count):
    """Write 2 × 2 mosaics of random ``tiles``, in ten classes by the index of the first tile."""
    for index in range(image_count):
        mosaic = Image.new("RGB", (64, 64))
        tile_indices = rng.integers(len(tiles), size=4)
        for quadrant, tile_index in enumerate(tile_indices):
            mosaic.paste(tiles[tile_index], (32 * (quadrant % 2), 32 * (quadrant // 2)))
        class_directory = Path(output_directory, str(tile_indices[0] * 10 // len(tiles)))
        class_directory.mkdir(exist_ok=True)
        mosaic.save(class_directory / f"{index}.jpg")


def measure_scaling(targets):
    """Time an uncached audit of distinct mosaics of the targets' images."""
    paths = [path for target in targets for path in sorted(target.glob("train/*/*"))]
    tiles = [Image.open(path).resize((32, 32)) for path in paths]
    print_header("Images", "seconds", "ms an image")
    for image_count in (WARMUP_IMAGE_COUNT, *IMAGE_COUNTS):
        with tempfile.TemporaryDirectory() as directory:
            write_mosaics(tiles, directory, image_count)
            start_time = time.process_time()
            audit(directory, "mobilenetv3_small_100", image_size=64, cache=False, progress=False)
            seconds = time.process_time() - start_time
        if image_count in IMAGE_COUNTS:
            print_row(f"{image_count:,}", f"{seconds:.1f}", f"{1000 * seconds / image_count:.2f}")


def main():
    studies = {
        "copies": measure_duplicate_recall,
        "fixed-camera": measure_fixed_camera_errors,
        "labels": measure_label_recall,
        "scale": measure_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("targets", type=Path, nargs="+")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print_hardware()
    studies[arguments.study](find_targets(*arguments.targets))


if __name__ == "__main__":
    main()
