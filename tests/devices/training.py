"""Callbacks, fine-tuning and triage on the simulated device. test_simulated_device.py runs this."""

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from sfda_lightning import ReachabilityCallback, SFDACallback, triage
from sfda_lightning.finetune import FineTuner, ImageDataModule
from sfda_lightning.finetune.trainer import create_quiet_trainer
from sfda_lightning.runtime.sampling import fork_seeded_rng
from tests.callbacks.helpers import Net, fit_module
from tests.devices.simulator import hardware
from tests.ranking.test_short_finetune import Learnable, Unlearnable, make_weak_and_strong_columns


class SimulatedAccelerator(CPUAccelerator):
    def setup_device(self, device):
        """Accept a device of any type."""


def make_trainer_settings(device):
    strategy = SingleDeviceStrategy(device, accelerator=SimulatedAccelerator())
    return {"accelerator": "auto", "strategy": strategy}


def get_cpu_weights(module):
    return {name: value.cpu() for name, value in module.state_dict().items()}


def make_net_without_dropout():
    """Dropout masks differ between devices."""
    module = Net()
    module.body[3].p = 0.0
    return module


def select_numeric_values(point):
    return {name: value for name, value in point.items() if isinstance(value, int | float)}


@pytest.mark.parametrize("callback_class", [SFDACallback, ReachabilityCallback])
def test_callback_history_matches_cpu(device, callback_class):
    device_callback = callback_class()
    fit_module([device_callback], make_net_without_dropout(), **make_trainer_settings(device))
    assert hardware.operations[torch.float32] > 0
    cpu_callback = callback_class()
    fit_module([cpu_callback], make_net_without_dropout())
    assert len(device_callback.history) == len(cpu_callback.history) > 1
    for point, cpu_point in zip(device_callback.history, cpu_callback.history, strict=True):
        expected = pytest.approx(select_numeric_values(cpu_point), rel=1e-3, abs=1e-4, nan_ok=True)
        assert select_numeric_values(point) == expected


def test_callbacks_preserve_device_rng(gpu):
    _, actual = fit_module([SFDACallback(), ReachabilityCallback()], **make_trainer_settings(gpu))
    _, expected = fit_module([], **make_trainer_settings(gpu))
    torch.testing.assert_close(get_cpu_weights(actual), get_cpu_weights(expected), rtol=0, atol=0)


def test_fork_seeded_rng_restores_device_state(gpu):
    expected = torch.rand(3, device=gpu).tolist()
    torch.manual_seed(0)
    with fork_seeded_rng(gpu, 7):
        first_draw = torch.rand(3, device=gpu).tolist()
    assert torch.rand(3, device=gpu).tolist() == expected
    with fork_seeded_rng(gpu, 7):
        assert torch.rand(3, device=gpu).tolist() == first_draw


def test_fine_tuning_matches_cpu(device, image_directory, tiny_models):
    def compute_fit_metrics(**settings):
        seed_everything(0, verbose=False)
        trainer = create_quiet_trainer(max_epochs=1, **settings)
        trainer.fit(
            FineTuner(tiny_models[0], 3, 32), ImageDataModule(image_directory, val_fraction=0.5)
        )
        return {name: value.item() for name, value in trainer.callback_metrics.items()}

    actual = compute_fit_metrics(**make_trainer_settings(device))
    assert hardware.operations[torch.float32] > 0
    expected = compute_fit_metrics(accelerator="cpu")
    assert actual["train/loss"] == pytest.approx(expected["train/loss"], abs=1e-3)
    # Adam amplifies the rounding error in a zero gradient to a full step, so later values drift.
    assert actual == pytest.approx(expected, abs=0.05)


def test_triage_matches_cpu(device, image_directory, tiny_models, monkeypatch):
    actual = triage(image_directory, tiny_models)  # selects the device automatically
    assert hardware.operations[torch.float32] > 0
    monkeypatch.setenv("SFDA_CACHE_DIR", "another cache")
    expected = triage(image_directory, tiny_models, accelerator="cpu", precision="32-true")
    for row, cpu_row in zip(actual, expected, strict=True):
        assert (row.model, row.accuracy) == (cpu_row.model, pytest.approx(cpu_row.accuracy))
        assert row.score == pytest.approx(cpu_row.score, abs=1e-3)


def test_short_finetune_matches_cpu(device, monkeypatch):
    data = make_weak_and_strong_columns(1000)
    models = {"a": Unlearnable(), "b": Learnable()}
    actual = triage(data, models).best
    assert hardware.operations[torch.float32] > 0
    assert next(models["b"].parameters()).is_cpu
    monkeypatch.setenv("SFDA_CACHE_DIR", "another cache")
    expected = triage(data, models, accelerator="cpu").best
    assert (actual.model, actual.audition) == ("b", pytest.approx(expected.audition, abs=0.02))


def test_fork_seeded_rng_ignores_outer_seed(gpu):
    def draw_inside_and_after(outer_seed):
        torch.manual_seed(outer_seed)
        with fork_seeded_rng(gpu, 7):
            inside = torch.empty(4, device=gpu).uniform_().tolist()
        return inside, torch.empty(4, device=gpu).uniform_().tolist()

    first_inside, first_after = draw_inside_and_after(outer_seed=1)
    second_inside, _ = draw_inside_and_after(outer_seed=2)
    assert first_inside == second_inside
    torch.manual_seed(1)
    assert first_after == torch.empty(4, device=gpu).uniform_().tolist()
