"""The callbacks infer the backbone, the labels and the task without arguments."""

import copy
import re
from dataclasses import dataclass

import pytest
import torch
import transformers
from sklearn.metrics import average_precision_score, r2_score
from torch import nn
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    mse_loss,
    normalize,
)
from torch.utils.data import DataLoader

from sfda_lightning import ReachabilityCallback, SFDACallback
from sfda_lightning.functional import sfda, sfda_details
from sfda_lightning.records import read_run_record
from tests.callbacks.helpers import assert_same_weights, fit_module
from tests.callbacks.models import (
    INPUTS,
    LABELS,
    MULTILABEL_TARGETS,
    REGRESSION_TARGETS,
    StepModel,
    TrainOnlyModel,
    approx_backbone_score,
    compute_cross_entropy,
    fit_with_callbacks,
    make_loader,
    make_mlp,
)


def compute_sibling_head_loss(model, batch):
    return cross_entropy(model.head(model.hidden(model.net(batch[0])).relu()), batch[1])


def compute_focal_loss(model, batch):
    label_log_probs = model.head(model.net(batch[0])).log_softmax(1).gather(1, batch[1][:, None])
    return -((1 - label_log_probs.exp()) ** 2 * label_log_probs).mean()


@pytest.mark.parametrize(
    ("step", "factories"),
    [
        (compute_cross_entropy, {"head": lambda: make_mlp(16, 5, 4, 3)}),
        (compute_focal_loss, {"head": lambda: make_mlp(16, 5, 3)}),
        (
            compute_sibling_head_loss,
            {"hidden": lambda: nn.Linear(16, 5), "head": lambda: nn.Linear(5, 3)},
        ),
    ],
)
def test_mlp_head_scores_backbone(step, factories):
    model = StepModel(step, **factories)
    sfda_point, reachability_point = fit_with_callbacks(model, make_loader(INPUTS, LABELS))
    features = model.net(INPUTS)
    logits = model.head(model.hidden(features).relu() if "hidden" in factories else features)
    assert sfda_point["score"] == approx_backbone_score(model)
    assert sfda_point["accuracy"] == pytest.approx(
        (logits.argmax(1) == LABELS).float().mean().item()
    )
    assert sfda_point["loss"] == pytest.approx(cross_entropy(logits, LABELS).item(), rel=1e-4)
    assert reachability_point["loss"] == pytest.approx(sfda_point["loss"], rel=1e-4)


def test_explicit_head_scores_hidden_layer():
    model = StepModel(compute_cross_entropy, head=lambda: make_mlp(16, 5, 3))
    sfda_point, _ = fit_with_callbacks(model, make_loader(INPUTS, LABELS), head="head.2")
    hidden = model.head[:2](model.net(INPUTS)).detach()
    assert sfda_point["score"] == pytest.approx(sfda(hidden, LABELS).item(), abs=1e-4)


def compute_info_nce(queries, keys):
    return cross_entropy(normalize(queries) @ normalize(keys).T / 0.2, torch.arange(len(queries)))


def contrast_separate_views(model, batch):
    return compute_info_nce(*(model.head(model.net(view)) for view in batch[0]))


def contrast_concatenated_views(model, batch):
    return compute_info_nce(*model.head(model.net(torch.cat(batch[0]))).chunk(2))


def contrast_interleaved_views(model, batch):
    views = model.head(model.net(torch.stack(batch[0], 1).flatten(0, 1)))
    return compute_info_nce(views[::2], views[1::2])


def compute_alignment_loss(model, batch):
    first, second = (model.head(model.net(view)) for view in batch[0])
    return mse_loss(first, second.detach())


def compute_supervised_contrastive_loss(model, batch):
    embeddings = normalize(model.head(model.net(batch[0][0])))
    is_pair = batch[1][:, None] == batch[1]
    return -((embeddings @ embeddings.T).log_softmax(1) * is_pair).sum() / is_pair.sum()


@pytest.mark.parametrize(
    "step",
    [
        contrast_separate_views,
        contrast_concatenated_views,
        contrast_interleaved_views,
        compute_alignment_loss,
        compute_supervised_contrastive_loss,
    ],
)
def test_self_supervised_online_probe(step):
    model = StepModel(step, head=lambda: make_mlp(16, 8, 3))  # the width equals the class count
    sfda_point, reachability_point = fit_with_callbacks(
        model, make_loader(zip(INPUTS, INPUTS.flip(1), strict=True), LABELS)
    )
    assert sfda_point["score"] == approx_backbone_score(model)
    assert (
        sfda_point["probe_accuracy"]
        == sfda_details(model.net(INPUTS).detach(), LABELS).accuracy.item()
    )
    assert not {"accuracy", "loss"} & {*sfda_point, *reachability_point}
    assert reachability_point["distance"] > 0


