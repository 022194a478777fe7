"""Checkpoints: the state that they hold, the folder that keeps them, and the format of their files.

A file is what `torch.save` writes, a zip archive. Its comment, the trailer, holds the step and a checksum.
"""

import copy
import logging
import math
import os
import pickletools
import re
import struct
import zipfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from torch import nn
from torch.nn.parameter import is_lazy

from framework.config.edit import RUN_LENGTH_KEYS, settings_of
from framework.engine.averaging import WeightAverage
from framework.engine.callbacks import Monitor, Progress, Run
from framework.engine.distributed import Ranks
from framework.engine.evaluator import RunningMeans
from framework.engine.model_state import (
    BufferBackup,
    FreezeState,
    NonPersistentBuffers,
    TaskWeights,
    as_own_copies,
    as_plain,
    digest,
    load_component,
    load_model,
    load_task_weights,
    plain_state_dict,
    random_state,
    set_random_state,
    with_frozen,
    without_frozen,
)
from framework.engine.optim import (
    OptimizerModes,
    clear_gradients,
    initial_settings,
    load_optimizers,
    optimizers_state,
)
from framework.engine.precision import MixedPrecision
from framework.engine.schedules import LRScheduler
from framework.host.errors import InputError, RunError, newer_format_message
from framework.host.files import (
    CAN_RENAME_MAPPED_FILES,
    DiskFullError,
    FileLockedError,
    replace_file,
    retry_if_locked,
    write_atomically,
    write_durably,
)
from framework.loader.rng import derive_seed, save_global_rng, seed_global_rng
from framework.loader.workers import array_bytes
from framework.tasks.base import move_task

log = logging.getLogger("crosstrain")

FORMAT = 1
# An archive ends with the length of its comment, in two bytes, and then the comment.
_TRAILER = re.compile(rb"\x42\x00crosstrain step=(\d{12}) xxh3=([0-9a-f]{32})")
_TRAILER_BYTES = 2 + 0x42
_NO_COMMENT = bytes(2)
_ENTRY_HEADER = 30

FOLDER = "checkpoints"
LAST, BEST = "last.pt", "best.pt"
# Below this, a thread saves less time than it takes from training.
LARGE_BYTES = 4 << 20
MAX_BYTES_COPIED_ON_CPU = 2**27
_FILE_NAME = re.compile(r"(last|best|(step|best)-\d+(_\d+)?)\.pt")
# A larger state of a task holds a teacher, which does not change, so undoing a step leaves it out.
_MAX_TASK_BYTES_UNDONE = 2**20


class DamagedError(Exception):
    """A checkpoint file can't be trusted. The message says why."""


