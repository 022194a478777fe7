"""Goes on from a run folder: finds the checkpoint to resume from or to use, and records each start."""

import io
import json
import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.nn.parameter import is_lazy

from framework.config.edit import settings_of
from framework.config.schema import Config, ModelConfig
from framework.data.fingerprint import OTHER_CONTENT, fingerprint_differences
from framework.data.source import DataSplits
from framework.engine.callbacks import Event, Monitor, Progress
from framework.engine.checkpoint import (
    BEST,
    LAST,
    Checkpoints,
    DamagedError,
    file_checksum,
    read_checkpoint,
    step_of,
    verify,
)
from framework.engine.devices import choose_threads
from framework.engine.distributed import Ranks
from framework.engine.model_state import left_out, load_model, weights_sha256
from framework.engine.precision import choose_precision, common_precision, is_native
from framework.host.errors import InputError, ResumeError
from framework.host.files import (
    host_path,
    latest_version,
    local_path,
    read_latest,
    remove_all_versions,
    replace_file,
    retry_if_locked,
    why_unreadable,
    without_long_prefix,
    write_atomically,
)
from framework.host.resources import kernel_id, physical_cores
from framework.host.system import is_hash_seed_random
from framework.models.build import with_initial_weights
from framework.report.run_files import SCORES, SUMMARY
from framework.runs.provenance import (
    SIGNATURE_KEY,
    InputWatcher,
    ModelSignature,
    copy_source,
    environment_differences,
    record_environment,
)
from framework.runs.run_dir import (
    CONFIG,
    SOURCE,
    RunFolder,
    TrainJob,
    changes_since,
    changes_to,
    mismatch_error,
)
from framework.runs.trust import RunCode

log = logging.getLogger("crosstrain")

T = TypeVar("T")
# A run that is still training renames its checkpoints while they are being read.
_READ_ATTEMPTS = 3


def find_checkpoint(
    paths: Iterable[Path], step_of: Callable[[Path], float], read: Callable[[Path], T]
) -> tuple[T | None, dict[Path, DamagedError]]:
    """Return `read(path)` for the newest whole checkpoint, or None; and the damaged ones that are newer.

    `read` raises DamagedError to reject a file. Among equal steps last.pt wins, then the order of `paths`.
    """
    damaged: dict[Path, DamagedError] = {}
    for path in sorted(paths, key=lambda path: (-step_of(path), path.name != LAST)):
        try:
            return read(path), damaged
        except DamagedError as error:
            damaged[path] = error
    return None, damaged


def _describe_damage(damaged: dict[Path, DamagedError]) -> list[str]:
    return [f"{path} is damaged: {error}." for path, error in damaged.items()]


# Resuming


@dataclass
class LoadedCheckpoint:
    """A checkpoint to resume from."""

    name: str
    state: dict[str, Any]
    # The experiment settings that have changed since it was saved.
    changed: list[str]
    allows_changes: bool = False

    def progress(self) -> Progress:
        stored = {**self.state, **self.state["progress"]}
        known = {field.name for field in fields(Progress)}
        return Progress(**{name: value for name, value in stored.items() if name in known})


def load_resume_checkpoint(config: Config, folder: RunFolder, ranks: Ranks) -> LoadedCheckpoint | None:
    """Load the checkpoint to resume from, on all ranks. None if the run starts from step 0."""
    path = ranks.from_main(lambda: _resume_path(folder))
    if path is None:
        return None
    state, stopping = _read_on_all_ranks(path, ranks), config.training.early_stopping
    # Early stopping may have been turned on since, and only then do checkpoints carry the best weights.
    lacks_best = stopping and stopping.restore_best and not state["best"]
    if lacks_best and (best_path := ranks.from_main(Checkpoints(folder.path).best)):
        with suppress(DamagedError):
            best = _read_on_all_ranks(best_path, ranks)
            if best["step"] == state["monitor"]["best_step"]:
                state["best"] = {"model": best["model"], "metrics": best["progress"]["metrics"]}
    changed = [change.key for change in changes_since(state["settings"], config)]
    return LoadedCheckpoint(path.name, state, changed)


