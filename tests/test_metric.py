import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.utilities.distributed import gather_all_tensors

from sfda_lightning import SFDAMetric
from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.functional import UnscorableError, sfda, sfda_details
from sfda_lightning.functional.fisher.result import slice_per_row_result_fields
from tests.helpers import make_blobs, run_in_processes

FEATURES, TARGET = make_blobs([40, 30, 30], 8, separation=2, dtype=torch.float32)
SORTED_LOADER = DataLoader(
    TensorDataset(FEATURES, TARGET), 16
)  # the first two batches hold one class


@given(st.lists(st.integers(0, 100), max_size=8), st.sampled_from(["heldout", "released", "paper"]))
def test_batching_invariance(split_indices, variant):
    metric = SFDAMetric(variant=variant)
    split_indices = sorted(split_indices)
    for batch in zip(
        FEATURES.tensor_split(split_indices), TARGET.tensor_split(split_indices), strict=True
    ):
        assert metric(*batch).isfinite()
    assert metric.compute() == sfda(FEATURES, TARGET, variant=variant)


def test_forward_batch_score():
    metric = SFDAMetric()
    assert metric(FEATURES[:40], TARGET[:40]) == 0
    with pytest.warns(UserWarning, match="one class"):
        assert metric.compute().isnan()
    assert metric(FEATURES[40:], TARGET[40:]) == sfda(FEATURES[40:], TARGET[40:])
    with pytest.raises(ValueError, match="earlier batches had 8"):
        metric(FEATURES[:, :3], TARGET)
    assert metric.compute() == sfda(FEATURES, TARGET)
    metric.reset()
    with pytest.warns(UserWarning, match="no rows"), pytest.warns(match="called before"):
        assert metric.compute().isnan()


