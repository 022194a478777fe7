"""Processes: starting and ending children, talking to them, stop signals, and a watchdog for hangs."""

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
from contextlib import ExitStack, contextmanager, suppress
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

from framework.host.errors import Interrupted, escape_unprintable_output
from framework.host.files import replace_file, retry_if_locked
from framework.host.system import freeze_objects, job_objects, tie_to_parent

# Unlike the "crosstrain" logger, this one also prints on ranks other than the main one.
log = logging.getLogger("crosstrain.watchdog")

# Child processes
CAN_LIST_HANDLES = sys.platform == "linux"
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "no memory left",
    0xC00000FD: "a stack overflow",
    0xC000012D: "no room in the page file",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort in native code",
}
_main_module_lock = threading.Lock()
# After these errors, a later write to the console may succeed.
_TRANSIENT_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EAGAIN}
# What a probe finds out.
Facts = dict[str, Any]

# Shared memory and pipes
ALIGNMENT = 64
# Starts every segment. For a name that is gone, Windows opens a blank mapping instead of failing.
_MAGIC = b"crosstrain"
_MFD_CLOEXEC = 1
_MAX_WINDOWS_WAIT_HANDLES = 60

# The mailbox
POLL_INTERVAL = 0.1
# Orders to the ranks: save and stop, after a signal; end, as another rank has failed; exit at once.
STOP, LEAVE, ABORT = "stop", "leave", "abort"
# Messages: the launcher posts the job, and each rank an outcome or a failure, with its number.
JOB, OUTCOME, FAILURE = "job", "outcome", "failure"
# A job contains secrets, and a kill leaves the folder behind. So the key is only in this variable.
MAILBOX_KEY = "CROSSTRAIN_MAILBOX_KEY"
_SALT_BYTES = 16

# Stop signals and the watchdog
_WATCHDOG_INTERVAL = 0.25
# A stall is at least this long, and this many times the longest pause so far.
_MIN_STALL_SECONDS, _MIN_STALL_FACTOR = 60.0, 5
# How long a run that was told to stop still waits for a batch.
SECONDS_AFTER_SIGNAL = 3.0
_MAX_FRAMES = 12
_Batch = TypeVar("_Batch")
_END: Any = object()


# --- Starting children ---
def default_start_method() -> str:
    # allow_none leaves the method unset, so that the script can still call set_start_method.
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def start_child(method: str, name: str, target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """Start a daemon process. It never runs the user's script, ignores Ctrl+C, and dies with its parent."""
    # die_with_parent fires when the creating *thread* ends, and a fork server's children are not ours.
    is_direct_child = method != "forkserver" and threading.current_thread() is threading.main_thread()
    context: Any = multiprocessing.get_context(method)
    process: BaseProcess = context.Process(
        name=name,
        target=_child_main,
        args=(_EarlySetup(), os.getpid(), is_direct_child, target, arguments),
        daemon=True,
    )
    with ExitStack() as undo:
        # A fork server would pass the signal mask on to every process that it ever starts.
        if sys.platform != "win32" and method != "forkserver":
            if method == "spawn":
                # Start the tracker first, since starting it unblocks the signals.
                resource_tracker.ensure_running()
            # The child inherits the blocked signals, until it has set its own handlers.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if method != "fork":
            undo.enter_context(_hide_main_module())
        if sys.platform == "win32":
            from framework.host.windows import spawning_in_new_groups

            # Ctrl+C is fatal to a Python that is still starting, so turn it off beforehand.
            undo.enter_context(spawning_in_new_groups())
        process.start()
    tie_to_parent(process, with_descendants=True)
    return process


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Hide the script from multiprocessing, which would run it again in a spawned child."""
    with _main_module_lock:
        main, stand_in = sys.modules["__main__"], ModuleType("__main__")
        # Other threads may be looking things up in it.
        vars(stand_in).update(vars(main), __spec__=None, __file__=None)
        sys.modules["__main__"] = stand_in
        try:
            yield
        finally:
            sys.modules["__main__"] = main


def open_handles() -> set[tuple[str, str]]:
    """The files and sockets that a forked child would share with this process. Empty except on Linux."""
    found = set()
    for link in Path("/proc/self/fd").glob("*") if CAN_LIST_HANDLES else ():
        with suppress(OSError):
            found.add((link.name, str(link.readlink())))
    return {(number, target) for number, target in found if not target.startswith(("/dev/", "/proc/"))}


# --- Inside a child ---
class _EarlySetup:
    """Runs `_early_setup` when a spawned child unpickles it, before the target's imports take seconds."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _early_setup, ()


def _early_setup() -> None:
    leave_console_keys_to_parent()
    escape_unprintable_output()
    # As in lasting_imports. `_child_main` enables it again.
    gc.disable()


def _child_main(
    _: object, parent: int, is_direct_child: bool, target: Callable[..., None], arguments: tuple[Any, ...]
) -> None:
    # After a fork, a collection would also touch, and so copy, every page.
    freeze_objects()
    gc.enable()
    survive_dead_console()
    _leave_signals_to_parent()
    if is_direct_child:
        die_with_parent()
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    target(*arguments)


def leave_console_keys_to_parent() -> None:
    """Ignore Ctrl+C and Ctrl+Break, which Windows sends to every process on the console."""
    if sys.platform == "win32":
        from framework.host.windows import ignore_ctrl_c

        ignore_ctrl_c()
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)