@dataclass
class TrainState:
    """Everything that a checkpoint holds, as live objects. All ranks save and load it together."""

    run: Run
    ranks: Ranks
    progress: Progress
    callbacks: Sequence[Any]
    monitor: Monitor
    amp: MixedPrecision
    scheduler: LRScheduler
    task_weights: TaskWeights
    average: WeightAverage | None
    is_sharded: bool
    # Under run.checkpoint_weights=trainable: the stand-ins of the weights that may be left out.
    as_built: Mapping[str, str]

    def __post_init__(self) -> None:
        model, optimizers, settings = self.run.model, self.run.optimizers, self.run.config.model
        self._initial_settings = initial_settings(optimizers)
        self.optimizer_modes = OptimizerModes(optimizers.values())
        self.optimizer_modes.train()
        # Whether `state_dict` is a copy. On the CPU, a large one would need more memory than a step does.
        size = sum(one.nbytes for one in model.parameters() if not (is_lazy(one) or self.is_sharded))
        is_large = self.ranks.device.type == "cpu" and size > MAX_BYTES_COPIED_ON_CPU
        self.is_copied = not is_large or self.optimizer_modes.changes_weights
        self.buffers = BufferBackup(model)
        self._non_persistent = NonPersistentBuffers(model)
        self.freeze_state = FreezeState(model)
        # These two settings keep layers in eval mode for the whole run.
        self.may_unfreeze = bool(self.callbacks) and not (
            settings.freeze_backbone or settings.freeze_batch_norm
        )
        # The means of the steps that are not yet logged, and of this epoch's other steps.
        self.unlogged_means, self.epoch_means = RunningMeans(), RunningMeans()
        # The weights and metrics that early stopping will restore.
        self.best: dict[str, Any] | None = None
        self.final_checkpoint = "last"

    @property
    def final_model(self) -> nn.Module:
        """The model that is evaluated and kept: the average, if there is one."""
        return self.average.model if self.average else self.run.model

    def model_to_evaluate(self) -> nn.Module:
        """`final_model`, with its plain attributes brought up to date."""
        if self.average:
            self.average.copy_attributes()
        return self.final_model

    @property
    def is_at_best(self) -> bool:
        return self.monitor.best_step == self.progress.step

    @property
    def _restores_best(self) -> bool:
        stopping = self.run.config.training.early_stopping
        return stopping is not None and stopping.restore_best

    def keep_as_best(self) -> None:
        # Dropped first, so that two copies are never held.
        self.best = None
        if self._restores_best:
            with self.optimizer_modes.evaluating():
                weights = as_plain(self.final_model.state_dict(), "model")
            self.best = {"model": weights, "metrics": self.progress.metrics}

    def load_final_weights(self) -> None:
        """Give the model the weights that the test set is scored with."""
        self.optimizer_modes.eval()
        if self.best and self._restores_best:
            load_model(self.final_model, self.best["model"])
            self.progress.metrics, self.final_checkpoint = self.best["metrics"], "best"

    def make_step_undo(self) -> Callable[[], None]:
        """Before a step: return a function that undoes it, as long as it has not reached its update."""
        device, task = self.ranks.device, self.run.task
        restore_global_rng = save_global_rng()
        gpu_rng = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        state = task.state_dict() if hasattr(task, "state_dict") else None
        state = copy.deepcopy(state) if array_bytes(state) <= _MAX_TASK_BYTES_UNDONE else None

        def undo() -> None:
            clear_gradients(self.run.optimizers.values())
            self.buffers.restore()
            restore_global_rng()
            if gpu_rng is not None:
                torch.cuda.set_rng_state(gpu_rng, device)
            load_component(task, state)

        return undo

    def check_can_be_saved(self) -> None:
        """Raise at the start, so that a state that can't be saved does not cost an epoch."""
        as_plain(self._optimizers_state()["optimized"], "optimizer")
        for name, component in self._components().items():
            if plain_state_dict(component, name) is not None and not hasattr(component, "load_state_dict"):
                problem = "has a state_dict() but no load_state_dict(), so a resume would start it afresh"
                raise InputError(f"{name} {problem}. Add that method, or rename the other.")

    def state_dict(self) -> dict[str, Any]:
        """The state on the CPU, complete on the main rank only. If `is_copied`, steps don't change it."""
        with self.optimizer_modes.evaluating():
            final_model = self.model_to_evaluate()
            components = [plain_state_dict(one, name) for name, one in self._components().items()]
            each_rank = self.ranks.gather(self._rank_state(components))
            if not (self.ranks.is_main or self.is_sharded):
                return {}
            counters = asdict(self.progress)
            return {
                **{name: counters.pop(name) for name in ("step", "epoch", "samples")},
                **self._copy_tensors(final_model),
                "progress": counters,
                "settings": settings_of(self.run.config),
                "micro_batches": self.run.summary.get("micro_batches", {}),
                "scaler": self.amp.scaler.state_dict(),
                "schedule": {"factor": self.scheduler.factor, "rate": self.scheduler.latest},
                "monitor": self.monitor.state_dict(),
                "stop_reason": self.run.stop_reason,
                # The best epoch's own checkpoint need not hold its weights twice.
                "best": self.best
                and {**self.best, "model": None if self.is_at_best else self._to_store(self.best["model"])},
                "switches": self.freeze_state.record_changes(),
                "constant_buffers": self.buffers.constants,
                "task": components[0],
                "callbacks": components[1:],
                "ranks": each_rank,
            }

    def _rank_state(self, components: list[Any]) -> dict[str, Any]:
        ranks = self.ranks
        # A task may hold a whole teacher, so a rank sends only the states that differ from the main rank's.
        digests = ranks.gather([digest(state) for state in components] if ranks.size > 1 else [])
        own = {n: components[n] for n, on_main in enumerate(digests[0]) if on_main != digests[ranks.rank][n]}
        return {
            "random": random_state(ranks.device),
            "components": own,
            "recent": self.unlogged_means.state_dict(),
            "whole": self.epoch_means.state_dict(),
            "logged": dict(self.run.logged),
            "buffers": as_plain(self._non_persistent.changed(), "buffers"),
        }

    def _copy_tensors(self, final_model: nn.Module) -> dict[str, Any]:
        tensors = {
            "model": self._to_store(final_model.state_dict()),
            **self._optimizers_state(),
            "task_weights": self.task_weights.trained,
            "train_mode_weights": self.optimizer_modes.train_weights,
        }
        if average := self.average:
            live = self._to_store(self.run.model.state_dict())
            tensors["averaging"] = {"live_model": live, "updates": average.updates, "exact": average.exact}
        copies = {} if self.is_copied else as_own_copies(tensors)
        return {name: as_plain(value, name, copies) for name, value in tensors.items()}

    def _to_store(self, weights: dict[str, Any]) -> dict[str, Any]:
        return without_frozen(weights, self.run.model, self.as_built)

    def load_state_dict(self, saved: dict[str, Any], changed: list[str], lenient: bool) -> None:
        """`changed` lists the experiment settings that differ from the checkpoint's.

        With `lenient`, an optimiser that differs from the checkpoint's starts with no state.
        """
        run, ranks = self.run, self.ranks
        own = saved["ranks"][ranks.rank] if ranks.rank < len(saved["ranks"]) else None
        # First, so that a callback can rebuild what it had added to the model.
        self._load_components(saved, own["components"] if own else {})
        self.optimizer_modes.eval()
        self._non_persistent.restore((own or saved["ranks"][0]).get("buffers", {}), ranks.device)
        # Before the model changes: a layer that was frozen at the best step may have trained since.
        if best := saved["best"]:
            best = as_plain(
                {**best, "model": with_frozen(best["model"] or saved["model"], run.model)}, "best"
            )
        self._load_weights(saved)
        is_complete = load_optimizers(run.optimizers, run.model, saved, self._initial_settings, lenient)
        self.optimizer_modes.train((is_complete and saved.get("train_mode_weights")) or {})
        self.scheduler.factor, self.scheduler.latest = saved["schedule"]["factor"], saved["schedule"]["rate"]
        if saved["scaler"]:
            self.amp.scaler.load_state_dict(saved["scaler"])
        if saved["monitor"]["name"] == self.monitor.name and "training.monitor_mode" not in changed:
            self.monitor.load_state_dict(saved["monitor"])
            self.best = best
        if set(changed) <= set(RUN_LENGTH_KEYS):
            run.stop_reason = saved["stop_reason"]
        run.logged = dict(own.get("logged", {})) if own else {}
        # With fewer ranks, those that remain take over the others' sums.
        for theirs in saved["ranks"][ranks.rank :: ranks.size]:
            self.unlogged_means.add_state(theirs["recent"])
            self.epoch_means.add_state(theirs["whole"])
        # For a rank or a device that the checkpoint does not know.
        seed = derive_seed(run.config.seed, "resumed", ranks.rank, saved["step"])
        torch.manual_seed(seed)
        seed_global_rng(seed)
        if own and "seed" not in changed:
            set_random_state(own["random"], ranks.device)

    def _load_components(self, saved: dict[str, Any], own: dict[int, Any]) -> None:
        """Each state goes to the task or callback of its name, wherever that now stands in the list."""

        def names(settings: Mapping[str, Any]) -> list[str]:
            return [one["name"].rpartition(":")[2] for one in (settings["task"], *settings["callbacks"])]

        states = [own.get(number, state) for number, state in enumerate([saved["task"], *saved["callbacks"]])]
        unused = list(zip(names(saved["settings"]), states, strict=True))
        now = names(settings_of(self.run.config))
        for name, component in zip(now, self._components().values(), strict=True):
            if (index := next((n for n, one in enumerate(unused) if one[0] == name), None)) is not None:
                load_component(component, unused.pop(index)[1])
        move_task(self.run.task, self.ranks.device)
        load_task_weights(self.run.task, saved.get("task_weights", {}))

    def _load_weights(self, saved: dict[str, Any]) -> None:
        averaging = saved.get("averaging")
        load_model(self.run.model, averaging["live_model"] if averaging else saved["model"])
        self.buffers.ignore(saved["constant_buffers"])
        self.freeze_state.restore(saved["switches"])
        if self.average and averaging and averaging["updates"]:
            load_model(self.average.begin(averaging["updates"]), saved["model"])
            self.average.load_exact(averaging.get("exact", {}))

    def _components(self) -> dict[str, Any]:
        """The task and the callbacks, by their names in messages."""
        callbacks = {f"Callback {number}": callback for number, callback in enumerate(self.callbacks)}
        return {"The task": self.run.task, **callbacks}

    def _optimizers_state(self) -> dict[str, Any]:
        return optimizers_state(self.run.optimizers, self.run.model, self._initial_settings)


