"""Divides samples into stratified parts, such as folds, while related samples stay together.

Changing how they are divided moves the samples of users' splits. Only integers, stable sorts and single
divisions are used, so that every platform and numpy version gives the same parts.
"""

import logging
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from framework.config.schema import DataConfig
from framework.data.listing import Indices, Labels, Listing, rank_in_group
from framework.host.errors import InputError, SettingError
from framework.loader.rng import bits_at, derive_seed

log = logging.getLogger("crosstrain")

_GROUPS = "groups (those that share a duplicate count as one)"
_MAX_QUANTILES = 10
# Of groups with the same labels, so many are placed one by one, and the rest in as many bundles.
_PLACED_SINGLY = 256


def check_groups_apart(listing: Listing) -> None:
    """Refuse splits that come with the data, and share a group."""
    for pair in combinations(listing.groups, 2):
        splits = [listing.splits[name] for name in pair]
        names = [listing.groups[name][split.rows] for name, split in zip(pair, splits, strict=True)]
        shared, *places = np.intersect1d(names[0], names[1], return_indices=True)
        if len(shared):
            a, b = (one.inputs.name(int(one.rows[at[0]])) for one, at in zip(splits, places, strict=True))
            more = f", as are {len(shared) - 1:,} more" if len(shared) > 1 else ""
            problem = f'The group "{shared[0]}" is in both {pair[0]} and {pair[1]}{more}: see {a} and {b}'
            raise InputError(f"{problem}. Move each group into one split, or correct data.group.")


def linked(first: Indices, second: Indices) -> Indices:
    """Number the sets of samples that share either number, directly or through other samples."""
    first, second = _numbered(first), _numbered(second)
    sets = np.arange(len(first))
    while not np.array_equal(lowest := lowest_in(second, sets[first]), sets[first]):
        np.minimum.at(sets, sets[first], lowest)
        while not np.array_equal(sets[sets], sets):
            sets = sets[sets]
    return _numbered(lowest)


def lowest_in(groups: Indices, values: Indices) -> Indices:
    """For each sample, the lowest value in its group."""
    lowest = np.full(groups.max() + 1, values.max())
    np.minimum.at(lowest, groups, values)
    return lowest[groups]


