"""`data.stream_shards`: a training stream that is read in parts, which ranks and workers share out.

Each global batch takes a fixed share from each part, so it depends on the number of parts alone. Workers
read the samples. A micro-batch spans several parts, and so is collated in its rank's own process.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from framework.data.batching import MicroBatch, MicroBatchInfo
from framework.data.listing import size_of
from framework.data.streams import StreamMicroBatches, first_rows, part_of, share_of
from framework.host.errors import SettingError
from framework.loader import as_worker, pin_batch
from framework.loader.dataset_copies import reading_a_copy
from framework.loader.rng import Generators, isolated
from framework.loader.streams import Unseeded, first_samples
from framework.loader.tree import Checksum, RunningChecksum

_KEY = "data.stream_shards"
_MAX_HELD_OUT_READ = 2**14
_SAMPLES_COMPARED = 16


@dataclass(eq=False)
class StreamParts(StreamMicroBatches):
    """Each of the loader's shards yields one part's share of every batch: a list, empty once it has ended."""

    pins: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        split = self.batch_split
        if self.shards < split.ranks:
            hint = f"Use at most {self.shards} processes, or raise it, which changes the batches."
            raise SettingError(_KEY, f"is {self.shards}, too few for {split.ranks} processes. {hint}")
        if self.shards > split.batch_size:
            problem = f"is {self.shards}, but each part must give a sample to a batch of {split.batch_size}"
            raise SettingError(_KEY, f"{problem}. Lower it, or raise training.batch_size.")
        self._lengths = list(map(self._length_of, range(self.shards)))

    def _length_of(self, part: int) -> int | None:
        try:
            with isolated(generators := Generators([("dataset", self.dataset)])):
                generators.seed(0)
                return size_of(part_of(self.dataset, self.shards, part))
        except (LookupError, ValueError, NotImplementedError) as error:
            if isinstance(error, SettingError):
                raise
            problem = f"is {self.shards}, but the stream's shard({self.shards}, {part}) raised {error!r}"
            raise SettingError(
                _KEY, f"{problem}. Many streams have at most one part for each file."
            ) from error

    def batch_sizes(self, start: int) -> list[int] | None:
        lengths = [length for length in self._lengths if length is not None]
        if len(lengths) < self.shards or sum(lengths) != size_of(self.dataset):
            return None
        shares = [share_of(self.batch_split.batch_size, self.shards, part) for part in range(self.shards)]
        steps = np.arange(1, 2 + max(map(np.floor_divide, lengths, shares)))
        ends = np.unique(sum(np.minimum(steps * share, n) for share, n in zip(shares, lengths, strict=True)))
        return list(np.diff(ends[ends > start], prepend=start).tolist())

    def __iter__(self) -> Iterator[MicroBatch]:
        worker, size = get_worker_info(), self.batch_split.batch_size
        part = self.own_parts[worker.id if worker else 0]
        share = share_of(size, self.shards, part)
        # As the only worker, or the part might split itself again.
        alone = partial(as_worker, 0, 1, self._seed_for(self.epoch, "start") >> 34, self)
        with alone():
            reader, ahead = self._resume(part)
            reader.skip(ahead // size * share)
        while True:
            with alone():
                position, samples = reader.position, self._read(reader, share)
            yield MicroBatch(samples, MicroBatchInfo(len(samples), 0, True, position, place=reader.place()))

    def steps(self, shares: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        """Group what the loader yields: each item's `batch` lists this rank's shares of a global batch."""
        waiting = iter(shares)
        while True:
            yield MicroBatch(list(islice(waiting, len(self.own_parts))), MicroBatchInfo(0, 0, True))


class PartJoiner:
    """Makes a rank's micro-batches. `highest` gives the maximum of each of its arguments over all ranks."""

    def __init__(self, parts: StreamParts, highest: Callable[..., list[int]]) -> None:
        self._parts, self._highest = parts, highest
        self._generators = Generators([("collate", parts.collate)])
        self._stand_in: list[Any] = []

    def micro_batches(self, shares: list[MicroBatch], position: int) -> Iterator[MicroBatch]:
        """Yields nothing once every part has ended. All ranks call this together."""
        parts, split = self._parts, self._parts.batch_split
        own = dict(zip(parts.own_parts, shares, strict=True))
        counts = self._highest(*(len(own[part].batch) if part in own else 0 for part in range(parts.shards)))
        if not (total := sum(counts)):
            return
        samples = [sample for share in shares for sample in share.batch]
        names = [
            f"{info.position + row} of part {part} of the stream"
            for part, (_, info) in own.items()
            for row in range(info.samples)
        ]
        self._stand_in = samples[:1] or self._stand_in or self._first_of(counts.index(max(counts)))
        before, place = sum(counts[: parts.own_parts[0]]), shares[0].info.place
        assert place is not None
        # Each accumulation step takes every nth sample, which gives all ranks their share of it, and lets
        # the same samples share BatchNorm's statistics under any number of ranks.
        steps = len(replace(split, ranks=1).batch_norm_group_sizes(total))
        sharing = 1 if split.accumulation_first else split.ranks
        for step in range(steps):
            rows = range((step - before) % steps, len(samples), steps)
            together = len(range(step, total, steps)) if split.accumulation_first else len(rows)
            # BatchNorm can't train on one sample, and the same sample twice has the same mean loss.
            is_lone = (together == 1 or not rows) and split.batch_size >= 2 * split.accumulation * sharing
            info = MicroBatchInfo(len(rows), total, step == steps - 1, position + before + rows.start)
            # No two ranks have the same samples, so the checksum only says that a resume must check its own.
            info = info._replace(repeats=1 + is_lone, checksum=Checksum(0, 0))
            info = info._replace(names=tuple(names[row] for row in rows))
            chosen = ([samples[row] for row in rows] or self._stand_in) * info.repeats
            with isolated(self._generators):
                self._generators.seed(0)
                batch = parts._collate(chosen, place.epoch, info.position, partial(list, info.names))
            yield MicroBatch(pin_batch(batch) if parts.pins else batch, info)

    def _first_of(self, part: int) -> list[Any]:
        """For a rank that has had no sample of its own yet."""
        with reading_a_copy(self._parts.dataset) as private, isolated(Generators([("dataset", private)])):
            return list(islice(part_of(private, self._parts.shards, part), 1))


