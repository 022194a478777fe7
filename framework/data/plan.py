"""Which samples make each global batch, and which rank takes which of them.

A global batch is cut into shards, one for each rank and accumulation step. Every sample keeps its position
in the epoch, which keys its randomness, so the cut changes nothing about the sample.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch.utils.data import Subset

from framework.config.references import call
from framework.data.listing import HeldArray, Indices
from framework.data.samples import Samples
from framework.host.errors import SettingError
from framework.loader.checksum import Checksum
from framework.loader.keys import SelfKeyed, key, permutation, seeded


class Share(NamedTuple):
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


class Shard(NamedTuple):
    epoch: int
    position: int
    indices: Indices
    share: Share
    # The position and index of the sample after its last, going round the global batch. MixUp needs it.
    following: tuple[int, int]

    def __str__(self) -> str:
        """As the loader names the samples of a batch that has failed."""
        return ", ".join([*map(str, self.indices[:8]), *["..."] * (len(self.indices) > 8)])


@dataclass(frozen=True)
class Cut:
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

    def own(self, total: int) -> list[tuple[slice, Share]]:
        """This rank's shards of a batch of `total` samples."""
        sizes = self.sizes(total)
        shards = zip(accumulate(sizes), sizes, strict=True)
        stand_in = slice(0, sizes[0]), 0
        every = [(slice(end - size, end), size) if size else stand_in for end, size in shards]
        mine = every[self.rank :: self.ranks]
        fewest = -(-len(sizes) // self.ranks) if self.in_lockstep else int(self.training)
        mine += [stand_in] * (fewest - len(mine))
        return [(part, Share(size, total, last=n == len(mine))) for n, (part, size) in enumerate(mine, 1)]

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
    if not isinstance(dataset, Samples):
        return str(index)
    return str(dataset.rows[index]) if type(dataset.inputs) is HeldArray else dataset.name(index)


class Plan(SelfKeyed):
    """The sampler of a split: this rank's shards, epoch by epoch."""

    def __init__(self, dataset: Any, cut: Cut, seed: int, make_sampler: Callable[..., Any] | None) -> None:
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

    def __iter__(self) -> Iterator[Shard]:
        order, epoch = self._order(), self.epoch
        totals = self.cut.totals(len(order), self.start)
        own = {total: self.cut.own(total) for total in set(totals)}
        for start, total in zip(range(self.start, len(order), self.cut.batch_size), totals, strict=False):
            for part, share in own[total]:
                first, after = start + part.start, start + part.stop % total
                yield Shard(epoch, first, order[first : start + part.stop], share, (after, order.item(after)))

    def checksum(self) -> int:
        """Of this epoch's order, for ranks to compare."""
        return xxhash.xxh3_64_intdigest(self._order().tobytes()) >> 2 if self._make_sampler else 0

    def names(self, position: int, count: int) -> list[str]:
        return [name_in_source(self._dataset, i) for i in self._order()[position : position + count].tolist()]

    def _order(self) -> Indices:
        if not self.cut.training:
            return np.arange(len(self._dataset))
        if self._make_sampler is None:
            return permutation(key(self._seed, self.epoch, "order"), len(self._dataset))
        # A sampler may have a generator of its own: it is read once an epoch, for those before a resume too.
        while self._latest is None or self._latest[0] != self.epoch:
            following = self._latest[0] + 1 if self._latest else 0
            epoch = self.epoch if isinstance(self._sampler, SelfKeyed) else min(following, self.epoch)
            with seeded(key(self._seed, epoch, "order")):
                self._latest = epoch, self._sample(self._make_sampler, epoch)
        return self._latest[1]

    def _sample(self, make_sampler: Callable[..., Any], epoch: int) -> Indices:
        sampler = self._sampler
        if sampler is None:
            sampler = call("data.sampler", make_sampler, {}, self._dataset)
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
