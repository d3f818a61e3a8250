"""Choose among finished runs on the validation split, and then test the winner."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from safetensors.torch import load
from torch import Tensor

from sfda_lightning.choices import METRIC_NAMES
from sfda_lightning.comparison.job import FineTuneJob
from sfda_lightning.comparison.paired_test import compute_paired_p_value
from sfda_lightning.comparison.result import ComparedRun
from sfda_lightning.data import LabeledDataset
from sfda_lightning.functional.task_scores import compute_task_metric
from sfda_lightning.records import add_test_metrics_to_record, read_runs


def rank_finished_runs(
    jobs: list[FineTuneJob], validation: LabeledDataset
) -> tuple[list[ComparedRun], dict[str, float]]:
    """Return the runs, best first, and each other model's p-value against the winner."""
    runs: dict[str, list[ComparedRun]] = defaultdict(list)
    predictions: dict[str, list[Tensor]] = defaultdict(list)
    for job in jobs:
        values = load(job.predictions_path.read_bytes())["predictions"]
        metric = compute_task_metric(validation.task, values, validation.targets).item()
        runs[job.entry.model].append(_read_compared_run(job, metric))
        predictions[job.entry.model].append(values)
    means = {model: fmean(run.validation_accuracy for run in runs[model]) for model in runs}
    winner, *others = sorted(means, key=lambda model: -means[model])
    p_values = {
        model: compute_paired_p_value(predictions[winner], predictions[model], validation)
        for model in others
    }
    ranked_runs = []
    for model in (winner, *others):
        ranked_runs += sorted(runs[model], key=lambda run: -run.validation_accuracy)
    return ranked_runs, p_values


def record_test_result(
    jobs: list[FineTuneJob], best: ComparedRun, result: dict[str, Any] | None
) -> None:
    """Store the winner's test metrics, and remove those of an earlier comparison's winner."""
    names = *METRIC_NAMES.values(), "balanced_accuracy"
    metrics = {f"test/{name}": value for name, value in (result or {}).items() if name in names}
    for job in jobs:
        is_best = job.checkpoint_path == best.checkpoint_path
        add_test_metrics_to_record(job.record_path, metrics if is_best else {})


def _read_compared_run(job: FineTuneJob, validation_metric: float) -> ComparedRun:
    (run,) = read_runs([job.directory])
    return ComparedRun(
        model=job.entry.model,
        seed=job.seed,
        frozen_score=run.frozen_score,
        expected_accuracy=job.entry.expected_accuracy,
        validation_accuracy=validation_metric,
        first_passage=run.first_passage if run.reachability else {},
        history=run.sfda_records[0]["history"],
        checkpoint_path=job.checkpoint_path,
        cost=run.sfda_records[0]["cost"],
    )
