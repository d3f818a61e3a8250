"""Prepare evaluation data for a model: its decoding settings, its classes and its split."""

import reprlib
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfda_lightning.data import Data, DataOptions, LabeledDataset, Splits
from sfda_lightning.data.class_names import match_class_names
from sfda_lightning.data.decoding import DecodingReport
from sfda_lightning.data.fingerprints import Fingerprints
from sfda_lightning.data.leaks import find_evaluation_leaks, match_samples_to_records
from sfda_lightning.data.provenance import Provenance
from sfda_lightning.data.reading import read_splits
from sfda_lightning.deploy.loading import get_class_or_target_names
from sfda_lightning.finetune import FineTuner


@dataclass(frozen=True)
class EvaluationSamples:
    """Masks of the last split's samples. ``is_leaked`` includes ``is_trained`` within the split."""

    split_name: str
    is_in_split: Tensor
    is_trained: Tensor
    is_leaked: Tensor


def read_test_data(module: FineTuner, data: Data, options: DataOptions) -> Splits:
    """Read ``data``, to be decoded on the scale of the model's training data."""
    if module.task != "regression":
        options = replace(options, known_classes=module.classes or ())
    splits = None
    if options.group_column is None and module.metadata.group_column is not None:
        with suppress(ValueError):  # `data` may lack the column that the training data had
            splits = read_splits(data, replace(options, group_column=module.metadata.group_column))
    splits = splits or read_splits(data, options)
    dataset = list(splits.datasets_by_split_name.values())[-1]
    modality = dataset.modality.match_training_decoding(module.metadata.modality, dataset.has_files)
    return splits.replace_dataset_fields(modality=modality)


def reindex_classes_to_model_outputs(dataset: LabeledDataset, module: FineTuner) -> LabeledDataset:
    """Reindex the dataset's classes or target columns to the order of the model's outputs."""
    names = get_class_or_target_names(module)
    is_regression = dataset.task == "regression"
    has_equal_count = len(dataset.classes) == len(names)
    # The name of a single regression target is arbitrary.
    if module.classes is None or (is_regression and len(names) == 1):
        if not has_equal_count:
            raise ValueError(
                f"`data` must have {len(names)} classes or targets, one per model output, because "
                f"they cannot be matched by name, got {len(dataset.classes)}."
            )
        return dataset

    is_classification = dataset.task == "classification"
    used = dataset.targets.unique() if is_classification else dataset.targets.any(0).nonzero()[:, 0]
    output_indices = torch.tensor(match_class_names(dataset, names))
    unknown = [dataset.classes[index] for index in used.tolist() if output_indices[index] < 0]
    if unknown or (is_regression and not has_equal_count):
        raise ValueError(
            f"The classes or targets of `data` must match the model's {reprlib.repr(names)}, got "
            f"{reprlib.repr(unknown or dataset.classes)}. Rename or remove the unknown ones."
        )
    if is_classification:
        return replace(dataset, targets=output_indices[dataset.targets], classes=names)
    targets = dataset.targets.new_zeros(len(dataset), len(names))
    targets[:, output_indices[used]] = dataset.targets[:, used]
    return replace(dataset, targets=targets, classes=names)


def select_evaluation_samples(
    splits: Splits, report: DecodingReport, is_distinct: Tensor, provenance: Provenance
) -> EvaluationSamples:
    """Select the last split, or the recorded validation samples if it is the training data."""
    name, dataset = list(splits.datasets_by_split_name.items())[-1]
    if name != "train":
        leaks = find_evaluation_leaks(dataset, report, splits.train, provenance)
        return EvaluationSamples(name, is_distinct, *leaks)
    masks = _find_recorded_split(dataset, report, int(is_distinct.sum()), provenance)
    if masks is None:
        leaks = find_evaluation_leaks(dataset, report, None, provenance)
        return EvaluationSamples("all", is_distinct, *leaks)
    # Compare the validation samples alone, as `sfda fit` does, so that the figures are equal.
    is_trained, is_val = masks
    val_report = DecodingReport(
        {index: digest for index, digest in report.digests.items() if is_val[index]},
        signatures={index: value for index, value in report.signatures.items() if is_val[index]},
    )
    is_trained_val, is_leaked = find_evaluation_leaks(dataset, val_report, None, provenance)
    is_trained = torch.where(is_val, is_trained_val, is_trained)
    return EvaluationSamples("val", is_distinct & is_val, is_trained, is_leaked)


def _find_recorded_split(
    dataset: LabeledDataset, report: DecodingReport, distinct_count: int, provenance: Provenance
) -> tuple[Tensor, Tensor] | None:
    """Return the latest run's training and validation masks, if ``dataset`` is that run's data.

    It is if it has most of the samples of both, and has not grown.
    """
    if provenance.validation is None or distinct_count > provenance.source_count:
        return None
    fingerprints = Fingerprints.from_report(dataset, report)
    found = []
    for record in (provenance.training[-1], provenance.validation):
        found.append(match_samples_to_records(dataset, fingerprints, [record]))
        if 2 * found[-1].is_copy.sum() <= len(record.digests):
            return None
    trained, held_out = found
    return trained.is_exact, held_out.is_exact | (held_out.is_copy & ~trained.is_exact)
