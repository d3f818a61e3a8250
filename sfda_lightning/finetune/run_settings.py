"""From ``FineTuner``'s arguments to a run's length and recipe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from sfda_lightning.backbones import ModelOptions
from sfda_lightning.finetune.cached_features import (
    load_cached_training_features,
    matches_named_model,
)
from sfda_lightning.finetune.datamodule import ImageDataModule
from sfda_lightning.finetune.preparation import (
    calibrate_model_and_build_recipe,
    initialize_head_and_build_recipe,
)
from sfda_lightning.finetune.probe_choices import RecipeOptions
from sfda_lightning.finetune.recipe.rules import Recipe, choose_epoch_count
from sfda_lightning.finetune.validated_module import ValidatedModule
from sfda_lightning.runtime import compat
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.loaders import get_training_loader_source

_DEFAULT_LABEL_SMOOTHING = 0.1
_MIN_SMOOTHED_STEP_COUNT = 100  # smoothing first unlearns the probe, and a short run ends there
_HEAD_OPTIONS = RecipeOptions("frozen", learning_rate=0.0, trains_head_only=True)


def set_run_length(trainer: Trainer, trains_head_only: bool, stored: Recipe | None) -> int | None:
    """Set ``max_epochs`` if the Trainer has no limit, and return it."""
    if trains_head_only:
        # The probe needs no step, but Lightning validates and saves only after one.
        compat.set_max_epochs(trainer, 1)
        compat.limit_training_batches(trainer, 1)
        trainer.num_sanity_val_steps = 0
        trainer.check_val_every_n_epoch = 1
    if trainer.max_epochs == -1 and trainer.max_steps == -1:
        collectives = Collectives.from_world_size(trainer.world_size)
        sample_count = get_training_loader_source(trainer).count_samples_across_ranks(collectives)
        if sample_count is None:
            raise ValueError(
                "The one-cycle schedule needs a finite step count, and the data has no length: "
                "set `max_epochs` or `max_steps`, got `max_epochs=-1` and `max_steps=-1`."
            )
        default_count = choose_epoch_count(sample_count, trainer.strategy.root_device.type)
        compat.set_max_epochs(trainer, (stored and stored.epoch_count) or default_count)
    return trainer.max_epochs if trainer.max_epochs != -1 else None


def build_recipe(
    module: ValidatedModule, hparams: Mapping[str, Any], cached_data: ImageDataModule | None
) -> Recipe:
    """Initialize ``module``, and return its recipe.

    Args:
        module: The model to fit.
        hparams: The arguments of ``FineTuner``, with ``augment`` resolved.
        cached_data: The datamodule, if triage's cache may hold this backbone's features of it.
    """
    names = ("batch_norm", "learning_rate", "augment", "class_weight", "optimizer")
    options = RecipeOptions(**{name: hparams[name] for name in names})
    if hparams["train"] == "head":
        options = replace(_HEAD_OPTIONS, class_weight=options.class_weight)
        module.zero_head_weights()  # no step would train an existing head
    named_model = hparams["backbone"], ModelOptions(hparams["image_size"], hparams["crop"])
    if (
        options.trains_head_only
        and cached_data
        and matches_named_model(module.backbone, *named_model)
    ):
        inputs = load_cached_training_features(cached_data, *named_model, module.device)
        recipe = initialize_head_and_build_recipe(module, inputs, options, seed=0)
    else:
        recipe = calibrate_model_and_build_recipe(module, options)
    is_long = module.trainer.estimated_stepping_batches >= _MIN_SMOOTHED_STEP_COUNT
    if is_long and module.objective.task == "classification" and recipe.optimizer == "adamw":
        recipe = replace(recipe, label_smoothing=_DEFAULT_LABEL_SMOOTHING)
    keeps_best = hparams["keep_best"] and not module.has_weight_selection_callback()
    return replace(recipe, keeps_best=keeps_best)
