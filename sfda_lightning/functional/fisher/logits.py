"""The held-out logits, computed in blocks of samples so that no (N, C) matrix is required."""

import math
from collections.abc import Iterator

from torch import Tensor

from sfda_lightning.functional.fisher.leave_one_out import HeldOutFit
from sfda_lightning.functional.inputs.labeled_features import LabeledFeatures, RowBlock

MAX_CACHED_LOGITS = 2**24  # blocks beyond this element count are recomputed on every read


class HeldOutLogits:
    """Each sample's δ_c − max δ. The shift preserves the softmax and bounds its terms by 1.

    Attributes:
        class_means: The class means of the scored samples' logits, complete once every block has
            been read.
    """

    def __init__(self, fit: HeldOutFit, is_scored: Tensor | None = None) -> None:
        self.fit = fit
        self.samples = fit.samples
        self.class_means = ClassMeanLogits(fit.samples, is_scored)
        logit_count = self.samples.sample_count * len(self.samples.class_counts)
        self.cache_stride = math.ceil(logit_count / MAX_CACHED_LOGITS)
        self._cache: dict[int, Tensor] = {}  # every `cache_stride`-th block, by index
        self._unread_indices = set(range(len(fit.blocks)))

    def iter_logit_blocks(self, stride: int = 1) -> Iterator[tuple[RowBlock, Tensor]]:
        """Yield every ``stride``-th block with its (samples, C) logits, which are read-only."""
        for index in range(0, len(self.fit.blocks), stride):
            block = self.fit.blocks[index]
            if (logits := self._cache.get(index)) is None:
                distances = self.fit.compute_heldout_class_distances(block)
                logits = distances.sub_(distances.amin(1, keepdim=True)).mul_(-0.5)
                if index % self.cache_stride == 0:
                    self._cache[index] = logits
            if index in self._unread_indices:
                self._unread_indices.remove(index)
                self.class_means.accumulate_class_logits(logits, block)
            yield block, logits


class ClassMeanLogits:
    """Accumulates each class's mean logits. If C² > ``MAX_CACHED_LOGITS``, classes are pooled."""

    def __init__(self, samples: LabeledFeatures, is_scored: Tensor | None) -> None:
        class_count = len(samples.class_counts)
        self.samples = samples
        self.is_scored = is_scored
        self.class_counts = samples.count_by_class(is_scored)
        self.is_pooled = class_count**2 > MAX_CACHED_LOGITS
        self.sums = samples.class_counts.new_zeros(
            (1 if self.is_pooled else class_count, class_count)
        )

    def accumulate_class_logits(self, logits: Tensor, block: RowBlock) -> None:
        """Accumulate the (samples, C) ``logits`` of one block."""
        labels = self.samples.labels[block]
        if self.is_scored is not None:
            logits = logits * self.is_scored[block, None]
        if self.is_pooled:
            self.sums += self.class_counts[labels].reciprocal() @ logits.double()
        else:
            self.sums.index_add_(0, labels, logits.double())

    def average_other_class_logits(self) -> Tensor:
        """Return o_y for each class y, as (C, C). If pooled, the average includes class y."""
        class_count = len(self.class_counts)
        sums = self.samples.collectives.all_reduce_sum(self.sums)
        if self.is_pooled:
            return (sums / class_count).to(self.samples.dtype).expand(class_count, class_count)
        means = sums / self.class_counts[:, None]
        return ((means.sum(0) - means) / (class_count - 1)).to(self.samples.dtype)
