"""Convert duplicate groups and held-out predictions to findings that name the samples."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.duplicates import (
    find_duplicate_sources,
    find_duplicates_with_mixed_labels,
)
from sfda_lightning.data.labeled_dataset import encode_names_as_indices
from sfda_lightning.functional import SFDAResult
from sfda_lightning.probing.label_issues import LabelIssues

_MAX_EXAMPLES_PER_PAIR = 8


def collect_duplicate_findings(
    dataset: LabeledDataset, duplicate_ids: Tensor, digests: dict[int, str], split_names: list[str]
) -> dict[str, Any]:
    """Return ``leaks``, ``near_copies`` and ``conflicting_labels``. Samples are in split order."""
    members = defaultdict(list)
    for index, duplicate_id in enumerate(duplicate_ids.tolist()):
        members[duplicate_id].append(index)
    groups = [indices for indices in members.values() if len(indices) > 1]
    conflicting_ids = set(
        find_duplicates_with_mixed_labels(duplicate_ids, dataset.targets).tolist()
    )
    names = dataset.sample_names
    duplicates, conflicts = [], []
    for indices in sorted(groups, key=len, reverse=True):
        paths = [names[index] for index in indices]
        is_exact = len({digests[index] for index in indices}) == 1
        duplicates.append({"paths": paths, "exact": is_exact})
        if int(duplicate_ids[indices[0]]) in conflicting_ids:
            labels = [_format_sample_label(dataset, index) for index in indices]
            conflicts.append({"paths": list(paths), "labels": labels})
    leaks = _find_cross_split_leaks(dataset, duplicate_ids, digests, split_names)
    return {"leaks": leaks, "near_copies": duplicates, "conflicting_labels": conflicts}


def _find_cross_split_leaks(
    dataset: LabeledDataset, duplicate_ids: Tensor, digests: dict[int, str], split_names: list[str]
) -> list[dict[str, str]]:
    """Pair each sample with its first match in an earlier split, by the strictest kind of match."""
    indices = torch.arange(len(dataset))
    is_readable = torch.isin(indices, torch.tensor(list(digests)))
    digest_ids, _ = encode_names_as_indices([digests.get(i, "") for i in indices.tolist()])
    names = dataset.sample_names
    leaks = []
    for split in list(dict.fromkeys(split_names))[1:]:
        is_earlier = is_readable & (indices < split_names.index(split))
        sources_by_kind = {
            "copy": find_duplicate_sources(dataset, digest_ids, is_earlier).tolist(),
            "near copy": find_duplicate_sources(dataset, duplicate_ids, is_earlier).tolist(),
            "group": _find_group_sources(dataset, is_earlier),
        }
        for index in sorted(i for i in digests if split_names[i] == split):
            for kind, sources in sources_by_kind.items():
                if (source := sources[index]) >= 0:
                    leak = {"path": names[index], "split": split, "kind": kind}
                    leak |= {"source": names[source], "source_split": split_names[source]}
                    leaks.append(leak)
                    break
    return leaks


def _find_group_sources(dataset: LabeledDataset, is_seen: Tensor) -> list[int]:
    """Return the index of the first seen sample in each sample's group, or else -1."""
    if dataset.groups is None:
        return [-1] * len(dataset)
    groups = dataset.groups.tolist()
    first_indices = {groups[index]: index for index in reversed(is_seen.nonzero()[:, 0].tolist())}
    return [first_indices.get(group, -1) for group in groups]


def _format_sample_label(dataset: LabeledDataset, index: int) -> str:
    target: Any = dataset.targets[index].tolist()
    if dataset.task == "classification":
        return dataset.classes[target]
    if dataset.task == "regression":
        return ", ".join(f"{value:g}" for value in target)
    return "|".join(name for name, is_set in zip(dataset.classes, target, strict=True) if is_set)


def collect_label_findings(
    dataset: LabeledDataset, details: SFDAResult, split_names: list[str]
) -> dict[str, Any]:
    """Return ``suspect_labels`` and ``confused_classes``, from a probe's held-out predictions."""
    assert details.predictions is not None
    issues = LabelIssues.from_probe_result(details, dataset.targets)
    names = dataset.sample_names
    suspects = zip(
        issues.suspect_indices, issues.suggested_classes, issues.confidences, strict=True
    )
    suspect_labels = [
        {
            "path": names[index],
            "split": split_names[index],
            "label": _format_sample_label(dataset, index),
            "suggested": dataset.classes[suggested],
            "confidence": confidence,
        }
        for index, suggested, confidence in suspects
    ]
    sample_pairs = torch.stack([dataset.targets, details.predictions.cpu()], 1).sort(1).values
    confused = []
    for *pair, count in issues.confused_pairs:
        indices = (sample_pairs == torch.tensor(pair)).all(1).nonzero()[:_MAX_EXAMPLES_PER_PAIR, 0]
        classes = [dataset.classes[label] for label in pair]
        paths = [names[index] for index in indices.tolist()]
        confused.append({"classes": classes, "count": count, "paths": paths})
    return {"labels_checked": True, "suspect_labels": suspect_labels, "confused_classes": confused}
