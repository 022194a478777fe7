"""The `arrays` source: memory-mapped .npy and .npz files. Nothing is unpickled."""

import hashlib
import json
import logging
import math
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import product
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.lib import format as npy
from numpy.typing import NDArray

from framework.config.schema import ArraysArgs, LabelKind
from framework.data.image_files import paths_in
from framework.data.listing import (
    SKIP_HINT,
    SPLIT_WORDS,
    SPLITS,
    ArrayStore,
    ClassesAndLabels,
    ClassNames,
    Indices,
    Labels,
    Listing,
    ReadErrors,
    SourceRequest,
    Split,
    UnreadableSampleError,
    cache_of,
    check_cache_writable,
    join_names,
    split_in,
    words,
)
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import retry_if_locked, why_unreadable, write_atomically

log = logging.getLogger("crosstrain")

# The names under which arrays are looked for, the likeliest first.
_USUAL_NAMES = {
    "inputs": (
        *("x", "images", "image", "imgs", "img"),
        *("inputs", "input", "features", "samples", "data", "arr0"),
    ),
    "target": ("y", "labels", "label", "targets", "target", "arr1"),
}
_CLASS_NAMES = ("classes", "classnames", "labelnames", "targetnames")
_IMAGE_CHANNELS = (1, 3, 4)

# An array up to this size is checked in full at the start. A larger one is checked while training runs.
MAX_CHECKED_BYTES = 256 << 20
# The most that a fingerprint covers of the inputs. Runs record fingerprints, so these can't change.
_FINGERPRINT_ROWS, _FINGERPRINT_VALUES = 1024, 1 << 22
# The format version of the unpacked copies in the cache.
FORMAT = 1

# Limits against hostile files.
MAX_FILES = 1000
MAX_MEMBERS = 1000
MAX_UNPACKED_BYTES = 64 << 30
# Real data compresses to a tenth, or a hundredth if it is sparse. Small arrays may have any ratio.
MAX_PACKING_RATIO = 200
ANY_RATIO_UP_TO_BYTES = 256 << 20
_MAX_DIRECTORY_BYTES = 1 << 20
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, struct.error, UnicodeError

_COPY_HINT = "Copy or save it again."
_STACK_HINT = "Stack the samples into one array of inputs and one of labels."


@dataclass(frozen=True)
class StoredArray:
    """An array's place in a file, and its header. It holds no data, so it is cheap to send to a worker."""

    path: Path
    label: str  # for messages
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool
    offset: int
    # Its entry in an .npz file, if it is compressed. `offset` then counts from the entry's start.
    packed: zipfile.ZipInfo | None = None
    # Its name in an .npz file, if it is not compressed. Mapping it bypasses the checksum: see `verify`.
    member: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def place(self, row: int) -> str:
        return f"{self.label}, row {row}"

    def verify(self) -> None:
        """Check an uncompressed .npz member against its CRC, by reading it to the end."""
        if not self.member:
            return
        with _reading(self.path), zipfile.ZipFile(self.path) as archive, archive.open(self.member) as inner:
            while inner.read(1 << 22):
                pass

    def mapped(self) -> NDArray[Any]:
        if not self.size:
            return np.empty(self.shape, self.dtype)
        with _reading(self.path), retry_if_locked(lambda: self.path.open("rb")) as file:
            order: Any = "F" if self.is_fortran else "C"
            return np.asarray(np.memmap(file, self.dtype, "r", self.offset, self.shape, order))


