"""A run's score definitions, expected accuracy, findings and failed points."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from sfda_lightning.callbacks.capture.adapter import ForwardPlan
from sfda_lightning.callbacks.diagnosis import DiagnosisFinding
from sfda_lightning.records import RECORD_VERSION
from sfda_lightning.records.migrations import migrate_score_definitions

ExpectedAccuracy = dict[str, float | None]  # "accuracy", "low" and "high"


@dataclass
class RunSummary:
    """The entries other than the history that the run record and the checkpoint state share.

    Attributes:
        definition: The score definition of new points.
        outdated_definitions: That of each restored point before the first with ``definition``.
    """

    definition: str
    expected: ExpectedAccuracy | None = None
    outdated_definitions: list[str] = field(default_factory=list)
    findings: list[DiagnosisFinding] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)
    _seen_kinds: set[str] = field(default_factory=set)
    _source_version: int = RECORD_VERSION

    def list_score_definition_per_point(self, point_count: int) -> list[str]:
        """Return the definition of each point of a history with ``point_count`` points."""
        current_count = point_count - len(self.outdated_definitions)
        return self.outdated_definitions + [self.definition] * current_count

    def replace_findings_and_get_new(
        self, findings: list[DiagnosisFinding]
    ) -> list[DiagnosisFinding]:
        """Replace the findings, and return those whose kind appears for the first time."""
        new_findings = [finding for finding in findings if finding.kind not in self._seen_kinds]
        self.findings = findings
        self._seen_kinds.update(finding.kind for finding in new_findings)
        return new_findings

    def to_dict(self, point_count: int) -> dict[str, Any]:
        return {
            "definitions": self.list_score_definition_per_point(point_count),
            "expected": self.expected,
            "diagnosis": list(map(asdict, self.findings)),
            "failures": list(self.failures),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source_version = state["source_version"]
        self._set_outdated_score_definitions(state["definitions"])
        self.expected = self.expected or state["expected"]
        self.failures = list(state["failures"])
        self.replace_findings_and_get_new(
            [DiagnosisFinding(**finding) for finding in state["diagnosis"]]
        )

    def finish_score_definition_migration(
        self, plan: ForwardPlan, labels: Tensor | None, point_count: int
    ) -> None:
        """Run the migration step that needs the traced model and the restored ``labels``."""
        ignores_labels = (
            labels is not None and (plan.label_reader.fill_ignored_labels(labels) != labels).any()
        )
        definitions = migrate_score_definitions(
            self.list_score_definition_per_point(point_count),
            self.definition,
            self._source_version,
            skips_hidden_layers=plan.skips_hidden_layers,
            ignores_labels=bool(ignores_labels),
        )
        self._set_outdated_score_definitions(definitions)
        self._source_version = RECORD_VERSION

    def format_definition_change_warning(self) -> str:
        return (
            f'the checkpoint\'s scores follow the definition "{self.outdated_definitions[-1]}", '
            f'and new ones "{self.definition}". The history keeps both, but they cannot be '
            "compared, so there is no frozen score, `gain` or angle from here on."
        )

    def _set_outdated_score_definitions(self, definitions: list[str]) -> None:
        self.outdated_definitions = list(definitions)
        while self.outdated_definitions and self.outdated_definitions[-1] == self.definition:
            self.outdated_definitions.pop()


def parse_expected_accuracy(
    accuracy: float | None, interval: Sequence[float] | None
) -> ExpectedAccuracy | None:
    """Validate the callback's arguments, and return the run record's ``expected``."""
    if accuracy is None and interval is None:
        return None
    low, high = interval or (0, 1)
    if accuracy is None or not 0 <= low <= accuracy <= high <= 1:
        raise ValueError(
            "`expected_accuracy` must be a share from 0 to 1, inside `expected_interval` if that "
            f"is given, got {accuracy!r} and {interval!r}."
        )
    if not interval:
        return {"accuracy": float(accuracy), "low": None, "high": None}
    return {"accuracy": float(accuracy), "low": float(low), "high": float(high)}
