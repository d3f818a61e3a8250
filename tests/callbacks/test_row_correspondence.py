"""Each captured row belongs to its sample, whatever a step does to its batch."""

import random

import pytest
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.functional import sfda
from sfda_lightning.runtime.compat import list_nested_tensors
from tests.callbacks.helpers import fit_module
from tests.callbacks.models import (
    INPUTS,
    LABELS,
    StepModel,
    TrainOnlyModel,
    approx_backbone_score,
    compute_cross_entropy,
    fit_with_callbacks,
    make_loader,
)

BY_CLASS = LABELS.argsort(stable=True)


def make_head():
    return nn.Linear(16, 3)


def make_reordering_step(get_order):
    def compute_loss(model, batch):
        order = get_order(model, *batch)
        return compute_cross_entropy(model, (batch[0][order], batch[1][order]))

    return compute_loss


def sort_in_python(model, batch):
    samples = sorted(zip(*batch, strict=True), key=lambda sample: int(sample[1]))
    return compute_cross_entropy(model, list(map(torch.stack, zip(*samples, strict=True))))


def run_generated_inputs_first(model, batch):
    generated = model.embedding(batch[1]) + torch.randn_like(batch[0])
    generated_loss = compute_cross_entropy(model, (generated, batch[1]))
    return generated_loss + compute_cross_entropy(model, batch)


def concatenate_other_inputs_first(model, batch):
    logits = model.head(model.net(torch.cat([batch[0].flip(1), batch[0]])))
    return cross_entropy(logits[len(batch[1]) :], batch[1])


sort_by_input = make_reordering_step(lambda model, inputs, labels: inputs[:, 0].argsort())
STEPS = {
    "reversed": lambda model, batch: compute_cross_entropy(model, [item.flip(0) for item in batch]),
    "sorted by input": sort_by_input,
    "sorted by label": make_reordering_step(lambda model, inputs, labels: labels.argsort()),
    "sorted in python": sort_in_python,
    "private generator": make_reordering_step(
        lambda model, inputs, labels: torch.randperm(len(labels), generator=model.generator)
    ),
    "sometimes shuffled": make_reordering_step(
        lambda model, inputs, labels: torch.arange(len(labels)).roll(int(random.random() < 0.5))
    ),
    "generated first": run_generated_inputs_first,
    "concatenated": concatenate_other_inputs_first,
    "features sliced": lambda model, batch: cross_entropy(
        model.head(model.net(torch.cat([-batch[0], batch[0]])).chunk(2)[1]), batch[1]
    ),
}


def assert_correct_points(model, sfda_point, reachability_point):
    expected_loss = pytest.approx(compute_cross_entropy(model, (INPUTS, LABELS)).item(), rel=1e-4)
    assert sfda_point["score"] == approx_backbone_score(model)
    assert [sfda_point["loss"], reachability_point["loss"]] == [expected_loss] * 2


@pytest.mark.parametrize("name", STEPS)
def test_rows_paired_with_labels(name):
    model = StepModel(
        STEPS[name],
        head=make_head,
        embedding=lambda: nn.Embedding(3, 10),
        generator=torch.Generator,
    )
    # Sorted by class, so that the first batch has one label and sorting by it changes nothing.
    rows = torch.cat([BY_CLASS[:32], BY_CLASS[32:].sort().values])
    data = make_loader(INPUTS[rows], LABELS[rows])
    layer = "net" if name == "features sliced" else None
    assert_correct_points(model, *fit_with_callbacks(model, data, layer=layer))


@pytest.mark.parametrize("forward_scale", [1, 5])
def test_forward_used_only_if_equivalent(forward_scale):
    class ModelWithForward(StepModel):
        def forward(self, inputs):
            return self.head(self.net(forward_scale * inputs))

    model = ModelWithForward(sort_by_input, head=make_head)
    assert_correct_points(model, *fit_with_callbacks(model, make_loader(INPUTS, LABELS)))


def test_reordering_keeps_gradient_statistics():
    data = make_loader(INPUTS, LABELS)
    expected, actual = (
        fit_with_callbacks(StepModel(step, head=make_head), data)[1]["fisher_trace"]
        for step in (compute_cross_entropy, sort_by_input)
    )
    assert actual == pytest.approx(expected, rel=1e-3)