class MappedArray(ArrayStore):
    """An `ArrayStore` over a mapped file. It is pickled as its place in the file, not as its data.

    After preloading, `copy` holds the file's array in memory, and is read and pickled in its place.
    """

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
        batch, errors = self.read_with_errors(rows)
        if errors:
            raise UnreadableSampleError(errors[min(errors)])
        return batch

    def read_with_errors(self, rows: Indices) -> tuple[NDArray[Any], ReadErrors]:
        batch = np.ascontiguousarray(self._array[rows], self._dtype)
        errors: ReadErrors = {}
        # Checked for each batch, as a pass over a large file at the start could take minutes.
        if self.stored.dtype.kind == "f" and not (is_finite := np.isfinite(batch)).all():
            hint = "Fill it in, as numpy.nan_to_num does, or remove the sample."
            for place in np.flatnonzero(~is_finite.reshape(len(batch), -1).all(axis=1)).tolist():
                value = batch[place][~is_finite[place]][0]
                errors[place] = f"{self.name(int(rows[place]))}: holds {value}. {hint}"
                batch[place] = 0
        return batch, errors

    def excerpt(self, rows: Indices) -> NDArray[Any]:
        """A little of each row, which touches few pages. Not an image's edge, which may be blank."""
        line: tuple[Any, ...] = (*[0] * (len(self.shape) - 2), slice(512))
        if self.holds_images:
            line = slice(None), self.shape[2] // 2
        return np.ascontiguousarray(self._array[(rows, *line)], self._dtype)

    def check_finite(self) -> None:
        """Look for NaN and Inf now: one in the test set would otherwise show only after training."""
        rows = np.arange(len(self)) if self.stored.size <= MAX_CHECKED_BYTES else _spread_rows(self)
        for some in np.array_split(rows, 16) if self.stored.dtype.kind == "f" else ():
            if errors := self.read_with_errors(some)[1]:
                raise InputError(f"{errors[min(errors)]}\n{SKIP_HINT}")

    def name(self, row: int) -> str:
        return self.stored.place(row)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self.stored, self._copy)


class _NamedArray(NamedTuple):
    split: str | None
    # Its name without the split, and the last word of that: mnist_train_labels gives mnistlabels and labels.
    names: tuple[str, ...]
    array: StoredArray


def list_arrays(request: SourceRequest) -> Listing:
    data, root, label_kind, is_lenient = request[:4]
    args, cache = ArraysArgs.model_validate(data.args), cache_of(data)
    arrays = _arrays_under(root)
    pairs = _input_label_pairs(root, arrays, args)
    for inputs, target in pairs.values():
        _check_inputs(inputs)
        if inputs.shape[:1] != target.shape[:1] and not target.dtype.hasobject:
            shapes = f"has the shape {list(inputs.shape)}, but {target.label} has {list(target.shape)}"
            raise InputError(f"{inputs.label} {shapes}. The first axis of both must count the samples.")
    stores = {split: MappedArray(unpacked(inputs, cache)) for split, (inputs, _) in pairs.items()}
    train = stores["train"].stored
    for store in stores.values():
        if data.on_error != "skip":
            store.check_finite()
        if (store.shape[1:], store.holds_images) != (stores["train"].shape[1:], stores["train"].holds_images):
            one, other = (f"{list(x.shape[1:])} {x.dtype.name}" for x in (store.stored, train))
            problem = f"has samples of {one}, but train has {other}"
            raise InputError(f"{store.stored.label}: {problem}. Save them alike.")
    if train.dtype != np.uint8 and len(train.shape) == 4 and train.shape[1] > 4 >= train.shape[3]:
        message = "%s is %s, so it is read as numbers with %d channels. If it holds images, save it as uint8."
        log.warning(message, train.label, train.dtype.name, train.shape[1])
    texts = (one for one in arrays if one.array.dtype.kind in "US")
    names = next((one.array for one in texts if one.names[0] in _CLASS_NAMES), None)
    targets = {split: unpacked(target, cache) for split, (_, target) in pairs.items()}
    classes, labels = _read_labels(targets, label_kind, names and unpacked(names, cache), is_lenient)
    splits = {split: Split(store, labels[split], np.arange(len(store))) for split, store in stores.items()}
    return Listing(splits, label_kind, classes, arrays_fingerprint(splits, classes))


