"""The weights, the temperature and the class correction that a run ends with."""

import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from sfda_lightning import ReachabilityCallback, SFDACallback, triage
from sfda_lightning.cli import main
from sfda_lightning.deploy.loading import check_checkpoint_resumes_model, load_fine_tuner
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.recipe.class_balance import choose_logit_offsets
from sfda_lightning.finetune.recipe.rules import choose_epoch_count
from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.finetune.training.objective import Objective
from sfda_lightning.finetune.training.selection import WeightSelection, fit_temperature
from sfda_lightning.functional.fisher.linear_probe import fit_linear_probe
from sfda_lightning.records import read_run_record
from tests.finetune.helpers import concatenate_batches, fit_fine_tuner
from tests.helpers import write_class_directories

CHECKPOINTING = {"enable_checkpointing": True}


class WeightEraser(Callback):
    """Zeroes the backbone from ``epoch`` on, and keeps the weights of each epoch's end."""

    def __init__(self, epoch):
        self.epoch = epoch
        self.weights = []

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.current_epoch >= self.epoch:
            for weight in module.backbone.parameters():
                weight.detach().mul_(1e-6)

    def on_train_epoch_end(self, trainer, module):
        self.weights.append(module.head.weight.detach().clone())


def compute_validation_accuracy(module, trainer):
    images, labels = concatenate_batches(trainer.datamodule.val_dataloader())
    return (module.eval()(images).argmax(1) == labels).float().mean().item()


@pytest.mark.parametrize("true_temperature", [0.1, 3.0])
def test_temperature_recovered(true_temperature):
    logits = 2 * torch.randn(5000, 4)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    actual = fit_temperature(Objective("classification", 4), true_temperature * logits, labels)
    assert actual == pytest.approx(true_temperature, rel=0.06)


def test_perfect_validation_is_not_certain():
    logits = torch.tensor([[1.0, 0.0], [0.0, 1.0]] * 10)
    temperature = fit_temperature(Objective("classification", 2), logits, torch.arange(20) % 2)
    assert (logits / temperature).softmax(1).max() == pytest.approx(1 - 1 / 42, abs=1e-3)


def test_ruined_run_ships_probe_and_resumes_from_last(image_directory, tiny_models):
    eraser, callback = WeightEraser(0), SFDACallback()
    settings = CHECKPOINTING | {"logger": CSVLogger("logs")}
    module, trainer = fit_fine_tuner(
        tiny_models[1], image_directory, 2, callbacks=[eraser, callback], trainer_settings=settings
    )
    initial_accuracy = callback.history[0]["accuracy"]
    assert trainer.callback_metrics["val/accuracy"] < 0.5 < initial_accuracy
    assert compute_validation_accuracy(module, trainer) == pytest.approx(initial_accuracy)
    assert read_run_record(callback.record_path)["checkpoint"]["step"] == 0
    trainer.save_checkpoint("after.ckpt")
    images = concatenate_batches(trainer.datamodule.val_dataloader())[0]
    for path in (trainer.checkpoint_callback.best_model_path, "after.ckpt"):
        assert torch.equal(FineTuner.load_from_checkpoint(path).eval()(images), module(images))

        class ResumeCheck(Callback):
            def on_train_start(self, trainer, resumed):
                assert torch.equal(resumed.head.weight, eraser.weights[-1])

        callbacks = [ResumeCheck(), WeightEraser(0)]
        resumed, _ = fit_fine_tuner(tiny_models[1], image_directory, 3, path, callbacks)
        assert torch.equal(resumed.eval()(images), module(images))


@pytest.mark.parametrize("is_monitored", [False, True])
def test_last_weights_on_request(image_directory, tiny_models, is_monitored):
    eraser = WeightEraser(0)
    callbacks = [eraser, *[ModelCheckpoint(monitor="val/loss")] * is_monitored]
    module, _ = fit_fine_tuner(
        tiny_models[1], image_directory, 1, None, callbacks, CHECKPOINTING, keep_best=is_monitored
    )
    assert torch.equal(module.head.weight, eraser.weights[-1])


