from pathlib import Path

import numpy as np
import pytest

from sfda_lightning.data import read_data
from sfda_lightning.ranking.feature_files import rank_feature_files
from tests.data.helpers import touch_files


def read_as_table(labels):
    rows = [np.atleast_1d(label).tolist() for label in labels]
    columns = [f"y{index}" for index in range(len(rows[0]))]
    paths = [f"{index}.png" for index in range(len(rows))]
    touch_files(*paths)
    lines = [["path", *columns]]
    lines += [[path, *map(str, row)] for path, row in zip(paths, rows, strict=True)]
    Path("labels.csv").write_text("\n".join(map(",".join, lines)))
    return read_data("labels.csv", label=",".join(columns)).train


def rank_as_feature_file(labels):
    features = np.random.default_rng(0).normal(size=(len(labels), 2))
    np.savez("features", features=features, target=np.array(labels))
    return rank_feature_files(["features.npz"], measure="logme")


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (["ant", "bee"], "classification"),
        ([0, 1], "classification"),
        ([-3.0, 70.0], "classification"),
        ([[2], [5]], "classification"),
        ([1.0, 2.5], "regression"),
        ([[0, 1], [1, 0]], "classification"),
        ([[0, 1], [1, 1], [1, 0]], "multilabel"),
        ([[0.0, 1.0], [1.0, 1.0], [0.0, 0.0]], "multilabel"),
        ([[0, 2], [3, 1]], "regression"),
        ([[0.0, 0.5], [1.0, 1.0]], "regression"),
    ],
)
def test_task_inference_agreement(labels, task):
    labels = labels * 6
    dataset = read_data([(None, label) for label in labels]).train
    ranking = rank_as_feature_file(labels)
    assert (read_as_table(labels).task, dataset.task, ranking.task) == (task,) * 3
    assert ranking.failed == []


def test_nan_class_label():
    labels = [0.0, 1.0, 2.0, np.nan] * 3
    dataset = read_as_table(labels)
    assert (dataset.classes, len(dataset)) == (("0", "1", "2"), 9)
    with pytest.raises(ValueError, match="one integer or string label"):
        read_data([(None, label) for label in labels])
    assert "must hold integers" in rank_as_feature_file(labels).failed[0].error


def test_multicolumn_text_targets_error():
    ranking = rank_as_feature_file([["a", "b"], ["c", "a"]] * 6)
    assert "columns of text" in ranking.failed[0].error
