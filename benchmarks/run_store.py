"""An append-only JSON Lines file of training runs, keyed by target, model and settings."""

import json
from dataclasses import asdict

from benchmarks.fault_injection import RunSettings, run_training


class RunStore:
    """The stored runs. ``targets`` are the directories on which missing runs may be trained."""

    def __init__(self, path, targets=()):
        self.path = path
        self.directories = {target.name: target for target in targets}
        self.runs = {}
        for line in path.read_text().splitlines() if path.exists() else []:
            self._add_run(json.loads(line))

    def get_or_train_run(self, target, model, settings):
        """Return the run, or None if it is not stored and ``target`` has no directory."""
        if (target, model, settings) not in self.runs and target in self.directories:
            result = run_training(self.directories[target], model, settings)
            history = result.pop("history")
            keys = dict.fromkeys(key for point in history for key in point)
            changes = asdict(settings).items() - asdict(RunSettings()).items()
            run = {"target": target, "model": model, "settings": dict(sorted(changes))} | result
            run["history"] = {key: [point.get(key) for point in history] for key in keys}
            run = json.loads(json.dumps(run), parse_float=round_value)
            with self.path.open("a") as file:
                print(json.dumps(run, separators=(",", ":")), file=file)
            self._add_run(run)
        return self.runs.get((target, model, settings))

    def _add_run(self, stored):
        """Convert the history, which the file holds as one list per key, to a list of points."""
        columns = stored["history"]
        history = [
            {key: value for key, value in zip(columns, row, strict=True) if value is not None}
            for row in zip(*columns.values(), strict=True)
        ]
        settings = RunSettings(**stored["settings"])
        run = stored | {"history": history, "settings": settings}
        self.runs[run["target"], run["model"], settings] = run


def round_value(value):
    """Round to four significant digits. A rate in ``RunSettings`` must be rounded like this."""
    return float(f"{float(value):.4g}")
