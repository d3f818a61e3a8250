"""Choose the transforms that preserve the labels, from the frozen features of a few samples."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from sfda_lightning.data.modality import Preprocessor

MAX_TEST_ROW_COUNT = 128
_MIN_RETENTION = 0.85  # of the correlation between the held-out predictions and the targets
_MIN_Z_SCORE = 3
_MAX_ASYMMETRY = 0.03


def choose_augmentations(
    preprocessor: Preprocessor,
    compute_features: Callable[[Sequence[str]], Tensor],
    predict_targets: Callable[[Tensor], Tensor],
    targets: Tensor,
) -> tuple[str, ...]:
    """Return the first of each tuple of ``augmentation_candidates`` that passes the tests.

    Args:
        preprocessor: Names the candidates.
        compute_features: Returns the (N, D) features of the samples under these transforms.
        predict_targets: Maps such features to held-out (N, K) probabilities or values.
        targets: (N,) classes, or (N, K) values.
    """
    plain_features = compute_features(())
    plain = predict_targets(plain_features)
    baseline = _compute_correlation(plain, targets)
    degrees_of_freedom = len(targets) * (plain.shape[1] - 1 if targets.ndim == 1 else 1)
    if not baseline * degrees_of_freedom**0.5 > _MIN_Z_SCORE:
        return ()  # a loss of the labels could not be seen

    def preserves_labels(name: str) -> bool:
        features = compute_features((name,))
        is_symmetry = name in preprocessor.augmentation_symmetries
        if is_symmetry and _is_asymmetric(features - plain_features, targets):
            return False
        return _compute_correlation(predict_targets(features), targets) >= _MIN_RETENTION * baseline

    candidates = preprocessor.augmentation_candidates
    chosen = (next(filter(preserves_labels, names), None) for names in candidates)
    return tuple(filter(None, chosen))


def _is_asymmetric(changes: Tensor, targets: Tensor) -> bool:
    """Whether the feature changes of two samples of one class tend to point the same way.

    Their mean cosine is 0 if a flipped sample could as well be a sample of its class. A probe
    misses the flip of a digit, as backbones are trained to ignore it, but this test does not.
    """
    directions = normalize(changes.double(), dim=1)
    is_pair = ~torch.eye(len(targets), dtype=torch.bool, device=targets.device)
    if targets.ndim == 1:
        is_pair &= targets[:, None] == targets
    cosines = (directions @ directions.T)[is_pair]
    null_deviation = (2 * cosines.square().sum()).sqrt()  # of their sum, under random signs
    return bool(cosines.mean() > _MAX_ASYMMETRY or cosines.sum() > _MIN_Z_SCORE * null_deviation)


def _compute_correlation(predictions: Tensor, targets: Tensor) -> float:
    if targets.ndim == 1:
        targets = one_hot(targets, predictions.shape[1])
    centered = [values - values.mean(0) for values in (predictions.double(), targets.double())]
    return torch.cosine_similarity(centered[0].flatten(), centered[1].flatten(), dim=0).item()
