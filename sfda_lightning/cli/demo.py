"""``sfda demo``: ``sfda compare`` on a sample of scikit-learn's digits."""

from collections.abc import Sequence
from pathlib import Path

from sfda_lightning.cli import compare
from sfda_lightning.finetune import ImageDataModule

DEFAULT_MODELS = ("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k")
IMAGE_SIZE = 64
MAX_TRAIN_SAMPLES = 600


def run_command(
    models: Sequence[str] = DEFAULT_MODELS, epochs: int = 3, output: Path = Path("sfda-demo")
) -> int:
    data = ImageDataModule("digits", batch_size=32, max_train_samples=MAX_TRAIN_SAMPLES)
    return compare.run_command(
        data=data, models=models, max_epochs=epochs, image_size=IMAGE_SIZE, output=output
    )
