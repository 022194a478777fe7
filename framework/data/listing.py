"""The contract of a built-in source (`SourceRequest` in, `Listing` out), and helpers that sources share."""

import functools
import logging
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch.utils.data import get_worker_info
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from framework.config.schema import DataConfig, LabelKind
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import default_cache, local_path, why_unwritable
from framework.host.resources import local_ranks, usable_cpus

log = logging.getLogger("crosstrain")

T = TypeVar("T")
Indices = NDArray[np.int64]
# 64 random bits for each sample, which decide its augmentation.
Bits = NDArray[np.uint64]
# int64 class numbers, or a float32 row for each sample: 0 and 1 for multi-label, targets for regression.
Labels = NDArray[Any]
# The class names, and each split's labels.
ClassesAndLabels = tuple[list[str], dict[str, Labels]]
# The error message of each sample that could not be read, by its place in the batch.
ReadErrors = dict[int, str]

SPLITS = ("train", "val", "test")
# The test set is read only once, so it is neither cached nor preloaded.
READ_EVERY_EPOCH = ("train", "val")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SKIP_HINT = "`crosstrain check --data` lists all such samples. To pass over them, set data.on_error=skip."

# Decoding an image holds the GIL for about a tenth of the time, so more threads would only queue for it.
MAX_THREADS = 8
# Cached, as the call takes longer than decoding a photograph.
_cpus = functools.cache(usable_cpus)

_MAX_NAMES_SHOWN = 12
_PATHS_PER_CHUNK = 4096

# A comma before three digits may be a thousands separator.
_NUMBER = re.compile(r"[-+]?\d{1,40}(\.\d{0,40}|,(?!\d{3}$)\d{1,40})?([eE][-+]?\d\d?)?", re.ASCII)
# A numeric label whose spelling matters: 007 is not 7, and 1.10 is not 1.1. 1.0 is 1, as programs write that.
_CLASS_CODE = re.compile(r"0\d+([.,]\d+)?|\d+[.,]\d*[1-9]\d*", re.ASCII)
# Labels this short may be letters or genotypes, where `a` and `A` do differ.
_MAX_CASE_SENSITIVE_LENGTH = 2
MANY_CLASSES = 20
# Drops invisible characters, and turns the digits and signs of Asian input methods into ASCII.
_PLAIN = {
    **dict.fromkeys(map(ord, "\0\u200b\ufeff")),
    **{ord(usual) + 0xFEE0: usual for usual in "0123456789+-."},
    ord("\u2212"): "-",
}


class UnreadableSampleError(InputError):
    """One sample can't be read; `data.on_error` may skip it. The message starts with the sample's name."""


class QuantitiesError(InputError):
    """The labels were read as classes, but are quantities."""


class Ids(NamedTuple):
    """A table's id column, which `predict` carries through."""

    column: str
    # As written, for each row of the store.
    values: "FlatPaths"


class ImageStore(ABC):
    """Images of any size, read one at a time. Workers get a copy, so keep no Python object per image."""

    ids: Ids | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def image(self, row: int) -> Image:
        """The image in mode RGB or L, as a viewer would show it."""

    def name(self, row: int) -> str:
        """The image's name in messages, such as its path."""
        return f"image {row}"


class ArrayStore(ABC):
    """Inputs of one shape, read a batch at a time."""

    # Of the whole array. Images are uint8, as N x C x H x W.
    shape: tuple[int, ...]
    holds_images: bool
    ids: Ids | None = None

    @abstractmethod
    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        """Return the rows in a new array, which the caller may change."""

    def read_with_errors(self, rows: Indices) -> tuple[NDArray[Any], ReadErrors]:
        """Like indexing, but a bad row is zeroed and its error returned, not raised."""
        return self[rows], {}

    def __len__(self) -> int:
        return self.shape[0]

    def name(self, row: int) -> str:
        """The row's name in messages, such as its line in a table."""
        return f"row {row}"


class InMemoryArray(ArrayStore):
    """An `ArrayStore` over an array, or over a picklable object that takes row numbers in any order."""

    def __init__(self, array: Any, holds_images: bool) -> None:
        self.array, self.shape, self.holds_images = array, tuple(array.shape), holds_images

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.asarray(self.array[rows])


