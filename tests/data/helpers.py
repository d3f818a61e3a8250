import csv
from pathlib import Path

from sfda_lightning.data import read_data


def touch_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def read_columns(columns, delimiter=",", **options):
    """Read a table of these columns, each a list or a comma-separated string of cells."""
    columns = {
        name: cells.split(",") if isinstance(cells, str) else cells
        for name, cells in columns.items()
    }
    row_count = len(next(iter(columns.values())))
    paths = [f"i{row}.png" for row in range(row_count)]
    touch_files(*paths)
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        rows = zip(paths, *columns.values(), strict=True)
        csv.writer(file, delimiter=delimiter).writerows([["path", *columns], *rows])
    return read_data("t.csv", **options)


def list_samples(dataset):
    return [
        (path.as_posix(), dataset.classes[label])
        for path, label in zip(dataset.paths, dataset.targets, strict=True)
    ]


def get_split_labels(splits):
    """Return each split's labels, joined by spaces."""
    return {
        name: " ".join(dataset.classes[label] for label in dataset.targets)
        for name, dataset in splits.datasets_by_split_name.items()
    }
