"""Shards behind an fsspec address: requests, their retries, and fetching ahead. See `storage.Storage`."""

import asyncio
import logging
import os
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

from xxhash import xxh3_128_hexdigest

from framework.config.secrets import reject_login
from framework.data.shards.cache import ChunkCache
from framework.data.shards.shard import Range, Shard
from framework.host.errors import SettingError, StorageError, register_secrets, short_error
from framework.host.files import is_junk

log = logging.getLogger("crosstrain")

CHUNK_BYTES = 2**22
# Seconds for which a failing request is retried.
PATIENCE = 300.0
# A server that is starting may deny what it has. So a refusal is retried too, once it has listed the shards.
PATIENCE_IF_REFUSED = 15.0
_SECONDS_BEFORE_WARNING = 3
_THREADS = 8
# At a start or a resume, a batch needs a little of many chunks. So a process reads this much without waiting
# for them. Not more, as those bytes are fetched twice, which would slow a run that waits for the network.
EARLY_BYTES = 2**25
_CONNECTIONS = 32
_LOGIN_HINT = (
    "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and AWS_ENDPOINT_URL. "
    "For a public bucket, set FSSPEC_S3_ANON=true."
)
# By process and root, as neither survives a fork or a pickle.
_clients: dict[tuple[int, str], Any] = {}
_queues: dict[tuple[int, str], deque[Range]] = {}
_missed = Counter[tuple[int, str]]()

_T = TypeVar("_T")


def _version(info: dict[str, Any]) -> str:
    keys = "ETag", "etag", "blob_id", "mtime", "created"
    # Some servers quote an ETag in one answer and not in another.
    return next((str(info[key]).strip('"') for key in keys if info.get(key)), "")


def _status(error: BaseException) -> int | None:
    """The HTTP status that an error amounts to. None if the server gave no answer."""
    for one in error, error.__cause__:
        if isinstance(response := getattr(one, "response", None), dict):
            is_slow = response.get("Error", {}).get("Code") == "RequestTimeout"
            return 408 if is_slow else int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))
    # By name, as botocore is optional.
    name = type(error).__name__
    if isinstance(error, PermissionError) or any(
        word in name for word in ("Credentials", "Profile", "Token")
    ):
        return 403
    if isinstance(error, FileNotFoundError):
        return 404
    return 422 if isinstance(error, ValueError | TypeError) or name == "ParamValidationError" else None


def _describe(error: BaseException) -> str:
    return re.sub(r"^\w+: An error occurred \((\w+)\) when calling [^:]*: \d\)", r"\1", short_error(error))


def _is_refusal(error: BaseException) -> bool:
    return (status := _status(error) or 500) < 500 and status not in (408, 429)


