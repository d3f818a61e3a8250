"""The callbacks' overhead in a ResNet-18 run, with four training images per validation image.

Run with ``python -m benchmarks.callbacks``. The variation between runs exceeds the overhead, so the
hooks are timed within one run. With few ``--validation-images``, ``SFDACallback`` also runs the
model on training rows.
"""

import argparse
import tempfile
import time
from collections import defaultdict

import torch
from lightning.pytorch.profilers import Profiler
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import print_hardware, print_header, print_row
from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.finetune import FineTuner
from sfda_lightning.finetune.trainer import create_quiet_trainer, silence_lightning


class HookProfiler(Profiler):
    def __init__(self):
        super().__init__()
        self.start_times = {}
        self.seconds = defaultdict(float)

    def start(self, action_name):
        self.start_times[action_name] = time.perf_counter()

    def stop(self, action_name):
        self.seconds[action_name] += time.perf_counter() - self.start_times.pop(action_name)

    def sum_seconds(self, *substrings):
        return sum(
            seconds
            for name, seconds in self.seconds.items()
            if all(text in name for text in substrings)
        )


def make_loader(image_count, size, **options):
    labels = torch.arange(image_count) % 10
    images = torch.randint(200, (image_count, 3, size, size)) + 5 * labels[:, None, None, None]
    return DataLoader(TensorDataset(images.byte(), labels), 64, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--validation-images", type=int, help="default: a quarter of --images")
    parser.add_argument("--training-samples", type=int, help="the callback's argument")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    size = arguments.image_size
    epochs = arguments.epochs
    profiler = HookProfiler()
    with tempfile.TemporaryDirectory() as directory, silence_lightning():
        callbacks = [
            SFDACallback(training_samples=arguments.training_samples),
            ReachabilityCallback(),
        ]
        trainer = create_quiet_trainer(
            max_epochs=epochs, callbacks=callbacks, profiler=profiler, default_root_dir=directory
        )
        trainer.fit(
            FineTuner("resnet18.a1_in1k", 10, size),
            make_loader(arguments.images, size, shuffle=True),
            make_loader(arguments.validation_images or arguments.images // 4, size),
        )

    names = ["SFDACallback", "ReachabilityCallback"]
    setup_seconds = {name: profiler.sum_seconds(name, "on_train_start") for name in names}
    hook_seconds = {
        name: (profiler.sum_seconds(name) - setup_seconds[name]) / epochs for name in names
    }
    epoch_seconds = profiler.sum_seconds("run_training_epoch") / epochs - sum(hook_seconds.values())
    print_hardware()
    training_row_count = sum(map(len, callbacks[0].metric.training_target))
    print(f"{size} px, {epoch_seconds:.1f} s an epoch without callbacks")
    print(f"{training_row_count} training rows in the score's fit\n")
    print_header("Callback", "each epoch", "once, before training", "a run of 10 epochs", "of 20")
    for name in names:
        per_epoch = hook_seconds[name] / epoch_seconds
        setup = setup_seconds[name] / epoch_seconds
        totals = [f"{per_epoch + setup / epoch_count:.2%}" for epoch_count in (10, 20)]
        print_row(name, f"{per_epoch:.2%}", f"{setup:.1%} of an epoch", *totals)


if __name__ == "__main__":
    main()
