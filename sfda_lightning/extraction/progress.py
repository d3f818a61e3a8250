"""The progress bars of extraction."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def create_progress_bar(is_enabled: bool) -> Progress:
    description, bar, *_, time_remaining = Progress.get_default_columns()
    return Progress(
        description,
        bar,
        MofNCompleteColumn(),
        time_remaining,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not is_enabled,
    )
