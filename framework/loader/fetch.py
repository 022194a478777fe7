"""Loads one batch, in the same way in a worker and in the main process."""

import copy
import re
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, default_collate
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from framework.host.errors import InputError
from framework.host.resources import Stopwatch, ThreadTime
from framework.loader.epochs import BatchRequest, EndOfStream, EpochInfo, note_sample
from framework.loader.pickling import LoaderJob
from framework.loader.rng import (
    KINDS,
    NONE,
    Generators,
    SeedsItself,
    ServesMicroBatches,
    derive_seed,
    gpus_generator,
)
from framework.loader.streams import StreamShard, StreamStatus
from framework.loader.tree import PLAIN, batch_differences, children_of, entry_count

MOST_TRIED_AS_USUAL = 3

MOST_DEPTH, MOST_PARTS, MOST_ENTRIES, MOST_BYTES = 8, 2000, 64, 2**24
_NOT_DATA = (type, FunctionType, ModuleType, torch.nn.Module, *KINDS)
State = dict[str, Any]

# Of each copy of a dataset, and of each batch.
SAMPLES_WATCHED, BATCHES_WATCHED, ROWS_WATCHED, ROWS_TRIED = 32, 8, 16, 4

PAUSES_BEFORE_RETRIES = (0.0, 0.1, 1.0)
MOST_OPEN_STREAMS = 4


def fast_collate_for(collate: Any) -> Any:
    """`collate`, or a function that gives the same sooner. On cheap batches, that pays for the seeding."""
    registered = torch_collate.default_collate_fn_map
    untouched = registered[Tensor] is torch_collate.collate_tensor_fn and tuple not in registered
    return _collate_tuples if collate is default_collate and untouched else collate


def _collate_tuples(samples: Any) -> Any:
    if type(samples[0]) is tuple:
        try:
            return [_column(column) for column in zip(*samples, strict=True)]
        except Exception:
            pass  # torch words the error
    return default_collate(samples)


def _column(values: tuple[Any, ...]) -> Any:
    first = values[0]
    if type(first) is Tensor and first.layout is torch.strided and not first.is_nested:
        return torch.stack(values)
    return default_collate(values)  # type: ignore[arg-type]


def describe_mismatched_samples(samples: Any, names: Sequence[Any], collate: Callable[[Any], Any]) -> str:
    """For a batch that can't be collated: a sentence on the few samples that don't go with the others."""

    def fit(one: Any, other: Any) -> bool:
        try:
            collate([one, other])
        except Exception:
            return False
        return True

    if not isinstance(samples, list) or len(samples) != len(names):
        return ""
    odd = [place for place, sample in enumerate(samples) if sample is None]
    for usual in () if odd else samples[:MOST_TRIED_AS_USUAL]:
        found = [place for place, sample in enumerate(samples) if not fit(usual, sample)]
        if 0 < 2 * len(found) < len(samples):
            odd = found
            break
    if not odd:
        return ""
    listed = ", ".join(str(names[place]) for place in odd[:8]) + ", ..." * (len(odd) > 8)
    fault = "None" if samples[odd[0]] is None else "unlike the others"
    return f" Samples {listed} are {fault}." if len(odd) > 1 else f" Sample {listed} is {fault}."


def held_state(dataset: Any, indices: Sequence[int] = ()) -> State:
    """By path. Of anything that has an entry for each sample, only those at `indices`."""
    walk = _Walk()
    walk.visit("dataset", dataset, indices, len(dataset) if indices else -1, MOST_DEPTH)
    return walk.found


def changed_paths(before: State, after: State) -> list[str]:
    return [path for path, value in before.items() if after.get(path, value) != value]


