import pickle
from dataclasses import replace

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import FSDPStrategy
from scipy.stats import spearmanr
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import SubsetRandomSampler, TensorDataset

from sfda_lightning import ReachabilityCallback, SFDACallback, SFDAMetric
from sfda_lightning.callbacks.statistics.frozen_comparison import compute_principal_angles
from sfda_lightning.functional import UnscorableError, sfda_details
from sfda_lightning.measures import SCORE_DEFINITION
from sfda_lightning.records import read_runs
from sfda_lightning.runtime.compat import list_nested_tensors
from tests.callbacks.helpers import (
    TRAIN,
    VAL,
    DivergenceCallback,
    Net,
    NetMixin,
    PlateauNet,
    StreamDataset,
    assert_same_weights,
    compute_expected_score,
    fit_module,
    make_train_loader,
    make_val_loader,
    read_logged_rows,
)


def take_val_rows(row_count):
    return TensorDataset(*VAL[:row_count])


def test_logged_scores_and_steps():
    callback = SFDACallback()
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    _, module = fit_module([callback], logger=loggers)
    scores = [point["score"] for point in callback.history]
    assert [scores[0], scores[-1]] == [
        compute_expected_score(Net()),
        compute_expected_score(module),
    ]
    last = callback.history[-1]
    assert last["gain"] == scores[-1] - scores[0]
    assert last["gap"] == last["first_pass"] - last["second_pass"]

    expected = [
        (step, pytest.approx(score)) for step, score in zip([0, 8, 17], scores, strict=True)
    ]
    rows = [row for row in read_logged_rows(loggers[0]) if row["sfda/score"]]
    assert [(int(row["step"]), float(row["sfda/score"])) for row in rows] == expected
    events = EventAccumulator(loggers[1].log_dir).Reload().Scalars("sfda/score")
    assert [(event.step, event.value) for event in events] == expected
    assert read_runs(["csv"])[0].sfda_records[0]["history"] == callback.history


def test_metric_state():
    callback = SFDACallback(layer=["body.0", "body"], variant="released", ignore_index=7)
    metric = callback.metric
    assert isinstance(metric, SFDAMetric)
    trainer, module = fit_module([callback])
    assert metric.compute().item() == callback.history[-1]["score"]
    assert metric.compute().item() == compute_expected_score(module, variant="released")
    assert pickle.loads(pickle.dumps(callback)).metric.compute() == metric.compute()
    assert all(tensor.shape != (201, 16) for tensor in list_nested_tensors(callback.state_dict()))

    (logged,) = trainer.validate(module, make_val_loader(TRAIN), verbose=False)
    assert metric.compute().item() == logged["sfda/score"]
    assert metric.compute_details().weights.shape == (len(TRAIN),)


def test_scores_use_metric():
    class NegatedMetric(SFDAMetric):
        def compute_details(self, projection=False):
            details = super().compute_details(projection)
            return replace(details, score=-details.score)

    callback = SFDACallback(layer=["body.0", "body"])
    callback.metric = NegatedMetric()
    _, module = fit_module([callback], max_epochs=1)
    for point, net in zip(callback.history, (Net(), module), strict=True):
        assert -point["score"] == compute_expected_score(net)
        assert -point["layer/body.0"] == compute_expected_score(net, layers=slice(1))


