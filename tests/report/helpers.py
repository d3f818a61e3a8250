"""Synthetic run records, for cases that a small real run cannot produce reliably."""

import html
import json
import re
from pathlib import Path

from sfda_lightning.cli import main
from sfda_lightning.records import RECORD_VERSION, read_runs

DIVERGED_POINT = {"epoch": 3.0, "step": 30, "score": 0.0, "diverged": 1.0}


def make_history(head_values=(0.1, 0.8, 0.9), metric="accuracy", error=0.01, has_head=True):
    """Return one point per head value. The probe rises from 0.7, and the score from 0.5."""
    history = []
    for epoch, head_value in enumerate(head_values):
        metrics = {"score": 0.5 + epoch / 10, "gain": epoch / 10}
        metrics[f"probe_{metric}"] = 0.7 + epoch / 20
        if has_head:
            metrics[metric] = head_value
        errors = {f"{key}_error": error for key in metrics}
        rates = {"learning_rate": 1e-3 / (1 + epoch), "head_learning_rate": 1e-2 / (1 + epoch)}
        point = {"epoch": float(epoch), "step": 10 * epoch, "gap": 0.0, "chance": 0.1}
        history.append(point | metrics | errors | rates)
    return history


def write_run(directory="run", history=None, about=None, **overrides):
    history = make_history() if history is None else history
    identity = {"name": directory, "model": "net", "configuration": directory}
    record = {
        "version": RECORD_VERSION,
        "kind": "sfda",
        "prefix": "sfda",
        "about": identity | {"data": "a", "layer": "backbone"} | (about or {}),
        "history": history,
        "variant": "heldout",
        "definitions": ["heldout-2"] * len(history),
        "description": "the backbone on 900 rows of validation data",
        "source": "validation",
        "classes": [],
        "task": "classification",
        "finished": True,
        "failures": [],
        "diagnosis": [],
        **dict.fromkeys(["samples", "expected", "errors"]),
    }
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, "sfda.record.json").write_text(json.dumps(record | overrides))
    return read_runs([directory])[0]


def run_report(*arguments):
    """Run `sfda report` and return the page."""
    assert main(["report", *arguments]) == 0
    return Path("sfda-report.html").read_text()


def get_visible_html(page):
    """Return `page` unescaped, without base64 data and collapsed `<details>` elements."""
    innermost_details = r"<details(?:(?!<details).)*?</details>"
    page = re.sub(r'base64,[^"]*', "", page)
    while "<details" in page:
        page = re.sub(innermost_details, "", page, flags=re.DOTALL)
    return html.unescape(page)