class Split(NamedTuple):
    inputs: ImageStore | ArrayStore
    # One for every row of `inputs`, which several splits may share.
    labels: Labels
    rows: Indices  # the rows of `inputs` that belong to this split


@dataclass
class Listing:
    """What a built-in source returns: where each input is stored, and its label.

    For uint8 images in memory, as samples x channels x height x width:

        train = Split(InMemoryArray(pixels, holds_images=True), labels, np.arange(len(labels)))
        Listing({"train": train}, "classification", class_names, sha256_of_the_files)
    """

    # "train", and any of "val" and "test" that the data comes with.
    splits: dict[str, Split]
    label_kind: LabelKind
    # Classes, labels or targets: one name for each output of the model.
    classes: Sequence[str]
    # A digest of the inputs, labels and given splits. It is the same in any folder and on any system.
    fingerprint: str
    # The features' names, for a table of numbers.
    columns: Sequence[str] = ()
    # The features that are categories: the text of each code. Its store holds codes, and NaN for a gap.
    categories: dict[str, dict[int, str]] = field(default_factory=dict)
    # With `data.group`, for each of `splits`: the group's name, for every row of its inputs.
    groups: dict[str, NDArray[np.str_]] = field(default_factory=dict)
    # For each channel, in the units of the inputs. None: they are measured, or for image files ImageNet's.
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    # The value of a white pixel.
    white: int = 255
    # Extra entries for summary.json.
    facts: dict[str, Any] = field(default_factory=dict)
    # This source's defaults for `data.augment`.
    augment: dict[str, Any] = field(default_factory=dict)
    # The share that is held out for val, and for test, unless the config sets one.
    default_fraction: float = 0.1
    # True if samples may be added later: each then keeps its split. False: split at random.
    may_grow: bool = True

    def groups_of(self, split: Split) -> Indices | None:
        """With `data.group`: a number for the group of each of the split's inputs."""
        return self._groups[self.name_of(split)][1] if self.groups else None

    def group_hashes(self, split: Split) -> Bits:
        """A hash of the group's name, for each of the split's samples."""
        hashes, numbers = self._groups[self.name_of(split)]
        return hashes[numbers[split.rows]]

    def groups_digest(self) -> str:
        """A digest of every sample's group. Empty without groups."""
        hashes = [self.group_hashes(self.splits[name]) for name in SPLITS if name in self.groups]
        return xxh3_64_hexdigest(np.concatenate(hashes).astype("<u8").data) if hashes else ""

    def name_of(self, split: Split) -> str:
        """Which of `splits` it was taken from."""
        return next(name for name, own in self.splits.items() if own.inputs is split.inputs)

    @functools.cached_property
    def _groups(self) -> dict[str, tuple[Bits, Indices]]:
        found = {}
        for split, groups in self.groups.items():
            names, numbers = np.unique(groups, return_inverse=True)
            found[split] = (
                np.fromiter(map(category_code, names.tolist()), np.uint64),
                numbers.astype(np.int64),
            )
        return found


class SourceRequest(NamedTuple):
    """What a built-in source is called with. It returns a `Listing`."""

    data: DataConfig
    # `data.root`, or this system's replacement for it.
    root: Path
    label_kind: LabelKind = "classification"
    # Read labels by the looser rules that older runs were started with: see `RecordedData`.
    is_lenient: bool = False
    # For a trained model: the features that it takes from a table, and those of them that are categories.
    columns: Sequence[str] = ()
    categories: Collection[str] = ()
    # `root` as text, which keeps an address such as s3://bucket whole.
    root_as_given: str = ""


def category_code(text: str) -> int:
    """A category's code. It is the same in any table, and float64 holds it exactly."""
    return xxh3_64_intdigest(text.encode("utf-8", "surrogatepass")) >> 11


class FlatPaths:
    """Relative POSIX paths, packed into two arrays. Each worker would end up copying a list of strings."""

    def __init__(self, names: Iterable[str]) -> None:
        text, ends = bytearray(), array("q", [0])
        for name in names:
            # A name that is not valid Unicode holds surrogates, and has to open its file again.
            text += name.encode("utf-8", "surrogatepass")
            ends.append(len(text))
        self._text, self._ends = np.array(text, np.uint8), np.array(ends, np.int64)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        row = range(len(self))[row]
        return self._text[self._ends[row] : self._ends[row + 1]].tobytes().decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _PATHS_PER_CHUNK):
            ends = self._ends[first : first + _PATHS_PER_CHUNK + 1]
            text, start = self._text[ends[0] : ends[-1]].tobytes(), 0
            for end in (ends[1:] - ends[0]).tolist():
                yield text[start:end].decode("utf-8", "surrogatepass")
                start = end


