"""Holds out val and test from train, and records which samples a run held out.

Changing how samples are drawn here moves the samples of every user's splits.
"""

import io
import logging
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from framework.config.schema import DataConfig
from framework.data.duplicates import Digests, DuplicateFinder
from framework.data.groups import are_classes, check_groups_apart, in_fold, in_share, linked, lowest_in
from framework.data.image_files import ImageFiles
from framework.data.listing import (
    SPLITS,
    Bits,
    FlatPaths,
    Indices,
    Labels,
    Listing,
    Split,
    chunks,
    count_in,
    portable_name,
    rank_in_group,
)
from framework.data.preprocessing import Preprocessing
from framework.data.shards.order import held_out_shards
from framework.data.shards.store import ShardSamples
from framework.host.errors import ResumeError, SettingError, newer_format_message
from framework.host.files import read_latest, write_latest
from framework.loader.rng import bits_at, derive_seed, permutation

log = logging.getLogger("crosstrain")

SPLIT_RECORD = "split.npz"
FORMAT = 1
# The version of the rules by which data is read; a run keeps the one that it began with. Under version 1, a
# table's target may be its last column, class codes are respelt, and duplicates may land in different splits.
RULES = 2

_SPOT_CHECKS = 64
# Each sample's point lies below this.
_POINTS = 100 * 2**32
_LAST_NUMBER = re.compile(r"(.*\D|)(\d+)(\D*)", re.DOTALL | re.ASCII)


def with_held_out(
    data: DataConfig,
    listing: Listing,
    seed: int,
    finder: DuplicateFinder | None,
    labels: Labels | None = None,
) -> dict[str, Split]:
    """Add the splits that the data lacks, taken from train. With `finder`, duplicates stay together.

    `labels` stratify the folds of a listing that has no labels of its own.
    """
    check_groups_apart(listing)
    splits, train, default = dict(listing.splits), listing.splits["train"], listing.default_fraction
    val = default if data.val_fraction is None else data.val_fraction
    test = default * (len(splits) == 1) if data.test_fraction is None else data.test_fraction
    val, test = val * ("val" not in splits and not data.folds), test * ("test" not in splits)
    if val + test >= 1:
        key = "data.test_fraction" if data.test_fraction else "data.val_fraction"
        raise SettingError(key, "leaves nothing to train on: val and test would take it all. Lower it.")
    if not (val + test or data.folds):
        return splits

    groups, labels = _related(listing, finder), train.labels if labels is None else labels

    def hold_out(name: str, choose: Callable[[Indices, Labels], NDArray[np.bool_]]) -> None:
        rows = splits["train"].rows
        chosen = choose(groups[np.isin(train.rows, rows)], labels[rows])
        splits[name], splits["train"] = train._replace(rows=rows[chosen]), train._replace(rows=rows[~chosen])

    if listing.groups:
        # The test set is chosen first, so that neither val_fraction nor the folds affect it.
        for name, share in ("test", test), ("val", val / (1 - test)):
            if share:
                hold_out(name, partial(in_share, name, share, seed))
    elif val + test:
        splits |= _by_samples(listing, groups, val, test, seed)
    if data.folds:
        hold_out("val", partial(in_fold, data, seed))
    return splits


def _related(listing: Listing, finder: DuplicateFinder | None) -> Indices:
    """A number for each sample of train, which it shares with its duplicates and its group."""
    train = listing.splits["train"]
    copies, groups = finder.groups(train) if finder else train.rows, listing.groups_of(train)
    return copies if groups is None else linked(groups[train.rows], copies)


def _by_samples(listing: Listing, groups: Indices, val: float, test: float, seed: int) -> dict[str, Split]:
    """Draw only the first of each group of duplicates. The others follow it."""
    splits, train = {}, listing.splits["train"]
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    distinct = train.rows[np.sort(firsts)]
    try:
        if isinstance(store := train.inputs, ShardSamples) and store.blocks.are_fair:
            has_copies = np.bincount(group_of)[np.argsort(firsts)] > 1
            found = held_out_shards(store.parts_of(distinct), has_copies, (val, test), seed)
            drawn = [distinct[indices] for indices in found]
        elif listing.may_grow:
            drawn = held_out(train._replace(rows=distinct), (val, test), seed)
        else:
            drawn = [distinct[indices] for indices in random_split(len(distinct), val, seed)]
    except SettingError as error:
        repeated = len(train.rows) - len(distinct)
        more = f" {repeated:,} more are copies of those." if repeated else ""
        raise SettingError(error.key, error.problem + more) from None
    for name, rows in zip(SPLITS, drawn, strict=False):
        if len(rows):
            splits[name] = train._replace(rows=train.rows[np.isin(train.rows[firsts][group_of], rows)])
    return splits


