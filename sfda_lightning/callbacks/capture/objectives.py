"""The standard loss L of each task, and its first two derivatives in the (N, K) outputs z."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from sfda_lightning.choices import Task


class AnalyticObjective(ABC):
    """A loss with closed-form derivatives. Labels are (N,) classes, or else (N, K) values."""

    def supports_output_label_shapes(self, outputs: Tensor, labels: Tensor) -> bool:
        return outputs.shape == labels.shape

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        return outputs

    @abstractmethod
    def compute_per_sample_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return L for each row."""

    @abstractmethod
    def compute_output_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return ∂L/∂z for each row."""

    @abstractmethod
    def compute_hessian_term_weights(self, outputs: Tensor) -> Tensor:
        """Return m such that row n has ∂²L/∂z² = Σ_j m_nj u uᵀ, with u term j's unit direction."""

    def compute_hessian_term_direction(self, output: Tensor, term: int) -> Tensor:
        """Return the unnormalized direction u of rank-one ``term`` of a row's Hessian."""
        return one_hot(torch.tensor(term, device=output.device), len(output)).to(output.dtype)


class CrossEntropy(AnalyticObjective):
    """A single output z represents the two logits (0, z)."""

    def supports_output_label_shapes(self, outputs: Tensor, labels: Tensor) -> bool:
        return True

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        return _expand_binary_logits(outputs).argmax(1)

    def compute_per_sample_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        logits = _expand_binary_logits(outputs)
        # An ignored label may be out of range, which triggers a device-side assert on a GPU.
        label_logits = logits.gather(1, labels.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        return logits.logsumexp(1) - label_logits

    def compute_output_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        off_label = _expand_binary_logits(outputs).softmax(1).scatter(1, labels[:, None], 0)
        # p − onehot(y), without the cancellation in p_y − 1.
        gradients = off_label.scatter(1, labels[:, None], -off_label.sum(1, keepdim=True))
        return gradients[:, -outputs.shape[1] :]

    def compute_hessian_term_weights(self, outputs: Tensor) -> Tensor:
        """Term y is p_y ‖p − onehot(y)‖², as the Hessian is the covariance of ∂L/∂z under p."""
        p = _expand_binary_logits(outputs).softmax(1)
        squared_norms = (p.square().sum(1, keepdim=True) + 1 - 2 * p).clamp(min=0)
        return p * (squared_norms / 2 if outputs.shape[1] == 1 else squared_norms)

    def compute_hessian_term_direction(self, output: Tensor, term: int) -> Tensor:
        return self.compute_output_gradients(
            output[None], torch.tensor([term], device=output.device)
        )[0]


class BinaryCrossEntropy(AnalyticObjective):
    """The mean over a row's labels, excluding negative and NaN ones."""

    def compute_per_sample_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        terms = binary_cross_entropy_with_logits(outputs, labels.to(outputs), reduction="none")
        return _divide_by_known_label_count(terms, labels >= 0).sum(1)

    def compute_output_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return _divide_by_known_label_count(outputs.sigmoid() - labels, labels >= 0)

    def compute_hessian_term_weights(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() * (-outputs).sigmoid() / outputs.shape[1]


class SquaredError(AnalyticObjective):
    """The mean over a row's targets, excluding NaN ones."""

    def compute_per_sample_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return _divide_by_known_label_count((outputs - labels).square(), ~labels.isnan()).sum(1)

    def compute_output_gradients(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return _divide_by_known_label_count(2 * (outputs - labels), ~labels.isnan())

    def compute_hessian_term_weights(self, outputs: Tensor) -> Tensor:
        return torch.full_like(outputs, 2 / outputs.shape[1])


def _divide_by_known_label_count(terms: Tensor, is_known: Tensor) -> Tensor:
    """Scale ``terms`` so that each row sums to its mean over the known entries."""
    return terms.where(is_known, 0) / is_known.sum(1, keepdim=True).clamp(min=1)


def _expand_binary_logits(outputs: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(outputs), outputs], 1) if outputs.shape[1] == 1 else outputs


OBJECTIVES: dict[Task, AnalyticObjective] = {
    "classification": CrossEntropy(),
    "multilabel": BinaryCrossEntropy(),
    "regression": SquaredError(),
}
