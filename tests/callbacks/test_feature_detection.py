"""The callbacks locate the features, or raise an error that says which argument to pass."""

import logging

import pytest
import timm
import torch
import torchvision
import transformers
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    linear,
    mse_loss,
    normalize,
)
from torch.utils.data import DataLoader, TensorDataset

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.functional import sfda
from tests.callbacks.helpers import (
    VAL,
    Net,
    compute_expected_score,
    fit_module,
    make_train_loader,
    make_val_loader,
)

LABELS = torch.arange(24) % 3
IMAGES = (
    torch.randn(24, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    + 0.2 * LABELS[:, None, None, None]
)
IMAGE_LOADER = DataLoader(
    [
        {"pixel_values": inputs, "labels": labels}
        for inputs, labels in zip(IMAGES, LABELS, strict=True)
    ],
    8,
)


class LibraryModelWrapper(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        if isinstance(self.model, transformers.PreTrainedModel):
            return self.model(**batch).loss
        return cross_entropy(self.model(batch["pixel_values"]), batch["labels"])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def make_transformers_vit():
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, num_labels=3, **sizes)
    )


def approx_score(features):
    return pytest.approx(sfda(features, LABELS).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("make_model", "head"),
    [
        (lambda: timm.create_model("test_efficientnet", num_classes=3), "classifier"),
        (lambda: timm.create_model("test_vit", num_classes=3, img_size=32), "head"),
        (lambda: timm.create_model("test_convnext", num_classes=3), "head.fc"),
        (lambda: torchvision.models.mobilenet_v3_small(num_classes=3), "classifier.0"),
        (make_transformers_vit, "classifier"),
    ],
)
def test_library_models_with_dict_batches(make_model, head, caplog):
    model = make_model().eval()
    head_inputs = []
    with model.get_submodule(head).register_forward_pre_hook(
        lambda _, args: head_inputs.append(args[0])
    ):
        model(IMAGES)
    callback = SFDACallback()
    with caplog.at_level(logging.INFO, "lightning.pytorch.sfda"):
        logging.getLogger("lightning.pytorch.sfda").addHandler(caplog.handler)
        fit_module([callback], LibraryModelWrapper(model), IMAGE_LOADER, IMAGE_LOADER, max_epochs=1)
        logging.getLogger("lightning.pytorch.sfda").removeHandler(caplog.handler)
    assert callback.frozen_score == approx_score(head_inputs[0])
    assert {message for message in caplog.messages if "scoring" in message} == {
        f"SFDACallback: scoring the input of 'model.{head}' on 24 rows of validation data."
    }


def test_map_and_token_pooling():
    cnn = timm.create_model("test_resnet").eval()
    vit = timm.create_model("test_vit", img_size=32).eval()
    for model, layer, axes in ((cnn, "model.layer4", (2, 3)), (vit, "model.norm", 1)):
        callback = SFDACallback(layer=layer)
        expected = approx_score(model.forward_features(IMAGES).mean(axes))
        fit_module([callback], LibraryModelWrapper(model), IMAGE_LOADER, IMAGE_LOADER, max_epochs=1)
        assert callback.frozen_score == expected


def test_multiple_layers_with_inplace_relu():
    callback = SFDACallback(layer=["body.1", "body"])
    trainer, module = fit_module([callback])
    assert trainer.callback_metrics["sfda/layer/body.1"].item() == compute_expected_score(
        module, layers=slice(2)
    )
    assert (
        callback.history[-1]["layer/body"]
        == callback.history[-1]["score"]
        == compute_expected_score(module)
    )


def test_binary_head_with_frozen_teacher():
    class DistillationNet(Net):
        def __init__(self):
            super().__init__()
            self.last = nn.Linear(16, 1)
            self.teacher = nn.Linear(10, 1).requires_grad_(False)

        def compute_loss(self, batch):
            logits = self.last(self.body(2 * batch[0])) + self.teacher(batch[0]) * 0
            return binary_cross_entropy_with_logits(logits[:, 0], batch[1])

    data = TensorDataset(VAL.tensors[0], (VAL.tensors[1] == 0).float())
    callback = SFDACallback()
    _, module = fit_module(
        [callback], DistillationNet(), make_val_loader(data), make_val_loader(data)
    )
    is_correct = (module.last(module.body.eval()(2 * data.tensors[0]))[:, 0] > 0) == data.tensors[1]
    assert callback.history[-1]["score"] == compute_expected_score(module, data)
    assert callback.history[-1]["accuracy"] == pytest.approx(is_correct.float().mean().item())