def read_array_inputs(path: Path, args: ArraysArgs, cache: Path) -> ArrayStore:
    """Read inputs for prediction, from a file that needs no labels. Of several splits, the test's."""
    arrays = _named_arrays_in(path, None, use_file_name=False)
    groups = ([one for one in arrays if one.split == split] for split in (None, "test", "val", "train"))
    found = (array for group in groups if (array := _find_array(group, "inputs", args)))
    if not (inputs := arrays[0].array if len(arrays) == 1 else next(found, None)):
        raise _not_found(path, arrays, "inputs", args)
    _check_inputs(inputs)
    return MappedArray(unpacked(inputs, cache))


def _check_inputs(inputs: StoredArray) -> None:
    if inputs.dtype.kind not in "biufO":
        hint = "Convert it to an array of real numbers, with .astype(float), say."
        raise InputError(f"{inputs.label}: holds {inputs.dtype}, which can't be inputs. {hint}")
    if not inputs.dtype.hasobject and not (inputs.shape and inputs.size):
        problem = f"has the shape {list(inputs.shape)}, so no samples"
        raise InputError(f"{inputs.label}: {problem}. Fill or remove it.")


def as_images(array: NDArray[Any]) -> NDArray[np.uint8] | None:
    """View the array as N x C x H x W, or return None if it does not hold images."""
    if array.dtype != np.uint8 or array.ndim not in (3, 4):
        return None
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1], array.shape[3]
    if last in _IMAGE_CHANNELS and (first not in _IMAGE_CHANNELS or last <= first):
        return array.transpose(0, 3, 1, 2)
    return array if first in _IMAGE_CHANNELS else None


def arrays_fingerprint(splits: Mapping[str, Split], classes: Sequence[str]) -> str:
    """Hash every label, and evenly spaced inputs of each split, whatever their type and memory order."""
    digest = hashlib.sha256(json.dumps(list(classes)).encode())
    for name, (inputs, labels, _) in splits.items():
        assert isinstance(inputs, ArrayStore)
        spread, _ = inputs.read_with_errors(_spread_rows(inputs))
        digest.update(f"{name}{list(inputs.shape)}".encode())
        for values in spread, labels:
            digest.update(np.ascontiguousarray(values, "u1" if values.dtype == np.uint8 else "<f8").data)
    return digest.hexdigest()


