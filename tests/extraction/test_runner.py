import copy
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn

from sfda_lightning import Backbone, triage
from sfda_lightning.backbones.stages import select_intermediate_blocks
from sfda_lightning.backbones.vision.backbone import VisionBackbone
from sfda_lightning.backbones.vision.fusion import ConvolutionFusion
from sfda_lightning.data import LabeledDataset
from sfda_lightning.extraction.cache import compute_model_fingerprint
from sfda_lightning.extraction.forward import ForwardPass, select_forward_dtype
from sfda_lightning.extraction.request import ExtractionRequest
from sfda_lightning.extraction.runner import run_inference
from sfda_lightning.extraction.sample_decoder import SampleDecoder
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor
from sfda_lightning.runtime.compat import cpu_has_native_bfloat16
from sfda_lightning.runtime.pooling import pool_features
from tests.helpers import make_tinted_image
from tests.ranking.helpers import make_signal_and_noise, open_extractor

CPU = torch.device("cpu")
PREPROCESSOR = ImagePreprocessor((32, 32), 1.0, "center", "bicubic", (0.5,) * 3, (0.25,) * 3)


def randomize_batch_norm(model):
    """Randomize the BatchNorm statistics and weights, so that incorrect folding is detected."""
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.running_var):
                nn.init.uniform_(values, 0.5, 1.5)
            for values in (layer.bias, layer.running_mean):
                nn.init.normal_(values, std=0.3)
    return model.eval()


def make_images(image_count, size=32):
    return torch.randint(256, (image_count, 3, size, size), dtype=torch.uint8)


def extract_outputs(backbone, images, outputs=(), dtype=torch.float32, on_batch=lambda: None):
    class Reader:
        is_thread_safe = True

        def read_samples(self, indices):
            if len(indices) > 1:
                on_batch()
            return {index: images[index] for index in indices}

    forward = ForwardPass(backbone, CPU, outputs)
    return run_inference(forward, Reader(), range(len(images)), dtype).outputs


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(
    "name",
    [
        "resnet10t",  # some activations follow a shortcut that is added in index
        "tf_mobilenetv3_small_075",
        "mobilenetv2_035",
        "test_efficientnet",
        "convnext_atto",
    ],
)
@torch.no_grad()
def test_fusion_matches_plain_outputs(name):
    model = randomize_batch_norm(timm.create_model(name))
    fusion = ConvolutionFusion(model)
    images = 3 * torch.randn(3, 3, 64, 64)
    with fusion.trace_fusable_layers(()):
        expected = model(images)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    with fusion.fuse_layers(torch.float32):
        assert all("forward" in vars(norm) for norm in norms)
        assert compute_relative_error(model(images), expected) < 1e-4
    assert torch.equal(model(images), expected)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "resnetv2_18"])
@pytest.mark.usefixtures("two_threads")
def test_inference_matches_plain_model_and_restores_state(name):
    module = randomize_batch_norm(timm.create_model(name, num_classes=0))
    if name == "resnetv2_18":  # a shortcut then reads a pre-BatchNorm output, so fusion fails
        module.stem.pool = nn.Identity()
    backbone = VisionBackbone(module, PREPROCESSOR, cache_key="a")
    images = make_images(19)
    reference = copy.deepcopy(backbone)
    expected = {}

    def record_stage(key, layer, inputs, output):
        expected[key] = pool_features(output, layer)

    for index, layer in enumerate(select_intermediate_blocks(reference.module)):
        layer.register_forward_hook(partial(record_stage, f"stages:{index}"))
    expected["features"] = reference(images)
    fingerprint = compute_model_fingerprint(backbone.train(), False)
    strides = [parameter.stride() for parameter in module.parameters()]
    first_convolution = next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    threads = set()
    was_fused = set()

    def record_batch():
        threads.add((threading.get_ident(), torch.get_num_threads()))
        was_fused.add("forward" in vars(first_convolution))

    actual = extract_outputs(backbone, images, ["stages"], on_batch=record_batch)
    assert was_fused == {name != "resnetv2_18"}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert compute_model_fingerprint(backbone, False) == fingerprint
    assert [parameter.stride() for parameter in module.parameters()] == strides
    assert all(layer.training for layer in module.modules())
    if "backend: OpenMP" in torch.__config__.parallel_info():
        assert len(threads) > 1
        assert {thread_count for _, thread_count in threads} == {1}
        assert torch.get_num_threads() == 2


