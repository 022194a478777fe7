"""A table's file as rows of cells, whatever its encoding, line ends and separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

from framework.config.encoding import encoding_of
from framework.host.errors import InputError
from framework.host.files import patiently, why_unreadable

# The line where it starts, and its cells.
Row = tuple[int, list[str]]

SAMPLE_LINES, LONGEST_LINE = 200, 2**24
# The comma is last, as it loses a tie: it may be the decimal mark of the others.
_SEPARATORS = "\t;|,"
_SAVE = 'Open it in a spreadsheet program, and save it as "CSV UTF-8".'
_OTHER_FORMATS = {
    b"PK\x03\x04": f"an Excel workbook (.xlsx) or another zip file. {_SAVE}",
    b"\xd0\xcf\x11\xe0": f"an Excel workbook (.xls). {_SAVE}",
    b"\x1f\x8b": "compressed with gzip. Unpack it.",
    b"PAR1\x15": "a Parquet file. Convert it to CSV.",
    b"\x93NUMPY": "a NumPy array. Set data.source=arrays.",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`.",
    **dict.fromkeys([b"<!DOCTYPE", b"<!doctype", b"<html"], "a web page. Download the raw file."),
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_COMMENT = re.compile(r"#(\s|#|$)")


def open_text(path: Path, encoding: str | None) -> io.TextIOWrapper:
    """Bytes that don't fit the encoding are kept for `check_decoded`: their column may never be read."""
    try:
        file = patiently(lambda: path.open("rb"))
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)}") from None
    head = file.peek(32)
    for mark, what in _OTHER_FORMATS.items():
        if head.startswith(mark):
            file.close()
            raise InputError(f"{path}: is no text table, but {what}")
    # A byte order mark knows better than a setting, which was made for another file, perhaps.
    marked = encoding_of(head[:4])
    return io.TextIOWrapper(file, (marked == "utf-8" and encoding) or marked, "surrogateescape", newline="")


def is_decoded(text: str) -> bool:
    return text.isascii() or not _UNDECODED.search(text)


def check_decoded(text: str, place: str, encoding: str) -> None:
    if is_decoded(text):
        return
    readings = []
    for other in "cp1252", "gbk":
        with suppress(UnicodeError):
            readings.append(f'"{text.encode(encoding, "surrogateescape").decode(other)[:40]}" as {other}')
    hint = f" It would read {', or '.join(readings)}." if readings else ""
    cure = 'Set data.args.encoding to the one it is in, or save the table as "CSV UTF-8".'
    raise InputError(f"{place}: has text that is not in the encoding {encoding}.{hint} {cure}")


def rows_of(file: io.TextIOWrapper, path: Path) -> tuple[str, Iterator[Row]]:
    """The separator, and every row that is not empty."""
    # Joined files keep their marks, and old Windows tools end one with Ctrl+Z.
    lines = (line.lstrip("\ufeff").removesuffix("\x1a") for line in _lines(file, path))
    sample = list(islice(lines, SAMPLE_LINES))
    if told := re.match(r'"?sep=([^"\r\n])', "".join(sample[:1]), re.IGNORECASE):
        separator, sample[0] = told[1], "\n"
    else:
        separator = _separator([line for line in sample if not is_comment(line)] or sample)
    return separator, _rows(chain(sample, lines), separator, path)


def _lines(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            problem = f"has over {LONGEST_LINE:,} characters, the limit for a line"
            raise InputError(f"{path}:{number}: {problem}. Check that it is a table, or save it as an array.")
        yield line


def is_comment(text: str) -> bool:
    return _COMMENT.match(text) is not None


def _separator(sample: list[str]) -> str:
    def score(separator: str) -> float:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):
            rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
            widths.update(len(row) for row in rows if any(map(str.strip, row)))
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0.0)

    # In a single column, a few names may have a comma.
    return max(_SEPARATORS, key=lambda separator: share if (share := score(separator)) > 0.25 else 0.0)


def _rows(lines: Iterable[str], separator: str, path: Path) -> Iterator[Row]:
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
        if "field limit" in str(error):
            problem = (
                f"has a cell of over {csv.field_size_limit():,} characters, or a quote that is not closed"
            )
        else:
            problem = "has a quote that is not closed at the end of its cell"
        cure = 'Put such a cell in quotes, and write each quote inside it twice: "a ""b"" c".'
        raise InputError(f"{path}:{line}: {problem}. {cure}") from None
