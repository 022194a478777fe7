"""Finds duplicate samples by the hash of their content."""

import io
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from framework.data.fingerprint import as_array, grouped, held_by, is_numeric
from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore, FlatPaths, Indices, Listing, Split, in_threads
from framework.data.sources.arrays import MOST_CHECKED_BYTES, MappedArray
from framework.host.errors import RunError
from framework.host.files import long_path, write_atomically
from framework.loader.collate import LABEL_NAMES

Digests = NDArray[np.uint64]
FIRST_BLOCK, BYTES_AT_A_TIME, FILES_AT_A_TIME, THREADS = 4096, 2**22, 256, 4
# A file that changes again within its clock's tick looks the same. FAT's is the longest.
NANOSECONDS_UNSURE = 2 * 10**9
# Opening a file takes about as long as reading this much.
BYTES_FOR_OPENING = 2**14

MOST_ROWS_COUNTED = 20_000


class HeldRows(ArrayStore):
    def __init__(self, array: Any, rows: Indices) -> None:
        self.array, self.rows = array, rows
        self.shape, self.holds_images = (len(rows), *array.shape[1:]), array.ndim > 2

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.asarray(as_array(self.array[self.rows[rows]]))

    def piece(self, rows: Indices) -> NDArray[Any]:
        """A little of each row, from few pages of a file. An image's edge may be blank."""
        line = (*(side // 2 for side in self.shape[1:-1]), slice(512))
        return np.asarray(as_array(self.array[(self.rows[rows], *line)]))

    def name(self, row: int) -> str:
        return f"sample {row}"


def listing_of(datasets: Mapping[str, Any]) -> Listing | None:
    """Without labels. None unless the inputs of every split are found."""
    splits = {}
    for name, dataset in datasets.items():
        if isinstance(dataset, IterableDataset) or (store := _inputs_of(dataset)) is None:
            return None
        splits[name] = Split(store, np.zeros(len(store), np.int64), np.arange(len(store)))
    return Listing(splits, "classification", ("",), "")


def _inputs_of(dataset: Any) -> HeldRows | ImageFiles | None:
    try:
        found = grouped(held_by(dataset, np.arange(len(dataset))))
    # Training will report what is wrong with a dataset, and where.
    except Exception:
        return None
    if any(len(pieces) > 1 or len(pieces[0][1]) != len(dataset) for pieces in found.values()):
        return None
    parts = {name: pieces[0] for name, pieces in found.items()}
    if others := [part for part in parts.values() if not is_numeric(part[0])]:
        files = [one for part in others if (one := _files_in(*part))]
        return files[0] if len(files) == 1 else None
    arrays = [
        HeldRows(held, rows)
        for name, (held, rows) in parts.items()
        if isinstance(held, np.ndarray | Tensor) and held.ndim > 1 and name not in LABEL_NAMES
    ]
    largest = max(arrays, key=lambda one: np.prod(one.shape), default=None)
    try:
        return largest if largest and largest[np.arange(1)].size else None
    except Exception:
        return None


def _files_in(held: Any, rows: Indices) -> ImageFiles | None:
    """Paths, or as in torchvision's folders, pairs of a path and a label."""

    def path(row: int) -> Any:
        entry = held[row]
        return (
            entry[0] if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], int) else entry
        )

    first = path(int(rows[0]))
    if not (isinstance(first, str | Path) and os.path.isfile(first)):  # noqa: PTH113 - never raises
        return None
    # A file that is listed twice holds several samples, such as the windows of a recording.
    names = [str(path(row)) for row in range(len(held))]
    is_one_each = len(set(names)) == len(names)
    return ImageFiles(Path.cwd(), FlatPaths(names[row] for row in rows.tolist())) if is_one_each else None


class FileStates(NamedTuple):
    sizes: Digests
    # Of the name, the size, the inode and both times. As in git, a file whose key is the same is not read.
    keys: Digests
    is_recent: NDArray[np.bool_]

    @classmethod
    def of(cls, files: ImageFiles) -> Self:
        root, found = long_path(files.root), np.zeros((len(files), 3), np.uint64)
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


class ContentHashes:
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


def originals(stores: Sequence[ContentHashes], lengths: Sequence[int]) -> Indices:
    """For the samples of all stores in a row: the first that has the same bytes. Few are read whole."""
    starts = np.cumsum([0, *lengths])
    firsts = doubtful = np.arange(starts[-1])
    keys = np.zeros(len(firsts), np.uint64)
    stages = ContentHashes.sizes, ContentHashes.first_blocks, ContentHashes.whole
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
    found, root = np.zeros(len(rows), np.uint64), long_path(files.root)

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


class LeakedSamples(NamedTuple):
    """The samples of a held-out split that the model has met in another."""

    # A flag for each of the split's samples.
    is_copy: NDArray[np.bool_]
    example: str


