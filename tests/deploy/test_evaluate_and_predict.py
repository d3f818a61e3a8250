import csv
import json
import shlex
import shutil
from fractions import Fraction
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.calibration import calibration_curve

from sfda_lightning.cli import main
from sfda_lightning.cli.test import format_evaluation_lines, format_evaluation_summary
from sfda_lightning.data import LabeledDataset
from sfda_lightning.deploy import evaluate, export, predict
from sfda_lightning.deploy.metrics import compute_detailed_metrics
from sfda_lightning.finetune import FineTuner, ImageDataModule
from tests.finetune.helpers import fit_fine_tuner, write_color_table
from tests.helpers import make_tinted_image, write_class_directories


def read_csv(path):
    with Path(path).open(newline="") as lines:
        return list(csv.DictReader(lines))


def compute_wilson_interval(p, n, z=1.959964):
    """Return (p + z²/2n ± z sqrt(p(1 − p)/n + z²/4n²)) / (1 + z²/n)."""
    center = p + z**2 / (2 * n)
    margin = z * (p * (1 - p) / n + z**2 / (4 * n**2)) ** 0.5
    return np.array([center - margin, center + margin]) / (1 + z**2 / n)


def compute_calibration_error(is_true, probabilities):
    frequencies, confidences = calibration_curve(is_true, probabilities, n_bins=15)
    counts = np.histogram(probabilities, 15, (0, 1))[0]
    return np.average(abs(frequencies - confidences), weights=counts[counts > 0])


def assert_class_metrics_match_sklearn(result, true_labels, predicted_labels, labels):
    """`labels` maps the name of each class to its value in scikit-learn."""
    score = partial(metrics.precision_recall_fscore_support, true_labels, predicted_labels)
    keys = ("precision", "recall", "f1")
    macro_scores = [result[f"macro_{key}"] for key in keys]
    assert macro_scores == pytest.approx(score(average="macro", zero_division=0)[:3])
    for row in result["classes"]:
        expected = np.ravel(score(labels=[labels[row["name"]]], zero_division=0))
        assert [row[key] for key in (*keys, "samples")] == pytest.approx(expected)


