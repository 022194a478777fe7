"""Messages between two processes, with shared memory attached.

The memory has no file, so it ends with the last process that holds it, even after a kill. On Linux it is
not in /dev/shm, whose size therefore does not matter.
"""

import ctypes
import mmap
import os
import pickle
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

# Windows makes a blank mapping, rather than fail, for a name that has gone. The mark tells the two apart.
_MARK = b"crosstrain"
ALIGNMENT = 64
_MFD_CLOEXEC = 1
_MOST_IN_A_WINDOWS_WAIT = 60


class Segment:
    """Shared memory. Its content starts at ALIGNMENT."""

    descriptor = -1

    def __init__(self, size: int) -> None:
        self.name = f"crosstrain-{uuid.uuid4().hex}"
        if sys.platform == "win32":
            self.memory = mmap.mmap(-1, size, self.name)
        else:
            self.descriptor = _nameless_file()
            os.ftruncate(self.descriptor, size)
            self.memory = mmap.mmap(self.descriptor, size)
        self.memory[: len(_MARK)] = _MARK

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def _nameless_file() -> int:
    if sys.platform == "linux":
        # Through libc, as conda's Python has no os.memfd_create. A temporary file may be written to the disk.
        with suppress(AttributeError):
            if (descriptor := int(ctypes.CDLL(None).memfd_create(b"crosstrain", _MFD_CLOEXEC))) >= 0:
                return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def wait_for_any(connections: Sequence[Any], seconds: float) -> list[Any]:
    """Those that can be read. It may return early, with none."""
    most = _MOST_IN_A_WINDOWS_WAIT
    try:
        if sys.platform != "win32" or len(connections) <= most:
            return wait(connections, seconds)
        groups = [connections[start : start + most] for start in range(0, len(connections), most)]
        deadline = time.monotonic() + seconds
        while not (readable := [one for group in groups for one in wait(group, 0)]):
            if time.monotonic() >= deadline:
                break
            time.sleep(0.001)
    # Windows raises this for a Ctrl+C whose handler only takes note of it.
    except InterruptedError:
        return []
    return readable


class Channel:
    """One end of a multiprocessing pipe. It raises EOFError or OSError once the other end has gone."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def send(self, message: Any, segments: Sequence[Segment] = ()) -> None:
        attached = [(segment.name, len(segment.memory)) for segment in segments]
        self.connection.send_bytes(pickle.dumps((message, attached)))
        if sys.platform != "win32":
            for segment in segments:
                with self._socket() as end:
                    socket.send_fds(end, [b"."], [segment.descriptor])

    def receive(self, access: int) -> tuple[Any, list[mmap.mmap]]:
        message, attached = pickle.loads(self.connection.recv_bytes())
        return message, [self._attach(name, size, access) for name, size in attached]

    def _attach(self, name: str, size: int, access: int) -> mmap.mmap:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size, name, access)
        else:
            with self._socket() as end:
                descriptors = socket.recv_fds(end, 1, 1)[1]
            if not descriptors:
                raise EOFError
            try:
                memory = mmap.mmap(descriptors[0], size, access=access)
            finally:
                os.close(descriptors[0])
        if memory[: len(_MARK)] != _MARK:
            raise EOFError
        return memory

    def _socket(self) -> socket.socket:
        end = socket.socket(fileno=os.dup(self.connection.fileno()))
        # After socket.setdefaulttimeout, the line above leaves the pipe itself non-blocking.
        end.setblocking(True)
        return end
