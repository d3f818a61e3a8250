import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler
from torchvision.datasets import ImageFolder

from sfda_lightning.data import read_data
from sfda_lightning.data.class_names import relabel_with_stored_classes
from sfda_lightning.data.modality import create_modality
from sfda_lightning.data.reading import select_applicable_label_option
from sfda_lightning.data.unlabeled import list_unlabeled_samples
from tests.data.helpers import get_split_labels, list_samples, read_columns, touch_files
from tests.helpers import make_tinted_image

IMAGE = make_tinted_image(0, 0)
CLASS_LABEL = SimpleNamespace(names=["bee", "ant", "cat"])


class FeatureDataset(list):
    """Has the attributes of a Hugging Face dataset."""

    def __init__(self, labels, feature=CLASS_LABEL):
        super().__init__({"image": IMAGE, "label": label} for label in labels)
        self.features = {"image": object(), "label": feature}


@pytest.fixture
def frame():
    touch_files("a/1.png", "a/2.png", "b/3.png")
    paths = list(map(Path, ["a/1.png", "a/2.png", "b/3.png"]))
    return pd.DataFrame({"file": paths, "label": ["ant", None, "bee"]}, index=[3, 2, 1])


def test_read_data_frame(frame):
    expected = [("a/1.png", "ant"), ("b/3.png", "bee")]
    indexed = frame.set_index("file")
    for variant in (frame, indexed, indexed.rename_axis(None), frame.set_axis([0, 1], axis=1)):
        assert list_samples(read_data(variant).train) == expected
    splits = read_data({"train": frame, "validation": frame[2:]})
    assert get_split_labels(splits) == {"train": "ant bee", "val": "bee"}
    assert read_data(frame.assign(file=[IMAGE] * 3).dropna()).train[1][0] == IMAGE
    with pytest.raises(ValueError, match="DataFrame, row 2: 'tbd'"):
        read_data(frame.assign(label=[0, 1, "tbd"]))


def test_read_dict_of_splits():
    data = {
        "train": FeatureDataset([0, 1, 2]),
        "validation": FeatureDataset([2, 0]),
        "test": FeatureDataset([-1]),
        "unsupervised": FeatureDataset([-1]),
    }
    splits = read_data(data)
    assert get_split_labels(splits) == {"train": "bee ant cat", "val": "cat bee"}
    assert list(splits.left_out) == ["unsupervised", "test item 0"]
    assert splits.val.sample_names == ["validation item 0", "validation item 1"]


def test_class_label_lists():
    dataset = read_data(
        FeatureDataset([[0, 2], [1, 2]], SimpleNamespace(feature=CLASS_LABEL))
    ).train
    assert dataset.classes == ("ant", "bee", "cat")
    assert dataset.targets.tolist() == [[0, 1, 1], [1, 0, 1]]


def test_wrapped_datasets_match_classes_by_name(image_directory):
    shutil.copytree(image_directory, "partial", ignore=shutil.ignore_patterns("ant"))
    whole, partial = (
        Subset(ImageFolder(image_directory), [0, 59]),
        Subset(ImageFolder("partial"), [0]),
    )
    assert get_split_labels(read_data(ConcatDataset([whole, partial]))) == {"train": "ant cat bee"}
    splits = read_data({"train": DataLoader(whole, shuffle=True), "test": DataLoader(partial)})
    assert get_split_labels(splits) == {"train": "ant cat", "test": "bee"}
    relabeled = ImageFolder(image_directory, target_transform=lambda label: label % 2)
    assert read_data(relabeled).train.classes == ("0", "1")
    named = read_data(ImageFolder(image_directory))
    assert relabel_with_stored_classes(named, "012") is named


def test_data_loader_sampler_selects_items():
    dataset = FeatureDataset([0, 1, 2])
    loader = DataLoader(dataset, sampler=SubsetRandomSampler([2, 0]))
    assert get_split_labels(read_data(loader)) == {"train": "bee cat"}
    with pytest.raises(TypeError, match=r"\.dataset"):
        read_data(DataLoader(dataset, sampler=(index for index in range(2))))


@pytest.mark.parametrize("data", [None, 3, pd.Series(["a"]), {"train": "directory"}])
def test_unsupported_type_error(data):
    with pytest.raises(TypeError, match=r"a DataFrame.*a DataLoader"):
        read_data(data)


def test_list_unlabeled_samples(frame):
    modality = create_modality()
    for data in (frame, frame[["file"]], frame["file"], iter(frame["file"]), ["a", "b"]):
        assert list_unlabeled_samples(data, modality).sources == list(frame["file"])
    for data in ([IMAGE], [{"image": IMAGE, "id": 3}], DataLoader([(IMAGE, 0)]), {"x": [IMAGE]}):
        assert list(list_unlabeled_samples(data, modality).sources) == [IMAGE]


def test_label_option_applies_to_containers(frame):
    dataset = FeatureDataset([0])
    for data in (frame, dataset, DataLoader(dataset), {"test": dataset}):
        assert select_applicable_label_option(data, "label") == "label"
        assert select_applicable_label_option(data, "folder") is None


def test_relabel_with_stored_classes():
    named = read_data(FeatureDataset([0, 1, 2]))
    assert get_split_labels(relabel_with_stored_classes(named, "012")) == {"train": "0 1 2"}
    assert relabel_with_stored_classes(named, ("ant", "bee", "dog")) is named
    codes = read_columns({"label": "AA,Aa,bb"})
    assert relabel_with_stored_classes(codes, ("AA", "bb")).train.targets.tolist() == [0, 0, 1]
    tags = read_columns({"label": ["['a', 'b']", "['b']"]})
    relabeled = relabel_with_stored_classes(tags, ("np.str_('b')", "np.str_('a')")).train
    assert torch.equal(relabeled.targets, tags.train.targets.flip(1))
