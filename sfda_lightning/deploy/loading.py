"""Load a fine-tuned model from its checkpoint."""

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sfda_lightning.backbones.checkpoint_file import read_checkpoint
from sfda_lightning.backbones.lora import merge_adapters_in_checkpoint
from sfda_lightning.data import Data, DataOptions
from sfda_lightning.data.reading import read_splits
from sfda_lightning.finetune import FineTuner
from sfda_lightning.records.fine_tuner import METADATA_KEY
from sfda_lightning.runtime.modes import use_evaluation_mode

FineTunerSource = str | os.PathLike | FineTuner


def load_fine_tuner(model: FineTunerSource) -> FineTuner:
    """Load a checkpoint without unpickling objects, or copy a live model, for evaluation."""
    if not isinstance(model, FineTuner):
        return _build_fine_tuner(_read_fine_tuner_checkpoint(Path(model).expanduser()))
    checkpoint = {"hyper_parameters": dict(model.hparams), "state_dict": model.state_dict()}
    model.on_save_checkpoint(checkpoint)
    if model.backbone.is_user_module:  # shared, since a copy's hooks may refer to the original
        checkpoint["hyper_parameters"]["backbone"] = model.backbone
    with use_evaluation_mode(model):  # restores the modes of a shared backbone
        return _build_fine_tuner(checkpoint)


def _build_fine_tuner(checkpoint: dict[str, Any]) -> FineTuner:
    if isinstance(checkpoint["hyper_parameters"]["backbone"], str):
        merge_adapters_in_checkpoint(checkpoint)
    parameters = inspect.signature(FineTuner).parameters
    # Export takes a frozen layer for one that the features do not use.
    arguments = checkpoint["hyper_parameters"] | {"train": "full"}
    module = FineTuner(**{name: value for name, value in arguments.items() if name in parameters})
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
    return module.eval()


def check_checkpoint_resumes_model(path: Path, module: FineTuner) -> None:
    """Raise unless ``path`` is an intact checkpoint of a run with the layers of ``module``."""
    checkpoint = _read_fine_tuner_checkpoint(path)
    advice = "To start a new run from its weights, pass it as --model instead of --ckpt_path."
    if "optimizer_states" not in checkpoint:
        raise ValueError(f"{path} has no optimizer state to resume from. {advice}")
    arguments = checkpoint["hyper_parameters"]
    if (mode := arguments.get("train", "full")) != module.hparams["train"]:
        raise ValueError(f"{path} is a run with `--train {mode}`. Repeat that option. {advice}")
    architecture = module.backbone.to_config()
    library = arguments.get("_architecture", architecture)["library"]
    if arguments["backbone"] == module.hparams["backbone"] and library != architecture["library"]:
        return  # `on_load_checkpoint` builds the stored architecture
    stored = checkpoint["state_dict"]
    for name, parameter in module.named_parameters():
        # `on_load_checkpoint` shrinks the head if the run had merged spellings of a class.
        is_resizable = name.startswith("head.") and len(stored.get(name, parameter)) < len(
            parameter
        )
        if not is_resizable and (name not in stored or stored[name].shape != parameter.shape):
            raise ValueError(
                f"{path} has no `{name}` of shape {tuple(parameter.shape)}. Repeat the model, "
                f"image size and classes of its run. {advice}"
            )


def resolve_ambiguous_labels_for_resume(
    path: Path, data: Data, options: DataOptions
) -> DataOptions:
    """Return ``options``, or if they cannot read ``data``, those that keep every label.

    That guesses nothing, since a resumed run is refused unless it has its checkpoint's classes.
    """
    try:
        read_splits(data, options)
    except ValueError:
        metadata = _read_fine_tuner_checkpoint(path).get(METADATA_KEY, {})
        if metadata.get("classes") and metadata["task"] != "regression":
            task = options.task or metadata["task"]
            return replace(options, task=task, unlabelled=options.unlabelled or "")
    return options


def get_class_or_target_names(module: FineTuner) -> tuple[str, ...]:
    """Return each output's name, or its index if the model has no names."""
    return module.classes or tuple(map(str, range(module.head.out_features)))


def _read_fine_tuner_checkpoint(path: Path) -> dict[str, Any]:
    if path.is_dir():
        candidates = sorted(path.rglob("*.ckpt"))
        example = f", such as {candidates[-1]}" if candidates else ""
        raise ValueError(f"{path} is a directory. Pass the .ckpt file from `sfda fit`{example}.")
    checkpoint = read_checkpoint(path)
    arguments = checkpoint.get("hyper_parameters", {})
    weights = checkpoint.get("state_dict", {})
    are_dicts = isinstance(arguments, dict) and isinstance(weights, dict)
    if not (are_dicts and "backbone" in arguments and "head.weight" in weights):
        raise ValueError(f"{path} is not a checkpoint of `sfda fit` or `FineTuner`.")
    return checkpoint
