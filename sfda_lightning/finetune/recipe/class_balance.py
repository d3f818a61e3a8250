"""Logit adjustment for rare classes (Menon et al., 2021).

The loss sees the logits plus τ log π, with π the class frequencies. The model's own logits then
predict as if the classes were balanced, fully so at τ = 1.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sfda_lightning.choices import ClassWeight

_MIN_IMBALANCE_RATIO = 3
_STRENGTHS = (1.0, 0.75, 0.5)
_MAX_ACCURACY_COST = 0.02


def choose_logit_offsets(
    mode: ClassWeight, labels: Tensor, class_count: int, get_heldout_logits: Callable[[], Tensor]
) -> tuple[float, ...]:
    """Return τ log π for each class, or nothing if no adjustment is needed."""
    counts = labels.bincount(minlength=class_count)
    is_balanced = counts.max() < _MIN_IMBALANCE_RATIO * counts[counts > 0].min()
    if mode == "none" or (mode == "auto" and is_balanced):
        return ()
    # A class without samples gets no offset, which would make the model predict it.
    log_priors = (counts / counts.max()).log().where(counts > 0, 0)
    strength = 1.0 if mode == "balanced" else _choose_strength(get_heldout_logits(), log_priors)
    return tuple((strength * log_priors).tolist())


def _choose_strength(logits: Tensor, log_priors: Tensor) -> float:
    """Return the highest τ whose cost in accuracy, as the probe expects it, is acceptable."""
    probabilities = logits.softmax(1)
    rows = torch.arange(len(logits), device=logits.device)
    for strength in _STRENGTHS[:-1]:
        adjusted = (logits - strength * log_priors).argmax(1)
        if (probabilities.amax(1) - probabilities[rows, adjusted]).mean() <= _MAX_ACCURACY_COST:
            return strength
    return _STRENGTHS[-1]
