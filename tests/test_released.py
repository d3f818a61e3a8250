"""Files of earlier formats still load and resume. The scripts in released/ wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from safetensors.torch import load_file

from sfda_lightning import ReachabilityCallback, SFDACallback, audit, triage
from sfda_lightning.backbones import load_backbone
from sfda_lightning.cli import main
from sfda_lightning.data import digits
from sfda_lightning.deploy import evaluate, export, predict
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.measures import SCORE_DEFINITION
from sfda_lightning.records import read_run_record, read_runs
from sfda_lightning.report.figures.several_runs import plot_run_comparison_panels
from sfda_lightning.report.figures.single_run import plot_all_run_panels
from sfda_lightning.report.page import write_html_report
from sfda_lightning.report.tables import build_runs_table
from tests.finetune.helpers import fit_fine_tuner

RELEASED = Path(__file__).parent / "released"
BACKBONE = "local-dir:backbone"
FLOAT32_CPU = {"accelerator": "cpu", "precision": "32-true"}


@pytest.fixture
def files_0_1_0():
    shutil.copytree(RELEASED / "0.1.0", ".", dirs_exist_ok=True)


@pytest.fixture
def files_5ec7dd7():
    shutil.copytree(RELEASED / "5ec7dd7", ".", dirs_exist_ok=True)
    shutil.copytree(RELEASED / "0.1.0/backbone", "backbone")


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_json_close(actual, stored, tolerance=1e-4):
    """Compare every entry of `stored`. A dict in `actual` can have additional keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_json_close(actual[key], value, tolerance)
    elif isinstance(stored, list):
        for actual_item, stored_item in zip(actual, stored, strict=True):
            assert_json_close(actual_item, stored_item, tolerance)
    elif isinstance(stored, float):
        assert actual == pytest.approx(stored, rel=tolerance, abs=tolerance)
    else:
        assert actual == stored


def resume_fit(checkpoint, epoch_count, *other_callbacks, **options):
    callback = SFDACallback(max_samples=40, **options)
    data = ImageDataModule("digits", max_train_samples=64)
    settings = {"enable_checkpointing": bool(other_callbacks)}
    _, trainer = fit_fine_tuner(
        BACKBONE, data, epoch_count, checkpoint, [callback, *other_callbacks], settings
    )
    return callback, trainer


@pytest.mark.parametrize("written_by", ["Python", "sfda fit"])
def test_0_1_0_checkpoint_logits(files_0_1_0, written_by):
    if written_by == "sfda fit":
        checkpoint = torch.load("fine_tuner.ckpt")
        checkpoint["hyper_parameters"]["_instantiator"] = "lightning.pytorch.cli.instantiate_module"
        torch.save(checkpoint, "fine_tuner.ckpt")
    expected = load_file("expected.safetensors")
    module = FineTuner.load_from_checkpoint("fine_tuner.ckpt").eval()
    torch.testing.assert_close(module(expected["images"]), expected["logits"])
    features = load_backbone("fine_tuner.ckpt")(expected["images"])
    torch.testing.assert_close(module.head(features), expected["logits"])
    result = evaluate("fine_tuner.ckpt", "digits")
    assert result["samples"] + result["leaked"] == len(digits().val)
    assert Path("out/model.safetensors") in export("fine_tuner.ckpt", "out").files


def test_0_1_0_resume(files_0_1_0):
    (stored_run,) = read_runs(["run"])
    checkpoint = torch.load("fine_tuner.ckpt")
    callbacks = [SFDACallback(max_samples=40), ReachabilityCallback(max_samples=16)]
    data = ImageDataModule("digits", max_train_samples=64)
    module, trainer = fit_fine_tuner(BACKBONE, data, 3, "fine_tuner.ckpt", callbacks)
    max_rates = [group["max_lr"] for group in checkpoint["optimizer_states"][0]["param_groups"]]
    assert [group["max_lr"] for group in trainer.optimizers[0].param_groups] == max_rates
    assert trainer.optimizers[0].state[module.head.weight]["step"] == trainer.global_step == 12
    assert module.classes == tuple("0123456789")
    for callback, record in zip(callbacks, stored_run.records, strict=True):
        assert callback.history[:-1] == record["history"]


