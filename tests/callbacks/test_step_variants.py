"""Steps that keep state, mix samples, mask labels or have several losses."""

from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.functional import sfda
from tests.callbacks.helpers import assert_same_weights, fit_module
from tests.callbacks.models import (
    INPUTS,
    LABELS,
    MULTILABEL_TARGETS,
    REGRESSION_TARGETS,
    StepModel,
    TrainOnlyModel,
    approx_backbone_score,
    compute_cross_entropy,
    fit_with_callbacks,
    make_loader,
    make_mlp,
)

IS_KNOWN = torch.rand(MULTILABEL_TARGETS.shape, generator=torch.Generator().manual_seed(0)) > 0.3
IS_KNOWN[:, 0] = True


def make_head_factory(width=3):
    return lambda: nn.Linear(16, width)


def compute_outputs(model, inputs=INPUTS):
    return model.head(model.net(inputs))


def compare_predictions(model, batch):
    return compute_outputs(model, batch[0]).argmax(1) == batch[1]


class MemoryBank:
    def __init__(self):
        self.recent = deque(maxlen=3)
        self.mean = torch.zeros(16)
        self.count = np.zeros(1)


def compute_memory_bank_loss(model, batch):
    features = model.net(batch[0])
    bank = model.bank
    bank.recent.append(features.detach().mean())
    bank.mean.lerp_(features.detach().mean(0), 0.5)
    bank.count += 1
    return cross_entropy(
        model.head(features - bank.mean - sum(bank.recent) / bank.count[0]), batch[1]
    )


class ToggledOptimizerModel(StepModel):
    def __init__(self):
        super().__init__(compute_cross_entropy, compare_predictions, head=make_head_factory())
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        self.toggle_optimizer(optimizer)
        self.net.requires_grad_(False)
        self.manual_backward(compute_cross_entropy(self, batch))
        self.net.requires_grad_(True)
        self.manual_backward(compute_cross_entropy(self, batch))
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)


def validate_averaged_weights(model, batch):
    saved_weights = [weight.detach().clone() for weight in model.parameters()]
    for weight in model.parameters():
        weight.data.copy_(weight / 2)
    compute_cross_entropy(model, batch)
    for weight, values in zip(model.parameters(), saved_weights, strict=True):
        weight.data.copy_(values)


@pytest.mark.parametrize(
    "make_model",
    [
        ToggledOptimizerModel,
        lambda: StepModel(
            compute_memory_bank_loss, compare_predictions, head=make_head_factory(), bank=MemoryBank
        ),
        lambda: StepModel(
            compute_cross_entropy, validate_averaged_weights, head=make_head_factory()
        ),
    ],
    ids=["toggled optimizer", "memory bank", "swapped weights"],
)
def test_step_state_restored(make_model):
    data = make_loader(INPUTS, LABELS)
    reachability = ReachabilityCallback(max_samples=201)
    _, model = fit_module([SFDACallback(every_n_steps=3), reachability], make_model(), data, data)
    assert_same_weights(model, fit_module([], make_model(), data, data)[1])
    assert reachability.history[-1]["loss"] == pytest.approx(
        compute_cross_entropy(model, (INPUTS, LABELS)).item(), rel=1e-4
    )


def compute_mixup_loss(model, batch):
    inputs, labels = batch
    ratio = np.random.uniform(0.3, 0.7)
    order = torch.randperm(len(labels))
    logits = compute_outputs(model, ratio * inputs + (1 - ratio) * inputs[order])
    return ratio * cross_entropy(logits, labels) + (1 - ratio) * cross_entropy(
        logits, labels[order]
    )


def test_mixup_not_measured():
    model = StepModel(compute_mixup_loss, compare_predictions, head=make_head_factory())
    data = make_loader(INPUTS, LABELS)
    sfda_point, reachability_point = fit_with_callbacks(model, data)
    assert [sfda_point["loss"], reachability_point["loss"]] == pytest.approx(
        [compute_cross_entropy(model, (INPUTS, LABELS)).item()] * 2, rel=1e-4
    )

    with pytest.raises(ValueError, match=r"mixup.*feature_fn="):
        fit_module(
            [SFDACallback()],
            TrainOnlyModel(compute_mixup_loss, head=make_head_factory()),
            data,
            None,
        )
    model = TrainOnlyModel(compute_mixup_loss, head=make_head_factory())
    sfda_callback = SFDACallback(feature_fn=lambda model, inputs: model.net(inputs))
    reachability = ReachabilityCallback()
    fit_module([sfda_callback, reachability], model, data, None)
    assert sfda_callback.history[-1]["score"] == approx_backbone_score(model)
    assert "loss" not in reachability.history[-1]


