import json
import os
import shutil
import stat
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import ExifTags, Image
from safetensors.torch import load_file

from sfda_lightning.backbones.vision.transformers_backbone import load_transformers_backbone
from sfda_lightning.cli import main
from sfda_lightning.deploy import export
from sfda_lightning.deploy.export_directory import open_staging_directory
from sfda_lightning.deploy.formats import timm_format
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.modalities.image.pixels import open_image
from tests.backbones.helpers import save_transformers_model
from tests.finetune.helpers import fit_fine_tuner, save_timm_model, write_color_table
from tests.helpers import make_tinted_image

VIT_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
}
RESNET_CONFIG = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
IMAGE = make_tinted_image(1, 0, size=(71, 50))  # resizing leaves an odd margin to crop


def assert_usage_code_matches(module, exported, capsys, tolerance=1e-4):
    """Run ``exported.usage``, which must not import this package, and compare its outputs."""
    IMAGE.save("image.png")
    assert "sfda" not in exported.usage
    namespace = {"PATH": "image.png"}
    exec(exported.usage, namespace)
    expected = module.eval()(module.preprocessing(IMAGE)[None])[0]
    torch.testing.assert_close(namespace["outputs"], expected, atol=tolerance, rtol=1e-4)
    assert all(repr(name) in capsys.readouterr().out for name in module.classes[-1:])


def randomize_head(module):
    torch.nn.init.normal_(module.head.weight, std=0.3)
    module.update_training_metadata(classes=("ant", "bee", "cat"))
    return module


def test_export_keeps_frozen_backbone(tiny_models, capsys):
    module = randomize_head(FineTuner(tiny_models[0], 3, 32, train="head"))
    assert_usage_code_matches(module, export(module, "out"), capsys)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("test_resnet", {}),
        ("test_vit", {"depth": 1}),
        ("repvit_m0_9", {"depth": [1, 1, 1, 1]}),
        ("efficientvit_m0", {"embed_dim": [16, 32, 32], "depth": [1, 1, 1], "num_heads": [1] * 3}),
        pytest.param(
            "volo_d1_224",
            {},
            marks=pytest.mark.skipif(timm.__version__ < "1.1", reason="timm cannot resize it"),
        ),
    ],
    ids=["plain", "resized", "two_heads", "batchnorm_head", "auxiliary_head"],
)
def test_export_timm(image_directory, architecture, arguments, capsys):
    data = ImageDataModule(image_directory, max_train_samples=16)
    module, _ = fit_fine_tuner(
        save_timm_model("model", architecture, **arguments), data, image_size=64
    )
    assert_usage_code_matches(module, export(module, "it's out"), capsys, tolerance=1e-3)
    weights = load_file("it's out/model.safetensors")
    pretrained_class_count = 5
    assert all(pretrained_class_count not in value.shape[:1] for value in weights.values())


@pytest.mark.parametrize("kind", ["ViT", "Dinov2", "CLIPVision", "ResNet"])
def test_export_transformers(image_directory, kind, capsys):
    arguments = RESNET_CONFIG if kind == "ResNet" else VIT_CONFIG
    config = getattr(transformers, f"{kind}Config")(**arguments)
    getattr(transformers, f"{kind}Model")(config).save_pretrained("model")
    transformers.BitImageProcessor(
        size={"shortest_edge": 55}, crop_size={"height": 48, "width": 48}
    ).save_pretrained("model")
    module, trainer = fit_fine_tuner(
        "model", ImageDataModule(image_directory, max_train_samples=16)
    )
    trainer.save_checkpoint("run.ckpt")
    Path("model").rename("moved")
    exported = export("run.ckpt", "out")
    assert ("AutoModelForImageClassification" in exported.usage) == (kind != "CLIPVision")
    # The two libraries' resizing differs by one gray level at some pixels.
    assert_usage_code_matches(module, exported, capsys, tolerance=0.03)


