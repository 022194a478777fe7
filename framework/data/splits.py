"""Holds out val and test, and records which samples a run held out.

Each sample has a point on a line that depends only on the seed and its own name. Validation takes the low
end of the line, and the test the high end. Changing any of this moves every user's samples.
"""

import io
import logging
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from framework.data.duplicates import Digests, DuplicateFinder
from framework.data.image_files import ImageFiles
from framework.data.listing import FlatPaths, Indices, Split, portable
from framework.data.preprocessing import Preprocessing
from framework.host.errors import ResumeError, SettingError, newer_format_message
from framework.host.files import read_latest, write_latest

log = logging.getLogger("crosstrain")

Bits = NDArray[np.uint64]
_LINE = 100 * 2**32
_LAST_NUMBER = re.compile(r"(.*\D|)(\d+)(\D*)", re.DOTALL | re.ASCII)

FORMAT = 1
SPLIT_RECORD = "split.npz"
HELD_OUT = "val", "test"

# Under 1, a table's target may be its last column, class codes are respelt, and a split may part copies.
RULES = 2


def held_out(split: Split, fractions: Sequence[float], seed: int) -> list[Indices]:
    """The rows of the rest, then those of each fraction: validation's, and the test's if it is given.

    Only a fraction of 0 gives no rows.
    """
    val, test = (*fractions, 0.0) if len(fractions) == 1 else fractions
    if val + test >= 1:
        problem = f"is {val} and data.test_fraction is {test}, which leaves nothing to train on."
        raise SettingError("data.val_fraction", f"{problem} Lower one.")
    classes = _strata(split)
    points, sizes = _points(split, classes, seed), np.bincount(classes)

    def count(chosen: NDArray[np.bool_]) -> Indices:
        return np.bincount(classes[chosen], minlength=len(sizes))

    # The test comes first, so that validation's share has no bearing on it.
    room = sizes - np.where(sizes > 2, 2, 1)
    tests = _mended("test", test, count(points >= _LINE - round(test * _LINE)), sizes, room)
    vals = _mended("val", val, count(points < round(val * _LINE)), sizes, sizes - 1 - tests)
    places = _places(classes, points)
    in_val, in_test = places < vals[classes], places >= (sizes - tests)[classes]
    return [split.rows[chosen] for chosen in (~in_val & ~in_test, in_val, in_test)][: 1 + len(fractions)]


def _strata(split: Split) -> Indices:
    """Numbered without gaps. Several labels or a target for each sample make one stratum."""
    if split.labels.ndim > 1 or split.labels.dtype.kind == "f":
        return np.zeros(len(split.rows), np.int64)
    return np.unique(split.labels[split.rows], return_inverse=True)[1].astype(np.int64)


def _mended(name: str, fraction: float, counts: Indices, sizes: Indices, room: Indices) -> Indices:
    """How many each class gives: at least one if its share rounds to that, and no more than it can spare."""
    counts = np.minimum(np.maximum(counts, sizes * fraction >= 0.5), room)
    if fraction and not counts.any():
        if not room.any():
            problem = f"is {fraction}, but the {sizes.sum():,} samples are too few to hold any out."
            raise SettingError(f"data.{name}_fraction", f"{problem} Add samples, or set it to 0.")
        counts[room.argmax()] = 1
    return counts


