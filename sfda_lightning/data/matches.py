"""What a modality finds by comparing samples, before their labels are considered."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor


@dataclass(frozen=True)
class Matches:
    """The near duplicates among N samples.

    Attributes:
        pairs: (pair_count, 2) The indices of near duplicates, the most similar first.
        is_sparse: (pair_count,) Whether a pair's cluster is sparse, as a whole or around it.
        clusters: (N,) Equal for samples that a chain of similar samples connects, as for all the
            images of a fixed camera. Both samples of a pair are in one cluster.
    """

    pairs: Tensor
    is_sparse: Tensor
    clusters: Tensor

    @classmethod
    def from_pairs(cls, pairs: Tensor, sample_count: int) -> Matches:
        is_sparse = torch.zeros(len(pairs), dtype=torch.bool)
        return cls(pairs, is_sparse, find_connected_components(pairs, sample_count))


def find_connected_components(edges: Tensor, node_count: int) -> Tensor:
    """Return each node's component, numbered from 0, for (edge_count, 2) undirected ``edges``."""
    rows, columns = edges.reshape(-1, 2).long().T.numpy()
    weights = torch.ones(len(rows)).numpy()
    graph = coo_array((weights, (rows, columns)), shape=(node_count, node_count))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()
