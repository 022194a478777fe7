"""Passes datasets and batches between processes through shared memory."""

import importlib
import io
import mmap
import pickle
import sys
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np
import tblib
import torch
import xxhash
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage
from torch.utils.data._utils.pin_memory import pin_memory

from framework.host.errors import depth_of_caller
from framework.host.processes import ALIGNMENT, Segment, aligned
from framework.host.resources import MappedFile
from framework.loader.pickling import (
    Bytes,
    JobPickler,
    LoaderJob,
    Slot,
    address_of,
    adopt,
    is_plain,
    reduce_plain,
    reduce_storage,
    reduce_typed,
)

# Blocks are grouped, since each segment takes file descriptors; but a segment stays while any block does.
SEGMENT_BYTES = 2**26
MOST_SEGMENTS = 16

# More could fill the pipe, and stall the worker until the main process reads.
LARGEST_IN_PIPE = 3000
SPARE_ROOM = 1.25

# Smaller arrays are copied, so that a kept label does not hold on to the memory of its whole batch.
SMALLEST_BUFFER = 2**16
MOST_CHAINED_ERRORS = 8
# Classes that went to workers by value return by number. Unpickled whole, they would replace the methods
# of the user's own class with copies.
_sent_classes: WeakValueDictionary[int, type] = WeakValueDictionary()
_received_classes: dict[int, tuple[int, type]] = {}
_OURS = {__name__, "framework.loader.pickling", "framework.loader.epochs", "framework.loader.fetch"}

# Switches that scripts set at their top, which a spawned worker never runs.
_SWITCHES = {"PIL.Image": "MAX_IMAGE_PIXELS", "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES"}


class InSegment(NamedTuple):
    segment: int
    offset: int
    size: int


@dataclass
class _Place:
    segment: Segment
    offset: int


class SnapshotId(NamedTuple):
    """Names a range of the main process's memory, with its content."""

    address: int
    size: int
    checksum: int


# A Token stands for memory that the worker got by fork.
Location = InSegment | MappedFile | SnapshotId
_places: WeakValueDictionary[SnapshotId, _Place] = WeakValueDictionary()


class JobSnapshot:
    """Raises whatever pickling raises. A pickle of more than `most_bytes` is measured, but not kept."""

    def __init__(self, job: LoaderJob, most_bytes: int, slots: Sequence[Slot] = ()) -> None:
        sink = _Sink(most_bytes)
        pickler = JobPickler(sink)
        switches = {m: getattr(sys.modules[m], name) for m, name in _SWITCHES.items() if m in sys.modules}
        pickler.dump((job, torch.get_default_dtype(), switches, list(slots), _SentByValue(pickler)))
        self.job = job
        self.size = sink.size
        self.kept = sink.size <= most_bytes
        self.classes = register(pickler.classes)
        self.heirlooms = pickler.heirlooms
        self.memory: dict[SnapshotId, Bytes] = {}
        # The pickle, then each large array.
        self.blocks: list[SnapshotId | MappedFile] = [
            pickler.file_behind(block) or self._token(block)
            for block in (np.frombuffer(sink.content, np.uint8), *pickler.blocks)
        ]
        # Not the addresses: an object may make a new array each time that it is pickled.
        contents = [block[1:] if isinstance(block, SnapshotId) else block for block in self.blocks]
        self._identity = sink.checksum.intdigest(), contents, list(map(id, self.heirlooms))
        # Where the blocks are in shared memory, once a worker has needed them.
        self.places: dict[SnapshotId, Any] = {}

    def _token(self, block: Bytes) -> SnapshotId:
        # The checksum finds changes made in place. A read-only array has none to find.
        address = address_of(block)
        token = SnapshotId(
            address, len(block), xxhash.xxh3_64_intdigest(block.data) if block.flags.writeable else address
        )
        self.memory[token] = block
        return token

    def same_as(self, other: "JobSnapshot") -> bool:
        return self._identity == other._identity


def claim_places(snapshot: JobSnapshot) -> None:
    """Hold on to the copies that are there already, before their snapshot goes."""
    snapshot.places.update({token: place for token in snapshot.memory if (place := _places.get(token))})


def unshared_bytes(snapshot: JobSnapshot, inherited: Collection[SnapshotId] = ()) -> int:
    return sum(token.size for token in _unshared(snapshot, inherited))


