"""A digest of each sample's bytes, by which copies are found and a run knows its samples."""

import io
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from framework.data.array_files import MOST_CHECKED_BYTES
from framework.data.arrays import MappedArray
from framework.data.held_inputs import HeldRows
from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore, Indices
from framework.data.threads import in_threads
from framework.host.errors import RunError
from framework.host.files import write_atomically
from framework.host.paths import with_room

Digests = NDArray[np.uint64]
FIRST_BLOCK, BYTES_AT_A_TIME, FILES_AT_A_TIME, THREADS = 4096, 2**22, 256, 4
# A file that changes again within its clock's tick looks the same. FAT's is the longest.
NANOSECONDS_UNSURE = 2 * 10**9
# Opening a file takes about as long as reading this much.
BYTES_FOR_OPENING = 2**14


class FileStates(NamedTuple):
    sizes: Digests
    # Of the name, the size, the inode and both times. As in git, a file whose key is the same is not read.
    keys: Digests
    is_recent: NDArray[np.bool_]

    @classmethod
    def of(cls, files: ImageFiles) -> Self:
        root, found = with_room(files.root), np.zeros((len(files), 3), np.uint64)
        for row, name in enumerate(files.paths):
            # As text, since a Path costs more than the call itself.
            found[row] = _state(os.path.join(root, name.replace("/", os.sep)), name)  # noqa: PTH118
        sizes, keys, is_recent = np.ascontiguousarray(found.T)
        return cls(sizes, keys, is_recent.astype(np.bool_))


def _state(path: str | Path, name: str) -> tuple[int, int, bool]:
    with suppress(OSError, ValueError):
        found = os.stat(path)  # noqa: PTH116
        facts = name, found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        is_recent = abs(time.time_ns() - max(facts[3:])) < NANOSECONDS_UNSURE
        return found.st_size, xxh3_64_intdigest(ascii(facts).encode()), is_recent
    return 0, xxh3_64_intdigest(ascii(name).encode()), True


def _large_file_of(store: ArrayStore) -> tuple[str | Path, str, Indices] | None:
    """The file, where in it the array lies, and the array's rows that the store has."""
    if isinstance(store, MappedArray) and store.stored.size > MOST_CHECKED_BYTES:
        return store.stored.path, f"{store.stored.path}{store.stored.offset}", np.arange(len(store))
    if isinstance(store, HeldRows) and isinstance(array := store.array, np.memmap):
        whole: Any = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        place = (
            array.filename,
            array.offset + array.ctypes.data - whole.ctypes.data,
            array.strides,
            array.shape,
        )
        if array.filename and array.mode == "r" and array.nbytes > MOST_CHECKED_BYTES:
            return array.filename, ascii((place, array.dtype.str)), store.rows
    return None


