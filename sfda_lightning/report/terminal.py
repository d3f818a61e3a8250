"""Terminal output. Every string is wrapped in ``Text``, so that rich parses no markup in it."""

import sys
from itertools import accumulate
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from sfda_lightning.records import Run
from sfda_lightning.report.tables import (
    TextTable,
    build_ranking_table,
    build_runs_table,
    list_ranking_footnotes,
)
from sfda_lightning.report.verdicts.comparison import build_group_verdict, group_comparable_runs
from sfda_lightning.report.verdicts.verdict import Verdict

_TEXT_COLUMNS = ("model", "run", "finding", "definition", "class", "target", "most often taken for")


def create_console() -> Console:
    """Return a console that does not wrap tables when it writes to a file or a pipe."""
    return Console() if sys.stdout.isatty() else Console(width=200)


def escape_unprintable_characters(text: str, style: str = "") -> Text:
    """Replace unprintable characters other than newlines with their escape sequences."""
    characters = (char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
    return Text("".join(characters), style)


def print_table(table: TextTable, console: Console) -> None:
    rich_table = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    is_too_wide = sum(_measure_column_widths(table)) - 2 > console.width
    for name in table.columns:
        is_text = name in _TEXT_COLUMNS
        header = name.replace(" ", "\n", 1) if is_too_wide and not is_text else name
        rich_table.add_column(
            header, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text
        )
    for row in table.rows:
        rich_table.add_row(*map(escape_unprintable_characters, row))
    console.print(escape_unprintable_characters(table.title, "bold"), rich_table, "", sep="\n")


def print_ranking(ranking: dict[str, Any], console: Console) -> None:
    if ranking["ranking"]:
        print_table(build_ranking_table(ranking), console)
    for remark in list_ranking_footnotes(ranking):
        console.print(escape_unprintable_characters(remark), soft_wrap=True)
    console.print(escape_unprintable_characters(ranking["advice"], "bold"), soft_wrap=True)


def print_run_tables_and_verdicts(runs: list[Run], console: Console) -> None:
    """Print the table and the verdict of each group of comparable runs."""
    for group in group_comparable_runs(runs):
        if group.title:
            console.print(
                escape_unprintable_characters(f"{group.title}. {group.reason}\n"), soft_wrap=True
            )
        print_table(_drop_overflowing_columns(build_runs_table(group.runs), console.width), console)
        _print_verdict(build_group_verdict(group.runs), console)


def _measure_column_widths(table: TextTable) -> list[int]:
    """Return each column's width on one line, with two characters of padding."""
    return [max(map(len, [name, *cells])) + 2 for name, cells in table.columns.items()]


def _drop_overflowing_columns(table: TextTable, max_width: int) -> TextTable:
    """Drop the trailing columns that exceed ``max_width``, but keep at least three."""
    widths = _measure_column_widths(table)
    column_count = max(3, sum(total - 2 <= max_width for total in accumulate(widths)))
    return TextTable(table.title, dict(list(table.columns.items())[:column_count]))


def _print_verdict(verdict: Verdict, console: Console) -> None:
    lines = [escape_unprintable_characters(verdict.summary, "bold")]
    for finding in verdict.findings:
        text = f"{finding.name.capitalize()}: {finding.message} {finding.advice}"
        lines.append(escape_unprintable_characters(text.rstrip()))
    console.print(
        *lines, *map(escape_unprintable_characters, verdict.caveats), "", sep="\n", soft_wrap=True
    )
