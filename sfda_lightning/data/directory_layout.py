"""Infer from directory names alone which directories are splits and which are classes."""

import re
from collections import defaultdict
from pathlib import Path

from sfda_lightning.data.names import (
    find_split_in_name,
    format_truncated_list,
    parse_split_name,
    split_name_into_words,
    strip_case_and_punctuation,
)
from sfda_lightning.data.options import DataOptions

RelativeDirectory = tuple[str, ...]  # path components, such as ("train", "cat")
# Each directory of samples, mapped to its split and its class path: the components that are left
# without the split and any wrapper. ("archive", "train", "cat") maps to ("train", ("cat",)).
Layout = dict[RelativeDirectory, tuple[str, RelativeDirectory]]
# Each directory of samples, mapped to its trailing components that are not yet interpreted.
_Subpaths = dict[RelativeDirectory, RelativeDirectory]

_NON_CLASS_NAME = re.compile(
    r"(images?|imgs?|unsorted)\d*|unlabell?ed\w*|(images?|data)?(fold|part|batch)\d+"
)


class NoClassDirectoriesError(ValueError):
    """The directory names do not define classes."""


def infer_directory_splits_and_classes(
    root: Path, directories: list[RelativeDirectory], class_level: slice, options: DataOptions
) -> Layout:
    """Return the split and class path of the ``directories`` that have a class."""
    subpaths = {directory: directory for directory in directories if directory}
    while (wrapper := _find_common_parent_directory(subpaths)) and not parse_split_name(wrapper):
        root /= wrapper
        subpaths = _strip_first_path_component(subpaths)
    top_levels: dict[str, _Subpaths] = defaultdict(dict)
    for directory, subpath in subpaths.items():
        top_levels[subpath[0]][directory] = subpath[1:]

    layout = _parse_split_and_class_from_paths(root, top_levels, options)
    layout = _match_class_dirs_across_splits(root, layout, class_level)
    if options.label is None:
        _reject_nested_classes(root, layout)
        class_names = sorted({class_path[0] for _, class_path in layout.values()})
        _reject_split_named_classes(root, class_names)
        _reject_generic_directory_names(root, class_names)
    return layout


def _find_common_parent_directory(subpaths: _Subpaths) -> str | None:
    """Return the directory that only wraps several others, as in an unpacked archive."""
    first_components = {subpath[0] for subpath in subpaths.values()}
    nested_paths = {subpath[1:] for subpath in subpaths.values() if len(subpath) > 1}
    is_wrapped = len(first_components) == 1 and len(nested_paths) > 1
    return first_components.pop() if is_wrapped else None


def _strip_first_path_component(subpaths: _Subpaths) -> _Subpaths:
    return {directory: subpath[1:] for directory, subpath in subpaths.items() if len(subpath) > 1}


def _parse_split_and_class_from_paths(
    root: Path, top_levels: dict[str, _Subpaths], options: DataOptions
) -> Layout:
    """Interpret each path as SPLIT/CLASS, as CLASS/SPLIT, or else as a training CLASS."""
    infers_splits = options.split_column != ""
    splits = _find_split_directories(root, top_levels, options) if infers_splits else {}
    all_have_subdirectories = all(any(subpaths.values()) for subpaths in top_levels.values())
    layout: Layout = {}
    for name, subpaths in top_levels.items():
        nested = {directory: subpath for directory, subpath in subpaths.items() if subpath}
        if name in splits:
            layout |= {directory: (splits[name], subpath) for directory, subpath in nested.items()}
        elif "train" not in splits.values():  # the siblings of train/ are not classes
            contains_splits = all(parse_split_name(subpath[0]) for subpath in nested.values())
            is_class_first = infers_splits and all_have_subdirectories and contains_splits
            for directory, subpath in subpaths.items():
                split = parse_split_name(subpath[0]) if is_class_first and subpath else None
                class_path = (name, *subpath[1:]) if split else (name, *subpath)
                layout[directory] = (split or "train", class_path)
    return layout


