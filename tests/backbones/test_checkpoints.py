import argparse
import os
from fractions import Fraction
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import resample_abs_pos_embed
from torch import nn

from sfda_lightning.backbones import build_backbone, load_backbone
from sfda_lightning.backbones.checkpoint_file import read_checkpoint
from tests.backbones.helpers import IMAGE, compute_features


def prefix_keys(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


@torch.no_grad()
def assert_same_features(backbone, model):
    inputs = backbone.transform.normalize_uint8_pixels(backbone.transform(IMAGE)[None])
    expected = model.eval().forward_head(model.forward_features(inputs), pre_logits=True)
    torch.testing.assert_close(compute_features(backbone), expected)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_load_with_prefix_and_custom_head(architecture):
    model = timm.create_model(architecture, num_classes=4).eval()
    save_file(model.state_dict(), "plain.safetensors")
    torch.save({"state_dict": prefix_keys("module.net.", model)}, "wrapped.pt")
    for filename in ("plain.safetensors", "wrapped.pt"):
        assert_same_features(load_backbone(f"{architecture}={filename}"), model)
    assert compute_features(load_backbone(f"{architecture}=wrapped.pt", 64)).isfinite().all()


def test_load_errors():
    weights = timm.create_model("resnet14t").state_dict()
    torch.save(weights, "deep.pt")
    torch.save({"state_dict": weights, "args": Fraction(1)}, "objects.pt")
    torch.save(timm.create_model("test_vit3").state_dict(), "vit.pt")
    torch.save(prefix_keys("a.", timm.create_model("resnet14t")) | weights, "two.pt")
    Path("truncated.pt").write_bytes(Path("deep.pt").read_bytes()[:999])
    expected_messages = {
        "resnet14t=two.pt": "several networks",
        "resnet14t=truncated.pt": "corrupt",
        "epoch=3.ckpt": "epoch=3.ckpt does not exist",
        "resnet10t=deep.pt": "does not match",
        "test_resnet=vit.pt": "does not match",
        "resnet14t=objects.pt": "could run code",
        "resnet14t=absent.pt": "does not exist",
        "deep.pt": "resnet18=deep.pt",
        "resnet18.a1_in1": "Did you mean resnet18.a1_in1k",
        "local-dir:.": "no config.json",
    }
    for name, message in expected_messages.items():
        with pytest.raises((ValueError, OSError), match=message):
            load_backbone(name)


HEAD = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
LAYOUTS = {
    "net": lambda expected, other: {"net": prefix_keys("module.", expected), "epoch": 9},
    "nested": lambda expected, other: {"run": {"module": prefix_keys("_orig_mod.", expected)}},
    "ema": lambda expected, other: {
        "model": other.state_dict(),
        "model_ema": expected.state_dict(),
    },
    "ema in state_dict": lambda expected, other: {
        "state_dict": prefix_keys("net.", other) | prefix_keys("ema.module.", expected)
    },
    "self-distillation": lambda expected, other: {
        "student": prefix_keys("module.backbone.", other),
        "teacher": prefix_keys("backbone.", expected) | prefix_keys("head.", HEAD),
    },
    "deeper teacher": lambda expected, other: {
        "student": expected.state_dict(),
        "teacher": other.state_dict() | prefix_keys("layer1.7.", HEAD),
    },
    "extra heads": lambda expected, other: (
        expected.state_dict() | prefix_keys("fc.", HEAD) | prefix_keys("aux.", HEAD)
    ),
    "duplicate network": lambda expected, other: (
        prefix_keys("a.", expected) | prefix_keys("b.", expected)
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_network_selection(layout):
    model, other = (timm.create_model("test_resnet") for _ in range(2))
    torch.save(LAYOUTS[layout](model, other), "run.pth")
    assert_same_features(load_backbone("test_resnet=run.pth", 32), model)


def test_custom_head_without_layer_norm():
    model = timm.create_model("test_convnext")
    weights = {
        key: value for key, value in model.state_dict().items() if not key.startswith("head.")
    }
    torch.save(weights | prefix_keys("head.", HEAD), "run.pth")
    assert_same_features(load_backbone("test_convnext=run.pth", 32), model)


@pytest.mark.parametrize(
    "model_kwargs", [{"pre_norm": True}, {"reg_tokens": 1, "no_embed_class": True}]
)
def test_unexpected_body_weights_raise(model_kwargs):
    weights = timm.create_model("test_vit", **model_kwargs).state_dict()
    torch.save(weights | timm.create_model("test_vit").state_dict(), "run.pth")
    with pytest.raises(ValueError, match=r"does not match.*(norm_pre|reg_token)"):
        load_backbone("test_vit=run.pth")


@pytest.mark.parametrize("training_size", [32, 208])
def test_vit_training_size_inference(training_size):
    model = timm.create_model("test_vit", img_size=training_size)
    torch.save(model.state_dict(), "run.pth")
    backbone = load_backbone("test_vit=run.pth")
    assert backbone.transform.size == (training_size, training_size)
    assert_same_features(backbone, model)

    resized = timm.create_model("test_vit", img_size=64)
    position_embeddings = resample_abs_pos_embed(model.pos_embed, [4, 4])
    resized.load_state_dict(model.state_dict() | {"pos_embed": position_embeddings})
    assert_same_features(load_backbone("test_vit=run.pth", 64), resized)


@pytest.mark.parametrize(
    ("architecture", "options", "model_kwargs", "expected_size"),
    [
        ("test_resnet", {"img_size": 48}, {}, (48, 48)),
        ("test_resnet", {"input_size": [3, 32, 64], "gp": "max"}, {"global_pool": "max"}, (32, 64)),
        ("test_vit", {"input_size": [3, 32, 64]}, {"img_size": (32, 64)}, (32, 64)),
        ("test_vit", {"model_kwargs": {"num_heads": 1}}, {"num_heads": 1}, (160, 160)),
    ],
)
def test_timm_training_options(architecture, options, model_kwargs, expected_size):
    model = timm.create_model(architecture, **model_kwargs)
    arguments = argparse.Namespace(
        model=architecture, mean=[0.1, 0.2, 0.3], std=[0.4], interpolation="", crop_pct=None
    )
    vars(arguments).update(options)
    torch.save({"arch": architecture, "args": arguments, "state_dict": model.state_dict()}, "a.tar")
    backbone = load_backbone("a.tar")
    for loaded in (backbone, build_backbone(backbone.to_config())):
        loaded.load_state_dict(backbone.state_dict())
        transform = loaded.transform
        assert (transform.mean, transform.std) == ((0.1, 0.2, 0.3), (0.4,) * 3)
        assert transform.size == expected_size
        assert_same_features(loaded, model)
    assert load_backbone("a.tar", 64).transform.size == (64, 64)


@pytest.mark.parametrize(
    ("architecture", "model_kwargs"),
    [
        ("test_resnet", {"in_chans": 1}),
        ("test_vit", {"global_pool": "avg"}),
        ("test_vit", {"global_pool": "avg", "in_chans": 1, "img_size": 64}),
        ("test_vit3", {"in_chans": 1}),
    ],
)
def test_pooling_and_channels_inferred_from_weights(architecture, model_kwargs):
    model = timm.create_model(architecture, **model_kwargs)
    torch.save({"model": model.state_dict()}, "run.pth")
    assert_same_features(load_backbone(f"{architecture}=run.pth"), model)


def test_unsupported_channel_count_error():
    torch.save(timm.create_model("test_resnet", in_chans=13).state_dict(), "run.pth")
    with pytest.raises(ValueError, match="takes 13 channels"):
        load_backbone("test_resnet=run.pth")


def test_resize_without_set_input_size():
    model = timm.create_model("tnt_s_patch16_224", img_size=32)
    save_file(model.state_dict(), "run.safetensors")
    backbone = load_backbone("tnt_s_patch16_224=run.safetensors", 48)
    expected = resample_abs_pos_embed(model.patch_pos, [3, 3])
    torch.testing.assert_close(backbone.module.patch_pos, expected)
    assert torch.equal(backbone.module.cls_token, model.cls_token)


def test_read_numpy_scalars_and_paths():
    scalars = {"best": np.float32(0.5), "step": np.int64(3), "done": np.True_, "run": np.str_("a")}
    paths = {"data": Path("a/b"), "out": PureWindowsPath("C:/runs")}
    torch.save(scalars | paths | {"generator": np.random.get_state()}, "run.pth")
    checkpoint = read_checkpoint(Path("run.pth"))
    assert {key: checkpoint[key] for key in scalars | paths} == scalars | paths


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.parametrize(
    "wrap", [lambda value: value, lambda value: np.array([value])], ids=["bare", "array"]
)
def test_read_does_not_execute_code(wrap):
    torch.save({"extra": wrap(MkdirOnUnpickle())}, "run.pth")
    with pytest.raises(ValueError, match=r"could run code.*mkdir"):
        read_checkpoint(Path("run.pth"))
    assert not Path("created").exists()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    ("extra", "save_kwargs", "expected_reason"),
    [
        (np.datetime64("2020-01-01"), {}, "DateTime64"),
        (Fraction(1), {"_use_new_zipfile_serialization": False}, "fractions.Fraction"),
        (1, {"pickle_protocol": 4}, "pickle_protocol"),
    ],
)
def test_unsupported_pickle_error_reason(extra, save_kwargs, expected_reason):
    torch.save({"weight": torch.ones(2), "extra": extra}, "valid.pt", **save_kwargs)
    with pytest.raises(ValueError, match=expected_reason):
        read_checkpoint(Path("valid.pt"))
