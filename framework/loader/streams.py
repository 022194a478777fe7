"""Reads an IterableDataset (a "stream") in shards, and seeds it without changing which samples it holds.

A stream's generators are seeded for each epoch, so that shuffles and noise vary. But a generator may also
cut a train/validation split, and seeding that one would leak held-out samples. Trial reads of a copy find
such generators, which are then left unseeded.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakSet

from framework.loader.dataset_copies import reading_a_copy
from framework.loader.epochs import (
    BatchRequest,
    EndOfStream,
    call_set_epoch,
    has_library_set_epoch,
    note_sample,
    rank_share,
)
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

# How many samples a trial reads from a copy of the stream.
MAX_TRIAL_SAMPLES = 512
_FEW_SAMPLES = 16
_SEEDS_TRIED = 3
_BATCHES_CHECKED = 16

_all_splits: "WeakSet[StreamSplit]" = WeakSet()


class StreamStatus(NamedTuple):
    """Sent with each batch, so that the loader can check that a stream repeats itself when read again."""

    # Checksums of the batches that were read and dropped, if any, and of all up to this one.
    skipped: Checksum | None
    checksum: Checksum
    has_changed: bool


class StreamShard:
    """An open iterator over one shard. `opening_seed` seeds the generators that the stream holds itself."""

    def __init__(self, dataset: Any, request: BatchRequest, opening_seed: int) -> None:
        self._samples = rank_share(_samples_of(dataset, request), *request.info.rank_split)
        self._dataset, self._opening_seed = dataset, opening_seed
        self._checksum = RunningChecksum()
        self._skipped: Checksum | None = None
        self._next_number = request.shard
        # Kept between batches, as the caller and other shards may have the same generator objects.
        self._states: dict[str, Any] | None = None

    def status(self) -> StreamStatus:
        """The status after the latest `samples_for`."""
        has_changed = isinstance(self._dataset, ServesMicroBatches) and self._dataset.has_changed
        return StreamStatus(self._skipped, self._checksum.value, has_changed)

    def is_past(self, request: BatchRequest) -> bool:
        return self._next_number > request.number

    def samples_for(self, request: BatchRequest, generators: Generators) -> list[Any]:
        """The samples of a batch, or none at the stream's end. Earlier batches are read and dropped."""
        info, start = request.info, self._next_number
        self._next_number = request.number + info.shards
        if self._states is None:
            generators.seed_stream(self._opening_seed)
        generators.restore(self._states or {})
        self._skipped = None
        for number in range(start, request.number + 1, info.shards):
            generators.seed(info.batch_seed(number))
            samples = list(islice(self._samples, info.batch_size))
            is_short = len(samples) < info.batch_size
            # One sample of each batch, and later only at powers of two, so that it costs next to nothing.
            shard_batch = number // info.shards
            is_checked = shard_batch < _BATCHES_CHECKED or shard_batch.bit_count() == 1
            if is_checked and samples and not (is_short and info.drop_last):
                self._checksum.add(samples[shard_batch % len(samples)])
            if number < request.number:
                self._skipped = self._checksum.value
            if is_short:
                return [] if info.drop_last or number < request.number else samples
        self._states = generators.stream_states()
        return samples


def _samples_of(dataset: Any, request: BatchRequest) -> Iterator[Any]:
    """Wraps the stream in a generator, which stays exhausted: some iterators start again after their end."""
    if not has_library_set_epoch(dataset):
        call_set_epoch(dataset, request.info.epoch)
    position = 0
    try:
        for sample in request.info.unseeded.read(dataset) if request.info.unseeded else dataset:
            yield sample
            position += 1
    except Exception as error:
        shard = f"shard {request.shard} of " if request.info.shards > 1 else ""
        note_sample(error, f"{position} of {shard}the stream")
        raise


class Unseeded(NamedTuple):
    """The generators of a stream that the loader's seeding must not affect."""

    # The state of each, by its path.
    generators: dict[str, Any]
    # Whether the stream seeds the global generators itself.
    keeps_globals: bool = False

    def refreshed(self, dataset: Any) -> "Unseeded":
        """The same generators with their present states, which the user may have set since."""
        states = _generators(dataset).states() if self.generators else {}
        return self._replace(generators={path: states[path] for path in self.generators if path in states})

    def read(self, dataset: Any) -> Iterator[Any]:
        """Iterate over the stream, with these generators untouched by any seeding between samples."""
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
    """Decides whether a loader's stream is one side of a random split, whose generator must stay unseeded.

    A split and a random subsample have the same code. Only another loader, which holds the rest of the
    samples, tells them apart. Nothing is read until some loader's first pass.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._is_split = dataset, False
        _all_splits.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamSplit, (self._dataset,)

    def unseeded_by_epoch(self) -> Callable[[int], Unseeded]:
        """A function from the epoch to the generators to leave alone. Epoch 0 matches torch's DataLoader."""
        later = self._unseeded.refreshed(self._dataset)
        first = self._all_unseeded().refreshed(self._dataset) if self._selects_samples else later
        return lambda epoch: later if epoch and not self._is_split else first

    @cached_property
    def _unseeded(self) -> Unseeded:
        return find_unseeded(self._dataset)

    def _all_unseeded(self) -> Unseeded:
        return with_own_generators(self._dataset, self._unseeded)

    @cached_property
    def _selects_samples(self) -> bool:
        if not _seed_selects_samples(self._dataset, self._unseeded):
            return False
        for other in filter(self._would_leak_from, list(_all_splits)):
            self._is_split = other._is_split = True
        if self._is_split:
            effect = "a split with another loader's, so it starts each epoch as you left it"
            log.warning("The stream's generator draws %s. For a new order, shuffle with `random`.", effect)
        else:
            hint = "If they are one part of a split, make the generator inside __iter__."
            log.warning("The stream's generator draws other samples in each epoch. %s", hint)
        return True

    def _would_leak_from(self, other: "StreamSplit") -> bool:
        """Whether seeding would give this stream samples of the other that it lacks without seeding."""
        ours, theirs = (_generators(one._dataset).stream_states() for one in (self, other))
        if other._dataset is self._dataset or not any(state in theirs.values() for state in ours.values()):
            return False
        # An error in a stream is reported when its own loader reads it.
        with suppress(Exception):
            their_samples = set(first_samples(other._dataset, other._all_unseeded()))
            seeded = (first_samples(self._dataset, self._unseeded, bits) for bits in range(_SEEDS_TRIED))
            is_apart = their_samples.isdisjoint(first_samples(self._dataset, self._all_unseeded()))
            return is_apart and not all(map(their_samples.isdisjoint, seeded))
        return False


