"""PlatformAgnosticDataLoader: a DataLoader whose batches depend only on the seed and the epoch."""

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
from framework.loader.pool import PendingBatch, WorkerException, WorkerRefusal
from framework.loader.rng import Generators, SeedsItself, ServesMicroBatches, derive_seed
from framework.loader.shared_memory import Pinner, make_pinner
from framework.loader.streams import StreamSplit, StreamStatus
from framework.loader.tree import Checksum, batch_differences
from framework.loader.workers import WorkerManager, WorkerOptions, array_bytes, max_auto_workers

log = logging.getLogger("crosstrain")

Sample = TypeVar("Sample")
_pass_ids = count()

# The minimum of each, and whether it may be None.
_INT_ARGUMENTS = {
    "prefetch_factor": (0, True),
    "shards": (1, False),
    "max_errors": (0, False),
    "prefetch_bytes": (1, True),
    "max_worker_growth": (1, True),
}

_POLL_SECONDS = 0.25
# Added to the timeout while a worker starts.
_START_SECONDS = 300.0
# Saving the caller's generators can cost more than a cheap batch, so such batches are loaded in chunks.
_CHUNK_SECONDS = 0.02
_MAX_CHUNK_BATCHES = 128
_ORDER_CHANGED = (
    "The sampler gives another order than before the resume, so this epoch would repeat some samples and "
    "miss others. Make its order depend on the epoch alone: shuffle a copy of its list, not the list "
    "itself. Or go on with the next epoch, by set_epoch."
)
_STREAM_CHANGED = (
    "The stream gives other samples now that it is read again, for a resume or a new worker, so this epoch "
    "would repeat some and miss others. Make its order depend on a seed and the epoch alone. "
    "Or go on with the next epoch, by set_epoch."
)