class Contents:
    """Of one store. Nothing is read twice, and what has been read is remembered in the cache."""

    def __init__(self, store: ImageFiles | ArrayStore, cache: Path, split: str) -> None:
        self._store = store
        self._digests, self._is_known = np.zeros(len(store), np.uint64), np.zeros(len(store), np.bool_)
        self._states: FileStates | None = None
        self._recalled = 0
        if isinstance(store, ImageFiles):
            self._states, place = FileStates.of(store), str(store.root.resolve())
        elif mapped := _large_file_of(store):
            path, place, rows = mapped
            _, key, is_recent = _state(path, place)
            keys = rows.astype(np.uint64) + np.uint64(key)
            self._states = FileStates(self._sizes, keys, np.full(len(store), is_recent))
        if self._states:
            self._memo = cache / "digests" / f"{xxh3_64_hexdigest(ascii((place, split)).encode())}.npy"
            self._recall(self._states.keys)

    @cached_property
    def _sizes(self) -> Digests:
        if isinstance(self._store, ArrayStore):
            return np.full(len(self._store), math.prod(self._store.shape[1:]), np.uint64)
        assert self._states
        return self._states.sizes

    @property
    def is_in_files(self) -> bool:
        return self._states is not None

    @property
    def bytes_to_read(self) -> int:
        opening = BYTES_FOR_OPENING * isinstance(self._store, ImageFiles)
        return int((self._sizes[~self._is_known] + np.uint64(opening)).sum())

    def sizes(self, rows: Indices) -> Digests:
        return self._sizes[rows]

    def first_blocks(self, rows: Indices) -> Digests:
        store = self._store
        if isinstance(store, ImageFiles):
            is_small, found = self._sizes[rows] <= FIRST_BLOCK, np.zeros(len(rows), np.uint64)
            found[is_small] = self.whole(rows[is_small])
            found[~is_small] = _of_files(store, rows[~is_small], FIRST_BLOCK)
            return found
        if isinstance(store, MappedArray | HeldRows) and self._sizes[0] > FIRST_BLOCK:
            return _of_rows(store.piece, rows, FIRST_BLOCK)
        return self.whole(rows)

    def whole(self, rows: Indices) -> Digests:
        store, new = self._store, rows[~self._is_known[rows]]
        if isinstance(store, ImageFiles):
            self._digests[new] = _of_files(store, new, None)
        else:
            self._digests[new] = _of_rows(lambda some: store.with_faults(some)[0], new, int(self._sizes[0]))
        self._is_known[new] = True
        return self._digests[rows]

    def every(self) -> Digests:
        if self.bytes_to_read and isinstance(self._store, MappedArray) and self._states:
            self._store.stored.verify()
        digests = self.whole(np.arange(len(self._store)))
        if self._states and self._recalled < len(digests):
            sure, self._recalled = ~self._states.is_recent, len(digests)
            # Without it, the next start reads them again.
            with suppress(OSError, RunError):
                self._memo.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(self._memo) as file:
                    np.save(file, np.stack([self._states.keys[sure], digests[sure]]))
        return digests

    def _recall(self, keys: Digests) -> None:
        with suppress(OSError, ValueError, EOFError):
            known, digests = np.load(self._memo)
            _, here, there = np.intersect1d(keys, known, return_indices=True)
            self._digests[here], self._is_known[here] = digests[there], True
        self._recalled = int(self._is_known.sum())


def originals(stores: Sequence[Contents], lengths: Sequence[int]) -> Indices:
    """For the samples of all stores in a row: the first that has the same bytes. Few are read whole."""
    starts = np.cumsum([0, *lengths])
    firsts = doubtful = np.arange(starts[-1])
    keys = np.zeros(len(firsts), np.uint64)
    stages = Contents.sizes, Contents.first_blocks, Contents.whole
    for stage in stages if any(one.bytes_to_read for one in stores) else stages[-1:]:
        parts = np.split(doubtful, np.searchsorted(doubtful, starts[1:-1]))
        found = [stage(one, part - start) for one, part, start in zip(stores, parts, starts, strict=False)]
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + np.concatenate(found)
        _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
        doubtful, keys = doubtful[counts[groups] > 1], keys[counts[groups] > 1]
    _, places, groups = np.unique(keys, return_index=True, return_inverse=True)
    firsts[doubtful] = doubtful[places][groups]
    return firsts


def _of_files(files: ImageFiles, rows: Indices, most: int | None) -> Digests:
    found, root = np.zeros(len(rows), np.uint64), with_room(files.root)

    def read(number: int) -> None:
        for place in range(number * FILES_AT_A_TIME, min(len(rows), (number + 1) * FILES_AT_A_TIME)):
            name, digest = files.paths[rows[place]], xxh3_64()
            try:
                with io.FileIO(os.path.join(root, name.replace("/", os.sep))) as file:  # noqa: PTH118
                    while block := file.read(most or 2**16):
                        digest.update(block)
                        if most:
                            break
            # It is named, or skipped, when its turn comes. It is no copy of another such file.
            except (OSError, ValueError):
                digest.update(ascii(name).encode())
            found[place] = digest.intdigest()

    in_threads(read, -(-len(rows) // FILES_AT_A_TIME), THREADS)
    return found


def _of_rows(read: Callable[[Indices], NDArray[Any]], rows: Indices, size: int) -> Digests:
    """Of the values, whatever their type and order in memory."""
    found, step = np.zeros(len(rows), np.uint64), max(1, BYTES_AT_A_TIME // size)
    for start in range(0, len(rows), step):
        values = read(rows[start : start + step])
        # Adding zero makes -0 the same as 0.
        values = values if values.dtype == np.uint8 else values.astype("<f8") + 0.0
        found[start : start + step] = row_digests(values)
    return found


def row_digests(values: NDArray[Any]) -> Digests:
    rows: Any = np.ascontiguousarray(values).reshape(len(values), -1)
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(rows))
