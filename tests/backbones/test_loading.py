import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from timm.models._hub import save_for_hf
from torch import nn

from sfda_lightning import triage
from sfda_lightning.backbones import Backbone, expand_names, load_backbone
from sfda_lightning.backbones.determinism import smoke_test_backbone
from sfda_lightning.backbones.vision.timm_backbone import TimmBackbone
from sfda_lightning.cli import main
from tests.backbones.helpers import IMAGE, compute_features
from tests.finetune.helpers import save_timm_model


def test_pretrained_timm_agreement():
    (name,) = expand_names(["mobilenetv3_small_100", "mobilenetv3_small_100.lamb*"])
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert name == "mobilenetv3_small_100.lamb_in1k"
    for source in (name, f"hf-hub:timm/{name}"):
        torch.testing.assert_close(
            compute_features(load_backbone(source, crop="model")),
            model(transform(IMAGE)[None]),
            atol=1e-3,
            rtol=0,
        )


def test_image_size_cnn_and_vit(tiny_models):
    cnn, vit = (load_backbone(name, 70) for name in tiny_models)
    assert (cnn.transform.size, vit.transform.size) == ((70, 70), (64, 64))
    assert (compute_features(cnn).shape, compute_features(vit).shape) == ((1, 96), (1, 64))


def test_offline_download_error(monkeypatch, tmp_path, capsys):
    # The client reads the environment variables of these names once, on import.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    assert main(["triage", "digits", "--models", "convnext_atto", "facebook/dinov2-small"]) == 1
    assert capsys.readouterr().out.count("local-dir:DIRECTORY") == 2


@pytest.mark.parametrize(
    ("architecture", "model_kwargs", "size"),
    [("mixer_s32_224", {"drop_rate": 0.0}, 64), ("vgg11", {"mlp_ratio": 0.01}, 16)],
    ids=["weight mismatch", "forward error"],
)
def test_unsupported_image_size_error(architecture, model_kwargs, size):
    message = f"does not support `image_size={size}`.* default of 224 × 224"
    with pytest.raises(ValueError, match=message):
        load_backbone(save_timm_model("model", architecture, **model_kwargs), size)


class AlwaysOnDropout(nn.Module):
    def forward(self, inputs):
        return nn.functional.dropout(inputs, 0.5)


class NumpyNoise(nn.Dropout):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, inputs):
        return super().forward(inputs) + self.scale * np.random.random()


def test_nondeterministic_features_raise(tiny_models, image_directory):
    backbone = load_backbone(tiny_models[0], 32)
    backbone.module.act1 = AlwaysOnDropout()
    with pytest.raises(ValueError, match="other features each time"):
        smoke_test_backbone(backbone)
    models = {
        "torch": AlwaysOnDropout(),
        "numpy": NumpyNoise(1.0),
        "deterministic": NumpyNoise(0.0),
    }
    ranking = triage(image_directory, models, measure="logme", progress=False)
    assert [row.model for row in ranking] == ["deterministic"]
    assert str(ranking.failed).count("other features each time") == 2


@pytest.mark.parametrize(
    ("architecture", "model_kwargs", "spatial_axes"),
    [
        ("test_resnet", {}, (2, 3)),
        ("test_resnet", {"feature_cls": "dict"}, (2, 3)),
        ("test_vit", {"img_size": 64}, (2, 3)),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "embed_dim": 24}, (1, 2)),
    ],
    ids=["list", "dict", "equal map sizes", "channels last"],
)
def test_features_only_uses_last_stage(architecture, model_kwargs, spatial_axes):
    model = timm.create_model(architecture, features_only=True, **model_kwargs).eval()
    images = torch.rand(2, 3, 64, 64)
    stages = model(images)
    last_stage = list(stages.values() if isinstance(stages, dict) else stages)[-1]
    for module in (model, nn.Sequential(model)):
        torch.testing.assert_close(Backbone(module)(images), last_stage.mean(spatial_axes))


@pytest.mark.parametrize(
    ("name", "model_kwargs", "is_classifier"),
    [
        ("vit_base_patch32_clip_224.openai", {}, False),
        ("resnet50_clip.openai", {}, False),
        ("convnext_base.clip_laion2b", {}, False),
        ("vit_base_patch32_clip_224.openai_ft_in1k", {}, True),
        ("vit_base_patch32_clip_224.openai", {"num_classes": 256}, True),
        ("resnet18", {"num_classes": 512}, True),
    ],
)
def test_source_head_excludes_projection(name, model_kwargs, is_classifier):
    with torch.device("meta"):
        backbone = TimmBackbone(timm.create_model(name, **model_kwargs), None)
    assert (backbone.source_head is not None) == is_classifier


def test_leep_rejects_projection_head(tiny_models, image_directory):
    model = timm.create_model("vit_base_patch32_clip_224.openai", embed_dim=24, depth=1)
    save_for_hf(model, "clip", model_args={"embed_dim": 24, "depth": 1}, safe_serialization=True)
    models = ["local-dir:clip", tiny_models[0]]
    ranking = triage(image_directory, models, measure="leep", image_size=32, progress=False)
    assert [row.model for row in ranking] == [tiny_models[0]]
    assert "linear classifier" in str(ranking.failed)
