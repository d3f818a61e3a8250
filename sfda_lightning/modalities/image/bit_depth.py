"""The number of bits that a set of 16-bit images really uses."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sfda_lightning.data.files import select_evenly_spaced
from sfda_lightning.modalities.image.decoder import count_used_bits
from sfda_lightning.modalities.image.pixels import read_high_depth_pixels

_MAX_SAMPLES = 200
_OUTLIER_FRACTION = 0.05
_EIGHT_BIT_SUFFIXES = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")


def measure_bit_depth(sources: Sequence[Any]) -> int | None:
    """Return the bits that all but the brightest few images need, or None if all are 8-bit."""
    if isinstance(sources, list) and all(isinstance(source, Path) for source in sources):
        paths = [path for path in sources if path.suffix.lower() not in _EIGHT_BIT_SUFFIXES]
        sources = sorted(map(str, paths))
    elif not _list_bit_depths(sources, [0]):
        return None  # a dataset's images share one dtype, and may be slow to load
    indices = select_evenly_spaced(list(range(len(sources))), _MAX_SAMPLES)
    bit_depths = sorted(_list_bit_depths(sources, indices), reverse=True)
    # Of two images, neither is an outlier.
    outlier_count = math.ceil(_OUTLIER_FRACTION * len(bit_depths)) if len(bit_depths) > 2 else 0
    return max(bit_depths[outlier_count:], default=None)


def _list_bit_depths(sources: Sequence[Any], indices: list[int]) -> list[int]:
    bit_depths = []
    for index in indices:
        with suppress(Exception):  # an unreadable image is reported when it is decoded
            pixels = read_high_depth_pixels(sources[index])
            if pixels is not None:
                bit_depths.append(count_used_bits(pixels))
    return bit_depths
