"""The labels, groups and weights of the samples that a probe is scored on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sfda_lightning.choices import Task
from sfda_lightning.runtime.hashing import hash_values

if TYPE_CHECKING:
    from sfda_lightning.data import LabeledDataset


@dataclass(frozen=True)
class SampleLabels:
    """Each sample's target, stratum (its class, or the nearest equivalent) and group.

    Attributes:
        class_frequencies: Those of the population, since a small subset oversamples rare classes.
        plural_noun: What messages call the samples.
    """

    target: Tensor
    strata: Tensor
    groups: Tensor | None = None
    task: Task = "classification"
    class_frequencies: Tensor | None = None
    plural_noun: str = "samples"

    @classmethod
    def from_dataset(
        cls, dataset: LabeledDataset, population: LabeledDataset | None = None
    ) -> SampleLabels:
        frequencies = None
        if population is not None and dataset.task == "classification":
            frequencies = population.targets.bincount().double() / len(population)
        noun = dataset.modality.plural_noun
        return cls(dataset.targets, dataset.strata, dataset.groups, dataset.task, frequencies, noun)

    @property
    def weights(self) -> Tensor:
        """Each sample's weight in an accuracy. A class's weights sum to its frequency."""
        weights = torch.ones(len(self), dtype=torch.float64)
        if self.class_frequencies is not None:
            weights = self.class_frequencies[self.target] / self.target.bincount()[self.target]
        return weights / weights.sum()

    @property
    def majority_class_accuracy(self) -> float:
        """The accuracy of always predicting the most frequent class."""
        class_indices = self.target.unique(return_inverse=True)[1]
        return round(class_indices.bincount(self.weights).max().item(), 12)

    @property
    def digest(self) -> str:
        return hash_values(self.target, self.groups, self.task, self.class_frequencies)

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, index: Tensor | slice) -> SampleLabels:
        groups = None if self.groups is None else self.groups[index]
        return replace(self, target=self.target[index], strata=self.strata[index], groups=groups)
