"""With few validation rows, the score's classifier also learns from training rows."""

import copy
import logging
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, one_hot
from torch.utils.data import Dataset, Subset, SubsetRandomSampler, TensorDataset, default_collate

from sfda_lightning import SFDACallback, SFDAMetric
from sfda_lightning.callbacks.capture.training_data import compute_default_row_count
from sfda_lightning.callbacks.diagnosis import diagnose
from sfda_lightning.finetune import ImageDataModule
from sfda_lightning.finetune.training.batches import PreprocessedDataset
from sfda_lightning.records import compute_unconfirmed_score_drop, read_runs
from sfda_lightning.report.verdicts.comparison import group_comparable_runs
from sfda_lightning.report.verdicts.verdict import describe_score_change
from tests.callbacks.helpers import (
    TRAIN,
    VAL,
    Net,
    NoisyDataset,
    StreamDataset,
    assert_same_weights,
    compute_expected_score,
    fit_module,
    make_train_loader,
    make_val_loader,
)
from tests.finetune.helpers import fit_fine_tuner, save_timm_model
from tests.helpers import make_blobs, write_class_directories

SMALL_VAL = TensorDataset(*VAL[:41])
ALL_ROWS = TensorDataset(*map(torch.cat, zip(SMALL_VAL.tensors, TRAIN.tensors, strict=True)))


def compute_score_with_training_rows(module, val, train, **options):
    body = copy.deepcopy(module.body).eval()
    metric = SFDAMetric(sync_on_compute=False, **options)
    metric.update(body(2 * val.tensors[0]), val.tensors[1])
    metric.add_training_rows(body(2 * train.tensors[0]), train.tensors[1])
    return metric.compute().item()


def fit_callback(module=None, train=None, val=SMALL_VAL, others=(), options=None, **settings):
    callback = SFDACallback(**options or {})
    val = make_val_loader(val) if isinstance(val, Dataset) else val
    settings = {"max_epochs": 1} | settings
    trainer, module = fit_module([*others, callback], module, train, val, **settings)
    return callback, trainer, module


def count_training_rows(callback):
    return sum(map(len, callback.metric.training_target))


def assert_uses_training_rows(callback, module, val=SMALL_VAL, train=TRAIN, **options):
    expected = compute_score_with_training_rows(module, val, train, **options)
    assert callback.history[-1]["score"] == pytest.approx(expected, abs=1e-5)


class TransformedDataset(Dataset):
    def __init__(self, rows, transform=None, **attributes):
        self.rows = rows
        self.transform = transform
        vars(self).update(attributes)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        inputs, label = self.rows[index]
        return self.transform(inputs) if self.transform else inputs, label


class AlwaysNoisyDataset(TransformedDataset):
    """Another type than the validation set's, so its augmentation cannot be disabled."""

    def __getitem__(self, index):
        inputs, label = self.rows[index]
        return inputs + vars(self).get("scale", 0.7) * torch.randn(10), label


def mix_batch(inputs, labels):
    targets = one_hot(labels, 3).float()
    return (inputs + inputs.roll(1, 0)) / 2, (targets + targets.roll(1, 0)) / 2


class MixupNet(Net):
    def training_step(self, batch, batch_idx):
        return self.compute_loss(mix_batch(*batch))


class DictNet(Net):
    def training_step(self, batch, batch_idx):
        return self.compute_loss(list(batch.values()) if isinstance(batch, dict) else batch)


def test_default_uses_training_rows():
    callback, trainer, module = fit_callback(max_epochs=2)
    expected = compute_score_with_training_rows(Net(), SMALL_VAL, TRAIN)
    assert callback.frozen_score == pytest.approx(expected, abs=1e-5)
    assert_uses_training_rows(callback, module)
    assert pickle.loads(pickle.dumps(callback)).metric.compute() == callback.history[-1]["score"]
    assert callback.metric.compute_details().confidences.shape == (2, 41)
    (logged,) = trainer.validate(module, make_val_loader(SMALL_VAL), verbose=False)
    assert logged["sfda/score"] == compute_expected_score(module, SMALL_VAL)


def test_training_is_unchanged():
    def make_loader():
        return make_train_loader(NoisyDataset(), generator=torch.Generator().manual_seed(1))

    callback, _, module = fit_callback(train=make_loader(), max_epochs=2)
    assert count_training_rows(callback) > 90
    assert_same_weights(module, fit_module([], None, make_loader(), make_val_loader(SMALL_VAL))[1])


