"""The registry of transferability measures.

To add a measure, write its module in ``functional/`` and add an entry to ``MEASURES``. The module
defines ``compute(inputs, **options)``, which takes a ``MeasureInputs`` and returns a 0-d tensor;
``functional/leep.py`` is a short example. ``scores``, ``triage`` and the command line read
everything else from the entry. If the module also has a public function, export it in
``functional/__init__.py``.

The registry does not import torch, so that ``sfda --help`` can list the names quickly.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, get_args

from sfda_lightning.choices import Task


@dataclass(frozen=True)
class Measure:
    """The metadata of one measure.

    Attributes:
        module: The module in ``functional/`` that defines ``compute(inputs, **options)``.
        options: The keyword arguments for ``compute``.
        tasks: The supported kinds of target.
        bounds: The lowest and highest possible values.
        chance_formula: The value for uninformative features, with class frequencies q:
            ``"probability"`` is Σ q², ``"log_probability"`` is Σ q log q, and ``"balanced"`` is
            1/C. None if it depends on the features.
        group_handling: The treatment of grouped samples, such as one patient's images.
        fits_noise: Whether noise scores highly when there are more features than samples.
        input_kind: The backbone output that the measure takes.
    """

    module: str
    options: Mapping[str, Any] = field(default_factory=dict)
    tasks: tuple[Task, ...] = ("classification",)
    bounds: tuple[float, float] = (-inf, inf)
    chance_formula: Literal["probability", "log_probability", "balanced"] | None = None
    group_handling: Literal["held_out", "ignored", "refused"] = "ignored"
    fits_noise: bool = False
    input_kind: Literal["features", "source_probabilities"] = "features"


HELDOUT_SFDA = "sfda"  # the only measure with detailed results, which model selection uses
DEFAULT_MEASURE = HELDOUT_SFDA
# Identifies the default score's definition. Store it with a score, and compare only scores that
# share it. Update it whenever the score's values change.
SCORE_DEFINITION = "heldout-2"
FIRST_SCORE_DEFINITION = "heldout-1"  # assumed for stored files that name no definition
_ALL_TASKS = get_args(Task)

MEASURES = {
    "sfda": Measure("sfda", {"variant": "heldout"}, _ALL_TASKS, (0, 1), "balanced", "held_out"),
    "released": Measure(
        "sfda", {"variant": "released"}, _ALL_TASKS, (0, 1), "probability", fits_noise=True
    ),
    "paper": Measure(
        "sfda", {"variant": "paper"}, _ALL_TASKS, (-inf, 0), "log_probability", fits_noise=True
    ),
    "logme": Measure("logme", tasks=_ALL_TASKS, fits_noise=True),
    "hscore": Measure("hscore"),
    "hscore-plain": Measure("hscore", {"shrinkage": 0}, fits_noise=True),
    "leep": Measure(
        "leep",
        bounds=(-inf, 0),
        chance_formula="log_probability",
        input_kind="source_probabilities",
    ),
    "nleep": Measure("nleep", bounds=(-inf, 0), chance_formula="log_probability"),
    "knn": Measure("knn", bounds=(0, 1), chance_formula="probability", group_handling="refused"),
}


def get_score_definition_version(variant: str, heldout: str = SCORE_DEFINITION) -> str:
    """Return the name of a variant's score definition. The published variants are unversioned."""
    return heldout if variant == "heldout" else variant


def get_measure_or_raise(
    name: str, task: Task = "classification", grouped: bool = False
) -> Measure:
    """Return the ``MEASURES`` entry, or raise if it does not support ``task`` or groups."""
    if name not in MEASURES:
        names = ", ".join(map(repr, MEASURES))
        raise ValueError(f"`measure` must be one of {names}, got {name!r}.")
    measure = MEASURES[name]
    if task not in measure.tasks:
        raise ValueError(f"{name} needs class labels, got task {task!r}. Use sfda or logme.")
    if grouped and measure.group_handling == "refused":
        raise ValueError(
            f"{name} cannot hold groups out, so near duplicates would inflate its score. Use sfda."
        )
    return measure
