import html
import json
import re
import shlex
from collections import Counter
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sfda_lightning import triage
from sfda_lightning.backbones import Backbone, load_backbone
from sfda_lightning.cli import main
from sfda_lightning.cli.arguments import parse_arguments
from sfda_lightning.functional import sfda
from sfda_lightning.records import read_runs
from tests.helpers import ROOT, make_blobs, read_wandb_run, run_python, write_class_directories


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["triage", "--help"],
        ["triage", "x", "--measure", "best"],
        ["scoer"],
        ["fit", "--help"],
        ["fit", "digits"],
        ["fit", "digits", "--modle", "resnet18"],
        ["fit", "--trainer.max_epochs", "1", "--help"],
    ],
)
def test_usage_skips_slow_imports(arguments):
    result = run_python("-X", "importtime", "-m", "sfda_lightning", *arguments, check=False)
    assert "usage: sfda" in result.stdout + result.stderr
    assert not re.search(r"\| +(torch|lightning)$", result.stderr, re.MULTILINE)
    assert len(result.stdout.splitlines()) < 60


def parse_fit_command(command):
    return parse_arguments(["fit", *shlex.split(command)])["arguments"]


RESET_EXPECTED = ["--sfda.expected_accuracy=null", "--sfda.expected_interval=null"]


@pytest.mark.parametrize("separator", [" ", "="])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("--config", "run.yaml"),
        ("--ckpt_path", "epoch=0-step=3.ckpt"),
        ("--seed_everything", "1"),
        ("--trainer", "trainer.yaml"),
        ("--model", "model.yaml"),
        ("--model", '{"batch_norm": "frozen"}'),
        ("--model.batch_norm", "frozen"),
        ("--data.path", "my data"),
        ("--data.group_column", ""),
        ("--data.unlabelled", "-1"),
        ("--trainer.callbacks+", "LearningRateMonitor"),
        ("--trainer.logger.init_args.name", "run"),
        ("--sfda.max_samples", "100"),
        ("--reachability.max_samples", "100"),
    ],
)
def test_fit_arguments_any_order(name, value, separator):
    options = ["digits", f"--model{separator}resnet18", f"{name}{separator}{shlex.quote(value)}"]
    expected = [f"{name}={value}", "--data.path=digits", "--model.backbone=resnet18"]
    for ordered_options in permutations(options):
        assert parse_fit_command(" ".join(ordered_options)) == expected + RESET_EXPECTED


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("-c a.yaml", ["--config=a.yaml"]),
        ("--data.path x -c a --data.path y", ["--data.path=x", "--config=a", "--data.path=y"]),
        ("--seed 2 --seed_everything 1", ["--seed_everything=1", "--seed_everything=2"]),
        ("--print_config digits", ["--print_config", "--data.path=digits", *RESET_EXPECTED]),
        ("--print_config=skip_default", ["--print_config=skip_default"]),
        ("--trainer.strategy.help", ["--trainer.strategy.help"]),
        ("--trainer.logger.help CSVLogger", ["--trainer.logger.help=CSVLogger"]),
        ("--help-all", ["--help"]),
        ("--model.backbone resnet18", ["--model.backbone=resnet18", *RESET_EXPECTED]),
        ("--sfda.expected_accuracy 1 --label y", ["--sfda.expected_accuracy=1", "--data.label=y"]),
        (
            "-c a --expected 0.7,0.6,0.8",
            ["--config=a", "--sfda.expected_accuracy=0.7", "--sfda.expected_interval=[0.6, 0.8]"],
        ),
    ],
)
def test_fit_arguments_translation(command, expected):
    assert parse_fit_command(command) == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: DATA, --model NAME"),
        ("digits", "required: --model NAME"),
        ("digits --modle resnet18", "--modle"),
        ("digits --model resnet18 --epoch 1", "--epoch"),
        ("digits --model resnet18 --trainr.max_epochs 1", "--trainr.max_epochs"),
        ("digits --model resnet18 --trainer.max_epocs 1", "max_epocs"),
        ("digits --model resnet18 --trainer.max_epochs", "expected one argument"),
        ("digits --model resnet18 --expected 0.7,0.8,0.9", "LOW <= A <= HIGH"),
        ("digits surplus --model resnet18", "surplus"),
    ],
)
def test_fit_invalid_arguments(command, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["fit", *shlex.split(command)])
    assert exit_info.value.code == 2
    assert message in capsys.readouterr().err


