"""The setting `preload`: a built-in source's stored bytes in flat memory, which the loader shares.

The bytes are still decoded and augmented for each batch, so no batch changes.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.arrays import MappedArray
from framework.data.image_files import ImageFiles
from framework.data.images import MappedPixels
from framework.data.listing import ArrayStore, HeldArray, ImageStore, Indices
from framework.data.samples import Samples
from framework.host.memory import available_memory, in_units

# The test set is read only once.
REPEATED = ("train", "val")
# Whatever the cores: they wait for the disk or the network.
THREADS = 16
# The rest is left for the model, the workers and their batches.
SHARE_OF_MEMORY = 0.7
FILES_AT_A_TIME = 8
BYTES_AT_A_TIME = 1 << 23
FILES_IN_AN_ESTIMATE = 512
Store = ImageStore | ArrayStore


class PreloadedFiles(ImageFiles):
    """A file that is not held takes no bytes. It is read from the disk in its turn, and fails there."""

    def __init__(self, files: ImageFiles, held: NDArray[np.uint8], starts: Indices, sizes: Indices) -> None:
        super().__init__(files.root, files.paths, files.levels)
        self._held, self._starts, self._sizes = held, starts, sizes

    def held(self, row: int) -> bytes | None:
        return self._held[self._starts[row] :][: self._sizes[row]].tobytes() or None


def has_files(dataset: Any) -> bool:
    """Whether there is anything to preload."""
    if not isinstance(dataset, Samples) or dataset.decoded:
        return False
    return isinstance(dataset.inputs, ImageFiles) or _mapped(dataset.inputs) is not None


def check_room(splits: Mapping[str, Any], copies: int) -> None:
    """Raises MemoryError, judging by a few of the files."""
    size = 0.0
    for store, rows in _rows_by_store(splits).items():
        if isinstance(store, ImageFiles):
            spread = rows[:: -(-len(rows) // FILES_IN_AN_ESTIMATE)]
            size += _sizes(store, spread).sum() * len(rows) / len(spread)
        elif (array := _mapped(store)) is not None:
            size += array.nbytes
    _check_bytes(size * copies)


def preloaded(splits: Mapping[str, Any], copies: int = 1) -> dict[str, Any]:
    """The same splits, read from memory. Raises MemoryError unless there is room for `copies` of that."""
    check_room(splits, copies)
    stores = {store: _in_memory(store, rows, copies) for store, rows in _rows_by_store(splits).items()}
    changed = (name for name in REPEATED if has_files(splits.get(name)))
    return {**splits, **{name: replace(splits[name], inputs=stores[splits[name].inputs]) for name in changed}}


def _check_bytes(needed: float) -> None:
    if needed > (room := available_memory() * SHARE_OF_MEMORY):
        raise MemoryError(f"it needs {in_units(needed)}, and this process can spare {in_units(room)}")


def _rows_by_store(splits: Mapping[str, Any]) -> dict[Store, Indices]:
    """Splits that were held out of one folder or array share its store."""
    rows: dict[Store, Indices] = {}
    for samples in (splits[name] for name in REPEATED if has_files(splits.get(name))):
        rows[samples.inputs] = np.union1d(rows.get(samples.inputs, samples.rows), samples.rows)
    return rows


def _mapped(store: Store) -> NDArray[Any] | None:
    if isinstance(store, HeldArray) and isinstance(store.array, MappedPixels):
        return store.array[:]
    return store.as_stored if isinstance(store, MappedArray) else None


def _in_memory(store: Store, rows: Indices, copies: int) -> Store:
    if isinstance(store, ImageFiles):
        return _read_files(store, rows, copies)
    mapped = _mapped(store)
    assert mapped is not None
    copy = np.empty_like(mapped)
    source, target = (array.ravel("K").view(np.uint8) for array in (mapped, copy))
    _in_threads(lambda part: np.copyto(target[part], source[part]), len(source), BYTES_AT_A_TIME)
    # The loader would otherwise look through it for changes, in every epoch.
    copy.flags.writeable = False
    return store.served_from(copy) if isinstance(store, MappedArray) else HeldArray(copy, holds_images=True)


def _read_files(files: ImageFiles, rows: Indices, copies: int) -> PreloadedFiles:
    sizes = _sizes(files, rows)
    _check_bytes(int(sizes.sum()) * copies)
    held, starts = np.empty(sizes.sum(), np.uint8), np.cumsum(sizes) - sizes

    def read(part: slice) -> None:
        for row in rows[part].tolist():
            size, sizes[row] = sizes[row], 0
            with suppress(OSError, ValueError), files.path(row).open("rb") as file:
                # It may have been rewritten since its size was taken.
                if file.readinto(held[starts[row] :][:size].data) == size and not file.read(1):
                    sizes[row] = size

    _in_threads(read, len(rows), FILES_AT_A_TIME)
    for array in held, starts, sizes:
        array.flags.writeable = False
    return PreloadedFiles(files, held, starts, sizes)


def _sizes(files: ImageFiles, rows: Indices) -> Indices:
    """For every file: 0 unless it is one of `rows`."""
    sizes = np.zeros(len(files), np.int64)

    def ask(part: slice) -> None:
        for row in rows[part].tolist():
            with suppress(OSError, ValueError):
                sizes[row] = files.path(row).stat().st_size

    _in_threads(ask, len(rows), FILES_AT_A_TIME)
    return sizes


def _in_threads(work: Callable[[slice], Any], count: int, least_at_a_time: int) -> None:
    # Each part costs a Future, and Ctrl+C waits for those that have begun.
    size = max(least_at_a_time, count // 4096)
    with ThreadPoolExecutor(THREADS, "preload") as threads:
        list(threads.map(work, (slice(start, start + size) for start in range(0, count, size))))
