"""Moves data between processes through shared memory: the dataset to workers, and batches back.

The dataset is pickled into blocks, which are shared once for all workers. Batches come back in slots, which
each worker reuses once the caller has dropped the batch.
"""

import importlib
import mmap
import pickle
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
import xxhash

from framework.host.errors import depth_of_caller
from framework.host.processes import ALIGNMENT, Segment, aligned
from framework.host.resources import MappedFile
from framework.loader import pin_batch
from framework.loader.pickling import Bytes, GlobalValue, JobPickler, LoaderJob, SentByValue, apply_globals
from framework.loader.tree import address_of

# Blocks are grouped, since each segment takes file descriptors; but a segment lives as long as any of them.
_SEGMENT_BYTES = 2**26
_MAX_SEGMENTS = 16
# A larger batch could fill the pipe, and stall the worker until the main process reads.
_MAX_PIPE_BYTES = 3000
# A slot is larger than its first batch, so that later ones fit too.
_SLOT_HEADROOM = 1.25

# Scripts often set these at their top, which a spawned worker never runs.
_LIBRARY_SWITCHES = {"PIL.Image": "MAX_IMAGE_PIXELS", "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES"}


# --- From the main process to workers ---


class BlockId(NamedTuple):
    """Identifies a block: a range of the main process's memory, with its content."""

    address: int
    size: int
    checksum: int


class InSegment(NamedTuple):
    """Where a block is, among the shared-memory segments that a worker was sent."""

    segment: int
    offset: int
    size: int


# Where a worker finds a block. A BlockId stands for memory that it inherited by fork.
Location = InSegment | MappedFile | BlockId


@dataclass
class _SharedBlock:
    segment: Segment
    offset: int


_shared_blocks: WeakValueDictionary[BlockId, _SharedBlock] = WeakValueDictionary()


class JobSnapshot:
    """A job pickled for workers, as it is now. The constructor raises whatever pickling raises.

    A pickle of more than `max_bytes` is measured, but not kept.
    """

    def __init__(self, job: LoaderJob, max_bytes: int, global_values: Sequence[GlobalValue] = ()) -> None:
        file = _CappedFile(max_bytes)
        pickler = JobPickler(file)
        switches = {
            m: getattr(sys.modules[m], name) for m, name in _LIBRARY_SWITCHES.items() if m in sys.modules
        }
        pickler.dump((job, torch.get_default_dtype(), switches, list(global_values), SentByValue(pickler)))
        self.job = job
        self.size = file.size
        self.is_kept = file.size <= max_bytes
        # Kept alive, since workers refer to them by id.
        self.classes = pickler.classes
        self.mp_shared = pickler.mp_shared
        self.memory: dict[BlockId, Bytes] = {}
        # The pickle, then each large array.
        blocks = [np.frombuffer(buffer, np.uint8) for buffer in (memoryview(file.content), *pickler.buffers)]
        self.blocks = [pickler.file_behind(block) or self._identify(block) for block in blocks]
        # Without the addresses: an object may make a new array each time that it is pickled.
        contents = [block[1:] if isinstance(block, BlockId) else block for block in self.blocks]
        self._identity = file.checksum.intdigest(), contents, list(map(id, self.mp_shared))
        # Where the blocks are in shared memory, once a worker has needed them.
        self._shared: dict[BlockId, _SharedBlock] = {}

    def _identify(self, block: Bytes) -> BlockId:
        # The checksum finds changes made in place. A read-only array has none to find.
        address = address_of(block)
        checksum = xxhash.xxh3_64_intdigest(block.data) if block.flags.writeable else address
        block_id = BlockId(address, len(block), checksum)
        self.memory[block_id] = block
        return block_id

    def same_as(self, other: "JobSnapshot") -> bool:
        return self._identity == other._identity

    def share(self, inherited: Collection[BlockId]) -> tuple[list[Location], list[Segment]]:
        """Copy the blocks that a worker lacks to shared memory. Returns all locations, and their segments."""
        for group in _groups(self._blocks_to_copy(inherited)):
            segment, offset = Segment(ALIGNMENT + sum(aligned(block.size) for block in group)), ALIGNMENT
            for block in group:
                np.frombuffer(segment.memory, np.uint8, block.size, offset)[:] = self.memory[block]
                _shared_blocks[block] = self._shared[block] = _SharedBlock(segment, offset)
                offset += aligned(block.size)
        numbers: dict[Segment, int] = {}
        locations: list[Location] = list(self.blocks)
        for place, location in enumerate(locations):
            if isinstance(location, BlockId) and location not in inherited:
                shared = self._shared[location]
                number = numbers.setdefault(shared.segment, len(numbers))
                locations[place] = InSegment(number, shared.offset, location.size)
        return locations, list(numbers)

    def bytes_to_copy(self, inherited: Collection[BlockId] = ()) -> int:
        """The shared memory that `share` would still have to allocate."""
        return sum(block.size for block in self._blocks_to_copy(inherited))

    def reuse_shared_blocks(self) -> None:
        """Take over the blocks that are in shared memory already, before the older snapshot frees them."""
        for block in self.memory:
            if shared := _shared_blocks.get(block):
                self._shared[block] = shared

    def _blocks_to_copy(self, inherited: Collection[BlockId]) -> list[BlockId]:
        self.reuse_shared_blocks()
        return [block for block in self.memory if block not in self._shared and block not in inherited]


