"""The learning rates and weight decay that ``temperature`` and ``potential`` depend on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def get_parameter_groups(optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


class OptimizerMonitor:
    """Averages the learning rates between measurements.

    ``outside_theory`` lists how the run differs from plain SGD at a constant learning rate.
    """

    def __init__(self, outside_theory: Sequence[str] = ()) -> None:
        self.outside_theory = list(outside_theory)
        self._rates: dict[int, list[float]] = {}  # by parameter group, since the last measurement
        self._initial_rates: dict[int, float] = {}

    def update(self, optimizers: Sequence[Optimizer]) -> None:
        """Record the settings of one optimizer step."""
        # Checkpoints store these strings, and a resumed run deduplicates them by exact text.
        reasons = [
            f"the optimiser is {type(optimizer).__name__}, not plain SGD"
            for optimizer in optimizers
            if not isinstance(optimizer, torch.optim.SGD)
        ]
        for index, group in enumerate(get_parameter_groups(optimizers)):
            rate = float(group.get("lr") or 0)
            self._rates.setdefault(index, []).append(rate)
            if group.get("momentum"):
                reasons.append("the optimiser uses momentum")
            if self._initial_rates.setdefault(index, rate) != rate:
                reasons.append("the learning rate changes")
        self.outside_theory = list(dict.fromkeys([*self.outside_theory, *reasons]))

    def pop_mean_learning_rates(
        self, optimizers: Sequence[Optimizer], parameters: list[Tensor]
    ) -> list[float]:
        """Return each parameter's mean learning rate since the previous call."""
        mean_rates = {}
        for index, group in enumerate(get_parameter_groups(optimizers)):
            rates = self._rates.pop(index, None) or [float(group.get("lr") or 0)]
            mean_rates.update(dict.fromkeys(group["params"], sum(rates) / len(rates)))
        return [mean_rates.get(parameter, 0.0) for parameter in parameters]

    @staticmethod
    def compute_weight_decay_penalty(optimizers: Sequence[Optimizer]) -> float:
        """Return the term that weight decay adds to the loss."""
        terms = [
            group["weight_decay"] / 2 * parameter.detach().float().norm().square()
            for group in get_parameter_groups(optimizers)
            if group.get("weight_decay")
            for parameter in group["params"]
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)
        ]
        return float(sum(terms))
