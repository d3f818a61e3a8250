"""What a model was trained on follows its weights into triage, fit and test."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision.datasets import ImageFolder

from sfda_lightning import triage
from sfda_lightning.backbones import load_backbone
from sfda_lightning.deploy import evaluate, export
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.functional.fisher.linear_probe import fit_linear_probe
from tests.finetune.helpers import concatenate_batches, fit_fine_tuner
from tests.helpers import augment_image, make_textured_image

ONE_STEP = {"limit_train_batches": 1, "limit_val_batches": 0}


def write_scenes(root, scenes, suffix="png", label_offset=0, transform=None):
    for scene in scenes:
        path = Path(root, "ab"[(scene + label_offset) % 2], f"{scene}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        image = make_textured_image(scene)
        (transform(image, scene) if transform else image).save(path)
    return root


def get_scenes(dataset):
    return {int(path.stem) for path in dataset.paths}


def fit_one_step(backbone, data, epochs=1, checkpoint=None, save_as="run.ckpt"):
    module, trainer = fit_fine_tuner(
        backbone, data, epochs, checkpoint, trainer_settings=ONE_STEP, learning_rate=1e-4
    )
    trainer.save_checkpoint(save_as)
    return module


@pytest.fixture(scope="module")
def parent(tmp_path_factory, tiny_models):
    """A checkpoint of a run on scenes 0 to 39, and its training and validation scenes."""
    root = tmp_path_factory.mktemp("parent")
    data = ImageDataModule(write_scenes(root / "data", range(40)))
    fit_one_step(tiny_models[1], data, save_as=root / "run.ckpt")
    return str(root / "run.ckpt"), get_scenes(data.splits.train), get_scenes(data.splits.val)


@pytest.mark.parametrize("source", ["checkpoint", "export"])
def test_child_run_validates_on_unseen_samples(parent, source):
    backbone, trained, _ = parent
    if source == "export":
        export(backbone, "exported")
        backbone = "exported"
    data = ImageDataModule(write_scenes("data", range(50)), seed=1, max_train_samples=8)
    assert get_scenes(data.splits.val) & trained
    fit_one_step(backbone, data)
    assert len(data.splits.val) == 10
    assert not get_scenes(data.splits.val) & trained
    trained = trained | get_scenes(data.splits.train)
    result = evaluate("run.ckpt", write_scenes("all", range(60)))
    assert result["trained_on"] == len(trained)
    assert result["has_digest_only_run"] == (source == "export")
    notes = triage(write_scenes("new", range(60, 72)), [backbone], cache=False).notes
    assert any("only the digests" in note for note in notes) == (source == "export")


def test_child_run_without_unseen_samples_has_no_validation(parent):
    data = ImageDataModule(write_scenes("data", parent[1]))
    with pytest.warns(UserWarning, match="already trained on all"):
        fit_one_step(parent[0], data)
    assert data.splits.val is None


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_resume_keeps_split_of_changed_data(parent, tiny_models, suffix):
    checkpoint, trained, held_out = parent
    scenes = set(range(46)) - {min(trained), min(held_out)}
    data = ImageDataModule(write_scenes("data", scenes, suffix))
    fit_one_step(tiny_models[1], data, 2, checkpoint)
    assert get_scenes(data.splits.val) == held_out & scenes
    assert get_scenes(data.splits.train) == scenes - held_out


def test_resume_without_recorded_split_validates_on_unseen_samples(parent, tiny_models):
    path, trained, held_out = parent
    checkpoint = torch.load(path)
    del checkpoint["fine_tuner"]["provenance"]
    del checkpoint["state_dict"]._metadata[""]["fine_tuner"]["provenance"]
    torch.save(checkpoint, "earlier.ckpt")
    data = ImageDataModule(write_scenes("data", set(range(40)) - {min(trained)}))
    fit_one_step(tiny_models[1], data, 2, "earlier.ckpt")
    assert get_scenes(data.splits.val) == held_out


def test_resume_on_other_data_raises(parent, tiny_models):
    with pytest.raises(ValueError, match="data has changed"):
        fit_one_step(tiny_models[1], write_scenes("data", range(50, 70)), 2, parent[0])


def test_triage_excludes_training_samples(parent, tiny_models):
    checkpoint, trained, _ = parent
    ranking = triage(write_scenes("same", range(40)), [checkpoint, tiny_models[0]], image_size=32)
    assert [failure.model for failure in ranking.failed] == [checkpoint]
    assert "trained on 32 of these 40" in ranking.failed[0].error
    assert ranking.samples == 40

    write_scenes("more", range(30, 70))
    models = [FineTuner.load_from_checkpoint(checkpoint).backbone, load_backbone(checkpoint)]
    torch.save(FineTuner.load_from_checkpoint(checkpoint).state_dict(), "weights.pt")
    for model in [*models, "test_vit=weights.pt"]:
        ranking = triage("more", [model], image_size=32, cache=False)
        assert ranking.samples == len(set(range(30, 70)) - trained)


def test_evaluate_reports_whole_split_and_keeps_conflicts(parent):
    checkpoint, trained, _ = parent
    scenes = sorted(trained)
    write_scenes("holdout", [*scenes[:2], *range(50, 56)])
    write_scenes("holdout", scenes[2:5], "jpg")
    write_scenes("holdout", scenes[5:7], label_offset=1)
    write_scenes("holdout", scenes[7:9], "jpg", label_offset=1)
    result = evaluate(checkpoint, "holdout")
    assert (result["trained_on"], result["leaked"], result["samples"]) == (2, 3, 10)

    model = FineTuner.load_from_checkpoint(checkpoint).eval()
    images, labels = zip(*ImageFolder("holdout", model.preprocessing), strict=True)
    is_correct = model(torch.stack(images)).argmax(1) == torch.tensor(labels)
    assert result["whole_split"]["samples"] == 15
    assert result["whole_split"]["accuracy"] == pytest.approx(is_correct.float().mean().item())


def test_near_copy_with_another_label_stays_in_test_split(parent):
    checkpoint, trained, _ = parent
    scenes = sorted(trained)
    write_scenes("data/train", range(40))
    write_scenes("data/test", range(50, 54))
    write_scenes("data/test", scenes[:3], transform=augment_image)
    write_scenes("data/test", scenes[3:7], label_offset=1, transform=augment_image)
    result = evaluate(checkpoint, "data")
    assert (result["leaked"], result["samples"]) == (3, 8)


def test_fixed_camera_images_match_no_sketch(tiny_models):
    rng = np.random.default_rng(0)
    part = np.array(make_textured_image(0), float)

    def photograph_part(_, scene):
        image = Image.fromarray((part + rng.normal(0, 3, part.shape)).clip(0, 255).astype("uint8"))
        if scene % 2:
            ImageDraw.Draw(image).circle(rng.integers(8, 56, 2).tolist(), 4, "black")
        return image

    fit_one_step(tiny_models[1], write_scenes("data", range(60), transform=photograph_part))
    result = evaluate("run.ckpt", write_scenes("holdout", range(60), transform=photograph_part))
    assert result["samples"] == 60


@pytest.mark.parametrize(
    ("column", "holdout_column", "option"),
    [("patient_id", "PatientID", None), ("patient", "subject_id", None), ("site", "site", "site")],
)
def test_groups_are_excluded_from_separate_table(tiny_models, column, holdout_column, option):
    def write_table(name, column, groups_by_scene):
        write_scenes("images", groups_by_scene)
        labels = {scene: "ab"[scene % 2] for scene in groups_by_scene}
        rows = [f"images/{x}/{i}.png,{x},{groups_by_scene[i]}" for i, x in labels.items()]
        Path(name).write_text("\n".join([f"path,label,{column}", *rows]))

    write_table("first.csv", column, {scene: scene % 8 for scene in range(14)} | {14: "P9", 15: ""})
    groups = [1, "p9", "3.0", "", 20, 21, 22]
    write_table("second.csv", holdout_column, dict(enumerate(groups, 50)))
    fit_one_step(tiny_models[1], ImageDataModule("first.csv", val_fraction=0, group_column=option))
    assert evaluate("run.ckpt", "second.csv")["leaked"] == 3
    assert evaluate("run.ckpt", "second.csv", group_column="")["leaked"] == 0


def test_export_discloses_only_training_digests(tiny_models):
    write_scenes("images", range(12))
    rows = [f"images/{'ab'[i % 2]}/{i}.png,{'ab'[i % 2]},{i // 2}" for i in range(12)]
    Path("table.csv").write_text("\n".join(["path,label,patient", *rows]))
    module = fit_one_step(tiny_models[1], ImageDataModule("table.csv"))
    record, validation = module.provenance.training[0], module.provenance.validation
    files = export(module, "exported").files

    content = b"".join(file.read_bytes() for file in files)
    for value in (*record.groups["patient"], record.sketches[:40], *validation.digests):
        assert value.encode() not in content
    stored = json.loads(Path("exported/sfda.json").read_text())["provenance"]
    assert stored["validation"] is None
    assert [{key: value for key, value in run.items() if value} for run in stored["training"]] == [
        {"digests": sorted(record.digests), "modality": record.modality}  # the order has no labels
    ]


@pytest.mark.parametrize("kind", ["subset", "sampler", "tensors"])
def test_user_loader_provenance(parent, kind):
    checkpoint, trained, _ = parent
    module = FineTuner(checkpoint, 2, learning_rate=1e-4)
    dataset = ImageFolder(write_scenes("data", range(50, 66)), module.preprocessing)
    rows = range(0, 16, 2)
    if kind == "tensors":
        pixels = torch.stack([image for image, _ in dataset])
        loader = DataLoader(TensorDataset(pixels, torch.tensor(dataset.targets)), 8)
    elif kind == "subset":
        loader = DataLoader(Subset(dataset, rows), 8, shuffle=True)
    else:
        loader = DataLoader(dataset, 8, sampler=SubsetRandomSampler(rows))
    create_quiet_trainer(max_epochs=1, accelerator="cpu").fit(module, loader)
    result = evaluate(module, write_scenes("data", [min(trained)]))
    assert result["trained_on"] == (1 if kind == "tensors" else 9)
    assert result["lists_all_training_samples"] == (kind != "tensors")


def test_digests_match_across_bit_depths(tiny_models):
    def convert_to_12_bits(image, _):
        return Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16)

    data = ImageDataModule(write_scenes("first", range(12), transform=convert_to_12_bits))
    fit_one_step(tiny_models[1], data)
    shutil.copytree("first", "second")
    Image.fromarray(np.full((64, 64), 8000, np.uint16)).save("second/a/99.png")
    assert "trained on 8 of these 13" in triage("second", "run.ckpt").failed[0].error


def test_trainer_test_decodes_on_model_scale(tiny_models):
    def write_16_bit_scenes(root, scenes, gain):
        def convert(image, _):
            return Image.fromarray(np.asarray(image.convert("L"), np.uint16) * gain)

        return write_scenes(root, scenes, transform=convert)

    module = fit_one_step(tiny_models[1], write_16_bit_scenes("first", range(12), 16))
    write_16_bit_scenes("dark/train", range(20, 28), 4)
    write_16_bit_scenes("dark/test", range(30, 34), 4)
    data = ImageDataModule("dark")
    create_quiet_trainer(accelerator="cpu").test(module, data, verbose=False)
    pixels, _ = concatenate_batches(data.test_dataloader())
    images = [module.metadata.modality.decode_sample(path) for path in data.splits.test.paths]
    expected = [module.preprocessing.transform_sample(image) for image in images]
    torch.testing.assert_close(pixels, torch.stack(expected))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_probe_holds_out_groups(task):
    """Each group has five near copies and a random label, so only a leak beats chance."""
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(60).repeat(5)
    features = torch.randn(60, 200, generator=generator)[groups]
    features += 0.05 * torch.randn(features.shape, generator=generator)
    if task == "classification":
        assert fit_linear_probe(features, groups % 3, task, 3).accuracy > 0.9
        assert fit_linear_probe(features, groups % 3, task, 3, groups).accuracy < 0.5
    else:
        targets = torch.randn(60, 1, generator=generator)[groups]
        leaky, grouped = (fit_linear_probe(features, targets, task, 1, g) for g in (None, groups))
        assert grouped.weight.norm() < 0.5 * leaky.weight.norm()
