"""Normalize and interpret the names of directories, columns and classes."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
_SPLIT_AFFIX = "(?:data|sets?|split|images?|imgs?|files|public|private|unlabell?ed)*"
_SPLIT_NAME = re.compile(f"{_SPLIT_AFFIX}({'|'.join(_SPLIT_WORDS)}){_SPLIT_AFFIX}")
_MASK_WORD = re.compile(r"(mask|seg|segmentation|gt|truth|groundtruth|label|annotation|trimap)s?")


@lru_cache(4096)
def strip_case_and_punctuation(name: str) -> str:
    """Return a name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def split_name_into_words(name: str) -> list[str]:
    """Split "PublicTest_2" into "public" and "test"."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed


@lru_cache(4096)
def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for "TrainSet" or "val2017", but None for "test_tube"."""
    match = _SPLIT_NAME.fullmatch(re.sub(r"\d", "", strip_case_and_punctuation(name)))
    return match and _SPLIT_WORDS[match[1]]


@lru_cache(4096)
def find_split_in_name(name: str) -> str | None:
    """Return the split that is one of the name's words, as in "seg_train" or "test_tube"."""
    splits = {parse_split_name(word) for word in [name, *split_name_into_words(name)]} - {None}
    return splits.pop() if len(splits) == 1 else None


@lru_cache(4096)
def find_segmentation_mask_keyword(name: str) -> str | None:
    """Return the first word of ``name`` that suggests segmentation masks, such as "seg"."""
    return next(filter(_MASK_WORD.fullmatch, split_name_into_words(name)), None)


def casefold_class_name(name: str) -> str:
    """Fold case and separators, except in one character: "a" and "A" can be distinct classes."""
    return re.sub(r"(?<=\w)[-_ ](?=\w)", " ", name.casefold()) if len(name) > 1 else name


def format_truncated_list(names: Sequence[object], max_count: int = 5) -> str:
    """Join the first ``max_count`` names with commas, and count the rest."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(str, names[:max_count])) + suffix
