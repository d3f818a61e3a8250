import copy
import sqlite3
from contextlib import closing

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from sfda_lightning import Backbone, triage
from sfda_lightning.backbones.determinism import check_features_are_deterministic
from sfda_lightning.deploy import evaluate
from sfda_lightning.finetune import FineTuner
from tests.helpers import MergeOnEvalLinear, make_tinted_image
from tests.ranking.helpers import make_signal_and_noise


@pytest.mark.parametrize("training", [True, False])
def test_merge_on_eval_layers_restored(training):
    module = nn.Sequential(MergeOnEvalLinear(24, 16), MergeOnEvalLinear(16, 8)).train(training)
    module[1].train(not training)
    before = copy.deepcopy(module)
    expected_flags = [(layer.training, layer.merged) for layer in before]
    data = make_signal_and_noise(30)
    for run_module in (
        lambda: triage(data, module).best,
        lambda: check_features_are_deterministic(Backbone(module), data.tensors[0]),
    ):
        run_module()
        assert [(layer.training, layer.merged) for layer in module] == expected_flags
        torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)


class SQLiteDataset(Dataset):
    def __init__(self, connection):
        self.connection = connection

    def __len__(self):
        return 18

    def __getitem__(self, index):
        (label,) = self.connection.execute("SELECT ? % 3", (range(18)[index],)).fetchone()
        return make_tinted_image(label, index), label


def test_dataset_read_on_calling_thread(tiny_models):
    with closing(sqlite3.connect(":memory:")) as connection:
        data = SQLiteDataset(connection)
        assert triage(data, tiny_models[0], image_size=32).samples == 18
        model = FineTuner(tiny_models[0], num_classes=3, image_size=32)
        assert evaluate(model, data)["samples"] == 18
