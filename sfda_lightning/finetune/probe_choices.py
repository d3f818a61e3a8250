"""What a linear probe of the frozen features decides: the head, augmentation and class offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sfda_lightning.choices import Augment, BatchNormMode, ClassWeight, OptimizerName
from sfda_lightning.data.modality import Batch
from sfda_lightning.finetune.recipe.augmentation import MAX_TEST_ROW_COUNT, choose_augmentations
from sfda_lightning.finetune.recipe.class_balance import choose_logit_offsets
from sfda_lightning.finetune.recipe.heldout_probe import FOLD_COUNT, HeldOutProbe
from sfda_lightning.finetune.training.supervised_module import SupervisedModule
from sfda_lightning.functional.fisher.linear_probe import fit_linear_probe
from sfda_lightning.runtime.collectives import Collectives

_IGNORE_INDEX = -100  # the default of `cross_entropy`
_MIN_GROUP_COUNT = 4 * FOLD_COUNT


@dataclass(frozen=True)
class RecipeInputs:
    """Frozen features to initialize the head from, and batches to measure learning rates on."""

    features: Tensor
    targets: Tensor
    batches: list[tuple[Batch, Tensor]]
    groups: Tensor | None = None  # equal for the rows that the probe holds out together


@dataclass(frozen=True)
class RecipeOptions:
    """The arguments of ``FineTuner`` that the recipe depends on."""

    batch_norm: BatchNormMode | None = None
    learning_rate: float | None = None
    augment: Augment = "none"
    class_weight: ClassWeight = "none"
    optimizer: OptimizerName = "adamw"
    trains_head_only: bool = False


@torch.no_grad()
def initialize_head_from_linear_probe(
    module: SupervisedModule, inputs: RecipeInputs, collectives: Collectives
) -> float | None:
    """Set the head to a linear probe of the frozen features, and return its held-out accuracy."""
    task = module.objective.task
    output_count = module.head.out_features
    features, targets = inputs.features.cpu(), inputs.targets.cpu()
    groups = inputs.groups
    if task == "classification":
        if targets.shape[1:] == (output_count,):  # soft labels
            targets = targets.argmax(1)
        is_labeled = targets != _IGNORE_INDEX
        features, targets = features[is_labeled], targets[is_labeled]
        groups = None if groups is None else groups[is_labeled]
        is_in_range = (targets >= 0) & (targets < output_count)
        is_valid = is_class_index_vector(targets) and bool(is_in_range.all())
    else:
        targets = targets.reshape(len(targets), -1)
        is_valid = targets.shape[1] == output_count
    if not is_valid:
        raise ValueError(
            f"Invalid targets for `task={task!r}` and `num_classes={output_count}`: got "
            f"{targets.dtype} of shape {tuple(targets.shape)}, from {targets.min():g} to "
            f"{targets.max():g}. Classification takes integers from 0 to {output_count - 1}; "
            f"`task='regression'` and `task='multilabel'` take {output_count} numbers per sample."
        )
    if task == "regression":
        targets = module.objective.fit_and_standardize_targets(targets)
    fit_probe = partial(fit_linear_probe, features, targets, task, output_count, groups)
    probe = collectives.run_on_rank_zero_and_broadcast(fit_probe)
    module.head.weight.copy_(probe.weight)
    module.head.bias.copy_(probe.bias)
    return probe.accuracy


def choose_augmentations_and_offsets(
    module: SupervisedModule, inputs: RecipeInputs, options: RecipeOptions
) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """Return the recipe's ``augmentations`` and ``logit_offsets``. Runs on rank 0 alone."""
    objective, preprocessor = module.objective, module.backbone.preprocessing
    output_count = module.head.out_features
    augmentations = preprocessor.augmentation_presets.get(options.augment, ())
    features, targets = inputs.features.cpu(), inputs.targets.cpu()
    groups = torch.arange(len(targets), device="cpu") if inputs.groups is None else inputs.groups
    has_classes = objective.task == "classification"
    if has_classes and not (is_class_index_vector(targets) and targets.min() >= 0):
        return augmentations, ()  # soft or missing labels, from the user's own loader
    if not has_classes:
        targets = targets.reshape(len(targets), -1).float()
    if objective.task == "regression":
        targets = (targets - objective.mean.cpu()) / objective.scale.cpu()
    can_hold_out = len(groups.unique()) >= _MIN_GROUP_COUNT
    get_probe = cache(
        partial(HeldOutProbe, features, targets, groups, objective.task, output_count)
    )

    # Rank 0's rows come first, in both `features` and `batches`.
    row_count = min(MAX_TEST_ROW_COUNT, len(targets) // module.trainer.world_size)

    def compute_features(names: Sequence[str]) -> Tensor:
        rows = _compute_augmented_features(module, inputs, names, row_count) if names else features
        return rows[:row_count].cpu()

    def predict_targets(rows: Tensor) -> Tensor:
        return objective.apply_output_activation(get_probe().compute_outputs(rows))

    if options.augment == "auto" and can_hold_out:
        augmentations = choose_augmentations(
            preprocessor, compute_features, predict_targets, targets[:row_count]
        )
    if not has_classes or (options.class_weight == "auto" and not can_hold_out):
        return augmentations, ()
    return augmentations, choose_logit_offsets(
        options.class_weight, targets, output_count, lambda: get_probe().compute_outputs(features)
    )


def _compute_augmented_features(
    module: SupervisedModule, inputs: RecipeInputs, names: Sequence[str], row_count: int
) -> Tensor:
    features: list[Tensor] = []
    for batch, _ in inputs.batches:
        if sum(map(len, features)) < row_count:
            batch = {name: values.to(module.device) for name, values in batch.items()}
            batch = module.backbone.preprocessing.augment_batch(batch, names, is_certain=True)
            with module.trainer.precision_plugin.val_step_context():
                features.append(module.features(batch).float())
    return torch.cat(features)


def stack_batches(batches: Sequence[tuple[Batch, Tensor]], row_count: int) -> tuple[Batch, Tensor]:
    """Stack the first samples of ``batches``, and zero-pad sequences of unequal length."""
    inputs = {}
    for name in batches[0][0]:
        rows = [row for batch, _ in batches for row in batch[name]]
        inputs[name] = pad_sequence(rows[:row_count], batch_first=True)
    return inputs, torch.cat([targets for _, targets in batches])[:row_count]


def is_class_index_vector(targets: Tensor) -> bool:
    return targets.ndim == 1 and not targets.is_floating_point()
