from functools import partial

import pytest
import torch

from sfda_lightning.functional import hscore, knn, logme, nleep, sfda, sfda_details
from tests.helpers import make_blobs, run_python

VARIANTS = [partial(sfda, variant=variant) for variant in ("heldout", "released", "paper")]
parametrize_measures = pytest.mark.parametrize("measure", [*VARIANTS, logme, hscore, nleep, knn])
FEATURES, TARGET = make_blobs([20, 25, 15], 6, dtype=torch.float32)


@parametrize_measures
@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_feature_dtypes(measure, dtype):
    score = measure(FEATURES.to(dtype), TARGET)
    assert (score.shape, score.dtype) == ((), dtype if dtype == torch.float64 else torch.float32)
    assert score.item() == pytest.approx(
        measure(FEATURES.to(dtype).double(), TARGET).item(), abs=1e-5
    )


@parametrize_measures
def test_label_formats(measure):
    labels = torch.tensor([0, 2, 7])[TARGET]
    tensors = [labels, labels.byte(), labels[:, None], labels.float()]
    for target in (*tensors, labels.numpy(), (labels - 3).tolist()):
        assert measure(FEATURES, target) == measure(FEATURES, TARGET)


@parametrize_measures
def test_ignore_index_skips_nan_rows(measure):
    features = torch.cat([torch.full((3, 6), torch.nan), FEATURES])
    target = torch.cat([torch.full((3,), -1), TARGET])
    assert measure(features, target, ignore_index=-1) == measure(FEATURES, TARGET)


@parametrize_measures
@pytest.mark.parametrize("width", [6, 100])
def test_inputs_unmodified_under_default_device(measure, width):
    features, target = make_blobs([20, 25, 15], width)
    features = (
        torch.cat([features, features[:2]]).T.contiguous().T.requires_grad_()
    )  # duplicates, column-major
    target = torch.cat([target, target[:2]])
    original_features, original_target = features.detach().clone(), target.clone()
    with torch.device("meta"):
        score = measure(features, target)
    assert score == measure(original_features, original_target)
    assert not score.requires_grad
    assert torch.equal(features, original_features)
    assert torch.equal(target, original_target)


def test_float32_options_ignore_default_device():
    features, target = make_blobs([1000, 1000], 256, dtype=torch.float32)
    groups = torch.arange(2000) // 7
    values = features[:, :2].clone()
    option_sets = [{"projection": True}, {"variant": "released"}, {"groups": groups}]

    def compute_scores():
        scores = [sfda_details(features, target, **options).score for options in option_sets]
        return [*scores, sfda(features, values, task="regression")]

    with torch.device("meta"):
        actual = compute_scores()
    assert actual == compute_scores()


@parametrize_measures
@pytest.mark.parametrize("width", [1, 5, 100])
def test_degenerate_features_finite(measure, width):
    collapsed = torch.randn(3, width)[TARGET]
    low_rank = 1e6 * torch.randn(60, 1) @ torch.randn(1, width)
    for features in (torch.zeros(60, width), torch.full((60, width), 3.3), collapsed, low_rank):
        assert measure(features, TARGET).isfinite()


@pytest.mark.parametrize("shrinkage", [None, 0, 1])
def test_sfda_score_extremes(shrinkage):
    assert sfda(torch.full((60, 5), 3.3), TARGET, shrinkage=shrinkage).item() == pytest.approx(
        1 / 3
    )
    assert sfda(torch.eye(3)[TARGET], TARGET, shrinkage=shrinkage).item() == pytest.approx(1)
    assert 1 / 3 - 1e-6 <= sfda(torch.randn(60, 200), TARGET, shrinkage=shrinkage) < 0.45


@parametrize_measures
@pytest.mark.parametrize(
    ("features", "target", "message"),
    [
        (FEATURES.index_fill(0, torch.tensor([3, 4]), torch.nan), TARGET, "NaN or inf in 2 row"),
        (FEATURES.index_fill(0, torch.tensor([3]), -torch.inf), TARGET, "NaN or inf in 1 row"),
        (FEATURES, TARGET * 0, "only one class"),
        (FEATURES[:0], TARGET[:0], "no rows"),
        (FEATURES, TARGET[1:], "differ in length"),
        (TARGET, FEATURES, "swapped"),
        (TARGET[:, None], FEATURES, "swapped"),
        (FEATURES[:, :, None], TARGET, r"shape \(N, D\)"),
        (FEATURES.long(), TARGET, "must be floats"),
        (FEATURES, FEATURES[:, 0], "regression"),
        (FEATURES, torch.eye(3)[TARGET], "argmax"),
        (FEATURES, ["a"] * 60, "Encode names"),
        (FEATURES.double() * 1e200, TARGET, "Rescale"),
        (FEATURES[:1, :1].expand(20000, 20000), torch.arange(20000) % 2, "over the limit"),
    ],
)
def test_invalid_input_errors(measure, features, target, message):
    with pytest.raises((ValueError, TypeError), match=message):
        measure(features, target)


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "best"},
        {"shrinkage": 2},
        {"shrinkage": "within"},
        {"rounds": -1},
        {"task": "x"},
        {"groups": TARGET[1:]},
        {"groups": TARGET, "variant": "paper"},
    ],
)
def test_invalid_option_errors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sfda(FEATURES, TARGET, **options)


def test_functional_imports_only_torch():
    code = "import sys, sfda_lightning.functional; print(*sys.modules)"
    loaded = set(run_python("-c", code).stdout.split())
    forbidden = {"lightning", "timm", "matplotlib", "wandb", "torchmetrics", "scipy", "sklearn"}
    assert not loaded & forbidden
