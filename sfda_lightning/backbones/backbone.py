"""A feature extractor and the preprocessor that it expects."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.backbones.fusion import Fusion
from sfda_lightning.data.modality import Batch, Preprocessor
from sfda_lightning.data.provenance import Provenance
from sfda_lightning.modalities.image import augmentation
from sfda_lightning.modalities.image.pixels import as_float_tensor, as_pil_image
from sfda_lightning.runtime.pooling import pool_features


@dataclass(frozen=True, eq=False)
class UserPreprocessor(Preprocessor):
    """Stacks the outputs of a user's ``transform``, which need not be thread-safe."""

    transform: Callable[[Any], Tensor]
    input_shape: tuple[int, ...] | None = None  # of one training sample, once a fit has started

    main_input_name = "inputs"
    is_thread_safe = False

    def transform_sample(self, sample: Any) -> Tensor:
        return torch.as_tensor(self.transform(sample))

    def collate_batch(self, samples: Sequence[Tensor]) -> Batch:
        shapes = list(dict.fromkeys(tuple(sample.shape) for sample in samples))
        if len(shapes) > 1:
            raise ValueError(
                f"The transformed samples must have one shape, got both {shapes[0]} and "
                f"{shapes[1]}. Give the model a transform that resizes them."
            )
        return {"inputs": torch.stack(list(samples))}

    def make_example_batch(self, batch_size: int) -> Batch:
        """Without ``input_shape`` this assumes images, which the model may not take."""
        image = as_pil_image(torch.zeros(3, 224, 224, dtype=torch.uint8))
        shape = self.input_shape or self.transform_sample(image).shape
        generator = torch.Generator("cpu").manual_seed(0)
        return {"inputs": torch.rand(batch_size, *shape, generator=generator, device="cpu")}

    def get_cache_key(self) -> Hashable:
        return id(self.transform)

    def to_config(self) -> dict[str, Any]:
        return {"input_shape": self.input_shape}


class UserImagePreprocessor(UserPreprocessor):
    """For (C, H, W) inputs. Their range is unknown, so only geometric transforms apply."""

    augmentation_presets = augmentation.PRESETS | {"strong": ("large crops", "horizontal flips")}
    augmentation_candidates = augmentation.CANDIDATES
    augmentation_symmetries = augmentation.SYMMETRIES

    def augment_batch(self, batch: Batch, names: Sequence[str], is_certain: bool = False) -> Batch:
        return {key: augmentation.augment_pixels(batch[key], names, is_certain) for key in batch}


class Backbone(nn.Module):
    """A model to rank: a batch in, one feature vector for each sample out.

    Args:
        module: Maps a batch to features. Feature maps and token sequences are averaged.
        transform: Maps one sample to the module's input. It gets an RGB image, or whatever else
            your dataset returns. By default images become floats from 0 to 1.
        name: Its name in the ranking.
        cache_key: Identifies the code and settings of ``module`` and ``transform``; change it
            when you change either. The weights are hashed too. Without it nothing is cached.

    Example:
        >>> import torch
        >>> backbone = Backbone(nn.Conv2d(3, 8, 3), name="one convolution")
        >>> backbone(torch.rand(2, 3, 16, 16)).shape
        torch.Size([2, 8])
    """

    transform: Callable[[Any], Tensor] | None
    unsupported_reason: str | None = None  # the error unless a checkpoint supplies preprocessing
    is_fine_tuned = False  # by `FineTuner`, whose preprocessing it keeps by default
    declared_preprocessing: dict[str, Any] | None = None  # what its publisher's settings state
    is_user_module = True  # its code is not stored, so `build_backbone` cannot build it
    input_shape: tuple[int, ...] | None = None  # see `UserPreprocessor`
    provenance = Provenance()  # the samples that it has been fine-tuned on

    def __init__(
        self,
        module: nn.Module,
        transform: Callable[[Any], Tensor] | None = None,
        name: str | None = None,
        cache_key: str | None = None,
    ) -> None:
        super().__init__()
        self.module = module
        self.__dict__["transform"] = transform  # not a submodule, even if it is a Module
        self.has_own_transform = transform is not None
        self.name = name or type(module).__name__
        self.cache_key = cache_key
        self.removed_crop: dict[str, Any] = {}  # the settings that the whole frame replaced

    @property
    def has_builtin_preprocessing(self) -> bool:
        return isinstance(self.transform, Preprocessor)

    @property
    def preprocessing(self) -> Preprocessor:
        if isinstance(self.transform, Preprocessor):
            return self.transform
        is_image = len(self.input_shape or ()) == 3
        preprocessor_class = UserImagePreprocessor if is_image else UserPreprocessor
        return preprocessor_class(self.transform or as_float_tensor, self.input_shape)

    @property
    def source_head(self) -> nn.Module | None:
        """The linear classifier that the model was pretrained with, if it is known."""
        return None

    @property
    def feature_parameters(self) -> list[nn.Parameter]:
        """The parameters that the features depend on."""
        return list(self.module.parameters())

    @property
    def parameter_count(self) -> int:
        """The number of values in ``feature_parameters``."""
        return sum(parameter.numel() for parameter in self.feature_parameters)

    def forward(self, batch: Batch | Tensor) -> Tensor:
        """Return the (N, D) features of a collated batch, or of its main input alone."""
        batch = self.preprocessing.convert_to_model_input(self.wrap_inputs_in_batch_dict(batch))
        weight = next(self.module.parameters(), None)
        if weight is not None and weight.is_floating_point():
            batch = {
                name: values.to(weight.dtype) if values.is_floating_point() else values
                for name, values in batch.items()
            }
        return self.extract_features(batch)

    def wrap_inputs_in_batch_dict(self, inputs: Batch | Tensor) -> Batch:
        if isinstance(inputs, Tensor):
            return {self.preprocessing.main_input_name: inputs}
        return inputs

    def extract_features(self, batch: Batch) -> Tensor:
        """Return the pooled (N, D) features of a normalized batch."""
        return self.pool_layer_output(self.module(*batch.values()), batch)

    def pool_layer_output(self, output: Any, batch: Batch) -> Tensor:
        """Average any layer's output to (N, D), without the padding of ``attention_mask``."""
        return pool_features(output, self.module, batch.get("attention_mask"))

    def create_layer_fusion(self) -> Fusion:
        """Return the inference optimizations that suit this kind of model."""
        return Fusion(self)

    def adapt_backbone_for_training(self) -> None:
        """Adapt the model to being fine-tuned."""

    def disable_pretrained_classifier(self) -> None:
        """Stop offering the pretrained classifier, once the features no longer match it."""

    def get_checkpoint_settings(self) -> dict[str, Any]:
        """Return the settings, other than weights, that a fine-tuned model must keep."""
        settings = {"has_own_transform": self.has_own_transform} if self.is_user_module else {}
        return {"preprocessing": self.preprocessing.to_config(), **settings}

    def restore_checkpoint_settings(self, settings: dict[str, Any]) -> None:
        """Restore any subset of what ``get_checkpoint_settings`` returned."""
        if settings.get("has_own_transform", self.has_own_transform) != self.has_own_transform:
            expected = "module" if self.has_own_transform else "(module, transform)"
            raise ValueError(f"The checkpoint was trained with `backbone={expected}`. Pass that.")
        self.input_shape = settings["preprocessing"].get("input_shape")

    def to_config(self) -> dict[str, Any]:
        """Return, as builtins, what ``build_backbone`` needs to make this model offline."""
        return {"library": "user", "name": self.name}
