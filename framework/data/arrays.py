"""The source `arrays`: inputs and labels in .npy and .npz files, which are mapped and not loaded."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.data_schema import LabelKind
from framework.config.source_args import ArraysArgs
from framework.data import array_names
from framework.data.array_files import MOST_CHECKED_BYTES, StoredArray, unpacked
from framework.data.array_labels import labels_of
from framework.data.listing import (
    HOW_TO_SKIP,
    ArrayStore,
    Faults,
    Indices,
    Listing,
    Split,
    UnreadableSampleError,
)
from framework.host.errors import InputError

log = logging.getLogger("crosstrain")

# Runs record fingerprints, so these two can't change.
SPREAD_ROWS = 1024
SPREAD_VALUES = 1 << 22
_CHANNELS = (1, 3, 4)


class MappedArray(ArrayStore):
    """It travels to a worker as its place in a file, not as a copy."""

    def __init__(self, stored: StoredArray, copy: NDArray[Any] | None = None) -> None:
        self.stored, self._copy = stored, copy
        self.as_stored = array = stored.mapped() if copy is None else copy
        images = as_images(array)
        self.holds_images = images is not None
        self._array = images if images is not None else array[:, None] if array.ndim == 1 else array
        self.shape = self._array.shape
        # torch lacks some of NumPy's types, and has no other byte order.
        self._dtype = np.uint8 if self.holds_images else np.result_type(array.dtype.type, np.float32)
        if np.dtype(self._dtype).itemsize > 8:
            self._dtype = np.dtype(np.float64)

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        batch, faults = self.with_faults(rows)
        if faults:
            raise UnreadableSampleError(faults[min(faults)])
        return batch

    def with_faults(self, rows: Indices) -> tuple[NDArray[Any], Faults]:
        batch = np.ascontiguousarray(self._array[rows], self._dtype)
        faults: Faults = {}
        # Here, as a pass over a large file at the start could take minutes.
        if self.stored.dtype.kind == "f" and not (is_finite := np.isfinite(batch)).all():
            cure = "Fill it in, as numpy.nan_to_num does, or remove the sample."
            for place in np.flatnonzero(~is_finite.reshape(len(batch), -1).all(axis=1)).tolist():
                value = batch[place][~is_finite[place]][0]
                faults[place] = f"{self.name(int(rows[place]))}: holds {value}. {cure}"
                batch[place] = 0
        return batch, faults

    def piece(self, rows: Indices) -> NDArray[Any]:
        """A little of each row, from few pages of the file. An image's edge may be blank."""
        line: tuple[Any, ...] = (
            (slice(None), self.shape[2] // 2)
            if self.holds_images
            else (*[0] * (len(self.shape) - 2), slice(512))
        )
        return np.ascontiguousarray(self._array[(rows, *line)], self._dtype)

    def check(self) -> None:
        """Or a NaN among the test's inputs would show only after all the training."""
        rows = np.arange(len(self)) if self.stored.size <= MOST_CHECKED_BYTES else _spread_rows(self)
        for some in np.array_split(rows, 16) if self.stored.dtype.kind == "f" else ():
            if faults := self.with_faults(some)[1]:
                raise InputError(f"{faults[min(faults)]}\n{HOW_TO_SKIP}")

    def name(self, row: int) -> str:
        return f"{self.stored.label}, row {row}"

    def served_from(self, copy: NDArray[Any]) -> "MappedArray":
        """With the same names and faults. `copy` is `as_stored` in memory, and travels too."""
        return MappedArray(self.stored, copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self.stored, self._copy)


def as_images(array: NDArray[Any]) -> NDArray[np.uint8] | None:
    """A view as images x channels x height x width, if it holds images."""
    if array.dtype != np.uint8 or array.ndim not in (3, 4):
        return None
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1], array.shape[3]
    if last in _CHANNELS and (first not in _CHANNELS or last <= first):
        return array.transpose(0, 3, 1, 2)
    return array if first in _CHANNELS else None