def test_triage_two_processes_json(image_directory, tiny_models):
    options = ["--image-size", 32, "--json", "--devices", 2, "--accelerator", "cpu", "--no-cache"]
    options += ["--precision", "32-true"]
    result = run_python(
        "-m",
        "sfda_lightning",
        "triage",
        image_directory,
        "--models",
        *tiny_models,
        "typo",
        *options,
    )
    printed = json.loads(result.stdout)
    single_process_ranking = triage(
        image_directory, tiny_models, image_size=32, precision="32-true"
    )
    assert printed["samples"] == 60
    assert printed["classes"] == 3
    assert printed["failed"][0]["model"] == "typo"
    for row, expected in zip(printed["ranking"], single_process_ranking, strict=True):
        assert row["model"] == expected.model
        expected_scores = [expected.score, expected.low, expected.high]
        assert [row["score"], row["low"], row["high"]] == pytest.approx(expected_scores, abs=1e-4)


def test_score_feature_files(capsys, tmp_path, monkeypatch):
    features, target = make_blobs([40] * 3, 8, separation=3)
    np.savez("named.npz", features=features.half(), target=np.array(list("abc"))[target])
    save_file({"features": features[:, :1].contiguous(), "target": target}, "narrow.safetensors")
    np.savez("pickled.npz", features=features, target=np.array([object()] * 120))
    files = ["narrow.safetensors", "named.npz", "pickled.npz", "absent.npz"]
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    options = ["--json", "--csv", "a.csv", "--html", "a.html", "--wandb", "project"]
    result = run_python("-m", "sfda_lightning", "score", *files, *options)
    printed = json.loads(result.stdout)
    assert [row["model"] for row in printed["ranking"]] == ["named.npz", "narrow.safetensors"]
    expected_score = sfda(features.half(), target).item()
    assert printed["ranking"][0]["score"] == pytest.approx(expected_score, abs=1e-6)
    assert "pickled" in printed["failed"][0]["error"]
    assert all("named.npz" in Path(name).read_text() for name in ("a.csv", "a.html"))
    assert read_wandb_run(tmp_path / "wandb" / "latest-run")[1]["sfda/advice"] == printed["advice"]
    assert main(["score", "absent.npz"]) == 1
    assert "no such file" in capsys.readouterr().out


