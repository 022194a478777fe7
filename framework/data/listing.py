"""What a built-in source returns: where each input is stored, and its label."""

import functools
import logging
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch.utils.data import get_worker_info

from framework.config.schema import DataConfig, LabelKind
from framework.host.errors import InputError, suggestion
from framework.host.files import default_cache, local_path
from framework.host.resources import local_ranks, usable_cpus

log = logging.getLogger("crosstrain")

Bits = NDArray[np.uint64]

# The test set is read only once.
REPEATED = ("train", "val")

Indices = NDArray[np.int64]
# int64 class numbers, or a float32 row for each sample: 0 and 1 for multi-label, targets for regression.
Labels = NDArray[Any]
# Why a sample could not be read, by its place in the batch.
Faults = dict[int, str]
HOW_TO_SKIP = "`crosstrain check --data` lists all such samples. To pass over them, set data.on_error=skip."

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_MOST_SHOWN = 12

_ROWS_AT_ONCE = 4096

# A comma before three digits may mark thousands.
_NUMBER = re.compile(r"[-+]?\d{1,40}(\.\d{0,40}|,(?!\d{3}$)\d{1,40})?([eE][-+]?\d\d?)?", re.ASCII)
# Its spelling is part of it: 007 is not 7, nor 1.10 the same as 1.1. But 1.0 is 1, as programs write that.
_CODE = re.compile(r"0\d+([.,]\d+)?|\d+[.,]\d*[1-9]\d*", re.ASCII)
# Letters and genotypes, where `a` and `A` do differ.
_CASE_MATTERS_UP_TO = 2
_MANY = 20
# Invisible characters go, and the digits and signs of Asian input methods become the usual ones.
_PLAIN = {
    **dict.fromkeys(map(ord, "\0\u200b\ufeff")),
    **{ord(usual) + 0xFEE0: usual for usual in "0123456789+-."},
    ord("\u2212"): "-",
}

# About a tenth of an image's time is spent holding the GIL, so more would only queue for it.
MOST_THREADS = 8
# Asking takes longer than decoding a photograph.
_cpus = functools.cache(usable_cpus)


def size_of(dataset: Any) -> int | None:
    return len(dataset) if isinstance(dataset, Sized) else None


def cache_of(data: DataConfig) -> Path:
    return local_path(data.cache_dir) if data.cache_dir else default_cache()


class UnreadableSampleError(InputError):
    """One sample's fault, which `data.on_error` may skip. The message starts with the sample's name."""


class ImageStore(ABC):
    """Images of any size, read one at a time. Workers get a copy, so it holds no object for each image."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def image(self, row: int) -> Image:
        """In the mode RGB or L, as a viewer would show it."""

    def name(self, row: int) -> str:
        """For a message: a file's path, say."""
        return f"image {row}"


class ArrayStore(ABC):
    """Inputs of one shape, read a batch at a time."""

    # Of the whole. Images are uint8, as images x channels x height x width.
    shape: tuple[int, ...]
    holds_images: bool

    @abstractmethod
    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        """A new array, which the caller may change."""

    def with_faults(self, rows: Indices) -> tuple[NDArray[Any], Faults]:
        """The same, but a row that can't be used is blank, and raises nothing."""
        return self[rows], {}

    def __len__(self) -> int:
        return self.shape[0]

    def name(self, row: int) -> str:
        """For a message: a table's line, say."""
        return f"row {row}"


class HeldArray(ArrayStore):
    """An array, or anything that is indexed like one."""

    def __init__(self, array: Any, holds_images: bool) -> None:
        self.array, self.shape, self.holds_images = array, tuple(array.shape), holds_images

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return np.asarray(self.array[rows])


class Split(NamedTuple):
    inputs: ImageStore | ArrayStore
    # For every row of `inputs`, which several splits may share.
    labels: Labels
    rows: Indices


@dataclass
class Listing:
    # "train", and any of "val" and "test" that the data comes with.
    splits: dict[str, Split]
    label_kind: LabelKind
    # Classes, labels or targets: one name for each output of the model.
    classes: Sequence[str]
    # Of the inputs, labels and ready-made splits. It is the same in any folder and on any system.
    fingerprint: str
    # The features' names, for a table of numbers.
    columns: Sequence[str] = ()
    # For each channel, in the units of the inputs. None: they are measured, or for image files ImageNet's.
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    # The value of a white pixel.
    white: int = 255
    # More for summary.json.
    facts: dict[str, Any] = field(default_factory=dict)


def words(name: str) -> list[str]:
    """`imageID`, `Image id` and `image_id` all give image, id."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+", parted.casefold())


def normalize_name(name: str) -> str:
    """What stays of a name when its letter case, spaces and punctuation change."""
    return "".join(words(name)) or name


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name such as `x_train` speaks of, and the rest of it."""
    parts = words(name)
    split = next((SPLIT_WORDS[word] for word in reversed(parts) if word in SPLIT_WORDS), None)
    return split, "".join(word for word in parts if word not in SPLIT_WORDS)


def join_names(names: Iterable[object]) -> str:
    every = [str(name) for name in names]
    more = len(every) - _MOST_SHOWN
    return ", ".join(every[:_MOST_SHOWN]) + (f" and {more} more" if more > 0 else "")


class FlatPaths:
    """Relative names with `/`, in two arrays. Each worker would come to own a copy of a list of strings."""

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
        for first in range(0, len(self), _ROWS_AT_ONCE):
            ends = self._ends[first : first + _ROWS_AT_ONCE + 1]
            text, start = self._text[ends[0] : ends[-1]].tobytes(), 0
            for end in (ends[1:] - ends[0]).tolist():
                yield text[start:end].decode("utf-8", "surrogatepass")
                start = end


