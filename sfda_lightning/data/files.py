"""List the files under a directory."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sfda_lightning.data.names import normalize_unicode

_IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg"}
_IMAGE_SUFFIXES |= {".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SYSTEM_NAME = re.compile(
    r"__macosx|@eadir|\$recycle\.bin|__pycache__|thumbs\.db|desktop\.ini|lost\+found"
    r"|\._.*|\.(git|cache|venv|ipynb_checkpoints|thumbnails|trash.*)"
)
HIDDEN_FILE_REASON = "hidden by a name that starts with a dot"


def walk_files(
    directory: Path, max_depth: float = math.inf, hidden: list[Path] | None = None
) -> Iterator[Path]:
    """Yield the files in name order, down to ``max_depth`` levels. Skip hidden and system files.

    The hidden images, which may be data such as ``.22/1.jpg``, are appended to ``hidden``.
    """
    stack: list[tuple[Path, bool, tuple[Path, ...]]] = [(directory, True, ())]
    while stack:
        path, is_directory, ancestors = stack.pop()
        if ancestors and path.name.startswith("."):
            if hidden is not None:
                hidden += _list_images(path) if is_directory else filter(_is_image, [path])
        elif not is_directory:
            yield path
        elif len(ancestors) <= max_depth and (resolved := path.resolve()) not in ancestors:
            with os.scandir(path) as entries:
                children = {entry.name: entry.is_dir() for entry in entries}
            for name in sorted(children, key=normalize_unicode, reverse=True):
                if not _SYSTEM_NAME.fullmatch(name.lower()):
                    stack.append((path / name, children[name], (*ancestors, resolved)))


def _list_images(directory: Path) -> list[Path]:
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return sorted(filter(_is_image, paths))


def _is_image(path: Path) -> bool:
    return has_image_suffix(path.name) and not _SYSTEM_NAME.fullmatch(path.name)


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES


def select_evenly_spaced(items: list, max_count: int) -> list:
    """Return at most ``max_count`` evenly spaced items."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]
