"""The result of ``triage``, and the formats that it is saved in."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from rich.console import Console

from sfda_lightning.extraction.failure import ModelFailure
from sfda_lightning.outputs import check_path_and_write_atomically
from sfda_lightning.report.tables import escape_spreadsheet_formula
from sfda_lightning.report.terminal import print_ranking

FORMAT_VERSION = 2


@dataclass(frozen=True)
class RankedModel:
    """One row of a ranking.

    Attributes:
        model: The model's name.
        rank: From 1, by ``expected_accuracy`` if there is one and otherwise by ``score``.
            Tied models share the rank of the first of them.
        score: The value of the ranking's measure, on frozen features.
        low, high: The 95% interval of ``score``; None if there are too few samples.
        samples: The number of samples scored, which is lower for a model that a race dropped.
        parameters: The number of parameters that the features depend on.
        images_per_second: The throughput of the forward pass alone, on this machine.
        audition: ``multi_stage_accuracy`` after a short fine-tune, on samples held out from it.
        accuracy: The held-out accuracy of a linear probe on its frozen features. For regression
            it is R², and for multilabel tasks the mean average precision.
        multi_stage_accuracy: ``accuracy`` with the features of three earlier layers added.
        validation_accuracy: The accuracy of the single-stage probe on the validation split.
        expected_accuracy: The accuracy to expect after ``sfda fit``, on data distributed like the
            training split. It needs class labels and the default measure.
        expected_low, expected_high: The 90% interval of ``expected_accuracy``.
        adaptation: The score's gain in the short fine-tune, relative to the others', in log odds.
    """

    model: str
    rank: int
    score: float
    low: float | None
    high: float | None
    samples: int
    parameters: int | None = None
    images_per_second: float | None = None
    audition: float | None = None
    accuracy: float | None = None
    multi_stage_accuracy: float | None = None
    validation_accuracy: float | None = None
    expected_accuracy: float | None = None
    expected_low: float | None = None
    expected_high: float | None = None
    adaptation: float | None = None


@dataclass(frozen=True)
class Ranking:
    """Models from best to worst. Iterate over it, index it or print it.

    Attributes:
        measure: The name of the measure that the models were scored with.
        task: ``"classification"``, ``"regression"`` or ``"multilabel"``.
        samples: The number of samples scored, out of ``available``.
        classes: The number of classes, or of target columns for the other tasks.
        chance: The score of uninformative features, if it is known.
        decisive: False if the measure is saturated, no model beats chance, or all models tie.
        advice: The recommendation, ending with ``command``.
        ranking: A :class:`RankedModel` for each model that was scored.
        failed: The models that could not be loaded, run or scored.
        skipped: Each unreadable sample, with the reason.
        notes: Remarks, such as how the dataset was subsampled.
        ensemble: If requested, the models whose predictions to average.
        config: The ``sfda fit`` config file that was written for the recommended model.
        audition_cost: If short fine-tunes ran, triage's estimated compute as a fraction of
            fine-tuning every model once.
        baseline: The accuracy of always predicting the most frequent class.
        distribution_shift: Whether accuracy is clearly lower on the validation split.
        command: The command to run next, if the data is a path and the model a name.
        score_definition: Scores are comparable only if this is equal.
        data: What was read: ``classes``, ``splits``, ``columns``, ``bit_depth`` and ``left_out``.

    Example:
        >>> from torch import nn
        >>> from sfda_lightning import triage
        >>> models = {"mean color": nn.Identity(), "typo": "resnet1800"}
        >>> ranking = triage("digits", models, max_samples=100, cache=False, progress=False)
        >>> [(row.rank, row.model) for row in ranking], ranking.failed[0].model
        ([(1, 'mean color')], 'typo')
        >>> ranking.to_dict()["samples"], ranking.best.low <= ranking.best.score
        (100, True)
    """

    measure: str
    task: str
    samples: int
    available: int
    classes: int
    chance: float | None
    decisive: bool
    advice: str
    ranking: list[RankedModel]
    failed: list[ModelFailure]
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    ensemble: list[str] | None = None
    config: str | None = None
    audition_cost: float | None = None
    baseline: float | None = None
    distribution_shift: bool = False
    command: str | None = None
    score_definition: str | None = None
    data: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[RankedModel]:
        return iter(self.ranking)

    def __len__(self) -> int:
        return len(self.ranking)

    def __getitem__(self, index: int) -> RankedModel:
        return self.ranking[index]

    def __str__(self) -> str:
        text = io.StringIO()
        print_ranking(self.to_dict(), Console(file=text, width=120, force_jupyter=False))
        return text.getvalue().rstrip()

    @property
    def best(self) -> RankedModel:
        """The first row. Raises ``ValueError``, with the reasons, if every model failed."""
        if not self.ranking:
            reasons = " ".join(f"{failure.model}: {failure.error}" for failure in self.failed)
            raise ValueError(f"No model could be scored. {reasons}")
        return self.ranking[0]

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as builtins, with the format's ``version``."""
        return {"version": FORMAT_VERSION, **asdict(self)}

    def to_json(self) -> str:
        """Return ``to_dict()`` as JSON, which is what ``--json`` prints."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def save_csv(self, path: str | os.PathLike) -> None:
        """Write a CSV file at ``path`` with a row for each model, the failed ones last."""
        text = io.StringIO()
        names = [column.name for column in fields(RankedModel)]
        split = names.index("accuracy")  # readers may rely on the column order
        metadata = {"measure": self.measure, "version": FORMAT_VERSION}
        columns = [*names[:split], "error", *metadata, *names[split:], "score_definition"]
        writer = csv.DictWriter(text, columns)
        writer.writeheader()
        for entry in [*self.ranking, *self.failed]:
            row = vars(entry) | metadata | {"score_definition": self.score_definition}
            writer.writerow({name: escape_spreadsheet_formula(cell) for name, cell in row.items()})
        check_path_and_write_atomically(
            Path(path), "ranking", text.getvalue().encode(errors="replace")
        )

    def save_html(self, path: str | os.PathLike) -> None:
        """Write a self-contained page at ``path`` with the table and a score-cost plot."""
        from sfda_lightning.report.page import write_html_report  # matplotlib is slow to import

        write_html_report(Path(path), ranking=self.to_dict())

    def log_to_wandb(self, run: Any) -> None:
        """Log the table to a run from ``wandb.init``, under ``sfda/ranking``."""
        import wandb

        columns: list[Any] = [column.name for column in fields(RankedModel)]
        rows = [list(asdict(entry).values()) for entry in self.ranking]
        run.log({"sfda/ranking": wandb.Table(columns=columns, data=rows)})
        run.summary.update({"sfda/advice": self.advice})
