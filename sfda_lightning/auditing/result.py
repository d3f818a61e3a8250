"""The result of ``audit``, and the formats that it is saved in."""

import csv
import io
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.names import format_truncated_list
from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.outputs import check_path_and_write_atomically
from sfda_lightning.report.tables import escape_spreadsheet_formula
from sfda_lightning.report.terminal import escape_unprintable_characters

FORMAT_VERSION = 1
_MAX_PRINTED = 5  # findings of each kind, and skipped samples
_MAX_HTML_FINDINGS = 60  # of each kind
_MAX_ITEMS_PER_FINDING = 8  # previews, and labels in a caption
_TITLES = {
    "leaks": "Leaks between splits",
    "conflicting_labels": "Copies with conflicting labels",
    "suspect_labels": "Suspect labels",
    "near_copies": "Groups of copies and near copies",
    "confused_classes": "Most confused classes",
}

Finding = dict[str, Any]


@dataclass(frozen=True)
class Audit:
    """A dataset's audit findings, to print or save. docs/audit.md lists each finding's keys.

    Attributes:
        leaks: Each sample that has its group, or a duplicate with its label, in an earlier split.
        near_copies: Each group of duplicates, the largest first.
        conflicting_labels: Each such group with more than one label.
        suspect_labels: The samples whose label is improbable, the least probable first.
        confused_classes: The ten pairs of classes that are confused most often.
        labels_checked: False if the label check did not run: it needs class labels and a model.
        samples: The number of readable samples.
        failed: The models that could not be loaded or run.
        skipped: Each unreadable sample, with the reason.
        data: The data summary, as in a ``Ranking``.
    """

    leaks: list[Finding]
    near_copies: list[Finding]
    conflicting_labels: list[Finding]
    samples: int
    failed: list[ModelFailure]
    skipped: dict[str, str]
    data: dict[str, Any]
    _dataset: LabeledDataset = field(repr=False, compare=False)
    suspect_labels: list[Finding] = field(default_factory=list)
    confused_classes: list[Finding] = field(default_factory=list)
    labels_checked: bool = False

    def __str__(self) -> str:
        lines = []
        for kind in _TITLES:
            findings = getattr(self, kind)
            lines.append(self._format_findings_heading(kind))
            for finding in findings[:_MAX_PRINTED]:
                paths = format_truncated_list(_get_finding_paths(finding), 3)
                lines.append(f"  {_format_finding_caption(kind, finding)}: {paths}")
            if len(findings) > _MAX_PRINTED:
                lines.append(f"  and {len(findings) - _MAX_PRINTED:,} more, in --csv and --json")
        return escape_unprintable_characters(
            "\n".join(lines + self._format_failed_and_skipped_lines())
        ).plain

    def _format_findings_heading(self, kind: str) -> str:
        if kind in ("suspect_labels", "confused_classes") and not self.labels_checked:
            return f"{_TITLES[kind]}: not checked"
        return f"{_TITLES[kind]}: {len(getattr(self, kind)):,}"

    def _format_failed_and_skipped_lines(self) -> list[str]:
        remarks = [f"Failed: {failure.model}: {failure.error}" for failure in self.failed]
        for name, reason in list(self.skipped.items())[:_MAX_PRINTED]:
            remarks.append(f"Skipped: {name}: {reason}")
        if len(self.skipped) > _MAX_PRINTED:
            remarks.append(f"Skipped {len(self.skipped) - _MAX_PRINTED:,} more.")
        return remarks

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as builtins, with the format's ``version``."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {"version": FORMAT_VERSION, **public, "failed": list(map(asdict, self.failed))}

    def to_json(self) -> str:
        """Return ``to_dict()`` as JSON, which is what ``--json`` prints."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def save_csv(self, path: str | os.PathLike) -> None:
        """Write a row for each file of each finding. A finding's rows share a ``number``."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["finding", "number", "path", "label", "suggested", "detail", "version"])
        for kind in _TITLES:
            for number, finding in enumerate(getattr(self, kind), 1):
                paths = _get_finding_paths(finding)
                caption = _format_finding_caption(kind, finding)
                labels = finding.get("labels") or [finding.get("label")] * len(paths)
                for name, label in zip(paths, labels, strict=True):
                    row = kind, number, name, label, finding.get("suggested"), caption
                    writer.writerow([*map(escape_spreadsheet_formula, row), FORMAT_VERSION])
        check_path_and_write_atomically(
            Path(path), "table of findings", text.getvalue().encode(errors="replace")
        )

    def save_html(self, path: str | os.PathLike) -> None:
        """Write a self-contained page with previews of the first findings of each kind."""
        from sfda_lightning.report.page import write_html_sections  # matplotlib is slow to import

        indices = {name: index for index, name in enumerate(self._dataset.sample_names)}
        title = f"Audit of {self.samples:,} {self._dataset.modality.plural_noun}"
        sections: list[dict[str, Any]] = [
            {"title": title, "remarks": self._format_failed_and_skipped_lines()}
        ]
        for kind in _TITLES:
            findings = getattr(self, kind)
            groups = []
            for finding in findings[:_MAX_HTML_FINDINGS]:
                names = _get_finding_paths(finding)[:_MAX_ITEMS_PER_FINDING]
                previews = [(name, self._render_sample_preview(indices[name])) for name in names]
                groups.append(
                    {"caption": _format_finding_caption(kind, finding), "previews": previews}
                )
            title = self._format_findings_heading(kind)
            if len(findings) > _MAX_HTML_FINDINGS:
                title += f", of which {_MAX_HTML_FINDINGS} are shown"
            sections.append({"title": title, "preview_groups": groups})
        write_html_sections(Path(path), sections)

    def _render_sample_preview(self, index: int) -> str:
        try:
            return self._dataset.modality.render_preview(self._dataset.decode_sample(index))
        except (ValueError, TypeError, OSError):  # the file was deleted, or has no preview
            return ""


def _get_finding_paths(finding: Finding) -> list[str]:
    return finding.get("paths") or [finding[key] for key in ("path", "source") if key in finding]


def _format_finding_caption(kind: str, finding: Finding) -> str:
    if kind == "leaks":
        relation = "shares a group with" if finding["kind"] == "group" else f"{finding['kind']} of"
        return f"{finding['split']}, {relation} {finding['source_split']}"
    if kind == "suspect_labels":
        return f"labeled {finding['label']}, looks like {finding['suggested']}"
    if kind == "conflicting_labels":
        distinct_labels = list(dict.fromkeys(finding["labels"]))
        return "labeled " + " and ".join(distinct_labels[:_MAX_ITEMS_PER_FINDING])
    if kind == "near_copies":
        return f"{len(finding['paths']):,} {'exact' if finding['exact'] else 'near'} copies"
    return f"{' and '.join(finding['classes'])}, {finding['count']:,} times"
