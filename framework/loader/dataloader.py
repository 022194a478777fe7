"""A DataLoader whose batches depend on the seed and the epoch alone."""

import copy
import logging
import math
import multiprocessing
import operator
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, islice, repeat
from multiprocessing.context import BaseContext
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from framework.host.errors import InputError
from framework.host.processes import default_start_method
from framework.loader.epochs import (
    BatchRequest,
    EndOfStream,
    EpochInfo,
    EpochProgress,
    EpochState,
    batches_per_rank,
    check_state,
    rank_and_world_size,
    sampler_batches,
    split_length,
    wait_at_exit,
)
from framework.loader.fetch import EmptyBatch, LoadedBatch
from framework.loader.pickling import LoaderJob
from framework.loader.pool import PendingBatch, WorkerRefusal
from framework.loader.rng import Generators, SeedsItself, ServesMicroBatches, derive_seed
from framework.loader.shared_memory import Pinner, WorkerException, pinner
from framework.loader.streams import StreamSplit, StreamStatus
from framework.loader.tree import Checksum, batch_differences
from framework.loader.workers import WorkerManager, WorkerOptions, array_bytes, auto_ceiling

log = logging.getLogger("crosstrain")

Sample = TypeVar("Sample")
_passes = count()

# The least value of each, and whether it may be None.
_WHOLE_NUMBERS = {
    "prefetch_factor": (0, True),
    "shards": (1, False),
    "max_errors": (0, False),
    "prefetch_bytes": (1, True),
    "max_worker_growth": (1, True),
}

SECONDS_BETWEEN_CHECKS = 0.25
SECONDS_TO_START = 300.0
# Saving the caller's generators can cost more than a cheap batch, so those are loaded several at a time.
SECONDS_AT_A_TIME = 0.02
MOST_AT_A_TIME = 128
OTHER_ORDER = (
    "The sampler gives another order than before the resume, so this epoch would repeat some samples and "
    "miss others. Make its order depend on the epoch alone: shuffle a copy of its list, not the list "
    "itself. Or go on with the next epoch, by set_epoch."
)
OTHER_STREAM = (
    "The stream gives other samples now that it is read again, for a resume or a new worker, so this epoch "
    "would repeat some and miss others. Make its order depend on a seed and the epoch alone. "
    "Or go on with the next epoch, by set_epoch."
)


@dataclass
class LoaderStats:
    """Totals since the loader was made."""

    workers: int = 0
    restarts: int = 0
    retried: int = 0
    dropped: int = 0
    # Of the latest pass alone.
    dropped_indices: list[Any] = field(default_factory=list)


class IteratorOptions(NamedTuple):
    """What the loader asks of a pass, beyond its Shift."""

    terms_for: Callable[[int], EpochInfo]
    sampler: Any
    sampler_generators: Generators
    length: Callable[[], int]
    in_order: bool
    timeout: float
    max_errors: int
    pinner: Pinner | None
    in_step_with_ranks: bool


