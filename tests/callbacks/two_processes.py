"""Run by test_distributed.py, in each of two processes."""

import os

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import TensorDataset

from sfda_lightning import ReachabilityCallback, SFDACallback, SFDAMetric
from sfda_lightning.records import read_runs
from tests.callbacks.helpers import (
    TRAIN,
    VAL,
    DivergenceCallback,
    Net,
    StreamDataset,
    assert_same_weights,
    compute_expected_score,
    fit_module,
    make_train_loader,
    make_val_loader,
    read_logged_rows,
)
from tests.callbacks.test_training_rows import DictNet, compute_score_with_training_rows

DDP = {"strategy": "ddp", "devices": 2}


def broadcast_buffers(module):
    for buffer in module.buffers():
        torch.distributed.broadcast(buffer, 0)
    return module


class GatheringNet(Net):
    def validation_step(self, batch):
        assert self.all_gather(batch[1]).shape == (2, len(batch[1]))
        self.compute_loss(batch)


class OutOfMemoryMetric(SFDAMetric):
    """Fails on process `rank`, in the `failure_count` calls after the frozen point's."""

    def __init__(self, rank, failure_count):
        super().__init__()
        self.failing_rank = rank
        self.failing_calls = range(2, 2 + failure_count)
        self.call_count = 0

    def update(self, *rows):
        self.call_count += 1
        if (
            torch.distributed.get_rank() == self.failing_rank
            and self.call_count in self.failing_calls
        ):
            raise torch.OutOfMemoryError("allocation failed")
        super().update(*rows)


class FailingGradientNet(Net):
    def validation_step(self, batch):
        if self.global_rank == 1 and self.global_step and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("allocation failed")
        self.compute_loss(batch)


def check_failures_on_one_process():
    for rank in (0, 1):
        fails_once = SFDACallback()
        fails_once.metric = OutOfMemoryMetric(rank, 1)
        fails_twice = SFDACallback()
        fails_twice.metric = OutOfMemoryMetric(rank, 2)
        early_stopping = EarlyStopping("sfda/2/score", mode="max", patience=1)
        with pytest.warns(
            UserWarning, match="could not score step 5.*OutOfMemoryError: allocation failed"
        ):
            fit_module([fails_once, fails_twice, early_stopping], **DDP)
        assert [point["step"] for point in fails_once.history] == [0, 5, 10]
        expected_scores = [point["score"] for point in fails_once.history[::2]]
        assert [point["score"] for point in fails_twice.history] == expected_scores
    reachability = ReachabilityCallback()
    with pytest.warns(UserWarning, match="OutOfMemoryError: allocation failed"):
        fit_module([reachability], FailingGradientNet(), **DDP)
    assert ["fisher_trace" in point for point in reachability.history] == [True, False, False]


def check_shared_rows():
    logger = CSVLogger("logs", version=0)
    callbacks = [ReachabilityCallback(), SFDACallback(), EarlyStopping("reachability/loss")]
    fit_module(callbacks, logger=logger, val_check_interval=3, max_epochs=1, **DDP)
    if torch.distributed.get_rank() == 0:
        keys = "sfda/score", "reachability/loss", "val_loss"
        rows = [[bool(row[key]) for key in keys] for row in read_logged_rows(logger)]
        assert rows == [[1, 1, 0], [1, 1, 1], [1, 1, 0]]


