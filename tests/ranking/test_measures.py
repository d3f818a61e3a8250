import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.datasets import ImageFolder

from sfda_lightning import triage
from sfda_lightning.backbones import load_backbone
from sfda_lightning.functional import hscore, knn, leep, logme, nleep, sfda
from sfda_lightning.measures import MEASURES
from tests.ranking.helpers import ColumnSlice, make_signal_and_noise, open_extractor


@pytest.mark.parametrize(
    ("measure", "function", "chance"),
    [
        ("released", partial(sfda, variant="released"), 1 / 3),
        ("paper", partial(sfda, variant="paper"), -math.log(3)),
        ("logme", logme, None),
        ("hscore", hscore, None),
        ("hscore-plain", partial(hscore, shrinkage=0), None),
        ("leep", leep, -math.log(3)),
        ("nleep", nleep, -math.log(3)),
        ("knn", knn, 1 / 3),
    ],
)
def test_score_matches_measure_function(image_directory, tiny_models, measure, function, chance):
    ranking = triage(
        image_directory, tiny_models, measure=measure, image_size=32, precision="32-true"
    )
    assert (len(ranking), ranking.failed, ranking.chance) == (2, [], pytest.approx(chance))
    assert ranking[0].score >= ranking[1].score
    dataset = ImageFolder(image_directory)
    with open_extractor(image_directory) as extractor:  # NLEEP depends on sample order
        images, target = zip(*(dataset[index] for index in extractor.index.order), strict=True)
    for row in ranking:
        backbone = load_backbone(row.model, 32)
        inputs = backbone(torch.stack([backbone.transform(image) for image in images]))
        if measure == "leep":
            inputs = backbone.source_head(inputs).softmax(1)
        expected = function(inputs, torch.tensor(target)).item()
        assert row.score == pytest.approx(expected, rel=1e-3, abs=1e-4)
        assert row.low <= row.score <= row.high


def test_interval_matches_jackknife():
    data = make_signal_and_noise(90)
    with open_extractor(data) as extractor:
        inputs, target = data[extractor.index.order]
    by_class = np.argsort(target.numpy(), kind="stable")
    subsets = (np.delete(by_class, slice(fold, None, 10)) for fold in range(10))
    replicates = [logme(inputs[rows, :8], target[rows]).item() for rows in subsets]
    margin = stats.t.ppf(0.975, 9) * np.sqrt(9 * np.var(replicates))
    row = triage(data, ColumnSlice(0, 8), measure="logme").best
    assert (row.score - row.low, row.high - row.score) == pytest.approx((margin, margin), rel=1e-3)


def test_measure_spec_sets_bounds_chance_and_warnings(monkeypatch):
    data = make_signal_and_noise(21)
    models = {"narrow": ColumnSlice(0, 4), "wide": ColumnSlice(0, 24)}
    original_spec = MEASURES["hscore"]

    def triage_with_spec(**changes):
        monkeypatch.setitem(MEASURES, "hscore", replace(original_spec, **changes))
        return triage(data, models, measure="hscore")

    default = triage_with_spec()
    assert (default.chance, "saturated" in default.advice) == (None, False)
    assert "fits even noise" in triage_with_spec(fits_noise=True).advice
    assert triage_with_spec(chance_formula="balanced").chance == pytest.approx(1 / 3)
    bounded = triage_with_spec(bounds=(0, default[1].score))
    assert "hscore is saturated" in bounded.advice
    assert default[1].high > bounded[1].high == default[1].score
    assert len(triage_with_spec(input_kind="source_probabilities").failed) == 2
