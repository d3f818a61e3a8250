import io
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps, ImageStat
from sklearn.datasets import load_sample_image
from torch import nn
from torchvision.transforms import Compose, Resize, ToTensor

from sfda_lightning import triage
from sfda_lightning.data import Splits, digits, read_data
from sfda_lightning.data.decoding import decode_and_fingerprint_samples
from sfda_lightning.data.duplicates import find_duplicate_groups, merge_user_and_duplicate_groups
from sfda_lightning.deploy import evaluate
from sfda_lightning.finetune import ImageDataModule
from sfda_lightning.modalities.image.similarity import candidates
from tests.finetune.helpers import fit_fine_tuner
from tests.helpers import augment_image, make_textured_image

MEAN_COLOR_MODEL = {"color": (nn.Flatten(), Compose([Resize((1, 1)), ToTensor()]))}


def group_images(images, run_length=1):
    """Return the duplicate groups. The label alternates every `run_length` images."""
    labels = [index // run_length % 2 for index in range(len(images))]
    dataset = read_data(list(zip(images, labels, strict=True))).train
    return find_duplicate_groups(dataset, decode_and_fingerprint_samples(dataset))


def compress_jpeg(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def write_near_duplicates(root, scene_count, variants, first_scene=0):
    """Write augmented variants of each scene as SCENE_VARIANT.png, with uninformative labels."""
    for scene in range(first_scene, first_scene + scene_count):
        directory = Path(root, "abc"[scene % 3])
        directory.mkdir(parents=True, exist_ok=True)
        for variant in variants:
            image = augment_image(make_textured_image(scene), 100 * scene + variant)
            image.save(directory / f"{scene}_{variant}.png")


def get_scenes(dataset):
    return {path.stem.split("_")[0] for path in dataset.paths}


def test_augmented_and_recompressed_photos_grouped():
    photos = [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")]
    corners = [(x, y) for x in range(100, 500, 80) for y in range(150, 340, 80)]
    crops = [photo.crop((x, y, x + 80, y + 80)) for photo in photos for x, y in corners]
    originals = [crop for crop in crops if ImageStat.Stat(crop.convert("L")).stddev[0] > 20]
    images = []
    for seed, image in enumerate(originals):
        images += [image, augment_image(image, seed), compress_jpeg(image.resize((50, 50)), 60)]
    groups = group_images(images).view(-1, 3)
    assert (groups == groups[:, :1]).float().mean() > 0.9
    assert len(groups[:, 0].unique()) == len(originals)


@pytest.mark.parametrize(("frame_count", "step"), [(12, 4), (60, 1)])
def test_panning_video_frames_grouped(frame_count, step):
    scenes = [make_textured_image(seed, 200) for seed in range(12)]
    offsets = range(0, frame_count * step, step)
    frames = [scene.crop((x, 20, x + 140, 160)) for scene in scenes for x in offsets]
    groups = group_images(frames, frame_count).view(12, frame_count)
    assert (groups == groups[:, :1]).all()
    assert len(groups.unique()) == 12


def test_similar_and_blank_images_do_not_chain():
    dataset = digits().train
    sizes = find_duplicate_groups(dataset, decode_and_fingerprint_samples(dataset)).bincount()
    assert sizes.max() <= 4
    assert sizes[sizes > 1].sum() < 0.05 * len(dataset)
    blank_images = [Image.new("L", (9, 9), gray_level) for gray_level in range(200)]
    assert group_images(blank_images).bincount().max() == 1


def recolor_image(image):
    return ImageOps.colorize(image.convert("L"), "navy", "aqua")


def replace_border(image):
    result = ImageOps.invert(image)
    result.paste(image.crop((6, 6, 58, 58)), (6, 6))
    return result


def add_watermark(image):
    result = image.copy()
    ImageDraw.Draw(result).rectangle((44, 57, 62, 62), "white")
    return result


@pytest.mark.parametrize(
    ("edit_image", "is_copy"),
    [
        (recolor_image, False),
        (replace_border, False),
        (add_watermark, True),
        (lambda image: ImageEnhance.Color(image).enhance(0.6), True),
    ],
)
def test_color_and_border_are_compared(edit_image, is_copy):
    images = [
        ImageOps.colorize(make_textured_image(seed).convert("L"), "maroon", "yellow")
        for seed in range(15)
    ]
    groups = group_images([*images, *map(edit_image, images)]).view(2, -1)
    assert (groups[0] == groups[1]).tolist() == [is_copy] * 15


def test_match_with_another_label_is_never_dropped():
    images = [make_textured_image(seed) for seed in range(20)]
    training = [(image, index % 2) for index, image in enumerate(images)]
    mirrored = [(ImageOps.mirror(image), 1 - label) for image, label in training]
    assert triage(training + mirrored, MEAN_COLOR_MODEL, measure="knn").samples == 40
    copy_with_same_label = ImageOps.mirror(images[19]), 1
    splits = Splits(
        read_data(training).train, read_data([*mirrored[:9], copy_with_same_label]).train
    )
    data = ImageDataModule(splits)
    assert (data.leaked, len(data.splits.val)) == (1, 9)
    assert "validation images left out for leaking: 1" in str(triage(splits, MEAN_COLOR_MODEL))


def test_approximate_search_recall(monkeypatch):
    monkeypatch.setattr(candidates, "_CELL_SIZE", 50)
    images = [make_textured_image(seed, 32) for seed in range(1500)]
    groups = group_images([*images, *(compress_jpeg(image, 80) for image in images[:200])])
    assert (groups[:200] == groups[-200:]).float().mean() > 0.97
    assert len(groups[:1500].unique()) == 1500


@settings(max_examples=5)
@given(st.permutations(range(24)))
def test_groups_permutation_invariance(order):
    groups = group_images([augment_image(make_textured_image(seed // 2), seed) for seed in order])
    scenes = torch.tensor(order) // 2
    assert torch.equal(groups[:, None] == groups, scenes[:, None] == scenes)


def test_duplicates_merge_explicit_groups():
    items = [
        {"image": make_textured_image(index), "label": index % 2, "group": index // 2}
        for index in range(20)
    ]
    items[2]["image"] = augment_image(make_textured_image(0), 0)
    dataset = read_data(items).train
    groups = merge_user_and_duplicate_groups(
        dataset, find_duplicate_groups(dataset, decode_and_fingerprint_samples(dataset))
    )
    assert sorted(groups.unique(return_counts=True)[1].tolist()) == [2] * 8 + [4]


def test_near_duplicates_do_not_inflate_triage_scores():
    def compute_quantile_gaps(image):
        return ToTensor()(image).flatten(1).sort().values[:, 300::300].flatten().diff()

    write_near_duplicates("data", 45, range(3))
    histogram_model = {"sorted": (nn.Identity(), compute_quantile_gaps)}
    for measure, max_score in [("sfda", 0.4), ("knn", 0.5)]:
        ranking = triage("data", histogram_model, measure=measure)
        assert ranking.best.score < max_score
    assert ranking.samples == 45
    assert triage("data", histogram_model, measure="knn", group_column="").samples == 135
    assert "images in groups of near copies: 135" in str(triage("data", MEAN_COLOR_MODEL))


def test_validation_split_keeps_duplicates_together():
    write_near_duplicates("data", 30, range(3))
    grouped, ungrouped = (ImageDataModule("data", group_column=name).splits for name in (None, ""))
    assert len(grouped.val) == 18
    assert not get_scenes(grouped.train) & get_scenes(grouped.val)
    assert get_scenes(ungrouped.train) & get_scenes(ungrouped.val)


def test_ungrouped_checkpoint_resumes_with_same_split(tiny_models):
    write_near_duplicates("data", 12, range(3))
    ungrouped = ImageDataModule("data", group_column="")
    fit_fine_tuner(tiny_models[1], ungrouped)[1].save_checkpoint("new.ckpt")
    checkpoint = torch.load("new.ckpt")
    del checkpoint["ImageDataModule"]["prevents_leaks"]
    checkpoint["ImageDataModule"]["version"] = 1
    torch.save(checkpoint, "version_1.ckpt")
    data = ImageDataModule("data")
    assert data.splits.val.paths != ungrouped.splits.val.paths
    module, trainer = fit_fine_tuner(tiny_models[1], data, 2, "version_1.ckpt")
    assert data.splits.val.paths == ungrouped.splits.val.paths

    class CustomDataModule(ImageDataModule):
        """Lightning stores its state under another key."""

    # Only a checkpoint without metadata is known to have been split without groups.
    del checkpoint["ImageDataModule"]
    checkpoint["fine_tuner"]["version"] = 2
    torch.save(checkpoint, "stateless.ckpt")
    del checkpoint["fine_tuner"]
    torch.save(checkpoint, "no_metadata.ckpt")
    for file, expected in [("stateless.ckpt", True), ("no_metadata.ckpt", False)]:
        custom_data = CustomDataModule("data")
        trainer.validate(module, custom_data, ckpt_path=file, verbose=False)
        assert custom_data.state_dict()["prevents_leaks"] == expected
    assert custom_data.splits.val.paths == data.splits.val.paths


def test_leaked_samples_excluded_and_counted(tiny_models):
    write_near_duplicates("data/train", 30, [0])
    write_near_duplicates("data/train", 3, [3], first_scene=10)
    write_near_duplicates("data/val", 9, [1], first_scene=27)
    write_near_duplicates("data/val", 3, [1], first_scene=50)
    write_near_duplicates("data/test", 6, [2], first_scene=0)
    write_near_duplicates("data/test", 6, [2], first_scene=60)
    data = ImageDataModule("data")
    assert (data.leaked, len(data.splits.val)) == (3, 9)
    module, trainer = fit_fine_tuner(tiny_models[1], data)
    result = evaluate(module, "data")
    assert (result["leaked"], result["samples"]) == (6, 6)
    (metrics,) = trainer.test(module, data)
    assert metrics["test/accuracy"] == pytest.approx(result["accuracy"])
    assert metrics["test/whole_split_accuracy"] == pytest.approx(result["whole_split"]["accuracy"])
    assert len(torch.cat(trainer.predict(module, data))) == 12
    assert "validation images left out for leaking: 3" in str(triage("data", MEAN_COLOR_MODEL))
    with pytest.raises(ValueError, match="--group-column ''"):
        evaluate(module, Splits(data.splits.train, test=data.splits.test.subset(torch.tensor([0]))))


def test_leak_detection_with_reduced_jpeg_decoding(tiny_models):
    for split, scenes, quality in [("train", range(24), 90), ("test", [0, 1, 50, 51, 52], 60)]:
        for scene in scenes:
            directory = Path("data", split, str(scene % 2))
            directory.mkdir(parents=True, exist_ok=True)
            image = make_textured_image(scene).resize((300, 300))
            image.save(directory / f"{scene}.jpg", quality=quality)
    module, _ = fit_fine_tuner(tiny_models[1], ImageDataModule("data", val_fraction=0))
    assert evaluate(module, "data")["leaked"] == 2
    make_textured_image(50).resize((300, 300)).save("data/train/0/added after training.jpg")
    assert evaluate(module, "data")["leaked"] == 2


@pytest.mark.parametrize("has_patients", [False, True])
def test_training_duplicates_cause_no_test_leak(has_patients, tiny_models):
    items = [
        {
            "image": make_textured_image(index),
            "label": index % 2,
            "usage": "train" if index % 3 else "test",
            "patient": index,
        }
        for index in range(45)
    ]
    items[2]["image"] = augment_image(make_textured_image(1), 0)
    items[3]["patient"] = 44
    options = {"split_column": "usage", "group_column": "patient" if has_patients else None}
    if not has_patients:
        items = [{key: item[key] for key in ("image", "label", "usage")} for item in items]
    data = ImageDataModule(items, val_fraction=0, **options)
    module, _ = fit_fine_tuner(tiny_models[1], data)
    assert len(data.test_dataloader().dataset) == 15 - has_patients
    assert evaluate(module, data.splits)["leaked"] == has_patients


def test_single_group_per_class_error():
    write_near_duplicates("data", 3, range(8))
    with pytest.raises(ValueError, match="24 images are near copies of only 3 originals"):
        triage("data", MEAN_COLOR_MODEL)