@dataclass(eq=False)
class _Part(IterableDataset[Any]):
    stream: Any
    shards: int
    index: int

    def __iter__(self) -> Iterator[Any]:
        yield from part_of(self.stream, self.shards, self.index)


def opening_checksum(parts: StreamParts) -> Checksum | None:
    """For ranks to compare: if each shuffles the files in its own way, their parts overlap."""
    # If the stream is broken, training will report that, with its place.
    with suppress(Exception):
        running = RunningChecksum()
        running.add(
            first_samples(_Part(parts.dataset, parts.shards, 0), Unseeded({}), limit=_SAMPLES_COMPARED)
        )
        return running.value
    return None


def refuse_leaking_parts(splits: Mapping[str, Any], shards: int) -> None:
    """A stream that skips its held-out samples may, once it is split, skip a few in each part instead."""
    train, unseeded, leaks = splits["train"], Unseeded({}), False
    with suppress(Exception):
        held_out = set[Checksum]()
        for one in (splits[name] for name in splits if name != "train"):
            is_stream = isinstance(one, IterableDataset)
            held_out.update(
                first_samples(one, unseeded, limit=_MAX_HELD_OUT_READ) if is_stream else first_rows(one)
            )
        if not held_out:
            return
        streams = [train, *(_Part(train, shards, part) for part in {0, 1 % shards, shards - 1})]
        whole, *found = (len(held_out.intersection(first_samples(one, unseeded))) for one in streams)
        # Any two splits may have a few samples in common, such as empty lines.
        leaks = max(found) > 2 * whole + 2
    if leaks:
        problem = "would bring held-out samples into training: the stream's parts have some that it lacks"
        raise SettingError(_KEY, f"{problem}. Hold out whole files, not with take and skip, or remove it.")
