"""Resolve a model name to the library that loads it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
import torch

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.backbones.checkpoint_file import read_checkpoint
from sfda_lightning.backbones.determinism import RandomFeaturesError, smoke_test_backbone
from sfda_lightning.backbones.hub import download_model_config, explain_download_error
from sfda_lightning.backbones.lora import merge_adapters_in_checkpoint
from sfda_lightning.backbones.options import ModelOptions
from sfda_lightning.backbones.provenance_files import read_provenance
from sfda_lightning.backbones.vision.backbone import VisionBackbone
from sfda_lightning.backbones.vision.catalog import select_catalog_models_within_budget
from sfda_lightning.backbones.vision.timm_backbone import (
    TimmBackbone,
    build_timm_from_config,
    create_timm_model,
    load_timm_backbone,
)
from sfda_lightning.backbones.vision.timm_checkpoints import (
    get_hyperparameters,
    load_timm_checkpoint,
)
from sfda_lightning.backbones.vision.transformers_backbone import (
    build_transformers_from_config,
    load_transformers_backbone,
)
from sfda_lightning.choices import Crop
from sfda_lightning.records.fine_tuner import is_fine_tuner_checkpoint, migrate_architecture_config

_CHECKPOINT_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors", ".tar")


def expand_names(names: Iterable[str]) -> list[str]:
    """Expand wildcards to timm model names, add default weight tags, and remove duplicates."""
    expanded: list[str] = []
    for name in names:
        has_wildcard = any(character in name for character in "*?[")
        is_path_or_repository = any(character in name for character in "/=:")
        if has_wildcard and not is_path_or_repository:
            expanded += timm.list_models(name, pretrained=True) or [name]
        elif "." not in name and timm.is_model(name) and timm.is_model_pretrained(name):
            tag = getattr(timm.get_pretrained_cfg(name), "tag", None)
            expanded.append(f"{name}.{tag}" if tag else name)
        else:
            expanded.append(name)
    return list(dict.fromkeys(expanded))


def is_hub_model(name: str) -> bool:
    """Whether ``name`` refers to weights on a hub, rather than a local file or directory."""
    if "=" in name:
        return False
    is_local = name.startswith("local-dir:") or Path(name).expanduser().exists()
    return not is_local or timm.is_model(name)


def select_default_models(
    modality_name: str,
    sample_count: int,
    options: ModelOptions,
    has_accelerator: bool,
    budget: float | None,
    max_params: float | None,
) -> list[str]:
    """Return the names of the models to rank when ``models`` is not given."""
    if modality_name != "image":
        raise ValueError(f"There are no default models for {modality_name} data. Pass `models`.")
    return select_catalog_models_within_budget(
        sample_count, options.image_size, has_accelerator, budget, max_params
    )


def count_parameters(name: str, options: ModelOptions) -> int:
    """Count a timm model's parameters without downloading it. Any other model is loaded."""
    if "=" not in name and timm.is_model(name):
        with torch.device("meta"):
            module, image_size = create_timm_model(name, options.image_size, pretrained=False)
            return TimmBackbone(module, image_size).parameter_count
    return load_backbone(name, **vars(options)).parameter_count


def load_backbone(name: str, image_size: int | None = None, crop: Crop | None = None) -> Backbone:
    """Load a pretrained model in evaluation mode. It never falls back to random weights.

    The model is run on one image. An error is raised if it does not support ``image_size``, or
    if its features are nondeterministic.

    Args:
        name: A timm name, ``hf-hub:OWNER/REPO``, ``local-dir:DIRECTORY``, ``ARCHITECTURE=FILE``
            for a checkpoint, or a transformers model's name or directory.
        image_size: The input's side in pixels, rounded to a multiple of the patch size. By
            default, the size that the model was trained at.
        crop: ``"none"`` resizes the whole frame, and ``"model"`` uses the model's own crop. By
            default ``"none"``, but a ``FineTuner`` checkpoint keeps what it was trained with.

    Returns:
        The model with its preprocessing.

    Example:
        >>> torch.save(timm.create_model("test_resnet").state_dict(), "weights.pt")
        >>> load_backbone("test_resnet=weights.pt", image_size=64).preprocessing.size
        (64, 64)
    """
    backbone = load_backbone_allowing_unsupported(name, ModelOptions(image_size, crop))
    if backbone.unsupported_reason is not None:
        raise ValueError(backbone.unsupported_reason)
    return backbone


