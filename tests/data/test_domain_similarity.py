import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.decoding import decode_and_fingerprint_samples
from sfda_lightning.data.domain_similarity import drop_domain_similar_pairs
from sfda_lightning.data.duplicates import find_duplicate_groups
from sfda_lightning.data.matches import Matches
from tests.helpers import augment_image, make_textured_image


def make_dataset(samples, targets, task):
    return LabeledDataset(samples, torch.arange(len(targets)), targets, ("a", "b"), task=task)


def generate_exposure(scene, defect_size, rng):
    image = make_textured_image(scene)
    if defect_size:
        left, top = rng.integers(10, 45, 2)
        ImageDraw.Draw(image).ellipse((left, top, left + defect_size, top + defect_size), "black")
    return Image.fromarray(rng.normal(np.array(image), 3).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("task", "camera_count"),
    [("classification", 1), ("classification", 15), ("regression", 4), ("multilabel", 4)],
)
def test_fixed_camera_exposures_are_not_copies(task, camera_count):
    """As controls, one exposure has an exact copy, and another scene has a near copy."""
    rng = np.random.default_rng(0)
    sizes = [0, 5, 0, 10] * 30
    images = [
        generate_exposure(index * camera_count // 120, size, rng)
        for index, size in enumerate(sizes)
    ]
    images += [images[0], make_textured_image(99), augment_image(make_textured_image(99), 0)]
    sizes = torch.tensor([*sizes, 0, 0, 0])
    targets = {
        "classification": (sizes > 0).long(),
        "regression": sizes[:, None].float(),
        "multilabel": torch.stack([sizes > 0, sizes > 5], 1).float(),
    }
    dataset = make_dataset(images, targets[task], task)
    groups = find_duplicate_groups(dataset, decode_and_fingerprint_samples(dataset))
    assert (groups[0], groups[121]) == (groups[120], groups[122])
    assert len(groups.unique()) == len(dataset) - 2


@pytest.mark.parametrize(
    ("task", "cluster_targets", "is_domain"),
    [
        ("classification", [0] * 20, False),  # a video
        ("classification", [0] * 11 + [1], False),  # a video with one wrong label
        ("classification", [0, 1] * 3, False),  # conflicting copies
        ("classification", [0, 1] * 10, True),
        ("classification", [0] * 60, True),  # 60 of the 160 samples of a class
        ("regression", np.linspace(0.4, 0.5, 20), False),  # a video whose target drifts
        ("regression", np.linspace(0, 1, 20), True),
    ],
)
def test_cluster_labels_decide_domain_similarity(task, cluster_targets, is_domain):
    targets = torch.tensor([*cluster_targets, *[0, 1] * 100])
    targets = targets[:, None].float() if task == "regression" else targets
    pairs = torch.arange(len(cluster_targets)).unfold(0, 2, 1)
    dataset = make_dataset([None] * len(targets), targets, task)
    kept_pairs = drop_domain_similar_pairs(dataset, Matches.from_pairs(pairs, len(targets)))
    assert len(kept_pairs) == (0 if is_domain else len(pairs))


@pytest.mark.parametrize(("step", "is_copy_found"), [(0.0, False), (0.12, True)])
def test_copy_is_found_in_chain_of_similar_images(step, is_copy_found):
    """With a ``step`` of 0 the 24 images show one scene. Otherwise each resembles only the next."""
    rng = np.random.default_rng(0)
    scenes = [np.array(make_textured_image(index), float) for index in range(100, 104)]
    images = []
    for index in range(24):
        scene, weight = divmod(index * step, 1)
        pixels = (1 - weight) * scenes[int(scene)] + weight * scenes[int(scene) + 1]
        images.append(Image.fromarray(rng.normal(pixels, 3).clip(0, 255).astype(np.uint8)))
    images += [augment_image(images[10], 0), *map(make_textured_image, range(75))]
    dataset = make_dataset(images, torch.arange(100) % 2, "classification")
    groups = find_duplicate_groups(dataset, decode_and_fingerprint_samples(dataset))
    assert (groups[10] == groups[24]) == is_copy_found