def find_unseeded(dataset: Any) -> Unseeded:
    """Find generators that reading only copies, as Hugging Face's streams do, and globals that it seeds."""
    before = _generators(dataset).states()
    names = names_in_code([("dataset", dataset)])
    may_seed = any(re.search("seed", name, re.IGNORECASE) for name in names)
    # An error in the stream is reported, with its place, when training reads it.
    with suppress(Exception):
        after = _states_after(dataset, _FEW_SAMPLES)[0] if before else {}
        unused = {path: state for path, state in before.items() if after.get(path) == state}
        # A generator that the user's code names, but that has no effect so far, is one that it uses later.
        later = {path for path in unused if re.findall(r"\w+", path)[-1] in names}
        first_few = partial(first_samples, dataset, limit=_FEW_SAMPLES)
        if later and first_few(Unseeded(unused)) == first_few(Unseeded({})):
            unused = {path: state for path, state in unused.items() if path not in later}
        # If it seeds a global generator itself, that ends in the same state whatever the loader's seed.
        ends = [_states_after(dataset, 1, derive_seed(bits))[1] for bits in ((0, 1) if may_seed else ())]
        return Unseeded(unused, keeps_globals=any(one == other for one, other in zip(*ends, strict=True)))
    return Unseeded({})


def with_own_generators(dataset: Any, unseeded: Unseeded) -> Unseeded:
    """Add the generators that the stream holds itself, rather than through a transform."""
    return unseeded._replace(generators=_generators(dataset).stream_states() | unseeded.generators)


def has_own_generators(dataset: Any, unseeded: Unseeded) -> bool:
    """Whether the stream itself holds any generator that would be seeded."""
    return with_own_generators(dataset, unseeded) != unseeded


def first_samples(
    dataset: Any, unseeded: Unseeded, bits: int = 0, prepare: Any = None, limit: int = MAX_TRIAL_SAMPLES
) -> list[Checksum]:
    """Checksums of the first samples of a copy, whose own generators are seeded with `bits`.

    `prepare` is called on the copy before it is read.
    """
    with reading_a_copy(dataset) as copy, isolated(generators := _generators(copy)):
        generators.seed(0)
        generators.seed_stream(bits)
        if prepare:
            prepare(copy)
        return list(map(checksum_of, islice(unseeded.read(copy), limit)))


def _seed_selects_samples(dataset: Any, unseeded: Unseeded) -> bool:
    """Whether seeding the stream's own generators gives other samples, and not just another order."""
    if not has_own_generators(dataset, unseeded):
        return False
    with suppress(Exception):
        given = first_samples(dataset, with_own_generators(dataset, unseeded))
        seeded = (first_samples(dataset, unseeded, bits) for bits in range(_SEEDS_TRIED))
        return any(_is_other_selection(given, samples) for samples in seeded)
    return False


def _is_other_selection(given: list[Checksum], seeded: list[Checksum]) -> bool:
    places = {sample: place for place, sample in enumerate(given)}
    common = [(places[sample], place) for place, sample in enumerate(seeded) if sample in places]
    # Draws with replacement are meant to vary. With noise, samples either all differ or keep their places.
    if len(places) < len(given) or set(seeded) == set(given) or all(one == other for one, other in common):
        return False
    # The start of a longer stream differs under any shuffle, but only a filter keeps the order.
    return len(given) < MAX_TRIAL_SAMPLES or (len(common) > _FEW_SAMPLES and common == sorted(common))


def _states_after(dataset: Any, samples: int, seed: int | None = None) -> tuple[dict[str, Any], list[Any]]:
    """Read the first samples of a copy. Returns the states of its generators, and of the global ones."""
    with reading_a_copy(dataset) as copy, isolated(generators := _generators(copy)):
        if seed is not None:
            generators.seed(seed)
        list(islice(copy, samples))
        return generators.states(), global_states()


def _generators(dataset: Any) -> Generators:
    return Generators([("dataset", dataset)])