def test_evaluate_sklearn_agreement(checkpoint, split_directory, capsys):
    assert main(["predict", checkpoint, str(split_directory / "test"), "--csv", "out.csv"]) == 0
    assert main(["test", checkpoint, str(split_directory), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    rows = read_csv("out.csv")
    true_labels = [Path(row["path"]).parent.name for row in rows]
    predicted_labels = [row["label"] for row in rows]
    assert (result["split"], result["samples"]) == ("test", 45)
    assert list(rows[0]) == ["path", "label", "confidence"]
    accuracy = result["accuracy"]
    assert 0.6 < accuracy == pytest.approx(metrics.accuracy_score(true_labels, predicted_labels))
    balanced_accuracy = metrics.balanced_accuracy_score(true_labels, predicted_labels)
    assert result["balanced_accuracy"] == pytest.approx(balanced_accuracy)
    expected_interval = compute_wilson_interval(accuracy, n=45)
    assert [result["low"], result["high"]] == pytest.approx(expected_interval, abs=1e-5)
    assert (result["classes"][0]["name"], result["classes"][0]["taken_for"]) == ("cat", "ant")
    names = ["ant", "bee", "cat"]
    labels = {name: name for name in names}
    assert_class_metrics_match_sklearn(result, true_labels, predicted_labels, labels)
    counts = metrics.confusion_matrix(true_labels, predicted_labels).tolist()
    assert result["confusion_matrix"] == {"classes": names, "counts": counts}
    is_correct = np.array(true_labels) == predicted_labels
    error = compute_calibration_error(is_correct, [float(row["confidence"]) for row in rows])
    assert result["calibration_error"] == pytest.approx(error, abs=1e-5)
    assert result["ignored_classes"] == []


def test_summary_names_ignored_classes():
    # "extra" is predicted but has no samples, and "absent" is neither.
    names = ("common", "never", "seldom", "rare", "extra", "absent")
    targets = torch.tensor([0] * 70 + [1] * 5 + [2] * 20 + [3] * 5)
    predictions = torch.tensor([4] + [0] * 91 + [2] * 3 + [3] * 5)
    dataset = LabeledDataset([None] * 100, torch.arange(100), targets, names)
    outputs = {"predictions": predictions, "confidences": torch.ones(100)}
    result = compute_detailed_metrics(outputs, dataset)
    labels = {name: index for index, name in enumerate(names)}
    assert_class_metrics_match_sklearn(result, targets, predictions, labels)
    assert result["calibration_error"] == pytest.approx(1 - 0.77)
    figures = {"accuracy": 0.77, "low": 0.7, "high": 0.8, "samples": 100}
    result |= figures | {"task": "classification", "whole_split": figures}
    lines = format_evaluation_lines("Test", result | {"trained_on": 0, "leaked": 0})
    assert lines[1] == f"  Balanced accuracy: {(69 / 70 + 0 + 3 / 20 + 1) / 4:.1%}"
    assert lines[-1].endswith("almost never predicted: never, seldom")


@pytest.mark.parametrize("label_count", [1, 3])
def test_multilabel_sklearn_agreement(label_count):
    probabilities = torch.rand(200, label_count) * torch.tensor([1, 0.5, 0.8])[:label_count]
    targets = torch.bernoulli(probabilities.sqrt())
    names = tuple("abc"[:label_count])
    dataset = LabeledDataset([None] * 200, torch.arange(200), targets, names, task="multilabel")
    result = compute_detailed_metrics({"predictions": probabilities}, dataset)
    columns = list(zip(targets.T.numpy(), probabilities.T.numpy(), strict=True))
    counts = [metrics.confusion_matrix(true, column > 0.5).tolist() for true, column in columns]
    assert result["confusion_matrix"]["counts"] == counts
    error = np.mean([compute_calibration_error(*column) for column in columns])
    assert result["calibration_error"] == pytest.approx(error, abs=1e-5)
    assert result["ignored_classes"] == ["b"] * (label_count > 1)
    if label_count > 1:  # scikit-learn reads one column as two classes
        labels = {name: index for index, name in enumerate(names)}
        assert_class_metrics_match_sklearn(result, targets, probabilities > 0.5, labels)


def test_class_names_stay_text(tiny_models, capsys):
    names = ["007", "=1+1", "[bold]x", "class", "label"]
    write_class_directories(Path("data"), 6, names)
    fit_fine_tuner(tiny_models[1], "data")[1].save_checkpoint("run.ckpt")
    assert main(["test", "run.ckpt", "data"]) == 0
    matrix = capsys.readouterr().out.split("Confusion matrix")[1]
    assert all(f"{index}: {name} " in matrix for index, name in enumerate(names))
    command = ["predict", "run.ckpt", "data/007/000.png", "--top-k=9", "--probabilities"]
    assert main([*command, "--json"]) == main([*command, "--csv=out.csv"]) == 0
    (json_row,) = json.loads(capsys.readouterr().out)["rows"]
    (csv_row,) = read_csv("out.csv")
    assert list(csv_row) == list(json_row)
    assert list(csv_row)[-5:] == [f"probability_{name}" for name in names]
    label_keys = [f"top{rank}_label" for rank in range(1, 6)]
    assert sorted(json_row[key] for key in label_keys) == names
    assert {csv_row[key] for key in label_keys} == {"'=1+1", *names} - {"=1+1"}
    assert main(command) == 0
    assert "probability_[bold]x" in capsys.readouterr().out


def test_predict_trainer_agreement(checkpoint, split_directory, tiny_models):
    module, trainer = fit_fine_tuner(tiny_models[1], split_directory, 3)
    expected = torch.cat(trainer.predict(module, ImageDataModule(split_directory)))
    expected_labels = [module.classes[index] for index in expected.argmax(1)]
    for model in (checkpoint, module):
        rows = predict(model, split_directory / "test", top_k=2, probabilities=True).rows
        assert [row["label"] for row in rows] == expected_labels
        confidences = [row["confidence"] for row in rows]
        assert confidences == pytest.approx(expected.amax(1).tolist(), abs=1e-5)
        for row, probabilities in zip(rows, expected, strict=True):
            actual = [row[f"probability_{name}"] for name in module.classes]
            assert actual == pytest.approx(probabilities.tolist(), abs=1e-5)
            top_columns = [(row[f"top{n}_probability"], row[f"top{n}_label"]) for n in (1, 2)]
            assert top_columns == sorted(zip(actual, module.classes, strict=True))[:0:-1]
    assert module.training
    with pytest.raises(ValueError, match="`top_k` must be a non-negative integer, got -1"):
        predict(module, split_directory, top_k=-1)


def test_evaluate_matches_classes_by_name(checkpoint, split_directory):
    for name in ("bee", "cat"):
        shutil.copytree(split_directory / "test" / name, f"subset/test/{name}")
    get_fields = itemgetter("name", "samples", "accuracy", "taken_for")
    all_classes = evaluate(checkpoint, split_directory)["classes"]
    expected = [get_fields(row) for row in all_classes if row["name"] != "ant"]
    assert list(map(get_fields, evaluate(checkpoint, "subset")["classes"])) == expected
    Path("subset/test/cat").rename("subset/test/dog")
    with pytest.raises(ValueError, match="dog"):
        evaluate(checkpoint, "subset")


def test_evaluate_excludes_training_samples(checkpoint, split_directory, tiny_models):
    for model in (checkpoint, fit_fine_tuner(tiny_models[1], split_directory)[0]):
        result = evaluate(model, split_directory / "train")
        assert (result["samples"], result["trained_on"]) == (6, 30)
    with pytest.raises(ValueError, match="trained on every one"):
        evaluate(checkpoint, ImageDataModule(split_directory).splits.train)


def test_grouped_errors_widen_interval(checkpoint, split_directory):
    lines = ["path,label,patient_id"]
    for index, row in enumerate(predict(checkpoint, split_directory / "test").rows):
        label = Path(row["path"]).parent.name
        patient_id = index if row["label"] == label else "hard"
        lines.append(f"{row['path']},{label},{patient_id}")
    Path("grouped.csv").write_text("\n".join(lines))
    assert evaluate(checkpoint, "grouped.csv")["low"] < evaluate(checkpoint, split_directory)["low"]


@pytest.mark.parametrize("label", ["redness", "tags"])
def test_regression_and_multilabel_commands(tiny_models, label, capsys):
    table = str(write_color_table("data"))
    options = ["--label", label, "--image-size=32", "--epochs=2", "--accelerator=cpu"]
    assert main(["fit", table, "--model", tiny_models[1], *options]) == 0
    assert ("R²" if label == "redness" else "mean average precision") in capsys.readouterr().out
    checkpoint = next(Path().rglob("*.ckpt"))
    val_set = ImageDataModule(table, label=label).splits.val
    assert main(["test", str(checkpoint), table]) == 0
    result = evaluate(checkpoint, table)
    rows = predict(checkpoint, val_set.paths).rows
    if label == "redness":
        score = result["r2"]
        expected = metrics.r2_score(val_set.targets, [row["predicted_redness"] for row in rows])
        with pytest.raises(ValueError, match="regression model has no classes"):
            predict(checkpoint, val_set.paths, probabilities=True)
    else:
        score = result["mean_average_precision"]
        module = FineTuner.load_from_checkpoint(checkpoint).eval()
        inputs = [module.preprocessing(val_set[index][0]) for index in range(len(val_set))]
        logits = module(torch.stack(inputs)).detach()
        expected = metrics.average_precision_score(val_set.targets, logits)
        expected_labels = ["|".join(np.array(val_set.classes)[row > 0]) for row in logits.numpy()]
        assert [row["label"] for row in rows] == expected_labels
        (row,) = predict(checkpoint, val_set.paths[0], top_k=1, probabilities=True).rows
        probabilities = [row[f"probability_{name}"] for name in val_set.classes]
        assert probabilities == pytest.approx(logits[0].sigmoid().tolist(), abs=1e-4)
        assert row[f"probability_{row['top1_label']}"] == row["top1_probability"]
        assert row["top1_probability"] == max(probabilities)
    assert result["low"] <= score == pytest.approx(expected, abs=1e-4)
    assert score <= result["high"] + 1e-6


def test_predict_without_paths(checkpoint):
    result = predict(checkpoint, [])
    assert (result.rows, result.skipped) == ([], {})


def test_predict_skips_unreadable_file(checkpoint, capsys):
    write_class_directories(Path("=new"), 2, ["[bold]"])
    Path("=new/broken.png").write_text("no image")
    assert main(["predict", checkpoint, "=new"]) == 0
    captured = capsys.readouterr()
    assert captured.out.count("=new/[bold]/") == 2
    assert "broken.png: not an image" in captured.err
    assert main(["predict", checkpoint, "=new", "--csv", "out.csv"]) == 0
    assert read_csv("out.csv")[0]["path"] == "'=new/[bold]/000.png"


def test_predict_overwrites_only_predictions(checkpoint, image_directory):
    Path("labels.csv").write_text("path,label\na.png,ant\n")
    command = ["predict", checkpoint, str(image_directory / "ant/000.png"), "--csv"]
    assert [main([*command, name]) for name in ("labels.csv", "new.csv", "new.csv")] == [1, 0, 0]
    assert Path("labels.csv").read_text() == "path,label\na.png,ant\n"


def test_predict_invalid_input(checkpoint, image_directory):
    torch.save({"state_dict": {}}, "other.ckpt")
    torch.save({"hyper_parameters": Path()}, "path.ckpt")
    torch.save({"hyper_parameters": Fraction(1, 2)}, "objects.ckpt")
    Path("empty").mkdir()
    for model, path, message in [
        ("other.ckpt", image_directory, "not a checkpoint of"),
        ("path.ckpt", image_directory, "not a checkpoint of"),
        ("objects.ckpt", image_directory, "could run code"),
        (Path(checkpoint).parent, image_directory, "such as .*run.ckpt"),
        (checkpoint, "absent", "does not exist"),
        (checkpoint, "empty", "contains no images"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            predict(model, path)


def test_suggested_commands_run(split_directory, tiny_models, capsys):
    def run_command(arguments):
        """Return the arguments of each command that the output suggests."""
        assert main(arguments) == 0
        lines = capsys.readouterr().out.splitlines()
        return [shlex.split(line.partition(": sfda ")[2]) for line in lines if ": sfda " in line]

    shutil.copytree(split_directory, "my data")
    triage_command = ["triage", "my data", "--models", tiny_models[1], "--image-size", "32"]
    (fit_command,) = run_command(triage_command)
    suggested = run_command([*fit_command, "--epochs", "1", "--accelerator", "cpu"])
    assert [command[0] for command in suggested] == ["test", "predict", "export", "report"]
    for command in suggested[:3]:
        run_command(command)
    assert len(read_csv("predictions.csv")) == 45
    config = json.loads(Path(suggested[2][2], "config.json").read_text())
    assert config["pretrained_cfg"]["input_size"] == [3, 32, 32]


def test_data_options_and_bit_depth_propagate(tiny_models, capsys):
    Path("scans").mkdir()
    Path("tables").mkdir()
    lines = ["name,label,role,patient"]
    for index in range(36):
        image = make_tinted_image(0, index, (120, 30)).convert("L")
        gain = 16 if index % 2 else 2
        Image.fromarray(np.asarray(image, np.uint16) * gain).save(f"scans/s{index}.png")
        label = index % 2 if index > 1 else -1
        split = "train" if index < 28 else "test"
        lines.append(f"s{index},{label},{split},p")
    Path("tables/t.csv").write_text("\n".join(lines))
    options = ["--images", "scans", "--path-column", "name", "--split-column", "role"]
    options += ["--group-column", "", "--unlabelled", "-1"]
    command = ["triage", "tables/t.csv", "--models", tiny_models[1], "--image-size=32", *options]
    assert main([*command, "--json", "--config", "winner.yaml"]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["data"]["splits"] == {"train": 26, "test": 8}
    assert "Classes (2): 0, 1\nColumns: path = name; label = label; split = role" in captured.err
    assert main(command) == 0
    suggested_command = capsys.readouterr().out.split("Next: ")[1]
    for fit_command in ("sfda fit --config winner.yaml", suggested_command):
        assert main([*shlex.split(fit_command)[1:], "--epochs=1", "--accelerator=cpu"]) == 0
    test_command = shlex.split(capsys.readouterr().out.split("detail: sfda ")[-1].splitlines()[0])
    assert main([*test_command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 8

    # A dark, elongated image has one confidence: alone, in its directory, and after export.
    checkpoint = test_command[1]
    expected = predict(checkpoint, "scans").rows[0]["confidence"]
    single_file = predict(checkpoint, "scans/s0.png").rows[0]["confidence"]
    namespace = {"PATH": "scans/s0.png"}
    exec(export(checkpoint, "out").usage, namespace)
    exported = namespace["outputs"].softmax(0).max().item()
    assert [single_file, exported] == pytest.approx([expected] * 2, abs=1e-4)


def test_headline_single_leak():
    result = {"task": "classification", "accuracy": 0.5, "low": 0.4, "high": 0.6, "samples": 99}
    text = format_evaluation_summary(result | {"trained_on": 0, "leaked": 1})
    assert text.endswith("on 99 images; left out for leaking from the training images: 1")
