"""What `sfda test` and a resumed run take from a checkpoint."""

from pathlib import Path

import pytest

from sfda_lightning.data import DataOptions
from sfda_lightning.data.reading import read_splits
from sfda_lightning.deploy import evaluate
from sfda_lightning.deploy.loading import (
    check_checkpoint_resumes_model,
    resolve_ambiguous_labels_for_resume,
)
from sfda_lightning.finetune import FineTuner, ImageDataModule
from tests.finetune.helpers import fit_fine_tuner
from tests.helpers import make_textured_image

CLASSES = ("Polish", "polish", "tbd")


def write_table(path, scenes, column, format_group=str):
    rows = [f"path,label,{column}"]
    for index, scene in enumerate(scenes):
        make_textured_image(scene).save(Path(path).with_name(f"{scene}.png"))
        rows.append(f"{scene}.png,{CLASSES[index % 3]},{format_group(index)}")
    Path(path).write_text("\n".join(rows))
    return path


def fit_and_save(backbone, table, **options):
    data = ImageDataModule(table, val_fraction=0, task="classification", unlabelled="", **options)
    _, trainer = fit_fine_tuner(backbone, data, learning_rate=1e-4)
    trainer.save_checkpoint(table.with_suffix(".ckpt"))
    return table.with_suffix(".ckpt")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, tiny_models):
    """Its patients are 0 to 13, and "x14"."""
    path = tmp_path_factory.mktemp("run") / "first.csv"
    write_table(path, range(15), "patient_id", lambda index: "x14" if index == 14 else index)
    return fit_and_save(tiny_models[1], path)


@pytest.mark.parametrize(("column", "expected"), [("slide_id", 1), ("Subject No", 3)])
def test_numeric_group_ids_compare_within_one_unit(checkpoint, column, expected):
    groups = [1, 2, "x14", 50, 51, 52]
    table = write_table("second.csv", range(50, 56), column, groups.__getitem__)
    assert evaluate(checkpoint, table)["leaked"] == expected


def test_evaluate_keeps_model_classes_distinct(checkpoint):
    table = write_table("second.csv", range(50, 56), "slide_id")
    counts = {row["name"]: row["samples"] for row in evaluate(checkpoint, table)["classes"]}
    assert counts == dict.fromkeys(CLASSES, 2)


def test_evaluate_inherits_empty_group_column(tiny_models):
    table = write_table(Path("first.csv"), range(6), "patient_id")
    path = fit_and_save(tiny_models[1], table, group_column="")
    table = write_table("second.csv", range(50, 56), "patient_id")
    assert "group" not in evaluate(path, table)["data"]["columns"]
    assert "group" in evaluate(path, table, group_column="patient_id")["data"]["columns"]


def test_resume_resolves_ambiguous_labels(checkpoint):
    table = checkpoint.with_suffix(".csv")
    options = resolve_ambiguous_labels_for_resume(checkpoint, table, DataOptions())
    assert read_splits(table, options).train.classes == CLASSES
    assert resolve_ambiguous_labels_for_resume(checkpoint, "digits", DataOptions()) == DataOptions()


def test_resume_check_accepts_only_smaller_stored_head(checkpoint, tiny_models):
    check_checkpoint_resumes_model(checkpoint, FineTuner(tiny_models[1], 4, 32))
    with pytest.raises(ValueError, match=r"no `head\.weight` of shape \(2,"):
        check_checkpoint_resumes_model(checkpoint, FineTuner(tiny_models[1], 2, 32))
