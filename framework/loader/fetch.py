"""Loads and collates one batch, in the same way in a worker and in the main process.

On the first batches it also checks that reading a sample does not change the dataset, since the data would
then depend on the number of workers.
"""

import copy
import re
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, default_collate

from framework.host.errors import InputError
from framework.host.resources import Stopwatch, ThreadTime
from framework.loader import as_worker, default_collate_is_customized
from framework.loader.dataset_copies import reading_a_copy
from framework.loader.epochs import BatchRequest, EndOfStream, EpochInfo, note_sample
from framework.loader.pickling import LoaderJob
from framework.loader.rng import (
    GENERATOR_TYPES,
    NO_GENERATORS,
    Generators,
    SeedsItself,
    ServesMicroBatches,
    cuda_generator,
    derive_seed,
    isolated,
)
from framework.loader.streams import StreamShard, StreamStatus
from framework.loader.tree import PLAIN_TYPES, batch_differences, children_of, entry_count

# Seconds to wait before each retry of a sample.
_RETRY_DELAYS = (0.0, 0.1, 1.0)
# Passes over one stream that may be under way at a time.
_MAX_OPEN_STREAMS = 4
_MAX_TYPICAL_TRIED = 3

# The mutation check covers only the first samples or batches of each copy of a dataset.
_SAMPLES_WATCHED = 32
_BATCHES_WATCHED = 8
# In each batch, it watches this many rows, and reads this many again if something has changed.
_ROWS_WATCHED = 16
_ROWS_TRIED = 4

# Limits that keep `held_state` cheap.
_MAX_DEPTH = 8
_MAX_OBJECTS = 2000
_MAX_ENTRIES = 64
_MAX_DIGEST_BYTES = 2**24
_NOT_DATA = (type, FunctionType, ModuleType, torch.nn.Module, *GENERATOR_TYPES)
HeldState = dict[str, Any]
# The index and error of each sample that was skipped or tried again.
Failures = list[tuple[Any, str]]


class LoadedBatch(NamedTuple):
    batch: Any
    failures: Failures
    # The time spent on loading it, for the few batches that are measured.
    cost: ThreadTime | None = None
    stream: StreamStatus | None = None


class EmptyBatch:
    """Returned in place of a batch whose samples were all skipped."""


