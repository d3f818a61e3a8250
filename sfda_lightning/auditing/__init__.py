"""Audit a dataset for leaks, duplicates, suspect labels and confused classes."""

from sfda_lightning.auditing.audit import audit
from sfda_lightning.auditing.result import Audit

__all__ = ["Audit", "audit"]
