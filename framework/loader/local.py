"""Loads batches in the main process, under a worker's conditions."""

import gc
import time
import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from framework.host.children import open_handles
from framework.loader.generators import isolated
from framework.loader.pool import Ticket
from framework.loader.private import Frozen
from framework.loader.reader import Job, Reader

# What private copies opened as they loaded. A child forked while one is open would share its position.
_opened: set[tuple[str, str]] = set()
_with_copies: weakref.WeakSet["Local"] = weakref.WeakSet()


class Local:
    """Reads from private copies of the job if it is given `frozen`, and otherwise from the job itself."""

    def __init__(self, job: Job, frozen: Frozen | None) -> None:
        self.job, self.frozen = job, frozen
        self._readers: dict[int, Reader] = {}

    def serves(self, job: Job, frozen: Frozen | None) -> bool:
        if frozen and self.frozen:
            return frozen.same_as(self.frozen)
        return frozen is self.frozen and all(a is b for a, b in zip(job, self.job, strict=True))

    def fill(self, tickets: Sequence[Ticket]) -> float:
        """Answer tickets of one pass and shard. Returns the seconds that the loading itself took."""
        order = tickets[0].order
        is_new = order.shard not in self._readers
        before = open_handles() if is_new and self.frozen else None
        if is_new:
            self._readers[order.shard] = Reader(self._copy(order.terms.shards))
        reader = self._readers[order.shard]
        try:
            if not reader.is_prepared(order.terms):
                with isolated():
                    reader.prepare(order.terms, order.shard, order.terms.shards or 1)
        except Exception as error:
            tickets[0].answer = error
            return 0.0
        with nullcontext() if reader.keyed else isolated(reader.generators):
            started = time.perf_counter()
            for ticket in tickets:
                try:
                    ticket.answer = reader.read(ticket.order)
                except Exception as error:
                    ticket.answer = error
            seconds = time.perf_counter() - started
        if before is not None:
            _opened.update(open_handles() - before)
            _with_copies.add(self)
        return seconds

    def _copy(self, shards: int) -> Job:
        if self.frozen:
            with suppress(Exception), isolated():
                return self.frozen.thaw()
        return self.job.shallow_copy() if shards > 1 else self.job

    def drop_copies(self) -> None:
        """But not a stream's, which would have to be read again from its start."""
        self._readers = {shard: one for shard, one in self._readers.items() if one.reads_a_stream}


def handles_left_open() -> list[str]:
    """Close what loading opened in this process, as far as possible, and return the rest."""
    if _opened:
        for local in list(_with_copies):
            local.drop_copies()
        gc.collect()
        _opened.intersection_update(open_handles())
    return sorted(target for _, target in _opened)
