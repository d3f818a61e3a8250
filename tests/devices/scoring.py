"""The measures and the metric on the simulated device. test_simulated_device.py runs this file."""

import itertools
import threading
from functools import partial

import pytest
import torch

from sfda_lightning import SFDAMetric
from sfda_lightning.functional import (
    UnscorableError,
    hscore,
    knn,
    leep,
    logme,
    nleep,
    sfda,
    sfda_details,
)
from sfda_lightning.functional.linalg import products
from sfda_lightning.functional.linalg.devices import disable_autocast_tf32_and_grad
from tests.devices import simulator
from tests.devices.simulator import hardware
from tests.helpers import make_blobs

MEASURES = {
    "heldout": sfda,
    "released": partial(sfda, variant="released"),
    "paper": partial(sfda, variant="paper"),
    "logme": logme,
    "hscore": hscore,
    "plain hscore": partial(hscore, shrinkage=0),
    "knn": knn,
    "nleep": nleep,
    "leep": lambda features, target: leep(features.softmax(1), target),
}
MATMUL_FLAGS = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]
LARGE_DATASET = make_blobs(
    [400] * 4, 300, separation=2, dtype=torch.float32
)  # takes the float32 path


@pytest.fixture(autouse=True)
def _restore_default_flags():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cudnn, *MATMUL_FLAGS):
        backend.fp32_precision = "none"


def get_float32_fraction():
    return hardware.operations[torch.float32] / sum(hardware.operations.values())


# Controls: the simulator must detect the errors that the later tests look for.


