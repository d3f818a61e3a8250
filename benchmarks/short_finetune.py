"""Time an uncached default triage of each target, and store each short fine-tune's result.

Run with ``python -m benchmarks.short_finetune TARGET ...`` after ``benchmarks.ground_truth``.
``--always`` passes ``audition=True``, to measure the effect where the default would skip it.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.common import RESULTS_DIRECTORY, append_result, has_result
from benchmarks.ground_truth import find_targets, get_image_size, get_target_name, read_accuracies
from sfda_lightning import triage

SHORT_FINETUNES_PATH = RESULTS_DIRECTORY / "auditions.csv"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path, nargs="+")
    parser.add_argument("--always", action="store_true")
    arguments = parser.parse_args()
    mode = "always" if arguments.always else "default"
    accuracies = read_accuracies()
    for target in find_targets(*arguments.targets):
        key = {"target": get_target_name(target), "mode": mode}
        if has_result(SHORT_FINETUNES_PATH, key):
            continue
        start_time = time.process_time()
        with tempfile.TemporaryDirectory() as directory:
            ranking = triage(
                target,
                list(accuracies[key["target"]]),
                image_size=get_image_size(target),
                audition=arguments.always or None,
                config=Path(directory, "winner.yaml"),
                cache=False,
                progress=False,
            )
        seconds = f"{time.process_time() - start_time:.1f}"
        for row in ranking:
            adaptation = "" if row.adaptation is None else f"{row.adaptation:.4f}"
            result = {"model": row.model, "adaptation": adaptation, "cpu_seconds": seconds}
            append_result(SHORT_FINETUNES_PATH, key | result)


if __name__ == "__main__":
    main()
