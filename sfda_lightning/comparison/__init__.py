"""Triage, then several fine-tunes on one split, then one winner and one report."""

from sfda_lightning.comparison.compare import compare
from sfda_lightning.comparison.result import ComparedRun, Comparison

__all__ = ["ComparedRun", "Comparison", "compare"]
