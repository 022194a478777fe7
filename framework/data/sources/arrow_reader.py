"""Reads Parquet files, and the regular stretches of a CSV file, with pyarrow."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from framework.data.sources.cells import ERROR_CELLS, PLACEHOLDERS, Block, Values, joined
from framework.host.errors import InputError, short_error

_GAPS = sorted(
    {case(one) for one in ERROR_CELLS | PLACEHOLDERS for case in (str, str.upper, str.title)} | {"NaN"}
)
_CELLS_PER_BATCH = 1 << 20
# pyarrow parses fastest what stays in the processor's cache.
_CACHED_BYTES = 1 << 18


def parse_block(text: str, separator: str, width: int, numeric: Collection[int]) -> Block | None:
    """Parse some lines of CSV. None unless each line is one row, with numbers where they belong."""
    if "\ufeff" in text or "\x1a" in text or not separator.isascii():
        return None
    names = [str(position) for position in range(width)]
    types = {name: pa.float64() if n in numeric else pa.string() for n, name in enumerate(names)}
    try:
        data = pa.py_buffer(text.encode())
        if '"' in text and ('" ' in text or not _is_well_quoted(data, separator)):
            return None
        table = csv.read_csv(
            data,
            csv.ReadOptions(
                use_threads=False, block_size=max(_CACHED_BYTES, 2048 * width), column_names=names
            ),
            csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, null_values=_GAPS),
        )
    except (pa.ArrowInvalid, UnicodeError):
        return None
    # In one call: after each, this thread must wait for the GIL.
    columns = table.combine_chunks().to_batches()[0].columns
    texts = {n: joined(column.to_pylist()) for n, column in enumerate(columns) if n not in numeric}
    values = _matrix({n: columns[n] for n in numeric}, len(table), width)
    # pyarrow takes "inf" for a number.
    count = sum(len(values) - columns[n].null_count for n in numeric)
    return Block(values, texts) if np.count_nonzero(np.isfinite(values)) == count else None


def _is_well_quoted(data: Any, separator: str) -> bool:
    """Whether quotes only enclose whole cells, within a line. pyarrow would pass over a stray one."""
    mark = re.escape(separator)
    cell = rf'("([^"\r\n]|"")*"|[^"\r\n{mark}]*)'
    ends = pa.py_buffer(np.array([0, data.size], np.int64))
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, data])
    return bool(pc.match_substring_regex(whole, rf"\A({cell}[\r\n{mark}])*{cell}\z")[0].as_py())


def _matrix(numbers: Mapping[int, Any], rows: int, width: int) -> Values:
    """Not by way of `to_numpy`, which imports pandas if that is installed."""
    gaps = pa.nulls(rows, pa.float64())
    batch = pa.RecordBatch.from_arrays([numbers.get(n, gaps) for n in range(width)], names=[""] * width)
    return np.asarray(batch.to_tensor(null_to_nan=True).to_numpy())


@contextmanager
def open_parquet(file: object, path: Path) -> Iterator[tuple[list[str], Iterator[Any]]]:
    """The columns' names, and the batches of rows."""
    try:
        # Not buffered ahead, which would hold the whole file in memory.
        reader = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
        names = reader.schema_arrow.names
        yield names, reader.iter_batches(max(256, _CELLS_PER_BATCH // max(1, len(names))))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        problem = f"is damaged, or no Parquet file ({short_error(error)})"
        raise InputError(f"{path}: {problem}. Save or copy it again.") from None
    # pyarrow would keep this memory for a next read.
    pa.default_memory_pool().release_unused()


def parquet_block(batch: Any, numeric: Collection[int]) -> Block:
    """What the rows' CSV would give. Those of the `numeric` columns that hold anything else come as text."""
    numbers = {}
    for position in numeric:
        column = batch.column(position)
        if pa.types.is_float32(column.type) or pa.types.is_decimal(column.type):
            # By way of their digits: 0.1 in float32 is not 0.1 in float64.
            numbers[position] = column.cast(pa.string()).cast(pa.float64())
        elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            numbers[position] = column.cast(pa.float64(), safe=False)
    values = _matrix(numbers, len(batch), batch.num_columns)
    # NaN has many bit patterns, which would change the fingerprint.
    values = np.where(np.isnan(values), np.nan, values)
    finite = set(numbers) - set(np.nonzero(np.isinf(values))[1].tolist())
    texts = {n: parquet_text(one) for n, one in enumerate(batch.columns) if n not in finite}
    return Block(values, texts)


def parquet_text(column: Any) -> str:
    """The cells, as a CSV file would have them."""
    gaps = (None, "nan") if pa.types.is_floating(column.type) else (None,)
    if pa.types.is_duration(column.type):
        # Cast to text, it would be a bare count of whichever unit the file has.
        column = column.cast(pa.duration("us"), safe=False)
    elif not pa.types.is_boolean(column.type):
        # Lists and bytes may have no such cast.
        with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
            column = column.cast(pa.string())
    return joined(["" if cell in gaps else str(cell) for cell in column.to_pylist()])
