"""Draws global batches, splits them into micro-batches, and reads those from a dataset.

A global batch has one micro-batch for each rank and gradient accumulation step. A sample's randomness depends
only on its position in the epoch, so the number of micro-batches changes nothing about it.
"""

import operator
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset, Subset

from framework.data.dataset import BuiltInDataset, Collate, collate_samples
from framework.data.listing import SKIP_HINT, Bits, Indices, InMemoryArray, ReadErrors, UnreadableSampleError
from framework.data.reading import BulkReader
from framework.data.resident import ResidentRows, ResidentSamples, TensorRows, is_tensor_dataset
from framework.data.shards.store import DecodedShards, holding, in_shards
from framework.data.stream_reader import StreamPlace
from framework.data.transforms import FloatSteps, draw_mixing
from framework.host.errors import SettingError, StorageError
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
from framework.loader.samplers import keep_whole
from framework.loader.tree import Checksum

# With data.on_error=skip: how many samples are tried, to find one that can be read.
_MAX_TRIES = 200

# `JoinedReader` joins only small micro-batches. Larger ones take longer to copy out than the saved calls do.
_MAX_BYTES_TO_JOIN, _MAX_JOINED_BYTES, _MAX_JOINED = 2**16, 2**19, 64


class MicroBatchInfo(NamedTuple):
    """A micro-batch's place in its global batch."""

    samples: int  # 0 for the dummy micro-batch that an idle rank runs, to take part in the step
    total: int  # the samples in the global batch
    last: bool  # whether it is this rank's last micro-batch of the step
    position: int = 0  # of its first sample in the epoch
    # The name and error of each sample that could not be read. They count in `total`, but not in `samples`.
    skipped: tuple[tuple[str, str], ...] = ()
    # How often each sample is in the micro-batch.
    repeats: int = 1
    # For a stream: the checksum of this epoch's samples, up to the end of the global batch.
    checksum: Checksum | None = None
    # For a training stream, in a step's first micro-batch: its place after the global batch.
    place: StreamPlace | None = None
    # Under data.stream_shards, whose samples have no consecutive positions.
    names: tuple[str, ...] = ()
    # If its images are still uint8: what the GPU has to do to them.
    steps: FloatSteps | None = None

    @property
    def weight(self) -> float:
        """How much each row of the micro-batch counts."""
        return bool(self.samples) / self.repeats


class MicroBatch(NamedTuple):
    batch: Any
    info: MicroBatchInfo


class MicroBatchIndices(NamedTuple):
    """Which samples make up one micro-batch. The sampler yields these, and the dataset reads them."""

    epoch: int
    indices: Indices
    info: MicroBatchInfo
    # For MixUp: the position and index of the sample after its last, wrapping around the global batch.
    following: tuple[int, int]

    def __str__(self) -> str:
        """The indices, as the loader shows them when a batch fails."""
        return ", ".join([*map(str, self.indices[:8]), *["..."] * (len(self.indices) > 8)])


