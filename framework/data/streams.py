"""Micro-batches from an IterableDataset (a "stream"), and the subsets of `data.limit` and `data.overfit`."""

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
from framework.data.listing import Indices, rank_in_group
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
    MAX_TRIAL_SAMPLES,
    Unseeded,
    find_unseeded,
    first_samples,
    has_own_generators,
    with_own_generators,
)
from framework.loader.tree import Checksum, RunningChecksum, checksum_of

log = logging.getLogger("crosstrain")

# A stream's checksum covers each of an epoch's first samples, and after those only every nth.
_CHECK_FIRST, _THEN_CHECK_EVERY = 64, 13


@dataclass(eq=False)
class StreamMicroBatches(MicroBatchDataset, ServesMicroBatches, IterableDataset[MicroBatch]):
    """Micro-batches of a stream. Every rank reads all of the stream, and keeps its own share."""

    batch_split: BatchSplit
    epoch: int = 0
    # After a resume: the epoch, and how many of its samples to skip. It is never reset, as any change
    # would send the worker a new copy of the stream.
    start: tuple[int, int] = (0, 0)
    _expected: Checksum | None = None
    _is_stateful: bool = False
    _passes: int = 0

    def __post_init__(self) -> None:
        if self.skips:
            hint = "Remove it, and catch the error inside the dataset."
            raise SettingError("data.on_error", f"can't skip in a stream, which ends as it raises. {hint}")

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def continue_from(self, checksum: tuple[int, float] | None, remembers: bool) -> None:
        """Prepare to resume. `checksum` is that of the samples before `start`.

        `remembers` says that the stream keeps state between passes, so earlier epochs must be read again.
        """
        self._expected, self._is_stateful = Checksum(*checksum) if checksum else None, remembers
        if remembers:
            log.warning(
                "The stream changes as it is read, so its earlier epochs are read again, not trained on."
            )

    def __iter__(self) -> Iterator[MicroBatch]:
        while self._is_stateful and self._passes < self.epoch:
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
        for start in count(first, self.batch_split.batch_size):
            batch = list(islice(samples, self.batch_split.batch_size))
            if not batch or self.batch_split.drops_last(start + len(batch), start):
                return
            for rows, info in self.batch_split.micro_batches(len(batch)):
                position = start + rows.start
                names = partial(stream_names, position, rows.stop - rows.start)
                collated = self._collate(batch[rows], self.epoch, position, names)
                yield MicroBatch(collated, info._replace(position=position, checksum=checksum.value))

    def _samples(self, epoch: int, checksum: RunningChecksum) -> Iterator[Any]:
        self._passes += 1
        reseed(self._seed_for(epoch, "start"))
        reseed_stream(self._seed_for(epoch, "start"))
        if self.batch_split.training:
            call_set_epoch(self.dataset, epoch)
        before = held_state(self.dataset) if self.batch_split.training and not epoch else {}
        stream = iter(self.dataset)
        for position in count():
            reseed(self._seed_for(epoch, position))
            try:
                sample = next(stream, EndOfStream)
            except Exception as error:
                note_sample(error, f"{position} of the stream")
                raise
            if sample is EndOfStream:
                self.has_changed |= bool(before and changed_paths(before, held_state(self.dataset)))
                return
            if position < _CHECK_FIRST or not position % _THEN_CHECK_EVERY:
                checksum.add(sample)
            yield sample


def stream_names(position: int, samples: int) -> list[str]:
    return [f"{place} of the stream" for place in range(position, position + samples)]


class _StreamView(IterableDataset[Any]):
    """Wraps a stream, to end it after `limit` samples or to shield it from seeding and `set_epoch`."""

    def __init__(
        self,
        stream: Any,
        limit: int | None = None,
        unseeded: Unseeded | None = None,
        follows_epochs: bool = True,
    ) -> None:
        self.stream, self.classes = stream, class_names(stream)
        self._limit, self._unseeded, self._follows_epochs = limit, unseeded, follows_epochs

    def set_epoch(self, epoch: int) -> None:
        if self._follows_epochs:
            call_set_epoch(self.stream, epoch)

    def __iter__(self) -> Iterator[Any]:
        return (
            islice(self.stream, self._limit) if self._unseeded is None else self._unseeded.read(self.stream)
        )


