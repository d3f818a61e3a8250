"""The options that control how data is read."""

import os
from dataclasses import dataclass
from typing import Any

from sfda_lightning.choices import Task, check_choice


@dataclass(frozen=True)
class DataOptions:
    """The keyword arguments of ``read_data``. None infers the value, and "" disables the option.

    ``known_classes`` are a trained model's classes, which are never ambiguous as labels.
    """

    label: str | None = None
    task: Task | None = None
    images: str | os.PathLike | None = None
    path_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    unlabelled: str | None = None
    known_classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("task", self.task, Task)

    @property
    def specified_options(self) -> dict[str, Any]:
        """The options that are not None, as strings."""
        options = vars(self) | {"known_classes": None}
        return {name: os.fspath(value) for name, value in options.items() if value is not None}

    @property
    def cli_arguments(self) -> list[str]:
        """The options that are not None, as command-line arguments."""
        arguments: list[str] = []
        for name, value in self.specified_options.items():
            flag = _format_cli_flag(name)
            arguments += [f"{flag}={value}"] if value.startswith("-") else [flag, value]
        return arguments

    def reject_table_options(self, source: str, *names: str) -> None:
        """Raise if any option in ``names`` is set, since ``source`` would ignore it."""
        for name in names:
            if self.specified_options.get(name):
                raise ValueError(f"{_format_cli_flag(name)} applies only to a table, got {source}.")


def _format_cli_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
