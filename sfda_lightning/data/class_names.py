"""Decide which spellings name one class, within a dataset and between it and a model."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import combinations
from statistics import median

import torch

from sfda_lightning.data.cells import BOOLEANS, normalize_cell
from sfda_lightning.data.labeled_dataset import LabeledDataset, Splits
from sfda_lightning.data.names import casefold_class_name, format_truncated_list
from sfda_lightning.data.options import DataOptions
from sfda_lightning.data.rows import LabelTable

_MIN_SPELLING_RATIO = 0.1  # a spelling that is rarer than this, beside another, may be a typo
_MIN_CLASS_SIZE = 5
_MIN_RELATIVE_CLASS_SIZE = 2 / 3  # of the median class; a class split in two has at most 1/2
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_FLAG_PAIRS = ({"y", "n"}, {"t", "f"}, {"m", "f"})


def unify_table_spellings(
    table: LabelTable, label_sets: Sequence[Sequence[str]], options: DataOptions
) -> dict[str, str]:
    """Return the class of each spelling in the rows' labels, and add what was merged to the notes.

    Raises:
        ValueError: If two spellings may be one class or two, unless ``options.task`` is set.
    """
    keeps_ambiguous = bool(options.task)
    counts = Counter(label for labels in label_sets for label in labels)
    if not keeps_ambiguous:
        _reject_mixed_booleans(table, label_sets)
    groups = _group_spellings(counts)
    words = [spellings for spellings in groups if _are_spellings_of_one_word(spellings)]
    has_arbitrary_case = any(len(set(map(_split_into_words, group))) > 1 for group in words)
    is_flag_column = {label.lower() for label in counts} in _FLAG_PAIRS

    def is_one_class(spellings: list[str]) -> bool:
        if spellings in words and not _may_be_homographs(spellings, counts):
            return True
        is_frequent = counts[spellings[-1]] >= _MIN_SPELLING_RATIO * counts[spellings[0]]
        if is_frequent and _has_significant_case(spellings) and not is_flag_column:
            return False
        is_code = spellings not in words and sum(map(str.isalpha, spellings[0])) > 1
        if has_arbitrary_case and is_code:
            return True
        if keeps_ambiguous:
            return False
        row = next(row for row, labels in enumerate(label_sets) if spellings[-1] in labels)
        raise table.make_table_error(
            f"{spellings[-1]!r} and {spellings[0]!r} may be one class or two. Spell them alike, or "
            "keep them distinct with --task classification (for tags, --task multilabel).",
            row,
        )

    classes, notes = _merge_spellings(counts, is_one_class, options)
    table.notes += notes
    return classes


def _may_be_homographs(spellings: list[str], counts: Counter[str]) -> bool:
    """Whether words such as "Polish" and "polish" each have the rows of a whole class.

    If another name in ``counts`` also has several spellings, the cause is inconsistent typing.
    """
    differs_only_in_case = len(spellings) == 2 and spellings[0].lower() == spellings[1].lower()
    if not differs_only_in_case or len(_group_spellings(counts)) > 1:
        return False
    other_counts = [count for name, count in counts.items() if name not in spellings]
    min_count = _MIN_RELATIVE_CLASS_SIZE * median(other_counts or [0])
    return counts[spellings[1]] >= max(min_count, _MIN_CLASS_SIZE)


def _reject_mixed_booleans(table: LabelTable, label_sets: Sequence[Sequence[str]]) -> None:
    """Raise for a column of only booleans that has, say, both "yes" and "1"."""
    values = sorted({label.lower() for labels in label_sets for label in labels})
    flags = BOOLEANS | {"y": True, "t": True, "n": False, "f": False}
    if len(values) > 2 and flags.keys() >= set(values) and max(map(len, values)) > 1:
        raise table.make_table_error(
            f"{format_truncated_list(values)} may be two classes or {len(values)}. Spell them "
            "alike, or keep them distinct with --task classification."
        )


def unify_directory_spellings(
    labels: Sequence[str], split_names: Sequence[str], options: DataOptions
) -> tuple[dict[str, str], list[str]]:
    """Return the class of each spelling, and notes. Sibling directories AA and Aa stay distinct."""
    counts = Counter(labels)
    splits_by_label = defaultdict(set)
    for label, split in zip(labels, split_names, strict=True):
        splits_by_label[label].add(split)

    def is_one_class(spellings: list[str]) -> bool:
        if _are_spellings_of_one_word(spellings) and not _may_be_homographs(spellings, counts):
            return True
        pairs = combinations((splits_by_label[spelling] for spelling in spellings), 2)
        return len(spellings[0]) > 1 and all(first.isdisjoint(second) for first, second in pairs)

    return _merge_spellings(counts, is_one_class, options)


def _merge_spellings(
    counts: Counter[str], is_one_class: Callable[[list[str]], bool], options: DataOptions
) -> tuple[dict[str, str], list[str]]:
    """Map each set of spellings for which ``is_one_class`` holds to the most frequent one."""
    classes = {name: name for name in counts}
    summaries = defaultdict(list)
    for spellings in _group_spellings(counts):
        known_count = len(set(spellings).intersection(options.known_classes))
        if known_count < 2 and is_one_class(spellings):
            classes |= dict.fromkeys(spellings, spellings[0])
            summaries["Merged spellings"].append(" = ".join(spellings))
        else:
            summaries["Distinct spellings"].append(" / ".join(spellings))
    notes = [f"{title}: {format_truncated_list(groups)}" for title, groups in summaries.items()]
    return classes, notes


def _fold_spelling(name: str) -> str:
    name = normalize_cell(name)
    if re.fullmatch(r"[-+]?\d{1,20}(\.\d{1,8})?", name):
        return str(Decimal(name).normalize())
    return casefold_class_name(_remove_typing_artifacts(name)).casefold()


def _remove_typing_artifacts(name: str) -> str:
    """Replace full-width characters, and remove the period of "cat."."""
    return re.sub(r"(?<=[^\W\d_]{3})\.$", "", name.translate(_FULL_WIDTH_TO_ASCII))


def _group_spellings(counts: Counter[str]) -> list[list[str]]:
    """Return each set of names that fold to the same text, with the most frequent name first."""
    groups = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        groups[_fold_spelling(name)].append(name)
    return [spellings for spellings in groups.values() if len(spellings) > 1]


def _split_into_words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+|\d+", name))


def _are_spellings_of_one_word(spellings: list[str]) -> bool:
    """Whether the names differ only in separators, or as "cat", "Cat" and "CAT" do."""
    if len({name == _remove_typing_artifacts(name) for name in spellings}) > 1:
        return False
    for first, second in combinations(set(map(_split_into_words, spellings)), 2):
        differing = set(first) ^ set(second)
        has_usual_case = all(
            word.islower() or word.isupper() or word.istitle() for word in differing
        )
        if not has_usual_case or not any(map(_is_word, differing)):
            return False
    return True


def _is_word(text: str) -> bool:
    """Whether this is a word, and not a symbol or a code such as "Aa" or "AABB"."""
    letters = text.lower()
    is_doubled = letters[::2] == letters[1::2] or len(set(letters)) == 1
    return letters in ("no", "ok") or (len(letters) > 2 and not is_doubled)


def _has_significant_case(spellings: list[str]) -> bool:
    """Whether no habit of typing explains the spellings, as for "a" and "A", or "AA" and "Aa"."""
    capitalized = [name for name in spellings if name != name.lower()]
    is_code = not _is_word(spellings[0])
    return len(spellings[0]) == 1 == len(capitalized) or (is_code and len(capitalized) > 1)


def match_class_names(dataset: LabeledDataset, names: Sequence[str]) -> list[int]:
    """Return each class's index in ``names``, or -1: by name, by spelling, or by its aliases."""
    exact = {name: index for index, name in enumerate(names)}
    folded: dict[str, int] = {}
    for name, index in exact.items():
        key = _fold_spelling(name) if len(name) > 1 or name.isdecimal() else f"\0{name}"
        folded[key] = -1 if key in folded else index
    indices = [exact.get(name, folded.get(_fold_spelling(name), -1)) for name in dataset.classes]
    alias_indices = [exact.get(alias, -1) for alias in dataset.class_aliases]
    return alias_indices if alias_indices and -1 in indices and -1 not in alias_indices else indices


def relabel_with_stored_classes(splits: Splits, names: Sequence[str] | None) -> Splits:
    """Return ``splits`` with a checkpoint's class list, or unchanged if the classes are others."""
    if names is None or tuple(names) == splits.train.classes:
        return splits
    indices = torch.tensor(match_class_names(splits.train, names))
    if indices.unique().tolist() != list(range(len(names))):
        return splits
    datasets = {}
    for split, dataset in splits.datasets_by_split_name.items():
        if dataset.task == "classification":
            targets = indices[dataset.targets]
        else:
            targets = dataset.targets.new_zeros(len(dataset), len(names))
            columns = indices.expand_as(dataset.targets)
            targets.scatter_reduce_(1, columns, dataset.targets, "amax", include_self=False)
        datasets[split] = replace(dataset, targets=targets, classes=tuple(names), class_aliases=())
    notes = splits.notes if len(names) == len(splits.train.classes) else []  # else outdated
    return replace(splits, **datasets, notes=notes)  # type: ignore[arg-type]
