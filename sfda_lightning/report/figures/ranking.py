"""The figure of a ranking: each model's expected accuracy or score against its cost."""

from typing import Any

from matplotlib import rc_context
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sfda_lightning.report.figures.panel import (
    RC_PARAMS,
    Panel,
    add_legend,
    create_axes,
    get_series_style,
    set_log_x_axis,
)


def plot_ranking(ranking: dict[str, Any]) -> list[Panel]:
    if not (rows := ranking["ranking"]):
        return []
    is_timed = all(row["images_per_second"] for row in rows)
    has_expected = rows[0].get("expected_accuracy") is not None
    y_label = "expected accuracy" if has_expected else f"{ranking['measure']} score"
    value_key = "expected_accuracy" if has_expected else "score"
    bound_keys = ("expected_low", "expected_high") if has_expected else ("low", "high")
    with rc_context(RC_PARAMS):
        figure, axes = create_axes("milliseconds per image" if is_timed else "place", y_label)
        markers = []
        for index, row in enumerate(rows):
            cost = 1000 / row["images_per_second"] if is_timed else index + 1
            style = get_series_style(index)
            axes.plot([cost, cost], [row[key] for key in bound_keys], color=style["color"])
            markers += axes.plot([cost], [row[value_key]], linestyle="", markersize=8, **style)
        if has_expected:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if is_timed:
            set_log_x_axis(axes)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        add_legend(figure, markers, [row["model"] for row in rows])
    direction = "Up and to the left" if is_timed else "Higher"
    caption = f"{direction} is better, and each bar is a {90 if has_expected else 95}% interval."
    title = "Expected accuracy" if has_expected else "Score"
    return [Panel("cost", f"{title} against cost" if is_timed else f"{title}s", caption, figure)]
