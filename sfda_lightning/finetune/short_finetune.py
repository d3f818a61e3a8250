"""Train a backbone on a list of batches, with ``FineTuner``'s recipe and training step."""

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from sfda_lightning.backbones import Backbone
from sfda_lightning.data.modality import Batch
from sfda_lightning.finetune.preparation import (
    initialize_head_and_build_recipe,
    use_calibration_mode,
)
from sfda_lightning.finetune.probe_choices import RecipeInputs, RecipeOptions
from sfda_lightning.finetune.recipe.batch_norm import (
    list_trainable_batch_norms,
    recalibrate_batch_norms,
)
from sfda_lightning.finetune.recipe.rules import Recipe
from sfda_lightning.finetune.trainer import train_one_epoch_silently
from sfda_lightning.finetune.training.supervised_module import SupervisedModule
from sfda_lightning.runtime.batches import map_tensors
from sfda_lightning.runtime.collectives import SINGLE_PROCESS
from sfda_lightning.runtime.isolation import (
    seed_global_rngs_temporarily,
)

_CALIBRATION_BATCH_COUNT = 4


class _ShortFineTuner(SupervisedModule):
    def __init__(self, backbone: Backbone, inputs: RecipeInputs, seed: int) -> None:
        class_count = int(inputs.targets.max()) + 1
        super().__init__(backbone, inputs.features.shape[1], class_count, "classification")
        self.inputs = inputs
        self.seed = seed
        self._recipe: Recipe | None = None

    @property
    def recipe(self) -> Recipe | None:
        return self._recipe

    def initialize_model_and_choose_recipe(self) -> Recipe:
        layers = list_trainable_batch_norms(self)
        with (
            recalibrate_batch_norms(layers, SINGLE_PROCESS),
            use_calibration_mode(self),
        ):
            for batch, _ in self.inputs.batches[:_CALIBRATION_BATCH_COUNT] if layers else ():
                self.features(map_tensors(lambda values: values.to(self.device), batch))
        # The run is too short to relearn the head.
        self._recipe = initialize_head_and_build_recipe(
            self, self.inputs, RecipeOptions("train"), self.seed, keep_probe=True
        )
        return self._recipe


def run_short_finetune(
    backbone: Backbone,
    frozen_features: Tensor,
    frozen_targets: Tensor,
    batches: list[tuple[Batch, Tensor]],
    device: torch.device,
    seed: int,
) -> None:
    """Train ``backbone`` in place, in float32, starting from a linear probe as the head."""
    backbone.float().adapt_backbone_for_training()
    for parameter in backbone.feature_parameters:
        parameter.requires_grad_()
    inputs = RecipeInputs(frozen_features, frozen_targets, batches)
    with seed_global_rngs_temporarily(device), torch.enable_grad():
        module = _ShortFineTuner(backbone, inputs, seed)
        train_one_epoch_silently(module, DataLoader(batches, batch_size=None), device)  # type: ignore[arg-type]
