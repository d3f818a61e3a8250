"""What training rows in the fit do to the callback's score, where validation rows are few.

Run with ``python -m benchmarks.training_rows DATA ...``. Each DATA has ``train`` and ``test`` class
directories. The first table compares the frozen probe with triage's and with scikit-learn's. The
second follows runs that memorize their training rows, with true and with shuffled labels.
"""

import argparse
import logging
from pathlib import Path

import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import print_header, print_row
from sfda_lightning import SFDACallback, SFDAMetric, triage
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer, silence_lightning

DRAW_COUNT = 30


def fit_with_both_callbacks(module, *data, **settings):
    """Return the callbacks with validation rows alone, and with training rows."""
    callbacks = [SFDACallback(training_samples=count, save_record=False) for count in (0, None)]
    with silence_lightning():
        create_quiet_trainer(callbacks=list(callbacks), **settings).fit(module, *data)
    return callbacks


def load_tensors(module, dataset):
    images = [module.preprocessing.transform_sample(dataset[row][0]) for row in range(len(dataset))]
    return torch.stack(images), dataset.targets


@torch.no_grad()
def compute_features(module, images):
    return torch.cat([module.eval().features(batch) for batch in images.split(64)])


def print_frozen_probes(path, model, size):
    data = ImageDataModule(path)
    module = FineTuner(model, data.num_classes, size)
    (train, train_labels), (val, val_labels) = (
        (compute_features(module, images), labels)
        for images, labels in (
            load_tensors(module, data.splits.train),
            load_tensors(module, data.splits.val),
        )
    )
    shrinkage = train.shape[1] / (train.shape[1] + len(train))
    refit = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(train, train_labels)
    callbacks = fit_with_both_callbacks(module, data, max_steps=1)
    before, after = (callback.history[0] if callback.history else {} for callback in callbacks)
    print_row(
        path.name,
        f"{len(val)} + {sum(map(len, callbacks[1].metric.training_target))}",
        f"{before['probe_accuracy']:.0%}" if before else "none",
        f"{after['probe_accuracy']:.0%} ± {100 * after['probe_accuracy_error']:.0f}",
        f"{refit.score(val, val_labels):.0%}",
        f"{triage(path, model, image_size=size, progress=False).best.accuracy:.0%}",
    )


def compute_score(features, labels, training=None):
    metric = SFDAMetric()
    metric.update(features, labels)
    if training is not None:
        metric.add_training_rows(*training)
    return metric.compute().item()


def print_memorizing_run(path, model, size, epoch_count, shuffles_labels):
    """Print the run's curve, and the score's mean and deviation over draws of validation rows."""
    torch.manual_seed(0)
    data = ImageDataModule(path)
    module = FineTuner(model, data.num_classes, size, learning_rate=3e-4)
    splits = [
        load_tensors(module, split)
        for split in (data.splits.train, data.splits.val, data.splits.test)
    ]
    if shuffles_labels:
        splits = [(images, labels[torch.randperm(len(labels))]) for images, labels in splits]
    train, val, test = splits
    frozen_features = [compute_features(module, split[0]) for split in (train, test)]
    loaders = (
        DataLoader(TensorDataset(*train), 16, shuffle=True),
        DataLoader(TensorDataset(*val), 64),
    )
    _, callback = fit_with_both_callbacks(module.train(), *loaders, max_epochs=epoch_count)
    final_features = [compute_features(module, split[0]) for split in (train, test)]

    scores = torch.zeros(DRAW_COUNT, 2, 3)  # frozen and final; alone, training rows, unseen rows
    for draw in scores:
        rows, unseen = torch.randperm(len(test[1])).tensor_split([len(val[1])])
        unseen = unseen[: len(train[1])]
        for stage, (training, held_out) in zip(
            draw, (frozen_features, final_features), strict=True
        ):
            fits = None, (training, train[1]), (held_out[unseen], test[1][unseen])
            stage[:] = torch.tensor(
                [compute_score(held_out[rows], test[1][rows], fit) for fit in fits]
            )
    first, last = callback.history[0], callback.history[-1]
    best_score = max(point["score"] for point in callback.history)
    print_row(
        path.name + ", shuffled" * shuffles_labels,
        f"{last['train_loss']:.3f}",
        f"{last['chance']:.3f}",
        f"{first['score']:.3f}, {best_score:.3f}, {last['score']:.3f}",
        f"{sum(point['probe_accuracy'] for point in callback.history) / len(callback.history):.0%}",
        f"{first['probe_accuracy']:.0%}, {last['accuracy']:.0%}",
        ", ".join(finding.kind for finding in callback.diagnosis) or "none",
        *(f"{values.mean():.3f} ± {values.std():.3f}" for values in scores[:, 0, :2].T),
        *(
            f"{values.mean():+.3f} ± {values.std():.3f}"
            for values in (scores[:, 1] - scores[:, 0]).T
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--model", default="convnext_atto.d2_in1k")
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=12, help="0 omits the second table")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch.sfda").setLevel(logging.WARNING)
    model = arguments.model
    size = arguments.image_size
    print_header(
        "Data",
        "validation + training rows",
        "validation alone",
        "callback",
        "scikit-learn",
        "triage",
    )
    for path in arguments.data:
        print_frozen_probes(path, model, size)
    if not arguments.epochs:
        return
    print()
    print_header(
        "Run",
        "training loss",
        "chance",
        "frozen, best and last score",
        "mean probe accuracy",
        "frozen probe, final head",
        "findings",
        "frozen: validation alone",
        "with training rows",
        "gain: validation alone",
        "with training rows",
        "with unseen rows",
    )
    for path in arguments.data:
        for shuffles_labels in (False, True):
            print_memorizing_run(path, model, size, arguments.epochs, shuffles_labels)


if __name__ == "__main__":
    main()
