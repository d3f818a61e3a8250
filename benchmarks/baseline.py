"""The released SFDA as two scikit-learn fits: the speed baseline, and an independent check."""

import numpy as np
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis


def compute_released_shrinkage(features, labels):
    """Return exp(−5λ), with λ the largest eigenvalue of S_W after six power iterations."""
    means = np.stack([features[labels == label].mean(0) for label in np.unique(labels)])
    residuals = features - means[labels]
    within_scatter = residuals.T @ residuals / len(features)
    vectors = [within_scatter.sum(1)]
    for _ in range(6):
        product = within_scatter @ vectors[-1]
        vectors.append(product / np.linalg.norm(product))
    return max(np.exp(-5 * vectors[-1] @ within_scatter @ vectors[-2]), 1e-10)


def compute_sklearn_sfda(features, target, shrinkage=None, rounds=1):
    features = np.asarray(features, dtype=np.float64)
    classes, labels = np.unique(np.asarray(target), return_inverse=True)
    rows = np.arange(len(labels))
    if shrinkage is None:
        shrinkage = compute_released_shrinkage(features, labels)
    for remaining_rounds in range(rounds, -1, -1):
        lda = LinearDiscriminantAnalysis(solver="eigen", shrinkage=shrinkage).fit(features, labels)
        posterior = lda.predict_proba(features)
        if remaining_rounds:
            confidence = softmax(posterior, axis=1)[rows, labels][:, None]
            other_class_means = (lda.means_.sum(0) - lda.means_) / (len(classes) - 1)
            features = confidence * features + (1 - confidence) * other_class_means[labels]
    return float(posterior[rows, labels].mean())
