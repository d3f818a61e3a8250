"""The results of triage for one model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sfda_lightning.probing.label_issues import LabelIssues
from sfda_lightning.probing.probes import ProbeAccuracy
from sfda_lightning.ranking.selection.expected_accuracy import AccuracyInterval
from sfda_lightning.ranking.selection.intervals import ScoreEstimate


@dataclass(eq=False)
class ModelScores:
    """One model's results on the largest subset that it was scored on.

    Attributes:
        probe: The multi-stage probe's accuracy, if triage predicts accuracy.
        validation: The accuracy of the final features' probe on the validation split.
        expected: The expected accuracy after fine-tuning.
        short_finetune_accuracy, adaptation: The results of the longest short fine-tune.
    """

    name: str
    estimate: ScoreEstimate
    parameter_count: int | None = None
    samples_per_second: float | None = None
    probe: ProbeAccuracy | None = None
    validation: ProbeAccuracy | None = None
    expected: AccuracyInterval | None = None
    short_finetune_accuracy: float | None = None
    adaptation: float | None = None
    label_issues: LabelIssues | None = None

    @property
    def sort_key(self) -> tuple[float, float]:
        return (self.expected.value if self.expected else 0.0), self.estimate.score

    @property
    def best_probe_accuracy(self) -> ProbeAccuracy:
        """The higher of the multi-stage and single-stage accuracies."""
        assert self.probe is not None
        return replace(self.probe, value=max(self.probe.value, self.estimate.accuracy or 0))

    @property
    def seconds_per_sample(self) -> float:
        return 1 / self.samples_per_second if self.samples_per_second else 0.0

    def is_clearly_better(self, other: ModelScores, is_paired: bool = True) -> bool:
        """Compare intervals, or use a paired test if both scores are from the same samples."""
        if self.expected and other.expected:
            return self.expected.low > other.expected.high
        if is_paired:
            return self.estimate.is_significantly_higher(other.estimate)
        low, _ = self.estimate.interval
        _, other_high = other.estimate.interval
        return low is not None and other_high is not None and low > other_high
