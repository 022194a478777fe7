"""Reads and writes checkpoint files."""

import logging
import math
import os
import pickletools
import re
import struct
import zipfile
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from torch import Tensor

from framework.engine.model_state import leaves
from framework.host.errors import InputError, ResumeError, RunError, newer_format_message
from framework.host.files import (
    CAN_RENAME_MAPPED_FILES,
    DiskFullError,
    FileLockedError,
    replace_file,
    retry_if_locked,
    why_unreadable,
    without_long_prefix,
    write_atomically,
    write_durably,
)

log = logging.getLogger("crosstrain")

FORMAT = 1
# An archive ends with the length of its comment, in two bytes, and then the comment.
_SEAL = re.compile(rb"\x42\x00crosstrain step=(\d{12}) xxh3=([0-9a-f]{32})")
_SEAL_BYTES = 2 + 0x42
_NO_COMMENT = bytes(2)
_ENTRY_HEADER = 30

FOLDER = "checkpoints"
LAST, BEST = "last.pt", "best.pt"
# Below this, a thread saves less time than it takes from training.
LARGE_BYTES = 4 << 20
_OURS = re.compile(r"(last|best|(step|best)-\d+(_\d+)?)\.pt")


class DamagedError(Exception):
    pass


class FileChecksum(NamedTuple):
    step: int
    checksum: str


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash, self.flush = file, xxhash.xxh3_128(), file.flush

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        return self._file.write(data)


def write_checkpoint(path: Path, plain: Mapping[str, Any], in_place: bool = False) -> None:
    with write_durably(path) if in_place else write_atomically(path) as file:
        hashing: Any = _Hashing(file)
        torch.save({"format": FORMAT, **plain}, hashing)
        file.seek(-len(_NO_COMMENT), os.SEEK_END)
        file.write(f"\x42\x00crosstrain step={plain['step']:012} xxh3={hashing.hash.hexdigest()}".encode())


def file_checksum(path: Path) -> FileChecksum | None:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SEAL_BYTES))
        found = _SEAL.fullmatch(file.read())
    return FileChecksum(int(found[1]), found[2].decode()) if found else None


def verify(path: Path) -> None:
    if seal := file_checksum(path):
        running, left = xxhash.xxh3_128(), path.stat().st_size - _SEAL_BYTES
        with path.open("rb") as file:
            while chunk := file.read(min(left, 1 << 22)):
                running.update(chunk)
                left -= len(chunk)
        running.update(_NO_COMMENT)
        if running.hexdigest() != seal.checksum:
            raise DamagedError("its checksum does not match")
        if _stored_step(path) not in (None, seal.step):
            raise DamagedError("its seal names another step")
        return
    # One that a user has edited and saved again has no seal, but still the archive's own checksums.
    try:
        with zipfile.ZipFile(path) as archive:
            sound = not archive.comment and archive.testzip() is None
    except Exception:
        sound = False
    if not sound:
        raise DamagedError("it is cut short or overwritten")


def _stored_step(path: Path) -> Any:
    """The checksum does not cover the seal. The step comes early, and reading opcodes loads nothing."""
    with path.open("rb") as file:
        # The pickle is the archive's first entry, whose header ends with two lengths.
        file.seek(_ENTRY_HEADER + sum(struct.unpack("<26xHH", file.read(_ENTRY_HEADER))))
        values = (value for code, value, _ in pickletools.genops(file) if "PUT" not in code.name)
        return next((after for before, after in pairwise(islice(values, 16)) if before == "step"), None)


