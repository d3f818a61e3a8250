"""Fit the prior of triage's expected accuracy to the files in results/.

Run with ``python -m benchmarks.prior``. It rewrites ``modalities/image/prior.json``.
"""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, replace

import numpy as np

from benchmarks.common import read_results
from benchmarks.ground_truth import read_accuracies
from benchmarks.ranking_scores import CONTROL_MODELS, SCORES_PATH, SUBSET_FRACTION
from benchmarks.short_finetune import SHORT_FINETUNES_PATH
from sfda_lightning.modalities.image.modality import ImageModality
from sfda_lightning.probing.probes import ProbeAccuracy
from sfda_lightning.ranking.selection.expected_accuracy import (
    ModelCovariates,
    Prior,
    convert_accuracy_to_log_odds,
    estimate_finetuned_accuracies,
    shift_intervals_by_finetune_gains,
)

# Higher weights fit no better, and would hide a model that suits the user's data unusually well.
MODEL_EFFECT_WEIGHTS = np.arange(0, 0.65, 0.1)
ADAPTATION_GAINS = np.arange(0, 3.1, 0.5)
MARGINS = np.arange(0, 2, 0.02)
PSEUDO_RUN_COUNT = 2  # runs with a zero residual, which shrink each model's mean residual


@dataclass(frozen=True)
class BenchmarkRun:
    """One model on one target: its row of scores.csv, and its short and full fine-tunes."""

    row: dict[str, str]
    adaptation: float | None
    accuracy: float | None

    @property
    def model(self) -> str:
        return self.row["model"]

    @property
    def baseline(self) -> float:
        return float(self.row["baseline"])

    @property
    def parameter_count(self) -> int:
        return int(self.row["parameters"])

    @property
    def probe_accuracy(self) -> float:
        return max(float(self.row[key]) for key in ("accuracy", "multi_stage_accuracy"))

    @property
    def covariates(self) -> ModelCovariates:
        probe = ProbeAccuracy(self.probe_accuracy, int(self.row["samples"]))
        pretrained_name = None if self.model in CONTROL_MODELS else self.model
        return ModelCovariates(probe, self.parameter_count, pretrained_name)


def read_benchmark_runs(mode="default", with_controls=False):
    """Return {target: [BenchmarkRun]}, with the short fine-tunes stored under ``mode``."""
    accuracies = read_accuracies()
    adaptations = {
        (row["target"], row["model"]): float(row["adaptation"])
        for row in read_results(SHORT_FINETUNES_PATH)
        if row["mode"] == mode and row["adaptation"]
    }
    runs = defaultdict(list)
    for row in read_results(SCORES_PATH):
        target, model = row["target"], row["model"]
        accuracy = accuracies[target].get(model)
        if with_controls or accuracy is not None:
            runs[target].append(BenchmarkRun(row, adaptations.get((target, model)), accuracy))
    return dict(sorted(runs.items()))


def predict_accuracies(runs, prior, use_short_finetunes=True):
    """Return the expected accuracies of one target's ``runs``, as triage computes them."""
    baseline = runs[0].baseline
    predictions = estimate_finetuned_accuracies(
        [run.covariates for run in runs], baseline, 1, prior
    )
    indices = [index for index, run in enumerate(runs) if run.adaptation is not None]
    if use_short_finetunes and indices:
        initial = [predictions[index] for index in indices]
        adaptations = [runs[index].adaptation for index in indices]
        revised = shift_intervals_by_finetune_gains(initial, adaptations, baseline, prior)
        for index, prediction in zip(indices, revised, strict=True):
            predictions[index] = prediction
    return predictions


def exclude_runs(runs_by_target, target, model=None):
    """Return the runs without ``model``, and without ``target`` in any size category."""
    return {
        name: [run for run in runs if run.model != model]
        for name, runs in runs_by_target.items()
        if name.rpartition("/")[2] != target.rpartition("/")[2]
    }