def locate(snapshot: JobSnapshot, inherited: Collection[SnapshotId]) -> tuple[list[Location], list[Segment]]:
    """Where a worker finds each block, and the segments to hand it."""
    for group in _groups(_unshared(snapshot, inherited)):
        segment, offset = Segment(ALIGNMENT + sum(aligned(token.size) for token in group)), ALIGNMENT
        for token in group:
            np.frombuffer(segment.memory, np.uint8, token.size, offset)[:] = snapshot.memory[token]
            _places[token] = snapshot.places[token] = _Place(segment, offset)
            offset += aligned(token.size)
    numbers: dict[Segment, int] = {}
    locations: list[Location] = []
    for block in snapshot.blocks:
        if isinstance(block, SnapshotId) and block not in inherited:
            place = snapshot.places[block]
            locations.append(
                InSegment(numbers.setdefault(place.segment, len(numbers)), place.offset, block.size)
            )
        else:
            locations.append(block)
    return locations, list(numbers)


def _unshared(snapshot: JobSnapshot, inherited: Collection[SnapshotId]) -> list[SnapshotId]:
    claim_places(snapshot)
    return [token for token in snapshot.memory if token not in snapshot.places and token not in inherited]


def _groups(tokens: list[SnapshotId]) -> Iterator[list[SnapshotId]]:
    most = max(SEGMENT_BYTES, sum(token.size for token in tokens) // MOST_SEGMENTS)
    group, size = list[SnapshotId](), 0
    for token in tokens:
        if group and size + token.size > most:
            yield group
            group, size = [], 0
        group.append(token)
        size += token.size
    if group:
        yield group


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


class _Pending(NamedTuple):
    batch: Future[Any]


class Pinner:
    def __init__(self, device: int) -> None:
        # A thread starts on GPU 0, and would take memory there from every rank.
        self._thread = ThreadPoolExecutor(1, "pin-memory", _use_device, (device,))

    def start(self, batch: Any) -> _Pending:
        return _Pending(self._thread.submit(_pinned, batch))

    def result(self, batch: Any) -> Any:
        return batch.batch.result() if isinstance(batch, _Pending) else _pinned(batch)


def _pinned(batch: Any) -> Any:
    """Pinning only speeds a copy up. A batch that can't be pinned, as one on the GPU, stays as it is."""
    try:
        return pin_memory(batch)
    except RuntimeError as error:
        if "cannot pin" not in str(error):
            raise
        return batch


def _use_device(device: int) -> None:
    # Its later name, set_device_index, is not in torch 2.6.
    (getattr(torch.accelerator, "set_device_index", None) or torch.accelerator.set_device_idx)(device)


def pinner() -> Pinner | None:
    if torch.accelerator.is_available() and not torch.backends.mps.is_available():
        current = getattr(torch.accelerator, "current_device_index", None)
        return Pinner((current or torch.accelerator.current_device_idx)())
    message = "pin_memory=True has no effect, as there is no GPU that can use pinned memory."
    warnings.warn(message, stacklevel=depth_of_caller())
    return None


def register(classes: list[type]) -> dict[int, type]:
    numbered = {id(kind): kind for kind in classes}
    _sent_classes.update(numbered)
    return numbered


def adopt_classes(numbered: dict[int, type]) -> None:
    """In a worker, what `register` returned."""
    _received_classes.update({id(kind): (number, kind) for number, kind in numbered.items()})


def _sent_class(number: int) -> type:
    return _sent_classes[number]


def serialize(value: Any) -> list[memoryview]:
    """The pickle, then the memory of each large array."""
    sink, buffers = io.BytesIO(), list[memoryview]()

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < SMALLEST_BUFFER):
            buffers.append(buffer.raw())
        return small

    _Pickler(sink, 5, stays_in_pickle).dump(value)
    return [sink.getbuffer(), *buffers]


def deserialize(pieces: list[Any]) -> Any:
    return pickle.loads(pieces[0], buffers=pieces[1:])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor) and _is_part_of_more(value):
            # A row of the dataset would take the whole dataset with it.
            own = value.detach().clone().as_subclass(kind).requires_grad_(value.requires_grad)
            vars(own).update(vars(value))
            return reduce_plain(own) if is_plain(own) else own.__reduce_ex__(5)
        if kind is Tensor and is_plain(value):
            return reduce_plain(value)
        if kind is TypedStorage and value._untyped_storage.device.type == "cpu":
            return reduce_typed(value)
        if kind is UntypedStorage:
            return reduce_storage(value, SMALLEST_BUFFER)
        if id(value) in _received_classes:
            return _sent_class, (_received_classes[id(value)][0],)
        # cloudpickle's check that these can be imported takes longer than packing a small batch.
        if getattr(value, "__module__", None) in _OURS and callable(value):
            return NotImplemented
        return super().reducer_override(value)


