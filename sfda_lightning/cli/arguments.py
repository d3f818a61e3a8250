"""The commands and their options. An omitted option takes the called function's default."""

import argparse
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, get_args

import sfda_lightning
from sfda_lightning.choices import AUDIT_MODEL, Crop, EnsembleRule, Precision, Task
from sfda_lightning.cli import fit_arguments
from sfda_lightning.measures import MEASURES
from sfda_lightning.version import __version__

_DURATION_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_SIZE_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parse_number_with_unit(units: Mapping[str, float], examples: str, text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in units or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be a positive value like {examples}, got {text!r}")
    return float(match[1]) * units[match[2]]


_parse_duration = partial(_parse_number_with_unit, _DURATION_UNITS, "90s, 10m or 1.5h")
_parse_size = partial(_parse_number_with_unit, _SIZE_UNITS, "500K, 6M or 1.2B")


def parse_arguments(arguments: list[str]) -> dict[str, Any]:
    """Return the command and its options. For ``fit``, these are LightningCLI's ``arguments``."""
    parser = _build_parser(arguments)
    options = vars(parser.parse_args(arguments))
    if options["command"] != "fit":
        return options
    if missing_names := fit_arguments.find_missing_arguments(options):
        message = f"the following arguments are required: {', '.join(missing_names)}"
        parser.exit(2, f"usage: {fit_arguments.USAGE}\nsfda fit: error: {message}\n")
    return {"command": "fit", "arguments": fit_arguments.build_lightning_cli_argv(options)}


def _build_parser(arguments: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sfda", description=sfda_lightning.__doc__)
    parser.add_argument("--version", action="version", version=f"sfda-lightning {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, **settings: Any) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            **settings,
        )

    demo = add_command("demo", "run `sfda compare` on built-in data")
    add = demo.add_argument
    add("--models", nargs="+", metavar="NAME", help="default: ResNet-18, MobileNetV3 and ConvNeXt")
    add("--epochs", type=_parse_positive_integer, help="default 3")
    add("--output", type=Path, metavar="DIRECTORY", help="default sfda-demo")

    summary = "fine-tune triage's best backbones, and choose a winner"
    compare = add_command("compare", summary, usage="sfda compare DATA [options]")
    _add_compare_options(compare)

    summary = "find leaks, copies and suspect labels"
    audit = add_command("audit", summary, usage="sfda audit DATA [options]")
    _add_audit_options(audit)

    summary = "rank backbones for your data"
    triage = add_command("triage", summary, usage="sfda triage DATA [options]")
    _add_triage_options(triage)

    score = add_command("score", "rank features that you already have")
    files_help = ".npz or .safetensors with `features`, `target` and perhaps `groups`"
    score.add_argument("files", nargs="+", metavar="FILE", help=files_help)
    _add_ranking_options(score)

    fit = add_command(
        "fit",
        "fine-tune a backbone, with the callbacks attached",
        usage=fit_arguments.USAGE,
        epilog=fit_arguments.EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add_fit_options(fit)
    fit_arguments.add_lightning_options(fit, arguments)

    test = add_command("test", "measure a fine-tuned model on labeled images")
    _add_checkpoint_argument(test)
    test.add_argument("data", metavar="DATA", help="its test split is used, if it has one")
    _add_data_options(test)
    test.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    _add_accelerator_option(test)

    predict = add_command("predict", "label images with a fine-tuned model")
    _add_checkpoint_argument(predict)
    predict.add_argument("paths", nargs="+", metavar="PATH", help="image files or directories")
    add = predict.add_argument
    add("--top-k", type=_parse_positive_integer, metavar="K", help="add the K likeliest classes")
    add("--probabilities", action="store_true", help="add the probability of every class")
    add = predict.add_mutually_exclusive_group().add_argument
    add("--csv", type=Path, metavar="FILE", help="write the table to this file")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    _add_accelerator_option(predict)

    export = add_command("export", "write a fine-tuned model for plain timm or transformers")
    _add_checkpoint_argument(export)
    add = export.add_argument
    add("directory", type=Path, metavar="DIRECTORY", help="new, or an earlier export")
    add("--onnx", action="store_true", help="also write model.onnx")

    report = add_command("report", "what happened in your runs, and what to do about it")
    add = report.add_argument
    add("run_paths", nargs="+", type=Path, metavar="RUN", help="a run's log directory, or a parent")
    add("-o", "--output", type=Path, metavar="FILE", help="default sfda-report.html")
    add("--thumbnails", action="store_true", help="put the hardest samples' images in the page")
    add("--wandb", metavar="PROJECT", help="also log the charts and the table to this W&B project")
    return parser


def _add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CKPT", help="written by `sfda fit`")


def _add_accelerator_option(parser: argparse.ArgumentParser) -> None:
    accelerators = ["auto", "cpu", "cuda", "mps"]
    parser.add_argument("--accelerator", choices=accelerators, help="default auto")


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--image-size",
        type=_parse_positive_integer,
        metavar="PIXELS",
        help="default: the model's own",
    )
    add(
        "--crop", choices=get_args(Crop), help="the model's own crop; default none: the whole frame"
    )


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the data", argument_default=argparse.SUPPRESS)
    add = group.add_argument
    add("--label", metavar="COLUMN", help="the label column, or several with commas between")
    add("--images", metavar="DIRECTORY", help="where a table's images are")
    add("--path-column", metavar="NAME", help="the column that names the files")
    add("--split-column", metavar="NAME", help="train, val or test; '' for none")
    add("--group-column", metavar="NAME", help="images to hold out together; '' for none")
    add("--unlabelled", metavar="VALUE", help="marks a row without a label, such as -1")


def _add_fit_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="class directories, a table, or `digits`")
    add(
        "--model",
        action=fit_arguments.ModelAction,
        metavar="NAME",
        help="the backbone: any name that `sfda triage` takes",
    )
    add(
        "--epochs",
        type=_parse_positive_integer,
        metavar="N",
        help="default: from the size of the data and the device",
    )
    _add_model_options(parser)
    add(
        "--batch-size",
        type=_parse_positive_integer,
        metavar="N",
        help="for each device; default 16",
    )
    add(
        "--expected",
        type=fit_arguments.parse_expected_accuracy,
        metavar="A[,LOW,HIGH]",
        help="triage's expected accuracy, for the report",
    )
    add(
        "--learning-rate",
        type=float,
        metavar="RATE",
        help="the backbone's peak rate; default: chosen from a trial step",
    )
    fit_arguments.add_recipe_options(parser)
    _add_data_options(parser)
    add("--task", choices=get_args(Task), help="default: guessed from the labels")
    add("--output", metavar="DIRECTORY", help="where lightning_logs/ goes; default .")
    add("--seed", type=int, metavar="N", help="default 0")
    _add_accelerator_option(parser)
    add(
        "--devices",
        type=_parse_positive_integer,
        metavar="N",
        help="default: every GPU, or one CPU process",
    )
    add("--help-all", action="store_true", help="list every option of LightningCLI, and exit")


def _add_compare_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_count = partial(add, type=_parse_positive_integer, metavar="N")
    add("data", metavar="DATA", help="class directories, a table of paths and labels, or `digits`")
    add("--models", nargs="+", action="extend", metavar="NAME", help="default: triage's shortlist")
    add("--max-params", type=_parse_size, metavar="N", help="leave out larger models, such as 6M")
    add_count("--top-k", help="fine-tune triage's best N; default: all of --models, or else 3")
    add_count("--seed-count", help="runs of each model; default 1")
    add_count("--epochs", dest="max_epochs", help="default: from the data's size and the device")
    _add_model_options(parser)
    _add_data_options(parser)
    add("--task", choices=get_args(Task), help="default: guessed from the labels")
    add("--output", type=Path, metavar="DIRECTORY", help="default sfda-compare")
    add("--wandb", metavar="PROJECT", help="log the fine-tunes to this W&B project, as one group")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    _add_accelerator_option(parser)
    add_count("--devices", help="fine-tunes to run at once; default 1")


def _add_triage_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="class directories, a table of paths and labels, or `digits`")
    add(
        "--models",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="timm names or wildcards, hf-hub:REPO, local-dir:DIRECTORY, ARCHITECTURE=CHECKPOINT "
        "or transformers names; default: a shortlist that suits --budget and --max-params",
    )
    _add_extraction_options(parser)
    add(
        "--max-samples",
        type=_parse_positive_integer,
        metavar="N",
        help="score a stratified sample of at most N; default 5000",
    )
    add("--seed", type=int, help="chooses the sample; default 0")
    add("--race", action="store_true", help="drop clear losers early, on growing samples")
    add(
        "--audition",
        action=argparse.BooleanOptionalAction,
        help="train copies of the leaders briefly; default: from 1,000 images on",
    )
    add("--budget", type=_parse_duration, metavar="TIME", help="time limit, such as 90s or 10m")
    add("--max-params", type=_parse_size, metavar="N", help="leave out larger models, such as 6M")
    add(
        "--config",
        type=Path,
        metavar="FILE",
        help="write the winner's config; with --audition, default sfda-winner.yaml",
    )
    add(
        "--ensemble",
        type=_parse_positive_integer,
        metavar="K",
        help="also choose K models to use together",
    )
    add("--ensemble-rule", choices=get_args(EnsembleRule), help="default top")
    add(
        "--devices",
        type=_parse_positive_integer,
        metavar="N",
        help="processes on each node; default 1",
    )
    add(
        "--num-nodes",
        type=_parse_positive_integer,
        metavar="N",
        help="under torchrun or SLURM; default 1",
    )
    _add_ranking_options(parser)


