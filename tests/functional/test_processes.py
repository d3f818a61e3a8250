"""Distributed float32 scoring: if one process retries in float64, all of them must."""

from datetime import timedelta

import pytest
import torch

from sfda_lightning.functional import sfda, sfda_details
from sfda_lightning.functional.inputs.labeled_features import build_labeled_features
from sfda_lightning.functional.linalg import precision
from sfda_lightning.runtime.collectives import Collectives
from tests.helpers import make_blobs, run_in_processes

# For each distributed precision check, a threshold that always fails it.
FAILING_THRESHOLDS = {
    "MAX_MEAN_TO_VARIANCE": 0,
    "MAX_AMPLIFICATION": 0,
    "MAX_CANCELLATION": -1,
    "MIN_POWER_ITERATION_START": 1e9,
    "MIN_OPERATIONS": 1e99,
}


def check_rank_scores(rank, store_path):
    torch.distributed.init_process_group(
        "gloo", f"file://{store_path}", timedelta(seconds=60), rank=rank, world_size=2
    )
    world = torch.distributed.group.WORLD
    features, target = make_blobs([1000] * 3, 200, separation=2, dtype=torch.float32)
    local_rows = torch.arange(len(target)).tensor_split([1200])[rank]
    samples = build_labeled_features(features, target, local_rows, Collectives(world))[0]
    assert samples.dtype == torch.float32
    for variant in ("heldout", "released"):
        expected = pytest.approx(sfda(features.double(), target, variant=variant).item(), abs=1e-5)
        for rows in (local_rows, slice(0 if rank else None)):  # also with no samples on one process
            result = sfda_details(
                features[rows], target[rows], variant=variant, process_group=world
            )
            assert result.score.item() == expected
        for name, threshold in FAILING_THRESHOLDS.items():
            with pytest.MonkeyPatch.context() as patch:
                if rank == 1:
                    patch.setattr(precision, name, threshold)
                result = sfda_details(
                    features[local_rows], target[local_rows], variant=variant, process_group=world
                )
            assert result.score.item() == expected
    torch.distributed.destroy_process_group()


def test_distributed_dtype_agreement(tmp_path):
    run_in_processes(check_rank_scores, tmp_path / "store")
