import math

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, one_hot
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from sfda_lightning import ReachabilityCallback
from sfda_lightning.records import read_runs
from tests.callbacks.helpers import TRAIN, Net, fit_module, make_train_loader

X, Y = TRAIN.tensors


class LogisticRegression(LightningModule):
    def __init__(
        self, optimizer_class=torch.optim.SGD, feature_count=10, class_count=3, **settings
    ):
        super().__init__()
        torch.manual_seed(2)
        self.linear = nn.Linear(feature_count, class_count, bias=False)
        self.make_optimizer = lambda: optimizer_class(self.parameters(), **{"lr": 0.2} | settings)

    def forward(self, inputs):
        return self.linear(inputs)

    def training_step(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make_optimizer()


class StepRecorder(Callback):
    def on_train_start(self, trainer, module):
        self.weights = [parameters_to_vector(module.parameters()).detach()]
        self.losses = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.weights.append(parameters_to_vector(module.parameters()).detach())
        self.losses.append(outputs["loss"].item())


def compute_closed_forms(weights, decay):
    logits = X @ weights.view(3, 10).T
    probabilities = logits.softmax(1)
    loss = cross_entropy(logits, Y)
    fisher = (probabilities * (1 - probabilities)).T @ X.square() / len(X)
    gradients = (probabilities - one_hot(Y))[:, :, None] * X[:, None]
    variance = gradients.var(0, correction=0).mean()
    potential = loss + decay / 2 * weights.square().sum()
    return loss, fisher, variance, potential


def test_logistic_regression_closed_form():
    callback = ReachabilityCallback(
        max_samples=99, gradient_samples=10**6, prior_width=0.5, path_every_n_steps=1
    )
    recorder = StepRecorder()
    fit_module([callback, recorder], LogisticRegression(weight_decay=0.1), val=None, max_epochs=1)
    path = torch.stack(recorder.weights)
    beta = 1 / 99
    _, _, first_variance, first_potential = compute_closed_forms(path[0], 0.1)
    loss, fisher, variance, potential = compute_closed_forms(path[-1], 0.1)
    a = 0.25 * fisher / beta  # a = ρ² F / β
    scaled_square_distance = (path[-1] - path[0]).square().sum() / 0.25
    expected = {
        "loss": loss,
        "distance": (path[-1] - path[0]).norm(),
        "path_length": path.diff(dim=0).norm(dim=1).sum(),
        "fisher_trace": fisher.sum(),
        "information": (scaled_square_distance + (a.log1p() - a / (1 + a)).sum()) / 2,
        "complexity": loss + beta * (scaled_square_distance + a.log1p().sum()) / 2,
        "gradient_variance": variance,
        "temperature": 0.2 * variance / (2 * 11),
        "static_exponent": (first_potential - potential)
        / (0.2 * (first_variance + variance) / (2 * 11)),
        "within_theory": 1,
    }
    actual = {key: callback.history[-1][key] for key in expected}
    assert actual == pytest.approx({key: float(value) for key, value in expected.items()}, rel=2e-3)


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (mse_loss, X[:, :3] + 1),
        (binary_cross_entropy_with_logits, (X[:, :3] > 0).float()),
        (binary_cross_entropy_with_logits, (X[:, :1] > 0).float()),
    ],
    ids=["regression", "multilabel", "binary"],
)
def test_other_tasks_autograd_agreement(loss, targets):
    class CustomLossModel(LogisticRegression):
        def training_step(self, batch):
            return loss(self(batch[0]), batch[1])

    callback = ReachabilityCallback(max_samples=99, gradient_samples=10**6)
    loader = make_train_loader(TensorDataset(X, targets))
    _, module = fit_module(
        [callback], CustomLossModel(class_count=targets.shape[1]), loader, None, max_epochs=1
    )
    weights = module.linear.weight.detach()

    def compute_loss(weights, inputs=X, targets=targets):
        return loss(inputs @ weights.T, targets)

    hessian = torch.autograd.functional.hessian(compute_loss, weights).view(weights.numel(), -1)
    gradients = torch.vmap(torch.func.grad(compute_loss), (None, 0, 0))(weights, X, targets)
    actual = [callback.history[-1][key] for key in ("loss", "fisher_trace", "gradient_variance")]
    expected = [compute_loss(weights), hessian.trace(), gradients.var(0, correction=0).mean()]
    assert actual == pytest.approx([value.item() for value in expected], rel=2e-3)


def test_distance_resume_with_frozen_weights():
    fit_module([ReachabilityCallback()], max_epochs=1)[0].save_checkpoint("run.ckpt")
    callback = ReachabilityCallback()
    module = Net()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
    module.body.requires_grad_(False)
    fit_module([callback], module, ckpt_path="run.ckpt")
    displacement = parameters_to_vector(module.parameters()) - parameters_to_vector(
        Net().parameters()
    )
    assert callback.history[-1]["distance"] == pytest.approx(displacement.norm().item(), rel=1e-5)