@pytest.mark.usefixtures("two_threads")
def test_user_module_runs_unfused_on_calling_thread():
    class UserModule(nn.Sequential):
        def forward(self, images):
            calls.append((threading.get_ident(), "forward" in vars(self[0]), len(images)))
            return super().forward(images)

    calls = []
    module = UserModule(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    extract_outputs(VisionBackbone(module, PREPROCESSOR), make_images(20))
    assert calls == [(threading.get_ident(), False, 10)] * 2  # the first batch only warms up


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_error(dtype):
    module = randomize_batch_norm(timm.create_model("test_resnet", num_classes=0))
    backbone = VisionBackbone(module, PREPROCESSOR)
    images = make_images(4)
    actual = extract_outputs(backbone, images, dtype=dtype)["features"]
    error = compute_relative_error(actual, backbone(images))
    assert torch.finfo(dtype).eps / 50 < error < 5 * torch.finfo(dtype).eps


def test_half_precision_fallback():
    layer = nn.Linear(4, 3)
    rows = torch.randn(8, 4)
    rows[6] *= 1e7  # overflows float16
    actual = extract_outputs(Backbone(layer), rows, dtype=torch.float16)["features"]
    torch.testing.assert_close(actual, layer(rows))

    layer.load_state_dict({"weight": torch.eye(3, 4), "bias": torch.full((3,), -1000.0)})
    rows = 1000 + torch.rand(8, 4)  # finite in bfloat16, but all rounded to 1000
    actual = extract_outputs(Backbone(layer), rows, dtype=torch.bfloat16)["features"]
    torch.testing.assert_close(actual, layer(rows))


def test_cache_key_includes_precision(image_directory, tiny_models, forward_batch_sizes):
    def count_forward_rows(precision):
        forward_batch_sizes.clear()
        triage(image_directory, tiny_models[0], image_size=32, precision=precision)
        return sum(forward_batch_sizes)

    precisions = ["32-true", "bf16-mixed", "32-true", "auto"]
    assert list(map(count_forward_rows, precisions)) == [60, 60, 0, 0]
    with pytest.raises(ValueError, match="bf16-mixed"):
        count_forward_rows("half")


def test_auto_precision_on_cpu():
    expected = torch.bfloat16 if cpu_has_native_bfloat16() else torch.float32
    assert select_forward_dtype("auto", CPU, has_builtin_preprocessing=True) == expected
    assert select_forward_dtype("auto", CPU, has_builtin_preprocessing=False) == torch.float32


@pytest.mark.usefixtures("two_threads")
def test_user_hook_receives_unfused_outputs():
    module = randomize_batch_norm(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)))
    images = make_images(20)
    expected = module[0](PREPROCESSOR.normalize_uint8_pixels(images))
    calls = []
    module[0].register_forward_hook(lambda *call: calls.append((threading.get_ident(), call[2])))
    extract_outputs(VisionBackbone(module, PREPROCESSOR), images)
    assert {thread for thread, _ in calls} == {threading.get_ident()}
    torch.testing.assert_close(torch.cat([output for _, output in calls]), expected)


@pytest.mark.parametrize("overflow_index", [0, 25])
def test_precision_consistent_across_rounds(overflow_index):
    data = make_signal_and_noise(30)
    layer = nn.Linear(24, 4)
    request = ExtractionRequest("linear", Backbone(layer, cache_key="a"))
    rows = data.tensors[0]
    rows[0] *= 1e7  # overflows float16
    for sample_counts in ([10, 20], [None]):  # the second run resumes from the cache
        with open_extractor(data, request, precision="16-mixed") as extractor:
            order = extractor.index.order
            order.insert(overflow_index, order.pop(order.index(0)))
            extractor._load_cached_model_outputs(request)
            for sample_count in sample_counts:
                actual = extractor.extract_model_outputs(request, sample_count).features
    torch.testing.assert_close(actual, layer(rows[order]))
    assert extractor.get_inference_dtype(request) == torch.float32


def write_dataset(sample_count, unreadable=()):
    paths = [Path(f"{index}.png") for index in range(sample_count)]
    for index, path in enumerate(paths):
        if index in unreadable:
            path.write_bytes(b"corrupt")
        else:
            make_tinted_image(0, index).save(path)
    indices = torch.arange(sample_count)
    return LabeledDataset(paths, indices, indices, ())


def compute_features(backbone, dataset, indices):
    samples = [backbone.preprocessing(dataset.decode_sample(index)) for index in indices]
    return backbone(torch.stack(samples))


class MemoryLimitedModule(nn.Module):
    """Runs out of memory above ``max_batch_size``, from call ``first_limited_call`` on."""

    def __init__(self, max_batch_size, first_limited_call=0):
        super().__init__()
        self.max_batch_size = max_batch_size
        self.first_limited_call = first_limited_call
        self.batch_sizes = []

    def forward(self, images):
        is_limited = len(self.batch_sizes) >= self.first_limited_call
        self.batch_sizes.append(len(images))
        if is_limited and len(images) > self.max_batch_size:
            raise torch.OutOfMemoryError("out of memory")
        return images


