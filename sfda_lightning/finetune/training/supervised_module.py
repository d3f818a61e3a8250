"""The model, training step and optimizer that ``FineTuner`` and short fine-tunes share."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from sfda_lightning.backbones import Backbone
from sfda_lightning.choices import Task
from sfda_lightning.data.modality import Batch
from sfda_lightning.finetune.recipe.batch_norm import set_batch_norm_mode
from sfda_lightning.finetune.recipe.learning_rates import (
    ResumableOneCycleLR,
    split_into_layer_groups,
)
from sfda_lightning.finetune.recipe.rules import Recipe
from sfda_lightning.finetune.training.objective import Objective
from sfda_lightning.runtime import compat
from sfda_lightning.runtime.sampling import fork_seeded_rng

DEFAULT_WEIGHT_DECAY = 0.01

LabeledBatch = tuple[Batch | Tensor, Tensor]


class SupervisedModule(LightningModule):
    """A backbone and a linear head, trained with the recipe that a subclass chooses."""

    def __init__(
        self,
        backbone: Backbone,
        feature_count: int,
        output_count: int,
        task: Task,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(feature_count, output_count)
        self.zero_head_weights()
        self.objective = Objective(task, output_count)
        self.train()

    @property
    def recipe(self) -> Recipe | None:
        """The hyperparameters that were last chosen, or restored from a checkpoint."""
        raise NotImplementedError

    def initialize_model_and_choose_recipe(self) -> Recipe:
        """Initialize the head and BatchNorm, and set and return ``recipe``."""
        raise NotImplementedError

    def forward(self, inputs: Batch | Tensor) -> Tensor:
        """Return logits, or regression values, for a batch from the backbone's preprocessor."""
        return self.objective(self.head(self.features(inputs)))

    def features(self, inputs: Batch | Tensor) -> Tensor:
        """Return the (N, D) input of the head, for the same batches as ``forward``."""
        return self.backbone(inputs)

    def training_step(self, batch: LabeledBatch) -> Tensor:
        # Seed dropout and augmentation from the step index, so that a resumed run is exact.
        step = compat.count_processed_batches(self.trainer) * self.trainer.world_size
        recipe = self.recipe or Recipe((), 0)
        with fork_seeded_rng(self.device, recipe.seed + step + self.global_rank):
            outputs = self(self.augment_inputs(batch[0], recipe.augmentations))
            if recipe.logit_offsets:
                outputs = outputs + _create_tensor(recipe.logit_offsets, self.device)
            loss = self.objective.compute_loss(outputs, batch[1], recipe.label_smoothing)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def augment_inputs(self, inputs: Batch | Tensor, names: Sequence[str]) -> Batch | Tensor:
        if not names:
            return inputs
        batch = self.backbone.wrap_inputs_in_batch_dict(inputs)
        return self.backbone.preprocessing.augment_batch(batch, names)

    def configure_optimizers(self) -> Any:
        recipe = self.initialize_model_and_choose_recipe()
        set_batch_norm_mode(self, recipe.batch_norm)
        groups = split_into_layer_groups(
            self.backbone.feature_parameters, len(recipe.learning_rates)
        )
        peak_rates = [*recipe.learning_rates, recipe.head_learning_rate]
        parameter_groups = [
            {"params": group, "lr": rate}
            for group, rate in zip([*groups, list(self.head.parameters())], peak_rates, strict=True)
        ]
        weight_decay = self.hparams.get("weight_decay", DEFAULT_WEIGHT_DECAY)
        if recipe.optimizer == "sgd":
            return torch.optim.SGD(parameter_groups, weight_decay=weight_decay)
        optimizer = torch.optim.AdamW(
            parameter_groups,
            weight_decay=weight_decay,
            # A fused optimizer unscales float16 gradients in its step, too late for clipping.
            fused=self.trainer.precision != "16-mixed" and self.device.type in ("cpu", "cuda"),
        )
        step_count = int(self.trainer.estimated_stepping_batches)
        schedule = ResumableOneCycleLR(optimizer, peak_rates, step_count)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning's clipping rejects a fused optimizer under any mixed precision.
        if gradient_clip_val is None and self.recipe is not None:
            gradient_clip_val = self.recipe.gradient_clip
            gradient_clip_algorithm = "norm"
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    def zero_head_weights(self) -> None:
        """Zero the head, which marks it for initialization as a linear probe by the next fit."""
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)


@lru_cache(maxsize=8)  # a copy to a GPU synchronizes it
def _create_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)
