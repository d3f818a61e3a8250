"""Choose several models whose predictions are worth averaging."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sfda_lightning.choices import EnsembleRule
from sfda_lightning.functional import SFDAResult, sfda_details
from sfda_lightning.functional.fisher.heldout import (
    compute_class_balanced_weights,
    compute_heldout_posteriors,
)
from sfda_lightning.functional.inputs.labeled_features import build_labeled_features
from sfda_lightning.functional.inputs.span import project_to_sample_span
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.runtime.collectives import SINGLE_PROCESS

_SCORE_WEIGHT = 0.5  # the paper's r
_INVERSE_TEMPERATURE = 10
_MAX_COMPARED_SAMPLES = 1000


def choose_ensemble(
    features: Sequence[Tensor], labels: SampleLabels, size: int, rule: EnsembleRule
) -> list[int]:
    """Return ``size`` indices into ``features``, which has one tensor per model, best first."""
    if rule == "top" or size >= len(features):
        return list(range(min(size, len(features))))
    if rule == "greedy":
        return _choose_greedy_ensemble(features, labels, size)
    scores = score_ensemble_candidates(features, labels)
    return scores.argsort(descending=True, stable=True)[:size].tolist()


def score_ensemble_candidates(features: Sequence[Tensor], labels: SampleLabels) -> Tensor:
    """Return r · SFDA + (1 − r) · complementarity, each term standardized over the models."""
    scores, embeddings = [], []
    for model_features in features:
        result = sfda_details(model_features, labels.target, groups=labels.groups, projection=True)
        scores.append(result.score.double())
        embeddings.append(_compute_aligned_embeddings(model_features, labels.target, result))
    sfda = _standardize_scores(torch.stack(scores))
    complementarity = _standardize_scores(compute_model_complementarity(embeddings))
    return _SCORE_WEIGHT * sfda + (1 - _SCORE_WEIGHT) * complementarity


def _choose_greedy_ensemble(
    features: Sequence[Tensor], labels: SampleLabels, size: int
) -> list[int]:
    """Start with the best model, and add the one that most improves the mean held-out posterior."""
    classes = sfda_details(features[0], labels.target, groups=labels.groups).classes
    rows = torch.isin(labels.target, classes).nonzero()[:, 0]
    posteriors = []
    for model_features in features:
        grouped = build_labeled_features(model_features, labels.target, rows, SINGLE_PROCESS)[0]
        samples = project_to_sample_span(grouped.to_float64()).samples
        posteriors.append(compute_heldout_posteriors(samples, labels[rows].groups).float())

    def compute_soft_accuracy(members: list[int]) -> float:
        # A softmax replaces the argmax, so that a few hundred samples can separate ensembles.
        summed = torch.stack([posteriors[index] for index in members]).sum(0)
        predictions = (_INVERSE_TEMPERATURE * summed.add(1e-12).log()).softmax(1)
        correct = predictions.gather(1, samples.labels[:, None])[:, 0]
        return float(correct.double() @ compute_class_balanced_weights(samples))

    members = [0]
    while len(members) < size:
        candidates = [index for index in range(len(features)) if index not in members]
        members.append(max(candidates, key=lambda index: compute_soft_accuracy([*members, index])))
    return members


def _compute_aligned_embeddings(features: Tensor, target: Tensor, result: SFDAResult) -> Tensor:
    """Return Fisher embeddings in axes that all models share.

    Orthogonal Procrustes rotates the mean of class c as near as possible to axis c.
    """
    assert result.projection is not None
    averaging = one_hot(target.unique(return_inverse=True)[1]).double()
    averaging /= averaging.sum(0)
    embeddings = features.double() @ result.projection.double()
    embeddings -= (averaging.T @ embeddings).mean(0)
    left, _, right = torch.linalg.svd(embeddings.T @ averaging, full_matrices=False)
    return embeddings[:_MAX_COMPARED_SAMPLES] @ left @ right


def compute_model_complementarity(embeddings: Sequence[Tensor]) -> Tensor:
    """Return, for each model m, the mean over samples of ‖F‖_* − ‖F without row m‖_*.

    F holds one sample's embeddings, a row for each model, and ‖·‖_* is the nuclear norm.
    """
    stacked = torch.stack(list(embeddings), 1)
    gram = stacked @ stacked.mT

    def compute_nuclear_norm(rows: Tensor) -> Tensor:
        return torch.linalg.eigvalsh(gram[:, rows][:, :, rows]).clamp(min=0).sqrt().sum(1).mean()

    models = torch.arange(len(embeddings))
    leave_one_out = torch.stack([compute_nuclear_norm(models[models != m]) for m in models])
    return compute_nuclear_norm(models) - leave_one_out


def _standardize_scores(scores: Tensor) -> Tensor:
    return (scores - scores.mean()) / scores.std().clamp(min=1e-12)
