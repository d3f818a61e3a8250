"""Calibrate each validated set of weights, and keep the best of them."""

import math
from dataclasses import dataclass
from typing import Any

from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn.functional import one_hot

from sfda_lightning.finetune.training.objective import Objective

_TEMPERATURE_RANGE = (1e-3, 30)  # a new head's logits are scaled down by up to 30


def fit_temperature(objective: Objective, logits: Tensor, targets: Tensor) -> float:
    """Return the temperature that minimizes the loss, or 1 for regression."""
    if objective.task == "regression":
        return 1.0
    if targets.ndim == 1 and objective.task == "classification":
        logits, targets = logits[targets >= 0], one_hot(targets[targets >= 0], logits.shape[1])
    # Platt's correction: one imagined error, or a perfect validation would give a temperature of 0.
    uniform = 1 / logits.shape[1] if objective.task == "classification" else 0.5
    targets = targets.float() + (uniform - targets.float()) / (len(targets) + 1)

    def compute_loss(log_temperature: float) -> float:
        return objective.compute_loss(logits / math.exp(log_temperature), targets).item()

    bounds = tuple(map(math.log, _TEMPERATURE_RANGE))
    return math.exp(minimize_scalar(compute_loss, bounds=bounds, method="bounded").x)


@dataclass
class WeightSelection:
    """The validated weights with the lowest calibrated loss.

    Attributes:
        step, loss, metric, temperature, weights: Those of the best weights, if there are any.
        latest_step, latest_temperature: Those of the last validation.
        is_latest_worse: Whether both its loss and its metric are worse than the best weights' by
            more than a standard error. Otherwise the annealed weights tend to test better.
        last_weights: The trained weights, once the best ones have replaced them in the module.
    """

    step: int | None = None
    loss: float = math.inf
    metric: float = -math.inf
    temperature: float = 1.0
    weights: dict[str, Tensor] | None = None
    latest_step: int | None = None
    latest_temperature: float = 1.0
    is_latest_worse: bool = False
    last_weights: dict[str, Tensor] | None = None

    def update(
        self, module: nn.Module | None, step: int, losses: Tensor, metric: float, temperature: float
    ) -> None:
        """Record each row's loss. The weights of ``module``, unless it is None, are a candidate."""
        loss = losses.mean().item()
        standard_error = losses.std(correction=0).item() / len(losses) ** 0.5
        self.latest_step = step
        self.latest_temperature = temperature
        if module is not None and loss < self.loss:
            self.step = step
            self.loss = loss
            self.metric = metric
            self.temperature = temperature
            self.weights = _copy_weights(module)
        metric_error = 0.5 / len(losses) ** 0.5  # the largest that an accuracy can have
        has_similar_metric = math.isfinite(loss) and metric >= self.metric - metric_error
        is_acceptable = loss <= self.loss + standard_error or has_similar_metric
        self.is_latest_worse = self.step is not None and not is_acceptable

    def prefers_earlier_weights(self, step: int) -> bool:
        """Whether the weights at ``step`` were validated, and earlier ones were clearly better."""
        is_replaced = self.last_weights is not None  # then `step` may be another Trainer's
        return is_replaced or (self.latest_step == step and self.is_latest_worse)

    def get_temperature(self, step: int) -> float:
        if self.prefers_earlier_weights(step):
            return self.temperature
        # Training soon changes the scale of the initial probe's logits, by a factor of up to 30.
        return 1.0 if self.latest_step == 0 and step > 0 else self.latest_temperature

    def load_best_weights(self, module: nn.Module) -> None:
        self.last_weights = _copy_weights(module)
        module.load_state_dict(self.weights or {})

    def write_to_checkpoint(self, checkpoint: dict[str, Any], step: int) -> dict[str, Any]:
        """Put the weights to ship in ``state_dict``, and return the state that resuming needs."""
        state = vars(self) | {"weights": None if self.step == step else self.weights}
        if self.prefers_earlier_weights(step):
            state["weights"] = None
            if self.last_weights is None:
                state["last_weights"] = dict(checkpoint["state_dict"])
                checkpoint["state_dict"].update(self.weights or {})
        if "optimizer_states" not in checkpoint:  # it cannot be resumed
            state.update(weights=None, last_weights=None)
        return state

    @classmethod
    def restore_from_checkpoint(cls, checkpoint: dict[str, Any], state: Any) -> "WeightSelection":
        """Undo ``write_to_checkpoint``, so that training continues from the last weights."""
        selection = cls(**state)
        if selection.weights is None and selection.step is not None:
            selection.weights = dict(checkpoint["state_dict"])
        checkpoint["state_dict"].update(selection.last_weights or {})
        selection.last_weights = None
        return selection


def _copy_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}
