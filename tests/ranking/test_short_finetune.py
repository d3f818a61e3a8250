import copy
import signal
from pathlib import Path

import pytest
import torch
import yaml
from timm.models import VisionTransformer
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import TensorDataset

from sfda_lightning import Backbone, triage
from sfda_lightning.data import read_data
from sfda_lightning.ranking.selection.short_finetune import ShortFineTune
from tests.helpers import run_in_processes


class Unlearnable(nn.Module):
    """A linear map of the weak columns, so training cannot make the features more informative."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, inputs):
        return self.mix(inputs[:, :4])


class Learnable(Unlearnable):
    """Adds a zero-initialized layer on the strong columns, which training can use."""

    def __init__(self):
        super().__init__()
        self.shortcut = nn.Linear(4, 4)
        nn.init.zeros_(self.shortcut.weight)

    def forward(self, inputs):
        return super().forward(inputs) + self.shortcut(inputs[:, 4:])


def make_weak_and_strong_columns(sample_count):
    target = torch.arange(sample_count) % 4
    centers = torch.cat([torch.eye(4), 3 * torch.eye(4)], 1)
    return TensorDataset(torch.randn(sample_count, 8) + centers[target], target)


@pytest.fixture
def training_batch_sizes():
    sizes = []

    def record_batch_size(module, args, output):
        if isinstance(module, Backbone) and module.training and output.requires_grad:
            sizes.append(len(output))

    with register_module_forward_hook(record_batch_size):
        yield sizes


def test_adapting_model_wins_and_originals_unchanged(training_batch_sizes):
    data = make_weak_and_strong_columns(1200)
    models = {"a": Unlearnable(), "b": Learnable()}
    models["b"].requires_grad_(False)
    weights = copy.deepcopy(models["b"].state_dict())
    rng_state = torch.get_rng_state()
    frozen = triage(data, models, audition=False)
    assert ([row.audition for row in frozen], training_batch_sizes) == ([None, None], [])
    assert abs(frozen[0].expected_accuracy - frozen[1].expected_accuracy) < 0.03

    ranking = triage(data, models)
    assert [(row.model, row.rank) for row in ranking] == [("b", 1), ("a", 2)]
    assert ranking[0].audition > ranking[0].accuracy + 0.1
    assert ranking[1].audition == pytest.approx(ranking[1].accuracy, abs=0.05)
    assert ranking.audition_cost < 1 / 4
    torch.testing.assert_close(models["b"].state_dict(), weights, atol=0, rtol=0)
    assert not any(parameter.requires_grad for parameter in models["b"].parameters())
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not list(Path().glob("*.yaml"))


def test_determinism_and_resume_from_cache(training_batch_sizes):
    data = make_weak_and_strong_columns(1200)
    models = {
        "a": Backbone(Unlearnable(), cache_key="a"),
        "b": Backbone(Learnable(), cache_key="b"),
    }
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    def raise_interrupt(module, args, output):
        if len(training_batch_sizes) > 45:
            raise KeyboardInterrupt

    with register_module_forward_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        triage(data, models)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    training_batch_sizes.clear()
    resumed = triage(data, models)
    assert len(training_batch_sizes) == 37  # one model's steps: 600 samples in batches of 16
    assert (triage(data, models).ranking, len(training_batch_sizes)) == (resumed.ranking, 37)
    with torch.inference_mode():
        fresh = triage(data, models, cache=False)
    assert [row.audition for row in fresh] == [row.audition for row in resumed]


def test_small_dataset_trains_only_on_request(training_batch_sizes):
    data = make_weak_and_strong_columns(300)
    models = {"a": Unlearnable(), "b": Learnable()}
    assert (triage(data, models).audition_cost, training_batch_sizes) == (None, [])
    assert triage(data, models, audition=True).best.audition > 0


def test_shuffled_labels_no_gain():
    inputs, labels = make_weak_and_strong_columns(1200).tensors
    data = TensorDataset(inputs, labels[torch.randperm(1200)])
    models = [nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256)) for _ in range(2)]
    ranking = triage(data, models)
    assert all(row.audition < 0.31 and row.expected_accuracy < 0.31 for row in ranking)
    assert not ranking.decisive


def test_race_successive_halving(training_batch_sizes):
    models = {f"plain {index}": Unlearnable() for index in range(3)} | {"adapts": Learnable()}
    ranking = triage(make_weak_and_strong_columns(1200), models, race=True)
    assert (ranking.best.model, len(training_batch_sizes)) == ("adapts", 4 * 9 + 2 * 37)


def test_split_keeps_groups_disjoint():
    items = [
        {"image": torch.zeros(2), "label": index % 2, "group": index % 40} for index in range(200)
    ]
    dataset = read_data(items).train
    finetune = ShortFineTune(dataset, seed=0)
    training = finetune.select_training_batch_rows(finetune.full_step_count).flatten()
    held_out = finetune.training_and_held_out_rows[1]
    assert not torch.isin(dataset.groups[training], dataset.groups[held_out]).any()
    assert len(held_out) == 100


def test_default_training_failure_keeps_frozen_result():
    class Detached(Unlearnable):
        def forward(self, inputs):
            return super().forward(inputs).detach()

    ranking = triage(make_weak_and_strong_columns(1200), {"a": Detached(), "b": Unlearnable()})
    assert {row.model: row.audition is None for row in ranking} == {"a": True, "b": False}
    assert "a is judged by its frozen features alone" in str(ranking)


def test_requested_training_failure_listed(image_directory, tiny_models):
    def raise_out_of_memory(module, args, output):
        is_vit = isinstance(module, Backbone) and isinstance(module.module, VisionTransformer)
        if is_vit and output.requires_grad:
            raise torch.OutOfMemoryError("out of memory")

    models = {"resnet": tiny_models[0], "vit": tiny_models[1]}
    with register_module_forward_hook(raise_out_of_memory):
        ranking = triage(image_directory, models, image_size=32, audition=True)
    assert [(failure.model, failure.error) for failure in ranking.failed] == [
        ("vit", "in its audition: OutOfMemoryError: out of memory")
    ]
    assert yaml.safe_load(Path(ranking.config).read_text())["model"]["backbone"] == tiny_models[0]


def test_edited_config_not_overwritten(image_directory, tiny_models):
    def run_triage(**options):
        return triage(image_directory, tiny_models, config="winner.yaml", **options)

    run_triage(image_size=32)
    ranking = run_triage(image_size=48)
    file = Path("winner.yaml")
    assert ranking.command == "sfda fit --config winner.yaml"
    assert "image_size: 48" in file.read_text()
    edited = file.read_text().replace("image_size: 48", "image_size: 64")
    file.write_text(edited)
    with pytest.raises(FileExistsError, match="edited"):
        run_triage(image_size=32)
    assert file.read_text() == edited


def triage_with_sigterm(rank, config):
    class Terminating(Learnable):
        def forward(self, inputs):
            if self.training:
                signal.raise_signal(signal.SIGTERM)
            return super().forward(inputs)

    triage(make_weak_and_strong_columns(200), Terminating(), audition=True, config=config)


def test_sigterm_during_training_terminates_triage():
    with pytest.raises(torch.multiprocessing.ProcessExitedException) as exit_info:
        run_in_processes(triage_with_sigterm, Path("winner.yaml").resolve(), process_count=1)
    assert exit_info.value.exit_code == -signal.SIGTERM
