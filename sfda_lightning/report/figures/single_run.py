"""The figures of one run, in order of importance."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from matplotlib import rc_context

from sfda_lightning.records import Record, Run, split_record_by_score_definition
from sfda_lightning.report.figures import confusion, curves, reachability, samples
from sfda_lightning.report.figures.panel import RC_PARAMS, Panel, add_score_definition_to_panel

_MAIN_PANEL_COUNT = 3  # one row of the page

PanelPlotter = Callable[[], Panel | None]


def plot_all_run_panels(run: Run) -> list[Panel]:
    sections = [*map(plot_sfda_record, run.sfda_records), plot_reachability(run)]
    return [panel for main_panels, extra_panels in sections for panel in main_panels + extra_panels]


def list_panel_plotters(record: Record) -> list[PanelPlotter]:
    """Return a function for each panel of ``record``, so that a caller can catch each error."""
    if record["kind"] == "sfda":
        plotters = _list_sfda_plotters(record)
    else:
        run = Run(Path(), reachability=record)
        plotters = [
            partial(reachability.plot_steps_to_loss_thresholds, run),
            partial(reachability.plot_loss_vs_weight_information, run),
            partial(reachability.plot_weight_path_length, record),
            partial(reachability.plot_static_factor_exponent, record),
        ]
    return [partial(_plot_with_report_style, plotter) for plotter in plotters]


def plot_sfda_record(record: Record) -> tuple[list[Panel], list[Panel]]:
    """Return the main panels and the extra panels of an ``SFDACallback`` record."""
    panels = _plot_panels(list_panel_plotters(record))
    return panels[:_MAIN_PANEL_COUNT], panels[_MAIN_PANEL_COUNT:]


def plot_reachability(run: Run) -> tuple[list[Panel], list[Panel]]:
    """Return the panels that apply to ``run``, and those whose assumptions it violates."""
    if (record := run.reachability) is None:
        return [], []
    *plotters, static_plotter = list_panel_plotters(record)
    panels = _plot_panels(plotters)
    static_panels = _plot_panels([static_plotter])
    return (panels, static_panels) if record["outside_theory"] else (panels + static_panels, [])


def _list_sfda_plotters(record: Record) -> list[PanelPlotter]:
    segments = split_record_by_score_definition(record)

    def plot_segment(plot: Callable[[Record], Panel | None], name: str) -> Panel | None:
        return add_score_definition_to_panel(plot(segments[name]), name, segments)

    return [
        partial(curves.plot_head_and_probe_metric, record),
        *(partial(plot_segment, curves.plot_score_by_epoch, name) for name in segments),
        partial(confusion.plot_confusion_matrix, record),
        partial(curves.plot_loss, record),
        partial(samples.plot_fisher_space, record),
        partial(curves.plot_backbone_change, record),
        partial(samples.plot_difficulty_vs_learned_epoch, record),
        *(partial(plot_segment, curves.plot_confmix_gap, name) for name in segments),
    ]


def _plot_with_report_style(plotter: PanelPlotter) -> Panel | None:
    with rc_context(RC_PARAMS):
        return plotter()


def _plot_panels(plotters: list[PanelPlotter]) -> list[Panel]:
    return list(filter(None, (plot_panel() for plot_panel in plotters)))
