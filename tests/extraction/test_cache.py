import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision.transforms.functional import to_tensor

from sfda_lightning import Backbone, triage
from sfda_lightning.backbones import load_backbone
from sfda_lightning.extraction import extractor
from sfda_lightning.extraction.cache import Cache, hash_python_source_files
from sfda_lightning.runtime.collectives import SINGLE_PROCESS
from sfda_lightning.runtime.hashing import hash_values
from tests.helpers import ROOT, make_tinted_image, write_class_directories
from tests.ranking.helpers import ColumnSlice, assert_same_scores, make_signal_and_noise


def test_cache_hits_and_invalidation(image_directory, tiny_models, forward_batch_sizes):
    shutil.copytree(image_directory, "data")
    weights = load_backbone(tiny_models[0]).module.state_dict()
    torch.save(weights, "weights.pt")

    def run_triage(image_size=32):
        """Return the ranking, and the number of rows that the models ran."""
        forward_batch_sizes.clear()
        ranking = triage("data", [tiny_models[1], "test_resnet=weights.pt"], image_size=image_size)
        return ranking, sum(forward_batch_sizes)

    expected, row_count = run_triage()
    assert row_count == 120
    assert run_triage() == (expected, 0)
    for entry in Path("cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"\x55")
    recomputed, row_count = run_triage()
    assert_same_scores(recomputed, expected)
    assert row_count == 120
    torch.save(weights | {"bn1.bias": weights["bn1.bias"] + 0.1}, "weights.pt")
    assert run_triage()[1] == 60
    make_tinted_image(0, 999).save("data/ant/000.png")
    assert run_triage()[1] == run_triage(image_size=48)[1] == 120


def test_user_module_cached_only_with_key(forward_batch_sizes):
    data = make_signal_and_noise(60)
    layer = nn.Linear(24, 4)

    def count_forward_rows(cache_key):
        forward_batch_sizes.clear()
        triage(data, Backbone(layer, cache_key=cache_key))
        return sum(forward_batch_sizes)

    keys = [None, None, "v1", "v1", "v2"]
    assert [count_forward_rows(key) for key in keys] == [60, 60, 60, 0, 60]
    nn.init.ones_(layer.bias)
    assert count_forward_rows("v2") == 60


class UnregisteredWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.randn(24, 4)

    def forward(self, rows):
        return rows @ self.weight


def make_quantized_model():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(24, 4)))


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
@pytest.mark.parametrize("make_model", [UnregisteredWeights, make_quantized_model])
def test_cache_key_with_weights_outside_parameters(make_model):
    data = make_signal_and_noise(60)
    first, second = (Backbone(make_model(), cache_key="same") for _ in range(2))
    assert triage(data, first).best.score != triage(data, second).best.score


def test_cache_key_with_other_builtin_preprocessing(image_directory, tiny_models):
    scores = set()
    for image_size in (32, 64):
        backbone = load_backbone(tiny_models[0], image_size)
        backbone.cache_key = "same"
        scores.add(triage(image_directory, backbone).best.score)
    assert len(scores) == 2


def test_modified_named_backbone_bypasses_cache(image_directory, tiny_models):
    backbone = load_backbone(tiny_models[0], 32)
    original_score = triage(image_directory, backbone).best.score
    backbone.module.act1 = nn.Tanh()
    assert triage(image_directory, backbone).best.score != original_score


def test_model_arguments_invalidate_cache(image_directory, tiny_models):
    shutil.copytree(tiny_models[0].removeprefix("local-dir:"), "model")
    original_score = triage(image_directory, "local-dir:model", image_size=32).best.score
    config = json.loads(Path("model/config.json").read_text())
    config["model_args"] = {"act_layer": "tanh"}
    Path("model/config.json").write_text(json.dumps(config))
    assert triage(image_directory, "local-dir:model", image_size=32).best.score != original_score


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_models_do_not_share_entries():
    data = make_signal_and_noise(90)
    models = [torch.jit.script(nn.Linear(24, 4)) for _ in range(2)]
    assert triage(data, models[0]).best.score != triage(data, models[1]).best.score


def test_interrupt_keeps_completed_entries(image_directory, tiny_models, forward_batch_sizes):
    class InterruptingModule(nn.Module):
        def forward(self, images):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        triage(image_directory, [tiny_models[0], InterruptingModule()], image_size=32)
    forward_batch_sizes.clear()
    assert triage(image_directory, tiny_models[0], image_size=32).best.score > 0
    assert not forward_batch_sizes