@pytest.mark.parametrize("kind", ["MobileViT", "ViTMAE", "Siglip2Vision"])
def test_export_nonstandard_inputs(kind, capsys):
    save_transformers_model(kind)
    module = randomize_head(FineTuner("model", 3, image_size=48))
    assert_usage_code_matches(module, export(module, "out"), capsys, tolerance=0.03)


def test_export_resized_swin(capsys):
    arguments = {"embed_dim": 12, "depths": [2, 2], "num_heads": [1, 1]}
    model_name = save_timm_model("model", "swin_tiny_patch4_window7_224", **arguments)
    module = randomize_head(FineTuner(model_name, 3))
    checkpoint = {"hyper_parameters": dict(module.hparams), "state_dict": module.state_dict()}
    module.on_save_checkpoint(checkpoint)
    torch.save(checkpoint, "run.ckpt")
    module = randomize_head(FineTuner("run.ckpt", 3, image_size=96))
    assert_usage_code_matches(module, export(module, "out"), capsys)


@pytest.mark.parametrize("kind", ["rotated", "transparent", "white_foreground"])
def test_usage_code_image_decoding(tiny_models, kind):
    module = randomize_head(FineTuner(tiny_models[1], 3))
    image = IMAGE.copy()
    exif = Image.Exif()
    if kind == "rotated":
        exif[ExifTags.Base.Orientation] = 6
    else:
        image = Image.new("RGB", IMAGE.size, "white") if kind == "white_foreground" else image
        image.putalpha(Image.linear_gradient("L").resize(IMAGE.size))
    image.save("image.png", exif=exif)
    namespace = {"PATH": "image.png"}
    exec(export(module, "out").usage, namespace)
    expected, naive = (
        module.eval()(module.preprocessing(opened)[None])[0]
        for opened in (open_image(Path("image.png")), image.convert("RGB"))
    )
    torch.testing.assert_close(namespace["outputs"], expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(naive, expected, atol=1e-3)


def test_export_regression_target_units(tiny_models, capsys):
    module, _ = fit_fine_tuner(
        tiny_models[1], ImageDataModule(write_color_table("data"), label="redness")
    )
    assert module.eval()(module.preprocessing(IMAGE)[None]).item() > 4000
    assert_usage_code_matches(module, export(module, "out"), capsys)


def test_export_onnx_dynamic_batch_size(checkpoint):
    assert main(["export", checkpoint, "out", "--onnx"]) == 0
    local_path = os.fsencode(Path(timm.__file__).parent)
    assert not any(local_path in file.read_bytes() for file in Path("out").iterdir())
    session = onnxruntime.InferenceSession("out/model.onnx")
    encoded_metadata = session.get_modelmeta().custom_metadata_map
    metadata = {key: json.loads(value) for key, value in encoded_metadata.items()}
    module = FineTuner.load_from_checkpoint(checkpoint).eval()
    assert metadata["labels"] == ["ant", "bee", "cat"]
    mean, std = (torch.tensor(metadata[key])[:, None, None] for key in ("mean", "std"))
    for batch_size in (1, 5):
        images = torch.randint(256, (batch_size, *metadata["input_size"]), dtype=torch.uint8)
        (logits,) = session.run(None, {"pixel_values": ((images / 255 - mean) / std).numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), module(images), atol=1e-4, rtol=1e-4)

    export(checkpoint, "out")  # must delete the previous export's model.onnx
    file_names = {file.name for file in Path("out").iterdir()}
    assert file_names == {"config.json", "model.safetensors", "read_image.py", "sfda.json"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", "user content"),
        ("sfda.json", "user content"),
        ("sfda.json", "[]"),
        ("sfda.json", '{"version": 1, "files": []}'),
    ],
)
def test_export_keeps_user_files(checkpoint, name, content, capsys):
    Path("existing").mkdir()
    Path("existing", name).write_text(content)
    assert main(["export", checkpoint, "existing"]) == 1
    assert f"{name} is not part of an export" in capsys.readouterr().err
    assert Path("existing", name).read_text() == content


