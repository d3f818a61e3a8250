"""Select the layers at 25%, 50% and 75% of a model's depth."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import nn

_DEPTH_FRACTIONS = (0.25, 0.5, 0.75)


def select_intermediate_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that end nearest to each depth fraction, excluding the last block."""
    blocks = [
        block
        for block in _split_module_into_blocks(model, _count_weight_matrices(model))
        if _count_weight_matrices(block)
    ]
    if len(blocks) < 2:
        return []
    *end_depths, total_depth = accumulate(map(_count_weight_matrices, blocks))
    indices = set()
    for fraction in _DEPTH_FRACTIONS:
        distances = [abs(depth - fraction * total_depth) for depth in end_depths]
        indices.add(distances.index(min(distances)))
    stages = [blocks[index] for index in sorted(indices)]
    return [stage for stage in stages if not isinstance(stage, torch.jit.ScriptModule)]


def _count_weight_matrices(module: nn.Module) -> int:
    """Return the number of weight matrices, as a proxy for depth."""
    return sum(parameter.ndim > 1 for parameter in module.parameters())


def _split_module_into_blocks(module: nn.Module, total_depth: int) -> Iterator[nn.Module]:
    """Recursively split each ``ModuleList``, and each module over a third of ``total_depth``."""
    children = list(module.children())
    if children and (
        isinstance(module, nn.ModuleList) or 3 * _count_weight_matrices(module) > total_depth
    ):
        for child in children:
            yield from _split_module_into_blocks(child, total_depth)
    else:
        yield module
