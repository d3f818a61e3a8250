"""`weight_change`, `distance` and `path_length` under adapters, parametrizations and pruning."""

import copy
import pickle

import pytest
import timm
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.callbacks.statistics.trajectory import Trajectory
from sfda_lightning.callbacks.statistics.weights import subsample_stage_weights
from sfda_lightning.callbacks.weights.adapter_detection import find_adapted_layers
from tests.callbacks.helpers import (
    Net,
    assert_same_weights,
    compute_expected_score,
    fit_module,
    make_train_loader,
)
from tests.helpers import MergeOnEvalLinear


class LayerLora(nn.Module):
    def __init__(self, base, rank=2, activation=torch.clone):
        super().__init__()
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)
        self.pretrained = base.requires_grad_(False)
        self.dropout = nn.Dropout(0.1)
        self.activation = activation

    def forward(self, inputs):
        return self.pretrained(inputs) + 3 * self.up(
            self.activation(self.down(self.dropout(inputs)))
        )

    def merge_weights(self):
        return self.pretrained.weight + 3 * self.up.weight @ self.down.weight


class Factors(nn.Module):
    """Two bare parameters with a nonzero product. It also serves as a parametrization."""

    def __init__(self, base):
        super().__init__()
        self.left = nn.Parameter(0.1 * torch.randn(len(base.weight), 2))
        self.right = nn.Parameter(0.1 * torch.randn(2, base.weight[0].numel()))

    def forward(self, weight):
        return weight + 0.5 * (self.left @ self.right).view_as(weight)


class ParameterLora(Factors):
    def __init__(self, base):
        super().__init__(base)
        self.base = base.requires_grad_(False)
        self.calls = []

    def forward(self, inputs):
        self.calls.append(self.training)
        return self.base(inputs) + 0.5 * inputs @ self.right.T @ self.left.T

    def merge_weights(self):
        return Factors.forward(self, self.base.weight)


class FunctionalLora(ParameterLora):
    """Never calls its base layer."""

    def forward(self, inputs):
        base = self.base
        if isinstance(base, nn.Embedding):
            return nn.functional.embedding(inputs, self.merge_weights())
        if isinstance(base, nn.Linear):
            return nn.functional.linear(inputs, self.merge_weights(), base.bias)
        return base._conv_forward(inputs, self.merge_weights(), base.bias)


def add_parametrized_lora(layer):
    return parametrize.register_parametrization(
        layer.requires_grad_(False), "weight", Factors(layer)
    )


def merge_by_hand(layer):
    """Return the effective weight without the package's code, and without modifying `layer`."""
    if isinstance(layer, MergeOnEvalLinear):
        return layer.weight + (0 if layer.merged else layer.delta)
    if hasattr(layer, "merge_weights"):
        return layer.merge_weights()
    if hasattr(layer, "weight_mask"):
        return layer.weight_orig * layer.weight_mask
    if hasattr(layer, "weight_g"):
        return layer.weight_g * nn.functional.normalize(layer.weight_v)
    if hasattr(layer, "weight_u"):
        return layer.weight_orig / (layer.weight_u @ layer.weight_orig @ layer.weight_v)
    if parametrize.is_parametrized(layer):
        return copy.deepcopy(layer.parametrizations.weight).eval()()
    return layer.weight


class WeightRecorder(Callback):
    """Records the first layer's effective weight, and a vector of all effective weights."""

    def __init__(self):
        self.matrices = []
        self.vectors = []

    def record_weights(self, trainer, module, *_):
        layer = module.body[0]
        matrix = merge_by_hand(layer).detach().clone()
        (bias,) = [value for name, value in layer.named_parameters() if name.endswith("bias")]
        weights = [matrix, bias, *module.body[1].parameters(), *module.last.parameters()]
        self.matrices.append(matrix)
        self.vectors.append(torch.cat([weight.detach().flatten() for weight in weights]))

    on_train_start = on_train_batch_end = on_train_epoch_end = record_weights


def make_net(adapt):
    module = Net()
    module.body[0] = adapt(module.body[0])
    return module


def assert_values_match_recorded_weights(module, *other_callbacks):
    sfda, reachability = SFDACallback(), ReachabilityCallback(path_every_n_steps=1)
    recorder = WeightRecorder()
    scored_weights = WeightRecorder()
    scored_weights.on_validation_epoch_end = scored_weights.record_weights
    scored_weights.on_train_epoch_end = lambda *_: None
    fit_module([*other_callbacks, recorder, scored_weights, sfda, reachability], module)
    initial, final = recorder.matrices[0], scored_weights.matrices[-1]
    path = torch.stack(recorder.vectors)
    expected_change = ((final - initial).norm() / initial.norm()).item()
    assert sfda.history[-1]["weight_change"] == pytest.approx(expected_change, rel=1e-4, abs=1e-7)
    point = reachability.history[-1]
    assert point["distance"] == pytest.approx((path[-1] - path[0]).norm().item(), rel=1e-4)
    assert point["path_length"] == pytest.approx(
        path.diff(dim=0).norm(dim=1).sum().item(), rel=1e-4
    )
    assert "information" in point
    is_trained = any(parameter.requires_grad for parameter in module.body[0].parameters())
    assert sfda.history[-1]["learning_rate"] == 0.1 * is_trained


