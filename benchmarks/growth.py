"""Measure how the time of audit, triage, ``predict`` and ``test`` grows with the image count.

Run with ``python -m benchmarks.growth SOURCE``. The JPEGs are made from the class directories
under SOURCE. The model is small, so that the overhead around the forward pass is visible.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import print_hardware, print_header, print_row
from benchmarks.photographs import write_photographs
from sfda_lightning import audit, triage
from sfda_lightning.deploy import evaluate, predict
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer, silence_lightning

MODEL = "mobilenetv3_small_100.lamb_in1k"
IMAGE_SIZE = 96
JPEG_SIZE = (320, 240)
WARMUP_IMAGE_COUNT = 80


def time_jobs(source, image_count, clock):
    """Return each job's duration in seconds, on ``image_count`` generated images."""
    with tempfile.TemporaryDirectory() as directory:
        target = Path(directory, "images")
        write_photographs(source, target / "train", image_count, JPEG_SIZE)
        for path in sorted(target.glob("train/*/*"))[::5]:
            class_directory = target / "test" / path.parent.name
            class_directory.mkdir(parents=True, exist_ok=True)
            path.rename(class_directory / path.name)
        data = ImageDataModule(target, val_fraction=0)
        module = FineTuner(MODEL, data.num_classes, image_size=IMAGE_SIZE)
        checkpoint = Path(directory, "model.ckpt")
        with silence_lightning():
            trainer = create_quiet_trainer(max_steps=2)
            trainer.fit(module, data)
            trainer.save_checkpoint(checkpoint, weights_only=False)
        paths = {"cache": Path(directory, "cache"), "config": Path(directory, "best.yaml")}
        run_triage = partial(triage, target, MODEL, image_size=IMAGE_SIZE, **paths)
        jobs = {
            "audit": partial(audit, target, MODEL, image_size=IMAGE_SIZE, cache=False),
            "triage --no-audition": partial(run_triage, audition=False),
            "the audition after it": partial(run_triage, audition=True),
            "predict": partial(predict, checkpoint, target),
            "test, on a fifth of them": partial(evaluate, checkpoint, target),
        }
        seconds = {}
        for name, run_job in jobs.items():
            start_time = clock()
            result = run_job(progress=False)
            seconds[name] = clock() - start_time
            if getattr(result, "failed", None):
                raise SystemExit(result.failed)
        return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--images", type=int, default=500, help="and then ten times as many")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.processor_time else time.perf_counter
    image_counts = arguments.images, 10 * arguments.images
    print_hardware()
    time_jobs(arguments.source, WARMUP_IMAGE_COUNT, clock)
    small, large = (time_jobs(arguments.source, count, clock) for count in image_counts)
    print_header("Job", *(f"{count:,} images" for count in image_counts), "growth")
    for job, seconds in small.items():
        print_row(job, f"{seconds:.1f} s", f"{large[job]:.1f} s", f"{large[job] / seconds:.1f}×")


if __name__ == "__main__":
    main()
