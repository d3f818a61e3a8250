"""Pretrained models by name, each with its own preprocessor. A subpackage for each modality."""

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.backbones.loading import build_backbone, expand_names, load_backbone
from sfda_lightning.backbones.options import ModelOptions

__all__ = ["Backbone", "ModelOptions", "build_backbone", "expand_names", "load_backbone"]
