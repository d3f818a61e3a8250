"""Export a fine-tuned model to a directory that timm, transformers or onnxruntime can load."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sfda_lightning.backbones.backbone import UserPreprocessor
from sfda_lightning.backbones.vision.timm_backbone import TimmBackbone
from sfda_lightning.deploy.export_directory import (
    list_replaceable_files,
    move_files_into_directory,
    open_staging_directory,
)
from sfda_lightning.deploy.formats import (
    image_code,
    onnx_format,
    timm_format,
    transformers_format,
    user_format,
)
from sfda_lightning.deploy.formats.common import (
    make_normalized_example_images,
    require_image_preprocessor,
)
from sfda_lightning.deploy.formats.usage_check import check_usage_code
from sfda_lightning.deploy.loading import (
    FineTunerSource,
    get_class_or_target_names,
    load_fine_tuner,
)
from sfda_lightning.finetune import FineTuner

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ExportResult:
    """The files that were written, and Python code that loads them without this package."""

    files: list[Path]
    usage: str


def export(
    model: FineTunerSource, folder: str | os.PathLike, *, onnx: bool = False
) -> ExportResult:
    """Write a model's weights, class names and preprocessing in its backbone library's format.

    The export is kept only if ``usage`` runs, and prints the model's own labels and outputs.

    Args:
        model: A ``FineTuner``, or its checkpoint's path.
        folder: A new or empty directory, or an unedited earlier export to replace.
        onnx: Also write ``model.onnx``. This needs the ``onnx`` extra. Your own module is always
            written as ONNX, and in no other format.

    Returns:
        ``files``, the paths that were written, and ``usage``, Python code that loads them.

    Example:
        >>> import timm, torch
        >>> torch.save(timm.create_model("test_resnet").state_dict(), "weights.pt")
        >>> from sfda_lightning.finetune import FineTuner
        >>> model = FineTuner("test_resnet=weights.pt", num_classes=10, image_size=32)
        >>> [file.name for file in export(model, "exported").files]
        ['sfda.json', 'config.json', 'model.safetensors', 'read_image.py']
    """
    directory = Path(folder).expanduser()
    list_replaceable_files(directory)  # raises before the slow steps
    module = load_fine_tuner(model)
    if onnx or module.backbone.is_user_module:
        onnx_format.check_onnx_dependencies()
    user_format.expose_default_preprocessor(module)
    metadata = {
        "task": module.task,
        "labels": get_class_or_target_names(module),
        **_get_input_settings(module),
        **module.metadata.modality.get_decoding_settings(),
    }
    with open_staging_directory(directory) as staging, torch.no_grad():
        if module.backbone.is_user_module:
            usage = user_format.write(module, metadata, staging)
        else:
            usage = _write_library_format(module, metadata, staging, onnx)
        manifest = {"version": FORMAT_VERSION, **metadata}
        manifest["provenance"] = module.provenance.redact_private_fields().to_dict()
        files = move_files_into_directory(staging, directory, manifest)
    return ExportResult(files, usage.replace("DIRECTORY", repr(str(directory))))


def _get_input_settings(module: FineTuner) -> dict[str, Any]:
    if isinstance(module.preprocessing, UserPreprocessor):
        return {"input_size": make_normalized_example_images(module, 1).shape[1:]}
    return require_image_preprocessor(module).to_timm_config()


def _write_library_format(
    module: FineTuner, metadata: dict[str, Any], directory: Path, onnx: bool
) -> str:
    exporter = timm_format if isinstance(module.backbone, TimmBackbone) else transformers_format
    labels = metadata["labels"]
    usage = image_code.write(module, exporter.write(module, labels, directory), directory)
    if onnx:
        onnx_format.write(module, metadata, directory / "model.onnx")
        usage += image_code.generate_onnx_usage(module)
    check_usage_code(module, labels, usage, directory)
    return usage