def subtract_mean(values):
    return np.array(values) - np.mean(values)


def fit_effects(runs_by_target):
    """Fit the gains and model effects, in log odds. Medians are robust to an outlying target."""
    mean_gains, sample_slopes, centered_columns = [], [], []
    for runs in runs_by_target.values():
        baseline = runs[0].baseline
        finetuned = np.array([convert_accuracy_to_log_odds(run.accuracy, baseline) for run in runs])
        frozen = np.array(
            [convert_accuracy_to_log_odds(run.probe_accuracy, baseline) for run in runs]
        )
        mean_gains.append(np.mean(finetuned - frozen))
        if runs[0].row["sample_accuracy"]:
            subset = [
                convert_accuracy_to_log_odds(float(run.row["sample_accuracy"]), baseline)
                for run in runs
            ]
            sample_slopes.append(np.mean(frozen - subset) / -np.log(SUBSET_FRACTION))
        columns = finetuned - frozen, finetuned, [np.log(run.parameter_count) for run in runs]
        centered_columns.append([subtract_mean(column) for column in columns])
    gains, model_effects, log_sizes = np.concatenate(centered_columns, axis=1)
    size_slope = log_sizes @ model_effects / (log_sizes @ log_sizes)
    all_runs = [run for runs in runs_by_target.values() for run in runs]
    models = np.array([run.model for run in all_runs])

    def compute_shrunk_mean(residuals, model):
        model_residuals = residuals[models == model]
        return round(model_residuals.sum() / (len(model_residuals) + PSEUDO_RUN_COUNT), 4)

    return Prior(
        gain=np.median(mean_gains),
        gain_per_log_samples=np.median(sample_slopes or [0]),
        model_effect_per_log_parameters=size_slope,
        typical_log_parameters=np.mean([np.log(run.parameter_count) for run in all_runs]),
        model_effect_weight=0,
        gain_per_adaptation=0,
        margin=0,
        models={
            model: {
                "gain": compute_shrunk_mean(gains, model),
                "model_effect": compute_shrunk_mean(model_effects - size_slope * log_sizes, model),
            }
            for model in sorted(set(models.tolist()))
        },
    )


def fit_prior(runs_by_target):
    """Fit the effects to all targets, and the weights and margin by leave-one-target-out."""
    folds = [
        (runs, fit_effects(exclude_runs(runs_by_target, target)))
        for target, runs in runs_by_target.items()
    ]

    def sum_error_variances(settings):
        """Ignore each target's mean error: the weights affect only differences between models."""
        total = 0
        for runs, prior in folds:
            pairs = zip(predict_accuracies(runs, replace(prior, **settings)), runs, strict=True)
            total += np.var([prediction.value - run.accuracy for prediction, run in pairs])
        return total

    def compute_coverage(**settings):
        is_covered = []
        for runs, prior in folds:
            pairs = zip(predict_accuracies(runs, replace(prior, **settings)), runs, strict=True)
            is_covered += [interval.low <= run.accuracy <= interval.high for interval, run in pairs]
        return np.mean(is_covered)

    # A joint search, because a short fine-tune explains some of the model effect.
    grid = [
        {"model_effect_weight": weight, "gain_per_adaptation": gain}
        for weight in MODEL_EFFECT_WEIGHTS
        for gain in ADAPTATION_GAINS
    ]
    best = min(grid, key=sum_error_variances)
    margin = next(value for value in MARGINS if compute_coverage(margin=value, **best) >= 0.9)
    return replace(fit_effects(runs_by_target), margin=margin, **best)


def main():
    fields = asdict(fit_prior(read_benchmark_runs()))
    for key in fields.keys() - {"models"}:
        fields[key] = round(float(fields[key]), 4)
    text = json.dumps(fields, indent=2) + "\n"
    ImageModality.prior_path.write_text(text)
    print(text)


if __name__ == "__main__":
    main()
