"""Finds duplicate samples by hashing their content, so that none leaks from train into val or test."""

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

from framework.data.fingerprint import as_array, find_columns, is_numeric
from framework.data.image_files import ImageFiles, join_as_text
from framework.data.listing import (
    ArrayStore,
    FlatPaths,
    Indices,
    Listing,
    Split,
    chunks,
    count_in,
    in_threads,
)
from framework.data.shards.store import ShardSamples
from framework.data.sources.arrays import MAX_CHECKED_BYTES, MappedArray
from framework.host.errors import RunError
from framework.host.files import long_path, write_atomically
from framework.loader.collate import LABEL_NAMES

Digests = NDArray[np.uint64]
_Hashable = ImageFiles | ShardSamples | ArrayStore

MAX_BYTES_BEFORE_TRAINING = 2**28
_FIRST_BLOCK_BYTES = 4096
_CHUNK_BYTES, _CHUNK_ROWS, _CHUNK_FILES, _THREADS = 2**22, 1024, 256, 4
# Opening a file takes about as long as reading this many bytes.
OPEN_COST_BYTES = 2**14
# A file that changes twice within one tick of its file system's clock looks unchanged. FAT's is the longest.
MTIME_RESOLUTION_NS = 2 * 10**9
# How many rows of a table are read to learn how common each value is.
_MAX_ROWS_COUNTED = 20_000


class LeakedSamples(NamedTuple):
    """The samples of a held-out split that are duplicates of those in an earlier split."""

    # A flag for each of the split's samples.
    is_copy: NDArray[np.bool_]
    # One such pair, for a message.
    example: str


class DuplicateFinder:
    """Finds the duplicates among a listing's inputs, and identifies each sample by its content."""

    def __init__(self, listing: Listing, cache: Path) -> None:
        self.listing = listing
        stores = {name: split.inputs for name, split in listing.splits.items()}
        readable = {name: one for name, one in stores.items() if isinstance(one, _Hashable)}
        # A dataset that only gives decoded images has no bytes to read.
        self.is_readable = len(readable) == len(stores)
        self._hashes = {name: _ContentHashes(one, cache, name) for name, one in readable.items()}

    @property
    def bytes_to_read(self) -> int:
        return sum(one.bytes_to_read for one in self._hashes.values())

    @property
    def is_slow_to_read(self) -> bool:
        """Whether hashing the rest of the inputs would hold up the first step."""
        return self.bytes_to_read > MAX_BYTES_BEFORE_TRAINING

    @property
    def is_in_files(self) -> bool:
        return all(one.is_in_files for one in self._hashes.values())

    @cached_property
    def _originals(self) -> dict[str, Indices]:
        lengths = [len(split.inputs) for split in self.listing.splits.values()]
        hashes = list(self._hashes.values())
        found = _find_originals(hashes, lengths) if self.is_readable else np.arange(sum(lengths))
        return dict(zip(self.listing.splits, np.split(found, np.cumsum(lengths)[:-1]), strict=True))

    def equal_by_chance(self, split: Split) -> NDArray[np.bool_]:
        """Whether each row's values are so common that an equal row is still another sample."""
        name, (train, _, _) = next(iter(self.listing.splits.items()))
        store, none = split.inputs, np.zeros(len(split.rows), np.bool_)
        if not (isinstance(store, ArrayStore) and isinstance(train, ArrayStore) and len(split.rows)):
            return none
        # If many of a user's samples share one row, that array is not all that they are made of.
        if isinstance(train, _UserArray) and np.bincount(self._originals[name]).max() > max(
            8, len(train) // 4
        ):
            return ~none
        if store.holds_images or len(store.shape) != 2:
            return none
        distinct = np.sort(np.unique(self._originals[name], return_index=True)[1])
        return _are_common(store, split.rows, train, distinct)

    def groups(self, split: Split) -> Indices:
        """A number for each of the split's samples, which only duplicates share."""
        names, name = list(self.listing.splits), self.listing.name_of(split)
        own = split.rows + sum(len(self.listing.splits[one].inputs) for one in names[: names.index(name)])
        groups = self._originals[name][split.rows]
        later = np.flatnonzero(groups != own)
        others = later[self.equal_by_chance(split._replace(rows=split.rows[later]))]
        groups[others] = own[others]
        return groups

    def leaked(self, splits: Mapping[str, Split]) -> dict[str, LeakedSamples]:
        """Find the samples of val that are also in train, and those of test that are in either."""
        found, others = {}, {"train": self.groups(splits["train"])}
        for name in (name for name in ("val", "test") if name in splits):
            own = self.groups(splits[name])
            if (is_copy := np.isin(own, np.concatenate(list(others.values())))).any():
                first = int(is_copy.argmax())
                other = next(one for one, theirs in others.items() if own[first] in theirs)
                places = (name, first), (other, int((others[other] == own[first]).argmax()))
                copy, original = (splits[one].inputs.name(int(splits[one].rows[at])) for one, at in places)
                found[name] = LeakedSamples(is_copy, f"{copy} is the same as {original} ({other})")
            others[name] = own
        return found

    def ids(self, split: Split, with_labels: bool) -> Digests:
        """A content hash for each of the split's samples."""
        ids = self._hashes[self.listing.name_of(split)].full_hashes(split.rows)
        if not with_labels:
            return ids
        if self.listing.groups:
            ids = ids + self.listing.group_hashes(split)
        labels = split.labels[split.rows]
        if self.listing.label_kind == "classification":
            names = [xxh3_64_intdigest(ascii(name).encode()) for name in self.listing.classes]
            return ids + np.array(names, np.uint64)[labels]
        return ids + _hash_rows(labels.astype("<f4"))

    def digest(self) -> str:
        """One digest of every byte of every input, in order, and of their groups."""
        digest = xxh3_64()
        for hashes in self._hashes.values():
            digest.update(hashes.all_hashes().astype("<u8").data)
        return digest.hexdigest() + self.listing.groups_digest()


