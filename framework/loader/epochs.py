"""Decides which samples each batch of an epoch holds, and tracks the loader's position for resuming."""

import atexit
import inspect
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from functools import wraps
from itertools import count, cycle, islice
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils import data

from framework.host.errors import is_users_file, newer_format_message
from framework.loader import cpu_backend_of
from framework.loader.rng import Generators, SeedsItself, derive_seed, seed_global_rng, seeded

# The version of what state_dict() returns.
FORMAT = 1

_INDICES_SHOWN = 8
# These use the global generators for their first batch at most. Seeding each later one would double its cost.
_DRAWS_ONCE = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, list, tuple, range),
)

# The attributes in which samplers and streams usually keep their epoch.
_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch")
# By the id of a sampler or stream: the number of the user's latest call to its set_epoch, and the epoch.
_users_calls: dict[int, tuple[int, Any]] = {}
_call_numbers = count()
_loader_is_calling = ContextVar("loader_is_calling", default=False)


class EpochInfo(NamedTuple):
    """What all the batches of one pass over the loader have in common."""

    # Rises with every pass, even one that repeats an epoch.
    pass_id: int
    seed: int
    epoch: int
    rank: int
    ranks: int
    split: bool  # by rank
    batched: bool  # False with batch_size=None
    batch_size: int
    drop_last: bool
    on_error: str
    shards: int  # 0 for a map-style dataset
    worker_seed: int
    grad_enabled: bool = True
    # For a stream: its `Unseeded` generators.
    unseeded: Any = None

    def batch_seed(self, number: int) -> int:
        """The seed with which batch `number` is loaded."""
        # Ranks that split one stream must all see the same one.
        return derive_seed(self.seed, self.epoch, 0 if self.split and self.shards else self.rank, number)

    @property
    def rank_split(self) -> tuple[int, int, bool]:
        """The arguments of `rank_share`."""
        return (self.rank, self.ranks, self.drop_last) if self.split else (0, 1, False)


class BatchRequest(NamedTuple):
    """All that a process needs to load one batch. `indices` is None for a stream."""

    info: EpochInfo
    number: int
    indices: Any

    @property
    def shard(self) -> int:
        return self.number % (self.info.shards or 1)

    @property
    def samples(self) -> Any:
        return self.indices if self.info.batched else [self.indices]

    @property
    def checksum(self) -> int:
        """Stored in loader states, so `__str__` must not change. 48 bits, which JSON parsers keep exact."""
        return derive_seed(str(self)) >> 16

    def __str__(self) -> str:
        if self.info.shards:
            return f"batch {self.number} of the stream"
        shown = [str(index) for index in islice(self.samples, _INDICES_SHOWN + 1)]
        shown[_INDICES_SHOWN:] = ["..."] * (len(shown) > _INDICES_SHOWN)
        return f"batch {self.number} (samples {', '.join(shown)})"


class EndOfStream:
    """Returned in place of a batch once a stream has run out."""


def note_sample(error: BaseException, which: Any) -> None:
    """Add a note that names the sample. Only the first call counts, as the innermost dataset knows best."""
    if "_names_sample" not in vars(error):
        error.add_note(f"Raised while loading sample {which}.")
        vars(error)["_names_sample"] = True


def sampler_batches(sampler: Any, info: EpochInfo, start: int) -> Iterator[tuple[int, Any]]:
    """Yield the number and indices of each batch from `start` on, with the sampler seeded for the epoch.

    Batch 0 always comes first, so that a resumed run can check that the order is the same.
    """
    seed = derive_seed(info.seed, info.epoch, "order")
    with seeded(seed):
        indices, once = _indices_of_rank(sampler, info), _draws_once(sampler)
        for number in range(start + 1):
            if number == 0 or not once:
                seed_global_rng(derive_seed(seed, number))
            if (batch := next(indices, EndOfStream)) is EndOfStream:
                return
            if number == 0:
                first = list(batch) if type(batch) is list else batch
    if start:
        yield 0, first
    if once:
        yield start, batch
        yield from enumerate(indices, start + 1)
        return
    # One batch at a time, since a sampler may be endless, or depend on the training.
    for number in count(start):
        # A sampler may fill the same list again.
        yield number, batch.copy() if type(batch) is list else batch
        with seeded(derive_seed(seed, number + 1)):
            batch = next(indices, EndOfStream)
        if batch is EndOfStream:
            return


def _indices_of_rank(sampler: Any, info: EpochInfo) -> Iterator[Any]:
    if info.split and type(sampler) is data.BatchSampler:
        # By sample, not by batch, so that fewer are repeated and the ranks' batches are of one size.
        own = rank_share(sampler.sampler, info.rank, info.ranks, sampler.drop_last)
        return iter(data.BatchSampler(own, sampler.batch_size, sampler.drop_last))
    return rank_share(sampler, *info.rank_split)


def _draws_once(sampler: Any) -> bool:
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    return type(inner) in _DRAWS_ONCE or isinstance(inner, SeedsItself)


