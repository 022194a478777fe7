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
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count, islice, repeat
from multiprocessing.context import BaseContext
from numbers import Integral
from typing import Any, Literal, Self, TypeVar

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
from framework.loader.samplers import check_int
from framework.loader.shared_memory import make_pinner
from framework.loader.streams import StreamSplit, StreamStatus
from framework.loader.tree import Checksum, batch_differences
from framework.loader.workers import WorkerManager, WorkerOptions, array_bytes, max_auto_workers

log = logging.getLogger("crosstrain")

Sample = TypeVar("Sample")
_pass_ids = count()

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
        self.num_workers = num_workers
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
    def num_workers(self, value: Any) -> None:
        is_count = isinstance(value, Integral) and int(value) >= 0
        if not (is_count or (isinstance(value, str) and value == "auto")):
            raise ValueError(f"num_workers must be 'auto' or a non-negative whole number, not {value!r}.")
        vars(self)["num_workers"] = int(value) if is_count else value

    @property
    def multiprocessing_context(self) -> Any:
        return self._context

    @multiprocessing_context.setter
    def multiprocessing_context(self, value: str | BaseContext | None) -> None:
        if not isinstance(value, str | BaseContext | None):
            wanted = "a start method's name or a context"
            raise TypeError(f"multiprocessing_context must be {wanted}, not {value!r}.")
        if isinstance(value, str) and value not in (methods := multiprocessing.get_all_start_methods()):
            choices = f"This system has {', '.join(methods)}; None takes its default."
            raise ValueError(f"multiprocessing_context can't be {value!r}. {choices}")
        self._context = multiprocessing.get_context(value) if isinstance(value, str) else value

    @property
    def stats(self) -> LoaderStats:
        """The workers that are running now, and what has been restarted, retried and dropped."""
        self._stats.workers = len(self._manager.pool.workers)
        self._stats.restarts = self._manager.pool.restarts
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
        batches = BatchIterator(self)
        is_auto = vars(self)["num_workers"] == "auto"
        with self._manager.lock:
            if self._is_stream and not is_auto and self.num_workers > self.shards == 1:
                hint = f"If it splits itself by get_worker_info(), pass shards={self.num_workers}."
                problem = "An IterableDataset has one reader, so it uses one worker"
                self._manager.log_once("shards", f"{problem}. {hint}")
            self._manager.open(batches.worker_options)
        return batches

    def _worker_options(self) -> WorkerOptions:
        auto, context = vars(self)["num_workers"] == "auto", self.multiprocessing_context
        # Loading here takes over the global generators, which from a side thread would disturb the main one.
        may_load_here = threading.current_thread() is threading.main_thread()
        needs_workers = self._is_stream or self.worker_init_fn is not None or self.timeout > 0
        max_workers = min(self.num_workers, self.shards) if self._is_stream else self.num_workers
        return WorkerOptions(
            LoaderJob(self.dataset, self.collate_fn, self.worker_init_fn),
            method=context.get_start_method() if context else default_start_method(),
            max_workers=max_workers,
            adaptive=auto and may_load_here and not (needs_workers or isinstance(self.dataset, SeedsItself)),
            round_robin=self._is_stream or (self.in_order and not auto),
            prefetch_factor=max(1, 2 if self.prefetch_factor is None else self.prefetch_factor),
            prefetch_bytes=self.prefetch_bytes,
            max_growth=self.max_worker_growth,
            needs_copy=self.shards > 1 or max_workers > 0,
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
        return Generators([] if seeds_itself else [("sampler", self._samplers[0])], exclude=self.dataset)

    def _layout(self) -> dict[str, Any]:
        """The settings that must stay the same to resume in mid-epoch. The keys are stored."""
        size = None
        with suppress(TypeError, NotImplementedError):
            size = None if self._is_stream else len(self.dataset)  # type: ignore[arg-type]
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


class BatchIterator:
    """One pass over the loader: requests batches ahead, has them loaded, and delivers them in order."""

    def __init__(self, loader: PlatformAgnosticDataLoader[Any]) -> None:
        self._loader, self._manager, self._epoch_state = loader, loader._manager, loader._epoch_state
        self._pass_id, self._seed = next(_pass_ids), loader._fixed_seed()
        self._unseeded = loader._stream_split.unseeded_by_epoch() if loader._stream_split else None
        self._sampler, self._generators = loader._samplers[0], loader._sampler_generators()
        self._in_order, self._timeout, self._max_errors = loader.in_order, loader.timeout, loader.max_errors
        self._pinner = make_pinner() if loader.pin_memory else None
        is_split = loader.split_by_rank or self._epoch_state.target is not None
        self._keep_ranks_in_step = is_split and rank_and_world_size()[1] > 1
        self.worker_options = loader._worker_options()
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
        return len(self._loader)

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
                    return self._pinner.result(batch) if self._pinner else batch
            self._epoch_state.finish(self._progress)
            self.worker_options.ended = True
            raise StopIteration

    def _begin(self) -> None:
        """Choose the epoch. This waits for the first `next`, since Lightning calls set_epoch after iter()."""
        self._progress = progress = self._epoch_state.begin(self._generators, self._keep_ranks_in_step)
        self._loader._stats.dropped_indices = []
        info = self._epoch_info(progress.epoch)
        self._remaining = _pending_batches(
            self._sampler, self._generators, info, progress, self._epoch_state, self._ended_shards
        )
        if self.worker_options.adaptive and hasattr(self._sampler, "__len__"):
            with suppress(TypeError, NotImplementedError):
                self._total = len(self._loader)

    def _epoch_info(self, epoch: int) -> EpochInfo:
        loader, is_stream = self._loader, self._loader._is_stream
        rank, ranks = rank_and_world_size()
        split = loader.split_by_rank and ranks > 1
        return EpochInfo(
            pass_id=self._pass_id,
            seed=self._seed,
            epoch=epoch,
            rank=rank,
            ranks=ranks,
            split=split,
            batched=loader.batch_sampler is not None,
            batch_size=loader.batch_size or 1,
            drop_last=loader.drop_last,
            on_error=loader.on_error,
            shards=loader.shards if is_stream else 0,
            # 30 bits, so that it can be added to and still seed numpy.
            worker_seed=derive_seed(self._seed, epoch, 0 if split and is_stream else rank, "workers") >> 34,
            grad_enabled=torch.is_grad_enabled(),
            unseeded=self._unseeded(epoch) if self._unseeded else None,
        )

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
                    self._collect(min(_POLL_SECONDS, self._timeout or math.inf))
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
        for pending in islice(self._window, 1 if self._in_order else None):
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
        if self.worker_options.adaptive and not self._manager.workers_have_loaded:
            self._manager.main_fetcher_for(self.worker_options).load([pending])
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
        manager, worker_options = self._manager, self.worker_options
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
        manager = self._manager
        for pending, cost, size in manager.pool.collect(seconds) if manager.pool.workers else ():
            result = pending.result
            if isinstance(result, LoadedBatch) and _is_real(result.batch):
                manager.workers_have_loaded = True
                if manager.mismatch_risk and not self._matches_main_process(pending):
                    return
                manager.load_times.record(cost, 1, size)
                if self._pinner:
                    pending.result = result._replace(batch=self._pinner.start(result.batch))

    def _matches_main_process(self, pending: PendingBatch) -> bool:
        """Load a worker's batch again here. If the two differ, stop using workers."""
        manager, request = self._manager, pending.request
        mismatch_risk, manager.mismatch_risk = manager.mismatch_risk, ""
        if request.info.shards or threading.current_thread() is not threading.main_thread():
            return True

        def load_here() -> list[Any]:
            manager.main_fetcher_for(self.worker_options).load([again := PendingBatch(request, {})])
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
        options, times, window = self.worker_options, self._manager.load_times, self._window
        fetcher, chunk = self._manager.main_fetcher_for(options), 1
        may_chunk = options.adaptive and fetcher.may_run_ahead
        if may_chunk and times.cost and times.too_cheap_to_send(using_workers=False):
            fitting = options.max_bytes // max(1, times.batch_bytes)
            chunk = max(1, min(int(_CHUNK_SECONDS / times.cost), fitting, _MAX_CHUNK_BATCHES))
            self._request_more(chunk - len(window))
        batches = [one for one in islice(window, chunk) if one.result is None and one.worker is None]
        seconds = fetcher.load(batches)
        if options.adaptive and isinstance(result := batches[0].result, LoadedBatch):
            times.record(seconds, len(batches), array_bytes(result.batch))

    def _check_timeout(self, asked_at: float) -> None:
        request, timeout = self._window[0].request, self._timeout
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
        if self._in_order and not progress.ahead:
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
        allowed = self._max_errors - self._progress.errors
        if len(failures) > allowed:
            index, error = failures[max(0, allowed)]
            problem = f"More than max_errors={self._max_errors} samples failed in this epoch"
            raise RuntimeError(f"{problem}; sample {index} with {error}. Fix the data, or raise max_errors.")
        if is_empty and request.info.ranks > 1:
            problem = f"Every sample of {request} failed, the first with {failures[0][1]}"
            effect = "With no batch here, the other ranks would wait for ever"
            raise RuntimeError(f"{problem}. {effect}. Fix the data.")
        self._progress.errors += len(failures)
        stats, skips = self._loader._stats, request.info.on_error == "skip"
        for index, error in failures:
            log.warning("Sample %s was %s after %s", index, "skipped" if skips else "loaded again", error)
        if skips:
            stats.dropped += len(failures)
            stats.dropped_indices += [index for index, _ in failures]
        else:
            stats.retried += len(failures)


def _pending_batches(
    sampler: Any,
    generators: Generators,
    info: EpochInfo,
    progress: EpochProgress,
    epoch_state: EpochState,
    ended_shards: set[int],
) -> Iterator[PendingBatch]:
    """Yield the batches that remain in this epoch.

    Not a method, whose frame would put the iterator in a reference cycle and so keep the workers alive.
    """
    start, done = progress.position, set(progress.ahead)
    stream_batches = zip(count(start), repeat(None))
    numbered = stream_batches if info.shards else sampler_batches(sampler, info, start)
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
        yield PendingBatch(BatchRequest(info, number + 1, ()), states, result=error)
    epoch_state.sampler_prefetched = generators.states()


def _is_real(batch: Any) -> bool:
    return batch is not EndOfStream and batch is not EmptyBatch


def _check_arguments(loader: Any) -> None:
    if loader.prefetch_factor is not None:
        check_int("prefetch_factor", loader.prefetch_factor, minimum=0)
    check_int("shards", loader.shards)
    check_int("max_errors", loader.max_errors, minimum=0)
    for name in "prefetch_bytes", "max_worker_growth":
        size = getattr(loader, name)
        # A number of bytes is often written as 2e9.
        if not (size is None or (isinstance(size, float) and size.is_integer() and size > 0)):
            check_int(name, size)
    if not (loader.seed is None or isinstance(loader.seed, Integral)):
        raise ValueError(f"seed must be a whole number or None, not {loader.seed!r}.")
    if loader.on_error not in ("raise", "skip", "retry"):
        raise ValueError(f"on_error must be 'raise', 'skip' or 'retry', not {loader.on_error!r}.")
    if loader._is_stream and loader.on_error != "raise":
        problem = f"on_error={loader.on_error!r} needs a map-style dataset"
        raise ValueError(f"{problem}: a stream that has raised can't go on. Catch the error inside __iter__.")
    if not loader._is_stream and loader.shards != 1:
        raise ValueError("shards is for an IterableDataset. Remove it: any worker can load any index.")
    if loader.split_by_rank and any(isinstance(sampler, DistributedSampler) for sampler in loader._samplers):
        problem = "split_by_rank=True would split again what the sampler has split among the ranks"
        raise ValueError(f"{problem}. Remove it. (Lightning adds such a sampler by itself.)")


def _has_set_epoch(value: Any) -> bool:
    """Whether it has a set_epoch of its own, and not the one that a loader gives its default sampler."""
    method = getattr(value, "set_epoch", None)
    return callable(method) and not isinstance(getattr(method, "__self__", None), EpochState)