def test_resume_missing_sample_sizes():
    loader = make_train_loader(shuffle=False)
    sizes = {"max_samples": 128, "gradient_samples": 10}
    uninterrupted, resumed = ReachabilityCallback(**sizes), ReachabilityCallback()
    fit_module([uninterrupted], LogisticRegression(), loader, None)
    trainer, _ = fit_module(
        [ReachabilityCallback(**sizes)], LogisticRegression(), loader, None, max_epochs=1
    )
    trainer.save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt")
    del checkpoint["callbacks"]["ReachabilityCallback[reachability]"]["sample_sizes"]
    torch.save(checkpoint, "run.ckpt")
    fit_module([resumed], LogisticRegression(), loader, None, "run.ckpt")
    assert resumed.history == [pytest.approx(point) for point in uninterrupted.history]


def test_fisher_trace_default_gradient_samples():
    callback = ReachabilityCallback(max_samples=99)
    recorder = StepRecorder()
    fit_module([callback, recorder], LogisticRegression(), val=None, max_epochs=5)
    exact = [compute_closed_forms(weights, 0)[1].sum().item() for weights in recorder.weights[::9]]
    assert [point["fisher_trace"] for point in callback.history] == pytest.approx(exact, rel=0.35)


def test_temperature_stationary_variance():
    """Near its minimum the loss is a quadratic of curvature F, where SGD has variance T / F."""

    class SingleWeightModel(LogisticRegression):
        def forward(self, inputs):
            return nn.functional.pad(self.linear(inputs), (1, 0))

    data = TensorDataset(torch.ones(100, 1), torch.arange(100) % 2)
    loader = DataLoader(
        data, 8, sampler=RandomSampler(data, replacement=True, num_samples=8 * 3000)
    )
    callback = ReachabilityCallback(max_samples=100, gradient_samples=10**4)
    recorder = StepRecorder()
    fit_module(
        [callback, recorder],
        SingleWeightModel(feature_count=1, class_count=1, lr=0.3),
        loader,
        None,
        max_epochs=1,
    )
    point = callback.history[-1]
    variance = torch.stack(recorder.weights[100:]).var().item()
    assert variance == pytest.approx(point["temperature"] / point["fisher_trace"], rel=0.25)


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_first_passage_steps(accumulation_steps):
    callback = ReachabilityCallback(thresholds=[1e-3, 0.7])
    recorder = StepRecorder()
    loader = make_train_loader(TensorDataset(X.repeat(8, 1), Y.repeat(8)), batch_size=32)
    fit_module(
        [callback, recorder],
        LogisticRegression(lr=0.05 * accumulation_steps),
        loader,
        None,
        accumulate_grad_batches=accumulation_steps,
        max_epochs=1,
    )
    window = math.ceil(128 / 32)
    means = torch.tensor(recorder.losses).unfold(0, window, 1).mean(1) * accumulation_steps
    expected = (int((means < 0.7).nonzero()[0]) + window - 1) // accumulation_steps
    assert callback.first_passage == {0.7: expected, 1e-3: None}
    assert read_runs([callback.record_path])[0].first_passage == callback.first_passage


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"momentum": 0.9}, "momentum"), ({"optimizer_class": torch.optim.Adam}, "Adam")],
)
def test_outside_theory_optimizers(settings, reason, caplog):
    callback = ReachabilityCallback()
    trainer, _ = fit_module([callback], LogisticRegression(**settings), val=None)
    assert trainer.callback_metrics["reachability/within_theory"] == 0
    assert "gradient_variance" in callback.history[-1]
    logged_text = " ".join([*trainer.callback_metrics, *callback.history[0], caplog.text])
    assert "temperature" not in logged_text
    assert "static_exponent" not in logged_text
    assert reason in read_runs([callback.record_path])[0].reachability["outside_theory"][0]


def test_resume_equivalence():
    uninterrupted, resumed = ReachabilityCallback(), ReachabilityCallback()
    loader = make_train_loader(shuffle=False)
    fit_module([uninterrupted], LogisticRegression(), loader, None, max_epochs=4)
    trainer, _ = fit_module([ReachabilityCallback()], LogisticRegression(), loader, None)
    trainer.save_checkpoint("run.ckpt")
    fit_module([resumed], LogisticRegression(), loader, None, "run.ckpt", max_epochs=4)
    assert resumed.history == [pytest.approx(point) for point in uninterrupted.history]
    assert resumed.first_passage == uninterrupted.first_passage
