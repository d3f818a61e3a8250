"""``sfda triage``."""

from typing import Any

from sfda_lightning.cli.output import run_ranking_command
from sfda_lightning.ranking.triage import triage


def run_command(**options: Any) -> int:
    return run_ranking_command(triage, **options)
