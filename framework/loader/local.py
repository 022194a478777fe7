"""Loads batches in the main process, under a worker's conditions."""

import gc
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from framework.host.children import CAN_LIST_HANDLES, open_handles
from framework.loader.generators import isolated
from framework.loader.parts import PLAIN
from framework.loader.pickler import address_of
from framework.loader.pool import Ticket
from framework.loader.private import Frozen
from framework.loader.reader import Job, Loaded, Reader

# What private copies opened as they loaded. A child forked while one is open would share its position.
_opened: set[tuple[str, str]] = set()
_with_copies: weakref.WeakSet["Local"] = weakref.WeakSet()


class Local:
    """Reads from private copies of the job if it is given `frozen`, and otherwise from the job itself."""

    def __init__(self, job: Job, frozen: Frozen | None) -> None:
        self.job, self.frozen = job, frozen
        self.may_run_ahead = True
        self._uses_original = False
        self._readers: dict[int, Reader] = {}

    def serves(self, job: Job, frozen: Frozen | None) -> bool:
        if frozen and self.frozen:
            return frozen.same_as(self.frozen)
        return frozen is self.frozen and all(a is b for a, b in zip(job, self.job, strict=True))

    def fill(self, tickets: Sequence[Ticket]) -> float:
        """Answer at least the first of some tickets of one pass and shard. Returns the seconds of loading."""
        first = tickets[0]
        is_new_copy = self.frozen is not None and first.order.shard not in self._readers
        had_cuda, seconds = torch.cuda.is_initialized(), self._fill(tickets)
        if torch.cuda.is_initialized() != had_cuda and not first.order.terms.shards:
            # The GPU's generator was not there to be seeded.
            _forget(tickets)
            self._readers[first.order.shard].find_generators()
            seconds = self._fill(tickets)
        if is_new_copy and _found_open(first) and not first.order.terms.shards:
            self._try_without_rivals(tickets)
        elif len(tickets) > 1 and self.job.collate_fn is not default_collate and _share_memory(tickets):
            self.may_run_ahead = False
            _forget(tickets)
            seconds = self._fill([first]) * len(tickets)
        return seconds

    def _try_without_rivals(self, tickets: Sequence[Ticket]) -> None:
        """LMDB opens only once in a process, and another copy or the user's own dataset may have it open."""
        first = tickets[0]
        if _opened or not CAN_LIST_HANDLES:
            _forget(tickets)
            _drop_all_copies()
            self._fill([first])
        if _found_open(first) and self.job.worker_init_fn is None:
            _forget(tickets)
            original = Local(self.job, None)
            original._fill([first])
            self._readers, self._uses_original = original._readers, True

    def _fill(self, tickets: Sequence[Ticket]) -> float:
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
        if self.frozen and not self._uses_original:
            with suppress(Exception), isolated():
                return self.frozen.thaw()
        return self.job.shallow_copy() if shards > 1 else self.job

    def drop_copies(self) -> None:
        """But not a stream's, which would have to be read again from its start."""
        self._readers = {shard: one for shard, one in self._readers.items() if one.reads_a_stream}


def _found_open(ticket: Ticket) -> bool:
    return "already open" in str(ticket.answer.faults if isinstance(ticket.answer, Loaded) else ticket.answer)


def _forget(tickets: Sequence[Ticket]) -> None:
    for ticket in tickets:
        ticket.answer = None


def _share_memory(tickets: Sequence[Ticket]) -> bool:
    """A collate_fn may fill the same buffer each time, so that a batch overwrites those before it."""
    seen: set[int] = set()
    for ticket in tickets:
        own = set(_addresses(ticket.answer.batch)) if isinstance(ticket.answer, Loaded) else set()
        if not seen.isdisjoint(own):
            return True
        seen |= own
    return False


def _addresses(value: Any, depth: int = 4) -> Iterator[int]:
    if isinstance(value, Tensor):
        yield value.data_ptr() if value.layout is torch.strided else id(value)
    elif isinstance(value, np.ndarray):
        yield address_of(value)
    elif depth and type(value) not in PLAIN:
        yield id(value)
        named = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        # A list of samples is alike throughout.
        for part in value[:8] if isinstance(value, list | tuple) else named.values():
            yield from _addresses(part, depth - 1)


def handles_left_open() -> list[str]:
    """Close what loading opened in this process, as far as possible, and return the rest."""
    if _opened:
        _drop_all_copies()
    return sorted(target for _, target in _opened)


def _drop_all_copies() -> None:
    for local in list(_with_copies):
        local.drop_copies()
    gc.collect()
    _opened.intersection_update(open_handles())
