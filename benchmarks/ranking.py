"""Measure how well each ranking agrees with fine-tuning, from the files in results/.

Run with ``python -m benchmarks.ranking``. It needs neither images nor models.
"""

from collections import defaultdict

import numpy as np
from scipy import stats

from benchmarks.common import print_header, print_row, read_results
from benchmarks.ground_truth import (
    FINETUNES_PATH,
    IMAGE_SIZE_BY_CATEGORY,
    parse_category,
    read_half_accuracies,
)
from benchmarks.prior import exclude_runs, fit_prior, predict_accuracies, read_benchmark_runs
from benchmarks.ranking_scores import CONTROL_MODELS, CONTROL_TRANSFORMS
from benchmarks.short_finetune import SHORT_FINETUNES_PATH

DEFAULT_RANKER = "default triage"
STATIC_RANKER = "blind list"
UNKNOWN_MODEL_RANKER = "with each model unknown in turn"
COLUMN_BY_RANKER = {
    "multi-stage accuracy": "multi_stage_accuracy",
    "frozen accuracy": "accuracy",
    "frozen score": "sfda",
    "logistic probe, 5-fold": "logistic",
    "k-NN": "knn",
    "LogME": "logme",
    "NLEEP": "nleep",
    "H-score": "hscore",
    "released SFDA": "released",
    "most parameters": "parameters",
    "widest features": "width",
}


def compute_tau_and_regret(scores, runs):
    """Return τ_w (0 if all ``scores`` tie), and the top-scoring runs' mean regret in points."""
    scores = np.array(scores)
    accuracies = np.array([run.accuracy for run in runs])
    tau = np.nan_to_num(stats.weightedtau(scores, accuracies).statistic)
    return tau, 100 * (accuracies.max() - accuracies[scores == scores.max()].mean())


def compute_static_scores(runs_by_target, target):
    """Return each model's mean accuracy on the other targets, centered within each target."""
    deviations = defaultdict(list)
    for runs in exclude_runs(runs_by_target, target).values():
        mean_accuracy = np.mean([run.accuracy for run in runs])
        for run in runs:
            deviations[run.model].append(run.accuracy - mean_accuracy)
    return [np.mean(deviations[run.model]) for run in runs_by_target[target]]


def predict_held_out_targets(runs_by_target):
    """Return {ranker: {target: predictions}}, each from a prior fitted without that target."""
    predictions = defaultdict(dict)
    forced_runs = read_benchmark_runs("always")
    for target, runs in runs_by_target.items():
        prior = fit_prior(exclude_runs(runs_by_target, target))
        predictions[DEFAULT_RANKER][target] = predict_accuracies(runs, prior)
        predictions["with --no-audition"][target] = predict_accuracies(
            runs, prior, use_short_finetunes=False
        )
        if any(run.adaptation for run in forced_runs[target]):
            predictions["with --audition"][target] = predict_accuracies(forced_runs[target], prior)
        priors = [fit_prior(exclude_runs(runs_by_target, target, run.model)) for run in runs]
        predictions[UNKNOWN_MODEL_RANKER][target] = [
            predict_accuracies(runs, prior)[index] for index, prior in enumerate(priors)
        ]
    return predictions


def evaluate_rankers(runs_by_target, predictions):
    """Return {ranker: {target: (τ_w, regret)}}."""
    metrics = defaultdict(dict)
    for ranker, predictions_by_target in predictions.items():
        for target, intervals in predictions_by_target.items():
            values = [interval.value for interval in intervals]
            metrics[ranker][target] = compute_tau_and_regret(values, runs_by_target[target])
    for target, runs in runs_by_target.items():
        scores = {STATIC_RANKER: compute_static_scores(runs_by_target, target)}
        for ranker, column in COLUMN_BY_RANKER.items():
            scores[ranker] = [float(run.row[column]) for run in runs]
        scores["narrowest features"] = -np.array(scores["widest features"])
        for ranker, values in scores.items():
            metrics[ranker][target] = compute_tau_and_regret(values, runs)
    return metrics


def format_mean_difference(differences):
    """Return the mean with the half-width of its 95% interval, or "" if that is undefined."""
    if len(differences) < 2 or not differences.any():
        return ""
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{differences.mean():+.2f} ± {margin:.2f}"


