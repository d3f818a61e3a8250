"""The formats of what ``FineTuner`` and its datamodule store in a checkpoint, and their migrations.

Checkpoint metadata:

1. None. The backbone is loaded by name, and there is no datamodule state.
2. The task, classes, recipe and training digests, and the backbone's config.
3. The modality and the backbone's settings, in place of ``bit_depth`` and ``crops_long_images``.
   The optional key ``provenance`` supersedes ``trained_on``.
4. The temperature, and more of the recipe. ``state_dict`` may hold earlier weights than the
   optimizer's, and ``SELECTION_KEY`` then has the last ones.
"""

from collections.abc import Mapping
from typing import Any

from sfda_lightning.records.versions import check_format_version

METADATA_KEY = "fine_tuner"
METADATA_VERSION = 4
DATAMODULE_VERSION = 4
SELECTION_KEY = "fine_tuner_selection"
EXPORT_MANIFEST_NAME = "sfda.json"

_V3_RECIPE = {"epoch_count": 6, "keeps_best": False, "is_calibrated": False}
_BACKBONE_SETTINGS = {"class_token", "preprocessing"}

Stored = dict[str, Any]


def migrate_checkpoint(
    checkpoint: Stored, declared_preprocessing: Stored | None, datamodule_key: str
) -> None:
    """Convert a checkpoint in place.

    Args:
        checkpoint: As Lightning loaded it.
        declared_preprocessing: The pretrained model's settings, which version 1 trained on.
        datamodule_key: The key under which Lightning looks for the datamodule's state.
    """
    architecture = checkpoint.get("hyper_parameters", {}).get("_architecture")
    if METADATA_KEY not in checkpoint:
        checkpoint[METADATA_KEY] = _build_v2_metadata_from_v1(checkpoint)
        architecture = {"class_token": False, "preprocessing": declared_preprocessing or {}}
        checkpoint.setdefault(datamodule_key, {"version": 1, "order_seed": 0, "start": (0, 0)})
    checkpoint[METADATA_KEY] = migrate_checkpoint_metadata(checkpoint[METADATA_KEY], architecture)


def migrate_checkpoint_metadata(metadata: Stored, architecture: Stored | None = None) -> Stored:
    """Return the metadata of a checkpoint or of a bare state dict, in the current format."""
    check_format_version(metadata["version"], "The checkpoint", METADATA_VERSION)
    if metadata["version"] < 3:
        metadata = _convert_v2_metadata_to_v3(metadata, architecture)
    if metadata["version"] == 3:
        recipe = metadata["recipe"] and metadata["recipe"] | _V3_RECIPE
        metadata = metadata | {"version": 4, "recipe": recipe, "temperature": 1.0}
    if "provenance" in metadata:
        return metadata
    digests = metadata.get("trained_on")
    training = [{"digests": digests, "modality": metadata["modality"]}] if digests else []
    unrecorded = {"is_complete": bool(digests), "validation": None, "source_count": 0}
    return metadata | {"provenance": {"training": training, **unrecorded}}


def _convert_v2_metadata_to_v3(metadata: Stored, architecture: Stored | None) -> Stored:
    metadata = dict(metadata)
    architecture = migrate_architecture_config(architecture or {"preprocessing": {}})
    settings = {key: architecture[key] for key in architecture.keys() & _BACKBONE_SETTINGS}
    if metadata.pop("crops_long_images", False):
        settings["preprocessing"]["max_aspect_ratio"] = None
    modality = {"name": "image", "bit_depth": metadata.pop("bit_depth", None)}
    return metadata | {"version": 3, "modality": modality, "backbone": settings}


def is_fine_tuner_checkpoint(hyperparameters: Mapping[str, Any]) -> bool:
    """Whether ``FineTuner`` wrote these, in any version."""
    return {"backbone", "num_classes", "head_learning_rate"} <= hyperparameters.keys()


def migrate_architecture_config(architecture: Stored) -> Stored:
    """Version 2 squashed long images, and never set ``crops_long_images`` in this config."""
    preprocessing = {"max_aspect_ratio": 2.4} | architecture["preprocessing"]
    preprocessing.pop("crops_long_images", None)
    return architecture | {"preprocessing": preprocessing}


def migrate_datamodule_state(state: Stored) -> Stored:
    """Version 1 split the data without regard to duplicates, and a resumed run keeps its split."""
    check_format_version(state.get("version"), "The checkpoint's datamodule", DATAMODULE_VERSION)
    if state["version"] == DATAMODULE_VERSION:
        return state
    return {
        "version": DATAMODULE_VERSION,
        "order_seed": state["order_seed"],
        "start": state["start"],
        "prevents_leaks": state.get("prevents_leaks", state.get("by_copies", False)),
        "crops_randomly": True,
    }


def _build_v2_metadata_from_v1(checkpoint: Stored) -> Stored:
    """Return version 2's metadata. There was one rate for the backbone, and no clipping."""
    recipe = None
    if checkpoint.get("optimizer_states"):
        backbone, head = checkpoint["optimizer_states"][0]["param_groups"][:2]
        recipe = {
            "learning_rates": (backbone["max_lr"],),
            "head_learning_rate": head["max_lr"],
            "gradient_clip": 0.0,
        }
    return {"version": 2, "recipe": recipe, "bit_depth": 16, "crops_long_images": True}
