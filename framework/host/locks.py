"""A lock that the system lets go of when its holder dies."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger("crosstrain")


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
