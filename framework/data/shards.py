"""Datasets that serve a whole shard at once, with each sample's randomness keyed by its position."""

import re
from bdb import BdbQuit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from framework.data.listing import HOW_TO_SKIP, Faults, Indices, UnreadableSampleError
from framework.data.mixing import mixed
from framework.data.plan import Shard, Share, name_in_source
from framework.data.resident import ResidentRows, ResidentSamples, TensorRows, holds_tensors
from framework.data.samples import Bits, Samples
from framework.host.errors import SettingError
from framework.loader.collation import odd_samples
from framework.loader.generators import reseed
from framework.loader.keys import SelfKeyed, ServesShards, bits_at, key, random_bits
from framework.loader.orders import note_sample

Collate = Callable[[list[Any]], Any]
MOST_TRIED = 200


class Part(NamedTuple):
    batch: Any
    share: Share


def unchanged(part: Part) -> Part:
    return part


def collated(samples: list[Any], collate: Collate | None, names: Callable[[], list[str]] = list) -> Any:
    if collate:
        try:
            return collate(samples)
        except Exception as error:
            if odd := odd_samples(samples, names(), collate):
                error.add_note(odd.strip())
            raise
    try:
        return default_collate(samples)
    except TypeError as error:
        problem = f"hold a {str(error).rpartition('found ')[2]}. Give tensors and numbers"
    except (RuntimeError, KeyError) as error:
        # Such as no room in shared memory, which is no fault of the data.
        if isinstance(error, RuntimeError) and not re.search("equal size|resiz", str(error)):
            raise
        problem = f"differ in size or keys ({error}). Make them alike"
    odd = odd_samples(samples, names(), default_collate)
    if odd.endswith("None."):
        hint = "Return a sample. To leave one out, raise an error, and set data.on_error=skip."
        raise SettingError("data.source", f"gives samples that can't be collated.{odd} {hint}")
    raise SettingError(
        "data.source", f"gives samples that {problem}, or name a function in data.collate.{odd}"
    )


@dataclass(eq=False)
class SplitShards:
    dataset: Any
    name: str
    seed: int
    collate: Collate | None
    skips: bool

    def _key(self, epoch: int, *more: int | str) -> int:
        # Evaluation is the same in every epoch.
        return key(self.seed, self.name, epoch if self.name == "train" else 0, *more)

    def _collated(self, samples: list[Any], epoch: int, position: int, names: Callable[[], list[str]]) -> Any:
        reseed(self._key(epoch, "collate", position))
        return collated(samples, self.collate, names)


