import itertools
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.stats import norm
from torch import nn
from torch.utils.data import TensorDataset

from sfda_lightning import triage
from sfda_lightning.backbones.stages import select_intermediate_blocks
from sfda_lightning.data import Splits, read_data
from sfda_lightning.modalities.image.modality import ImageModality
from sfda_lightning.probing.probes import ProbeAccuracy
from sfda_lightning.probing.sample_labels import SampleLabels
from sfda_lightning.ranking.selection.expected_accuracy import (
    ModelCovariates,
    estimate_finetuned_accuracies,
    load_accuracy_prior,
)
from tests.helpers import write_class_directories
from tests.ranking.helpers import ColumnSlice, make_signal_and_noise

IMAGE_PRIOR = load_accuracy_prior(ImageModality.prior_path)
NEUTRAL_PRIOR = replace(IMAGE_PRIOR, gain=0, model_effect_per_log_parameters=0, models={})


def predict_from_probes(accuracies, prior, baseline=0.2, sample_ratio=1, names=None):
    models = [
        ModelCovariates(ProbeAccuracy(accuracy, 300), 5_000_000, name)
        for accuracy, name in zip(accuracies, names or [None] * len(accuracies), strict=True)
    ]
    return estimate_finetuned_accuracies(models, baseline, sample_ratio, prior)


def make_two_gaussians(sample_count, distance, minority_fraction=0.5):
    target = (torch.arange(sample_count) < minority_fraction * sample_count).long()
    inputs = torch.randn(sample_count, 4)
    inputs[:, 0] += distance * target
    return TensorDataset(inputs, target)


def test_gain_shifts_log_odds():
    # With baseline 0.2, accuracy 0.6 has odds 1 and accuracy 0.8 has odds 3; log 3 = 1.0986123.
    assert predict_from_probes([0.6], replace(NEUTRAL_PRIOR, gain=1.0986123))[
        0
    ].value == pytest.approx(0.8)
    more_samples = predict_from_probes(
        [0.6], replace(NEUTRAL_PRIOR, gain_per_log_samples=0.5), sample_ratio=9
    )[0]
    assert more_samples.value == pytest.approx(0.8)
    assert more_samples.low < predict_from_probes([0.8], NEUTRAL_PRIOR)[0].low


def test_model_effect_reorders_only_near_ties():
    prior = replace(NEUTRAL_PRIOR, models={"strong": {"model_effect": 0.3}})
    for accuracies, winner in [([0.70, 0.71], 0), ([0.62, 0.71], 1), ([0.4, 0.71], 1)]:
        intervals = predict_from_probes(accuracies, prior, names=["strong", "unknown"])
        values = [interval.value for interval in intervals]
        assert values.index(max(values)) == winner
    assert values == pytest.approx([0.4, 0.71])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=6), st.floats(0.01, 0.99), st.floats(1, 1e3))
def test_expected_accuracy_bounded_and_monotonic(accuracies, baseline, sample_ratio):
    intervals = predict_from_probes(sorted(accuracies), IMAGE_PRIOR, baseline, sample_ratio)
    assert all(0 <= interval.low <= interval.value <= interval.high <= 1 for interval in intervals)
    pairs = itertools.pairwise(intervals)
    assert all(lower.value <= higher.value + 1e-9 for lower, higher in pairs)
    assert predict_from_probes([baseline], IMAGE_PRIOR, baseline)[0].value == pytest.approx(
        baseline
    )


def test_interval_covers_bayes_accuracy_without_parameters():
    rows = [
        triage(make_two_gaussians(400, 2), nn.Identity(), progress=False).best for _ in range(40)
    ]
    covered = [row.expected_low < norm.cdf(1) < row.expected_high for row in rows]
    assert sum(covered) / 40 >= 0.78
    assert max(row.expected_high - row.expected_low for row in rows) < 0.07


def test_effective_count_with_grouped_duplicates():
    groups = torch.arange(100).repeat(5)
    target = torch.ones(500, dtype=torch.int64)
    predictions = (groups < 70).long()
    accuracy = ProbeAccuracy.from_predictions(predictions, SampleLabels(target, target, groups))
    assert (accuracy.value, accuracy.effective_count) == pytest.approx((0.7, 100))


def test_multi_stage_probe_uses_early_layers():
    model = nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 1))
    data = make_signal_and_noise(600, separation=4)
    row = triage(data, model).best
    identity_row = triage(data, nn.Identity()).best
    assert row.multi_stage_accuracy == pytest.approx(identity_row.accuracy, abs=0.04)
    assert row.expected_accuracy > row.accuracy + 0.2


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("resnet18", ["layer1", "layer2", "layer3"]),
        ("vit_tiny_patch16_224", ["blocks.2", "blocks.5", "blocks.8"]),
    ],
)
def test_stage_layers_at_depth_quartiles(name, layers):
    model = timm.create_model(name)
    assert select_intermediate_blocks(model) == [model.get_submodule(layer) for layer in layers]