def _spread_rows(inputs: ArrayStore) -> Indices:
    count = min(len(inputs), _FINGERPRINT_ROWS, max(1, _FINGERPRINT_VALUES // math.prod(inputs.shape[1:])))
    # NumPy 1 counts in 32 bits on Windows, which two million rows would overflow.
    return np.arange(count, dtype=np.int64) * (len(inputs) - 1) // max(1, count - 1)


def _arrays_under(root: Path) -> list[_NamedArray]:
    """The arrays of one file, of a folder's files, or of the files in its split folders."""
    if not os.path.exists(root):  # noqa: PTH110 - never raises
        raise SettingError("data.root", f"is {root}, which does not exist. Name an .npz file, or a folder.")
    if not root.is_dir():
        return _named_arrays_in(root, None, use_file_name=False)
    files = [(path, None) for path in paths_in(root) if _holds_arrays(path)]
    folders = [(path, *split_in(path.name)) for path in paths_in(root) if not files and path.is_dir()]
    inner = [(one, split) for path, split, rest in folders if not rest for one in paths_in(path)]
    if not (every := [*files, *((path, split) for path, split in inner if _holds_arrays(path))]):
        raise SettingError("data.root", f"is {root}, which holds no .npy or .npz file. Name their folder.")
    if len(every) > MAX_FILES:
        raise InputError(f"{root}: holds more than the limit of {MAX_FILES} array files. {_STACK_HINT}")
    return [named for path, split in every for named in _named_arrays_in(path, split, use_file_name=True)]


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") and not path.is_dir()


def _named_arrays_in(path: Path, split: str | None, use_file_name: bool) -> list[_NamedArray]:
    found, arrays = [], arrays_in(path)
    for key, array in arrays.items():
        name = path.stem if len(arrays) == 1 and key in ("", "arr_0") else key
        own, rest = split_in(name)
        last = [word for word in words(name) if word not in SPLIT_WORDS][-1:]
        of_file = split_in(path.stem)[0] if use_file_name else None
        found.append(_NamedArray(own or of_file or split, (rest, *last), array))
    return found


def _find_array(arrays: list[_NamedArray], role: str, args: ArraysArgs) -> StoredArray | None:
    """Find the array for `role`, which is "inputs" or "target", by its name."""
    given = getattr(args, role)
    wanted = (split_in(given)[1],) if given else _USUAL_NAMES[role]
    for depth, name in product((0, 1), wanted):
        found = [one.array for one in arrays if one.names[depth : depth + 1] == (name,)]
        if len(found) > 1:
            hint = f"Name one in data.args.{role}, or set data.root to a single file."
            raise InputError(f"{found[0].label} and {found[1].label} may both be the {role}. {hint}")
        if found:
            return found[0]
    return None


def _input_label_pairs(
    root: Path, arrays: list[_NamedArray], args: ArraysArgs
) -> dict[str, tuple[StoredArray, StoredArray]]:
    """Each split's inputs and labels."""
    has_train = any(one.split == "train" for one in arrays)
    found = {}
    for split in SPLITS:
        own = [one for one in arrays if (one.split or (None if has_train else "train")) == split]
        inputs, target = _find_array(own, "inputs", args), _find_array(own, "target", args)
        if split != "train" and not target:
            if inputs:
                message = "%s has no labels, and is left out. `crosstrain predict` takes such an array."
                log.warning(message, inputs.label)
            continue
        if not inputs or not target or inputs == target:
            raise _not_found(root, arrays, "target" if inputs else "inputs", args, f" for {split}")
        found[split] = inputs, target
    return found


def _not_found(
    root: Path, arrays: list[_NamedArray], role: str, args: ArraysArgs, purpose: str = ""
) -> InputError:
    has = f"It has: {join_names(one.array.label for one in arrays) or 'no arrays'}."
    if given := getattr(args, role):
        hint = suggestion(given, (one.names[0] for one in arrays)) or has
        return SettingError(f"data.args.{role}", f"is {given}, but {root} has no such array{purpose}. {hint}")
    hint = f"Call the array {' or '.join(_USUAL_NAMES[role][:2])}, or name it in data.args.{role}."
    if root.suffix.lower() == ".npy":
        hint = "Set data.root to the folder that holds the inputs and the labels."
    return InputError(f"{root}: has no array that is named as the {role}{purpose}. {has} {hint}")


def _read_labels(
    arrays: Mapping[str, StoredArray], kind: LabelKind, names: StoredArray | None, is_lenient: bool
) -> ClassesAndLabels:
    """Read each split's labels. `names` holds a name for each class or column, if the data has those."""
    values = {split: _label_columns(array, kind) for split, array in arrays.items()}
    train, width = arrays["train"], values["train"].shape[1]
    for split, array in arrays.items():
        if values[split].shape[1] != width:
            problem = f"has {values[split].shape[1]} value(s) for each sample, but {train.label} has {width}"
            raise InputError(f"{array.label}: {problem}. Save them alike.")
    known = _texts(names.mapped().ravel(), names) if names else []
    if kind == "classification" and width == 1:
        return _class_labels(arrays, {split: one[:, 0] for split, one in values.items()}, known, is_lenient)
    labels = {split: _numeric_labels(arrays[split], one, kind) for split, one in values.items()}
    usual = ["target"] if width == 1 else [str(number) for number in range(width)]
    return known if len(set(known)) == len(known) == width else usual, labels


def _label_columns(array: StoredArray, kind: LabelKind) -> NDArray[Any]:
    if array.dtype.kind not in ("biufUS" if kind == "classification" else "biuf"):
        other = "text" if kind == "classification" else "set task.name=classification"
        hint = f"Save numbers, or {other}."
        raise InputError(f"{array.label}: holds {array.dtype}, which can't be labels for {kind}. {hint}")
    if sum(side > 1 for side in array.shape[1:]) > 1 or 0 in array.shape:
        hint = (
            "Give one label or one row of numbers for each sample, or write a source and a task of your own."
        )
        raise InputError(f"{array.label}: has the shape {list(array.shape)}. {hint}")
    values = array.mapped().reshape(array.shape[0], -1)
    if array.dtype.kind in "US" and values.shape[1] > 1:
        raise InputError(f"{array.label}: has several texts for each sample. Save one.")
    if array.dtype.kind == "f":
        _refuse_any(array, values, ~np.isfinite(values), "Fill it in, or remove the sample.")
    return values


def _refuse_any(array: StoredArray, values: NDArray[Any], wrong: NDArray[np.bool_], hint: str) -> None:
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        raise InputError(f"{array.label}: row {place[0]} has {values[place]}. {hint}")


def _numeric_labels(array: StoredArray, values: NDArray[Any], kind: LabelKind) -> Labels:
    if kind == "regression":
        too_large = np.abs(values.astype(np.float64)) > np.finfo(np.float32).max
        _refuse_any(array, values, too_large, "That is too large for a target: scale it.")
        return values.astype(np.float32, order="C")
    hint = f"A row of labels for {kind} has only 0 and 1. To predict quantities, set task.name=regression."
    _refuse_any(array, values, (values != 0) & (values != 1), hint)
    if kind == "multilabel":
        return values.astype(np.float32, order="C")
    marks = np.count_nonzero(values, axis=1)
    _refuse_any(array, marks, marks != 1, "That many classes are marked, not one. Set task.name=multilabel.")
    return np.asarray(values.argmax(1), np.int64)


def _texts(values: NDArray[Any], array: StoredArray) -> list[str]:
    try:
        return [one.decode() if isinstance(one, bytes) else str(one) for one in values.tolist()]
    except (UnicodeError, SystemError):
        raise InputError(f"{array.label}: holds text that is not UTF-8. Decode it before saving.") from None


def _class_labels(
    arrays: Mapping[str, StoredArray], values: Mapping[str, NDArray[Any]], known: list[str], is_lenient: bool
) -> ClassesAndLabels:
    texts = {split: _texts(one, arrays[split]) for split, one in values.items()}
    for split, array in arrays.items():
        if "" in texts[split]:
            raise InputError(f"{array.label}: row {texts[split].index('')} has no label. Fill it in.")
    classes = ClassNames(texts["train"], is_lenient)
    classes.check_for_classification(arrays["train"].label)
    labels = {split: classes.numbers(texts[split], array.place) for split, array in arrays.items()}
    are_named = len(set(known)) == len(known) and classes.names == [str(n) for n in range(len(known))]
    return known if are_named else classes.names, labels


def arrays_in(path: Path) -> dict[str, StoredArray]:
    """The arrays in an .npy or .npz file, by name. An .npy file's one array has the empty name."""
    with _reading(path), retry_if_locked(lambda: path.open("rb")) as file:
        if file.peek(2)[:2] != b"PK":
            return {"": _read_header(file, path, str(path), path.stat().st_size)}
        with _open_archive(file, path) as archive:
            members = [one for one in archive.infolist() if one.filename.endswith(".npy")]
            return {one.filename[:-4]: _read_member(archive, one, file, path) for one in members}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise InputError(f"{path}: is cut short or damaged ({error}). {_COPY_HINT}") from None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)}") from None


