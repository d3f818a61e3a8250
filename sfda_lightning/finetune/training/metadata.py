"""The metadata in a ``FineTuner``'s checkpoint. ``records/fine_tuner.py`` has the migrations."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sfda_lightning.choices import Task
from sfda_lightning.data.modality import Modality, create_modality
from sfda_lightning.data.provenance import Provenance, serialize_modality
from sfda_lightning.finetune.recipe.rules import Recipe
from sfda_lightning.runtime.compat import map_pytree_leaves


@dataclass(frozen=True)
class TrainingMetadata:
    """The state, other than weights, that a model derives from its training data.

    Attributes:
        task: The type of the targets.
        classes: The name of each output.
        recipe: The hyperparameters of the last fit.
        label: The table's label column.
        group_column: The table's group column, if it was not inferred.
        provenance: The samples that these weights and their ancestors were trained on.
        modality: The modality, with the settings that decoded the training samples.
    """

    task: Task = "classification"
    classes: tuple[str, ...] | None = None
    recipe: Recipe | None = None
    label: str | None = None
    group_column: str | None = None
    provenance: Provenance = field(default_factory=Provenance)
    modality: Modality = field(default_factory=create_modality)

    @cached_property
    def trained_on(self) -> tuple[str, ...] | None:
        """The digest of each known training sample, or None if there are none."""
        digests = {digest for record in self.provenance.training for digest in record.digests}
        return tuple(sorted(digests)) or None

    def to_dict(self) -> dict[str, Any]:
        settings = {
            "task": self.task,
            "classes": self.classes,
            "recipe": self.recipe and asdict(self.recipe),
            "label": self.label,
            "group_column": self.group_column,
            "modality": serialize_modality(self.modality),
        }
        samples = {"provenance": self.provenance.to_dict(), "trained_on": self.trained_on}
        return convert_numpy_scalars(settings) | samples

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> TrainingMetadata:
        fields = {name: stored[name] for name in cls.__annotations__ if name in stored}
        fields["recipe"] = stored["recipe"] and Recipe(**stored["recipe"])
        fields["modality"] = create_modality(**stored["modality"])
        fields["provenance"] = Provenance.from_dict(stored["provenance"])
        return cls(**fields)


def convert_numpy_scalars(nested: Any) -> Any:
    """Replace NumPy scalars, which ``torch.load(weights_only=True)`` rejects, with builtins."""

    def convert_leaf(value: Any) -> Any:
        is_scalar = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
        return value.item() if is_scalar else value

    return map_pytree_leaves(convert_leaf, nested)
