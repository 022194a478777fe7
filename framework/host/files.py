"""Paths, atomic writes and file locks that behave the same on every system.

Two things here exist for Windows:

- Long paths. `host_path` gives a Path that works at any length. `os.fspath`, which `open`, `os` and most
  libraries call, adds the extended-length prefix where needed; `str` stays plain, for messages and records.
- Locked files. If another program holds `summary.json` open, `write_latest` falls back on `summary.new.json`
  until the usual name is free. Read such a file through `read_latest` or `latest_version`.

Third-party packages are imported on use, since Cookiecutter's hook and `--help` import this module.
"""

import errno
import logging
import ntpath
import os
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, WindowsPath
from typing import Any, BinaryIO, Self, TypeVar

from framework.host.errors import RunError
from framework.host.system import os_name

log = logging.getLogger("crosstrain")

_IS_WINDOWS = os_name() == "windows"
CAN_RENAME_MAPPED_FILES = not _IS_WINDOWS
# Seconds between retries. Windows refuses a file while a virus scanner has it open, which is never long.
RETRY_DELAYS = (0.05, 0.2, 0.75, 2.0) if _IS_WINDOWS else ()

# Windows' limits. MAX_PATH counts the terminating null, so the longest path has 259 characters.
MAX_PATH = 260
# A folder must leave room for a file with an 8.3 name.
_MAX_FOLDER = MAX_PATH - 12
_MAX_NAME = 255
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f]')
_DEVICES = frozenset(
    {"CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"}
    | {port + digit for port in ("COM", "LPT") for digit in "123456789¹²³"}
)
# The drive or server that a Windows path starts with.
_ANCHOR = re.compile(r"(//[?.]/)?[a-z]:/|//[?.]/(unc/)?|//[^/]+/", re.IGNORECASE | re.ASCII)
_LONG_PREFIX = re.compile(r"[\\/]{2}\?[\\/](?:(UNC)[\\/]|(?=[a-z]:))", re.IGNORECASE)

_T = TypeVar("_T")
_JUNK = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("__macosx", "icon\r", "__pycache__", "lost+found", "@eadir", "#recycle"),
}


class FileLockedError(RunError):
    """A file can't be written. Windows gives the same error for a locked file and a forbidden one."""


class DiskFullError(RunError):
    """A file can't be written, because the disk or the user's quota is full."""


# --- Paths ---
def local_path(text: str) -> Path:
    """Convert a path from a config, which may have `~` or another system's slashes."""
    return host_path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 - Path's needs an account


def is_junk(name: str) -> bool:
    """Whether a file or folder of this name is one that systems and editors leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _JUNK or name.endswith("Zone.Identifier")


def is_address(text: str) -> bool:
    """Whether `text` is an address such as s3://bucket/prefix, and no path. `C://data` is a path."""
    return re.match(r"[A-Za-z][\w+]+://", text) is not None


def host_path(path: str | os.PathLike[str]) -> Path:
    """A Path that works at any length, on Windows too. So do the paths derived from it."""
    return _AnyLengthPath(without_long_prefix(os.fspath(path))) if _IS_WINDOWS else Path(path)


def long_path(path: Path, room: int = MAX_PATH) -> str:
    """The path as a string that stays usable after appending up to `room` characters; by default, any."""
    text = str(path)
    if not _IS_WINDOWS:
        return text
    # The limit applies to the absolute path. Also, Windows resolves no `..` or `/` after the prefix.
    absolute = ntpath.abspath(text)
    if utf16_length(absolute) + room < _MAX_FOLDER or absolute.startswith(("\\\\?\\", "\\\\.\\")):
        return text
    return f"\\\\?\\UNC{absolute[1:]}" if absolute.startswith("\\\\") else f"\\\\?\\{absolute}"


def without_long_prefix(text: str) -> str:
    """Strip Windows' extended-length prefix, which the file name in an OSError may have."""
    found = _LONG_PREFIX.match(text) if _IS_WINDOWS else None
    return "\\\\" * bool(found[1]) + text[found.end() :] if found else text


