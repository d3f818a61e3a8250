import json
import math
import random
import re
from collections import Counter
from dataclasses import asdict

import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from sfda_lightning import SFDACallback
from sfda_lightning.callbacks.diagnosis import diagnose
from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.finetune.trainer import create_quiet_trainer

_ORDER = torch.randperm(1797, generator=torch.Generator().manual_seed(0))[:900]
_PIXELS, LABELS = (torch.tensor(array)[_ORDER] for array in load_digits(return_X_y=True))
INPUTS = _PIXELS.float() / 8 - 0.6
TASKS = {
    "classification": (LABELS, 10, functional.cross_entropy),
    "regression": (INPUTS[:, 20:22], 2, functional.mse_loss),
    "multilabel": (
        torch.stack([LABELS % 2, LABELS // 5], 1).float(),
        2,
        functional.binary_cross_entropy_with_logits,
    ),
}


class DigitClassifier(LightningModule):
    """Has only 12 features, so that training improves the score substantially."""

    def __init__(self, rates, task, random_gradients):
        super().__init__()
        torch.manual_seed(0)
        _, output_count, self.criterion = TASKS[task]
        self.early = nn.Sequential(nn.Linear(64, 128), nn.ReLU())
        self.late = nn.Sequential(nn.Linear(128, 12), nn.Tanh())
        self.head = nn.Linear(12, output_count)
        self.rates = rates
        self.random_gradients = random_gradients

    def training_step(self, batch):
        features = self.late(self.early(batch[0]))
        if self.random_gradients and features.requires_grad:
            features.register_hook(torch.randn_like)
        return self.criterion(self.head(features), batch[1])

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        pairs = zip([self.early, self.late, self.head], self.rates, strict=True)
        return torch.optim.Adam({"params": layer.parameters(), "lr": rate} for layer, rate in pairs)


def fit_digits(
    rates=(1e-2, 1e-2, 3e-2), epochs=12, task="classification", label_noise=0.0, **options
):
    """Train on 500 digits, with a fraction `label_noise` of the labels shuffled, and score 400."""
    module = DigitClassifier(rates, task, options.pop("random_gradients", False))
    targets = options.pop("targets", TASKS[task][0]).clone()
    noisy_count = int(500 * label_noise)
    targets[:noisy_count] = targets[torch.randperm(noisy_count)]
    callback = SFDACallback(save_record=False, **{"layer": "late"} | options)
    create_quiet_trainer(max_epochs=epochs, accelerator="cpu", callbacks=[callback]).fit(
        module,
        DataLoader(TensorDataset(INPUTS[:500], targets[:500]), 50, shuffle=True),
        DataLoader(TensorDataset(INPUTS[500:], targets[500:]), 400),
    )
    return callback


def get_kinds(findings):
    return [finding.kind for finding in findings]


def get_mid_run_kinds(history, task="classification"):
    """Return the kinds of the findings reported during training."""
    prefixes = (history[:end] for end in range(len(history) + 1))
    return {finding.kind for prefix in prefixes for finding in diagnose(prefix, task, False)}


@pytest.mark.parametrize("task", TASKS)
def test_healthy_run_no_findings(task):
    callback = fit_digits(task=task, layer=["early", "late"])
    assert callback.history[-1]["gain"] > 0.1
    assert callback.diagnosis == []
    assert not get_mid_run_kinds(callback.history, task)


@pytest.mark.parametrize(
    ("kind", "advice", "is_reported_mid_run", "settings"),
    [
        ("collapsed", "Divide", True, {"rates": (10, 10, 1e-2), "epochs": 5}),
        ("head_lagging", "head's learning", True, {"rates": (2e-4, 2e-4, 1e-6), "epochs": 3}),
        ("not_moving", "backbone's learning", True, {"rates": (1e-8, 1e-8, 0.3), "epochs": 6}),
        ("not_moving", "unfreeze", False, {"rates": (0, 0, 0.3), "epochs": 6}),
        ("not_helping", "frozen", False, {"rates": (2e-4, 2e-4, 0.5), "random_gradients": True}),
        ("still_improving", "twice", False, {"rates": (3e-4, 3e-4, 0.3), "epochs": 4}),
        (
            "freezable_layers",
            "`early`",
            False,
            {"rates": (0, 0.03, 0.03), "layer": ["early", "late"]},
        ),
    ],
)
def test_injected_fault_detection(kind, advice, is_reported_mid_run, settings):
    callback = fit_digits(**settings)
    assert get_kinds(callback.diagnosis)[:1] == [kind]
    assert advice in callback.diagnosis[0].advice
    assert get_mid_run_kinds(callback.history) == ({kind} if is_reported_mid_run else set())


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_collapse_other_tasks(task):
    assert get_kinds(fit_digits(rates=(10, 10, 1e-2), epochs=2, task=task).diagnosis) == [
        "collapsed"
    ]


def test_overfitting_best_epoch():
    callback = fit_digits(label_noise=0.5, epochs=24, every_n_epochs=2)
    best = max(callback.history, key=lambda point: point["accuracy"])
    [finding] = callback.diagnosis
    assert (finding.kind, finding.epoch) == ("overfitting", best["epoch"])
    assert 0 < finding.epoch < 20
    assert f"epoch {best['epoch']:.0f}," in finding.advice


@pytest.mark.parametrize(("probe_accuracy", "blames_labels"), [(0.03, True), (0.15, False)])
def test_label_finding_needs_probe_at_chance(probe_accuracy, blames_labels):
    frozen = {"epoch": 0, "step": 0, "score": 0.026, "chance": 0.025, "score_error": 0.002}
    frozen |= {"probe_accuracy": probe_accuracy, "probe_accuracy_error": 0.07, "gain_error": 0.002}
    last = frozen | {"epoch": 4, "step": 60, "weight_change": 0.02, "feature_change": 1}
    confusion = [(label, label, 2) for label in range(40)]
    findings = diagnose(
        [frozen | {"gain": 0, "gap": 0}, last], "classification", True, confusion=confusion
    )
    assert any("labels" in finding.advice for finding in findings) == blames_labels


@pytest.mark.parametrize(
    ("rates", "expected"), [([1, 8, 9, 8, 6, 4], []), ([1] * 6, ["overfitting"])]
)
def test_overfitting_waits_for_annealing(rates, expected):
    shared = {"score": 0.5, "chance": 0.1, "score_error": 0.02, "accuracy_error": 0.02, "gap": 0}
    accuracies = [0.75, 0.85, 0.65, 0.65, 0.65, 0.65]
    history = [
        shared
        | {"epoch": epoch, "step": 20 * epoch, "accuracy": accuracy, "learning_rate": rate}
        | {"loss": 2 - accuracy, "train_loss": 1 / (1 + epoch), "gain": 0}
        for epoch, (accuracy, rate) in enumerate(zip(accuracies, rates, strict=True))
    ]
    assert get_kinds(diagnose(history, "classification", finished=False)) == expected


def test_noise_reports_label_finding():
    shuffled = LABELS[torch.randperm(900, generator=torch.Generator().manual_seed(1))]
    callback = fit_digits(targets=shuffled)
    assert get_kinds(callback.diagnosis) == ["not_helping"]
    assert "labels" in callback.diagnosis[0].advice
    assert not get_mid_run_kinds(callback.history)


class BatchNormClassifier(LightningModule):
    """A frozen backbone whose initial running statistics suppress 16 inputs that are noise."""

    def __init__(self, updates_statistics):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.BatchNorm1d(80, momentum=0.5), nn.Linear(80, 24))
        self.backbone[0].running_var[64:] = 1e6
        self.backbone[1].weight.data[:, 64:] *= 30
        self.backbone.requires_grad_(False).train(updates_statistics)
        self.head = nn.Linear(24, 10)

    def training_step(self, batch):
        return functional.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.1)


