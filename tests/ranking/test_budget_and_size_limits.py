import time

import pytest
import timm
import torch
from torch import nn

from sfda_lightning import triage
from sfda_lightning.backbones.vision.catalog import CATALOG, select_catalog_models_within_budget
from sfda_lightning.cli.arguments import parse_arguments
from tests.ranking.helpers import ColumnSlice, make_signal_and_noise

PARAMETER_COUNTS = {entry.name: entry.parameter_count for entry in CATALOG}


class SlowColumns(ColumnSlice):
    def forward(self, inputs):
        time.sleep(0.01 * len(inputs))
        return super().forward(inputs)


def test_budget_reduces_sample_count(forward_batch_sizes):
    models = {"good": SlowColumns(0, 8), "noise": SlowColumns(8, 16)}
    ranking = triage(make_signal_and_noise(3000), models, budget=8)
    assert [row.model for row in ranking] == ["good", "noise"]
    assert 2 * ranking.samples - sum(forward_batch_sizes) in (0, 2)  # a batch of one is not counted
    assert ranking.samples <= 400  # at 10 ms per sample
    assert f"The budget allowed {ranking.samples} of" in str(ranking)


def test_exhausted_budget_scores_first_model():
    models = {"first": ColumnSlice(0, 8), "second": ColumnSlice(0, 4)}
    ranking = triage(make_signal_and_noise(300), models, budget=1e-6)
    assert (ranking.best.model, ranking.failed[0].model) == ("first", "second")
    assert "budget ran out" in ranking.failed[0].error


def test_large_budget_matches_no_budget():
    data = make_signal_and_noise(1200)
    models = {"a": nn.Linear(24, 9), "b": nn.Linear(24, 9)}
    limited = triage(data, models, budget=3600, cache=False)
    unlimited = triage(data, models, budget=None, cache=False)
    for first, second in zip(limited, unlimited, strict=True):
        assert first.expected_accuracy == pytest.approx(second.expected_accuracy, abs=1e-3)


def test_max_params_excludes_models_without_download():
    models = {"huge": "vit_huge_patch14_224", "wide": nn.Linear(24, 50), "small": nn.Linear(24, 4)}
    ranking = triage(make_signal_and_noise(90), models, max_params=100)
    assert ([row.model for row in ranking], ranking.failed) == (["small"], [])
    assert "over 100 parameters: huge, wide" in str(ranking)
    with pytest.raises(ValueError, match="the smallest has 100"):
        triage(make_signal_and_noise(90), models, max_params=99)


def test_shortlist_diversity_and_limits():
    families = {entry.name: entry.family for entry in CATALOG}
    costs = {entry.name: entry.latency_ms for entry in CATALOG}
    unlimited, small, fast = (
        select_catalog_models_within_budget(300, None, False, budget, max_params)
        for budget, max_params in [(None, None), (None, 6e6), (60, None)]
    )
    for names in (unlimited, small, fast):
        assert len({families[name] for name in names}) == len(names) >= 3
    assert max(map(PARAMETER_COUNTS.get, small)) <= 6e6 < max(map(PARAMETER_COUNTS.get, unlimited))
    assert 300 * sum(map(costs.get, fast)) / 1000 < 60 / 4
    assert select_catalog_models_within_budget(300, None, True, 60, None) == unlimited
    with pytest.raises(ValueError, match="Raise `max_params`"):
        select_catalog_models_within_budget(300, None, False, None, 1e5)


@pytest.mark.parametrize("name", [name for name in PARAMETER_COUNTS if "/" not in name])
def test_catalog_parameter_counts(name):
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=0)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert parameter_count <= PARAMETER_COUNTS[name] < parameter_count + 1e5


def test_parse_budget_and_max_params_units(capsys):
    options = parse_arguments(
        ["triage", "digits", "--budget", "10m", "--max-params", "6M", "--no-audition"]
    )
    assert (options["budget"], options["max_params"], options["audition"]) == (600, 6e6, False)
    assert parse_arguments(["triage", "digits", "--budget", "1.5H"])["budget"] == 5400
    for text in ("0", "ten minutes", "10 days"):
        with pytest.raises(SystemExit):
            parse_arguments(["triage", "digits", "--budget", text])
        assert "like 90s, 10m or 1.5h" in capsys.readouterr().err


def test_budget_holds_after_cached_round():
    data = make_signal_and_noise(1500)
    assert max(triage(data, SlowColumns(0, 8), budget=1.5).samples for _ in range(2)) <= 250
