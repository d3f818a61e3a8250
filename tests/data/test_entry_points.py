import pandas as pd
import pytest
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from sfda_lightning import audit, triage
from sfda_lightning.data import read_data
from sfda_lightning.deploy import evaluate, predict
from sfda_lightning.finetune import FineTuner, ImageDataModule
from tests.finetune.helpers import fit_fine_tuner, save_timm_model


@pytest.fixture
def backbone():
    return save_timm_model("backbone", "test_resnet")


def test_entry_points_read_containers_like_directories(image_directory, backbone):
    dataset = Subset(ImageFolder(image_directory), range(60))
    paths, targets = zip(*dataset.dataset.samples, strict=True)
    frame = pd.DataFrame({"path": paths, "label": [dataset.dataset.classes[i] for i in targets]})
    model = FineTuner(backbone, 3, 32)
    nn.init.normal_(model.head.weight)

    def run_entry_points(data):
        options = {"cache": False, "progress": False}
        return [
            triage(data, {"pixels": nn.Flatten()}, **options).best.accuracy,
            audit(data, {"pixels": nn.Flatten()}, **options).samples,
            *ImageDataModule(data).classes,
            evaluate(model, data, progress=False)["accuracy"],
            *(row["confidence"] for row in predict(model, data, progress=False).rows),
        ]

    expected = run_entry_points(image_directory)
    for data in (frame, DataLoader(dataset, 8), {"train": dataset}):
        assert run_entry_points(data) == pytest.approx(expected, abs=1e-4)


def test_resume_keeps_checkpoint_classes(image_directory, backbone):
    paths = read_data(image_directory).train.paths
    merged = pd.DataFrame({"path": paths, "label": ["AA", "AA", "bb"] * 20})
    _, trainer = fit_fine_tuner(backbone, merged)
    trainer.save_checkpoint("merged.ckpt")
    data = ImageDataModule(merged.assign(label=["AA", "Aa", "bb"] * 20))
    assert data.num_classes == 3
    module, _ = fit_fine_tuner(backbone, data, 2, "merged.ckpt")
    assert module.classes == data.classes == ("AA", "bb")
    assert data.splits.val.paths == trainer.datamodule.splits.val.paths