def test_batch_norm_drift_advice_works():
    noise = torch.randn(900, 16, generator=torch.Generator().manual_seed(0))
    inputs = torch.cat([INPUTS, noise], 1)
    callbacks, modules = [], []
    for updates_statistics in (True, False):
        modules.append(BatchNormClassifier(updates_statistics))
        callbacks.append(SFDACallback(head="head", training_samples=0, save_record=False))
        create_quiet_trainer(max_epochs=3, accelerator="cpu", callbacks=callbacks[-1:]).fit(
            modules[-1],
            DataLoader(TensorDataset(inputs[:500], LABELS[:500]), 50),
            DataLoader(TensorDataset(inputs[500:], LABELS[500:]), 400),
        )
    drifted, advised = callbacks
    assert drifted.diagnosis[0].kind == "batch_norm_drift"
    assert "evaluation mode" in drifted.diagnosis[0].advice
    assert "not_moving" not in get_kinds(drifted.diagnosis)
    assert set(get_kinds(advised.diagnosis)) <= {"still_improving"}
    assert advised.history[-1]["accuracy"] > drifted.history[-1]["accuracy"] + 0.1

    initial, final = (module.backbone[0] for module in reversed(modules))
    initial_deviation, deviation = ((norm.running_var + 1e-5).sqrt() for norm in (initial, final))
    shift = final.running_mean / initial_deviation
    expected = (shift**2 + (deviation / initial_deviation).log() ** 2).sqrt().median()
    assert drifted.history[-1]["batch_norm_change"] == pytest.approx(expected.item(), rel=1e-4)
    assert advised.history[-1]["batch_norm_change"] == 0


