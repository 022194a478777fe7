"""Seeding: every random draw is a function of the seed, the epoch and the batch.

Nothing here depends on a library's generator, so order and augmentation are the same on every
system and with every version of numpy and torch. Changing any of it changes every user's results.
"""

import hashlib
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from enum import Enum, auto
from itertools import islice
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from framework.loader.tree import CONTAINERS, LONG, PLAIN, Child, children_of, entry_count

KINDS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# `from random import random` gives a method of one of these.
GLOBAL = (torch.default_generator, np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
ENTRIES_TRIED = 8


class SeedsItself:
    """Marks a dataset or sampler of ours that keys its own randomness, and so needs no seeding."""


class ServesMicroBatches:
    """Marks a dataset of ours that serves micro-batches from a user's `dataset`."""

    dataset: Any
    collate: Any
    # Of a stream, after a whole pass: whether reading has changed it, as by counting its passes.
    has_changed = False


def derive_seed(*parts: int | str) -> int:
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


def seed_global_rng(bits: int) -> None:
    # torch.manual_seed is many times slower, and would reseed CUDA too.
    torch.default_generator.manual_seed(bits & 0xFFFFFFFF)
    # The two are the same 32-bit generator: given one seed, they would draw the same numbers.
    np.random.seed(bits >> 32)
    random.seed(bits)


def global_states() -> list[Any]:
    """To compare."""
    return [torch.default_generator.get_state().tolist(), repr(np.random.get_state()), random.getstate()]


def save_global_rng() -> Callable[[], None]:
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
    rewind = save_global_rng()
    seed_global_rng(bits)
    try:
        yield
    finally:
        rewind()


class _Via(Enum):
    """How an object is reached."""

    STREAMS_ATTRIBUTE = auto()
    STREAMS_CODE = auto()
    OTHER = auto()


def _through(kind: type, via: _Via) -> _Via:
    if IterableDataset in kind.__mro__:
        return _Via.STREAMS_ATTRIBUTE
    if issubclass(kind, type) and via is not _Via.OTHER:
        return _Via.STREAMS_CODE
    # A function in an attribute is a transform; one that the class names is part of the stream.
    passes = issubclass(kind, (*CONTAINERS, BuiltinMethodType)) or (
        kind is FunctionType and via is _Via.STREAMS_CODE
    )
    return via if passes else _Via.OTHER


class Generators:
    """Those under `roots`, each known by its path, which is the same in every copy."""

    def __init__(self, roots: Iterable[Child] = (), but_not: Any = None) -> None:
        self._found: dict[str, Any] = {}
        # Those that a stream holds itself, not through a transform. They may decide which samples it gives,
        # in agreement with other shards, ranks and splits, so they are seeded only as it opens.
        self._of_stream: set[str] = set()
        # The objects are kept, so that no id is used twice.
        seen = {id(value): value for value in (*GLOBAL, but_not)}
        roots = list(roots)
        self._under_stream = any(isinstance(value, IterableDataset) for _, value in roots)
        self._search([(path, value, _Via.OTHER) for path, value in roots], seen)
        # Generators that the user made equal, for an image and its mask perhaps, stay equal.
        firsts: dict[str, str] = {}
        self._names = {
            path: firsts.setdefault(f"{type(self._found[path])}{state}", path)
            for path, state in self.states().items()
        }

    def _search(self, roots: Iterable[tuple[str, Any, _Via]], seen: dict[int, Any]) -> None:
        waiting = deque(roots)
        while waiting:
            path, value, via = waiting.popleft()
            if type(value) is np.random.Generator:
                value = value.bit_generator
            kind = type(value)
            if kind in PLAIN or id(value) in seen or kind is random.SystemRandom:
                continue
            seen[id(value)] = value
            if issubclass(kind, KINDS):
                path = f"{path}#{len(self._found)}" if path in self._found else path
                self._found[path] = value
                self._of_stream.update([path] * (via is not _Via.OTHER))
                continue
            via = _through(kind, via) if self._under_stream else via
            labelled = ((path + label, part, via) for label, part in children_of(value))
            if entry_count(value) > LONG:
                # A million paths are not worth searching, unless the first few hold generators.
                before = len(self._found)
                self._search(islice(labelled, ENTRIES_TRIED), seen)
                if len(self._found) == before:
                    continue
            waiting.extend(labelled)

    def seed(self, bits: int) -> None:
        """Seed the global generators too, but not a stream's."""
        seed_global_rng(bits)
        for path, generator in self._found.items():
            if path not in self._of_stream:
                _seed(generator, derive_seed(bits, self._names[path]))
        _in_use.set(self)

    def seed_stream(self, bits: int) -> None:
        for path in self._of_stream:
            _seed(self._found[path], derive_seed(bits, self._names[path]))

    def stream_states(self) -> dict[str, Any]:
        return {path: _state_of(self._found[path]) for path in sorted(self._of_stream)}

    def states(self, paths: Iterable[str] | None = None) -> dict[str, Any]:
        """As plain values, which JSON can hold."""
        chosen = self._found if paths is None else paths
        return {path: _state_of(self._found[path]) for path in chosen if path in self._found}

    def restore(self, states: dict[str, Any]) -> None:
        for path in states.keys() & self._found.keys():
            _restore(self._found[path], states[path])

    def bookmark(self) -> Callable[[], None]:
        """Returns a function that puts these and the global generators back as they are now."""
        states, in_use, rewind_globals = self.states(), _in_use.get(NONE), save_global_rng()

        def rewind() -> None:
            self.restore(states)
            rewind_globals()
            _in_use.set(in_use)

        return rewind


NONE = Generators()
_in_use: ContextVar[Generators] = ContextVar("generators")


def gpus_generator() -> list[Child]:
    """A dataset may draw noise on the GPU, from the generator that the model's dropout uses."""
    if not torch.cuda.is_initialized():
        return []
    return [("cuda", torch.cuda.default_generators[torch.cuda.current_device()])]


def reseed(bits: int) -> None:
    """For a dataset of ours that seeds each sample: every generator that the batch was seeded with."""
    _in_use.get(NONE).seed(bits)


def reseed_stream(bits: int) -> None:
    _in_use.get(NONE).seed_stream(bits)


@contextmanager
def isolated(generators: Generators = NONE) -> Iterator[None]:
    """A worker's conditions, in the caller's process: some results vary with threads and with autocast."""
    threads, rewind = torch.get_num_threads(), generators.bookmark()
    if threads > 1:
        torch.set_num_threads(1)
    plain = torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
    try:
        with plain:
            yield
    finally:
        rewind()
        if threads > 1:
            torch.set_num_threads(threads)


def _seed(generator: Any, bits: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(bits)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(bits).state
    elif not isinstance(generator, np.random.RandomState):
        generator.seed(bits)
    elif type(generator._bit_generator) is np.random.MT19937:
        generator.seed(bits >> 32)
    else:
        generator.set_state(dict(type(generator._bit_generator)(bits).state))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return [version, list(words), spare]
    return _listed(generator.state if hasattr(generator, "state") else generator.get_state(legacy=False))


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _listed(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.state = state
