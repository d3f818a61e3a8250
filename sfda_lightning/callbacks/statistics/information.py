"""The information in the weights, from the diagonal Fisher information."""

import torch
from torch import Tensor


def compute_weight_information_metrics(
    fisher: list[Tensor], distance: float, loss: float, prior_width: float, beta: float
) -> dict[str, float]:
    """Return tr F, the information in the weights (KL) and the complexity C_β.

    ``a`` is a_i = ρ² F_ii / β, as in the formulas of :class:`ReachabilityCallback`.
    """
    sums = []
    for diagonal in fisher:
        a = diagonal * (prior_width**2 / beta)
        sums.append(torch.stack([diagonal.sum(), a.log1p().sum(), a.div_(1 + a).sum()]))
    trace, log_determinant, effective_weights = torch.stack(sums).cpu().double().sum(0).tolist()
    scaled_square_distance = (distance / prior_width) ** 2
    return {
        "fisher_trace": trace,
        "information": (scaled_square_distance + max(0.0, log_determinant - effective_weights)) / 2,
        "complexity": loss + beta * (scaled_square_distance + log_determinant) / 2,
    }