class DuplicateFinder:
    def __init__(self, listing: Listing, cache: Path) -> None:
        self.listing = listing
        stores = {name: split.inputs for name, split in listing.splits.items()}
        readable = {name: one for name, one in stores.items() if isinstance(one, ImageFiles | ArrayStore)}
        # A dataset that only gives decoded images has no bytes to read.
        self.is_readable = len(readable) == len(stores)
        self._contents = {name: ContentHashes(one, cache, name) for name, one in readable.items()}

    @property
    def bytes_to_read(self) -> int:
        return sum(one.bytes_to_read for one in self._contents.values())

    @property
    def is_in_files(self) -> bool:
        return all(one.is_in_files for one in self._contents.values())

    @cached_property
    def _originals(self) -> dict[str, Indices]:
        lengths = [len(split.inputs) for split in self.listing.splits.values()]
        found = (
            originals(list(self._contents.values()), lengths) if self.is_readable else np.arange(sum(lengths))
        )
        return dict(zip(self.listing.splits, np.split(found, np.cumsum(lengths)[:-1]), strict=True))

    def by_chance(self, split: Split) -> NDArray[np.bool_]:
        """Whether each row's values are so common that an equal row is another sample all the same."""
        name, (first, _, _) = next(iter(self.listing.splits.items()))
        store, found = split.inputs, np.zeros(len(split.rows), np.bool_)
        if not (isinstance(store, ArrayStore) and isinstance(first, ArrayStore) and len(found)):
            return found
        is_table = not store.holds_images and len(store.shape) == 2
        # What most of a user's samples share is not all that they are made of.
        if isinstance(first, HeldRows) and np.bincount(self._originals[name]).max() > max(8, len(first) // 4):
            return ~found
        return self._is_common(split) if is_table else found

    def _is_common(self, split: Split) -> NDArray[np.bool_]:
        name, (first, _, _) = next(iter(self.listing.splits.items()))
        assert isinstance(first, ArrayStore)
        assert isinstance(split.inputs, ArrayStore)
        distinct, step = (
            np.unique(self._originals[name], return_index=True)[1],
            max(2, 2**22 // first.shape[1]),
        )
        counted = first.with_faults(np.sort(distinct)[: min(step, MOST_ROWS_COUNTED)])[0]
        features = _features(counted)
        columns = [np.sort(_value_of(one, counted)) for one in features]
        # How many of the others a row would equal, if the columns had nothing to do with each other.
        expected = np.full(len(split.rows), float(len(distinct)))
        for start in range(0, len(expected), step):
            values, own = (
                split.inputs.with_faults(split.rows[start : start + step])[0],
                expected[start : start + step],
            )
            for known, column in zip(columns, (_value_of(one, values) for one in features), strict=True):
                if own.max() < 0.5:
                    break
                own *= (np.searchsorted(known, column, "right") - np.searchsorted(known, column)) / len(known)
        return expected >= 0.5

    def groups(self, split: Split) -> Indices:
        """A number for each of its samples, which only copies share."""
        names, name = list(self.listing.splits), self._name_of(split)
        own = split.rows + sum(len(self.listing.splits[one].inputs) for one in names[: names.index(name)])
        groups = self._originals[name][split.rows]
        later = np.flatnonzero(groups != own)
        others = later[self.by_chance(split._replace(rows=split.rows[later]))]
        groups[others] = own[others]
        return groups

    def shared(self, splits: Mapping[str, Split]) -> dict[str, LeakedSamples]:
        found, earlier = {}, ["train"]
        for name in (name for name in ("val", "test") if name in splits):
            own, others = self.groups(splits[name]), {one: self.groups(splits[one]) for one in earlier}
            if (is_copy := np.isin(own, np.concatenate(list(others.values())))).any():
                first = int(is_copy.argmax())
                other = next(one for one, theirs in others.items() if own[first] in theirs)
                places = (name, first), (other, int((others[other] == own[first]).argmax()))
                copy, original = (splits[one].inputs.name(int(splits[one].rows[at])) for one, at in places)
                found[name] = LeakedSamples(is_copy, f"{copy} is the same as {original} ({other})")
            earlier.append(name)
        return found

    def ids(self, split: Split, with_labels: bool) -> Digests:
        """What a run knows each of its samples by. It reads them all."""
        ids = self._contents[self._name_of(split)].every()[split.rows]
        if not with_labels:
            return ids
        labels = split.labels[split.rows]
        if self.listing.label_kind == "classification":
            names = [xxh3_64_intdigest(ascii(name).encode()) for name in self.listing.classes]
            return ids + np.array(names, np.uint64)[labels]
        return ids + row_digests(labels.astype("<f4"))

    def digest(self) -> str:
        """Of every byte of every input, in their order."""
        digest = xxh3_64()
        for contents in self._contents.values():
            digest.update(contents.every().astype("<u8").data)
        return digest.hexdigest()

    def _name_of(self, split: Split) -> str:
        return next(name for name, own in self.listing.splits.items() if own.inputs is split.inputs)


def _features(rows: NDArray[Any]) -> list[slice]:
    """A column each; but the columns of a one-hot code, of which a row has one at most, are one feature."""
    features, taken = list[slice](), None
    for number, column in enumerate(rows.T):
        is_flag = bool(((column == 0) | (column == 1)).all())
        if is_flag and taken is not None and not (taken & (column == 1)).any():
            features[-1], taken = slice(features[-1].start, number + 1), taken | (column == 1)
        else:
            features.append(slice(number, number + 1))
            taken = column == 1 if is_flag else None
    return features


def _value_of(feature: slice, rows: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(rows[:, feature] @ np.arange(1.0, feature.stop - feature.start + 1))