def test_simulator_rejects_mixed_devices(device):
    cpu_tensor = torch.ones(3)
    device_tensor = torch.ones(3, device=device)
    for invalid_operation in (
        lambda: device_tensor + cpu_tensor,
        lambda: torch.cat([cpu_tensor, device_tensor]),
        lambda: cpu_tensor[device_tensor.long()],
        lambda: cpu_tensor.sum().add_(device_tensor.sum()),
        lambda: device_tensor.index_select(0, cpu_tensor.long()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            invalid_operation()
    # CUDA allows CPU indices and 0-d CPU operands.
    assert (device_tensor[cpu_tensor.long()] + cpu_tensor.sum()).tolist() == [4, 4, 4]


def test_simulator_without_float64(gpu):
    torch.ones(3, device=gpu).double()
    hardware.has_float64 = False
    with pytest.raises(TypeError, match="float64"):
        torch.ones(3, device=gpu).double()


def test_simulator_reduced_precision(gpu):
    features = torch.full((1, 1), 1.0001, device=gpu)
    assert (features @ features).item() == pytest.approx(1.0002)
    with torch.autocast(gpu.type):
        assert (features @ features).item() == 1
    torch.set_float32_matmul_precision("high")
    assert (features @ features).item() == 1


def test_simulator_memory_tracking(gpu):
    initial_bytes = simulator.get_allocated_bytes()
    (torch.ones(1000, device=gpu)[:10] + 1).cpu()
    assert hardware.peak_bytes - initial_bytes == 4040
    assert simulator.get_allocated_bytes() == initial_bytes


# Agreement with the CPU


@pytest.mark.parametrize("name", MEASURES)
@pytest.mark.parametrize("width", [12, 100], ids=["N > D", "N < D"])
def test_measures_match_cpu(device, name, width):
    features, target = make_blobs([30, 20, 25], width, separation=2, dtype=torch.float32)
    score = MEASURES[name](features.to(device), target.to(device))
    assert score.device == device
    assert score.item() == pytest.approx(
        MEASURES[name](features, target).item(), abs=1e-5, rel=1e-5
    )


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel"])
@pytest.mark.parametrize("grouped", [False, True])
def test_details_with_cpu_target(device, task, grouped):
    features, target = make_blobs([30, 20, 25, 1], 8, separation=2, dtype=torch.float32)
    if task == "regression":
        target = target + features[:, 0].double()
    elif task == "multilabel":
        target = target[:, None] % 2
    features[1], target[1] = features[0], target[0]  # a duplicate
    features[40] *= 1000  # an outlier
    target[5] = -1  # an ignored row
    options = {"task": task, "ignore_index": -1, "projection": task == "classification"}
    options["groups"] = torch.arange(len(target)) % 17 if grouped else None
    actual = vars(sfda_details(features.to(device), target, **options))
    expected = vars(sfda_details(features, target, **options))
    assert {value.device for value in actual.values() if value is not None} == {device}
    actual = {name: value if value is None else value.cpu() for name, value in actual.items()}
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_nan_features_rejected(device):
    features, target = make_blobs([10, 10], 4, dtype=torch.float32)
    features[3, 1] = torch.nan
    with pytest.raises(UnscorableError, match="NaN or inf in 1 row"):
        sfda(features.to(device), target)


@pytest.mark.parametrize("compute_on_cpu", [False, True])
def test_metric_matches_cpu(device, compute_on_cpu):
    features, target = make_blobs([40] * 3, 8, separation=2, dtype=torch.float16)
    groups = torch.arange(120) // 4
    metric = SFDAMetric(compute_on_cpu=compute_on_cpu).to(device)
    one_class_score = metric(*(tensor[:30].to(device) for tensor in (features, target, groups)))
    assert (one_class_score.item(), one_class_score.is_cpu) == (0, compute_on_cpu)
    with pytest.warns(UserWarning, match="only one class"):
        assert metric.compute().isnan()
    metric.update(*(tensor[30:].to(device) for tensor in (features, target, groups)))
    expected = sfda_details(features, target, groups=groups)
    assert metric.compute().item() == pytest.approx(expected.score.item())
    assert metric.compute_details().predictions.tolist() == expected.predictions.tolist()
    assert metric.cpu().compute().item() == pytest.approx(expected.score.item())


# Precision and memory


@pytest.mark.parametrize("name", ["heldout", "released", "logme", "hscore", "knn"])
def test_products_use_exact_float32(gpu, monkeypatch, name):
    monkeypatch.setattr(products, "cpu_has_bfloat16", lambda: True)  # enables a CPU-only kernel
    features, target = LARGE_DATASET
    expected = MEASURES[name](features.double(), target).item()
    torch.set_float32_matmul_precision("medium")
    with torch.autocast(gpu.type):
        assert MEASURES[name](features.to(gpu), target).item() == pytest.approx(expected, rel=5e-6)
    assert get_float32_fraction() > 0.95


def test_groups_use_float32(gpu):
    features, target = LARGE_DATASET
    groups = torch.arange(1600) // 4
    expected = sfda(features.double(), target, groups=groups).item()
    assert sfda(features.to(gpu), target, groups=groups).item() == pytest.approx(expected, abs=1e-5)
    assert get_float32_fraction() > 0.9


def test_ill_conditioned_float64_retry(device):
    features, target = LARGE_DATASET
    features = features * torch.logspace(0, -5, 300) @ torch.linalg.qr(torch.randn(300, 300)).Q
    expected = sfda(features.double(), target, shrinkage=0).item()
    assert sfda(features.to(device), target, shrinkage=0).item() == pytest.approx(
        expected, abs=1e-6
    )
    if hardware.has_float64:
        assert 0.1 < get_float32_fraction() < 0.9


def test_forced_tf32_uses_float64(gpu):
    hardware.always_tf32 = True
    features, target = LARGE_DATASET
    assert sfda(features.to(gpu), target).item() == pytest.approx(
        sfda(features.double(), target).item(), abs=1e-6
    )
    assert get_float32_fraction() < 0.05


def set_flags(legacy, generic, cuda, matmul):
    torch.set_float32_matmul_precision(legacy)
    torch.backends.fp32_precision = generic
    torch.backends.cudnn.fp32_precision = cuda
    if matmul is not None:
        torch.backends.cuda.matmul.fp32_precision = matmul


def observe_flags():
    """Return the visible flag values, including inheritance from parent flags. Modifies them."""
    observed = []
    for parent in (None, "ieee", "tf32"):
        if parent is not None:
            torch.backends.fp32_precision = torch.backends.cudnn.fp32_precision = parent
        observed += [backend.fp32_precision for backend in (torch.backends.cudnn, *MATMUL_FLAGS)]
        for read in (torch.get_float32_matmul_precision, lambda: MATMUL_FLAGS[0].allow_tf32):
            try:
                observed.append(read())
            except RuntimeError:  # the old and the new API disagree
                observed.append(None)
    return observed


def test_tf32_flags_disabled_and_restored(gpu):
    values = ["none", "ieee", "tf32"]
    features = torch.full((1, 1), 1.0001, device=gpu)
    for flags in itertools.product(["highest", "high", "medium"], values, values, [None, *values]):
        set_flags(*flags)
        expected = observe_flags()
        set_flags(*flags)
        with disable_autocast_tf32_and_grad(gpu):
            assert (features @ features).item() > 1, flags
            assert not torch.backends.cuda.matmul.allow_tf32, flags
        assert observe_flags() == expected, flags


def test_tf32_flags_restored_after_error(gpu):
    torch.set_float32_matmul_precision("high")
    with pytest.raises(UnscorableError):
        sfda(torch.ones(4, 2, device=gpu), torch.zeros(4))
    assert torch.get_float32_matmul_precision() == "high"


def test_tf32_guard_concurrent_threads(gpu):
    entered, exit_allowed = threading.Event(), threading.Event()

    def hold_context():
        with disable_autocast_tf32_and_grad(gpu):
            entered.set()
            exit_allowed.wait()

    torch.set_float32_matmul_precision("high")
    thread = threading.Thread(target=hold_context, daemon=True)
    thread.start()
    entered.wait()
    with disable_autocast_tf32_and_grad(gpu):
        exit_allowed.set()
        thread.join()
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == "high"


def test_scoring_peak_memory(gpu):
    features = torch.randn(200_000, 128).to(gpu)
    target = torch.arange(200_000) % 10
    initial_bytes = simulator.get_allocated_bytes()
    sfda_details(features, target)
    assert hardware.peak_bytes - initial_bytes < features.nbytes