def test_logit_offsets():
    labels = torch.tensor([0] * 80 + [1] * 20)
    certain = 20 * torch.nn.functional.one_hot(labels, 3).float()
    uninformative = torch.tensor([0.8, 0.2, 0.0]).log().expand(100, 3) + torch.randn(100, 3) / 2

    def choose(mode, logits, labels=labels):
        return choose_logit_offsets(mode, labels, 3, lambda: logits)

    full = pytest.approx((0, -1.3863, 0), abs=1e-4)
    assert choose("balanced", uninformative) == full
    assert choose("auto", certain) == full
    assert full.expected[1] < choose("auto", uninformative)[1] < 0
    assert choose("none", certain) == choose("auto", certain, torch.arange(100) % 2) == ()


def test_balanced_loss_raises_rare_recall(tiny_models):
    def make_loader(labels):
        levels = 100 + 12 * (labels + torch.randn(len(labels)))
        images = levels[:, None, None, None] + 5 * torch.randn(len(labels), 3, 32, 32)
        return DataLoader(TensorDataset(images.byte(), labels), 20)

    train, rare = (
        make_loader((torch.arange(200) % 10 == 0).long()),
        make_loader(torch.ones(100).long()),
    )

    def compute_recall(class_weight):
        module = FineTuner(tiny_models[1], 2, 32, class_weight=class_weight)
        trainer = create_quiet_trainer(max_epochs=3, accelerator="cpu")
        trainer.fit(module, train)
        return torch.cat(trainer.predict(module, rare)).argmax(1).float().mean()

    assert compute_recall("none") < 0.3 < 0.45 < compute_recall("balanced")


def test_several_validation_loaders(tiny_models):
    labels = torch.arange(40) % 2
    images = (60 * torch.rand(40, 3, 32, 32) + 100 * labels[:, None, None, None]).byte()
    loaders = [DataLoader(TensorDataset(images, y), 16) for y in (labels, 1 - labels)]
    module = FineTuner(tiny_models[1], 2, 32)
    trainer = create_quiet_trainer(max_epochs=1, accelerator="cpu")
    trainer.fit(module, loaders[0], loaders)
    metrics = trainer.callback_metrics
    assert [metrics[f"val/accuracy/loader_{index}"] for index in (0, 1)] == [1, 0]
    expected = cross_entropy(module.eval()(images), labels).item()
    assert metrics["val/calibrated_loss"] == pytest.approx(expected, rel=1e-3)


def test_sgd_is_within_theory(image_directory, tiny_models):
    callback = ReachabilityCallback(save_record=False)
    fit_fine_tuner(tiny_models[1], image_directory, 2, callbacks=[callback], optimizer="sgd")
    assert callback.history[-1]["within_theory"] == 1
    assert callback.history[-1]["loss"] < callback.history[0]["loss"]


def test_run_length(image_directory, tiny_models):
    assert choose_epoch_count(100, "cpu") > choose_epoch_count(100_000, "cpu") >= 6
    assert choose_epoch_count(100, "cuda") > choose_epoch_count(100, "cpu")
    data = ImageDataModule(image_directory, max_train_samples=6)
    _, trainer = fit_fine_tuner(tiny_models[1], data, -1)
    assert trainer.current_epoch == choose_epoch_count(6, "cpu")


def test_head_uses_triage_cache(image_directory, tiny_models, forward_batch_sizes):
    triage(image_directory, tiny_models[1], image_size=32, progress=False)
    forward_batch_sizes.clear()
    module, trainer = fit_fine_tuner(tiny_models[1], image_directory, 9, train="head")
    assert sum(forward_batch_sizes) < len(trainer.datamodule.splits.train)
    images, labels = concatenate_batches(trainer.datamodule.train_dataloader())
    probe = fit_linear_probe(module.eval().features(images), labels, "classification", 3)
    assert torch.cosine_similarity(module.head.weight, probe.weight.float()).min() > 0.99
    expected = FineTuner(tiny_models[1], 3, 32).backbone.state_dict()
    torch.testing.assert_close(module.backbone.state_dict(), expected, rtol=0, atol=0)


def run_fit(data, model, *options):
    assert main(["fit", str(data), "--model", model, "--image-size", "32", *options]) == 0


