import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from torch import nn
from torch.utils.data import TensorDataset

from sfda_lightning import audit, triage
from sfda_lightning.auditing import memory
from sfda_lightning.cli import main
from tests.helpers import augment_image, make_blobs, make_textured_image


def write_table(rows):
    for name, image, *_ in rows:
        image.save(name)
    lines = [",".join([name, *map(str, cells)]) for name, _, *cells in rows]
    Path("labels.csv").write_text("\n".join(["path,label,split,patient", *lines]))
    return "labels.csv"


def write_table_with_leaks():
    rows = []
    for index in range(40):
        split = "train" if index < 30 else "test"
        rows.append((f"{index}.png", make_textured_image(index), "ab"[index % 2], split, index))
    return write_table(
        [
            *rows,
            ("copy.bmp", make_textured_image(0), "a", "test", 50),
            ("=<b>near.png", augment_image(make_textured_image(1), 0), "a", "val", 51),
            ("rotated.png", augment_image(make_textured_image(3), 0), "b", "val", 52),
            ("relabeled.bmp", make_textured_image(4), "b", "test", 53),
            ("same patient.png", make_textured_image(99), "a", "test", 2),
        ]
    )


def test_audit_leaks_and_conflicts(tiny_models):
    result = audit(write_table_with_leaks(), tiny_models[0], image_size=32)
    assert {(leak["path"], leak["kind"], leak["source"]) for leak in result.leaks} == {
        ("copy.bmp", "copy", "0.png"),
        ("rotated.png", "near copy", "3.png"),
        ("same patient.png", "group", "2.png"),
    }
    assert [group["exact"] for group in result.near_copies] == [True, False, False, True]
    assert result.conflicting_labels == [
        {"paths": ["1.png", "=<b>near.png"], "labels": ["b", "a"]},
        {"paths": ["4.png", "relabeled.bmp"], "labels": ["a", "b"]},
    ]
    assert (result.samples, result.suspect_labels) == (45, [])  # the labels are arbitrary


def test_audit_checks_memory_before_decoding(monkeypatch):
    """The container's limit is 0.5 GB, and the features are 4 × 2,000 bytes a sample."""
    Path("memory.max").write_text("500000000\n")
    monkeypatch.setattr(memory, "_CGROUP_LIMIT_PATHS", ["memory.max", "missing"])
    dataset = TensorDataset(torch.randn(30_000, 2), torch.arange(30_000) % 2)
    with pytest.raises(ValueError, match=r"about 1\.4 GB of memory.* fewer than 10,638"):
        audit(dataset, nn.Linear(2, 2000))


def test_suspect_labels_logistic_baseline():
    features, true_labels = make_blobs([100] * 6, 200, separation=4, dtype=torch.float32)
    flipped = torch.randperm(600)[:30]
    labels = true_labels.clone()
    labels[flipped] = (true_labels[flipped] + torch.randint(1, 6, (30,))) % 6
    dataset = TensorDataset(features, labels)
    suspects = audit(dataset, nn.Identity()).suspect_labels[:30]
    indices = torch.tensor([int(suspect["path"].removeprefix("item ")) for suspect in suspects])
    posteriors = cross_val_predict(LogisticRegression(), features, labels, method="predict_proba")
    baseline_indices = torch.tensor(posteriors)[torch.arange(600), labels].argsort()[:30]
    baseline_hit_count = torch.isin(baseline_indices, flipped).sum()
    assert torch.isin(indices, flipped).sum() >= max(24, baseline_hit_count)
    suggested = torch.tensor([int(suspect["suggested"]) for suspect in suspects])
    assert (suggested == true_labels[indices]).sum() >= 26
    assert "suspect labels: " in str(triage(dataset, nn.Identity()))


def test_audit_confused_classes():
    labels = torch.arange(400) % 4
    centers = 9 * torch.eye(4)
    clean = audit(TensorDataset(torch.randn(400, 4) + centers[labels], labels), nn.Identity())
    assert clean.suspect_labels == clean.confused_classes == clean.near_copies == clean.leaks == []
    centers[3] = centers[1] + 0.5
    result = audit(TensorDataset(torch.randn(400, 4) + centers[labels], labels), nn.Identity())
    assert [pair["classes"] for pair in result.confused_classes] == [["1", "3"]]


def test_audit_command_outputs(tiny_models, capsys):
    table = write_table_with_leaks()
    original_contents = {file: file.read_bytes() for file in Path().iterdir()}
    arguments = ["audit", table, "--models", tiny_models[0], "--image-size", "32"]
    assert main([*arguments, "--json", "--csv", "out.csv", "--html", "out.html"]) == 0
    assert len(json.loads(capsys.readouterr().out)["leaks"]) == 3
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["path"] for row in rows[:2]] == ["rotated.png", "3.png"]
    assert "'=<b>near.png" in [row["path"] for row in rows]
    page = Path("out.html").read_text()
    assert "<b>" not in page
    assert page.count("data:image/jpeg") >= 12
    assert main([*arguments, "--csv", table]) == 1
    assert all(file.read_bytes() == content for file, content in original_contents.items())


def test_audit_lists_duplicates_without_model(image_directory, capsys):
    shutil.copytree(image_directory, "data")
    shutil.copy("data/ant/000.png", "data/bee/stray.png")
    assert main(["audit", "data", "--models", "resnet1800"]) == 1
    output = capsys.readouterr().out
    assert "labeled ant and bee: data/ant/000.png, data/bee/stray.png" in output
    assert "Failed: resnet1800" in output
