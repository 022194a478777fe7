"""Datasets that serve a whole shard at once, with each sample's randomness keyed by its position."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from framework.data.images import Images, Indices
from framework.data.plan import Cut, Shard, Share
from framework.host.errors import SettingError
from framework.loader.followers import tell
from framework.loader.generators import reseed, reseed_stream
from framework.loader.keys import SelfKeyed, key, random_bits
from framework.loader.orders import End, note_sample

Collate = Callable[[list[Any]], Any]


class Part(NamedTuple):
    batch: Any
    share: Share


def unchanged(part: Part) -> Part:
    return part


def collated(samples: list[Any], collate: Collate | None) -> Any:
    if collate:
        return collate(samples)
    try:
        return default_collate(samples)
    except TypeError as error:
        problem = f"hold a {str(error).rpartition('found ')[2]}. Give tensors and numbers"
    except (RuntimeError, KeyError) as error:
        # Such as no room in shared memory, which is no fault of the data.
        if isinstance(error, RuntimeError) and not re.search("equal size|resiz", str(error)):
            raise
        problem = f"differ in size or keys ({error}). Make them alike"
    raise SettingError("data.source", f"gives samples that {problem}, or name a function in data.collate.")


@dataclass(eq=False)
class _Split:
    dataset: Any
    name: str
    seed: int
    collate: Collate | None

    def _key(self, epoch: int, *more: int | str) -> int:
        # Evaluation is the same in every epoch.
        return key(self.seed, self.name, epoch if self.name == "train" else 0, *more)

    def _collated(self, samples: list[Any], epoch: int, position: int) -> Any:
        reseed(self._key(epoch, "collate", position))
        return collated(samples, self.collate)


class WholeShards(_Split, SelfKeyed, Dataset[Part]):
    """For built-in images and TensorDataset, which give a batch in one operation."""

    def __getitem__(self, shard: Any) -> Part:
        if isinstance(self.dataset, Images):
            bits = random_bits(self._key(shard.epoch), shard.position, len(shard.indices))
            return Part(self.dataset.fetch(shard.indices, bits), shard.share)
        return Part(self.dataset[torch.from_numpy(shard.indices)], shard.share)


class SampledShards(_Split, Dataset[Part]):
    """For a user's dataset or collation: the generators are seeded for each sample."""

    def __getitem__(self, shard: Any) -> Part:
        return Part(self._collated(self._samples(shard), shard.epoch, shard.position), shard.share)

    def _samples(self, shard: Shard) -> list[Any]:
        bits = random_bits(self._key(shard.epoch), shard.position, len(shard.indices))
        if isinstance(self.dataset, Images):
            inputs, labels = self.dataset.fetch(shard.indices, bits)
            return list(zip(inputs, labels.tolist(), strict=True))
        samples = []
        for index, randomness in zip(shard.indices.tolist(), bits.tolist(), strict=True):
            reseed(randomness)
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                note_sample(error, index)
                raise
        return samples


@dataclass(eq=False)
class StreamedShards(_Split, IterableDataset[Part]):
    """For an IterableDataset. Every rank reads the whole stream, and keeps its own shards."""

    cut: Cut
    epoch: int = 0
    # The samples of the epoch to pass over, after a resume.
    start: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Part]:
        samples = islice(self._samples(), self.start, None)
        for start in count(self.start, self.cut.batch_size):
            batch = list(islice(samples, self.cut.batch_size))
            if not batch or self.cut.drops_last(start + len(batch), start):
                return
            for part, share in self.cut.own(len(batch)):
                yield Part(self._collated(batch[part], self.epoch, start + part.start), share)

    def _samples(self) -> Iterator[Any]:
        reseed(self._key(self.epoch, "start"))
        reseed_stream(self._key(self.epoch, "start"))
        if self.cut.training:
            tell(self.dataset, self.epoch)
        stream = iter(self.dataset)
        for position in count():
            reseed(self._key(self.epoch, position))
            try:
                sample = next(stream, End)
            except Exception as error:
                note_sample(error, f"{position} of the stream")
                raise
            if sample is End:
                return
            yield sample


def shards_of(dataset: Any, name: str, seed: int, collate: Collate | None, cut: Cut) -> Dataset[Part]:
    if isinstance(dataset, IterableDataset):
        return StreamedShards(dataset, name, seed, collate, cut)
    if collate is None and (isinstance(dataset, Images) or _holds_tensors(dataset)):
        whole = dataset if isinstance(dataset, Images) else _TensorRows(dataset)
        return WholeShards(whole, name, seed, None)
    return SampledShards(dataset, name, seed, collate)


def _holds_tensors(dataset: Any) -> bool:
    # Exact types: a subclass may do something of its own to each sample.
    return _holds_tensors(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


class _TensorRows:
    """A TensorDataset under any number of Subsets, as random_split makes them."""

    def __init__(self, dataset: Any) -> None:
        rows: Indices = np.arange(len(dataset))
        while type(dataset) is Subset:
            rows, dataset = np.asarray(dataset.indices, np.int64)[rows], dataset.dataset
        self._rows = torch.from_numpy(rows)
        self._dataset = dataset

    def __getitem__(self, indices: torch.Tensor) -> Any:
        # A list, as default_collate gives.
        return list(self._dataset[self._rows[indices]])
