"""Transferability measures: tensors in, tensors out. Higher is better for all of them.

Each function is defined in the module of the same name. :mod:`sfda_lightning.measures` registers
the variants that can be selected by name.

Imports between the subpackages point one way: ``fisher`` (the mathematics of SFDA), then
``inputs`` (validation and class statistics), then ``linalg`` (matrix routines). docs/method.md
defines the symbols.
"""

from sfda_lightning.functional.fisher.result import SFDAResult
from sfda_lightning.functional.hscore import hscore
from sfda_lightning.functional.inputs.checks import UnscorableError
from sfda_lightning.functional.knn import knn
from sfda_lightning.functional.leep import leep
from sfda_lightning.functional.logme import logme
from sfda_lightning.functional.nleep import nleep
from sfda_lightning.functional.scores import scores
from sfda_lightning.functional.sfda import sfda, sfda_details

__all__ = [
    "SFDAResult",
    "UnscorableError",
    "hscore",
    "knn",
    "leep",
    "logme",
    "nleep",
    "scores",
    "sfda",
    "sfda_details",
]
