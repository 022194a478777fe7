"""Parses a CSV file as spreadsheets save it: encoding, separator, header and numbers."""

import csv
import io
import json
import logging
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from statistics import mode, multimode
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framework.data.image_files import is_image_name
from framework.data.listing import join_names, normalize_name
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import retry_if_locked, why_unreadable

log = logging.getLogger("crosstrain")

# The line where a row starts, and its cells.
_Row = tuple[int, list[str]]
Values = NDArray[np.float64]

# The separator and the header are guessed from this many lines.
_SAMPLE_LINES = 200
MAX_LINE_LENGTH = 2**24
# The comma is last, as it loses a tie: it may be the decimal mark of the others.
_SEPARATORS = "\t;|,"
_SAVE_HINT = 'Open it in a spreadsheet program, and save it as "CSV UTF-8".'
_OTHER_FORMATS = {
    b"PK\x03\x04": f"an Excel workbook (.xlsx) or another zip file. {_SAVE_HINT}",
    b"\xd0\xcf\x11\xe0": f"an Excel workbook (.xls). {_SAVE_HINT}",
    b"\x1f\x8b": "compressed with gzip. Unpack it.",
    b"PAR1\x15": "a Parquet file. Convert it to CSV.",
    b"\x93NUMPY": "a NumPy array. Set data.source=arrays.",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`.",
    **dict.fromkeys([b"<!DOCTYPE", b"<!doctype", b"<html"], "a web page. Download the raw file."),
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_COMMENT = re.compile(r"#(\s|#|$)")

# Empty cells and a spreadsheet's error values. These are never a class name.
ERROR_CELLS = frozenset(
    ["", "#n/a", "#nv", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#wert!"]
)
# These usually mean a missing value, but among other words they may be a class name.
PLACEHOLDERS = frozenset(["na", "n/a", "nan", "<na>", "null", "none", "?", "-", "\u2013", "\u2014", "\\n"])
BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0", "wahr": "1", "falsch": "0"}
# Not Unicode's NFKC, which would turn 10² into 102.
_TO_ASCII = {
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

_MAX_ROWS_ABOVE_HEADER = 50
_ROWS_FOR_KINDS = 20
# Only this many cells are Python strings at a time. The rest are kept joined, at about the file's size.
_CELLS_AT_A_TIME = 1 << 18
_MAX_TOTALS_ROWS = 8
_TOTALS = re.compile(
    r"((grand |sub-?)?total[es]?|sum|summe|gesamt|average|mean|合计|总计|合計|итого) ?:?", re.IGNORECASE
)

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


class Column(NamedTuple):
    """A view of one column of a table. `str` gives its name for a message, even if that can't be decoded."""

    table: "Table"
    position: int

    def __str__(self) -> str:
        return self.header.encode(errors="replace").decode() or str(self.position + 1)

    @property
    def header(self) -> str:
        return self.table.names[self.position]

    @property
    def kind(self) -> str:
        return self.table.kinds[self.position]

    def name(self) -> str:
        """The name by which `Table.column` finds it."""
        self.table.check_decoded(self.header, self.table.first_line)
        return str(self)

    def is_empty(self) -> bool:
        return not any(piece.strip() for piece in self.table.pieces[self.position])

    def is_plain(self) -> bool:
        """Whether it has only digits, signs and decimal marks."""
        return False

    def peek(self) -> list[str]:
        """The first cells, as they are."""
        return self.table.pieces[self.position][0].split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]

    def text(self) -> str:
        """The cells, one a line."""
        text = "\n".join(self.table.pieces[self.position])
        if not text.isascii() and (found := _UNDECODED.search(text)):
            row = _row_of(found)
            self.table.check_decoded(text.split("\n")[row], int(self.table.lines[row]))
        return text

    def cells(self, errors: str = "strict") -> list[str]:
        if errors == "replace":
            return _UNDECODED.sub("\ufffd", "\n".join(self.table.pieces[self.position])).split("\n")
        return self.text().split("\n")

    def error(self, row: int, problem: str) -> InputError:
        """An error that quotes a cell. `problem` continues the sentence after "which"."""
        cell = repr(self.cells()[row][:60])[1:-1]
        return InputError(f'{self.table.place(row)}: column {self} has "{cell}", which {problem}')


class Table:
    """A CSV file's columns, as text. Titles, comments, repeated headers and totals are left out.

    To find the header, it looks for the `known` names, which the settings or the model expect, and for the
    `usual` ones, which headers often have. Without a header, the columns are called 1, 2, 3...
    """

    def __init__(self, path: Path, encoding: str | None, known: Sequence[str], usual: Sequence[str]) -> None:
        self.path = path
        try:
            with retry_if_locked(lambda: path.open("rb")) as raw, _as_text(raw, path, encoding) as file:
                self._encoding = file.encoding.removesuffix("-sig")
                self.separator, rows = read_rows(file, path)
                first_rows = self._read_header(list(islice(rows, _SAMPLE_LINES)), known, usual)
                self._store(self._data_rows(first_rows, rows))
        except UnicodeError:
            hint = 'Set data.args.encoding, or save the table as "CSV UTF-8".'
            raise InputError(f"{path}: is cut short, or not text in {self._encoding}. {hint}") from None
        except OSError as error:
            raise InputError(f"{path}: {why_unreadable(error)}") from None
        if not len(self.lines):
            raise InputError(f"{path}: has a header, but no rows below it. Fill it, or name another table.")
        if self._skipped_lines:
            lines = join_names(sorted(self._skipped_lines))
            log.warning("%s: titles, comments and totals are left out: line %s.", path, lines)

    def _read_header(self, sample: list[_Row], known: Sequence[str], usual: Sequence[str]) -> list[_Row]:
        """Find the columns' names and kinds. Return the sample's rows of data."""
        if not sample:
            raise InputError(f"{self.path}: is empty. Fill it, or name another table.")
        rows = [cells for _, cells in sample]
        self.kinds = _column_kinds(rows)
        top, self.has_header = _find_top(rows, self.kinds, known, usual)
        if self.has_header:
            self.names = [" ".join(cell.split()) for cell in rows[top][: _filled_width(rows[top])]]
            # As NumPy writes a header.
            self.names[0] = re.sub(r"^# (?=\S)", "", self.names[0])
            self.kinds += ["text"] * (len(self.names) - len(self.kinds))
        else:
            top = _top_without_header(self.path, sample, top, self.kinds)
            self.names = [str(n + 1) for n in range(len(self.kinds))]
        self.first_line, self._skipped_lines = sample[top][0], [line for line, _ in sample[:top]]
        return sample[top + self.has_header :]

    def _data_rows(self, first_rows: list[_Row], more: Iterator[_Row]) -> Iterator[_Row]:
        width, header = len(self.names), [name.casefold() for name in self.names]
        longest: float = math.inf
        # If the last cell may be empty, a surplus separator would shift the other cells unnoticed.
        if any(_filled_width(cells) < width for _, cells in first_rows):
            longest = mode(len(cells) for _, cells in first_rows)
        for line, cells in chain(first_rows, more):
            column, first = next((n, cell.strip()) for n, cell in enumerate(cells) if cell.strip())
            if self.has_header and column < width and first.casefold().removeprefix("# ") == header[column]:
                again = [" ".join(cell.split()).casefold() for cell in cells[1:width]]
                if again == header[1:]:
                    continue
            is_remark = first[0] == "#" and _COMMENT.match(first) and _filled_width(cells) < max(2, width)
            if is_remark or (_TOTALS.fullmatch(first) and self._is_totals_row(first, column, cells)):
                self._skipped_lines.append(line)
            elif len(cells) == width:
                yield line, cells
            elif _filled_width(cells) <= width < len(cells) <= longest:
                yield line, cells[:width]
            else:
                raise self._wrong_width(line, cells)

    def _is_totals_row(self, word: str, column: int, cells: list[str]) -> bool:
        has_gaps = len(cells) < len(self.names) or not all(map(str.strip, cells[: len(self.names)]))
        is_out_of_place = self.kinds[column : column + 1] != ["text"]
        return is_out_of_place or ("total" in word.lower() and has_gaps)

    def _wrong_width(self, line: int, cells: list[str]) -> InputError:
        if self.separator == "|":
            # In GBK, the second byte of a character may be that of the bar.
            self.check_decoded("|".join(cells), line)
        problem = f"has {len(cells)} cell(s), but the table has {len(self.names)} columns"
        if len(cells) > len(self.names):
            hint = "Put a cell that holds the separator in quotes, or name every column in the header."
        else:
            hint = "Complete the row, or delete it if it is a note."
        return InputError(f"{self.path}:{line}: {problem}. {hint}")

    def _store(self, rows: Iterator[_Row]) -> None:
        # For each column: runs of its cells, one a line.
        self.pieces: list[list[str]] = [[] for _ in self.names]
        lines, pending, seen = array("q"), list[list[str]](), Counter[str]()
        for line, cells in rows:
            lines.append(line)
            pending.append(cells)
            seen[_totals_word(cells)] += 1
            if (len(pending) - _MAX_TOTALS_ROWS) * len(cells) > _CELLS_AT_A_TIME:
                self._join(pending[:-_MAX_TOTALS_ROWS])
                del pending[:-_MAX_TOTALS_ROWS]
        # "average" is an ordinary value where other rows have it too.
        while pending and (word := _totals_word(pending[-1])) and seen[word] == 1:
            pending.pop()
            self._skipped_lines.append(lines.pop())
        self._join(pending)
        self.lines = np.array(lines, np.int64)

    def _join(self, rows: list[list[str]]) -> None:
        for pieces, cells in zip(self.pieces, zip(*rows, strict=True), strict=bool(rows)):
            text = "\n".join(map(str.strip, cells))
            if text.count("\n") >= len(cells):
                text = "\n".join(" ".join(cell.split()) for cell in cells)
            pieces.append(text)

    def check_decoded(self, text: str, line: int) -> None:
        """Refuse text with undecodable bytes. They are kept until now, as their column may never be read."""
        if not _UNDECODED.search(text):
            return
        readings = []
        for other in "cp1252", "gbk":
            with suppress(UnicodeError):
                reading = text.encode(self._encoding, "surrogateescape").decode(other)
                readings.append(f'"{reading[:40]}" as {other}')
        problem = f"has text that is not in the encoding {self._encoding}"
        preview = f" It would read {', or '.join(readings)}." if readings else ""
        hint = 'Set data.args.encoding to the one it is in, or save the table as "CSV UTF-8".'
        raise InputError(f"{self.path}:{line}: {problem}.{preview} {hint}")

    def place(self, row: int) -> str:
        """A row's file and line."""
        return f"{self.path}:{self.lines[row]}"

    def columns(self) -> list[Column]:
        return [Column(self, position) for position in range(len(self.names))]

    @cached_property
    def _by_name(self) -> dict[tuple[bool, str], list[int]]:
        """The columns by (True, exact name) and by (False, normalised name)."""
        columns: dict[tuple[bool, str], list[int]] = {}
        for column, name in enumerate(self.names):
            for key in (True, name or str(column + 1)), (False, normalize_name(name)):
                columns.setdefault(key, []).append(column)
        return columns

    def find(self, name: str) -> Column | None:
        """The column of this name, or None. An exact match comes before a loose one."""
        found = self._by_name.get((True, name)) or self._by_name.get((False, normalize_name(name)), [])
        if len(found) > 1:
            places = " and ".join(str(column + 1) for column in found[:2])
            raise InputError(f"{self.path}: columns {places} are both called {name}. Rename one.")
        return Column(self, found[0]) if found else None

    def column(self, name: str, key: str | None = None) -> Column:
        """Like `find`, but raise if there is none. `key` is the setting that names the column."""
        if found := self.find(name):
            return found
        # A name that is not ASCII may be among those that can't be decoded.
        names = [str(column) if name.isascii() else column.name() for column in self.columns()]
        hint = suggestion(name, names) or f"Its columns are: {join_names(names)}."
        if not self.has_header:
            hint = f"It seems to have no header, so its columns are called 1 to {len(names)}."
        if key:
            raise SettingError(key, f"names the column {name}, which {self.path} does not have. {hint}")
        raise InputError(f"{self.path}: has no column {name}, which the training table has. {hint}")


def _totals_word(cells: list[str]) -> str:
    first = next(filter(None, map(str.strip, cells)))
    return first.casefold() if _TOTALS.fullmatch(first) else ""


def _as_text(file: io.BufferedReader, path: Path, encoding: str | None) -> io.TextIOWrapper:
    head = file.peek(32)
    for mark, what in _OTHER_FORMATS.items():
        if head.startswith(mark):
            raise InputError(f"{path}: is no text table, but {what}")
    # A byte order mark overrides the setting, which may have been meant for another file.
    marked = json.detect_encoding(head[:4])
    return io.TextIOWrapper(file, (marked == "utf-8" and encoding) or marked, "surrogateescape", newline="")


def read_rows(file: io.TextIOWrapper, path: Path) -> tuple[str, Iterator[_Row]]:
    """Return the separator, and an iterator over the rows that are not empty."""
    lines = read_lines(file, path)
    sample = list(islice(lines, _SAMPLE_LINES))
    if declared := re.match(r'"?sep=([^"\r\n])', "".join(sample[:1]), re.IGNORECASE):
        separator, sample[0] = declared[1], "\n"
    else:
        separator = _guess_separator([line for line in sample if not _COMMENT.match(line)] or sample)
    return separator, _parse_rows(chain(sample, lines), separator, path)


def read_lines(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            problem = f"has over {MAX_LINE_LENGTH:,} characters, the limit for a line"
            raise InputError(f"{path}:{number}: {problem}. Check that it is a table, or save it as an array.")
        # Concatenated files keep their byte order marks, and old Windows tools end a file with Ctrl+Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def _guess_separator(sample: list[str]) -> str:
    def score(separator: str) -> float:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
            widths.update(len(row) for row in rows if any(map(str.strip, row)))
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0.0)

    # A quarter of the rows must agree: in a table of one column, a few names may have a comma.
    return max(_SEPARATORS, key=lambda separator: share if (share := score(separator)) > 0.25 else 0.0)


def _parse_rows(lines: Iterable[str], separator: str, path: Path) -> Iterator[_Row]:
    after_quote = re.compile(rf'" +(?={re.escape(separator)}|\r?$)')
    tidy = (after_quote.sub('"', line) if '" ' in line else line for line in lines)
    # Strict, or a stray quote would swallow the rows after it.
    reader = csv.reader(tidy, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = "a quote that is not closed at the end of its cell"
        if "field limit" in str(error):
            problem = f"a cell of over {csv.field_size_limit():,} characters, or a quote that is not closed"
        hint = 'Put such a cell in quotes, and write each quote inside it twice: "a ""b"" c".'
        raise InputError(f"{path}:{line}: has {problem}. {hint}") from None


def _filled_width(cells: Sequence[str]) -> int:
    """The number of cells, up to the last that is not empty."""
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1].strip()), 0)


def _column_kinds(rows: list[list[str]]) -> list[str]:
    """For each column: "number", "file" or "text", going by the lower rows, which are surely data."""
    lower = [cells for cells in rows[len(rows) // 2 :] if not _COMMENT.match(cells[0])] or rows[-1:]
    lower = [cells for cells in lower if _filled_width(cells) > 1] or lower
    kinds = []
    for n in range(max(multimode(map(_filled_width, lower)))):
        column = [cells[n] for cells in lower[:_ROWS_FOR_KINDS] if n < len(cells)]
        count = Counter(_cell_kind(cell) for cell in column if not is_missing(cell))
        kinds.append(next((one for one in ("number", "file") if 2 * count[one] >= count.total() > 0), "text"))
    return kinds


def _find_top(
    rows: list[list[str]], kinds: list[str], known: Sequence[str], usual: Sequence[str]
) -> tuple[int, bool]:
    """Find the table's first row, below any titles and comments, and tell whether it is a header."""
    header_names = {normalize_name(name) for name in [*known, *usual] if not looks_like_number(name)}
    top, best = None, (0, 0)
    for place, cells in enumerate(rows[:_MAX_ROWS_ABOVE_HEADER]):
        count = sum(bool(cell.strip()) for cell in cells)
        is_narrow = _filled_width(cells) < len(kinds) or count < min(2, len(kinds) - 1)
        if is_narrow or (place + 1 < len(rows) and _is_wide_comment(cells, rows[place + 1], kinds)):
            continue
        hits = _count_header_names(cells, rows[place + 1 :], header_names)
        is_first_header = top is None and _is_unusual_header(cells, rows[place + 1 :], kinds, known)
        if not (hits or _text_over_data(cells, kinds) or is_first_header):
            if top is None:
                return place, False
            if set(kinds) != {"text"} or best[0]:
                break
        elif (hits, count) > best:
            top, best = place, (hits, count)
    return top or 0, top is not None


def _cell_kind(cell: str) -> str:
    return "number" if looks_like_number(cell) else "file" if is_image_name(cell.strip()) else "text"


def _is_wide_comment(cells: list[str], following: list[str], kinds: list[str]) -> bool:
    """A comment whose commas happen to give it the table's width."""
    is_last_above_data = not _COMMENT.match(following[0]) and not _text_over_data(following, kinds)
    return bool(_COMMENT.match(cells[0])) and cells[0].strip() != "#" and not is_last_above_data


def _count_header_names(cells: list[str], below: list[list[str]], header_names: set[str]) -> int:
    """Count the cells that are typical column names. A class may be called y too, but then it recurs."""
    found = {n: name for n, cell in enumerate(cells) if (name := normalize_name(cell)) in header_names}
    if not found:
        return 0
    # The header itself may be repeated further down.
    others = [row for row in below if [*map(normalize_name, row[:3])] != [*map(normalize_name, cells[:3])]]
    return sum(all(row[n : n + 1] != [cells[n]] for row in others) for n in found)


def _text_over_data(cells: list[str], kinds: list[str]) -> bool:
    """Whether the row has text in most columns that otherwise hold numbers or files."""
    pairs = [(cell, kind) for cell, kind in zip(cells, kinds, strict=False) if kind != "text"]
    odd = [_cell_kind(cell) == "text" for cell, _ in pairs if not is_missing(cell)]
    return 2 * sum(odd) >= len(odd) > 0


def _is_unusual_header(
    cells: list[str], below: list[list[str]], kinds: list[str], known: Sequence[str]
) -> bool:
    """Whether it is a header, though it has no text above numbers to give it away."""
    names = [cell.strip() for cell in cells if cell.strip()]
    # pandas numbers the columns that nobody named.
    are_numbered = len(names) > 2 and names == [str(n) for n in range(len(names))]
    are_positions = all(name.isdecimal() and 0 < int(name) <= len(cells) + 1 for name in known)
    are_known = not are_positions and set(known) <= set(names)
    return are_numbered or are_known or set(kinds) == {"text"} or _is_scale(cells, below, kinds)


def _is_scale(cells: list[str], below: list[list[str]], kinds: list[str]) -> bool:
    """Whether it has years or wavelengths in order, beside a word that is none of the classes below it."""
    steps = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    if len(set(steps)) < max(3, len(steps)) or steps not in (sorted(steps), sorted(steps, reverse=True)):
        return False
    columns = (
        (n, [row[n] for row in below if n < len(row)]) for n, kind in enumerate(kinds) if kind == "text"
    )
    return any(cells[n] not in others and 2 * len(set(others)) <= len(others) > 0 for n, others in columns)


def _top_without_header(path: Path, sample: list[_Row], top: int, kinds: list[str]) -> int:
    """Move `top` up over short rows of data, which are kept or refused, never dropped as titles."""
    for place, (line, cells) in reversed(list(enumerate(sample[:top]))):
        if sum(bool(cell.strip()) for cell in cells) > 1 and not _COMMENT.match(cells[0]):
            if _text_over_data(cells, kinds):
                problem = f"{_filled_width(cells)} names, but line {sample[top][0]} has {len(kinds)} cells"
                hint = "Give every column a name, and put cells that hold the separator in quotes."
                raise InputError(f"{path}:{line}: has {problem}. {hint}")
            top = place
    return top


class _Digits(NamedTuple):
    # One number a line, with no percent or currency sign. A missing one is empty.
    text: str
    are_percent: bool
    # The decimal mark, if a number in the column shows it.
    point: str | None


def parse_numbers(columns: Sequence[Column], decimal: str | None) -> dict[Column, Values]:
    """Parse each column. An empty cell, or one such as #N/A, gives NaN."""
    digits = {column: _column_digits(column) for column in columns}
    shown = {one.point for one in digits.values() if one.point}
    elsewhere = shown.pop() if len(shown) == 1 else None
    values = {}
    for column, (text, are_percent, point) in digits.items():
        point = point or _decide_decimal_mark(column, text, decimal, elsewhere)
        values[column] = _column_values(column, text, are_percent, point)
    return values


def is_missing(cell: str) -> bool:
    word = cell.strip().lower()
    return word in ERROR_CELLS or word in PLACEHOLDERS


def looks_like_number(cell: str) -> bool:
    return _parse_formatted(cell.translate(_TO_ASCII).strip()) is not None


def _parse_formatted(cell: str) -> tuple[str, str] | None:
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


def _column_digits(column: Column) -> _Digits:
    text, are_percent = column.text(), False
    if _HAS_FORMATTING.search(text):
        text, are_percent = _strip_formatting(column, text.translate(_TO_ASCII).split("\n"))
    # These quick tests spare most columns the slow search.
    may_show = {".": "." in text or "," in text, ",": "," in text or re.search(r"\.\d+[. ']", text)}
    proofs = {p: found for p in _OTHER_MARK if may_show[p] and (found := _ONLY_WITH[p].search(text))}
    if len(proofs) > 1:
        first, second = sorted(map(_row_of, proofs.values()))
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
        if not (found := _parse_formatted(cell)):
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
    raise column.error(_row_of(found), f"may mean {readings}. {hint}")


def _column_values(column: Column, text: str, are_percent: bool, point: str) -> Values:
    values, grouping = None, f"{_OTHER_MARK[point]}' "
    if not any(mark in text for mark in grouping):
        with suppress(ValueError):
            values = _floats(text.replace(point, "."), are_percent)
    if values is None:
        if wrong := _NOT_WITH[point].search(text):
            raise _not_a_number(column, _row_of(wrong))
        values = _floats(text.translate(str.maketrans(point, ".", grouping)), are_percent)
    if np.isinf(values).any():
        raise column.error(int(np.isinf(values).argmax()), "is too large. Correct it.")
    return values


def _floats(text: str, are_percent: bool) -> Values:
    cells = text.split("\n")
    if are_percent:
        # As text, since 1.1 / 100 is not quite 0.011.
        parts = (cell.lower().partition("e") for cell in cells)
        cells = [digits and f"{digits}e{int(power[:9] or 0) - 2}" for digits, _, power in parts]
    if "" in cells:
        cells = [cell or "nan" for cell in cells]
    return np.fromiter(map(float, cells), np.float64, len(cells))


def _row_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start())


def _not_a_number(column: Column, row: int) -> InputError:
    if row == 0 and column.table.has_header:
        hint = "Write a plain number; if this row holds units or more names, delete it."
    else:
        hint = "Write a plain number, or name the column in data.args.categories or data.args.ignore."
    return column.error(row, f"is not a number. {hint}")
