"""What a table's cell means: a gap, a truth value, or a number as a spreadsheet shows it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

# Empty cells and a spreadsheet's error values. These are never a class name.
ERROR_CELLS = frozenset(
    ["", "#n/a", "#nv", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#wert!"]
)
# These usually mean a missing value, but among other words they may be a class name.
PLACEHOLDERS = frozenset(["na", "n/a", "nan", "<na>", "null", "none", "?", "-", "\u2013", "\u2014", "\\n"])
BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0", "wahr": "1", "falsch": "0"}
# Not Unicode's NFKC, which would turn 10² into 102.
TO_ASCII = {
    **{code + 0xFEE0: code for code in range(0x21, 0x7F)},
    **dict.fromkeys(map(ord, "\u00a0\u2009\u202f\u3000"), ord(" ")),
    ord("\u2212"): ord("-"),
    ord("\u2019"): ord("'"),
}
# A number as a spreadsheet shows it: with a currency or percent sign, grouped digits, or brackets for minus.
_FORMATTED_NUMBER = re.compile(
    r"(?P<open>\()?(?P<sign>[-+])?(?P<before>[$€£¥])? ?(?P<inner>-)?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?(?:[eE][-+]?\d+)?)"
    r" ?(?P<after>[%$€£¥])?(?P<close>(?(open)\)|-?))",
    re.ASCII,
)

_NOT_PLAIN = re.compile(r"[^\d.eE+\-\n]", re.ASCII)


class Block(NamedTuple):
    """Consecutive rows of a table."""

    # Rows by columns, with NaN in the columns that come as text.
    values: Values
    # The cells of those, one a line, by position.
    texts: dict[int, str]


def is_missing(cell: str) -> bool:
    word = cell.strip().lower()
    return word in ERROR_CELLS or word in PLACEHOLDERS


def looks_like_number(cell: str) -> bool:
    return parse_formatted(cell.translate(TO_ASCII).strip()) is not None


def parse_formatted(cell: str) -> tuple[str, str] | None:
    """Split a formatted number into its signed digits, and its percent or currency sign."""
    if truth := BOOLEANS.get(cell.lower()):
        return truth, ""
    if not (found := _FORMATTED_NUMBER.fullmatch(cell)):
        return None
    signs = [sign for sign in found.group("sign", "inner", "close") if sign]
    if len(signs) > 1:
        return None
    minus = "-" if signs and signs != ["+"] else ""
    return minus + found["digits"], (found["before"] or "") + (found["after"] or "")


def joined(cells: Sequence[str]) -> str:
    """The cells, one a line."""
    text = "\n".join(map(str.strip, cells))
    return text if text.count("\n") < len(cells) else "\n".join(" ".join(cell.split()) for cell in cells)


def plain_numbers(text: str) -> Values | None:
    """The numbers in a run of cells, or None unless each is a gap, or bare with a decimal point."""
    if _NOT_PLAIN.search(text):
        text = "\n".join("" if is_missing(cell) else cell for cell in text.split("\n"))
    with suppress(ValueError):
        if not _NOT_PLAIN.search(text) and not np.isinf(values := floats(text, are_percent=False)).any():
            return values
    return None


def floats(text: str, are_percent: bool) -> Values:
    cells = text.split("\n")
    if are_percent:
        # As text, since 1.1 / 100 is not quite 0.011.
        parts = (cell.lower().partition("e") for cell in cells)
        cells = [digits and f"{digits}e{int(power[:9] or 0) - 2}" for digits, _, power in parts]
    if "" in cells:
        cells = [cell or "nan" for cell in cells]
    return np.fromiter(map(float, cells), np.float64, len(cells))