def list_arrays(
    root: Path,
    args: ArraysArgs,
    label_kind: LabelKind,
    cache: Path,
    skips: bool = False,
    is_lenient: bool = False,
) -> Listing:
    arrays = array_names.named_arrays(root)
    pairs = array_names.pairs(root, arrays, args)
    for inputs, target in pairs.values():
        _check_inputs(inputs)
        if inputs.shape[:1] != target.shape[:1] and not target.dtype.hasobject:
            shapes = f"has the shape {list(inputs.shape)}, but {target.label} has {list(target.shape)}"
            raise InputError(f"{inputs.label} {shapes}. The first axis of both must count the samples.")
    stores = {split: MappedArray(unpacked(inputs, cache)) for split, (inputs, _) in pairs.items()}
    for split, store in stores.items():
        if not skips:
            store.check()
        if (store.shape[1:], store.holds_images) != (stores["train"].shape[1:], stores["train"].holds_images):
            one, other = (f"{list(x.shape[1:])} {x.dtype.name}" for x in (pairs[split][0], pairs["train"][0]))
            raise InputError(
                f"{pairs[split][0].label}: has samples of {one}, but train has {other}. Save them alike."
            )
    _warn_of_channels_last(pairs["train"][0])
    names = array_names.class_names(arrays)
    targets = {split: unpacked(target, cache) for split, (_, target) in pairs.items()}
    classes, labels = labels_of(targets, label_kind, names and unpacked(names, cache), is_lenient)
    splits = {split: Split(store, labels[split], np.arange(len(store))) for split, store in stores.items()}
    return Listing(splits, label_kind, classes, arrays_fingerprint(splits, classes))


def _check_inputs(inputs: StoredArray) -> None:
    if inputs.dtype.kind not in "biufO":
        cure = "Convert it to an array of real numbers, with .astype(float), say."
        raise InputError(f"{inputs.label}: holds {inputs.dtype}, which can't be inputs. {cure}")
    if not inputs.dtype.hasobject and not (inputs.shape and inputs.size):
        raise InputError(
            f"{inputs.label}: has the shape {list(inputs.shape)}, so no samples. Fill or remove it."
        )


def _warn_of_channels_last(inputs: StoredArray) -> None:
    if inputs.dtype != np.uint8 and len(inputs.shape) == 4 and inputs.shape[1] > 4 >= inputs.shape[3]:
        message = "%s is %s, so it is read as numbers with %d channels. If it holds images, save it as uint8."
        log.warning(message, inputs.label, inputs.dtype.name, inputs.shape[1])


def arrays_fingerprint(splits: Mapping[str, Split], classes: Sequence[str]) -> str:
    """Of every label, and of some inputs spread over each split, whatever their type and order in memory."""
    digest = hashlib.sha256(json.dumps(list(classes)).encode())
    for name, (inputs, labels, _) in splits.items():
        assert isinstance(inputs, ArrayStore)
        spread, _ = inputs.with_faults(_spread_rows(inputs))
        digest.update(f"{name}{list(inputs.shape)}".encode())
        for values in spread, labels:
            digest.update(np.ascontiguousarray(values, "u1" if values.dtype == np.uint8 else "<f8").data)
    return digest.hexdigest()


def _spread_rows(inputs: ArrayStore) -> Indices:
    count = min(len(inputs), SPREAD_ROWS, max(1, SPREAD_VALUES // math.prod(inputs.shape[1:])))
    # NumPy 1 counts in 32 bits on Windows, which two million rows would overflow.
    return np.arange(count, dtype=np.int64) * (len(inputs) - 1) // max(1, count - 1)


def read_inputs(path: Path, args: ArraysArgs, cache: Path) -> ArrayStore:
    """From a file that needs no labels. Where it has several splits, those of the test."""
    arrays = array_names.named_in(path, None, use_file_name=False)
    groups = ([one for one in arrays if one.split == split] for split in (None, "test", "val", "train"))
    found = (array for group in groups if (array := array_names.find(group, "inputs", args)))
    if not (inputs := arrays[0].array if len(arrays) == 1 else next(found, None)):
        raise array_names.not_found(path, arrays, "inputs", args)
    _check_inputs(inputs)
    return MappedArray(unpacked(inputs, cache))
