"""Check on the initial features that training rows can join the fit to the scored rows."""

import torch
from torch import Tensor

from sfda_lightning.callbacks.capture.captured import CapturedRows
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.capture.training_data import UnusableTrainingDataError
from sfda_lightning.callbacks.capture.training_rows import select_captured_rows
from sfda_lightning.callbacks.statistics.scoring import score_captured_layers
from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.functional import UnscorableError
from sfda_lightning.metric import SFDAMetric

_DUPLICATE_DISTANCE_RATIO = 0.5  # to the distance between nearest neighbors
_MAX_MEAN_SHIFT = 0.5  # ‖μ_training − μ_scored‖² over the total variance, beyond sampling error
_MAX_VARIANCE_RATIO = 4
_MIN_PROBE_DROP = 0.05
_BLOCK_ROWS = 1024


def find_usable_training_rows(
    scored: CapturedRows, training: CapturedRows, runner: SubsetRunner
) -> Tensor:
    """Return a mask of the training rows that are finite, labeled and not near duplicates.

    Raises:
        UnusableTrainingDataError: If the rows are preprocessed or labeled unlike the scored rows.
    """
    reader = runner.plan.label_reader
    is_labeled = reader.compute_labeled_row_mask(torch.cat([scored.labels, training.labels]))
    is_scored_labeled, is_usable = is_labeled.split([len(scored.labels), len(training.labels)])
    scored_features = scored.features[-1].cpu().double()[is_scored_labeled]
    features = training.features[-1].double()
    for layer in training.features:
        is_usable &= layer.isfinite().all(1)
    if reader.task == "classification":
        is_usable &= torch.isin(training.labels, scored.labels)
    if is_usable.sum() < 2:
        raise UnusableTrainingDataError("no training rows have finite features and a scored label")
    _check_same_distribution(scored_features, features[is_usable])
    is_usable[is_usable.clone()] = ~_find_near_duplicates(scored_features, features[is_usable])
    if not is_usable.any():
        raise UnusableTrainingDataError("every training row is a near duplicate of a scored row")
    _check_probe_is_not_worse(scored, select_captured_rows(training, is_usable), runner)
    return is_usable


def _find_near_duplicates(scored: Tensor, training: Tensor) -> Tensor:
    """Return a mask of the training rows that are much closer to a scored row than neighbors are.

    The scored row's own neighbor accounts for dense classes, and the training rows' median for
    classes with one scored row.
    """

    def compute_neighbor_distances(features: Tensor) -> Tensor:
        # Exact duplicates, up to rounding, are not neighbors.
        min_distance = 1e-3 * (features - features.mean(0)).norm(dim=1).median()
        blocks = (torch.cdist(block, features) for block in features.split(_BLOCK_ROWS))
        return torch.cat([block.where(block > min_distance, torch.inf).amin(1) for block in blocks])

    radii = compute_neighbor_distances(scored).clamp(
        max=compute_neighbor_distances(training).median()
    )
    radii = _DUPLICATE_DISTANCE_RATIO * radii
    return torch.cat(
        [(torch.cdist(block, scored) < radii).any(1) for block in training.split(_BLOCK_ROWS)]
    )


def _check_same_distribution(scored: Tensor, training: Tensor) -> None:
    """Compare the means and the variances, without the rows farthest from the median."""

    def compute_trimmed_moments(features: Tensor) -> tuple[Tensor, Tensor]:
        distances = (features - features.median(0).values).norm(dim=1)
        features = features[distances <= 10 * distances.quantile(0.75)]
        return features.mean(0), features.var(0).sum()

    scored_mean, scored_variance = compute_trimmed_moments(scored)
    mean, variance = compute_trimmed_moments(training)
    low, high = torch.stack([scored_variance, variance]).aminmax()
    max_shift = _MAX_MEAN_SHIFT + 4 / len(scored) + 4 / len(training)
    is_shifted = (mean - scored_mean).square().sum() > max_shift * high
    if is_shifted or high > _MAX_VARIANCE_RATIO * low:
        raise UnusableTrainingDataError(
            "the training rows' features have another mean or variance than the scored rows'"
        )


def _check_probe_is_not_worse(
    scored: CapturedRows, training: CapturedRows, runner: SubsetRunner
) -> None:
    """Compare the probe's task metric with and without the training rows."""
    key = f"probe_{METRIC_NAMES[runner.plan.label_reader.task]}"
    device = torch.device("cpu")
    metric = SFDAMetric(sync_on_compute=False)  # only one process runs this
    values, _ = score_captured_layers(metric, scored, training, runner, device)
    try:
        baseline, _ = score_captured_layers(metric, scored, None, runner, device)
    except UnscorableError:  # every class has one scored row
        return
    error = (values[f"{key}_error"] ** 2 + baseline[f"{key}_error"] ** 2) ** 0.5
    if baseline[key] - values[key] > max(2 * error, _MIN_PROBE_DROP):
        raise UnusableTrainingDataError(
            f"the training rows lower `{key}` from {baseline[key]:.3f} to {values[key]:.3f}, so "
            "their labels may differ"
        )