class _Walk:
    def __init__(self) -> None:
        self.found: State = {}
        self._seen: dict[int, Any] = {}

    def visit(self, path: str, value: Any, rows: Sequence[int], size: int, depth: int) -> None:
        kind = type(value)
        if kind in PLAIN or issubclass(kind, np.generic):
            self.found[path] = value if value == value else None
        elif depth and id(value) not in self._seen and len(self._seen) < MOST_PARTS:
            self._seen[id(value)] = value
            if not issubclass(kind, _NOT_DATA):
                with suppress(Exception):
                    self._enter(path, value, rows, size, depth - 1)

    def _enter(self, path: str, value: Any, rows: Sequence[int], size: int, depth: int) -> None:
        kind = type(value)
        is_array = issubclass(kind, Tensor | np.ndarray)
        length = (len(value) if value.ndim else 0) if is_array else entry_count(value)
        if rows and length == size and (not issubclass(kind, dict) or all(row in value for row in rows)):
            # A user's subclass may make a new sample each time. That of a private copy gives what it holds.
            bases = () if kind.__module__.startswith(__package__) else (list, tuple, dict)
            entry = next((base for base in bases if issubclass(kind, base)), kind).__getitem__
            for row in rows:
                self.visit(f"{path}[{row}]", entry(value, row), (), -1, depth)
        elif is_array:
            self.found[path] = _digest(value)
        elif rows and issubclass(kind, Subset):
            inner = [int(value.indices[row]) for row in rows]
            self.visit(f"{path}.dataset", value.dataset, inner, len(value.dataset), depth + 1)
        elif rows and issubclass(kind, ConcatDataset):
            number = bisect_right(ends := value.cumulative_sizes, rows[0])
            part, start = value.datasets[number], ends[number - 1] if number else 0
            inner = [row - start for row in rows if start <= row < ends[number]]
            self.visit(f"{path}.datasets[{number}]", part, inner, len(part), depth + 1)
        else:
            self.found[path] = kind, length
            for label, part in islice(children_of(value), MOST_ENTRIES):
                if label:
                    self.visit(path + label, part, rows, size, depth)


def _digest(array: Any) -> Any:
    if array.nbytes > MOST_BYTES or (isinstance(array, Tensor) and not array.is_cpu):
        return None
    if isinstance(array, Tensor):
        array = array.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return array.shape, xxhash.xxh3_64_intdigest(array.tobytes())


class MutationCheck:
    def __init__(self) -> None:
        self._samples = self._batches = 0
        # The attributes whose changes have been found to change no sample.
        self._harmless: set[str] = set()

    @property
    def is_done(self) -> bool:
        return self._samples >= SAMPLES_WATCHED or self._batches >= BATCHES_WATCHED

    @contextmanager
    def watching(self, dataset: Any, indices: Any, collate: Any) -> Iterator[None]:
        """Around the reading of a batch. A cache or a counter that changes no sample is no fault."""
        rows, before = list[int](), {}
        # An index may be anything, and a dataset need have no length.
        with suppress(Exception):
            rows = [index.__index__() for index in islice(indices, ROWS_WATCHED)]
            before = held_state(dataset, rows)
        self._samples, self._batches = self._samples + len(rows), self._batches + 1
        yield
        paths = changed_paths(before, held_state(dataset, rows)) if before else []
        if names := {re.sub(r"\[\d+\]", "", path) for path in paths} - self._harmless:
            changed = [row for row in rows if any(f"[{row}]" in path for path in paths)]
            _refuse_if_it_matters(dataset, list(dict.fromkeys(changed + rows)), collate)
            self._harmless |= names


def _refuse_if_it_matters(dataset: Any, rows: list[int], collate: Any) -> None:
    """`rows` have just been read, and those that changed come first."""
    # On use: it imports the reader, which imports this.
    from framework.loader.pickling import reading_a_copy

    fault = None
    with suppress(Exception), reading_a_copy(dataset) as private, reading_a_copy(collate) as own:
        trials = [(row, list[int]()) for row in rows[:ROWS_TRIED]]
        # Padding in place shows in a new sample, once it has shared a batch with a longer one.
        following = (row + 1 for row in rows if row + 1 not in rows and row + 1 < len(dataset))
        trials += [(row, rows[:1]) for row in islice(following, ROWS_TRIED if collate else 0)]
        fault = next(filter(None, (_fault_at(private, own, *trial) for trial in trials)), None)
        del private
    if fault:
        hint = "Work on a copy, as with x = self.images[i].clone(), and keep no state that decides a sample."
        raise InputError(f"{fault}, and so would differ with each epoch and number of workers. {hint}")