def test_ignored_classes_are_named():
    callback = SFDACallback(layer="late", save_record=False)
    rows = (LABELS[:500] < 7).nonzero()[:, 0]
    loaders = [
        DataLoader(TensorDataset(INPUTS[part], LABELS[part]), 50)
        for part in (rows, slice(500, None))
    ]
    for loader in loaders:
        loader.dataset.classes = [f"digit {label}" for label in range(10)]
    module = DigitClassifier((1e-2, 1e-2, 3e-2), "classification", random_gradients=False)
    create_quiet_trainer(max_epochs=3, accelerator="cpu", callbacks=[callback]).fit(
        module, *loaders
    )
    [finding] = callback.diagnosis
    assert finding.kind == "ignored_classes"
    assert sorted(re.findall(r"`digit (\d)`", finding.message)) == ["7", "8", "9"]
    assert finding.evidence["rows"] == (LABELS[500:] >= 7).sum()


def make_history(scores, error=0.015, task="classification", **curves):
    """Return one point per epoch, with healthy values for the keys that are not in ``curves``."""
    metric = METRIC_NAMES[task]
    trained = [0] + [1] * len(scores)
    error_keys = [f"{key}_error" for key in ("score", "gain", metric, f"probe_{metric}")]
    return [
        {"epoch": epoch, "step": 20 * epoch, "gap": 0.0, "chance": 0.1, "learning_rate": 1e-3}
        | {"score": score, "gain": score - scores[0], metric: score, f"probe_{metric}": score}
        | {"weight_change": 0.03 * trained[epoch], "feature_change": trained[epoch]}
        | {"loss": 1 - score, "train_loss": 1 - score}
        | dict.fromkeys(error_keys, error)
        | {key: values[epoch] for key, values in curves.items()}
        for epoch, score in enumerate(scores)
    ]


def diagnose_finished(scores, **curves):
    return diagnose(make_history(scores, **curves), "classification", finished=True)


def test_transient_dip_no_findings():
    # A real run of a BatchNorm network, whose running statistics lagged its weights.
    scores = [0.31, 0.15, 0.14, 0.12, 0.12, 0.45, 0.5, 0.51, 0.51, 0.51]
    losses = [3.9, 3.9, 2.8, 1.9, 1.3, 1.0, 0.8, 0.6, 0.5, 0.5]
    assert not get_mid_run_kinds(make_history(scores, train_loss=losses))
    assert diagnose_finished(scores, train_loss=losses) == []
    assert get_mid_run_kinds(make_history(scores, train_loss=[3.9] * 10)) == {"collapsed"}


