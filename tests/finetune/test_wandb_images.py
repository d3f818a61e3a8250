from unittest.mock import patch

import numpy as np
import pytest
import wandb
from lightning.pytorch.loggers import WandbLogger

from sfda_lightning import SFDACallback
from sfda_lightning.finetune import ImageDataModule
from tests.finetune.helpers import fit_fine_tuner


@pytest.mark.parametrize("log_images", [False, True])
def test_log_images_with_dict_batches(image_directory, tiny_models, tmp_path, log_images):
    data = ImageDataModule(image_directory)
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    callback = SFDACallback(log_images=log_images)
    # The run's table file holds only placeholders, so read the images from the logger's calls.
    with patch.object(logger, "log_table", wraps=logger.log_table) as log_table, logger.experiment:
        module, _ = fit_fine_tuner(
            tiny_models[1], data, callbacks=[callback], trainer_settings={"logger": logger}
        )

    tables = {call.args[0]: call.args[1:] for call in log_table.call_args_list}
    header, rows = tables["sfda/hardest"]
    assert len(rows) == len(data.splits.val)
    if not log_images:
        assert not {"image", "file"} & set(header)
        return
    assert header[-2:] == ["image", "file"]
    for index, *_, image, file_name in rows:
        assert file_name == data.splits.val.paths[index].name
        assert isinstance(image, wandb.Image)
        pixels = module.preprocessing(data.splits.val.decode_sample(index)).permute(1, 2, 0).numpy()
        expected = (pixels - pixels.min()) / np.ptp(pixels) * 255
        np.testing.assert_allclose(np.asarray(image.image), expected, atol=1.01)