class _AnyLengthPath(WindowsPath):
    """A Windows path that adds the extended-length prefix when it is passed to the system."""

    def __fspath__(self) -> str:
        return long_path(self, 0)

    def resolve(self, strict: bool = False) -> Self:
        try:
            # Always with the prefix, since a link may lead from a short path to a long one.
            return type(self)(without_long_prefix(os.path.realpath(long_path(self), strict=strict)))
        except OSError:
            # realpath fails for long paths under Wine, and for every path on some RAM disks.
            if strict:
                raise
            absolute = type(self)(ntpath.abspath(str(self)))
            return absolute.parent.resolve() / absolute.name if absolute.name else absolute

    # From Python 3.13, the inherited iterdir and glob use str(self), which lacks the prefix.
    def iterdir(self) -> Generator[Self, None, None]:
        return (self / name for name in os.listdir(self))  # noqa: PTH208

    def glob(self, pattern: Any, **options: Any) -> Generator[Self, None, None]:
        root = WindowsPath(long_path(self))
        return (self.joinpath(*found.parts[len(root.parts) :]) for found in root.glob(pattern, **options))


def is_foreign(text: str) -> bool:
    """Whether `text` names a Windows drive or share, on a system that has none."""
    return not _IS_WINDOWS and re.match(r"[A-Za-z]:[\\/]|\\\\", text) is not None


def default_cache() -> Path:
    """The user's cache folder, or a temporary one for a user with no home."""
    import platformdirs

    with suppress(RuntimeError):
        usual = host_path(platformdirs.user_cache_dir("crosstrain", appauthor=False))
        if usual.is_absolute() and why_unwritable(usual) is None:
            return usual
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return host_path(tempfile.gettempdir()) / f"crosstrain-{user}"


# --- Windows' rules for names ---
def why_path_refused(path: str | Path) -> str | None:
    """Why the system that is running refuses this path, or None."""
    # Trying it would not tell: Windows drops a final dot, and takes `a:b` for a drive or a stream.
    return why_windows_refuses(str(path)) if _IS_WINDOWS else None


def why_windows_refuses(path: str) -> str | None:
    """Like `why_name_refused`, for a whole path with either kind of slash."""
    path = path.replace("\\", "/")
    # `a:b` counts as a name, and is refused: it would mean `b`, somewhere on drive A.
    anchor = _ANCHOR.match(path)
    names = path[anchor.end() if anchor else 0 :].split("/")
    reasons = (why_name_refused(name) for name in names if name not in ("", ".", ".."))
    return next(filter(None, reasons), None)


def why_name_refused(name: str) -> str | None:
    """Why Windows refuses this name for a file or folder, or None. It works on any system."""
    if found := _FORBIDDEN.search(name):
        return f"{name!r} has {found.group()!r} in it"
    if name.endswith((".", " ")):
        return f"{name!r} ends with a {'dot' if name.endswith('.') else 'space'}"
    device = name.partition(".")[0].rstrip(" ").upper()
    if device in _DEVICES:
        return f"{name!r} names the device {device}"
    if utf16_length(name) > _MAX_NAME:
        return f"{name[:20] + '...'!r} is a name of more than {_MAX_NAME} characters"
    return None


def utf16_length(text: str) -> int:
    """The length as Windows counts it: in UTF-16 code units, of which an emoji takes two."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


# --- Writing, removing and locking ---
@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing. Readers see the old one or the whole new one, even after a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with write_durably(partial, path) as file:
            yield file
        try:
            replace_file(partial, path)
        except OSError as error:
            raise write_failure(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def write_durably(path: Path, known_as: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file in place and fsync it. A kill may leave it half written. Errors name `known_as`."""
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except Exception as error:
        # torch.save raises an error of its own while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        with suppress(OSError):
            path.unlink()
        raise write_failure(known_as or path, cause) from error


def replace_file(source: Path, target: Path, wait: bool = True) -> None:
    """Rename `source` over `target`, durably. With `wait`, retry while either is locked."""
    if wait:
        retry_if_locked(lambda: source.replace(target))
    else:
        source.replace(target)
    # A rename survives a power cut only once its folder is synced. Windows can't open a folder.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def shorten_file(path: Path, size: int) -> None:
    os.truncate(path, size)
    # Under Wine, truncating a memory-mapped file silently does nothing.
    if path.stat().st_size > size:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def remove_file(path: Path) -> bool:
    """Remove a file if possible. Return whether it is gone."""
    with suppress(OSError):
        retry_if_locked(lambda: path.unlink(missing_ok=True))
        return True
    return False


def remove_folder(path: Path) -> bool:
    """Remove as much of a folder as possible. Return whether it is gone."""
    shutil.rmtree(long_path(path), ignore_errors=True)
    return not os.path.exists(path)  # noqa: PTH110 - never raises


