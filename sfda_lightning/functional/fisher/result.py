"""The results of SFDA, and of each of its passes."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class SFDAResult:
    """What :func:`sfda_details` returns for N samples of width D, in P = ``rounds`` + 1 passes.

    A per-row attribute has one entry for each input row, in input order. ``accuracy`` and the
    attributes after it come from held-out predictions. They are None for the published variants,
    and for tasks to which they do not apply.

    Attributes:
        score: The score of the last pass, which :func:`sfda` returns.
        pass_scores: (P,) Each pass's score. The first is before any ConfMix.
        shrinkage: (P,) The λ that each pass used.
        confidences: (P, N) Each pass's probability of each row's true class. By default it is held
            out, with equal priors. It is 0 for unscored rows.
        weights: (N,) Each row's weight in a pass's score; 0 for unscored rows.
        contributions: (N,) Each row's term of the score. They sum to ``score``.
        outliers: (N,) True for the rows that were excluded as gross outliers.
        num_outliers: The number of outliers, over all processes.
        classes: (C,) The labels that were scored, in ascending order.
        chance: The score of a classifier that ignores the features.
        projection: (D, min(D, C − 1)) The Fisher directions of the fit to all samples, by
            descending eigenvalue and with arbitrary signs. None unless ``projection=True``.
        accuracy: For classification, the fraction of labeled rows that are predicted correctly.
        r2: For regression, the R² of the predictions, averaged over the target's columns.
        mean_average_precision: For multi-label targets, the mAP of the predictions.
        predictions: For classification, (N,) labels: the most probable class, with the classes'
            frequencies as priors. An unscored row gets the most frequent class, and an
            ignored row ``ignore_index``. For the other tasks, (N, K) values or probabilities,
            with NaN for ignored entries and for columns that cannot be scored.
        prediction_probabilities: (N,) The probability of each row's predicted class.
        coordinates: (N, min(D, C − 1, 8)) Each row's coordinates on the leading Fisher axes, from
            the fit that excludes it. They are centered, and 0 for unscored rows.

    Example:
        >>> import torch
        >>> from sfda_lightning.functional import sfda_details
        >>> result = sfda_details(torch.randn(40, 8), torch.arange(40) % 4)
        >>> result.chance
        tensor(0.2500)
        >>> torch.allclose(result.confidences @ result.weights, result.pass_scores)
        True
    """

    score: Tensor
    pass_scores: Tensor
    shrinkage: Tensor
    confidences: Tensor
    weights: Tensor
    contributions: Tensor
    outliers: Tensor
    num_outliers: Tensor
    classes: Tensor
    chance: Tensor
    projection: Tensor | None = None
    accuracy: Tensor | None = None
    r2: Tensor | None = None
    mean_average_precision: Tensor | None = None
    predictions: Tensor | None = None
    prediction_probabilities: Tensor | None = None
    coordinates: Tensor | None = None


_PER_ROW_FIELDS = (
    "weights",
    "contributions",
    "outliers",
    "predictions",
    "prediction_probabilities",
    "coordinates",
)


def slice_per_row_result_fields(result: SFDAResult, rows: slice | Tensor) -> SFDAResult:
    """Return ``result`` with its per-row attributes restricted to ``rows``."""
    fields = {name: getattr(result, name) for name in _PER_ROW_FIELDS}
    selected = {name: value[rows] for name, value in fields.items() if value is not None}
    return replace(result, confidences=result.confidences[:, rows], **selected)


@dataclass(frozen=True)
class PassResult:
    """The result of classifying the samples once, before or after a round of ConfMix."""

    score: Tensor
    shrinkage: Tensor
    confidence: Tensor  # in the true class, for each local sample
    sample_scores: Tensor  # the terms that `score` averages: the confidence, or its logarithm
    projection: Tensor | None