@pytest.mark.parametrize("shuffle", [False, True], ids=["hooks", "extra pass"])
@pytest.mark.parametrize("order", [1, -1], ids=["before averaging", "after averaging"])
def test_weight_averaging(shuffle, order):
    def make_net(weights=None):
        module = Net()
        module.body[1] = torch.nn.Identity()  # no buffers to average
        if weights is not None:
            vector_to_parameters(weights, module.parameters())
        return module

    class WeightRecorder(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            weights.append(parameters_to_vector(module.parameters()).detach())

    weights = []
    callback = SFDACallback()
    callbacks = [callback, WeightRecorder(), WeightAveraging()][::order]
    fit_module(callbacks, make_net(), val=make_val_loader(shuffle=shuffle))
    assert [point["step"] for point in callback.history] == [0, 9, 18]
    for point in callback.history[1:]:
        past_weights = torch.stack(weights[: point["step"]])
        assert point["score"] == compute_expected_score(
            make_net(past_weights.mean(0)), tolerance=1e-5
        )
        assert point["score"] != compute_expected_score(make_net(past_weights[-1]), tolerance=1e-3)


@pytest.mark.parametrize("shuffle", [False, True], ids=["hooks", "extra pass"])
def test_grouped_holdout(shuffle):
    groups = torch.arange(30).repeat(4)  # four near duplicates of each row leak its label
    inputs, labels = VAL[groups]
    data = TensorDataset(inputs + 0.01 * torch.randn_like(inputs), labels)
    data.groups = groups
    callback = SFDACallback(training_samples=0)
    _, module = fit_module([callback], val=make_val_loader(data, shuffle=shuffle), max_epochs=1)
    for point, net in zip(callback.history, (Net(), module), strict=True):
        assert point["score"] == compute_expected_score(net, data, groups=groups)
        assert point["score"] != compute_expected_score(net, data, tolerance=0.05)


def test_no_extra_pass_after_frozen_score():
    calls = []

    def count_calls(epoch_count, callbacks):
        calls.clear()
        module = Net()
        module.body.register_forward_hook(lambda *_: calls.append(1))
        fit_module(callbacks, module, max_epochs=epoch_count)
        return len(calls)

    extra_calls = count_calls(1, [SFDACallback()]) - count_calls(1, [])
    assert count_calls(3, [SFDACallback()]) - count_calls(3, []) == extra_calls


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"val": make_val_loader(shuffle=True)}, VAL),
        ({"val": make_val_loader(sampler=SubsetRandomSampler(range(90)))}, take_val_rows(90)),
        ({"val": make_val_loader(drop_last=True)}, take_val_rows(192)),
        ({"val": make_val_loader(StreamDataset(VAL))}, VAL),
        ({"val": [make_val_loader(), make_val_loader(TRAIN)]}, VAL),
        ({"val": {"a": make_val_loader(TRAIN), "b": make_val_loader()}}, TRAIN),
        ({"val": None}, TRAIN),
        ({"limit_val_batches": 0}, TRAIN),
        ({"limit_val_batches": 2}, take_val_rows(64)),
        ({"fast_dev_run": True}, take_val_rows(32)),
        ({"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}, VAL),
        ({"reload_dataloaders_every_n_epochs": 1}, VAL),
        ({"train": make_train_loader(StreamDataset(TRAIN), shuffle=False)}, VAL),
    ],
)
def test_scored_rows(settings, rows):
    callback = SFDACallback(training_samples=0)
    trainer, module = fit_module([callback], **settings)
    assert callback.frozen_score == compute_expected_score(Net(), rows)
    assert trainer.callback_metrics["sfda/score"].item() == compute_expected_score(module, rows)


