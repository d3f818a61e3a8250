"""The callbacks score the trained head, whatever other heads and losses a step has."""

import pytest
import torch
from sklearn.metrics import average_precision_score, mean_squared_error, r2_score
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy, one_hot, poisson_nll_loss, softplus

from sfda_lightning import ReachabilityCallback, SFDACallback
from tests.callbacks.helpers import fit_module
from tests.callbacks.models import (
    INPUTS,
    LABELS,
    MULTILABEL_TARGETS,
    StepModel,
    approx_backbone_score,
    compute_cross_entropy,
    fit_with_callbacks,
    make_loader,
    make_mlp,
)

COUNTS = (0.2 * INPUTS[:, 0] + 1).exp().round()


def compute_outputs(model, inputs=INPUTS):
    return model.head(model.net(inputs))


def compute_focal_loss(logits, labels):
    log_probabilities = logits.log_softmax(1).gather(1, labels[:, None])
    return -((1 - log_probabilities.exp()) ** 2 * log_probabilities).mean()


class RivalModel(StepModel):
    """The rival has the more conventional name, and the steps below compute its loss first."""

    def __init__(self, training_fn, validation_fn=None, width=16, optimizes_rival=True):
        super().__init__(training_fn, validation_fn)
        self.classifier = nn.Linear(width, 3)
        self.output = nn.Linear(16, 3)
        self.optimizes_rival = optimizes_rival

    def configure_optimizers(self):
        layers = self if self.optimizes_rival else nn.ModuleList([self.net, self.output])
        return torch.optim.SGD(layers.parameters(), lr=0.05)


def compute_main_loss(model, batch, loss=cross_entropy):
    return loss(model.output(model.net(batch[0])), batch[1])


def compute_rival_loss(model, batch, loss=cross_entropy):
    encoder = {10: nn.Identity(), 20: model.net[:2], 16: model.net}[model.classifier.in_features]
    return loss(model.classifier(encoder(batch[0])), batch[1])


def make_sum_of_losses(rival_weight, main_weight=1, loss=cross_entropy):
    def compute_loss(model, batch):
        total = compute_rival_loss(model, batch, loss)
        total *= rival_weight
        total += main_weight * compute_main_loss(model, batch, loss)
        return {"loss": total}

    return compute_loss


def log_rival_loss(model, batch):
    model.log("rival_loss", compute_rival_loss(model, batch))
    return compute_main_loss(model, batch)


@pytest.mark.parametrize(
    "options",
    [
        {"training_fn": make_sum_of_losses(1), "width": 10, "optimizes_rival": False},
        {"training_fn": log_rival_loss},
        {"training_fn": compute_main_loss, "validation_fn": compute_rival_loss},
        {"training_fn": make_sum_of_losses(0.4)},
        {"training_fn": make_sum_of_losses(0.4, loss=compute_focal_loss)},
        {"training_fn": make_sum_of_losses(1), "width": 20},
        {"training_fn": make_sum_of_losses(1, 0.5), "validation_fn": compute_main_loss},
    ],
    ids=[
        "not optimized",
        "only logged",
        "only validated",
        "lower weight",
        "lower weight of custom loss",
        "shallower",
        "not validated",
    ],
)
def test_rival_head_not_scored(options):
    model = RivalModel(**options)
    sfda_point, reachability_point = fit_with_callbacks(model, make_loader(INPUTS, LABELS))
    expected_loss = pytest.approx(compute_main_loss(model, (INPUTS, LABELS)).item(), rel=1e-4)
    assert compute_rival_loss(model, (INPUTS, LABELS)).item() != expected_loss
    assert sfda_point["score"] == approx_backbone_score(model)
    assert [sfda_point["loss"], reachability_point["loss"]] == [expected_loss] * 2


@pytest.mark.parametrize("callback_class", [SFDACallback, ReachabilityCallback])
@pytest.mark.parametrize(("width", "rival_weight"), [(16, 1), (20, 2)], ids=["tie", "conflict"])
def test_ambiguous_head_rejected(callback_class, width, rival_weight):
    model = RivalModel(make_sum_of_losses(rival_weight), width=width)
    data = make_loader(INPUTS, LABELS)
    with pytest.raises(ValueError, match="head="):
        fit_module([callback_class()], model, data, data)
    assert model.global_step == 0
    callback = callback_class(head="output", max_samples=201)
    fit_module([callback], model, data, data, max_epochs=1)
    expected_loss = compute_main_loss(model, (INPUTS, LABELS)).item()
    assert callback.history[-1]["loss"] == pytest.approx(expected_loss, rel=1e-4)


