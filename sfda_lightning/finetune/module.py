"""The LightningModule that fine-tunes a pretrained backbone with a new linear head."""

import inspect
import logging
import math
import os
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from sfda_lightning.backbones import ModelOptions, build_backbone
from sfda_lightning.backbones.checkpoint_file import verify_checkpoint_checksums
from sfda_lightning.backbones.lora import add_adapters, merge_adapters
from sfda_lightning.backbones.user_module import UserModel
from sfda_lightning.choices import (
    Augment,
    BatchNormMode,
    ClassWeight,
    Crop,
    OptimizerName,
    Task,
    TrainMode,
    check_choice,
    check_positive,
)
from sfda_lightning.data.modality import Batch, Preprocessor
from sfda_lightning.data.provenance import Provenance
from sfda_lightning.finetune import backbone_setup
from sfda_lightning.finetune.datamodule import ImageDataModule
from sfda_lightning.finetune.loader_provenance import record_training_loader
from sfda_lightning.finetune.recipe.batch_norm import (
    check_sync_batchnorm_is_supported,
    list_batch_norms,
)
from sfda_lightning.finetune.recipe.rules import Recipe
from sfda_lightning.finetune.run_settings import build_recipe, set_run_length
from sfda_lightning.finetune.training.metadata import TrainingMetadata, convert_numpy_scalars
from sfda_lightning.finetune.training.objective import Objective
from sfda_lightning.finetune.training.selection import WeightSelection
from sfda_lightning.finetune.training.supervised_module import (
    DEFAULT_WEIGHT_DECAY,
)
from sfda_lightning.finetune.validated_module import ValidatedModule
from sfda_lightning.records.fine_tuner import (
    METADATA_KEY,
    METADATA_VERSION,
    SELECTION_KEY,
    migrate_checkpoint,
    migrate_checkpoint_metadata,
)
from sfda_lightning.runtime import compat

_TRUE_HALF_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16}
# Lightning's `classmethod`, which raises when it is called on an instance.
_class_only_method: Any = type(inspect.getattr_static(LightningModule, "load_from_checkpoint"))

_logger = logging.getLogger("lightning.pytorch.sfda")  # shown and silenced with Lightning's own


