"""Samplers whose order depends on (seed, epoch) alone, and which split themselves among ranks."""

from collections.abc import Hashable, Iterable, Iterator
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DistributedSampler

from framework.loader.epochs import has_group, rank_and_world_size
from framework.loader.rng import SeedsItself, derive_seed, permutation, random_bits

Index = TypeVar("Index")


class _SeededDistributedSampler(SeedsItself, DistributedSampler[Index]):
    """A DistributedSampler that looks up its rank on use, and so also works with no process group."""

    # DistributedSampler's own __init__ needs a process group, which may come later or never.
    def __init__(self, seed: int, rank: int | None, num_replicas: int | None) -> None:
        self.seed, self.epoch = seed, 0
        self._rank = None if rank is None else check_int("rank", rank, minimum=0)
        self._num_replicas = None if num_replicas is None else check_int("num_replicas", num_replicas)
        if rank is not None and num_replicas is not None:
            _ = self.rank  # raises if it is out of range

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._num_replicas or rank_and_world_size()[1]

    @property
    def rank(self) -> int:  # type: ignore[override]
        rank, count = self._rank, self.num_replicas
        if rank is None:
            if count > 1 and not has_group():
                raise ValueError(f"num_replicas={count} needs a rank: give one, or start torch.distributed.")
            rank = dist.get_rank() if count > 1 else 0
        if rank >= count:
            raise ValueError(f"rank must be below num_replicas, which is {count}, not {rank}.")
        return rank


class BalancedSampler(_SeededDistributedSampler[int]):
    """Gives each class an equal share of an epoch, and uses all of a class's samples before it repeats one.

    An epoch has `epoch_size` samples over all ranks; by default, as many as there are labels.
    """

    def __init__(
        self,
        labels: Iterable[Hashable],
        *,
        epoch_size: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        super().__init__(seed, rank, num_replicas)
        self._classes = _number_classes(labels)
        self.epoch_size = len(self._classes) if epoch_size is None else check_int("epoch_size", epoch_size)
        self.shuffle, self.drop_last = True, False

    def __len__(self) -> int:
        return -(-self.epoch_size // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        size, counts = self.epoch_size, np.bincount(self._classes)
        # Each class is a ring, and an epoch goes on where the last one stopped, so no sample is starved.
        mixed = permutation(derive_seed(self.seed, "balanced"), len(self._classes))
        rings = mixed[np.argsort(self._classes[mixed], kind="stable")]
        turn, classes = np.divmod(np.arange(size, dtype=np.int64) + self.epoch * size, len(counts))
        drawn = rings[(np.cumsum(counts) - counts)[classes] + turn % counts[classes]]
        # Each lap of a ring is shuffled on its own, and then fills that class's places in the epoch.
        laps = np.arange(size) // len(counts) // counts[classes]
        noise = random_bits(derive_seed(self.seed, self.epoch, "balanced", "laps"), 0, size)
        places = classes[permutation(derive_seed(self.seed, self.epoch, "balanced", "places"), size)]
        order = np.empty(size, np.int64)
        order[np.argsort(places, kind="stable")] = drawn[np.lexsort((noise, laps, classes))]
        return map(int, np.resize(order, len(self) * self.num_replicas)[self.rank :: self.num_replicas])


class BucketBatchSampler(_SeededDistributedSampler[list[int]]):
    """A `batch_sampler` that puts samples of similar length together. `batch_size` is per rank."""

    def __init__(
        self,
        lengths: Iterable[float],
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        super().__init__(seed, rank, num_replicas)
        listed = _to_list(lengths)
        if not all(isinstance(length, int | float) and length >= 0 for length in listed):
            raise ValueError("lengths must be one number, 0 or more, for each sample: [len(x) for x in ...].")
        self._lengths = np.array(listed)
        self.batch_size = check_int("batch_size", batch_size)
        self.shuffle, self.drop_last = shuffle, drop_last

    def __len__(self) -> int:
        steps, rest = divmod(len(self._lengths), self.batch_size * self.num_replicas)
        return steps + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        rank, ranks, steps = self.rank, self.num_replicas, len(self)
        if not steps:
            return iter(())
        per_step = self.batch_size * ranks
        order = self._by_length(per_step, steps * per_step)
        # Samples repeat only when there are fewer of them than batches.
        order = np.concatenate([order, np.resize(order[::-1], max(0, steps * ranks - len(order)))])
        edges = [*range(0, steps * per_step, per_step), len(order)]
        # A last step that would leave a rank empty borrows from the one before.
        edges[-2] = min(edges[-2], len(order) - ranks)
        step_order = self._shuffled("steps", steps)
        return (order[edges[step] + rank : edges[step + 1] : ranks].tolist() for step in step_order)

    def _by_length(self, per_step: int, limit: int) -> NDArray[np.int64]:
        # Cut before the sort, or drop_last would always drop the longest.
        order = self._shuffled("samples", len(self._lengths))[:limit]
        order = order[np.argsort(self._lengths[order], kind="stable")]
        if not self.shuffle:
            return order
        # Each sample drifts a little in the sorted order, so that batches vary even if no lengths are equal.
        reach = np.uint64(max(2 * per_step, len(order) // 100))
        drift = random_bits(derive_seed(self.seed, self.epoch, "bucket", "drift"), 0, len(order)) % reach
        return order[np.argsort(np.arange(len(order)) + drift.astype(np.int64), kind="stable")]

    def _shuffled(self, what: str, count: int) -> NDArray[np.int64]:
        seed = derive_seed(self.seed, self.epoch, "bucket", what)
        return permutation(seed, count) if self.shuffle else np.arange(count, dtype=np.int64)


def keep_whole(sampler: Any) -> None:
    """Stop one of these samplers from splitting itself among the ranks, unless it was told how to."""
    if isinstance(sampler, _SeededDistributedSampler) and sampler._rank is sampler._num_replicas is None:
        sampler._rank, sampler._num_replicas = 0, 1


def check_int(name: str, number: Any, minimum: int = 1) -> int:
    if not isinstance(number, Integral) or int(number) < minimum:
        raise ValueError(f"{name} must be a whole number, {minimum} or more, not {number!r}.")
    return int(number)


def _to_list(values: Iterable[Any]) -> list[Any]:
    """Convert to Python values: tensors hash by identity, so each would be a class of its own."""
    if hasattr(values, "tolist"):
        return list(values.tolist())
    arrays = Tensor, np.ndarray, np.generic
    return [value.tolist() if isinstance(value, arrays) else value for value in values]


def _number_classes(labels: Iterable[Hashable]) -> NDArray[np.int64]:
    # In order of appearance: labels need not be sortable, and the order of a set differs between ranks.
    numbers: dict[Hashable, int] = {}
    listed = _to_list(labels)
    try:
        classes = [numbers.setdefault(label, len(numbers)) for label in listed]
    except TypeError as error:
        hint = "Flatten a column, and take the argmax of one-hot rows."
        raise ValueError(f"labels must be one hashable value for each sample ({error}). {hint}") from None
    if not classes:
        raise ValueError("labels is empty.")
    for label, number in numbers.items():
        if isinstance(label, tuple) and any(isinstance(part, Tensor) for part in label):
            raise ValueError("labels holds tuples of tensors. Give the labels alone, not the samples.")
        if label != label:
            raise ValueError(f"The label of sample {classes.index(number)} is NaN. Give it a class.")
    return np.array(classes, np.int64)
