"""Built-in data: the handwritten digits that ship with scikit-learn."""

import numpy as np
import torch
from PIL import Image

from sfda_lightning.data.labeled_dataset import LabeledDataset, Splits


def load_digits() -> Splits:
    from sklearn import datasets  # slow to import

    digits = datasets.load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    images = [Image.fromarray(array) for array in pixels]
    targets = torch.from_numpy(digits.target).long()
    dataset = LabeledDataset(images, torch.arange(len(images)), targets, tuple("0123456789"))
    return Splits(*dataset.split_holdout(1 / 3))
