"""The input and output types of extraction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from sfda_lightning.backbones import Backbone, ModelOptions, load_backbone

FEATURES = "features"
SOURCE_PROBABILITIES = "source_probabilities"
STAGES = "stages"
LAYER_PREFIX = "layer:"  # since a layer may itself be called "features"


@dataclass(frozen=True)
class ExtractionRequest:
    """One model to run, and the outputs to extract from it.

    Attributes:
        name: The model's name in progress bars, failures and the ranking.
        model: A name that ``load_backbone`` takes, or a loaded backbone.
        options: How to load a model that is given by name.
        outputs: Any of ``"features"``, the final features, which are always returned;
            ``"source_probabilities"``, the softmax of the pretrained classifier;
            ``"stages"``, the pooled outputs of up to three layers spread over the model's depth;
            and ``"layer:NAME"``, the pooled output of the submodule NAME of ``backbone.module``.
    """

    name: str
    model: str | Backbone
    options: ModelOptions = field(default_factory=ModelOptions)
    outputs: tuple[str, ...] = (FEATURES,)

    def __post_init__(self) -> None:
        for output in self.outputs:
            is_known = output in (FEATURES, SOURCE_PROBABILITIES, STAGES)
            if not is_known and not output.startswith(LAYER_PREFIX):
                raise ValueError(
                    f"`outputs` must contain only {FEATURES!r}, {SOURCE_PROBABILITIES!r}, "
                    f"{STAGES!r} or '{LAYER_PREFIX}NAME', got {output!r}."
                )

    @property
    def layer_outputs(self) -> list[str]:
        """The outputs that come from inner layers, sorted and deduplicated."""
        return sorted(set(self.outputs) - {FEATURES, SOURCE_PROBABILITIES})

    @property
    def is_loaded_by_name(self) -> bool:
        return isinstance(self.model, str)

    def load_backbone(self) -> Backbone:
        """Return the backbone. A model given by name is reloaded on every call."""
        if isinstance(self.model, str):
            return load_backbone(self.model, **vars(self.options))
        return self.model


@dataclass(frozen=True)
class ExtractionResult:
    """One model's outputs for N samples, with its size and throughput.

    Attributes:
        tensors: An (N, D) float32 tensor on the CPU for each output, by the request's name for it.
            The stages are numbered, as in ``"stages:0"``.
        parameter_count: The number of parameters that the final features depend on.
        samples_per_second: The throughput of the forward pass alone, on one device.
    """

    tensors: Mapping[str, Tensor]
    parameter_count: int
    samples_per_second: float

    @property
    def features(self) -> Tensor:
        return self.tensors[FEATURES]

    @property
    def stages(self) -> list[Tensor]:
        """The stages' features in order of depth, followed by the final features."""
        names = sorted(name for name in self.tensors if name.startswith(STAGES))
        return [self.tensors[name] for name in (*names, FEATURES)]

    def __getitem__(self, rows: Tensor | slice) -> ExtractionResult:
        return replace(self, tensors={name: values[rows] for name, values in self.tensors.items()})
