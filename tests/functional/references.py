"""NumPy reference implementations, which share no code with the package.

The symbols are those of docs/method.md: x is the (N, D) features and y the (N,) labels.
"""

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge


def compute_class_means(x, y):
    return np.stack([x[y == c].mean(0) for c in range(y.max() + 1)])


def average_other_means(means):
    return (means.sum(0) - means) / (len(means) - 1)


def compute_covariances(x, y):
    """Return the within-class and between-class covariances, S_W and S_B."""
    means = compute_class_means(x, y)
    priors = np.bincount(y) / len(y)
    residuals = x - means[y]
    centered_means = means - x.mean(0)
    return residuals.T @ residuals / len(y), centered_means.T @ (priors[:, None] * centered_means)


def compute_paper_sfda(x, y, rule, rounds=1):
    """Return the score and the last λ from the paper's equations, by a generalized eigensolver."""
    for _ in range(rounds + 1):
        within, between = compute_covariances(x, y)
        sigma = len(y) * np.linalg.eigvalsh(within if rule == "within" else between)[-1]
        rules = {
            "within": np.exp(-4 * sigma),
            "between": np.exp(-4 * sigma),
            "sigmoid": 1 / (1 + np.exp(-4 * sigma)),
        }
        shrinkage = max(rules.get(rule, rule), 1e-10)
        vectors = eigh(between, (1 - shrinkage) * within + shrinkage * np.eye(x.shape[1]))[1]
        projection = vectors[:, ::-1][:, : y.max()]
        means = compute_class_means(x, y)
        centers = means @ projection
        log_priors = np.log(np.bincount(y) / len(y))
        logits = x @ projection @ centers.T - (centers**2).sum(1) / 2 + log_priors
        log_p = log_softmax(logits, 1)[np.arange(len(y)), y]
        p = np.exp(log_p)[:, None]
        x = p * x + (1 - p) * average_other_means(means)[y]
    return log_p.mean(), shrinkage


def compute_refit_distances(x, y, groups, shrinkage):
    """Refit without each group, and return its rows' distances to the class means."""
    variance = np.trace(compute_covariances(x, y)[0]) / x.shape[1]
    distances = np.zeros((len(y), y.max() + 1))
    for group in np.unique(groups):
        is_train = groups != group
        within = compute_covariances(x[is_train], y[is_train])[0] * is_train.sum() / len(y)
        precision = np.linalg.inv(
            (1 - shrinkage) * within + shrinkage * variance * np.eye(x.shape[1])
        )
        means = compute_class_means(x[is_train], y[is_train])
        group_counts = np.array([len(set(groups[is_train & (y == c)])) for c in range(len(means))])
        for row in np.flatnonzero(~is_train):
            sample_offsets = x[row] - means
            observation_offsets = x[~is_train & (y == y[row])].mean(0) - means
            sample_distances = (sample_offsets @ precision * sample_offsets).sum(1)
            observation_distances = (observation_offsets @ precision * observation_offsets).sum(1)
            distances[row] = sample_distances - observation_distances / (1 + group_counts)
    return distances


def compute_heldout_sfda(x, y, groups, rounds=1, scored_count=None):
    """Return each pass's confidences, the posteriors and the coordinates, by brute force.

    The rows from `scored_count` on are training rows, which only enter the fits.
    """
    class_count = y.max() + 1
    width = x.shape[1]
    shrinkage = width / (width + len(set(zip(groups, y, strict=True))))
    logits = -compute_refit_distances(x, y, groups, shrinkage)[:scored_count] / 2
    within = compute_covariances(x, y)[0]
    means = compute_class_means(x, y)
    log_priors = np.log(np.bincount(y))
    y, groups = y[:scored_count], groups[:scored_count]
    rows = np.arange(len(y))
    weights = 1 / (class_count * np.bincount(y)[y])
    logits -= logits.mean(1, keepdims=True)
    b = minimize_scalar(
        lambda b: -weights @ log_softmax(b * logits, 1)[rows, y],
        bounds=(0, 100),
        options={"xatol": 1e-9},
    ).x
    if weights @ logits[rows, y] <= 0:
        b = 0
    elif (logits.argmax(1) == y).all():  # the likelihood increases, but below rounding error
        b = 100

    margins = [
        [logits[(y == c) & (groups == group), c].mean() for group in set(groups[y == c])]
        for c in range(class_count)
    ]
    degrees_of_freedom = sum(map(len, margins)) - class_count
    sum_of_squares = sum(len(values) * np.var(values) for values in margins)
    variance = sum_of_squares / degrees_of_freedom
    variance = variance * (degrees_of_freedom + 1) / (degrees_of_freedom - 1)
    error = np.sqrt(2 * variance * sum(1 / len(values) for values in margins)) / class_count
    mean_margin = np.mean([np.mean(values) for values in margins])
    significance = 1 - np.exp(-((max(0, mean_margin) / error / 3) ** 4))

    z = b * logits
    confidences = []
    for _ in range(rounds + 1):
        p = significance * softmax(z, 1)[rows, y] + (1 - significance) / class_count
        z = p[:, None] * z + (1 - p[:, None]) * average_other_means(compute_class_means(z, y))[y]
        confidences.append(p)

    # The coordinates are the least-squares fit of a Fisher-space point to the held-out logits.
    shrunk = (1 - shrinkage) * within + shrinkage * np.trace(within) / width * np.eye(width)
    vectors = eigh(np.cov(means.T).reshape(width, width), shrunk)[1]
    directions = vectors[:, ::-1][:, : class_count - 1]
    centers = (means - means.mean(0)) @ directions
    coordinates = np.linalg.lstsq(centers, (logits - logits.mean(0)).T, rcond=None)[0].T
    return np.stack(confidences), softmax(b * logits + log_priors, 1), coordinates


def predict_ridge_by_refitting(x, values, groups, scored_count=None):
    """Predict each group by ridge regression on the other groups, with the lowest-error penalty."""
    candidates = []
    for penalty in np.logspace(-4, 4, 9) * x.var(0).sum():
        predictions = np.zeros(len(x))
        for group in np.unique(groups):
            is_train = groups != group
            model = Ridge(penalty, solver="svd").fit(x[is_train], values[is_train])
            predictions[~is_train] = model.predict(x[~is_train])
        candidates.append(predictions)
    return min(
        candidates, key=lambda predictions: ((predictions - values)[:scored_count] ** 2).sum()
    )
