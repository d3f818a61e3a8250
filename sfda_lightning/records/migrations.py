"""Convert stored run records and callback state to the current format, once, on load.

- Version 1 has no score definitions and no held-out Fisher coordinates.
- Versions 1 and 2 have no diagnosis or list of failures. They scored the input of the head's last
  layer, and counted −1 as a class.
- Versions 2 and 3 can hold ``fisher_accuracy``, the former name of ``probe_accuracy``.
"""

from typing import Any

from sfda_lightning.measures import FIRST_SCORE_DEFINITION, get_score_definition_version
from sfda_lightning.records.runs import Point, Record
from sfda_lightning.records.versions import RECORD_VERSION


def migrate_record(record: Record) -> Record:
    """Return ``record`` with the current version's keys. None means "not recorded"."""
    version = record["version"]
    record = record | {"version": RECORD_VERSION}
    if version < 3:
        record.setdefault("task", "classification")
        record["about"] = {"name": None, "data": None} | record["about"]
    if record["kind"] != "sfda":
        return record

    record["history"] = _migrate_history(record["history"], version)
    if version == 1:
        record["definitions"] = _infer_v1_score_definitions(record["variant"], record["history"])
        if record["samples"]:
            record["samples"] = record["samples"] | {"held_out": {"before": False, "after": False}}
    if version < 3:
        record = dict.fromkeys(["finished", "expected", "diagnosis", "errors"]) | record
        record.setdefault("failures", [])
        record["source"] = "training" if "of the training data" in record["description"] else None
        record["about"].setdefault("layer", None)
    return record


def migrate_callback_state(state: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return the checkpoint state of a callback of this ``kind`` with the current version's keys.

    The added ``source_version`` is for :func:`migrate_score_definitions`, and is not saved.
    """
    version = state["version"]
    state = state | {"version": RECORD_VERSION, "source_version": version}
    if kind != "sfda":
        return {"sample_sizes": [128, 10]} | state  # the defaults before the sizes were stored

    state["history"] = _migrate_history(state["history"], version)
    if version == 1:
        state["definitions"] = _infer_v1_score_definitions(
            state["scored"]["variant"], state["history"]
        )
    return {"movement": {}, "expected": None, "diagnosis": [], "failures": []} | state


def migrate_score_definitions(
    definitions: list[str],
    current_definition: str,
    source_version: int,
    *,
    skips_hidden_layers: bool,
    ignores_labels: bool,
) -> list[str]:
    """Rename ``current_definition`` for restored points that scored other features or labels.

    This completes :func:`migrate_callback_state`: both flags are known only after the callback has
    traced the model.
    """
    if source_version >= 3 or not (skips_hidden_layers or ignores_labels):
        return definitions
    qualifier = "on the head's hidden layer" if skips_hidden_layers else "with ignored labels"
    return [f"{name} {qualifier}" if name == current_definition else name for name in definitions]


def _migrate_history(history: list[Point], version: int) -> list[Point]:
    points = [dict(point) for point in history]
    for point in points:
        if version < 3 and "gap" not in point:  # a missing `gap` marks a failed point
            point["failed"] = 1.0
        if "fisher_accuracy" in point:
            point.setdefault("probe_accuracy", point.pop("fisher_accuracy"))
    return points


def _infer_v1_score_definitions(variant: str, history: list[Point]) -> list[str]:
    """Return the score definition of each point of a version 1 history."""
    return [get_score_definition_version(variant, heldout=FIRST_SCORE_DEFINITION)] * len(history)
