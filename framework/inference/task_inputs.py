"""Reads the texts, images and rows that a task's own `predict` takes."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from framework.data.decode import Levels, as_displayed, open_image
from framework.data.image_files import is_image_name
from framework.data.sources.csv_reader import Lines, read_rows
from framework.host.errors import InputError
from framework.host.files import retry_if_locked, why_unreadable
from framework.inference.outputs import SampleOrigin

# Reports an input that gets no prediction. The other inputs go on.
Refuse = Callable[[str], None]
Sample = tuple[SampleOrigin, Any]

_KINDS = "A task takes images, lines of .txt, and rows of .jsonl, .csv, .tsv or .parquet."


def in_memory(values: Iterable[Any], levels: Levels | None) -> Iterator[Sample]:
    for index, value in enumerate(values):
        if isinstance(value, Image.Image):
            yield SampleOrigin(row=index), as_displayed(value, levels, None).convert("RGB")
        else:
            yield SampleOrigin(input=value) if isinstance(value, str) else SampleOrigin(row=index), value


def in_file(path: Path, levels: Levels | None, refuse: Refuse) -> Iterator[Sample]:
    reader = _READERS.get(path.suffix.lower())
    try:
        if reader is None:
            yield SampleOrigin(path.as_posix()), open_image(path, levels=levels).convert("RGB")
            return
        is_empty = True
        with retry_if_locked(lambda: path.open("rb")) as raw:
            # Undecodable bytes are kept, so that their line can be named.
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape", newline="")
            for line, value in reader(file, path):
                is_empty = False
                if isinstance(value, InputError):
                    refuse(f"{path}:{line}: {value}")
                else:
                    yield (
                        SampleOrigin(path.as_posix(), line, value if isinstance(value, str) else None),
                        value,
                    )
        if is_empty:
            refuse(f"{path}: holds nothing to predict.")
    except UnicodeError:
        refuse(f"{path}: is cut short, or is not text. Save it as UTF-8.")
    except OSError as error:
        refuse(f"{path}: {why_unreadable(error)}")
    except InputError as error:
        refuse(str(error) if reader or is_image_name(path.name) else f"{error} {_KINDS}")


# Each reader yields a line's number, and its sample or what is wrong with it.


def _texts(file: io.TextIOWrapper, path: Path) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(Lines(file, path), 1):
        if text.strip():
            yield line, _checked(text, path, line).rstrip("\r\n")


def _json_rows(file: io.TextIOWrapper, path: Path) -> Iterator[tuple[int, Any]]:
    for line, text in _texts(file, path):
        try:
            row, problem = json.loads(text), "is no JSON object"
        except (ValueError, RecursionError) as error:
            row, problem = None, f"is not valid JSON ({getattr(error, 'msg', error)})"
        hint = 'Write one whole object on each line, as in {"text": "..."}.'
        yield line, row if isinstance(row, dict) else InputError(f"{problem}. {hint}")


def _csv_rows(file: io.TextIOWrapper, path: Path) -> Iterator[tuple[int, Any]]:
    """Not through `Table`, which joins a cell's lines, and takes some texts for comments or totals."""
    names: list[str] = []
    hint = "The first row must name each column: remove any title above it."
    for line, cells in read_rows(Lines(file, path))[1]:
        _checked("".join(cells), path, line)
        if not names:
            # pandas gives its index no name.
            names = [cells[0].strip() or "index", *map(str.strip, cells[1:])]
            if twice := next((name for name in names if name and names.count(name) > 1), None):
                raise InputError(f"{path}:{line}: has two columns called {twice}. {hint}")
        elif len(cells) == len(names):
            if any(cell.strip() and not name for name, cell in zip(names, cells, strict=True)):
                raise InputError(f"{path}:{line}: has a value in a column that has no name. {hint}")
            yield line, {name: cell for name, cell in zip(names, cells, strict=True) if name}
        else:
            problem = f"has {len(cells)} cell(s), but the header, which is the first row, has {len(names)}"
            yield line, InputError(f"{problem}. Put a cell that holds the separator in quotes.")


def _parquet_rows(file: io.TextIOWrapper, path: Path) -> Iterator[tuple[int, Any]]:
    from framework.data.sources.arrow_reader import open_parquet

    with open_parquet(file.buffer, path) as (_, batches):
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 2)


def _checked(text: str, path: Path, line: int) -> str:
    """The other lines of such a file may decode by chance, so it is read no further."""
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise InputError(
            f"{path}:{line}: is not UTF-8 text, so the rest is not read. Save the file as UTF-8."
        )
    return text


_READERS = {
    ".txt": _texts,
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}
