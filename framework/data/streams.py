"""Batches from an IterableDataset, and subsets for `data.limit`."""

import copy
import logging
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from framework.config.schema import OVERFIT_REPEATS
from framework.data.batching import BatchSplit, MicroBatch, MicroBatchDataset
from framework.data.dataset import BuiltInDataset, class_names, labels_of
from framework.data.listing import Indices
from framework.host.errors import SettingError
from framework.loader.epochs import EndOfStream, call_set_epoch, has_library_set_epoch, note_sample
from framework.loader.fetch import changed_paths, held_state
from framework.loader.pickling import reading_a_copy
from framework.loader.rng import (
    Generators,
    ServesMicroBatches,
    derive_seed,
    isolated,
    permutation,
    reseed,
    reseed_stream,
    seeded,
)
from framework.loader.streams import (
    MOST_SAMPLES,
    Unseeded,
    find_unseeded,
    first_samples,
    has_own_generators,
    with_own_generators,
)
from framework.loader.tree import Checksum, RunningChecksum, checksum_of

log = logging.getLogger("crosstrain")
# The checksum takes each of an epoch's first samples, and then one in so many.
FIRST_CHECKED, THEN_ONE_IN = 64, 13


@dataclass(eq=False)
class StreamMicroBatches(MicroBatchDataset, ServesMicroBatches, IterableDataset[MicroBatch]):
    """Every rank reads the whole stream, and keeps its own shards."""

    cut: BatchSplit
    epoch: int = 0
    # For a resume: the epoch, and its samples to pass over. It stays, or the worker would get a new copy.
    start: tuple[int, int] = (0, 0)
    _expected: Checksum | None = None
    _remembers: bool = False
    _passes: int = 0

    def __post_init__(self) -> None:
        if self.skips:
            hint = "Remove it, and catch the error inside the dataset."
            raise SettingError("data.on_error", f"can't skip in a stream, which ends as it raises. {hint}")

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def continue_from(self, checksum: tuple[int, float] | None, remembers: bool) -> None:
        """`checksum` is that of the samples before `start`."""
        self._expected, self._remembers = Checksum(*checksum) if checksum else None, remembers
        if remembers:
            log.warning(
                "The stream changes as it is read, so its earlier epochs are read again, not trained on."
            )

    def __iter__(self) -> Iterator[MicroBatch]:
        while self._remembers and self._passes < self.epoch:
            deque(self._samples(self._passes, RunningChecksum()), 0)
        checksum, first = RunningChecksum(), self.start[1] if self.start[0] == self.epoch else 0
        samples = self._samples(self.epoch, checksum)
        deque(islice(samples, first), 0)
        if first and self._expected and not checksum.value.matches(self._expected):
            problem = (
                "gives other samples than before the resume, so this epoch would repeat some and miss others"
            )
            hint = "Seed its shuffle, by the epoch alone. To go on all the same, pass --allow-changes."
            raise SettingError("data.source", f"{problem}. {hint}")
        for start in count(first, self.cut.batch_size):
            batch = list(islice(samples, self.cut.batch_size))
            if not batch or self.cut.drops_last(start + len(batch), start):
                return
            for part, share in self.cut.own(len(batch)):
                names = partial(_names, range(start + part.start, start + part.stop))
                collated = self._collated(batch[part], self.epoch, start + part.start, names)
                yield MicroBatch(collated, share._replace(checksum=checksum.value))

    def _samples(self, epoch: int, checksum: RunningChecksum) -> Iterator[Any]:
        self._passes += 1
        reseed(self._key(epoch, "start"))
        reseed_stream(self._key(epoch, "start"))
        if self.cut.training:
            call_set_epoch(self.dataset, epoch)
        before = held_state(self.dataset) if self.cut.training and not epoch else {}
        stream = iter(self.dataset)
        for position in count():
            reseed(self._key(epoch, position))
            try:
                sample = next(stream, EndOfStream)
            except Exception as error:
                note_sample(error, f"{position} of the stream")
                raise
            if sample is EndOfStream:
                self.has_changed |= bool(before and changed_paths(before, held_state(self.dataset)))
                return
            if position < FIRST_CHECKED or not position % THEN_ONE_IN:
                checksum.add(sample)
            yield sample


def _names(positions: range) -> list[str]:
    return [f"{position} of the stream" for position in positions]


class _Guarded(IterableDataset[Any]):
    """A stream that is spared what would change which samples it holds."""

    def __init__(self, stream: Any, unseeded: Unseeded, follows_epochs: bool) -> None:
        self.stream, self.classes = stream, class_names(stream)
        self._unseeded, self._follows_epochs = unseeded, follows_epochs

    def set_epoch(self, epoch: int) -> None:
        if self._follows_epochs:
            call_set_epoch(self.stream, epoch)

    def __iter__(self) -> Iterator[Any]:
        return self._unseeded.read(self.stream)