@pytest.mark.parametrize("uses_projector", [False, True])
def test_unlabeled_training_data(uses_projector):
    def compute_loss(model, views):
        return compute_info_nce(*(model.head(model.net(view)) for view in views))

    def embed_batch(model, batch):
        return model.head(model.net(batch[0])) if uses_projector else model.net(batch[0])

    model = StepModel(compute_loss, embed_batch, head=lambda: make_mlp(16, 8, 8))
    sfda_point, reachability_point = fit_with_callbacks(
        model, make_loader(INPUTS, LABELS), train_data=make_loader(INPUTS, INPUTS + 0.1)
    )
    assert sfda_point["score"] == approx_backbone_score(model)
    assert not {"accuracy", "loss"} & {*sfda_point, *reachability_point}


def test_momentum_encoder_unchanged():
    def compute_loss(model, batch):
        with torch.no_grad():
            for momentum_weight, online_weight in zip(
                model.momentum_encoder.parameters(), model.net.parameters(), strict=True
            ):
                momentum_weight.data = 0.9 * momentum_weight.data + 0.1 * online_weight.data
            model.head[0].weight.mul_(0.99)
            keys = model.momentum_encoder(batch[0] + 0.1)
        return compute_info_nce(model.head(model.net(batch[0])), keys)

    def make_model():
        return TrainOnlyModel(
            compute_loss,
            head=lambda: make_mlp(16, 8, 16),
            momentum_encoder=lambda: make_mlp(10, 20, 16).requires_grad_(False),
        )

    callback = SFDACallback()
    _, model = fit_module(
        [callback, ReachabilityCallback()], make_model(), make_loader(INPUTS, LABELS), None
    )
    assert callback.history[-1]["score"] == approx_backbone_score(model)
    assert_same_weights(model, fit_module([], make_model(), make_loader(INPUTS, LABELS), None)[1])


def make_ignore_index_loss(ignore_index):
    return lambda model, batch: cross_entropy(
        model.head(model.net(batch[0])), batch[1], ignore_index=ignore_index
    )


def compute_masked_loss(model, batch):
    is_known = batch[1] >= 0
    return cross_entropy(model.head(model.net(batch[0]))[is_known], batch[1][is_known])


@pytest.mark.parametrize(
    ("step", "ignore_index"),
    [
        (make_ignore_index_loss(-1), -1),
        (make_ignore_index_loss(255), 255),
        (compute_masked_loss, -1),
    ],
)
def test_ignored_labels(step, ignore_index):
    is_known = torch.arange(201) % 4 > 0
    labels = LABELS.where(is_known, ignore_index)
    model = StepModel(step, head=lambda: nn.Linear(16, 3))
    sfda_point, reachability_point = fit_with_callbacks(model, make_loader(INPUTS, labels))
    logits = model.head(model.net(INPUTS))[is_known]
    assert sfda_point["score"] == approx_backbone_score(model, labels, ignore_index=ignore_index)
    assert sfda_point["accuracy"] == pytest.approx(
        (logits.argmax(1) == LABELS[is_known]).float().mean().item()
    )
    assert reachability_point["loss"] == pytest.approx(
        cross_entropy(logits, LABELS[is_known]).item(), rel=1e-4
    )