def _leave_signals_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "win32":
        # A session, not just a group: a terminal stops a background job that touches it, as ffmpeg does.
        with suppress(OSError):
            os.setsid()
        for pending in signal.sigpending() & _STOP_SIGNALS:
            signal.sigwait({pending})
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even if it is suspended or in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _exit_with_parent(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while is_alive(process):
            time.sleep(0.5)
    os._exit(1)


# --- Watching and ending children ---
def is_alive(process: psutil.Process) -> bool:
    try:
        # Windows has no zombies, and lists every thread of the system to give a status.
        return process.is_running() and (sys.platform == "win32" or process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def is_suspended(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # The python.exe of a virtual environment only starts the real one, and waits.
        is_wrapper = sys.platform == "win32" and sys.prefix != sys.base_prefix
        pythons = process.children() if is_wrapper else [process]
        return any(one.status() == psutil.STATUS_STOPPED for one in pythons)
    except psutil.Error:
        return False


def kill_with_children(process: "BaseProcess | Popen[bytes]") -> None:
    """Kill a child and the programs that it has started, which Ctrl+C does not reach."""
    if sys.platform != "win32" and process.pid:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    if job := job_objects.pop(process, None):
        job.close()


def describe_exit(exit_code: int | None) -> str:
    """How a process ended, such as "was killed by SIGKILL"."""
    if exit_code and exit_code in _WINDOWS_CRASHES:
        return f"crashed with {_WINDOWS_CRASHES[exit_code]} (0x{exit_code:X})"
    if exit_code is None or exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        return f"was killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was killed by signal {-exit_code}"


def wait_until(condition: Callable[[], Any], seconds: float) -> None:
    """Poll until `condition` is true, or `seconds` have passed."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL)


class ProbeResult(NamedTuple):
    """What a probe found out. If it failed, `facts` has what it yielded before."""

    facts: Facts
    failure: str | None = None
    hung: bool = False


class Probe:
    """Runs a generator of facts in a child process, where it may hang or crash safely.

    It starts at once, so that several can run in parallel. Each yield may take up to `seconds`.
    """

    def __init__(self, probe: Callable[[], Iterator[Facts]], seconds: float, method: str = "spawn") -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._pipe, child_end = Pipe(duplex=False)
        self._process, self._failure = None, None
        try:
            self._process = start_child(method, "crosstrain-probe", _probe_main, probe, child_end)
        except (OSError, EOFError) as error:
            self._failure = f"no process could be started ({error})"
        child_end.close()

    def answer(self) -> ProbeResult:
        """Wait for the probe to finish, and end its process."""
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


def _probe_main(probe: Callable[[], Iterator[Facts]], pipe: Any) -> None:
    silence_output()
    try:
        for facts in probe():
            pipe.send(facts)
    except BaseException as error:
        pipe.send(" ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip("."))
    else:
        pipe.send(None)


# --- The console ---
def survive_dead_console() -> list[TextIO]:
    """From now on, drop output that can't be printed, as after a terminal closes.

    The streams are patched in place, as loggers, progress bars and the user's code already hold them.
    Returns those that were patched.
    """
    streams = [one for one in (sys.stdout, sys.stderr) if "write" not in getattr(one, "__dict__", ["write"])]
    for stream in streams:
        for name in "write", "flush":
            vars(stream)[name] = partial(_ignore_write_errors, stream, getattr(stream, name))
    return streams


@contextmanager
def surviving_dead_console() -> Iterator[None]:
    """`survive_dead_console`, for the length of the block."""
    streams = survive_dead_console()
    try:
        yield
    finally:
        for stream in streams:
            with suppress(ValueError):
                stream.flush()
            for name in "write", "flush":
                vars(stream).pop(name, None)


def _ignore_write_errors(stream: TextIO, method: Callable[..., Any], *text: str) -> Any:
    try:
        return method(*text)
    except OSError as error:
        if error.errno not in _TRANSIENT_ERRORS:
            # Redirect the descriptor too, for native code, children, and Python's own flush at exit.
            with suppress(OSError):
                silence_output([stream.fileno()])
        return len(text[0]) if text else None


def silence_output(descriptors: Iterable[int] = (1, 2)) -> None:
    """Discard all further output to stdout and stderr, including that of native code and children."""
    with open(os.devnull, "wb") as devnull:  # noqa: PTH123
        for descriptor in descriptors:
            with suppress(OSError):
                os.dup2(devnull.fileno(), descriptor)


# --- Shared memory and pipes ---
class Segment:
    """A block of shared memory, whose content starts at the offset ALIGNMENT.

    It has no file, so it is freed with the last process that holds it, even after a kill. On Linux it is
    not in /dev/shm, whose size therefore does not matter.
    """

    descriptor = -1

    def __init__(self, size: int) -> None:
        self.name = f"crosstrain-{uuid.uuid4().hex}"
        if sys.platform == "win32":
            self.memory = mmap.mmap(-1, size, self.name)
        else:
            self.descriptor = _anonymous_file()
            os.ftruncate(self.descriptor, size)
            self.memory = mmap.mmap(self.descriptor, size)
        self.memory[: len(_MAGIC)] = _MAGIC

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


def _anonymous_file() -> int:
    if sys.platform == "linux":
        # Through libc, as conda's Python has no os.memfd_create. Unlike a temporary file, it stays in RAM.
        with suppress(AttributeError):
            if (descriptor := int(ctypes.CDLL(None).memfd_create(b"crosstrain", _MFD_CLOEXEC))) >= 0:
                return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def aligned(size: int) -> int:
    """Round up to a multiple of ALIGNMENT."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class Channel:
    """One end of a pipe that can also pass `Segment`s. Raises EOFError or OSError if the other has gone."""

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
        """The next message and its segments, mapped with this `mmap` access mode."""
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
        if memory[: len(_MAGIC)] != _MAGIC:
            raise EOFError
        return memory

    def _socket(self) -> socket.socket:
        end = socket.socket(fileno=os.dup(self.connection.fileno()))
        # After socket.setdefaulttimeout, the line above leaves the pipe itself non-blocking.
        end.setblocking(True)
        return end


def wait_for_any(connections: Sequence[Any], seconds: float) -> list[Any]:
    """Wait for connections to become readable, and return those. It may return early, with none."""
    size = _MAX_WINDOWS_WAIT_HANDLES
    try:
        if sys.platform != "win32" or len(connections) <= size:
            return wait(connections, seconds)
        groups = [connections[start : start + size] for start in range(0, len(connections), size)]
        deadline = time.monotonic() + seconds
        while not (readable := [one for group in groups for one in wait(group, 0)]):
            if time.monotonic() >= deadline:
                break
            time.sleep(0.001)
    # Windows raises this on Ctrl+C, even if the handler does not raise.
    except InterruptedError:
        return []
    return readable


# --- The mailbox ---
@dataclass(frozen=True)
class Mailbox:
    """A temporary folder through which a launcher and its ranks exchange orders and encrypted messages."""

    path: Path

    def order(self, name: str) -> None:
        """Raise a flag, such as STOP, that others poll with `has`."""
        retry_if_locked((self.path / name).touch)

    def has(self, name: str) -> bool:
        return os.path.exists(self.path / name)  # noqa: PTH110 - never raises

    def post(self, name: str, value: Any) -> None:
        draft, salt = self.path / f".{name}", secrets.token_bytes(_SALT_BYTES)
        retry_if_locked(lambda: draft.write_bytes(salt + _xor_with_key(pickle.dumps(value), salt)))
        replace_file(draft, self.path / name)

    def read(self, name: str) -> Any:
        content = retry_if_locked((self.path / name).read_bytes)
        return pickle.loads(_xor_with_key(content[_SALT_BYTES:], content[:_SALT_BYTES]))

    def by_rank(self, kind: str) -> dict[int, Any]:
        """Each rank's message of this kind, OUTCOME or FAILURE."""
        return {int(file.suffix[1:]): self.read(file.name) for file in self.path.glob(f"{kind}.*")}

    def clear_attempt(self) -> None:
        """Clear what the last attempt left, before the ranks restart."""
        for pattern in LEAVE, f"{OUTCOME}.*", f"{FAILURE}.*":
            for file in self.path.glob(pattern):
                retry_if_locked(file.unlink)


@contextmanager
def new_mailbox() -> Iterator[Mailbox]:
    os.environ.setdefault(MAILBOX_KEY, secrets.token_hex())
    with tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as folder:
        yield Mailbox(Path(folder))


def _xor_with_key(content: bytes, salt: bytes) -> bytes:
    """Encrypt or decrypt, with the key in the variable MAILBOX_KEY."""
    mask = hashlib.shake_256(os.environ[MAILBOX_KEY].encode() + salt).digest(len(content))
    return (int.from_bytes(content) ^ int.from_bytes(mask)).to_bytes(len(content))


# --- Stop signals and the watchdog ---
class _LoadingAborted(BaseException):
    """Not an Exception, so that the user's data code does not catch it."""


class StopSignals:
    """A context in which Ctrl+C, SIGTERM and SIGHUP raise Interrupted, or after `defer` set `received`."""

    def __init__(self) -> None:
        self.received = 0
        self.is_deferred = False
        self.is_loading = self.has_given_up = False
        self.batches_loaded = 0
        self._is_aborting = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for name in "SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP":
                number = getattr(signal, name, None)
                # Under nohup, the run is meant to go on.
                if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(self) -> None:
        """From now on, only record a signal for the caller to act on. A second Ctrl+C still raises."""
        self.is_deferred = True

    def loading(self, batches: Iterable[_Batch]) -> Iterator[_Batch]:
        """Iterate over `batches`. If `give_up_loading` interrupts a wait, end and set `has_given_up`."""
        iterator = None
        while True:
            try:
                self.is_loading = True
                iterator = iter(batches) if iterator is None else iterator
                batch = next(iterator, _END)
            except _LoadingAborted:
                self.has_given_up = True
                return
            finally:
                self.is_loading = False
            if batch is _END:
                return
            self.batches_loaded += 1
            yield batch

    def give_up_loading(self) -> None:
        """From another thread, interrupt the main thread's wait for a batch."""
        self._is_aborting = True
        # Only SIGINT interrupts a blocking call on Windows too.
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:
            signal_main_thread(signal.SIGINT)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self._is_aborting and number == signal.SIGINT:
            self._is_aborting = False
            if self.is_loading:
                raise _LoadingAborted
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


@contextmanager
def watchdog(signals: StopSignals, step: Callable[[], int], timeout: float, who: str) -> Iterator[None]:
    """Log where this thread is if training stalls, after `timeout` seconds at the latest.

    After a stop signal, it also interrupts a wait for a batch that does not come.
    """
    ended, watched = threading.Event(), threading.get_ident()

    def watch() -> None:
        # Time is counted in wake-ups and not by the clock, so that being suspended is no stall.
        progress, idle, longest, since_signal, is_reported = None, 0.0, 0.0, 0.0, False
        while not ended.wait(_WATCHDOG_INTERVAL):
            if (now := (step(), signals.batches_loaded)) != progress:
                progress, longest = now, max(longest, idle)
                idle, since_signal, is_reported = 0.0, 0.0, False
                continue
            idle += _WATCHDOG_INTERVAL
            if signals.received:
                since_signal += _WATCHDOG_INTERVAL
            gives_up = signals.is_loading and since_signal >= SECONDS_AFTER_SIGNAL
            is_stalled = idle >= min(timeout, max(_MIN_STALL_SECONDS, _MIN_STALL_FACTOR * longest))
            if (gives_up or is_stalled) and not is_reported:
                is_reported = True
                problem = f"{who} has made no progress for {idle:.0f} s, after step {step():,}"
                _report_stall(watched, problem, signals)
            if gives_up:
                since_signal = 0.0
                signals.give_up_loading()

    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        # With a time-out, since a debugger may keep the thread suspended.
        thread.join(1)


def _report_stall(thread: int, problem: str, signals: StopSignals) -> None:
    frames = traceback.extract_stack(sys._current_frames().get(thread), _MAX_FRAMES)
    hint = "\nIt is waiting for data. If that is from a loader worker, set num_workers to 0 to see the line."
    stack = "".join(frames.format()).rstrip()
    log.warning("%s. It is here:\n%s%s", problem, stack, hint if signals.is_loading else "")
