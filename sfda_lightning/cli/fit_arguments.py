"""Translate the short options of ``sfda fit`` for LightningCLI, and forward its options to it."""

import re
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from functools import partial
from typing import Any, get_args

from sfda_lightning.choices import Augment, ClassWeight, OptimizerName, TrainMode

USAGE = "sfda fit DATA --model NAME [options]"
EPILOG = """\
LightningCLI's options work too. The ones above win over them.
  --config FILE         read options from YAML; each run saves its own config.yaml
  --ckpt_path FILE      resume from a checkpoint
  --print_config        print every option and its value as YAML, and exit
  --model.NAME VALUE    an argument of FineTuner, as in --model.batch_norm frozen
  --data.NAME VALUE     of ImageDataModule, as in --data.val_fraction 0.1
  --trainer.NAME VALUE  of Lightning's Trainer, as in --trainer.precision 32
  --sfda.NAME VALUE     of SFDACallback; --reachability.NAME for ReachabilityCallback
"""

_LIGHTNING_NAMES = {
    "data": "data.path",
    "model": "model.backbone",
    "epochs": "trainer.max_epochs",
    "image_size": "model.image_size",
    "crop": "model.crop",
    "batch_size": "data.batch_size",
    "learning_rate": "model.learning_rate",
    "augment": "model.augment",
    "label_smoothing": "model.label_smoothing",
    "class_weight": "model.class_weight",
    "train": "model.train",
    "optimizer": "model.optimizer",
    "early_stopping": "early_stopping",
    "refit": "refit",
    "label": "data.label",
    "task": "data.task",
    "images": "data.images",
    "path_column": "data.path_column",
    "split_column": "data.split_column",
    "group_column": "data.group_column",
    "unlabelled": "data.unlabelled",
    "output": "trainer.default_root_dir",
    "seed": "seed_everything",
    "accelerator": "trainer.accelerator",
    "devices": "trainer.devices",
}
# A config's expected accuracy is no longer valid when one of these options is given.
_ACCURACY_DEPENDENCIES = {"data", "model", "image_size", "crop", "label"}
_NESTED_OPTION = re.compile(r"--(model|data|trainer|sfda|reachability)\.[^=\s]+")


class _ForwardAction(Action):
    """Collect an option for LightningCLI. The order is kept, as later options take priority."""

    def __call__(self, parser: Any, namespace: Namespace, value: Any, option: Any = None) -> None:
        name = self.option_strings[-1]
        argument = f"{name}={value}" if isinstance(value, str) else name
        namespace.forwarded_arguments.append(argument)


class ModelAction(_ForwardAction):
    """Store ``--model NAME``, or forward the option if its value is a config file or a dict."""

    def __call__(self, parser: Any, namespace: Namespace, value: Any, option: Any = None) -> None:
        if value.startswith("{") or value.endswith((".json", ".yaml", ".yml")):
            super().__call__(parser, namespace, value)
        else:
            namespace.model = value


def add_recipe_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--augment", choices=get_args(Augment), help="default auto: what preserves the labels")
    add("--label-smoothing", type=float, metavar="SHARE", help="default 0.1 for classes")
    add("--class-weight", choices=get_args(ClassWeight), help="for rare classes; default auto")
    add("--train", choices=get_args(TrainMode), help="which weights; default full")
    add("--optimizer", choices=get_args(OptimizerName), help="sgd has a constant rate")
    add("--early-stopping", action="store_true", help="stop once validation no longer improves")
    add("--refit", action="store_true", help="then train again, on the validation images too")


def add_lightning_options(parser: ArgumentParser, arguments: list[str]) -> None:
    """Declare LightningCLI's options, so that argparse does not mistake their values for DATA.

    Listing the nested ones (``--trainer.NAME``) would import Lightning, so only those that occur
    in ``arguments`` are declared. LightningCLI validates their names and values.
    """
    parser.set_defaults(forwarded_arguments=[])
    add_option = partial(parser.add_argument, action=_ForwardAction, help=SUPPRESS)
    add_option("-c", "--config")
    for name in ("ckpt_path", "seed_everything", "data", "trainer", "sfda", "reachability"):
        add_option(f"--{name}")
    nested_names = {match[0] for match in map(_NESTED_OPTION.match, arguments) if match}
    for name in nested_names:
        add_option(name, nargs="?" if name.endswith(".help") else None)
    # `--print_config` takes a value only after "=". With nargs="?" it would consume DATA.
    for flag in set(arguments):
        if flag.partition("=")[0] == "--print_config":
            add_option(flag, nargs=0)


def parse_expected_accuracy(text: str) -> list[float]:
    """Parse ``--expected`` into ``[accuracy]`` or ``[accuracy, low, high]``."""
    with suppress(ValueError):
        accuracy, *interval = map(float, text.split(","))
        low, high = interval or (0, 1)
        if 0 <= low <= accuracy <= high <= 1:
            return [accuracy, *interval]
    raise ArgumentTypeError(
        "must be A or A,LOW,HIGH with 0 <= LOW <= A <= HIGH <= 1, "
        f"such as 0.76 or 0.76,0.70,0.82, got {text!r}"
    )


def find_missing_arguments(options: dict[str, Any]) -> list[str]:
    """Return the required arguments that are absent, unless a forwarded option may supply them."""
    if options["forwarded_arguments"] or "help_all" in options:
        return []
    required = {"data": "DATA", "model": "--model NAME"}
    return [usage for name, usage in required.items() if name not in options]


def build_lightning_cli_argv(options: dict[str, Any]) -> list[str]:
    """Return the forwarded arguments, then the translated short options, which override them."""
    if "help_all" in options:
        return ["--help"]
    overrides = {path: options[key] for key, path in _LIGHTNING_NAMES.items() if key in options}
    if "expected" in options or _is_expected_accuracy_stale(options):
        accuracy, *interval = options.get("expected", ["null"])
        overrides["sfda.expected_accuracy"] = accuracy
        overrides["sfda.expected_interval"] = interval or "null"
    override_arguments = [f"--{name}={value}" for name, value in overrides.items()]
    return [*options["forwarded_arguments"], *override_arguments]


def _is_expected_accuracy_stale(options: dict[str, Any]) -> bool:
    """Whether a config's expected accuracy would refer to another model or dataset."""
    forwarded_names = {argument.partition("=")[0] for argument in options["forwarded_arguments"]}
    if "--sfda.expected_accuracy" in forwarded_names:
        return False
    return "--model.backbone" in forwarded_names or not _ACCURACY_DEPENDENCIES.isdisjoint(options)
