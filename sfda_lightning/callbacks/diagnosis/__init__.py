"""Detect faults in a run from ``SFDACallback``'s history, and recommend a fix for each."""

from sfda_lightning.callbacks.diagnosis.findings import DiagnosisFinding
from sfda_lightning.callbacks.diagnosis.rules import diagnose

__all__ = ["DiagnosisFinding", "diagnose"]