class Checkpoints:
    """A run's checkpoints folder: last.pt, best.pt, and earlier ones under their step's number."""

    def __init__(self, run_folder: Path, keep: int = 1) -> None:
        self.folder = run_folder / FOLDER
        self._keep = keep
        self._writing: Future[None] | None = None
        # Files that another program has locked. Each is waited for, and warned of, only once.
        self._locked: set[str] = set()
        # The latest save and its step, while it has a numbered name.
        self._not_renamed: tuple[Path, int] | None = None

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*.pt") if _FILE_NAME.fullmatch(path.name))

    def save(self, state: Mapping[str, Any], is_best: bool) -> None:
        """`state` must be a copy: training goes on while a large one is written."""
        self.wait()
        if array_bytes(state) < LARGE_BYTES:
            self._write(state, is_best)
            return
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing = thread.submit(self._write, state, is_best)
        thread.shutdown(wait=False)

    def replace_lost_best(self, weights: Mapping[str, Any]) -> None:
        if not self._named("best"):
            self._rename(self._write_numbered("best", weights), self.folder / BEST)

    def best(self) -> Path | None:
        return retry_if_locked(lambda: max(self._named("best"), key=step_of, default=None))

    def wait(self) -> None:
        """Wait until the latest save is on the disk, and raise its error if it failed."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def raise_failure(self) -> None:
        """Raise the error of a save that has failed in the background, without waiting."""
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, state: Mapping[str, Any], is_best: bool) -> None:
        self.remove_partial_files()
        # Each file is complete under a name of its own before any other is touched. The best comes first,
        # so that no checkpoint refers to a best that was never written.
        if is_best:
            self._rename(best := self._write_numbered("best", state), self.folder / BEST)
            self._remove([path for path in self._named("best-") if path != best])
        new = self._write_numbered("step", state)
        self._not_renamed = new, state["step"]
        self.restore_best_and_last_names()
        others = [path for path in self._named("step-") if path != new]
        stem = self._numbered("step", state["step"]).stem
        same_step = [path for path in others if path.name.startswith(stem)]
        earlier = [path for path in others if path not in same_step]
        self._remove([*same_step, *earlier[::-1][self._keep - 1 :]])

    def remove_partial_files(self) -> None:
        """Remove what a killed process left. On a full disk, the next checkpoint needs the room."""
        self._remove(list(self.folder.glob(".*.partial")))

    def restore_best_and_last_names(self) -> None:
        """Rename the latest files to best.pt and last.pt, unless another program still locks those."""
        if numbered := self._named("best-"):
            with suppress(PermissionError):
                best = max(self._named("best"), key=step_of)
                if best in numbered and file_checksum(best) and self._rename(best, self.folder / BEST):
                    self._remove(numbered)
        if self._not_renamed:
            latest, step = self._not_renamed
            if self._retire_last(step) and self._rename(latest, self.folder / LAST):
                self._not_renamed = None

    def _named(self, start: str) -> list[Path]:
        return [path for path in self.files() if path.name.startswith(start)]

    def _numbered(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:09}.pt"

    def _write_numbered(self, kind: str, state: Mapping[str, Any]) -> Path:
        path = self._numbered(kind, state["step"])
        try:
            write_checkpoint(path, state)
        except FileLockedError:
            # Either an earlier save of this step is locked, or a scanner is slow over each new file. A free
            # name with no rename fixes both, and the trailer would show that a kill cut the file short.
            names = chain([path], (path.with_stem(f"{path.stem}_{number}") for number in count(2)))
            path = next(name for name in names if not name.exists())
            write_checkpoint(path, state, in_place=True)
        except DiskFullError:
            # The steps since the latest checkpoint are worth more than those before it.
            last = self.folder / LAST
            latest = step_of(last) if last.exists() else -1
            spare = [one for one in self._named("step-") if step_of(one) < latest < math.inf]
            if not spare:
                raise
            log.warning("The disk is full, so the checkpoints before %s are removed to make room.", last)
            self._remove(spare)
            write_checkpoint(path, state)
        return path

    def _retire_last(self, step: int) -> bool:
        """Keep last.pt under its step's number. False if it must stay where it is."""
        last = self.folder / LAST
        try:
            read = partial(file_checksum, last)
            stored = read() if LAST in self._locked else retry_if_locked(read)
        except FileNotFoundError:
            return True
        except PermissionError:
            self._warn_locked(last)
            return False
        return not stored or stored.step == step or self._rename(last, self._numbered("step", stored.step))

    def _rename(self, source: Path, target: Path) -> bool:
        usual = source if source.name == LAST else target
        try:
            replace_file(source, target, wait=usual.name not in self._locked)
        except PermissionError:
            self._warn_locked(usual if usual.exists() else source)
            return False
        except OSError as error:
            raise RunError(f"{source}: could not be renamed to {target.name} ({error.strerror}).") from None
        self._locked.discard(usual.name)
        return True

    def _warn_locked(self, path: Path) -> None:
        if path.name not in self._locked:
            self._locked.add(path.name)
            log.warning("%s is held by another program, so the new checkpoint has a numbered name.", path)

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            # One that another program holds goes with the next save.
            with suppress(OSError):
                path.unlink()


