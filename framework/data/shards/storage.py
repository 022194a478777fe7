"""Where shards are: a folder, or an fsspec address such as s3://bucket/prefix.

A storage can be pickled, and read from any thread or process. It raises `StorageError` for an outage, and for
a shard that is missing or has changed. `data.on_error` must never skip that.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, Protocol

from framework.config.fields import bytes_in
from framework.data.shards.cache import ChunkCache
from framework.data.shards.remote import Remote
from framework.data.shards.shard import Range, Shard
from framework.host.errors import SettingError, StorageError
from framework.host.files import is_address, is_junk, local_path, long_path, retry_if_locked, why_unreadable

__all__ = ["Range", "Shard", "Storage", "open_storage"]


class Storage(Protocol):
    # The absolute path or the address, for messages and for keys of caches.
    root: str

    def files(self) -> list[Shard]:
        """Every file at any depth, sorted by name, but for hidden ones and what systems leave behind."""

    def open(self, shard: Shard) -> BinaryIO:
        """A seekable file, for indexing."""

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """The bytes of each range. Ask for a whole batch, so that what is not cached is fetched at once."""

    def will_read(self, ranges: Iterable[Range]) -> None:
        """Say what this rank reads now and next, in order: whole shards, or parts. It returns at once.

        Call it in the rank's own process, whenever a block ends. Each call replaces the last. Only what is
        announced is cached, and only as much of it as fits; anything else costs a request for each range.
        """


def open_storage(root: str, cache: Path, cache_limit: str | None = None) -> Storage:
    """`root` is text, as a Path would lose a slash of `s3://`."""
    if not is_address(root):
        return Folder(local_path(root))
    return Remote(root, ChunkCache(cache / "chunks", bytes_in(cache_limit) if cache_limit else None))


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.root = str(self.path)

    def files(self) -> list[Shard]:
        if not self.path.is_dir():
            raise SettingError("data.root", f"is {self.root}, which is no folder. Name the shards' folder.")
        return sorted(self._files_in(long_path(self.path), ""))

    def _files_in(self, folder: str, prefix: str) -> Iterable[Shard]:
        with self._naming(prefix):
            entries = [entry for entry in os.scandir(folder) if not is_junk(entry.name)]
        for entry in entries:
            with self._naming(name := prefix + entry.name):
                # On Windows, the entry's own stat may be out of date.
                status = os.stat(entry.path)  # noqa: PTH116
            if entry.is_dir():
                yield from self._files_in(entry.path, f"{name}/")
            else:
                yield Shard(name, status.st_size, str(status.st_mtime_ns))

    def open(self, shard: Shard) -> BinaryIO:
        with self._naming(shard.name), ExitStack() as on_error:
            file = on_error.enter_context(retry_if_locked(lambda: (self.path / shard.name).open("rb")))
            self._check(shard, file)
            on_error.pop_all()
            return file

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        found = {}
        for shard, its_ranges in groupby(sorted(ranges), itemgetter(0)):
            with self._naming(shard.name), self.open(shard) as file:
                for one in its_ranges:
                    file.seek(one[1])
                    found[one] = file.read(one[2])
                self._check(shard, file)
        return [found[one] for one in ranges]

    def _check(self, shard: Shard, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        shard.check(self.root, status.st_size, str(status.st_mtime_ns))

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"{self.path / name}: {why_unreadable(error)}") from None

    def will_read(self, ranges: Iterable[Range]) -> None:
        pass