def _find_split_directories(
    root: Path, top_levels: dict[str, _Subpaths], options: DataOptions
) -> dict[str, str]:
    """Return the split of each top-level directory that is one.

    Classes can have names such as "train" and "test_tube", so a split must also contain classes.
    """
    candidates = {name: split for name in top_levels if (split := find_split_in_name(name))}
    classes = {
        name: {
            strip_case_and_punctuation(subpath[-1])
            for subpath in top_levels[name].values()
            if subpath
        }
        for name in candidates
    }
    splits = {}
    for name, split in candidates.items():
        is_named_split = parse_split_name(name) and (classes[name] or options.split_column)
        overlaps = [classes[name] & classes[other] for other in candidates if other != name]
        if is_named_split or any(len(overlap) > 1 for overlap in overlaps):
            splits[name] = split

    training = [name for name, split in splits.items() if split == "train"]
    siblings = [name for name in top_levels if name not in splits]
    # The siblings of train/ may be classes, unless the option or a second split rules that out.
    is_confirmed = options.split_column or len(splits) > 1 or any(map(parse_split_name, siblings))
    if len(training) > 1 or (training and siblings and not is_confirmed):
        raise ValueError(
            f"Cannot infer whether {root / training[0]} is the training split or a class with "
            f"subdirectories, beside {format_truncated_list(training[1:] + siblings)}. If it is "
            f"the split, pass it instead of {root}. If it is a class, pass --split-column ''."
        )
    return splits


def _match_class_dirs_across_splits(root: Path, layout: Layout, class_level: slice) -> Layout:
    """Strip the wrappers inside each split, and drop the unlabeled held-out directories."""
    aligned: Layout = {}
    known_classes: set[str] = set()  # those of the first split that has any
    for split in ("train", "val", "test"):
        subpaths = {directory: path for directory, (name, path) in layout.items() if name == split}
        while (wrapper := _find_common_parent_directory(subpaths)) and strip_case_and_punctuation(
            wrapper
        ) not in known_classes:
            subpaths = _strip_first_path_component(subpaths)
        labels = {
            directory: strip_case_and_punctuation("/".join(subpath[class_level]))
            for directory, subpath in subpaths.items()
        }
        classes = set(labels.values())
        known_classes = known_classes or classes
        unknown = classes - known_classes
        # A split's only directory is no class if its name is unknown, as in test/unknown/.
        unlabeled = {
            name for name in unknown if len(classes) == 1 or _NON_CLASS_NAME.fullmatch(name)
        }
        if unknown == classes and unlabeled != classes:
            raise ValueError(
                f"The {split} directories in {root} ({format_truncated_list(sorted(unknown))}) "
                f"match no training class ({format_truncated_list(sorted(known_classes))}). "
                "Rename them to match, or pass only the training directory."
            )
        for directory, subpath in subpaths.items():
            if labels[directory] not in unlabeled:
                aligned[directory] = (split, subpath)
    return aligned


def _reject_nested_classes(root: Path, layout: Layout) -> None:
    """Raise if a class directory has several subdirectories, which could be the classes."""
    subdirectories: dict[str, set[str]] = {path[0]: set() for _, path in layout.values()}
    for _, class_path in layout.values():
        if len(class_path) > 1:
            subdirectories[class_path[0]].add("/".join(class_path[1:]))
    names = sorted(subdirectories)
    for name in names:
        if len(subdirectories[name]) > 1:
            raise ValueError(
                f"{root} has directories ({format_truncated_list(names)}) with subdirectories "
                f"({format_truncated_list(sorted(subdirectories[name]))}), and either could be the "
                "classes. Pass --label folder, --label subfolder or --label folder/subfolder. If "
                f"the directories are versions or folds of one dataset, pass one instead of {root}."
            )


def _reject_split_named_classes(root: Path, names: list[str]) -> None:
    """Raise if a class could be an unlabeled split, as test/ beside cat/ and dog/ could."""
    plausible_classes = {"train", "training", "dev"}  # a train is also a vehicle
    if any(
        strip_case_and_punctuation(name)[1:].endswith("valid") for name in names
    ):  # such as "invalid"
        plausible_classes.add("valid")
    split_names = list(filter(parse_split_name, names))
    ambiguous = [
        name for name in split_names if strip_case_and_punctuation(name) not in plausible_classes
    ]
    if ambiguous and len(split_names) < len(names):
        raise ValueError(
            f"{root / ambiguous[0]} may be an unlabeled split or a class. To leave it out, pass "
            "--split-column folder. To read it as a class, pass --label folder."
        )


def _reject_generic_directory_names(root: Path, names: list[str]) -> None:
    """Raise for names such as "images" and "fold1", or "cats_train" beside "cats_test"."""
    ambiguous = [
        name for name in names if _NON_CLASS_NAME.fullmatch(strip_case_and_punctuation(name))
    ]
    names_with_split = list(filter(find_split_in_name, names))
    stems = {
        tuple(word for word in split_name_into_words(name) if not parse_split_name(word))
        for name in names_with_split
    }
    if len(stems) < len(names_with_split):
        ambiguous += names_with_split
    if ambiguous and len(names) > 1:
        raise NoClassDirectoriesError(
            f"{root} must have at least two class directories, and "
            f"{format_truncated_list(ambiguous)} may not be classes. Move what is not a class, or "
            "pass --label folder to read every directory as a class."
        )