def test_explicit_head_selects_loss():
    def compute_loss(model, batch):
        return compute_cross_entropy(model, batch) + mse_loss(
            model.age(model.net(batch[0])), batch[2]
        )

    model = StepModel(compute_loss, head=make_head_factory(), age=make_head_factory(2))
    data = make_loader(INPUTS, LABELS, REGRESSION_TARGETS)
    sfda_callback = SFDACallback(head="age")
    reachability = ReachabilityCallback(head="age", max_samples=201)
    fit_module([sfda_callback, reachability], model, data, data, max_epochs=1)
    assert sfda_callback.history[-1]["score"] == approx_backbone_score(
        model, REGRESSION_TARGETS, task="regression"
    )
    expected = mse_loss(model.age(model.net(INPUTS)), REGRESSION_TARGETS).item()
    assert [
        callback.history[-1]["loss"] for callback in (sfda_callback, reachability)
    ] == pytest.approx([expected] * 2, rel=1e-4)


def test_frozen_teacher_loss_skipped():
    def compute_loss(model, batch):
        return cross_entropy(model.teacher(batch[0]), batch[1]) + compute_cross_entropy(
            model, batch
        )

    model = StepModel(
        compute_loss,
        head=make_head_factory(),
        teacher=lambda: make_mlp(10, 8, 3).requires_grad_(False),
    )
    assert fit_with_callbacks(model, make_loader(INPUTS, LABELS))[0][
        "score"
    ] == approx_backbone_score(model)


def compute_weighted_loss(model, batch):
    return binary_cross_entropy_with_logits(
        compute_outputs(model, batch[0]), batch[1], weight=batch[2]
    )


def compute_masked_loss(model, batch):
    terms = binary_cross_entropy_with_logits(
        compute_outputs(model, batch[0]), batch[1], reduction="none"
    )
    return (terms * ~batch[2]).mean()


@pytest.mark.parametrize(
    ("step", "columns", "is_known"),
    [
        (compute_weighted_loss, (MULTILABEL_TARGETS * IS_KNOWN, IS_KNOWN.float()), IS_KNOWN),
        (compute_masked_loss, (MULTILABEL_TARGETS * IS_KNOWN, ~IS_KNOWN), IS_KNOWN),
        (
            lambda model, batch: compute_masked_loss(
                model, (batch[0], batch[1].clamp(min=0), batch[1] < 0)
            ),
            (MULTILABEL_TARGETS.where(IS_KNOWN, -1),),
            IS_KNOWN,
        ),
        (
            lambda model, batch: compute_weighted_loss(model, (batch[0], (batch[1] + 1) / 2, None)),
            (2 * MULTILABEL_TARGETS - 1,),
            IS_KNOWN | True,
        ),
    ],
    ids=["weight", "missing", "minus one", "signed"],
)
def test_masked_and_signed_labels(step, columns, is_known):
    model = StepModel(step, head=make_head_factory())
    sfda_point, reachability_point = fit_with_callbacks(model, make_loader(INPUTS, *columns))
    assert sfda_point["score"] == approx_backbone_score(
        model, MULTILABEL_TARGETS.where(is_known, -1), task="multilabel", ignore_index=-1
    )
    terms = binary_cross_entropy_with_logits(
        compute_outputs(model), MULTILABEL_TARGETS, reduction="none"
    )
    expected = ((terms * is_known).sum(1) / is_known.sum(1)).mean().item()
    assert [sfda_point["loss"], reachability_point["loss"]] == pytest.approx(
        [expected] * 2, rel=1e-4
    )


def compute_scaled_masked_loss(model, batch):
    is_known = ~batch[1].isnan()
    return mse_loss(compute_outputs(model, batch[0])[is_known], (batch[1][is_known] - 50) / 10)


@pytest.mark.parametrize(
    ("step", "targets", "width"),
    [
        (
            compute_scaled_masked_loss,
            (10 * REGRESSION_TARGETS + 50).where(IS_KNOWN[:, :2], torch.nan),
            2,
        ),
        (
            lambda model, batch: (
                (compute_outputs(model, batch[0]) - (batch[1] - 50) / 10).square().mean()
            ),
            10 * REGRESSION_TARGETS + 50,
            2,
        ),
        (
            lambda model, batch: (
                -compute_outputs(model, batch[0])
                .log_softmax(1)
                .gather(1, batch[1][:, None] - 1)
                .mean()
            ),
            LABELS + 1,
            4,
        ),
    ],
    ids=["masked", "custom loss", "custom loss with offset"],
)
def test_transformed_targets_omit_head_metrics(step, targets, width):
    sfda_point, _ = fit_with_callbacks(
        StepModel(step, head=make_head_factory(width)), make_loader(INPUTS, targets)
    )
    assert not {"r2", "accuracy", "loss"} & set(sfda_point)


