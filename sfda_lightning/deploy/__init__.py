"""Evaluate a fine-tuned model, predict with it, and export it."""

from sfda_lightning.deploy.evaluation import evaluate
from sfda_lightning.deploy.exporting import export
from sfda_lightning.deploy.prediction import predict

__all__ = ["evaluate", "export", "predict"]