def test_0_1_0_resume_starts_new_curve(files_0_1_0):
    stored = read_json("run/sfda.record.json")["history"]
    with pytest.warns(UserWarning, match='definition "heldout-1"'):
        resume_fit("fine_tuner.ckpt", 3)[1].save_checkpoint("mixed.ckpt")
    callback, _ = resume_fit("mixed.ckpt", 4)
    assert callback.history[:-2] == stored
    assert callback.definitions == ["heldout-1"] * len(stored) + [SCORE_DEFINITION] * 2
    assert callback.frozen_score is None
    assert not any({"gain", "mean_angle"} & point.keys() for point in callback.history[-2:])

    (run,) = read_runs([callback.record_path])
    assert run.frozen_score == stored[0]["score"]
    assert build_runs_table([run]).columns["definition"] == [f"heldout-1, then {SCORE_DEFINITION}"]
    figures = {panel.key: panel.figure for panel in plot_all_run_panels(run)}
    for name, points in {"heldout-1": stored, SCORE_DEFINITION: callback.history[-2:]}.items():
        line = figures[f"score_{name}"].axes[0].lines[0]
        assert list(line.get_ydata()) == [point["score"] for point in points]
    titles = [axes.get_title() for axes in figures["fisher_space"].axes]
    assert titles == ["frozen, as fitted", "fine-tuned, held out"]


@pytest.mark.parametrize("is_reset", [False, True])
def test_0_1_0_stale_monitors(files_0_1_0, is_reset):
    def make_monitors(directory):
        early_stopping = EarlyStopping("sfda/score", patience=1, mode="max")
        return early_stopping, ModelCheckpoint(directory, monitor="sfda/score", mode="max")

    early_stopping, checkpointing = make_monitors("best")
    old_score = torch.ones(())
    old_path = f"{checkpointing.dirpath}/old.ckpt"
    early_stopping.best_score = checkpointing.best_model_score = checkpointing.kth_value = old_score
    checkpointing.best_model_path = checkpointing.kth_best_model_path = old_path
    checkpointing.best_k_models = {old_path: old_score}
    Path("best").mkdir()
    shutil.copy("fine_tuner.ckpt", old_path)
    checkpoint = torch.load("fine_tuner.ckpt")
    checkpoint["callbacks"][checkpointing.state_key] = checkpointing.state_dict()
    # The warning advises deleting this entry, and passing a new `dirpath`.
    if not is_reset:
        checkpoint["callbacks"][early_stopping.state_key] = early_stopping.state_dict()
    torch.save(checkpoint, "monitored.ckpt")

    early_stopping, checkpointing = make_monitors("new" if is_reset else "best")
    stale_message = "EarlyStopping still holds .*, 1; .* ModelCheckpoint still holds .*`dirpath`"
    with pytest.warns(UserWarning, match="from here on.$" if is_reset else stale_message):
        callback, _ = resume_fit("monitored.ckpt", 3, early_stopping, checkpointing)
    expected_score = callback.history[-1]["score"] if is_reset else old_score
    assert early_stopping.best_score == checkpointing.best_model_score == expected_score
    assert (checkpointing.best_model_path != old_path) == is_reset
    assert Path(old_path).exists()


def test_0_1_0_resume_published_variant(files_0_1_0):
    checkpoint = torch.load("fine_tuner.ckpt")
    state = checkpoint["callbacks"]["SFDACallback[sfda]"]
    state["scored"]["variant"] = "released"
    torch.save(checkpoint, "released.ckpt")
    callback, _ = resume_fit("released.ckpt", 3, variant="released")
    assert set(callback.definitions) == {"released"}
    last = callback.history[-1]
    assert last["gain"] == last["score"] - state["history"][0]["score"]