@pytest.mark.parametrize(
    ("options", "target", "cause"),
    [
        ({}, [0, 0, 0], "only one class"),
        ({"variant": "paper"}, [0, 0, 0], "only one class"),
        ({}, [0, 1, 2], "Too few samples"),
        ({"ignore_index": -1}, [-1, -1, -1], "no rows"),
        ({"task": "regression"}, [0.1, 0.2, 0.3], "Too few samples"),
        ({"task": "multilabel"}, [[0, 1]] * 3, "only one class"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compute_insufficient_data(options, target, cause, dtype):
    metric = SFDAMetric(**options)
    metric.update(FEATURES[:3].to(dtype), torch.tensor(target))
    with pytest.warns(UserWarning, match=f"returns NaN.*{cause}") as caught:
        score = metric.compute()
    assert score.isnan()
    assert score.dtype == dtype
    assert caught[0].filename == __file__
    with pytest.raises(UnscorableError, match=cause):
        metric.compute_details()


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel"])
@pytest.mark.parametrize("row_count", [10, 100], ids=["one class", "two classes"])
@pytest.mark.parametrize(
    ("value", "message"), [(torch.nan, "NaN or inf"), (torch.inf, "NaN or inf"), (1e200, "Rescale")]
)
def test_compute_invalid_features(task, row_count, value, message):
    features = FEATURES[:row_count].double()
    features[0, 0] = value
    metric = SFDAMetric(task=task)
    metric.update(features, TARGET[:row_count] % 2)
    for compute in (metric.compute, metric.compute_details):
        with pytest.raises(UnscorableError, match=message):
            compute()


def test_compute_invalid_target():
    metric = SFDAMetric(task="regression")
    metric.update(FEATURES, TARGET * torch.nan)
    with pytest.raises(UnscorableError, match="has NaN"):
        metric.compute()


def test_compute_one_class_with_ignored_nan():
    metric = SFDAMetric(ignore_index=-1)
    metric.update(FEATURES[:10], TARGET[:10])
    metric.update(FEATURES[:1] * torch.nan, torch.tensor([-1]))
    with pytest.warns(UserWarning, match="only one class"):
        assert metric.compute().isnan()


def test_state_persistence():
    metric = SFDAMetric()
    features = FEATURES.clone()
    groups = torch.arange(100) // 2
    metric.update(features, TARGET + 256, groups=groups)
    features.zero_()
    metric = metric.to(torch.bfloat16).set_dtype(torch.half).to("cpu")
    metric = pickle.loads(pickle.dumps(metric))
    assert metric.clone().compute() == sfda(FEATURES, TARGET, groups=groups)
    assert metric.plot()[1].get_ylabel() == "SFDAMetric"


def test_compute_details_matches_functional():
    metric = SFDAMetric(rounds=2)
    with pytest.raises(UnscorableError, match="no rows"):
        metric.compute_details()
    metric.update(FEATURES[:50], TARGET[:50])
    metric.update(FEATURES[50:], TARGET[50:])
    assert metric.compute_details().projection is None
    torch.testing.assert_close(
        vars(metric.compute_details(projection=True)),
        vars(sfda_details(FEATURES, TARGET, rounds=2, projection=True)),
    )


def test_dist_sync_fn_rejected():
    metric = SFDAMetric(dist_sync_fn=None)
    with pytest.raises(ValueError, match=r"dist_sync_fn.*process_group="):
        SFDAMetric(dist_sync_fn=gather_all_tensors)
    with pytest.raises(ValueError, match="dist_sync_fn"):
        metric.dist_sync_fn = gather_all_tensors
    with pytest.raises(ValueError, match="dist_sync_fn"):
        metric.sync(dist_sync_fn=gather_all_tensors)


def test_metric_collection_options():
    members = {"a": {}, "b": {"variant": "released"}, "c": {"ignore_index": 0}}
    metrics = {name: SFDAMetric(**options) for name, options in members.items()}
    collection = MetricCollection(metrics)
    collection.update(FEATURES[:50], TARGET[:50])
    collection(FEATURES[50:80], TARGET[50:80])
    collection(FEATURES[80:90], TARGET[80:90])
    collection.update(FEATURES[90:], TARGET[90:])
    expected = {name: sfda(FEATURES, TARGET, **options) for name, options in members.items()}
    assert collection.compute() == expected


class MetricLoggingModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.metric = SFDAMetric()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        return self.layer(batch[0]).square().mean()

    def validation_step(self, batch):
        self.metric(*batch)
        self.log("score", self.metric, on_step=True, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_self_log():
    module = MetricLoggingModule()
    for _ in range(2):
        logged = create_quiet_trainer(accelerator="cpu").validate(
            module, SORTED_LOADER, verbose=False
        )
        assert logged[0]["score_epoch"] == pytest.approx(sfda(FEATURES, TARGET).item())


@pytest.mark.parametrize(
    ("trainer_options", "expected"),
    [
        pytest.param({"num_sanity_val_steps": 2}, sfda(FEATURES, TARGET).item(), id="sanity check"),
        pytest.param({"fast_dev_run": True}, torch.nan, id="fast_dev_run"),
        pytest.param({"limit_val_batches": 1}, torch.nan, id="validation"),
    ],
)
def test_trainer_one_class_batches(trainer_options, expected):
    trainer = create_quiet_trainer(accelerator="cpu", max_epochs=1, **trainer_options)
    with pytest.warns(UserWarning, match="returns NaN.*only one class"):
        trainer.fit(MetricLoggingModule(), SORTED_LOADER, SORTED_LOADER)
    assert trainer.callback_metrics["score_epoch"].item() == pytest.approx(expected, nan_ok=True)


def check_distributed_scores(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    world = torch.distributed.group.WORLD
    for width, split_index in [(8, 63), (8, 0), (8, 103), (300, 63), (300, 0)]:
        features, target = make_blobs([40, 30, 29, 1], width, separation=3)
        features = torch.cat([features, features[:3]])  # duplicates of rows on the other rank
        target = torch.cat([target, target[:3]])
        features[70] *= 1000 if width == 8 else 1  # an outlier
        local_rows = slice(split_index) if rank == 0 else slice(split_index, None)
        for options in ({}, {"variant": "released"}, {"variant": "paper"}, {"task": "regression"}):
            metric = SFDAMetric(**options)
            if len(target[local_rows]):
                metric.update(features[local_rows], target[local_rows])
            torch.testing.assert_close(metric.compute(), sfda(features, target, **options))
            expected = slice_per_row_result_fields(
                sfda_details(features, target, **options), local_rows
            )
            torch.testing.assert_close(vars(metric.compute_details()), vars(expected))
        for groups in (None, torch.arange(103) % 11):
            local_groups = None if groups is None else groups[local_rows]
            result = sfda_details(
                features[local_rows], target[local_rows], groups=local_groups, process_group=world
            )
            expected = slice_per_row_result_fields(
                sfda_details(features, target, groups=groups), local_rows
            )
            torch.testing.assert_close(vars(result), vars(expected))

    features, target = make_blobs([100, 90, 110], 8, separation=12)  # most rows saturate
    target[0] = 1
    for split_index in (0, 5, 170):
        local_rows = slice(split_index) if rank == 0 else slice(split_index, None)
        result = sfda_details(
            features[local_rows], target[local_rows], variant="released", process_group=world
        )
        torch.testing.assert_close(result.score, sfda(features, target, variant="released"))

    metric = SFDAMetric()
    metric.update(FEATURES * (torch.nan if rank else 1), TARGET)
    with pytest.raises(UnscorableError, match="NaN"):
        metric.compute()
    metric.reset()

    metric.update(FEATURES[:10], TARGET[:10])  # one class
    with pytest.warns(UserWarning, match="only one class"):
        assert metric.compute().isnan()
    metric.update(FEATURES[:1] * (torch.nan if rank else 1), TARGET[:1])
    with pytest.raises(UnscorableError, match="NaN or inf in 1 row"):
        metric.compute()
    metric.reset()

    features, target = make_blobs([2000, 2000], 32)
    metric.update(features[rank::2], target[rank::2])
    with torch.profiler.profile(record_shapes=True) as profile:
        metric.compute()
    events = [event for event in profile.events() if "gloo" in event.name]
    message_sizes = [torch.Size(shape).numel() for event in events for shape in event.input_shapes]
    assert 32 * 32 <= max(message_sizes) < features.numel() / 8, "rows were exchanged"
    torch.distributed.destroy_process_group()


def test_distributed_score_agreement(tmp_path):
    run_in_processes(check_distributed_scores, tmp_path / "store")