def _open_archive(file: IO[bytes], path: Path) -> zipfile.ZipFile:
    # zipfile would read a directory of any length before it could be counted.
    end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    if not (end and end[5] > _MAX_DIRECTORY_BYTES):
        archive = zipfile.ZipFile(file)
        if len(archive.infolist()) <= MAX_MEMBERS:
            return archive
    raise InputError(f"{path}: holds more than the limit of {MAX_MEMBERS} arrays. {_STACK_HINT}")


def _read_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: IO[bytes], path: Path
) -> StoredArray:
    label = f"{path}[{member.filename[:-4]}]"
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{label}: is encrypted, or not packed as NumPy does it. Save it with numpy.savez.")
    with archive.open(member) as inner:
        array = _read_header(inner, path, label, member.file_size)
    if member.compress_type != zipfile.ZIP_STORED:
        return replace(array, packed=member)
    # The member's own header may be longer than the one in the directory.
    file.seek(member.header_offset + 26)
    start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    if start + member.file_size > path.stat().st_size:
        raise EOFError("an array goes past its end")
    return replace(array, offset=int(start + array.offset), member=member.filename)


def _read_header(file: IO[bytes], path: Path, label: str, size: int) -> StoredArray:
    try:
        version = npy.read_magic(file)
        start = file.read(2 if version == (1, 0) else 4)
        # NumPy checks the length only when it has read that much.
        length = min(int.from_bytes(start, "little"), 1 << 16)
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(BytesIO(start + file.read(length)))
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError):
        hint = "Write it with numpy.save or numpy.savez; pickles are never read."
        raise InputError(f"{label}: is no NumPy array, or its start is damaged. {hint}") from None
    array = StoredArray(path.resolve(), label, shape, dtype, is_fortran, file.tell())
    if not dtype.hasobject and (min(shape, default=0) < 0 or array.offset + array.size > size):
        problem = f"is cut short: it has {size:,} bytes, and needs {array.offset + array.size:,}"
        raise InputError(f"{label}: {problem}. {_COPY_HINT}")
    return array


