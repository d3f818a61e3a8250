"""Detect segmentation masks that are stored among photographs."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from sfda_lightning.data.files import select_evenly_spaced
from sfda_lightning.data.names import find_segmentation_mask_keyword

_SAMPLE_FILE_COUNT = 9
_MAX_COLOR_COUNT = 8
_MIN_COVERED_FRACTION = 0.95
_STEM_WITH_ADDED_WORD = re.compile(r"(?P<base>.+)[-_. ](?P<word>[^\W\d_]+)[-_]?\d*")


def find_segmentation_mask_files(files: list[Path], root: Path) -> set[Path]:
    """Return the files that are named like masks and have few colors, unless the rest do too.

    The name is insufficient, since a class may be called "mask". One sample of files decides for
    all the files with the same naming pattern.
    """
    groups = _group_files_by_mask_name_pattern(files, root)
    if len(groups) < 2:
        return set()
    is_mask_like = {
        pattern: _most_images_have_few_colors(group) for pattern, group in groups.items()
    }
    if is_mask_like.get(None, all(is_mask_like.values())):  # a dataset of drawings
        return set()
    return {file for pattern, group in groups.items() if is_mask_like[pattern] for file in group}


def _group_files_by_mask_name_pattern(
    files: list[Path], root: Path
) -> dict[str | None, list[Path]]:
    """Group by mask marker and extension, as in "seg.png". Unmarked files have the key None."""
    names = [(file.parts[len(root.parts) : -1], file.stem, file.suffix) for file in files]
    suffixes = defaultdict(set)
    for parents, stem, suffix in names:
        suffixes[parents, stem].add(suffix)
    groups = defaultdict(list)
    for file, (parents, stem, suffix) in zip(files, names, strict=True):
        marker = next(
            filter(find_segmentation_mask_keyword, parents), None
        ) or find_segmentation_mask_keyword(stem)
        # A mask may also have another image's name, with an added word or another extension.
        match = _STEM_WITH_ADDED_WORD.fullmatch(stem)
        if not marker and match and (parents, match["base"]) in suffixes:
            marker = match["word"]
        elif not marker and len(suffixes[parents, stem]) > 1:
            marker = ""
        groups[None if marker is None else marker + suffix].append(file)
    return groups


def _most_images_have_few_colors(files: list[Path]) -> bool:
    """Whether a few colors cover nearly every pixel, in most of the sampled files."""
    sample = select_evenly_spaced(files, _SAMPLE_FILE_COUNT)
    vote_count = 0
    for file in sample:
        try:
            with Image.open(file) as image:
                resized = image.resize((64, 64), Image.Resampling.NEAREST)
        except Exception:  # decoding reports the file later
            continue
        pixels = np.asarray(resized).reshape(64 * 64, -1)
        _, color_counts = np.unique(pixels, axis=0, return_counts=True)
        covered_count = np.sort(color_counts)[-_MAX_COLOR_COUNT:].sum()
        vote_count += covered_count >= _MIN_COVERED_FRACTION * len(pixels)
    return 2 * vote_count > len(sample)
