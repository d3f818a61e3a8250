"""Parse the text of one cell: a name, a number, or a list as Python, NumPy or torch prints it."""

import ast
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache

from sfda_lightning.data.names import normalize_unicode

BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
NUMBER_WITH_THOUSANDS = re.compile(r"[-+]?\d{1,3}([ ,.'’]\d{3})+([.,]\d+)?")

_INVISIBLE_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\0\xad\u200b\u200e\u200f\u2060\ufeff]")
_STRING_LITERAL = r"""b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*\""""
# `np.str_('cat')`, `tensor(3)`, `array([1, 0], dtype=int8)`, or a string literal to skip over.
_CONSTRUCTOR_CALL = re.compile(
    rf"({_STRING_LITERAL})|\bnp\.(True|False)_|(?<!\w )\b(?:np\.\w+|array|tensor)"
    rf"\(((?:{_STRING_LITERAL}|[^()])*?)(?:,\s*(?:dtype|device)=[^()]*)?\)"
)


@lru_cache(4096)
def normalize_text(cell: str) -> str:
    """Normalize whitespace and Unicode, and rewrite "np.int64(1)" as "1"."""
    cell = " ".join(normalize_unicode(_INVISIBLE_CHARACTERS.sub("", cell)).split())
    unwrapped = _CONSTRUCTOR_CALL.sub(lambda match: match[match.lastindex or 0], cell)
    cell = "[]" if cell == "set()" else _parse_string_literal(unwrapped)
    ascii_text = unicodedata.normalize("NFKC", cell).replace("−", "-")
    return ascii_text if NUMBER.fullmatch(re.sub("[－−．]", "0", cell)) else cell


@lru_cache(4096)
def normalize_cell(cell: str) -> str:
    """Like ``normalize_text``, and rewrite "1.0" or "1E+00" as "1"."""
    cell = normalize_text(cell)
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+\d\d", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    if cell.isdecimal():  # converts the digits of any script, and keeps leading zeros
        return "".join(str(int(digit)) for digit in cell)
    return re.sub(r"^([-+]?\d+)(\.|[.,](00?|0000+))$", r"\1", cell)


def parse_number(cell: str) -> float:
    """Parse a boolean, or a number with a decimal point or comma."""
    return BOOLEANS[cell.lower()] if cell.isalpha() else float(cell.replace(",", "."))


def is_number_or_boolean(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) or cell.lower() in BOOLEANS


def parse_list_cell(cell: str) -> list[str] | None:
    """Return the items of a bracketed list, with or without commas, or None for other text.

    Example:
        >>> parse_list_cell("[1. 0.]"), parse_list_cell("['big cat' 'dog']"), parse_list_cell("cat")
        (['1', '0'], ['big cat', 'dog'], None)
    """
    brackets, content = cell[:1] + cell[-1:], cell[1:-1].strip()
    unquoted = re.sub(_STRING_LITERAL, "", content)
    is_tuple = brackets == "()" and ("," in unquoted or unquoted != content or not content)
    if brackets not in ("[]", "{}") and not is_tuple:
        return None
    if content[:1] + content[-1:] == "[]" and unquoted.count("[") == 1:  # a batch of one
        return parse_list_cell(content)
    bare_item = r"[^,;|\s][^,;|]*" if re.search("[,;|]", unquoted) else r"\S+"
    items = re.findall(f"{_STRING_LITERAL}|{bare_item}", content)
    return [normalize_cell(_parse_string_literal(item)) for item in items]


def find_unsupported_structure(cell: str) -> str | None:
    """Describe a cell that is a container, but not a complete and flat list."""
    items = parse_list_cell(cell)
    if items is None:
        is_unclosed = re.match(r"""\[['"\d]""", cell) and "]" not in cell and cell[-1] != ")"
        return "an unclosed list" if is_unclosed else None
    unquoted = re.sub(_STRING_LITERAL, "", cell)
    if "..." in unquoted:
        return "a list that was abbreviated with '...' when it was saved"
    if re.search(r"\b(None|null)\b", unquoted):
        return "a list with a missing item"
    is_mapping = "{" in unquoted and bool(re.search("[:…]", unquoted))
    is_nested = re.search(r"[\])]\s*,?\s*[\[(]", unquoted)
    return "a nested list or a dict" if is_mapping or is_nested else None


def _parse_string_literal(text: str) -> str:
    if re.fullmatch(_STRING_LITERAL, text):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text)
            return value.decode() if isinstance(value, bytes) else value
    return text