class _IndexedShards(SplitShards, Dataset[Part]):
    def __getitem__(self, shard: Any) -> Part:
        faults: Faults = {}
        batch = self._read(shard, faults if self.skips else None)
        if not faults:
            return Part(self._batched(batch, shard), shard.share)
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
        return Part(self._batched(self._only(batch, kept), shard), share)

    def _any_readable(self, shard: Shard, fault: str) -> Any:
        for index in range(0, len(self.dataset), -(-len(self.dataset) // MOST_TRIED)):
            faults: Faults = {}
            batch = self._read(shard._replace(indices=np.array([index])), faults)
            if not faults:
                return batch
        raise SettingError("data.source", f"gives no {self.name} sample that can be read. The first: {fault}")

    def _name(self, index: int) -> str:
        name = name_in_source(self.dataset, index)
        return f"{self.name} sample {name}" if name.isdecimal() else name

    def _read(self, shard: Shard, faults: Faults | None) -> Any:
        """With `faults`, a sample that can't be read is noted there, and keeps its place."""
        raise NotImplementedError

    def _only(self, read: Any, places: list[int]) -> Any:
        return [read[place] for place in places]

    def _batched(self, read: Any, shard: Shard) -> Any:
        def names() -> list[str]:
            return [name_in_source(self.dataset, index) for index in shard.indices.tolist()]

        return self._collated(read, shard.epoch, shard.position, names)


class SampledShards(_IndexedShards, ServesShards):
    """For a user's dataset: the generators are seeded for each sample."""

    def _read(self, shard: Shard, faults: Faults | None) -> list[Any]:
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


class BuiltInShards(_IndexedShards):
    """For a built-in source, which takes its randomness as an argument."""

    def __getitem__(self, shard: Any) -> Part:
        try:
            return super().__getitem__(shard)
        except UnreadableSampleError as error:
            raise UnreadableSampleError(f"{error}\n{HOW_TO_SKIP}") from None

    def _read(self, shard: Shard, faults: Faults | None) -> tuple[Tensor, Tensor]:
        samples: Samples = self.dataset
        positions = np.arange(shard.position, shard.position + len(shard.indices))
        if not (samples.augmentation and samples.augmentation.mixes):
            return self._fetch(shard.indices, self._bits(shard.epoch, positions, shard.indices), faults)
        position, index = shard.following
        indices = np.append(shard.indices, index)
        bits = self._bits(shard.epoch, np.append(positions, position), indices)
        assert bits is not None
        inputs, labels = samples.fetch(indices, bits, faults)
        batch = mixed(inputs, labels, bits, samples.augmentation.settings, len(samples.classes), faults or ())
        if faults:
            # Its own shard reports that one.
            faults.pop(len(shard.indices), None)
        return batch

    def _fetch(self, indices: Indices, bits: Bits | None, faults: Faults | None) -> tuple[Tensor, Tensor]:
        samples: Samples = self.dataset
        return samples.fetch(indices, bits, faults)

    def _bits(self, epoch: int, positions: Indices, indices: Indices) -> Bits | None:
        """Each sample's randomness, if any is needed."""
        samples: Samples = self.dataset
        if not (samples.augmentation and samples.augmentation.settings.in_use):
            return None
        bits, one = bits_at(self._key(epoch), positions), np.uint64(1)
        if samples.augmentation.settings.flip != "alternate":
            return bits
        # Keller Jordan, arXiv:2404.00498. An image's first flip goes by its row, which no order changes.
        first = bits_at(key(self.seed, "flip"), samples.rows[indices])
        alternating: Bits = (bits & ~one) | ((first ^ np.uint64(epoch)) & one)
        return alternating

    def _only(self, read: Any, places: list[int]) -> Any:
        return tuple(part[places] for part in read)

    def _batched(self, read: Any, shard: Shard) -> Any:
        if self.collate is None:
            return read
        inputs, labels = read
        pairs = zip(inputs, labels.tolist() if labels.ndim == 1 else labels, strict=True)
        return super()._batched(list(pairs), shard)


class QuickShards(BuiltInShards, SelfKeyed):
    """For one that gives a batch in a few operations, and so needs no workers."""

    def joined(self, shards: list[Shard]) -> tuple[Tensor, Tensor] | None:
        """The rows of several shards of an epoch, unless they depend on where one ends."""
        if self.dataset.augmentation and self.dataset.augmentation.mixes:
            return None
        indices = np.concatenate([shard.indices for shard in shards])
        sizes = np.array([len(shard.indices) for shard in shards])
        gaps = np.array([shard.position for shard in shards]) - (sizes.cumsum() - sizes)
        positions = np.arange(len(indices)) + gaps.repeat(sizes)
        return self._fetch(indices, self._bits(shards[0].epoch, positions, indices), None)


@dataclass(eq=False)
class ResidentShards(QuickShards):
    """For one that is kept on the device. All of it has been read, so there is nothing to skip."""

    resident: ResidentSamples

    def _fetch(self, indices: Indices, bits: Bits | None, faults: Faults | None) -> tuple[Tensor, Tensor]:
        return self.resident.fetch(indices, bits)


class TensorShards(SplitShards, SelfKeyed, Dataset[Part]):
    def __getitem__(self, shard: Any) -> Part:
        return Part(self.dataset[shard.indices], shard.share)

    def joined(self, shards: list[Shard]) -> Any:
        return self.dataset[np.concatenate([shard.indices for shard in shards])]


def shards_of(
    dataset: Any, name: str, seed: int, collate: Collate | None, skips: bool = False
) -> Dataset[Part]:
    if isinstance(dataset, Samples):
        kind = QuickShards if dataset.is_quick and collate is None else BuiltInShards
        return kind(dataset, name, seed, collate, skips)
    if collate is None and holds_tensors(dataset):
        return TensorShards(TensorRows(dataset), name, seed, None, skips)
    return SampledShards(dataset, name, seed, collate, skips)


def resident_shards(dataset: Any, name: str, seed: int, device: torch.device) -> Dataset[Part]:
    if isinstance(dataset, Samples):
        return ResidentShards(dataset, name, seed, None, False, ResidentSamples(dataset, device))
    return TensorShards(ResidentRows(dataset, device), name, seed, None, False)
