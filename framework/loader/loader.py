"""A DataLoader whose batches depend on the seed and the epoch alone."""

import operator
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain, count
from multiprocessing.context import BaseContext
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from framework.host.children import default_start_method
from framework.loader.arguments import check_arguments, context_of, worker_count
from framework.loader.batches import Batches, Request, Stats
from framework.loader.crew import Crew, Shift
from framework.loader.generators import Generators
from framework.loader.group import place, wait_at_exit
from framework.loader.keys import SelfKeyed, ServesShards, key
from framework.loader.orders import Terms, batches_per_rank, split_length
from framework.loader.pinning import pinner
from framework.loader.reader import Job
from framework.loader.sizing import auto_ceiling
from framework.loader.stream_splits import StreamSplit
from framework.loader.timeline import Timeline, check_state

Sample = TypeVar("Sample")
_passes = count()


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
        self._timeline = Timeline(next(filter(_has_set_epoch, followers), None), self._streams)
        if sampler is None:
            # Lightning tells only a sampler which epoch it is, and may resume with a new loader.
            vars(self.sampler)["set_epoch"] = self._timeline.skip_to
        self._stats = Stats()
        self._crew = Crew()
        self._runs_on = False
        is_users_stream = self._streams and not isinstance(dataset, ServesShards)
        self._split = StreamSplit(dataset) if is_users_stream else None

    # "auto" is stored under this same name, where Lightning reads the arguments of its copy of a loader.
    @property
    def num_workers(self) -> int:
        """For "auto", the most that it may use."""
        chosen: int | str = vars(self)["num_workers"]
        if isinstance(chosen, int):
            return chosen
        if isinstance(self.dataset, SelfKeyed):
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
    def stats(self) -> Stats:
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
        return {**progress, "seed": seed, "layout": self._layout(), "rank": place()[0]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place, with any number of workers."""
        check_state(state, self._layout())
        # Lightning gives every rank the state of the first, whose checksums are of other samples.
        if state.get("rank", 0) != place()[0] and not isinstance(self.dataset, ServesShards):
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
            return split_length(self._samplers[0], place()[1])
        samples = len(self.dataset)  # type: ignore[arg-type]
        return batches_per_rank(samples, self.batch_size or 1, place()[1], self.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = self._get_iterator()
        if self._runs_on and self._timeline.resumes_in_mid_epoch:
            return chain(batches, chain.from_iterable([self]))
        return batches

    # Under torch's name for it, which some subclasses call.
    def _get_iterator(self) -> Batches:  # type: ignore[override]
        check_arguments(self)
        # A forked process must not talk to its parent's workers.
        if self._crew.owner != os.getpid():
            self._crew = Crew()
        divided = self.split_by_rank or self._timeline.follower is not None
        request = Request(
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
            in_step_with_ranks=divided and place()[1] > 1,
        )
        shift = self._shift()
        with self._crew.lock:
            if self._streams:
                self._say_how_streams_differ()
            self._crew.open(shift)
        return Batches(request, shift, self._crew, self._timeline, self._stats)

    def _say_how_streams_differ(self) -> None:
        if vars(self)["num_workers"] != "auto" and self.num_workers > self.shards == 1:
            cure = f"If it splits itself by get_worker_info(), pass shards={self.num_workers}."
            self._crew.say("shards", f"An IterableDataset has one reader, so it uses one worker. {cure}")

    def _shift(self) -> Shift:
        auto, context = vars(self)["num_workers"] == "auto", self.multiprocessing_context
        # Loading here takes over the global generators, which from a side thread would disturb the main one.
        may_load_here = threading.current_thread() is threading.main_thread()
        needs_workers = self._streams or self.worker_init_fn is not None or self.timeout > 0
        return Shift(
            Job(self.dataset, self.collate_fn, self.worker_init_fn),
            method=context.get_start_method() if context else default_start_method(),
            most_workers=min(self.num_workers, self.shards) if self._streams else self.num_workers,
            elastic=auto and may_load_here and not needs_workers and not isinstance(self.dataset, SelfKeyed),
            in_turn=self._streams or (self.in_order and not auto),
            prefetch_factor=max(1, 2 if self.prefetch_factor is None else self.prefetch_factor),
            prefetch_bytes=self.prefetch_bytes,
            most_growth=self.max_worker_growth,
            private=self.shards > 1,
        )

    def _terms(self, serial: int, seed: int, unseeded: Callable[[int], Any] | None, epoch: int) -> Terms:
        rank, ranks = place()
        split = self.split_by_rank and ranks > 1
        # 30 bits, so that it can be added to and still seed numpy.
        worker_seed = key(seed, epoch, 0 if split and self._streams else rank, "workers") >> 34
        batching = self.batch_sampler is not None, self.batch_size or 1, self.drop_last
        shards = self.shards if self._streams else 0
        in_workers = worker_seed, torch.is_grad_enabled(), unseeded and unseeded(epoch)
        return Terms(serial, seed, epoch, rank, ranks, split, *batching, self.on_error, shards, *in_workers)

    def _fixed_seed(self) -> int:
        if self.seed is None:
            device = self.generator.device if self.generator else "cpu"
            seeds = [int(torch.randint(2**63 - 1, (), generator=self.generator, device=device))]
            if self.split_by_rank and place()[1] > 1:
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
        keyed = isinstance(self._samplers[0], SelfKeyed)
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
            "the number of ranks": place()[1] if divided else None,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_crew"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _crew=Crew())

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":
            cure = "To keep it, leave it out of prepare(), and make it with split_by_rank=True."
            warnings.warn(f"Accelerate's prepare() swaps this loader for a stock one. {cure}", stacklevel=2)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def crew_of(loader: PlatformAgnosticDataLoader[Any]) -> Crew:
    """For the trainer, which measures it."""
    return loader._crew


def _has_set_epoch(value: Any) -> bool:
    """Of its own: another loader's default sampler has that loader's."""
    method = getattr(value, "set_epoch", None)
    return callable(method) and not isinstance(getattr(method, "__self__", None), Timeline)