def test_not_moving_warmup_and_unfreezing():
    for rates, expected in [([0] * 6, set()), (range(6), set()), ([1] * 6, {"not_moving"})]:
        history = make_history([0.5] * 6, weight_change=[1e-6] * 6, learning_rate=rates)
        assert get_mid_run_kinds(history) == expected


def test_fault_duration_in_steps():
    history = make_history([0.8] + [0.1] * 5, epoch=[0, 0.1, 0.2, 0.3, 0.4, 0.5])
    assert not get_mid_run_kinds(history)
    assert get_mid_run_kinds([point | {"step": 20 * point["step"]} for point in history]) == {
        "collapsed"
    }


def test_batch_norm_drift_without_measured_statistics():
    [finding] = diagnose_finished([0.6, 0.3, 0.2], weight_change=[0, 1e-5, 1e-5])
    assert finding.kind == "batch_norm_drift"
    assert "rate" not in finding.advice


@pytest.mark.parametrize(
    ("weight_change", "statistics_change", "expected"),
    [
        (0.03, 0.3, "batch_norm_drift"),
        (0.03, 0.08, "collapsed"),
        (1.0, 6.5, "collapsed"),
        (0.001, 0.0, "collapsed"),
    ],
)
def test_batch_norm_drift_or_learning_rate(weight_change, statistics_change, expected):
    findings = diagnose_finished(
        [0.6, 0.3, 0.2],
        weight_change=[0, weight_change, weight_change],
        batch_norm_change=[0, statistics_change, statistics_change],
    )
    assert get_kinds(findings) == [expected]


def test_batch_norm_drift_recovery():
    changes = {"weight_change": [0, 0.02, 0.06, 0.1, 0.1], "batch_norm_change": [0] + [0.3] * 4}
    [finding] = diagnose_finished([0.6, 0.5, 0.6, 0.6, 0.6], **changes)
    assert (finding.kind, finding.epoch) == ("batch_norm_drift", 1)
    assert diagnose_finished([0.6, 0.5, 0.7, 0.7, 0.7], **changes) == []


def test_batch_norm_drift_requires_a_loss():
    findings = diagnose_finished([0.6] * 4, batch_norm_change=[0, 0.3, 0.3, 0.3])
    assert get_kinds(findings) == ["not_helping"]


def test_frozen_backbone_is_not_told_to_unfreeze():
    constant = {key: [0] * 3 for key in ("weight_change", "feature_change", "learning_rate")}
    assert get_kinds(diagnose_finished([0.6] * 3, **constant)) == ["not_moving"]
    assert diagnose_finished([0.6] * 3, trainable_fraction=[0] * 3, **constant) == []


def test_below_start():
    assert get_kinds(diagnose_finished([0.6, 0.58, 0.54], accuracy=[0.1, 0.5, 0.54])) == [
        "below_start"
    ]
    curves = {"error": 0.06, "accuracy": [0.7, 0.66, 0.62]}
    assert diagnose_finished([0.7, 0.7, 0.69], **curves) == []
    [finding] = diagnose_finished([0.7, 0.7, 0.69], accuracy_change_error=[0.04] * 3, **curves)
    assert finding.kind == "below_start"
    assert finding.evidence == {"start": 0.7, "last": 0.62, "error": 0.04}


def test_ignored_classes_false_positive_rate():
    generator = random.Random(0)
    history = make_history([0.4, 0.6, 0.6])
    false_positive_count = 0
    for _ in range(300):
        class_count, row_count = generator.choice([2, 6, 50]), generator.choice([30, 60, 300])
        labels = generator.choices(range(class_count), k=row_count)
        cells = Counter(
            (label, label if generator.random() < 0.5 else generator.randrange(class_count))
            for label in labels
        )
        confusion = [(*cell, count) for cell, count in cells.items()]
        false_positive_count += bool(diagnose(history, "classification", True, confusion=confusion))
    assert false_positive_count <= 3