def _add_extraction_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_model_options(parser)
    _add_data_options(parser)
    add(
        "--cache-dir",
        dest="cache",
        type=Path,
        metavar="DIRECTORY",
        help="default $SFDA_CACHE_DIR, or your user cache",
    )
    add("--no-cache", dest="cache", action="store_false", help="neither read nor write the cache")
    _add_accelerator_option(parser)
    add(
        "--precision",
        choices=get_args(Precision),
        help="of the forward passes; default: half where the device is faster in it",
    )


def _add_audit_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="class directories or a table; every split is read")
    add("--models", nargs="+", metavar="NAME", help=f"to check labels by; default {AUDIT_MODEL}")
    _add_extraction_options(parser)
    add("--task", choices=get_args(Task), help="default: guessed from the labels")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    add("--csv", type=Path, metavar="FILE", help="also write a row for each file of each finding")
    add("--html", type=Path, metavar="FILE", help="also write a page with thumbnails")


def _add_ranking_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--measure", choices=list(MEASURES), help="default sfda")
    add("--task", choices=get_args(Task), help="default: guessed from the labels")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    add("--csv", type=Path, metavar="FILE", help="also write the table")
    add("--html", type=Path, metavar="FILE", help="also write a page with the table and a plot")
    add("--wandb", metavar="PROJECT", help="also log the table to this W&B project")