@dataclass(frozen=True)
class BatchSplit:
    """How a global batch is divided among ranks and gradient accumulation steps."""

    batch_size: int
    training: bool
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1
    # Under FSDP, every rank takes part in every forward pass.
    in_lockstep: bool = False
    # For SyncBatchNorm: the batch is cut into accumulation steps first, so that the samples which
    # share statistics don't depend on the number of ranks. Every rank takes part in each of them.
    accumulation_first: bool = False

    def sizes(self, total: int) -> list[int]:
        """The size of each micro-batch of `total` samples, over all ranks. An idle rank's may be 0."""
        if not self.accumulation_first:
            return _divide_evenly(total, self.batch_size, self.ranks * self.accumulation)
        largest = -(-self.batch_size // self.accumulation)
        steps = [_divide_evenly(size, largest, self.ranks) for size in self.batch_norm_group_sizes(total)]
        return [size for step in steps for size in step + [0] * (self.ranks - len(step))]

    def batch_norm_group_sizes(self, total: int) -> list[int]:
        """The sizes of the groups of samples that share BatchNorm statistics."""
        return (
            _divide_evenly(total, self.batch_size, self.accumulation)
            if self.accumulation_first
            else self.sizes(total)
        )

    def micro_batches(self, total: int) -> list[tuple[slice, MicroBatchInfo]]:
        """This rank's micro-batches of a global batch of `total` samples, each with its rows in that."""
        sizes = self.sizes(total)
        ends = zip(accumulate(sizes), sizes, strict=True)
        dummy = slice(0, sizes[0]), 0
        every = [(slice(end - size, end), size) if size else dummy for end, size in ends]
        mine = every[self.rank :: self.ranks]
        fewest = -(-len(sizes) // self.ranks) if self.in_lockstep else int(self.training)
        mine += [dummy] * (fewest - len(mine))
        return [(rows, MicroBatchInfo(size, total, n == len(mine))) for n, (rows, size) in enumerate(mine, 1)]

    def drops_last(self, samples: int, start: int = 0) -> bool:
        """Whether an epoch of `samples`, read from `start` on, would end on a training batch of one."""
        return self.training and samples > 1 and (samples - start) % self.batch_size == 1

    def batch_sizes(self, samples: int, start: int = 0) -> list[int]:
        """The size of each global batch of an epoch, from its sample `start` on."""
        full, rest = divmod(max(0, samples - start - self.drops_last(samples, start)), self.batch_size)
        return [self.batch_size] * full + [rest] * (rest > 0)


def _divide_evenly(total: int, full: int, slots: int) -> list[int]:
    """Divide `total` into at most `slots` parts, none larger than those of a `full` batch."""
    largest = -(-full // slots)
    # A short batch leaves slots idle rather than give one a lone sample, which BatchNorm can't take.
    parts = max(-(-total // largest), min(slots, total // 2))
    return [total // parts + (index < total % parts) for index in range(parts)]


class GlobalBatchSampler(SeedsItself):
    """Orders a split's samples for each epoch, and yields this rank's `MicroBatchIndices`."""

    # The setting that names the user's sampler.
    key = "data.sampler"

    def __init__(
        self, dataset: Any, batch_split: BatchSplit, seed: int, make_sampler: Callable[..., Any] | None
    ) -> None:
        self.batch_split = batch_split
        self.epoch = 0
        # After a resume: how many samples of the epoch to skip.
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

    def batch_sizes(self, start: int = 0) -> list[int]:
        """The size of each global batch of this epoch, from its sample `start` on."""
        return self.batch_split.batch_sizes(self.samples, start)

    def split_for(self, total: int) -> BatchSplit:
        """How a global batch of `total` samples is divided."""
        return self.batch_split

    def __len__(self) -> int:
        return sum(len(self.split_for(total).micro_batches(total)) for total in self.batch_sizes(self.start))

    def __iter__(self) -> Iterator[MicroBatchIndices]:
        if not (found := in_shards(self._dataset)):
            yield from self._requests()
            return
        store, rows = found
        announce = store.announcer((rows[request.indices] for request in self._requests()), rows)
        for number, request in enumerate(self._requests()):
            announce(number)
            yield request

    def _requests(self) -> Iterator[MicroBatchIndices]:
        order, epoch, totals = self._order(), self.epoch, self.batch_sizes(self.start)
        own = {total: self.split_for(total).micro_batches(total) for total in set(totals)}
        for start, total in zip(accumulate(totals, initial=self.start), totals, strict=False):
            for rows, template in own[total]:
                info = MicroBatchInfo(template.samples, total, template.last, start + rows.start)
                indices, after = order[info.position : start + rows.stop], start + rows.stop % total
                yield MicroBatchIndices(epoch, indices, info, (after, order.item(after)))

    def checksum(self) -> int:
        """A checksum of this epoch's order under a user's sampler, for the ranks to compare."""
        return xxhash.xxh3_64_intdigest(self._order().tobytes()) >> 2 if self._make_sampler else 0

    def names(self, position: int, samples: int) -> list[str]:
        """The names of so many samples of this epoch, from `position` on."""
        return [name_in_source(self._dataset, i) for i in self._order()[position:][:samples].tolist()]

    def _order(self) -> Indices:
        if self._make_sampler is None or not self.batch_split.training:
            if self._latest is None or self._latest[0] != self.epoch:
                self._latest = self.epoch, self._own_order()
            return self._latest[1]
        # A sampler may have its own generator, so it is read once for every epoch, also before a resume.
        while self._latest is None or self._latest[0] != self.epoch:
            following = self._latest[0] + 1 if self._latest else 0
            epoch = self.epoch if isinstance(self._sampler, SeedsItself) else min(following, self.epoch)
            with seeded(derive_seed(self._seed, epoch, "order")):
                self._latest = epoch, self._draw_order(self._make_sampler, epoch)
        return self._latest[1]

    def _own_order(self) -> Indices:
        seed = derive_seed(self._seed, self.epoch, "order") if self.batch_split.training else None
        if found := in_shards(self._dataset):
            store, rows = found
            return store.blocks.order(store.parts_of(rows), self.batch_split.batch_size, seed)
        return np.arange(len(self._dataset)) if seed is None else permutation(seed, len(self._dataset))

    def _open(self, make_sampler: Callable[..., Any], hint: str) -> Any:
        sampler = self._sampler
        if sampler is None:
            sampler = make_sampler(self._dataset)
            if not hasattr(sampler, "__iter__"):
                raise SettingError(self.key, f"returned a {type(sampler).__name__}. {hint}")
            # A generator is used up, and a list or tensor is one epoch's order: ask for those each epoch.
            if not isinstance(sampler, Iterator) and not hasattr(sampler, "__getitem__"):
                self._sampler = sampler
        return sampler

    def _draw_order(self, make_sampler: Callable[..., Any], epoch: int) -> Indices:
        hint = f"It must give single indices, from 0 to {len(self._dataset) - 1}."
        sampler = self._open(make_sampler, hint)
        _start_epoch(sampler, epoch)
        return self._as_indices(list(sampler), hint)

    def _as_indices(self, drawn: list[Any], hint: str) -> Indices:
        try:
            order = np.array([operator.index(index) for index in drawn], np.int64)
        except TypeError:
            raise SettingError(self.key, f"gave a {type(drawn[0]).__name__}. {hint}") from None
        wrong = order[(order < 0) | (order >= len(self._dataset))]
        if len(wrong) or not len(order):
            raise SettingError(self.key, f"gave {wrong[0] if len(wrong) else 'nothing'}. {hint}")
        return order


class GivenBatchSampler(GlobalBatchSampler):
    """For `data.batch_sampler`, which also decides where each global batch ends."""

    key = "data.batch_sampler"
    # Keep every nth sample of each batch, to profile the work of one process of n.
    one_in = 1
    _ends: Indices

    def batch_sizes(self, start: int = 0) -> list[int]:
        self._order()
        return list(np.diff(self._ends[self._ends > start], prepend=start).tolist())

    def split_for(self, total: int) -> BatchSplit:
        # A small batch may hold the longest samples, so it is divided as finely as any.
        return replace(self.batch_split, batch_size=total)

    def checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(self._order().tobytes() + self._ends.tobytes()) >> 2

    def _draw_order(self, make_sampler: Callable[..., Any], epoch: int) -> Indices:
        hint = f"It must give a list of indices for each batch, from 0 to {len(self._dataset) - 1}."
        sampler = self._open(make_sampler, hint)
        # torch's BatchSampler does not pass the epoch on to the sampler inside it.
        _start_epoch(getattr(sampler, "sampler", None), epoch)
        _start_epoch(sampler, epoch)
        batches = []
        for batch in sampler:
            if not hasattr(batch, "__iter__") or getattr(batch, "ndim", 1) == 0:
                raise SettingError(self.key, f"gave a {type(batch).__name__} as a batch. {hint}")
            # An empty batch is no step: a sampler that fills a budget often begins or ends with one.
            if indices := list(batch)[:: self.one_in]:
                batches.append(indices)
        self._ends = np.cumsum(list(map(len, batches)))
        return self._as_indices(list(chain.from_iterable(batches)), hint)


def _start_epoch(sampler: Any, epoch: int) -> None:
    keep_whole(sampler)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)


class BatchReader(Protocol):
    """Data that can be read a whole batch at a time, as `BuiltInDataset.fetch` describes."""

    def fetch(self, indices: Indices, bits: Bits | None, errors: ReadErrors | None) -> Sequence[Tensor]: ...


@dataclass(eq=False)
class MicroBatchDataset:
    """Wraps a split's dataset for the loader, so that each item is a whole `MicroBatch`."""

    dataset: Any
    name: str  # of the split
    seed: int
    collate: Collate | None
    skips: bool  # data.on_error=skip

    def _seed_for(self, epoch: int, *more: int | str) -> int:
        # Evaluation is the same in every epoch.
        return derive_seed(self.seed, self.name, epoch if self.name == "train" else 0, *more)

    def _collate(self, samples: list[Any], epoch: int, position: int, names: Callable[[], list[str]]) -> Any:
        reseed(self._seed_for(epoch, "collate", position))
        with span("collation"):
            return collate_samples(samples, self.collate, names)


@dataclass(eq=False)
class MapMicroBatches(MicroBatchDataset, Dataset[MicroBatch]):
    """Micro-batches of a map-style dataset, indexed by `MicroBatchIndices`.

    With a `reader`, each is read in one call. Without one, it is read sample by sample and collated.
    """

    reader: BatchReader | None = None
    # Whether a built-in dataset's images are left as uint8, a quarter of the bytes to copy.
    leaves_uint8: bool = False

    def __post_init__(self) -> None:
        self._augmentation = self.dataset.augmentation if isinstance(self.dataset, BuiltInDataset) else None
        self._bulk_reader = BulkReader()

    def __getitem__(self, request: Any) -> MicroBatch:
        if self.leaves_uint8:
            # With a sample that can't be read, it goes the other way, which names or drops that.
            with suppress(UnreadableSampleError), holding(self.dataset, request.indices):
                return self._read_uint8(request)
        errors: ReadErrors = {}
        data, info = self._read(request, errors if self.skips else None), request.info
        if errors:
            data, info = self._drop_unreadable(data, request, errors)
        if self.reader is not None:
            if self.collate is None:
                return MicroBatch(data, info)
            # The user's collate function takes a list of samples.
            inputs, labels = data
            data = list(zip(inputs, labels.tolist() if labels.ndim == 1 else labels, strict=True))

        def names() -> list[str]:
            return [name_in_source(self.dataset, index) for index in request.indices.tolist()]

        return MicroBatch(self._collate(data, request.epoch, request.info.position, names), info)

    def _read(self, request: MicroBatchIndices, errors: ReadErrors | None) -> Any:
        """With `errors`, a sample that can't be read is noted there, and a placeholder keeps its place."""
        with holding(self.dataset, request.indices):
            if self.reader is None:
                return self._read_samples(request, errors)
            try:
                return self._read_batch(self.reader, request, errors)
            except UnreadableSampleError as error:
                raise UnreadableSampleError(f"{error}\n{SKIP_HINT}") from None

    def _read_samples(self, request: MicroBatchIndices, errors: ReadErrors | None) -> list[Any]:
        seeds = random_bits(self._seed_for(request.epoch), request.info.position, len(request.indices))
        indices = request.indices.tolist()
        samples = read_samples(self.dataset, indices, seeds.tolist(), self._bulk_reader, errors)
        if errors:
            errors |= {at: f"{self._sample_name(indices[at])}: {error}" for at, error in errors.items()}
        return samples

    def _read_batch(self, reader: BatchReader, request: MicroBatchIndices, errors: ReadErrors | None) -> Any:
        indices, bits = self._indices_and_bits(request)
        batch, augmentation = reader.fetch(indices, bits, errors), self._augmentation
        if not (augmentation and augmentation.mixes and bits is not None):
            return batch
        settings = augmentation.settings
        with span("transform", " and ".join(name for name in ("mixup", "cutmix") if getattr(settings, name))):
            mixing, labels = draw_mixing(
                augmentation, batch[1], bits, len(self.dataset.classes), errors or ()
            )
            inputs = mixing.apply(batch[0])
        if errors:
            # The extra sample is reported by its own micro-batch.
            errors.pop(len(request.indices), None)
        return inputs, labels

    def _read_uint8(self, request: MicroBatchIndices) -> MicroBatch:
        indices, bits = self._indices_and_bits(request)
        (pixels, labels), steps = self.dataset.fetch_raw(indices, bits, None)
        if self._augmentation and self._augmentation.mixes and bits is not None:
            mixing, labels = draw_mixing(self._augmentation, labels, bits, len(self.dataset.classes))
            steps = replace(steps, mixing=mixing)
        return MicroBatch((pixels, labels), request.info._replace(steps=steps))

    def _indices_and_bits(self, request: MicroBatchIndices) -> tuple[Indices, Bits | None]:
        indices = request.indices
        if self._augmentation is None:
            return indices, None
        positions = np.arange(request.info.position, request.info.position + len(indices))
        if self._augmentation.mixes:
            # Each sample is mixed with the next in the global batch, so one more is read.
            position, index = request.following
            positions, indices = np.append(positions, position), np.append(indices, index)
        return indices, self._bits(request.epoch, positions, indices)

    def _bits(self, epoch: int, positions: Indices, indices: Indices) -> Bits | None:
        """Each sample's random bits, or None if nothing is augmented."""
        if not (self._augmentation and self._augmentation.settings.in_use):
            return None
        bits, one = bits_at(self._seed_for(epoch), positions), np.uint64(1)
        if self._augmentation.settings.flip != "alternate":
            return bits
        # Keller Jordan, arXiv:2404.00498. An image's first flip depends on its row, not on the shuffle.
        first = bits_at(derive_seed(self.seed, "flip"), self.dataset.rows[indices])
        alternating: Bits = (bits & ~one) | ((first ^ np.uint64(epoch)) & one)
        return alternating

    def _drop_unreadable(
        self, data: Any, request: MicroBatchIndices, errors: ReadErrors
    ) -> tuple[Any, MicroBatchInfo]:
        kept = [place for place in range(len(request.indices)) if place not in errors]
        skipped = tuple((self._sample_name(int(request.indices[at])), error) for at, error in errors.items())
        info = request.info._replace(samples=min(request.info.samples, len(kept)), skipped=skipped)
        if not kept:
            # The other ranks would wait for this one, so it runs a sample of weight zero.
            data, kept = self._read_any_sample(request, skipped[0][1]), [0]
        # BatchNorm can't train on one sample, and the same sample twice has the same mean loss.
        if len(kept) == 1 and self.name == "train":
            kept, info = kept * 2, info._replace(repeats=2)
        if self.reader is None:
            return [data[place] for place in kept], info
        return tuple(tensor[kept] for tensor in data), info

    def _read_any_sample(self, request: MicroBatchIndices, first_error: str) -> Any:
        for index in range(0, len(self.dataset), -(-len(self.dataset) // _MAX_TRIES)):
            errors: ReadErrors = {}
            data = self._read(request._replace(indices=np.array([index])), errors)
            if not errors:
                return data
        problem = f"gives no {self.name} sample that can be read"
        raise SettingError("data.source", f"{problem}. The first: {first_error}")

    def _sample_name(self, index: int) -> str:
        name = name_in_source(self.dataset, index)
        return f"{self.name} sample {name}" if name.isdecimal() else name


class _UserMicroBatches(MapMicroBatches, ServesMicroBatches):
    """Tells the loader that `dataset` is a user's, so that it checks what reading does to it."""


class VectorizedMicroBatches(MapMicroBatches, SeedsItself):
    """Tells the loader that a batch takes only a few tensor operations, and needs no workers or seeding."""

    def read_joined(self, requests: list[MicroBatchIndices]) -> Sequence[Tensor] | None:
        """Read several micro-batches of an epoch as one. None if each has to be read alone."""
        assert self.reader is not None
        if self.leaves_uint8 or (self._augmentation and self._augmentation.mixes):
            return None
        indices = np.concatenate([request.indices for request in requests])
        if self._augmentation is None:
            return self.reader.fetch(indices, None, None)
        sizes = np.array([len(request.indices) for request in requests])
        gaps = np.array([request.info.position for request in requests]) - (sizes.cumsum() - sizes)
        positions = np.arange(len(indices)) + gaps.repeat(sizes)
        return self.reader.fetch(indices, self._bits(requests[0].epoch, positions, indices), None)


def micro_batch_dataset(
    dataset: Any, name: str, seed: int, collate: Collate | None, skips: bool = False, for_gpu: bool = False
) -> Dataset[MicroBatch]:
    """Wrap a map-style dataset for the loader, reading whole batches where the dataset allows it."""
    if isinstance(dataset, BuiltInDataset):
        kind = VectorizedMicroBatches if dataset.is_vectorized and collate is None else MapMicroBatches
        leaves_uint8 = for_gpu and collate is None and dataset.preprocessing.kind == "image"
        return kind(dataset, name, seed, collate, skips, dataset, leaves_uint8)
    if collate is None and is_tensor_dataset(dataset):
        rows = TensorRows(dataset)
        return VectorizedMicroBatches(rows, name, seed, None, skips, reader=rows)
    return _UserMicroBatches(dataset, name, seed, collate, skips)


def resident_micro_batches(dataset: Any, name: str, seed: int, device: torch.device) -> Dataset[MicroBatch]:
    """Like `micro_batch_dataset`, from a copy on `device`. All is read now, so nothing is skipped later."""
    if isinstance(dataset, BuiltInDataset):
        return VectorizedMicroBatches(dataset, name, seed, None, False, ResidentSamples(dataset, device))
    rows = ResidentRows(dataset, device)
    return VectorizedMicroBatches(rows, name, seed, None, False, rows)


def already_collated(micro_batch: MicroBatch) -> MicroBatch:
    """The loader's `collate_fn`, since a `MicroBatch` is collated already."""
    return micro_batch


def read_samples(
    dataset: Any, indices: list[int], seeds: list[int], bulk_reader: BulkReader, errors: ReadErrors | None
) -> list[Any]:
    """Index a user's dataset, with a seed for each sample. With `errors`, one that raises is None."""
    if samples := bulk_reader.read(dataset, indices, seeds):
        return samples
    samples = []
    for index, seed in zip(indices, seeds, strict=True):
        reseed(seed)
        try:
            samples.append(dataset[index])
        except Exception as error:
            # Running out of memory is not this sample's fault, nor is an outage, or a worker's breakpoint().
            if errors is None or isinstance(error, MemoryError | StorageError | BdbQuit):
                note_sample(error, name_in_source(dataset, index))
                raise
            errors[len(samples)] = f"{type(error).__name__}: {error}"
            samples.append(None)
    return samples


def name_in_source(dataset: Any, index: int) -> str:
    """A sample's file name, or its index in the user's dataset before val was taken out of it."""
    while isinstance(dataset, Subset):
        index, dataset = int(dataset.indices[index]), dataset.dataset
    if isinstance(dataset, DecodedShards):
        return dataset.inputs.name(int(dataset.rows[index]))
    if not isinstance(dataset, BuiltInDataset):
        return str(index)
    return str(dataset.rows[index]) if type(dataset.inputs) is InMemoryArray else dataset.name(index)


class JoinedReader:
    """Replaces the loader for vectorized data, and reads small micro-batches several at a time."""

    def __init__(self, dataset: VectorizedMicroBatches) -> None:
        self._dataset, self._stopwatch = dataset, Stopwatch()
        # How many are read together: 0 until the size of one is known.
        self._joined = 0

    def read_epoch(
        self, sampler: GlobalBatchSampler, note: Callable[[ThreadTime], None]
    ) -> Iterator[MicroBatch]:
        """Yield an epoch's micro-batches. Now and then, `note` is called with the time that one took."""
        waiting = iter(sampler)
        while requests := list(islice(waiting, self._joined or 1)):
            self._stopwatch.start()
            ready = (len(requests) > 1 and self._read_together(requests)) or [self._read_one(requests[0])]
            if cost := self._stopwatch.stop():
                note(ThreadTime(*(seconds / len(ready) for seconds in cost)))
            if not self._joined:
                self._joined = _how_many_to_join(
                    ready[0].batch, sampler.split_for(max(sampler.batch_sizes(sampler.start)))
                )
            yield from ready
            yield from map(self._read_one, requests[len(ready) :])

    def _read_one(self, request: MicroBatchIndices) -> MicroBatch:
        try:
            return self._dataset[request]
        except Exception as error:
            note_sample(error, request)
            raise

    def _read_together(self, requests: list[MicroBatchIndices]) -> list[MicroBatch]:
        """Empty if a sample can't be read: that must be raised or skipped when its own micro-batch is due."""
        with suppress(UnreadableSampleError):
            if joined := self._dataset.read_joined(requests):
                sizes = [len(request.indices) for request in requests]
                # Not views: a kernel may round by its input's alignment, and a task may keep a batch.
                batches = zip(*(torch.split_with_sizes_copy(one, sizes) for one in joined), strict=True)  # type: ignore[func-returns-value]
                kind: Any = type(joined)
                return [
                    MicroBatch(kind(batch), one.info) for batch, one in zip(batches, requests, strict=True)
                ]
        return []


def _how_many_to_join(batch: Any, split: BatchSplit) -> int:
    if not all(type(one) is Tensor and one.layout is torch.strided for one in batch):
        return 1
    if any(one.requires_grad or not one.is_contiguous() for one in batch):
        return 1
    # The size of a full micro-batch: a resumed run may begin with an epoch's short last one.
    size = max(1, sum(one[0].nbytes for one in batch) * split.sizes(split.batch_size)[0])
    return min(_MAX_JOINED, _MAX_JOINED_BYTES // size) if size <= _MAX_BYTES_TO_JOIN else 1
