"""``sfda score``."""

from typing import Any

from sfda_lightning.cli.output import run_ranking_command
from sfda_lightning.ranking.feature_files import rank_feature_files


def run_command(**options: Any) -> int:
    return run_ranking_command(rank_feature_files, **options)
