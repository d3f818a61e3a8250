"""Create ``FineTuner``'s backbone from a name, a checkpoint's config or the user's module."""

from contextlib import nullcontext, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from sfda_lightning.backbones import Backbone, ModelOptions, build_backbone
from sfda_lightning.backbones.loading import (
    apply_image_size_option,
    load_backbone_allowing_unsupported,
)
from sfda_lightning.backbones.user_module import UserModel, adapt_user_backbone
from sfda_lightning.data.modality import Batch
from sfda_lightning.runtime import compat
from sfda_lightning.runtime.batches import map_tensors
from sfda_lightning.runtime.isolation import use_evaluation_context
from sfda_lightning.runtime.loaders import move_batch_to_device, wrap_user_dataloader
from sfda_lightning.runtime.modes import use_evaluation_mode
from sfda_lightning.runtime.stubs import UncopyableError


def create_backbone(
    source: str | UserModel,
    options: ModelOptions,
    class_count: int,
    architecture: dict[str, Any] | None,
) -> Backbone:
    """A user's module is not copied, so that training updates the object that the user holds."""
    if not isinstance(source, str):
        if options.crop == "model":
            raise ValueError("`crop='model'` needs a model name. Pass `(module, transform)`.")
        backbone = adapt_user_backbone(source, options, class_count, in_place=True)
        apply_image_size_option(backbone, options)
        return backbone
    if architecture is None:
        return load_backbone_allowing_unsupported(source, options)
    return build_backbone(architecture, ModelOptions(options.image_size))


def count_example_features(backbone: Backbone) -> int:
    """Return the feature count for the preprocessor's example, and freeze unused parameters."""
    # If a user's module rejects the example, `adapt_to_training_data` sizes the head.
    with nullcontext() if backbone.has_builtin_preprocessing else suppress(Exception):
        batch = backbone.preprocessing.make_example_batch(1)
        return _freeze_unused_and_count_features(backbone, batch)
    return 1


def adapt_to_training_data(module: Any, dataset: Any | None) -> None:
    """Size the head and record the input shape, from ``dataset`` or else the training loader."""
    backbone = module.backbone
    with suppress(UncopyableError), use_evaluation_context(module):  # the recipe reports that
        inputs = module.preprocessing(dataset[0][0])[None] if dataset else _read_inputs(module)
        batch = backbone.wrap_inputs_in_batch_dict(inputs)
        backbone.input_shape = tuple(next(iter(batch.values())).shape[1:])
        resize_head_input(module, _freeze_unused_and_count_features(backbone, batch))


def resize_head_input(module: Any, feature_count: int) -> None:
    """Replace the head with one of zeros, if it does not take ``feature_count`` features."""
    head = module.head
    if head.in_features != feature_count:
        module.head = nn.Linear(feature_count, head.out_features).to(head.weight)
        module.zero_head_weights()


def _read_inputs(module: LightningModule) -> Batch | Tensor:
    source = wrap_user_dataloader(module.trainer, compat.create_train_dataloader(module.trainer))
    return move_batch_to_device(module, source, next(source.iter_batches()))[0]


def _freeze_unused_and_count_features(backbone: Backbone, batch: Batch) -> int:
    """Freeze parameters without a gradient, which DDP would wait for. Return the feature count."""
    parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    device = next(backbone.parameters(), torch.zeros(0)).device
    with use_evaluation_mode(backbone), torch.enable_grad():
        features = backbone(map_tensors(lambda values: values.to(device), batch))
        if not features.requires_grad:  # it is frozen, or was created in inference mode
            return features.shape[1]
        gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
    return features.shape[1]
