"""Randomness as a pure function of a key, such as (seed, epoch, position).

Nothing here depends on a library's generator, so order and augmentation are the same on every
system and with every version of numpy and torch. Changing any of it changes every user's results.
"""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class SelfKeyed:
    """Marks a dataset or sampler of ours that keys its own randomness, and so needs no seeding."""


class ServesShards:
    """Marks a dataset of ours that serves micro-batches from a user's `dataset`."""

    dataset: Any
    collate: Any
    # Of a stream, after a whole pass: whether reading has changed it, as by counting its passes.
    has_changed = False


def key(*parts: int | str) -> int:
    """64 bits that depend on every part."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def random_bits(stream: int, start: int, count: int) -> NDArray[np.uint64]:
    """64 bits for each of `count` positions from `start` on: SplitMix64 (Steele, Lea and Flood, 2014)."""
    return bits_at(stream, np.arange(start, start + count, dtype=np.uint64))


def bits_at(stream: int, positions: NDArray[Any]) -> NDArray[np.uint64]:
    steps = positions.astype(np.uint64, copy=False) + np.uint64(1)
    bits: NDArray[np.uint64] = steps * np.uint64(0x9E3779B97F4A7C15) + np.uint64(stream)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def permutation(stream: int, count: int) -> NDArray[np.int64]:
    # SplitMix64 never repeats a value, so the sort has no ties to break.
    return np.argsort(random_bits(stream, 0, count)).astype(np.int64, copy=False)


def seed_globals(bits: int) -> None:
    # torch.manual_seed is many times slower, and would reseed CUDA too.
    torch.default_generator.manual_seed(bits & 0xFFFFFFFF)
    # The two are the same 32-bit generator: given one seed, they would draw the same numbers.
    np.random.seed(bits >> 32)
    random.seed(bits)


def global_states() -> list[Any]:
    """To compare."""
    return [torch.default_generator.get_state().tolist(), repr(np.random.get_state()), random.getstate()]


def bookmark_globals() -> Callable[[], None]:
    """Returns a function that puts torch, numpy and random back as they are now."""
    of_torch, of_random = torch.default_generator.get_state(), random.getstate()
    of_numpy: Any = np.random.get_state(legacy=False)
    if of_numpy["bit_generator"] == "MT19937":
        # numpy reads a list ten times as fast as its own array.
        of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()

    def rewind() -> None:
        torch.default_generator.set_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_random)

    return rewind


@contextmanager
def seeded(bits: int) -> Iterator[None]:
    """Seed torch, numpy and random for a block, and leave the caller's state untouched."""
    rewind = bookmark_globals()
    seed_globals(bits)
    try:
        yield
    finally:
        rewind()
