"""Where shards are: a folder, or an fsspec address such as s3://bucket/prefix.

`open_storage` takes `data.root` as text (a Path would lose a slash of `s3://`), the cache's folder, and
`data.cache_limit`: a platform setting, `Size | None`, by default None.

A storage can be pickled, and read from any thread or process. It raises `StorageError` for an outage, and for
a shard that is missing or has changed. `data.on_error` must never skip that.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from framework.host.errors import SettingError, StorageError
from framework.host.files import local_path, long_path, retry_if_locked, why_unreadable


class Shard(NamedTuple):
    # The POSIX path from the root.
    name: str
    size: int
    # The ETag, or a local file's time. A copy elsewhere has another, so no result may depend on it.
    version: str


# A shard, an offset in it, and a number of bytes.
Range = tuple[Shard, int, int]


class Storage(Protocol):
    # The absolute path or the address, for messages and for keys of caches.
    root: str

    def files(self) -> list[Shard]:
        """Every file at any depth, sorted by name, but for hidden ones."""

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
    return Folder(local_path(root))


def changed(root: str, shard: Shard, size: int | None = None) -> StorageError:
    is_short = size is not None and size < shard.size
    problem = f"is cut short, to {size:,} of {shard.size:,} bytes" if is_short else "has changed"
    return StorageError(f"{root}/{shard.name}: {problem} since the job started. Restore it, and resume.")


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.root = str(self.path)

    def files(self) -> list[Shard]:
        if not self.path.is_dir():
            raise SettingError("data.root", f"is {self.root}, which is no folder. Name the shards' folder.")
        return sorted(self._files_in(long_path(self.path), ""))

    def _files_in(self, folder: str, prefix: str) -> Iterable[Shard]:
        name = prefix
        try:
            for entry in list(os.scandir(folder)):
                if is_hidden(name := prefix + entry.name):
                    continue
                if entry.is_dir():
                    yield from self._files_in(entry.path, f"{name}/")
                else:
                    # On Windows, the entry's own stat may be out of date.
                    status = os.stat(entry.path)  # noqa: PTH116
                    yield Shard(name, status.st_size, str(status.st_mtime_ns))
        except OSError as error:
            raise StorageError(f"{self.path / name}: {why_unreadable(error)}") from None

    def open(self, shard: Shard) -> BinaryIO:
        path = self.path / shard.name
        try:
            file = retry_if_locked(lambda: path.open("rb"))
        except OSError as error:
            raise StorageError(f"{path}: {why_unreadable(error)}") from None
        status = os.fstat(file.fileno())
        if (status.st_size, str(status.st_mtime_ns)) != (shard.size, shard.version):
            file.close()
            raise changed(self.root, shard, status.st_size)
        return file

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        places: dict[Shard, list[int]] = {}
        for place, (shard, _, _) in enumerate(ranges):
            places.setdefault(shard, []).append(place)
        found = [b""] * len(ranges)
        for shard in places:
            try:
                with self.open(shard) as file:
                    for place in places[shard]:
                        _, offset, size = ranges[place]
                        file.seek(offset)
                        found[place] = file.read(size)
                        if len(found[place]) < size:
                            raise changed(self.root, shard, file.seek(0, os.SEEK_END))
            except OSError as error:
                raise StorageError(f"{self.path / shard.name}: {why_unreadable(error)}") from None
        return found

    def will_read(self, ranges: Iterable[Range]) -> None:
        pass