def _resume_path(folder: RunFolder) -> Path | None:
    checkpoints = Checkpoints(folder.path)
    try:
        path = retry_if_locked(lambda: _find_and_set_aside_damaged(checkpoints))
    except OSError as error:
        file = without_long_prefix(str(error.filename or checkpoints.folder))
        raise ResumeError(f"{file}: {why_unreadable(error)}") from None
    if path is None and folder.is_finished:
        hint = "Restore them, or set another run.dir for a new run."
        raise ResumeError(f"{folder.path}: can't be trained further, as its checkpoints are gone. {hint}")
    if path is None and folder.has_results:
        log.warning("%s has no checkpoint, so its run and its logs start again from step 0.", folder.path)
    return path


def _find_and_set_aside_damaged(checkpoints: Checkpoints) -> Path | None:
    def check(path: Path) -> Path:
        verify(path)
        read_checkpoint(path)
        return path

    files, best = checkpoints.files(), checkpoints.folder / BEST
    used, damaged = find_checkpoint(reversed(files), step_of, check)
    if used is None:
        if not damaged:
            return None
        hint = f"Restore one, or move {checkpoints.folder} away to train from the start."
        raise ResumeError("\n".join([*_describe_damage(damaged), "No checkpoint is whole."]), hint)
    # The run may never write another best.pt.
    if best in files and best != used:
        try:
            verify(best)
        except DamagedError as error:
            damaged[best] = error
    for path, damage in damaged.items():
        log.warning("%s is damaged: %s. %s; using %s.", path, damage, _set_aside(path), used.name)
    return used


def _set_aside(path: Path) -> str:
    """Rename a damaged file, and say what became of it."""
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    aside = next(name for name in names if not name.exists())
    try:
        replace_file(path, aside)
    except PermissionError:
        return "Another program holds it"
    return f"It is kept as {aside.name}"


def _read_on_all_ranks(path: Path, ranks: Ranks) -> dict[str, Any]:
    sizes = ranks.gather(path.stat().st_size if path.exists() else None)
    if len(set(sizes)) == 1:
        return retry_if_locked(lambda: read_checkpoint(path))
    # A machine that does not share the main one's disk gets it over the network.
    return read_checkpoint(io.BytesIO(ranks.from_main(lambda: retry_if_locked(path.read_bytes))))


def resolve_auto_settings(config: Config, folder: RunFolder, ranks: Ranks) -> Config:
    """Replace `auto` for threads, precision and SyncBatchNorm. A resumed run keeps its own if it can."""
    record = ranks.from_main(lambda: folder.record() or {})
    before = record["starts"][-1]["platform"] if record.get("starts") else None
    precision = choose_precision(config.training.precision, ranks.device)
    config = config.model_copy(deep=True)
    config.run.threads = _resolve_threads(config, before, ranks)
    training = config.training
    if before and training.precision == "auto" and before["precision"] != precision:
        if is_native(before["precision"], ranks.device):
            precision = before["precision"]
        else:
            problem = f"training.precision was {before['precision']}, which is not native here"
            log.warning("%s: it goes on in %s.", problem, precision)
    training.precision = common_precision(ranks.gather(precision))
    if training.sync_batch_norm == "auto":
        # In a run whose record lacks the setting, each rank had its own statistics.
        was_alone = not before or before["processes"] == 1
        stored = record["settings"]["training"] if before else {}
        training.sync_batch_norm = stored.get("sync_batch_norm", was_alone)
    return config