@pytest.mark.parametrize(
    "options",
    [{"training_samples": 0}, {"variant": "released"}, {"dataloader": make_val_loader(SMALL_VAL)}],
)
def test_options_without_training_rows(options):
    callback, _, module = fit_callback(options=options)
    variant = options.get("variant", "heldout")
    assert callback.history[-1]["score"] == compute_expected_score(
        module, SMALL_VAL, variant=variant
    )


@pytest.mark.parametrize(
    "options", [{"training_samples": -1}, {"training_samples": 9, "variant": "paper"}]
)
def test_invalid_training_samples(options):
    with pytest.raises(ValueError, match="training_samples"):
        SFDACallback(**options)


@pytest.mark.parametrize(
    "case",
    [
        "transform",
        "mixup in collate",
        "mixup in step",
        "same dataset",
        "sampler",
        "paths",
        "groups",
    ],
)
def test_training_loader_designs(case):
    """Each design gives the score of the plain training rows, without the validation rows."""
    paths = [f"{row}.png" for row in range(140)]
    noisy_copy = TensorDataset(ALL_ROWS.tensors[0].clone(), ALL_ROWS.tensors[1])
    noisy_copy.tensors[0][:41] += torch.randn(41, 10, generator=torch.Generator().manual_seed(0))
    settings = {
        "transform": {
            "train": make_train_loader(
                Subset(TransformedDataset(TRAIN, torch.randn_like), range(99))
            ),
            "val": TransformedDataset(SMALL_VAL),
        },
        "mixup in collate": {
            "train": make_train_loader(collate_fn=lambda rows: mix_batch(*default_collate(rows)))
        },
        "mixup in step": {"module": MixupNet()},
        "same dataset": {
            "train": make_train_loader(ALL_ROWS, drop_last=True),
            "val": Subset(ALL_ROWS, range(41)),
        },
        "sampler": {
            "train": make_train_loader(
                ALL_ROWS, shuffle=False, sampler=SubsetRandomSampler(range(41, 140))
            ),
            "val": make_val_loader(ALL_ROWS, sampler=range(41)),
        },
        "paths": {
            "train": make_train_loader(TransformedDataset(noisy_copy, paths=paths)),
            "val": TransformedDataset(SMALL_VAL, paths=paths[:41]),
        },
        "groups": {
            "train": make_train_loader(TransformedDataset(noisy_copy, groups=torch.arange(140))),
            "val": TransformedDataset(SMALL_VAL, groups=torch.arange(41)),
        },
    }[case]
    callback, _, module = fit_callback(**settings)
    assert count_training_rows(callback) == 99
    if case != "groups":  # which corrects for small classes by another formula
        assert_uses_training_rows(callback, module)


def test_near_duplicates_are_dropped():
    callback, _, _ = fit_callback(train=make_train_loader(AlwaysNoisyDataset(ALL_ROWS, scale=0.05)))
    is_usable = callback.state_dict()["training_rows"]["is_usable"]
    assert not any(is_usable[:41])
    assert sum(is_usable[41:]) > 90


