import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

from sfda_lightning.report.figures.single_run import plot_all_run_panels
from sfda_lightning.report.verdicts.estimates import is_better_than_guessing
from tests.report.helpers import (
    DIVERGED_POINT,
    get_visible_html,
    make_history,
    run_report,
    write_run,
)


def get_panel(run, key):
    return next(panel for panel in plot_all_run_panels(run) if panel.key == key)


def to_sparse_cells(matrix):
    return [[row, column, int(matrix[row, column])] for row, column in np.argwhere(matrix).tolist()]


def test_accuracy_panel_artists():
    expected = {"accuracy": 0.55, "low": 0.4, "high": 0.6}
    run = write_run(history=make_history([0.1, 0.9, 0.8]), expected=expected)
    panel = get_panel(run, "accuracy")
    axes, rate_axes = panel.figure.axes
    band = axes.collections[0].get_paths()[0].vertices
    assert sorted(set(band[band[:, 0] == 1, 1])) == pytest.approx([0.9 - 0.0196, 0.9 + 0.0196])
    assert list(axes.lines[-1].get_ydata()) == [0.55, 0.55]
    (span,) = axes.patches
    assert (span.get_y(), span.get_height()) == pytest.approx((0.4, 0.2))
    assert 0.1 < axes.get_ylim()[0] < 0.4
    assert list(rate_axes.lines[0].get_ydata()) == [1e-2, 1e-2 / 2, 1e-2 / 3]
    assert get_panel(run, "score").figure.axes[1].lines[0].get_ydata()[0] == 1e-3
    assert "best at epoch 1, with 90.0%" in panel.caption


def test_panel_rgb_array():
    pixels = get_panel(write_run(), "score").render_rgb_array()
    assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)
    assert (pixels.min(), pixels.max()) == (0, 255)


@pytest.mark.parametrize(("paired_error", "expected_text"), [(0.01, "rose"), (0.2, "within noise")])
def test_score_caption_uses_paired_error(paired_error, expected_text):
    history = make_history(error=0.1)
    history[-1]["gain_error"] = paired_error
    assert expected_text in get_panel(write_run(history=history), "score").caption


@pytest.mark.parametrize("class_count", [2, 1000])
def test_confusion_matrix_counts(class_count):
    rng = np.random.default_rng(0)
    labels = np.arange(10_000) % class_count
    is_random = rng.random(10_000) < 0.1
    predictions = np.where(is_random, rng.integers(class_count, size=10_000), labels)
    predictions[np.flatnonzero(labels == class_count - 1)[: 8000 // class_count]] = 0
    matrix = confusion_matrix(labels, predictions)
    names = [f"class {index}" for index in range(class_count)]
    errors = {"source": "head", "confusion": to_sparse_cells(matrix), "hardest": []}
    panel = get_panel(write_run(classes=names, errors=errors), "confusion")

    axes = panel.figure.axes[0]
    plotted = [names.index(tick.get_text()) for tick in axes.get_yticklabels()]
    assert len(plotted) == min(class_count, 12)
    counts = np.zeros((len(plotted), len(axes.get_xticks())))
    for text in axes.texts:
        counts[text.get_position()[::-1]] = int(text.get_text())
    assert (counts[:, : len(plotted)] == matrix[np.ix_(plotted, plotted)]).all()
    assert (counts.sum(1) == matrix[plotted].sum(1)).all()
    assert f"wrong on {(labels != predictions).sum():,} of 10,000" in panel.caption
    assert f"taking “class {class_count - 1}” for “class 0”" in panel.caption


@pytest.mark.parametrize("class_priors", [[0.5, 0.5], [0.95, 0.05], [0.01] * 100])
def test_better_than_guessing_false_positive_rate(class_priors):
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(200):
        labels, predictions = rng.choice(len(class_priors), (2, 200), p=class_priors)
        cells = [[*pair, 1] for pair in zip(labels, predictions, strict=True)]
        false_positive_count += is_better_than_guessing(cells)
    assert false_positive_count <= 2
    assert is_better_than_guessing([[label, label, 1] for label in labels])


def test_confusion_caption_after_divergence():
    errors = {"source": "head", "confusion": [[0, 0, 9], [1, 1, 9]], "hardest": []}
    assert "as of" not in get_panel(write_run(errors=errors), "confusion").caption
    run = write_run(history=[*make_history(), DIVERGED_POINT], errors=errors)
    assert "as of epoch 2" in get_panel(run, "confusion").caption


def test_thumbnails_option_skips_unreadable_files():
    Path("data/cat").mkdir(parents=True)
    Image.fromarray(np.full((300, 600), 0x8000, np.uint16)).save("data/cat/16bit.png")
    Path("data/cat/corrupt.png").write_text("not an image")
    names = ("cat/16bit.png", "cat/corrupt.png", "dog/missing")
    files = [str(Path("data", name).resolve()) for name in names]
    hardest = [
        {"row": 7, "file": file, "label": "<cat>", "prediction": "dog", "confidence": 0.02}
        for file in [*files, None]
    ]
    write_run(errors={"source": "head", "confusion": None, "hardest": hardest})
    page = run_report("run")
    assert "image/jpeg" not in page
    assert "<cat>" not in page
    for text in (">cat/16bit.png", ">dog/missing", ">row 7", "<cat>"):
        assert text in get_visible_html(page)

    (data,) = re.findall(r'image/jpeg;base64,([^"]+)', run_report("run", "--thumbnails"))
    thumbnail = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (thumbnail.size, thumbnail.getpixel((9, 9))) == ((128, 64), (128, 128, 128))