def test_0_1_0_comparison_by_definition(files_0_1_0):
    callback, _ = resume_fit(None, 1)
    runs = read_runs(["run", callback.record_path])
    panels = {panel.key: panel for panel in plot_run_comparison_panels(runs)}
    for run in runs:
        (line,) = panels[f"all_score_{run.definitions[0]}"].figure.axes[0].lines
        assert run.frozen_score in line.get_xydata()[0]
    assert not any(key.startswith("prediction") for key in panels)
    assert len(panels["all_accuracy"].figure.axes[0].lines) == 2
    write_html_report(Path("page.html"), runs)
    assert "by heldout-1" in Path("page.html").read_text()


def test_0_1_0_ranking_keys(files_0_1_0):
    stored = read_json("ranking.json")
    ranking = triage("digits", [BACKBONE, "typo"], crop="model", max_samples=100)
    ranking.save_csv("new.csv")
    assert ranking.to_dict().keys() > stored.keys()
    changed = ("images_per_second", "score", "low", "high")  # the score has another definition
    row = stored["ranking"][0] | {key: getattr(ranking.best, key) for key in changed}
    assert {key: getattr(ranking.best, key) for key in row} == pytest.approx(row, abs=1e-4)
    assert Path("new.csv").read_text().startswith(Path("ranking.csv").read_text().splitlines()[0])
    assert (stored["version"], ranking.to_dict()["version"]) == (1, 2)
    write_html_report(Path("page.html"), ranking=stored)
    assert "0.213" in Path("page.html").read_text()


@pytest.mark.parametrize("release", ["0.1.0", "5ec7dd7"])
def test_report_records(release, capsys):
    directory = RELEASED / release / "run"
    assert main(["report", str(directory)]) == 0
    assert f"{read_runs([directory])[0].frozen_score:.3f}" in capsys.readouterr().out


def test_5ec7dd7_record_migration(files_5ec7dd7):
    stored = read_json("run/sfda.record.json")
    for point in stored["history"]:
        assert point.pop("fisher_accuracy") == point["probe_accuracy"]
    assert read_run_record(Path("run/sfda.record.json")) == stored
    reachability_path = Path("run/reachability.record.json")
    assert read_run_record(reachability_path) == read_json(reachability_path)


@pytest.mark.parametrize("version", [2, 3])
def test_callback_state_migration(files_5ec7dd7, version):
    state = torch.load("fine_tuner.ckpt")["callbacks"]["SFDACallback[sfda]"]
    current_keys = set(state)
    record = read_run_record(Path("run/sfda.record.json"))
    if version == 2:
        state["version"] = 2
        for key in ("movement", "expected", "diagnosis", "failures"):
            del state[key]
        for point in state["history"]:
            del point["probe_accuracy"]
    callback = SFDACallback()
    callback.load_state_dict(state)
    assert callback.history == record["history"]
    assert callback.state_dict().keys() == current_keys
    assert [finding.kind for finding in callback.diagnosis] == ["not_helping"] * (version == 3)


def test_5ec7dd7_checkpoint_logits(files_5ec7dd7):
    shutil.rmtree("backbone")  # the checkpoint is self-contained
    expected = load_file("expected.safetensors")
    module = FineTuner.load_from_checkpoint("fine_tuner.ckpt").eval()
    torch.testing.assert_close(module(expected["images"]), expected["logits"])
    features = load_backbone("fine_tuner.ckpt")(expected["images"])
    torch.testing.assert_close(module.head(features), expected["logits"])
    (prediction,) = predict("fine_tuner.ckpt", "image.png", accelerator="cpu").rows
    assert_json_close(prediction, read_json("prediction.json"), tolerance=1e-5)
    assert prediction["confidence"] == pytest.approx(
        expected["logits"][0].softmax(0).max().item(), abs=1e-5
    )


