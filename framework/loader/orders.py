"""What each batch of an epoch is to hold. Samplers run here, in the main process."""

from collections.abc import Iterable, Iterator
from itertools import count, cycle, islice
from typing import Any, NamedTuple

from torch.utils import data

from framework.loader.keys import SelfKeyed, bookmark_globals, key, seed_globals, seeded

# These use the global generators for their first draw at most. Seeding each later one would double its cost.
_DRAWS_ONCE = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, list, tuple, range),
)
INDICES_SHOWN = 8


class Terms(NamedTuple):
    """What all the batches of one pass have in common."""

    serial: int
    seed: int
    epoch: int
    rank: int
    ranks: int
    split: bool
    batched: bool
    batch_size: int
    drop_last: bool
    on_error: str
    shards: int  # 0 for a map-style dataset
    worker_seed: int
    with_gradients: bool = True
    # Of a stream: the `Unseeded` generators.
    unseeded: Any = None

    def randomness(self, number: int) -> int:
        # Ranks that split one stream must all see the same one.
        return key(self.seed, self.epoch, 0 if self.split and self.shards else self.rank, number)

    @property
    def share(self) -> tuple[int, int, bool]:
        """The arguments of `dealt`."""
        return (self.rank, self.ranks, self.drop_last) if self.split else (0, 1, False)


class Order(NamedTuple):
    terms: Terms
    number: int
    indices: Any

    @property
    def shard(self) -> int:
        return self.number % (self.terms.shards or 1)

    @property
    def samples(self) -> Any:
        return self.indices if self.terms.batched else [self.indices]

    @property
    def checksum(self) -> int:
        """48 bits, which any reader of JSON keeps whole."""
        return key(str(self)) >> 16

    def __str__(self) -> str:
        if self.terms.shards:
            return f"batch {self.number} of the stream"
        shown = [str(index) for index in islice(self.samples, INDICES_SHOWN + 1)]
        shown[INDICES_SHOWN:] = ["..."] * (len(shown) > INDICES_SHOWN)
        return f"batch {self.number} (samples {', '.join(shown)})"


class End:
    """In place of a batch, once a stream has run out."""


def note_sample(error: BaseException, which: Any) -> None:
    # A dataset of ours that serves a whole shard has already named the sample.
    if not any(note.startswith("Raised while loading sample") for note in getattr(error, "__notes__", ())):
        error.add_note(f"Raised while loading sample {which}.")


def dealt(items: Iterable[Any], rank: int, ranks: int, drop_last: bool) -> Iterator[Any]:
    """Every `ranks`-th item. A short last round is dropped, or filled from the first."""
    return iter(items) if ranks == 1 else _dealt(iter(items), rank, ranks, drop_last)


def _dealt(items: Iterator[Any], rank: int, ranks: int, drop_last: bool) -> Iterator[Any]:
    first = hand = list(islice(items, ranks))
    while len(hand) == ranks:
        yield hand[rank]
        hand = list(islice(items, ranks))
    if hand and not drop_last:
        yield [*hand, *islice(cycle(first), ranks)][rank]


def draws(sampler: Any, terms: Terms, start: int) -> Iterator[tuple[int, Any]]:
    """The number and indices of each batch from `start` on, after those of batch 0."""
    stream = key(terms.seed, terms.epoch, "order")
    rewind = bookmark_globals()
    try:
        seed_globals(stream)
        indices, once = _own_indices(sampler, terms), _draws_once(sampler)
        for number in range(start + 1):
            if number == 0 or not once:
                seed_globals(key(stream, number))
            if (drawn := next(indices, End)) is End:
                return
            if number == 0:
                first = list(drawn) if type(drawn) is list else drawn
    finally:
        rewind()
    if start:
        yield 0, first
    if once:
        yield start, drawn
        yield from enumerate(indices, start + 1)
        return
    # Draw by draw, since a sampler may be endless, or follow the training.
    for number in count(start):
        # A sampler may fill the same list again.
        yield number, drawn.copy() if type(drawn) is list else drawn
        with seeded(key(stream, number + 1)):
            drawn = next(indices, End)
        if drawn is End:
            return


def _own_indices(sampler: Any, terms: Terms) -> Iterator[Any]:
    if terms.split and type(sampler) is data.BatchSampler:
        # By sample, not by batch, so that fewer are repeated and the ranks' batches are of one size.
        own = dealt(sampler.sampler, terms.rank, terms.ranks, sampler.drop_last)
        return iter(data.BatchSampler(own, sampler.batch_size, sampler.drop_last))
    return dealt(sampler, *terms.share)


def split_length(sampler: Any, ranks: int) -> int:
    """The number of batches that each rank gets."""
    if type(sampler) is not data.BatchSampler:
        return -(-len(sampler) // ranks)
    samples = len(sampler.sampler)  # type: ignore[arg-type]
    return batches_per_rank(samples, sampler.batch_size, ranks, sampler.drop_last)


def batches_per_rank(samples: int, batch_size: int, ranks: int, drop_last: bool) -> int:
    together = batch_size * ranks
    return samples // together if drop_last else -(-samples // together)


def _draws_once(sampler: Any) -> bool:
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    return type(inner) in _DRAWS_ONCE or isinstance(inner, SelfKeyed)
