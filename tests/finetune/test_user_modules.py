import pytest
import timm
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import Compose, Resize, ToTensor

from sfda_lightning.backbones import Backbone, load_backbone
from sfda_lightning.cli import main
from sfda_lightning.deploy import evaluate, export, predict
from sfda_lightning.finetune import FineTuner
from sfda_lightning.finetune.trainer import create_quiet_trainer
from tests.finetune.helpers import fit_fine_tuner
from tests.finetune.test_lora import randomize_adapters
from tests.helpers import make_tinted_image

TRANSFORM = Compose([Resize((16, 16)), ToTensor()])


def create_classifier():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*body, nn.Dropout(0.1), nn.Linear(8, 3), nn.Softmax(1))


@pytest.mark.parametrize(
    ("create_backbone", "train"),
    [
        (create_classifier, "lora"),
        (lambda: Backbone(create_classifier(), TRANSFORM, "mine"), "full"),
    ],
    ids=["module", "backbone"],
)
def test_checkpoint_resumes_and_loads_with_module(image_directory, create_backbone, train):
    backbone = create_backbone()
    checkpointer = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    module, trainer = fit_fine_tuner(
        backbone,
        image_directory,
        2,
        None,
        [checkpointer],
        {"enable_checkpointing": True},
        train=train,
    )
    assert module.head.in_features == 8  # the input of the module's own classifier
    resumed, _ = fit_fine_tuner(
        create_backbone(), image_directory, 2, "saved/epoch=0.ckpt", train=train
    )
    torch.testing.assert_close(resumed.state_dict(), module.state_dict(), atol=0, rtol=0)

    trainer.save_checkpoint("run.ckpt")
    inputs = torch.rand(2, 3, 16, 16)
    expected = module.eval()(inputs)
    for source in (create_backbone(), backbone):
        loaded = FineTuner.load_from_checkpoint("run.ckpt", backbone=source, weights_only=True)
        assert torch.equal(loaded.eval()(inputs), expected)


def test_live_model_is_deployed_and_checkpoint_errors_name_fix(image_directory, capsys):
    network = create_classifier()
    initial_weight = network[0].weight.clone()
    module, trainer = fit_fine_tuner(
        (network, TRANSFORM), image_directory, augment="strong", keep_best=False
    )
    assert module.recipe.augmentations == ("large crops", "horizontal flips")
    assert not torch.equal(network[0].weight, initial_weight)
    accuracy = evaluate(module, image_directory)["accuracy"]
    assert accuracy == pytest.approx(trainer.callback_metrics["val/accuracy"].item())
    image = make_tinted_image(1, 0)
    image.save("image.png")
    confidence = predict(module, "image.png").rows[0]["confidence"]
    assert network.training
    expected = module.eval()(TRANSFORM(image)[None]).softmax(1).max().item()
    assert confidence == pytest.approx(expected, abs=1e-5)

    trainer.save_checkpoint("run.ckpt")
    for load in (FineTuner.load_from_checkpoint, load_backbone):
        with pytest.raises(ValueError, match="backbone=module"):
            load("run.ckpt")
    assert main(["predict", "run.ckpt", "image.png"]) != 0
    assert "backbone=module" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"backbone=\(module, transform\)"):
        FineTuner.load_from_checkpoint("run.ckpt", backbone=network)


def test_head_is_sized_from_training_data():
    def create_network():
        return nn.Sequential(nn.Linear(5, 7), nn.Tanh())

    inputs = torch.randn(32, 5)
    loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), 16)
    module = FineTuner(create_network(), 2)
    trainer = create_quiet_trainer(max_epochs=1, accelerator="cpu")
    trainer.fit(module, loader)
    trainer.save_checkpoint("run.ckpt")
    loaded = FineTuner.load_from_checkpoint("run.ckpt", backbone=create_network())
    assert torch.equal(loaded(inputs), module(inputs))

    variables = {"SAMPLE": inputs[0]}
    exec(export(loaded, "exported").usage, variables)
    torch.testing.assert_close(torch.from_numpy(variables["onnx_outputs"]), module(inputs)[0])


def test_onnx_export_reads_images_and_merges_adapters():
    module = randomize_adapters(FineTuner(create_classifier(), 3, 16, train="lora"))
    nn.init.normal_(module.head.weight)
    image = make_tinted_image(1, 0)
    image.save("image.png")
    variables = {"PATH": "image.png"}
    exported = export(module, "exported")
    exec(exported.usage, variables)
    expected = module.eval()(module.preprocessing(image)[None])[0]
    torch.testing.assert_close(torch.from_numpy(variables["onnx_outputs"]), expected)
    assert not any(b"lora" in file.read_bytes() for file in exported.files)


def test_head_only_run_leaves_module_trainable(image_directory):
    network = create_classifier()
    initial_weight = network[0].weight.clone()
    module, _ = fit_fine_tuner(network, image_directory, train="head")
    assert module.head.weight.any()
    assert torch.equal(network[0].weight, initial_weight)
    assert network[0].weight.requires_grad


def test_timm_transformer_is_resized_in_place():
    network = timm.create_model("test_vit", depth=1)
    module = FineTuner(network, 3, image_size=32)
    assert module.backbone.module is network
    assert module.features(torch.rand(2, 3, 32, 32)).shape == (2, network.num_features)


def test_named_backbone_object_loads_without_module(image_directory, tiny_models):
    module, trainer = fit_fine_tuner(load_backbone(tiny_models[1]), image_directory)
    trainer.save_checkpoint("run.ckpt")
    batch = module.preprocessing.make_example_batch(2)
    assert batch["pixel_values"].shape[2:] == (32, 32)
    assert torch.equal(
        FineTuner.load_from_checkpoint("run.ckpt").eval()(batch), module.eval()(batch)
    )
