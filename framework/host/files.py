"""Paths and files that behave the same on every system."""

import errno
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import platformdirs

from framework.host.errors import RunError
from framework.host.paths import host_path, why_refused_here, with_room
from framework.host.system import os_name

CAN_RENAME_MAPPED_FILES = os_name() != "windows"
# Windows refuses a file that a virus scanner has open; it soon lets go.
PAUSES = (0.05, 0.2, 0.75, 2.0) if os_name() == "windows" else ()
T = TypeVar("T")


class HeldError(RunError):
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
    if reason := why_refused_here(folder):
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


def patiently(action: Callable[[], T]) -> T:
    """Do something to a file that another program may hold for a moment."""
    for pause in PAUSES:
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


def is_past_the_end(error: OSError) -> bool:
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
        return HeldError(f"{problem} Let this user write it, or close the program that holds it.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(f"{problem} The disk is full: make room, and run this again.")
    return RunError(problem)


def replace_file(source: Path, target: Path, wait: bool = True) -> None:
    if wait:
        patiently(lambda: source.replace(target))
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
        patiently(lambda: path.unlink(missing_ok=True))
    except OSError:
        return False
    return True


def remove_folder(path: Path) -> bool:
    """Remove all that no other program holds, and tell whether the folder is gone."""
    shutil.rmtree(with_room(path), ignore_errors=True)
    return not os.path.exists(path)  # noqa: PTH110 - never raises