@pytest.mark.parametrize(
    "rows", [VAL, list(VAL), StreamDataset(VAL)], ids=["listed labels", "unlisted", "stream"]
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_max_samples_stratified(rows, shuffle):
    callback = SFDACallback(max_samples=60)
    module = Net()
    module.body.requires_grad_(False).eval()
    fit_module(
        [callback],
        module,
        val=make_val_loader(rows, shuffle=shuffle and not isinstance(rows, StreamDataset)),
    )
    assert [point["gain"] for point in callback.history] == pytest.approx([0, 0, 0], abs=1e-5)
    assert callback.history[-1]["largest_angle"] < 0.1
    samples = read_runs([callback.record_path])[0].sfda_records[0]["samples"]
    counts = torch.tensor(samples["labels"]).bincount()
    assert counts.sum() == 60
    assert (counts - VAL.tensors[1].bincount() * 60 / 201).abs().max() <= 1


def test_multiple_instances():
    callbacks = [
        SFDACallback(dataloader_idx=1),
        SFDACallback(variant="released", every_n_epochs=2),
        SFDACallback(dataloader=make_val_loader(take_val_rows(50)), name="custom"),
    ]
    trainer, module = fit_module(
        callbacks, val=[make_val_loader(), make_val_loader(TRAIN)], max_epochs=3
    )
    metrics = trainer.callback_metrics
    assert metrics["sfda/score"].item() == compute_expected_score(module, TRAIN)
    assert metrics["sfda/2/score"].item() == compute_expected_score(module, variant="released")
    assert metrics["sfda/custom/score"].item() == compute_expected_score(module, take_val_rows(50))
    assert [point["epoch"] for point in callbacks[1].history] == [0, 2, 3]


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"val_check_interval": 0.5},
        {"check_val_every_n_epoch": 2},
        {"val_check_interval": 4, "check_val_every_n_epoch": None},
        {"val": None},
    ],
)
def test_monitored_score_not_stale(schedule):
    callback = SFDACallback(every_n_epochs=3)
    checkpointing = ModelCheckpoint(monitor="sfda/score", mode="max")
    early_stopping = EarlyStopping("sfda/score", mode="max", patience=99)
    callbacks = [early_stopping, checkpointing, callback]
    fit_module(callbacks, max_epochs=4, enable_checkpointing=True, **schedule)
    # Half an epoch is four of its nine steps, so one last point follows the last validation.
    monitored = callback.history[1 : -1 if schedule.get("val_check_interval") == 0.5 else None]
    best_score = max(point["score"] for point in monitored)
    assert checkpointing.best_model_score == early_stopping.best_score == pytest.approx(best_score)
    best_module = Net.load_from_checkpoint(checkpointing.best_model_path)
    assert best_score == compute_expected_score(best_module, TRAIN if "val" in schedule else VAL)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_precision(precision):
    callback = SFDACallback()
    _, module = fit_module([callback], precision=precision)
    assert callback.frozen_score == compute_expected_score(Net(), tolerance=0.01)
    assert callback.history[-1]["score"] == compute_expected_score(module, tolerance=0.01)


@pytest.mark.parametrize("target", ["module", "submodule", "already run"])
def test_compiled_models(target):
    torch.compiler.reset()

    def make_compiled_net():
        net = Net()
        if target == "module":
            return torch.compile(net, backend="eager")
        net.body = torch.compile(net.body, backend="eager", fullgraph=True)
        if target == "already run":
            with torch.inference_mode():
                net.body.eval()(VAL.tensors[0][:32])
        return net.train()

    callback = SFDACallback(layer="body.2")
    _, module = fit_module(
        [callback, ReachabilityCallback()],
        make_compiled_net(),
        max_epochs=10,
        limit_train_batches=2,
    )
    _, uncompiled = fit_module([], max_epochs=10, limit_train_batches=2)
    assert callback.history[-1]["score"] == compute_expected_score(uncompiled)
    assert_same_weights(
        module, fit_module([], make_compiled_net(), max_epochs=10, limit_train_batches=2)[1]
    )


@pytest.mark.parametrize(
    "schedule", [{}, {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}]
)
def test_resume_history(schedule):
    before = SFDACallback()
    fit_module([before], **schedule)[0].save_checkpoint("run.ckpt")
    after = SFDACallback()
    logger = CSVLogger("resumed")
    _, module = fit_module([after], ckpt_path="run.ckpt", max_epochs=4, logger=logger, **schedule)
    assert after.history[: len(before.history)] == before.history
    assert after.history[-1]["gain"] + before.frozen_score == compute_expected_score(module)
    assert "mean_angle" in after.history[-1]
    assert min(int(row["step"]) for row in read_logged_rows(logger)) > 17


def test_resume_without_callback_state():
    fit_module([])[0].save_checkpoint("run.ckpt")
    callback = SFDACallback()
    fit_module([callback], ckpt_path="run.ckpt", max_epochs=3)
    assert callback.frozen_score is None
    assert [point["epoch"] for point in callback.history] == [3]


