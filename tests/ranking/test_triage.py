import csv
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from sfda_lightning import triage
from sfda_lightning.backbones import load_backbone
from sfda_lightning.functional import logme, sfda, sfda_details
from sfda_lightning.modalities.image.modality import ImageModality
from tests.helpers import make_tinted_image, write_class_directories
from tests.ranking.helpers import ColumnSlice, assert_same_scores, make_signal_and_noise


def test_scores_match_model_features(image_directory, tiny_models):
    settings = {"image_size": 32, "precision": "32-true"}
    ranking = triage(image_directory, tiny_models, **settings)
    images = ImageFolder(image_directory)
    assert (ranking.samples, ranking.classes, ranking.chance) == (60, 3, pytest.approx(1 / 3))
    assert ranking[0].expected_accuracy >= ranking[1].expected_accuracy
    for row in ranking:
        backbone = load_backbone(row.model, 32)
        features = backbone(torch.stack([backbone.transform(image) for image, _ in images]))
        assert row.score == pytest.approx(sfda(features, images.targets).item(), abs=1e-4)
        assert row.accuracy == pytest.approx(sfda_details(features, images.targets).accuracy.item())
        assert row.low < row.score < row.high
        assert row.expected_low < row.expected_accuracy < row.expected_high
        parameter_count = sum(parameter.numel() for parameter in backbone.parameters())
        head_parameter_count = 7 * (features.shape[1] + 1)
        assert row.parameters == parameter_count - head_parameter_count
        assert row.images_per_second > 0
    assert_same_scores(triage(images, tiny_models, cache=False, **settings), ranking)


def test_scores_invariant_to_data_layout(image_directory, tiny_models):
    clean = triage(image_directory, tiny_models, image_size=32)
    shutil.copytree(image_directory, "data/train")
    write_class_directories(Path("data/test"), 3, first_seed=100)
    make_tinted_image(0, 0).save("data/train/ant/copy.BMP")
    Path("data/train/bee/broken.jpg").write_text("no")
    rows = [f"{path};{path.parent.name}" for path in Path("data/train").glob("*/*")]
    Path("table.csv").write_text("\n".join(["Path;Label", *rows]))
    for data in ("data", "table.csv"):
        messy = triage(data, tiny_models, image_size=32, cache=False)
        assert_same_scores(messy, clean)
        assert list(messy.skipped) == ["data/train/bee/broken.jpg"]
        assert "1 exact copy" in str(messy)


def test_duplicates_not_counted_in_max_samples(image_directory):
    shutil.copytree(image_directory, "data")
    for number in range(100):
        shutil.copy("data/ant/000.png", f"data/ant/copy{number}.png")
    assert triage("data", nn.Identity(), max_samples=60).samples == 60


def test_images_decoded_once(image_directory, tiny_models, monkeypatch):
    from sfda_lightning.modalities.image import modality

    opened = []
    open_image = modality.open_image

    def record_open(path, *args):
        opened.append(path)
        return open_image(path, *args)

    monkeypatch.setattr(modality, "open_image", record_open)
    triage(image_directory, [*tiny_models, nn.AdaptiveAvgPool2d(1)])
    assert len(opened) == len(set(opened)) == 60


def test_model_failures_isolated(image_directory):
    class MemoryLimited(nn.Module):
        def __init__(self, max_batch_size):
            super().__init__()
            self.max_batch_size = max_batch_size

        def forward(self, images):
            if len(images) > self.max_batch_size:
                raise torch.OutOfMemoryError("out of memory")
            return images

    fits = MemoryLimited(max_batch_size=4)
    models = {
        "typo": "resnet1800",
        "fits": fits,
        "big": MemoryLimited(max_batch_size=0),
        "nan": (fits, lambda image: to_tensor(image) / 0),
        "bad": (fits, len),
    }
    ranking = triage(image_directory, models)
    assert [row.model for row in ranking] == ["fits"]
    assert {failure.model for failure in ranking.failed} == {"typo", "big", "nan", "bad"}
    assert fits.training


def test_ties_and_indecisive_advice():
    models = {
        "good": ColumnSlice(0, 8),
        "overlapping": ColumnSlice(0, 9),
        "noise": ColumnSlice(8, 16),
    }
    ranking = triage(make_signal_and_noise(300), models)
    assert ([row.rank for row in ranking], ranking.decisive) == ([1, 1, 3], True)
    assert ranking.advice.startswith(f"Fine-tune {ranking.best.model}")
    for data, options, reason in [
        (make_signal_and_noise(300, 0), {}, "chance"),
        (make_signal_and_noise(9), {"measure": "released"}, "saturated"),
    ]:
        ranking = triage(data, models, **options)
        assert not ranking.decisive
        assert ranking.advice.startswith("There is no ranking")
        assert reason in ranking.advice


