"""Summarize the data that was read, so that a wrong inference is visible before a run starts."""

import os
import sys
from collections import defaultdict
from typing import Any

from sfda_lightning.data.labeled_dataset import Splits
from sfda_lightning.data.names import format_truncated_list

_HEADINGS = {
    "classification": "Classes",
    "multilabel": "Labels",
    "regression": "Regression targets",
}
_MAX_LISTED_CLASSES = 30


def summarize_splits_as_dict(splits: Splits) -> dict[str, Any]:
    """Return the classes, counts and columns as builtins."""
    return {
        "classes": list(splits.train.classes),
        "splits": {name: len(dataset) for name, dataset in splits.datasets_by_split_name.items()},
        "columns": splits.columns,
        **next(iter(splits.datasets_by_split_name.values())).modality.get_decoding_settings(),
        "left_out": splits.left_out,
        "notes": splits.notes,
    }


def format_splits_summary(splits: Splits) -> str:
    """Return the classes, counts and columns as a few lines of text."""
    dataset = next(iter(splits.datasets_by_split_name.values()))
    counts = ", ".join(
        f"{len(split):,} {name}" for name, split in splits.datasets_by_split_name.items()
    )
    classes = format_truncated_list(dataset.classes, _MAX_LISTED_CLASSES)
    lines = [
        f"{dataset.modality.plural_noun.capitalize()}: {counts}",
        f"{_HEADINGS[dataset.task]} ({len(dataset.classes):,}): {classes}",
    ]
    if splits.columns:
        roles = ("path", "label", "split", "group") if "path" in splits.columns else splits.columns
        assignments = (f"{role} = {splits.columns.get(role, '(none)')}" for role in roles)
        lines.append(f"Columns: {'; '.join(assignments)}")
    lines += dataset.modality.describe_decoding_settings()
    lines += splits.notes
    names_by_reason = defaultdict(list)
    for name, reason in splits.left_out.items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        lines.append(f"Left out {len(names):,} ({reason}): {format_truncated_list(names, 3)}")
    return "\n".join(map(_escape_unprintable, lines))


def _escape_unprintable(text: str) -> str:
    """Keep file and class names from sending control sequences to the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_splits_description(splits: Splits) -> None:
    """Print the description to standard error, on rank zero only."""
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print(format_splits_summary(splits), file=sys.stderr, flush=True)
