import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torchvision.models import mobilenet_v3_small

from sfda_lightning.backbones import Backbone, load_backbone
from sfda_lightning.backbones.lora import add_adapters, merge_adapters
from sfda_lightning.deploy import export
from sfda_lightning.finetune import FineTuner
from tests.backbones.helpers import save_transformers_model
from tests.deploy.test_export import assert_usage_code_matches, randomize_head
from tests.finetune.helpers import fit_fine_tuner, save_timm_model


class WeightReader(nn.Module):
    """Reads its layer's weight without calling the layer, as BEiT's attention does."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 5)

    def forward(self, inputs):
        return inputs @ self.layer.weight.T / self.layer.in_features


def randomize_adapters(module):
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.05)
    return module


def list_adapted_types(backbone):
    return [type(layer.base_layer) for layer in backbone.modules() if hasattr(layer, "lora_A")]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(8, 5),
        WeightReader(),
        StdConv2d(4, 6, 3),
        Conv2dSame(4, 6, 3, stride=2),
        nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"),
    ],
    ids=["linear", "weight_reader", "standardized", "same_padding", "grouped"],
)
def test_adapter_equals_low_rank_weight_update(layer):
    backbone = Backbone(nn.Sequential(layer))
    weight = next(layer.parameters())
    inputs = torch.randn(2, 4, 8, 8)
    initial = backbone(inputs)
    add_adapters(backbone)
    torch.testing.assert_close(backbone(inputs), initial)

    adapted = randomize_adapters(backbone)(inputs)
    down, up = (parameter for parameter in backbone.parameters() if parameter.requires_grad)
    merged = merge_adapters(backbone)
    assert not list_adapted_types(merged)
    torch.testing.assert_close(next(merged.parameters()), weight + (up @ down).view_as(weight))
    torch.testing.assert_close(merged(inputs), adapted)
    assert not torch.allclose(adapted, initial)


def test_layer_selection():
    mostly_linear = Backbone(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Linear(8, 8)))
    add_adapters(mostly_linear)
    assert list_adapted_types(mostly_linear) == [nn.Linear]

    depthwise = nn.Conv2d(8, 8, 3, groups=8)
    mostly_convolutional = Backbone(nn.Sequential(nn.Conv2d(3, 8, 3), depthwise, nn.Linear(8, 2)))
    add_adapters(mostly_convolutional)
    assert list_adapted_types(mostly_convolutional) == [nn.Conv2d, nn.Linear]

    module = FineTuner(mobilenet_v3_small(width_mult=0.25), 3, 32, train="lora")
    assert set(list_adapted_types(module)) == {nn.Conv2d}  # and none of its classifier's layers

    tied = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="train='full'"):
        add_adapters(Backbone(nn.Sequential(tied, tied)))


def test_missing_peft_names_extra(tiny_models, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match="pip install peft"):
        FineTuner(tiny_models[0], 3, 32, train="lora")


def test_checkpoint_resumes_loads_and_exports(image_directory, capsys):
    name = save_timm_model("model", "test_resnet", channels=[8] * 4, stem_width=4)
    checkpointer = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    options = {"epochs": 2, "train": "lora", "keep_best": False}
    settings = {"enable_checkpointing": True}
    module, trainer = fit_fine_tuner(
        name, image_directory, callbacks=[checkpointer], trainer_settings=settings, **options
    )
    resumed, _ = fit_fine_tuner(name, image_directory, checkpoint="saved/epoch=0.ckpt", **options)
    torch.testing.assert_close(resumed.state_dict(), module.state_dict(), atol=0, rtol=0)

    pretrained = load_backbone(name, 32)
    for key, value in module.backbone.state_dict().items():
        if "lora_" not in key:
            assert torch.equal(value, pretrained.state_dict()[key.replace(".base_layer", "")]), key

    trainer.save_checkpoint("run.ckpt")
    batch = module.preprocessing.make_example_batch(2)
    expected = module.eval().features(batch)
    assert not torch.allclose(pretrained(batch), expected, atol=1e-3)
    loaded = FineTuner.load_from_checkpoint("run.ckpt", weights_only=True)
    assert torch.equal(loaded.eval().features(batch), expected)
    for backbone in (load_backbone("run.ckpt"), FineTuner("run.ckpt", 3, train="lora").backbone):
        torch.testing.assert_close(backbone.eval()(batch), expected, atol=1e-4, rtol=1e-4)
    assert_usage_code_matches(module, export("run.ckpt", "exported"), capsys)


def test_export_merges_live_transformers_model(capsys):
    save_transformers_model("ViTMAE")
    module = randomize_adapters(randomize_head(FineTuner("model", 3, train="lora")))
    assert_usage_code_matches(module, export(module, "exported"), capsys, tolerance=0.03)
    assert list_adapted_types(module)