def _is_part_of_more(tensor: Tensor) -> bool:
    with suppress(RuntimeError):  # sparse, and the like
        return not tensor.is_nested and tensor.untyped_storage().nbytes() > tensor.nbytes
    return False


class WorkerException(NamedTuple):
    """An error in a form that always pickles, with its traceback and what led to it."""

    kind: type[BaseException]
    whole: bytes | None
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]
    frames: dict[str, Any] | None
    earlier: "WorkerException | None"
    caused: bool

    @classmethod
    def of(cls, error: BaseException, depth: int = 0) -> "WorkerException":
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return cls(
            type(error),
            _intact_copy(error),
            error.args if _pickles(error.args) else tuple(map(str, error.args)),
            {name: value for name, value in vars(error).items() if _pickles(value)},
            tblib.Traceback(error.__traceback__).to_dict() if error.__traceback__ else None,
            cls.of(earlier, depth + 1) if earlier and depth < MOST_CHAINED_ERRORS else None,
            error.__cause__ is not None,
        )

    def rebuilt(self) -> BaseException:
        error: BaseException = pickle.loads(self.whole) if self.whole else self._without_its_constructor()
        vars(error).update(self.attributes)
        if self.earlier:
            setattr(error, "__cause__" if self.caused else "__context__", self.earlier.rebuilt())
        frames = tblib.Traceback.from_dict(self.frames).as_traceback() if self.frames else None
        return error.with_traceback(_without_columns(frames))

    def _without_its_constructor(self) -> BaseException:
        try:
            error = self.kind.__new__(self.kind)
        except TypeError:
            return RuntimeError(f"{self.kind.__name__}: {', '.join(map(str, self.arguments))}")
        error.args = self.arguments
        return error


def _without_columns(entry: TracebackType | None) -> TracebackType | None:
    """Those of tblib's frames would put ^^^ under the wrong words."""
    entries, rebuilt = list(traceback.walk_tb(entry)), None
    for frame, line in reversed(entries):
        rebuilt = TracebackType(rebuilt, frame, -1, line)
    return rebuilt


def _intact_copy(error: BaseException) -> bytes | None:
    """None for the many errors that can't be made again from their args, or come out with other words."""
    with suppress(Exception):
        trial = pickle.loads(pickle.dumps(error))
        if type(trial) is type(error) and str(trial) == str(error):
            return pickle.dumps(error)
    return None


def _pickles(value: Any) -> bool:
    try:
        serialize(value)
    except Exception:
        return False
    return True


class _SentByValue:
    """Pickled last, when all are known: the classes, and the globals of the functions, that went by value."""

    def __init__(self, pickler: JobPickler) -> None:
        self._classes, self._namespaces = pickler.classes, pickler.globals_ref

    def __reduce__(self) -> tuple[Any, ...]:
        return _settle, (register(self._classes), list(self._namespaces.values()))


def _settle(classes: dict[int, type], namespaces: list[dict[str, Any]]) -> None:
    """For code that looks names up as it runs, through globals() or pickle."""
    adopt_classes(classes)
    for kind in classes.values():
        if kind.__module__ in ("__main__", "__mp_main__"):
            vars(sys.modules["__main__"]).setdefault(kind.__qualname__, kind)
    for namespace in namespaces:
        for name, value in getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", {}).items():
            namespace.setdefault(name, value)


class _Sink:
    def __init__(self, most_bytes: int) -> None:
        self.content, self.size, self.checksum = bytearray(), 0, xxhash.xxh3_64()
        self._most_bytes = most_bytes

    def write(self, chunk: Any) -> None:
        raw = pickle.PickleBuffer(chunk).raw()
        self.checksum.update(raw)
        self.size += len(raw)
        if self.size <= self._most_bytes:
            self.content += raw
        else:
            self.content.clear()


def restore(blocks: Sequence[Any]) -> LoaderJob:
    """In a worker, from the memory of a snapshot's blocks."""
    job, dtype, switches, slots, _ = pickle.loads(blocks[0], buffers=blocks[1:])
    adopt(slots)
    torch.set_default_dtype(dtype)
    for module, value in switches.items():
        setattr(importlib.import_module(module), _SWITCHES[module], value)
    assert isinstance(job, LoaderJob)
    return job