@dataclass
class EpochProgress:
    """How far one pass has come. Its fields are stored in the loader's state under these names."""

    epoch: int
    # Every batch before this one has been delivered; with in_order=False, so have those in `ahead`.
    position: int = 0
    ahead: list[int] = field(default_factory=list)
    errors: int = 0
    # A checksum of the first batch's indices, to check on resume that the sampler repeats its order.
    opening: int | None = None
    # The sampler's own generators, as the epoch began and after the latest delivered batch.
    sampler_start: dict[str, Any] = field(default_factory=dict)
    sampler_now: dict[str, Any] = field(default_factory=dict)
    # A checksum of what each shard of a stream has delivered. Older states lack it.
    checksums: dict[str, list[Any]] = field(default_factory=dict)


class EpochState:
    """Chooses the epoch of each pass: the next one, the one that the user has set, or one to resume.

    `target` is the sampler or stream, if any, that has a `set_epoch`. A stream's is called by its Fetcher.
    """

    def __init__(self, target: Any, is_stream: bool) -> None:
        self.target, self._is_stream = target, is_stream
        self._next_epoch = 0
        # The user's latest call and the target's stored epoch, as of when the next epoch was last set.
        self._baseline: tuple[Any, Any] | None = None
        # The pass that gave the latest batch, until it ends.
        self.current: EpochProgress | None = None
        # From load_state_dict: the pass to resume, and the epoch after it.
        self._loaded: tuple[EpochProgress, int] | None = None
        self._latest: EpochProgress | None = None
        # The sampler's generators after its latest batch, which prefetching puts ahead of the delivered ones.
        self.sampler_prefetched: dict[str, Any] = {}
        # Whether the latest pass counts as an epoch only once it gives a second batch.
        self._may_be_peek = False
        _watch_set_epoch(target)

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch, self.current, self._may_be_peek = epoch, None, False
        self._baseline = _users_calls.get(id(self.target)), _stored_epoch(self.target)

    def skip_to(self, epoch: int) -> None:
        """Only forwards: Lightning sets epoch 0 for every round of predictions, which must not be alike."""
        self._next_epoch = max(self._next_epoch, epoch)

    def _users_epoch(self) -> Any:
        """The epoch that the user has set on the target since the last pass, if any."""
        call, stored = _users_calls.get(id(self.target)), _stored_epoch(self.target)
        old_call, old_stored = self._baseline or (None, 0)
        if call and call != old_call:
            return call[1]
        set_by_fetcher = self._is_stream and self._baseline
        has_changed = not set_by_fetcher and hasattr(stored, "__index__") and stored != old_stored
        return stored if has_changed else None

    def _upcoming(self, generators: Generators) -> tuple[EpochProgress, int]:
        """The progress with which the next pass would start, and the epoch after it."""
        was_a_peek = self._may_be_peek and self._latest is not None and self._latest.position <= 1
        epoch, chosen = self._next_epoch - was_a_peek, self._users_epoch()
        if hasattr(chosen, "__index__"):
            epoch = int(chosen)
        states = generators.states()
        if self._loaded:
            loaded, next_epoch = self._loaded
            if loaded.epoch == epoch:
                return replace(loaded, ahead=list(loaded.ahead), checksums=dict(loaded.checksums)), next_epoch
            states = loaded.sampler_now
        elif self._latest and states == self.sampler_prefetched:
            states = self._latest.sampler_now
        return EpochProgress(epoch, sampler_start=states, sampler_now=states), epoch + 1

    def begin(self, generators: Generators, keep_ranks_in_step: bool) -> EpochProgress:
        progress, next_epoch = self._upcoming(generators)
        generators.restore(progress.sampler_start)
        if not self._is_stream and self._users_epoch() is None:
            call_set_epoch(self.target, progress.epoch)
        # A rank that peeks at one batch must not get an epoch ahead of the others. But several one-batch
        # passes in a row are the training itself.
        short = self._latest is not None and self._latest is self.current and self._latest.position <= 1
        self.set_epoch(next_epoch)
        self._may_be_peek = keep_ranks_in_step and not short
        self.current = self._latest = progress
        self._loaded = None
        return progress

    def finish(self, progress: EpochProgress) -> None:
        progress.sampler_now = self.sampler_prefetched
        if progress is self.current:
            self.current, self._may_be_peek = None, False

    @property
    def resumes_in_mid_epoch(self) -> bool:
        return bool(self._loaded and self._loaded[0].position)

    def state_dict(self, generators: Generators) -> dict[str, Any]:
        progress, upcoming = (self.current, self._next_epoch) if self.current else self._upcoming(generators)
        return {"format": FORMAT, **asdict(progress), "next_epoch": upcoming}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {name: state[name] for name in EpochProgress.__dataclass_fields__ if name in state}
        self._loaded = EpochProgress(**saved), state["next_epoch"]
        self.set_epoch(state["epoch"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _watch_set_epoch(self.target)


def check_state(state: Any, layout: Mapping[str, Any]) -> None:
    """Raise if a state can't be loaded. `layout` holds the settings that a mid-epoch position depends on."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ValueError("This is no loader's state. Pass what the loader's state_dict() returned.")
    if state["format"] > FORMAT:
        raise ValueError(f"The loader's state {newer_format_message(state['format'], FORMAT)}")
    needed = *EpochProgress.__dataclass_fields__, "next_epoch", "seed", "layout"
    if missing := [name for name in needed if name not in state and name != "checksums"]:
        hint = "Pass all that state_dict() returned."
        raise ValueError(f"The loader's state lacks {', '.join(missing)}. {hint}")
    saved = state["layout"]
    changes = [
        f"{name} was {saved[name]}, and is {layout[name]}" for name in saved if saved[name] != layout[name]
    ]
    if changes and (state["position"] or state["ahead"]):
        afresh = f"seed={state['seed']} and set_epoch({state['epoch']})"
        hint = f"Restore that, or start the epoch again with {afresh}."
        raise ValueError(f"The loader can't resume in mid-epoch: {'; '.join(changes)}. {hint}")


def call_set_epoch(target: Any, epoch: int) -> None:
    """Call `target.set_epoch(epoch)`, unless it has no such method, or one that needs more arguments."""
    try:
        inspect.signature(target.set_epoch).bind(epoch)
    except (AttributeError, TypeError, ValueError):
        return
    ours = _loader_is_calling.set(True)
    try:
        target.set_epoch(epoch)
    finally:
        _loader_is_calling.reset(ours)


def has_library_set_epoch(stream: Any) -> bool:
    """Whether a stream's `set_epoch` comes from a library, and so must not be called unasked.

    Hugging Face's moves samples between `take` and `skip`, whereas a user's own is written to be called.
    """
    function = getattr(getattr(stream, "set_epoch", None), "__func__", None)
    file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "") if function else ""
    is_ours = getattr(function, "__module__", "").startswith("framework.")
    return bool(file) and not (is_ours or file.startswith("<") or is_users_file(file))


def _watch_set_epoch(target: Any) -> None:
    """Record the user's calls to `target.set_epoch`, also with an unchanged epoch.

    This patches the class, because a call that repeats an epoch leaves no other trace, and a wrapper kept in
    the object would be pickled and copied with it.
    """
    kind = type(target)
    method = inspect.getattr_static(kind, "set_epoch", None)
    if not inspect.isfunction(method) or hasattr(method, "is_watched"):
        return

    @wraps(method)
    def set_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _loader_is_calling.get():
            _record_call(self, (*args, *kwargs.values(), None)[0])
        return method(self, *args, **kwargs)

    vars(set_epoch)["is_watched"] = True
    kind.set_epoch = set_epoch


def _record_call(target: Any, epoch: Any) -> None:
    with suppress(TypeError):  # it allows no weak reference
        if id(target) not in _users_calls:
            weakref.finalize(target, _users_calls.pop, id(target), None)
        _users_calls[id(target)] = next(_call_numbers), epoch


def _stored_epoch(target: Any) -> Any:
    return next((getattr(target, name) for name in _EPOCH_NAMES if hasattr(target, name)), 0)


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int, int]:
    """This process's rank and the number of ranks; (0, 1) without torch.distributed."""
    return (dist.get_rank(), dist.get_world_size()) if has_group() else (0, 1)


def rank_share(items: Iterable[Any], rank: int, ranks: int, drop_last: bool) -> Iterator[Any]:
    """One rank's share: every `ranks`-th item. A short last round is dropped, or padded from the first."""
    return iter(items) if ranks == 1 else _rank_share(iter(items), rank, ranks, drop_last)


def _rank_share(items: Iterator[Any], rank: int, ranks: int, drop_last: bool) -> Iterator[Any]:
    first = group = list(islice(items, ranks))
    while len(group) == ranks:
        yield group[rank]
        group = list(islice(items, ranks))
    if group and not drop_last:
        yield [*group, *islice(cycle(first), ranks)][rank]


def split_length(sampler: Any, ranks: int) -> int:
    """The number of batches that each rank gets."""
    if type(sampler) is not data.BatchSampler:
        return -(-len(sampler) // ranks)
    samples = len(sampler.sampler)  # type: ignore[arg-type]
    return batches_per_rank(samples, sampler.batch_size, ranks, sampler.drop_last)


def batches_per_rank(samples: int, batch_size: int, ranks: int, drop_last: bool) -> int:
    global_batch_size = batch_size * ranks
    return samples // global_batch_size if drop_last else -(-samples // global_batch_size)


def free_without_the_gil(group: Any) -> None:
    """Keep a gloo group from deadlocking when it is freed.

    It then waits for its threads, which need the GIL to drop tensors. torch 2.6 frees a group with the GIL
    held, but a backend without, so the backend is kept alive until just after the group has gone.
    """
    keeper = weakref.finalize(group, lambda _: None, cpu_backend_of(group))
    # Groups are still closed after the exit hooks of `weakref` have run.
    keeper.atexit = False


def wait_at_exit() -> None:
    """After a collective: give gloo a moment at exit, before the exit hooks registered so far run."""
    atexit.unregister(_let_threads_finish)
    atexit.register(_let_threads_finish)


def _let_threads_finish() -> None:
    # gloo's threads need the GIL to drop the last tensors, and abort the process if Python has begun to end.
    time.sleep(0.2)
