"""Rank features that were saved to files. This is ``sfda score``, which must not load timm."""

import os
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.functional.inputs.checks import validate_and_convert_inputs
from sfda_lightning.functional.inputs.options import SFDAOptions
from sfda_lightning.measures import DEFAULT_MEASURE, get_measure_or_raise
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.ordering import build_ranking
from sfda_lightning.ranking.result import Ranking
from sfda_lightning.ranking.selection.intervals import compute_score_with_jackknife
from sfda_lightning.ranking.selection.model_scores import ModelScores
from sfda_lightning.runtime.sampling import assign_strata
from sfda_lightning.runtime.tasks import guess_task, is_one_hot

_ARRAY_NAMES = ("features", "target", "groups", "group")


def rank_feature_files(
    files: Iterable[str | os.PathLike], *, measure: str = DEFAULT_MEASURE, task: Task | None = None
) -> Ranking:
    """Rank .npz or .safetensors files with ``features``, ``target`` and optionally ``groups``.

    Files with equal targets are assumed to hold the same samples, and get a paired comparison.

    Args:
        files: One file for each model.
        measure: The name of the measure to rank by.
        task: Overrides the task that is inferred from the targets.

    Returns:
        The ranking. A file that cannot be read or scored is listed under its ``failed``.
    """
    get_measure_or_raise(measure)
    models, failures, all_labels = [], [], []
    for name in dict.fromkeys(map(str, files)):
        try:
            features, labels = _read_feature_file(Path(name), task)
            get_measure_or_raise(measure, labels.task, labels.groups is not None)
            models.append(
                ModelScores(name, compute_score_with_jackknife(features, labels, measure))
            )
            all_labels.append(labels)
        except Exception as error:
            failures.append(ModelFailure(name, str(error) or type(error).__name__))
    empty = torch.zeros(0, dtype=torch.int64)
    labels = all_labels[0] if all_labels else SampleLabels(empty, empty)
    is_paired = all(
        _are_optional_tensors_equal(other.target, labels.target)
        and _are_optional_tensors_equal(other.groups, labels.groups)
        for other in all_labels
    )
    ranking = build_ranking(models, failures, labels, measure, is_paired)
    sorted_targets = [other.target.flatten().sort().values for other in all_labels]
    if not all(_are_optional_tensors_equal(target, sorted_targets[0]) for target in sorted_targets):
        reason = "the files have different targets, so their scores do not compare"
        ranking = replace(ranking, decisive=False, advice=f"There is no ranking: {reason}.")
    if not is_paired:
        ranking.notes.append(
            "The files' rows do not match, so ties follow the intervals alone. "
            f"The counts and chance are those of {models[0].name}."
        )
    return ranking


def _are_optional_tensors_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first.double(), second.double())


def _read_feature_file(file: Path, task: Task | None) -> tuple[Tensor, SampleLabels]:
    """Return one file's validated features and labels."""
    arrays = _load_feature_file_arrays(file)
    if not {"features", "target"} <= arrays.keys():
        raise ValueError(f"Expected arrays named `features` and `target`, got {sorted(arrays)}.")
    target = arrays["target"]
    task = task or guess_task(target)
    if task == "classification" and is_one_hot(target):
        target = target.long().argmax(1)
    features = arrays["features"]
    if features.ndim == 2 and not features.is_floating_point() and target.ndim == 1:
        features = features.float()
    groups = arrays.get("groups", arrays.get("group"))
    features, target, groups = validate_and_convert_inputs(
        SFDAOptions(task=task), features, target, groups
    )
    return features, SampleLabels(target, assign_strata(target, task), groups, task)


def _load_feature_file_arrays(file: Path) -> dict[str, Tensor]:
    """Return a file's arrays by lowercase name. Nothing is unpickled."""
    if not file.is_file():
        raise FileNotFoundError(f"There is no such file: {file}.")
    if file.suffix.lower() == ".safetensors":
        return {name.lower(): array for name, array in load_file(file).items()}
    if not zipfile.is_zipfile(file) or file.suffix.lower() != ".npz":
        raise ValueError("It is not an .npz or .safetensors file. Save with `numpy.savez`.")
    with np.load(file, allow_pickle=False) as archive:
        return {name.lower(): _load_npz_array(archive, name) for name in archive}


def _load_npz_array(archive: np.lib.npyio.NpzFile, name: str) -> Tensor:
    """Read one array, and encode strings as class indices. An unused array is left empty."""
    if name.lower() not in _ARRAY_NAMES:
        return torch.zeros(0)
    try:
        array = archive[name]
    except ValueError as error:
        raise ValueError(
            f"`{name}` holds pickled Python objects, which are never loaded. "
            "Save it as numbers, or with `.astype(str)`."
        ) from error
    if array.dtype.kind in "US":
        strings, codes = np.unique(array, return_inverse=True)
        # The codes of more than two strings would be mistaken for regression targets.
        if array.ndim > 1 and array.shape[1] > 1 and len(strings) > 2:
            raise ValueError(
                f"`{name}` has {array.shape[1]} columns of text. Save one, or save numbers."
            )
        array = codes.reshape(array.shape)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