def _are_common(table: ArrayStore, rows: Indices, train: ArrayStore, distinct: Indices) -> NDArray[np.bool_]:
    """Whether each row would likely equal one of train's `distinct` rows, if columns were independent."""
    step = max(2, 2**22 // train.shape[1])
    counted = train.read_with_errors(distinct[: min(step, _MAX_ROWS_COUNTED)])[0]
    columns = [(feature, np.sort(_value_of(feature, counted))) for feature in _features(counted)]
    expected_matches = np.full(len(rows), float(len(distinct)))
    for chunk in chunks(len(rows), step):
        values = table.read_with_errors(rows[chunk])[0]
        for feature, known in columns:
            if expected_matches[chunk].max() < 0.5:
                break
            expected_matches[chunk] *= count_in(known, _value_of(feature, values)) / len(known)
    return expected_matches >= 0.5


def _features(rows: NDArray[Any]) -> list[slice]:
    """Each column is a feature, except that the columns of a one-hot code are one together."""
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


class _UserArray(ArrayStore):
    """Some rows of an array that a user's dataset holds."""

    def __init__(self, array: Any, rows: Indices) -> None:
        self.array, self.rows = array, rows
        self.shape, self.holds_images = (len(rows), *array.shape[1:]), array.ndim > 2

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.asarray(as_array(self.array[self.rows[rows]]))

    def excerpt(self, rows: Indices) -> NDArray[Any]:
        """A little of each row's middle, which touches few pages. An image's edge may be blank."""
        line = (*(side // 2 for side in self.shape[1:-1]), slice(512))
        return np.asarray(as_array(self.array[(self.rows[rows], *line)]))

    def name(self, row: int) -> str:
        return f"sample {row}"


def listing_of(datasets: Mapping[str, Any]) -> Listing | None:
    """List a user's datasets by their inputs, with no labels. None unless those of every split are found."""
    splits = {}
    for name, dataset in datasets.items():
        if isinstance(dataset, IterableDataset) or (store := _inputs_of(dataset)) is None:
            return None
        splits[name] = Split(store, np.zeros(len(store), np.int64), np.arange(len(store)))
    return Listing(splits, "classification", ("",), "", default_fraction=0.0, may_grow=False)


def _inputs_of(dataset: Any) -> _UserArray | ImageFiles | None:
    """The dataset's one list of files, or else its largest array with a row for each sample."""
    try:
        found = find_columns(dataset, np.arange(len(dataset)))
    # If the dataset is broken, training will report that, with its place.
    except Exception:
        return None
    if any(len(pieces) > 1 or len(pieces[0][1]) != len(dataset) for pieces in found.values()):
        return None
    columns = {name: pieces[0] for name, pieces in found.items()}
    if others := [column for column in columns.values() if not is_numeric(column[0])]:
        files = [one for column in others if (one := _files_in(*column))]
        return files[0] if len(files) == 1 else None
    arrays = [
        _UserArray(column, rows)
        for name, (column, rows) in columns.items()
        if isinstance(column, np.ndarray | Tensor) and column.ndim > 1 and name not in LABEL_NAMES
    ]
    largest = max(arrays, key=lambda one: np.prod(one.shape), default=None)
    try:
        return largest if largest and largest[np.arange(1)].size else None
    except Exception:
        return None


def _files_in(column: Any, rows: Indices) -> ImageFiles | None:
    """The files in a list of paths, or of (path, label) pairs as in torchvision's folders."""

    def path(row: int) -> Any:
        entry = column[row]
        is_pair = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], int)
        return entry[0] if is_pair else entry

    first = path(int(rows[0]))
    if not (isinstance(first, str | Path) and os.path.isfile(first)):  # noqa: PTH113 - never raises
        return None
    # A file that is listed twice holds several samples, such as the windows of a recording.
    names = [str(path(row)) for row in range(len(column))]
    is_one_each = len(set(names)) == len(names)
    return ImageFiles(Path.cwd(), FlatPaths(names[row] for row in rows.tolist())) if is_one_each else None


class FileStates(NamedTuple):
    """What the file system says of each file, to tell whether it has changed."""

    sizes: Digests
    # A hash of the name, size, inode and both times. As in git, a file whose key is unchanged is not read.
    keys: Digests
    # Changed so lately that another change might leave its key the same.
    is_recent: NDArray[np.bool_]

    @classmethod
    def of(cls, files: ImageFiles) -> Self:
        root, found = long_path(files.root), np.zeros((len(files), 3), np.uint64)
        for row, name in enumerate(files.paths):
            found[row] = _file_state(join_as_text(root, name), name)
        sizes, keys, is_recent = np.ascontiguousarray(found.T)
        return cls(sizes, keys, is_recent.astype(np.bool_))


def _file_state(path: str | Path, name: str) -> tuple[int, int, bool]:
    with suppress(OSError, ValueError):
        found = os.stat(path)  # noqa: PTH116
        facts = name, found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        is_recent = abs(time.time_ns() - max(facts[3:])) < MTIME_RESOLUTION_NS
        return found.st_size, xxh3_64_intdigest(ascii(facts).encode()), is_recent
    return 0, xxh3_64_intdigest(ascii(name).encode()), True


class _ContentHashes:
    """The hash of each input in a store. None is read twice, and those of files are cached on disk."""

    def __init__(self, store: _Hashable, cache: Path, split: str) -> None:
        self._store = store
        self._digests, self._is_known = np.zeros(len(store), np.uint64), np.zeros(len(store), np.bool_)
        self._states: FileStates | None = None
        self._cached_count = 0
        if isinstance(store, ShardSamples):
            self._digests, self._is_known = store.samples["hash"], ~self._is_known
        elif isinstance(store, ImageFiles):
            self._states, place = FileStates.of(store), str(store.root.resolve())
        elif mapped := _large_file_of(store):
            path, place, rows = mapped
            _, key, is_recent = _file_state(path, place)
            keys = rows.astype(np.uint64) + np.uint64(key)
            self._states = FileStates(self._sizes, keys, np.full(len(store), is_recent))
        if self._states:
            self._cache_file = cache / "digests" / f"{xxh3_64_hexdigest(ascii((place, split)).encode())}.npy"
            self._load_cached(self._states.keys)

    @cached_property
    def _sizes(self) -> Digests:
        if isinstance(self._store, ArrayStore):
            return np.full(len(self._store), math.prod(self._store.shape[1:]), np.uint64)
        if isinstance(self._store, ShardSamples):
            return self._store.samples["length"]
        assert self._states
        return self._states.sizes

    @property
    def is_in_files(self) -> bool:
        return self._states is not None or isinstance(self._store, ShardSamples)

    @property
    def bytes_to_read(self) -> int:
        opening = OPEN_COST_BYTES * isinstance(self._store, ImageFiles)
        return int((self._sizes[~self._is_known] + np.uint64(opening)).sum())

    def sizes(self, rows: Indices) -> Digests:
        return self._sizes[rows]

    def first_blocks(self, rows: Indices) -> Digests:
        store = self._store
        if isinstance(store, ImageFiles):
            is_small, found = self._sizes[rows] <= _FIRST_BLOCK_BYTES, np.zeros(len(rows), np.uint64)
            found[is_small] = self.full_hashes(rows[is_small])
            found[~is_small] = _hash_files(store, rows[~is_small], _FIRST_BLOCK_BYTES)
            return found
        if isinstance(store, MappedArray | _UserArray) and self._sizes[0] > _FIRST_BLOCK_BYTES:
            return _hash_values(store.excerpt, rows, _FIRST_BLOCK_BYTES)
        return self.full_hashes(rows)

    def full_hashes(self, rows: Indices) -> Digests:
        store, new = self._store, rows[~self._is_known[rows]]
        if isinstance(store, ImageFiles):
            self._digests[new] = _hash_files(store, new, None)
        elif isinstance(store, ArrayStore):
            self._digests[new] = _hash_values(
                lambda some: store.read_with_errors(some)[0], new, int(self._sizes[0])
            )
        self._is_known[new] = True
        return self._digests[rows]

    def all_hashes(self) -> Digests:
        """Hash every input, and update the cache."""
        if self.bytes_to_read and isinstance(self._store, MappedArray) and self._states:
            self._store.stored.verify()
        digests = self.full_hashes(np.arange(len(self._store)))
        if self._states and self._cached_count < len(digests):
            is_settled, self._cached_count = ~self._states.is_recent, len(digests)
            # If this can't be saved, the next start only has to read the files again.
            with suppress(OSError, RunError):
                self._cache_file.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(self._cache_file) as file:
                    np.save(file, np.stack([self._states.keys[is_settled], digests[is_settled]]))
        return digests

    def _load_cached(self, keys: Digests) -> None:
        with suppress(OSError, ValueError, EOFError):
            known, digests = np.load(self._cache_file)
            _, here, there = np.intersect1d(keys, known, return_indices=True)
            self._digests[here], self._is_known[here] = digests[there], True
        self._cached_count = int(self._is_known.sum())


def _large_file_of(store: ArrayStore) -> tuple[str | Path, str, Indices] | None:
    """For a large mapped array: its file, a key for its place in that, and the store's rows in it."""
    if isinstance(store, MappedArray) and store.stored.size > MAX_CHECKED_BYTES:
        return store.stored.path, f"{store.stored.path}{store.stored.offset}", np.arange(len(store))
    if isinstance(store, _UserArray) and isinstance(array := store.array, np.memmap):
        base: Any = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        offset = array.offset + array.ctypes.data - base.ctypes.data
        place = array.filename, offset, array.strides, array.shape
        if array.filename and array.mode == "r" and array.nbytes > MAX_CHECKED_BYTES:
            return array.filename, ascii((place, array.dtype.str)), store.rows
    return None


def _find_originals(stores: Sequence[_ContentHashes], lengths: Sequence[int]) -> Indices:
    """Number the samples of all stores in a row, and give for each the first with the same bytes.

    Sizes are compared first, and then first blocks, so that few samples are read whole.
    """
    starts = np.cumsum([0, *lengths])
    firsts = candidates = np.arange(starts[-1])
    keys = np.zeros(len(firsts), np.uint64)
    stages = _ContentHashes.sizes, _ContentHashes.first_blocks, _ContentHashes.full_hashes
    for stage in stages if any(one.bytes_to_read for one in stores) else stages[-1:]:
        parts = np.split(candidates, np.searchsorted(candidates, starts[1:-1]))
        found = [stage(one, part - start) for one, part, start in zip(stores, parts, starts, strict=False)]
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + np.concatenate(found)
        distinct, counts = np.unique(keys, return_counts=True)
        is_repeated = np.isin(keys, distinct[counts > 1])
        candidates, keys = candidates[is_repeated], keys[is_repeated]
    _, places, groups = np.unique(keys, return_index=True, return_inverse=True)
    firsts[candidates] = candidates[places][groups]
    return firsts


def _hash_files(files: ImageFiles, rows: Indices, limit: int | None) -> Digests:
    """Hash each file, or only its first `limit` bytes."""
    digests, root = np.zeros(len(rows), np.uint64), long_path(files.root)

    def read(chunk: slice) -> None:
        for place in range(len(rows))[chunk]:
            name, digest = files.paths[rows[place]], xxh3_64()
            try:
                with io.FileIO(join_as_text(root, name)) as file:
                    while block := file.read(limit or 2**16):
                        digest.update(block)
                        if limit:
                            break
            # Training reports or skips it. Its name is hashed, so that it equals no other unreadable file.
            except (OSError, ValueError):
                digest.update(ascii(name).encode())
            digests[place] = digest.intdigest()

    in_threads(read, chunks(len(rows), _CHUNK_FILES), _THREADS)
    return digests


def _hash_values(read: Callable[[Indices], NDArray[Any]], rows: Indices, size: int) -> Digests:
    """Hash each row's values, whatever their type and order in memory."""
    digests = np.zeros(len(rows), np.uint64)
    # Short rows go in chunks that stay in the processor's cache.
    for chunk in chunks(len(rows), max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // size))):
        values = read(rows[chunk])
        # Adding zero makes -0 the same as 0.
        digests[chunk] = _hash_rows(
            values if values.dtype == np.uint8 else values.astype("<f8", copy=False) + 0.0
        )
    return digests


def _hash_rows(values: NDArray[Any]) -> Digests:
    rows: Any = np.ascontiguousarray(values).reshape(len(values), -1)
    if 0 < (size := rows.shape[1] * rows.itemsize) <= _FIRST_BLOCK_BYTES:
        # A short row is copied to bytes sooner than NumPy makes a view of it.
        rows = rows.view(f"V{size}").ravel().tolist()
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(rows))