class ClassNames:
    """The classes among the training labels. Labels that differ only in spelling count as one class."""

    def __init__(self, train: Iterable[str], is_lenient: bool = False) -> None:
        counts, self._is_lenient = Counter(train), is_lenient
        self._are_numbers = all(map(is_numeral, counts))
        spellings: dict[str, Counter[str]] = {}
        for label, count in counts.items():
            name = self._canonical(label)
            spellings.setdefault(_class_key(name), Counter())[name] += count
        names = [min(found, key=lambda name: (-found[name], name)) for found in spellings.values()]
        self.names = sorted(names, key=lambda name: (Decimal(name) if self._are_numbers else 0, name))
        self._numbers = {_class_key(name): number for number, name in enumerate(self.names)}
        if self._are_numbers and not is_lenient and any("." in name for name in self.names):
            # Among 1.1 and 1.2, 1.0 is a code too.
            plain = [label for label, _ in counts.most_common() if "e" not in label.lower()]
            written = {self._canonical(label): label for label in reversed(plain)}
            self.names = [written.get(name, name).translate(_PLAIN).replace(",", ".") for name in self.names]
        self._samples = counts.total()
        words = sorted(label for label in counts if not is_numeral(label))
        # A few words among numbers are likely typos. Single letters are not: it may be a set of characters.
        are_rare = 3 * sum(counts[word] for word in words) < self._samples
        self._stray_words = [word for word in words if len(word) > 1 and are_rare]
        if mixed := [" and ".join(sorted(found)) for found in spellings.values() if len(found) > 1]:
            log.warning("Labels that differ only in letter case are one class: %s.", join_names(mixed))
        # Not merged: they may really differ, and merging would renumber the classes of existing runs.
        for name in self.names:
            bare = unicodedata.normalize("NFKC", name).rstrip(".")
            if bare != name and not self._are_numbers and _class_key(bare) in self._numbers:
                log.warning('"%s" and "%s" are read as two classes. If they are one, correct it.', name, bare)

    def _canonical(self, label: str) -> str:
        label = label.translate(_PLAIN)
        if not (self._are_numbers and is_numeral(label)):
            return " ".join(unicodedata.normalize("NFC", label).split())
        if not self._is_lenient and _CLASS_CODE.fullmatch(label):
            return label.replace(",", ".")
        text = format(Decimal(label.replace(",", ".")), "f")
        text = text.rstrip("0").rstrip(".") if "." in text else text
        return "0" if text == "-0" else text

    def numbers(self, labels: Sequence[str], place: Callable[[int], str]) -> Indices:
        """Each label's class number. `place` names a row, for the error about an unknown label."""
        known = {label: self._numbers.get(_class_key(self._canonical(label)), -1) for label in set(labels)}
        numbers = np.fromiter(map(known.__getitem__, labels), np.int64, len(labels))
        if (numbers < 0).any():
            row = int(numbers.argmin())
            hint = suggestion(labels[row], self.names) or f"It has: {join_names(self.names)}."
            problem = f'has the label "{labels[row]}", which train does not have'
            raise InputError(f"{place(row)}: {problem}. {hint} Correct it, or add such samples to train.")
        return numbers

    def check_for_classification(self, where: str) -> None:
        """Refuse a single class, or labels that look like quantities. `where` names the column or array."""
        count, other = len(self.names), "name the right one in data.args.target"
        if count < 2:
            problem = f'has only one class in train, "{self.names[0]}"'
            raise InputError(f"{where} {problem}. Add others, or {other}.")
        are_many, most_differ = count > MANY_CLASSES, count > self._samples / 2
        has_fractions = any("." in name for name in self.names) and (are_many or most_differ)
        hint = f"To predict a quantity, set task.name=regression; or {other}."
        if self._are_numbers and (has_fractions or (are_many and most_differ and not self._is_lenient)):
            problem = f"holds quantities, not classes ({join_names(self.names[:3])}...)"
            raise QuantitiesError(f"{where} {problem}. {hint}")
        if self._stray_words:
            message = "%s holds numbers, but also %s, read as classes. Check them."
            log.warning(message, where, join_names(self._stray_words))
        if are_many and most_differ:
            log.warning("%s has %d classes in %d samples. %s", where, count, self._samples, hint)