def test_5ec7dd7_resume(files_5ec7dd7):
    callbacks = [SFDACallback(max_samples=40), ReachabilityCallback(max_samples=16)]
    data = ImageDataModule("digits", max_train_samples=64)
    module, _ = fit_fine_tuner(BACKBONE, data, 4, "fine_tuner.ckpt", callbacks)
    expected_weights = load_file("resumed/weights.safetensors")
    assert module.state_dict().keys() == expected_weights.keys()
    for name, weight in module.state_dict().items():
        # A bias that the next BatchNorm cancels has a gradient of pure rounding error, which Adam
        # scales up to a full step. That depends on the CPU, and shifts the running means too.
        is_noisy = name.startswith("backbone") and name.endswith(("bias", "running_mean"))
        tolerance = 5e-3 if is_noisy else 2e-5
        torch.testing.assert_close(weight, expected_weights[name], rtol=1e-4, atol=tolerance)

    (stored_run,) = read_runs(["run"])
    (expected_run,) = read_runs(["resumed"])
    (run,) = read_runs([callbacks[0].record_path.parent])
    for index, key in enumerate(["gain", "distance"]):
        record = run.records[index]
        expected = expected_run.records[index]
        assert record.keys() - {"cost"} == expected.keys()
        assert record["history"][:-1] == stored_run.records[index]["history"]
        dropped_keys = expected["history"][-1].keys() - record["history"][-1].keys()
        assert dropped_keys <= {"temperature", "static_exponent"}  # outside the theory
        assert record["history"][-1][key] == pytest.approx(expected["history"][-1][key], abs=2e-3)
    for key in ("definitions", "expected"):
        assert run.records[0][key] == expected_run.records[0][key]
    assert run.about["data"] == expected_run.about["data"]
    assert callbacks[0].frozen_score == stored_run.frozen_score


def test_5ec7dd7_resume_adds_no_training_rows(files_5ec7dd7):
    callback, _ = resume_fit("fine_tuner.ckpt", 4, training_samples=30)
    expected = read_runs(["resumed"])[0].final_point["gain"]
    assert not callback.metric.training_features
    assert callback.history[-1]["gain"] == pytest.approx(expected, abs=2e-3)


def test_5ec7dd7_ranking(files_5ec7dd7):
    stored = read_json("ranking.json")
    write_html_report(Path("page.html"), ranking=stored)
    assert f"{stored['ranking'][0]['score']:.3f}" in Path("page.html").read_text()

    stored_header = Path("ranking.csv").read_text().splitlines()[0]
    ranking = triage("digits", [BACKBONE, "typo"], crop="model", max_samples=100, **FLOAT32_CPU)
    with pytest.raises(FileExistsError, match="no checksum"):  # it may have been edited
        ranking.save_csv("ranking.csv")
    ranking.save_csv("new.csv")
    assert Path("new.csv").read_text().startswith(stored_header)

    result = json.loads(ranking.to_json())
    assert result.keys() >= stored.keys()
    del stored["advice"], stored["notes"], stored["failed"][0]["error"]  # prose
    del stored["ranking"][0]["images_per_second"]
    stored["command"] = stored["command"].replace("--expected", "--crop model --expected")
    assert_json_close(result, stored, tolerance=2e-3)


def test_5ec7dd7_audit_json(files_5ec7dd7):
    stored = read_json("audit.json")
    result = json.loads(audit("digits", [BACKBONE], crop="model", **FLOAT32_CPU).to_json())
    for content in (stored, result):
        # Rounding can reorder the later entries, which are nearly tied.
        del content["suspect_labels"][3:], content["confused_classes"][1:]
    assert_json_close(result, stored)


def test_5ec7dd7_test_json(files_5ec7dd7, capsys):
    assert main(["test", "fine_tuner.ckpt", "digits", "--json", "--accelerator", "cpu"]) == 0
    assert_json_close(json.loads(capsys.readouterr().out), read_json("test.json"))


def test_5ec7dd7_export_metadata(files_5ec7dd7):
    stored = {path: read_json(path) for path in Path("exported").iterdir()}
    export("fine_tuner.ckpt", "exported")  # replaces the directory only if it reads its manifest
    stored[Path("exported/sfda.json")]["files"].append("read_image.py")
    for path, content in stored.items():
        assert_json_close(read_json(path), content)