def step_of(path: Path) -> float:
    """The step that a checkpoint file holds."""
    if stored := file_checksum(path):
        return stored.step
    try:
        verify(path)
        return int(read_checkpoint(path)["step"])
    except DamagedError:
        # It may have been the latest, so it sorts first and gets reported.
        return math.inf


class FileChecksum(NamedTuple):
    step: int
    checksum: str


class _HashingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash, self.flush = file, xxhash.xxh3_128(), file.flush

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        return self._file.write(data)


def write_checkpoint(path: Path, state: Mapping[str, Any], in_place: bool = False) -> None:
    with write_durably(path) if in_place else write_atomically(path) as file:
        hashing: Any = _HashingWriter(file)
        torch.save({"format": FORMAT, **state}, hashing)
        file.seek(-len(_NO_COMMENT), os.SEEK_END)
        file.write(f"\x42\x00crosstrain step={state['step']:012} xxh3={hashing.hash.hexdigest()}".encode())


def file_checksum(path: Path) -> FileChecksum | None:
    """The step and checksum in the file's trailer, if it has one."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TRAILER_BYTES))
        found = _TRAILER.fullmatch(file.read())
    return FileChecksum(int(found[1]), found[2].decode()) if found else None


def verify(path: Path) -> None:
    """Raise DamagedError unless the file is intact."""
    if stored := file_checksum(path):
        running, left = xxhash.xxh3_128(), path.stat().st_size - _TRAILER_BYTES
        with path.open("rb") as file:
            while chunk := file.read(min(left, 1 << 22)):
                running.update(chunk)
                left -= len(chunk)
        running.update(_NO_COMMENT)
        if running.hexdigest() != stored.checksum:
            raise DamagedError("its checksum does not match")
        if _stored_step(path) not in (None, stored.step):
            raise DamagedError("its trailer names another step")
        return
    # One that a user has edited and saved again has no trailer, but still the archive's own checksums.
    try:
        with zipfile.ZipFile(path) as archive:
            is_intact = not archive.comment and archive.testzip() is None
    except Exception:
        is_intact = False
    if not is_intact:
        raise DamagedError("it is cut short or overwritten")


def _stored_step(path: Path) -> Any:
    """The step in the pickle, as the checksum does not cover the trailer. Reading opcodes loads nothing."""
    with path.open("rb") as file:
        # The pickle is the archive's first entry, whose header ends with two lengths.
        file.seek(_ENTRY_HEADER + sum(struct.unpack("<26xHH", file.read(_ENTRY_HEADER))))
        values = (value for code, value, _ in pickletools.genops(file) if "PUT" not in code.name)
        return next((after for before, after in pairwise(islice(values, 16)) if before == "step"), None)


def read_checkpoint(source: Path | BinaryIO, whole_run: bool = True) -> dict[str, Any]:
    """Load a checkpoint. Its tensors may be mapped from a path, so copy those that are kept.

    Without `whole_run`, weights are enough: a best.pt that was lost is written again with those alone.
    """
    try:
        # Pickle writes b"" as a call of bytes().
        with torch.serialization.safe_globals([bytes]):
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
        name = source if isinstance(source, Path) else getattr(source, "name", "The checkpoint")
        raise InputError(f"{name}: {newer_format_message(version, FORMAT)}")
    needed = {"step", "model", "progress", "ranks"} if whole_run else {"step", "model"}
    if not isinstance(version, int) or not needed <= state.keys():
        raise DamagedError("it does not hold a whole run" if whole_run else "no run wrote it")
    return dict(state)
