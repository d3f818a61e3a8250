"""Detection of duplicate samples, which would leak their labels into a leave-one-out estimate."""

import torch
from torch import Tensor

from sfda_lightning.functional.linalg.products import split_rows_into_block_slices
from sfda_lightning.runtime.collectives import Collectives

_PREFIX_COLUMN_COUNT = 16


def assign_duplicate_ids(
    features: Tensor, index: Tensor, collectives: Collectives
) -> tuple[Tensor, slice]:
    """Assign 0-based ids to the samples of all processes, equal where the features are equal.

    Returns the ids and this process's slice of them. The first few columns distinguish most
    samples, so only samples that collide on those are hashed in full.
    """
    hashes = _hash_rows(features[:, :_PREFIX_COLUMN_COUNT], index)
    all_hashes, local_rows = collectives.all_gather(hashes)
    _, ids, counts = all_hashes.unique(return_inverse=True, return_counts=True)
    if len(counts) == len(ids):
        return ids, local_rows
    colliding = (counts[ids[local_rows]] > 1).nonzero()[:, 0]
    hashes[colliding] = _hash_rows(features, index[colliding])
    all_hashes, _ = collectives.all_gather(hashes)
    return all_hashes.unique(return_inverse=True)[1], local_rows


def assign_ids_to_distinct_pairs(ids: Tensor, codes: Tensor) -> Tensor:
    """Return one id per distinct (id, code) pair. Both inputs must be 0-based."""
    return (ids * (codes.max() + 1) + codes).unique(return_inverse=True)[1]


def _hash_rows(features: Tensor, index: Tensor) -> Tensor:
    """Hash each sample's bits to 64 bits. Integer sums do not depend on the summation order."""
    dtype = torch.promote_types(features.dtype, torch.float32)
    word_count = features.shape[1] * dtype.itemsize // 4
    generator = torch.Generator("cpu").manual_seed(0)
    keys = torch.randint(2**62, (word_count,), generator=generator, device="cpu") * 2 + 1
    keys = keys.to(features.device)
    hashes = torch.zeros_like(index)
    for block in split_rows_into_block_slices(len(index), 4 * word_count, features.device):
        values = features.index_select(0, index[block]).to(dtype) + 0.0  # −0.0 becomes 0.0
        products = values.contiguous().view(torch.int32) * keys
        hashes[block] += products.bitwise_xor_(products >> 32).sum(1)
    return hashes
