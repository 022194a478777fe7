"""One pass over one shard of an IterableDataset."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from framework.loader.followers import tell
from framework.loader.generators import Generators
from framework.loader.orders import Order, dealt, note_sample


class Stream:
    """`opening` seeds the generators that the dataset holds itself."""

    def __init__(self, dataset: Any, order: Order, opening: int) -> None:
        self._samples = dealt(_samples_of(dataset, order), *order.terms.share)
        self._opening = opening
        self._next_number = order.shard
        # Kept between batches, as the caller and other shards may have the same generator objects.
        self._states: dict[str, Any] | None = None

    def is_past(self, order: Order) -> bool:
        return self._next_number > order.number

    def samples_for(self, order: Order, generators: Generators) -> list[Any]:
        """None are left at the end. Batches before the order's are read and dropped."""
        terms, start = order.terms, self._next_number
        self._next_number = order.number + terms.shards
        if self._states is None:
            generators.seed_stream(self._opening)
        generators.restore(self._states or {})
        for number in range(start, order.number + 1, terms.shards):
            generators.seed(terms.randomness(number))
            samples = list(islice(self._samples, terms.batch_size))
            if len(samples) < terms.batch_size:
                return [] if terms.drop_last or number < order.number else samples
        self._states = generators.stream_states()
        return samples


def _samples_of(dataset: Any, order: Order) -> Iterator[Any]:
    """A generator, which stays ended: some iterators start again when asked past their end."""
    tell(dataset, order.terms.epoch)
    position = 0
    try:
        for sample in dataset:
            yield sample
            position += 1
    except Exception as error:
        shard = f"shard {order.shard} of " if order.terms.shards > 1 else ""
        note_sample(error, f"{position} of {shard}the stream")
        raise
