"""What ``SFDACallback`` keeps of its points: the history, diagnosis, state and run record."""

from typing import Any

from lightning.pytorch import Trainer

from sfda_lightning.callbacks.capture.adapter import ModelHints
from sfda_lightning.callbacks.capture.subset_runner import SubsetRunner
from sfda_lightning.callbacks.diagnosis import DiagnosisFinding, diagnose
from sfda_lightning.callbacks.recording.base import RecordingCallback, upsert_history_point
from sfda_lightning.callbacks.recording.cost import TrainingCost
from sfda_lightning.callbacks.recording.summary import ExpectedAccuracy, RunSummary
from sfda_lightning.callbacks.statistics.progress import estimate_samples_per_epoch
from sfda_lightning.callbacks.statistics.run_comparison import RunComparison
from sfda_lightning.callbacks.statistics.training_sample import TrainingSample
from sfda_lightning.measures import get_score_definition_version
from sfda_lightning.metric import SFDAMetric
from sfda_lightning.records import Point, Record, get_frozen_score


class ScoreRecordingCallback(RecordingCallback):
    """Stores and diagnoses the points that its subclass, ``SFDACallback``, measures."""

    kind = "sfda"
    metric: SFDAMetric
    _hints: ModelHints
    _expected: ExpectedAccuracy | None
    _runner: SubsetRunner | None
    _summary: RunSummary
    _comparison: RunComparison
    _training_sample: TrainingSample
    _cost: TrainingCost

    @property
    def frozen_score(self) -> float | None:
        """The score before the first update, or None if the current definition has none."""
        return None if self._summary.outdated_definitions else get_frozen_score(self.history)

    @property
    def diagnosis(self) -> list[DiagnosisFinding]:
        """The findings so far, most serious first."""
        return list(self._summary.findings)

    @property
    def definitions(self) -> list[str]:
        """The name of the score's definition, for each point of ``history``."""
        return self._summary.list_score_definition_per_point(len(self.history))

    def state_dict(self) -> dict[str, Any]:
        training_rows = self._training_sample.state
        seconds = self._cost.training_seconds
        return super().state_dict() | {
            **({"training_rows": training_rows} if training_rows else {}),
            **self._comparison.state_dict(),
            "scored": self._score_settings,
            **({} if seconds is None else {"training_seconds": seconds}),
            **self._summary.to_dict(len(self.history)),
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        super()._restore_state(state)
        self._comparison = RunComparison.from_state_dict(state)
        self._training_sample = TrainingSample(state.get("training_rows"))
        self._summary.load_state_dict(state)
        if state["scored"] != self._score_settings:
            self._emit_warning(
                f"the checkpoint scored {state['scored']}, which cannot be compared with "
                f"{self._score_settings}. The curve restarts without a frozen score."
            )
            self._reset_state()
        self._cost = TrainingCost(state.get("training_seconds"))

    @property
    def _score_settings(self) -> dict[str, Any]:
        """The settings that must match for a checkpoint's curve to be continued."""
        return {"variant": self.metric.options.variant, "layers": list(self._hints.layers)}

    @property
    def _current_definition_points(self) -> list[Point]:
        """The last points of the history, which follow the current definition."""
        return self.history[len(self._summary.outdated_definitions) :]

    def _add_history_point(self, point: Point) -> None:
        outdated_points = self.history[: len(self._summary.outdated_definitions)]
        self.history = outdated_points + upsert_history_point(
            self._current_definition_points, point
        )
        self._update_diagnosis()

    def _update_diagnosis(self) -> None:
        """Update the findings, and print each kind when it first appears."""
        assert self._runner is not None
        task = self._runner.plan.label_reader.task
        with self._warn_on_error("diagnose the run"):
            training_row_count = estimate_samples_per_epoch(self._runner.trainer)
            probe_row_count = len(self._runner.keys) + self._training_sample.row_count
            findings = diagnose(
                self._current_definition_points,
                task,
                self._has_training_ended,
                probe_has_more_data=probe_row_count > 1.5 * training_row_count,
                confusion=self._comparison.head_confusion,
                class_names=self._runner.class_names,
            )
            for finding in self._summary.replace_findings_and_get_new(findings):
                self._log_info(f"{finding.kind}: {finding.message} {finding.advice}")

    def _log_wandb_summary(self, trainer: Trainer) -> None:
        summary = self._summary
        values = {
            "best_score": max(point["score"] for point in self._current_definition_points),
            "frozen_score": self.frozen_score,
            "expected_accuracy": (summary.expected or {}).get("accuracy"),
            "definition": summary.definition,
            "diagnosis": ", ".join(finding.kind for finding in summary.findings) or "no findings",
        }
        self._create_wandb_writer(trainer).update_summary(values)

    def _reset_state(self) -> None:
        super()._reset_state()
        definition = get_score_definition_version(self.metric.options.variant)
        self._summary = RunSummary(definition, self._expected)
        self._comparison = RunComparison()
        self._training_sample = TrainingSample()
        self._cost = TrainingCost()

    def _build_run_record(self) -> Record:
        runner = self._runner
        assert runner is not None
        about = self._training_sample.describe_data(self._comparison.fingerprint)
        about["layer"] = self._describe_layer(runner)
        return super()._build_run_record() | {
            "about": self._about | about,
            "task": runner.plan.label_reader.task,
            "finished": self._has_training_ended,
            "variant": self.metric.options.variant,
            "description": runner.description + self._training_sample.description_suffix,
            "source": runner.source.kind,
            "classes": runner.class_names,
            "samples": self._comparison.frozen_comparison.serialize_tracked_samples(),
            "errors": self._comparison.errors,
            "cost": self._cost.to_dict(),
            **self._summary.to_dict(len(self.history)),
        }

    def _describe_layer(self, runner: SubsetRunner) -> str:
        if self._hints.feature_fn:
            return "feature_fn"
        if self._hints.layers:
            return self._hints.layers[-1]
        return f"the input of {self._hints.head}" if runner.plan.is_inside_head else "backbone"