def test_ignored_small_classes_are_pooled():
    confusion = [(label, label % 20, 4) for label in range(40)]
    [finding] = diagnose(make_history([0.4, 0.6, 0.6]), "classification", True, confusion=confusion)
    assert "20 of the 40 classes" in finding.message
    assert "and 10 more" in finding.message


def test_bias_only_training_no_findings():
    assert diagnose_finished([0.5, 0.7, 0.7, 0.7], weight_change=[0] * 4) == []


def test_collapse_regression_probe():
    for probe, expected in [([0.5, 0.6, 0.7], False), ([0.7, 0.5, 0.3], True)]:
        history = make_history([0.8, 0.6, 0.5], task="regression", r2=probe, probe_r2=probe)
        assert ("collapsed" in get_kinds(diagnose(history, "regression", True))) == expected


def test_head_lagging_probe_has_more_data():
    def is_lagging(head_accuracy, probe_has_more_data):
        history = make_history(
            [0.8, 0.85, 0.85], 0.005, accuracy=[head_accuracy] * 3, probe_accuracy=[0.97] * 3
        )
        findings = diagnose(history, "classification", True, probe_has_more_data)
        return "head_lagging" in get_kinds(findings)

    assert is_lagging(0.93, probe_has_more_data=False)
    assert not is_lagging(0.93, probe_has_more_data=True)
    assert is_lagging(0.5, probe_has_more_data=True)


def test_head_collapse_constant_features():
    assert get_kinds(diagnose_finished([0.6, 0.7, 0.7], accuracy=[0.6, 0.7, 0.2])) == ["collapsed"]


def test_head_lagging_improved_features():
    assert get_kinds(diagnose_finished([0.4, 0.7, 0.7], accuracy=[0.4, 0.2, 0.2])) == [
        "head_lagging"
    ]


def test_still_improving_annealing_and_recovery():
    rising = [0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.56]
    annealed = [1, 1, 1, 1, 0.5, 0.2, 0]
    assert get_kinds(diagnose_finished(rising)) == ["still_improving"]
    assert diagnose_finished(rising, learning_rate=annealed) == []
    assert diagnose_finished([0.3, 0.2, 0.1, 0.3, 0.15, 0.4, 0.5], learning_rate=annealed) == []


def test_freezable_layers_prefix_only():
    def count_freezable_layers(*changes):
        curves = {f"layer/{name}": [0.5] * 3 for name in "abc"}
        for name, change in zip("abc", changes, strict=True):
            curves[f"weight_change/{name}"] = [change] * 3
        findings = diagnose_finished([0.5, 0.7, 0.7], weight_change=[max(changes)] * 3, **curves)
        return [finding.evidence["layers"] for finding in findings]

    assert count_freezable_layers(0, 1e-5, 0.05) == [2]
    assert count_freezable_layers(0.05, 0, 0.05) == []
    assert count_freezable_layers(0.05, 0.05, 5) == []


def test_head_lagging_low_train_loss_advice():
    [finding] = diagnose_finished(
        [0.6, 0.8, 0.8], accuracy=[0.1, 0.5, 0.5], train_loss=[1, 0.5, 0.01]
    )
    assert finding.kind == "head_lagging"
    assert "labeled" in finding.advice


def test_head_lagging_exploded_weights_advice():
    [finding] = diagnose_finished(
        [0.9, 0.9, 0.9], accuracy=[0.1, 0.2, 0.2], weight_change=[0, 550, 700]
    )
    assert finding.advice == "Divide the learning rate by 10."