def test_teacher_excluded_from_backbone():
    def compute_loss(model, batch):
        teacher_loss = cross_entropy(model.teacher(batch[0]), batch[1])
        return teacher_loss + compute_cross_entropy(model, batch)

    data = make_loader(INPUTS, LABELS)
    factories = {
        "head": lambda: nn.Linear(16, 3),
        "teacher": lambda: make_mlp(10, 50, 3).requires_grad_(False),
    }
    with_teacher, without_teacher = (
        fit_with_callbacks(StepModel(step, **factories), data)[0]["weight_change"]
        for step in (compute_loss, compute_cross_entropy)
    )
    assert with_teacher == pytest.approx(without_teacher)


@pytest.mark.parametrize(
    ("loss", "predict"),
    [
        (poisson_nll_loss, torch.exp),
        (lambda z, y: poisson_nll_loss(softplus(z), y, log_input=False), softplus),
        (lambda z, y: functional.gaussian_nll_loss(z, y, torch.ones_like(z)), torch.clone),
    ],
    ids=["log rates", "rates", "gaussian"],
)
def test_likelihood_head_metrics(loss, predict):
    model = StepModel(
        lambda model, batch: loss(compute_outputs(model, batch[0])[:, 0], batch[1]),
        head=lambda: nn.Linear(16, 1),
    )
    sfda_point, reachability_point = fit_with_callbacks(model, make_loader(INPUTS, COUNTS))
    predictions = predict(compute_outputs(model)).detach()
    assert sfda_point["r2"] == pytest.approx(r2_score(COUNTS, predictions), abs=1e-4)
    expected_loss = pytest.approx(mean_squared_error(COUNTS, predictions), rel=1e-4)
    assert [sfda_point["loss"], reachability_point["loss"]] == [expected_loss] * 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: (z.exp() - y * z).mean(),
        lambda z, y: -torch.distributions.Poisson(z.exp()).log_prob(y).mean(),
        lambda z, y: poisson_nll_loss(z + 2, y),
    ],
    ids=["custom", "distribution", "exposure"],
)
def test_unknown_link_function_omits_r2(loss):
    model = StepModel(
        lambda model, batch: loss(compute_outputs(model, batch[0])[:, 0], batch[1]),
        head=lambda: nn.Linear(16, 1),
    )
    sfda_point, _ = fit_with_callbacks(model, make_loader(INPUTS, COUNTS))
    assert sfda_point["score"] == approx_backbone_score(model, COUNTS, task="regression")
    assert "r2" not in sfda_point


def test_kl_divergence_is_classification():
    def compute_loss(model, batch):
        log_probabilities = compute_outputs(model, batch[0]).log_softmax(1)
        return functional.kl_div(log_probabilities, batch[1], reduction="batchmean")

    model = StepModel(compute_loss, head=lambda: nn.Linear(16, 3))
    points = fit_with_callbacks(model, make_loader(INPUTS, 0.7 * one_hot(LABELS) + 0.1))
    expected_loss = pytest.approx(cross_entropy(compute_outputs(model), LABELS).item(), rel=1e-4)
    assert [point["loss"] for point in points] == [expected_loss] * 2


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (functional.soft_margin_loss, 2 * MULTILABEL_TARGETS - 1),
        (
            functional.multilabel_margin_loss,
            torch.arange(3).where(MULTILABEL_TARGETS > 0, -1).sort(descending=True).values,
        ),
    ],
    ids=["signs", "index lists"],
)
def test_margin_losses_are_multilabel(loss, targets):
    model = StepModel(
        lambda model, batch: loss(compute_outputs(model, batch[0]), batch[1]),
        head=lambda: nn.Linear(16, 3),
    )
    sfda_point, reachability_point = fit_with_callbacks(model, make_loader(INPUTS, targets))
    expected = average_precision_score(MULTILABEL_TARGETS, compute_outputs(model).detach())
    assert sfda_point["mean_average_precision"] == pytest.approx(expected, abs=1e-5)
    assert reachability_point["loss"] == pytest.approx(sfda_point["loss"], rel=1e-4)
