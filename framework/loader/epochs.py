"""The batches that each epoch requests, and the loader's position among them."""

import atexit
import inspect
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from functools import wraps
from itertools import count, cycle, islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils import data

from framework.host.errors import is_users_file, newer_format_message
from framework.loader.rng import (
    Generators,
    SeedsItself,
    derive_seed,
    save_global_rng,
    seed_global_rng,
    seeded,
)

# These use the global generators for their first draw at most. Seeding each later one would double its cost.
_DRAWS_ONCE = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, list, tuple, range),
)
INDICES_SHOWN = 8

_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch")
# By the follower's id: a number for the script's latest call, and its epoch.
_scripts_calls: dict[int, tuple[int, Any]] = {}
_call_numbers = count()
_we_call = ContextVar("we_call", default=False)

FORMAT = 1


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)


def end_without_the_gil(group: Any) -> None:
    """For a gloo group, which waits for its threads when it is freed. They need the GIL to drop tensors.

    torch 2.6 frees a group with the GIL held, and so can hang for good. It frees a backend without, so the
    backend is kept until just after the group has gone.
    """
    keeper = weakref.finalize(group, lambda _: None, group._get_backend(torch.device("cpu")))
    # Groups are still closed after the exit hooks of `weakref` have run.
    keeper.atexit = False


def wait_at_exit() -> None:
    """For whoever calls a collective. The wait comes before the exit hooks registered so far."""
    atexit.unregister(_let_threads_finish)
    atexit.register(_let_threads_finish)


def _let_threads_finish() -> None:
    # gloo's threads need the GIL to drop the last tensors, and abort the process if Python has begun to end.
    time.sleep(0.2)


class EpochInfo(NamedTuple):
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
        return derive_seed(self.seed, self.epoch, 0 if self.split and self.shards else self.rank, number)

    @property
    def share(self) -> tuple[int, int, bool]:
        """The arguments of `dealt`."""
        return (self.rank, self.ranks, self.drop_last) if self.split else (0, 1, False)


class BatchRequest(NamedTuple):
    terms: EpochInfo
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
        return derive_seed(str(self)) >> 16

    def __str__(self) -> str:
        if self.terms.shards:
            return f"batch {self.number} of the stream"
        shown = [str(index) for index in islice(self.samples, INDICES_SHOWN + 1)]
        shown[INDICES_SHOWN:] = ["..."] * (len(shown) > INDICES_SHOWN)
        return f"batch {self.number} (samples {', '.join(shown)})"


class EndOfStream:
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


def sampler_batches(sampler: Any, terms: EpochInfo, start: int) -> Iterator[tuple[int, Any]]:
    """The number and indices of each batch from `start` on, after those of batch 0."""
    stream = derive_seed(terms.seed, terms.epoch, "order")
    rewind = save_global_rng()
    try:
        seed_global_rng(stream)
        indices, once = _own_indices(sampler, terms), _draws_once(sampler)
        for number in range(start + 1):
            if number == 0 or not once:
                seed_global_rng(derive_seed(stream, number))
            if (drawn := next(indices, EndOfStream)) is EndOfStream:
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
        with seeded(derive_seed(stream, number + 1)):
            drawn = next(indices, EndOfStream)
        if drawn is EndOfStream:
            return


def _own_indices(sampler: Any, terms: EpochInfo) -> Iterator[Any]:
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
    return type(inner) in _DRAWS_ONCE or isinstance(inner, SeedsItself)


def call_set_epoch(follower: Any, epoch: int) -> None:
    """Nothing happens if it has no set_epoch, or one that needs more."""
    try:
        inspect.signature(follower.set_epoch).bind(epoch)
    except (AttributeError, TypeError, ValueError):
        return
    ours = _we_call.set(True)
    try:
        follower.set_epoch(epoch)
    finally:
        _we_call.reset(ours)


def has_library_set_epoch(stream: Any) -> bool:
    """Hugging Face's moves samples between `take` and `skip`. A user's own is written to be called."""
    function = getattr(getattr(stream, "set_epoch", None), "__func__", None)
    file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "") if function else ""
    is_ours = getattr(function, "__module__", "").startswith("framework.")
    return bool(file) and not (is_ours or file.startswith("<") or is_users_file(file))


def watch_set_epoch(follower: Any) -> None:
    """A call that repeats a number leaves no other trace."""
    # In the class: a method kept in the object would be saved and copied with it.
    kind = type(follower)
    method = inspect.getattr_static(kind, "set_epoch", None)
    if inspect.isfunction(method) and not hasattr(method, "is_heard"):
        kind.set_epoch = _heard(method)


