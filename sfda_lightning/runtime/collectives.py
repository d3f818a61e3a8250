"""Collective operations across processes that each hold a shard of the samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Collectives:
    """All-reduce and all-gather over a process group. Without a group each is the identity.

    Every process of the group must make the same calls in the same order.
    """

    group: dist.ProcessGroup | None = None

    @classmethod
    def from_world_size(cls, world_size: int) -> Collectives:
        """Use the default process group if it is initialized and ``world_size > 1``."""
        return cls(dist.group.WORLD if world_size > 1 and dist.is_initialized() else None)

    @property
    def world_size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def is_single_process(self) -> bool:
        return self.world_size == 1

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        return self._all_reduce(values, dist.ReduceOp.SUM)

    def all_reduce_sum_in_place(self, tensors: list[Tensor]) -> list[Tensor]:
        """Sum each dense tensor across processes, without a copy that could run out of memory."""
        if not self.is_single_process:
            for tensor in tensors:
                flat_view = tensor.as_strided((tensor.numel(),), (1,))
                dist.all_reduce(flat_view, group=self.group)
        return tensors

    def all_reduce_max(self, values: Tensor) -> Tensor:
        return self._all_reduce(values, dist.ReduceOp.MAX)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every process's ``value``, in rank order."""
        values = [value] * self.world_size
        if not self.is_single_process:
            dist.all_gather_object(values, value, self.group)
        return values

    def run_and_sync_errors_across_ranks(self, action: Callable[[], T]) -> T:
        """Run ``action``, and raise on every process if it fails on one, so that none hangs."""
        try:
            result = action()
        except Exception as error:
            self.all_gather_object(
                f"Process {self.rank} failed with {type(error).__name__}: {error}"
            )
            raise
        for error_message in self.all_gather_object(""):
            if error_message:
                raise RuntimeError(error_message)
        return result

    def run_on_rank_zero_and_broadcast(self, action: Callable[[], T]) -> T:
        """Run ``action`` on rank 0 only, and return its result on every process."""
        local_results = self.run_and_sync_errors_across_ranks(
            lambda: [action()] if self.rank == 0 else []
        )
        return self.all_gather_object(local_results)[0][0]

    def all_gather(self, values: Tensor) -> tuple[Tensor, slice]:
        """Return all processes' rows and the slice of the local ones. Row counts may differ."""
        if self.is_single_process:
            return values, slice(0, len(values))
        row_counts = self.all_gather_object(len(values))
        padded = values.new_zeros((max(*row_counts, 1), *values.shape[1:]))
        padded[: len(values)] = values
        shards = [torch.empty_like(padded) for _ in row_counts]
        dist.all_gather(shards, padded, self.group)
        start = sum(row_counts[: self.rank])
        unpadded = [shard[:count] for shard, count in zip(shards, row_counts, strict=True)]
        return torch.cat(unpadded), slice(start, start + len(values))

    def all_gather_on_cpu(self, values: Tensor) -> tuple[Tensor, slice]:
        """Like ``all_gather``, for small CPU tensors, which NCCL does not support."""
        shards = self.all_gather_object(values if self.is_single_process else values.clone())
        start = sum(map(len, shards[: self.rank]))
        return torch.cat(shards), slice(start, start + len(values))

    def concatenate_local_batches(
        self, batches: list[Tensor], device: torch.device
    ) -> Tensor | None:
        """Concatenate the local batches, with a row shape and dtype common to all processes.

        A process without batches gets an empty tensor. Returns None if no process has a batch.
        """
        local_layouts = {(batch.shape[1:], batch.dtype) for batch in batches}
        layouts = set().union(*self.all_gather_object(local_layouts))
        shapes = {shape for shape, _ in layouts}
        if not shapes:
            return None
        if len(shapes) > 1:
            raise ValueError(f"Batches must have one row shape, got {sorted(map(tuple, shapes))}.")
        dtype = reduce(torch.promote_types, {dtype for _, dtype in layouts})
        empty = torch.empty((0, *shapes.pop()), dtype=dtype, device=device)
        return torch.cat([empty, *(batch.to(device) for batch in batches)])

    def _all_reduce(self, values: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
        if not self.is_single_process:
            values = values.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(values, operation, self.group)
        return values


SINGLE_PROCESS = Collectives()