def test_random_augmentation_accepted_unless_reordered():
    def make_model(step):
        return TrainOnlyModel(
            lambda model, batch: step(model, (batch[0] + torch.randn_like(batch[0]), batch[1])),
            head=make_head,
        )

    data = make_loader(INPUTS, LABELS)
    callback = SFDACallback()
    fit_module([callback], make_model(compute_cross_entropy), data, None, max_epochs=1)
    assert callback.history[-1]["score"] > callback.history[-1]["chance"] + 0.1
    model = make_model(sort_by_input)
    with pytest.raises(ValueError, match=r"reorders.*feature_fn="):
        fit_module([SFDACallback()], model, data, None)
    assert model.global_step == 0


class ConditionalGan(TrainOnlyModel):
    def __init__(self):
        super().__init__(
            None,
            head=make_head,
            critic=lambda: nn.Linear(16, 1),
            embedding=lambda: nn.Embedding(3, 10),
        )
        self.automatic_optimization = False

    def training_step(self, batch):
        inputs, labels = batch
        self.optimizers().zero_grad()
        compute_cross_entropy(self, (self.embedding(labels), labels)).backward()
        features = self.net(inputs.requires_grad_())
        (gradients,) = torch.autograd.grad(self.critic(features).sum(), inputs, create_graph=True)
        self.manual_backward(gradients.square().mean() + cross_entropy(self.head(features), labels))
        self.optimizers().step()


def test_gan_with_gradient_penalty():
    callbacks = [SFDACallback(), ReachabilityCallback(max_samples=201)]
    _, model = fit_module(callbacks, ConditionalGan(), make_loader(INPUTS, LABELS), None)
    assert_correct_points(model, *(callback.history[-1] for callback in callbacks))


def test_extra_call_in_later_validation_batch():
    class SamplingModel(StepModel):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 1:
                self.head(self.net(torch.randn_like(batch[0])))
            compute_cross_entropy(self, batch)

    model = SamplingModel(compute_cross_entropy, head=make_head)
    assert_correct_points(model, *fit_with_callbacks(model, make_loader(INPUTS, LABELS)))


class RestrictedTensor(Tensor):
    """Rejects an operation that the callbacks need for labels."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func is not Tensor.unique
        return super().__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("subclass", [RestrictedTensor, tv_tensors.Mask])
def test_tensor_subclasses(subclass):
    def compute_loss(model, batch):
        assert isinstance(batch[0], subclass)
        return compute_cross_entropy(model, batch)

    def collate_rows(rows):
        return INPUTS[rows].as_subclass(subclass), LABELS[rows].as_subclass(subclass)

    data = DataLoader(range(201), 32, collate_fn=collate_rows)
    callbacks = [SFDACallback(), ReachabilityCallback(max_samples=201)]
    _, model = fit_module(callbacks, StepModel(compute_loss, head=make_head), data, data)
    assert_correct_points(model, *(callback.history[-1] for callback in callbacks))
    states = [callback.state_dict() for callback in callbacks] + [callbacks[0].metric.metric_state]
    assert {type(tensor) for tensor in list_nested_tensors(states)} == {Tensor}


def test_hooked_tokens_pooled_without_padding():
    def compute_loss(model, batch):
        return cross_entropy(model.head(model.net(batch["inputs"])[:, 0]), batch["labels"])

    is_long = torch.arange(201) % 2
    tokens = torch.stack([INPUTS, INPUTS.flip(0)], 1)
    mask = torch.stack([torch.ones_like(is_long), is_long], 1)
    columns = {"inputs": tokens, "attention_mask": mask, "labels": LABELS}
    samples = [{key: column[row] for key, column in columns.items()} for row in range(201)]
    model, data = StepModel(compute_loss, head=make_head), DataLoader(samples, 32)
    sfda_point, _ = fit_with_callbacks(model, data, layer="net")
    features = (model.net(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    assert sfda_point["score"] == pytest.approx(sfda(features.detach(), LABELS).item(), abs=1e-4)