class Fetcher:
    """Loads batches from one copy of the job: seeds, reads the samples, handles errors, and collates."""

    def __init__(self, job: LoaderJob) -> None:
        self.job = job
        self.generators = NO_GENERATORS
        self._initialised = job.worker_init_fn is None
        is_default = job.collate_fn is default_collate and not default_collate_is_customized()
        self._collate = _fast_default_collate if is_default else job.collate_fn
        self.seeds_itself = isinstance(job.dataset, SeedsItself)
        self._latest_pass = -1
        self._first_states = ""
        # The open streams, by pass.
        self._streams: dict[int, StreamShard] = {}
        self._stopwatch, self._mutation_check = Stopwatch(), _MutationCheck()

    @property
    def reads_a_stream(self) -> bool:
        return bool(self._streams)

    def is_prepared(self, info: EpochInfo) -> bool:
        return info.pass_id <= self._latest_pass

    def prepare(self, info: EpochInfo, number: int, count: int) -> None:
        """Get ready for a pass, as worker `number` of `count`. The first call runs worker_init_fn."""
        if not self._initialised and self.job.worker_init_fn:
            NO_GENERATORS.seed(derive_seed(info.worker_seed, number))
            # worker_init_fn often seeds other libraries from torch.initial_seed().
            torch.default_generator.manual_seed(info.worker_seed + number)
            with self.as_worker(info, number, count):
                self.job.worker_init_fn(number)
            self._initialised = True
        if not self.is_prepared(info):
            self._latest_pass = info.pass_id
            self.find_generators()
            if info.shards and not self._first_states:
                self._first_states = repr(self.generators.stream_states())

    def find_generators(self) -> None:
        if not self.seeds_itself:
            roots = [("dataset", self.job.dataset), ("collate_fn", self.job.collate_fn), *cuda_generator()]
            self.generators = Generators(roots)

    def as_worker(self, info: EpochInfo, number: int, count: int) -> AbstractContextManager[None]:
        return as_worker(number, count, info.worker_seed + number, self.job.dataset)

    def read(self, request: BatchRequest) -> LoadedBatch:
        self._stopwatch.start()
        if self.seeds_itself or self._mutation_check.is_done or request.info.shards:
            loaded = self._read(request)
        else:
            with self._mutation_check.watching(*self._users_code(request)):
                loaded = self._read(request)
        return loaded._replace(cost=cost) if (cost := self._stopwatch.stop()) else loaded

    def _users_code(self, request: BatchRequest) -> tuple[Any, Any, Any]:
        """The user's dataset, the batch's indices in it, and the user's collate function, if any."""
        dataset, collate = self.job.dataset, self.job.collate_fn
        if isinstance(dataset, ServesMicroBatches):
            return dataset.dataset, request.indices.indices, dataset.collate
        is_users = request.info.batched and collate is not default_collate
        return dataset, request.samples, collate if is_users else None

    def _read(self, request: BatchRequest) -> LoadedBatch:
        info = request.info
        if info.shards:
            with self.as_worker(info, request.shard, info.shards):
                batch = self._from_stream(request)
                return LoadedBatch(batch, [], stream=self._streams[info.pass_id].status())
        if not self.seeds_itself:
            self.generators.seed(info.batch_seed(request.number))
        dataset = self.job.dataset
        failures: Failures = []
        if info.batched and getattr(dataset, "__getitems__", None):
            samples = self._fetch_batch(request, failures)
        else:
            samples = self._fetch_each(dataset.__getitem__, request, failures)
        if info.on_error == "skip" and failures and len(failures) == len(request.samples):
            return LoadedBatch(EmptyBatch, failures)
        return LoadedBatch(self._collate_batch(samples, request), failures)

    def _fetch_each(self, fetch: Any, request: BatchRequest, failures: Failures) -> list[Any]:
        samples, on_error = [], request.info.on_error
        for index in request.samples:
            try:
                samples.append(self._retry(fetch, index, failures) if on_error == "retry" else fetch(index))
            except Exception as error:
                if on_error != "skip":
                    note_sample(error, index)
                    raise
                failures.append((index, _summary(error)))
        return samples

    def _retry(self, fetch: Any, index: Any, failures: Failures) -> Any:
        for attempt, delay in enumerate(_RETRY_DELAYS):
            # A failed try must leave no trace in the random draws.
            rewind = self.generators.bookmark()
            try:
                return fetch(index)
            except Exception as error:
                if attempt == 0:
                    failures.append((index, _summary(error)))
            time.sleep(delay)
            rewind()
        return fetch(index)

    def _fetch_batch(self, request: BatchRequest, failures: Failures) -> Any:
        """Read the samples through `__getitems__`."""
        fetch, info = self.job.dataset.__getitems__, request.info
        try:
            return fetch(request.indices)
        except Exception as error:
            failure = error

        # One at a time, to find out which samples fail.
        def check(index: Any) -> Any:
            fetch([index])
            return index

        self.generators.seed(info.batch_seed(request.number))
        good = self._fetch_each(check, request, failures)
        if info.on_error == "raise":
            failure.add_note(f"Raised while loading {request}.")
            raise failure
        if info.on_error == "retry" and not failures:
            failures.append((good[0], _summary(failure)))
        self.generators.seed(info.batch_seed(request.number))
        return fetch(good) if good else []

    def _collate_batch(self, samples: Any, request: BatchRequest) -> Any:
        try:
            return self._collate(samples if request.info.batched else samples[0])
        except Exception as error:
            names = list(request.samples) if request.info.batched and not request.info.shards else []
            mismatch = describe_mismatched_samples(samples, names, self._collate)
            error.add_note(f"Raised while collating {request}.{mismatch}")
            raise

    def _from_stream(self, request: BatchRequest) -> Any:
        info = request.info
        stream = self._streams.pop(info.pass_id, None)
        if stream is None or stream.is_past(request):
            # Ranks may share no seed other than the states of the stream's own generators.
            origin = info.seed if info.ranks == 1 or info.split else self._first_states
            stream = StreamShard(self.job.dataset, request, derive_seed(origin, info.epoch))
        self._streams[info.pass_id] = stream
        if len(self._streams) > _MAX_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]
        if not (samples := stream.samples_for(request, self.generators)):
            return EndOfStream
        if info.split:
            self.generators.seed(derive_seed(info.batch_seed(request.number), info.rank))
        return self._collate_batch(samples, request)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _fast_default_collate(samples: Any) -> Any:
    """default_collate, but faster for tuples. On cheap batches, that makes up for the cost of seeding."""
    if type(samples[0]) is tuple:
        try:
            return [_collate_column(column) for column in zip(*samples, strict=True)]
        except Exception:
            pass  # let torch raise its own error
    return default_collate(samples)


