"""The auxiliary statistics that the diagnosis and the report use."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import confusion_matrix
from torch.utils.data import Subset, TensorDataset

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.callbacks.statistics.uncertainty import (
    SCORE_INFLATION,
    compute_clustered_standard_error,
    compute_jackknife_error,
)
from sfda_lightning.functional import sfda_details
from sfda_lightning.records import read_run_record
from tests.callbacks.helpers import (
    TRAIN,
    VAL,
    Net,
    assert_same_weights,
    compute_expected_score,
    fit_module,
    make_val_loader,
)
from tests.helpers import make_blobs

X, Y = VAL.tensors


def test_every_n_steps():
    callback = SFDACallback(every_n_steps=4)
    logger = CSVLogger("logs")
    _, module = fit_module([callback], logger=logger)
    assert [point["step"] for point in callback.history] == [0, 4, 8, 9, 12, 16, 18]
    assert callback.history[1]["score"] == compute_expected_score(fit_module([], max_steps=4)[1])
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    logged = [float(row["sfda/score"]) for row in rows if row["sfda/score"]]
    assert logged == pytest.approx([point["score"] for point in callback.history])
    assert_same_weights(module, fit_module([])[1])


def test_logged_changes_rates_and_loss():
    class TwoRateNet(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(
                [
                    {"params": self.body.parameters(), "lr": 0.03},
                    {"params": self.last.parameters()},
                ],
                0.1,
            )

    class LossRecorder(Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            losses.append(outputs["loss"].item())

    losses = []
    callback = SFDACallback()
    initial = Net().eval()
    _, module = fit_module([callback, LossRecorder()], TwoRateNet())
    point = callback.history[-1]
    initial_weight = initial.body[0].weight
    weight_change = (module.body[0].weight - initial_weight).norm() / initial_weight.norm()
    before, after = initial.body(2 * X), module.body.eval()(2 * X)
    before, after = before - before.mean(0), after - after.mean(0)
    feature_change = (after - before).norm() / before.norm()
    assert point["weight_change"] == pytest.approx(weight_change.item(), rel=1e-4)
    assert point["feature_change"] == pytest.approx(feature_change.item(), rel=0.15)
    assert (point["learning_rate"], point["head_learning_rate"]) == (0.03, 0.1)
    assert point["train_loss"] == pytest.approx(sum(losses[9:]) / 9)
    accuracy = point["accuracy"]
    assert point["accuracy_error"] == pytest.approx((accuracy * (1 - accuracy) / 200) ** 0.5)


@pytest.mark.parametrize("separation", [0.7, 2])
def test_score_error_coverage(separation):
    features, labels = make_blobs([4000] * 3, 10, separation=separation, dtype=torch.float32)
    scores, errors = [], []
    for rows in torch.randperm(12000, generator=torch.Generator().manual_seed(0)).view(80, 150):
        result = sfda_details(features[rows], labels[rows])
        scores.append(result.score.item())
        sample_scores = result.contributions / result.weights
        errors.append(
            compute_clustered_standard_error(sample_scores, result.weights, torch.arange(150))
        )
    scores = torch.tensor(scores)
    errors = SCORE_INFLATION * torch.tensor(errors)
    assert ((scores - scores.mean()).abs() < 1.96 * errors).float().mean() >= 0.85
    assert errors.mean() < 1.6 * scores.std()


def test_standard_error_grouped_duplicates():
    values = torch.rand(400, generator=torch.Generator().manual_seed(1))
    expected = (values.std() / 20).item()
    values = values.repeat(4)
    groups = torch.arange(400).repeat(4)
    assert compute_clustered_standard_error(values, torch.ones(1600), groups) == pytest.approx(
        expected, rel=1e-4
    )
    error = compute_jackknife_error(lambda masks: (masks * values).sum(1) / masks.sum(1), groups)
    assert error == pytest.approx(expected, rel=0.4)


def test_record_errors():
    dataset = TensorDataset(X, Y)
    dataset.classes = ["ant", "bee", "cat"]
    dataset.samples = [(f"images/{row}.png", 0) for row in range(201)]
    rows = list(range(200, 50, -1))
    callback = SFDACallback()
    _, module = fit_module([callback], val=make_val_loader(Subset(dataset, rows)), max_epochs=1)
    errors = read_run_record(callback.record_path)["errors"]
    predicted = module.last(module.body.eval()(2 * X)).argmax(1)
    expected = confusion_matrix(Y[rows], predicted[rows])
    assert errors["confusion"] == [
        [label, prediction, expected[label, prediction]]
        for label, prediction in zip(*expected.nonzero(), strict=True)
    ]
    for index, sample in enumerate(errors["hardest"]):
        row = rows[sample["row"]]
        assert sample["file"] == str(Path(f"images/{row}.png").absolute())
        assert (sample["label"], sample["prediction"]) == (
            dataset.classes[Y[row]],
            dataset.classes[predicted[row]],
        )
        assert (sample["label"] != sample["prediction"]) == (index < 150 - expected.trace())


def test_record_metadata():
    def fit_and_read_record(logger, val=True, **options):
        callback = SFDACallback(**options)
        fit_module([callback, ReachabilityCallback()], logger=logger, val=val, max_epochs=1)
        return read_run_record(callback.record_path)

    first = fit_and_read_record(
        CSVLogger(".", "warm start", "fast"), expected_accuracy=0.7, expected_interval=(0.6, 0.8)
    )
    second = fit_and_read_record(CSVLogger("."), make_val_loader(shuffle=True), layer="body.0")
    other_inputs = fit_and_read_record(False, make_val_loader(TensorDataset(X + 1, Y)))
    assert (first["about"]["name"], second["about"]["name"]) == ("warm start/fast", None)
    assert (first["about"]["layer"], second["about"]["layer"]) == ("backbone", "body.0")
    assert first["about"]["data"] == second["about"]["data"] != other_inputs["about"]["data"]
    assert (
        first["about"]["data"]
        != fit_and_read_record(False, make_val_loader(TRAIN))["about"]["data"]
    )
    assert first["expected"] == {"accuracy": 0.7, "low": 0.6, "high": 0.8}
    with pytest.raises(ValueError, match="share from 0 to 1"):
        SFDACallback(expected_accuracy=76)


def test_resume_version_2_hidden_layer():
    def make_mlp_head_net():
        module = Net()
        module.last = torch.nn.Sequential(
            torch.nn.Linear(16, 4), torch.nn.ReLU(), torch.nn.Linear(4, 3)
        )
        return module

    before = SFDACallback(head="last.2")
    fit_module([before], make_mlp_head_net(), max_epochs=1)[0].save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt")
    state = checkpoint["callbacks"]["SFDACallback[sfda]"]
    for key in ("movement", "expected", "diagnosis", "failures"):
        del state[key]
    state["version"] = 2
    torch.save(checkpoint, "run.ckpt")
    after = SFDACallback()
    with pytest.warns(UserWarning, match="on the head's hidden layer"):
        _, module = fit_module([after], make_mlp_head_net(), ckpt_path="run.ckpt")
    assert read_run_record(before.record_path)["about"]["layer"] == "the input of last.2"
    assert after.history[:2] == before.history
    assert after.history[2]["score"] == compute_expected_score(module)
    assert "gain" not in after.history[2]