def _heard(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def set_epoch(self: Any, *arguments: Any, **named: Any) -> Any:
        _note_call(self, (*arguments, *named.values(), None)[0])
        return method(self, *arguments, **named)

    vars(set_epoch)["is_heard"] = True
    return set_epoch


def _note_call(follower: Any, epoch: Any) -> None:
    if not _we_call.get():
        with suppress(TypeError):
            if id(follower) not in _scripts_calls:
                weakref.finalize(follower, _scripts_calls.pop, id(follower), None)
            _scripts_calls[id(follower)] = next(_call_numbers), epoch


def users_set_epoch(follower: Any) -> tuple[int, Any] | None:
    return _scripts_calls.get(id(follower))


def stored_epoch(follower: Any) -> Any:
    return next((getattr(follower, name) for name in _EPOCH_NAMES if hasattr(follower, name)), 0)


@dataclass
class EpochProgress:
    epoch: int
    # Every batch before this one has been delivered; with in_order=False, so have those in `ahead`.
    position: int = 0
    ahead: list[int] = field(default_factory=list)
    errors: int = 0
    # A checksum of the first batch's indices, which shows whether the sampler repeats itself.
    opening: int | None = None
    # The sampler's own generators, as the epoch began and after the latest delivered batch.
    sampler_start: dict[str, Any] = field(default_factory=dict)
    sampler_now: dict[str, Any] = field(default_factory=dict)
    # Of what each shard of a stream has delivered. A state may lack it.
    checksums: dict[str, list[Any]] = field(default_factory=dict)


class EpochState:
    """`follower` is the sampler or stream, if any, that has a set_epoch. A stream's reader calls that."""

    def __init__(self, follower: Any, is_stream: bool) -> None:
        self.follower, self._is_stream = follower, is_stream
        self._next_epoch = 0
        # What the script had said, and the follower had stored, when the next epoch was last set.
        self._heard: tuple[Any, Any] | None = None
        # The pass that gave the latest batch, until it ends.
        self.current: EpochProgress | None = None
        self._loaded: tuple[EpochProgress, int] | None = None
        self._latest: EpochProgress | None = None
        # The sampler's generators after the latest draw, which prefetching puts ahead of the deliveries.
        self.drawn: dict[str, Any] = {}
        # Whether the latest pass counts only once it gives a second batch.
        self._on_trial = False
        watch_set_epoch(follower)

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch, self.current, self._on_trial = epoch, None, False
        self._heard = users_set_epoch(self.follower), stored_epoch(self.follower)

    def skip_to(self, epoch: int) -> None:
        """Never back: Lightning names epoch 0 for every round of predictions, which must not all be alike."""
        self._next_epoch = max(self._next_epoch, epoch)

    def _scripts_epoch(self) -> Any:
        call, stored = users_set_epoch(self.follower), stored_epoch(self.follower)
        old_call, old_stored = self._heard or (None, 0)
        if call and call != old_call:
            return call[1]
        by_reader = self._is_stream and self._heard
        return stored if not by_reader and hasattr(stored, "__index__") and stored != old_stored else None

    def _was_a_peek(self) -> bool:
        return self._on_trial and self._latest is not None and self._latest.position <= 1

    def _upcoming(self, generators: Generators) -> tuple[EpochProgress, int]:
        """The next pass, and the epoch after it."""
        epoch, chosen = self._next_epoch - self._was_a_peek(), self._scripts_epoch()
        if hasattr(chosen, "__index__"):
            epoch = int(chosen)
        states = generators.states()
        if self._loaded:
            loaded, following = self._loaded
            if loaded.epoch == epoch:
                return replace(loaded, ahead=list(loaded.ahead), checksums=dict(loaded.checksums)), following
            states = loaded.sampler_now
        elif self._latest and states == self.drawn:
            states = self._latest.sampler_now
        return EpochProgress(epoch, sampler_start=states, sampler_now=states), epoch + 1

    def begin(self, generators: Generators, in_step_with_ranks: bool) -> EpochProgress:
        progress, following = self._upcoming(generators)
        generators.restore(progress.sampler_start)
        if not self._is_stream and self._scripts_epoch() is None:
            call_set_epoch(self.follower, progress.epoch)
        # One rank's look at one batch must not put it an epoch ahead. A row of such looks is the training.
        short = self._latest is not None and self._latest is self.current and self._latest.position <= 1
        self.set_epoch(following)
        self._on_trial = in_step_with_ranks and not short
        self.current = self._latest = progress
        self._loaded = None
        return progress

    def finish(self, progress: EpochProgress) -> None:
        progress.sampler_now = self.drawn
        if progress is self.current:
            self.current, self._on_trial = None, False

    @property
    def resumes_in_mid_epoch(self) -> bool:
        return bool(self._loaded and self._loaded[0].position)

    def state_dict(self, generators: Generators) -> dict[str, Any]:
        progress, following = (self.current, self._next_epoch) if self.current else self._upcoming(generators)
        return {"format": FORMAT, **asdict(progress), "next_epoch": following}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = (
            EpochProgress(
                **{name: state[name] for name in EpochProgress.__dataclass_fields__ if name in state}
            ),
            state["next_epoch"],
        )
        self.set_epoch(state["epoch"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        watch_set_epoch(self.follower)


def check_state(state: Any, layout: Mapping[str, Any]) -> None:
    """`layout` holds what decides the meaning of a position."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ValueError("This is no loader's state. Pass what the loader's state_dict() returned.")
    if state["format"] > FORMAT:
        raise ValueError(f"The loader's state {newer_format_message(state['format'], FORMAT)}")
    needed = *EpochProgress.__dataclass_fields__, "next_epoch", "seed", "layout"
    if missing := [name for name in needed if name not in state and name != "checksums"]:
        raise ValueError(
            f"The loader's state lacks {', '.join(missing)}. Pass all that state_dict() returned."
        )
    saved = state["layout"]
    changes = [
        f"{name} was {saved[name]}, and is {layout[name]}" for name in saved if saved[name] != layout[name]
    ]
    if changes and (state["position"] or state["ahead"]):
        afresh = f"seed={state['seed']} and set_epoch({state['epoch']})"
        cure = f"Restore that, or start the epoch again with {afresh}."
        raise ValueError(f"The loader can't resume in mid-epoch: {'; '.join(changes)}. {cure}")
