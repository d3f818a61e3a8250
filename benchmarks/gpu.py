"""Measure SFDA's time and peak memory on a CUDA device. Run with ``make gpu``."""

from functools import partial

import torch

from benchmarks.common import (
    SHAPES,
    format_shape,
    make_features,
    measure_best_time,
    print_header,
    print_row,
)
from sfda_lightning.functional import sfda


def main():
    if not torch.cuda.is_available():
        print("There is no CUDA device, so nothing was measured.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print_header(
        "N × D, C", "released", "heldout", "heldout in float64", "peak beyond the features"
    )
    for shape in [(50000, 2048, 100), *SHAPES]:
        features, labels = (tensor.cuda() for tensor in make_features(*shape))
        sfda(features, labels)  # loads the kernels
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        sfda(features, labels)
        peak_bytes = torch.cuda.max_memory_allocated() - initial_bytes
        cases = [(features, "released"), (features, "heldout"), (features.double(), "heldout")]
        cells = []
        for inputs, variant in cases:
            seconds, _ = measure_best_time(partial(sfda, inputs, labels, variant=variant))
            cells.append(f"{1e3 * seconds:.1f} ms")
        print_row(format_shape(shape), *cells, f"{peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