def _places(classes: Indices, order_by: Indices) -> Indices:
    """Each sample's place within its class, from 0."""
    order, sizes = np.lexsort((order_by, classes)), np.bincount(classes)
    places = np.empty(len(classes), np.int64)
    places[order] = np.arange(len(classes)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return places


def _points(split: Split, classes: Indices, seed: int) -> Indices:
    """Uniform, and as even as can be where samples are numbered.

    A series is a hundred names that differ only in the last two digits of a number. Each ten of them get one
    point in each tenth of the line, and the hundred one in each hundredth. Any subset of them is at least as
    even as independent points would be, and those are what names without a number get.
    """
    if isinstance(split.inputs, ImageFiles):
        series, numbers = _numbered(split.inputs.paths)
        series, numbers = series[split.rows], numbers[split.rows]
    else:
        # A class is known by its first row, as its label changes when another class is added.
        first_rows = split.rows[np.unique(classes, return_index=True)[1]]
        hundreds, numbers = np.divmod(_places(classes, split.rows), 100)
        series = _mixed(_mixed(np.zeros(1, np.uint64), first_rows[classes]), hundreds)
    series = series ^ np.uint64(xxh3_64_intdigest(f"split/{seed}".encode()))
    tens, units = np.divmod(numbers, 10)
    tenth = _shuffled(_mixed(series, 100 + tens), units)
    hundredth = _shuffled(_mixed(series, 200 + tenth), tens)
    return (tenth * 10 + hundredth) * 2**32 + (_mixed(series, numbers) >> np.uint64(32)).astype(np.int64)


def _numbered(paths: FlatPaths) -> tuple[Bits, Indices]:
    """Each name's series, and its number in that. The extension is left out, so a converted file stays."""
    series, numbers = np.empty(len(paths), np.uint64), np.zeros(len(paths), np.int64)
    for row, name in enumerate(map(portable, paths)):
        stem = name[:dot] if (dot := name.rfind(".")) > name.rfind("/") + 1 else name
        if found := _LAST_NUMBER.fullmatch(stem):
            before, digits, after = found.groups()
            stem, numbers[row] = f"{before}{digits[:-2].lstrip('0')}\0{after}", int(digits[-2:])
        series[row] = xxh3_64_intdigest(stem.encode())
    return series, numbers


def _shuffled(keys: Bits, digits: Indices) -> Indices:
    """Where each digit comes in the order of 0 to 9 that its key chooses."""
    own, places = _mixed(keys, digits), np.zeros(len(keys), np.int64)
    for digit in range(10):
        places += _mixed(keys, np.array([digit])) < own
    return places


def _mixed(keys: Bits, numbers: Indices) -> Bits:
    """SplitMix64, as in loader/keys.py, with a stream for each sample. One key never gives a value twice."""
    bits: Bits = (numbers + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@dataclass(frozen=True)
class RecordedSplit:
    # Of all the inputs.
    digest: str
    with_labels: bool
    ids: dict[str, Digests]
    # Of the splits that were drawn from train. They hold for as long as `digest` does.
    rows: dict[str, Indices]

    @classmethod
    def of(cls, copies: DuplicateFinder, splits: Mapping[str, Split], before: "RecordedSplit | None") -> Self:
        ids = {name: copies.ids(split, with_labels=False) for name, split in splits.items()}
        # Where equal inputs lie in several splits that were drawn, the labels help to tell them apart.
        drawn = [
            np.unique(one)
            for name, one in ids.items()
            if name == "train" or name not in copies.listing.splits
        ]
        with_labels = (
            before.with_labels if before else len(np.unique(np.concatenate(drawn))) < sum(map(len, drawn))
        )
        if with_labels:
            ids = {name: copies.ids(split, with_labels) for name, split in splits.items()}
        if before:
            # The model has still been trained on those that are gone.
            ids["train"] = np.union1d(ids["train"], before.ids["train"])
        rows = {name: split.rows for name, split in splits.items() if name not in copies.listing.splits}
        return cls(copies.digest(), with_labels, ids, rows)

    def save(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"format": FORMAT, "digest": self.digest, "with_labels": self.with_labels}
        arrays |= {f"{name}_ids": ids for name, ids in self.ids.items()}
        arrays |= {f"{name}_rows": rows for name, rows in self.rows.items()}
        np.savez(file := io.BytesIO(), **arrays)
        write_latest(folder / SPLIT_RECORD, file.getvalue())

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / SPLIT_RECORD
        try:
            with np.load(io.BytesIO(read_latest(path))) as arrays:
                if (version := int(arrays["format"])) <= FORMAT:
                    ids, rows = (
                        {name.removesuffix(end): arrays[name] for name in arrays if name.endswith(end)}
                        for end in ("_ids", "_rows")
                    )
                    return cls(str(arrays["digest"]), bool(arrays["with_labels"]), ids, rows)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile):
            cure = "Restore it; or if the data has not changed, delete it."
            raise ResumeError(f"{path}: can't be read. {cure}") from None
        raise ResumeError(f"{path}: {newer_format_message(version, FORMAT)}")

    def applied(
        self, copies: DuplicateFinder, for_new: Mapping[str, Split] | None = None
    ) -> dict[str, Split]:
        """The listing's splits, with every sample where the run had it. New ones go as `for_new` says."""
        given, train = dict(copies.listing.splits), copies.listing.splits["train"]
        drawn = [name for name in HELD_OUT if name not in given]
        places = np.zeros(len(train.inputs), np.int8)
        if copies.digest() == self.digest:
            for number, name in enumerate(drawn, 1):
                places[self.rows.get(name, [])] = number
        else:
            given |= {
                name: self._never_trained_on(copies, name)
                for name in given
                if name in self.ids and name != "train"
            }
            ids = copies.ids(train, self.with_labels)
            is_new = ~np.isin(ids, np.concatenate(list(self.ids.values())))
            for number, name in enumerate(drawn, 1):
                if for_new and name in for_new:
                    places[np.intersect1d(for_new[name].rows, train.rows[is_new])] = number
                if name in self.rows:
                    free = places[train.rows] == 0
                    places[train.rows[free][self._among(ids[free], name)]] = number
        named = enumerate(["train", *drawn])
        found = {
            name: train._replace(rows=train.rows[places[train.rows] == number]) for number, name in named
        }
        return {name: split for name, split in (given | found).items() if len(split.rows) or name == "train"}

    def met(self, copies: DuplicateFinder, split: Split, names: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each sample was in one of the run's splits of these names."""
        known = np.concatenate([self.ids[name] for name in names if name in self.ids])
        found = np.isin(copies.ids(split, self.with_labels), known)
        found[found] = ~copies.by_chance(split._replace(rows=split.rows[found]))
        return found

    def _never_trained_on(self, copies: DuplicateFinder, name: str) -> Split:
        """A source that splits by itself deals the samples anew when they change."""
        split = copies.listing.splits[name]
        moved = self.met(copies, split, ["train"]) & ~np.isin(
            copies.ids(split, self.with_labels), self.ids[name]
        )
        if moved.any():
            count = f"{moved.sum():,} of the {len(moved):,}"
            log.warning(
                "The run was trained on %s samples that are now in %s, so they are left out.", count, name
            )
        return split._replace(rows=split.rows[~moved])

    def _among(self, ids: Digests, name: str) -> NDArray[np.bool_]:
        """With their new copies. Of rows that another split has too, only as many as were held out."""
        held = np.sort(self.ids[name])
        counts = np.searchsorted(held, ids, "right") - np.searchsorted(held, ids)
        order = np.argsort(ids, kind="stable")
        earlier = np.empty(len(ids), np.int64)
        earlier[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        is_elsewhere = np.isin(ids, np.concatenate([one for other, one in self.ids.items() if other != name]))
        return np.asarray(np.where(is_elsewhere, earlier < counts, counts > 0))


class RecordedData(NamedTuple):
    """The default is that of a new run."""

    rules: int = RULES
    preprocessing: Preprocessing | None = None
    split: "RecordedSplit | None" = None

    @property
    def is_lenient(self) -> bool:
        return self.rules < RULES


NEW_RUN = RecordedData()