def _fault_at(dataset: Any, collate: Any, row: int, beside: list[int]) -> str | None:
    def read(seed: int, rows: list[int]) -> Any:
        generators.seed(derive_seed(seed))
        together = getattr(dataset, "__getitems__", None)
        samples = together(rows) if together else [dataset[one] for one in rows]
        as_read = copy.deepcopy(samples)
        if collate:
            with suppress(Exception):
                collate(samples)
        return as_read

    generators = Generators([("dataset", dataset), ("collate", collate), *gpus_generator()])
    rewind = generators.bookmark()
    try:
        # A change that a second reading would not repeat, as to a tensor, is no fault.
        if beside:
            read(0, [row])
        first, before = read(0, [row]), held_state(dataset, [row])
        # With other draws in between: blanking the same patch twice would show nothing.
        for seed in 1, 2, 3:
            read(seed, [row, *beside])
            paths = changed_paths(before, held_state(dataset, [row]))
            if paths and batch_differences([first], [read(0, [row])]):
                doing = "Reading or collating" if collate else "Reading"
                return f"{doing} sample {row} changes {paths[0]}. It is another sample when read again"
        return None
    finally:
        rewind()


class EmptyBatch:
    """In place of a batch whose samples were all skipped."""


class LoadedBatch(NamedTuple):
    batch: Any
    # The index and error of each sample that was skipped or tried again.
    faults: list[tuple[Any, str]]
    # Of making it, for the few whose time is split.
    cost: ThreadTime | None = None
    stream: StreamStatus | None = None


