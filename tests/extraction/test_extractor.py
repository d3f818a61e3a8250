from dataclasses import FrozenInstanceError, replace

import pytest
import torch
from torch import nn
from torchvision.datasets import ImageFolder

from sfda_lightning import Backbone
from sfda_lightning.backbones import ModelOptions
from sfda_lightning.extraction import extractor as extractor_module
from sfda_lightning.extraction.request import ExtractionRequest
from tests.ranking.helpers import make_signal_and_noise, open_extractor


def test_request_immutability_and_validation():
    with pytest.raises(FrozenInstanceError):
        ExtractionRequest("a", "resnet18").options = ModelOptions(32)
    with pytest.raises(ValueError, match="layer:NAME"):
        ExtractionRequest("a", "resnet18", outputs=("layer1",))


def test_inner_layer_pooling(image_directory, tiny_models):
    resnet = ExtractionRequest(
        "r", tiny_models[0], ModelOptions(32), ("layer:conv1", "source_probabilities")
    )
    vit = ExtractionRequest(
        "v", tiny_models[1], ModelOptions(32), ("layer:patch_embed", "layer:norm")
    )
    with open_extractor(image_directory, resnet, vit) as extractor:
        outputs = [extractor.extract_model_outputs(request).tensors for request in (resnet, vit)]
    dataset = ImageFolder(image_directory)
    for request, tensors in zip((resnet, vit), outputs, strict=True):
        backbone = request.load_backbone()
        images = torch.stack(
            [backbone.transform(dataset[index][0]) for index in extractor.index.order]
        )
        inputs = backbone.transform.normalize_uint8_pixels(images)
        module = backbone.module
        expected = {"features": backbone(images)}
        if request is resnet:
            expected["layer:conv1"] = module.conv1(inputs).mean((2, 3))
            expected["source_probabilities"] = module(inputs).softmax(1)
        else:
            expected["layer:patch_embed"] = module.patch_embed(inputs).mean((1, 2))  # (N, H, W, D)
            expected["layer:norm"] = module.forward_features(inputs).mean(1)
        torch.testing.assert_close(tensors, expected, atol=1e-4, rtol=1e-4)


def test_layer_outputs_cached_incrementally(forward_batch_sizes):
    data = make_signal_and_noise(60)
    module = nn.Sequential(nn.Linear(24, 6), nn.ReLU(inplace=True), nn.Linear(6, 4))
    request = ExtractionRequest(
        "mlp", Backbone(module, cache_key="mlp"), outputs=("layer:0", "layer:1")
    )

    def count_forward_rows(request, *sample_counts):
        forward_batch_sizes.clear()
        with open_extractor(data, request) as extractor:
            for sample_count in sample_counts:
                tensors = extractor.extract_model_outputs(request, sample_count).tensors
                rows = data.tensors[0][extractor.index.order[:sample_count]]
                expected = {"features": module(rows)} | {
                    name: module[: int(name[-1]) + 1](rows) for name in request.outputs
                }
                torch.testing.assert_close(tensors, expected)
        return sum(forward_batch_sizes)

    assert count_forward_rows(request, 10, 26, 5) == 26
    assert count_forward_rows(request, None) == 34
    assert count_forward_rows(replace(request, outputs=("layer:1", "layer:0")), None) == 0
    assert count_forward_rows(replace(request, outputs=("layer:2",)), None) == 60


def test_invalid_output_fails_only_its_request():
    shared_layer = nn.Tanh()
    module = nn.Sequential(shared_layer, shared_layer, nn.Linear(24, 4))
    module[2].unused = nn.Identity()
    reasons = {
        "layer:typo": "No such layer",
        "source_probabilities": "linear classifier",
        "layer:0": "more than once",
        "layer:2.unused": "never runs",
    }
    requests = [
        ExtractionRequest(output, Backbone(module), outputs=(output,))
        for output in [*reasons, "layer:2"]
    ]
    with open_extractor(make_signal_and_noise(30), *requests) as extractor:
        assert (
            extractor.run_per_model_and_record_failures(
                requests[2:], extractor.extract_model_outputs
            )
            == requests[-1:]
        )
    for failure, (output, reason) in zip(extractor.failures, reasons.items(), strict=True):
        assert failure.model == output
        assert reason in failure.error
    assert not any(layer._forward_hooks for layer in module.modules())


def test_max_resident_parameters(image_directory, tiny_models, monkeypatch):
    requests = [ExtractionRequest(name, name, ModelOptions(32)) for name in tiny_models]
    parameter_count = requests[0].load_backbone().parameter_count
    monkeypatch.setattr(extractor_module, "_MAX_RESIDENT_PARAMETERS", parameter_count)
    with open_extractor(image_directory, *requests) as extractor:
        states = extractor._states.values()
        assert [state.backbone is not None for state in states] == [True, False]
        for request in requests:
            assert len(extractor.extract_model_outputs(request).features) == 60
        assert all(state.backbone is None for state in states)
