"""A figure with its caption, and the plotting helpers that all figures share."""

import base64
import io
import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import matplotlib.image
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from sfda_lightning.records import Record
from sfda_lightning.report.verdicts.estimates import Z_95, get_valid_history_points

FIGURE_SIZE = (5.6, 3.5)
RC_PARAMS: dict[Any, Any] = {
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.alpha": 0.25,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "lines.markersize": 4,
    "svg.fonttype": "none",  # use the browser's fonts, which cover names in any script
    "text.parse_math": False,  # names may contain dollar signs
    "text.usetex": False,
}
MAX_MARKERS = 30

_Titled = TypeVar("_Titled", bound=Any)  # a `Panel` or a `Chart`


@dataclass(frozen=True)
class Panel:
    key: str
    title: str
    caption: str
    figure: Figure | None = None  # if None, the caption explains why there is nothing to plot

    def render_data_url(self) -> str:
        return (
            "data:image/svg+xml;base64,"
            + base64.b64encode(self._render_figure_bytes("svg")).decode()
        )

    def render_rgb_array(self) -> np.ndarray:
        """Render the figure as a uint8 RGB array of shape (height, width, 3)."""
        rgba = matplotlib.image.imread(io.BytesIO(self._render_figure_bytes("png")))
        return (255 * rgba[..., :3]).round().astype(np.uint8)  # wandb.Image does not rescale floats

    def _render_figure_bytes(self, file_format: str) -> bytes:
        assert self.figure is not None
        buffer = io.BytesIO()
        with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.figure.savefig(buffer, format=file_format, dpi=130)
        return buffer.getvalue()


def create_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(FIGURE_SIZE, layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def add_score_definition_to_panel(
    panel: _Titled | None, name: str, definitions: Collection[str]
) -> _Titled | None:
    """Add the score definition ``name`` to the key and title, if there are several definitions."""
    if panel is None or len(definitions) == 1:
        return panel
    return replace(panel, key=f"{panel.key}_{name}", title=f"{panel.title}, by {name}")


def get_series_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": "os^D"[index // 10 % 4]}


def set_log_x_axis(axes: Axes) -> None:
    """Make the x axis logarithmic, with tick labels in decimal notation."""
    axes.set_xscale("log")
    low, high = sorted(axes.xaxis.get_view_interval())
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def set_epoch_axis(axes: Axes) -> None:
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))


def add_legend(figure: Figure, artists: Sequence[Any], names: Sequence[str]) -> None:
    """Add a legend below the axes, unless its entries would leave too little space for them."""
    if 0 < len(names) <= 24:
        # Without the zero-width space, matplotlib hides labels that start with an underscore.
        labels = ["\u200b" + truncate_name(name) for name in names]
        column_width = max(map(len, labels)) + 7
        column_count = max(1, min(len(names), 70 // column_width))
        figure.legend(artists, labels, loc="outside lower center", ncols=column_count)
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(names) / column_count))


def truncate_name(name: str, max_length: int = 60) -> str:
    name = "".join(char if char.isprintable() else " " for char in name)
    half = max_length // 2
    return name if len(name) <= max_length else f"{name[:half]}…{name[2 - half :]}"


def append_callback_prefix_to_title(record: Record, title: str) -> str:
    """Append the callback's prefix to ``title``, unless it is the default prefix."""
    return title if record["prefix"] == record["kind"] else f"{title} ({record['prefix']})"


def get_metric_xy_values(
    record: Record, key: str, x_key: str = "epoch"
) -> tuple[list[float], list[float]]:
    """Return the values of ``x_key`` and of ``key``, without the points where scoring failed."""
    points = get_valid_history_points(record, key, x_key)
    return [point[x_key] for point in points], [point[key] for point in points]


def draw_curve_with_error_band(
    axes: Axes, record: Record, key: str, marker: str = "o", **style: Any
) -> Line2D:
    """Draw ``key`` by epoch, with a 95% band where the record has standard errors."""
    epochs, values = get_metric_xy_values(record, key)
    marker = marker if len(epochs) <= MAX_MARKERS else ""
    (line,) = axes.plot(epochs, values, marker=marker, **style)
    if points := get_valid_history_points(record, key, f"{key}_error"):
        epochs = [point["epoch"] for point in points]
        centers = np.array([point[key] for point in points])
        margins = Z_95 * np.array([point[f"{key}_error"] for point in points])
        minimum = 0 if key.endswith(("accuracy", "precision")) else -np.inf
        low = (centers - margins).clip(min=minimum)
        high = (centers + margins).clip(max=1)  # no score, accuracy or R² exceeds 1
        width = 0 if len(points) > 1 else 6
        axes.fill_between(epochs, low, high, color=line.get_color(), alpha=0.16, linewidth=width)
    return line


def fit_y_limits_to_curves(
    axes: Axes, curves: Sequence[tuple[Record, str]], *keep_visible: float
) -> None:
    """Fit the y axis to ``curves`` and ``keep_visible``, ignoring the untrained head's point.

    That point is at chance, or for R² arbitrarily far below it, and would flatten the bands.
    """
    lower_bounds = [
        point[key] - Z_95 * point.get(f"{key}_error", 0)
        for record, key in curves
        for point in get_valid_history_points(record, key)
        if point["step"] > 0 or key.startswith(("probe_", "score"))
    ]
    if not lower_bounds:
        return
    lowest = min([*lower_bounds, *keep_visible])
    highest = axes.dataLim.y1
    if (span := highest - lowest) > 0:
        axes.set_ylim(max(axes.get_ylim()[0], lowest - 0.3 * span), highest + 0.05 * span)


def create_curve_figure(record: Record, y_label: str, labels: dict[str, str]) -> Figure | None:
    """Draw the recorded keys of ``labels`` by epoch. Return None if none has two points."""
    labels = {key: label for key, label in labels.items() if get_valid_history_points(record, key)}
    if not any(len(get_valid_history_points(record, key)) > 1 for key in labels):
        return None
    figure, axes = create_axes("epoch", y_label)
    set_epoch_axis(axes)
    add_legend(
        figure,
        [draw_curve_with_error_band(axes, record, key) for key in labels],
        list(labels.values()),
    )
    return figure
