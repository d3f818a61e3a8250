"""Compare triage's rankings in half precision and in float32.

Run with ``python -m benchmarks.precision TARGET ...``, where each TARGET has a train/ split.
A CPU without half-precision instructions emulates them, which shows rounding but not speed.
"""

import argparse
from itertools import combinations
from pathlib import Path

from benchmarks.common import print_hardware, print_header, print_row
from benchmarks.ground_truth import LIGHT_BACKBONES
from sfda_lightning import triage


def compare_rankings(full_ranking, half_ranking):
    """Return the table cells that compare a float32 ranking with a half-precision one."""
    half_rows = {row.model: row for row in half_ranking}
    score_change, accuracy_change = (
        max(abs(getattr(row, name) - getattr(half_rows[row.model], name)) for row in full_ranking)
        for name in ("score", "expected_accuracy")
    )
    pairs = list(combinations(full_ranking, 2))
    swapped_gaps = [
        first.expected_accuracy - second.expected_accuracy
        for first, second in pairs
        if half_rows[first.model].expected_accuracy < half_rows[second.model].expected_accuracy
    ]
    return (
        f"{score_change:.4f}",
        f"{100 * accuracy_change:.2f}",
        "yes" if full_ranking[0].model == half_ranking[0].model else "no",
        f"{len(swapped_gaps)} of {len(pairs)}",
        f"{100 * max(swapped_gaps):.2f}" if swapped_gaps else "",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", default=LIGHT_BACKBONES[:6])
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--precisions", nargs="+", default=["bf16-mixed", "16-mixed"])
    arguments = parser.parse_args()
    print_hardware()
    print_header(
        "Target",
        "precision",
        "largest change in score",
        "in expected accuracy, points",
        "same winner",
        "pairs swapped",
        "their widest gap, points",
    )
    for target in arguments.targets:
        settings = {"image_size": arguments.image_size, "audition": False, "progress": False}
        full_ranking = triage(target, arguments.models, precision="32-true", **settings)
        for precision in arguments.precisions:
            half_ranking = triage(target, arguments.models, precision=precision, **settings)
            print_row(target.name, precision, *compare_rankings(full_ranking, half_ranking))


if __name__ == "__main__":
    main()