def test_refit_and_test_figure(tiny_models, capsys):
    write_class_directories(Path("data/train"))
    write_class_directories(Path("data/test"), 5, first_seed=100)
    run_fit("data", tiny_models[1], "--epochs", "2", "--refit", "--augment", "light")
    output = capsys.readouterr().out
    paths = re.findall(r"Checkpoint: (\S+)", output)
    first, second = map(FineTuner.load_from_checkpoint, paths)
    assert [len(module.metadata.trained_on) for module in (first, second)] == [48, 60]
    assert second.objective.temperature == first.objective.temperature != 1
    record = read_run_record(next(Path("lightning_logs/version_1").glob("sfda*.json")))
    assert f"Test accuracy: {record['test']['test/accuracy']:.1%}" in output


def test_early_stopping(image_directory, tiny_models, capsys):
    rates = "--learning-rate", "0", "--model.head_learning_rate", "0"
    run_fit(image_directory, tiny_models[1], "--epochs", "30", "--early-stopping", *rates)
    assert "epoch=5-" in capsys.readouterr().out


def test_max_steps_checkpoint_ships_best_weights(image_directory, tiny_models):
    settings = CHECKPOINTING | {"max_steps": 2}
    module, trainer = fit_fine_tuner(
        tiny_models[1], image_directory, -1, None, [WeightEraser(0)], settings
    )
    assert module.selected_step == 0
    path = trainer.checkpoint_callback.best_model_path
    images = concatenate_batches(trainer.datamodule.val_dataloader())[0]
    expected = module.eval()(images)
    assert torch.equal(FineTuner.load_from_checkpoint(path).eval()(images), expected)

    finished, _ = fit_fine_tuner(tiny_models[1], image_directory, -1, path, (), settings)
    assert torch.equal(finished.eval()(images), expected)

    create_quiet_trainer(accelerator="cpu").validate(module, trainer.datamodule, verbose=False)
    assert torch.equal(load_fine_tuner(module)(images), expected)


def test_probe_temperature_is_not_applied_to_later_weights():
    selection = WeightSelection()
    selection.update(None, 0, torch.ones(4), metric=0.5, temperature=0.03)
    assert [selection.get_temperature(step) for step in (0, 50)] == [0.03, 1]


@pytest.mark.parametrize(
    ("loss", "metric", "expected"),
    [(2.0, 0.5, True), (2.0, 0.78, False), (1.0, 0.5, False), (float("nan"), 0.8, True)],
)
def test_earlier_weights_need_clear_lead(loss, metric, expected):
    selection, module = WeightSelection(), torch.nn.Linear(1, 1)
    selection.update(module, 10, torch.ones(100), metric=0.8, temperature=1)
    selection.update(module, 20, torch.full((100,), loss), metric, temperature=1)
    assert selection.prefers_earlier_weights(20) == expected


def test_head_is_fitted_to_current_backbone(image_directory, tiny_models):
    module = FineTuner(tiny_models[1], 3, 32, train="head", head_learning_rate=1e3)
    module.backbone.module.norm.weight.neg_()
    torch.nn.init.ones_(module.head.weight)
    trainer = create_quiet_trainer(accelerator="cpu", check_val_every_n_epoch=2)
    trainer.fit(module, ImageDataModule(image_directory))
    assert trainer.callback_metrics["val/accuracy"] > 0.5


def test_resume_rejects_other_train_mode(image_directory, tiny_models):
    _, trainer = fit_fine_tuner(tiny_models[1], image_directory, train="head")
    trainer.save_checkpoint("head.ckpt")
    with pytest.raises(ValueError, match="--train head"):
        check_checkpoint_resumes_model(Path("head.ckpt"), FineTuner(tiny_models[1], 3, 32))


def test_refit_rejects_spawned_processes(capsys):
    assert main(["fit", "digits", "--model", "x", "--refit", "--trainer.strategy=ddp_spawn"]) == 1
    assert "--trainer.strategy ddp" in capsys.readouterr().err


def test_refit_of_diverged_run_is_linear_probe(image_directory, tiny_models, capsys):
    run_fit(image_directory, tiny_models[1], "--epochs", "1", "--refit", "--learning-rate", "1e3")
    path = re.findall(r"Checkpoint: (\S+)", capsys.readouterr().out)[-1]
    module = FineTuner.load_from_checkpoint(path)
    expected = FineTuner(tiny_models[1], 3, 32).backbone.state_dict()
    torch.testing.assert_close(module.backbone.state_dict(), expected, rtol=0, atol=0)
    assert module.objective.temperature == 1
    # That model has seen every image, so this run has no validation data.
    run_fit(image_directory, path, "--train", "head", "--early-stopping")
