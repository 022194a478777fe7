"""A stream's generator may draw a split, which must not move, or a subsample, which must.

The code is the same. Only another loader, which holds the rest of the samples, tells them apart.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakSet

from framework.loader.generators import Generators
from framework.loader.stream_seeding import (
    TRIES,
    Unseeded,
    draws_its_samples,
    find_unseeded,
    first_samples,
    has_own_generators,
    with_own_generators,
)

log = logging.getLogger("crosstrain")
_of_all_loaders: "WeakSet[StreamSplit]" = WeakSet()


class StreamSplit:
    """One for each loader of a stream. Nothing is read until some loader's first pass."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._is_split = dataset, False
        _of_all_loaders.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamSplit, (self._dataset,)

    def by_epoch(self) -> Callable[[int], Unseeded]:
        """The generators to leave alone, as they are now. The first epoch is what the stock loader gives."""
        later = self._copied.now(self._dataset)
        first = self._as_given().now(self._dataset) if self._selects else later
        return lambda epoch: later if epoch and not self._is_split else first

    @cached_property
    def _copied(self) -> Unseeded:
        return find_unseeded(self._dataset)

    def _as_given(self) -> Unseeded:
        return with_own_generators(self._dataset, self._copied)

    @cached_property
    def _selects(self) -> bool:
        if not (
            has_own_generators(self._dataset, self._copied) and draws_its_samples(self._dataset, self._copied)
        ):
            return False
        for other in filter(self._would_reach, list(_of_all_loaders)):
            self._is_split = other._is_split = True
        if self._is_split:
            effect = "a split with another loader's, so it starts each epoch as you left it"
            log.warning("The stream's generator draws %s. For a new order, shuffle with `random`.", effect)
        else:
            hint = "If they are one part of a split, make the generator inside __iter__."
            log.warning("The stream's generator draws other samples in each epoch. %s", hint)
        return True

    def _would_reach(self, other: "StreamSplit") -> bool:
        """Whether seeding would give this stream samples of the other, which as given it lacks."""
        ours, theirs = (Generators([("dataset", one._dataset)]).stream_states() for one in (self, other))
        if other._dataset is self._dataset or not any(state in theirs.values() for state in ours.values()):
            return False
        # Its own pass reports what is wrong with a stream.
        with suppress(Exception):
            held = set(first_samples(other._dataset, other._as_given()))
            seeded = (first_samples(self._dataset, self._copied, bits) for bits in range(TRIES))
            is_apart = held.isdisjoint(first_samples(self._dataset, self._as_given()))
            return is_apart and not all(map(held.isdisjoint, seeded))
        return False
