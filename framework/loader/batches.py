"""One pass over a loader: it keeps orders ahead of the caller, and hands over the batches."""

import copy
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice, repeat
from typing import Any, NamedTuple, Self

from framework.host.errors import InputError
from framework.loader.checksum import Checksum
from framework.loader.crew import Crew, Shift
from framework.loader.differences import differences
from framework.loader.generators import Generators
from framework.loader.orders import End, Order, Terms, draws
from framework.loader.parcels import Failure
from framework.loader.pinning import Pinner
from framework.loader.pool import Ticket
from framework.loader.reader import Loaded, Nothing
from framework.loader.sizing import array_bytes
from framework.loader.streams import StreamNews
from framework.loader.timeline import Progress, Timeline
from framework.loader.worker import Unfit

log = logging.getLogger("crosstrain")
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
class Stats:
    """Totals since the loader was made."""

    workers: int = 0
    restarts: int = 0
    retried: int = 0
    dropped: int = 0
    # Of the latest pass alone.
    dropped_indices: list[Any] = field(default_factory=list)


class Request(NamedTuple):
    """What the loader asks of a pass, beyond its Shift."""

    terms_for: Callable[[int], Terms]
    sampler: Any
    sampler_generators: Generators
    length: Callable[[], int]
    in_order: bool
    timeout: float
    max_errors: int
    pinner: Pinner | None
    in_step_with_ranks: bool


class Batches:
    def __init__(self, request: Request, shift: Shift, crew: Crew, timeline: Timeline, stats: Stats) -> None:
        self._request, self._shift, self._crew = request, shift, crew
        self._timeline, self._stats = timeline, stats
        self._window: deque[Ticket] = deque()
        self._tickets: Iterator[Ticket] | None = None
        self._progress = Progress(0)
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
                if batch is not End and batch is not Nothing:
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

    def _next_answered(self) -> Ticket | None:
        window, pool = self._window, self._crew.pool
        if window and type(window[0].answer) is Loaded and not pool.workers:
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

    def _first_answered(self) -> Ticket | None:
        for ticket in islice(self._window, 1 if self._request.in_order else None):
            if isinstance(ticket.answer, Unfit):
                self._crew.give_up(ticket.answer.reason)
                ticket.answer = None
            elif isinstance(ticket.answer, Failure):
                self._take_failure(ticket)
            if ticket.answer is not None:
                return ticket
        return None

    def _take_failure(self, ticket: Ticket) -> None:
        error = ticket.answer = ticket.answer.rebuilt()
        # The user did not ask for workers, and some code can't run in one: after a fork, CUDA can't.
        if self._shift.elastic and not self._crew.proven:
            self._crew.local_for(self._shift).fill([ticket])
            if isinstance(ticket.answer, Loaded):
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
            if isinstance(answer, Loaded) and answer.batch is not End and answer.batch is not Nothing:
                crew.proven = True
                if crew.doubt and not self._agrees_with_this_process(ticket):
                    return
                crew.pace.note(cost, 1, size)
                if pinner:
                    ticket.answer = answer._replace(batch=pinner.start(answer.batch))

    def _agrees_with_this_process(self, ticket: Ticket) -> bool:
        """If a worker's batch does not, this process loads everything from now on."""
        crew, order = self._crew, ticket.order
        doubt, crew.doubt = crew.doubt, ""
        if order.terms.shards or threading.current_thread() is not threading.main_thread():
            return True

        def own() -> list[Any]:
            crew.local_for(self._shift).fill([twin := Ticket(order, {})])
            return [copy.deepcopy(twin.answer.batch)] if isinstance(twin.answer, Loaded) else []

        found = differences(first, [ticket.answer.batch]) if (first := own()) else {}
        # What differs from one reading to the next says nothing about the worker.
        unsteady = differences(first, own()) if found else {}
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
        if shift.elastic and isinstance(answer := tickets[0].answer, Loaded):
            pace.note(seconds, len(tickets), array_bytes(answer.batch))

    def _check_timeout(self, asked_at: float) -> None:
        ticket, timeout = self._window[0], self._request.timeout
        if timeout and (worker := ticket.worker):
            waited = time.monotonic() - max(asked_at, worker.heard_at)
            if waited > timeout + (0 if worker.ready else SECONDS_TO_START):
                cure = "Raise timeout, or load it with num_workers=0 to see where it waits."
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds, on {ticket.order}. {cure}")

    def _deliver(self, ticket: Ticket) -> Any:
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
        if answer.batch is End:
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

    def _follow_stream(self, news: StreamNews, order: Order) -> None:
        checksums, shard = self._progress.checksums, str(order.shard)
        if news.skipped and shard in checksums and not news.skipped.matches(Checksum(*checksums[shard])):
            raise InputError(OTHER_STREAM)
        checksums[shard] = list(news.so_far)
        self._crew.has_changed_stream |= news.has_changed

    def _count(self, answer: Loaded, order: Order) -> None:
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
        if answer.batch is Nothing and order.terms.ranks > 1:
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


def _tickets(
    request: Request, terms: Terms, progress: Progress, timeline: Timeline, ended_shards: set[int]
) -> Iterator[Ticket]:
    """Not a method, whose frame would tie the pass into a cycle, and so keep the workers alive."""
    generators, start, done = request.sampler_generators, progress.position, set(progress.ahead)
    numbered = zip(count(start), repeat(None)) if terms.shards else draws(request.sampler, terms, start)
    states, number = progress.sampler_start, start - 1
    try:
        for number, indices in numbered:
            if number < start:
                if progress.opening not in (None, Order(terms, 0, indices).checksum):
                    raise InputError(OTHER_ORDER)
                continue
            if states:
                states = timeline.drawn = generators.states()
            if terms.shards and len(ended_shards) == terms.shards:
                break
            if number not in done and not (ended_shards and number % terms.shards in ended_shards):
                yield Ticket(Order(terms, number, indices), states)
    except Exception as error:
        # It is raised in its turn, after the batches before it.
        failed = Ticket(Order(terms, number + 1, ()), states)
        failed.answer = error
        yield failed
    timeline.drawn = generators.states()
