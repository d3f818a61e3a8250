"""List the samples to predict, which need no labels."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from sfda_lightning.data.containers import convert_to_datasets_by_name
from sfda_lightning.data.files import HIDDEN_FILE_REASON, walk_files
from sfda_lightning.data.labeled_dataset import SampleView
from sfda_lightning.data.modality import Modality
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.reading import read_table_from_frames
from sfda_lightning.runtime.batches import unpack_inputs_and_labels


@dataclass(frozen=True)
class UnlabeledSamples:
    """Paths or in-memory samples, their names, and the reason for each one that is left out."""

    sources: Sequence[Any]
    names: list[str]
    left_out: dict[str, str] = field(default_factory=dict)


def list_unlabeled_samples(data: Any, modality: Modality) -> UnlabeledSamples:
    """List files and directories, or the samples of a data frame, dataset, loader or splits."""
    if isinstance(data, str | os.PathLike):
        data = [data]
    if table := read_table_from_frames(data, DataOptions(split_column="")):
        return UnlabeledSamples(table.paths, list(map(str, table.paths)), table.left_out)
    if isinstance(data, Iterator | set) or getattr(data, "ndim", None) == 1:
        data = list(data)
    if _is_collection_of_paths(data):
        return _list_files(data, modality)
    sources = SampleView(convert_to_datasets_by_name(data), partial(_get_sample, modality))
    return UnlabeledSamples(sources, sources.names)


def _is_collection_of_paths(data: Any) -> bool:
    if not isinstance(data, Collection) or isinstance(data, Mapping):
        return False
    return all(isinstance(item, str | os.PathLike) for item in data)


def _list_files(paths: Iterable[str | os.PathLike], modality: Modality) -> UnlabeledSamples:
    noun = modality.plural_noun
    files: list[Path] = []
    hidden_files: list[Path] = []
    left_out = {}
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(
                f"`paths` takes files or directories, but {path} does not exist."
            )
        if not path.is_dir():
            files.append(path)
            continue
        file_count = len(files)
        for file in walk_files(path, hidden=hidden_files):
            if modality.is_sample_file(file):
                files.append(file)
            else:
                left_out[str(file)] = modality.unknown_format_reason
        if len(files) == file_count:
            raise FileNotFoundError(f"{path} contains no {noun}. Pass a directory of {noun}.")
    files = list(dict.fromkeys(files))
    left_out |= dict.fromkeys(map(str, sorted(set(hidden_files) - set(files))), HIDDEN_FILE_REASON)
    return UnlabeledSamples(files, list(map(str, files)), left_out)


def _get_sample(modality: Modality, item: Any) -> Any:
    """Return the sample of an item that may or may not have a label."""
    if pair := unpack_inputs_and_labels(item, modality.input_keys):
        return pair[0]
    if not isinstance(item, Mapping):
        return item[0] if isinstance(item, tuple | list) else item
    if pair := unpack_inputs_and_labels({**item, "label": None}, modality.input_keys):
        return pair[0]
    raise TypeError(f"Each dict item of the dataset must have an `image`, got {list(item)}.")