def test_classes_missing_from_validation():
    val = TensorDataset(*SMALL_VAL[SMALL_VAL.tensors[1] < 2])
    callback, _, module = fit_callback(val=val)
    assert callback.history[-1]["chance"] == 0.5
    assert_uses_training_rows(callback, module, val, TensorDataset(*TRAIN[TRAIN.tensors[1] < 2]))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("stream", "cannot be read by index"),
        ("same rows", "overlaps the scored rows"),
        ("shared samples", "overlaps the scored rows"),
        ("layout", "raised KeyError"),
        ("preprocessing", "another mean or variance"),
        ("class names", "different `classes`"),
        ("labels", "their labels may differ"),
    ],
)
def test_fallback_to_validation_rows(case, reason, caplog):
    inputs, labels = TRAIN.tensors
    separated = [
        TensorDataset(x + 4 * torch.eye(10)[y], y) for x, y in (SMALL_VAL.tensors, TRAIN.tensors)
    ]
    relabeled = TensorDataset(separated[1].tensors[0], (labels + 1) % 3)
    train, val = {
        "stream": (StreamDataset(TRAIN), SMALL_VAL),
        "same rows": (SMALL_VAL, SMALL_VAL),
        "shared samples": (AlwaysNoisyDataset(SMALL_VAL), TransformedDataset(SMALL_VAL)),
        "layout": ([{"a": x, "b": y} for x, y in TRAIN], SMALL_VAL),
        "preprocessing": (TensorDataset(50 * inputs + 100, labels), SMALL_VAL),
        "class names": (
            TransformedDataset(TRAIN, classes=list("abc")),
            TransformedDataset(SMALL_VAL, classes=list("acd")),
        ),
        "labels": (relabeled, separated[0]),
    }[case]
    module = DictNet() if case == "layout" else Net()
    with caplog.at_level(logging.INFO, "lightning.pytorch.sfda"):
        logging.getLogger("lightning.pytorch.sfda").addHandler(caplog.handler)
        callback, _, _ = fit_callback(module, make_train_loader(train, shuffle=False), val)
        logging.getLogger("lightning.pytorch.sfda").removeHandler(caplog.handler)
    assert reason in caplog.text
    assert callback.history[-1]["score"] == compute_expected_score(
        module, getattr(val, "rows", val)
    )


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_other_tasks(task):
    def convert_targets(rows):
        values = rows.tensors[0][:, :3]
        return TensorDataset(
            rows.tensors[0], values if task == "regression" else (values > 0).float()
        )

    class TaskNet(Net):
        def compute_loss(self, batch):
            loss = mse_loss if task == "regression" else binary_cross_entropy_with_logits
            return loss(self.last(self.body(2 * batch[0])), batch[1])

    train, val = convert_targets(TRAIN), convert_targets(SMALL_VAL)
    callback, _, module = fit_callback(TaskNet(), make_train_loader(train), val)
    assert_uses_training_rows(callback, module, val, train, task=task)


def test_averaged_weights():
    module = Net()
    module.body[1] = nn.Identity()  # no buffers to average
    callback, _, _ = fit_callback(module, others=[WeightAveraging()])
    assert_uses_training_rows(callback, module)  # the fit ends by loading the averaged weights


def test_forward_pass_budget():
    """At 5,000 training rows, a point runs the model on 1% as many, and loads none of them."""
    loaded_rows = []
    evaluated_counts = []

    class CountingDataset(TensorDataset):
        def __getitem__(self, index):
            loaded_rows.append(index)
            return super().__getitem__(index)

    class CountingNet(Net):
        def validation_step(self, batch):
            evaluated_counts.append(len(batch[0]))
            self.compute_loss(batch)

    inputs, labels = make_blobs([1687] * 3, 10, separation=2, dtype=torch.float32)
    is_val = torch.arange(len(labels)) % 83 == 0
    train = make_train_loader(CountingDataset(inputs[~is_val], labels[~is_val]), batch_size=1000)
    totals = []
    for epoch_count in (1, 2):
        loaded_rows.clear()
        evaluated_counts.clear()
        fit_callback(
            CountingNet(),
            train,
            TensorDataset(inputs[is_val], labels[is_val]),
            max_epochs=epoch_count,
        )
        totals.append(torch.tensor([len(loaded_rows), sum(evaluated_counts)]))
    assert (totals[1] - totals[0]).tolist() == [5000, 61 + 50]


@pytest.mark.parametrize(
    ("epoch_rows", "scored_rows", "expected"),
    [(240, 60, 240), (1600, 400, 600), (4000, 60, 200), (5000, 200, 0), (10**6, 60, 940)],
)
def test_default_row_count(epoch_rows, scored_rows, expected):
    assert compute_default_row_count(epoch_rows, scored_rows, 1000) == expected


