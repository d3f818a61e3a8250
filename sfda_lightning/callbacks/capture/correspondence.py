"""Test which rows of a tensor belong to which samples, by perturbing and permuting a batch."""

import random
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sfda_lightning.callbacks.capture.hooks import RowLayout
from sfda_lightning.callbacks.capture.labels import LabelReader
from sfda_lightning.runtime.batches import select_batch_rows_to_device
from sfda_lightning.runtime.isolation import seed_global_rngs_temporarily

# A step may mix or shuffle only some of its batches, so a random one is run with several seeds.
_MAX_TRIAL_COUNT = 8
_MIN_COUNT_FOR_TWO_PERTURBED = 7  # so that the median of the other rows is not a mixup partner

RowFunction = Callable[[Any], Sequence[Tensor | None]]


class RowMismatchError(ValueError):
    """A step's rows do not correspond to the samples of its batch."""

    def __str__(self) -> str:
        return (
            "its rows do not match the batch's samples, as when a step reorders or generates "
            "samples, or mixes them as mixup does"
        )


class Correspondence(IntEnum):
    """Whether row i belongs to sample i, from the worst result to the best."""

    MISMATCHED = 0
    UNOBSERVABLE = 1  # no input changes the rows, as with a head of zeros
    VERIFIED = 2


class RowProbe:
    """Runs ``compute_rows`` on variants of the ``rows`` of ``batch``, each at most once."""

    def __init__(
        self,
        compute_rows: RowFunction,
        batch: Any,
        reader: LabelReader,
        device: torch.device,
        rows: Tensor,
    ) -> None:
        self.sample_count = len(rows)
        self._compute_rows = compute_rows
        self._batch = batch
        self._batch_size = len(reader(batch))
        self._rows = rows
        self._reader = reader
        self._device = device
        self._is_random = False
        self._run_variant = cache(self._compute_variant_rows)

    def get_original_rows(self) -> Sequence[Tensor | None]:
        return self._run_variant(0, "original")

    def select_original_batch(self) -> Any:
        """Return a copy of the batch that ``get_original_rows`` describes."""
        return self._select_samples(self._get_sample_order(0))

    def is_reproducible(self) -> bool:
        """Whether a repeated run gives the same rows, unlike with a private generator."""
        pairs = zip(
            self.get_original_rows(), self._compute_variant_rows(0, "original"), strict=True
        )
        return all(
            first is None or (second is not None and torch.equal(first, second))
            for first, second in pairs
        )

    def measure_correspondence(self, index: int, layout: RowLayout) -> Correspondence:
        """Test the rows that ``layout`` selects from result ``index`` of ``compute_rows``."""

        def get_views(trial: int, variant: str) -> Tensor:
            rows = self._run_variant(trial, variant)[index]
            if rows is None:
                raise RowMismatchError
            try:
                return layout.select_views(rows, self.sample_count).detach().float().nan_to_num()
            except ValueError:
                raise RowMismatchError from None

        try:
            get_views(0, "original")
            return self._run_trials(get_views)
        except RowMismatchError:
            return Correspondence.MISMATCHED

    def _run_trials(self, get_views: Callable[[int, str], Tensor]) -> Correspondence:
        if self.sample_count == 1:
            return Correspondence.VERIFIED
        perturbed_count = self._perturbed_count
        depends_on_inputs = False
        for trial in range(_MAX_TRIAL_COUNT):
            original = get_views(trial, "original")  # (views, samples, width)
            changes = (get_views(trial, "perturbed") - original).norm(dim=2)
            direct, indirect = changes[:, :perturbed_count], changes[:, perturbed_count:]
            expected = original[:, self._permutation.to(original.device)]
            error = (get_views(trial, "permuted") - expected).norm()
            # Batch statistics preserve equivariance, and random augmentation preserves locality.
            is_equivariant = bool(error <= 1e-3 * (original - expected).norm())
            if not is_equivariant and not _is_change_localized(direct, indirect):
                return Correspondence.MISMATCHED
            depends_on_inputs |= bool(direct.any())
            if is_equivariant and depends_on_inputs and not self._is_random:
                break
            if trial and not depends_on_inputs:
                is_unaffected = is_equivariant and not indirect.any()
                return Correspondence.UNOBSERVABLE if is_unaffected else Correspondence.MISMATCHED
        return Correspondence.VERIFIED

    @property
    def _perturbed_count(self) -> int:
        return 2 if self.sample_count >= _MIN_COUNT_FOR_TWO_PERTURBED else 1

    @property
    def _permutation(self) -> Tensor:
        """A random cycle, which commutes with no reversal, shift or seeded shuffle of a step."""
        cycle = _generate_permutation(self.sample_count, _MAX_TRIAL_COUNT)
        return torch.empty_like(cycle).scatter_(0, cycle, cycle.roll(1))

    def _get_sample_order(self, trial: int) -> Tensor:
        return self._rows[_generate_permutation(self.sample_count, trial)]

    def _select_samples(self, rows: Tensor) -> Any:
        return select_batch_rows_to_device(self._batch, rows, self._batch_size, self._device)

    def _compute_variant_rows(self, trial: int, variant: str) -> Sequence[Tensor | None]:
        order = self._get_sample_order(trial)
        batch = self._select_samples(order[self._permutation] if variant == "permuted" else order)
        if variant == "perturbed":
            # The labels stay, so that inputs generated from the labels do not change.
            labels = self._reader.split_batch(batch)[1]
            count = self._perturbed_count
            batch = self._select_samples(torch.cat([order[-count:], order[count:]]))
            self._reader.split_batch(batch)[1].copy_(labels)
        with seed_global_rngs_temporarily(self._device):
            unconsumed_values = [_draw_random_values(self._device) for _ in range(trial + 1)][-1]
        with seed_global_rngs_temporarily(self._device):
            for _ in range(trial):
                _draw_random_values(self._device)
            rows = self._compute_rows(batch)
            self._is_random |= _draw_random_values(self._device) != unconsumed_values
        return rows


def contains_rows(candidates: Tensor, rows: Tensor) -> bool:
    """Whether each of ``rows`` is one of ``candidates``, up to rounding errors."""
    candidates, rows = candidates.float(), rows.float()
    distances = (rows[:, None] - candidates).norm(dim=2).amin(1)
    spread = (candidates - candidates.mean(0)).norm(dim=1).mean()
    return bool((distances <= 0.05 * spread + 1e-5 * rows.norm(dim=1)).all())


def _is_change_localized(direct: Tensor, indirect: Tensor) -> bool:
    """Whether the rows of the perturbed samples changed in each view, and hardly any others."""
    if not direct.amax(1).all():
        return not direct.any() and not indirect.any()
    # Mixup changes only the partners' rows, whereas a batch statistic changes all rows slightly.
    is_mixed = indirect.max() > 20 * indirect.median() + 1e-3 * direct.max()
    return bool(indirect.max() < direct.max() / 2 and not is_mixed)


def _generate_permutation(count: int, seed: int) -> Tensor:
    # The offset avoids the small seeds that a step may use itself.
    generator = torch.Generator("cpu").manual_seed(2**30 + seed)
    return torch.randperm(count, generator=generator, device="cpu")


def _draw_random_values(device: torch.device) -> list[float]:
    """Advance each global generator."""
    tensors = torch.rand((), device="cpu"), torch.rand((), device=device)
    return [random.random(), np.random.rand(), *map(float, tensors)]