class Fetcher:
    """One copy of the job."""

    def __init__(self, job: LoaderJob) -> None:
        self.job = job
        self.generators = NONE
        self._initialised = job.worker_init_fn is None
        self._collate = fast_collate_for(job.collate_fn)
        self.keyed = isinstance(job.dataset, SeedsItself)
        self._latest_pass = -1
        self._first_states = ""
        # By pass.
        self._streams: dict[int, StreamShard] = {}
        self._stopwatch, self._mutation = Stopwatch(), MutationCheck()

    @property
    def reads_a_stream(self) -> bool:
        return bool(self._streams)

    def is_prepared(self, terms: EpochInfo) -> bool:
        return terms.serial <= self._latest_pass

    def prepare(self, terms: EpochInfo, number: int, count: int) -> None:
        """Get ready for a pass, as worker `number` of `count`."""
        if not self._initialised and self.job.worker_init_fn:
            NONE.seed(derive_seed(terms.worker_seed, number))
            # worker_init_fn often seeds other libraries from torch.initial_seed().
            torch.default_generator.manual_seed(terms.worker_seed + number)
            with self.acting_as(terms, number, count):
                self.job.worker_init_fn(number)
            self._initialised = True
        if not self.is_prepared(terms):
            self._latest_pass = terms.serial
            self.find_generators()
            if terms.shards and not self._first_states:
                self._first_states = repr(self.generators.stream_states())

    def find_generators(self) -> None:
        self.generators = NONE if self.keyed else Generators([*self.job.parts()[:2], *gpus_generator()])

    @contextmanager
    def acting_as(self, terms: EpochInfo, number: int, count: int) -> Iterator[None]:
        facts = {"id": number, "num_workers": count, "seed": terms.worker_seed + number}
        with _showing(torch_worker.WorkerInfo(**facts, dataset=self.job.dataset)):  # type: ignore[arg-type]
            stack = torch_collate.default_collate_fn_map[torch.Tensor]

            # torch stacks into /dev/shm in a worker. That may be small, and can change the dtype and strides.
            def stack_as_in_main(*samples: Any, **options: Any) -> Any:
                with _showing(None):
                    return stack(*samples, **options)

            torch_collate.default_collate_fn_map[torch.Tensor] = stack_as_in_main
            try:
                yield
            finally:
                torch_collate.default_collate_fn_map[torch.Tensor] = stack

    def read(self, order: BatchRequest) -> LoadedBatch:
        self._stopwatch.start()
        if self.keyed or self._mutation.is_done or order.terms.shards:
            loaded = self._read(order)
        else:
            with self._mutation.watching(*self._users_part(order)):
                loaded = self._read(order)
        return loaded._replace(cost=cost) if (cost := self._stopwatch.stop()) else loaded

    def _users_part(self, order: BatchRequest) -> tuple[Any, Any, Any]:
        """The user's dataset, the order's indices in it, and the user's collate, if any."""
        dataset, collate = self.job.dataset, self.job.collate_fn
        if isinstance(dataset, ServesMicroBatches):
            return dataset.dataset, order.indices.indices, dataset.collate
        is_users = order.terms.batched and collate is not torch_collate.default_collate
        return dataset, order.samples, collate if is_users else None

    def _read(self, order: BatchRequest) -> LoadedBatch:
        terms = order.terms
        if terms.shards:
            with self.acting_as(terms, order.shard, terms.shards):
                return LoadedBatch(self._from_stream(order), [], stream=self._streams[terms.serial].news())
        if not self.keyed:
            self.generators.seed(terms.randomness(order.number))
        dataset = self.job.dataset
        faults: list[tuple[Any, str]] = []
        if terms.batched and getattr(dataset, "__getitems__", None):
            samples = self._together(order, faults)
        else:
            samples = self._singly(dataset.__getitem__, order.samples, terms.on_error, faults)
        if terms.on_error == "skip" and faults and len(faults) == len(order.samples):
            return LoadedBatch(EmptyBatch, faults)
        return LoadedBatch(self._collated(samples if terms.batched else samples[0], order), faults)

    def _singly(self, fetch: Any, indices: Any, on_error: str, faults: list[tuple[Any, str]]) -> list[Any]:
        samples = []
        for index in indices:
            try:
                samples.append(self._retried(fetch, index, faults) if on_error == "retry" else fetch(index))
            except Exception as error:
                if on_error != "skip":
                    note_sample(error, index)
                    raise
                faults.append((index, _summary(error)))
        return samples

    def _retried(self, fetch: Any, index: Any, faults: list[tuple[Any, str]]) -> Any:
        for attempt, pause in enumerate(PAUSES_BEFORE_RETRIES):
            # A failed try must leave no trace in the random draws.
            rewind = self.generators.bookmark()
            try:
                return fetch(index)
            except Exception as error:
                if attempt == 0:
                    faults.append((index, _summary(error)))
            time.sleep(pause)
            rewind()
        return fetch(index)

    def _together(self, order: BatchRequest, faults: list[tuple[Any, str]]) -> Any:
        fetch, terms = self.job.dataset.__getitems__, order.terms
        try:
            return fetch(order.indices)
        except Exception as error:
            failure = error

        # One at a time, to find out which samples fail.
        def passes(index: Any) -> Any:
            fetch([index])
            return index

        self.generators.seed(terms.randomness(order.number))
        sound = self._singly(passes, order.indices, terms.on_error, faults)
        if terms.on_error == "raise":
            failure.add_note(f"Raised while loading {order}.")
            raise failure
        if terms.on_error == "retry" and not faults:
            faults.append((sound[0], _summary(failure)))
        self.generators.seed(terms.randomness(order.number))
        return fetch(sound) if sound else []

    def _collated(self, samples: Any, order: BatchRequest) -> Any:
        try:
            return self._collate(samples)
        except Exception as error:
            names = list(order.samples) if order.terms.batched and not order.terms.shards else []
            error.add_note(
                f"Raised while collating {order}.{describe_mismatched_samples(samples, names, self._collate)}"
            )
            raise

    def _from_stream(self, order: BatchRequest) -> Any:
        terms = order.terms
        stream = self._streams.pop(terms.serial, None)
        if stream is None or stream.is_past(order):
            # Ranks may have no seed in common but that of the stream's own generators.
            origin = terms.seed if terms.ranks == 1 or terms.split else self._first_states
            stream = StreamShard(self.job.dataset, order, derive_seed(origin, terms.epoch))
        self._streams[terms.serial] = stream
        if len(self._streams) > MOST_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]
        if not (samples := stream.samples_for(order, self.generators)):
            return EndOfStream
        if terms.split:
            self.generators.seed(derive_seed(terms.randomness(order.number), terms.rank))
        return self._collated(samples if terms.batched else samples[0], order)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def _showing(info: Any) -> Iterator[None]:
    """What get_worker_info() returns. torch has no public way to set it."""
    before, torch_worker._worker_info = torch_worker._worker_info, info
    try:
        yield
    finally:
        torch_worker._worker_info = before