def open_job(
    locations: list[Location], segments: list[mmap.mmap], inherited: dict[BlockId, Bytes]
) -> Callable[[], LoaderJob]:
    """In a worker: find a snapshot's blocks. Returns a function that unpickles a new copy of the job."""
    blocks: list[Any] = []
    for place in locations:
        if isinstance(place, InSegment):
            blocks.append(memoryview(segments[place.segment])[place.offset : place.offset + place.size])
        else:
            blocks.append(place.open() if isinstance(place, MappedFile) else inherited[place])

    def unpickle() -> LoaderJob:
        job, dtype, switches, global_values, _ = pickle.loads(blocks[0], buffers=blocks[1:])
        apply_globals(global_values)
        torch.set_default_dtype(dtype)
        for module, value in switches.items():
            setattr(importlib.import_module(module), _LIBRARY_SWITCHES[module], value)
        assert isinstance(job, LoaderJob)
        return job

    return unpickle


def _groups(block_ids: list[BlockId]) -> Iterator[list[BlockId]]:
    limit = max(_SEGMENT_BYTES, sum(block_id.size for block_id in block_ids) // _MAX_SEGMENTS)
    group, size = list[BlockId](), 0
    for block_id in block_ids:
        if group and size + block_id.size > limit:
            yield group
            group, size = [], 0
        group.append(block_id)
        size += block_id.size
    if group:
        yield group


class _CappedFile:
    """Measures and hashes all that is written, but keeps it only if it fits in `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.content, self.size, self.checksum = bytearray(), 0, xxhash.xxh3_64()
        self._max_bytes = max_bytes

    def write(self, chunk: Any) -> None:
        raw = pickle.PickleBuffer(chunk).raw()
        self.checksum.update(raw)
        self.size += len(raw)
        if self.size <= self._max_bytes:
            self.content += raw
        else:
            self.content.clear()


# --- From workers to the main process ---


class InSlot(NamedTuple):
    """Says which slot holds a batch, and the size of each of its pieces."""

    slot: int
    sizes: list[int]


# A batch that is small, or finds no shared memory, goes through the pipe itself.
Payload = InSlot | list[bytearray]


class Outbox:
    """A worker's slots, into which it writes batches."""

    def __init__(self) -> None:
        self.free: list[int] = []
        self._slots: dict[int, mmap.mmap] = {}

    def put(self, pieces: list[memoryview]) -> tuple[Payload, list[Segment]]:
        """Store a serialized batch. Returns the message to send, and the slot's segment if it is new."""
        sizes = [piece.nbytes for piece in pieces]
        needed, new = ALIGNMENT + sum(map(aligned, sizes)), []
        if needed <= _MAX_PIPE_BYTES:
            return list(map(bytearray, pieces)), []
        slot = self.free.pop() if self.free else len(self._slots)
        if slot not in self._slots or len(self._slots[slot]) < needed:
            try:
                new = [Segment(int(needed * _SLOT_HEADROOM))]
            except OSError:
                if slot in self._slots:
                    self.free.append(slot)
                return list(map(bytearray, pieces)), []
            self._slots[slot] = new[0].memory
        for span, piece in zip(_spans(sizes), pieces, strict=True):
            self._slots[slot][span] = piece
        return InSlot(slot, sizes), new


class Inbox:
    """The main process's view of one worker's slots."""

    def __init__(self) -> None:
        self._slots: dict[int, mmap.mmap] = {}
        self._in_use = 0
        # Filled by the garbage collector, in any thread.
        self._dropped: deque[int] = deque()

    def take(self, payload: Payload, new: list[mmap.mmap], max_in_use: int) -> list[Any]:
        """The pieces of a serialized batch. The slot is in use until all views of them are dropped."""
        if not isinstance(payload, InSlot):
            return payload
        if new:
            self._slots[payload.slot] = new[0]
        whole = np.frombuffer(self._slots[payload.slot], np.uint8)
        weakref.finalize(whole, self._dropped.append, payload.slot)
        self._in_use += 1
        pieces = [whole[span] for span in _spans(payload.sizes)]
        # Each slot takes a file descriptor, so a caller who keeps every batch gets copies.
        must_copy = self._in_use - len(self._dropped) > max_in_use
        return [piece.copy() for piece in pieces] if must_copy else pieces

    def freed(self) -> list[int]:
        """The slots that the worker may reuse, since the last call."""
        slots = [self._dropped.popleft() for _ in range(len(self._dropped))]
        self._in_use -= len(slots)
        return slots


def _spans(sizes: list[int]) -> Iterator[slice]:
    start = ALIGNMENT
    for size in sizes:
        yield slice(start, start + size)
        start += aligned(size)


# --- Pinned memory ---


class _Pinning(NamedTuple):
    batch: Future[Any]


class Pinner:
    """Copies batches to pinned memory in a background thread."""

    def __init__(self, device: int) -> None:
        # A thread starts on GPU 0, and would take memory there from every rank.
        self._thread = ThreadPoolExecutor(1, "pin-memory", _use_device, (device,))

    def start(self, batch: Any) -> _Pinning:
        return _Pinning(self._thread.submit(pin_batch, batch))

    def result(self, batch: Any) -> Any:
        """Wait for what `start` returned, or pin any other batch now."""
        return batch.batch.result() if isinstance(batch, _Pinning) else pin_batch(batch)


def make_pinner() -> Pinner | None:
    """None, with a warning, if no device can use pinned memory."""
    if torch.accelerator.is_available() and not torch.backends.mps.is_available():
        current = getattr(torch.accelerator, "current_device_index", None)
        return Pinner((current or torch.accelerator.current_device_idx)())
    message = "pin_memory=True has no effect, as there is no GPU that can use pinned memory."
    warnings.warn(message, stacklevel=depth_of_caller())
    return None


def _use_device(device: int) -> None:
    # Its later name, set_device_index, is not in torch 2.6.
    (getattr(torch.accelerator, "set_device_index", None) or torch.accelerator.set_device_idx)(device)