def test_invalid_input_one_line_error(capsys):
    assert main(["triage", "nowhere"]) == main(["report", "."]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 2


def make_fit_options(data_path, model):
    return [
        f"--data.path={data_path}",
        f"--model.backbone={model}",
        "--model.image_size=32",
        "--trainer.max_epochs=1",
        "--trainer.accelerator=cpu",
    ]


def test_fit_resume_report_workflow(image_directory, tiny_models):
    config_path = str(ROOT / "configs/finetune.yaml")
    arguments = ["fit", "--config", config_path, *make_fit_options(image_directory, tiny_models[1])]
    assert main([*arguments, "--output", "elsewhere"]) == 0
    Path("elsewhere/lightning_logs").rename("lightning_logs")
    checkpoint = next(Path().rglob("*.ckpt"))
    assert main([*arguments, "--trainer.max_epochs=4", f"--ckpt_path={checkpoint}"]) == 0
    first, resumed = read_runs(["lightning_logs"])
    assert (first.epoch_count, resumed.epoch_count, resumed.frozen_score) == (
        1,
        4,
        first.frozen_score,
    )
    assert main(["report", "lightning_logs"]) == 0
    assert Path("sfda-report.html").read_text().count('<details class="run">') == 2
    state_dict = torch.load(checkpoint, weights_only=True)["state_dict"]
    saved_embedding = state_dict["backbone.module.pos_embed"]
    assert torch.equal(load_backbone(str(checkpoint)).module.pos_embed, saved_embedding)


@pytest.mark.usefixtures("wandb_teardown")
@pytest.mark.parametrize("config", ["wandb", "multi_gpu"])
def test_fit_example_configs(config, image_directory, tiny_models, capsys):
    config_path = ROOT / f"configs/{config}.yaml"
    arguments = ["--config", config_path, *make_fit_options(image_directory, tiny_models[0])]
    if config == "multi_gpu":  # DDP starts the command again, so it needs its own process
        printed = run_python(
            "-m", "sfda_lightning", "fit", *arguments, "--trainer.devices=2"
        ).stdout
    else:
        assert main(["fit", *map(str, arguments)]) == 0
        printed = capsys.readouterr().out
    assert printed.count("Validation accuracy") == 1
    (run,) = read_runs(["."])
    assert run.get_final_metric("score") > 0
    assert "12 rows" in run.sfda_records[0]["description"]
    assert (run.directory / "config.yaml").exists()


def test_demo_output_matches_records(tiny_models, capsys):
    assert main(["demo", "--models", tiny_models[0], "--epochs", "1"]) == 0
    printed = capsys.readouterr().out
    page = Path("sfda-demo/report.html").read_text()
    (run,) = read_runs(["sfda-demo"])
    assert re.search(rf"{run.about['model']} .* {run.frozen_score:.3f}", printed)
    assert html.escape(run.name) in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert Path(re.search(r"Next: sfda export (\S+)", printed)[1]).is_file()


def test_short_finetune_cost_and_config(tiny_models, capsys):
    write_class_directories(Path("my data"), samples_per_class=60)
    arguments = ["triage", "my data", "--models", *tiny_models]
    arguments += ["--image-size", "32", "--audition", "--json"]
    pass_counts = Counter()

    def count_passes(module, inputs, features):
        if isinstance(module, Backbone):
            pass_counts[module.name] += len(features) * (3 if features.requires_grad else 1)

    with torch.nn.modules.module.register_module_forward_hook(count_passes):
        assert main([*arguments, "--accelerator", "cpu"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert all(row["audition"] > 1 / 3 for row in printed["ranking"])
    full_finetune_passes = 6 * 3 * 180  # epochs × passes per training step × images
    relative_costs = [pass_counts[name] / full_finetune_passes for name in tiny_models]
    assert relative_costs == pytest.approx([printed["audition_cost"]] * 2, abs=0.02)
    trainer_options = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    assert main(["fit", "--config", printed["config"], *trainer_options]) == 0
    assert read_runs(["lightning_logs"])[0].name == printed["ranking"][0]["model"]
    Path("existing.yaml").write_text("user content")
    assert main([*arguments, "--config", "existing.yaml"]) == 1
    assert Path("existing.yaml").read_text() == "user content"


def test_expected_accuracy_reaches_report(tiny_models, capsys):
    options = {"image_size": 32, "audition": False}
    ranking = triage("digits", tiny_models[:1], max_samples=200, **options)
    config_ranking = triage(
        "digits", tiny_models[:1], max_samples=200, config="winner.yaml", **options
    )
    best = ranking.best
    expected = {
        "accuracy": best.expected_accuracy,
        "low": best.expected_low,
        "high": best.expected_high,
    }

    def fit_and_read_expected(command, output, *extra_options):
        arguments = [*shlex.split(command)[1:], "--epochs=1", "--output", output]
        arguments += ["--data.max_train_samples=40", "--data.val_fraction=0.03"]
        assert main([*arguments, *extra_options]) == 0
        return read_runs([output])[0].sfda_records[0]["expected"]

    assert fit_and_read_expected(ranking.command, "a") == pytest.approx(expected, abs=5e-4)
    assert fit_and_read_expected(config_ranking.command, "b") == pytest.approx(expected, abs=5e-4)
    assert fit_and_read_expected(config_ranking.command, "c", "--model", tiny_models[1]) is None
    assert main(["report", "a"]) == 0
    assert f"{round(best.expected_accuracy, 3):.1%}" in capsys.readouterr().out.split("Export:")[-1]
