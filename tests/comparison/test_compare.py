import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from sfda_lightning import compare
from sfda_lightning.backbones import ModelOptions
from sfda_lightning.cli import main
from sfda_lightning.comparison.job import SharedSettings
from sfda_lightning.comparison.planning import resolve_model_directory
from sfda_lightning.deploy import evaluate
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.records import read_runs
from sfda_lightning.report.verdicts.comparison import group_comparable_runs
from tests.helpers import make_tinted_image, read_wandb_run, write_class_directories

OPTIONS = {"max_epochs": 1, "image_size": 32, "accelerator": "cpu"}


@pytest.fixture
def data_directory():
    write_class_directories(Path("data/train"), samples_per_class=10)
    write_class_directories(Path("data/test"), samples_per_class=3, first_seed=100)
    return Path("data")


def raise_in_fine_tuner(backbone, error):
    def raise_error(module, inputs, outputs):
        if isinstance(module, FineTuner) and module.hparams["backbone"] == backbone:
            raise error

    return register_module_forward_hook(raise_error)


def list_finished_runs():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("validation.safetensors")}


def test_failure_interrupt_and_resume(data_directory, tiny_models, capsys):
    with raise_in_fine_tuner(tiny_models[1], RuntimeError("out of memory")):
        first = compare(data_directory, [*tiny_models, "resnet1800"], **OPTIONS)
    assert [failure.model for failure in first.failed] == ["resnet1800", tiny_models[1]]
    assert first.best.model == tiny_models[0]
    finished_runs = list_finished_runs()

    arguments = ["compare", "data", "--models", *tiny_models, "--epochs", "1", "--json"]
    arguments += ["--image-size", "32", "--accelerator", "cpu"]
    interrupt_handler = signal.getsignal(signal.SIGINT)
    with raise_in_fine_tuner(tiny_models[1], KeyboardInterrupt()):
        assert main(arguments) == 130
    assert signal.getsignal(signal.SIGINT) is interrupt_handler
    capsys.readouterr()
    assert main(arguments) == 0
    assert finished_runs.items() < list_finished_runs().items()
    assert not Path("wandb").exists()

    result = json.loads(capsys.readouterr().out)
    accuracies = [run["validation_accuracy"] for run in result["runs"]]
    assert result["best"]["validation_accuracy"] == max(accuracies)
    for run, accuracy in zip(result["runs"], accuracies, strict=True):
        assert evaluate(run["checkpoint_path"], "data/train")["accuracy"] == accuracy
    best_path = Path(result["best"]["checkpoint_path"])
    test_accuracy = evaluate(best_path, "data")["accuracy"]
    assert result["test"]["accuracy"] == test_accuracy
    for run in read_runs(["sfda-compare"]):
        record = run.sfda_records[0]
        expected = test_accuracy if run.directory == best_path.parent else None
        assert record.get("test", {}).get("test/accuracy") == expected
        assert min(record["cost"].values()) > 0

    other_split = SharedSettings(ImageDataModule("data", seed=1), ModelOptions(), 1, "cpu", None)
    with pytest.raises(ValueError, match="already trained on some of the validation images"):
        resolve_model_directory(str(best_path), other_split, Path())


def test_seeds_share_rows_and_wandb_group(data_directory, tiny_models, wandb_teardown):
    comparison = compare(
        data_directory, tiny_models, top_k=1, seed_count=2, wandb="project", **OPTIONS
    )
    first, second = comparison.runs
    assert first.model == second.model == comparison.ranking.best.model
    assert first.history != second.history
    assert first.frozen_score == pytest.approx(second.frozen_score, abs=1e-4)
    assert len(group_comparable_runs(read_runs(["sfda-compare"]))) == 1
    run_directories = list(Path("wandb").glob("offline-run-*"))
    histories = [read_wandb_run(directory)[0] for directory in run_directories]
    assert sum(any("sfda/score" in row for row in history) for history in histories) == 2
    assert len(run_directories) == 5  # with the charts of each run, and the table
    assert comparison.summary in comparison.report_path.read_text()
    for directory in run_directories:
        content = next(directory.glob("*.wandb")).read_bytes()
        assert comparison.wandb_group.encode() in content

    # The ties and the cheapest model follow from the p-values and the throughput.
    runs = [
        replace(first, model=model, cost={"images_per_second": throughput})
        for model, throughput in {"best": 1, "tied": 2, "worse": 3}.items()
    ]
    tie = replace(comparison, runs=runs, p_values={"tied": 0.3, "worse": 0.01})
    assert (tie.tied_models, tie.cheapest.model) == (["tied"], "tied")
    assert "tied with tied:" in tie.summary
    assert "beats every other" in replace(tie, p_values={"tied": 0.04, "worse": 0.01}).summary


def test_run_directory_depends_on_every_input(data_directory, tiny_models):
    shutil.copytree(tiny_models[0].removeprefix("local-dir:"), "model")

    def resolve_directory(image_size=32, max_epochs=1):
        data = ImageDataModule(data_directory)
        settings = SharedSettings(data, ModelOptions(image_size), max_epochs, "cpu", None)
        return resolve_model_directory("model", settings, Path())

    directories = [resolve_directory(), resolve_directory(64), resolve_directory(max_epochs=2)]
    make_tinted_image(0, seed=999).save("data/test/ant/100.png")
    assert resolve_directory() == directories[0]
    for split in ("train", "val"):
        make_tinted_image(0, len(directories) + 500).save(
            getattr(ImageDataModule(data_directory).splits, split).paths[0]
        )
        directories.append(resolve_directory())
    shutil.copytree(tiny_models[1].removeprefix("local-dir:"), "model", dirs_exist_ok=True)
    directories.append(resolve_directory())
    assert len(set(directories)) == len(directories)


def test_invalid_arguments(data_directory):
    with pytest.raises(ValueError, match="`seed_count` must be positive"):
        compare(data_directory, seed_count=0)
    with pytest.raises(TypeError, match="`models` must be"):
        compare(data_directory, [torch.nn.Flatten()])
    with pytest.raises(ValueError, match="no validation images"):
        compare(ImageDataModule(data_directory, val_fraction=0))