class BatchIterator:
    def __init__(
        self,
        request: IteratorOptions,
        shift: WorkerOptions,
        crew: WorkerManager,
        timeline: EpochState,
        stats: LoaderStats,
    ) -> None:
        self._request, self._shift, self._crew = request, shift, crew
        self._timeline, self._stats = timeline, stats
        self._window: deque[PendingBatch] = deque()
        self._tickets: Iterator[PendingBatch] | None = None
        self._progress = EpochProgress(0)
        self._ended_shards: set[int] = set()
        self._total = math.inf
        self._left_at: float | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._request.length()

    def __next__(self) -> Any:
        with self._crew.lock:
            if self._left_at is not None:
                self._crew.pace.steps.append(time.perf_counter() - self._left_at)
            elif self._tickets is None:
                self._begin()
            while (ticket := self._next_answered()) is not None:
                batch = self._deliver(ticket)
                if batch is not EndOfStream and batch is not EmptyBatch:
                    self._left_at = time.perf_counter()
                    return self._request.pinner.result(batch) if self._request.pinner else batch
            self._timeline.finish(self._progress)
            self._shift.ended = True
            raise StopIteration

    def _begin(self) -> None:
        """Not before the first batch is asked for: Lightning calls set_epoch after iter()."""
        request = self._request
        self._progress = self._timeline.begin(request.sampler_generators, request.in_step_with_ranks)
        self._stats.dropped_indices = []
        terms = request.terms_for(self._progress.epoch)
        self._tickets = _tickets(request, terms, self._progress, self._timeline, self._ended_shards)
        if self._shift.elastic and hasattr(request.sampler, "__len__"):
            try:
                self._total = request.length()
            except (TypeError, NotImplementedError):
                self._total = math.inf

    def _next_answered(self) -> PendingBatch | None:
        window, pool = self._window, self._crew.pool
        if window and type(window[0].answer) is LoadedBatch and not pool.workers:
            return window.popleft()
        asked_at = time.monotonic()
        try:
            self._collect(0)
            while (ticket := self._first_answered()) is None:
                with_workers = self._hand_out()
                if not window and not self._draw(1):
                    return None
                if window[0].worker is not None:
                    self._collect(min(SECONDS_BETWEEN_CHECKS, self._request.timeout or math.inf))
                    self._check_timeout(asked_at)
                elif window[0].answer is None and not with_workers:
                    self._load_here()
            window.remove(ticket)
            if pool.workers:
                self._hand_out()
        except BaseException:
            # Ctrl+C may have cut a message in half. The next batch that is asked for starts new workers.
            pool.stop(at_once=True)
            raise
        return ticket

    def _first_answered(self) -> PendingBatch | None:
        for ticket in islice(self._window, 1 if self._request.in_order else None):
            if isinstance(ticket.answer, WorkerRefusal):
                self._crew.give_up(ticket.answer.reason)
                ticket.answer = None
            elif isinstance(ticket.answer, WorkerException):
                self._take_failure(ticket)
            if ticket.answer is not None:
                return ticket
        return None

    def _take_failure(self, ticket: PendingBatch) -> None:
        error = ticket.answer = ticket.answer.rebuilt()
        # The user did not ask for workers, and some code can't run in one: after a fork, CUDA can't.
        if self._shift.elastic and not self._crew.proven:
            self._crew.local_for(self._shift).fill([ticket])
            if isinstance(ticket.answer, LoadedBatch):
                self._crew.give_up(f"a worker raised {error!r} on a batch that loads here")

    def _draw(self, how_many: int) -> bool:
        assert self._tickets is not None
        before = len(self._window)
        self._window.extend(islice(self._tickets, max(0, how_many)))
        return len(self._window) > before

    def _hand_out(self) -> bool:
        """Keep the workers busy. Returns whether there are any."""
        crew, shift = self._crew, self._shift
        workers = crew.workers_for(shift, self._total - self._progress.position)
        if not workers:
            return False
        ahead = shift.batches_ahead(len(workers), crew.pace.batch_bytes)
        self._draw(ahead - len(self._window))
        for ticket in self._window:
            if ticket.answer is None and ticket.worker is None:
                crew.assign(ticket, shift, workers)
        return True

    def _collect(self, seconds: float) -> None:
        crew, pinner = self._crew, self._request.pinner
        for ticket, cost, size in crew.pool.collect(seconds) if crew.pool.workers else ():
            answer = ticket.answer
            if (
                isinstance(answer, LoadedBatch)
                and answer.batch is not EndOfStream
                and answer.batch is not EmptyBatch
            ):
                crew.proven = True
                if crew.doubt and not self._agrees_with_this_process(ticket):
                    return
                crew.pace.note(cost, 1, size)
                if pinner:
                    ticket.answer = answer._replace(batch=pinner.start(answer.batch))

    def _agrees_with_this_process(self, ticket: PendingBatch) -> bool:
        """If a worker's batch does not, this process loads everything from now on."""
        crew, order = self._crew, ticket.order
        doubt, crew.doubt = crew.doubt, ""
        if order.terms.shards or threading.current_thread() is not threading.main_thread():
            return True

        def own() -> list[Any]:
            crew.local_for(self._shift).fill([twin := PendingBatch(order, {})])
            return [copy.deepcopy(twin.answer.batch)] if isinstance(twin.answer, LoadedBatch) else []

        found = batch_differences(first, [ticket.answer.batch]) if (first := own()) else {}
        # What differs from one reading to the next says nothing about the worker.
        unsteady = batch_differences(first, own()) if found else {}
        for place in sorted(found.keys() - unsteady.keys()):
            crew.give_up(f"{place} {found[place]}. {doubt}")
            for waiting in self._window:
                waiting.answer = waiting.answer if isinstance(waiting.answer, BaseException) else None
            return False
        return True

    def _load_here(self) -> None:
        shift, pace, window = self._shift, self._crew.pace, self._window
        how_many = 1
        local = self._crew.local_for(shift)
        if shift.elastic and local.may_run_ahead and pace.cost and pace.too_cheap_to_send(sending_now=False):
            in_bytes = shift.most_bytes // max(1, pace.batch_bytes)
            how_many = max(1, min(int(SECONDS_AT_A_TIME / pace.cost), in_bytes, MOST_AT_A_TIME))
            self._draw(how_many - len(window))
        tickets = [one for one in islice(window, how_many) if one.answer is None and one.worker is None]
        seconds = local.fill(tickets)
        if shift.elastic and isinstance(answer := tickets[0].answer, LoadedBatch):
            pace.note(seconds, len(tickets), array_bytes(answer.batch))

    def _check_timeout(self, asked_at: float) -> None:
        ticket, timeout = self._window[0], self._request.timeout
        if timeout and (worker := ticket.worker):
            waited = time.monotonic() - max(asked_at, worker.heard_at)
            if waited > timeout + (0 if worker.ready else SECONDS_TO_START):
                cure = "Raise timeout, or load it with num_workers=0 to see where it waits."
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds, on {ticket.order}. {cure}")

    def _deliver(self, ticket: PendingBatch) -> Any:
        answer, order, progress = ticket.answer, ticket.order, self._progress
        # The error's traceback holds the ticket.
        ticket.answer = None
        if isinstance(answer, StopIteration):
            # Raised from here, it would pass for the end of the epoch.
            raise RuntimeError(f"The data code raised StopIteration on {order}.") from answer
        if isinstance(answer, BaseException):
            raise answer
        if answer.faults:
            self._count(answer, order)
        if answer.stream:
            self._follow_stream(answer.stream, order)
        if answer.batch is EndOfStream:
            self._ended_shards.add(order.shard)
        if order.number == 0:
            progress.opening = order.checksum
        self._timeline.current, self._crew.latest_cost = progress, answer.cost
        progress.sampler_now = ticket.sampler_states
        if self._request.in_order and not progress.ahead:
            progress.position = order.number + 1
        else:
            delivered = [*progress.ahead, order.number]
            progress.position = self._window[0].order.number if self._window else order.number + 1
            progress.ahead = [number for number in delivered if number >= progress.position]
        return answer.batch

    def _follow_stream(self, news: StreamStatus, order: BatchRequest) -> None:
        checksums, shard = self._progress.checksums, str(order.shard)
        if news.skipped and shard in checksums and not news.skipped.matches(Checksum(*checksums[shard])):
            raise InputError(OTHER_STREAM)
        checksums[shard] = list(news.so_far)
        self._crew.has_changed_stream |= news.has_changed

    def _count(self, answer: LoadedBatch, order: BatchRequest) -> None:
        skips, budget, errors = (
            order.terms.on_error == "skip",
            self._request.max_errors,
            self._progress.errors,
        )
        if errors + len(answer.faults) > budget:
            index, error = answer.faults[max(0, budget - errors)]
            problem = (
                f"More than max_errors={budget} samples failed in this epoch; sample {index} with {error}"
            )
            raise RuntimeError(f"{problem}. Mend the data, or raise max_errors.")
        if answer.batch is EmptyBatch and order.terms.ranks > 1:
            problem = f"Every sample of {order} failed, the first with {answer.faults[0][1]}"
            raise RuntimeError(
                f"{problem}. With no batch here, the other ranks would wait for ever. Mend the data."
            )
        self._progress.errors += len(answer.faults)
        for index, error in answer.faults:
            log.warning("Sample %s was %s after %s", index, "skipped" if skips else "loaded again", error)
        if skips:
            self._stats.dropped += len(answer.faults)
            self._stats.dropped_indices += [index for index, _ in answer.faults]
        else:
            self._stats.retried += len(answer.faults)