class Remote:
    def __init__(self, root: str, cache: ChunkCache) -> None:
        reject_login("data.root", root)
        self.root, self.cache = re.sub(r"(?<=[^:/])/+$", "", root), cache
        self._is_s3 = root.startswith(("s3://", "s3a://"))

    def _client(self) -> tuple[Any, str]:
        """This process's file system, and the root's path in it."""
        import fsspec

        if (key := (os.getpid(), self.root)) not in _clients:
            register_secrets(
                os.environ.get(f"AWS_{name}", "") for name in ("SECRET_ACCESS_KEY", "SESSION_TOKEN")
            )
            config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": _CONNECTIONS}
            config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options = {"config_kwargs": config, "use_listings_cache": False} if self._is_s3 else {}
            try:
                system, path = fsspec.url_to_fs(self.root, skip_instance_cache=True, **options)
            except (ImportError, ValueError) as error:
                hint = "Run: pip install s3fs. Under Docker, add s3fs to the dependencies in pyproject.toml."
                lacks_s3fs = self._is_s3 and isinstance(error, ImportError)
                problem = f"needs s3fs. {hint}" if lacks_s3fs else f"fsspec can't open: {error}"
                raise SettingError("data.root", f"is {self.root}, which {problem}") from None
            # s3fs's own retries would multiply ours.
            system.retries = 1
            _clients.setdefault(key, (system, path.rstrip("/")))
        return _clients[key]  # type: ignore[no-any-return]

    def _retry(self, request: Callable[[], _T], patience: float, if_refused: float) -> _T:
        """The pauses are in the calling thread, where a stop signal ends them."""
        first = refused = None
        pause, has_warned = 0.05, False
        while True:
            try:
                return request()
            except (SettingError, StorageError):
                raise
            except Exception as error:
                now = time.monotonic()
                first, refused = first or now, (refused or now) if _is_refusal(error) else None
                if refused and now - refused >= if_refused:
                    raise
                problem = f"{self.root}: the server fails, or can't be reached ({_describe(error)})."
                if now - first >= patience:
                    hint = "Check it" + ", and AWS_ENDPOINT_URL" * self._is_s3
                    raise StorageError(f"{problem} {hint}. Then run this again.") from None
                is_main = threading.current_thread().name != "shards"
                if is_main and not (has_warned or refused) and now - first >= _SECONDS_BEFORE_WARNING:
                    has_warned = True
                    log.warning("%s Trying again for up to %.0f s.", problem, patience)
            time.sleep(pause)
            pause = min(2 * pause, 2)

    def _refusal(self, error: Exception) -> str:
        hint = _LOGIN_HINT if self._is_s3 and _status(error) in (400, 401, 403) else "Check the address."
        return f"can't be read ({_describe(error)}). {hint}"

    def files(self, waits: bool = True) -> list[Shard]:
        # The credentials may have been put right since.
        _clients.pop((os.getpid(), self.root), None)
        system, path = self._client()
        # Other file systems would pass over a folder that they fail to list.
        find = partial(system.find, path, detail=True, **{} if self._is_s3 else {"on_error": "raise"})
        try:
            found = self._retry(find, PATIENCE * waits, 0)
        except StorageError:
            raise
        except Exception as error:
            raise SettingError("data.root", f"is {self.root}, which {self._refusal(error)}") from None
        files = [(name[len(path) :], info) for name, info in found.items() if info["type"] == "file"]
        if not files or path in found:
            raise SettingError(
                "data.root", f"is {self.root}, under which are no files. Name the shards' folder."
            )
        shards = (Shard(name[1:], info["size"], _version(info)) for name, info in files)
        return sorted(shard for shard in shards if not any(map(is_junk, shard.name.split("/"))))

    def open(self, shard: Shard) -> BinaryIO:
        from fsspec.spec import AbstractBufferedFile

        def fetch(start: int, end: int) -> bytes:
            return self.read([(shard, start, min(end, shard.size) - start)])[0]

        file: Any = type("File", (AbstractBufferedFile,), {"_fetch_range": staticmethod(fetch)})
        return cast("BinaryIO", file(None, shard.name, block_size=CHUNK_BYTES, size=shard.size))

    def read(self, ranges: Sequence[Range], only_to_cache: bool = False) -> list[bytes]:
        # HTTP has no empty range.
        done, failed = {one: b"" for one in ranges if not one[2]}, list[Shard]()

        def fetch(wanted: list[Range]) -> bytes:
            errors = []
            for one, answer in zip(wanted, self._request(wanted), strict=True):
                if isinstance(answer, bytes) and len(answer) == one[2]:
                    done[one] = answer
                else:
                    failed.append(one[0])
                    errors.append(OSError("The answer is cut short") if isinstance(answer, bytes) else answer)
            if errors:
                raise errors[-1]
            return done[wanted[0]]

        def not_cached() -> list[Range]:
            done.update({one: found for one in ranges if one not in done and (found := self._cached(*one))})
            return [one for one in ranges if one not in done]

        def fill(wanted: Sequence[Range]) -> list[bytes]:
            # Retries are outside a chunk's lock, so that each reader knows why it waits.
            for chunk in dict.fromkeys(chunk for one in wanted for chunk in _chunks(*one)):
                self.cache.fill(self._name(chunk), partial(fetch, [chunk]))
                # A batch's chunks together could fill the memory.
                done.pop(chunk, None)
            return []

        def attempt() -> list[bytes]:
            left, key = not_cached(), (os.getpid(), self.root)
            _missed[key] += sum(size for _, _, size in left)
            if _missed[key] > EARLY_BYTES:
                fill(left)
            if left := not_cached():
                fetch(left)
            return [done[one] for one in ranges]

        try:
            return self._retry(
                partial(fill, ranges) if only_to_cache else attempt, PATIENCE, PATIENCE_IF_REFUSED
            )
        except (SettingError, StorageError):
            raise
        except Exception as error:
            is_gone = _status(error) == 404
            problem = "is missing. Restore it, and resume." if is_gone else self._refusal(error)
            raise StorageError(f"{self.root}/{failed[-1].name if failed else ''}: {problem}") from None

    def _cached(self, shard: Shard, offset: int, size: int) -> bytes | None:
        parts = []
        for chunk in _chunks(shard, offset, size):
            start, end = max(offset, chunk[1]), min(offset + size, chunk[1] + chunk[2])
            parts.append(self.cache.read(self._name(chunk), start - chunk[1], end - start))
        return content if len(content := b"".join(parts)) == size else None

    def _name(self, chunk: Range) -> str:
        return f"{xxh3_128_hexdigest(ascii((self.root, chunk)).encode())}-{chunk[2]}"

    def will_read(self, ranges: Iterable[Range]) -> None:
        chunks = {self._name(chunk): chunk for one in ranges for chunk in _chunks(*one)}
        if (key := (os.getpid(), self.root)) not in _queues:
            # What was read for the index does not count.
            _missed[key] = 0
        _queues.pop(key, deque()).clear()
        queue = _queues[key] = deque(chunks[name] for name in self.cache.reserve(list(chunks)))

        def fetch_ahead() -> None:
            # An error is left for the reader to meet.
            with suppress(IndexError, StorageError):
                while True:
                    self.read([queue.popleft()], only_to_cache=True)

        for _ in range(min(_THREADS, len(queue))):
            threading.Thread(target=fetch_ahead, name="shards", daemon=True).start()

    def _request(self, ranges: list[Range]) -> list[Any]:
        """For each range, its bytes or an exception."""
        from fsspec.asyn import sync

        system, path = self._client()
        if self._is_s3:

            async def get_all() -> list[Any]:
                client = await system.set_session()
                requests = (self._get_from_s3(client, path, *one) for one in ranges)
                return await asyncio.gather(*requests, return_exceptions=True)

            return list(sync(system.loop, get_all))
        paths = [f"{path}/{shard.name}" for shard, _, _ in ranges]
        answers = system.cat_ranges(paths, [one[1] for one in ranges], [one[1] + one[2] for one in ranges])
        # The answers have no version, so the files are looked at afterwards.
        system.invalidate_cache()
        for shard in {one[0] for one, got in zip(ranges, answers, strict=True) if isinstance(got, bytes)}:
            shard.check(self.root, (info := system.info(f"{path}/{shard.name}"))["size"], _version(info))
        return answers  # type: ignore[no-any-return]

    async def _get_from_s3(self, client: Any, path: str, shard: Shard, offset: int, size: int) -> bytes:
        """s3fs's `cat_file` would drop the answer's ETag."""
        bucket, _, key = f"{path}/{shard.name}".partition("/")
        try:
            answer = await client.get_object(
                Bucket=bucket, Key=key, Range=f"bytes={offset}-{offset + size - 1}"
            )
        except Exception as error:
            if _status(error) == 416:
                head = await client.head_object(Bucket=bucket, Key=key)
                shard.check(self.root, head["ContentLength"], _version(head))
            raise
        async with answer["Body"] as _:
            shard.check(self.root, int(answer["ContentRange"].rpartition("/")[2]), _version(answer))
            content: bytes = await answer["Body"].read()
        return content


def _chunks(shard: Shard, offset: int, size: int) -> Iterator[Range]:
    for start in range(offset - offset % CHUNK_BYTES, min(offset + size, shard.size), CHUNK_BYTES):
        yield shard, start, min(CHUNK_BYTES, shard.size - start)
