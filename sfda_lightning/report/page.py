"""The report as one self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from sfda_lightning.outputs import check_path_and_write_atomically
from sfda_lightning.records import Record, Run, split_record_by_score_definition
from sfda_lightning.report.figures.chart import plot_chart
from sfda_lightning.report.figures.ranking import plot_ranking
from sfda_lightning.report.figures.several_runs import build_comparison_charts
from sfda_lightning.report.figures.single_run import plot_reachability, plot_sfda_record
from sfda_lightning.report.hard_examples import PreviewRenderer, build_hard_samples_view
from sfda_lightning.report.tables import (
    build_ranking_table,
    build_runs_table,
    list_ranking_footnotes,
)
from sfda_lightning.report.verdicts.comparison import (
    RunGroup,
    build_group_verdict,
    group_comparable_runs,
)
from sfda_lightning.report.verdicts.verdict import Verdict, build_record_verdict, build_run_verdict

_MAX_PLOTTED_RUNS = 12
_MAX_RUNS_WITH_ALL_FIGURES = 3

_FigureSet = Literal["all", "main", "none"]


def write_html_report(
    path: Path,
    runs: Sequence[Run] = (),
    ranking: dict[str, Any] | None = None,
    render_preview: PreviewRenderer | None = None,
    verdict: Verdict | None = None,
) -> None:
    """Write the page for ``runs``, ``ranking`` or both. ``render_preview`` adds thumbnails.

    ``verdict`` replaces the page's own choice among several runs, which has no paired test.
    """
    sections = [] if ranking is None else [_build_ranking_section(ranking)]
    if not runs:
        write_html_sections(path, sections)
    elif len(runs) == 1:
        view = _build_run_template_context(runs[0], "all", render_preview)
        _render_template_to_file(path, "run.html", run=view, sections=sections)
    else:
        groups = group_comparable_runs(runs)
        # Sorting by rank selects every group's best run before any group's second best.
        ranks = {run: rank for group in groups for rank, run in enumerate(group.runs)}
        plotted_runs = sorted(ranks, key=ranks.__getitem__)[:_MAX_PLOTTED_RUNS]
        figure_set: _FigureSet = "all" if len(runs) <= _MAX_RUNS_WITH_ALL_FIGURES else "main"
        figure_sets = dict.fromkeys(plotted_runs, figure_set)
        views = [
            _build_group_template_context(group, figure_sets, render_preview) for group in groups
        ]
        views[0]["verdict"] = verdict or views[0]["verdict"]
        _render_template_to_file(
            path, "runs.html", groups=views, run_count=len(runs), sections=sections
        )


def write_html_sections(path: Path, sections: list[dict[str, Any]]) -> None:
    _render_template_to_file(path, "page.html", sections=sections)


def _render_template_to_file(path: Path, template_name: str, **context: Any) -> None:
    loader = PackageLoader("sfda_lightning.report")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    page = environment.get_template(template_name).render(context)
    check_path_and_write_atomically(path, "report", page.encode(errors="replace"))


def _build_ranking_section(ranking: dict[str, Any]) -> dict[str, Any]:
    table = build_ranking_table(ranking)
    return {
        "title": f"Triage: {table.title}",
        "table": table,
        "advice": ranking["advice"],
        "remarks": list_ranking_footnotes(ranking),
        "panels": plot_ranking(ranking),
    }


def _build_group_template_context(
    group: RunGroup, figure_sets: dict[Run, _FigureSet], render_preview: PreviewRenderer | None
) -> dict[str, Any]:
    runs = group.runs
    sections = build_comparison_charts(runs) if len(runs) > 1 else {}
    return {
        "title": group.title,
        "reason": group.reason,
        "verdict": build_group_verdict(runs),
        "table": build_runs_table(runs),
        "panels": {name: list(map(plot_chart, charts)) for name, charts in sections.items()},
        "runs": [
            _build_run_template_context(run, figure_sets.get(run, "none"), render_preview)
            for run in runs
        ],
    }


def _build_run_template_context(
    run: Run, figure_set: _FigureSet, render_preview: PreviewRenderer | None
) -> dict[str, Any]:
    within_theory, outside_theory = plot_reachability(run) if figure_set != "none" else ([], [])
    views = [
        _build_record_template_context(record, figure_set, render_preview)
        for record in run.sfda_records
    ]
    return {
        "name": run.name,
        "model": run.about["model"],
        "directory": run.directory,
        "has_all_figures": figure_set == "all",
        "verdict": build_run_verdict(run),
        "records": views,
        "reachability_panels": within_theory,
        "outside_theory_panels": outside_theory if figure_set == "all" else [],
    }


def _build_record_template_context(
    record: Record, figure_set: _FigureSet, render_preview: PreviewRenderer | None
) -> dict[str, Any]:
    main_panels, extra_panels = plot_sfda_record(record) if figure_set != "none" else ([], [])
    definitions = " and then ".join(split_record_by_score_definition(record)) or record["variant"]
    return {
        "prefix": record["prefix"],
        "description": f"Scored on {record['description']}, by {definitions}.",
        "verdict": build_record_verdict(record),
        "main_panels": main_panels,
        "extra_panels": extra_panels if figure_set == "all" else [],
        "hard_samples": build_hard_samples_view(record, render_preview),
    }
