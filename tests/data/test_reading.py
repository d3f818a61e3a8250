import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from sfda_lightning.data import LabeledDataset, read_data
from tests.helpers import make_tinted_image


def test_dataset_key_options():
    items = [
        {
            "image": make_tinted_image(0, index),
            "label": index,
            "grade": index % 3 - 1,
            "patient": index // 2,
            "usage": usage,
        }
        for index, usage in enumerate(["train"] * 6 + ["test"] * 3)
    ]
    options = {"split_column": "usage", "group_column": "patient", "unlabelled": "-1"}
    splits = read_data(items, label="grade", **options)
    assert splits.train.targets.tolist() == [0, 1] * 2
    assert splits.train.groups.tolist() == [0, 1, 2, 2]
    assert splits.train[0][0] == items[1]["image"]
    assert len(splits.test) == 2
    for label, message in {"grade": "unlabelled=", "typo": "'grade', 'patient'"}.items():
        with pytest.raises(ValueError, match=message):
            read_data(items, label=label)


def test_read_torch_datasets(image_directory):
    dataset = ImageFolder(image_directory)
    assert read_data(dataset).train.classes == ("ant", "bee", "cat")
    assert read_data(Subset(dataset, [59, 0])).train.targets.tolist() == [1, 0]
    relabeled = ImageFolder(image_directory, target_transform=lambda label: label % 2)
    assert read_data(relabeled).train.targets.bincount().tolist() == [40, 20]
    items = [{"image": make_tinted_image(0, 0), "label": name, "group": 5} for name in "ba"]
    assert read_data(items).train.groups.tolist() == [0, 0]


@given(
    group_counts=st.lists(st.integers(1, 30), min_size=2, max_size=5),
    fraction=st.floats(0.05, 0.95),
    group_size=st.integers(1, 3),
)
def test_holdout_split_preserves_classes_and_groups(group_counts, fraction, group_size):
    class_count = len(group_counts)
    group_counts = torch.tensor(group_counts)
    targets = torch.arange(class_count).repeat_interleave(group_counts * group_size)
    indices = torch.arange(len(targets))
    dataset = LabeledDataset([None] * len(indices), indices, targets, (), indices // group_size)
    training, held_out = dataset.split_holdout(fraction)
    assert sorted([*training.indices.tolist(), *held_out.indices.tolist()]) == indices.tolist()
    assert not set(training.groups.tolist()) & set(held_out.groups.tolist())
    assert len(training.targets.unique()) == class_count
    held_out_counts = held_out.targets.bincount(minlength=class_count) / group_size
    assert (held_out_counts - fraction * group_counts).abs().max() <= 2
