"""Micro-batches from an IterableDataset (a "stream"), and the subsets of `data.limit` and `data.overfit`."""

import copy
import logging
import sys
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from framework.config.schema import OVERFIT_REPEATS
from framework.data.batching import BatchSplit, MicroBatch, MicroBatchDataset
from framework.data.dataset import BuiltInDataset, class_names, labels_of
from framework.data.listing import Indices, rank_in_group, size_of
from framework.data.stream_reader import StreamPlace, StreamReader, is_checked, sums_match
from framework.host.errors import SettingError
from framework.loader.dataset_copies import reading_a_copy
from framework.loader.epochs import call_set_epoch, has_library_set_epoch
from framework.loader.fetch import changed_paths, held_state
from framework.loader.rng import (
    Generators,
    ServesMicroBatches,
    cuda_generator,
    derive_seed,
    generators_in_use,
    isolated,
    permutation,
    reseed,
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


@dataclass(eq=False)
class StreamMicroBatches(MicroBatchDataset, ServesMicroBatches, IterableDataset[MicroBatch]):
    """Micro-batches of a stream. Every rank reads all of the stream, and keeps its own share."""

    batch_split: BatchSplit
    # data.stream_shards, for `StreamParts`.
    shards: int = 0
    epoch: int = 0
    # After a resume: the epoch, and how many of its samples to skip. It is never reset, as any change
    # would send the worker a new copy of the stream.
    start: tuple[int, int] = (0, 0)
    # The places of the stream's parts in the checkpoint, and its own position in that epoch.
    _places: Mapping[int, StreamPlace] = field(default_factory=dict)
    _saved_at: tuple[int, int] = (0, 0)
    _expected: Checksum | None = None
    _is_stateful: bool = False
    _passes: int = 0

    def __post_init__(self) -> None:
        if self.skips:
            hint = "Remove it, and catch the error inside the dataset."
            raise SettingError("data.on_error", f"can't skip in a stream, which ends as it raises. {hint}")

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def continue_from(
        self,
        saved_at: tuple[int, int],
        places: list[StreamPlace],
        checksum: tuple[int, float] | None,
        remembers: bool,
    ) -> None:
        """Prepare to resume from an epoch and position. Without `checksum`, the samples may have changed.

        `remembers` says that the stream keeps state between passes, so earlier epochs must be read again.
        """
        self._saved_at, self._expected = saved_at, Checksum(*checksum) if checksum else None
        self._places = dict(enumerate(places)) if len(places) == (self.shards or 1) else {}
        self._is_stateful = remembers
        if remembers:
            log.warning(
                "The stream changes as it is read, so its earlier epochs are read again, not trained on."
            )

    def batch_sizes(self, start: int) -> list[int] | None:
        """The size of each global batch of an epoch, from its sample `start` on. None if unknown."""
        samples = size_of(self.dataset)
        return None if samples is None else self.batch_split.batch_sizes(samples, start)

    def __iter__(self) -> Iterator[MicroBatch]:
        reader, ahead = self._resume(0)
        reader.skip(ahead)
        for start in count(reader.position, self.batch_split.batch_size):
            batch = self._read(reader, self.batch_split.batch_size)
            if not batch or self.batch_split.drops_last(start + len(batch), start):
                return
            checksum, place = RunningChecksum(reader.sums).value, reader.place()
            for number, (rows, info) in enumerate(self.batch_split.micro_batches(len(batch))):
                position = start + rows.start
                names = partial(stream_names, position, rows.stop - rows.start)
                collated = self._collate(batch[rows], self.epoch, position, names)
                info = info._replace(position=position, checksum=checksum, place=None if number else place)
                yield MicroBatch(collated, info)

    def _read(self, reader: StreamReader, samples: int) -> list[Any]:
        batch = list(reader.samples(samples))
        if reader.has_ended and reader.watched:
            (dataset, before), reader.watched = reader.watched, None
            self.has_changed |= bool(changed_paths(before, held_state(dataset)))
            # If a copy was read in its place, the stream itself must catch up before the next epoch.
            self._is_stateful |= self.has_changed and dataset is not self.dataset
        return batch

    def _resume(self, part: int) -> tuple[StreamReader, int]:
        """Open a part at the checkpoint's place. Also return how far the epoch's `start` lies beyond that."""
        first = self.start[1] if self.start[0] == self.epoch else 0
        is_saved = first and self._saved_at[0] == self.epoch
        place = self._places.get(part) if is_saved else None
        ahead = first - self._saved_at[1] if place else first
        while self._is_stateful and self._passes < self.epoch:
            self._open(self._passes, part, generators_in_use()).skip(sys.maxsize)
        if place and place.state_position and (reader := self._jump(part, place)):
            return reader, ahead
        reader, is_same = self._open(self.epoch, part, generators_in_use()), True
        if place:
            reader.skip(place.position)
            is_same = sums_match(reader.sums, place.sums)
        elif is_saved and self._expected and not self.shards:
            # Checkpoints of earlier releases have no places, and another kind of checksum.
            checksum, ahead = RunningChecksum(), first - self._saved_at[1]
            for position, sample in enumerate(reader.samples(self._saved_at[1])):
                checksum.add(sample if is_checked(position) else None)
            is_same = checksum.value.matches(self._expected)
        if self._expected and not is_same:
            problem = (
                "gives other samples than before the resume, so this epoch would repeat some and miss others"
            )
            hint = "Seed its shuffle, by the epoch alone. To go on all the same, pass --allow-changes."
            raise SettingError("data.source", f"{problem}. {hint}")
        return reader, ahead

    def _jump(self, part: int, place: StreamPlace) -> StreamReader | None:
        """Resume from its state, in a copy: some streams begin every later pass from a loaded state."""
        why: str | None = "can't be stored in a checkpoint"
        original = generators_in_use()
        try:
            if place.state:
                twin = copy.copy(self)
                with reading_a_copy(self.dataset) as twin.dataset:
                    reader = twin._open(self.epoch, part, Generators([("dataset", twin), *cuda_generator()]))
                if not (why := reader.jump_to(place)):
                    return reader
        except Exception as error:
            why = f"can't be used ({type(error).__name__}: {error})"
        # So that these are the ones in use again.
        original.seed(0)
        if part == self.own_parts[0]:
            log.warning("The stream is read again from the epoch's start, as its state_dict() %s.", why)
        return None

    @property
    def own_parts(self) -> range:
        """The parts that this rank reads. They are neighbours, so its rows of a global batch are too."""
        if not self.shards:
            return range(1)
        rank, ranks = self.batch_split.rank, self.batch_split.ranks
        return range(rank * self.shards // ranks, (rank + 1) * self.shards // ranks)

    def _open(self, epoch: int, part: int, generators: Generators) -> StreamReader:
        self._passes += 1
        # The same for all parts, which may have to agree on a shuffle.
        generators.seed(self._seed_for(epoch, "start"))
        generators.seed_stream(self._seed_for(epoch, "start"))
        stream, name, is_training = self.dataset, "the stream", self.batch_split.training
        if is_training:
            call_set_epoch(stream, epoch)
        watched = (stream, held_state(stream)) if is_training and not epoch else None
        if self.shards:
            stream, name = part_of(stream, self.shards, part), f"part {part} of the stream"
            call_set_epoch(stream, epoch)

        def seed_at(position: int) -> int:
            # Position 0 opens the stream, and so is the same for all parts too.
            own = (part,) if part and position else ()
            return self._seed_for(epoch, position, *own)

        stateful = _holder_of_state(stream) if is_training else None
        return StreamReader(stream, stateful, epoch, generators, seed_at, name, watched)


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


def _holder_of_state(stream: Any) -> Any:
    """None under a limit, which counts from the start."""
    if isinstance(stream, _StreamView):
        return _holder_of_state(stream.stream) if stream._limit is None else None
    return stream if hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict") else None


def part_of(stream: Any, shards: int, index: int) -> Any:
    """What the stream's `shard` returns, limited and shielded as the stream is."""
    if isinstance(stream, _StreamView):
        limit, unseeded = stream._limit, stream._unseeded
        if unseeded:
            Generators([("dataset", stream.stream)]).restore(unseeded.generators)
        part = part_of(stream.stream, shards, index)
        if unseeded:
            # The part may hold those generators, or copies of them, under other names.
            held, kept = Generators([("dataset", part)]).states(), list(unseeded.generators.values())
            unseeded = unseeded._replace(generators={path: one for path, one in held.items() if one in kept})
        limit = None if limit is None else share_of(limit, shards, index)
        return stream_view(part, limit=limit, unseeded=unseeded, follows_epochs=stream._follows_epochs)
    if not callable(getattr(stream, "shard", None)):
        problem = f"needs a stream that can split itself, and {type(stream).__name__} can't"
        raise SettingError("data.stream_shards", f"{problem}. Remove it, or add shard(num_shards, index).")
    part = stream.shard(shards, index)
    if part is stream or not hasattr(part, "__iter__"):
        what = "the stream itself" if part is stream else f"a {type(part).__name__}"
        raise SettingError("data.stream_shards", f"needs shard() to return a new stream, not {what}.")
    is_unchecked = has_library_set_epoch(part) and not has_library_set_epoch(stream)
    return stream_view(part, follows_epochs=False) if is_unchecked else part


def share_of(total: int, shards: int, index: int) -> int:
    return (index + 1) * total // shards - index * total // shards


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
        return first_rows(splits[name])

    # If the dataset is broken, training will report that, with its place.
    with suppress(Exception):
        held_out = set[Checksum]().union(*(as_given(name) for name in splits if name != "train"))
        later = (
            first_samples(splits["train"], unseeded["train"], n, partial(call_set_epoch, epoch=n))
            for n in (1, 2)
        )
        return any(not held_out.isdisjoint(one) for one in later) and held_out.isdisjoint(as_given("train"))
    return False


def first_rows(dataset: Any) -> set[Checksum]:
    """Checksums of the first samples of a map-style dataset."""
    with reading_a_copy(dataset) as private, isolated(Generators([("dataset", private)])):
        return {checksum_of(private[index]) for index in range(min(len(private), MAX_TRIAL_SAMPLES))}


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
