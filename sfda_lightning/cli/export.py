"""``sfda export``."""

from pathlib import Path

from sfda_lightning.cli.console import (
    format_sfda_command_line,
    print_lines,
    redirect_stdout_to_stderr,
)
from sfda_lightning.deploy import export


def run_command(checkpoint: Path, directory: Path, onnx: bool = False) -> int:
    with redirect_stdout_to_stderr():
        exported = export(checkpoint, directory, onnx=onnx)
    file_names = ", ".join(file.name for file in exported.files)
    print_lines(f"Wrote {file_names} to {directory}. To use it without this package:", "")
    print_lines(exported.usage, f"Or: {format_sfda_command_line('predict', checkpoint, 'PATH')}")
    return 0
