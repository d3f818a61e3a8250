"""The validated arguments of ``triage``, which every process receives."""

from dataclasses import dataclass
from pathlib import Path

from sfda_lightning.choices import EnsembleRule, Precision
from sfda_lightning.data import LabeledDataset
from sfda_lightning.extraction.request import ExtractionRequest
from sfda_lightning.ranking.selection.budget import TimeBudget
from sfda_lightning.ranking.selection.expected_accuracy import Prior, load_accuracy_prior


@dataclass(frozen=True)
class TriageSettings:
    """``dataset`` is the subset of ``population`` to score."""

    dataset: LabeledDataset
    validation_dataset: LabeledDataset | None
    population: LabeledDataset
    requests: list[ExtractionRequest]
    measure: str
    predicts_accuracy: bool
    seed: int
    race: bool
    short_finetune: bool | None  # None decides by the sample count
    budget: TimeBudget
    ensemble_size: int | None
    ensemble_rule: EnsembleRule
    cache_directory: Path | None
    precision: Precision
    progress: bool

    @property
    def prior(self) -> Prior:
        """The modality's prior, which exists if ``predicts_accuracy``."""
        assert self.dataset.modality.prior_path is not None
        return load_accuracy_prior(self.dataset.modality.prior_path)
