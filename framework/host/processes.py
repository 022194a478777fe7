"""Processes: starting and ending children, talking to them, stop signals, and a watchdog for hangs.

The memory has no file, so it ends with the last process that holds it, even after a kill. On Linux it is
not in /dev/shm, whose size therefore does not matter.
"""

import _thread
import ctypes
import errno
import gc
import hashlib
import logging
import mmap
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe, resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from subprocess import Popen
from types import FrameType, ModuleType
from typing import Any, NamedTuple, Self, TextIO, TypeVar

import psutil

from framework.host.errors import Interrupted, escape_what_cannot_be_printed
from framework.host.files import replace_file, retry_if_locked
from framework.host.system import job_objects, tie_to_parent

# Unlike its parent, it is not silenced on other ranks than the main one.
log = logging.getLogger("crosstrain.watchdog")

# The stream may take more later.
_PASSING = {errno.ENOSPC, errno.EDQUOT, errno.EAGAIN}

_STOPS = {signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "no memory left",
    0xC00000FD: "a stack overflow",
    0xC000012D: "no room in the page file",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort in native code",
}
CAN_LIST_HANDLES = sys.platform == "linux"
_starting = threading.Lock()

# Windows makes a blank mapping, rather than fail, for a name that has gone. The mark tells the two apart.
_MARK = b"crosstrain"
ALIGNMENT = 64
_MFD_CLOEXEC = 1
_MOST_IN_A_WINDOWS_WAIT = 60

Facts = dict[str, Any]

Item = TypeVar("Item")
_END: Any = object()

WATCHDOG_INTERVAL = 0.25
# A stall is at least this long, and this many times the longest pause so far.
LEAST_SECONDS, LEAST_FACTOR = 60.0, 5
SECONDS_AFTER_SIGNAL = 3.0
MOST_FRAMES = 12

POLL_INTERVAL = 0.1
# Orders: save and stop, for a signal; end, as another rank has failed; exit at once.
STOP, LEAVE, ABORT = "stop", "leave", "abort"
# Each rank posts one of these, under its number.
OUTCOME, FAILURE = "outcome", "failure"
JOB = "job"
# A job holds its secrets, and a kill leaves the folder behind. So the key is only in the environment.
MAILBOX_KEY, SALT_BYTES = "CROSSTRAIN_MAILBOX_KEY", 16


def survive_dead_console() -> list[TextIO]:
    """From now on, what can't be printed is dropped. Returns the streams that it has changed.

    The streams stay the same objects, as loggers, progress bars and the user's code already hold them.
    """
    streams = [one for one in (sys.stdout, sys.stderr) if "write" not in getattr(one, "__dict__", ["write"])]
    for stream in streams:
        vars(stream).update(
            {name: partial(_try, stream, getattr(stream, name)) for name in ("write", "flush")}
        )
    return streams


@contextmanager
def surviving_dead_console() -> Iterator[None]:
    streams = survive_dead_console()
    try:
        yield
    finally:
        for stream in streams:
            with suppress(ValueError):
                stream.flush()
            for name in "write", "flush":
                vars(stream).pop(name, None)


def _try(stream: TextIO, method: Callable[..., Any], *text: str) -> Any:
    try:
        return method(*text)
    except OSError as error:
        if error.errno not in _PASSING:
            # The descriptor too, for native code, for children, and for Python's own flush at exit.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), stream.fileno())
        return len(text[0]) if text else None


def default_start_method() -> str:
    # Asked this way, so that the script can still call set_start_method.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def start_child(method: str, name: str, target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """The child never runs the user's script, leaves group signals to its parent, and ends with it."""
    # Linux signals a child when the thread that made it ends, and a fork server is not the parent.
    direct = method != "forkserver" and threading.current_thread() is threading.main_thread()
    context: Any = multiprocessing.get_context(method)
    process: BaseProcess = context.Process(
        name=name, target=_run, args=(_OnArrival(), os.getpid(), direct, target, arguments), daemon=True
    )
    with _holding_signals(method), _hiding_main(method), _deaf_to_ctrl_c():
        process.start()
    tie_to_parent(process, with_descendants=True)
    return process


def leave_console_keys_to_parent() -> None:
    """Windows sends Ctrl+C and Ctrl+Break to every process on the console."""
    if sys.platform == "win32":
        from framework.host.windows import ignore_ctrl_c

        ignore_ctrl_c()
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)


def _arrive() -> None:
    leave_console_keys_to_parent()
    escape_what_cannot_be_printed()
    # As in lasting_imports. `_run` ends it.
    gc.disable()


