"""Seeding: every random draw is a function of the seed, the epoch and the batch.

Seeds and permutations use no library's generator, so they are the same on every system and with every
version of numpy and torch. Changing how they are computed changes every user's results.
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

from framework.loader.tree import (
    CONTAINERS,
    MAX_STRUCTURE_ENTRIES,
    PLAIN_TYPES,
    Child,
    children_of,
    entry_count,
    map_leaves,
)

GENERATOR_TYPES = (
    torch.Generator,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
    random.Random,
)
# `from random import random` gives a method of one of these.
GLOBAL_GENERATORS = (torch.default_generator, np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
_ENTRIES_PROBED = 8


class SeedsItself:
    """Marks a built-in dataset or sampler that derives its own seeds, so that the loader need not seed it."""


class ServesMicroBatches:
    """Marks a built-in dataset whose items are whole micro-batches of the user's `dataset`."""

    dataset: Any
    collate: Any
    # For a stream, after a whole pass: whether reading changed its state, such as a count of passes.
    has_changed = False


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` into a 64-bit seed."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def random_bits(stream: int, start: int, count: int) -> NDArray[np.uint64]:
    """`count` random 64-bit values, from position `start` of the seed `stream`."""
    return bits_at(stream, np.arange(start, start + count, dtype=np.uint64))


def bits_at(stream: int | NDArray[np.uint64], positions: NDArray[Any]) -> NDArray[np.uint64]:
    """The values at `positions` for a seed, or a seed for each: SplitMix64 (Steele, Lea and Flood, 2014)."""
    steps = positions.astype(np.uint64, copy=False) + np.uint64(1)
    bits: NDArray[np.uint64] = steps * np.uint64(0x9E3779B97F4A7C15) + np.uint64(stream)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def permutation(stream: int, count: int) -> NDArray[np.int64]:
    """A random order of `range(count)`, given by the seed `stream`."""
    # SplitMix64 never repeats a value, so the sort has no ties to break.
    return np.argsort(random_bits(stream, 0, count)).astype(np.int64, copy=False)


@contextmanager
def seeded(bits: int) -> Iterator[None]:
    """Seed torch, numpy and random for a block, and leave the caller's state untouched."""
    rewind = save_global_rng()
    seed_global_rng(bits)
    try:
        yield
    finally:
        rewind()


def seed_global_rng(bits: int) -> None:
    """Seed the global generators of torch (CPU only), numpy and `random` from one 64-bit seed."""
    # torch.manual_seed is many times slower, and would reseed CUDA too.
    torch.default_generator.manual_seed(bits & 0xFFFFFFFF)
    # torch and numpy use the same 32-bit algorithm: given one seed, they would draw the same numbers.
    np.random.seed(bits >> 32)
    random.seed(bits)


def save_global_rng() -> Callable[[], None]:
    """Return a function that restores the global generators to their present state."""
    torch_state, python_state = torch.default_generator.get_state(), random.getstate()
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        # numpy reads a list ten times as fast as its own array.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()

    def rewind() -> None:
        torch.default_generator.set_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)

    return rewind


def global_states() -> list[Any]:
    """The states of the global generators, in a form that `==` can compare."""
    return list(map(_state_of, GLOBAL_GENERATORS))


class _Via(Enum):
    """How the search reached an object: through an IterableDataset's attributes, its code, or neither."""

    STREAM_ATTRIBUTE = auto()
    STREAM_CODE = auto()
    OTHER = auto()


class Generators:
    """All the random generators that `roots` hold, to seed, save and restore together.

    Each is known by its path, such as `dataset.transform.rng`, which is the same in every copy of the roots.
    """

    def __init__(self, roots: Iterable[Child] = (), exclude: Any = None) -> None:
        self._found: dict[str, Any] = {}
        # The generators that a stream holds itself, not through a transform. They may choose its samples, in
        # agreement with other shards, ranks and splits, so they are seeded only when it is opened.
        self._stream_paths: set[str] = set()
        # The objects are kept, so that no id is used twice.
        seen = {id(value): value for value in (*GLOBAL_GENERATORS, exclude)}
        roots = list(roots)
        self._under_stream = any(isinstance(value, IterableDataset) for _, value in roots)
        self._search([(path, value, _Via.OTHER) for path, value in roots], seen)
        # Generators that the user made equal, for an image and its mask perhaps, stay equal.
        first_paths: dict[str, str] = {}
        self._seed_names = {
            path: first_paths.setdefault(f"{type(self._found[path])}{state}", path)
            for path, state in self.states().items()
        }

    def _search(self, roots: Iterable[tuple[str, Any, _Via]], seen: dict[int, Any]) -> None:
        queue = deque(roots)
        while queue:
            path, value, via = queue.popleft()
            if type(value) is np.random.Generator:
                value = value.bit_generator
            kind = type(value)
            if kind in PLAIN_TYPES or id(value) in seen or kind is random.SystemRandom:
                continue
            seen[id(value)] = value
            if issubclass(kind, GENERATOR_TYPES):
                path = f"{path}#{len(self._found)}" if path in self._found else path
                self._found[path] = value
                self._stream_paths.update([path] * (via is not _Via.OTHER))
                continue
            via = _via_of_children(kind, via) if self._under_stream else via
            labelled = ((path + label, part, via) for label, part in children_of(value))
            if entry_count(value) > MAX_STRUCTURE_ENTRIES:
                # A million paths are not worth searching, unless the first few hold generators.
                before = len(self._found)
                self._search(islice(labelled, _ENTRIES_PROBED), seen)
                if len(self._found) == before:
                    continue
            queue.extend(labelled)

    def seed(self, bits: int) -> None:
        """Seed these and the global generators, except those that an IterableDataset holds itself."""
        seed_global_rng(bits)
        for path, generator in self._found.items():
            if path not in self._stream_paths:
                _seed(generator, derive_seed(bits, self._seed_names[path]))
        _in_use.set(self)

    def seed_stream(self, bits: int) -> None:
        """Seed the generators that an IterableDataset holds itself."""
        for path in self._stream_paths:
            _seed(self._found[path], derive_seed(bits, self._seed_names[path]))

    def stream_states(self) -> dict[str, Any]:
        return self.states(sorted(self._stream_paths))

    def states(self, paths: Iterable[str] | None = None) -> dict[str, Any]:
        """The states by path, as plain values that JSON can hold."""
        chosen = self._found if paths is None else paths
        return {path: _state_of(self._found[path]) for path in chosen if path in self._found}

    def restore(self, states: dict[str, Any]) -> None:
        for path in states.keys() & self._found.keys():
            _restore(self._found[path], states[path])

    def bookmark(self) -> Callable[[], None]:
        """Return a function that restores these and the global generators to their present state."""
        states, in_use, rewind_globals = self.states(), _in_use.get(), save_global_rng()

        def rewind() -> None:
            self.restore(states)
            rewind_globals()
            _in_use.set(in_use)

        return rewind


NO_GENERATORS = Generators()
# The generators that the current batch was seeded with.
_in_use = ContextVar("generators", default=NO_GENERATORS)


@contextmanager
def isolated(generators: Generators = NO_GENERATORS) -> Iterator[None]:
    """Run a block as a worker would, and restore the random state afterwards.

    That means one thread and no autocast, since both can change results.
    """
    threads, rewind = torch.get_num_threads(), generators.bookmark()
    if threads > 1:
        torch.set_num_threads(1)
    no_autocast = torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
    try:
        with no_autocast:
            yield
    finally:
        rewind()
        if threads > 1:
            torch.set_num_threads(threads)


def reseed(bits: int) -> None:
    """Reseed every generator that the current batch was seeded with. For datasets that seed each sample."""
    _in_use.get().seed(bits)


def generators_in_use() -> Generators:
    """The generators that the current batch was seeded with."""
    return _in_use.get()


def states_in_use() -> list[Any]:
    """The states of all that `reseed` seeds, to see whether anything has drawn from them."""
    return [*global_states(), _in_use.get().states()]


def cuda_generator() -> list[Child]:
    """The GPU's generator, if CUDA is in use. A dataset may draw noise from it, as dropout does."""
    if not torch.cuda.is_initialized():
        return []
    return [("cuda", torch.cuda.default_generators[torch.cuda.current_device()])]


def _via_of_children(kind: type, via: _Via) -> _Via:
    if IterableDataset in kind.__mro__:
        return _Via.STREAM_ATTRIBUTE
    if issubclass(kind, type) and via is not _Via.OTHER:
        return _Via.STREAM_CODE
    # A function in an attribute is a transform; one that the class names is part of the stream.
    is_stream_code = kind is FunctionType and via is _Via.STREAM_CODE
    return via if is_stream_code or issubclass(kind, (*CONTAINERS, BuiltinMethodType)) else _Via.OTHER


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
    state = generator.state if hasattr(generator, "state") else generator.get_state(legacy=False)
    return map_leaves(lambda leaf, _: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf, state)


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.state = state
