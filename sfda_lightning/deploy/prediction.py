"""Predict the labels of files with a fine-tuned model."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.data import Data, LabeledDataset
from sfda_lightning.data.unlabeled import list_unlabeled_samples
from sfda_lightning.deploy.inference import predict_dataset
from sfda_lightning.deploy.loading import (
    FineTunerSource,
    get_class_or_target_names,
    load_fine_tuner,
)
from sfda_lightning.finetune import FineTuner


@dataclass(frozen=True)
class PredictionResult:
    """A row for each sample, and the reason for each file that could not be read.

    A row has ``path``, ``label`` and ``confidence``. Several labels are joined by ``|``, and their
    confidence is that of the whole set. For regression it has ``path`` and ``predicted_TARGET``.
    """

    rows: list[dict[str, Any]]
    skipped: dict[str, str]


def predict(
    model: FineTunerSource,
    paths: Data | Iterable[str | os.PathLike],
    *,
    top_k: int = 0,
    probabilities: bool = False,
    accelerator: str = "auto",
    progress: bool = True,
) -> PredictionResult:
    """Predict the label of each sample.

    Args:
        model: A ``FineTuner``, or its checkpoint's path.
        paths: Sample files, or directories to search recursively. Or a DataFrame, a dataset, a
            DataLoader or a dict of splits, whose labels are ignored.
        top_k: Add ``topN_label`` and ``topN_probability`` for this many most probable classes.
        probabilities: Add ``probability_NAME`` for every class.
        accelerator: ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"mps"``.
        progress: Show a progress bar on standard error, if that is a terminal.

    Returns:
        ``rows``, a dict for each sample in the order of ``paths``, and ``skipped``, the reason for
        each file that could not be read.

    Example:
        >>> import timm, torch
        >>> torch.save(timm.create_model("test_resnet").state_dict(), "weights.pt")
        >>> model = FineTuner("test_resnet=weights.pt", num_classes=10, image_size=32)
        >>> from sfda_lightning.data import digits
        >>> digits().val[0][0].save("digit.png")
        >>> list(predict(model, "digit.png").rows[0])
        ['path', 'label', 'confidence']
    """
    if not isinstance(top_k, int) or top_k < 0:
        raise ValueError(f"`top_k` must be a non-negative integer, got {top_k!r}.")
    module = load_fine_tuner(model)
    needs_probabilities = top_k > 0 or probabilities
    if module.task == "regression" and needs_probabilities:
        raise ValueError("A regression model has no classes. Omit `top_k` and `probabilities`.")
    modality = module.metadata.modality
    samples = list_unlabeled_samples(paths, modality)
    files = samples.sources
    indices = torch.arange(len(files))
    dataset = LabeledDataset(files, indices, indices, (), modality=modality)
    result, decoding = predict_dataset(
        module, dataset, accelerator, progress, keep_probabilities=needs_probabilities
    )
    names = get_class_or_target_names(module)
    rows = []
    for row, index in enumerate(result.indices):
        outputs = {name: values[row] for name, values in result.outputs.items()}
        columns = _format_prediction(module, outputs)
        if needs_probabilities:
            columns |= _format_probabilities(names, outputs["probabilities"], top_k, probabilities)
        rows.append({"path": samples.names[index]} | columns)
    return PredictionResult(rows, samples.left_out | decoding.get_decode_errors_by_name(dataset))


def _format_prediction(module: FineTuner, outputs: dict[str, Tensor]) -> dict[str, Any]:
    prediction = outputs["predictions"]
    names = get_class_or_target_names(module)
    if module.task == "regression":
        columns = [f"predicted_{name}" for name in names]
        return dict(zip(columns, prediction.tolist(), strict=True))
    if module.task == "multilabel":
        label = "|".join(compress(names, (prediction > 0.5).tolist()))
        return {"label": label, "confidence": prediction.maximum(1 - prediction).prod().item()}
    return {"label": names[int(prediction)], "confidence": outputs["confidences"].item()}


def _format_probabilities(
    names: tuple[str, ...], probabilities: Tensor, top_k: int, include_all: bool
) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    top_indices = probabilities.argsort(descending=True, stable=True)[:top_k]  # ties as in argmax
    for rank, index in enumerate(top_indices.tolist(), start=1):
        columns[f"top{rank}_label"] = names[index]
        columns[f"top{rank}_probability"] = probabilities[index].item()
    if include_all:  # the prefix keeps a name from being another column's, or a formula
        headers = [f"probability_{name}" for name in names]
        columns.update(zip(headers, probabilities.tolist(), strict=True))
    return columns
