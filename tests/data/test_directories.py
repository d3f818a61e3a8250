from pathlib import Path

import pytest
from PIL import Image

from sfda_lightning.data import read_data
from tests.data.helpers import get_split_labels, list_samples, touch_files
from tests.helpers import make_tinted_image


def read_layout(layout, **options):
    """Create one file in each of the space-separated directories, and read them."""
    touch_files(*(f"d/{directory}/1.png" for directory in layout.split()))
    return read_data("d", **options)


def test_hidden_files_symlinks_and_unusual_names():
    expected_paths = ["d/cafe\u0301/a b.JPG", "d/dog/deep/2.png", "d/dog/scan", "d/train/1.jpeg"]
    hidden = [".ipynb_checkpoints/1.png", "dog/._2.png", "dog/Thumbs.db", "__MACOSX/dog/1.png"]
    touch_files(*expected_paths, *(f"d/{name}" for name in hidden), "d/notes/a.txt", "d/dog/3.dcm")
    make_tinted_image(0, 0).save("d/dog/scan", format="PNG")
    Path("d/dog/loop").symlink_to(Path("d/dog").resolve())
    splits = read_data("d")
    labels = ["café", "dog", "dog", "train"]
    assert list_samples(splits.train) == list(zip(expected_paths, labels, strict=True))
    assert list(splits.left_out) == ["d/dog/3.dcm", "d/notes/a.txt"]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("TrainSet/a TrainSet/b valid/b test2017/a more", {"val": "b", "test": "a"}),
        ("traindata/a traindata/b testdata/a", {"test": "a"}),
        ("train/a train/b test", {}),
        ("train/a/images train/b/images val/images test/unknown", {}),
        ("train/a train/b val/a val/unlabeled", {"val": "a"}),
        ("x_train/x_train/a x_train/x_train/b x_test/x_test/a x_test/x_test/b", {"test": "a b"}),
        ("archive/train/a archive/train/b archive/val/b", {"val": "b"}),
        ("a/train a/test b/train", {"test": "a"}),
    ],
)
def test_split_directory_layouts(layout, expected):
    assert get_split_labels(read_layout(layout)) == {"train": "a b"} | expected


@pytest.mark.parametrize("layout", ["beaker/x test_tube/x", "invalid valid", "mask no_mask", "A a"])
def test_class_names_resembling_splits_or_masks(layout):
    assert get_split_labels(read_layout(layout)) == {"train": layout.replace("/x", "")}


def test_hidden_images_are_reported():
    assert list(read_layout(".22 9mm 12ga 9mm/.old").left_out) == [
        "d/.22/1.png",
        "d/9mm/.old/1.png",
    ]


def test_deep_files_are_read():
    assert len(read_layout(f"a b{'/x' * 150}").train) == 2


def test_sibling_directories_keep_case_of_codes():
    assert get_split_labels(read_layout("AA Aa aa")) == {"train": "AA Aa aa"}


def test_class_names_ignore_case():
    splits = read_layout("train/Bag train/Cap val/bag")
    assert get_split_labels(splits) == {"train": "Bag Cap", "val": "Bag"}


@pytest.mark.parametrize(
    ("layout", "option", "value", "expected"),
    [
        ("color/a color/b gray/a gray/b", "label", "subfolder", "a b a b"),
        ("a/x a/y b", "label", "folder", "a a b"),
        ("a/x a/y b/x", "label", "folder/subfolder", "a/x a/y b/x"),
        ("a b test", "split_column", "folder", "a b"),
        ("control test", "label", "folder", "control test"),
        ("fold1 fold2", "label", "folder", "fold1 fold2"),
        ("a_test a_train", "label", "folder", "a_test a_train"),
        ("bus/x train/x", "split_column", "", "bus train"),
    ],
)
def test_ambiguous_layout_error_names_option(layout, option, value, expected):
    with pytest.raises(ValueError, match=f"--{option.replace('_', '-')} {value}"):
        read_layout(layout)
    assert get_split_labels(read_layout(layout, **{option: value})) == {"train": expected}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("test/a test/b", "only a test split"),
        ("train test", "two class directories"),
        ("train/a train/b val/0 val/1", "match no training class"),
    ],
)
def test_invalid_layout_errors(layout, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_layout(layout)


def test_conflicting_table_error():
    touch_files("d/x/1.png", "d/x/2.png", "d/y/3.png")
    Path("d/list.csv").write_text("id,label\n1,0\n2,0\n3,1\n")
    assert read_data("d").train.classes == ("x", "y")
    Path("d/list.csv").write_text("id,label\n1,0\n2,1\n3,1\n")
    with pytest.raises(ValueError, match=r"list\.csv.*--label folder"):
        read_data("d")


@pytest.mark.parametrize(
    "mask_pattern",
    [
        "{label}/{stem}_mask.png",
        "{label}/masks/{stem}.png",
        "gt/{label}/{stem}.png",
        "{label}/{stem}.png",
        "{label}/{stem}_roi.png",
    ],
)
def test_mask_files_excluded_and_mask_class_kept(mask_pattern):
    photos = [
        f"d/{label}/{label[0]}{index}.jpg" for label in ("face", "mask") for index in range(2)
    ]
    for seed, photo in enumerate(map(Path, photos)):
        mask = Path("d", mask_pattern.format(label=photo.parent.name, stem=photo.stem))
        touch_files(photo, mask)
        make_tinted_image(0, seed).save(photo)
        Image.new("L", (9, 9), seed).save(mask)
    splits = read_data("d")
    assert [path for path, _ in list_samples(splits.train)] == photos
    assert list(splits.left_out.values()) == ["a mask"] * 4
