"""Downloads one file from the first mirror that delivers it intact."""

import gzip
import hashlib
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pooch

from framework.host.files import remove_folder, replace_file, retry_if_locked
from framework.host.terminal import ProgressLine, format_duration

SECONDS_OF_SILENCE = 20.0
# A mirror that is slower than this after the trial is moved to the end of the queue.
TRIAL_SECONDS = 20.0
SLOW_BYTES_PER_SECOND = 100_000
# The wait before each retry of a mirror, after a transient error.
SECONDS_BEFORE_RETRY = 1.0, 4.0
_TRANSIENT_STATUSES = 408, 429, 500, 502, 503, 504
# By the name of the error that `requests` raises for pooch.
_REASONS = {
    "SSLError": "its certificate could not be verified",
    "ChunkedEncodingError": "the connection broke",
    "ConnectionError": "it could not be reached",
    "ProxyError": "the proxy could not be reached",
}


class DownloadError(Exception):
    """No mirror delivered. The message has a line for each."""


class _TooSlowError(Exception):
    pass


def download(mirrors: Sequence[str], target: Path, md5: str) -> None:
    """Download the file of `target`'s name to `target`, and check its `md5`. The caller holds the lock."""
    # Beside the target, so that the last step is a rename. The fixed name lets a later run clean it up.
    scratch = target.with_name(f".{target.name}.partial")
    attempts = [(f"{mirror.rstrip('/')}/{target.name}", 0) for mirror in mirrors]
    failures = {}
    line = ProgressLine(sys.stderr)
    try:
        while attempts:
            url, tries = attempts.pop(0)
            time.sleep(SECONDS_BEFORE_RETRY[tries - 1] if tries else 0)
            remove_folder(scratch)
            line.say(f"Downloading {url}")
            progress = _ProgressBar(line, target.name, may_be_slow=tries > 0 or not attempts)
            try:
                # A new name, as a virus scanner may still hold the file of the attempt before.
                _fetch(url, fetched := scratch / uuid.uuid4().hex[:8], md5, progress)
                _move_into_place(fetched, target)
            except (OSError, ValueError, _TooSlowError) as error:
                failures[url], is_transient = _diagnose(error)
                line.say(f"{urlsplit(url).netloc}: {failures[url]}")
                if is_transient and tries < len(SECONDS_BEFORE_RETRY):
                    attempts.append((url, tries + 1))
            else:
                return
    finally:
        line.close()
        remove_folder(scratch)
    tried = [f"  {url}: {reason}" for url, reason in failures.items()]
    raise DownloadError("\n".join(tried) or "  data.mirrors is empty")


def _fetch(url: str, path: Path, md5: str, progress: "_ProgressBar") -> None:
    """Download and check one URL. pooch.retrieve would give up if a virus scanner held the new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    encodings = []

    def leave_encoded(response: Any, **_: Any) -> None:
        # Some servers label a .tar.gz as encoded, and others really compress it again. The checksum tells.
        encodings.append(response.raw.headers.pop("Content-Encoding", "").lower())

    options = {"headers": {"Accept-Encoding": "identity"}, "hooks": {"response": leave_encoded}}
    with path.open("w+b") as file:
        downloader = pooch.HTTPDownloader(progress, chunk_size=1 << 14, timeout=SECONDS_OF_SILENCE, **options)
        downloader(url, file, None)
        file.seek(0)
        if hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5:
            return
        size, decoded = file.tell(), b""
        file.seek(0)
        if encodings[-1] in ("gzip", "x-gzip"):
            with suppress(gzip.BadGzipFile, EOFError, zlib.error):
                # Compressing an archive again hardly shrinks it, which bounds the size.
                decoded = gzip.GzipFile(fileobj=file, mode="rb").read(2 * size + 2**20)
        if hashlib.md5(decoded, usedforsecurity=False).hexdigest() != md5:
            raise ValueError("the file that it sent has the wrong checksum")
        file.seek(0)
        file.truncate(file.write(decoded))


def _move_into_place(fetched: Path, target: Path) -> None:
    try:
        replace_file(fetched, target)
    except PermissionError:
        # A virus scanner may hold an archive for long. If a kill cuts the copy short, it is downloaded again.
        retry_if_locked(lambda: shutil.copyfile(fetched, target))


def _diagnose(error: Any) -> tuple[str, bool]:
    """Why an attempt failed, and whether another may succeed."""
    kind = type(error).__name__
    if kind == "HTTPError":
        return str(error).partition(" for url")[0], error.response.status_code in _TRANSIENT_STATUSES
    reason = _REASONS.get(kind) or getattr(error, "strerror", None) or str(error)
    if "Timeout" in kind or "timed out" in str(error):
        reason = "it did not answer in time"
    return reason, kind == "ChunkedEncodingError" or isinstance(error, _TooSlowError)


class _ProgressBar:
    """The progress bar that pooch expects. It also aborts a download that is too slow."""

    def __init__(self, line: ProgressLine, label: str, may_be_slow: bool) -> None:
        self.total = 0
        self._line = line
        self._label = label
        self._may_be_slow = may_be_slow
        self._done = 0
        self._started = time.monotonic()

    def update(self, size: int) -> None:
        self._done += size
        elapsed = max(time.monotonic() - self._started, 1e-3)
        speed = self._done / elapsed
        if self.total and self._done >= self.total:
            return
        if not self._may_be_slow and elapsed > TRIAL_SECONDS and speed < SLOW_BYTES_PER_SECOND:
            raise _TooSlowError("too slow")
        if self._line.due:
            of = f" of {self.total / 1e6:.0f}" if self.total else ""
            left = f"  {format_duration((self.total - self._done) / speed)} left" if self.total else ""
            detail = f"{self._done / 1e6:.0f}{of} MB  {speed / 1e6:.1f} MB/s{left}"
            self._line.show(self._label, self._done, self.total or None, detail)

    def reset(self) -> None:
        self._may_be_slow = True

    def close(self) -> None:
        self._line.close()
