"""Read and write the JSON run records in a run's log directory."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sfda_lightning.outputs import write_atomically
from sfda_lightning.records.migrations import migrate_record
from sfda_lightning.records.runs import Record, Run
from sfda_lightning.records.versions import RECORD_VERSION, check_format_version

RECORD_SUFFIX = ".record.json"
_REQUIRED_KEYS = {"version", "kind", "about", "history"}


def write_run_record(path: Path, record: Record) -> None:
    write_atomically(
        path, json.dumps({"version": RECORD_VERSION, **record}, allow_nan=False).encode()
    )


def read_run_record(path: Path) -> Record:
    """Read a run record of any supported version, and return it in the current format."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a run record: {error}.") from None
    if not isinstance(record, dict) or not _REQUIRED_KEYS.issubset(record):
        raise ValueError(f"{path} is not a run record. Pass the run's log directory.")
    check_format_version(record["version"], path)
    return migrate_record(record)


def add_test_metrics_to_record(path: Path, metrics: dict[str, float]) -> None:
    """Store the finite ``metrics`` under the record's optional key ``test``."""
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    set_record_entry(path, "test", finite)


def set_record_entry(path: Path, key: str, entry: Record) -> None:
    """Store ``entry`` under an optional ``key``, or remove the key if ``entry`` is empty."""
    record = read_run_record(path) | {key: entry}
    if not entry:
        del record[key]
    write_run_record(path, record)


def read_runs(paths: Iterable[str | os.PathLike]) -> list[Run]:
    """Read the runs in ``paths``, which are record files or directories to search recursively."""
    files = {file.resolve(): file for path in paths for file in _find_record_files(Path(path))}
    runs_by_directory: dict[Path, Run] = {}
    # Shortest name first, so that a run's first record is that of the unnamed callback.
    for resolved_file, file in sorted(files.items(), key=lambda item: len(item[0].name)):
        run = runs_by_directory.setdefault(resolved_file.parent, Run(file.parent))
        record = read_run_record(file)
        if record["kind"] == "sfda":
            run.sfda_records.append(record)
        else:
            run.reachability = run.reachability or record
    runs = sorted(runs_by_directory.values(), key=lambda run: run.directory)
    _assign_unique_run_names(runs)
    return runs


def _find_record_files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Pass a run's log directory.")
    files = [path] if path.is_file() else sorted(path.rglob(f"*{RECORD_SUFFIX}"))
    if not files:
        raise FileNotFoundError(
            f"{path} contains no *{RECORD_SUFFIX} file. SFDACallback and ReachabilityCallback "
            "print the path of their record when training starts."
        )
    return files


def _assign_unique_run_names(runs: list[Run]) -> None:
    """Use each run's recorded name or model, and suffix duplicates with the model or directory."""
    runs_by_name: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        run.name = run.about["name"] or run.about["model"]
        runs_by_name[run.name].append(run)
    for group in runs_by_name.values():
        if len(group) == 1:
            continue
        has_distinct_models = len({run.about["model"] for run in group}) == len(group)
        common_parent = os.path.commonpath([run.directory.resolve() for run in group])
        for run in group:
            directory = run.directory.resolve().relative_to(common_parent)
            run.name += f" ({run.about['model'] if has_distinct_models else directory})"
