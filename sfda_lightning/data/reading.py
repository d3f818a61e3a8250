"""Choose the reader for a directory, a table or a dataset."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeAlias

from torch.utils.data import DataLoader, Dataset

from sfda_lightning.choices import Task
from sfda_lightning.data.columns import has_label_column
from sfda_lightning.data.containers import (
    convert_to_data_frame,
    is_split_mapping,
    is_table_of_files,
)
from sfda_lightning.data.directories import DIRECTORY_LEVELS, read_class_directories
from sfda_lightning.data.directory_layout import NoClassDirectoriesError
from sfda_lightning.data.labeled_dataset import LabeledDataset, Splits
from sfda_lightning.data.modality import Modality, create_modality
from sfda_lightning.data.names import format_truncated_list
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.rows import LabelTable, read_frame_table, read_label_table
from sfda_lightning.data.tables import (
    build_splits_from_table,
    find_hugging_face_metadata_files,
    list_table_files,
    read_hugging_face_metadata,
)
from sfda_lightning.data.torch_datasets import read_splits_from_torch_dataset

if TYPE_CHECKING:
    from pandas import DataFrame

    Data: TypeAlias = (
        str | os.PathLike | Dataset | Splits | DataLoader | DataFrame | Mapping[str, Any]
    )
else:  # LightningCLI parses `--data.path` by this type, and pandas is slow to import
    Data = str | os.PathLike | Dataset | Splits


def read_data(
    data: Data,
    *,
    label: str | None = None,
    task: Task | None = None,
    images: str | os.PathLike | None = None,
    path_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    unlabelled: str | None = None,
) -> Splits:
    """List the samples and labels of class directories, a table, a dataset or ``"digits"``.

    Args:
        data: A directory; a CSV, JSON, Parquet or Excel file; a DataFrame; a dataset or its
            DataLoader; a dict of splits, such as a ``DatasetDict``; or ``"digits"``.
        label: A table's label columns, comma-separated; a dataset's key; or for nested
            directories ``"folder"``, ``"subfolder"`` or ``"folder/subfolder"``.
        task: Overrides the task that is inferred from the labels.
        images: The directory of a table's images.
        path_column: The column of file names.
        split_column: The column of train, val or test, or ``""`` for none.
        group_column: The column that identifies samples to hold out together. ``""`` disables
            grouping, including that of near duplicates.
        unlabelled: The comma-separated values that mark a row without a label.

    Returns:
        The training split, and the validation and test splits if the data defines them.

    Example:
        >>> import torch
        >>> dataset = read_data([(torch.rand(3, 8, 8), name) for name in ("dog", "cat")]).train
        >>> dataset.task, dataset.classes, dataset.targets.tolist()
        ('classification', ('cat', 'dog'), [1, 0])
    """
    options = DataOptions(label, task, images, path_column, split_column, group_column, unlabelled)
    return read_splits_requiring_train(data, options)


def read_splits_requiring_train(data: Data, options: DataOptions) -> Splits:
    """Like ``read_data``, with its keywords in ``options``."""
    splits = read_splits(data, options)
    if not splits.train and splits.test:
        name = data if isinstance(data, str | os.PathLike) else "`data`"
        raise ValueError(
            f"{name} has only a test split, which is never scored or trained on. Add a train split."
        )
    return splits


def read_splits(data: Data, options: DataOptions) -> Splits:
    """Like ``read_data``, but the training split may be empty."""
    if isinstance(data, Splits):
        return data
    if isinstance(data, LabeledDataset):
        return Splits(data)
    modality = create_modality()
    splits = _read_splits_by_source_type(data, options, modality)
    dataset = splits.train or splits.test or splits.train  # an empty dataset is falsy
    modality = modality.calibrate_decoding(dataset.paths or dataset.get_undecoded_samples())
    return splits.replace_dataset_fields(
        modality=modality, groups_near_duplicates=options.group_column != ""
    )


def digits() -> Splits:
    """Return Alpaydin and Kaynak's 1,797 digits of 8 × 8 pixels, a third of them for validation.

    Example:
        >>> splits = digits()
        >>> len(splits.train) + len(splits.val), splits.train[0][0].size
        (1797, (8, 8))
    """
    return resolve_name("sfda_lightning.modalities.image.digits:load_digits")()


def select_applicable_label_option(data: Data, label: str | None) -> str | None:
    """Return the ``label`` option of a training run, if it applies to this kind of data."""
    if not label or isinstance(data, Splits | LabeledDataset):
        return None
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.is_dir():
            is_applicable = label in DIRECTORY_LEVELS or find_hugging_face_metadata_files(path)
            return label if is_applicable else None
        return label if path.is_file() and label not in DIRECTORY_LEVELS else None
    part: Any = next(iter(data.values()), []) if is_split_mapping(data) else data  # type: ignore[union-attr]
    if convert_to_data_frame(part) is not None:
        return None if label in DIRECTORY_LEVELS else label
    dataset = part.dataset if isinstance(part, DataLoader) else part
    keys = getattr(dataset, "features", None)
    if not isinstance(keys, Mapping):
        with suppress(OSError, LookupError, NotImplementedError, TypeError):
            keys = dataset[0]
    return label if isinstance(keys, Mapping) and label.split(",")[0] in keys else None


def read_table_from_frames(data: Any, options: DataOptions) -> LabelTable | None:
    """Read a data frame of file names or a dict of them by split. Return None for other data."""
    if is_table_of_files(data):
        return read_frame_table(convert_to_data_frame(data), options)
    if not is_split_mapping(data) or not data or not all(map(is_table_of_files, data.values())):
        return None
    import pandas as pd  # slow to import

    frames: dict[str, Any] = {name: convert_to_data_frame(frame) for name, frame in data.items()}
    if options.split_column is None:
        frames = {name: frame.assign(split=name) for name, frame in frames.items()}
    return read_frame_table(pd.concat(frames.values()), options)


def _read_splits_by_source_type(data: Data, options: DataOptions, modality: Modality) -> Splits:
    if not isinstance(data, str | os.PathLike):
        if table := read_table_from_frames(data, options):
            return build_splits_from_table(table, options)
        return read_splits_from_torch_dataset(data, options, modality)
    path = Path(data).expanduser()
    if path.is_file():
        return build_splits_from_table(read_label_table(path, options), options)
    if path.is_dir():
        return _read_splits_from_directory(path, options, modality)
    if data != "digits":
        raise FileNotFoundError(f"{path} does not exist. Pass class directories or a table.")
    if options.specified_options.keys() - {"task"} or options.task not in (None, "classification"):
        raise ValueError(
            "`digits` takes no data option except --task classification, got "
            f"{' '.join(options.cli_arguments)}."
        )
    return digits()


def _read_splits_from_directory(root: Path, options: DataOptions, modality: Modality) -> Splits:
    """Read the labels from Hugging Face metadata if present, or else from directory names."""
    if options.label in DIRECTORY_LEVELS:
        return read_class_directories(root, options, modality)
    if metadata_files := find_hugging_face_metadata_files(root):
        table = None
        with suppress(ValueError):  # an unrelated file can be named "metadata"
            table = read_hugging_face_metadata(root, metadata_files, options)
        if (
            table
            and table.path_column == "file_name"
            and (options.label or has_label_column(table))
        ):
            return build_splits_from_table(table, options)
    table_files = list_table_files(root)
    try:
        splits = read_class_directories(root, options, modality)
    except ValueError as error:
        has_no_classes = isinstance(error, NoClassDirectoriesError)
        if metadata_files and (options.specified_options or has_no_classes):
            return build_splits_from_table(
                read_hugging_face_metadata(root, metadata_files, options), options
            )
        if table_files:
            raise ValueError(
                f"{error} To read a table's labels, pass {format_truncated_list(table_files)}."
            ) from None
        raise
    for file in table_files:
        if _table_contradicts_directory_labels(file, splits.train):
            raise ValueError(
                f"The labels in {file} conflict with the class directories "
                f"({format_truncated_list(splits.train.classes)}). Pass it instead of {root}, or "
                "pass --label folder."
            )
    return splits


def _table_contradicts_directory_labels(table_file: Path, dataset: LabeledDataset) -> bool:
    """Whether the table lists most of ``dataset``, with labels that vary within its classes."""
    try:
        table = read_label_table(table_file, DataOptions())
        if not has_label_column(table) or "confidence" in table.columns:  # `sfda predict` output
            return False
        options = DataOptions(split_column="", group_column="", unlabelled="")
        table_dataset = build_splits_from_table(table, options).train
    except ValueError:
        return False
    path_classes = dict(zip(dataset.paths or [], dataset.targets.tolist(), strict=True))
    label_counts: dict[int, Counter[str]] = defaultdict(Counter)
    for path, label in zip(table_dataset.paths or [], table_dataset.targets.tolist(), strict=True):
        if path in path_classes:
            label_counts[path_classes[path]][str(label)] += 1
    shared_count = sum(counts.total() for counts in label_counts.values())
    majority_count = sum(max(counts.values()) for counts in label_counts.values())
    return 2 * shared_count > len(path_classes) and majority_count < 0.9 * shared_count