@dataclass
class LoaderStats:
    """The workers that are running, and totals since the loader was made."""

    workers: int = 0
    restarts: int = 0
    retried: int = 0
    dropped: int = 0
    # Of the latest pass alone.
    dropped_indices: list[Any] = field(default_factory=list)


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
        # torch rejects the workers' settings when there are no workers, so they are not passed on.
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
        # Not given to the sampler, whose order must not depend on how much of earlier epochs was read.
        self.generator = generator
        self.seed = seed
        self.split_by_rank = split_by_rank
        self.on_error = on_error
        self.max_errors = max_errors
        self.prefetch_bytes = prefetch_bytes
        self.max_worker_growth = max_worker_growth
        _check_arguments(self)
        targets = [self.dataset] if self._is_stream else self._samplers
        self._epoch_state = EpochState(next(filter(_has_set_epoch, targets), None), self._is_stream)
        if sampler is None:
            # Lightning tells only a sampler which epoch it is, and may resume with a new loader.
            vars(self.sampler)["set_epoch"] = self._epoch_state.skip_to
        self._stats = LoaderStats()
        self._manager = WorkerManager()
        self._continues_into_next_epoch = False
        is_users_stream = self._is_stream and not isinstance(dataset, ServesMicroBatches)
        self._stream_split = StreamSplit(dataset) if is_users_stream else None

    # "auto" is stored under this same name, where Lightning reads the arguments of its copy of a loader.
    @property
    def num_workers(self) -> int:
        """The number of workers; for "auto", the most that it may use."""
        chosen: int | str = vars(self)["num_workers"]
        if isinstance(chosen, int):
            return chosen
        if isinstance(self.dataset, SeedsItself):
            return 0
        # Only a worker can be timed out.
        ceiling = max(max_auto_workers(), self.timeout > 0)
        return int(min(ceiling, self.shards) if self._is_stream else ceiling)

    @num_workers.setter
    def num_workers(self, value: int) -> None:
        vars(self)["num_workers"] = _parse_num_workers(value)

    @property
    def multiprocessing_context(self) -> Any:
        return self._context

    @multiprocessing_context.setter
    def multiprocessing_context(self, value: str | BaseContext | None) -> None:
        self._context = _parse_context(value)

    @property
    def stats(self) -> LoaderStats:
        """The workers that are running now, and what has been restarted, retried and dropped."""
        self._stats.workers, self._stats.restarts = (
            len(self._manager.pool.workers),
            self._manager.pool.restarts,
        )
        return self._stats

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve this epoch's batches."""
        self._epoch_state.set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch, as plain values."""
        progress = self._epoch_state.state_dict(self._sampler_generators())
        # The seed is not broadcast here, since a script may save on one rank alone.
        seed = self.seed if self.split_by_rank else self._fixed_seed()
        return {**progress, "seed": seed, "layout": self._layout(), "rank": rank_and_world_size()[0]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume from a saved position, with any number of workers."""
        check_state(state, self._layout())
        # Lightning gives every rank the state of the first, whose checksums are of other samples.
        is_of_other_rank = state.get("rank", 0) != rank_and_world_size()[0]
        if is_of_other_rank and not isinstance(self.dataset, ServesMicroBatches):
            state = {**state, "opening": None, "checksums": {}}
        self._epoch_state.load_state_dict(state)
        self.seed = state["seed"]
        # Lightning counts batches and never asks past the last, so what it saves is always in mid-epoch, and
        # the resumed pass must run on into the next. Only the caller's module shows that it is Lightning.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_lightning = caller.startswith(("lightning.pytorch.", "pytorch_lightning."))
        self._continues_into_next_epoch = is_lightning and isinstance(self.dataset, Sized)

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is dropped. Another pass starts them again."""
        if self._manager.owner == os.getpid():
            with self._manager.lock:
                self._manager.stop()

    def __len__(self) -> int:
        if not self.split_by_rank:
            return super().__len__()
        if not self._is_stream:
            return split_length(self._samplers[0], rank_and_world_size()[1])
        samples = len(self.dataset)  # type: ignore[arg-type]
        return batches_per_rank(samples, self.batch_size or 1, rank_and_world_size()[1], self.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = self._get_iterator()
        if self._continues_into_next_epoch and self._epoch_state.resumes_in_mid_epoch:
            return chain(batches, chain.from_iterable([self]))
        return batches

    # A private name of torch's, which some subclasses call.
    def _get_iterator(self) -> "BatchIterator":  # type: ignore[override]
        _check_arguments(self)
        # A forked process must not talk to its parent's workers.
        if self._manager.owner != os.getpid():
            self._manager = WorkerManager()
        is_split = self.split_by_rank or self._epoch_state.target is not None
        pass_id, seed = next(_pass_ids), self._fixed_seed()
        unseeded = self._stream_split.unseeded_by_epoch() if self._stream_split else None
        options = IteratorOptions(
            epoch_info=partial(self._epoch_info, pass_id, seed, unseeded),
            sampler=self._samplers[0],
            sampler_generators=self._sampler_generators(),
            length=self.__len__,
            in_order=self.in_order,
            timeout=self.timeout,
            max_errors=self.max_errors,
            pinner=make_pinner() if self.pin_memory else None,
            keep_ranks_in_step=is_split and rank_and_world_size()[1] > 1,
        )
        worker_options = self._worker_options()
        with self._manager.lock:
            if self._is_stream:
                self._warn_of_unused_workers()
            self._manager.open(worker_options)
        return BatchIterator(options, worker_options, self._manager, self._epoch_state, self._stats)

    def _warn_of_unused_workers(self) -> None:
        if vars(self)["num_workers"] != "auto" and self.num_workers > self.shards == 1:
            hint = f"If it splits itself by get_worker_info(), pass shards={self.num_workers}."
            problem = "An IterableDataset has one reader, so it uses one worker"
            self._manager.log_once("shards", f"{problem}. {hint}")

    def _worker_options(self) -> WorkerOptions:
        auto, context = vars(self)["num_workers"] == "auto", self.multiprocessing_context
        # Loading here takes over the global generators, which from a side thread would disturb the main one.
        may_load_here = threading.current_thread() is threading.main_thread()
        needs_workers = self._is_stream or self.worker_init_fn is not None or self.timeout > 0
        return WorkerOptions(
            LoaderJob(self.dataset, self.collate_fn, self.worker_init_fn),
            method=context.get_start_method() if context else default_start_method(),
            max_workers=min(self.num_workers, self.shards) if self._is_stream else self.num_workers,
            adaptive=auto and may_load_here and not (needs_workers or isinstance(self.dataset, SeedsItself)),
            round_robin=self._is_stream or (self.in_order and not auto),
            prefetch_factor=max(1, 2 if self.prefetch_factor is None else self.prefetch_factor),
            prefetch_bytes=self.prefetch_bytes,
            max_growth=self.max_worker_growth,
            needs_copy=self.shards > 1,
        )

    def _epoch_info(
        self, pass_id: int, seed: int, unseeded: Callable[[int], Any] | None, epoch: int
    ) -> EpochInfo:
        rank, ranks = rank_and_world_size()
        split = self.split_by_rank and ranks > 1
        return EpochInfo(
            pass_id=pass_id,
            seed=seed,
            epoch=epoch,
            rank=rank,
            ranks=ranks,
            split=split,
            batched=self.batch_sampler is not None,
            batch_size=self.batch_size or 1,
            drop_last=self.drop_last,
            on_error=self.on_error,
            shards=self.shards if self._is_stream else 0,
            # 30 bits, so that it can be added to and still seed numpy.
            worker_seed=derive_seed(seed, epoch, 0 if split and self._is_stream else rank, "workers") >> 34,
            grad_enabled=torch.is_grad_enabled(),
            unseeded=unseeded(epoch) if unseeded else None,
        )

    def _fixed_seed(self) -> int:
        """The loader's seed, drawn on first use if none was given."""
        if self.seed is None:
            device = self.generator.device if self.generator else "cpu"
            seeds = [int(torch.randint(2**63 - 1, (), generator=self.generator, device=device))]
            if self.split_by_rank and rank_and_world_size()[1] > 1:
                wait_at_exit()
                dist.broadcast_object_list(seeds)
            self.seed = seeds[0]
        return int(self.seed)

    @property
    def _is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def _samplers(self) -> list[Any]:
        """The sampler and batch sampler. The one that gives each batch's indices comes first."""
        samplers = self.batch_sampler, getattr(self.batch_sampler, "sampler", None), self.sampler
        return [sampler for sampler in samplers if sampler is not None]

    def _sampler_generators(self) -> Generators:
        seeds_itself = isinstance(self._samplers[0], SeedsItself)
        return Generators([] if seeds_itself else [("sampler", self._samplers[0])], but_not=self.dataset)

    def _layout(self) -> dict[str, Any]:
        """The settings that must stay the same to resume in mid-epoch. The keys are stored."""
        try:
            size = None if self._is_stream else len(self.dataset)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            size = None
        is_split = self.split_by_rank or any(isinstance(one, DistributedSampler) for one in self._samplers)
        return {
            "len(dataset)": size,
            "batch_size": getattr(self.batch_sampler, "batch_size", None),
            "shards": self.shards,
            "the number of ranks": rank_and_world_size()[1] if is_split else None,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_manager"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _manager=WorkerManager())

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":
            hint = "To keep it, leave it out of prepare(), and make it with split_by_rank=True."
            warnings.warn(f"Accelerate's prepare() swaps this loader for a stock one. {hint}", stacklevel=2)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def worker_manager_of(loader: PlatformAgnosticDataLoader[Any]) -> WorkerManager:
    """A loader's WorkerManager, for code that measures it."""
    return loader._manager


class IteratorOptions(NamedTuple):
    """The loader's settings for one pass, apart from those in WorkerOptions."""

    epoch_info: Callable[[int], EpochInfo]
    sampler: Any
    sampler_generators: Generators
    length: Callable[[], int]
    in_order: bool
    timeout: float
    max_errors: int
    pinner: Pinner | None
    keep_ranks_in_step: bool


class BatchIterator:
    """One pass over the loader: requests batches ahead, has them loaded, and delivers them in order."""

    def __init__(
        self,
        options: IteratorOptions,
        worker_options: WorkerOptions,
        manager: WorkerManager,
        epoch_state: EpochState,
        stats: LoaderStats,
    ) -> None:
        self._options, self._worker_options, self._manager = options, worker_options, manager
        self._epoch_state, self._stats = epoch_state, stats
        # The batches that have been requested but not delivered, in order.
        self._window: deque[PendingBatch] = deque()
        self._remaining: Iterator[PendingBatch] | None = None
        self._progress = EpochProgress(0)
        self._ended_shards: set[int] = set()
        self._total = math.inf
        self._returned_at: float | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._options.length()

    def __next__(self) -> Any:
        with self._manager.lock:
            if self._returned_at is not None:
                self._manager.load_times.steps.append(time.perf_counter() - self._returned_at)
            elif self._remaining is None:
                self._begin()
            while (pending := self._next_finished()) is not None:
                batch = self._deliver(pending)
                if _is_real(batch):
                    self._returned_at = time.perf_counter()
                    return self._options.pinner.result(batch) if self._options.pinner else batch
            self._epoch_state.finish(self._progress)
            self._worker_options.ended = True
            raise StopIteration

    def _begin(self) -> None:
        """Choose the epoch. This waits for the first `next`, since Lightning calls set_epoch after iter()."""
        options = self._options
        self._progress = self._epoch_state.begin(options.sampler_generators, options.keep_ranks_in_step)
        self._stats.dropped_indices = []
        info = options.epoch_info(self._progress.epoch)
        self._remaining = _pending_batches(
            options, info, self._progress, self._epoch_state, self._ended_shards
        )
        if self._worker_options.adaptive and hasattr(options.sampler, "__len__"):
            try:
                self._total = options.length()
            except (TypeError, NotImplementedError):
                self._total = math.inf

    def _next_finished(self) -> PendingBatch | None:
        """Wait for the next batch's result, or load it here. None at the end of the epoch."""
        window, pool = self._window, self._manager.pool
        if window and type(window[0].result) is LoadedBatch and not pool.workers:
            return window.popleft()
        asked_at = time.monotonic()
        try:
            self._collect(0)
            while (pending := self._first_finished()) is None:
                with_workers = self._assign_to_workers()
                if not window and not self._request_more(1):
                    return None
                if window[0].worker is not None:
                    self._collect(min(_POLL_SECONDS, self._options.timeout or math.inf))
                    self._check_timeout(asked_at)
                elif window[0].result is None and not with_workers:
                    self._load_in_main_process()
            window.remove(pending)
            if pool.workers:
                self._assign_to_workers()
        except BaseException:
            # Ctrl+C may have cut a message in half. The next batch that is asked for starts new workers.
            pool.stop(at_once=True)
            raise
        return pending

    def _first_finished(self) -> PendingBatch | None:
        for pending in islice(self._window, 1 if self._options.in_order else None):
            if isinstance(pending.result, WorkerRefusal):
                self._manager.disable_workers(pending.result)
                pending.result = None
            elif isinstance(pending.result, WorkerException):
                self._handle_worker_exception(pending)
            if pending.result is not None:
                return pending
        return None

    def _handle_worker_exception(self, pending: PendingBatch) -> None:
        error = pending.result = pending.result.rebuild()
        # The user did not ask for workers, and some code can't run in one: after a fork, CUDA can't.
        if self._worker_options.adaptive and not self._manager.workers_have_loaded:
            self._manager.main_fetcher_for(self._worker_options).load([pending])
            if isinstance(pending.result, LoadedBatch):
                reason = f"a worker raised {error!r} on a batch that loads here"
                self._manager.disable_workers(WorkerRefusal(reason))

    def _request_more(self, number: int) -> bool:
        """Add up to `number` batches to the window. Returns whether there were any."""
        assert self._remaining is not None
        before = len(self._window)
        self._window.extend(islice(self._remaining, max(0, number)))
        return len(self._window) > before

    def _assign_to_workers(self) -> bool:
        """Keep the workers busy. Returns whether there are any."""
        manager, worker_options = self._manager, self._worker_options
        workers = manager.workers_for(worker_options, self._total - self._progress.position)
        if not workers:
            return False
        ahead = worker_options.batches_ahead(len(workers), manager.load_times.batch_bytes)
        self._request_more(ahead - len(self._window))
        for pending in self._window:
            if pending.result is None and pending.worker is None:
                manager.assign(pending, worker_options, workers)
        return True

    def _collect(self, seconds: float) -> None:
        """Take in the workers' results, waiting up to `seconds` for one."""
        manager, pinner = self._manager, self._options.pinner
        for pending, cost, size in manager.pool.collect(seconds) if manager.pool.workers else ():
            result = pending.result
            if isinstance(result, LoadedBatch) and _is_real(result.batch):
                manager.workers_have_loaded = True
                if manager.mismatch_risk and not self._matches_main_process(pending):
                    return
                manager.load_times.record(cost, 1, size)
                if pinner:
                    pending.result = result._replace(batch=pinner.start(result.batch))

    def _matches_main_process(self, pending: PendingBatch) -> bool:
        """Load a worker's batch again here. If the two differ, stop using workers."""
        manager, request = self._manager, pending.request
        mismatch_risk, manager.mismatch_risk = manager.mismatch_risk, ""
        if request.info.shards or threading.current_thread() is not threading.main_thread():
            return True

        def load_here() -> list[Any]:
            manager.main_fetcher_for(self._worker_options).load([again := PendingBatch(request, {})])
            return [copy.deepcopy(again.result.batch)] if isinstance(again.result, LoadedBatch) else []

        found = batch_differences(first, [pending.result.batch]) if (first := load_here()) else {}
        # A value that differs between two readings here says nothing about the worker.
        unrepeatable = batch_differences(first, load_here()) if found else {}
        for place in sorted(found.keys() - unrepeatable.keys()):
            manager.disable_workers(WorkerRefusal(f"{place} {found[place]}. {mismatch_risk}"))
            for waiting in self._window:
                if not isinstance(waiting.result, BaseException):
                    waiting.result = None
            return False
        return True

    def _load_in_main_process(self) -> None:
        """Load the next batch, or a chunk of them if they are very cheap."""
        options, pace, window = self._worker_options, self._manager.load_times, self._window
        fetcher, chunk = self._manager.main_fetcher_for(options), 1
        may_chunk = options.adaptive and fetcher.may_run_ahead
        if may_chunk and pace.cost and pace.too_cheap_to_send(using_workers=False):
            fitting = options.max_bytes // max(1, pace.batch_bytes)
            chunk = max(1, min(int(_CHUNK_SECONDS / pace.cost), fitting, _MAX_CHUNK_BATCHES))
            self._request_more(chunk - len(window))
        batches = [one for one in islice(window, chunk) if one.result is None and one.worker is None]
        seconds = fetcher.load(batches)
        if options.adaptive and isinstance(result := batches[0].result, LoadedBatch):
            pace.record(seconds, len(batches), array_bytes(result.batch))

    def _check_timeout(self, asked_at: float) -> None:
        request, timeout = self._window[0].request, self._options.timeout
        if timeout and (worker := self._window[0].worker):
            waited = time.monotonic() - max(asked_at, worker.last_seen)
            if waited > timeout + (0 if worker.ready else _START_SECONDS):
                hint = "Raise timeout, or load it with num_workers=0 to see where it waits."
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds, on {request}. {hint}")

    def _deliver(self, pending: PendingBatch) -> Any:
        """Raise a batch's error, or record the new position and return the batch."""
        result, request, progress = pending.result, pending.request, self._progress
        # Break the cycle: an error's traceback refers to `pending`.
        pending.result = None
        if isinstance(result, StopIteration):
            # Raised from here, it would look like the end of the epoch.
            raise RuntimeError(f"The data code raised StopIteration on {request}.") from result
        if isinstance(result, BaseException):
            raise result
        if result.failures:
            self._count_failures(result.failures, result.batch is EmptyBatch, request)
        if result.stream:
            self._check_stream(result.stream, request)
        if result.batch is EndOfStream:
            self._ended_shards.add(request.shard)
        if request.number == 0:
            progress.opening = request.checksum
        self._epoch_state.current, self._manager.latest_cost = progress, result.cost
        progress.sampler_now = pending.sampler_states
        if self._options.in_order and not progress.ahead:
            progress.position = request.number + 1
        else:
            delivered = [*progress.ahead, request.number]
            progress.position = self._window[0].request.number if self._window else request.number + 1
            progress.ahead = [number for number in delivered if number >= progress.position]
        return result.batch

    def _check_stream(self, status: StreamStatus, request: BatchRequest) -> None:
        """Raise if a stream that was read again from its start gave other samples."""
        checksums, shard = self._progress.checksums, str(request.shard)
        if status.skipped and shard in checksums and not status.skipped.matches(Checksum(*checksums[shard])):
            raise InputError(_STREAM_CHANGED)
        checksums[shard] = list(status.checksum)
        self._manager.has_changed_stream |= status.has_changed

    def _count_failures(self, failures: list[tuple[Any, str]], is_empty: bool, request: BatchRequest) -> None:
        """Log the samples that were skipped or retried, and raise once there are too many."""
        allowed = self._options.max_errors - self._progress.errors
        if len(failures) > allowed:
            index, error = failures[max(0, allowed)]
            problem = f"More than max_errors={self._options.max_errors} samples failed in this epoch"
            raise RuntimeError(f"{problem}; sample {index} with {error}. Fix the data, or raise max_errors.")
        if is_empty and request.info.ranks > 1:
            problem = f"Every sample of {request} failed, the first with {failures[0][1]}"
            effect = "With no batch here, the other ranks would wait for ever"
            raise RuntimeError(f"{problem}. {effect}. Fix the data.")
        self._progress.errors += len(failures)
        skips = request.info.on_error == "skip"
        for index, error in failures:
            log.warning("Sample %s was %s after %s", index, "skipped" if skips else "loaded again", error)
        if skips:
            self._stats.dropped += len(failures)
            self._stats.dropped_indices += [index for index, _ in failures]
        else:
            self._stats.retried += len(failures)


def _pending_batches(
    options: IteratorOptions,
    info: EpochInfo,
    progress: EpochProgress,
    epoch_state: EpochState,
    ended_shards: set[int],
) -> Iterator[PendingBatch]:
    """Yield the batches that remain in this epoch.

    Not a method, whose frame would put the iterator in a reference cycle and so keep the workers alive.
    """
    generators, start, done = options.sampler_generators, progress.position, set(progress.ahead)
    stream_batches = zip(count(start), repeat(None))
    numbered = stream_batches if info.shards else sampler_batches(options.sampler, info, start)
    states, number = progress.sampler_start, start - 1
    try:
        for number, indices in numbered:
            if number < start:
                if progress.opening not in (None, BatchRequest(info, 0, indices).checksum):
                    raise InputError(_ORDER_CHANGED)
                continue
            if states:
                states = epoch_state.sampler_prefetched = generators.states()
            if info.shards and len(ended_shards) == info.shards:
                break
            if number not in done and not (ended_shards and number % info.shards in ended_shards):
                yield PendingBatch(BatchRequest(info, number, indices), states)
    except Exception as error:
        # The sampler's error is raised in its turn, after the batches before it.
        failed = PendingBatch(BatchRequest(info, number + 1, ()), states)
        failed.result = error
        yield failed
    epoch_state.sampler_prefetched = generators.states()


def _is_real(batch: Any) -> bool:
    return batch is not EndOfStream and batch is not EmptyBatch


def _check_arguments(loader: Any) -> None:
    for name, (minimum, optional) in _INT_ARGUMENTS.items():
        value = getattr(loader, name)
        if not ((optional and value is None) or (_is_int(name, value) and value >= minimum)):
            raise ValueError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")
    if not (loader.seed is None or isinstance(loader.seed, Integral)):
        raise ValueError(f"seed must be a whole number or None, not {loader.seed!r}.")
    if loader.on_error not in ("raise", "skip", "retry"):
        raise ValueError(f"on_error must be 'raise', 'skip' or 'retry', not {loader.on_error!r}.")
    is_stream = isinstance(loader.dataset, IterableDataset)
    if is_stream and loader.on_error != "raise":
        problem = f"on_error={loader.on_error!r} needs a map-style dataset"
        raise ValueError(f"{problem}: a stream that has raised can't go on. Catch the error inside __iter__.")
    if not is_stream and loader.shards != 1:
        raise ValueError("shards is for an IterableDataset. Remove it: any worker can load any index.")
    if loader.split_by_rank and any(isinstance(sampler, DistributedSampler) for sampler in loader._samplers):
        problem = "split_by_rank=True would split again what the sampler has split among the ranks"
        raise ValueError(f"{problem}. Remove it. (Lightning adds such a sampler by itself.)")


def _parse_num_workers(value: Any) -> int | str:
    if isinstance(value, Integral) and int(value) >= 0:
        return int(value)
    if isinstance(value, str) and value == "auto":
        return value
    raise ValueError(f"num_workers must be 'auto' or a non-negative whole number, not {value!r}.")


def _parse_context(value: Any) -> BaseContext | None:
    if isinstance(value, str):
        if value not in (methods := multiprocessing.get_all_start_methods()):
            choices = f"This system has {', '.join(methods)}; None takes its default."
            raise ValueError(f"multiprocessing_context can't be {value!r}. {choices}")
        return multiprocessing.get_context(value)
    if value is None or isinstance(value, BaseContext):
        return value
    raise TypeError(f"multiprocessing_context must be a start method's name or a context, not {value!r}.")


def _is_int(name: str, value: Any) -> bool:
    # A number of bytes is often written as 2e9.
    in_bytes = name in ("prefetch_bytes", "max_worker_growth")
    return isinstance(value, Integral) or (in_bytes and isinstance(value, float) and value.is_integer())


def _has_set_epoch(value: Any) -> bool:
    """Whether it has a set_epoch of its own, and not the one that a loader gives its default sampler."""
    method = getattr(value, "set_epoch", None)
    return callable(method) and not isinstance(getattr(method, "__self__", None), EpochState)
