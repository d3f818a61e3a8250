"""What the vision backbones of every library share."""

from dataclasses import replace
from typing import Any

import torch

from sfda_lightning.backbones.backbone import Backbone
from sfda_lightning.backbones.vision.fusion import ConvolutionFusion
from sfda_lightning.modalities.image.preprocessor import ImagePreprocessor

_WHOLE_FRAME: dict[str, Any] = {"crop_pct": 1.0, "crop_mode": "squash", "floor_crop": False}


class VisionBackbone(Backbone):
    """A backbone whose transform is an ``ImagePreprocessor``."""

    transform: ImagePreprocessor
    is_user_module = False

    @property
    def preprocessing(self) -> ImagePreprocessor:
        return self.transform

    def set_input_image_size(self, image_size: int) -> None:
        """Take square inputs of about this side from now on."""
        self.transform = replace(self.transform, size=(image_size, image_size))

    def remove_crop(self) -> None:
        """Resize the whole frame to the input size from now on."""
        self.removed_crop = {name: getattr(self.transform, name) for name in _WHOLE_FRAME}
        self.transform = replace(self.transform, **_WHOLE_FRAME, max_aspect_ratio=None)

    def create_layer_fusion(self) -> ConvolutionFusion:
        return ConvolutionFusion(self)

    def adapt_backbone_for_training(self) -> None:
        self.to(memory_format=torch.channels_last)

    def restore_checkpoint_settings(self, settings: dict[str, Any]) -> None:
        """The input size stays, since a run may resume at another."""
        changes = settings["preprocessing"] | {"size": self.transform.size}
        self.transform = replace(self.transform, **changes)
        self.unsupported_reason = None