class _SizedStreamView(_StreamView):
    def __len__(self) -> int:
        return len(self.stream) if self._limit is None else min(self._limit, len(self.stream))


def stream_view(stream: Any, **options: Any) -> _StreamView:
    return (_SizedStreamView if isinstance(stream, Sized) else _StreamView)(stream, **options)


def protect_stream_splits(splits: dict[str, Any]) -> dict[str, Any]:
    """Keep held-out samples out of a training stream.

    A run seeds a stream's generators and calls its `set_epoch`. If the stream does its own splitting, that
    may move samples between the splits, so such a stream is wrapped to be left alone.
    """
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
        elif varies and _seeding_leaks(splits, unseeded):
            unseeded = {name: with_own_generators(splits[name], one) for name, one in unseeded.items()}
            follows_epochs = False
            log.warning("The stream starts each epoch alike: seeding it, or set_epoch, would move its split.")

    return splits | {
        name: stream_view(splits[name], unseeded=generators, follows_epochs=follows_epochs)
        for name, generators in unseeded.items()
        if not follows_epochs or generators != Unseeded({})
    }


def _seeding_leaks(splits: dict[str, Any], unseeded: dict[str, Unseeded]) -> bool:
    """Whether seeding and `set_epoch` bring held-out samples into the training stream."""

    def as_given(name: str) -> set[Checksum]:
        if name in unseeded:
            return set(first_samples(splits[name], with_own_generators(splits[name], unseeded[name])))
        with reading_a_copy(splits[name]) as private, isolated(Generators([("dataset", private)])):
            return {checksum_of(private[index]) for index in range(min(len(private), MAX_TRIAL_SAMPLES))}

    # If the dataset is broken, training will report that, with its place.
    with suppress(Exception):
        held_out = set[Checksum]().union(*(as_given(name) for name in splits if name != "train"))
        later = (
            first_samples(splits["train"], unseeded["train"], n, partial(call_set_epoch, epoch=n))
            for n in (1, 2)
        )
        return any(not held_out.isdisjoint(one) for one in later) and held_out.isdisjoint(as_given("train"))
    return False


def balanced_rows(dataset: Any, limit: int, seed: int) -> Indices:
    """Draw `limit` random indices, from each class in turn if the dataset lists its labels."""
    rows = permutation(seed, len(dataset))
    with suppress(SettingError, TypeError, ValueError):
        classes = np.unique(labels_of(dataset), return_inverse=True)[1][rows]
        rows = rows[np.argsort(rank_in_group(classes), kind="stable")]
    return np.sort(rows[:limit])


def splits_to_overfit(train: Any, size: int, seed: int) -> dict[str, Any]:
    """Train and validate on the same `size` samples. A smaller set repeats, so that batches are equal."""
    if isinstance(train, IterableDataset):
        with seeded(derive_seed(seed, "overfit")):
            # Copies, as a stream may fill the same buffer for each.
            kept = _SampleList(map(copy.deepcopy, train))
        if not kept:
            raise SettingError("data.source", "gave no training samples. Check where it looks for them.")
        kept.classes, train = class_names(train), kept
    rows = np.arange(size) % len(train)

    def take(rows: Indices) -> Any:
        if isinstance(train, BuiltInDataset):
            return train.subset(rows)
        chosen = _FixedSeedSubset(train, rows.tolist())
        chosen.seed = seed
        return chosen

    return {"train": take(np.tile(rows, OVERFIT_REPEATS)), "val": take(rows)}


class _SampleList(list[Any]):
    classes: list[Any]


class _FixedSeedSubset(Subset[Any]):
    """A Subset in which each sample gets the same random numbers whenever it is read."""

    seed = 0

    def __getitem__(self, index: Any) -> Any:
        reseed(derive_seed(self.seed, "overfit", row := self.indices[index]))
        return self.dataset[row]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices]