class _OnArrival:
    """A child that is not forked unpickles this before its target, whose imports take seconds."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _arrive, ()


@contextmanager
def _hiding_main(method: str) -> Iterator[None]:
    """multiprocessing has a spawned child run the script again, if it can find one."""
    if method == "fork":
        yield
        return
    with _starting:
        main, stand_in = sys.modules["__main__"], ModuleType("__main__")
        # Other threads may be looking things up in it.
        vars(stand_in).update(vars(main), __spec__=None, __file__=None)
        sys.modules["__main__"] = stand_in
        try:
            yield
        finally:
            sys.modules["__main__"] = main


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """From the first instruction: on Windows, Ctrl+C is a fatal error to a Python that is starting."""
    if sys.platform == "win32":
        from framework.host.windows import spawning_in_new_groups

        with spawning_in_new_groups():
            yield
    else:
        yield


@contextmanager
def _holding_signals(method: str) -> Iterator[None]:
    # A fork server would pass the block on to every process that it ever starts.
    if sys.platform == "win32" or method == "forkserver":
        yield
        return
    if method == "spawn":
        # Starting it would lift the block.
        resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run(
    _: object, parent: int, direct: bool, target: Callable[..., None], arguments: tuple[Any, ...]
) -> None:
    # After a fork, a collection would also touch, and so copy, every page.
    gc.freeze()
    gc.enable()
    survive_dead_console()
    _leave_signals_to_parent()
    if direct:
        die_with_parent()
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    target(*arguments)


def die_with_parent() -> None:
    """On Linux. Unlike a thread that watches, it works while this process is suspended, or in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _leave_signals_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "win32":
        # A session, not just a group: a terminal stops a background job that touches it, as ffmpeg does.
        with suppress(OSError):
            os.setsid()
        for held_back in signal.sigpending() & _STOPS:
            signal.sigwait({held_back})
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)


