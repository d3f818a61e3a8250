"""Initialize the head and build the recipe, from one pass over a subset of the training data."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.data.modality import Batch
from sfda_lightning.finetune.probe_choices import (
    RecipeInputs,
    RecipeOptions,
    choose_augmentations_and_offsets,
    initialize_head_from_linear_probe,
    is_class_index_vector,
    stack_batches,
)
from sfda_lightning.finetune.recipe.augmentation import MAX_TEST_ROW_COUNT
from sfda_lightning.finetune.recipe.batch_norm import (
    compute_batch_norm_fraction,
    list_trainable_batch_norms,
    recalibrate_batch_norms,
)
from sfda_lightning.finetune.recipe.learning_rates import LAYER_GROUP_COUNT
from sfda_lightning.finetune.recipe.rules import (
    PROBE_HEAD_SETTINGS,
    TRIAL_SAMPLE_COUNT,
    Recipe,
    choose_backbone_learning_rates,
    choose_head_logit_scale_and_lr,
)
from sfda_lightning.finetune.training.supervised_module import SupervisedModule
from sfda_lightning.runtime.batches import select_batch_rows_to_device
from sfda_lightning.runtime.collectives import Collectives
from sfda_lightning.runtime.isolation import use_evaluation_context
from sfda_lightning.runtime.loaders import (
    DataSource,
    get_training_loader_source,
    move_batch_to_device,
)
from sfda_lightning.runtime.modes import use_evaluation_mode
from sfda_lightning.runtime.stubs import UncopyableError
from sfda_lightning.runtime.subset import FixedSubset, select_fixed_stratified_subset

_MAX_SUBSET_SIZE = 5000
_SUBSET_FRACTION = 0.4  # of the samples in all steps; a forward pass costs a third of a step
_MIN_BATCH_NORM_BATCH_SIZE = 8
_SGD_HEAD_STEP = 2


def calibrate_model_and_build_recipe(module: SupervisedModule, options: RecipeOptions) -> Recipe:
    """Calibrate BatchNorm on the Trainer's training data, and build the recipe from it.

    All processes call this together, and end with the same weights and recipe.
    """
    collectives = Collectives.from_world_size(module.trainer.world_size)
    seed = collectives.all_gather_object(int(torch.randint(2**31, (), device="cpu")))[0]
    subset = _choose_calibration_subset(module, seed, collectives, options.trains_head_only)
    layers = list_trainable_batch_norms(module)
    batch_norm = options.batch_norm
    if batch_norm is None:
        is_trainable = any(layer.training for layer in layers)
        has_large_batches = subset.batch_size >= _MIN_BATCH_NORM_BATCH_SIZE
        batch_norm = "train" if is_trainable and has_large_batches else "frozen"
    with recalibrate_batch_norms(layers if batch_norm == "train" else [], collectives):
        inputs = _extract_features_and_trial_batch(module, subset, collectives)
    options = replace(options, batch_norm=batch_norm)
    return initialize_head_and_build_recipe(module, inputs, options, seed)


def compute_loader_outputs(module: SupervisedModule, source: DataSource) -> tuple[Tensor, Tensor]:
    """Return the outputs and targets of all rows, outside Lightning's loops. Collective."""
    collectives = Collectives.from_world_size(module.trainer.world_size)
    with use_evaluation_context(module):
        subset = select_fixed_stratified_subset(source, sys.maxsize, _get_strata, collectives)
    inputs = _extract_features_and_trial_batch(module, subset, collectives)
    with torch.no_grad():
        outputs = module.head(inputs.features.to(module.head.weight))
        return module.objective(outputs).float(), inputs.targets


def initialize_head_and_build_recipe(
    module: SupervisedModule,
    inputs: RecipeInputs,
    options: RecipeOptions,
    seed: int,
    keep_probe: bool = False,
) -> Recipe:
    """Initialize a new head as a linear probe, and measure the rates if none is given."""
    batch_norm = options.batch_norm or "train"
    trainer = module.trainer
    collectives = Collectives.from_world_size(trainer.world_size)
    is_new_head = not module.head.weight.any()
    accuracy = None
    if is_new_head:
        accuracy = initialize_head_from_linear_probe(module, inputs, collectives)
    with use_calibration_mode(module):
        augmentations, offsets = collectives.run_on_rank_zero_and_broadcast(
            partial(choose_augmentations_and_offsets, module, inputs, options)
        )
    batch_norm_fraction = compute_batch_norm_fraction(module) if batch_norm == "train" else 0
    step_count = int(trainer.estimated_stepping_batches)
    logit_scale, head_rate = PROBE_HEAD_SETTINGS
    if options.trains_head_only:  # the probe is final
        logit_scale, head_rate = 1.0, 0.0
    elif not keep_probe:
        logit_scale, head_rate = choose_head_logit_scale_and_lr(
            accuracy, batch_norm_fraction, step_count
        )
    if is_new_head and module.objective.task == "classification":
        module.head.bias.detach().sub_(module.head.bias.new_tensor(offsets or 0))
        for parameter in module.head.parameters():
            parameter.detach().mul_(logit_scale)

    def compute_loss(features: Tensor, targets: Tensor) -> Tensor:
        weight, bias = module.head.weight.detach().float(), module.head.bias.detach().float()
        outputs = module.objective(features @ weight.T + bias)
        return module.objective.compute_loss(outputs, targets)

    def measure_backbone_learning_rates() -> list[float]:
        trial_inputs, trial_targets = stack_batches(inputs.batches, TRIAL_SAMPLE_COUNT)
        batch = {name: values.to(module.device) for name, values in trial_inputs.items()}
        targets = trial_targets.to(module.device)
        return choose_backbone_learning_rates(
            module.backbone,
            compute_loss,
            batch,
            targets,
            accuracy,
            batch_norm_fraction,
            options.optimizer,
        )

    if options.learning_rate is not None:
        rates = [options.learning_rate] * LAYER_GROUP_COUNT
    else:
        with use_calibration_mode(module):
            rates = collectives.run_on_rank_zero_and_broadcast(measure_backbone_learning_rates)
    recipe = Recipe(tuple(rates), head_rate, batch_norm, frozen_accuracy=accuracy, seed=seed)
    if options.optimizer == "sgd":  # the head's curvature is at most the features' squared norm
        head_rate = _SGD_HEAD_STEP / (1 + inputs.features.square().sum(1).mean().item())
        recipe = replace(recipe, optimizer="sgd", head_learning_rate=head_rate, gradient_clip=0.0)
    return replace(recipe, augmentations=augmentations, logit_offsets=offsets)