@pytest.mark.parametrize("max_workers", [1, 2])  # batches of 8 and of 4
@pytest.mark.parametrize(
    "unreadable",
    [[], [0], [15], range(8), range(8, 16), range(1, 16, 2), range(15), range(16)],
    ids=["none", "first", "last", "first_batch", "last_batch", "odd", "all_but_last", "all"],
)
@pytest.mark.usefixtures("two_threads")
def test_decoder_skips_unreadable_files(unreadable, max_workers, monkeypatch):
    monkeypatch.setattr("sfda_lightning.extraction.runner._MAX_WORKERS", max_workers)
    dataset = write_dataset(16, unreadable)
    readable = [index for index in range(16) if index not in unreadable]
    backbone = VisionBackbone(nn.Conv2d(3, 4, 3), PREPROCESSOR)
    decoder = SampleDecoder(dataset, PREPROCESSOR, computes_digests=True)
    advances = []
    result = run_inference(
        ForwardPass(backbone, CPU),
        decoder,
        range(16),
        advance=advances.append,
        postprocess=lambda outputs: {"negated": -outputs["features"]},
    )
    assert result.indices == sorted(decoder.report.digests) == readable
    assert sorted(decoder.report.errors) == list(unreadable)
    if not readable:
        assert result.outputs == {}
        return
    expected = {"negated": -compute_features(backbone, dataset, readable)}
    torch.testing.assert_close(result.outputs, expected)
    assert sum(advances) == 16
    assert result.seconds_per_sample > 0


@pytest.mark.parametrize("sample_count", [1, 4])
def test_decoder_report_matches_last_read(sample_count):
    dataset = write_dataset(sample_count)
    decoder = SampleDecoder(dataset, PREPROCESSOR, computes_digests=True)
    backbone = VisionBackbone(nn.Identity(), PREPROCESSOR)
    create_fusion = backbone.create_layer_fusion

    def delete_first_file():  # runs between the first read of sample 0 and the second
        dataset.paths[0].unlink()
        return create_fusion()

    backbone.create_layer_fusion = delete_first_file
    result = run_inference(ForwardPass(backbone, CPU), decoder, range(sample_count))
    assert result.indices == sorted(decoder.report.digests) == list(range(1, sample_count))
    assert list(decoder.report.errors) == [0]
    assert 0 not in decoder.report.signatures

    make_tinted_image(0, 0).save(dataset.paths[0])
    assert list(decoder.read_samples([0])) == [0]
    assert not decoder.report.errors


def test_decoder_runs_user_transform_on_calling_thread():
    threads = set()

    def transform_image(image):
        threads.add(threading.get_ident())
        return torch.ones(3)

    backbone = Backbone(nn.Identity(), transform_image)
    decoder = SampleDecoder(write_dataset(8), backbone.preprocessing, computes_digests=False)
    run_inference(ForwardPass(backbone, CPU), decoder, range(8))
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize(
    ("first_limited_call", "expected_sizes"),
    [(0, [8, 4, 2, 2, 2, 2, 2, 2, 2, 1]), (1, [8, 7, 4, 2, 2, 2, 1])],
)
def test_out_of_memory_halves_batch_size(first_limited_call, expected_sizes):
    dataset = write_dataset(16, unreadable=[15])
    module = MemoryLimitedModule(max_batch_size=2, first_limited_call=first_limited_call)
    forward = ForwardPass(VisionBackbone(module, PREPROCESSOR), CPU)
    decoder = SampleDecoder(dataset, PREPROCESSOR, computes_digests=False)
    advances = []
    result = run_inference(forward, decoder, range(16), advance=advances.append)
    assert module.batch_sizes == expected_sizes
    assert result.indices == list(range(15))
    assert sum(advances) == 16
    expected = compute_features(VisionBackbone(nn.Identity(), PREPROCESSOR), dataset, range(15))
    torch.testing.assert_close(result.outputs["features"], expected)


def test_out_of_memory_raises_at_batch_size_one():
    module = MemoryLimitedModule(max_batch_size=0)
    with pytest.raises(torch.OutOfMemoryError):
        extract_outputs(VisionBackbone(module, PREPROCESSOR), make_images(8))
    assert module.batch_sizes == [4, 2, 1]


def test_overflow_rewinds_progress():
    def transform_image(image):
        return torch.full((3,), 1e7 if image.width == 1 else 1.0)  # 1e7 overflows float16

    dataset = write_dataset(8)
    make_tinted_image(0, 0, size=(1, 1)).save(dataset.paths[6])
    backbone = Backbone(nn.Linear(3, 2), transform_image)
    decoder = SampleDecoder(dataset, backbone.preprocessing, computes_digests=False)
    advances = []
    forward = ForwardPass(backbone, CPU)
    result = run_inference(forward, decoder, range(8), torch.float16, advances.append)
    assert result.dtype == torch.float32
    assert advances == [4, -4, 4, 4]


def test_collation_is_not_timed(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    collate_batch = ImagePreprocessor.collate_batch

    def collate_slowly(preprocessor, samples):
        clock.seconds += 1
        return collate_batch(preprocessor, samples)

    monkeypatch.setattr(ImagePreprocessor, "collate_batch", collate_slowly)
    fake_time = SimpleNamespace(perf_counter=lambda: clock.seconds)
    monkeypatch.setattr("sfda_lightning.extraction.runner.time", fake_time)
    forward = ForwardPass(VisionBackbone(nn.Identity(), PREPROCESSOR), CPU)
    decoder = SampleDecoder(write_dataset(1), PREPROCESSOR, computes_digests=False)
    assert run_inference(forward, decoder, [0]).seconds_per_sample == 0