def _end_with(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while is_alive(process):
            time.sleep(0.5)
    os._exit(1)


def kill_with_children(process: "BaseProcess | Popen[bytes]") -> None:
    """Ctrl+C does not reach the programs that a child has started, so they are ended here."""
    if sys.platform != "win32" and process.pid:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    if job := job_objects.pop(process, None):
        job.close()


def describe_exit(exit_code: int | None) -> str:
    if exit_code and exit_code in _WINDOWS_CRASHES:
        return f"crashed with {_WINDOWS_CRASHES[exit_code]} (0x{exit_code:X})"
    if exit_code is None or exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        return f"was killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was killed by signal {-exit_code}"


def open_handles() -> set[tuple[str, str]]:
    """The files and sockets that a forked child would share with this process. Only Linux tells."""
    found = set()
    for link in Path("/proc/self/fd").glob("*") if CAN_LIST_HANDLES else ():
        with suppress(OSError):
            found.add((link.name, str(link.readlink())))
    return {(number, target) for number, target in found if not target.startswith(("/dev/", "/proc/"))}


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


class ProbeResult(NamedTuple):
    """All that was learnt, even before a failure."""

    facts: Facts
    failure: str | None = None
    hung: bool = False


class Probe:
    """Starts at once, so that several work side by side. `question` has `seconds` for each of its yields."""

    def __init__(
        self, question: Callable[[], Iterator[Facts]], seconds: float, method: str = "spawn"
    ) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._pipe, theirs = Pipe(duplex=False)
        self._process, self._failure = None, None
        try:
            self._process = start_child(method, "crosstrain-probe", _ask, question, theirs)
        except (OSError, EOFError) as error:
            self._failure = f"no process could be started ({error})"
        theirs.close()

    def answer(self) -> ProbeResult:
        facts: Facts = {}
        if self._process is None:
            return ProbeResult(facts, self._failure)
        try:
            while self._pipe.poll(max(0, self._deadline - time.monotonic())):
                if not isinstance(message := self._pipe.recv(), dict):
                    return ProbeResult(facts, message)
                facts |= message
                self._deadline = time.monotonic() + self._seconds
            return ProbeResult(facts, f"it did not answer within {self._seconds:g} seconds", hung=True)
        except (EOFError, OSError):
            self._process.join(5)
            return ProbeResult(facts, f"the process {describe_exit(self._process.exitcode)}")
        finally:
            self._pipe.close()
            kill_with_children(self._process)
            self._process.join(1)


def silence_output() -> None:
    """Native code's too. For a child whose libraries would print into its parent's output."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for stream in 1, 2:
            with suppress(OSError):
                os.dup2(nowhere.fileno(), stream)


def _ask(question: Callable[[], Iterator[Facts]], pipe: Any) -> None:
    silence_output()
    try:
        for facts in question():
            pipe.send(facts)
    except BaseException as error:
        pipe.send(" ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip("."))
    else:
        pipe.send(None)


class _GivenUp(BaseException):
    """No Exception, which the user's data code may catch."""


class StopSignals:
    """While entered, Ctrl+C, SIGTERM and SIGHUP raise Interrupted, until `defer` is called."""

    def __init__(self) -> None:
        self.received = 0
        self.is_deferred = False
        self.is_loading = self.has_given_up = False
        self.batches_loaded = 0
        self._gives_up = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for name in "SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP":
                number = getattr(signal, name, None)
                # Under nohup, the run is meant to go on.
                if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(self) -> None:
        """From now on, only note a signal for the caller to act on. A second Ctrl+C still stops at once."""
        self.is_deferred = True

    def loading(self, batches: Iterable[Item]) -> Iterator[Item]:
        """They end early, with `has_given_up` set, if `give_up_loading` is called during a wait for one."""
        iterator = None
        while True:
            try:
                self.is_loading = True
                iterator = iter(batches) if iterator is None else iterator
                batch = next(iterator, _END)
            except _GivenUp:
                self.has_given_up = True
                return
            finally:
                self.is_loading = False
            if batch is _END:
                return
            self.batches_loaded += 1
            yield batch

    def give_up_loading(self) -> None:
        """From another thread. Only SIGINT ends a blocking call on Windows too."""
        self._gives_up = True
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:
            signal_main_thread(signal.SIGINT)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self._gives_up and number == signal.SIGINT:
            self._gives_up = False
            if self.is_loading:
                raise _GivenUp
        elif not self.is_deferred or (self.received and number == signal.SIGINT):
            raise Interrupted(number)
        else:
            self.received = number


def signal_main_thread(number: int) -> None:
    if sys.platform == "win32":
        _thread.interrupt_main(signal.Signals(number))
    else:
        # A real signal, which also ends a blocking call.
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def is_suspended(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # The python.exe of a virtual environment only starts the real one, and waits.
        is_wrapper = sys.platform == "win32" and sys.prefix != sys.base_prefix
        return any(
            one.status() == psutil.STATUS_STOPPED for one in (process.children() if is_wrapper else [process])
        )
    except psutil.Error:
        return False


def is_alive(process: psutil.Process) -> bool:
    try:
        # Windows has no zombies, and lists every thread of the system to give a status.
        return process.is_running() and (sys.platform == "win32" or process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@contextmanager
def watchdog(signals: StopSignals, step: Callable[[], int], timeout: float, who: str) -> Iterator[None]:
    """A stall is reported after `timeout` seconds at the latest."""
    ended = threading.Event()
    arguments = ended, threading.get_ident(), signals, step, timeout, who
    thread = threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        # A debugger may keep it suspended.
        thread.join(1)


def _watch(
    ended: threading.Event,
    thread: int,
    signals: StopSignals,
    step: Callable[[], int],
    timeout: float,
    who: str,
) -> None:
    # Looks are counted, not seconds, so that a suspended process has not stalled.
    progress, idle, longest, signalled, is_told = None, 0.0, 0.0, 0.0, False
    while not ended.wait(WATCHDOG_INTERVAL):
        if (now := (step(), signals.batches_loaded)) != progress:
            progress, idle, longest, signalled, is_told = now, 0.0, max(longest, idle), 0.0, False
            continue
        idle += WATCHDOG_INTERVAL
        signalled += WATCHDOG_INTERVAL * bool(signals.received)
        gives_up = signals.is_loading and signalled >= SECONDS_AFTER_SIGNAL
        if not is_told and (gives_up or idle >= min(timeout, max(LEAST_SECONDS, LEAST_FACTOR * longest))):
            is_told = True
            _report(thread, f"{who} has made no progress for {idle:.0f} s, after step {step():,}", signals)
        if gives_up:
            signalled = 0.0
            signals.give_up_loading()


def _report(thread: int, problem: str, signals: StopSignals) -> None:
    frames = traceback.extract_stack(sys._current_frames().get(thread), MOST_FRAMES)
    hint = "\nIt is waiting for data. If that is from a loader worker, set num_workers to 0 to see the line."
    stack = "".join(frames.format()).rstrip()
    log.warning("%s. It is here:\n%s%s", problem, stack, hint * signals.is_loading)


@dataclass(frozen=True)
class Mailbox:
    path: Path

    def order(self, name: str) -> None:
        retry_if_locked((self.path / name).touch)

    def has(self, name: str) -> bool:
        return os.path.exists(self.path / name)  # noqa: PTH110 - never raises

    def post(self, name: str, value: Any) -> None:
        partial, salt = self.path / f".{name}", secrets.token_bytes(SALT_BYTES)
        retry_if_locked(lambda: partial.write_bytes(salt + _masked(pickle.dumps(value), salt)))
        replace_file(partial, self.path / name)

    def read(self, name: str) -> Any:
        content = retry_if_locked((self.path / name).read_bytes)
        return pickle.loads(_masked(content[SALT_BYTES:], content[:SALT_BYTES]))

    def by_rank(self, kind: str) -> dict[int, Any]:
        return {int(file.suffix[1:]): self.read(file.name) for file in self.path.glob(f"{kind}.*")}

    def forget_attempt(self) -> None:
        for pattern in LEAVE, f"{OUTCOME}.*", f"{FAILURE}.*":
            for file in self.path.glob(pattern):
                retry_if_locked(file.unlink)


def _masked(content: bytes, salt: bytes) -> bytes:
    """Twice gives the content back."""
    mask = hashlib.shake_256(os.environ[MAILBOX_KEY].encode() + salt).digest(len(content))
    return (int.from_bytes(content) ^ int.from_bytes(mask)).to_bytes(len(content))


@contextmanager
def new_mailbox() -> Iterator[Mailbox]:
    os.environ.setdefault(MAILBOX_KEY, secrets.token_hex())
    with tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as folder:
        yield Mailbox(Path(folder))


def wait_until(condition: Callable[[], Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL)