REPARAMETRIZATIONS = {
    "two_layers": LayerLora,
    "rank_above_width": lambda layer: LayerLora(layer, rank=20),
    "trainable_base": lambda layer: LayerLora(layer).requires_grad_(),
    "two_parameters": ParameterLora,
    "uncalled_base": FunctionalLora,
    "merge_on_eval": lambda layer: MergeOnEvalLinear(10, 16),
    "parametrized_lora": add_parametrized_lora,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "weight_norm_hook": nn.utils.weight_norm,
    "spectral_norm_hook": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("adapt", REPARAMETRIZATIONS.values(), ids=REPARAMETRIZATIONS)
def test_values_match_manual_merge_and_training_is_unchanged(adapt):
    module = make_net(adapt)
    assert_values_match_recorded_weights(module)
    assert_same_weights(module, fit_module([], make_net(adapt))[1])


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("resets_weights", [False, True])
def test_iterative_pruning(is_frozen, resets_weights):
    module = make_net(lambda layer: layer.requires_grad_(not is_frozen))
    pruning = ModelPruning(
        "l1_unstructured",
        [(module.body[0], "weight")],
        amount=0.2,
        use_lottery_ticket_hypothesis=resets_weights,
    )
    assert_values_match_recorded_weights(module, pruning)


def test_pruning_made_permanent_during_training():
    class PruneThenRemove(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 3:
                prune.l1_unstructured(module.body[0], "weight", 0.5)
            if trainer.global_step == 12:
                prune.remove(module.body[0], "weight")

    assert_values_match_recorded_weights(Net(), PruneThenRemove())


def test_adapter_on_head_is_one_layer():
    module = Net()
    module.last = LayerLora(module.last)
    callback = SFDACallback()
    fit_module([callback], module, max_epochs=1)
    assert callback.history[-1]["score"] == compute_expected_score(module)


def test_adapter_added_during_training():
    model = nn.Sequential(nn.Linear(10, 16, bias=False))
    initial = model[0].weight.detach().clone()
    trajectory = Trajectory()
    trajectory.track_parameters(model)
    nn.init.normal_(model[0].weight)
    model[0] = LayerLora(model[0])
    trajectory.track_parameters(model)
    nn.init.normal_(model[0].up.weight)
    assert trajectory.distance == pytest.approx((model[0].merge_weights() - initial).norm().item())


def test_layer_replaced_with_another_shape():
    model = nn.Sequential(nn.Linear(10, 16))
    trajectory = Trajectory()
    trajectory.track_parameters(model)
    model[0] = nn.Linear(10, 4)
    trajectory.accumulate_weight_path_length()
    assert (trajectory.distance, trajectory.length) == (0, 0)


def test_distance_with_pruned_base_under_adapter():
    model = nn.Sequential(LayerLora(nn.Linear(10, 16)))
    initial = model[0].merge_weights().detach()
    trajectory = Trajectory()
    trajectory.track_parameters(model)
    nn.init.normal_(model[0].up.weight)
    prune.l1_unstructured(model[0].pretrained, "weight", 0.5)
    expected = pytest.approx((model[0].merge_weights() - initial).norm().item(), rel=1e-5)
    assert (trajectory.distance, trajectory.length) == (expected, expected)


def test_distance_from_stored_source_parameters():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(10, 16, bias=False)))
    initial = model[0].weight.detach()
    trajectory = Trajectory(copy.deepcopy(model.state_dict()))
    nn.init.normal_(model[0].parametrizations.weight.original1)
    trajectory.track_parameters(model)
    assert trajectory.distance == pytest.approx((model[0].weight - initial).norm().item())


@pytest.mark.parametrize("adapt", [ParameterLora, add_parametrized_lora])
def test_resume_stores_no_base_weight(adapt):
    def fit_callbacks(**settings):
        callbacks = [SFDACallback(), ReachabilityCallback()]
        module = make_net(adapt)
        module.body[3].p = 0
        trainer, _ = fit_module(callbacks, module, make_train_loader(shuffle=False), **settings)
        trainer.save_checkpoint("run.ckpt")
        return callbacks

    uninterrupted = fit_callbacks()
    fit_callbacks(max_epochs=1)
    resumed = fit_callbacks(ckpt_path="run.ckpt")
    for actual, expected in zip(resumed, uninterrupted, strict=True):
        assert actual.history[-1] == pytest.approx(expected.history[-1], rel=1e-4)
    assert (16, 10) not in [weight.shape for weight in resumed[1].state_dict()["start"].values()]


