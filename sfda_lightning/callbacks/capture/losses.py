"""Intercept calls to torch's loss functions in the user's step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sfda_lightning.choices import Task
from sfda_lightning.runtime.batches import strip_tensor_subclass
from sfda_lightning.runtime.isolation import StopForward

_TASK_BY_LOSS: dict[str, Task] = {
    "cross_entropy": "classification",
    "nll_loss": "classification",
    "multi_margin_loss": "classification",
    "kl_div": "classification",
    "soft_margin_loss": "multilabel",
    "multilabel_margin_loss": "multilabel",
    "binary_cross_entropy": "multilabel",
    "binary_cross_entropy_with_logits": "multilabel",
    "multilabel_soft_margin_loss": "multilabel",
    "mse_loss": "regression",
    "l1_loss": "regression",
    "smooth_l1_loss": "regression",
    "huber_loss": "regression",
    "poisson_nll_loss": "regression",
    "gaussian_nll_loss": "regression",
}
# These compare embeddings or sequences, so a column of their input predicts no label.
PAIRWISE_LOSSES = {
    "cosine_embedding_loss",
    "ctc_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
}


@dataclass(frozen=True)
class LossCall:
    """The arguments of one call of a loss function."""

    function_name: str
    input: Tensor
    target: Tensor
    ignore_index: int | None
    takes_log_rates: bool
    takes_log_target: bool

    @classmethod
    def parse_loss_call(cls, func: Any, args: Any, kwargs: Any) -> LossCall | None:
        """Return None unless ``func`` is a known loss function."""
        name = getattr(func, "__name__", "")
        if name not in _TASK_BY_LOSS:
            return None
        positional_names = ["input", "target", *(["log_input"] if "poisson" in name else [])]
        arguments = dict(zip(positional_names, args, strict=False)) | (kwargs or {})
        return cls(
            name,
            arguments["input"],
            arguments["target"],
            arguments.get("ignore_index"),
            takes_log_rates=bool(arguments.get("log_input")),
            takes_log_target=bool(arguments.get("log_target")),
        )

    @property
    def task(self) -> Task:
        return _TASK_BY_LOSS[self.function_name]

    @property
    def outputs(self) -> Tensor:
        """The model's logits, or its predictions in the target's unit."""
        outputs = strip_tensor_subclass(self.input)
        if self.takes_log_rates:
            return outputs.float().exp()
        return outputs.logit(1e-7) if self.function_name == "binary_cross_entropy" else outputs

    @property
    def decoded_target(self) -> Tensor:
        """The target as class indices, probabilities or values."""
        target = strip_tensor_subclass(self.target).detach()
        if self.function_name == "soft_margin_loss":
            return (target > 0).float()
        if self.takes_index_lists:
            return convert_index_lists_to_indicators(target)
        return target.exp() if self.takes_log_target else target

    @property
    def takes_index_lists(self) -> bool:
        return self.function_name == "multilabel_margin_loss"


def convert_index_lists_to_indicators(indices: Tensor) -> Tensor:
    """Convert (N, K) label indices, of which a negative one ends a row, to (N, K) indicators."""
    is_listed = (indices >= 0).cumprod(-1)
    counts = torch.zeros_like(is_listed).scatter_add(-1, indices.long() * is_listed, is_listed)
    return (counts > 0).float()


class StopAtLoss(TorchFunctionMode):
    """Stops a step at the loss call with zero-based ``loss_index``, and stores that call.

    The call's outputs include any scaling or margin applied after the head.
    """

    def __init__(self, loss_index: int) -> None:
        super().__init__()
        self._skip_count = loss_index
        self.call: LossCall | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call := LossCall.parse_loss_call(func, args, kwargs):
            if not self._skip_count:
                self.call = call
                raise StopForward
            self._skip_count -= 1
        return func(*args, **kwargs or {})