def random_split(count: int, fraction: float, seed: int) -> tuple[Indices, Indices]:
    """Draw the indices of train and of val, for data that does not grow."""
    held = max(1, round(count * fraction))
    if held >= count:
        raise SettingError("data.val_fraction", f"leaves none of the {count} samples to train on. Lower it.")
    val_rows, train_rows = map(np.sort, np.split(permutation(derive_seed(seed, "split"), count), [held]))
    return train_rows, val_rows


def held_out(split: Split, fractions: Sequence[float], seed: int) -> list[Indices]:
    """Make a stratified split that keeps samples in place as others are added.

    Each sample gets a pseudo-random point that depends only on the seed and its name. Val takes the lowest
    points of each class, and test the highest. Returns the rows of train, then those of each fraction: val's,
    and test's if it is given. Only a fraction of 0 gives no rows.
    """
    val, test = (*fractions, 0.0) if len(fractions) == 1 else fractions
    if val + test >= 1:
        problem = f"is {val} and data.test_fraction is {test}, which leaves nothing to train on."
        raise SettingError("data.val_fraction", f"{problem} Lower one.")
    classes = _strata(split)
    points, sizes = _points(split, classes, seed), np.bincount(classes)

    def count(chosen: NDArray[np.bool_]) -> Indices:
        return np.bincount(classes[chosen], minlength=len(sizes))

    # The test set is chosen first, so that val_fraction does not affect it.
    spare = sizes - np.where(sizes > 2, 2, 1)
    tests = _clamp_counts("test", test, count(points >= _POINTS - round(test * _POINTS)), sizes, spare)
    vals = _clamp_counts("val", val, count(points < round(val * _POINTS)), sizes, sizes - 1 - tests)
    ranks = _rank_in_class(classes, points)
    in_val, in_test = ranks < vals[classes], ranks >= (sizes - tests)[classes]
    return [split.rows[chosen] for chosen in (~in_val & ~in_test, in_val, in_test)][: 1 + len(fractions)]


def _strata(split: Split) -> Indices:
    """Each sample's class, numbered without gaps. Multi-label and regression data are one stratum."""
    if not are_classes(split.labels):
        return np.zeros(len(split.rows), np.int64)
    return np.unique(split.labels[split.rows], return_inverse=True)[1].astype(np.int64)


def _clamp_counts(name: str, fraction: float, counts: Indices, sizes: Indices, spare: Indices) -> Indices:
    """Hold out at least one of a class if its share rounds to that, and no more than it can spare."""
    counts = np.minimum(np.maximum(counts, sizes * fraction >= 0.5), spare)
    if fraction and not counts.any():
        if not spare.any():
            problem = f"is {fraction}, but the {sizes.sum():,} samples are too few to hold any out."
            raise SettingError(f"data.{name}_fraction", f"{problem} Add samples, or set it to 0.")
        counts[spare.argmax()] = 1
    return counts


def _rank_in_class(classes: Indices, order_by: Indices) -> Indices:
    order = np.argsort(order_by, kind="stable")
    ranks = np.empty(len(classes), np.int64)
    # NumPy sorts small integers in one pass.
    ranks[order] = rank_in_group(classes.astype(np.min_scalar_type(classes.max(initial=0)))[order])
    return ranks


def _points(split: Split, classes: Indices, seed: int) -> Indices:
    """Give each sample a uniform point, spread as evenly as possible where samples are numbered.

    A series is a hundred names that differ only in the last two digits of a number. Each ten of them get one
    point in each tenth of the range, and the hundred one in each hundredth. Any subset of them is at least as
    even as independent points would be, and those are what names without a number get.
    """
    if isinstance(split.inputs, ImageFiles):
        series, numbers = _series_and_numbers(split.inputs.paths)
        series, numbers = series[split.rows], numbers[split.rows]
    else:
        # A class is known by its first row, as its label changes when another class is added.
        first_rows = split.rows[np.unique(classes, return_index=True)[1]]
        hundreds, numbers = np.divmod(_rank_in_class(classes, split.rows), 100)
        series = bits_at(bits_at(np.zeros(1, np.uint64), first_rows[classes]), hundreds)
    series = series ^ np.uint64(xxh3_64_intdigest(f"split/{seed}".encode()))
    tens, units = np.divmod(numbers, 10)
    tenth = _shuffle_digits(bits_at(series, 100 + tens), units)
    hundredth = _shuffle_digits(bits_at(series, 200 + tenth), tens)
    return (tenth * 10 + hundredth) * 2**32 + (bits_at(series, numbers) >> np.uint64(32)).astype(np.int64)


