"""Read tables of image files and labels, including Hugging Face ``metadata`` files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sfda_lightning.data.columns import (
    encode_columns_as_group_ids,
    infer_group_columns,
    infer_label_columns,
    infer_split_column,
    parse_split_column,
    reject_ambiguous_split_columns,
)
from sfda_lightning.data.group_names import collect_group_names
from sfda_lightning.data.labeled_dataset import LabeledDataset, Splits, partition_by_split_name
from sfda_lightning.data.names import find_split_in_name
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.rows import LabelTable, read_label_table
from sfda_lightning.data.table_io import TABLE_SUFFIXES
from sfda_lightning.data.targets import parse_targets_dropping_unlabeled


def build_splits_from_table(table: LabelTable, options: DataOptions) -> Splits:
    """Build the splits from the columns that ``options`` specifies, and infer the others."""
    label_columns = table.resolve_column_names(options.label or "")
    group_columns = table.resolve_column_names(options.group_column or "")
    if options.split_column is None:
        split_column = infer_split_column(table, label_columns + group_columns)
    else:
        split_column = (
            table.resolve_column_name(options.split_column) if options.split_column else None
        )
    assigned = [*group_columns, split_column] if split_column else group_columns
    label_columns = label_columns or infer_label_columns(table, assigned)
    if split_column is not None:
        table.drop_rows(
            [not split for split in parse_split_column(table, split_column)], "no split"
        )
    elif options.split_column is None:
        reject_ambiguous_split_columns(table, assigned + label_columns)

    targets, classes, task = parse_targets_dropping_unlabeled(table, label_columns, options)
    if options.group_column is None:
        class_indices = targets if task == "classification" else None
        group_columns = infer_group_columns(table, assigned + label_columns, class_indices)
    groups = encode_columns_as_group_ids(table, group_columns) if group_columns else None
    indices = torch.arange(len(targets))
    dataset = LabeledDataset(table.paths, indices, targets, classes, groups, task)
    group_names = collect_group_names({name: table.columns[name] for name in group_columns})
    dataset = replace(dataset, group_names=group_names)
    row_splits = parse_split_column(table, split_column) if split_column else None
    splits = partition_by_split_name(dataset, row_splits) if row_splits else Splits(dataset)
    roles = {
        "path": table.path_column,
        "label": ",".join(label_columns),
        "split": split_column,
        "group": ",".join(group_columns),
    }
    columns = {role: name for role, name in roles.items() if name}
    datasets: dict[str, Any] = {
        name: _merge_or_check_repeated_images(subset, table, options)
        for name, subset in splits.datasets_by_split_name.items()
    }
    return replace(splits, **datasets, columns=columns, left_out=table.left_out, notes=table.notes)


def _merge_or_check_repeated_images(
    dataset: LabeledDataset, table: LabelTable, options: DataOptions
) -> LabeledDataset:
    """Merge an image's rows if multilabel. Otherwise, accept a few conflicts as label errors."""
    ids: dict[Path, int] = {}
    image_ids = torch.tensor([ids.setdefault(path, len(ids)) for path in dataset.paths or []])
    image_count = len(ids)
    if image_count == len(dataset):
        return dataset
    if dataset.task == "multilabel":
        rows = torch.arange(len(dataset))
        first_rows = torch.full((image_count,), len(rows))
        first_rows.scatter_reduce_(0, image_ids, rows, "amin")
        merged = dataset.subset(first_rows)
        tag_counts = torch.zeros_like(merged.targets).index_add(0, image_ids, dataset.targets)
        return replace(merged, targets=tag_counts.clamp(max=1))
    if dataset.task == "classification" and options.task is None:
        distinct_pairs = torch.stack([image_ids, dataset.targets]).unique(dim=1)
        conflict_count = int((distinct_pairs[0].bincount() > 1).sum())
        if conflict_count > max(1, 0.1 * image_count):
            raise table.make_table_error(
                f"{conflict_count:,} images have several rows with different labels. Pass --task "
                "multilabel to merge them, or --task classification to keep each row."
            )
    return dataset


def list_table_files(directory: Path) -> list[Path]:
    files = (file for file in directory.iterdir() if file.suffix.lower() in TABLE_SUFFIXES)
    return sorted(file for file in files if file.is_file() and file.name[0] not in ".~")


def find_hugging_face_metadata_files(root: Path) -> list[Path]:
    """Return the ``metadata`` tables in ``root``, or else those in its split directories."""
    entries = sorted(root.iterdir())
    if (root / "data").is_dir():
        entries += sorted((root / "data").iterdir())
    split_directories = [
        path for path in entries if path.is_dir() and find_split_in_name(path.name)
    ]
    for directories in ([root], split_directories):
        tables = [file for directory in directories for file in list_table_files(directory)]
        if files := [file for file in tables if file.stem == "metadata"]:
            return files
    return []


def read_hugging_face_metadata(root: Path, files: list[Path], options: DataOptions) -> LabelTable:
    """Concatenate the tables. Without a `split` column, directory names define the splits."""
    tables = [read_label_table(file, options) for file in files]
    columns: dict[str, list[str]] = {name: [] for table in tables for name in table.columns}
    merged = LabelTable(", ".join(map(str, files)), tables[0].path_column, [], columns, [])
    splits = []
    for file, table in zip(files, tables, strict=True):
        merged.paths += table.paths
        merged.locations += table.locations
        merged.left_out |= table.left_out
        for name, cells in merged.columns.items():
            cells += table.columns.get(name, [""] * len(table.paths))
        for path in table.paths:
            parents = path.parts[len(root.parts) : -1] if file.parent == root else file.parts[-2:-1]
            split = find_split_in_name(parents[0]) if parents else None
            splits.append(split or "")
    if all(splits):
        merged.columns.setdefault("split", splits)
    if len(set(merged.paths)) < sum(len(set(table.paths)) for table in tables):
        raise merged.make_table_error("these tables list the same images. Pass one of them.")
    return merged
