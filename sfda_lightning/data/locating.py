"""Resolve a table's cells to image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sfda_lightning.data.files import has_image_suffix, walk_files
from sfda_lightning.data.names import (
    find_segmentation_mask_keyword,
    find_split_in_name,
    format_truncated_list,
    normalize_unicode,
    parse_split_name,
    strip_case_and_punctuation,
)

_MAX_SEARCH_DEPTH = 3


class ImageLocator:
    """Resolves a cell relative to ``root``. If ``recursive``, also as the tail of a path below."""

    def __init__(self, root: Path, recursive: bool = False) -> None:
        self.root = root
        self._files_by_tail: dict[str, list[Path]] = defaultdict(list)
        for file in _iter_image_files(root) if recursive else ():
            parts = file.parts[len(root.parts) :]
            for start in range(len(parts)):
                tail = normalize_unicode("/".join(parts[start:]))
                self._files_by_tail[_lowercase_image_extension(tail)].append(file)
                self._files_by_tail[tail.rpartition(".")[0]].append(file)

    def join_cell_to_root_directory(self, cell: str) -> Path:
        return self.root / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111

    def find_files_matching_cell(self, cell: str) -> list[Path]:
        """Return the files that ``cell`` can refer to, with either slash and in NFC or NFD."""
        spellings = [cell]
        if not cell.isascii():
            spellings += [unicodedata.normalize(form, cell) for form in ("NFC", "NFD")]
        for path in map(self.join_cell_to_root_directory, spellings):
            if os.path.isfile(path):  # noqa: PTH113 - never raises, whatever the text
                return [path]
        tail = _lowercase_image_extension(
            normalize_unicode(cell.replace("\\", "/")).removeprefix("./")
        )
        if re.match("(.:)?/", tail):  # an absolute path from another machine
            while "/" in tail and tail not in self._files_by_tail:
                tail = tail.partition("/")[2]
        return self._files_by_tail.get(tail, [])

    def count_cells_matching_files(self, cells: Iterable[str]) -> int:
        return sum(bool(self.find_files_matching_cell(cell)) for cell in cells)

    def resolve_cell_to_image_file(
        self, cell: str, row: list[str], table_file: Path
    ) -> Path | None:
        """Return the file for ``cell``. The rest of ``row`` or the table's name breaks ties."""
        files = self.find_files_matching_cell(cell)
        if len(files) < 2:
            return files[0] if files else None
        row_splits = set(map(parse_split_name, row)) - {None}
        splits = row_splits or {find_split_in_name(table_file.stem)} - {None}
        row_values = set(map(strip_case_and_punctuation, row))

        def score_candidate_file(file: Path) -> tuple[bool, bool, int]:
            parents = file.parts[len(self.root.parts) : -1]
            is_mask = any(map(find_segmentation_mask_keyword, parents))
            hits = [
                strip_case_and_punctuation(name) in row_values or find_split_in_name(name) in splits
                for name in parents
            ]
            return not is_mask, not parents, sum(hits)

        best_score = max(map(score_candidate_file, files))
        files = [file for file in files if score_candidate_file(file) == best_score]
        if len(files) > 1:
            raise ValueError(
                f"{table_file}: {cell!r} matches several files: {format_truncated_list(files)}. "
                "Pass the image directory as --images, or write full paths."
            )
        return files[0]


def _lowercase_image_extension(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem + dot + suffix.lower() if has_image_suffix(name) else name


def iter_image_file_locators(
    table_file: Path, images: str | os.PathLike | None
) -> Iterator[ImageLocator]:
    """Yield the locators to try, the nearest and cheapest first."""
    root = table_file.parent if images is None else Path(images).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"`--images` must be an existing directory, got {root}.")
    yield ImageLocator(root)
    yield ImageLocator(root, recursive=True)
    if images is None:  # as for annotations/labels.csv next to images/
        parent = Path(os.path.normpath(root / ".."))
        yield ImageLocator(parent)
        if (parent / "images").is_dir():
            yield ImageLocator(parent / "images", recursive=True)


def _iter_image_files(root: Path) -> Iterator[Path]:
    for entry in sorted(root.iterdir()):
        if not entry.name.startswith((".", "__")):
            with suppress(PermissionError):  # the table's siblings may be unrelated directories
                files = walk_files(entry, _MAX_SEARCH_DEPTH) if entry.is_dir() else [entry]
                yield from (file for file in files if has_image_suffix(file.name))