def portable(name: str) -> str:
    """What is sorted, hashed and stored in place of a name. macOS may spell é as two characters."""
    if name.isascii():
        return name
    # Python may have read the name by a locale that is not UTF-8.
    with suppress(UnicodeError):
        name = os.fsencode(name).decode()
    return unicodedata.normalize("NFC", name).encode("utf-8", "backslashreplace").decode()


def is_numeral(label: str) -> bool:
    return _NUMBER.fullmatch(label.translate(_PLAIN)) is not None


class ClassNames:
    def __init__(self, train: Iterable[str], is_lenient: bool = False) -> None:
        counts, self._is_lenient = Counter(train), is_lenient
        self._are_numbers = all(map(is_numeral, counts))
        spellings: dict[str, Counter[str]] = {}
        for label, count in counts.items():
            name = self._tidy(label)
            spellings.setdefault(_identity(name), Counter())[name] += count
        names = [min(found, key=lambda name: (-found[name], name)) for found in spellings.values()]
        self.names = sorted(names, key=lambda name: (Decimal(name) if self._are_numbers else 0, name))
        self._numbers = {_identity(name): number for number, name in enumerate(self.names)}
        if self._are_numbers and not is_lenient and any("." in name for name in self.names):
            # Among 1.1 and 1.2, 1.0 is a code too.
            written = {
                self._tidy(label): label
                for label, _ in counts.most_common()[::-1]
                if "e" not in label.lower()
            }
            self.names = [written.get(name, name).translate(_PLAIN).replace(",", ".") for name in self.names]
        self._samples = counts.total()
        words = sorted(label for label in counts if not is_numeral(label))
        # Not the letters among the digits of a set of characters.
        are_rare = 3 * sum(counts[word] for word in words) < self._samples
        self._odd_ones = [word for word in words if len(word) > 1 and are_rare]
        if mixed := [" and ".join(sorted(found)) for found in spellings.values() if len(found) > 1]:
            log.warning("Labels that differ only in letter case are one class: %s.", join_names(mixed))

    def _tidy(self, label: str) -> str:
        label = label.translate(_PLAIN)
        if not (self._are_numbers and is_numeral(label)):
            return " ".join(unicodedata.normalize("NFC", label).split())
        if not self._is_lenient and _CODE.fullmatch(label):
            return label.replace(",", ".")
        text = format(Decimal(label.replace(",", ".")), "f")
        text = text.rstrip("0").rstrip(".") if "." in text else text
        return "0" if text == "-0" else text

    def numbers(self, labels: Sequence[str], place: Callable[[int], str]) -> Indices:
        known = {label: self._numbers.get(_identity(self._tidy(label)), -1) for label in set(labels)}
        numbers = np.fromiter(map(known.__getitem__, labels), np.int64, len(labels))
        if (numbers < 0).any():
            row = int(numbers.argmin())
            hint = suggestion(labels[row], self.names) or f"It has: {join_names(self.names)}."
            problem = f'has the label "{labels[row]}", which train does not have'
            raise InputError(f"{place(row)}: {problem}. {hint} Correct it, or add such samples to train.")
        return numbers

    def check_for_classification(self, where: str) -> None:
        """`where` names the column or array, to start a message."""
        count, other = len(self.names), "name the right one in data.args.target"
        if count < 2:
            raise InputError(
                f'{where} has only one class in train, "{self.names[0]}". Add others, or {other}.'
            )
        most_differ = count > self._samples / 2
        cure = f"To predict a quantity, set task.name=regression; or {other}."
        has_fractions = any("." in name for name in self.names) and (count > _MANY or most_differ)
        if self._are_numbers and (has_fractions or (count > _MANY and most_differ and not self._is_lenient)):
            raise InputError(
                f"{where} holds quantities, not classes ({join_names(self.names[:3])}...). {cure}"
            )
        if self._odd_ones:
            log.warning(
                "%s holds numbers, but also %s, read as classes. Check them.",
                where,
                join_names(self._odd_ones),
            )
        if count > _MANY and most_differ:
            log.warning("%s has %d classes in %d samples. %s", where, count, self._samples, cure)


def _identity(name: str) -> str:
    return name if len(name) <= _CASE_MATTERS_UP_TO and name.lower() != "no" else name.casefold()


def own_cpus() -> int:
    """This process's share, among the machine's ranks and this loader's workers."""
    worker = get_worker_info()
    return max(1, _cpus() // local_ranks() // (worker.num_workers if worker else 1))


def in_threads(work: Callable[[int], None], count: int, threads: int) -> None:
    """Calls `work` with each number below `count`, and raises what the lowest that fails does."""
    waiting, errors = deque(range(count)), dict[int, BaseException]()

    def drain() -> None:
        with suppress(IndexError):
            while not errors:
                number = waiting.popleft()
                try:
                    work(number)
                except BaseException as error:
                    errors[number] = error

    helpers = []
    try:
        # A container may limit the number of threads.
        with suppress(RuntimeError):
            for _ in range(min(threads, count, MOST_THREADS) - 1):
                (helper := Thread(target=drain, name="images", daemon=True)).start()
                helpers.append(helper)
        # This thread takes part, so that its clocks tell a slow disk from slow decoding.
        drain()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        # Ctrl+C comes before any fault of the data.
        raise errors[min(errors, key=lambda number: (isinstance(errors[number], Exception), number))]
