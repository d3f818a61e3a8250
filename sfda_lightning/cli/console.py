"""Terminal output shared by the commands."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from sfda_lightning.report.terminal import create_console, escape_unprintable_characters


def print_lines(*lines: str) -> None:
    """Print without markup or wrapping, so that a path or a command can be copied."""
    create_console().print(escape_unprintable_characters("\n".join(lines)), soft_wrap=True)


def format_sfda_command_line(*arguments: object) -> str:
    """Return the shell-quoted ``sfda`` command line for ``arguments``."""
    return shlex.join(["sfda", *map(str, arguments)])


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect at the file descriptor level too, to cover C extensions and child processes."""
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)