def in_fold(data: DataConfig, seed: int, groups: Indices, labels: Labels) -> NDArray[np.bool_]:
    """Whether each sample is in the fold `data.fold`."""
    assert data.folds
    if (count := len(np.unique(groups))) < data.folds:
        what = _GROUPS if data.group else "distinct samples"
        problem = f"is {data.folds}, but outside the test set the number of {what} is {count:,}"
        raise SettingError("data.folds", f"{problem}. Lower it, or add data.")
    folds = divide(groups, labels, [1 / data.folds] * data.folds, derive_seed(seed, "folds"))
    if are_classes(labels):
        folds_of_class = np.bincount(np.unique(_numbered(labels) * data.folds + folds) // data.folds)
        if (fewest := folds_of_class.min()) < data.folds:
            message = "A rare class is in only %d of the %d folds, so the others may have no auc. %s"
            log.warning(message, fewest, data.folds, "Use fewer folds, or monitor another metric.")
    return np.asarray(folds == data.fold)


def in_share(name: str, share: float, seed: int, groups: Indices, labels: Labels) -> NDArray[np.bool_]:
    """Whether each sample is held out for the split `name`. Every class keeps a group to train on."""
    chosen: NDArray[np.bool_] = divide(groups, labels, [1 - share, share], derive_seed(seed, name)) == 1
    if are_classes(labels):
        chosen &= ~np.isin(groups, groups[~np.isin(labels, labels[~chosen])])
    if chosen.all() or not chosen.any():
        problem = f"leaves too few {_GROUPS} to hold out a {name} set and still train on every class"
        hint = f"Check that it names what you meant, or set data.{name}_fraction=0."
        raise SettingError("data.group", f"{problem}: {len(np.unique(groups)):,}. {hint}")
    return chosen


def are_classes(labels: Labels) -> bool:
    return labels.ndim == 1 and labels.dtype.kind != "f"


def divide(groups: Indices, labels: Labels, shares: Sequence[float], seed: int) -> Indices:
    """Give each sample the number of its part. With too few groups, a part may stay empty."""
    groups = _numbered(groups)
    strata = _strata(labels, int(np.clip((groups.max() + 1) * min(shares), 1, _MAX_QUANTILES)))
    groups = _bundled(groups, strata, seed)
    totals, sizes = np.bincount(strata), np.bincount(groups)
    # For each group: how many samples it has of each of its strata.
    contents: list[dict[int, int]] = [{} for _ in sizes]
    pairs, counts = np.unique(groups * len(totals) + strata, return_counts=True)
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        contents[pair // len(totals)][pair % len(totals)] = count
    # Large groups first, so that small ones even the parts out. But only roughly, so that the seed matters.
    jitter = 2**16 + (bits_at(seed + 1, np.arange(len(sizes))) >> np.uint64(48)).astype(np.int64)
    order = np.argsort(-sizes * jitter, kind="stable").tolist()
    parts = _Parts(contents, totals.tolist(), shares)
    for group in order:
        parts.place(group)
    for part in range(len(shares)):
        parts.fill_up(part, order[::-1])
    return np.array([parts.of[group] for group in range(len(sizes))], np.int64)[groups]


class _Parts:
    """The parts, as groups are placed in them. `totals` has the size of each stratum."""

    def __init__(self, contents: list[dict[int, int]], totals: list[int], shares: Sequence[float]) -> None:
        self._contents, self._totals, self._shares = contents, totals, shares
        self._held, self._sizes = [[0] * len(totals) for _ in shares], [0] * len(shares)
        self.of: dict[int, int] = {}

    def place(self, group: int) -> None:
        """Put the group where it adds least to the chi-squared distance from the shares."""

        def cost(part: int) -> tuple[float, float]:
            held, share, own = self._held[part], self._shares[part], self._contents[group].items()
            added = sum((count * (2 * held[one] + count) << 32) // self._totals[one] for one, count in own)
            return added / share, self._sizes[part] / share

        self._add(group, min(range(len(self._shares)), key=cost))

    def fill_up(self, part: int, groups: list[int]) -> None:
        """Bring in strata that the part lacks, while it is under its share or has too few to score."""
        held, share = self._held[part], self._shares[part] * sum(self._totals)
        for group in groups if 0 in held else ():
            own, donor = self._contents[group], self.of[group]
            is_spare = all(self._held[donor][one] > count for one, count in own.items())
            is_lacking = is_spare and not all(held[one] for one in own)
            if is_lacking and (self._sizes[part] < share or np.count_nonzero(held) < 2):
                self._add(group, donor, -1)
                self._add(group, part)

    def _add(self, group: int, part: int, sign: int = 1) -> None:
        self.of[group] = part
        for stratum, count in self._contents[group].items():
            self._held[part][stratum] += sign * count
            self._sizes[part] += sign * count


def _strata(labels: Labels, quantiles: int) -> Indices:
    """Each sample's class, or its rarest label, or the quantile of its first target."""
    if are_classes(labels):
        return _numbered(labels)
    rows = labels.reshape(len(labels), -1)
    if np.isin(rows, (0, 1)).all():
        by_rarity = rows[:, np.argsort(np.count_nonzero(rows, axis=0), kind="stable")]
        return _numbered(np.where(rows.any(1), by_rarity.argmax(1), -1))
    return _numbered(np.searchsorted(np.sort(rows[:, 0]), rows[:, 0]) * quantiles // len(rows))


def _bundled(groups: Indices, strata: Indices, seed: int) -> Indices:
    """Join random groups that have the same labels, as placing a million one by one would be slow."""
    kinds = np.zeros(groups.max() + 1, np.uint64)
    np.add.at(kinds, groups, bits_at(0, strata))
    order = np.argsort(bits_at(seed, np.arange(len(kinds))), kind="stable")
    kind = _numbered(kinds[order])
    ranks, bundles = rank_in_group(kind), np.empty(len(kinds), np.int64)
    bundles[order] = kind * 2 * _PLACED_SINGLY + np.minimum(ranks, _PLACED_SINGLY + ranks % _PLACED_SINGLY)
    return _numbered(bundles)[groups]


def _numbered(values: Labels) -> Indices:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)
