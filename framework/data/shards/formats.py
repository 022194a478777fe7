"""Takes apart WebDataset tar files, and Parquet files as Hugging Face stores them."""

import json
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from framework.data.listing import join_names


class TarSample(NamedTuple):
    key: str
    start: int
    # With the headers, so that it can be read as a tar file of its own.
    raw: bytes
    # By extension: where each member's content is in `raw`.
    members: dict[str, slice]


def tar_samples(file: BinaryIO) -> Iterator[TarSample]:
    """As in WebDataset: a sample is a run of files whose paths agree up to the name's first dot.

    A link, which has no content, raises ExtractError with its name.
    """
    for key, run in groupby(_tar_members(file), lambda member: member.key):
        found, members = list(run), dict[str, slice]()
        for one in found:
            for extension, place in one.members.items():
                if extension in members:
                    raise ValueError(f"it has {key}.{extension} twice")
                shift = one.start - found[0].start
                members[extension] = slice(place.start + shift, place.stop + shift)
        yield TarSample(key, found[0].start, b"".join(one.raw for one in found), members)


def _tar_members(file: BinaryIO) -> Iterator[TarSample]:
    start = 0
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
        for member in tar:
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            stem, _, extension = name.partition(".")
            if not (stem and extension) or member.name.startswith("__MACOSX/"):
                continue
            if member.islnk() or member.issym():
                raise tarfile.ExtractError(member.name)
            if member.isfile():
                file.seek(start)
                raw, at = file.read(tar.offset - start), member.offset_data - start
                place = slice(at, at + member.size)
                yield TarSample(folder + slash + stem, start, raw, {extension.lower(): place})
                start = tar.offset
        file.seek(tar.offset)


def is_at_end_of_tar(file: BinaryIO) -> bool:
    """Call it after `tar_samples`: tarfile takes a cut or a damaged header for the end, and says nothing."""
    rest = file.read(2**20)
    return len(rest) >= tarfile.BLOCKSIZE and not rest.strip(b"\0")


def row_group_range(group: Any) -> tuple[int, int]:
    """The offset and size of all columns of a Parquet row group, given its metadata."""
    columns = [group.column(number) for number in range(group.num_columns)]
    starts = [one.dictionary_page_offset or one.data_page_offset for one in columns]
    end = max(start + one.total_compressed_size for start, one in zip(starts, columns, strict=True))
    return min(starts), end - min(starts)


def read_row_group(number: int, start: int, raw: bytes, footer: bytes) -> Any:
    """A pyarrow table, from the bytes of one row group and of the file's end."""
    import pyarrow as pa
    from pyarrow import parquet

    # The footer gives offsets in the whole file. Pages that are never touched take no memory.
    file = np.zeros(start + len(raw) + len(footer), np.uint8)
    file[start : -len(footer)], file[-len(footer) :] = memoryview(raw), memoryview(footer)
    # No threads: this may be a forked worker.
    reader = parquet.ParquetFile(pa.BufferReader(pa.py_buffer(file)), pre_buffer=False)
    return reader.read_row_group(number, use_threads=False)


def image_columns(schema: Any) -> list[str]:
    """The columns of bytes. Hugging Face stores an image as a struct of `bytes` and `path`."""
    import pyarrow as pa

    def has_bytes(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return any(field.name == "bytes" for field in kind)
        return kind in (pa.binary(), pa.large_binary(), pa.binary_view())

    return [field.name for field in schema if has_bytes(field.type)]


def image_in(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def class_names(schema: Any) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column's classes."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: one["names"] for name, one in features.items() if "names" in one}
    return {}


def why_no_choice(found: list[str], what: str, among: list[str], key: str) -> str:
    problem = f"has {'several' if found else 'no'} {what} among {join_names(among)}"
    return f"{problem}. Name one in data.args.{key}, or read the samples yourself with data.decode."
