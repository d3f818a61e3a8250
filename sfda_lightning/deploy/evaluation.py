"""Evaluate a fine-tuned model on labeled samples that it was not trained on."""

import os
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.data import Data, DataOptions, LabeledDataset
from sfda_lightning.data.reading import select_applicable_label_option
from sfda_lightning.data.summary import print_splits_description, summarize_splits_as_dict
from sfda_lightning.deploy import metrics
from sfda_lightning.deploy.evaluation_data import (
    read_test_data,
    reindex_classes_to_model_outputs,
    select_evaluation_samples,
)
from sfda_lightning.deploy.inference import predict_dataset
from sfda_lightning.deploy.loading import FineTunerSource, load_fine_tuner
from sfda_lightning.extraction.forward import Outputs
from sfda_lightning.functional.task_scores import compute_task_metric

FORMAT_VERSION = 1


def evaluate(
    model: FineTunerSource,
    data: Data,
    *,
    label: str | None = None,
    images: str | os.PathLike | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    unlabelled: str | None = None,
    accelerator: str = "auto",
    progress: bool = True,
) -> dict[str, Any]:
    """Evaluate a model on the data's test split, or else its validation split, or else all of it.

    Data that the model was trained on has the validation split that its checkpoint records.
    Classes are matched by name, and exact duplicates count once. Samples that share a group with a
    training sample, or duplicate one and have its label, are excluded.

    Args:
        model: A ``FineTuner``, or its checkpoint's path.
        data: Class directories, a table, a DataFrame, a dataset, a DataLoader or a dict of splits.
        label: A table's label column. By default the one that the model was trained on.
        images, path_column, split_column, group_column, unlabelled: Override the inferred layout of
            a table. See :func:`~data.read_data`.
        accelerator: ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"mps"``.
        progress: Show a data summary, and in a terminal a progress bar, on standard error.

    Returns:
        What ``sfda test --json`` prints: by task ``accuracy``, ``mean_average_precision`` or
        ``r2``; its 95% interval as ``low`` and ``high``; ``classes``, worst first; the
        ``split`` and ``samples`` that were used; and ``whole_split``, the same figures with no
        sample excluded. A classifier also has ``macro_f1``, ``calibration_error`` and
        ``confusion_matrix``. docs/deploy.md lists every key.

    Example:
        >>> import timm, torch
        >>> from sfda_lightning.finetune import FineTuner
        >>> torch.save(timm.create_model("test_resnet").state_dict(), "weights.pt")
        >>> model = FineTuner("test_resnet=weights.pt", num_classes=10, image_size=32)
        >>> result = evaluate(model, "digits")  # not trained, so at chance
        >>> result["split"], round(result["accuracy"], 2)
        ('val', 0.1)
    """
    module = load_fine_tuner(model)
    task = module.task
    label = label or select_applicable_label_option(data, module.metadata.label)
    options = DataOptions(label, task, images, path_column, split_column, group_column, unlabelled)
    splits = read_test_data(module, data, options)
    if progress and not isinstance(data, LabeledDataset):
        print_splits_description(splits)
    split = list(splits.datasets_by_split_name.values())[-1]
    dataset = reindex_classes_to_model_outputs(split, module)
    noun = dataset.modality.plural_noun
    result, decoding = predict_dataset(module, dataset, accelerator, progress, compute_digests=True)

    is_distinct = torch.zeros(len(dataset), dtype=torch.bool)
    is_distinct[decoding.list_deduplicated_indices(dataset)] = True
    provenance = module.provenance
    selection = select_evaluation_samples(splits, decoding, is_distinct, provenance)
    is_in_split, is_trained = selection.is_in_split, selection.is_trained

    def select_samples(mask: Tensor) -> tuple[Outputs, LabeledDataset]:
        outputs = {name: values[mask[result.indices]] for name, values in result.outputs.items()}
        return outputs, dataset.subset(mask)

    whole_split = _summarize_predictions(*select_samples(is_in_split))
    if not (is_in_split & ~is_trained).any():
        raise ValueError(f"The model was trained on every one of these {noun}. Pass other {noun}.")
    outputs, test_set = select_samples(is_in_split & ~selection.is_leaked)
    if len(test_set) == 0:
        metric = METRIC_NAMES[task]
        raise ValueError(
            f"Every one of these {noun} shares a group or a near copy with the training {noun}, "
            f"so their {metric} of {whole_split[metric]:.3f} is no test. Pass other {noun}, or "
            "--group-column '' to test on them anyway."
        )
    summary = whole_split
    if len(test_set) < whole_split["samples"]:
        summary = _summarize_predictions(outputs, test_set)
    return {
        "version": FORMAT_VERSION,
        "task": task,
        "split": selection.split_name,
        **summary,
        "whole_split": whole_split,
        **metrics.compute_detailed_metrics(outputs, test_set),
        "trained_on": int((is_distinct & is_trained).sum()) if provenance.training else None,
        "lists_all_training_samples": provenance.lists_all_training_samples,
        "has_digest_only_run": provenance.has_digest_only_run,
        "leaked": int((is_in_split & selection.is_leaked & ~is_trained).sum()),
        "skipped": decoding.get_decode_errors_by_name(dataset),
        "data": summarize_splits_as_dict(splits),
    }


def _summarize_predictions(outputs: Outputs, dataset: LabeledDataset) -> dict[str, Any]:
    """Return the sample count, the task's metric and its interval."""
    task, predictions = dataset.task, outputs["predictions"]
    score = compute_task_metric(task, predictions, dataset.targets)
    if score.isnan():
        noun = dataset.modality.plural_noun
        raise ValueError(f"All {len(dataset)} {noun} have the same target. Pass more {noun}.")
    low, high = metrics.compute_metric_confidence_interval(task, predictions, dataset)
    return {"samples": len(dataset), METRIC_NAMES[task]: score.item(), "low": low, "high": high}