class PlatformAgnosticDataLoader(DataLoader[Sample]):
    """torch's DataLoader, with real workers on every system and the same batches from any number of them.

    Each pass is the next epoch. Beyond torch's arguments:

    seed: decides order and randomness. Without it, one is drawn from `generator` or torch's global generator.
    num_workers="auto": the count follows the cost of a batch, the CPU quota and free memory.
    shards: read an IterableDataset that splits itself by get_worker_info() as this many parts.
    split_by_rank: give each rank its own part of the data, with no DistributedSampler.
    on_error, max_errors: "skip" or "retry" samples that raise, up to this many in an epoch.
    prefetch_bytes: the most that waiting batches may take; by default, a quarter of free memory.
    max_worker_growth: replace a worker whose memory has grown by this many bytes.
    """

    def __init__(
        self,
        dataset: Dataset[Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shards: int = 1,
        split_by_rank: bool = False,
        on_error: Literal["raise", "skip", "retry"] = "raise",
        max_errors: int = 100,
        prefetch_bytes: int | None = None,
        max_worker_growth: int | None = None,
    ) -> None:
        # torch would refuse the workers' settings wherever there happen to be none, so it doesn't see them.
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, 0, collate_fn, pin_memory, drop_last),
            *(timeout, worker_init_fn),
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.shards = shards
        self.num_workers = num_workers  # type: ignore[assignment]
        self.multiprocessing_context = multiprocessing_context
        self.prefetch_factor = 2 if prefetch_factor is None and self.num_workers else prefetch_factor
        vars(self)["persistent_workers"] = persistent_workers
        # Kept from the sampler, whose order must not depend on how much of earlier epochs was read.
        self.generator = generator
        self.seed = seed
        self.split_by_rank = split_by_rank
        self.on_error = on_error
        self.max_errors = max_errors
        self.prefetch_bytes = prefetch_bytes
        self.max_worker_growth = max_worker_growth
        check_arguments(self)
        followers = [self.dataset] if self._streams else self._samplers
        self._timeline = EpochState(next(filter(_has_set_epoch, followers), None), self._streams)
        if sampler is None:
            # Lightning tells only a sampler which epoch it is, and may resume with a new loader.
            vars(self.sampler)["set_epoch"] = self._timeline.skip_to
        self._stats = LoaderStats()
        self._crew = WorkerManager()
        self._runs_on = False
        is_users_stream = self._streams and not isinstance(dataset, ServesMicroBatches)
        self._split = StreamSplit(dataset) if is_users_stream else None

    # "auto" is stored under this same name, where Lightning reads the arguments of its copy of a loader.
    @property
    def num_workers(self) -> int:
        """For "auto", the most that it may use."""
        chosen: int | str = vars(self)["num_workers"]
        if isinstance(chosen, int):
            return chosen
        if isinstance(self.dataset, SeedsItself):
            return 0
        # Only a worker can be timed out.
        ceiling = max(auto_ceiling(), self.timeout > 0)
        return int(min(ceiling, self.shards) if self._streams else ceiling)

    @num_workers.setter
    def num_workers(self, value: int) -> None:
        vars(self)["num_workers"] = worker_count(value)

    @property
    def multiprocessing_context(self) -> Any:
        return self._context

    @multiprocessing_context.setter
    def multiprocessing_context(self, value: str | BaseContext | None) -> None:
        self._context = context_of(value)

    @property
    def stats(self) -> LoaderStats:
        """The workers that are running now, and what has been replaced, tried again and dropped."""
        self._stats.workers, self._stats.restarts = len(self._crew.pool.workers), self._crew.pool.restarts
        return self._stats

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve this epoch's batches."""
        self._timeline.set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch, as plain values."""
        progress = self._timeline.state_dict(self._sampler_generators())
        # Not shared among ranks here: a script may save on one rank alone.
        seed = self.seed if self.split_by_rank else self._fixed_seed()
        return {**progress, "seed": seed, "layout": self._layout(), "rank": rank_and_world_size()[0]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place, with any number of workers."""
        check_state(state, self._layout())
        # Lightning gives every rank the state of the first, whose checksums are of other samples.
        if state.get("rank", 0) != rank_and_world_size()[0] and not isinstance(
            self.dataset, ServesMicroBatches
        ):
            state = {**state, "opening": None, "checksums": {}}
        self._timeline.load_state_dict(state)
        self.seed = state["seed"]
        caller = sys._getframe(1).f_globals.get("__name__", "")
        # Lightning counts batches and never asks past the last, so what it saves is always in mid-epoch.
        counted = caller.startswith(("lightning.pytorch.", "pytorch_lightning.")) and isinstance(
            self.dataset, Sized
        )
        self._runs_on = counted

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is dropped. Another pass starts them again."""
        if self._crew.owner == os.getpid():
            with self._crew.lock:
                self._crew.stop()

    def __len__(self) -> int:
        if not self.split_by_rank:
            return super().__len__()
        if not self._streams:
            return split_length(self._samplers[0], rank_and_world_size()[1])
        samples = len(self.dataset)  # type: ignore[arg-type]
        return batches_per_rank(samples, self.batch_size or 1, rank_and_world_size()[1], self.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = self._get_iterator()
        if self._runs_on and self._timeline.resumes_in_mid_epoch:
            return chain(batches, chain.from_iterable([self]))
        return batches

    # Under torch's name for it, which some subclasses call.
    def _get_iterator(self) -> BatchIterator:  # type: ignore[override]
        check_arguments(self)
        # A forked process must not talk to its parent's workers.
        if self._crew.owner != os.getpid():
            self._crew = WorkerManager()
        divided = self.split_by_rank or self._timeline.follower is not None
        request = IteratorOptions(
            partial(
                self._terms,
                next(_passes),
                self._fixed_seed(),
                self._split.by_epoch() if self._split else None,
            ),
            self._samplers[0],
            self._sampler_generators(),
            self.__len__,
            self.in_order,
            self.timeout,
            self.max_errors,
            pinner() if self.pin_memory else None,
            in_step_with_ranks=divided and rank_and_world_size()[1] > 1,
        )
        shift = self._shift()
        with self._crew.lock:
            if self._streams:
                self._say_how_streams_differ()
            self._crew.open(shift)
        return BatchIterator(request, shift, self._crew, self._timeline, self._stats)

    def _say_how_streams_differ(self) -> None:
        if vars(self)["num_workers"] != "auto" and self.num_workers > self.shards == 1:
            cure = f"If it splits itself by get_worker_info(), pass shards={self.num_workers}."
            self._crew.say("shards", f"An IterableDataset has one reader, so it uses one worker. {cure}")

    def _shift(self) -> WorkerOptions:
        auto, context = vars(self)["num_workers"] == "auto", self.multiprocessing_context
        # Loading here takes over the global generators, which from a side thread would disturb the main one.
        may_load_here = threading.current_thread() is threading.main_thread()
        needs_workers = self._streams or self.worker_init_fn is not None or self.timeout > 0
        return WorkerOptions(
            LoaderJob(self.dataset, self.collate_fn, self.worker_init_fn),
            method=context.get_start_method() if context else default_start_method(),
            most_workers=min(self.num_workers, self.shards) if self._streams else self.num_workers,
            elastic=auto
            and may_load_here
            and not needs_workers
            and not isinstance(self.dataset, SeedsItself),
            in_turn=self._streams or (self.in_order and not auto),
            prefetch_factor=max(1, 2 if self.prefetch_factor is None else self.prefetch_factor),
            prefetch_bytes=self.prefetch_bytes,
            most_growth=self.max_worker_growth,
            private=self.shards > 1,
        )

    def _terms(self, serial: int, seed: int, unseeded: Callable[[int], Any] | None, epoch: int) -> EpochInfo:
        rank, ranks = rank_and_world_size()
        split = self.split_by_rank and ranks > 1
        # 30 bits, so that it can be added to and still seed numpy.
        worker_seed = derive_seed(seed, epoch, 0 if split and self._streams else rank, "workers") >> 34
        batching = self.batch_sampler is not None, self.batch_size or 1, self.drop_last
        shards = self.shards if self._streams else 0
        in_workers = worker_seed, torch.is_grad_enabled(), unseeded and unseeded(epoch)
        return EpochInfo(
            serial, seed, epoch, rank, ranks, split, *batching, self.on_error, shards, *in_workers
        )

    def _fixed_seed(self) -> int:
        if self.seed is None:
            device = self.generator.device if self.generator else "cpu"
            seeds = [int(torch.randint(2**63 - 1, (), generator=self.generator, device=device))]
            if self.split_by_rank and rank_and_world_size()[1] > 1:
                wait_at_exit()
                dist.broadcast_object_list(seeds)
            self.seed = seeds[0]
        return int(self.seed)

    @property
    def _streams(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def _samplers(self) -> list[Any]:
        """The one that gives each batch's indices comes first."""
        samplers = self.batch_sampler, getattr(self.batch_sampler, "sampler", None), self.sampler
        return [sampler for sampler in samplers if sampler is not None]

    def _sampler_generators(self) -> Generators:
        keyed = isinstance(self._samplers[0], SeedsItself)
        return Generators([] if keyed else [("sampler", self._samplers[0])], but_not=self.dataset)

    def _layout(self) -> dict[str, Any]:
        try:
            size = None if self._streams else len(self.dataset)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            size = None
        divided = self.split_by_rank or any(isinstance(one, DistributedSampler) for one in self._samplers)
        return {
            "len(dataset)": size,
            "batch_size": getattr(self.batch_sampler, "batch_size", None),
            "shards": self.shards,
            "the number of ranks": rank_and_world_size()[1] if divided else None,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_crew"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _crew=WorkerManager())

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":
            cure = "To keep it, leave it out of prepare(), and make it with split_by_rank=True."
            warnings.warn(f"Accelerate's prepare() swaps this loader for a stock one. {cure}", stacklevel=2)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def worker_manager_of(loader: PlatformAgnosticDataLoader[Any]) -> WorkerManager:
    """For the trainer, which measures it."""
    return loader._crew


def _has_set_epoch(value: Any) -> bool:
    """Of its own: another loader's default sampler has that loader's."""
    method = getattr(value, "set_epoch", None)
    return callable(method) and not isinstance(getattr(method, "__self__", None), EpochState)


def worker_count(value: Any) -> int | str:
    if isinstance(value, Integral) and int(value) >= 0:
        return int(value)
    if isinstance(value, str) and value == "auto":
        return value
    raise ValueError(f"num_workers must be 'auto' or a non-negative whole number, not {value!r}.")


def context_of(value: Any) -> BaseContext | None:
    if isinstance(value, str):
        if value not in (methods := multiprocessing.get_all_start_methods()):
            choices = f"This system has {', '.join(methods)}; None takes its default."
            raise ValueError(f"multiprocessing_context can't be {value!r}. {choices}")
        return multiprocessing.get_context(value)
    if value is None or isinstance(value, BaseContext):
        return value
    raise TypeError(f"multiprocessing_context must be a start method's name or a context, not {value!r}.")


def check_arguments(loader: Any) -> None:
    for name, (least, optional) in _WHOLE_NUMBERS.items():
        value = getattr(loader, name)
        if not ((optional and value is None) or (_is_whole(name, value) and value >= least)):
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if not (loader.seed is None or isinstance(loader.seed, Integral)):
        raise ValueError(f"seed must be a whole number or None, not {loader.seed!r}.")
    if loader.on_error not in ("raise", "skip", "retry"):
        raise ValueError(f"on_error must be 'raise', 'skip' or 'retry', not {loader.on_error!r}.")
    streams = isinstance(loader.dataset, IterableDataset)
    if streams and loader.on_error != "raise":
        problem = (
            f"on_error={loader.on_error!r} needs a map-style dataset: a stream that has raised can't go on"
        )
        raise ValueError(f"{problem}. Catch the error inside __iter__.")
    if not streams and loader.shards != 1:
        raise ValueError("shards is for an IterableDataset. Remove it: any worker can load any index.")
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    if loader.split_by_rank and any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        problem = "split_by_rank=True would split again what the sampler has split among the ranks"
        raise ValueError(f"{problem}. Remove it. (Lightning adds such a sampler by itself.)")


def _is_whole(name: str, value: Any) -> bool:
    # A number of bytes is often written as 2e9.
    in_bytes = name in ("prefetch_bytes", "max_worker_growth")
    return isinstance(value, Integral) or (in_bytes and isinstance(value, float) and value.is_integer())


def _tickets(
    request: IteratorOptions,
    terms: EpochInfo,
    progress: EpochProgress,
    timeline: EpochState,
    ended_shards: set[int],
) -> Iterator[PendingBatch]:
    """Not a method, whose frame would tie the pass into a cycle, and so keep the workers alive."""
    generators, start, done = request.sampler_generators, progress.position, set(progress.ahead)
    numbered = (
        zip(count(start), repeat(None)) if terms.shards else sampler_batches(request.sampler, terms, start)
    )
    states, number = progress.sampler_start, start - 1
    try:
        for number, indices in numbered:
            if number < start:
                if progress.opening not in (None, BatchRequest(terms, 0, indices).checksum):
                    raise InputError(OTHER_ORDER)
                continue
            if states:
                states = timeline.drawn = generators.states()
            if terms.shards and len(ended_shards) == terms.shards:
                break
            if number not in done and not (ended_shards and number % terms.shards in ended_shards):
                yield PendingBatch(BatchRequest(terms, number, indices), states)
    except Exception as error:
        # It is raised in its turn, after the batches before it.
        failed = PendingBatch(BatchRequest(terms, number + 1, ()), states)
        failed.answer = error
        yield failed
    timeline.drawn = generators.states()
