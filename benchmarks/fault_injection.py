"""Small fine-tuning runs, with sound or faulty settings, for the diagnosis and sweep benchmarks.

A target's test images are split in two. The callback scores one part. The other part is held out:
it gives the accuracy by which a run is judged, and no rule reads it.
"""

import logging
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np
import timm
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from PIL import Image, ImageOps
from sklearn.linear_model import RidgeClassifierCV
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from sfda_lightning import SFDACallback
from sfda_lightning.finetune import FineTuner
from sfda_lightning.finetune.trainer import create_quiet_trainer, silence_lightning
from sfda_lightning.records import read_run_record

CROP_MARGIN = 4
BATCH_SIZE = 16
HELD_OUT_COUNT = 300
RARE_CLASS_FRACTION = 0.1


@dataclass(frozen=True)
class RunSettings:
    """The settings of one run. The rates are None where ``FineTuner`` chooses them."""

    recipe: str = "FineTuner"  # or the optimizer of a ``PlainClassifier``: "AdamW" or "SGD"
    learning_rate: float | None = None
    head_learning_rate: float | None = None
    one_cycle: bool = False  # for ``PlainClassifier``, whose rates are otherwise constant
    epochs: int = 4
    stop_epoch: int | None = None  # stop early without shortening the schedule
    frozen_backbone: bool = False
    frozen_batch_norm: bool = False
    label_noise: float = 0.0  # the fraction of the training labels that are shuffled
    rare_classes: bool = False  # keep ``RARE_CLASS_FRACTION`` of every second class for training
    balanced_sampling: bool = False
    image_size: int = 48
    training_count: int = 240
    validation_count: int = 200
    every_n_steps: int | None = None
    seed: int = 0


class PlainClassifier(LightningModule):
    """An ordinary user's module: a timm model with a random head, and no code of this package."""

    def __init__(self, name, class_count, settings):
        super().__init__()
        options = {"img_size": settings.image_size} if name.startswith("vit") else {}
        self.network = timm.create_model(name, pretrained=True, num_classes=class_count, **options)
        self.network.to(memory_format=torch.channels_last)
        self.network.requires_grad_(not settings.frozen_backbone)
        self.network.get_classifier().requires_grad_(True)
        for key in ("mean", "std"):
            values = torch.tensor(self.network.pretrained_cfg[key])
            self.register_buffer(key, 255 * values[:, None, None])
        self.settings = settings

    def normalize_images(self, images):
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def forward(self, images):
        return self.network(self.normalize_images(images))

    def on_train_epoch_start(self):
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d) and self.settings.frozen_batch_norm:
                layer.eval()

    def training_step(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        head = dict.fromkeys(self.network.get_classifier().parameters())
        backbone = [parameter for parameter in self.parameters() if parameter not in head]
        rates = [self.settings.learning_rate, self.settings.head_learning_rate]
        groups = [{"params": backbone, "lr": rates[0]}, {"params": list(head), "lr": rates[1]}]
        if self.settings.recipe == "SGD":
            optimizer = torch.optim.SGD(groups, momentum=0.9)
        else:
            optimizer = torch.optim.AdamW(groups, fused=True)
        if not self.settings.one_cycle:
            return optimizer
        step_count = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, total_steps=step_count)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class EpochLimit(Callback):
    def __init__(self, stop_epoch):
        self.stop_epoch = stop_epoch

    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch + 1 == self.stop_epoch