def _collate_column(values: tuple[Any, ...]) -> Any:
    first = values[0]
    if type(first) is Tensor and first.layout is torch.strided and not first.is_nested:
        return torch.stack(values)
    return default_collate(values)  # type: ignore[arg-type]


def describe_mismatched_samples(samples: Any, names: Sequence[Any], collate: Callable[[Any], Any]) -> str:
    """For a batch that can't be collated: a sentence that names the few samples unlike the rest."""

    def collate_together(one: Any, other: Any) -> bool:
        try:
            collate([one, other])
        except Exception:
            return False
        return True

    if not isinstance(samples, list) or len(samples) != len(names):
        return ""
    outliers = [place for place, sample in enumerate(samples) if sample is None]
    for typical in () if outliers else samples[:_MAX_TYPICAL_TRIED]:
        found = [place for place, sample in enumerate(samples) if not collate_together(typical, sample)]
        if 0 < 2 * len(found) < len(samples):
            outliers = found
            break
    if not outliers:
        return ""
    listed = ", ".join(str(names[place]) for place in outliers[:8]) + ", ..." * (len(outliers) > 8)
    problem = "None" if samples[outliers[0]] is None else "unlike the others"
    return f" Samples {listed} are {problem}." if len(outliers) > 1 else f" Sample {listed} is {problem}."


class _MutationCheck:
    """Raises if reading a sample changes the dataset so that the sample is different the next time."""

    def __init__(self) -> None:
        self._samples = self._batches = 0
        # The attributes whose changes have been found to change no sample.
        self._harmless: set[str] = set()

    @property
    def is_done(self) -> bool:
        return self._samples >= _SAMPLES_WATCHED or self._batches >= _BATCHES_WATCHED

    @contextmanager
    def watching(self, dataset: Any, indices: Any, collate: Any) -> Iterator[None]:
        """Wrap the reading of a batch. A cache or a counter that changes no sample is allowed."""
        rows, before = list[int](), {}
        # An index may be anything, and a dataset need have no length.
        with suppress(Exception):
            rows = [index.__index__() for index in islice(indices, _ROWS_WATCHED)]
            before = held_state(dataset, rows)
        self._samples, self._batches = self._samples + len(rows), self._batches + 1
        yield
        paths = changed_paths(before, held_state(dataset, rows)) if before else []
        if names := {re.sub(r"\[\d+\]", "", path) for path in paths} - self._harmless:
            changed = [row for row in rows if any(f"[{row}]" in path for path in paths)]
            _raise_if_samples_change(dataset, list(dict.fromkeys(changed + rows)), collate)
            self._harmless |= names


