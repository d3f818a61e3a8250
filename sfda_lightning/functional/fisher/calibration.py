"""Temperature scaling of held-out logits: p = softmax(b δ), with the maximum-likelihood b."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.logits import HeldOutLogits

MAX_INVERSE_TEMPERATURE = 100.0  # the likelihood has no maximum for separable classes
_LOG_TOLERANCE = 1e-3  # on the last Newton step in log b; the remaining error is about its square


@dataclass(frozen=True)
class Calibration:
    """The fitted inverse temperature, with each sample's confidence and margin."""

    inverse_temperature: float  # b
    confidence: Tensor  # softmax(b δ)_y
    margin: Tensor  # δ_y − mean_c δ_c


def fit_temperature_scaling(logits: HeldOutLogits, weights: Tensor) -> Calibration:
    """Fit one b to all samples, weighted by ``weights``. This reads every block of ``logits``."""
    solver = _TemperatureSolver(logits, weights)
    calibration = solver.fit_inverse_temperature(1.0, logits.cache_stride)
    if logits.cache_stride > 1:  # the first fit is a warm start, from the cached blocks only
        calibration = solver.fit_inverse_temperature(calibration.inverse_temperature or 1.0, 1)
    return calibration


class _TemperatureSolver:
    """Maximizes the likelihood of b, expressed in the logit gaps g_c = max δ − δ_c ≥ 0.

    Since p = softmax(−b g), the maximum is where the weighted sums over samples of E_p[g] and of
    g_y are equal. The derivative of E_p[g] with respect to b is −Var_p[g].
    """

    def __init__(self, logits: HeldOutLogits, weights: Tensor) -> None:
        self.logits = logits
        self.samples = logits.samples
        self.weights = weights
        self.true_gap, self.mean_gap = weights.new_zeros((2, len(weights)))  # g_y and mean_c g_c

    def fit_inverse_temperature(self, b: float, stride: int) -> Calibration:
        """Run Newton's method on log b, with a bisection fallback, on every ``stride``-th block."""
        low, high = 0.0, math.inf
        while True:
            moments = self._compute_logit_gap_moments(b, stride)
            totals = torch.stack([self.true_gap, self.mean_gap, *moments[1:]]) @ self.weights
            totals = self.samples.collectives.all_reduce_sum(totals)
            observed, uniform, expected, variance = totals.tolist()
            if observed >= uniform * (1 - 1e-9):  # no better than a uniform prediction
                chance = torch.full_like(self.true_gap, 1 / len(self.samples.class_counts))
                return Calibration(0.0, chance, self.mean_gap - self.true_gap)
            low, high = (b, high) if expected >= observed else (low, b)
            step = math.inf if expected >= observed else -math.inf
            if min(observed, expected, variance) > 0:
                step = math.log(expected / observed) * expected / (b * variance)
            next_b = b * math.exp(max(-2, min(2, step))) if observed else math.inf
            next_b = min(MAX_INVERSE_TEMPERATURE, next_b)
            if not low <= next_b <= high:
                next_b = math.sqrt(low * high)
            if abs(math.log(next_b / b)) < _LOG_TOLERANCE:
                return self._extrapolate_calibration(moments, b, next_b)
            b = next_b if next_b not in (low, high) else math.sqrt(low * high)

    def _extrapolate_calibration(self, moments: Tensor, b: float, final_b: float) -> Calibration:
        """Evaluate at ``final_b`` with a second-order expansion of log Z about ``b``."""
        log_z, expected, variance = moments
        step = final_b - b
        log_p = -final_b * self.true_gap - log_z + step * expected - step**2 * variance / 2
        return Calibration(final_b, log_p.clamp(max=0).exp(), self.mean_gap - self.true_gap)

    def _compute_logit_gap_moments(self, b: float, stride: int) -> Tensor:
        """Return (3, N): log Z = log Σ_c exp(−b g_c), E_p[g] and Var_p[g]. Also store the gaps."""
        moments = self.weights.new_zeros((3, len(self.weights)))
        for block, logits in self.logits.iter_logit_blocks(stride):
            labels = self.samples.labels[block][:, None]
            self.true_gap[block] = -logits.gather(1, labels)[:, 0].double()
            self.mean_gap[block] = -logits.mean(1).double()
            terms = (logits * b).clamp_(min=-80).exp_()  # the clamp avoids slow denormals
            normalizer = terms.sum(1)
            mean = -terms.mul_(logits).sum(1) / normalizer
            variance = terms.mul_(logits).sum(1) / normalizer - mean**2
            moments[:, block] = torch.stack([normalizer.log(), mean, variance]).double()
        return moments
