"""The job as it was when a pass began, in the form that workers get."""

import importlib
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from framework.host.mappings import MappedFile
from framework.loader import parcels
from framework.loader.module_globals import Slot, adopt
from framework.loader.pickler import Bytes, JobPickler, address_of
from framework.loader.reader import Job

# Switches that scripts set at their top, which a spawned worker never runs.
_SWITCHES = {"PIL.Image": "MAX_IMAGE_PIXELS", "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES"}


class Token(NamedTuple):
    """Names a range of the main process's memory, with its content."""

    address: int
    size: int
    checksum: int


class Snapshot:
    """Raises whatever pickling raises. A pickle of more than `most_bytes` is measured, but not kept."""

    def __init__(self, job: Job, most_bytes: int, slots: Sequence[Slot] = ()) -> None:
        sink = _Sink(most_bytes)
        pickler = JobPickler(sink)
        switches = {m: getattr(sys.modules[m], name) for m, name in _SWITCHES.items() if m in sys.modules}
        pickler.dump((job, torch.get_default_dtype(), switches, list(slots), _SentByValue(pickler)))
        self.job = job
        self.size = sink.size
        self.kept = sink.size <= most_bytes
        self.classes = parcels.register(pickler.classes)
        self.heirlooms = pickler.heirlooms
        self.memory: dict[Token, Bytes] = {}
        # The pickle, then each large array.
        self.blocks: list[Token | MappedFile] = [
            pickler.file_behind(block) or self._token(block)
            for block in (np.frombuffer(sink.content, np.uint8), *pickler.blocks)
        ]
        # Not the addresses: an object may make a new array each time that it is pickled.
        contents = [block[1:] if isinstance(block, Token) else block for block in self.blocks]
        self._identity = sink.checksum.intdigest(), contents, list(map(id, self.heirlooms))
        # Where the blocks are in shared memory, once a worker has needed them.
        self.places: dict[Token, Any] = {}

    def _token(self, block: Bytes) -> Token:
        # The checksum finds changes made in place. A read-only array has none to find.
        address = address_of(block)
        token = Token(
            address, len(block), xxhash.xxh3_64_intdigest(block.data) if block.flags.writeable else address
        )
        self.memory[token] = block
        return token

    def same_as(self, other: "Snapshot") -> bool:
        return self._identity == other._identity


class _SentByValue:
    """Pickled last, when all are known: the classes, and the globals of the functions, that went by value."""

    def __init__(self, pickler: JobPickler) -> None:
        self._classes, self._namespaces = pickler.classes, pickler.globals_ref

    def __reduce__(self) -> tuple[Any, ...]:
        return _settle, (parcels.register(self._classes), list(self._namespaces.values()))


def _settle(classes: dict[int, type], namespaces: list[dict[str, Any]]) -> None:
    """For code that looks names up as it runs, through globals() or pickle."""
    parcels.adopt(classes)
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


def restore(blocks: Sequence[Any]) -> Job:
    """In a worker, from the memory of a snapshot's blocks."""
    job, dtype, switches, slots, _ = pickle.loads(blocks[0], buffers=blocks[1:])
    adopt(slots)
    torch.set_default_dtype(dtype)
    for module, value in switches.items():
        setattr(importlib.import_module(module), _SWITCHES[module], value)
    assert isinstance(job, Job)
    return job
