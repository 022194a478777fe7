"""Reads an IterableDataset in shards, and seeds it without changing which samples it holds.

The code is the same. Only another loader, which holds the rest of the samples, tells them apart.

All others are seeded for each epoch, so that shuffles and noise vary.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakSet

from framework.loader.epochs import (
    BatchRequest,
    EndOfStream,
    call_set_epoch,
    dealt,
    has_library_set_epoch,
    note_sample,
)
from framework.loader.pickling import reading_a_copy
from framework.loader.rng import (
    Generators,
    ServesMicroBatches,
    derive_seed,
    global_states,
    isolated,
    save_global_rng,
)
from framework.loader.tree import Checksum, RunningChecksum, checksum_of, names_in_code

log = logging.getLogger("crosstrain")

BATCHES_CHECKED = 16

_of_all_loaders: "WeakSet[StreamSplit]" = WeakSet()

FEW_SAMPLES, MOST_SAMPLES, TRIES = 16, 512, 3


class StreamStatus(NamedTuple):
    # Checksums of the batches that were read and dropped, if any, and of all up to this one.
    skipped: Checksum | None
    so_far: Checksum
    has_changed: bool


class StreamShard:
    """`opening` seeds the generators that the dataset holds itself."""

    def __init__(self, dataset: Any, order: BatchRequest, opening: int) -> None:
        self._samples = dealt(_samples_of(dataset, order), *order.terms.share)
        self._dataset, self._opening = dataset, opening
        self._checksum = RunningChecksum()
        self._skipped: Checksum | None = None
        self._next_number = order.shard
        # Kept between batches, as the caller and other shards may have the same generator objects.
        self._states: dict[str, Any] | None = None

    def news(self) -> StreamStatus:
        """Of the latest `samples_for`."""
        has_changed = isinstance(self._dataset, ServesMicroBatches) and self._dataset.has_changed
        return StreamStatus(self._skipped, self._checksum.value, has_changed)

    def is_past(self, order: BatchRequest) -> bool:
        return self._next_number > order.number

    def samples_for(self, order: BatchRequest, generators: Generators) -> list[Any]:
        """None are left at the end. Batches before the order's are read and dropped."""
        terms, start = order.terms, self._next_number
        self._next_number = order.number + terms.shards
        if self._states is None:
            generators.seed_stream(self._opening)
        generators.restore(self._states or {})
        self._skipped = None
        for number in range(start, order.number + 1, terms.shards):
            generators.seed(terms.randomness(number))
            samples = list(islice(self._samples, terms.batch_size))
            is_short = len(samples) < terms.batch_size
            # One sample of each batch, and of later batches only some, so that it costs next to nothing.
            turn = number // terms.shards
            if (
                samples
                and not (is_short and terms.drop_last)
                and (turn < BATCHES_CHECKED or turn.bit_count() == 1)
            ):
                self._checksum.add(samples[turn % len(samples)])
            if number < order.number:
                self._skipped = self._checksum.value
            if is_short:
                return [] if terms.drop_last or number < order.number else samples
        self._states = generators.stream_states()
        return samples


def _samples_of(dataset: Any, order: BatchRequest) -> Iterator[Any]:
    """A generator, which stays ended: some iterators start again when asked past their end."""
    if not has_library_set_epoch(dataset):
        call_set_epoch(dataset, order.terms.epoch)
    position = 0
    try:
        for sample in order.terms.unseeded.read(dataset) if order.terms.unseeded else dataset:
            yield sample
            position += 1
    except Exception as error:
        shard = f"shard {order.shard} of " if order.terms.shards > 1 else ""
        note_sample(error, f"{position} of {shard}the stream")
        raise


class Unseeded(NamedTuple):
    # The state of each, by its path.
    generators: dict[str, Any]
    # The stream seeds the global generators itself.
    keeps_globals: bool = False

    def now(self, dataset: Any) -> "Unseeded":
        """The same generators, as the script may have set them since."""
        states = _generators(dataset).states() if self.generators else {}
        return self._replace(generators={path: states[path] for path in self.generators if path in states})

    def read(self, dataset: Any) -> Iterator[Any]:
        """Whatever is seeded between two samples, the stream finds these as it left them."""
        if not (self.generators or self.keeps_globals):
            yield from dataset
            return
        found, states = _generators(dataset), self.generators
        iterator, rewind = None, None
        while True:
            found.restore(states)
            if rewind:
                rewind()
            iterator = iter(dataset) if iterator is None else iterator
            if (sample := next(iterator, EndOfStream)) is EndOfStream:
                return
            states, rewind = found.states(states), save_global_rng() if self.keeps_globals else None
            yield sample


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