class RandomCropDataset(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        size = image.shape[-1] - CROP_MARGIN
        top, left = torch.randint(CROP_MARGIN + 1, (2,))
        return image[:, top : top + size, left : left + size], label


def crop_center(images):
    return images[..., CROP_MARGIN // 2 : -CROP_MARGIN // 2, CROP_MARGIN // 2 : -CROP_MARGIN // 2]


@cache
def read_split(directory, image_size):
    """Return the images and the labels, in a fixed random order."""
    classes = sorted(path.name for path in (directory.parent / "train").iterdir())
    files = np.random.default_rng(0).permutation(sorted(directory.glob("*/*")))[:600]
    padded_size = (image_size + CROP_MARGIN,) * 2
    images = [ImageOps.fit(Image.open(file).convert("RGB"), padded_size) for file in files]
    labels = [classes.index(file.parent.name) for file in files]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.tensor(labels)


def load_training_split(target, settings):
    images, labels = read_split(target / "train", settings.image_size)
    rows = torch.arange(len(labels))
    if settings.rare_classes:
        rank_in_class = (labels[:, None] == labels).tril().sum(1)
        limit = (RARE_CLASS_FRACTION * labels.bincount()[labels]).ceil()
        rows = rows[(labels % 2 == 0) | (rank_in_class <= limit)]
    rows = rows[: settings.training_count]
    labels = labels[rows]
    noisy_count = int(settings.label_noise * len(labels))
    labels[:noisy_count] = labels[:noisy_count].roll(1)  # the rows are in random order
    return images[rows], labels


def load_evaluation_splits(target, settings):
    """Return the validation split, and the held-out split, which does not depend on its size."""
    images, labels = read_split(target / "test", settings.image_size)
    boundary = max(len(labels) - HELD_OUT_COUNT, len(labels) // 2)
    parts = slice(min(boundary, settings.validation_count)), slice(boundary, None)
    return [(crop_center(images[rows]), labels[rows]) for rows in parts]


def count_classes(target):
    return len(list((target / "train").iterdir()))


@torch.no_grad()
def compute_outputs(module, images):
    return torch.cat([module.eval()(batch) for batch in images.split(100)])


@cache
def compute_frozen_accuracy(target, model, image_size, training_count):
    """Return the held-out accuracy of scikit-learn's probe of the pretrained features."""
    settings = RunSettings(image_size=image_size, training_count=training_count)
    images, labels = load_training_split(target, settings)
    test_images, test_labels = load_evaluation_splits(target, settings)[1]
    backbone = PlainClassifier(model, 0, settings)
    train = compute_outputs(backbone, crop_center(images))
    test = compute_outputs(backbone, test_images)
    scale = (train - train.mean(0)).norm(dim=1).mean()
    probe = RidgeClassifierCV(np.logspace(-2, 2, 9)).fit(train / scale, labels)
    return probe.score(test / scale, test_labels)


def build_module(model, class_count, settings):
    if settings.recipe != "FineTuner":
        return PlainClassifier(model, class_count, settings)
    return FineTuner(
        model,
        class_count,
        settings.image_size,
        0.0 if settings.frozen_backbone else settings.learning_rate,
        settings.head_learning_rate,
        batch_norm="frozen" if settings.frozen_batch_norm else None,
    )


def build_training_loader(target, settings):
    images, labels = load_training_split(target, settings)
    dataset = RandomCropDataset(images, labels)
    if not settings.balanced_sampling:
        return DataLoader(dataset, BATCH_SIZE, shuffle=True, drop_last=True)
    sampler = WeightedRandomSampler(1 / labels.bincount()[labels], len(labels))
    return DataLoader(dataset, BATCH_SIZE, sampler=sampler, drop_last=True)


def run_training(target, model, settings):
    """Return what the diagnosis reads, the peak rates, and the accuracies on held-out images."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    start_time = time.process_time()
    frozen_accuracy = compute_frozen_accuracy(
        target, model, settings.image_size, settings.training_count
    )
    seed_everything(settings.seed, verbose=False)
    validation, (test_images, test_labels) = load_evaluation_splits(target, settings)
    module = build_module(model, count_classes(target), settings)
    callback = SFDACallback(every_n_steps=settings.every_n_steps)
    training_loader = build_training_loader(target, settings)
    with silence_lightning(), tempfile.TemporaryDirectory() as directory:
        trainer = create_quiet_trainer(
            default_root_dir=directory,
            max_epochs=settings.epochs,
            callbacks=[callback, EpochLimit(settings.stop_epoch)],
        )
        trainer.fit(module, training_loader, DataLoader(TensorDataset(*validation), 100))
        record = read_run_record(callback.record_path)
    probe_row_count = len(validation[1]) + record["about"].get("training_rows", 0)
    rates = [settings.learning_rate, settings.head_learning_rate]
    if settings.recipe == "FineTuner":
        rates = [median(module.recipe.learning_rates), module.recipe.head_learning_rate]
    predictions = compute_outputs(module.cpu(), test_images).argmax(1)
    return {
        "frozen_accuracy": frozen_accuracy,
        "accuracy": (predictions == test_labels).double().mean().item(),
        "unpredicted_fraction": 1 - torch.isin(test_labels, predictions).double().mean().item(),
        "rates": rates,
        "row_counts": [len(training_loader.dataset), probe_row_count],
        "cpu_seconds": time.process_time() - start_time,
        "confusion": record["errors"]["confusion"],
        "history": callback.history,
    }
