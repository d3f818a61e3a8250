import pytest

from tests.finetune.helpers import fit_fine_tuner
from tests.helpers import write_class_directories


@pytest.fixture(scope="session")
def split_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("split")
    write_class_directories(root / "train", 12)
    write_class_directories(root / "test", 15, first_seed=100)
    for index in range(4):  # mislabel 4 samples, so that "cat" has the lowest accuracy
        (root / f"test/ant/{100 + index}.png").rename(root / f"test/cat/moved{index}.png")
    return root


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, split_directory, tiny_models):
    path = tmp_path_factory.mktemp("fitted") / "run.ckpt"
    _, trainer = fit_fine_tuner(tiny_models[1], split_directory, 3)
    trainer.save_checkpoint(path)
    return str(path)