class MemorizingNet(Net):
    """Adds to a constant backbone a trained vector for each training row, whose id is column 0."""

    def __init__(self, row_count):
        super().__init__()
        self.body = nn.Embedding(row_count, 32, _weight=torch.zeros(row_count, 32))
        self.join = nn.Identity()
        self.last = nn.Linear(32, 4)

    def compute_loss(self, batch):
        features = self.join(batch[0][:, 1:] + self.body(batch[0][:, 0].long()))
        return cross_entropy(self.last(features), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(
            [{"params": self.body.parameters(), "lr": 0.3}, {"params": self.last.parameters()}],
            0.03,
        )


@pytest.mark.parametrize("shuffles_labels", [False, True])
def test_memorizing_run(shuffles_labels):
    """No validation feature changes, so the features get neither better nor worse."""
    generator = torch.Generator().manual_seed(0)
    features, labels = make_blobs([100] * 4, 32, separation=2.2, dtype=torch.float32)
    order = torch.randperm(400, generator=generator)
    inputs = torch.cat([torch.arange(400.0)[:, None], features[order]], 1)
    labels = labels[torch.randperm(400, generator=generator) if shuffles_labels else order]
    train = make_train_loader(TensorDataset(inputs[100:], labels[100:]), batch_size=100)
    val = TensorDataset(inputs[:100], labels[:100])
    callback, _, _ = fit_callback(
        MemorizingNet(400), train, val, options={"layer": "join"}, max_epochs=5
    )
    first, last = callback.history[0], callback.history[-1]
    assert count_training_rows(callback) == 300
    assert last["train_loss"] < 0.02
    if shuffles_labels:
        assert all(point["score"] < 0.26 for point in callback.history)
        assert all(point["probe_accuracy"] < 0.33 for point in callback.history)
    else:
        assert last["gain"] < -0.1
        assert last["margin_without_training"] == first["margin_without_training"]
        assert "fell" not in describe_score_change(first, last)
        assert "collapsed" not in [finding.kind for finding in callback.diagnosis]


@pytest.mark.parametrize(
    ("margins", "expected"),
    [
        ([0.3, 0.2], 0.1),
        ([0.3, 0.3], 0.1),
        ([0.2, 0.1], 0.0),
        ([0.05, 0.0], 0.0),
        ([0.5, 0.2], 0.0),
    ],
)
def test_unconfirmed_score_drop(margins, expected):
    start = {"score": 0.5, "chance": 0.1, "margin_without_training": 0.2}
    end = {"score": 0.1 + margins[0], "chance": 0.1, "margin_without_training": margins[1]}
    drop = compute_unconfirmed_score_drop(start, end)
    assert drop == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("final_margin", "is_collapsed"), [(0.5, False), (0.2, True)])
def test_diagnosis_needs_confirmed_drop(final_margin, is_collapsed):
    frozen = {"epoch": 0, "score": 0.8, "margin_without_training": 0.5}
    last = {"epoch": 5, "score": 0.4, "margin_without_training": final_margin}
    shared = {"chance": 0.1, "gap": 0, "score_error": 0.01, "gain_error": 0.01}
    findings = diagnose([frozen | shared, last | shared], "classification", finished=True)
    assert ("collapsed" in [finding.kind for finding in findings]) == is_collapsed


@pytest.mark.parametrize(("stored_count", "requested_count"), [(0, None), (50, 0)])
def test_resume_keeps_rows(stored_count, requested_count):
    options = {"training_samples": stored_count}
    fit_callback(options=options)[1].save_checkpoint("run.ckpt")
    options = {"training_samples": requested_count}
    callback, _, _ = fit_callback(options=options, ckpt_path="run.ckpt", max_epochs=2)
    assert count_training_rows(callback) == stored_count
    assert callback.history[-1]["gain"] == callback.history[-1]["score"] - callback.frozen_score


def test_resume_with_other_training_data():
    fit_callback()[1].save_checkpoint("run.ckpt")
    train = TensorDataset(*VAL[100:199])
    with pytest.warns(UserWarning, match="with other training rows"):
        callback, _, module = fit_callback(
            train=make_train_loader(train), ckpt_path="run.ckpt", max_epochs=2
        )
    assert len(callback.history) == 3
    assert "gain" not in callback.history[-1]
    assert_uses_training_rows(callback, module, train=train)


def test_report_groups_by_training_rows():
    paths = []
    for seed, row_count in enumerate([60, 60, 0]):
        generator = torch.Generator().manual_seed(seed)
        train = make_train_loader(generator=generator, batch_size=20 + seed, drop_last=True)
        paths.append(
            fit_callback(train=train, options={"training_samples": row_count})[0].record_path
        )
    first, second = group_comparable_runs(read_runs(paths))
    assert len(first.runs) == 2
    assert "with 60 training rows in the fit" in first.runs[0].sfda_records[0]["description"]
    assert "other training rows, 0 here and 60 there" in second.reason


def test_datamodule_rows_are_not_augmented():
    callback = SFDACallback()
    data = ImageDataModule(write_class_directories(Path("images")))
    backbone = save_timm_model("backbone", "test_resnet")
    module, _ = fit_fine_tuner(backbone, data, callbacks=[callback])
    images, _ = zip(*PreprocessedDataset(data.splits.train, module.preprocessing), strict=True)
    is_usable = callback.state_dict()["training_rows"]["is_usable"]
    expected = module.eval().features(torch.stack(images))[torch.tensor(is_usable)]
    torch.testing.assert_close(callback.metric.training_features[0], expected, atol=1e-4, rtol=1e-4)
