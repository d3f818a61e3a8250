"""The stored formats and their migrations. This package does not import torch."""

from sfda_lightning.records.run_files import (
    RECORD_SUFFIX,
    add_test_metrics_to_record,
    read_run_record,
    read_runs,
    write_run_record,
)
from sfda_lightning.records.runs import (
    Point,
    Record,
    Run,
    compute_unconfirmed_score_drop,
    get_class_name,
    get_frozen_score,
    has_valid_score,
    split_record_by_score_definition,
)
from sfda_lightning.records.versions import RECORD_VERSION, check_format_version

__all__ = [
    "RECORD_SUFFIX",
    "RECORD_VERSION",
    "Point",
    "Record",
    "Run",
    "add_test_metrics_to_record",
    "check_format_version",
    "compute_unconfirmed_score_drop",
    "get_class_name",
    "get_frozen_score",
    "has_valid_score",
    "read_run_record",
    "read_runs",
    "split_record_by_score_definition",
    "write_run_record",
]