class TwoHeadNet(Net):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(10, 3)

    def compute_loss(self, batch):
        return cross_entropy(self.last(self.body(2 * batch[0])) + self.other(batch[0]), batch[1])


class NoLinearLayerNet(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.BatchNorm1d(10)

    def compute_loss(self, batch):
        return cross_entropy(self.body(2 * batch[0]), batch[1])


class CustomKeyNet(Net):
    def compute_loss(self, batch):
        return super().compute_loss((batch["signal"], batch["kind"]))


class CosineHeadNet(Net):
    def compute_loss(self, batch):
        return cross_entropy(
            10 * linear(normalize(self.body(2 * batch[0])), normalize(self.last.weight)), batch[1]
        )


class LabelLastNet(Net):
    def compute_loss(self, batch):
        return super().compute_loss((batch[0], batch[2]))


def make_domain_loader():
    return make_val_loader(TensorDataset(VAL.tensors[0], torch.arange(201) % 2, VAL.tensors[1]))


def make_custom_key_loader():
    return DataLoader([{"kind": labels, "signal": inputs, "id": 0} for inputs, labels in VAL], 32)


@pytest.mark.parametrize(
    ("model_class", "make_loader", "options", "hint", "fixed_options"),
    [
        (TwoHeadNet, make_val_loader, {}, "head=", {"head": "last"}),
        (NoLinearLayerNet, make_val_loader, {}, "layer='body'", {"layer": "body"}),
        (
            Net,
            make_val_loader,
            {"layer": "bdoy"},
            "'body'",
            {"feature_fn": lambda model, inputs: model.body(2 * inputs)},
        ),
    ],
)
def test_detection_error_hint(model_class, make_loader, options, hint, fixed_options):
    net = model_class()
    with pytest.raises(ValueError, match=hint):
        fit_module([SFDACallback(**options)], net, make_loader(), make_loader())
    assert net.global_step == 0
    callback = SFDACallback(**fixed_options)
    fit_module([callback], net, make_loader(), make_loader())
    net.body = net.body if isinstance(net.body, nn.Sequential) else nn.Sequential(net.body)
    assert callback.history[-1]["score"] == compute_expected_score(net)


@pytest.mark.parametrize(
    ("model_class", "make_loader"),
    [
        (CosineHeadNet, make_val_loader),
        (LabelLastNet, make_domain_loader),
        (CustomKeyNet, make_custom_key_loader),
    ],
)
def test_inference_from_traced_loss(model_class, make_loader):
    callback = SFDACallback()
    _, net = fit_module([callback], model_class(), make_loader(), make_loader(), max_epochs=1)
    assert callback.history[-1]["score"] == compute_expected_score(net)
    assert ("accuracy" in callback.history[-1]) == (model_class is not CosineHeadNet)


def test_iterator_rejected():
    batches = (batch for batch in make_train_loader())
    with pytest.raises(ValueError, match="dataloader="):
        fit_module([SFDACallback()], train=batches, val=None)


def test_auxiliary_loss_and_squeezed_batch():
    class AuxiliaryLossNet(Net):
        def __init__(self):
            super().__init__()
            self.decoder = nn.Linear(16, 10)

        def compute_logits(self, features):
            return 3 * self.last(features.squeeze()).view(-1, 3)

        def compute_loss(self, batch):
            features = self.body(2 * batch[0])
            return mse_loss(self.decoder(features), batch[0]) + cross_entropy(
                self.compute_logits(features), batch[1]
            )

    sfda_callback = SFDACallback()
    reachability = ReachabilityCallback(dataloader=make_val_loader(), max_samples=201)
    _, module = fit_module(
        [sfda_callback, reachability], AuxiliaryLossNet(), val=DataLoader(VAL, 50)
    )
    inputs, labels = VAL.tensors
    assert sfda_callback.history[-1]["score"] == compute_expected_score(module)
    assert reachability.history[-1]["loss"] == pytest.approx(
        cross_entropy(module.compute_logits(module.body.eval()(2 * inputs)), labels).item(),
        rel=1e-4,
    )
    assert reachability.history[-1]["fisher_trace"] > 0
