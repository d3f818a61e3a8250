import copy

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torchvision.transforms import Normalize
from torchvision.transforms.functional import to_tensor

from sfda_lightning import Backbone, triage
from sfda_lightning.backbones import ModelOptions
from sfda_lightning.extraction.model_list import build_extraction_requests
from tests.backbones.helpers import IMAGE, VIT_CONFIG

NORMALIZE = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
COLOR_IMAGE = Image.new("RGB", (50, 40), (200, 100, 50))


def adapt_module(model, image_size=None, class_count=3):
    (request,) = build_extraction_requests(model, ModelOptions(image_size), class_count=class_count)
    return request.load_backbone().eval()


def make_timm_resnet(**arguments):
    overlay = {"mean": (0.2,) * 3, "std": (0.4,) * 3}
    return timm.create_model("test_resnet", pretrained_cfg_overlay=overlay, **arguments)


def make_torchvision_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)


@pytest.mark.parametrize(
    ("make_module", "normalize"),
    [
        (make_timm_resnet, Normalize(0.2, 0.4)),
        (lambda: nn.Sequential(make_timm_resnet()), Normalize(0.2, 0.4)),
        (lambda: nn.Sequential(NORMALIZE, make_timm_resnet()), nn.Identity()),
        (lambda: nn.Sequential(*list(make_torchvision_resnet().children())[:-1]), NORMALIZE),
        (lambda: nn.Conv2d(3, 4, 3), nn.Identity()),
    ],
    ids=["timm", "wrapper", "normalizing wrapper", "torchvision layers", "unknown"],
)
def test_default_transform(make_module, normalize):
    transform = adapt_module(make_module(), 32).transform
    expected = normalize(to_tensor(COLOR_IMAGE.resize((32, 32))))
    torch.testing.assert_close(transform(COLOR_IMAGE), expected)
    floats = torch.randn(3, 32, 32)
    assert torch.equal(transform(floats), floats)


def test_transformer_is_resized_on_a_copy():
    model = timm.create_model("test_vit", img_size=48)
    weights = copy.deepcopy(model.state_dict())
    for image_size, expected_side in ((None, 48), (70, 64)):
        backbone = adapt_module(model, image_size)
        inputs = backbone.transform(IMAGE)[None]
        assert (inputs.shape[-1], backbone(inputs).shape) == (expected_side, (1, 64))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_transformers_module_uses_its_processor():
    config = transformers.ViTConfig(image_size=32, **VIT_CONFIG)
    transformers.ViTForImageClassification(config).save_pretrained("model")
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_std=0.3)
    processor.save_pretrained("model")
    model = transformers.ViTForImageClassification.from_pretrained("model")
    backbone = adapt_module(model)
    expected = model.vit(**processor(COLOR_IMAGE, return_tensors="pt")).last_hidden_state[:, 0]
    torch.testing.assert_close(backbone(backbone.transform(COLOR_IMAGE)[None]), expected)


@pytest.mark.parametrize(
    ("make_module", "head_name"),
    [
        (make_timm_resnet, "fc"),
        (make_torchvision_resnet, "fc"),
        (lambda: nn.Sequential(make_timm_resnet(num_classes=0), nn.Linear(96, 3)), "1"),
        (lambda: nn.Sequential(make_timm_resnet(num_classes=0), nn.Linear(96, 8)), None),
    ],
    ids=["timm", "torchvision", "output per class", "projection"],
)
def test_classifier_is_not_scored(make_module, head_name):
    module = make_module().eval()
    reference = copy.deepcopy(module)
    if head_name:
        setattr(reference, head_name, nn.Identity())
    images = torch.rand(2, 3, 32, 32)
    backbone = adapt_module((module, to_tensor))
    torch.testing.assert_close(backbone(images), reference(images))


def test_classifier_of_compiled_module_is_not_scored():
    module = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3), nn.LogSoftmax(1)).eval()
    compiled = torch.compile(module, backend="eager")
    inputs = torch.rand(2, 4)
    compiled(inputs)
    torch.testing.assert_close(adapt_module(compiled)(inputs), module[0](inputs))


def test_image_size_is_part_of_cache_key():
    backbone = Backbone(make_timm_resnet(), cache_key="a")
    keys = [adapt_module(backbone, image_size).cache_key for image_size in (32, 32, 64)]
    assert keys[0] == keys[1] != keys[2]


def test_module_scores_as_its_name(tiny_models, image_directory):
    module = timm.create_model(tiny_models[0], pretrained=True, num_classes=3)
    named, own = (
        triage(image_directory, model, image_size=32, precision="32-true", progress=False).best
        for model in (tiny_models[0], module)
    )
    assert own.parameters == named.parameters
    assert own.score == pytest.approx(named.score, abs=0.02)
