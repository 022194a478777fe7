"""Paths, atomic writes and file locks that behave the same on every system.

These are pure rules, so any system can apply them.

A `host_path` is plain as `str(path)`, for messages and records, and has that form, where it needs it, as
`os.fspath(path)`, which is what `open`, `os` and most libraries use. Paths derived from it do the same.

Where `summary.json` can't be replaced, its content goes to `summary.new.json`, which stands for it until
it can be. Such a file must be read through `read` or `current`.
"""

import errno
import logging
import ntpath
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, WindowsPath
from typing import Any, BinaryIO, Self, TypeVar

import platformdirs
from filelock import FileLock, Timeout

from framework.host.errors import RunError
from framework.host.system import os_name

log = logging.getLogger("crosstrain")

# It counts the null that ends a path, so the longest has 259 characters.
MAX_PATH = 260
_MAX_NAME = 255
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f]')
_DEVICES = frozenset(
    {"CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"}
    | {port + digit for port in ("COM", "LPT") for digit in "123456789¹²³"}
)
_ANCHOR = re.compile(r"(//[?.]/)?[a-z]:/|//[?.]/(unc/)?|//[^/]+/", re.IGNORECASE | re.ASCII)

# A folder must leave room for a file with an 8.3 name.
_MAX_FOLDER = MAX_PATH - 12
_PREFIX = re.compile(r"[\\/]{2}\?[\\/](?:(UNC)[\\/]|(?=[a-z]:))", re.IGNORECASE)
_IS_WINDOWS = os_name() == "windows"

CAN_RENAME_MAPPED_FILES = os_name() != "windows"
# Windows refuses a file that a virus scanner has open; it soon lets go.
PAUSES = (0.05, 0.2, 0.75, 2.0) if os_name() == "windows" else ()
T = TypeVar("T")


def utf16_length(text: str) -> int:
    """As Windows counts it: in UTF-16, where an emoji takes two places."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def why_name_refused(name: str) -> str | None:
    """Why Windows can't have a file or folder of this name, as a clause that quotes it."""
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


def why_windows_refuses(path: str) -> str | None:
    """The same for a path with either slash. `a:b` is refused: it would mean `b`, somewhere on drive A."""
    path = path.replace("\\", "/")
    anchor = _ANCHOR.match(path)
    names = path[anchor.end() if anchor else 0 :].split("/")
    reasons = (why_name_refused(name) for name in names if name not in ("", ".", ".."))
    return next(filter(None, reasons), None)


def host_path(path: str | os.PathLike[str]) -> Path:
    return _AnyLengthPath(without_long_prefix(os.fspath(path))) if _IS_WINDOWS else Path(path)


def without_long_prefix(text: str) -> str:
    """A path without the prefix. An OSError names its file with it."""
    found = _PREFIX.match(text) if _IS_WINDOWS else None
    return "\\\\" * bool(found[1]) + text[found.end() :] if found else text


def long_path(path: Path, room: int = MAX_PATH) -> str:
    """As text for code that will add up to `room` characters to it; by default, any number."""
    text = str(path)
    if not _IS_WINDOWS:
        return text
    # The limit is on the whole path, and the prefix turns off the handling of `..` and `/`.
    whole = ntpath.abspath(text)
    if utf16_length(whole) + room < _MAX_FOLDER or whole.startswith(("\\\\?\\", "\\\\.\\")):
        return text
    return f"\\\\?\\UNC{whole[1:]}" if whole.startswith("\\\\") else f"\\\\?\\{whole}"


def why_path_refused(path: str | Path) -> str | None:
    """By rule, as trying would not tell: Windows drops a final dot, and takes `a:b` for a drive or stream."""
    return why_windows_refuses(str(path)) if _IS_WINDOWS else None


class _AnyLengthPath(WindowsPath):
    def __fspath__(self) -> str:
        return long_path(self, 0)

    def resolve(self, strict: bool = False) -> Self:
        try:
            # With the prefix from the start, since a link may lead from a short path to a long one.
            return type(self)(without_long_prefix(os.path.realpath(long_path(self), strict=strict)))
        except OSError:
            # Wine can't give the final name of a long path, nor some RAM disks that of any.
            if strict:
                raise
            whole = type(self)(ntpath.abspath(str(self)))
            return whole.parent.resolve() / whole.name if whole.name else whole

    # From Python 3.13 on, the two below would go through `str`.
    def iterdir(self) -> Generator[Self, None, None]:
        return (self / name for name in os.listdir(self))  # noqa: PTH208

    def glob(self, pattern: Any, **options: Any) -> Generator[Self, None, None]:
        root = WindowsPath(long_path(self))
        return (self.joinpath(*found.parts[len(root.parts) :]) for found in root.glob(pattern, **options))


class FileLockedError(RunError):
    """A file that can't be written. Windows gives one answer for a held file and for a forbidden one."""


class DiskFullError(RunError):
    pass


def local_path(text: str) -> Path:
    """A path from a config, which may have been written on another system."""
    return host_path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 - Path's needs an account