def unpacked(array: StoredArray, cache: Path) -> StoredArray:
    """Return an array that can be mapped: itself, or a copy in the cache that all runs and ranks share."""
    if array.dtype.hasobject:
        problem = "holds Python objects, which are never read, as that could run code"
        hint = "Save numbers of one shape, or text with .astype(str)."
        raise InputError(f"{array.label}: {problem}. {hint}")
    if not (member := array.packed):
        if array.size <= MAX_CHECKED_BYTES:
            array.verify()
        return array
    size = array.offset + array.size
    # The directory may overstate the compressed size.
    packed_size = min(member.compress_size, array.path.stat().st_size)
    if size > min(MAX_UNPACKED_BYTES, max(ANY_RATIO_UP_TO_BYTES, MAX_PACKING_RATIO * packed_size)):
        limits = f"{MAX_UNPACKED_BYTES >> 30} GiB, and to {MAX_PACKING_RATIO} times its packed size"
        problem = f"would unpack to {size:,} bytes, and an array may unpack to {limits}"
        raise InputError(f"{array.label}: {problem}. Save it uncompressed, with numpy.savez or numpy.save.")
    check_cache_writable(cache)
    # Keyed by content, not by path: a container sees every data folder under the same path.
    content = f"{member.filename} {member.CRC} {member.file_size} {member.compress_size}"
    copy = cache / f"array-{FORMAT}-{hashlib.sha256(content.encode()).hexdigest()[:24]}.npy"
    result = replace(array, path=copy.resolve(), packed=None)
    with FileLock(copy.with_suffix(".lock")):
        with suppress(InputError):
            if arrays_in(copy).get("") == replace(result, label=str(copy)):
                return result
        if size > (free := shutil.disk_usage(cache).free):
            problem = f"is {cache}, which has {free:,} bytes free, and {array.label} needs {size:,}"
            raise SettingError("data.cache_dir", f"{problem}. Make room, or set another.")
        _unpack(array, member, copy)
    return result


def _unpack(array: StoredArray, member: zipfile.ZipInfo, copy: Path) -> None:
    size = array.offset + array.size
    with _reading(array.path), zipfile.ZipFile(array.path) as archive, archive.open(member) as inner:  # noqa: SIM117
        with write_atomically(copy) as file:
            # Reading to the end checks the checksum.
            while file.tell() <= size and (block := inner.read(1 << 20)):
                file.write(block)
            if file.tell() != size:
                raise EOFError("an array has another size than its header says")