def check_training_rows():
    val = make_val_loader(TensorDataset(*VAL[:41]))
    single = SFDACallback(training_samples=51)
    fit_module([single], val=val, max_epochs=1)
    sampled, complete = SFDACallback(training_samples=51), SFDACallback()
    trainer, module = fit_module([sampled, complete], val=val, **DDP)
    assert sampled.state_dict()["training_rows"] == single.state_dict()["training_rows"]
    assert sampled.frozen_score == pytest.approx(single.frozen_score, abs=1e-5)
    assert_same_weights(module, fit_module([], val=val, **DDP)[1])
    expected = compute_score_with_training_rows(broadcast_buffers(module), val.dataset, TRAIN)
    assert complete.history[-1]["score"] == pytest.approx(expected, abs=1e-5)
    assert complete.metric.compute().item() == complete.history[-1]["score"]

    # Each process has its own dataset. Then one process fails to load its rows.
    shard = TensorDataset(*TRAIN[trainer.global_rank * 44 : (trainer.global_rank + 1) * 44])
    for row_count in (88, 0):
        dataset = shard
        if trainer.global_rank and not row_count:
            dataset = [{"a": inputs, "b": label} for inputs, label in shard]
        callback = SFDACallback()
        train = make_train_loader(dataset, shuffle=False)
        fit_module(
            [callback], DictNet(), train=train, val=val, use_distributed_sampler=False, **DDP
        )
        assert sum(map(len, callback.metric.training_target)) == row_count
        assert len(callback.history) == 3

    # The metric itself, with each kind of row on one process only.
    metric = SFDAMetric()
    features, labels = VAL.tensors
    if trainer.global_rank == 0:
        metric.update(features[:41], labels[:41])
    else:
        metric.add_training_rows(features[41:], labels[41:])
    local_metric = SFDAMetric(sync_on_compute=False)
    local_metric.update(features[:41], labels[:41])
    local_metric.add_training_rows(features[41:], labels[41:])
    assert metric.compute_details().score.item() == pytest.approx(local_metric.compute().item())


def main():
    single_process_callbacks = [SFDACallback(max_samples=70), ReachabilityCallback()]
    fit_module(single_process_callbacks, max_epochs=1)
    rank = int(os.environ.get("LOCAL_RANK", 0))

    # `released` would show the sampler's padding, since it counts every row.
    callbacks = [
        SFDACallback(variant="released"),
        SFDACallback(max_samples=70),
        ReachabilityCallback(),
    ]
    _, module = fit_module(callbacks, **DDP)
    assert callbacks[0].frozen_score == compute_expected_score(
        Net(), variant="released", tolerance=1e-6
    )
    assert callbacks[0].history[-1]["score"] == compute_expected_score(
        module, variant="released", tolerance=1e-6
    )
    for single, distributed in zip(single_process_callbacks, callbacks[1:], strict=True):
        point = distributed.history[0]
        if "temperature" in point:  # the batch is twice as large
            point = point | {"temperature": 2 * point["temperature"]}
        assert point == pytest.approx(single.history[0], rel=1e-4, abs=1e-3)
    assert_same_weights(module, fit_module([], **DDP)[1])
    if rank == 0:
        assert "201 rows" in read_runs([callbacks[0].record_path])[0].sfda_records[0]["description"]

    def make_sharded_settings(split_index):
        shard = slice(split_index) if rank == 0 else slice(split_index, None)
        return {"val": make_val_loader(StreamDataset(TensorDataset(*VAL[shard])))}

    for settings, rows in [
        (make_sharded_settings(150), VAL),
        ({"val": make_val_loader(shuffle=True)}, VAL),
        ({"val": None}, TRAIN),
    ]:
        callback = SFDACallback()
        _, module = fit_module([callback], **DDP, **settings)
        assert callback.history[-1]["score"] == compute_expected_score(
            broadcast_buffers(module), rows
        )

    callback = SFDACallback(dataloader=list(make_val_loader()), variant="released")
    _, module = fit_module([callback], GatheringNet(), **DDP)
    assert callback.history[-1]["score"] == compute_expected_score(
        broadcast_buffers(module), variant="released"
    )

    # Without BatchNorm, as DDP's own buffer broadcast would wait for the empty rank.
    callback = SFDACallback()
    module = Net()
    module.body[1] = torch.nn.Identity()
    fit_module([callback], module, **DDP, **make_sharded_settings(201))
    assert callback.history[-1]["score"] == compute_expected_score(module)
    assert callback.metric.compute().item() == callback.history[-1]["score"]

    trainer, _ = fit_module([SFDACallback(), ReachabilityCallback(), DivergenceCallback()], **DDP)
    assert trainer.callback_metrics["sfda/score"] == 0

    check_failures_on_one_process()
    check_shared_rows()

    check_training_rows()

    # The process group still exists, but a Trainer of one process must not use it.
    callback = SFDACallback(training_samples=0)
    rows = [VAL, TRAIN][rank]
    _, module = fit_module([callback], val=make_val_loader(rows), max_epochs=1)
    assert callback.history[-1]["score"] == compute_expected_score(module, rows)
    assert callback.metric.compute().item() == callback.history[-1]["score"]
    torch.distributed.barrier()
    print(f"rank {rank} passed", flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
