"""The interfaces that decode, compare and preprocess one kind of sample.

To add a modality, implement both in a subpackage of ``modalities/``, and register it in
``_MODALITY_CLASSES``.
"""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

from torch import Tensor

from sfda_lightning.data.matches import Matches

Batch = dict[str, Tensor]
Fingerprint = Literal["digest", "signature"]

DEFAULT_MODALITY = "image"
# By import path, because the implementations depend on this package.
_MODALITY_CLASSES = {"image": "sfda_lightning.modalities.image.modality:ImageModality"}


class UnreadableSampleError(ValueError):
    """One sample cannot be decoded. The message gives the reason, without the sample's name."""


class Preprocessor(ABC):
    """Converts decoded samples to the batches that one backbone takes.

    Attributes:
        main_input_name: The batch key that a bare tensor stands for.
        is_thread_safe: Whether ``transform_sample`` may run on several threads.
        augmentation_presets: The transforms that ``"light"`` and ``"strong"`` stand for.
        augmentation_candidates: Those that ``"auto"`` tests, as tuples of alternatives.
        augmentation_symmetries: The candidates that must leave each class's distribution as it is.
    """

    main_input_name: ClassVar[str]
    is_thread_safe: ClassVar[bool] = True
    augmentation_presets: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    augmentation_candidates: ClassVar[tuple[tuple[str, ...], ...]] = ()
    augmentation_symmetries: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def transform_sample(self, sample: Any) -> Tensor:
        """Return one decoded sample as a compact tensor, whose shape may vary."""

    @abstractmethod
    def collate_batch(self, samples: Sequence[Tensor]) -> Batch:
        """Stack or pad outputs of ``transform_sample``."""

    @abstractmethod
    def make_example_batch(self, batch_size: int) -> Batch:
        """Return a deterministic, valid batch, for checking a model."""

    @abstractmethod
    def get_cache_key(self) -> Hashable:
        """Return a key that is equal for preprocessors with the same ``transform_sample``."""

    @abstractmethod
    def to_config(self) -> dict[str, Any]:
        """Return the settings as builtins, for a checkpoint."""

    def augment_sample(self, sample: Any, generator: random.Random) -> Tensor:
        """Like ``transform_sample``, for a resumed run that augments as it loads its samples."""
        return self.transform_sample(sample)

    def augment_batch(self, batch: Batch, names: Sequence[str], is_certain: bool = False) -> Batch:
        """Apply the named transforms, each with its own probability unless ``is_certain``."""
        return batch

    def convert_to_model_input(self, batch: Batch) -> Batch:
        """Convert a collated batch to the model's input, on the batch's device."""
        return batch

    def __call__(self, sample: Any) -> Tensor:
        return self.transform_sample(sample)


class Modality(ABC):
    """Decodes, compares and displays one kind of sample. A source is a path or a dataset's item.

    Attributes:
        name: The key in ``_MODALITY_CLASSES``.
        plural_noun: What messages call the samples.
        input_keys: The keys under which a dataset's dict items hold a sample.
        unknown_format_reason: Why a file that fails ``is_sample_file`` is left out.
        prior_path: The fitted prior of the expected accuracy. Without one, triage ranks by the
            frozen score.
    """

    name: ClassVar[str]
    plural_noun: ClassVar[str] = "samples"
    input_keys: ClassVar[tuple[str, ...]] = ()
    unknown_format_reason: ClassVar[str] = "not in a supported format"
    prior_path: ClassVar[Path | None] = None

    @abstractmethod
    def decode_sample(self, source: Any) -> Any:
        """Return the sample at full fidelity, or raise ``UnreadableSampleError``."""

    @abstractmethod
    def compute_digest(self, sample: Any) -> str:
        """Hash a decoded sample. Exact duplicates have equal digests."""

    @abstractmethod
    def compute_signature(self, sample: Any) -> Any | None:
        """Return the small summary that ``find_duplicates`` compares, or None if there is none."""

    @abstractmethod
    def find_duplicates(self, signatures: list[Any]) -> Tensor:
        """Return the (pair_count, 2) indices of near duplicates, the most similar first."""

    @abstractmethod
    def render_preview(self, sample: Any) -> str:
        """Return a decoded sample as a data URL, for an HTML page."""

    def match_signatures(self, signatures: list[Any]) -> Matches:
        """Return the near duplicates. An override may also cluster samples that are less alike."""
        return Matches.from_pairs(self.find_duplicates(signatures), len(signatures))

    def decode_variants(
        self, source: Any, consumers: Sequence[Preprocessor | Fingerprint]
    ) -> list[Any]:
        """Return a sample for each consumer. An override may skip detail that one cannot use."""
        return [self.decode_sample(source)] * len(consumers)

    def compute_coarse_content(self, signature: Any) -> Tensor | None:
        """Return a vector from 0 to 1 that survives re-encoding. Checkpoints rely on its layout."""
        return None

    def is_sample_file(self, path: Path) -> bool:
        return path.is_file()

    def find_auxiliary_files(self, paths: list[Path], root: Path) -> dict[Path, str]:
        """Return the files that accompany the samples under ``root``, and what each is."""
        return {}

    def calibrate_decoding(self, sources: Sequence[Any]) -> Modality:
        """Return the modality with decoding settings that suit these sources."""
        return self

    def match_training_decoding(self, trained: Modality, has_files: bool) -> Modality:
        """Return the calibrated modality on the scale of a model's training data."""
        return self

    def describe_decoding_settings(self) -> list[str]:
        """Return a line for each decoding setting that a user should see."""
        return []

    def get_decoding_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments as builtins."""
        return {}

    def get_cache_key(self) -> Hashable:
        """Return a key that changes whenever the decoded samples could."""
        return self.name, repr(self.get_decoding_settings())


def create_modality(name: str = DEFAULT_MODALITY, **settings: Any) -> Modality:
    return resolve_name(_MODALITY_CLASSES[name])(**settings)