def find_unseeded(dataset: Any) -> Unseeded:
    """Generators that reading only copies, as Hugging Face's streams do; and globals that it seeds."""
    before = _generators(dataset).states()
    names = names_in_code([("dataset", dataset)])
    may_seed = any(re.search("seed", name, re.IGNORECASE) for name in names)
    # Training reports what is wrong with a stream, and where.
    with suppress(Exception):
        after = _trial(dataset, FEW_SAMPLES, lambda _: None)[1] if before else {}
        unused = {path: state for path, state in before.items() if after.get(path) == state}
        # One that the user's code names, and that decides nothing so far, is drawn from later.
        later = {path for path in unused if re.findall(r"\w+", path)[-1] in names}
        if later and first_samples(dataset, Unseeded(unused), most=FEW_SAMPLES) == first_samples(
            dataset, Unseeded({}), most=FEW_SAMPLES
        ):
            unused = {path: state for path, state in unused.items() if path not in later}
        ends = [_trial(dataset, 1, _seeding(bits))[2] for bits in ((0, 1) if may_seed else ())]
        return Unseeded(unused, keeps_globals=any(one == other for one, other in zip(*ends, strict=True)))
    return Unseeded({})


def with_own_generators(dataset: Any, unseeded: Unseeded) -> Unseeded:
    """And all that the stream holds itself, rather than through a transform."""
    return unseeded._replace(generators=_generators(dataset).stream_states() | unseeded.generators)


def has_own_generators(dataset: Any, unseeded: Unseeded) -> bool:
    """That would be seeded."""
    return with_own_generators(dataset, unseeded) != unseeded


def first_samples(
    dataset: Any, unseeded: Unseeded, bits: int = 0, prepare: Any = None, most: int = MOST_SAMPLES
) -> list[Checksum]:
    """With the stream's own generators seeded by `bits`. `prepare` gets the copy that is read."""

    def seed(generators: Generators) -> None:
        generators.seed(0)
        generators.seed_stream(bits)

    return _trial(dataset, most, seed, unseeded, prepare)[0]


def draws_its_samples(dataset: Any, unseeded: Unseeded) -> bool:
    """Whether seeding its own generators would give other samples, as of a split, not just another order."""
    with suppress(Exception):
        given = first_samples(dataset, with_own_generators(dataset, unseeded))
        return any(_selects(given, first_samples(dataset, unseeded, bits)) for bits in range(TRIES))
    return False


def _selects(given: list[Checksum], seeded: list[Checksum]) -> bool:
    places = {sample: place for place, sample in enumerate(given)}
    common = [(places[sample], place) for place, sample in enumerate(seeded) if sample in places]
    # Draws with replacement are meant to vary. Noise leaves nothing in common, or all of that in its place.
    if len(places) < len(given) or set(seeded) == set(given) or all(one == other for one, other in common):
        return False
    # The start of a longer stream differs under any shuffle, but only a filter keeps the order.
    return len(given) < MOST_SAMPLES or (len(common) > FEW_SAMPLES and common == sorted(common))


def _generators(dataset: Any) -> Generators:
    return Generators([("dataset", dataset)])


def _seeding(bits: int) -> Callable[[Generators], None]:
    return lambda generators: generators.seed(derive_seed(bits))


def _trial(
    dataset: Any,
    most: int,
    seed: Callable[[Generators], None],
    unseeded: Unseeded | None = None,
    prepare: Any = None,
) -> tuple[list[Checksum], dict[str, Any], list[Any]]:
    """The first samples of a copy, and the states in which they leave its generators and the global ones."""
    with reading_a_copy(dataset) as private, isolated(generators := _generators(private)):
        seed(generators)
        if prepare:
            prepare(private)
        samples = list(map(checksum_of, islice((unseeded or Unseeded({})).read(private), most)))
        return samples, generators.states(), global_states()
