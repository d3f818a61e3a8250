"""The ``sfda fit`` command and config file for the recommended model."""

import hashlib
import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from sfda_lightning.data import Data, DataOptions
from sfda_lightning.extraction.request import ExtractionRequest
from sfda_lightning.outputs import write_atomically
from sfda_lightning.ranking.advice import get_recommended_model, get_sufficient_probe_model
from sfda_lightning.ranking.result import Ranking

DEFAULT_CONFIG = "sfda-winner.yaml"


def check_config_replaceable(file: Path) -> None:
    """Raise if ``file`` exists and is not an unedited config that triage wrote."""
    if file.is_file() or file.is_dir():
        header, _, body = file.read_bytes().partition(b"\n")
        if header != _format_config_checksum_header(body):
            raise FileExistsError(
                f"Triage would overwrite {file}, which it did not write or which has been edited. "
                "Delete it, or choose another `config` file."
            )


def _format_config_checksum_header(body: bytes) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:12]
    return f"# Written by sfda triage ({checksum}). Run it with: sfda fit --config FILE".encode()


def add_fit_command_and_write_config(
    ranking: Ranking,
    requests: list[ExtractionRequest],
    data: Data,
    options: DataOptions,
    config: Path | None,
) -> Ranking:
    """Return ``ranking`` with the command in its advice, and write ``config`` if it is given."""
    named_requests = {request.name: request for request in requests if request.is_loaded_by_name}
    probe_name = get_sufficient_probe_model(ranking)
    is_probe = probe_name in named_requests
    name = probe_name if is_probe else get_recommended_model(ranking)
    if name not in named_requests:
        note = f"{config} was not written, as no model that `sfda fit` can load is recommended."
        return replace(ranking, notes=[note, *ranking.notes]) if config else ranking
    winner = named_requests[name]
    expected = [] if is_probe else _get_expected_accuracy(ranking, name)
    path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    arguments: list[Any] = []
    if path is not None:
        arguments = [f"./{path}" if path.startswith("-") else path, "--model", winner.model]
        arguments += winner.options.to_cli_arguments()
        arguments += ["--train", "head"] if is_probe else []
        arguments += options.cli_arguments
        arguments += ["--expected", ",".join(map(str, expected))] if expected else []
    if config is not None:
        data_settings = options.specified_options | {"task": ranking.task}
        try:
            _write_fit_config(config, winner, path, data_settings, expected, is_probe)
        except OSError as error:
            ranking = replace(ranking, notes=[f"Could not write {config}: {error}", *ranking.notes])
        else:
            ranking = replace(ranking, config=str(config))
            arguments = ["--config", config, *([] if path else ["--data.path", "DIRECTORY"])]
    if not arguments:
        return ranking
    command = shlex.join(["sfda", "fit", *map(str, arguments)])
    return replace(ranking, command=command, advice=f"{ranking.advice}\nNext: {command}")


def _get_expected_accuracy(ranking: Ranking, name: str) -> list[float]:
    """Return a model's rounded [expected accuracy, low, high], or [] if it has none."""
    row = next(row for row in ranking if row.model == name)
    values = row.expected_accuracy, row.expected_low, row.expected_high
    return [round(float(value), 3) for value in values if value is not None]


def _write_fit_config(
    file: Path,
    winner: ExtractionRequest,
    path: str | None,
    data_settings: dict[str, Any],
    expected: list[float],
    is_probe: bool,
) -> None:
    if path is not None:
        expanded = Path(path).expanduser()
        data_settings["path"] = str(expanded.resolve()) if expanded.exists() else path
    if "images" in data_settings:
        data_settings["images"] = str(Path(data_settings["images"]).expanduser().resolve())
    settings: dict[str, Any] = {
        "model": {"backbone": winner.model, **vars(winner.options)},
        "data": data_settings,
    }
    if is_probe:
        settings["model"]["train"] = "head"
    if expected:
        settings["sfda"] = {"expected_accuracy": expected[0], "expected_interval": expected[1:]}
    body = yaml.safe_dump(settings, sort_keys=False).encode()
    check_config_replaceable(file)  # again, since it may have been edited while triage ran
    write_atomically(file, _format_config_checksum_header(body) + b"\n" + body)