def test_divergence_reported_immediately():
    history = [*make_history([0.6]), {"epoch": 0.5, "step": 10, "score": 0.0, "diverged": 1.0}]
    [finding] = diagnose(history, "classification", False)
    assert (finding.kind, finding.epoch) == ("collapsed", 0.5)


def test_not_helping_preconditions():
    assert get_kinds(diagnose_finished([0.6] * 4)) == ["not_helping"]
    assert diagnose_finished([0.6] * 4, error=0.15) == []
    assert diagnose_finished([0.995] * 4, error=0.002) == []
    assert diagnose_finished([0.995] * 4, error=0.002, weight_change=[1e-6] * 4) == []
    assert diagnose_finished([0.6]) == []
    assert (
        diagnose_finished([0.6] * 2, step=[0, 2], accuracy=[0.1] * 2, weight_change=[0, 1e-6]) == []
    )


def test_missing_frozen_point():
    def diagnose_resumed(scores):
        history = [
            {key: value for key, value in point.items() if "gain" not in key}
            for point in make_history(scores)
        ]
        return get_kinds(diagnose(history[1:], "classification", True))

    assert diagnose_resumed([0.6] * 4) == []
    assert diagnose_resumed([0.6, 0.7, 0.5, 0.2]) == ["collapsed"]


def test_false_positive_rate():
    generator = random.Random(0)
    false_positive_count = 0
    for _ in range(200):
        error = generator.choice([0.005, 0.02, 0.05])
        epochs = generator.randint(6, 20)
        true_scores = [0.8 - 0.4 * math.exp(-8 * epoch / epochs) for epoch in range(epochs + 1)]
        scores = [generator.gauss(value, error) for value in true_scores]
        accuracies = [generator.gauss(value, error) for value in true_scores]
        history = make_history(scores, error, accuracy=accuracies)
        false_positive_count += bool(
            get_mid_run_kinds(history) or diagnose(history, "classification", True)
        )
    assert false_positive_count <= 10


def make_random_history(generator, task):
    point_count = generator.randint(0, 8)
    metric = METRIC_NAMES[task]
    keys = [metric, f"probe_{metric}", "loss", "train_loss", "layer/a", "layer/b"]
    curves = {key: [generator.random() for _ in range(point_count)] for key in keys}
    for key in [
        "weight_change",
        "feature_change",
        "weight_change/a",
        "learning_rate",
        "batch_norm_change",
    ]:
        curves[key] = [generator.choice([0, 1e-6, 1e-3, 0.1, 1, 99]) for _ in range(point_count)]
    scores = [generator.choice([0.1, 0.5, 0.51, 0.8, 1.0]) for _ in range(point_count)]
    history = make_history(scores, generator.choice([0, 0.01, 0.1]), task, **curves)
    for point in history:
        for key in generator.sample(sorted(point), generator.choice([0, 0, 1, 8])):
            if generator.random() < 0.5:
                del point[key]
            else:
                point[key] = generator.choice([math.nan, math.inf])
    return history


def test_random_history_invariants():
    generator = random.Random(0)
    seen_kinds = set()
    severity_order = ["batch_norm_drift", "collapsed", "overfitting", "below_start"]
    severity_order += ["head_lagging", "not_moving", "not_helping"]
    severity_order += ["still_improving", "freezable_layers"]
    exclusive_kinds = {"overfitting", "not_moving", "not_helping", "still_improving"}
    for _ in range(3000):
        task = generator.choice(list(TASKS))
        finished = generator.random() < 0.8
        findings = diagnose(make_random_history(generator, task), task, finished)
        kinds = get_kinds(findings)
        advice = " ".join(finding.advice for finding in findings).lower()
        json.dumps(list(map(asdict, findings)), allow_nan=False)
        assert not any("nan" in finding.message for finding in findings)
        assert kinds == sorted(set(kinds), key=severity_order.index)
        assert not ("divide the" in advice and "multiply" in advice)
        assert len(exclusive_kinds.intersection(kinds)) < 2
        seen_kinds.update(kinds)
    assert seen_kinds == set(severity_order)
