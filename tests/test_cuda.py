import warnings
from functools import partial

import pytest
import torch

from sfda_lightning import ReachabilityCallback, SFDACallback, SFDAMetric, triage
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.functional import hscore, knn, logme, nleep, sfda, sfda_details
from sfda_lightning.functional.linalg.devices import (
    disable_autocast_tf32_and_grad,
    has_full_precision_float32_matmul,
)
from tests.callbacks.helpers import Net, assert_same_weights, compute_expected_score, fit_module
from tests.helpers import make_blobs
from tests.ranking.test_short_finetune import Learnable, Unlearnable, make_weak_and_strong_columns

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]
VARIANTS = [partial(sfda, variant=variant) for variant in ("heldout", "released", "paper")]


@pytest.mark.parametrize("measure", [*VARIANTS, logme, hscore, knn, nleep])
@pytest.mark.parametrize("feature_count", [64, 1500])
@pytest.mark.parametrize("precision", ["highest", "high"], ids=["TF32 off", "TF32 on"])
def test_measure_matches_cpu(measure, feature_count, precision):
    features, targets = make_blobs([300] * 4, feature_count, separation=3, dtype=torch.float32)
    expected = measure(features.double(), targets).item()
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast("cuda"):
            score = measure(features.cuda(), targets.cuda())
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert score.is_cuda
    assert score.item() == pytest.approx(expected, abs=1e-4)


def test_exact_arithmetic_disables_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with disable_autocast_tf32_and_grad(torch.device("cuda")) as device:
            assert has_full_precision_float32_matmul(device)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_scoring_peak_memory():
    features = torch.randn(10_000, 2048, device="cuda")
    targets = torch.arange(10_000, device="cuda") % 100
    sfda(features, targets)  # cuBLAS allocates its workspace once
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    sfda(features, targets)
    assert torch.cuda.max_memory_allocated() - baseline_bytes < 2 * features.nbytes


@pytest.mark.parametrize("measure", VARIANTS)
def test_synchronization_count_with_many_classes(measure):
    features, targets = make_blobs([20] * 500, 256, separation=5, dtype=torch.float32)
    features, targets = features.cuda(), targets.cuda()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as sync_warnings:
            warnings.simplefilter("always")
            measure(features, targets)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < len(sync_warnings) <= 60


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel"])
def test_details_match_cpu(task):
    features, labels = make_blobs([50] * 3, 16, separation=3)
    targets_by_task = {
        "classification": labels,
        "regression": features[:, 0] + labels,
        "multilabel": torch.eye(3)[labels],
    }
    targets = targets_by_task[task]
    actual = sfda_details(features.cuda(), targets.cuda(), task=task)
    expected = sfda_details(features, targets, task=task)
    torch.testing.assert_close(vars(actual), vars(expected), check_device=False)


def test_metric_with_groups():
    features, targets = make_blobs([50] * 3, 16, separation=3)
    metric = SFDAMetric().cuda()
    groups = torch.arange(150) // 4
    metric.update(features.cuda(), targets.cuda(), groups.cuda())
    assert metric.compute().item() == pytest.approx(sfda(features, targets, groups=groups).item())


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_callbacks_under_mixed_precision(precision):
    sfda_callback = SFDACallback()
    reachability = ReachabilityCallback()
    _, module = fit_module([sfda_callback, reachability], accelerator="cuda", precision=precision)
    assert sfda_callback.frozen_score == compute_expected_score(Net(), tolerance=0.01)
    assert sfda_callback.history[-1]["score"] == compute_expected_score(module, tolerance=0.01)
    assert reachability.history[-1]["fisher_trace"] > 0
    assert_same_weights(module, fit_module([], accelerator="cuda", precision=precision)[1])


@pytest.mark.parametrize("precision", ["auto", "32-true"])
def test_triage_matches_cpu(image_directory, tiny_models, precision):
    cpu = triage(image_directory, tiny_models[0], accelerator="cpu", precision="32-true").best
    cuda = triage(image_directory, tiny_models[0], accelerator="cuda", precision=precision).best
    assert cuda.score == pytest.approx(cpu.score, abs=0.01)
    assert cuda.expected_accuracy == pytest.approx(cpu.expected_accuracy, abs=0.04)


def test_short_finetune_matches_cpu():
    data = make_weak_and_strong_columns(1200)
    models = {"a": Unlearnable(), "b": Learnable()}
    cpu, cuda = (triage(data, models, accelerator=name).best for name in ("cpu", "cuda"))
    assert (cuda.model, cuda.audition) == ("b", pytest.approx(cpu.audition, abs=0.02))
    assert not next(models["b"].parameters()).is_cuda


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_fine_tuning_accuracy_and_pinned_memory(image_directory, tiny_models, precision):
    data = ImageDataModule(image_directory, val_fraction=0.5)
    trainer = create_quiet_trainer(max_epochs=3, accelerator="cuda", precision=precision)
    trainer.fit(FineTuner(tiny_models[1], 3, 32), data)
    assert trainer.train_dataloader.pin_memory
    assert trainer.callback_metrics["val/accuracy"] > 0.6