NOTEBOOK_CELL = """
def activation(rows):
    return rows.relu()

class UserModule(nn.Module):
    def forward(self, rows):
        return activation(rows[:, :8] + 1)
"""


@pytest.mark.parametrize(("old", "new"), [("+ 1", "- 1"), (":8", "8:"), ("relu", "cos")])
def test_model_code_change_recomputes_features(old, new):
    data = make_signal_and_noise(60)

    def compute_score(code, **options):
        namespace = {"__name__": "notebook", "nn": nn}
        exec(code, namespace)
        return triage(data, namespace["UserModule"](), **options).best.score

    original_score = compute_score(NOTEBOOK_CELL)
    edited = NOTEBOOK_CELL.replace(old, new)
    assert compute_score(edited) == compute_score(edited, cache=False) != original_score


def test_scoring_code_change_invalidates_only_scores(forward_batch_sizes, monkeypatch):
    package = Path("package")
    shutil.copytree(ROOT / "sfda_lightning", package, ignore=shutil.ignore_patterns("*.pyc"))
    digests = [hash_python_source_files(package)]
    assert digests == [extractor.CODE_DIGEST]
    for pattern in (
        "functional/*/*.py",
        "runtime/*.py",
        "measures.py",
        "choices.py",
        "**/interv*.py",
    ):
        file = max(package.glob(pattern))
        file.write_bytes(file.read_bytes() + b"EDITED = True")
        digests.append(hash_python_source_files(package))
    assert len(set(digests)) == len(digests)

    data = make_signal_and_noise(60)
    entry_counts = []
    for version in (0, 0, 1):
        monkeypatch.setattr(extractor, "CODE_DIGEST", digests[version])
        triage(data, Backbone(ColumnSlice(0, 8), cache_key="columns"))
        entry_counts.append(len(list(Path("cache").iterdir())))
    assert entry_counts == [2, 2, 3]
    assert sum(forward_batch_sizes) == 60


def test_invalid_layout_or_key_is_cache_miss():
    cache = Cache(Path("cache"), SINGLE_PROCESS)
    values = torch.ones(3, 2)
    cache.write_cache_entry("key", {}, {"features": values})
    assert torch.equal(cache.read_cache_entry("key")[1]["features"], values)
    shutil.copy(cache._get_cache_entry_path("key"), cache._get_cache_entry_path("other"))
    invalid_header = {"facts": "{}", "checksum": hash_values("key", "{}", values)}
    save_file({"values": values}, cache._get_cache_entry_path("key"), invalid_header)
    assert cache.read_cache_entry("key") is cache.read_cache_entry("other") is None


def test_decoding_errors_are_retried(tiny_models, monkeypatch):
    write_class_directories(Path("data"), samples_per_class=6)
    make_tinted_image(0, 99, (200, 200)).save("data/ant/large.png")
    cases = [(5000, 0, 18), (None, 0, 19), (5000, 1, 18), (None, 1, 19)]
    for max_pixels, model_index, expected_count in cases:
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", max_pixels)
        ranking = triage("data", [tiny_models[model_index]], image_size=32)
        assert (ranking.samples, ranking.failed) == (expected_count, [])


@pytest.mark.parametrize("is_loaded_by_name", [True, False])
def test_measures_share_cached_features(tiny_models, forward_batch_sizes, is_loaded_by_name):
    write_class_directories(Path("data/train"), samples_per_class=8)
    for label, directory in enumerate(sorted(Path("data/train").iterdir())):
        Path("data/val", directory.name).mkdir(parents=True)
        for seed in (500, 501):
            image = make_tinted_image(label, seed + 10 * label)
            image.save(f"data/val/{directory.name}/{seed}.png")
    shutil.copy("data/train/ant/000.png", directory / "copy.png")  # knn drops this duplicate
    user_backbone = Backbone(
        nn.Conv2d(3, 6, 3), lambda image: to_tensor(image.resize((8, 8))), cache_key="a"
    )
    model = tiny_models[0] if is_loaded_by_name else user_backbone
    run_triage = partial(triage, "data", [model], image_size=32)
    run_triage()
    assert sum(forward_batch_sizes) > 25
    for measure in ("logme", "knn"):
        forward_batch_sizes.clear()
        cached = run_triage(measure=measure)
        assert not forward_batch_sizes
        assert_same_scores(cached, run_triage(measure=measure, cache=False))
