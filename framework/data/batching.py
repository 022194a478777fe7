"""Makes global batches, and splits each into micro-batches for the ranks.

A global batch is cut into shards, one for each rank and accumulation step. Every sample keeps its position
in the epoch, which keys its randomness, so the cut changes nothing about the sample.
"""

import operator
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset, Subset

from framework.config.imports import call_with_args
from framework.data.dataset import BuiltInDataset, Collate, collate_samples
from framework.data.listing import HOW_TO_SKIP, Bits, Faults, HeldArray, Indices, UnreadableSampleError
from framework.data.resident import ResidentRows, ResidentSamples, TensorRows, holds_tensors
from framework.data.transforms import mixed
from framework.host.errors import SettingError
from framework.host.resources import Stopwatch, ThreadTime, span
from framework.loader.epochs import note_sample
from framework.loader.rng import (
    SeedsItself,
    ServesMicroBatches,
    bits_at,
    derive_seed,
    permutation,
    random_bits,
    reseed,
    seeded,
)
from framework.loader.tree import Checksum

MOST_TRIED = 200

# Larger shards take longer to copy out than the calls that are saved.
MOST_BYTES_OF_ONE, MOST_BYTES_TOGETHER, MOST_TOGETHER = 2**16, 2**19, 64


class MicroBatchInfo(NamedTuple):
    """A shard's part in its global batch."""

    samples: int  # 0 for the stand-in that an idle rank runs, so as to take part in the step
    total: int
    last: bool  # this rank's last shard of the batch
    # The name and fault of each sample that could not be read. `samples` leaves them out, and `total` not.
    skipped: tuple[tuple[str, str], ...] = ()
    # How often each sample is in the micro-batch.
    repeats: int = 1
    # Of a stream's samples in this epoch, up to the end of the batch.
    checksum: Checksum | None = None

    @property
    def weight(self) -> float:
        """How much each row of the micro-batch counts."""
        return bool(self.samples) / self.repeats


class MicroBatchIndices(NamedTuple):
    epoch: int
    position: int
    indices: Indices
    share: MicroBatchInfo
    # The position and index of the sample after its last, going round the global batch. MixUp needs it.
    following: tuple[int, int]

    def __str__(self) -> str:
        """As the loader names the samples of a batch that has failed."""
        return ", ".join([*map(str, self.indices[:8]), *["..."] * (len(self.indices) > 8)])


