"""The shared memory in which a worker hands over batches. It is used again once a batch has been dropped."""

import mmap
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from framework.host.channel import ALIGNMENT, Segment, aligned

# More could fill the pipe, and stall the worker until the main process reads.
LARGEST_IN_PIPE = 3000
SPARE_ROOM = 1.25


class Receipt(NamedTuple):
    slot: int
    sizes: list[int]


Delivery = Receipt | list[bytearray]


def bytes_in(delivery: Delivery) -> int:
    return sum(delivery.sizes) if isinstance(delivery, Receipt) else sum(map(len, delivery))


def _spans(sizes: list[int]) -> Iterator[slice]:
    start = ALIGNMENT
    for size in sizes:
        yield slice(start, start + size)
        start += aligned(size)


class Outbox:
    """The worker's side."""

    def __init__(self) -> None:
        self.free: list[int] = []
        self._slots: dict[int, mmap.mmap] = {}

    def put(self, pieces: list[memoryview]) -> tuple[Delivery, list[Segment]]:
        """Returns what to send: the segment too, if it is new."""
        sizes = [piece.nbytes for piece in pieces]
        needed, new = ALIGNMENT + sum(map(aligned, sizes)), []
        if needed <= LARGEST_IN_PIPE:
            return list(map(bytearray, pieces)), []
        slot = self.free.pop() if self.free else len(self._slots)
        if slot not in self._slots or len(self._slots[slot]) < needed:
            try:
                new = [Segment(int(needed * SPARE_ROOM))]
            except OSError:
                self.free += [slot] * (slot in self._slots)
                return list(map(bytearray, pieces)), []
            self._slots[slot] = new[0].memory
        for span, piece in zip(_spans(sizes), pieces, strict=True):
            self._slots[slot][span] = piece
        return Receipt(slot, sizes), new


class Inbox:
    """The main process's side."""

    def __init__(self) -> None:
        self._slots: dict[int, mmap.mmap] = {}
        self._lent = 0
        # Filled by the garbage collector, in any thread.
        self._dropped: deque[int] = deque()

    def take(self, delivery: Delivery, new: list[mmap.mmap], most_lent: int) -> list[Any]:
        if not isinstance(delivery, Receipt):
            return delivery
        if new:
            self._slots[delivery.slot] = new[0]
        whole = np.frombuffer(self._slots[delivery.slot], np.uint8)
        weakref.finalize(whole, self._dropped.append, delivery.slot)
        self._lent += 1
        pieces = [whole[span] for span in _spans(delivery.sizes)]
        # Each slot takes a file descriptor, so a caller who keeps every batch gets copies.
        return [piece.copy() for piece in pieces] if self._lent - len(self._dropped) > most_lent else pieces

    def freed(self) -> list[int]:
        slots = [self._dropped.popleft() for _ in range(len(self._dropped))]
        self._lent -= len(slots)
        return slots
