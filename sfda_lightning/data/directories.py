"""Read the samples in class directories, with or without train/, val/ and test/ above them."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from sfda_lightning.data.class_names import unify_directory_spellings
from sfda_lightning.data.directory_layout import (
    NoClassDirectoriesError,
    RelativeDirectory,
    infer_directory_splits_and_classes,
)
from sfda_lightning.data.files import HIDDEN_FILE_REASON, walk_files
from sfda_lightning.data.group_names import collect_group_names
from sfda_lightning.data.labeled_dataset import (
    LabeledDataset,
    Splits,
    encode_names_as_indices,
    partition_by_split_name,
)
from sfda_lightning.data.modality import Modality
from sfda_lightning.data.names import (
    format_truncated_list,
    normalize_unicode,
)
from sfda_lightning.data.options import DataOptions

# The values of `label` and `group_column`, and the components of a class path that each selects.
DIRECTORY_LEVELS = {
    "folder": slice(1),
    "subfolder": slice(-1, None),
    "folder/subfolder": slice(None),
}


def read_class_directories(root: Path, options: DataOptions, modality: Modality) -> Splits:
    """List the samples under ``root``, each labeled with the name of its class directory."""
    _check_class_directory_options(options)
    class_level = DIRECTORY_LEVELS[options.label or "folder"]
    files, left_out = _list_sample_files_by_directory(root, modality)
    layout = infer_directory_splits_and_classes(root, list(files), class_level, options)
    paths, split_names, class_paths = [], [], []
    for directory, directory_files in files.items():
        if directory not in layout:
            reason = "not in a class directory of a split"
            left_out |= dict.fromkeys(map(str, directory_files), reason)
            continue
        split, class_path = layout[directory]
        paths += directory_files
        split_names += [split] * len(directory_files)
        class_paths += [class_path] * len(directory_files)

    labels = ["/".join(path[class_level]) for path in class_paths]
    spellings, notes = unify_directory_spellings(labels, split_names, options)
    targets, classes = encode_names_as_indices([spellings[label] for label in labels])
    if len(classes) < 2:
        hidden = [name for name, reason in left_out.items() if reason == HIDDEN_FILE_REASON]
        hint = f" {hidden[0]} is {HIDDEN_FILE_REASON}." if hidden else ""
        raise NoClassDirectoriesError(
            f"{root} must have at least two class directories with {modality.plural_noun}, as in "
            "DATA/cat/1.jpg or DATA/train/cat/1.jpg, got "
            f"{format_truncated_list(classes) or 'none'}.{hint}"
        )
    groups = None
    group_names = {}
    if options.group_column:
        group_level = DIRECTORY_LEVELS[options.group_column]
        names = ["/".join(path[group_level]) for path in class_paths]
        groups, _ = encode_names_as_indices(names)
        group_names = collect_group_names({options.group_column: names})
    dataset = LabeledDataset(paths, torch.arange(len(paths)), targets, classes, groups)
    dataset = replace(dataset, group_names=group_names)
    roles = {"label": options.label, "group": options.group_column}
    return replace(
        partition_by_split_name(dataset, split_names),
        columns={role: name for role, name in roles.items() if name},
        left_out=dict(sorted(left_out.items())),
        notes=notes,
    )


def _check_class_directory_options(options: DataOptions) -> None:
    options.reject_table_options("class directories", "images", "path_column", "unlabelled")
    if options.task not in (None, "classification"):
        raise ValueError(
            f"--task must be classification for class directories, got {options.task}. "
            "Pass a table for other tasks."
        )
    for flag, level in {"--label": options.label, "--group-column": options.group_column}.items():
        if level and level not in DIRECTORY_LEVELS:
            raise ValueError(
                f"{flag} must be one of {', '.join(DIRECTORY_LEVELS)} for class directories, got "
                f"{level!r}."
            )
    if options.split_column not in (None, "", "folder"):
        raise ValueError(
            "--split-column must be `folder` or '' for class directories, got "
            f"{options.split_column!r}."
        )


def _list_sample_files_by_directory(
    root: Path, modality: Modality
) -> tuple[dict[RelativeDirectory, list[Path]], dict[str, str]]:
    """Return the sample files by directory, and the reason for each file that is left out."""
    sample_files, left_out = [], {}
    hidden_files: list[Path] = []
    for file in walk_files(root, hidden=hidden_files):
        if modality.is_sample_file(file):
            sample_files.append(file)
        elif file.parent != root:  # a README or a table in the root is not worth reporting
            left_out[str(file)] = modality.unknown_format_reason
    left_out |= dict.fromkeys(map(str, hidden_files), HIDDEN_FILE_REASON)
    auxiliary_files = modality.find_auxiliary_files(sample_files, root)
    files_by_directory = defaultdict(list)
    for file in sample_files:
        if file in auxiliary_files:
            left_out[str(file)] = auxiliary_files[file]
        else:
            directory = tuple(map(normalize_unicode, file.parts[len(root.parts) : -1]))
            files_by_directory[directory].append(file)
    return files_by_directory, left_out
