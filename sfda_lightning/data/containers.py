"""Look inside the objects that hold samples: data frames, loaders, splits and dataset wrappers.

Hugging Face and Polars objects are recognized by their attributes, so neither is imported.
"""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from sfda_lightning.runtime.batches import unpack_inputs_and_labels

ACCEPTED_TYPES = (
    "a directory, a table file, a DataFrame, a dataset, a DataLoader, or a dict of splits such as "
    "a DatasetDict"
)
_MAX_ITERABLE_ITEMS = 100_000
_WHOLE_DATASET_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)


def convert_to_data_frame(data: Any) -> Any | None:
    """Return a pandas, Polars or Arrow table as a pandas DataFrame, and anything else as None."""
    if not hasattr(data, "columns"):
        return None
    if hasattr(data, "iloc"):
        return data
    return data.to_pandas() if hasattr(data, "to_pandas") else None


def is_table_of_files(data: Any) -> bool:
    """Whether this is a data frame that names its samples, and has no images or arrays in cells."""
    frame = convert_to_data_frame(data)
    if frame is None:
        return False
    return not any(_is_in_memory_sample(cell) for row in frame.head(1).to_numpy() for cell in row)


def _is_in_memory_sample(cell: Any) -> bool:
    return hasattr(cell, "getbands") or getattr(cell, "ndim", 0) > 1


def is_split_mapping(data: Any) -> bool:
    return isinstance(data, Mapping) and all(isinstance(key, str) for key in data)


def convert_to_datasets_by_name(data: Any) -> dict[str, Any]:
    """Return a map-style dataset for each key of a dict of splits, or one under the key ""."""
    parts = data if is_split_mapping(data) else {"": data}
    return {str(name): _convert_to_map_style(part, str(name)) for name, part in parts.items()}


def _convert_to_map_style(data: Any, split_name: str) -> Any:
    if isinstance(data, DataLoader):
        data = _get_loader_dataset(data)
    if (frame := convert_to_data_frame(data)) is not None:
        return frame.astype(object).where(frame.notna(), None).to_dict("records")
    is_map_style = isinstance(data, Sized) and hasattr(data, "__getitem__")
    is_other_container = isinstance(data, str | bytes | set) or hasattr(data, "iloc")
    if (
        is_other_container
        or is_split_mapping(data)
        or not (is_map_style or isinstance(data, Iterable))
    ):
        location = f" under the key {split_name!r}" if split_name else ""
        raise TypeError(f"`data` must be {ACCEPTED_TYPES}, got {type(data).__name__}{location}.")
    if is_map_style and not isinstance(data, IterableDataset):
        return data
    items = _BufferedDataset(islice(data, _MAX_ITERABLE_ITEMS + 1))
    items.classes = getattr(data, "classes", None)
    items.features = getattr(data, "features", None)
    if len(items) > _MAX_ITERABLE_ITEMS:
        raise ValueError(
            "An iterable dataset is held in memory, and must have at most "
            f"{_MAX_ITERABLE_ITEMS:,} items. Pass a subset of it, or a map-style dataset."
        )
    return items


class _BufferedDataset(list):
    """The items of an iterable dataset, with the attributes that name its classes."""

    classes: Any = None
    features: Any = None


def _get_loader_dataset(loader: DataLoader) -> Any:
    """Return the items that the loader draws from. Its order and batching do not matter."""
    sampler: Any = loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
        if isinstance(loader.dataset, IterableDataset) or type(sampler) in _WHOLE_DATASET_SAMPLERS:
            return loader.dataset
    if type(sampler) is torch_data.SubsetRandomSampler:
        sampler = sampler.indices
    if loader.batch_size and (isinstance(sampler, Sequence) or hasattr(sampler, "tolist")):
        return Subset(loader.dataset, sorted(set(map(int, sampler))))
    received = "`batch_size=None`" if sampler is None else f"a {type(sampler).__name__}"
    raise TypeError(
        f"Cannot tell which samples a DataLoader with {received} yields. Pass its `.dataset`, or a "
        "`Subset` of it."
    )


def list_item_origins(dataset: Any) -> list[tuple[Any, int]]:
    """Return each item's innermost dataset and its index there, through nested wrappers."""
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        origins = list_item_origins(dataset.dataset)
        return [origins[index] for index in dataset.indices]
    is_concatenation = isinstance(dataset, ConcatDataset)
    if is_concatenation and type(dataset).__getitem__ is ConcatDataset.__getitem__:
        return [origin for part in dataset.datasets for origin in list_item_origins(part)]
    return [(dataset, index) for index in range(len(dataset))]


def get_declared_class_names(dataset: Any, label_key: str | None) -> tuple[str, ...] | None:
    """Return the names in a Hugging Face ``ClassLabel``, or else in a ``classes`` attribute."""
    names = None if label_key else getattr(dataset, "classes", None)
    if feature := get_label_feature(dataset, label_key):
        names = getattr(getattr(feature, "feature", feature), "names", names)
    return None if names is None or not isinstance(names, Iterable) else tuple(map(str, names))


def get_label_feature(dataset: Any, label_key: str | None) -> Any | None:
    """Return the Hugging Face feature type of the labels. That of a list has a ``feature``."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return None
    if label_key:
        return features.get(label_key)
    pair = unpack_inputs_and_labels(features, None)
    return pair and pair[1]
