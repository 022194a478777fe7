"""Parses a CSV file as spreadsheets save it: encoding, separator, header and numbers.

pyarrow reads the bulk. The `csv` module reads the top, and any stretch that holds more than plain rows, as it
knows each row's line, and refuses a stray quote.
"""

import csv
import io
import json
import logging
import math
import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, compress, islice
from operator import not_
from pathlib import Path
from statistics import mode, multimode
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from framework.data.image_files import is_image_name
from framework.data.listing import MAX_THREADS, cpu_share, join_names, normalize_name
from framework.data.sources.cells import (
    Block,
    is_missing,
    joined,
    looks_like_number,
    plain_numbers,
)
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import retry_if_locked, why_unreadable

log = logging.getLogger("crosstrain")

# The line where a row starts, and its cells.
_Row = tuple[int, list[str]]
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
    b"\x93NUMPY": "a NumPy array. Set data.source=arrays.",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`.",
    **dict.fromkeys([b"<!DOCTYPE", b"<!doctype", b"<html"], "a web page. Download the raw file."),
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_COMMENT = re.compile(r"#(\s|#|$)")

_MAX_ROWS_ABOVE_HEADER = 50
_ROWS_FOR_KINDS = 20
# Only this many cells are Python strings at a time. The rest are kept joined, at about the file's size.
_CELLS_AT_A_TIME = 1 << 18
_MAX_TOTALS_ROWS = 8
# pyarrow gets this many characters at a time.
_BLOCK_LENGTH = 1 << 21
_TOTALS = re.compile(
    r"((grand |sub-?)?total[es]?|sum|summe|gesamt|average|mean|合计|总计|合計|итого) ?:?", re.IGNORECASE
)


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
        """Whether it holds only gaps and bare numbers, which are in `Table.values` already."""
        return self.position in self.table.numeric

    def peek(self) -> list[str]:
        """The first cells, as they are."""
        return self.table.pieces[self.position][0].split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]

    def text(self, errors: str = "strict") -> str:
        """The cells, one a line."""
        self.table.restore_text([self])
        text = "\n".join(self.table.pieces[self.position])
        if not text.isascii() and (found := _UNDECODED.search(text)):
            if errors == "replace":
                return _UNDECODED.sub("\ufffd", text)
            row = row_of(found)
            self.table.check_decoded(text.split("\n")[row], int(self.table.lines[row]))
        return text

    def cells(self, errors: str = "strict") -> list[str]:
        return self.text(errors).split("\n")

    def error(self, row: int, problem: str) -> InputError:
        """An error that quotes a cell. `problem` continues the sentence after "which"."""
        cell = repr(self.cells()[row][:60])[1:-1]
        return InputError(f'{self.table.place(row)}: column {self} has "{cell}", which {problem}')


class Table:
    """A CSV or Parquet file's columns. Titles, comments, repeated headers and totals are left out.

    To find the header, it looks for the `known` names, which the settings or the model expect, and for the
    `usual` ones, which headers often have. Without a header, the columns are called 1, 2, 3...

    A column of plain numbers keeps only its first cells as text, unless it `needs_text`.
    """

    def __init__(
        self,
        path: Path,
        encoding: str | None,
        known: Sequence[str],
        usual: Sequence[str],
        needs_text: Callable[[Column], bool],
        is_quiet: bool = False,
    ) -> None:
        self.path, self._needs_text = path, needs_text
        self._read_again = partial(Table, path, encoding, known, usual, is_quiet=True)
        self._values, self._lines, self._skipped_lines = bytearray(), array("q"), list[int]()
        # Whether a number's text had a point, which may yet turn out to separate thousands.
        self.has_points = False
        try:
            with retry_if_locked(lambda: path.open("rb")) as raw:
                if raw.peek(5).startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
                    self._read_parquet(raw)
                else:
                    with _as_text(raw, path, encoding) as file:
                        self._read_csv(file, known, usual)
        except UnicodeError:
            hint = 'Set data.args.encoding, or save the table as "CSV UTF-8".'
            raise InputError(f"{path}: is cut short, or not text in {self._encoding}. {hint}") from None
        except OSError as error:
            raise InputError(f"{path}: {why_unreadable(error)}") from None
        if not self._lines:
            raise InputError(f"{path}: has a header, but no rows below it. Fill it, or name another table.")
        self.lines = np.array(self._lines, np.int64)
        # Rows by columns. The columns that are not `numeric` hold NaN until they are parsed.
        self.values = np.frombuffer(self._values, np.float64).reshape(len(self.lines), -1)
        if self._skipped_lines and not is_quiet:
            lines = join_names(sorted(self._skipped_lines))
            log.warning("%s: titles, comments and totals are left out: line %s.", path, lines)

    def _begin_columns(self, can_read_again: bool) -> None:
        # For each column: runs of its cells, one a line. Those that are `_cut_short` have only the first.
        self.pieces: list[list[str]] = [[] for _ in self.names]
        self.numeric = {
            one.position for one in self.columns() if can_read_again and not self._needs_text(one)
        }
        self._cut_short = set[int]()

    def _append(self, block: Block, lines: ArrayLike) -> None:
        if self._lines:
            self._cut_short |= self.numeric
        self._cut_short |= set(range(len(self.names))) - set(block.texts)
        for position, text in block.texts.items():
            if position not in self._cut_short:
                self.pieces[position].append(text)
            numbers = plain_numbers(text) if position in self.numeric else None
            if numbers is None or (not self._lines and np.isnan(numbers).all()):
                self.numeric.discard(position)
            else:
                block.values[:, position] = numbers
                if "." in text:
                    self.has_points = True
        self._values += block.values.data
        self._lines.frombytes(np.asarray(lines, np.int64).tobytes())

    def restore_text(self, columns: Collection[Column]) -> None:
        """Read the file again, if the text of any of these columns was not kept."""
        if not (wanted := self._cut_short & {column.position for column in columns}):
            return
        wanted |= self._cut_short - self.numeric
        again = self._read_again(lambda column: column.position in wanted)
        if again.names != self.names or not np.array_equal(again.lines, self.lines):
            raise InputError(f"{self.path}: changed while it was read. Try again.")
        for position in wanted:
            self.pieces[position] = again.pieces[position]
        self._cut_short -= wanted

    def _read_parquet(self, file: io.BufferedReader) -> None:
        from framework.data.sources.arrow_reader import open_parquet, parquet_block

        self.separator, self.has_header, self.first_line = ",", True, 1
        with open_parquet(file, self.path) as (names, batches):
            self.names = [" ".join(name.split()) for name in names]
            self._begin_columns(can_read_again=True)
            for batch in batches:
                # The first rows show what each column holds, so they all come as text, as a CSV file's do.
                top = 0 if self._lines else _SAMPLE_LINES
                for rows, numeric in (batch[:top], set[int]()), (batch[top:], self.numeric):
                    if len(rows):
                        # Each gets the line that it would have there, too.
                        self._append(
                            parquet_block(rows, numeric), np.arange(len(rows)) + len(self._lines) + 2
                        )
        self.has_points = False
        if self._lines:
            self.kinds = _column_kinds(
                [list(row) for row in zip(*map(Column.peek, self.columns()), strict=True)]
            )
            self.kinds += ["text"] * (len(self.names) - len(self.kinds))

    def _read_csv(self, file: io.TextIOWrapper, known: Sequence[str], usual: Sequence[str]) -> None:
        self._encoding, lines = file.encoding.removesuffix("-sig"), Lines(file, self.path)
        self.separator, rows = read_rows(lines)
        first_rows = self._read_header(list(islice(rows, _SAMPLE_LINES)), known, usual)
        self._begin_columns(file.seekable())
        self._longest_row: float = math.inf
        # If the last cell may be empty, a surplus separator would shift the other cells unnoticed.
        if any(_filled_width(cells) < len(self.names) for _, cells in first_rows):
            self._longest_row = mode(len(cells) for _, cells in first_rows)
        pending, seen = list[_Row](), Counter[str]()

        def take(more: Iterable[_Row]) -> None:
            for line, cells in self._data_rows(more):
                pending.append((line, cells))
                seen[_totals_word(cells)] += 1
                if (len(pending) - _MAX_TOTALS_ROWS) * len(cells) > _CELLS_AT_A_TIME:
                    self._append_rows(pending[:-_MAX_TOTALS_ROWS])
                    del pending[:-_MAX_TOTALS_ROWS]

        take(chain(first_rows, more := list(islice(rows, _SAMPLE_LINES))))
        if len(more) == _SAMPLE_LINES:
            # The first rows show which columns hold numbers. The last may yet turn out to be totals.
            self._append_rows(pending[:-_MAX_TOTALS_ROWS])
            del pending[:-_MAX_TOTALS_ROWS]
        for text, block in lines.blocks(self._parse_block):
            if block and self._lines:
                self._append_rows(pending)
                pending.clear()
                self._append(block, np.arange(len(block.values)) + lines.count + 1)
                lines.count += len(block.values)
            else:
                lines.put_back(text)
                take(iter(lambda: next(rows, None) if lines.ahead else None, None))
        # "average" is an ordinary value where other rows have it too.
        while pending and (word := _totals_word(pending[-1][1])) and seen[word] == 1:
            self._skipped_lines.append(pending.pop()[0])
        self._append_rows(pending)

    def _append_rows(self, rows: list[_Row]) -> None:
        if rows:
            lines, cells = zip(*rows, strict=True)
            texts = dict(enumerate(map(joined, zip(*cells, strict=True))))
            self._append(Block(np.full((len(rows), len(texts)), np.nan), texts), lines)

    def _parse_block(self, text: str) -> Block | None:
        """Runs in other threads. None if there may be a row that `_data_rows` would refuse or leave out."""
        from framework.data.sources.arrow_reader import parse_block

        block = parse_block(text, self.separator, len(self.names), self.numeric.copy())
        if block is None or len(text) > MAX_LINE_LENGTH:
            return None
        if not self.has_points and text.count(".") > sum(one.count(".") for one in block.texts.values()):
            self.has_points = True
        # Such a row shows by its first cell that is not empty.
        is_blank = np.ones(len(block.values), np.bool_)
        for position, (name, values) in enumerate(zip(self.names, block.values.T, strict=True)):
            header = name.casefold() if self.has_header and name else "#"
            if position in block.texts:
                cells = block.texts[position].casefold().split("\n")
                first = set(compress(cells, is_blank.tolist()))
                if header in first or any(map(_COMMENT.match, first)) or any(map(_TOTALS.fullmatch, first)):
                    return None
                is_blank &= np.fromiter(map(not_, cells), np.bool_, len(cells))
            elif (number := plain_numbers(header)) is not None and (values[is_blank] == number).any():
                return None
            else:
                is_blank &= np.isnan(values)
            if not is_blank.any():
                return block
        return None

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

    def _data_rows(self, rows: Iterable[_Row]) -> Iterator[_Row]:
        width, header = len(self.names), [name.casefold() for name in self.names]
        for line, cells in rows:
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
            elif _filled_width(cells) <= width < len(cells) <= self._longest_row:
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


class Lines(Iterator[str]):
    """A file's lines, which can also be taken a block at a time."""

    def __init__(self, file: io.TextIOWrapper, path: Path) -> None:
        self._file, self.path = file, path
        # How many have been taken, and those that were put back.
        self.count, self.ahead = 0, deque[str]()
        # What follows those: text that has been read ahead, to be parsed in other threads.
        self._blocks = deque[tuple[str, Future[Block | None]]]()

    def __next__(self) -> str:
        if self._blocks and not self.ahead:
            self.put_back(self._blocks.popleft()[0])
        line = self.ahead.popleft() if self.ahead else self._file.readline(MAX_LINE_LENGTH + 1)
        if not line:
            raise StopIteration
        self.count += 1
        if len(line) > MAX_LINE_LENGTH:
            problem = f"has over {MAX_LINE_LENGTH:,} characters, the limit for a line"
            hint = "Check that it is a table, or save it as an array."
            raise InputError(f"{self.path}:{self.count}: {problem}. {hint}")
        # Concatenated files keep their byte order marks, and old Windows tools end a file with Ctrl+Z.
        return line.lstrip("\ufeff").removesuffix("\x1a")

    def blocks(self, parse: Callable[[str], Block | None]) -> Iterator[tuple[str, Block | None]]:
        """The rest, many lines at a time, each time parsed. The caller must count them, or put them back."""
        threads = min(cpu_share(), MAX_THREADS)
        with ThreadPoolExecutor(threads, "table") as pool:
            while True:
                while len(self._blocks) < 2 * threads and (text := self._file.read(_BLOCK_LENGTH)):
                    text += self._file.readline(MAX_LINE_LENGTH + 1)
                    self._blocks.append((text, pool.submit(parse, text)))
                if not self._blocks:
                    return
                text, parsed = self._blocks.popleft()
                yield text, parsed.result()

    def put_back(self, text: str) -> None:
        self.ahead.extend(io.StringIO(text, newline=""))


def read_rows(lines: Lines) -> tuple[str, Iterator[_Row]]:
    """Return the separator, and an iterator over the rows that are not empty."""
    sample = list(islice(lines, _SAMPLE_LINES))
    if declared := re.match(r'"?sep=([^"\r\n])', "".join(sample[:1]), re.IGNORECASE):
        separator, sample[0] = declared[1], "\n"
    else:
        separator = _guess_separator([line for line in sample if not _COMMENT.match(line)] or sample)
    lines.count = 0
    lines.ahead.extend(sample)
    return separator, _parse_rows(lines, separator)


def _guess_separator(sample: list[str]) -> str:
    def score(separator: str) -> float:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
            widths.update(len(row) for row in rows if any(map(str.strip, row)))
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0.0)

    # A quarter of the rows must agree: in a table of one column, a few names may have a comma.
    return max(_SEPARATORS, key=lambda separator: share if (share := score(separator)) > 0.25 else 0.0)


def _parse_rows(lines: Lines, separator: str) -> Iterator[_Row]:
    after_quote = re.compile(rf'" +(?={re.escape(separator)}|\r?$)')
    tidy = (after_quote.sub('"', line) if '" ' in line else line for line in lines)
    # Strict, or a stray quote would swallow the rows after it.
    reader = csv.reader(tidy, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = lines.count + 1
    except csv.Error as error:
        problem = "a quote that is not closed at the end of its cell"
        if "field limit" in str(error):
            problem = f"a cell of over {csv.field_size_limit():,} characters, or a quote that is not closed"
        hint = 'Put such a cell in quotes, and write each quote inside it twice: "a ""b"" c".'
        raise InputError(f"{lines.path}:{line}: has {problem}. {hint}") from None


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
    # Whoever gives columns by their numbers knows that the table has no header.
    is_all_text = set(kinds) == {"text"} and not (are_positions and set(known) - set(names))
    return are_numbered or are_known or is_all_text or _is_scale(cells, below, kinds)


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


def row_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start())
