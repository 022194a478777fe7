"""A run's checkpoints: last.pt, the few before it, and best.pt. Only the main rank uses this."""

import logging
import math
import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.engine.checkpoint_file import DamagedError, read_checkpoint, seal_of, verify, write_checkpoint
from framework.engine.plain import leaves
from framework.host.errors import ResumeError, RunError
from framework.host.files import replace_file

FOLDER = "checkpoints"
LAST, BEST = "last.pt", "best.pt"
# Below this, a thread saves less time than it takes from training.
LARGE_BYTES = 4 << 20
_OURS = re.compile(r"(last|best|(step|best)-\d+)\.pt")
log = logging.getLogger("crosstrain")


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int = 1) -> None:
        self.folder = run_folder / FOLDER
        self._keep = keep
        self._writing: Future[None] | None = None

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*.pt") if _OURS.fullmatch(path.name))

    def save(self, plain: Mapping[str, Any], is_best: bool) -> None:
        """`plain` must be a copy: training goes on while a large one is written."""
        self.wait()
        tensors = (leaf for leaf in leaves(plain) if isinstance(leaf, Tensor))
        if sum(tensor.numel() * tensor.element_size() for tensor in tensors) < LARGE_BYTES:
            self._write(plain, is_best)
            return
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing = thread.submit(self._write, plain, is_best)
        thread.shutdown(wait=False)

    def replace_lost_best(self, weights: Mapping[str, Any]) -> None:
        if self.best() is None:
            write_checkpoint(self.folder / BEST, weights)

    def best(self) -> Path | None:
        return max(
            (path for path in self.files() if path.name.startswith("best")), key=_step_of, default=None
        )

    def wait(self) -> None:
        """Until the latest save is on the disk. Raises what went wrong with it."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def raise_failure(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, plain: Mapping[str, Any], is_best: bool) -> None:
        # Each file is whole under a name of its own before any other is touched. The best comes first, so
        # that no checkpoint speaks of a best that was never written.
        if is_best:
            write_checkpoint(best := self._numbered("best", plain["step"]), plain)
            self._rename(best, self.folder / BEST)
            self._remove([path for path in self.files() if path.name.startswith("best-") and path != best])
        write_checkpoint(new := self._numbered("step", plain["step"]), plain)
        last = self.folder / LAST
        seal = seal_of(last) if last.exists() else None
        if not seal or seal.step == plain["step"] or self._rename(last, self._numbered("step", seal.step)):
            self._rename(new, last)
        earlier = [path for path in self.files() if path.name.startswith("step-") and path != new]
        self._remove(earlier[::-1][self._keep - 1 :])
        self._remove(list(self.folder.glob(".*.partial")))

    def _numbered(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:09}.pt"

    def _rename(self, source: Path, target: Path) -> bool:
        try:
            replace_file(source, target)
        except PermissionError:
            held = source if source.name == LAST else target
            log.warning("%s is held by another program, so its successor has a numbered name.", held)
            return False
        except OSError as error:
            raise RunError(f"{source}: could not be renamed to {target.name} ({error.strerror}).") from None
        return True

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            # One that another program holds goes with the next save.
            with suppress(OSError):
                path.unlink()

    def newest(self) -> Path | None:
        """The latest checkpoint that is whole. Damaged ones on the way to it are named and set aside."""
        damaged: dict[Path, DamagedError] = {}
        try:
            steps = {path: _step_of(path) for path in self.files()}
            for path in sorted(steps, key=lambda path: (-steps[path], path.name != LAST)):
                try:
                    verify(path)
                    read_checkpoint(path)
                except DamagedError as error:
                    damaged[path] = error
                else:
                    # The run may never write another best.
                    for best in (other for other in steps if other.name == BEST and other != path):
                        try:
                            verify(best)
                        except DamagedError as error:
                            damaged[best] = error
                    _set_aside(damaged, path)
                    return path
        except OSError as error:
            problem = f"{error.filename or self.folder}: can't be read ({error.strerror})"
            raise ResumeError(f"{problem}. Let this user read it, or move it away.") from None
        if damaged:
            lines = [f"{path} is damaged: {error}." for path, error in damaged.items()]
            cure = f"No checkpoint is whole. Restore one, or move {self.folder} away to train from the start."
            raise ResumeError("\n".join([*lines, cure]))
        return None


def _step_of(path: Path) -> float:
    if seal := seal_of(path):
        return seal.step
    try:
        verify(path)
        return int(read_checkpoint(path)["step"])
    except DamagedError:
        # It may have been the latest, so it is to be named.
        return math.inf


def _set_aside(damaged: Mapping[Path, DamagedError], used: Path) -> None:
    for path, error in damaged.items():
        names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
        aside = next(name for name in names if not name.exists())
        replace_file(path, aside)
        log.warning("%s is damaged: %s. It is kept as %s; using %s.", path, error, aside.name, used.name)