def load_backbone_allowing_unsupported(name: str, options: ModelOptions) -> Backbone:
    """Like ``load_backbone``, but the caller must check the backbone's ``unsupported_reason``."""
    image_size = options.image_size
    try:
        backbone = _load_backbone_by_name_or_path(name, image_size)
        _check_forward_pass(backbone, name)
    except Exception as error:
        if reason := explain_download_error(error):
            raise OSError(f"Could not download {name}: {reason}") from error
        if image_size is None or isinstance(error, OSError | ImportError | RandomFeaturesError):
            raise
        # Libraries raise many exception types for an unsupported size, so try the default size:
        # if that loads, `image_size` is the cause.
        height, width = load_backbone(name).preprocessing.to_config()["size"]
        raise ValueError(
            f"{name} does not support `image_size={image_size}`. Omit `image_size` "
            f"(`--image-size`) to use its default of {height} × {width} pixels. "
            f"({_summarize_error(error.__cause__ or error)})"
        ) from error
    crop = options.crop or ("model" if backbone.is_fine_tuned else "none")
    if isinstance(backbone, VisionBackbone) and crop == "none":
        backbone.remove_crop()
    backbone.name = name
    backbone.provenance = read_provenance(name)
    return backbone.eval()


def _check_forward_pass(backbone: Backbone, name: str) -> None:
    try:
        smoke_test_backbone(backbone)
    except RandomFeaturesError:
        raise
    except Exception as error:
        raise ValueError(
            f"{name} failed with an image as its only input ({_summarize_error(error)}). To rank "
            "it, pass its image encoder to `triage` as `(module, transform)`."
        ) from error


def _summarize_error(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def build_backbone(config: dict[str, Any], options: ModelOptions | None = None) -> Backbone:
    """Build a model from the output of ``Backbone.to_config``, offline and with random weights."""
    if config["library"] == "user":
        raise ValueError(
            f"The checkpoint has the weights of your own module, {config['name']}, but not its "
            "code. In Python, call `model = FineTuner.load_from_checkpoint(FILE, backbone=module)` "
            "with the `backbone` that it was trained with. Then pass `model` to `evaluate`, "
            "`predict` or `export`, or `model.backbone` to `triage` or `FineTuner`."
        )
    build = (
        build_timm_from_config if config["library"] == "timm" else build_transformers_from_config
    )
    with torch.random.fork_rng(devices=[]):
        backbone = build(migrate_architecture_config(config)).eval()
    backbone.is_fine_tuned = True
    apply_image_size_option(backbone, options or ModelOptions())
    return backbone


def apply_image_size_option(backbone: Backbone, options: ModelOptions) -> None:
    if isinstance(backbone, VisionBackbone) and options.image_size is not None:
        backbone.set_input_image_size(options.image_size)


def _load_backbone_from_checkpoint(
    path: Path, architecture: str | None, image_size: int | None
) -> Backbone:
    checkpoint = read_checkpoint(path)
    merge_adapters_in_checkpoint(checkpoint)
    config = get_hyperparameters(checkpoint).get("_architecture")  # saved by `FineTuner`
    if config is None or architecture is not None:
        backbone = load_timm_checkpoint(path, checkpoint, architecture, image_size)
        backbone.is_fine_tuned = is_fine_tuner_checkpoint(get_hyperparameters(checkpoint))
        return backbone
    backbone = build_backbone(config)
    weights = checkpoint["state_dict"]
    backbone.load_state_dict({key: weights[f"backbone.{key}"] for key in backbone.state_dict()})
    backbone.disable_pretrained_classifier()
    apply_image_size_option(backbone, ModelOptions(image_size))
    return backbone


def _load_backbone_by_name_or_path(name: str, image_size: int | None) -> Backbone:
    scheme, _, location = name.partition(":")
    path = Path(location if scheme == "local-dir" else name).expanduser()
    architecture, separator, filename = name.partition("=")
    if separator and timm.is_model(architecture):
        return _load_backbone_from_checkpoint(Path(filename).expanduser(), architecture, image_size)
    if scheme in ("hf-hub", "hf_hub") or timm.is_model(name):
        return load_timm_backbone(name, image_size)
    if scheme == "local-dir" or path.is_dir():
        config_path = path / "config.json"
        if not config_path.is_file():
            raise FileNotFoundError(f"{path} is not a model directory: it has no config.json.")
        if "architecture" in json.loads(config_path.read_bytes()):
            return load_timm_backbone(f"local-dir:{path}", image_size)
        return load_transformers_backbone(str(path), image_size)
    if path.suffix in _CHECKPOINT_SUFFIXES or path.is_file():
        return _load_backbone_from_checkpoint(path, None, image_size)
    if "/" not in name:
        return load_timm_backbone(name, image_size)
    config = download_model_config(name)
    if "architecture" in config and "model_type" not in config:
        return load_timm_backbone(f"hf-hub:{name}", image_size)
    return load_transformers_backbone(name, image_size)