def test_negative_class_with_offset():
    model = StepModel(
        lambda model, batch: compute_cross_entropy(model, (batch[0], batch[1] + 1)),
        head=lambda: nn.Linear(16, 3),
    )
    sfda_point, reachability_point = fit_with_callbacks(model, make_loader(INPUTS, LABELS - 1))
    assert sfda_point["score"] == approx_backbone_score(model)
    assert "accuracy" not in sfda_point  # the head's class indices differ from the labels
    assert reachability_point["loss"] == pytest.approx(
        compute_cross_entropy(model, (INPUTS, LABELS)).item(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("task", "targets", "loss", "metric", "reference"),
    [
        ("regression", REGRESSION_TARGETS, mse_loss, "r2", r2_score),
        ("regression", REGRESSION_TARGETS[:, 0].round(), l1_loss, "r2", r2_score),  # integer values
        (
            "multilabel",
            MULTILABEL_TARGETS,
            binary_cross_entropy_with_logits,
            "mean_average_precision",
            average_precision_score,
        ),
    ],
)
def test_regression_and_multilabel(task, targets, loss, metric, reference):
    def compute_loss(model, batch):
        return loss(model.head(model.net(batch[0])).squeeze(1), batch[1])

    model = StepModel(compute_loss, head=lambda: nn.Linear(16, targets.shape[1:].numel()))
    callback = SFDACallback()
    fit_module([callback], model, make_loader(INPUTS, targets), make_loader(INPUTS, targets))
    sfda_point = callback.history[-1]
    features = model.net(INPUTS).detach()
    assert sfda_point["score"] == approx_backbone_score(model, targets, task=task)
    assert sfda_point[metric] == pytest.approx(
        reference(targets, model.head(features).detach()), abs=1e-5
    )
    probe = getattr(sfda_details(features, targets, task=task), metric)
    assert sfda_point[f"probe_{metric}"] == pytest.approx(probe.item(), abs=1e-4)
    assert 0 < sfda_point[f"{metric}_error"] < 0.2
    record = read_run_record(callback.record_path)
    assert (record["task"], len(record["errors"]["hardest"])) == (task, 32)


def test_standardized_targets_omit_r2():
    def compute_loss(model, batch):
        return mse_loss(model.head(model.net(batch[0])), (batch[1] - 50) / 10)

    model = StepModel(compute_loss, head=lambda: nn.Linear(16, 2))
    sfda_point, reachability_point = fit_with_callbacks(
        model, make_loader(INPUTS, 10 * REGRESSION_TARGETS + 50)
    )
    assert "r2" not in sfda_point
    assert reachability_point["loss"] == pytest.approx(
        compute_loss(model, (INPUTS, 10 * REGRESSION_TARGETS + 50)).item(), rel=1e-4
    )


def test_bert_batch_encoding():
    config = transformers.BertConfig(
        vocab_size=30,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_labels=3,
    )
    tokens = {
        "input_ids": (3 * INPUTS + 15).clamp(0, 29).long(),
        "attention_mask": (INPUTS > -2).long(),
    }
    columns = tokens | {"labels": LABELS}

    def collate_rows(rows):
        return transformers.BatchEncoding({key: column[rows] for key, column in columns.items()})

    model = StepModel(
        lambda model, batch: model.text(**batch).loss,
        text=lambda: transformers.BertForSequenceClassification(config),
    )
    sfda_point, reachability_point = fit_with_callbacks(
        model, DataLoader(range(201), 32, collate_fn=collate_rows)
    )
    with torch.no_grad():
        pooled = model.text.eval().bert(**tokens).pooler_output
        loss = model.text(**tokens, labels=LABELS).loss
    assert sfda_point["score"] == pytest.approx(sfda(pooled, LABELS).item(), abs=1e-3)
    assert reachability_point["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert reachability_point["fisher_trace"] > 0


@dataclass
class Batch:
    signal: torch.Tensor
    kind: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (
            lambda inputs, labels: {
                "id": torch.arange(len(labels)),
                "signal": inputs,
                "kind": labels,
            },
            lambda batch: (batch["signal"], batch["kind"]),
        ),
        (lambda inputs, labels: (inputs, inputs + 1, labels), lambda batch: (batch[0], batch[2])),
        (Batch, lambda batch: (batch.signal, batch.kind)),
    ],
    ids=["dict", "two views", "dataclass"],
)
def test_suggested_batch_fn(pack, unpack):
    data = DataLoader(range(201), 32, collate_fn=lambda rows: pack(INPUTS[rows], LABELS[rows]))
    model = StepModel(
        lambda model, batch: compute_focal_loss(model, unpack(batch)), head=lambda: nn.Linear(16, 3)
    )
    with pytest.raises(ValueError, match="batch_fn=") as error:
        fit_module([SFDACallback()], copy.deepcopy(model), data, data)
    callback = SFDACallback(batch_fn=eval(re.search("`batch_fn=(.*)`", str(error.value))[1]))
    fit_module([callback], model, data, data, max_epochs=1)
    assert callback.history[-1]["score"] == approx_backbone_score(model)
    assert "accuracy" in callback.history[-1]


class DictInputModel(TrainOnlyModel):
    """Takes batches of the form (dict of tensors, targets), and passes the dict to `forward`."""

    def __init__(self, training_fn):
        super().__init__(training_fn, head=lambda: nn.Linear(16, 3))

    def forward(self, inputs):
        return self.head(self.net(inputs["pixel_values"] * inputs["scale"]))


class ValidatedDictInputModel(DictInputModel):
    def validation_step(self, batch):
        compute_dict_input_loss(self, batch)


class KeywordInputModel(DictInputModel):
    def forward(self, pixel_values, scale):
        return self.head(self.net(pixel_values * scale))


def compute_dict_input_loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def compute_mixed_input_loss(model, batch):
    """Mix the samples, so that the callbacks must use `forward` instead of `training_step`."""
    inputs = batch[0]["pixel_values"]
    return compute_cross_entropy(model, (0.7 * inputs + 0.3 * inputs.flip(0), batch[1]))


@pytest.mark.filterwarnings("ignore:.*have no `validation_step`")
@pytest.mark.parametrize(
    ("model_class", "step", "options"),
    [
        (ValidatedDictInputModel, compute_dict_input_loss, {}),
        (
            ValidatedDictInputModel,
            compute_dict_input_loss,
            {"feature_fn": lambda model, inputs: model.net(2 * inputs["pixel_values"])},
        ),
        (DictInputModel, compute_mixed_input_loss, {}),
        (KeywordInputModel, compute_mixed_input_loss, {}),
    ],
    ids=["validation_step", "feature_fn", "forward(inputs)", "forward(**inputs)"],
)
def test_dict_inputs_with_targets(model_class, step, options):
    samples = [{"pixel_values": row / 2, "scale": torch.tensor([2.0])} for row in INPUTS]
    model = model_class(step)
    sfda_point, reachability_point = fit_with_callbacks(
        model, make_loader(samples, LABELS), **options
    )
    expected_loss = pytest.approx(compute_cross_entropy(model, (INPUTS, LABELS)).item(), rel=1e-4)
    assert sfda_point["score"] == approx_backbone_score(model)
    assert sfda_point.get("loss") == (None if "feature_fn" in options else expected_loss)
    assert reachability_point["loss"] == expected_loss
    assert reachability_point["fisher_trace"] > 0
