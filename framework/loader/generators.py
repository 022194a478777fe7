"""The random generators that user code can reach: the global ones, and any that it holds."""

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
from torch.utils.data import IterableDataset

from framework.loader.keys import bookmark_globals, key, seed_globals
from framework.loader.parts import CONTAINERS, LONG, PLAIN, Part, entry_count, parts_of

KINDS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# `from random import random` gives a method of one of these.
GLOBAL = (torch.default_generator, np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
ENTRIES_TRIED = 8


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

    def __init__(self, roots: Iterable[Part] = (), but_not: Any = None) -> None:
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
            labelled = ((path + label, part, via) for label, part in parts_of(value))
            if entry_count(value) > LONG:
                # A million paths are not worth searching, unless the first few hold generators.
                before = len(self._found)
                self._search(islice(labelled, ENTRIES_TRIED), seen)
                if len(self._found) == before:
                    continue
            waiting.extend(labelled)

    def seed(self, bits: int) -> None:
        """Seed the global generators too, but not a stream's."""
        seed_globals(bits)
        for path, generator in self._found.items():
            if path not in self._of_stream:
                _seed(generator, key(bits, self._names[path]))
        _in_use.set(self)

    def seed_stream(self, bits: int) -> None:
        for path in self._of_stream:
            _seed(self._found[path], key(bits, self._names[path]))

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
        states, in_use, rewind_globals = self.states(), _in_use.get(NONE), bookmark_globals()

        def rewind() -> None:
            self.restore(states)
            rewind_globals()
            _in_use.set(in_use)

        return rewind


NONE = Generators()
_in_use: ContextVar[Generators] = ContextVar("generators")


def gpus_generator() -> list[Part]:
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