def _resolve_threads(config: Config, before: dict[str, Any] | None, ranks: Ranks) -> int:
    threads, kernel = choose_threads(config.run), kernel_id()
    on_this_host = ranks.gather(kernel).count(kernel)
    if config.run.threads != "auto":
        return threads
    # Containers on one host each see all of its cores.
    if kernel and on_this_host > 1:
        threads = max(1, min(threads, physical_cores() // on_this_host))
    if not before or before["threads"] == threads:
        return threads
    earlier: int = before["threads"]
    if before["processes"] == ranks.size and earlier < threads:
        log.warning("The run keeps its %s thread(s), to round alike. run.threads sets more.", earlier)
        return earlier
    log.warning("run.threads was %s and is %s here, so sums may round otherwise.", earlier, threads)
    return threads


# Recording a start


class RunRecorder:
    """A callback that writes run.json, config.yaml and the copy of the source when training starts.

    Creating it refuses a resume on other data, unless the job allows changes.
    """

    def __init__(self, job: TrainJob, folder: RunFolder, source: DataSplits, data: dict[str, Any]) -> None:
        self._job, self._folder, self._data = job, folder, data
        self._record = folder.record() or {"starts": []}
        self._signature = ModelSignature.of(job.config, source)
        self._watcher: InputWatcher | None = None
        self._monitor: dict[str, str] = {}
        self._changes = [str(change) for change in changes_to(folder, job.config)]
        differences = fingerprint_differences(self._record.get("data", {}), data)
        split = source.record
        if not differences and split and split.is_exact and not split.is_unchecked and split.has_changed():
            differences = [OTHER_CONTENT]
        if folder.has_results and differences:
            if not job.allow_changes:
                hint = "If it depends on hash() or the order of a set, that differs in each process: sort it."
                needs_hint = is_hash_seed_random() and job.config.data.is_callable
                raise mismatch_error(folder, "other data", differences + [hint] * needs_hint)
            self._changes += differences

    def note_changes(self, changes: list[str]) -> None:
        self._changes += changes

    def note_monitor(self, monitor: Monitor) -> None:
        """With this, `crosstrain runs` finds the best score in the log of a run that has no summary."""
        self._monitor = {"name": monitor.name, "mode": "max" if monitor.sign() > 0 else "min"}

    def on_start(self, event: Event) -> None:
        run, folder, starts = event.run, self._folder, self._record["starts"]
        Checkpoints(folder.path).remove_partial_files()
        # Resuming someone else's run with one's own config must not make its code trusted.
        is_trusted = not starts or _is_trusted(folder)
        if folder.is_finished:
            _back_up_finished_run(folder)
        start = self._describe_start(event)
        given = self._job.config
        auto = {"run.threads": given.run.threads, "training.precision": given.training.precision}
        folder.write_config(run.config)
        self._watch_for_input(event)
        self._record = {
            "settings": settings_of(run.config),
            "auto": [key for key, value in auto.items() if value == "auto"],
            "data": self._data,
            SIGNATURE_KEY: self._signature.as_record(),
            "starts": [*starts, start],
            **({"trial": self._job.trial} if self._job.trial else {}),
        }
        folder.write_record(self._record)
        if is_trusted:
            RunCode(folder.path).remember()
        # If another program holds the old summary, it does no harm: it names the start that wrote it.
        remove_all_versions(folder.path / SUMMARY)
        run.summary["starts"] = len(starts) + 1

    def on_step(self, event: Event) -> None:
        """Record the model's input after the first step, which is before the first checkpoint."""
        if watcher := self._watcher:
            self.on_end(event)
            if watcher.input != self._signature.input:
                self._record[SIGNATURE_KEY] = replace(self._signature, input=watcher.input).as_record()
                self._folder.write_record(self._record)

    def on_end(self, event: Event) -> None:
        if self._watcher:
            self._watcher.stop()
            self._watcher = None

    def _describe_start(self, event: Event) -> dict[str, Any]:
        """This start's entry in run.json. Also logs what has changed, and copies the source if that has."""
        run, starts = event.run, self._record["starts"]
        environment, before = record_environment(run.config), _latest_environment(self._record)
        differences = environment_differences(before, environment) if before else []
        _log_list("The run goes on with these changes", self._changes if event.step else [])
        _log_list("Since the run last started", differences)
        if not starts:
            self._compare_with_original(environment)
        start = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "step": event.step,
            "platform": run.summary["platform"],
            "changes": self._changes,
            "monitor": self._monitor,
            "micro_batches": run.summary["micro_batches"],
        }
        if differences or not before:
            start["environment"] = environment
            if not before or before["source"] != environment["source"]:
                name = f"{SOURCE}-{len(starts) + 1}" if before else SOURCE
                copy_source(run.config, self._folder.path / name)
        return start

    def _watch_for_input(self, event: Event) -> None:
        """The shape of a user's data shows in the first step. A resumed run knows it from before."""
        if self._signature.input:
            return
        with suppress(LookupError, TypeError):
            known = ModelSignature.from_record(self._record[SIGNATURE_KEY]).input
            self._signature = replace(self._signature, input=known)
        if self._changes or not self._signature.input:
            self._watcher = InputWatcher(event.run.model)

    def _compare_with_original(self, environment: dict[str, Any]) -> None:
        """If this run was started from another's config.yaml, log how the two differ."""
        file = self._job.config._origins.of(()).file or Path()
        original = RunFolder(file.parent)
        try:
            record = original.record() if file.match(CONFIG) else None
        except ResumeError:
            return
        if not (record and (before := _latest_environment(record))):
            return
        differences = [str(change) for change in changes_to(original, self._job.config)]
        differences += fingerprint_differences(record["data"], self._data)
        differences += environment_differences(before, environment)
        if any(start["changes"] for start in record["starts"] if start["step"]):
            differences.append("its settings or data were changed on the way, and only the last are repeated")
        _log_list(f"This run repeats {original.path}, but", differences)
        if not differences:
            log.warning("This run repeats %s, with the same data, source and packages.", original.path)


def _is_trusted(folder: RunFolder) -> bool:
    with suppress(InputError):
        return RunCode(folder.path).is_trusted
    return False


def _back_up_finished_run(folder: RunFolder) -> None:
    """Keep its weights and scores: a run that is trained further may end worse."""
    backup = folder.path / f"finished-{folder.summary()['steps']}"
    files = {name: latest_version(folder.path / name) for name in (SUMMARY, SCORES)}
    with suppress(InputError):
        files["weights.pt"] = load_weights(folder, None).path
    for name, file in files.items():
        if file.exists():
            with retry_if_locked(partial(io.FileIO, file)) as source, write_atomically(backup / name) as copy:
                shutil.copyfileobj(source, copy)
    log.warning("The finished run's weights and scores are kept in %s.", backup)


def _latest_environment(record: dict[str, Any]) -> dict[str, Any] | None:
    return next((start["environment"] for start in record["starts"][::-1] if "environment" in start), None)


def _log_list(heading: str, lines: list[str]) -> None:
    if lines:
        log.warning("%s:\n%s", heading, "\n".join(f"  {line}" for line in lines))


# Weights for inference. This changes nothing in the folder, where a job may still be training.


@dataclass(frozen=True)
class Weights:
    """The parts of a checkpoint that inference needs."""

    path: Path
    step: int
    tensors: dict[str, Any]
    is_average: bool
    # The settings that they were trained with.
    settings: dict[str, Any] | None
    task_state: Any
    task_weights: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.path}, from step {self.step:,}" + " (the averaged weights)" * self.is_average


