"""The time limit of triage."""

import math
import time
from dataclasses import dataclass, field

import torch

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.decoding import decode_and_fingerprint_samples
from sfda_lightning.runtime.collectives import Collectives

_PLANNED_FRACTION = 0.8  # of the remaining time, since costs are only estimated
_DECODING_FRACTION = 0.25
_TIMED_SAMPLE_COUNT = 16
MIN_SAMPLE_COUNT = 100  # however short the budget is


@dataclass(frozen=True)
class TimeBudget:
    """A limit of ``seconds`` from ``start``, or no limit if ``seconds`` is None."""

    seconds: float | None
    start: float = field(default_factory=time.time)  # wall-clock time, which processes share

    def get_available_seconds(self, collectives: Collectives) -> float:
        """Return the time that the next step may plan to use. It is equal on every process."""
        if self.seconds is None:
            return math.inf
        deadline = self.start + self.seconds
        return _PLANNED_FRACTION * collectives.run_on_rank_zero_and_broadcast(
            lambda: deadline - time.time()
        )

    def cap_sample_count_by_decode_time(self, dataset: LabeledDataset, requested_count: int) -> int:
        """Reduce ``requested_count`` to what can be decoded in a quarter of the budget."""
        if self.seconds is None or min(requested_count, len(dataset)) <= MIN_SAMPLE_COUNT:
            return requested_count
        indices = torch.linspace(0, len(dataset) - 1, _TIMED_SAMPLE_COUNT).long().tolist()
        start = time.perf_counter()
        decode_and_fingerprint_samples(dataset, indices, "digest")
        seconds_per_sample = (time.perf_counter() - start) / _TIMED_SAMPLE_COUNT
        decodable_count = int(_DECODING_FRACTION * self.seconds / seconds_per_sample)
        return min(requested_count, max(MIN_SAMPLE_COUNT, decodable_count))
