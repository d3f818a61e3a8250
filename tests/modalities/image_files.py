"""Write image files that Pillow cannot write, or would write correctly."""

import struct
import zlib
from pathlib import Path

import numpy as np

_PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by band count


def save_16_bit_png(pixels, path):
    """Encode a 16-bit PNG directly, since Pillow cannot write 16-bit color."""
    height, width, band_count = np.atleast_3d(pixels).shape
    header = struct.pack(">IIBBBBB", width, height, 16, _PNG_COLOR_TYPES[band_count], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def make_mistyped_exif(orientation):
    """Return an EXIF block whose XResolution is text, which Pillow reads but cannot write."""
    entries = [(274, 3, 1, struct.pack("<I", orientation)), (282, 2, 3, b"72\0\0")]
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)