@pytest.mark.parametrize("is_reset", [False, True])
def test_resume_stale_scheduler(is_reset):
    fit_module([SFDACallback()], PlateauNet(), max_epochs=1)[0].save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt")
    checkpoint["callbacks"]["SFDACallback[sfda]"]["definitions"] = ["heldout-1"] * 2
    checkpoint["lr_schedulers"][0]["best"] = 1.0
    if is_reset:  # as the warning advises
        del checkpoint["lr_schedulers"][0]["best"]
    torch.save(checkpoint, "run.ckpt")
    message = "from here on.$" if is_reset else "ReduceLROnPlateau still holds .* best value, 1;"
    with pytest.warns(UserWarning, match=message):
        trainer, _ = fit_module([SFDACallback()], PlateauNet(), ckpt_path="run.ckpt")
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 if is_reset else 0.01)


@pytest.mark.parametrize(("version", "suffix"), [(2, " with ignored labels"), (3, "")])
def test_resume_negative_labels(version, suffix):
    fit_module([SFDACallback()], max_epochs=1)[0].save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt")
    state = checkpoint["callbacks"]["SFDACallback[sfda]"]
    state["version"] = version
    state["dynamics"]["labels"][0] = -1
    torch.save(checkpoint, "run.ckpt")
    callback = SFDACallback()
    fit_module([callback], ckpt_path="run.ckpt")
    assert callback.definitions == [SCORE_DEFINITION + suffix] * 2 + [SCORE_DEFINITION]


def test_newer_state_version_error():
    with pytest.raises(ValueError, match="Upgrade"):
        SFDACallback().load_state_dict({"version": 99})


def test_validate_stage():
    callback = SFDACallback()
    trainer, module = fit_module([callback])
    history = list(callback.history)
    new_trainer = Trainer(callbacks=[SFDACallback()], logger=False, accelerator="cpu")
    for validator in (trainer, new_trainer):
        (logged,) = validator.validate(module, make_val_loader(TRAIN), verbose=False)
        assert logged["sfda/score"] == compute_expected_score(module, TRAIN)
    assert callback.history == history


def test_divergence_logs_lowest_score():
    callback = SFDACallback()
    with pytest.warns(UserWarning, match="NaN or inf"):
        trainer, _ = fit_module(
            [callback, ReachabilityCallback(), DivergenceCallback()], max_epochs=3
        )
    assert [point["score"] > 0 for point in callback.history] == [True, True, False, False]
    assert trainer.callback_metrics["sfda/score"] == 0
    with pytest.raises(UnscorableError, match="NaN or inf"):  # no stale score of an earlier epoch
        callback.metric.compute()


def test_single_class_validation():
    sorted_by_class = TensorDataset(*VAL[VAL.tensors[1].argsort()])
    with pytest.warns(UserWarning, match="only one class"):
        trainer, _ = fit_module(
            [SFDACallback()], val=make_val_loader(sorted_by_class), limit_val_batches=1
        )
    assert trainer.current_epoch == 2
    assert trainer.callback_metrics["sfda/score"].isnan()


def test_pytorch_lightning_package():
    class StandaloneNet(NetMixin, pytorch_lightning.LightningModule):
        pass

    callbacks = [SFDACallback(), ReachabilityCallback()]
    module = StandaloneNet()
    trainer = pytorch_lightning.Trainer(callbacks=list(callbacks), max_epochs=1, accelerator="cpu")
    trainer.fit(module, make_train_loader(), make_val_loader())
    assert trainer.callback_metrics["sfda/score"].item() == compute_expected_score(module)
    assert "reachability/complexity" in trainer.callback_metrics


def test_fsdp_error():
    trainer = Trainer(logger=False, accelerator="cpu")
    trainer._accelerator_connector.strategy = FSDPStrategy()  # the constructor requires a GPU
    with pytest.raises(ValueError, match="FSDP"):
        SFDACallback().setup(trainer, Net(), "fit")


