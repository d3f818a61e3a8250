"""ConfMix in the held-out Fisher space.

The logits z = b δ are an affine function of a sample's Fisher coordinates, so ConfMix applies to
them directly: z → p·z + (1 − p)·o_y, where o_y is the average of the other classes' mean logits.
That space has C − 1 dimensions for any feature width, and the discriminant is not refitted.
"""

import torch
from torch import Tensor

from sfda_lightning.functional.fisher.calibration import Calibration
from sfda_lightning.functional.fisher.logits import ClassMeanLogits, HeldOutLogits


def compute_confmix_confidences(
    logits: HeldOutLogits, calibration: Calibration, significance: Tensor, rounds: int
) -> Tensor:
    """Return p as (rounds + 1, N): before ConfMix, and after each round.

    p = 1/C + ``significance`` · (softmax(z)_y − 1/C).
    """
    samples = logits.samples
    is_scored = logits.class_means.is_scored
    b = calibration.inverse_temperature
    chance = 1 / len(samples.class_counts)
    confidences = (chance + significance * (calibration.confidence - chance)).repeat(rounds + 1, 1)
    if b == 0:  # z is 0 before and after mixing
        return confidences
    other_means_by_round = [
        logits.class_means.average_other_class_logits()
    ]  # o_y, not yet scaled by b
    for pass_index in range(1, rounds + 1):
        class_means = ClassMeanLogits(samples, is_scored) if pass_index < rounds else None
        for block, mixed in logits.iter_logit_blocks():
            labels = samples.labels[block]
            for other_means, p in zip(other_means_by_round, confidences, strict=False):
                mixed = torch.lerp(other_means[labels], mixed, p[block, None].to(mixed.dtype))
            if class_means is not None:
                class_means.accumulate_class_logits(mixed, block)
            mixed.sub_(mixed.amax(1, keepdim=True))
            terms = mixed.mul_(b).clamp_(min=-80).exp_()  # the clamp avoids slow denormals
            posterior = terms.gather(1, labels[:, None])[:, 0].double() / terms.sum(1)
            confidences[pass_index, block] = chance + significance * (posterior - chance)
        if class_means is not None:
            other_means_by_round.append(class_means.average_other_class_logits())
    return confidences