def load_weights(folder: RunFolder, choice: str | Path | None) -> Weights:
    """Load "best", "last" or a file. By default, those that the test score came from, or else the latest."""
    if choice in ("best", "last"):
        return _newest_weights(folder, best=choice == "best")
    if choice is not None:
        return _weights_in_file(folder, choice)
    summary = folder.summary()
    stopping = (folder.record() or {})["settings"]["training"]["early_stopping"]
    # Scores are written only as a run finishes, and removed if it goes on.
    has_ended = latest_version(folder.path / SCORES).exists() or _is_broken_json(folder.path / SUMMARY)
    if not summary and has_ended and stopping and stopping["restore_best"]:
        problem = "is missing or damaged, so which weights were scored is not known"
        hint = "Pass --checkpoint best, which a run with early stopping ends with, or --checkpoint last."
        raise InputError(f"{folder.path / SUMMARY}: {problem}. {hint}")
    if summary.get("status") != "finished":
        log.warning("%s has not finished, so these are its latest weights.", folder.path)
        return _newest_weights(folder)
    best = summary["final_checkpoint"] == "best"
    weights = _newest_weights(folder, best)
    if weights.step != (final := summary["monitor"]["step"] if best else summary["steps"]):
        problem = f"the run's final weights, from step {final:,}, are no longer whole in its folder"
        hint = f"To use {weights}, pass --checkpoint {weights.path.name}."
        raise InputError(f"{folder.path}: {problem}. {hint}")
    return weights