class FineTuner(ValidatedModule):
    """Fine-tune a backbone at measured learning rates, and end with its best, calibrated weights.

    It logs ``train/loss``. Under ``val/`` and ``test/`` it logs ``loss`` and the task's metric:
    ``accuracy``, ``mean_average_precision`` or ``r2``. With ``Trainer(max_epochs=-1)`` it chooses
    the run's length.

    Args:
        backbone: Any model that ``triage`` accepts: a name, a module, ``(module, transform)`` or a
            ``Backbone``. A module is trained in place, and a checkpoint holds only its weights.
        num_classes: The number of outputs: classes, labels or regression targets.
        image_size: The input's side length in pixels. By default the pretrained size.
        learning_rate: One peak rate for the whole backbone. By default one is measured for each
            layer group.
        head_learning_rate: The head's peak rate. By default from 0.001 to 0.003.
        weight_decay: AdamW's weight decay.
        batch_norm: ``"train"`` uses batch statistics, and ``"frozen"`` the pretrained statistics.
            By default ``"train"`` if the batch size is at least 8.
        task: The type of the targets. By default the datamodule's task, or else classification.
        crop: ``"model"`` uses the backbone's own crop. By default the whole frame is resized. See
            :func:`~backbones.load_backbone`.
        augment: ``"auto"`` keeps the transforms that preserve the labels. By default it is
            ``"auto"`` with an ``ImageDataModule`` and no ``transform``, and else ``"none"``.
        transform: Your own augmentation of one uint8 (C, H, W) image. It is not stored.
        label_smoothing: The share of each target that is spread over all classes. By default
            0.1 for classes in an AdamW run of 100 steps or more, and else 0.
        class_weight: How far the loss corrects for rare classes. ``"auto"`` does so partly, where
            a full correction (``"balanced"``) would cost much accuracy.
        train: Every weight, LoRA adapters, or only the head, as a linear probe.
        optimizer: AdamW with one cycle, or plain SGD at a constant rate.
        keep_best: End with the weights that validated best, and not the last ones.

    Attributes:
        classes: The name of each output, or None until a fit on data with class names.
        preprocessing: Converts a sample to the tensor that ``forward`` takes in batches.
        provenance: The samples that it was trained on, in this and earlier runs.
        recipe: The hyperparameters of the last fit.

    Example:
        >>> import timm
        >>> from safetensors.torch import save_file
        >>> save_file(timm.create_model("test_resnet").state_dict(), "weights.safetensors")
        >>> model = FineTuner("test_resnet=weights.safetensors", num_classes=3, image_size=32)
        >>> image = model.preprocessing(torch.rand(3, 50, 60))
        >>> model.eval()(image[None]).shape
        torch.Size([1, 3])
    """

    def __init__(
        self,
        backbone: str | UserModel,
        num_classes: int,
        image_size: int | None = None,
        learning_rate: float | None = None,
        head_learning_rate: float | None = None,
        weight_decay: float = DEFAULT_WEIGHT_DECAY,
        batch_norm: BatchNormMode | None = None,
        task: Task | None = None,
        crop: Crop | None = None,
        augment: Augment | None = None,
        transform: Callable | None = None,
        label_smoothing: float | None = None,
        class_weight: ClassWeight = "auto",
        train: TrainMode = "full",
        optimizer: OptimizerName = "adamw",
        keep_best: bool = True,
        _architecture: dict[str, Any] | None = None,  # set by a checkpoint, to load offline
    ) -> None:
        check_positive(num_classes=num_classes)
        check_choice("batch_norm", batch_norm or "train", BatchNormMode)
        check_choice("task", task or "classification", Task)
        check_choice("augment", augment or "auto", Augment)
        check_choice("class_weight", class_weight, ClassWeight)
        check_choice("train", train, TrainMode)
        check_choice("optimizer", optimizer, OptimizerName)
        if not 0 <= (label_smoothing or 0) < 1:
            raise ValueError(f"`label_smoothing` must be in [0, 1), got {label_smoothing!r}.")
        backbone, image_size = convert_numpy_scalars([backbone, image_size])
        options = ModelOptions(image_size, crop)
        model = backbone_setup.create_backbone(backbone, options, num_classes, _architecture)
        is_loaded_by_name = isinstance(backbone, str)
        backbone = backbone if is_loaded_by_name else model.name  # `hparams` must hold no module
        model.adapt_backbone_for_training()
        if train == "lora":
            add_adapters(model)
        feature_count = backbone_setup.count_example_features(model)
        if train == "head" and is_loaded_by_name:  # a user's module would stay frozen in later runs
            model.requires_grad_(False)
        super().__init__(model, feature_count, num_classes, task or "classification")
        self.save_hyperparameters(ignore=["_architecture", "transform"])
        self._transform = [transform] if transform else []  # in a list, to be no submodule
        self.hparams.update(convert_numpy_scalars(dict(self.hparams)), backbone=backbone)
        self._is_loaded_by_name = is_loaded_by_name
        self._adopted_settings: tuple[tuple[str, ...], float] | None = None
        self._architecture = model.to_config()
        self._datamodule_key = ImageDataModule.__qualname__
        self.metadata = TrainingMetadata(self.objective.task, provenance=model.provenance)
        # Under ddp_spawn only the state dict is returned to the main process.
        self.register_state_dict_post_hook(_add_metadata_to_state_dict)
        self.register_load_state_dict_pre_hook(_load_metadata_from_state_dict)

    @_class_only_method
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: N805
        _verify_local_checkpoint(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @property
    def preprocessing(self) -> Preprocessor:
        return self.backbone.preprocessing

    @property
    def task(self) -> Task:
        return self.metadata.task

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.metadata.classes

    @property
    def recipe(self) -> Recipe | None:
        return self.metadata.recipe

    @property
    def provenance(self) -> Provenance:
        return self.metadata.provenance

    def setup(self, stage: str) -> None:
        if stage == "fit":
            check_sync_batchnorm_is_supported(self)
        if stage == "fit" and not self.backbone.has_builtin_preprocessing:
            dataset = self._datamodule.splits.train if self._datamodule else None
            backbone_setup.adapt_to_training_data(self, dataset)
        if self._datamodule:
            self._datamodule_key = type(self._datamodule).__qualname__
            if self.classes is None and self.hparams["task"] is None:
                self.update_training_metadata(task=self._datamodule.task)
        dtype = _TRUE_HALF_DTYPES.get(self.trainer.precision, torch.float32)
        self.objective.check_dtype_holds_targets(dtype)

    def on_validation_epoch_start(self) -> None:
        self._check_class_names_match_model(_get_class_names(self.trainer.val_dataloaders))

    def on_test_epoch_start(self) -> None:
        self._check_class_names_match_model(_get_class_names(self.trainer.test_dataloaders))

    def augment_inputs(self, inputs: Batch | Tensor, names: Sequence[str]) -> Batch | Tensor:
        inputs = super().augment_inputs(inputs, names)
        for transform in self._transform:
            name = self.preprocessing.main_input_name
            batch = self.backbone.wrap_inputs_in_batch_dict(inputs)
            inputs = batch | {name: torch.stack(list(map(transform, batch[name])))}
        return inputs

    def predict_step(self, batch: Any) -> Tensor:
        """Return the class or label probabilities, or the regression values."""
        inputs = batch if isinstance(batch, Tensor | dict) else batch[0]
        return self.objective.apply_output_activation(self(inputs))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A NumPy hyperparameter also reaches the state of the optimizer, loops and callbacks.
        for key in checkpoint.keys() - {"state_dict"}:
            checkpoint[key] = convert_numpy_scalars(checkpoint[key])
        checkpoint[METADATA_KEY] = self._serialize_training_metadata()
        checkpoint[SELECTION_KEY] = self.selection.write_to_checkpoint(checkpoint, self.global_step)
        compat.remove_cli_instantiator(checkpoint)  # its parser would reject `_architecture`
        architecture = self._architecture | self.backbone.get_checkpoint_settings()
        checkpoint["hyper_parameters"]["_architecture"] = architecture

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        with suppress(RuntimeError):  # without a Trainer, the loader has verified the file
            _verify_local_checkpoint(self.trainer.ckpt_path)
        self._adopt_stored_architecture(checkpoint.get("hyper_parameters", {}))
        preprocessing = self.backbone.declared_preprocessing or self.backbone.removed_crop
        migrate_checkpoint(checkpoint, preprocessing, self._datamodule_key)
        self._restore_training_metadata(checkpoint[METADATA_KEY])
        # The checkpoint may have one class for spellings that the data has as several.
        if self.classes and len(self.classes) < self.head.out_features:
            self.head = nn.Linear(self.head.in_features, len(self.classes)).to(self.head.weight)
            self.objective = Objective(self.task, len(self.classes)).to(self.device)
            self.objective.temperature = self.selection.latest_temperature
            self.hparams["num_classes"] = len(self.classes)
        self.selection = WeightSelection(latest_temperature=self.objective.temperature)
        with suppress(RuntimeError):
            if self.trainer.state.fn == "fit" and SELECTION_KEY in checkpoint:
                self.selection = WeightSelection.restore_from_checkpoint(
                    checkpoint, checkpoint[SELECTION_KEY]
                )

    def _adopt_stored_architecture(self, arguments: dict[str, Any]) -> None:
        """Rebuild the backbone if the checkpoint's run loaded its name through another library."""
        architecture = arguments.get("_architecture", self._architecture)
        is_same_name = arguments.get("backbone") == self.hparams["backbone"]
        if is_same_name and architecture["library"] != self._architecture["library"]:
            backbone = build_backbone(architecture)
            backbone.adapt_backbone_for_training()
            if self.hparams["train"] == "lora":
                add_adapters(backbone)
            feature_count = backbone_setup.count_example_features(backbone)
            head = nn.Linear(feature_count, self.head.out_features)
            self.backbone = backbone.to(self.head.weight).train(self.training)
            self.head = head.to(self.head.weight)
            self._architecture = architecture

    def initialize_model_and_choose_recipe(self) -> Recipe:
        if self.backbone.unsupported_reason is not None:
            raise ValueError(self.backbone.unsupported_reason)
        resumed_recipe = self.recipe if self.trainer.ckpt_path is not None else None
        if self._datamodule:
            if resumed_recipe is not None:
                self._check_class_names_match_model(self._datamodule.classes)
            self._datamodule.adapt_splits_to_model()
        compat.set_up_train_dataloader(self.trainer)
        self._adapt_head_and_metadata_to_data(is_resuming=resumed_recipe is not None)
        self.objective.temperature = 1.0
        trains_head_only = self.hparams["train"] == "head"
        epoch_count = set_run_length(self.trainer, trains_head_only, resumed_recipe)
        if resumed_recipe is None:
            self.selection = WeightSelection()
        recipe = replace(resumed_recipe or self._build_recipe(), epoch_count=epoch_count)
        if not trains_head_only:  # the probe's single step must change nothing
            recipe = recipe.apply_hyperparameter_overrides(self.hparams)
        self.update_training_metadata(recipe=recipe)
        if self.trainer.is_global_zero:
            _logger.info(
                "FineTuner: %s.", recipe.format_hyperparameter_summary(bool(list_batch_norms(self)))
            )
        return recipe

    def adopt_run_settings(self, other: "FineTuner", trainer: Any) -> None:
        """Make the next fit, by ``trainer``, repeat the choices of ``other``'s run."""
        assert other.recipe is not None
        self._adopted_settings = other.recipe.augmentations, other.objective.temperature
        if other.selected_step == 0:  # no training improved on the linear probe
            self._adopted_settings = None  # the temperature was that of scaled-down logits
            self.hparams["train"] = "head"
            self.backbone = merge_adapters(self.backbone)  # a checkpoint of "head" has none
        # A fresh cycle, as long as the first run took to reach its best weights.
        step = other.selected_step or other.global_step
        epoch_count = math.ceil(other.current_epoch * step / other.global_step)
        compat.set_max_epochs(trainer, max(1, epoch_count))

    def _build_recipe(self) -> Recipe:
        data = self._datamodule
        augment = self.hparams["augment"] or ("auto" if data and not self._transform else "none")
        hparams = {**self.hparams, "augment": augment}
        recipe = build_recipe(self, hparams, data if self._is_loaded_by_name else None)
        if self._adopted_settings:
            augmentations, self.selection.latest_temperature = self._adopted_settings
            recipe = replace(recipe, augmentations=augmentations)
        return recipe

    def _adapt_head_and_metadata_to_data(self, is_resuming: bool) -> None:
        """Update ``metadata``. A new run on different classes also resets the head."""
        classes = _get_class_names(self.trainer.train_dataloader)
        if is_resuming:
            self._check_class_names_match_model(classes)
        elif None not in (classes, self.classes) and classes != self.classes:
            self.zero_head_weights()
        if classes is not None and len(classes) == self.head.out_features:
            self.update_training_metadata(classes=classes)
        if self._datamodule:
            run_provenance = self._datamodule.selection.provenance
            self.update_training_metadata(
                label=self._datamodule.options.label,
                group_column=self._datamodule.options.group_column,
                modality=self._datamodule.splits.train.modality,
            )
        else:
            run_provenance = record_training_loader(self, self.metadata.modality)
        self.update_training_metadata(provenance=self.provenance.extend(run_provenance))

    def _check_class_names_match_model(self, classes: tuple[str, ...] | None) -> None:
        if classes and self.classes and classes != self.classes:
            raise ValueError(
                f"The model's classes are {reprlib.repr(self.classes)}, but the data's are "
                f"{reprlib.repr(classes)}. Pass data with the same classes, or use `sfda test`, "
                "which matches them by name."
            )

    @property
    def _datamodule(self) -> ImageDataModule | None:
        datamodule = getattr(self.trainer, "datamodule", None)
        return datamodule if isinstance(datamodule, ImageDataModule) else None

    def update_training_metadata(self, **changes: Any) -> None:
        """Replace fields of ``metadata``, and propagate them to the loss and the backbone."""
        self.metadata = replace(self.metadata, **changes)
        self.objective.task = self.metadata.task
        self.backbone.provenance = self.provenance

    def _serialize_training_metadata(self) -> dict[str, Any]:
        settings = self.backbone.get_checkpoint_settings()
        temperature = self.selection.get_temperature(self.global_step)
        stored = self.metadata.to_dict() | {"backbone": settings, "temperature": temperature}
        return {"version": METADATA_VERSION, **stored}

    def _restore_training_metadata(self, stored: dict[str, Any]) -> None:
        self.update_training_metadata(**vars(TrainingMetadata.from_dict(stored)))
        self.backbone.restore_checkpoint_settings(stored["backbone"])
        self.objective.temperature = self.selection.latest_temperature = stored["temperature"]


def _add_metadata_to_state_dict(
    module: FineTuner, state: Any, prefix: str, metadata: dict[str, Any]
) -> None:
    metadata[METADATA_KEY] = module._serialize_training_metadata()


def _load_metadata_from_state_dict(
    module: FineTuner, state: Any, prefix: str, metadata: Any, *_: Any
) -> None:
    if METADATA_KEY in metadata and f"{prefix}head.weight" in state:
        architecture = {"preprocessing": module.backbone.removed_crop}
        stored = migrate_checkpoint_metadata(metadata[METADATA_KEY], architecture)
        module._restore_training_metadata(stored)
        if not module.backbone.has_builtin_preprocessing:
            backbone_setup.resize_head_input(module, state[f"{prefix}head.weight"].shape[1])


def _verify_local_checkpoint(path: Any) -> None:
    if isinstance(path, str | os.PathLike) and Path(path).is_file():
        verify_checkpoint_checksums(Path(path))


def _get_class_names(loader: Any) -> tuple[str, ...] | None:
    names = getattr(getattr(loader, "dataset", None), "classes", None)
    return tuple(map(str, names)) if isinstance(names, list | tuple) else None
