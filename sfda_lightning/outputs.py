"""Atomic file output that replaces only an unedited earlier output of the same kind.

The proof is a checksum in an extended attribute, which leaves the file's format alone. Where the
platform or the file system has none, it is in a hidden file beside the output.
"""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CHECKSUM_ATTRIBUTE = "user.sfda.checksum"


def check_output_path_is_safe_to_write(path: Path, kind: str) -> None:
    """Raise unless ``path`` is writable, and is new, empty, a stream or an unedited ``kind``."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Pass a file path for the {kind}.")
    if _is_pipe_device_or_stdio(path):
        return
    real_path = Path(os.path.realpath(path))
    has_content = real_path.is_file() and real_path.stat().st_size > 0
    if has_content and not _is_unedited_output(real_path, kind):
        raise FileExistsError(
            f"{path} exists, and has no checksum of an unedited {kind} that sfda wrote. "
            "Delete it, or pass another path."
        )
    ancestor = next(parent for parent in real_path.parents if parent.exists())
    if not ancestor.is_dir():
        raise NotADirectoryError(f"Cannot write {path}: {ancestor} is not a directory.")
    for required_path in (ancestor, real_path):
        if required_path.exists() and not os.access(required_path, os.W_OK):
            raise PermissionError(f"Cannot write {path}: {required_path} is read-only.")


def check_path_and_write_atomically(path: Path, kind: str, content: bytes) -> None:
    """Check that a user-supplied ``path`` is safe to write, then write it atomically."""
    check_output_path_is_safe_to_write(path, kind)
    write_atomically(path, content)
    if not _is_pipe_device_or_stdio(path):
        _store_checksum(Path(os.path.realpath(path)), _compute_checksum(kind, content))


def write_atomically(path: Path, content: bytes) -> None:
    """Replace ``path`` so that it holds the old or the new content, even if the process is killed.

    Symbolic links are preserved, and a pipe or a device is appended to.
    """
    if _is_pipe_device_or_stdio(path):
        with annotate_disk_full_error(path), path.open("ab") as stream:
            stream.write(content)
        return
    real_path = Path(os.path.realpath(path))
    temporary_path = real_path.with_name(f".{uuid.uuid4().hex}.partial")
    with annotate_disk_full_error(real_path.parent):
        real_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(content)
            with suppress(OSError):
                shutil.copymode(real_path, temporary_path)
            temporary_path.replace(real_path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def annotate_disk_full_error(path: Path | str) -> Iterator[None]:
    """Add ``path`` to an out-of-space ``OSError``, whose message does not include it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        message = f"{error.strerror} in {path}. Free some space, or use another directory."
        raise OSError(error.errno, message) from error


def _compute_checksum(kind: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()} {kind}".encode()


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.sfda-checksum")


def _store_checksum(path: Path, checksum: bytes) -> None:
    try:
        os.setxattr(path, _CHECKSUM_ATTRIBUTE, checksum)
    except (AttributeError, OSError):  # only Linux has `os.setxattr`
        with suppress(OSError):  # the output is complete, and is then never replaced
            write_atomically(_get_checksum_path(path), checksum)


def _is_unedited_output(path: Path, kind: str) -> bool:
    stored = None
    with suppress(OSError):
        stored = _get_checksum_path(path).read_bytes()
    with suppress(AttributeError, OSError):
        stored = os.getxattr(path, _CHECKSUM_ATTRIBUTE)
    return stored is not None and stored == _compute_checksum(kind, path.read_bytes())


def _is_pipe_device_or_stdio(path: Path) -> bool:
    """Whether ``path`` is a pipe, a device, or the file that stdout or stderr is redirected to."""
    if not path.exists():
        return False
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return not path.is_file() and not path.is_dir()
