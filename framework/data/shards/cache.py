"""The parts of remote shards that a machine keeps on disk, for all of its ranks, workers and jobs.

A chunk's file is named DIGEST-SIZE. Room is reserved first, by an empty file with the suffix `.wanted`, so
the names alone give the cache's size. Any process may then fill that file, and a kill does no harm.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from framework.host.files import remove_file, retry_if_locked
from framework.host.resources import local_ranks

# Without `data.cache_limit`. It also takes at most half of the room on its disk.
DEFAULT_LIMIT = 50 * 10**9
_LOCK_SECONDS = 30
# Any other file in the folder is someone else's, and is never counted or removed.
_OWN_NAME = re.compile(r"[0-9a-f]{32}-[0-9]+(\.wanted)?")


def _size_of(name: str) -> int:
    return int(Path(name).stem.partition("-")[2])


class ChunkCache:
    """A chunk that is not there costs only time, so a full disk or a locked file is no error."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder, self.limit = folder.absolute(), limit

    def reserve(self, chunks: list[str]) -> list[str]:
        """Make room for the first chunks, up to this rank's share of the limit. Return those to fill."""
        wanted: list[str] = []
        with suppress(OSError), self._locked("all") as is_locked:
            files = {path.name for path in self.folder.iterdir() if _OWN_NAME.fullmatch(path.name)}
            used = sum(map(_size_of, files))
            room = (used + shutil.disk_usage(self.folder).free) // 2
            limit = min(DEFAULT_LIMIT, room) if self.limit is None else self.limit
            kept, share = [], limit // local_ranks() * is_locked
            for chunk in chunks:
                if (share := share - _size_of(chunk)) < 0:
                    break
                kept.append(chunk if chunk in files else f"{chunk}.wanted")
            needed = sum(_size_of(name) for name in kept if name not in files)
            used -= self._evict(files.difference(kept), used + needed - limit)
            for name in kept:
                used += _size_of(name) * (name not in files)
                if used > limit:
                    break
                if name.endswith(".wanted"):
                    (self.folder / name).touch()
                    wanted.append(name.removesuffix(".wanted"))
                else:
                    os.utime(self.folder / name)
        return wanted

    def _evict(self, names: set[str], size: int) -> int:
        """Remove `size` bytes of the files that were announced longest ago. Return how many have gone."""
        times, freed = {}, 0
        for name in names if size > 0 else ():
            with suppress(OSError):
                times[name] = (self.folder / name).stat().st_mtime_ns
        for name in sorted(times, key=times.__getitem__):
            if freed >= size:
                break
            # Windows keeps a file that is being read.
            with suppress(OSError):
                (self.folder / name).unlink()
                freed += _size_of(name)
        return freed

    def fill(self, chunk: str, fetch: Callable[[], bytes]) -> None:
        """If the chunk has room reserved, fetch it, or wait for the process that is doing so."""
        wanted = self.folder / f"{chunk}.wanted"
        if not os.path.exists(wanted):  # noqa: PTH110 - never raises
            return
        # Chunks share a few thousand locks, as a lock's file can't safely be removed.
        with self._locked(chunk[:3]) as is_locked:
            content = fetch() if is_locked and os.path.exists(wanted) else None  # noqa: PTH110
            with suppress(OSError):
                if content is not None:
                    self._write(wanted, content)
                    return
            # The disk is full, or the holder is stuck. Each later read would pay for that again.
            remove_file(wanted)

    def _write(self, wanted: Path, content: bytes) -> None:
        # Not "wb": if it has been evicted meanwhile, it must not come back.
        with wanted.open("r+b") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with self._locked("all"):
            # It is empty if it has been evicted and reserved again.
            if wanted.stat().st_size == len(content):
                retry_if_locked(lambda: wanted.replace(wanted.with_suffix("")))

    def read(self, chunk: str, offset: int, size: int) -> bytes:
        """Nothing, if the chunk is not there."""
        with suppress(OSError), (self.folder / chunk).open("rb") as file:
            file.seek(offset)
            return file.read(size)
        return b""

    @contextmanager
    def _locked(self, name: str) -> Iterator[bool]:
        """Yield False if the holder seems stuck. Where the file system has no locks, go on without."""
        with ExitStack() as held:
            is_locked = True
            try:
                (self.folder / "locks").mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.folder / "locks" / name).acquire(_LOCK_SECONDS, 0.005))
            except (NotImplementedError, OSError) as error:
                is_locked = not isinstance(error, TimeoutError)
            yield is_locked
