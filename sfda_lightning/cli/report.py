"""``sfda report``."""

import time
from pathlib import Path

from sfda_lightning.outputs import check_output_path_is_safe_to_write
from sfda_lightning.records import read_runs
from sfda_lightning.report.page import write_html_report
from sfda_lightning.report.terminal import create_console, print_run_tables_and_verdicts


def run_command(
    run_paths: list[Path],
    output: Path = Path("sfda-report.html"),
    thumbnails: bool = False,
    wandb: str | None = None,
) -> int:
    check_output_path_is_safe_to_write(output, "report")
    runs = read_runs(run_paths)
    print_run_tables_and_verdicts(runs, create_console())
    write_html_report(output, runs, render_preview=_render_file_as_data_url if thumbnails else None)
    print(f"Wrote {output}")
    if wandb is not None:
        # wandb is slow to import
        from sfda_lightning.report.wandb_comparison import log_comparison_to_wandb

        group = time.strftime("report-%Y%m%d-%H%M%S")
        log_comparison_to_wandb(runs, wandb, group)
        print(f"Logged the group {group} to the W&B project {wandb}")
    return 0


def _render_file_as_data_url(path: Path) -> str:
    from sfda_lightning.data.modality import create_modality  # torch is slow to import

    modality = create_modality()
    return modality.render_preview(modality.decode_sample(path))