def load_final_weights(model: nn.Module, settings: ModelConfig, summary: Mapping[str, Any]) -> None:
    """Give the caller's model a finished run's weights: other processes may have trained, or an average."""
    weights = model.state_dict()
    if any(map(is_lazy, weights.values())) or weights_sha256(weights) != summary["weights_sha256"]:
        final = load_weights(RunFolder(host_path(summary["run_dir"])), None).tensors
        # Frozen weights that the checkpoint leaves out may have come from the file of model.weights.
        load_model(with_initial_weights(model, settings, fresh=bool(left_out(final))), final)


def weights_with_final_task(folder: RunFolder, weights: Weights) -> Weights:
    """The checkpoint with the task as it was tested: early stopping restores the model, but not the task."""
    if folder.summary().get("final_checkpoint") == "best":
        with suppress(InputError):
            return _newest_weights(folder)
    return weights


def _is_broken_json(file: Path) -> bool:
    try:
        json.loads(read_latest(file))
    except (OSError, ValueError) as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _weights_in_file(folder: RunFolder, choice: str | Path) -> Weights:
    checkpoints = Checkpoints(folder.path)
    given = choice if isinstance(choice, Path) else local_path(choice)
    path = next(filter(os.path.isfile, (given, checkpoints.folder / given, folder.path / given)), None)
    if path is None:
        names = ", ".join(["best", "last", *(file.name for file in checkpoints.files())])
        raise InputError(f"argument --checkpoint {choice}: there is no such file. Choose from: {names}.")
    try:
        return _read_weights(path)
    except DamagedError as error:
        raise InputError(f"{path}: is not a whole checkpoint, as {error}. Name another.") from None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)}") from None


def _newest_weights(folder: RunFolder, best: bool = False) -> Weights:
    def step_in_trailer(path: Path) -> float:
        checksum = retry_if_locked(lambda: file_checksum(path))
        # A last.pt that was edited or cut short has no checksum.
        return checksum.step if checksum else math.inf if path.name == LAST else -1

    checkpoints, damaged = Checkpoints(folder.path), dict[Path, DamagedError]()
    for _ in range(_READ_ATTEMPTS):
        try:
            paths = [path for path in checkpoints.files() if not best or path.name.startswith("best")]
            weights, damaged = find_checkpoint(paths, step_in_trailer, _read_weights)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InputError(f"{checkpoints.folder}: a checkpoint {why_unreadable(error)}") from None
        if weights:
            for line in _describe_damage(damaged):
                log.warning("%s Using %s.", line, weights.path.name)
            return weights
    if best and checkpoints.files():
        problem = "holds no whole best.pt. Restore it, or pass --checkpoint last."
    elif damaged or folder.is_finished:
        problem = "holds no whole checkpoint. Restore one, or train again."
    else:
        problem = "holds no checkpoint yet. The first is written when an epoch ends, or the run is stopped."
    raise InputError("\n".join([*_describe_damage(damaged), f"{checkpoints.folder}: {problem}"]))


def _read_weights(path: Path) -> Weights:
    retry_if_locked(lambda: verify(path))
    # Through one handle, and not mapped: the run may give this name to a newer file at any moment.
    with retry_if_locked(lambda: path.open("rb")) as file:
        state = read_checkpoint(file, whole_run=False)
    is_average = bool(state.get("averaging", {}).get("updates"))
    task = state.get("task"), state.get("task_weights", {})
    return Weights(path, state["step"], state["model"], is_average, state.get("settings"), *task)
