"""Reads one pass of a stream, and keeps what a resume needs to find the same place again."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from framework.loader.epochs import EndOfStream, note_sample
from framework.loader.rng import Generators
from framework.loader.tree import NO_SUMS, RunningChecksum, Sums, checksum_of, sums_with

# A checksum covers each of the first samples, and after those only every nth.
_CHECK_FIRST, _THEN_CHECK_EVERY = 64, 13
# A stream's state is taken after so many samples. A large one, such as a buffer, is taken less often.
_SAMPLES_PER_STATE, _STATE_BYTES_PER_SAMPLE = 256, 1024
# How many of the first samples after a state must differ from the one before, for a match to mean anything.
_MIN_CHANGES = 8
SAME_STATE = b""


@dataclass(slots=True)
class StreamPlace:
    """How far a stream, or a part of one, has been read. Checkpoints store these fields."""

    epoch: int
    position: int = 0
    # The checksum of the samples before `position`.
    sums: Sums = NO_SUMS
    # Its pickled `state_dict()` from a little earlier, and the checksum of the samples since. A resume
    # reads those again, to see whether the state is complete: a shuffle buffer may be missing from it.
    state: bytes | None = None
    state_position: int = 0
    sums_since_state: Sums = NO_SUMS


def is_checked(position: int, start: int = 0) -> bool:
    return position - start < _CHECK_FIRST or not position % _THEN_CHECK_EVERY


def sums_match(one: Sums, other: Sums) -> bool:
    return RunningChecksum(one).value.matches(RunningChecksum(other).value)


@dataclass
class StreamReader:
    """Seeds each sample by its position. `stateful` is what holds the stream's state, if anything does."""

    stream: Any
    stateful: Any
    epoch: int
    generators: Generators
    seed_at: Callable[[int], int]
    name: str
    # A dataset and what it held before the pass, to see whether the pass changes it.
    watched: tuple[Any, dict[str, Any]] | None

    def __post_init__(self) -> None:
        self.position, self.sums, self.has_ended = 0, NO_SUMS, False
        self._iterator: Iterator[Any] | None = None
        self._opened_at = 0
        # The older of the two is the one to resume from, as enough samples have followed it.
        self._states = deque([StreamPlace(self.epoch)], maxlen=2)
        self._reported = -1

    def samples(self, count: int) -> Iterator[Any]:
        """Yield the next `count` samples, or as many as are left."""
        if self._iterator is None:
            self._iterator, self._opened_at = iter(self.stream), self.position
        for position in range(self.position, self.position + count * (not self.has_ended)):
            if self.stateful is not None:
                self._take_state_if_due()
            # A generator function opens the stream, and may shuffle it, only as a sample is asked for.
            self.generators.seed(self.seed_at(0 if position == self._opened_at else position))
            try:
                sample = next(self._iterator, EndOfStream)
            except Exception as error:
                note_sample(error, f"{position} of {self.name}")
                raise
            if sample is EndOfStream:
                self.has_ended = True
                return
            self._add_to_checksums(sample)
            self.position += 1
            yield sample

    def skip(self, count: int) -> None:
        deque(self.samples(count), 0)

    def _add_to_checksums(self, sample: Any) -> None:
        if is_checked(self.position):
            self.sums = sums_with(self.sums, sample)
        for one in self._states:
            if one.state and is_checked(self.position, one.state_position):
                # A generator that the state lacks may change only samples that come much later.
                is_first = self.position == one.state_position
                value = repr(self.generators.stream_states()).encode() if is_first else sample
                one.sums_since_state = sums_with(one.sums_since_state, value)

    def _take_state_if_due(self) -> None:
        latest = self._states[-1]
        gap = max(_SAMPLES_PER_STATE, len(latest.state or b"") // _STATE_BYTES_PER_SAMPLE)
        if self.position >= latest.state_position + gap:
            self._states.append(latest := StreamPlace(self.epoch, state_position=self.position))
            # Without a state, a resume reads from the start, and says so.
            with suppress(Exception):
                latest.state = pickle.dumps(self.stateful.state_dict())

    def place(self) -> StreamPlace:
        """The present place. A state that an earlier call has returned is given as `SAME_STATE`."""
        older = self._states[0]
        state = SAME_STATE if older.state_position == self._reported else older.state
        self._reported = older.state_position
        return replace(older, position=self.position, sums=self.sums, state=state)

    def jump_to(self, place: StreamPlace) -> str | None:
        """Load the state and read on to `place`. Returns why the state can't be trusted, or else None."""
        assert place.state
        loaded = StreamPlace(self.epoch, state=place.state, state_position=place.state_position)
        self.stateful.load_state_dict(pickle.loads(place.state))
        self.position, self._states[0] = place.state_position, loaded
        first = list(map(checksum_of, self.samples(_CHECK_FIRST)))
        self.skip(place.position - self.position)
        self.sums = place.sums
        if self.position != place.position or not sums_match(loaded.sums_since_state, place.sums_since_state):
            return "does not restore it exactly, as when a shuffle buffer is left out"
        # A checksum misses objects such as images, and all but the start of a list.
        if sum(one != other for one, other in pairwise(first)) < _MIN_CHANGES:
            return "can't be checked: the samples look alike. Give each a number or a name of its own"
        return None
