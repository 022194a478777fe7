"""The samples of a listing that are copies of others."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from framework.data.contents import Contents, Digests, originals, row_digests
from framework.data.held_inputs import HeldRows
from framework.data.image_files import ImageFiles
from framework.data.listing import ArrayStore, Indices, Listing, Split

MOST_ROWS_COUNTED = 20_000


class Shared(NamedTuple):
    """The samples of a held-out split that the model has met in another."""

    # A flag for each of the split's samples.
    is_copy: NDArray[np.bool_]
    example: str


class Copies:
    def __init__(self, listing: Listing, cache: Path) -> None:
        self.listing = listing
        stores = {name: split.inputs for name, split in listing.splits.items()}
        readable = {name: one for name, one in stores.items() if isinstance(one, ImageFiles | ArrayStore)}
        # A dataset that only gives decoded images has no bytes to read.
        self.is_readable = len(readable) == len(stores)
        self._contents = {name: Contents(one, cache, name) for name, one in readable.items()}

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

    def shared(self, splits: Mapping[str, Split]) -> dict[str, Shared]:
        found, earlier = {}, ["train"]
        for name in (name for name in ("val", "test") if name in splits):
            own, others = self.groups(splits[name]), {one: self.groups(splits[one]) for one in earlier}
            if (is_copy := np.isin(own, np.concatenate(list(others.values())))).any():
                first = int(is_copy.argmax())
                other = next(one for one, theirs in others.items() if own[first] in theirs)
                places = (name, first), (other, int((others[other] == own[first]).argmax()))
                copy, original = (splits[one].inputs.name(int(splits[one].rows[at])) for one, at in places)
                found[name] = Shared(is_copy, f"{copy} is the same as {original} ({other})")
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
