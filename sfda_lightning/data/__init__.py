"""Directories, tables and torch datasets as a ``LabeledDataset`` of any modality."""

from sfda_lightning.data.labeled_dataset import LabeledDataset, Splits
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.reading import Data, digits, read_data

__all__ = ["Data", "DataOptions", "LabeledDataset", "Splits", "digits", "read_data"]