def _series_and_numbers(paths: FlatPaths) -> tuple[Bits, Indices]:
    """Each file's series, and its number in it. The extension is ignored, so a converted file stays put."""
    series, numbers = np.empty(len(paths), np.uint64), np.zeros(len(paths), np.int64)
    for row, name in enumerate(map(portable_name, paths)):
        stem = name[:dot] if (dot := name.rfind(".")) > name.rfind("/") + 1 else name
        if found := _LAST_NUMBER.fullmatch(stem):
            before, digits, after = found.groups()
            stem, numbers[row] = f"{before}{digits[:-2].lstrip('0')}\0{after}", int(digits[-2:])
        series[row] = xxh3_64_intdigest(stem.encode())
    return series, numbers


def _shuffle_digits(keys: Bits, digits: Indices) -> Indices:
    """Map each digit through the permutation of 0 to 9 that its key chooses."""
    own, places = bits_at(keys, digits), np.zeros(len(keys), np.int64)
    # In chunks that stay in the processor's cache.
    for chunk in chunks(len(keys), 2**14):
        for digit in range(10):
            places[chunk] += bits_at(keys[chunk], np.array([digit])) < own[chunk]
    return places


@dataclass(frozen=True)
class RecordedSplit:
    """The content hashes of each split's samples. A run saves them, to keep its split if data changes."""

    # Of all the inputs.
    digest: str
    # Whether a sample's id covers its label and its group too.
    with_labels: bool
    ids: dict[str, Digests]
    # The rows of the splits that were drawn from train. They are valid while `digest` is unchanged.
    rows: dict[str, Indices]
    # With `data.group`: the hashes of the names of each split's groups.
    groups: dict[str, Digests] = field(default_factory=dict)

    @classmethod
    def of(cls, finder: DuplicateFinder, splits: Mapping[str, Split], before: "RecordedSplit | None") -> Self:
        """Record `splits`. `before` is the run's earlier record, if it has one."""
        digest = finder.digest()
        ids = {name: finder.ids(split, with_labels=False) for name, split in splits.items()}
        # Where equal inputs lie in several splits that were drawn, the labels help to tell them apart.
        drawn = [name for name in splits if name not in finder.listing.splits]
        distinct = [np.unique(ids[name]) for name in ("train", *drawn)]
        overlap = len(np.unique(np.concatenate(distinct))) < sum(map(len, distinct))
        with_labels = before.with_labels if before else overlap
        if with_labels:
            ids = {name: finder.ids(split, with_labels) for name, split in splits.items()}
        listing = finder.listing
        groups = {
            name: np.unique(listing.group_hashes(one)) for name, one in splits.items() if listing.groups
        }
        if before and before.groups:
            groups["train"] = np.union1d(groups.get("train", before.groups["train"]), before.groups["train"])
        if before:
            # Samples that are gone have still been trained on.
            ids["train"] = np.union1d(ids["train"], before.ids["train"])
        return cls(digest, with_labels, ids, {name: splits[name].rows for name in drawn}, groups)

    def save(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"format": FORMAT, "digest": self.digest, "with_labels": self.with_labels}
        arrays |= {f"{name}_ids": ids for name, ids in self.ids.items()}
        arrays |= {f"{name}_rows": rows for name, rows in self.rows.items()}
        arrays |= {f"{name}_groups": groups for name, groups in self.groups.items()}
        np.savez(file := io.BytesIO(), **arrays)
        write_latest(folder / SPLIT_RECORD, file.getvalue())

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read a run folder's record, or return None if it has none."""
        path = folder / SPLIT_RECORD
        try:
            with np.load(io.BytesIO(read_latest(path))) as arrays:
                if (version := int(arrays["format"])) <= FORMAT:
                    ids, rows, groups = (
                        {name.removesuffix(end): arrays[name] for name in arrays if name.endswith(end)}
                        for end in ("_ids", "_rows", "_groups")
                    )
                    return cls(str(arrays["digest"]), bool(arrays["with_labels"]), ids, rows, groups)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile):
            hint = "Restore it; or if the data has not changed, delete it."
            raise ResumeError(f"{path}: can't be read. {hint}") from None
        raise ResumeError(f"{path}: {newer_format_message(version, FORMAT)}")

    def seems_unchanged(self, finder: DuplicateFinder) -> bool:
        """Whether the recorded rows are still there, and samples from all over the data are in the record."""
        splits, known = finder.listing.splits, np.concatenate(list(self.ids.values()))
        if any(rows.max() >= len(splits["train"].inputs) for rows in self.rows.values()):
            return False
        some = (one._replace(rows=one.rows[:: 1 + len(one.rows) // _SPOT_CHECKS]) for one in splits.values())
        return all(np.isin(finder.ids(split, self.with_labels), known).all() for split in some)

    def apply(
        self, finder: DuplicateFinder, for_new: Mapping[str, Split] | None = None, is_unchanged: bool = False
    ) -> dict[str, Split]:
        """Put each sample where the run had it. New ones follow their group, or else `for_new`.

        It reads all of the data, unless the caller says that that `is_unchanged`.
        """
        splits, train = dict(finder.listing.splits), finder.listing.splits["train"]
        drawn = [name for name in ("val", "test") if name not in splits]
        # For each row: 0 for train, or the number of the drawn split that it goes to.
        targets = np.zeros(len(train.inputs), np.int8)
        if is_unchanged or finder.digest() == self.digest:
            for number, name in enumerate(drawn, 1):
                targets[self.rows.get(name, [])] = number
        else:
            for name in splits:
                if name in self.ids and name != "train":
                    splits[name] = self._without_trained(finder, name)
            ids = finder.ids(train, self.with_labels)
            is_new = ~np.isin(ids, np.concatenate(list(self.ids.values())))
            for number, name in enumerate(drawn, 1):
                if for_new and name in for_new:
                    targets[np.intersect1d(for_new[name].rows, train.rows[is_new])] = number
                if name in self.rows:
                    free = targets[train.rows] == 0
                    targets[train.rows[free][self._was_held_out(ids[free], name)]] = number
            if finder.listing.groups:
                together = self._by_group(finder, targets[train.rows], is_new, ["train", *drawn])
                # With nothing to place them by, new samples stay out of the run's val and test sets.
                targets[train.rows] = together if for_new else together * ~is_new
        for number, name in enumerate(["train", *drawn]):
            splits[name] = train._replace(rows=train.rows[targets[train.rows] == number])
        return {name: split for name, split in splits.items() if len(split.rows) or name == "train"}

    def _by_group(
        self, finder: DuplicateFinder, targets: NDArray[Any], is_new: NDArray[np.bool_], names: list[str]
    ) -> Indices:
        """Move each group into the first of the splits `names` in which the run has met it."""
        listing, unmet = finder.listing, len(names)
        hashes, met = listing.group_hashes(listing.splits["train"]), np.where(is_new, unmet, targets)
        for number, name in reversed(list(enumerate(names))):
            met[is_new & np.isin(hashes, self.groups.get(name, hashes[:0]))] = number
        first = lowest_in(_related(listing, finder), met.astype(np.int64))
        if moved := np.count_nonzero((first < targets) & ~is_new):
            message = "%s held-out samples now share a group with an earlier split, so they leave their own."
            log.warning(message, f"{moved:,}")
        return np.where(first < unmet, first, targets)

    def was_in(self, finder: DuplicateFinder, split: Split, names: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each sample, or its group, was in one of the run's splits of these names."""
        known = np.concatenate([self.ids[name] for name in names if name in self.ids])
        found = np.isin(finder.ids(split, self.with_labels), known)
        found[found] = ~finder.equal_by_chance(split._replace(rows=split.rows[found]))
        for name in self.groups.keys() & names if finder.listing.groups else ():
            found |= np.isin(finder.listing.group_hashes(split), self.groups[name])
        return found

    def _without_trained(self, finder: DuplicateFinder, name: str) -> Split:
        """Drop samples that the run trained on: a source's own split may move them when the data changes."""
        split = finder.listing.splits[name]
        was_here = np.isin(finder.ids(split, self.with_labels), self.ids[name])
        moved = self.was_in(finder, split, ["train"]) & ~was_here
        if moved.any():
            message = "The run was trained on %s samples that are now in %s, so they are left out."
            whose = "the groups of " if self.groups and finder.listing.groups else ""
            log.warning(message, f"{whose}{moved.sum():,} of the {len(moved):,}", name)
        return split._replace(rows=split.rows[~moved])

    def _was_held_out(self, ids: Digests, name: str) -> NDArray[np.bool_]:
        """Whether each id belongs to that split. If another split has it too, only as often as it did."""
        counts = count_in(np.sort(self.ids[name]), ids)
        is_elsewhere = np.isin(ids, np.concatenate([one for other, one in self.ids.items() if other != name]))
        return np.asarray(np.where(is_elsewhere, rank_in_group(ids) < counts, counts > 0))


class RecordedData(NamedTuple):
    """What a run recorded about its data, and keeps to when it resumes. The defaults are a new run's."""

    rules: int = RULES
    preprocessing: Preprocessing | None = None
    split: RecordedSplit | None = None
    # True if other data ends the run, so that large data can be compared beside training.
    must_be_unchanged: bool = False

    @property
    def is_lenient(self) -> bool:
        return self.rules < RULES


NEW_RUN = RecordedData()
