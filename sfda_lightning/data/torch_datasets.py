"""Read datasets, loaders and dicts of splits as ``Splits``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import ConcatDataset

from sfda_lightning.data.containers import (
    convert_to_datasets_by_name,
    get_declared_class_names,
    get_label_feature,
    list_item_origins,
)
from sfda_lightning.data.dataset_labels import ClassNames, EncodedLabels, encode_item_labels
from sfda_lightning.data.group_names import collect_group_names, encode_group_values
from sfda_lightning.data.labeled_dataset import (
    LabeledDataset,
    SampleView,
    Splits,
    partition_by_split_name,
)
from sfda_lightning.data.modality import Modality
from sfda_lightning.data.names import find_split_in_name
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.table_io import convert_to_builtin
from sfda_lightning.runtime.batches import unpack_inputs_and_labels

_Row = dict[str, Any]  # an item's "label", and its "split" and "group" if it has them


def read_splits_from_torch_dataset(data: Any, options: DataOptions, modality: Modality) -> Splits:
    """Collect the labels, splits and groups of the items, without copying their samples."""
    options.reject_table_options("a dataset", "images", "path_column")
    roles = {"label": options.label, "split": options.split_column, "group": options.group_column}
    columns = {role: key for role, key in roles.items() if key}
    datasets, left_out = _select_labeled_splits(
        convert_to_datasets_by_name(data), options, modality
    )
    sources = SampleView(datasets, partial(_get_sample, options.label, modality))
    origins = list_item_origins(ConcatDataset(datasets.values()))
    rows = _read_item_rows(origins, options, modality)
    default_splits = [
        find_split_in_name(name) if options.split_column is None else None
        for name, dataset in datasets.items()
        for _ in range(len(dataset))
    ]

    labels = {index: row["label"] for index, row in enumerate(rows) if row["label"] is not None}
    if not labels:
        raise ValueError(f"None of the dataset's {len(rows):,} items has a label.")
    labels, class_names = _align_class_indices(labels, origins, options.label)
    are_index_lists = hasattr(get_label_feature(origins[0][0], options.label), "feature")
    encoded = encode_item_labels(
        labels, sources.names, class_names, options, are_index_lists and bool(class_names)
    )
    groups = None
    group_names: dict[int, dict[str, str]] = {}
    if any("group" in row for row in rows):
        column = columns.setdefault("group", "group")
        groups = encode_group_values(rows[index].get("group") for index in encoded.indices)
        group_names = collect_group_names({column: [row.get("group") for row in rows]})
    labeled = LabeledDataset(
        sources,
        torch.tensor(encoded.indices),
        encoded.targets,
        encoded.classes,
        groups,
        encoded.task,
        group_names=group_names,
        class_aliases=_select_class_aliases(data, encoded, options),
    )
    split_names = [
        _parse_split_name_or_raise(rows[index].get("split", default_splits[index] or "train"))
        for index in encoded.indices
    ]
    unlabeled = sorted(set(range(len(rows))) - set(encoded.indices))
    left_out |= {sources.names[index]: "no label" for index in unlabeled}
    splits = partition_by_split_name(labeled, split_names)
    return replace(splits, columns=columns, left_out=left_out, notes=encoded.notes)


def _select_labeled_splits(
    datasets: dict[str, Any], options: DataOptions, modality: Modality
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the datasets to read, and the reason for leaving out each of the others."""
    datasets = {name: dataset for name, dataset in datasets.items() if len(dataset)}
    if not datasets:
        raise ValueError("The dataset is empty: `data` must have at least one item.")
    if len(datasets) == 1 or options.split_column is not None:
        return datasets, {}
    if not {"train", "val"} & set(map(find_split_in_name, datasets)):
        raise ValueError(
            f"The keys of `data` must name splits such as train and test, got {list(datasets)}. "
            "Pass one of its values, or split_column='' to pool them."
        )
    left_out = {}
    for name, dataset in datasets.items():
        split = find_split_in_name(name)
        if split is None:
            left_out[name] = "not a train, val or test split"
        elif split == "test" and not _has_labels(dataset, options.label, modality):
            left_out[name] = "no label"
    return {name: dataset for name, dataset in datasets.items() if name not in left_out}, left_out


def _has_labels(dataset: Any, label_option: str | None, modality: Modality) -> bool:
    try:
        item = dataset[0]
    except OSError:
        return True
    if label_option and isinstance(item, Mapping):
        return label_option.split(",")[0] in item
    return unpack_inputs_and_labels(item, modality.input_keys) is not None


def _read_item_rows(
    origins: list[tuple[Any, int]], options: DataOptions, modality: Modality
) -> list[_Row]:
    rows: list[_Row] = []
    for dataset, index in origins:
        try:
            rows.append(_read_item_row(dataset, index, options, modality))
        except OSError:
            rows.append({})
    if not any(rows):
        raise ValueError(f"None of the dataset's {len(rows):,} items can be read.")
    # Decoding skips and reports an unreadable item later, so any valid row can replace it.
    placeholder = next(filter(None, rows))
    return [row or placeholder for row in rows]