def assert_adapter_matches_merged_layer(model, merge, layer_name="0"):
    """Perturb the trainable parameters, and compare with `merge()`, a plain model's weight."""
    initial = merge().detach().clone()
    trajectory = Trajectory()
    trajectory.track_parameters(model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    state = copy.deepcopy(model.state_dict())
    merged = merge().detach()
    generator_state = torch.get_rng_state()
    expected = pytest.approx((merged - initial).norm().item(), rel=1e-4)
    assert (trajectory.distance, trajectory.length) == (expected, expected)
    (actual,) = subsample_stage_weights(model, [[layer_name]])
    (plain,) = subsample_stage_weights(nn.Sequential(nn.ParameterList([merged])), [["0"]])
    torch.testing.assert_close([*actual.values()], [*plain.values()])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator_state)


BASE_LAYERS = {
    "linear": lambda: nn.Linear(40, 70),
    "embedding": lambda: nn.Embedding(50, 12),
    "conv1d": lambda: nn.Conv1d(4, 6, 3, padding=1),
    "conv2d": lambda: nn.Conv2d(4, 6, 3, padding=1),
    "strided": lambda: nn.Conv2d(3, 6, 7, stride=2, padding=3),
    "patches": lambda: nn.Conv2d(3, 6, 4, stride=4),
    "conv3d": lambda: nn.Conv3d(2, 6, 3, padding=1),
}
OTHER_CONVOLUTIONS = {
    "dilated": lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), 2, padding_mode="reflect"),
    "same_padding": lambda: nn.Conv2d(4, 6, 3, padding="same"),
    "grouped": lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2),
}


@pytest.mark.parametrize("name", BASE_LAYERS | OTHER_CONVOLUTIONS)
def test_base_layer_types(name):
    torch.manual_seed(0)
    model = nn.Sequential(FunctionalLora((BASE_LAYERS | OTHER_CONVOLUTIONS)[name]()))
    assert_adapter_matches_merged_layer(model, model[0].merge_weights)


@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
@pytest.mark.parametrize("option", ["use_dora", "use_rslora"])
@pytest.mark.parametrize("name", [*BASE_LAYERS, "transposed", "transposed_square"])
def test_peft_merge_agreement(name, option):
    peft = pytest.importorskip("peft")
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    layers = {"transposed": lambda: Conv1D(70, 40), "transposed_square": lambda: Conv1D(40, 40)}
    base = nn.Sequential((BASE_LAYERS | layers)[name]())
    config = peft.LoraConfig(r=4, target_modules=["0"], lora_dropout=0.1, **{option: True})
    model = peft.get_peft_model(base, config)
    assert_adapter_matches_merged_layer(
        model, lambda: copy.deepcopy(model).merge_and_unload()[0].weight, "base_model.model.0"
    )


def test_large_bfloat16_layers_have_small_sketches():
    torch.manual_seed(0)
    model = nn.Sequential(*(LayerLora(nn.Linear(512, 512)) for _ in range(6))).bfloat16()
    trajectory = Trajectory()
    trajectory.track_parameters(model)
    for layer in model:
        nn.init.normal_(layer.up.weight, std=1e-4)  # below the resolution of the base weight
    changes = [3 * layer.up.weight.float() @ layer.down.weight.float() for layer in model]
    expected = torch.stack(changes).norm().item()
    assert trajectory.distance == pytest.approx(expected, rel=1e-3)
    assert trajectory.length == pytest.approx(expected, rel=0.05)
    assert len(pickle.dumps(trajectory.initial_weights)) < 10**5


def test_large_embedding_path_length():
    torch.manual_seed(0)
    model = nn.Sequential(FunctionalLora(nn.Embedding(5000, 16)))
    initial = model[0].merge_weights().detach()
    trajectory = Trajectory()
    trajectory.track_parameters(model)
    model[0].left.data += 1
    expected = (model[0].merge_weights() - initial).norm().item()
    assert trajectory.length == pytest.approx(expected, rel=0.05)


def test_reading_runs_no_user_code_on_the_original():
    layer = ParameterLora(nn.Linear(10, 16))
    layer.base.register_forward_hook(lambda *_: pytest.fail("A hook ran."))
    model = nn.Sequential(layer)
    assert_adapter_matches_merged_layer(model, layer.merge_weights)
    assert layer.calls == []
    assert layer.training


@pytest.mark.parametrize("activation", [torch.relu, nn.functional.gelu, torch.tanh])
def test_nonlinear_adapter_is_not_merged(activation):
    assert not find_adapted_layers(nn.Sequential(LayerLora(nn.Linear(10, 16), 2, activation)))


@pytest.mark.parametrize("name", ["test_vit", "test_nfnet", "mobileone_s0"])
def test_plain_models_have_no_adapted_layers(name):
    model = timm.create_model(name)
    for index, parameter in enumerate(model.parameters()):
        parameter.requires_grad = index % 3 == 0
    assert not find_adapted_layers(model)
