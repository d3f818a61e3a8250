"""The data of a figure that compares runs. The page and W&B both draw from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.ticker import (
    EngFormatter,
    FixedLocator,
    LogFormatter,
    MaxNLocator,
    PercentFormatter,
)

from sfda_lightning.records import Run
from sfda_lightning.report.figures.panel import (
    MAX_MARKERS,
    RC_PARAMS,
    Panel,
    add_legend,
    create_axes,
    get_series_style,
    set_log_x_axis,
)
from sfda_lightning.report.verdicts.repeats import group_repeats

Interval = tuple[float, float]


@dataclass(frozen=True)
class ChartPoint:
    x: float
    y: float
    x_interval: Interval | None = None
    y_interval: Interval | None = None
    is_censored: bool = False  # the run ended first, so `y` is only a lower bound
    is_checkpoint: bool = False


@dataclass(frozen=True)
class Series:
    """One run's points. Repeats share their ``name`` and ``style_index``."""

    name: str
    style_index: int
    run: Run
    points: list[ChartPoint]


@dataclass(frozen=True)
class Axis:
    label: str
    scale: Literal["linear", "percent", "count", "log", "symlog", "reversed_log"] = "linear"


@dataclass(frozen=True)
class Chart:
    key: str
    title: str
    caption: str
    kind: Literal["line", "step", "scatter"]
    x_axis: Axis
    y_axis: Axis
    series: list[Series]
    has_diagonal: bool = False  # whether to draw y = x


def build_series(runs: list[Run], list_points: Callable[[Run], list[ChartPoint]]) -> list[Series]:
    """Return a series for each run that has points. A run has the same style in every chart."""
    return [
        Series(repeats.name, index, run, points)
        for index, repeats in enumerate(group_repeats(runs))
        for run in repeats.runs
        if (points := list_points(run))
    ]


def plot_chart(chart: Chart) -> Panel:
    with rc_context(RC_PARAMS):
        figure, axes = create_axes(chart.x_axis.label, chart.y_axis.label)
        artists = {series.name: _draw_series(axes, chart, series) for series in chart.series}
        if chart.has_diagonal:
            start = chart.series[0].points[0].x
            axes.axline((start, start), slope=1, color="0.5", linestyle=":")
        _set_axis_scales(axes, chart)
        if any(artists):  # a run that a callback is still recording has no name
            add_legend(figure, list(artists.values()), list(artists))
    return Panel(chart.key, chart.title, chart.caption, figure)


def _set_axis_scales(axes: Axes, chart: Chart) -> None:
    for axis, scale in [(axes.xaxis, chart.x_axis.scale), (axes.yaxis, chart.y_axis.scale)]:
        if scale == "percent":
            axis.set_major_formatter(PercentFormatter(1))
        elif scale == "count":
            axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if chart.y_axis.scale == "log":
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # the default formatters emit unparsed mathtext
        axes.yaxis.set_minor_formatter(LogFormatter())
    if chart.kind == "step":
        axes.set_ylim(-0.03, 1.03)
    if chart.x_axis.scale == "reversed_log":
        set_log_x_axis(axes)
        axes.xaxis.set_inverted(True)
    elif chart.x_axis.scale == "symlog":
        # Backbones differ by orders of magnitude. The linear part fits the shortest curve.
        ends = [end for series in chart.series if (end := series.points[-1].x) > 0]
        linear_limit = 10 ** math.floor(math.log10(min(ends, default=1)))
        axes.set_xscale("symlog", linthresh=linear_limit)
        axes.autoscale(axis="x")
        axes.xaxis.set_major_locator(FixedLocator([0, *(linear_limit * 10**k for k in range(12))]))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if linear_limit >= 1 else "{x:g}")


def _draw_series(axes: Axes, chart: Chart, series: Series) -> Any:
    """Draw ``series`` with its intervals, and return the artist for the legend."""
    style = get_series_style(series.style_index)
    color = style["color"]
    measured = [point for point in series.points if not point.is_censored]
    if chart.kind == "scatter":
        style |= {"linestyle": "", "markersize": 8}
        for point in series.points:
            if point.x_interval:
                axes.hlines(point.y, *point.x_interval, color, alpha=0.4)
            if point.y_interval:
                axes.vlines(point.x, *point.y_interval, color, alpha=0.4)
    elif banded := [(point.x, *point.y_interval) for point in measured if point.y_interval]:
        x_values, lows, highs = zip(*banded, strict=True)
        axes.fill_between(x_values, lows, highs, color=color, alpha=0.08, linewidth=0)
    if chart.kind == "step":
        style |= {"drawstyle": "steps-post", "marker": ""}
    elif len(measured) > MAX_MARKERS:
        style["marker"] = ""
    (line,) = axes.plot([point.x for point in measured], [point.y for point in measured], **style)
    for point in series.points:
        if point.is_censored:
            axes.scatter(point.x, point.y, marker="x", color=color)
        if point.is_checkpoint:
            axes.scatter(point.x, point.y, s=90, facecolors="none", edgecolors=color)
    return line