def test_export_keeps_edited_files(checkpoint):
    export(checkpoint, "out")
    Path("out/README.md").write_text("user content")
    for path in (Path("out/config.json"), Path("out/sfda.json")):
        original = path.read_text()
        path.write_text(original.replace('"ant"', '"emmet"'))
        with pytest.raises(FileExistsError, match=f"{path.name} has changed"):
            export(checkpoint, "out")
        path.write_text(original)
    export(checkpoint, "out")
    assert Path("out/README.md").read_text() == "user content"


def test_export_after_killed_export(checkpoint):
    with open_staging_directory(Path("running")) as staging:
        (staging / "model.safetensors").write_text("incomplete")
        shutil.copytree("running", "out")  # the state that SIGKILL leaves
    files = export(checkpoint, "out").files
    assert set(Path("out").iterdir()) == set(files)
    files[-1].unlink()  # killed while it moves the files
    assert export(checkpoint, "out").files == files


def test_export_write_failure_keeps_earlier_export(checkpoint, capsys):
    resource = pytest.importorskip("resource")
    contents = {file: file.read_bytes() for file in export(checkpoint, "out").files}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        assert main(["export", checkpoint, "out"]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == contents


def test_unexpected_error_has_no_traceback(checkpoint, capsys, monkeypatch):
    content = torch.load(checkpoint)
    del content["state_dict"]["head.bias"]
    torch.save(content, "incomplete.ckpt")
    assert main(["export", "incomplete.ckpt", "out"]) == 1
    assert "SFDA_TRACEBACK=1" in capsys.readouterr().err
    monkeypatch.setenv("SFDA_TRACEBACK", "1")
    with pytest.raises(RuntimeError, match=r"head\.bias"):
        main(["export", "incomplete.ckpt", "out"])


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX file modes")
def test_export_respects_umask(checkpoint):
    previous_umask = os.umask(0o027)
    try:
        files = export(checkpoint, "out").files
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}


@pytest.mark.parametrize(
    ("original", "faulty", "subject"),
    [
        ('model.pretrained_cfg["label_names"]', "'xyz'", "labels"),
        ("config(model)", "config(model, {'img_size': 48})", "input size"),
        ("config(model)", "config(model, {'mean': [0.1]})", "preprocessing"),
        ("config(model)", "config(model, {'crop_pct': 0.7})", "preprocessing"),
        ("pretrained=True", "pretrained=False", "outputs"),
        ("import timm", "import absent_package", "ModuleNotFoundError"),
    ],
)
def test_export_rejects_faulty_usage_code(tiny_models, monkeypatch, original, faulty, subject):
    monkeypatch.setattr(timm_format, "_USAGE", timm_format._USAGE.replace(original, faulty))
    with pytest.raises(ValueError, match=f"usage code does not reproduce.*{subject}"):
        export(randomize_head(FineTuner(tiny_models[0], 3, image_size=32)), "out")
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize(
    "arguments", [{"in_chans": 1, "global_pool": "avg"}, {"img_size": (32, 64)}], ids=str
)
def test_export_timm_training_checkpoint(arguments, capsys):
    weights = timm.create_model("test_vit", **arguments).state_dict()
    options = {"model": "test_vit", "mean": [0.2], "input_size": arguments.get("img_size")}
    torch.save({"args": options, "state_dict": weights}, "last.pth.tar")
    module = randomize_head(FineTuner("last.pth.tar", 3))
    assert_usage_code_matches(module, export(module, "out"), capsys)


def test_export_wrapped_timm_model(tiny_models, capsys):
    """Older checkpoints hold a timm repository's model inside transformers' wrapper."""
    backbone = load_transformers_backbone(tiny_models[0].removeprefix("local-dir:"), 32)
    module = randomize_head(FineTuner("owner/name", 3, _architecture=backbone.to_config()))
    assert_usage_code_matches(module, export(module, "out"), capsys, tolerance=0.03)


def test_export_rejects_diverged_model(checkpoint):
    module = FineTuner.load_from_checkpoint(checkpoint)
    torch.nn.init.constant_(module.head.bias, torch.nan)
    with pytest.raises(ValueError, match="diverged"):
        export(module, "out")
    assert not list(Path("out").iterdir())
