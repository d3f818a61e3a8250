"""Measure time and memory on up to a million float16 rows of width 768, with 1,000 classes.

Run with ``python -m benchmarks.scale``, on Linux.
"""

import re
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import measure_best_time, print_hardware, print_header, print_row
from sfda_lightning.functional import sfda

ROW_COUNTS = (100_000, 1_000_000)


def read_memory_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main():
    torch.manual_seed(0)
    labels = torch.arange(max(ROW_COUNTS)) % 1000
    centers = 0.12 * torch.randn(1000, 768)
    features = torch.empty(len(labels), 768, dtype=torch.float16)
    for block, block_labels in zip(features.split(4096), labels.split(4096), strict=True):
        block.copy_(torch.randn(block.shape) + centers[block_labels])
    initial_bytes = read_memory_bytes("VmRSS")
    print_hardware()
    print_header("Variant", "rows", "time", "per 1,000 rows", "peak beyond the features", "score")
    for variant in ("released", "heldout"):
        for row_count in ROW_COUNTS:
            Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident size
            compute_score = partial(sfda, features[:row_count], labels[:row_count], variant=variant)
            seconds, score = measure_best_time(compute_score, max_calls=1)
            peak = f"{(read_memory_bytes('VmHWM') - initial_bytes) / 1e9:.2f} GB"
            times = f"{seconds:.1f} s", f"{1e6 * seconds / row_count:.0f} ms"
            print_row(variant, f"{row_count:,}", *times, peak, f"{score:.3f}")


if __name__ == "__main__":
    main()
