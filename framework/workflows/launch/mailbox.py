"""The folder through which a launcher, its agent and its ranks talk. Windows can't signal one process."""

import hashlib
import os
import pickle
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.host.files import patiently, replace_file

SECONDS_BETWEEN_LOOKS = 0.1
# Orders: save and stop, for a signal; end, as another rank has failed; exit at once.
STOP, LEAVE, ABORT = "stop", "leave", "abort"
# Each rank posts one of these, under its number.
OUTCOME, FAILURE = "outcome", "failure"
JOB = "job"
# A job holds its secrets, and a kill leaves the folder behind. So the key is only in the environment.
KEY, SALT_BYTES = "CROSSTRAIN_MAILBOX_KEY", 16


@dataclass(frozen=True)
class Mailbox:
    path: Path

    def order(self, name: str) -> None:
        patiently((self.path / name).touch)

    def has(self, name: str) -> bool:
        return os.path.exists(self.path / name)  # noqa: PTH110 - never raises

    def post(self, name: str, value: Any) -> None:
        partial, salt = self.path / f".{name}", secrets.token_bytes(SALT_BYTES)
        patiently(lambda: partial.write_bytes(salt + _masked(pickle.dumps(value), salt)))
        replace_file(partial, self.path / name)

    def read(self, name: str) -> Any:
        content = patiently((self.path / name).read_bytes)
        return pickle.loads(_masked(content[SALT_BYTES:], content[:SALT_BYTES]))

    def by_rank(self, kind: str) -> dict[int, Any]:
        return {int(file.suffix[1:]): self.read(file.name) for file in self.path.glob(f"{kind}.*")}

    def forget_attempt(self) -> None:
        for pattern in LEAVE, f"{OUTCOME}.*", f"{FAILURE}.*":
            for file in self.path.glob(pattern):
                patiently(file.unlink)


def _masked(content: bytes, salt: bytes) -> bytes:
    """Twice gives the content back."""
    mask = hashlib.shake_256(os.environ[KEY].encode() + salt).digest(len(content))
    return (int.from_bytes(content) ^ int.from_bytes(mask)).to_bytes(len(content))


@contextmanager
def new_mailbox() -> Iterator[Mailbox]:
    os.environ.setdefault(KEY, secrets.token_hex())
    with tempfile.TemporaryDirectory(prefix="crosstrain-", ignore_cleanup_errors=True) as folder:
        yield Mailbox(Path(folder))


def wait_until(condition: Callable[[], Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_LOOKS)
