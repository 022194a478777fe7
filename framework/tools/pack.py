"""`crosstrain pack`: writes a folder of images, or other shards, as shuffled tar files with their index."""

import io
import os
import sys
import tarfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path, PurePosixPath

import numpy as np

from framework.config.schema import DataConfig, ShardsArgs
from framework.data.decode import SUFFIXES
from framework.data.image_files import ImageFiles, is_image_name
from framework.data.listing import Indices, Split, chunks, portable_name
from framework.data.shards.index import CLASSES_FILE, INDEX_FILE, index_shard, save_indexes
from framework.data.shards.storage import open_storage
from framework.data.shards.store import ShardSamples
from framework.data.source import list_source
from framework.data.sources.shards import is_shard
from framework.host.errors import InputError
from framework.host.files import (
    is_address,
    local_path,
    remove_folder,
    replace_file,
    why_unreadable,
    why_unwritable,
    write_failure,
)
from framework.host.terminal import ProgressLine
from framework.loader.rng import derive_seed, permutation

# Small data gets smaller shards, so that there are enough of them to shuffle and to share out.
_SHARD_BYTES, _MIN_SHARDS, _MIN_SAMPLES = 10**8, 64, 100
_SAMPLES_AT_ONCE = 256


def pack(folder: str, output: str, samples: int | None, seed: int) -> str:
    """Write shards of so many `samples`, and return what to tell the user."""
    target = _new_folder(output, folder)
    data = DataConfig(source="shards" if _holds_shards(folder) else "folder")
    listing = list_source(data, folder, "classification")
    # Hidden, so that what a kill leaves is not read as shards.
    work = target / ".packing"
    try:
        work.mkdir()
        try:
            with closing(ProgressLine(sys.stderr)) as line:
                for name, split in listing.splits.items():
                    _write_split(work, name, split, samples, derive_seed(seed, "pack", name), line)
            storage = open_storage(str(work), work)
            shards = storage.files()
            indexes = {shard.name: index_shard(storage, shard, ShardsArgs()) for shard in shards}
            save_indexes(work / INDEX_FILE, indexes, [shard.size for shard in shards])
            (work / CLASSES_FILE).write_bytes("".join(f"{name}\n" for name in listing.classes).encode())
            # The index comes first, as it shows that shards are missing.
            for name in INDEX_FILE, CLASSES_FILE, *indexes:
                replace_file(work / name, target / name)
        finally:
            remove_folder(work)
    except OSError as error:
        raise write_failure(target, error) from None
    counts = ", ".join(f"{len(split.rows):,} for {name}" for name, split in listing.splits.items())
    hint = f"Train on them with data.source=shards data.root={output}"
    return f"Wrote {len(shards):,} shards, with images of {len(listing.classes):,} classes: {counts}.\n{hint}"


def _new_folder(output: str, folder: str) -> Path:
    if is_address(output):
        raise InputError(f"{output}: is not on this machine. Pack into a folder, and upload all its files.")
    target = local_path(output)
    if not is_address(folder) and target.resolve().is_relative_to(local_path(folder).resolve()):
        reason: str | None = f"it would become part of the data in {folder}"
    elif target.is_dir() and (held := next(target.iterdir(), None)):
        reason = f"it is not empty, but holds {held.name}"
    else:
        reason = why_unwritable(target)
    if reason:
        raise InputError(f"{target}: can't take the shards ({reason}). Name a new folder elsewhere.")
    return target


def _holds_shards(folder: str) -> bool:
    """Images may lie beside the archive that they came in, and shards beside a picture."""
    if is_address(folder):
        return True
    names = [path.name for path in local_path(folder).rglob("*")]
    return sum(map(is_shard, names)) >= max(1, sum(map(is_image_name, names)))


def _write_split(
    folder: Path, name: str, split: Split, samples: int | None, seed: int, line: ProgressLine
) -> None:
    order = permutation(seed, len(split.rows))
    if samples is None:
        size = np.mean([len(content) for _, content in _images(split, order[:_SAMPLES_AT_ONCE])])
        samples = int(min(_SHARD_BYTES // (size + 1) + 1, max(_MIN_SAMPLES, len(order) // _MIN_SHARDS)))
    count = -(-len(order) // samples)
    for number, rows in enumerate(np.array_split(order, count)):
        with (folder / f"{name}-{number:05}-of-{count:05}.tar").open("wb") as file:
            with tarfile.open(fileobj=file, mode="w", encoding="utf-8") as tar:
                for row, (path, content) in zip(rows.tolist(), _images(split, rows), strict=True):
                    # A key ends at the first dot, and the number keeps a.jpg and a.png apart.
                    key = f"{path.with_suffix('').as_posix().replace('.', '_')}-{row}"
                    for suffix, member in (path.suffix.lower(), content), (".cls", b"%d" % split.labels[row]):
                        header = tarfile.TarInfo(key + suffix)
                        header.size = len(member)
                        tar.addfile(header, io.BytesIO(member))
            file.flush()
            os.fsync(file.fileno())
        if line.due:
            line.show(f"Packing {name}", number + 1, count, f"{number + 1:,} of {count:,} shards")


def _images(split: Split, rows: Indices) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Each image's name and bytes. None is encoded again."""
    store = split.inputs
    if isinstance(store, ImageFiles):
        for row in rows.tolist():
            try:
                content = store.path(row).read_bytes()
            except OSError as error:
                raise InputError(f"{store.path(row)}: {why_unreadable(error)}") from None
            yield PurePosixPath(portable_name(store.paths[row])), content
        return
    assert isinstance(store, ShardSamples)
    for chunk in chunks(len(rows), _SAMPLES_AT_ONCE):
        with store.holding(rows[chunk]):
            for row in rows[chunk].tolist():
                with store.opener(row) as reopen:
                    suffix = SUFFIXES.get(reopen().format or "", SUFFIXES["JPEG"])[0]
                yield PurePosixPath(f"image{suffix}"), store.content(row)