def _read_item_row(dataset: Any, index: int, options: DataOptions, modality: Modality) -> _Row:
    keys = {"split": options.split_column, "group": options.group_column}
    # A subclass may relabel its items, and then `targets` would be wrong.
    is_torchvision = type(dataset).__module__.startswith("torchvision.")
    has_targets = is_torchvision and hasattr(dataset, "targets") and not dataset.target_transform
    if has_targets and not options.label and not any(keys.values()):
        return {"label": dataset.targets[index]}  # without decoding the sample
    item = dataset[index]
    row = {"label": _unpack_sample_and_label(item, options.label, modality)[1]}
    is_class_label = hasattr(get_label_feature(dataset, options.label), "names")
    if is_class_label and convert_to_builtin(row["label"]) == -1:  # Hugging Face's "no label"
        row["label"] = None
    if options.group_column is None and isinstance(item, Mapping) and "group" in item:
        row["group"] = item["group"]
    return row | {role: _get_dataset_item_field(item, key) for role, key in keys.items() if key}


def _align_class_indices(
    labels: dict[int, Any], origins: list[tuple[Any, int]], label_key: str | None
) -> tuple[dict[int, Any], ClassNames | None]:
    """Return the labels and one list of class names, though each dataset numbers its own."""
    datasets = {id(origins[index][0]): origins[index][0] for index in labels}
    names = {key: get_declared_class_names(dataset, label_key) for key, dataset in datasets.items()}
    for index, label in labels.items():
        if _is_relabeled(*origins[index], label):
            names[id(origins[index][0])] = None
    distinct = set(names.values())
    if len(distinct - {None}) < 2:
        return labels, distinct.pop() if len(distinct) == 1 else None

    merged = tuple(sorted({name for classes in distinct for name in classes or ()}))
    merged_indices = {name: index for index, name in enumerate(merged)}
    aligned = {}
    for index, label in labels.items():
        classes: Sequence[str] = names[id(origins[index][0])] or ()
        class_id = convert_to_builtin(label)
        if not isinstance(class_id, int) or not 0 <= class_id < len(classes):
            raise ValueError(
                "The datasets in `data` have different class lists, so each label must be an index "
                f"into its own dataset's list, got {class_id!r}. Give them the same class list."
            )
        aligned[index] = merged_indices[classes[class_id]]
    return aligned, merged


def _select_class_aliases(data: Any, encoded: EncodedLabels, options: DataOptions) -> ClassNames:
    """Return the other names that a checkpoint may have: ``data.classes``, or else the integers."""
    declared = None if options.label else getattr(data, "classes", None)
    if declared is None or encoded.task != "classification":
        return encoded.class_aliases
    names = {str(index): str(name) for index, name in enumerate(declared)}
    return tuple(names.get(alias, alias) for alias in encoded.class_aliases)


def _is_relabeled(dataset: Any, index: int, label: Any) -> bool:
    """Whether a ``target_transform`` changed the class index, so that ``classes`` misnames it."""
    if not getattr(dataset, "target_transform", None) or not hasattr(dataset, "targets"):
        return False
    class_id = convert_to_builtin(label)
    return isinstance(class_id, int) and class_id != convert_to_builtin(dataset.targets[index])


def _get_sample(label_option: str | None, modality: Modality, item: Any) -> Any:
    return _unpack_sample_and_label(item, label_option, modality)[0]


def _parse_split_name_or_raise(value: Any) -> str:
    if (split := find_split_in_name(str(value))) is None:
        raise ValueError(f"The values of `split_column` must be train, val or test, got {value!r}.")
    return split


def _convert_named_tuple_to_dict(item: Any) -> Any:
    return item._asdict() if hasattr(item, "_asdict") else item


def _get_dataset_item_field(item: Any, key: str) -> Any:
    fields = _convert_named_tuple_to_dict(item)
    if not isinstance(fields, Mapping) or key not in fields:
        keys = list(fields) if isinstance(fields, Mapping) else "none, as they are not dicts"
        raise ValueError(f"The dataset's items have no key {key!r}. Their keys are {keys}.")
    return fields[key]


def _unpack_sample_and_label(
    item: Any, label_option: str | None, modality: Modality
) -> tuple[Any, Any]:
    """Return an item's sample and label. ``label_option`` has comma-separated keys."""
    if label_option:
        label_keys = label_option.split(",")
        labels = [_get_dataset_item_field(item, key) for key in label_keys]
        fields = _convert_named_tuple_to_dict(item)
        item = {key: value for key, value in fields.items() if key not in label_keys}
        item["label"] = labels if len(labels) > 1 else labels[0]
    pair = unpack_inputs_and_labels(item, modality.input_keys)
    if pair is None:
        raise TypeError(
            "Each item of the dataset must be (image, label), or a dict with `image` and `label`, "
            f"got {list(item) if isinstance(item, Mapping) else type(item).__name__}. Pass "
            "another key as `label`."
        )
    return pair
