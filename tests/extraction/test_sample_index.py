import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image
from torch import nn
from torchvision.datasets import ImageFolder

import sfda_lightning
from sfda_lightning import Backbone, audit
from sfda_lightning.backbones import ModelOptions
from sfda_lightning.data import read_data
from sfda_lightning.extraction import sample_store
from sfda_lightning.extraction.request import ExtractionRequest
from sfda_lightning.modalities.image.downscaling import downscale_image_per_preprocessor
from sfda_lightning.modalities.image.pixels import open_image, was_decoded_at_reduced_size
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor
from sfda_lightning.runtime.threads import count_cpu_cores_per_rank, map_with_prefetch
from tests.helpers import ROOT, make_tinted_image
from tests.ranking.helpers import open_extractor


@pytest.fixture(scope="module")
def large_jpeg_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large_jpegs")
    for index in range(4):
        class_directory = directory / str(index % 2)
        class_directory.mkdir(exist_ok=True)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if index == 0 else 1
        large = make_tinted_image(index % 2, index).resize((2048, 1536), Image.Resampling.BICUBIC)
        large.save(class_directory / f"{index}.jpg", exif=exif)
    return directory


def read_batch(store, indices):
    return torch.stack(list(store.read_samples(indices).values()))


def test_jpeg_reduction_respects_min_side(large_jpeg_directory):
    full_size = 1536, 2048  # after the EXIF rotation
    cases = [(None, full_size), (769, full_size), (768, (768, 1024)), (9, (192, 256))]
    for min_side, size in cases:
        image = open_image(large_jpeg_directory / "0/0.jpg", min_side=min_side)
        assert (image.size, was_decoded_at_reduced_size(image)) == (size, size != full_size)


def test_jpeg_samples_independent_of_other_models(large_jpeg_directory, tiny_models):
    small, large = (
        ExtractionRequest(str(size), tiny_models[0], ModelOptions(size)) for size in (224, 320)
    )
    user_backbone = Backbone(nn.Identity(), lambda image: torch.tensor(image.size))
    custom = ExtractionRequest("custom", user_backbone)
    originals = ImageFolder(large_jpeg_directory, loader=lambda path: open_image(Path(path)))
    batches_by_run = []
    # The later runs take the order from the cache.
    for requests in [(custom, large, small), (small,), (large, custom, small)]:
        with open_extractor(large_jpeg_directory, *requests) as extractor:
            order = extractor.index.order
            stores = {
                request: extractor.get_or_fill_sample_store(request, order) for request in requests
            }
            batches_by_run.append(
                {request: read_batch(store, order) for request, store in stores.items()}
            )
        for request, batch in batches_by_run[-1].items():
            assert torch.equal(batch, batches_by_run[0][request])
    for request, batch in batches_by_run[0].items():
        transform = request.load_backbone().transform
        expected = torch.stack([transform(originals[index][0]) for index in order])
        error = (batch.float() - expected).abs().mean()
        assert 0.05 < error < 1 if request is small else error < 0.05


@pytest.mark.parametrize("limit", ["scratch space", "file size"])
def test_samples_beyond_disk_limit_are_decoded_again(limit, image_directory, monkeypatch):
    resource = pytest.importorskip("resource")
    dataset = read_data(image_directory).train
    preprocessor = ImagePreprocessor((32, 32), 1.0, "squash", "bilinear", (0.5,) * 3, (0.5,) * 3)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit == "scratch space":
        monkeypatch.setattr(sample_store, "_MAX_SCRATCH_BYTES", 10_000)
    store = sample_store.SampleStore(dataset, preprocessor, sample_store.ScratchSpace(Path(), 1))
    if limit == "file size":
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, original_limits[1]))
    try:
        for index in range(10):
            store.transform_and_store_sample(index, dataset.decode_sample(index))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    with closing(store):
        assert 9000 < os.fstat(store._file.fileno()).st_size <= 10_000
        expected = [preprocessor(dataset.decode_sample(index)) for index in range(10)]
        assert torch.equal(read_batch(store, range(10)), torch.stack(expected))


def test_audit_without_scratch_space_has_equal_findings(image_directory, tiny_models, monkeypatch):
    expected = audit(image_directory, tiny_models[0], image_size=32, cache=False)
    monkeypatch.setattr(sample_store, "_MAX_SCRATCH_BYTES", 0)
    assert audit(image_directory, tiny_models[0], image_size=32, cache=False) == expected
    assert expected.labels_checked


def test_cores_divided_among_local_ranks(monkeypatch):
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    for rank_count, expected in [(1, core_count), (core_count, 1), (2 * core_count, 1)]:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
        assert count_cpu_cores_per_rank() == expected


def test_prefetch_order_and_bound():
    started = []

    def negate_item(item):
        started.append(item)
        return -item

    results = map_with_prefetch(negate_item, range(100), worker_count=3, prefetch_count=4)
    assert [next(results) for _ in range(10)] == [-item for item in range(10)]
    results.close()
    assert max(started) < 14


def test_version_without_installation():
    code = "import sfda_lightning; print(sfda_lightning.__version__)"
    output = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=ROOT, text=True)
    assert output == f"{sfda_lightning.__version__}\n"


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_downscaling_matches_model_resize(crop_mode, interpolation):
    for shape, size in [((701, 533), (64, 64)), ((400, 1100), (64, 64)), ((533, 701), (48, 80))]:
        image = Image.fromarray(torch.randint(256, (*shape, 3), dtype=torch.uint8).numpy())
        transform = ImagePreprocessor(size, 0.9, crop_mode, interpolation, (0.5,) * 3, (0.5,) * 3)
        (downscaled,) = downscale_image_per_preprocessor(image, [transform])
        error = (transform(downscaled).float() - transform(image)).abs()
        assert error.max() <= 1
        assert error.mean() < 0.05