def _class_key(name: str) -> str:
    return name if len(name) <= _MAX_CASE_SENSITIVE_LENGTH and name.lower() != "no" else name.casefold()


def is_numeral(label: str) -> bool:
    return _NUMBER.fullmatch(label.translate(_PLAIN)) is not None


def words(name: str) -> list[str]:
    """Split a name into lower-case words: `imageID`, `Image id` and `image_id` all give image, id."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+", parted.casefold())


def normalize_name(name: str) -> str:
    """Drop letter case, spaces and punctuation, to compare names loosely."""
    return "".join(words(name)) or name


def split_in(name: str) -> tuple[str | None, str]:
    """Find the split in a name, and the rest of it: `x_train` gives ("train", "x")."""
    parts = words(name)
    split = next((SPLIT_WORDS[word] for word in reversed(parts) if word in SPLIT_WORDS), None)
    return split, "".join(word for word in parts if word not in SPLIT_WORDS)


def join_names(names: Iterable[object]) -> str:
    """Join names for a message, cutting a long list short."""
    every = [str(name) for name in names]
    more = len(every) - _MAX_NAMES_SHOWN
    return ", ".join(every[:_MAX_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def portable_name(name: str) -> str:
    """A file name in the form that is sorted, hashed and stored. macOS may spell é as two characters."""
    if name.isascii():
        return name
    # Python may have read the name by a locale that is not UTF-8.
    with suppress(UnicodeError):
        name = os.fsencode(name).decode()
    return unicodedata.normalize("NFC", name).encode("utf-8", "backslashreplace").decode()


def size_of(dataset: Any) -> int | None:
    """The dataset's length, or None if it has none."""
    return len(dataset) if isinstance(dataset, Sized) else None


def cache_of(data: DataConfig) -> Path:
    return local_path(data.cache_dir) if data.cache_dir else default_cache()


def check_cache_writable(cache: Path, subfolder: str = "") -> None:
    if reason := why_unwritable(cache / subfolder):
        raise SettingError("data.cache_dir", f"is {cache}, which can't be written ({reason}). Set another.")


def cpu_share() -> int:
    """The cores for this process, once they are divided among the machine's ranks and loader workers."""
    worker = get_worker_info()
    return max(1, _cpus() // local_ranks() // (worker.num_workers if worker else 1))


def in_threads(work: Callable[[T], None], items: Iterable[T], threads: int) -> None:
    """Call `work` on each item, in up to `threads` threads. Raise the error of the first item that failed."""
    waiting, errors = deque(enumerate(items)), dict[int, BaseException]()

    def drain() -> None:
        with suppress(IndexError):
            while not errors:
                number, item = waiting.popleft()
                try:
                    work(item)
                except BaseException as error:
                    errors[number] = error

    started = []
    try:
        # A container may limit the number of threads.
        with suppress(RuntimeError):
            for _ in range(min(threads, len(waiting)) - 1):
                (thread := Thread(target=drain, name="images", daemon=True)).start()
                started.append(thread)
        # This thread takes part, so that its wall and CPU clocks tell a slow disk from slow decoding.
        drain()
    finally:
        waiting.clear()
        for thread in started:
            thread.join()
    if errors:
        # Ctrl+C comes before any error in the data.
        raise errors[min(errors, key=lambda number: (isinstance(errors[number], Exception), number))]


def chunks(count: int, size: int) -> Iterator[slice]:
    """Slices of `size` that cover `count` items."""
    return (slice(start, start + size) for start in range(0, count, size))


def rank_in_group(groups: NDArray[Any]) -> Indices:
    """For each entry, how many equal ones come before it."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def count_in(ordered: NDArray[Any], values: NDArray[Any]) -> Indices:
    """How often each of `values` occurs in the sorted array `ordered`."""
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)
