"""Reads a table's columns as numbers: their decimal mark, grouped digits and units."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from framework.data.sources.cells import (
    TO_ASCII,
    Values,
    floats,
    is_missing,
    parse_formatted,
)
from framework.data.sources.csv_reader import Column, Table, row_of
from framework.host.errors import InputError

log = logging.getLogger("crosstrain")

# These are searched in a whole column, with a cell on each line.
_LINES = re.ASCII | re.MULTILINE
_HAS_FORMATTING = re.compile(r"[^\d.,eE+\-\n]|-$", _LINES)
# As in 1,234, where the mark may be a decimal one or a thousands separator.
_AMBIGUOUS = re.compile(r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$", _LINES)
# By decimal mark: the other mark, a number, a number that only this mark explains, and what is no number.
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER_WITH = {
    mark: rf"[-+]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    rf"|[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+(?:[{mark}]\d*)?)"
    for mark, other in _OTHER_MARK.items()
}
_ONLY_WITH = {
    p: re.compile(rf"^(?!{_NUMBER_WITH[_OTHER_MARK[p]]}$){_NUMBER_WITH[p]}$", _LINES) for p in _OTHER_MARK
}
_NOT_WITH = {p: re.compile(rf"^(?!{_NUMBER_WITH[p]}$).+", _LINES) for p in _OTHER_MARK}


class _Digits(NamedTuple):
    # One number a line, with no percent or currency sign. A missing one is empty.
    text: str
    are_percent: bool
    # The decimal mark, if a number in the column shows it.
    point: str | None


def parse_numbers(table: Table, columns: Sequence[Column], decimal: str | None) -> None:
    """Parse each column into `table.values`. An empty cell, or one such as #N/A, gives NaN."""
    plain = [column for column in columns if column.is_plain()]
    digits = {column: _column_digits(column) for column in columns if not column.is_plain()}
    shown = {one.point for one in digits.values() if one.point}
    if any(_ONLY_WITH["."].search("\n".join(column.peek())) for column in plain):
        shown.add(".")
    # The plain columns were read with a decimal point. If that is in doubt, all their cells get a say.
    if table.has_points and {*shown, decimal} - {None} != {"."}:
        table.restore_text(plain)
        digits = {column: digits.get(column) or _column_digits(column) for column in columns}
        shown = {one.point for one in digits.values() if one.point}
    elsewhere = shown.pop() if len(shown) == 1 else None
    for column, (text, are_percent, point) in digits.items():
        point = point or _decide_decimal_mark(column, text, decimal, elsewhere)
        table.values[:, column.position] = _column_values(column, text, are_percent, point)


def _column_digits(column: Column) -> _Digits:
    text, are_percent = column.text(), False
    if _HAS_FORMATTING.search(text):
        text, are_percent = _strip_formatting(column, text.translate(TO_ASCII).split("\n"))
    # These quick tests spare most columns the slow search.
    may_show = {".": "." in text or "," in text, ",": "," in text or re.search(r"\.\d+[. ']", text)}
    proofs = {p: found for p in _OTHER_MARK if may_show[p] and (found := _ONLY_WITH[p].search(text))}
    if len(proofs) > 1:
        first, second = sorted(map(row_of, proofs.values()))
        other = f'"{column.cells()[first]}" in line {column.table.lines[first]}'
        raise column.error(second, f"has another decimal mark than {other}. Use one mark throughout.")
    return _Digits(text, are_percent, next(iter(proofs), None))


def _strip_formatting(column: Column, cells: list[str]) -> tuple[str, bool]:
    """Reduce a column to bare numbers, one a line, and tell whether they are percentages."""
    bare, rows_by_unit = dict[str, str](), dict[str, int]()
    for row, cell in enumerate(cells):
        if cell in bare:
            continue
        if is_missing(cell):
            bare[cell] = ""
            continue
        if not (found := parse_formatted(cell)):
            raise _not_a_number(column, row)
        bare[cell], unit = found
        # Zero is the same in any unit.
        if bare[cell].strip("-0.,"):
            rows_by_unit.setdefault(unit, row)
    units = list(rows_by_unit) if "%" in rows_by_unit else [unit for unit in rows_by_unit if unit]
    if len(units) > 1:
        first, second = (rows_by_unit[unit] for unit in units[:2])
        problem = f'has another unit than "{cells[first]}" in line {column.table.lines[first]}'
        raise column.error(second, f"{problem}. Write them alike.")
    return "\n".join(map(bare.__getitem__, cells)), units == ["%"]


def _decide_decimal_mark(column: Column, text: str, given: str | None, elsewhere: str | None) -> str:
    """Choose the decimal mark of a column that does not show it: 1,234 is valid under either."""
    if not (("." in text or "," in text) and (found := _AMBIGUOUS.search(text))):
        return "."
    if given and elsewhere == _OTHER_MARK[given]:
        message = '%s: data.args.decimal takes the decimal mark of column %s for "%s", unlike the others\'.'
        log.warning(message, column.table.path, column, given)
    if point := given or elsewhere:
        return point
    # Whoever writes 950 with no decimals would not write 1.200 for 1.2.
    has_whole = re.search(r"^[-+]?\d+$", text, _LINES)
    is_odd = has_whole and (column.table.separator != "," or re.search(r"\.\d\d0$", text, _LINES))
    if "," not in text and column.table.separator != ";" and not is_odd:
        return "."
    mark = "," if "," in found[0] else "."
    readings = f"{found[0].replace(mark, '')} or {float(found[0].replace(mark, '.'))}"
    hint = f'Set data.args.decimal to "{_OTHER_MARK[mark]}" for the first, or to "{mark}" for the second.'
    raise column.error(row_of(found), f"may mean {readings}. {hint}")


def _column_values(column: Column, text: str, are_percent: bool, point: str) -> Values:
    values, grouping = None, f"{_OTHER_MARK[point]}' "
    if not any(mark in text for mark in grouping):
        with suppress(ValueError):
            values = floats(text.replace(point, "."), are_percent)
    if values is None:
        if wrong := _NOT_WITH[point].search(text):
            raise _not_a_number(column, row_of(wrong))
        values = floats(text.translate(str.maketrans(point, ".", grouping)), are_percent)
    if np.isinf(values).any():
        raise column.error(int(np.isinf(values).argmax()), "is too large. Correct it.")
    return values


def _not_a_number(column: Column, row: int) -> InputError:
    hint = "Write a plain number, or name the column in data.args.categories or data.args.ignore."
    if row == 0 and column.table.has_header:
        hint += " Or if this row holds units or more names, delete it."
    return column.error(row, f"is not a number. {hint}")