def _raise_if_samples_change(dataset: Any, rows: list[int], collate: Any) -> None:
    """Read `rows` again from a copy of the dataset. Those whose data has changed come first."""
    problem = None
    with suppress(Exception), reading_a_copy(dataset) as copied, reading_a_copy(collate) as collate_copy:
        trials = [(row, list[int]()) for row in rows[:_ROWS_TRIED]]
        # Padding in place shows in a new sample, once it has shared a batch with a longer one.
        following = (row + 1 for row in rows if row + 1 not in rows and row + 1 < len(dataset))
        trials += [(row, rows[:1]) for row in islice(following, _ROWS_TRIED if collate else 0)]
        problems = (_describe_mutation(copied, collate_copy, *trial) for trial in trials)
        problem = next(filter(None, problems), None)
        # So that `reading_a_copy` can collect it, and close what it has opened.
        del copied
    if problem:
        hint = "Work on a copy, as with x = self.images[i].clone(), and keep no state that decides a sample."
        raise InputError(f"{problem}, and so would differ with each epoch and number of workers. {hint}")


def _describe_mutation(dataset: Any, collate: Any, row: int, batched_with: list[int]) -> str | None:
    """Say how reading `row` changes the dataset, if that changes the sample too."""

    def read(seed: int, rows: list[int]) -> Any:
        generators.seed(derive_seed(seed))
        getitems = getattr(dataset, "__getitems__", None)
        samples = getitems(rows) if getitems else [dataset[one] for one in rows]
        as_read = copy.deepcopy(samples)
        if collate:
            with suppress(Exception):
                collate(samples)
        return as_read

    generators = Generators([("dataset", dataset), ("collate", collate), *cuda_generator()])
    with isolated(generators):
        # Read once first: a change that happens only once, such as converting to a tensor, is allowed.
        if batched_with:
            read(0, [row])
        first, before = read(0, [row]), held_state(dataset, [row])
        # With different seeds: erasing the same patch twice would show no change.
        for seed in 1, 2, 3:
            read(seed, [row, *batched_with])
            paths = changed_paths(before, held_state(dataset, [row]))
            if paths and batch_differences([first], [read(0, [row])]):
                doing = "Reading or collating" if collate else "Reading"
                return f"{doing} sample {row} changes {paths[0]}. It is another sample when read again"
    return None


def held_state(dataset: Any, indices: Sequence[int] = ()) -> HeldState:
    """The values and array digests that a dataset holds, by path. Of per-sample data, only `indices`."""
    recorder = _StateRecorder()
    recorder.visit("dataset", dataset, indices, len(dataset) if indices else -1, _MAX_DEPTH)
    return recorder.found


def changed_paths(before: HeldState, after: HeldState) -> list[str]:
    return [path for path, value in before.items() if after.get(path, value) != value]


class _StateRecorder:
    def __init__(self) -> None:
        self.found: HeldState = {}
        self._seen: dict[int, Any] = {}

    def visit(self, path: str, value: Any, rows: Sequence[int], size: int, depth: int) -> None:
        """Record `value`. Anything of length `size` is per-sample data, of which only `rows` are recorded."""
        kind = type(value)
        if kind in PLAIN_TYPES or issubclass(kind, np.generic):
            self.found[path] = value if value == value else None
        elif depth and id(value) not in self._seen and len(self._seen) < _MAX_OBJECTS:
            self._seen[id(value)] = value
            if not issubclass(kind, _NOT_DATA):
                with suppress(Exception):
                    self._enter(path, value, rows, size, depth - 1)

    def _enter(self, path: str, value: Any, rows: Sequence[int], size: int, depth: int) -> None:
        kind = type(value)
        is_array = issubclass(kind, Tensor | np.ndarray)
        length = (len(value) if value.ndim else 0) if is_array else entry_count(value)
        if rows and length == size and (not issubclass(kind, dict) or all(row in value for row in rows)):
            # Bypass the __getitem__ of a user's subclass, which may make a new sample each time. That of a
            # private copy returns what it holds.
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
            for label, part in islice(children_of(value), _MAX_ENTRIES):
                if label:
                    self.visit(path + label, part, rows, size, depth)


def _digest(array: Any) -> Any:
    if array.nbytes > _MAX_DIGEST_BYTES or (isinstance(array, Tensor) and not array.is_cpu):
        return None
    if isinstance(array, Tensor):
        array = array.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return array.shape, xxhash.xxh3_64_intdigest(array.tobytes())