def test_race_same_order_with_fewer_samples(forward_batch_sizes):
    data = make_signal_and_noise(2400)
    models = {"weak": ColumnSlice(0, 2), "good": ColumnSlice(0, 8), "noise": ColumnSlice(8, 16)}
    raced = triage(data, models, race=True, cache=False)
    assert sum(forward_batch_sizes) < 2400
    assert [row.model for row in raced] == [row.model for row in triage(data, models)]


def test_max_samples_seeded_subset():
    rankings = [
        triage(make_signal_and_noise(600), ColumnSlice(0, 8), max_samples=90, seed=seed)
        for seed in (0, 1)
    ]
    assert (rankings[0].samples, rankings[0].available) == (90, 600)
    assert "90 of 600" in str(rankings[0])
    assert rankings[0].best.score != rankings[1].best.score


def test_groups_held_out_together():
    class Frames(Dataset):
        scenes = torch.randn(40, 100)

        def __len__(self):
            return 160

        def __getitem__(self, index):
            return {
                "image": self.scenes[index // 4] + index % 4 / 100,
                "label": index // 80,
                "group": index // 4,
            }

    assert triage(Frames(), nn.Identity()).best.score == pytest.approx(0.5, abs=0.05)


def test_regression_ranking():
    inputs = torch.randn(200, 4)
    data = TensorDataset(inputs, inputs[:, 0] + 0.2 * inputs[:, 3])
    models = {"other": ColumnSlice(1, 3), "informative": ColumnSlice(0, 2)}
    best = triage(data, models).best
    assert (best.model, best.expected_accuracy) == ("informative", None)
    assert best.accuracy == pytest.approx(1 / 1.04, abs=0.02)
    expected = logme(inputs[:, :2], data.tensors[1], task="regression").item()
    assert triage(data, models, measure="logme").best.score == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="sfda or logme"):
        triage(data, models, measure="knn")


def test_model_names_escaped_in_outputs():
    names = ["=1+1", "<script>[bold]$x$", "_\x1b[31m"]
    models = {name: ColumnSlice(0, 2 + index) for index, name in enumerate(names)}
    ranking = triage(make_signal_and_noise(90), models)
    ranking.save_csv("out.csv")
    ranking.save_html("out.html")
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert {row["model"] for row in rows} == {"'=1+1", *names[1:]}
    assert "<script>" not in Path("out.html").read_text()
    assert names[1] in str(ranking)
    assert "\x1b" not in str(ranking)


def test_invalid_labels_raise_before_loading():
    for labels, message in [(torch.zeros(9), "one class"), (torch.arange(30_000), "limit")]:
        with pytest.raises(ValueError, match=message):
            triage(list(zip([None] * len(labels), labels.tolist(), strict=True)), "resnet1800")


def test_better_wide_model_wins_at_all_sizes():
    target = torch.arange(2400) % 4
    factors = torch.randn(2400, 8) + 1.7 * torch.eye(4, 8)[target]
    wide = factors @ torch.randn(8, 600) + 0.8 * torch.randn(2400, 600)
    data = TensorDataset(torch.cat([factors + 0.85 * torch.randn(2400, 8), wide], 1), target)
    models = {"narrow": ColumnSlice(0, 8), "wide": ColumnSlice(8, 608)}
    assert triage(data, models, max_samples=300).best.model == "wide"
    assert triage(data, models).best.model == triage(data, models, race=True).best.model == "wide"


@pytest.mark.parametrize("separation", [0, 2])
def test_messages_use_modality_noun(separation, monkeypatch):
    def collect_messages():
        inputs, target = make_signal_and_noise(300, separation).tensors
        items = [
            {"image": inputs[index], "label": int(target[index]), "group": index // 2}
            for index in range(len(target))
        ]
        models = {
            "good": ColumnSlice(0, 8),
            "identical": ColumnSlice(0, 8),
            "noise": ColumnSlice(8, 16),
        }
        ranking = triage(items, models, max_samples=150)
        return " ".join([ranking.advice, *ranking.notes])

    assert "of 300 images were sampled" in collect_messages()
    monkeypatch.setattr(ImageModality, "plural_noun", "sentences")
    messages = collect_messages()
    assert "of 300 sentences were sampled" in messages
    assert "image" not in messages