def test_accuracy_and_difficulty_correlation():
    inputs, labels = VAL.tensors
    correct_by_epoch = []

    class RecordingNet(Net):
        @torch.no_grad()
        def on_validation_epoch_end(self):  # the sanity check is epoch 0
            correct_by_epoch.append(self.last(self.body(2 * inputs)).argmax(1) == labels)

    callback = SFDACallback()
    fit_module([callback], RecordingNet(), max_epochs=4)
    correct = torch.stack(correct_by_epoch)
    # The first epoch from which a sample is always classified correctly, or 99.
    learned = [
        next((epoch for epoch in range(5) if sample[epoch:].all()), 99) for sample in correct.T
    ]
    difficulty = 1 - sfda_details(Net().body.eval()(2 * inputs), labels).confidences[0]
    accuracies = correct.double().mean(1).tolist()
    assert [point["accuracy"] for point in callback.history] == pytest.approx(accuracies)
    assert callback.history[-1]["difficulty_correlation"] == pytest.approx(
        spearmanr(difficulty, learned).statistic, abs=1e-3
    )


def test_heldout_accuracy_and_coordinates():
    callback = SFDACallback()
    _, module = fit_module([callback], max_epochs=1)
    inputs, labels = VAL.tensors
    samples = read_runs([callback.record_path])[0].sfda_records[0]["samples"]
    assert samples["held_out"] == {"before": True, "after": True}
    for point, stage, net in zip(
        callback.history, ("before", "after"), (Net(), module), strict=True
    ):
        expected = sfda_details(net.body.eval()(2 * inputs), labels)
        assert (point["probe_accuracy"], point["outliers"]) == (expected.accuracy.item(), 0)
        torch.testing.assert_close(
            torch.tensor(samples[stage]), expected.coordinates[:, :2], atol=1e-3, rtol=0
        )


def test_no_fisher_accuracy():
    callback = SFDACallback()
    trainer, _ = fit_module([callback], max_epochs=1)
    assert "sfda/fisher_accuracy" not in trainer.callback_metrics
    assert "fisher_accuracy" not in callback.record_path.read_text()


def test_outlier_warning():
    inputs, labels = VAL.tensors
    callback = SFDACallback()
    rows = TensorDataset(inputs.index_fill(0, torch.tensor([7]), 1e5), labels)
    with pytest.warns(UserWarning, match="gross outliers"):
        trainer, _ = fit_module([callback], val=make_val_loader(rows), max_epochs=1)
    assert trainer.callback_metrics["sfda/outliers"] == 1
    assert callback.metric.compute_details().outliers.nonzero().tolist() == [[7]]


def test_principal_angles_invariance():
    basis = torch.linalg.qr(torch.cat([torch.ones(50, 1), torch.randn(50, 3)], 1)).Q[:, 1:]
    angle = torch.tensor(30.0).deg2rad()
    rotated = torch.stack([basis[:, 0], angle.cos() * basis[:, 1] + angle.sin() * basis[:, 2]], 1)
    angles = compute_principal_angles(basis[:, :2], rotated @ torch.randn(2, 2) + 5)
    assert angles.tolist() == pytest.approx([0, 30], abs=0.05)


def test_final_point_between_validations():
    callback = SFDACallback()
    callbacks = [callback, ReachabilityCallback(every_n_epochs=9)]
    trainer, module = fit_module(callbacks, max_steps=14, max_epochs=5, enable_checkpointing=True)
    assert callback.history[-1]["score"] == compute_expected_score(module)
    for point in (callbacks[0].history[-1], callbacks[1].history[-1]):
        assert (point["step"], point["epoch"]) == (14, 1 + 5 / 9)
    history = list(callback.history)
    trainer.validate(module, make_val_loader(), ckpt_path="best", verbose=False)
    assert callback.history == history


def test_no_recompilation():
    def count_compilations(epoch_count):
        torch.compiler.reset()
        graphs = []
        net = Net()
        net.body = torch.compile(net.body, backend=lambda graph, _: graphs.append(graph) or graph)
        fit_module(
            [SFDACallback(layer="body.2")], net, max_epochs=epoch_count, limit_train_batches=2
        )
        return len(graphs)

    assert count_compilations(4) == count_compilations(2) > 0