def read_checkpoint(source: Path | BinaryIO) -> dict[str, Any]:
    """Its tensors may lie in the file itself, shared among a machine's ranks: copy those that are kept."""
    try:
        if isinstance(source, Path) and not CAN_RENAME_MAPPED_FILES:
            with source.open("rb") as file:
                state = torch.load(file, "cpu", weights_only=True)
        else:
            state = torch.load(source, "cpu", weights_only=True, mmap=isinstance(source, Path))
    except (OSError, MemoryError):
        raise
    except Exception:
        raise DamagedError("it holds something other than tensors and plain values") from None
    version = state.get("format") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{source}: {newer_format_message(version, FORMAT)}")
    if not isinstance(version, int) or not {"step", "model", "progress", "ranks"} <= state.keys():
        raise DamagedError("it does not hold a whole run")
    return dict(state)


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int = 1) -> None:
        self.folder = run_folder / FOLDER
        self._keep = keep
        self._writing: Future[None] | None = None
        # Names that have been waited for, and spoken of, once.
        self._held: set[str] = set()
        # The latest save and its step, while it has a numbered name.
        self._unnamed: tuple[Path, int] | None = None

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
        if not self._named("best"):
            self._rename(self._write_numbered("best", weights), self.folder / BEST)

    def best(self) -> Path | None:
        return retry_if_locked(lambda: max(self._named("best"), key=_step_of, default=None))

    def wait(self) -> None:
        """Until the latest save is on the disk. Raises what went wrong with it."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def raise_failure(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, plain: Mapping[str, Any], is_best: bool) -> None:
        self.remove_partial_files()
        # Each file is whole under a name of its own before any other is touched. The best comes first, so
        # that no checkpoint speaks of a best that was never written.
        if is_best:
            self._rename(best := self._write_numbered("best", plain), self.folder / BEST)
            self._remove([path for path in self._named("best-") if path != best])
        new = self._write_numbered("step", plain)
        self._unnamed = new, plain["step"]
        self.take_usual_names()
        others = [path for path in self._named("step-") if path != new]
        twins = [path for path in others if path.name.startswith(self._numbered("step", plain["step"]).stem)]
        earlier = [path for path in others if path not in twins]
        self._remove([*twins, *earlier[::-1][self._keep - 1 :]])

    def remove_partial_files(self) -> None:
        """Those that a kill has left. On a tight disk, the next checkpoint needs their room."""
        self._remove(list(self.folder.glob(".*.partial")))

    def take_usual_names(self) -> None:
        """Make best.pt and last.pt the latest, unless another program still holds them."""
        if numbered := self._named("best-"):
            with suppress(PermissionError):
                best = max(self._named("best"), key=_step_of)
                if best in numbered and file_checksum(best) and self._rename(best, self.folder / BEST):
                    self._remove(numbered)
        if self._unnamed:
            latest, step = self._unnamed
            if self._retire_last(step) and self._rename(latest, self.folder / LAST):
                self._unnamed = None

    def _named(self, start: str) -> list[Path]:
        return [path for path in self.files() if path.name.startswith(start)]

    def _numbered(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:09}.pt"

    def _write_numbered(self, kind: str, plain: Mapping[str, Any]) -> Path:
        path = self._numbered(kind, plain["step"])
        try:
            write_checkpoint(path, plain)
        except FileLockedError:
            # Either an earlier save of this step is held, or a scanner is slow over each new file. A free
            # name with no rename cures both, and the seal would show that a kill cut the file short.
            names = chain([path], (path.with_stem(f"{path.stem}_{number}") for number in count(2)))
            path = next(name for name in names if not name.exists())
            write_checkpoint(path, plain, in_place=True)
        except DiskFullError:
            # The steps since the latest checkpoint are worth more than those before it.
            last = self.folder / LAST
            latest = _step_of(last) if last.exists() else -1
            spare = [one for one in self._named("step-") if _step_of(one) < latest < math.inf]
            if not spare:
                raise
            log.warning("The disk is full, so the checkpoints before %s are removed to make room.", last)
            self._remove(spare)
            write_checkpoint(path, plain)
        return path

    def _retire_last(self, step: int) -> bool:
        """Keep last.pt under its step's number. False if it must stay where it is."""
        last = self.folder / LAST
        try:
            seal = file_checksum(last) if LAST in self._held else retry_if_locked(lambda: file_checksum(last))
        except FileNotFoundError:
            return True
        except PermissionError:
            self._note_held(last)
            return False
        return not seal or seal.step == step or self._rename(last, self._numbered("step", seal.step))

    def _rename(self, source: Path, target: Path) -> bool:
        usual = source if source.name == LAST else target
        try:
            replace_file(source, target, wait=usual.name not in self._held)
        except PermissionError:
            self._note_held(usual if usual.exists() else source)
            return False
        except OSError as error:
            raise RunError(f"{source}: could not be renamed to {target.name} ({error.strerror}).") from None
        self._held.discard(usual.name)
        return True

    def _note_held(self, path: Path) -> None:
        if path.name not in self._held:
            self._held.add(path.name)
            log.warning("%s is held by another program, so the new checkpoint has a numbered name.", path)

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            # One that another program holds goes with the next save.
            with suppress(OSError):
                path.unlink()

    def newest(self) -> Path | None:
        """The latest checkpoint that is whole. Damaged ones on the way to it are named and set aside."""
        try:
            return retry_if_locked(self._newest)
        except OSError as error:
            raise ResumeError(
                f"{without_long_prefix(str(error.filename or self.folder))}: {why_unreadable(error)}"
            ) from None

    def _newest(self) -> Path | None:
        damaged: dict[Path, DamagedError] = {}
        steps = {path: _step_of(path) for path in reversed(self.files())}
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
        if damaged:
            lines = [f"{path} is damaged: {error}." for path, error in damaged.items()]
            cure = f"No checkpoint is whole. Restore one, or move {self.folder} away to train from the start."
            raise ResumeError("\n".join([*lines, cure]))
        return None


def _step_of(path: Path) -> float:
    if seal := file_checksum(path):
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
        try:
            replace_file(path, aside)
        except PermissionError:
            fate = "Another program holds it"
        else:
            fate = f"It is kept as {aside.name}"
        log.warning("%s is damaged: %s. %s; using %s.", path, error, fate, used.name)
