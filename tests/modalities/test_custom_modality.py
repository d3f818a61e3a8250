"""A toy text modality runs through triage, short fine-tunes and the audit unchanged."""

import hashlib
import re
from dataclasses import replace
from html import escape
from itertools import combinations
from urllib.parse import quote

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from sfda_lightning import Backbone, audit, triage
from sfda_lightning.data import LabeledDataset
from sfda_lightning.data.modality import Modality, Preprocessor
from sfda_lightning.extraction.request import ExtractionRequest
from sfda_lightning.functional import sfda
from sfda_lightning.modalities.image.modality import ImageModality
from tests.helpers import ROOT
from tests.ranking.helpers import open_extractor

VOCABULARY_SIZE = 40


class WordModality(Modality):
    name = "words"
    plural_noun = "sentences"

    def decode_sample(self, source):
        return source

    def compute_digest(self, sample):
        return hashlib.sha256(sample.encode()).hexdigest()

    def compute_signature(self, sample):
        return sample.lower()

    def find_duplicates(self, signatures):
        pairs = combinations(range(len(signatures)), 2)
        matches = [pair for pair in pairs if signatures[pair[0]] == signatures[pair[1]]]
        return torch.tensor(matches, dtype=torch.int64).view(-1, 2)

    def render_preview(self, sample):
        svg = f'<svg xmlns="http://www.w3.org/2000/svg"><text y="20">{escape(sample)}</text></svg>'
        return f"data:image/svg+xml,{quote(svg)}"


class WordTokenizer(Preprocessor):
    main_input_name = "input_ids"

    def transform_sample(self, sample):
        return torch.tensor([int(word[1:]) for word in sample.split()])

    def collate_batch(self, samples):
        input_ids = pad_sequence(list(samples), batch_first=True)
        return {"input_ids": input_ids, "attention_mask": input_ids > 0}

    def make_example_batch(self, batch_size):
        return self.collate_batch([torch.arange(1, 4)] * batch_size)

    def get_cache_key(self):
        return "words"

    def to_config(self):
        return {}


class TokenEncoder(nn.Module):
    """Returns a vector for each token, padding included, and leaves the pooling to `Backbone`."""

    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.projection = nn.Linear(width, width)

    def forward(self, input_ids, attention_mask):
        return self.projection(self.embedding(input_ids))


def make_sentences(sample_count=120):
    """Return sentences of 6 to 15 words, whose class shifts the range of the words."""
    targets = torch.arange(sample_count) % 3
    sentences = []
    for target in targets.tolist():
        word_count = int(torch.randint(6, 16, ()))
        words = torch.randint(1, 20, (word_count,)) + 10 * target
        sentences.append(" ".join(f"w{word}" for word in words.tolist()))
    indices = torch.arange(sample_count)
    return LabeledDataset(sentences, indices, targets, ("a", "b", "c"), modality=WordModality())


def make_encoder(width):
    return Backbone(TokenEncoder(width), WordTokenizer(), f"width {width}")


def test_triage_matches_unpadded_features():
    dataset = make_sentences()
    encoders = [make_encoder(1), make_encoder(32)]
    ranking = triage(dataset, encoders)
    assert [row.model for row in ranking] == ["width 32", "width 1"]
    tokenizer = WordTokenizer()
    batches = [tokenizer.collate_batch([tokenizer(sentence)]) for sentence in dataset.sources]
    features = torch.cat([encoders[1](batch) for batch in batches]).detach()
    assert ranking.best.score == pytest.approx(sfda(features, dataset.targets).item(), abs=1e-4)
    assert ranking.best.expected_accuracy is None  # the modality has no prior
    assert "image" not in ranking.advice + "".join(ranking.notes)


def test_stages_exclude_padding():
    dataset, encoder = make_sentences(), make_encoder(8)
    request = ExtractionRequest("encoder", encoder, outputs=("stages",))
    with open_extractor(dataset, request) as extractor:
        stage = extractor.extract_model_outputs(request).tensors["stages:0"]
    tokens = [WordTokenizer()(dataset.sources[index]) for index in extractor.index.order]
    expected = torch.stack([encoder.module.embedding(ids).mean(0) for ids in tokens])
    torch.testing.assert_close(stage, expected)


def test_short_finetune_on_padded_batches():
    class WordModalityWithPrior(WordModality):
        prior_path = ImageModality.prior_path

    dataset = replace(make_sentences(240), modality=WordModalityWithPrior())
    ranking = triage(dataset, make_encoder(32), audition=True)
    assert not ranking.failed
    assert ranking.best.audition > 0.8


def test_audit_uses_modality_duplicates(tmp_path):
    dataset = make_sentences()
    dataset.sources[3] = dataset.sources[0].upper()
    result = audit(dataset, make_encoder(32))
    assert [finding["paths"] for finding in result.near_copies] == [["item 0", "item 3"]]
    result.save_html(tmp_path / "audit.html")
    assert quote(dataset.sources[0]) in (tmp_path / "audit.html").read_text()


def test_pixel_code_confined_to_image_packages():
    allowed = ("modalities/image/", "backbones/vision/", "deploy/formats/")
    package = ROOT / "sfda_lightning"
    paths = [
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if re.search(r"\bPIL\b|channels_last|pixel_values", path.read_text())
    ]
    assert paths
    assert [path for path in paths if not path.startswith(allowed)] == []
