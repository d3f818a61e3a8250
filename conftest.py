"""Every test and doctest runs in a separate temporary directory, with the same seed."""

import gc
import hashlib
from copy import deepcopy

import pytest
import torch

from sfda_lightning.modalities.image.modality import ImageModality

MIN_CACHED_SIGNATURE_COUNT = 1000


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise traverse the imported libraries


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SFDA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _cache_near_duplicate_search():
    """Search each large set of images once: every use of "digits" would repeat it, for seconds.

    The result depends only on the signatures. Smaller sets are searched every time.
    """
    match_signatures = ImageModality.match_signatures
    matches_by_digest = {}

    def match_signatures_with_cache(modality, signatures):
        if len(signatures) < MIN_CACHED_SIGNATURE_COUNT:
            return match_signatures(modality, signatures)
        digest = hashlib.sha256(torch.stack(signatures).numpy().tobytes()).digest()
        if digest not in matches_by_digest:
            matches_by_digest[digest] = match_signatures(modality, signatures)
        return deepcopy(matches_by_digest[digest])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageModality, "match_signatures", match_signatures_with_cache)
        yield