def test_sequence_first_stage_skipped():
    class SequenceFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))

        def forward(self, inputs):
            return self.layers(inputs.view(-1, 3, 8).transpose(0, 1))[0]

    best = triage(make_signal_and_noise(300, separation=4), SequenceFirst()).best
    assert best.multi_stage_accuracy > 0.7


def test_advice_names_models_and_command(image_directory, tiny_models):
    class SlowColumns(ColumnSlice):
        def forward(self, inputs):
            torch.ones(300, 300).matrix_power(9)
            return super().forward(inputs)

    models = {"a slow": SlowColumns(0, 8), "fast": ColumnSlice(0, 8), "noise": ColumnSlice(8, 16)}
    ranking = triage(make_signal_and_noise(300), models)
    assert f"Fine-tune a slow: expect {ranking.best.expected_accuracy:.0%}" in ranking.advice
    assert "fast is within a point" in ranking.advice
    assert ("A linear probe is enough" in ranking.advice, ranking.command) == (True, None)

    shutil.copytree(image_directory, "my data; ls")
    ranking = triage("my data; ls", {"alias": tiny_models[1]}, image_size=32)
    arguments = ["sfda", "fit", "my data; ls", "--model", tiny_models[1], "--image-size", "32"]
    assert shlex.split(ranking.advice.partition("Next: ")[2])[:-1] == [*arguments, "--expected"]
    assert "linear probe" not in ranking.advice


def test_advice_reports_trivial_baseline():
    models = {"signal": ColumnSlice(0, 2), "noise": ColumnSlice(2, 4)}
    for distance, advice in [(0, "check the labels"), (1.2, "start with signal")]:
        ranking = triage(make_two_gaussians(1000, distance, minority_fraction=0.05), models)
        assert (ranking.baseline, ranking.decisive) == (0.95, False)
        assert "most frequent class (95%)" in ranking.advice
        assert advice in ranking.advice


def test_distribution_shift_names_robust_model():
    def make_split(shortcut):
        target = torch.arange(600) % 2
        inputs = torch.randn(600, 2) + torch.tensor([3.0, shortcut]) * (target[:, None] - 0.5)
        return read_data(TensorDataset(inputs, target)).train

    models = {"robust": ColumnSlice(0, 1), "shortcut": ColumnSlice(1, 2)}
    unshifted = triage(Splits(make_split(shortcut=4), make_split(shortcut=4)), models)
    shifted = triage(Splits(make_split(shortcut=4), make_split(shortcut=0)), models)
    assert (unshifted.distribution_shift, shifted.distribution_shift) == (False, True)
    assert "robust suffers least" in shifted.advice
    accuracies = {row.model: row.validation_accuracy for row in shifted}
    assert accuracies == pytest.approx({"robust": norm.cdf(1.5), "shortcut": 0.5}, abs=0.05)


def test_reads_validation_but_not_test_split(tiny_models):
    write_class_directories(Path("data/train"))
    without_validation = triage("data", tiny_models[1], image_size=32).best
    for file in write_class_directories(Path("data/val"), first_seed=100).glob("*/*"):
        ImageOps.invert(Image.open(file)).save(file)
    Path("data/test/ant").mkdir(parents=True)
    Path("data/test/ant/broken.png").write_text("it would be listed as skipped if it were opened")
    ranking = triage("data", tiny_models[1], image_size=32)
    assert (ranking.skipped, ranking.samples, ranking.distribution_shift) == ({}, 60, True)
    assert ranking.best.expected_accuracy == pytest.approx(without_validation.expected_accuracy)


def test_validation_only_class_is_not_shift(tiny_models):
    write_class_directories(Path("data/train"), classes=("ant", "bee"))
    write_class_directories(Path("data/val"), first_seed=100)
    ranking = triage("data", tiny_models[1], image_size=32)
    assert not ranking.distribution_shift
    assert "only validation images: cat" in str(ranking)


def test_imbalanced_subset_keeps_population_baseline():
    labels = (torch.arange(1500) - 1364).clamp(min=0).add(14) // 15  # 91%, and nine rare classes
    ranking = triage(TensorDataset(torch.randn(1500, 4), labels), nn.Identity(), max_samples=100)
    assert (ranking.baseline, ranking.best.expected_accuracy) == pytest.approx((0.91, 0.91))


def test_local_checkpoint_has_no_model_effect(image_directory, tiny_models):
    torch.save(timm.create_model("resnet18").state_dict(), "untrained.pt")
    models = ["resnet18=untrained.pt", tiny_models[0]]
    joint_accuracies = {
        row.model: row.expected_accuracy for row in triage(image_directory, models, image_size=32)
    }
    assert joint_accuracies == {
        model: triage(image_directory, model, image_size=32).best.expected_accuracy
        for model in models
    }