@contextmanager
def use_calibration_mode(module: SupervisedModule) -> Iterator[None]:
    """Run ``module`` as in validation. It is no copy, as calibration is meant to change it."""
    trainer = module.trainer
    stage = trainer.state.stage
    trainer.validating = True
    try:
        with use_evaluation_context(module), use_evaluation_mode(module):
            yield
    finally:
        trainer.state.stage = stage


def _choose_calibration_subset(
    module: SupervisedModule, seed: int, collectives: Collectives, uses_all_rows: bool
) -> FixedSubset:
    trainer = module.trainer
    source = get_training_loader_source(trainer)
    batch_size = getattr(source.loader, "batch_size", None) or TRIAL_SAMPLE_COUNT // 2
    batch_count = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
    sample_count = batch_count * batch_size * trainer.world_size
    size = int(min(_MAX_SUBSET_SIZE, max(TRIAL_SAMPLE_COUNT, _SUBSET_FRACTION * sample_count)))
    size = sys.maxsize if uses_all_rows else size

    try:
        with use_evaluation_context(module):
            subset = select_fixed_stratified_subset(source, size, _get_strata, collectives)
    except UncopyableError as error:
        if source.is_map_style_loader:
            raise
        raise ValueError(
            "FineTuner reads part of the training data before the first step, which would exhaust "
            "an iterator. Pass a DataLoader whose dataset can be iterated more than once."
        ) from error
    if subset.indices is None:
        return subset
    # Shuffle, because the subset has the dataset's order, which is often sorted by class.
    generator = torch.Generator("cpu").manual_seed(seed)
    order = torch.randperm(len(subset.indices), generator=generator, device="cpu")
    return replace(subset, indices=subset.indices[order], keys=subset.keys[order])


def _get_strata(batch: Any) -> Tensor:
    targets = batch[1]
    if is_class_index_vector(targets):
        return targets
    return torch.zeros(len(targets), dtype=torch.int64)


def _extract_features_and_trial_batch(
    module: SupervisedModule, subset: FixedSubset, collectives: Collectives
) -> RecipeInputs:
    """Run the frozen backbone on ``subset``, and gather the results of all processes."""
    features: list[Tensor] = []
    targets: list[Tensor] = []
    trial_batches: list[tuple[Batch, Tensor]] = []

    def extract_subset_features() -> None:
        move_to_device = partial(move_batch_to_device, module, subset.source)
        for batch, mask in subset.iter_batches_with_subset_mask(
            move_to_device, lambda batch: batch[1]
        ):
            inputs, labels = select_batch_rows_to_device(
                [batch[0], batch[1]], mask, len(mask), module.device
            )
            with module.trainer.precision_plugin.val_step_context():
                features.append(module.features(inputs).float())
            if sum(map(len, targets)) < MAX_TEST_ROW_COUNT:
                rows = torch.arange(len(labels), device="cpu")[:MAX_TEST_ROW_COUNT]
                labeled_batch = module.backbone.wrap_inputs_in_batch_dict(inputs), labels
                trial_batches.append(
                    select_batch_rows_to_device(labeled_batch, rows, len(labels), "cpu")
                )
            targets.append(labels)

    def all_gather_rows(batches: list[Tensor]) -> Tensor:
        local_rows = collectives.concatenate_local_batches(batches, module.device)
        if local_rows is None:
            raise ValueError("The training data is empty: `train_dataloader` gave no batch.")
        return collectives.all_gather(local_rows)[0]

    with use_calibration_mode(module):
        collectives.run_and_sync_errors_across_ranks(extract_subset_features)
    all_features, all_targets = all_gather_rows(features), all_gather_rows(targets)
    batches_by_rank = collectives.all_gather_object(trial_batches)
    all_batches = [batch for batches in batches_by_rank for batch in batches]
    groups_by_rank: list[Any] = collectives.all_gather_object(subset.groups)
    has_groups = all(groups is not None for groups in groups_by_rank)
    all_groups = torch.cat(groups_by_rank) if has_groups else None
    return RecipeInputs(all_features, all_targets, all_batches, all_groups)