def test_integer_regression_with_custom_loss():
    model = StepModel(
        lambda model, batch: (compute_outputs(model, batch[0])[:, 0] - batch[1]).abs().mean(),
        head=make_head_factory(1),
    )
    targets = REGRESSION_TARGETS[:, 0].round()
    sfda_point, _ = fit_with_callbacks(model, make_loader(INPUTS, targets))
    assert sfda_point["score"] == approx_backbone_score(model, targets, task="regression")
    assert "r2" in sfda_point


def test_ignore_index_with_label_offset():
    labels = (LABELS + 1).where(IS_KNOWN[:, 1], 0)
    model = StepModel(
        lambda model, batch: cross_entropy(
            compute_outputs(model, batch[0]), batch[1] - 1, ignore_index=-1
        ),
        head=make_head_factory(),
    )
    sfda_point, reachability_point = fit_with_callbacks(model, make_loader(INPUTS, labels))
    assert sfda_point["score"] == approx_backbone_score(model, labels, ignore_index=0)
    assert reachability_point["loss"] == pytest.approx(
        model.training_fn(model, (INPUTS, labels)).item(), rel=1e-4
    )


def test_classifier_frames_averaged():
    def compute_loss(model, batch):
        logits = compute_outputs(model, batch[0].flatten(0, 1))
        return cross_entropy(logits.unflatten(0, (-1, 2)).mean(1), batch[1])

    model = StepModel(compute_loss, head=make_head_factory())
    frames = torch.stack([INPUTS.flip(0), INPUTS], 1)
    sfda_point, _ = fit_with_callbacks(model, make_loader(frames, LABELS))
    assert sfda_point["score"] == pytest.approx(
        sfda(model.net(frames).mean(1).detach(), LABELS).item(), abs=1e-4
    )


def test_autoencoder_scores_encoder():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_mlp(2, 8, 6)
            self.decoder = make_mlp(6, 8, 2)

        def forward(self, tokens):
            return self.decoder(self.net(tokens))

    model = StepModel(lambda model, batch: mse_loss(model.mae(batch[0]), batch[0]), mae=Autoencoder)
    tokens = INPUTS.view(-1, 5, 2)
    sfda_point, _ = fit_with_callbacks(model, make_loader(tokens, LABELS))
    assert sfda_point["score"] == pytest.approx(
        sfda(model.mae.net(tokens).mean(1).detach(), LABELS).item(), abs=1e-4
    )


def test_group_id_not_mask():
    def compute_group_accuracy(model, batch):
        (compare_predictions(model, batch)[batch[2] == 0]).float().mean()

    model = StepModel(
        lambda model, batch: compute_cross_entropy(model, batch) * (1 + batch[2]).float().mean(),
        compute_group_accuracy,
        head=make_head_factory(),
    )
    sfda_point, _ = fit_with_callbacks(model, make_loader(INPUTS, LABELS, torch.arange(201) % 2))
    assert sfda_point["score"] == approx_backbone_score(model)


def test_batch_statistic_not_mixup():
    model = TrainOnlyModel(
        lambda model, batch: compute_cross_entropy(model, (batch[0] / batch[0].std(), batch[1])),
        head=make_head_factory(),
    )
    sfda_callback = SFDACallback()
    reachability = ReachabilityCallback()
    fit_module(
        [sfda_callback, reachability], model, make_loader(INPUTS, LABELS), None, max_epochs=1
    )
    assert "loss" in sfda_callback.history[-1]
    assert "loss" in reachability.history[-1]


def test_fixed_batch_size_model():
    model = StepModel(
        lambda model, batch: compute_cross_entropy(model, (batch[0].view(32, 10), batch[1])),
        head=make_head_factory(),
    )
    callback = ReachabilityCallback()
    with pytest.warns(UserWarning, match="could not measure everything"):
        fit_module([callback], model, make_loader(INPUTS[:64], LABELS[:64]), None, max_epochs=1)
    assert callback.history[-1]["loss"] == pytest.approx(
        compute_cross_entropy(model, (INPUTS[:64], LABELS[:64])).item(), rel=1e-4
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_backbone_mode_restored():
    def make_model():
        model = StepModel(compute_cross_entropy, head=make_head_factory())
        model.net = torch.jit.script(nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16)))
        return model

    data = make_loader(INPUTS, LABELS)
    assert_same_weights(
        fit_module([SFDACallback()], make_model(), data, data)[1],
        fit_module([], make_model(), data, data)[1],
    )