def retry_if_locked(action: Callable[[], _T]) -> _T:
    """Call `action`, and retry for a few seconds on Windows if another program has its file locked."""
    for pause in RETRY_DELAYS:
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


@contextmanager
def try_lock(path: Path, seconds: float) -> Iterator[bool]:
    """Hold a file lock for the block. Yields False if another process still has it after `seconds`."""
    from filelock import FileLock, Timeout

    lock, acquired = FileLock(path), True
    try:
        lock.acquire(seconds)
    except Timeout:
        acquired = False
    except (NotImplementedError, OSError) as error:
        # Some network file systems have no locks, which is no reason not to train.
        log.warning("%s can't be locked (%s). Make sure that no other job trains there.", path.parent, error)
    try:
        yield acquired
    finally:
        lock.release()


def is_locked(path: Path) -> bool | None:
    """Whether a job holds this lock, or None if that can't be told. Unlike filelock, it writes nothing."""
    try:
        with path.open("rb", buffering=0) as file:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError as error:
        return isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError) or None
    return False


# --- Explaining failures ---
def write_failure(path: Path, error: OSError) -> RunError:
    """The error to raise for a failed write, with a hint that fits the cause."""
    problem = f"{path}: could not be written ({error.strerror or error}). What was saved before is intact."
    if isinstance(error, PermissionError):
        return FileLockedError(f"{problem} Let this user write it, or close the program that holds it.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(f"{problem} The disk is full: make room, and run this again.")
    return RunError(problem)


def why_unwritable(folder: Path) -> str | None:
    """Create `folder` and write a file in it. Return the reason if that fails."""
    if reason := why_path_refused(folder):
        return f"Windows refuses the name: {reason}"
    # Permission bits would not show a read-only mount.
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
    except FileExistsError:
        return "it is a file"
    except OSError as error:
        return error.strerror or str(error)
    remove_file(probe)
    return None


def why_unreadable(error: OSError) -> str:
    """The part of an error message that follows the file's name: the cause and a hint."""
    is_denied = isinstance(error, PermissionError)
    hint = "Let this user read it, or close the program that holds it." if is_denied else "Check it."
    return f"can't be read ({error.strerror or error}). {hint}"


def is_eof_error(error: OSError) -> bool:
    """Whether a read-only mmap was longer than its file. Windows reports that as "not enough memory"."""
    return _IS_WINDOWS and error.errno == errno.ENOMEM


# --- Files that another program may keep locked ---
def read_latest(path: Path) -> bytes:
    return retry_if_locked(lambda: latest_version(path).read_bytes())


def latest_version(path: Path) -> Path:
    """The file with the latest content of `path`: its fallback if there is one, or else itself."""
    return _fallback(path) if os.path.exists(_fallback(path)) else path  # noqa: PTH110 - never raises


def write_latest(path: Path, content: bytes) -> None:
    """Write `path` atomically, or its fallback if another program has it locked."""
    has_no_fallback = latest_version(path) == path
    if has_no_fallback:
        with suppress(FileLockedError):
            with write_atomically(path) as file:
                file.write(content)
            return
    with write_atomically(_fallback(path)) as file:
        file.write(content)
    if not restore_usual_name(path) and has_no_fallback:
        log.warning("%s is held by another program, so it goes on as %s.", path, _fallback(path).name)


def restore_usual_name(path: Path) -> bool:
    """Move the fallback's content to `path`, if that is possible now. Return whether `path` has it."""
    fallback = latest_version(path)
    if fallback == path:
        return True
    with suppress(OSError):
        replace_file(fallback, path, wait=False)
        return True
    # Most viewers forbid replacing a file, but allow writing to it. Until that is done, the fallback counts.
    with suppress(OSError):
        content = fallback.read_bytes()
        # Truncate first: that fails for a memory-mapped file, before anything is overwritten.
        if len(content) < path.stat().st_size:
            shorten_file(path, len(content))
        with path.open("r+b") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return remove_file(fallback)
    return False


def remove_all_versions(path: Path) -> bool:
    """Remove a file and its fallback. Return whether both are gone."""
    # The fallback goes last, or the older content would count again.
    return remove_file(path) and remove_file(_fallback(path))


def _fallback(path: Path) -> Path:
    return _fallback_as_spelled(path, str(path))


# Asked for at each line of a log. On Windows, paths that differ in case or in class are equal.
@lru_cache(typed=True)
def _fallback_as_spelled(path: Path, _: str) -> Path:
    return path.with_stem(f"{path.stem}.new")
