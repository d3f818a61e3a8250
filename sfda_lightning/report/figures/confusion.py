"""The confusion matrix, limited to the most confused classes if there are many."""

from collections import Counter
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sfda_lightning.records import Record, get_class_name
from sfda_lightning.report.figures.panel import (
    FIGURE_SIZE,
    Panel,
    append_callback_prefix_to_title,
    truncate_name,
)
from sfda_lightning.report.verdicts.estimates import (
    format_count_with_noun,
    format_stale_metric_note,
    is_better_than_guessing,
    is_scored_on_training_data,
)

_MAX_CLASSES = 16  # more would not be legible
_TRUNCATED_CLASS_COUNT = 12


def plot_confusion_matrix(record: Record) -> Panel | None:
    if not (cells := (record["errors"] or {}).get("confusion")):
        return None
    class_sizes: Counter[int] = Counter()
    for label, prediction, count in cells:
        class_sizes[label] += count
        class_sizes.setdefault(prediction, 0)
    mistakes = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    labels = sorted(class_sizes)
    is_truncated = len(labels) > _MAX_CLASSES
    if is_truncated:  # the two classes of a frequent mistake become adjacent
        confused_labels = [label for cell in mistakes for label in cell[:2]]
        labels = list(dict.fromkeys(confused_labels + labels))[:_TRUNCATED_CLASS_COUNT]
    indices = {label: index for index, label in enumerate(labels)}
    counts = np.zeros((len(labels), len(labels) + is_truncated), dtype=int)
    for label, prediction, count in cells:
        if label in indices:
            counts[indices[label], indices.get(prediction, -1)] += count

    wrong_count = sum(cell[2] for cell in mistakes)
    noun = "training row" if is_scored_on_training_data(record) else "row"
    total = format_count_with_noun(class_sizes.total(), noun)
    caption = f"The {record['errors']['source']} is wrong on {wrong_count:,} of {total}"
    if not is_better_than_guessing(cells):
        caption += ", which cannot be told from guessing"
    elif mistakes and mistakes[0][2] == 1:
        caption += ", and never twice in the same way"
    elif mistakes:
        label, prediction, count = mistakes[0]
        true_name = truncate_name(get_class_name(record["classes"], label))
        predicted_name = truncate_name(get_class_name(record["classes"], prediction))
        caption += f", most often taking “{true_name}” for “{predicted_name}”"
        caption += f" ({count:,} of {class_sizes[label]:,})"
    caption += "." + format_stale_metric_note(record, "score")
    if is_truncated:
        caption += f" Shown: the {len(labels)} most confused of {len(class_sizes):,} classes."
    names = [truncate_name(get_class_name(record["classes"], label), 16) for label in labels]
    figure = _draw_confusion_heatmap(counts, names)
    return Panel(
        "confusion", append_callback_prefix_to_title(record, "Confusion matrix"), caption, figure
    )


def _draw_confusion_heatmap(counts: np.ndarray, names: list[str]) -> Figure:
    """Shade each cell by its fraction of the row: blue on the diagonal, and red elsewhere."""
    fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    shades = np.where(counts > 0, 0.15 + 0.6 * np.sqrt(fractions), 0)  # a count of 1 is visible
    is_diagonal = np.eye(len(counts), counts.shape[1], dtype=bool)[..., None]
    colormaps = matplotlib.colormaps
    colors = np.where(is_diagonal, colormaps["Blues"](shades), colormaps["Reds"](shades))
    colors[counts == 0] = matplotlib.colors.to_rgba("0.97")

    figure = Figure((FIGURE_SIZE[0], FIGURE_SIZE[1] + 0.2), layout="constrained")
    axes = figure.add_subplot(xlabel="prediction", ylabel="label")
    axes.grid(False)
    edges = (np.arange(size + 1) - 0.5 for size in reversed(counts.shape))
    axes.pcolormesh(*edges, colors, edgecolors="white", linewidth=0.5)
    font_size = 9.5 if len(names) <= 10 and counts.max() < 1000 else 7.5
    if len(names) <= 5:
        font_size = 13
    for (row, column), count in np.ndenumerate(counts):
        if count:
            color = "white" if shades[row, column] > 0.6 else "black"
            axes.text(column, row, str(count), ha="center", va="center", size=font_size, c=color)
    column_names = [*names, "another"][: counts.shape[1]]
    tick_style: dict[str, Any] = {}
    if max(map(len, column_names)) * len(column_names) > 45:  # horizontal labels would overlap
        tick_style = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(column_names)), column_names, **tick_style)
    axes.set_yticks(range(len(names)), names)
    axes.tick_params(length=0, labelsize=min(10, font_size + 1))
    axes.spines[:].set_visible(False)
    axes.invert_yaxis()
    return figure
