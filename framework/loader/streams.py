"""One pass over one shard of an IterableDataset."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from framework.loader.checksum import Checksum, RunningChecksum
from framework.loader.followers import has_librarys_set_epoch, tell
from framework.loader.generators import Generators
from framework.loader.keys import ServesShards
from framework.loader.orders import Order, dealt, note_sample

BATCHES_CHECKED = 16


class StreamNews(NamedTuple):
    # Checksums of the batches that were read and dropped, if any, and of all up to this one.
    skipped: Checksum | None
    so_far: Checksum
    has_changed: bool


class Stream:
    """`opening` seeds the generators that the dataset holds itself."""

    def __init__(self, dataset: Any, order: Order, opening: int) -> None:
        self._samples = dealt(_samples_of(dataset, order), *order.terms.share)
        self._dataset, self._opening = dataset, opening
        self._checksum = RunningChecksum()
        self._skipped: Checksum | None = None
        self._next_number = order.shard
        # Kept between batches, as the caller and other shards may have the same generator objects.
        self._states: dict[str, Any] | None = None

    def news(self) -> StreamNews:
        """Of the latest `samples_for`."""
        has_changed = isinstance(self._dataset, ServesShards) and self._dataset.has_changed
        return StreamNews(self._skipped, self._checksum.value, has_changed)

    def is_past(self, order: Order) -> bool:
        return self._next_number > order.number

    def samples_for(self, order: Order, generators: Generators) -> list[Any]:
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


def _samples_of(dataset: Any, order: Order) -> Iterator[Any]:
    """A generator, which stays ended: some iterators start again when asked past their end."""
    if not has_librarys_set_epoch(dataset):
        tell(dataset, order.terms.epoch)
    position = 0
    try:
        for sample in order.terms.unseeded.read(dataset) if order.terms.unseeded else dataset:
            yield sample
            position += 1
    except Exception as error:
        shard = f"shard {order.shard} of " if order.terms.shards > 1 else ""
        note_sample(error, f"{position} of {shard}the stream")
        raise
