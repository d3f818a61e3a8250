"""Digests that identify samples, and sketches that still do after re-encoding or resizing.

A sketch is the contrast (standard deviation) of a sample's coarse content, followed by a fixed
random projection of that content. It preserves distances, and is small enough to store for every
training sample. Checkpoints hold sketches, so their definition must never change.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from sfda_lightning.data.decoding import DecodingReport
from sfda_lightning.data.labeled_dataset import LabeledDataset

_WIDTH = 32
_STORED_DTYPE = "<f2"
# Distances are root mean squares, of content that ranges from 0 to 1.
_MAX_DISTANCE = 0.02
_ROUNDING_DISTANCE = 0.002  # half of an 8-bit level
_MAX_RATIO_TO_RUNNER_UP = 0.25
_MAX_RATIO_TO_QUARTILE = 0.08
_MIN_QUARTILE_TO_CONTRAST = 0.5
_QUARTILE_SAMPLE_COUNT = 256
_MAX_BLOCK_ELEMENTS = 2**24


@dataclass(frozen=True)
class Fingerprints:
    """The digests of some of a dataset's samples by index, and a row of ``sketches`` for all.

    The row of a sample without a signature is NaN.
    """

    digests: dict[int, str]
    sketches: Tensor

    @classmethod
    def from_report(cls, dataset: LabeledDataset, report: DecodingReport) -> Fingerprints:
        sketches = torch.full((len(dataset), _WIDTH), torch.nan, dtype=torch.float64)
        for index, signature in report.signatures.items():
            content = dataset.modality.compute_coarse_content(signature)
            if content is not None:
                sketches[index, 0] = content.std()
                sketches[index, 1:] = _create_projection(len(content)) @ (content.double() - 0.5)
        return cls(dict(report.digests), sketches)

    @classmethod
    def merge(cls, parts: Sequence[Fingerprints]) -> Fingerprints:
        """Join the fingerprints of different samples of one dataset."""
        digests = {index: digest for part in parts for index, digest in part.digests.items()}
        return cls(digests, reduce(torch.fmin, (part.sketches for part in parts)))


def encode_sketches(sketches: Tensor) -> str:
    if sketches.isnan().all():
        return ""
    return base64.b64encode(sketches.numpy().astype(_STORED_DTYPE).tobytes()).decode()


def find_matching_sketches(sketches: Tensor, encoded_references: str) -> Tensor:
    """Return each sketch's row among the references, or -1 unless one is far closer than the rest.

    A sample that resembles a quarter of the references, as from a fixed camera, matches nothing.
    """
    values = np.frombuffer(base64.b64decode(encoded_references), _STORED_DTYPE)
    references = torch.from_numpy(values.astype(np.float64)).view(-1, _WIDTH)
    rows = references.isfinite().all(1).nonzero()[:, 0]
    if len(rows) < 3 or len(sketches) == 0:
        return torch.full((len(sketches),), -1)
    references = references[rows]
    matches = []
    for block in sketches.split(max(1, _MAX_BLOCK_ELEMENTS // len(rows))):
        distances = torch.cdist(block, references)
        nearest = distances.topk(2, largest=False)
        quartile = distances[:, :_QUARTILE_SAMPLE_COUNT].quantile(0.25, 1)  # in digest order
        threshold = torch.minimum(
            _MAX_RATIO_TO_RUNNER_UP * nearest.values[:, 1], _MAX_RATIO_TO_QUARTILE * quartile
        ).clamp(max=_MAX_DISTANCE)
        is_match = nearest.values[:, 0].clamp(min=_ROUNDING_DISTANCE) < threshold
        is_match &= quartile > _MIN_QUARTILE_TO_CONTRAST * block[:, 0]
        matches.append(torch.where(is_match, rows[nearest.indices[:, 0]], -1))
    return torch.cat(matches)


@lru_cache
def _create_projection(length: int) -> Tensor:
    """Return scaled random signs. A hash is stable across releases, unlike a library's RNG."""
    size = (_WIDTH - 1) * length
    stream = hashlib.shake_128(b"sketch").digest(size)
    signs = 2.0 * (np.frombuffer(stream, np.uint8) % 2) - 1
    return torch.from_numpy(signs).view(-1, length) / size**0.5