def is_foreign(text: str) -> bool:
    """Whether `text` names a Windows drive or share, on a system that has none."""
    return os_name() != "windows" and re.match(r"[A-Za-z]:[\\/]|\\\\", text) is not None


def why_unwritable(folder: Path) -> str | None:
    """Make `folder` and try a file in it: permission bits don't show a read-only mount."""
    if reason := why_path_refused(folder):
        return f"Windows refuses the name: {reason}"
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


def default_cache() -> Path:
    """The user's cache folder, or a temporary one for a user with no home."""
    try:
        usual = host_path(platformdirs.user_cache_dir("crosstrain", appauthor=False))
    except RuntimeError:
        usual = None
    if usual and usual.is_absolute() and why_unwritable(usual) is None:
        return usual
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return host_path(tempfile.gettempdir()) / f"crosstrain-{user}"


def retry_if_locked(action: Callable[[], T]) -> T:
    """Do something to a file that another program may hold for a moment."""
    for pause in PAUSES:
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


def is_eof_error(error: OSError) -> bool:
    """Windows answers a read-only map that is longer than its file with "not enough memory"."""
    return os_name() == "windows" and error.errno == errno.ENOMEM


def why_unreadable(error: OSError) -> str:
    """With the cure, to follow the file's name."""
    problem = f"can't be read ({error.strerror or error})."
    if not isinstance(error, PermissionError):
        return f"{problem} Check it."
    return f"{problem} Let this user read it, or close the program that holds it."


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A reader sees the old file or the whole new one, even after a kill or a power cut."""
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
    """In place, so a kill may leave half of it."""
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except Exception as error:
        # torch.save raises an error of its own while it handles the disk's.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        with suppress(OSError):
            path.unlink()
        raise write_failure(known_as or path, cause) from error


def write_failure(path: Path, error: OSError) -> RunError:
    problem = f"{path}: could not be written ({error.strerror or error}). What was saved before is intact."
    if isinstance(error, PermissionError):
        return FileLockedError(f"{problem} Let this user write it, or close the program that holds it.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(f"{problem} The disk is full: make room, and run this again.")
    return RunError(problem)


def replace_file(source: Path, target: Path, wait: bool = True) -> None:
    if wait:
        retry_if_locked(lambda: source.replace(target))
    else:
        source.replace(target)
    # The new name lasts through a power cut only once its folder is synced. Windows can't open a folder.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def shorten_file(path: Path, size: int) -> None:
    os.truncate(path, size)
    # Under Wine, a file that is mapped keeps its size with no error.
    if path.stat().st_size > size:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def remove_file(path: Path) -> bool:
    """Whether it is gone."""
    try:
        retry_if_locked(lambda: path.unlink(missing_ok=True))
    except OSError:
        return False
    return True


def remove_folder(path: Path) -> bool:
    """Remove all that no other program holds, and tell whether the folder is gone."""
    shutil.rmtree(long_path(path), ignore_errors=True)
    return not os.path.exists(path)  # noqa: PTH110 - never raises


def latest_version(path: Path) -> Path:
    """The file that has the latest content."""
    return _successor(path) if os.path.exists(_successor(path)) else path  # noqa: PTH110 - never raises


def read_latest(path: Path) -> bytes:
    return retry_if_locked(lambda: latest_version(path).read_bytes())


def write_latest(path: Path, content: bytes) -> None:
    """A kill at any moment leaves the old content or the new."""
    is_news = latest_version(path) == path
    if is_news:
        with suppress(FileLockedError):
            with write_atomically(path) as file:
                file.write(content)
            return
    with write_atomically(_successor(path)) as file:
        file.write(content)
    if not restore_usual_name(path) and is_news:
        log.warning("%s is held by another program, so it goes on as %s.", path, _successor(path).name)


def restore_usual_name(path: Path) -> bool:
    """Give the latest content its usual name, if that can be done now."""
    successor = latest_version(path)
    if successor == path:
        return True
    with suppress(OSError):
        replace_file(successor, path, wait=False)
        return True
    # Most viewers forbid replacing a file, but not writing to it. The successor stands until that is done.
    with suppress(OSError):
        content = successor.read_bytes()
        # First, as it fails for a mapped file.
        if len(content) < path.stat().st_size:
            shorten_file(path, len(content))
        with path.open("r+b") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return remove_file(successor)
    return False


def remove_all_versions(path: Path) -> bool:
    """Whether it is gone. The successor goes last, or the older content would stand again."""
    return remove_file(path) and remove_file(_successor(path))


def _successor(path: Path) -> Path:
    return path.with_stem(f"{path.stem}.new")


@contextmanager
def try_lock(path: Path, seconds: float) -> Iterator[bool]:
    """Gives False if another holder has kept it for that long."""
    lock, is_ours = FileLock(path), True
    try:
        lock.acquire(seconds)
    except Timeout:
        is_ours = False
    except (NotImplementedError, OSError) as error:
        # Some network file systems have no locks, which is no reason not to train.
        log.warning("%s can't be locked (%s). Make sure that no other job trains there.", path.parent, error)
    try:
        yield is_ours
    finally:
        lock.release()
