"""Paths and files that behave the same on every system."""

import errno
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from framework.host.errors import RunError
from framework.host.system import os_name

CAN_RENAME_MAPPED_FILES = os_name() != "windows"


def local_path(text: str) -> Path:
    """A path from a config, which may have been written on another system."""
    return Path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 - Path's fails with no account


def is_foreign(text: str) -> bool:
    """Whether `text` names a Windows drive or share, on a system that has none."""
    return os_name() != "windows" and re.match(r"[A-Za-z]:[\\/]|\\\\", text) is not None


def why_unwritable(folder: Path) -> str | None:
    """Make `folder` and try a file in it: permission bits don't show a read-only mount."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except FileExistsError:
        return "it is a file"
    except OSError as error:
        return error.strerror or str(error)
    return None


def default_cache() -> Path:
    """The user's cache folder, or a temporary one for a user with no home."""
    try:
        usual = platformdirs.user_cache_path("crosstrain", appauthor=False)
    except RuntimeError:
        usual = None
    if usual and usual.is_absolute() and why_unwritable(usual) is None:
        return usual
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return Path(tempfile.gettempdir()) / f"crosstrain-{user}"


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A reader sees the old file or the whole new one, even after a kill or a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial, path)
    except Exception as error:
        # torch.save raises an error of its own while it handles the disk's.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise write_failure(path, cause) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_failure(path: Path, error: OSError) -> RunError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    cure = " The disk is full: make room, and run this again." if is_full else ""
    problem = f"{path}: could not be written ({error.strerror or error})"
    return RunError(f"{problem}. What was saved before is intact.{cure}")


def replace_file(source: Path, target: Path) -> None:
    _rename_patiently(source, target)
    # The new name lasts through a power cut only once its folder is synced. Windows can't open a folder.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _rename_patiently(source: Path, target: Path) -> None:
    # Windows refuses to replace a file that a virus scanner has open; it soon lets go.
    for pause in (0.05, 0.2, 0.75, 2.0) if os_name() == "windows" else ():
        try:
            source.replace(target)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    source.replace(target)
