"""The ``sfda`` command. Slow imports are deferred until the arguments have been parsed."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from sfda_lightning.cli.arguments import parse_arguments


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(list(sys.argv[1:] if arguments is None else arguments))
    command = options.pop("command")
    try:
        command_module = import_module(f"{__name__}.{command}")
        return command_module.run_command(**options)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("SFDA_TRACEBACK"):
            raise
        print(f"sfda {command}: error: {_format_error(error)}", file=sys.stderr)
        return 1


def _format_error(error: Exception) -> str:
    if isinstance(error, ValueError | TypeError | OSError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}\nSet SFDA_TRACEBACK=1 to see the traceback."
