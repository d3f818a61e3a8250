"""A LightningModule and a datamodule for fine-tuning a backbone on labeled data."""

from sfda_lightning.finetune.datamodule import ImageDataModule
from sfda_lightning.finetune.module import FineTuner

__all__ = ["FineTuner", "ImageDataModule"]