class _SizedGuarded(_Guarded):
    def __len__(self) -> int:
        return len(self.stream)


def kept_apart(splits: dict[str, Any]) -> dict[str, Any]:
    """A run seeds a stream's generators and calls its set_epoch, unless that may move its split."""
    unseeded = {name: find_unseeded(one) for name, one in splits.items() if isinstance(one, IterableDataset)}
    train, follows_epochs = splits["train"], True
    if "train" in unseeded and len(splits) > 1:
        varies = has_own_generators(train, unseeded["train"]) or hasattr(train, "set_epoch")
        if has_library_set_epoch(train):
            follows_epochs = False
            hint = "If they are separate data, wrap it in a class of your own whose set_epoch calls it."
            log.warning(
                "The stream's set_epoch is not called, as it may move held-out samples into it. %s", hint
            )
        elif varies and _leaks(splits, unseeded):
            unseeded = {name: with_own_generators(splits[name], one) for name, one in unseeded.items()}
            follows_epochs = False
            log.warning("The stream starts each epoch alike: seeding it, or set_epoch, would move its split.")

    def guarded(stream: Any, own: Unseeded, follows: bool) -> Any:
        if follows and own == Unseeded({}):
            return stream
        return (_SizedGuarded if isinstance(stream, Sized) else _Guarded)(stream, own, follows)

    return splits | {name: guarded(splits[name], one, follows_epochs) for name, one in unseeded.items()}


def _leaks(splits: dict[str, Any], unseeded: dict[str, Unseeded]) -> bool:
    """Whether later epochs of the training stream have held-out samples, which as given it lacks."""

    def as_given(name: str) -> set[Checksum]:
        if name in unseeded:
            return set(first_samples(splits[name], with_own_generators(splits[name], unseeded[name])))
        with reading_a_copy(splits[name]) as private, isolated(Generators([("dataset", private)])):
            return {checksum_of(private[index]) for index in range(min(len(private), MOST_SAMPLES))}

    # Training reports what is wrong with a dataset, and where.
    with suppress(Exception):
        held_out = set[Checksum]().union(*(as_given(name) for name in splits if name != "train"))
        later = (
            first_samples(splits["train"], unseeded["train"], n, partial(call_set_epoch, epoch=n))
            for n in (1, 2)
        )
        return any(not held_out.isdisjoint(one) for one in later) and held_out.isdisjoint(as_given("train"))
    return False


def spread_rows(dataset: Any, most: int, bits: int) -> Indices:
    """Rows by chance, from each class in turn where the dataset lists its labels."""
    rows = permutation(bits, len(dataset))
    try:
        classes = np.unique(labels_of(dataset), return_inverse=True)[1][rows]
    except (SettingError, TypeError, ValueError):
        return np.sort(rows[:most])
    by_class = np.argsort(classes, kind="stable")
    turns = np.empty_like(rows)
    turns[by_class] = np.arange(len(rows)) - np.searchsorted(classes[by_class], classes[by_class])
    return np.sort(rows[np.argsort(turns, kind="stable")[:most]])


class _Start(IterableDataset[Any]):
    def __init__(self, stream: Any, most: int) -> None:
        self.stream, self.most, self.classes = stream, most, class_names(stream)

    def set_epoch(self, epoch: int) -> None:
        call_set_epoch(self.stream, epoch)

    def __iter__(self) -> Iterator[Any]:
        return islice(self.stream, self.most)


class _SizedStart(_Start):
    def __len__(self) -> int:
        return min(self.most, len(self.stream))


def start_of(stream: Any, most: int) -> IterableDataset[Any]:
    """To choose among a stream's samples, one would have to read it all."""
    return (_SizedStart if isinstance(stream, Sized) else _Start)(stream, most)


class _Kept(list[Any]):
    classes: list[Any]


class _Pinned(Subset[Any]):
    """Each sample draws the same randomness whenever it is read."""

    seed = 0

    def __getitem__(self, index: Any) -> Any:
        reseed(derive_seed(self.seed, "overfit", row := self.indices[index]))
        return self.dataset[row]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices]


def splits_to_overfit(train: Any, size: int, seed: int) -> dict[str, Any]:
    """`train` has been limited to `size`. A smaller set goes round, so that every batch is the same."""
    if isinstance(train, IterableDataset):
        with seeded(derive_seed(seed, "overfit")):
            # Copies, as a stream may fill the same buffer for each.
            kept = _Kept(map(copy.deepcopy, train))
        if not kept:
            raise SettingError("data.source", "gave no training samples. Check where it looks for them.")
        kept.classes, train = class_names(train), kept
    rows = np.arange(size) % len(train)

    def of(rows: Indices) -> Any:
        if isinstance(train, BuiltInDataset):
            return train.subset(rows)
        pinned = _Pinned(train, rows.tolist())
        pinned.seed = seed
        return pinned

    return {"train": of(np.tile(rows, OVERFIT_REPEATS)), "val": of(rows)}