@dataclass(frozen=True)
class BatchSplit:
    batch_size: int
    training: bool
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1
    # Under FSDP, every rank takes part in every forward pass.
    in_lockstep: bool = False
    # For BatchNorm across ranks: the batch is cut into accumulation steps first, so that the samples which
    # share statistics don't depend on the number of ranks. Every rank takes part in each of them.
    by_steps: bool = False

    def sizes(self, total: int) -> list[int]:
        """The size of every shard of a batch of `total` samples, over all ranks. An idle slot may be 0."""
        if not self.by_steps:
            return _divided(total, self.batch_size, self.ranks * self.accumulation)
        largest = -(-self.batch_size // self.accumulation)
        steps = [_divided(size, largest, self.ranks) for size in self.step_sizes(total)]
        return [size for step in steps for size in step + [0] * (self.ranks - len(step))]

    def step_sizes(self, total: int) -> list[int]:
        """The samples that BatchNorm sees together."""
        return _divided(total, self.batch_size, self.accumulation) if self.by_steps else self.sizes(total)

    def own(self, total: int) -> list[tuple[slice, MicroBatchInfo]]:
        """This rank's shards of a batch of `total` samples."""
        sizes = self.sizes(total)
        shards = zip(accumulate(sizes), sizes, strict=True)
        stand_in = slice(0, sizes[0]), 0
        every = [(slice(end - size, end), size) if size else stand_in for end, size in shards]
        mine = every[self.rank :: self.ranks]
        fewest = -(-len(sizes) // self.ranks) if self.in_lockstep else int(self.training)
        mine += [stand_in] * (fewest - len(mine))
        return [
            (part, MicroBatchInfo(size, total, last=n == len(mine))) for n, (part, size) in enumerate(mine, 1)
        ]

    def drops_last(self, samples: int, start: int = 0) -> bool:
        """Whether an epoch of `samples`, read from `start` on, would end on a training batch of one."""
        return self.training and samples > 1 and (samples - start) % self.batch_size == 1

    def totals(self, samples: int, start: int = 0) -> list[int]:
        """The size of each global batch of an epoch, from its sample `start` on."""
        full, rest = divmod(max(0, samples - start - self.drops_last(samples, start)), self.batch_size)
        return [self.batch_size] * full + [rest] * (rest > 0)


def _divided(total: int, full: int, slots: int) -> list[int]:
    """Into at most `slots` parts, none larger than those of a `full` batch."""
    largest = -(-full // slots)
    # A short batch leaves slots idle rather than give one a lone sample, which BatchNorm can't take.
    parts = max(-(-total // largest), min(slots, total // 2))
    return [total // parts + (index < total % parts) for index in range(parts)]


def name_in_source(dataset: Any, index: int) -> str:
    """A file's name, or its number in the user's own dataset, before a validation set was taken out."""
    while isinstance(dataset, Subset):
        index, dataset = int(dataset.indices[index]), dataset.dataset
    if not isinstance(dataset, BuiltInDataset):
        return str(index)
    return str(dataset.rows[index]) if type(dataset.inputs) is HeldArray else dataset.name(index)


class GlobalBatchSampler(SeedsItself):
    """The sampler of a split: this rank's shards, epoch by epoch."""

    def __init__(
        self, dataset: Any, cut: BatchSplit, seed: int, make_sampler: Callable[..., Any] | None
    ) -> None:
        self.cut = cut
        self.epoch = 0
        # The samples of the epoch to pass over, after a resume.
        self.start = 0
        self._dataset = dataset
        self._seed = seed
        self._make_sampler = make_sampler
        self._sampler: Any = None
        self._latest: tuple[int, Indices] | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @property
    def samples(self) -> int:
        return len(self._order() if self._make_sampler else self._dataset)

    def __len__(self) -> int:
        return sum(len(self.cut.own(total)) for total in self.cut.totals(self.samples, self.start))

    def __iter__(self) -> Iterator[MicroBatchIndices]:
        order, epoch = self._order(), self.epoch
        totals = self.cut.totals(len(order), self.start)
        own = {total: self.cut.own(total) for total in set(totals)}
        for start, total in zip(range(self.start, len(order), self.cut.batch_size), totals, strict=False):
            for part, share in own[total]:
                first, after = start + part.start, start + part.stop % total
                yield MicroBatchIndices(
                    epoch, first, order[first : start + part.stop], share, (after, order.item(after))
                )

    def checksum(self) -> int:
        """Of this epoch's order, for ranks to compare."""
        return xxhash.xxh3_64_intdigest(self._order().tobytes()) >> 2 if self._make_sampler else 0

    def names(self, position: int, count: int) -> list[str]:
        return [name_in_source(self._dataset, i) for i in self._order()[position : position + count].tolist()]

    def _order(self) -> Indices:
        if not self.cut.training:
            return np.arange(len(self._dataset))
        if self._make_sampler is None:
            return permutation(derive_seed(self._seed, self.epoch, "order"), len(self._dataset))
        # A sampler may have a generator of its own: it is read once an epoch, for those before a resume too.
        while self._latest is None or self._latest[0] != self.epoch:
            following = self._latest[0] + 1 if self._latest else 0
            epoch = self.epoch if isinstance(self._sampler, SeedsItself) else min(following, self.epoch)
            with seeded(derive_seed(self._seed, epoch, "order")):
                self._latest = epoch, self._sample(self._make_sampler, epoch)
        return self._latest[1]

    def _sample(self, make_sampler: Callable[..., Any], epoch: int) -> Indices:
        sampler = self._sampler
        if sampler is None:
            sampler = call_with_args("data.sampler", make_sampler, {}, self._dataset)
            # A generator is used up, and a list or tensor is one epoch's order: ask for those each epoch.
            if not isinstance(sampler, Iterator) and not hasattr(sampler, "__getitem__"):
                self._sampler = sampler
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        cure = f"It must give single indices, from 0 to {len(self._dataset) - 1}."
        if not hasattr(sampler, "__iter__"):
            raise SettingError("data.sampler", f"returned a {type(sampler).__name__}. {cure}")
        drawn = list(sampler)
        try:
            order = np.array([operator.index(index) for index in drawn], np.int64)
        except TypeError:
            raise SettingError("data.sampler", f"gave a {type(drawn[0]).__name__}. {cure}") from None
        wrong = order[(order < 0) | (order >= len(self._dataset))]
        if len(wrong) or not len(order):
            raise SettingError("data.sampler", f"gave {wrong[0] if len(wrong) else 'nothing'}. {cure}")
        return order


class MicroBatch(NamedTuple):
    batch: Any
    share: MicroBatchInfo


def unchanged(part: MicroBatch) -> MicroBatch:
    return part


@dataclass(eq=False)
class MicroBatchDataset:
    dataset: Any
    name: str
    seed: int
    collate: Collate | None
    skips: bool

    def _key(self, epoch: int, *more: int | str) -> int:
        # Evaluation is the same in every epoch.
        return derive_seed(self.seed, self.name, epoch if self.name == "train" else 0, *more)

    def _collated(self, samples: list[Any], epoch: int, position: int, names: Callable[[], list[str]]) -> Any:
        reseed(self._key(epoch, "collate", position))
        with span("collation"):
            return collate_samples(samples, self.collate, names)


class _IndexedShards(MicroBatchDataset, Dataset[MicroBatch]):
    def __getitem__(self, shard: Any) -> MicroBatch:
        faults: Faults = {}
        batch = self._read(shard, faults if self.skips else None)
        if not faults:
            return MicroBatch(self._batched(batch, shard), shard.share)
        kept = [place for place in range(len(shard.indices)) if place not in faults]
        names = (self._name(int(shard.indices[place])) for place in faults)
        skipped = tuple(zip(names, faults.values(), strict=True))
        share = shard.share._replace(samples=min(shard.share.samples, len(kept)), skipped=skipped)
        if not kept:
            # The other ranks would wait for this one, so it runs a sample of weight zero.
            batch, kept = self._any_readable(shard, skipped[0][1]), [0]
        # BatchNorm can't train on one sample, and twice the same has the same mean loss.
        if len(kept) == 1 and self.name == "train":
            kept, share = kept * 2, share._replace(repeats=2)
        return MicroBatch(self._batched(self._only(batch, kept), shard), share)

    def _any_readable(self, shard: MicroBatchIndices, fault: str) -> Any:
        for index in range(0, len(self.dataset), -(-len(self.dataset) // MOST_TRIED)):
            faults: Faults = {}
            batch = self._read(shard._replace(indices=np.array([index])), faults)
            if not faults:
                return batch
        raise SettingError("data.source", f"gives no {self.name} sample that can be read. The first: {fault}")

    def _name(self, index: int) -> str:
        name = name_in_source(self.dataset, index)
        return f"{self.name} sample {name}" if name.isdecimal() else name

    def _read(self, shard: MicroBatchIndices, faults: Faults | None) -> Any:
        """With `faults`, a sample that can't be read is noted there, and keeps its place."""
        raise NotImplementedError

    def _only(self, read: Any, places: list[int]) -> Any:
        return [read[place] for place in places]

    def _batched(self, read: Any, shard: MicroBatchIndices) -> Any:
        def names() -> list[str]:
            return [name_in_source(self.dataset, index) for index in shard.indices.tolist()]

        return self._collated(read, shard.epoch, shard.position, names)


class MapMicroBatches(_IndexedShards, ServesMicroBatches):
    """For a user's dataset: the generators are seeded for each sample."""

    def _read(self, shard: MicroBatchIndices, faults: Faults | None) -> list[Any]:
        bits = random_bits(self._key(shard.epoch), shard.position, len(shard.indices))
        samples: list[Any] = []
        for index, randomness in zip(shard.indices.tolist(), bits.tolist(), strict=True):
            reseed(randomness)
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                # Want of memory is no fault of this sample, nor is a breakpoint() in a worker.
                if faults is None or isinstance(error, MemoryError | BdbQuit):
                    note_sample(error, index)
                    raise
                faults[len(samples)] = f"{self._name(index)}: {type(error).__name__}: {error}"
                samples.append(None)
        return samples


class BuiltInMicroBatches(_IndexedShards):
    """For a built-in source, which takes its randomness as an argument."""

    def __getitem__(self, shard: Any) -> MicroBatch:
        try:
            return super().__getitem__(shard)
        except UnreadableSampleError as error:
            raise UnreadableSampleError(f"{error}\n{HOW_TO_SKIP}") from None

    def _read(self, shard: MicroBatchIndices, faults: Faults | None) -> tuple[Tensor, Tensor]:
        samples: BuiltInDataset = self.dataset
        positions = np.arange(shard.position, shard.position + len(shard.indices))
        if not (samples.augmentation and samples.augmentation.mixes):
            return self._fetch(shard.indices, self._bits(shard.epoch, positions, shard.indices), faults)
        position, index = shard.following
        indices = np.append(shard.indices, index)
        bits = self._bits(shard.epoch, np.append(positions, position), indices)
        assert bits is not None
        inputs, labels = samples.fetch(indices, bits, faults)
        settings = samples.augmentation.settings
        with span("transform", " and ".join(name for name in ("mixup", "cutmix") if getattr(settings, name))):
            batch = mixed(inputs, labels, bits, settings, len(samples.classes), faults or ())
        if faults:
            # Its own shard reports that one.
            faults.pop(len(shard.indices), None)
        return batch

    def _fetch(self, indices: Indices, bits: Bits | None, faults: Faults | None) -> tuple[Tensor, Tensor]:
        samples: BuiltInDataset = self.dataset
        return samples.fetch(indices, bits, faults)

    def _bits(self, epoch: int, positions: Indices, indices: Indices) -> Bits | None:
        """Each sample's randomness, if any is needed."""
        samples: BuiltInDataset = self.dataset
        if not (samples.augmentation and samples.augmentation.settings.in_use):
            return None
        bits, one = bits_at(self._key(epoch), positions), np.uint64(1)
        if samples.augmentation.settings.flip != "alternate":
            return bits
        # Keller Jordan, arXiv:2404.00498. An image's first flip goes by its row, which no order changes.
        first = bits_at(derive_seed(self.seed, "flip"), samples.rows[indices])
        alternating: Bits = (bits & ~one) | ((first ^ np.uint64(epoch)) & one)
        return alternating

    def _only(self, read: Any, places: list[int]) -> Any:
        return tuple(part[places] for part in read)

    def _batched(self, read: Any, shard: MicroBatchIndices) -> Any:
        if self.collate is None:
            return read
        inputs, labels = read
        pairs = zip(inputs, labels.tolist() if labels.ndim == 1 else labels, strict=True)
        return super()._batched(list(pairs), shard)


class VectorizedMicroBatches(BuiltInMicroBatches, SeedsItself):
    """For one that gives a batch in a few operations, and so needs no workers."""

    def joined(self, shards: list[MicroBatchIndices]) -> tuple[Tensor, Tensor] | None:
        """The rows of several shards of an epoch, unless they depend on where one ends."""
        if self.dataset.augmentation and self.dataset.augmentation.mixes:
            return None
        indices = np.concatenate([shard.indices for shard in shards])
        sizes = np.array([len(shard.indices) for shard in shards])
        gaps = np.array([shard.position for shard in shards]) - (sizes.cumsum() - sizes)
        positions = np.arange(len(indices)) + gaps.repeat(sizes)
        return self._fetch(indices, self._bits(shards[0].epoch, positions, indices), None)


@dataclass(eq=False)
class ResidentMicroBatches(VectorizedMicroBatches):
    """For one that is kept on the device. All of it has been read, so there is nothing to skip."""

    resident: ResidentSamples

    def _fetch(self, indices: Indices, bits: Bits | None, faults: Faults | None) -> tuple[Tensor, Tensor]:
        return self.resident.fetch(indices, bits)


class TensorMicroBatches(MicroBatchDataset, SeedsItself, Dataset[MicroBatch]):
    def __getitem__(self, shard: Any) -> MicroBatch:
        return MicroBatch(self.dataset[shard.indices], shard.share)

    def joined(self, shards: list[MicroBatchIndices]) -> Any:
        return self.dataset[np.concatenate([shard.indices for shard in shards])]


def micro_batch_dataset(
    dataset: Any, name: str, seed: int, collate: Collate | None, skips: bool = False
) -> Dataset[MicroBatch]:
    if isinstance(dataset, BuiltInDataset):
        kind = VectorizedMicroBatches if dataset.is_quick and collate is None else BuiltInMicroBatches
        return kind(dataset, name, seed, collate, skips)
    if collate is None and holds_tensors(dataset):
        return TensorMicroBatches(TensorRows(dataset), name, seed, None, skips)
    return MapMicroBatches(dataset, name, seed, collate, skips)


def resident_micro_batches(dataset: Any, name: str, seed: int, device: torch.device) -> Dataset[MicroBatch]:
    if isinstance(dataset, BuiltInDataset):
        return ResidentMicroBatches(dataset, name, seed, None, False, ResidentSamples(dataset, device))
    return TensorMicroBatches(ResidentRows(dataset, device), name, seed, None, False)


class Gatherer:
    """Small shards are gathered several at a time."""

    def __init__(self, dataset: VectorizedMicroBatches | TensorMicroBatches) -> None:
        self._dataset, self._stopwatch = dataset, Stopwatch()
        # Known once a shard has been seen.
        self._together = 0

    def parts(self, plan: GlobalBatchSampler, note: Callable[[ThreadTime], None]) -> Iterator[MicroBatch]:
        """`note` gets the cost of one, now and then."""
        shards = iter(plan)
        while some := list(islice(shards, self._together or 1)):
            self._stopwatch.start()
            parts = (len(some) > 1 and self._at_once(some)) or [self._singly(some[0])]
            if cost := self._stopwatch.stop():
                note(ThreadTime(*(seconds / len(parts) for seconds in cost)))
            self._together = self._together or _how_many_like(parts[0], plan.cut)
            yield from parts
            yield from map(self._singly, some[len(parts) :])

    def _singly(self, shard: MicroBatchIndices) -> MicroBatch:
        try:
            return self._dataset[shard]
        except Exception as error:
            note_sample(error, shard)
            raise

    def _at_once(self, shards: list[MicroBatchIndices]) -> list[MicroBatch]:
        """Nothing if a sample can't be read, which must be raised or skipped in its turn."""
        with suppress(UnreadableSampleError):
            if whole := self._dataset.joined(shards):
                sizes = [len(shard.indices) for shard in shards]
                # Not views: a kernel may round by its input's alignment, and a task may keep a batch.
                batches = zip(*(torch.split_with_sizes_copy(one, sizes) for one in whole), strict=True)  # type: ignore[func-returns-value]
                kind: Any = type(whole)
                return [
                    MicroBatch(kind(batch), shard.share) for batch, shard in zip(batches, shards, strict=True)
                ]
        return []


def _how_many_like(part: MicroBatch, cut: BatchSplit) -> int:
    if not all(type(one) is Tensor and one.layout is torch.strided for one in part.batch):
        return 1
    if any(one.requires_grad or not one.is_contiguous() for one in part.batch):
        return 1
    # Of a full one: a resumed run may begin with an epoch's short last batch.
    size = max(1, sum(one[0].nbytes for one in part.batch) * cut.sizes(cut.batch_size)[0])
    return min(MOST_TOGETHER, MOST_BYTES_TOGETHER // size) if size <= MOST_BYTES_OF_ONE else 1
