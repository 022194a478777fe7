"""Tells what a table's column holds, and reads one of text as categories."""

import logging
import re
import unicodedata
from collections import Counter
from typing import Literal

import numpy as np

from framework.data.listing import category_code, is_numeral
from framework.data.sources.cells import BOOLEANS, Values, is_missing, looks_like_number
from framework.data.sources.csv_reader import Column

log = logging.getLogger("crosstrain")

Content = Literal["numbers", "categories", "dates or times", "numbers with units", "ids or free text"]

_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|(nov|dec)(ember)?)"
)
_DATE = re.compile(
    r"\d{4}([-/.]\d\d?[-/.]\d|[-/](0[1-9]|1[0-2])$|年)|\d\d?[-/.]\d\d?[-/.]\d\d|(-?\d+ days?,? )?\d\d?:\d\d"
    rf"|([a-z]+,? )?(\d\d?\.?[- ]{_MONTH}\b|{_MONTH}\.?[- ]\d)",
    re.IGNORECASE,
)
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?([^\d.,].*)")
# Fewer values than this may all differ by chance.
_MIN_IDS = 8
_MAX_TYPOS = 20
# A few amounts, such as 36 months and 60 months, do well as categories.
_MAX_AMOUNTS = 20


def content_of(column: Column) -> Content:
    """Going by all of its cells. A column of numbers may hold typos, which parsing it then names."""
    if column.is_plain():
        return "numbers"
    counts = Counter({cell: count for cell, count in Counter(column.cells()).items() if not is_missing(cell)})
    if 2 * sum(bool(_DATE.match(cell)) for cell in counts) > len(counts):
        return "dates or times"
    texts = {cell for cell in counts if not looks_like_number(cell)}
    if not texts:
        return "numbers"
    # Beside "maybe", yes and no are words like any other.
    numbers = [count for cell, count in counts.items() if cell not in texts and cell.lower() not in BOOLEANS]
    are_mostly_numbers = 2 * len(numbers) >= len(counts) or 2 * sum(numbers) >= counts.total()
    if are_mostly_numbers and len(texts) <= max(_MAX_TYPOS, len(counts) // 10):
        return "numbers"
    units = Counter(found[1] for cell in texts if (found := _WITH_UNIT.fullmatch(cell)))
    if max(units.values(), default=0) > max(_MAX_AMOUNTS, len(counts) / 2):
        return "numbers with units"
    most_differ = len(counts) >= _MIN_IDS and 2 * len(counts) > counts.total()
    return "ids or free text" if most_differ or are_mostly_numbers else "categories"


def category_name(cell: str) -> str:
    """The same for each way in which programs write a value: pandas turns 1 into 1.0 beside a gap."""
    if is_numeral(cell):
        return re.sub(r"\.0*$", "", cell.replace(",", "."))
    if cell.lower() in ("true", "false"):
        return cell.lower()
    return " ".join(unicodedata.normalize("NFC", cell).split())


def read_categories(column: Column) -> tuple[Values, dict[int, str]]:
    """Each cell's code, or NaN for a gap; and the name of each code."""
    cells = column.cells()
    # "None" is an answer as often as a gap.
    distinct = [cell for cell in sorted(set(cells)) if cell.lower() == "none" or not is_missing(cell)]
    names = {cell: category_name(cell) for cell in distinct}
    codes = {cell: category_code(name) for cell, name in names.items()}
    spellings: dict[str, str] = {}
    for name in names.values():
        loose = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(name) > 2 and (other := spellings.setdefault(loose, name)) != name:
            message = '%s: column %s has "%s" and "%s", read as two categories. If they are one, correct it.'
            log.warning(message, column.table.path, column, other, name)
            break
    values = np.fromiter((codes.get(cell, np.nan) for cell in cells), np.float64, len(cells))
    return values, {codes[cell]: name for cell, name in names.items()}