def print_rankers(metrics):
    default, static = metrics[DEFAULT_RANKER], metrics[STATIC_RANKER]
    categories = {}
    for category in IMAGE_SIZE_BY_CATEGORY:
        if targets := [target for target in default if parse_category(target) == category]:
            categories[category] = targets
    columns = [f"{name}, {category}" for category in categories for name in ("τ_w", "regret")]
    print_header("Ranking by", *columns)
    for ranker, by_target in metrics.items():
        cells = []
        for targets in categories.values():
            tau, regret = np.mean([by_target.get(target, (np.nan,) * 2) for target in targets], 0)
            cells += ["", ""] if np.isnan(tau) else [f"{tau:.2f}", f"{regret:.1f}"]
        print_row(ranker, *cells)
    half_accuracies = read_half_accuracies()
    for category, targets in categories.items():
        differences = np.array([default[target][0] - static[target][0] for target in targets])
        halves = [np.transpose(list(half_accuracies[target].values())) for target in targets]
        agreement = np.mean([stats.weightedtau(even, odd).statistic for even, odd in halves])
        print(
            f"\n{category}: the default's τ_w less the blind list's is "
            f"{format_mean_difference(differences)} (95%). The two halves of the test images agree "
            f"at {agreement:.2f}."
        )


def print_targets(runs_by_target, predictions, metrics):
    triage_seconds = {
        row["target"]: float(row["cpu_seconds"])
        for row in read_results(SHORT_FINETUNES_PATH)
        if row["mode"] == "default"
    }
    finetune_seconds = defaultdict(float)
    for row in read_results(FINETUNES_PATH):
        if row["seed"] == "0":
            finetune_seconds[row["target"]] += float(row["cpu_seconds"])

    def format_errors(ranker, targets):
        pairs = []
        for target in targets:
            pairs += zip(predictions[ranker][target], runs_by_target[target], strict=True)
        error = np.mean([abs(interval.value - run.accuracy) for interval, run in pairs])
        coverage = np.mean(
            [interval.low <= run.accuracy <= interval.high for interval, run in pairs]
        )
        half_width = np.mean([interval.high - interval.low for interval, _ in pairs]) / 2
        return f"{100 * error:.1f}", f"±{100 * half_width:.1f}", f"{coverage:.0%}"

    print_header("Target", "τ_w", "blind τ_w", "error", "interval", "covered", "time")
    for target in runs_by_target:
        taus = (f"{metrics[ranker][target][0]:.2f}" for ranker in (DEFAULT_RANKER, STATIC_RANKER))
        cost = ""
        if target in triage_seconds:
            cost = f"{triage_seconds[target] / finetune_seconds[target]:.0%}"
        print_row(target, *taus, *format_errors(DEFAULT_RANKER, [target]), cost)
    for title, ranker in [("all", DEFAULT_RANKER), ("all, model unknown", UNKNOWN_MODEL_RANKER)]:
        print_row(title, "", "", *format_errors(ranker, runs_by_target), "")


def print_controls(runs_by_target):
    """Count how often a control outranks a pretrained backbone on the same target."""
    differences = defaultdict(list)
    for target, runs in read_benchmark_runs(with_controls=True).items():
        prior = fit_prior(exclude_runs(runs_by_target, target))
        values = {
            run.model: (float(run.row["sfda"]), prediction.value)
            for run, prediction in zip(runs, predict_accuracies(runs, prior), strict=True)
        }
        for run in runs_by_target[target]:
            for control in CONTROL_MODELS:
                differences[control].append(np.subtract(values[control], values[run.model]))
            for control in CONTROL_TRANSFORMS:
                differences[control].append([float(run.row[control]) - values[run.model][0]])
    print_header("Control", "cases", "wins by score", "largest lead", "wins by expected accuracy")
    for control, rows in differences.items():
        score_wins, *accuracy_wins = (np.array(rows) > 0).sum(0)
        max_difference = max(row[0] for row in rows)
        print_row(control, len(rows), score_wins, f"{max_difference:+.3f}", *accuracy_wins or [""])


def main():
    runs_by_target = read_benchmark_runs()
    predictions = predict_held_out_targets(runs_by_target)
    metrics = evaluate_rankers(runs_by_target, predictions)
    print_rankers(metrics)
    print()
    print_targets(runs_by_target, predictions, metrics)
    print()
    print_controls(runs_by_target)


if __name__ == "__main__":
    main()
