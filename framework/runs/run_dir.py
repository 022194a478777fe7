"""The run folder: reading it, choosing and locking one for a job, and checking that all ranks agree."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from framework.config.edit import RUN_LENGTH_KEYS, Change, diff_settings, settings_of, stored_form
from framework.config.fields import format_value, lookup, name_error
from framework.config.imports import import_callable
from framework.config.schema import Config
from framework.config.yaml_io import to_yaml
from framework.data.dataset import class_names
from framework.data.fingerprint import data_fingerprint, fingerprint_differences
from framework.data.source import DataSplits
from framework.data.sources.cifar import CIFAR
from framework.data.splits import SPLIT_RECORD
from framework.engine.checkpoint import FOLDER
from framework.engine.distributed import LostRankError, Ranks
from framework.host.errors import (
    InputError,
    ResumeError,
    SettingError,
    newer_format_message,
    replay_hint,
    sanitize,
)
from framework.host.files import (
    host_path,
    latest_version,
    local_path,
    read_latest,
    remove_all_versions,
    remove_file,
    remove_folder,
    retry_if_locked,
    try_lock,
    why_unreadable,
    why_unwritable,
    write_atomically,
    write_latest,
)
from framework.host.system import in_container, os_name
from framework.report.html import write_report
from framework.report.run_files import (
    EXHIBITS,
    LOCK,
    METRICS,
    RECORD,
    REPORT,
    SCORES,
    SUMMARY,
    discard_report,
    is_users_report,
    read_summary,
    write_json,
    write_summary,
)
from framework.runs.objects import Objects

log = logging.getLogger("crosstrain")

RUNS = local_path("runs")
CONFIG, SOURCE = "config.yaml", "source"
# The processes of a job that has just been killed take a moment to release the lock.
SECONDS_FOR_LOCK = 3.0
_RECORD_FORMAT = 1

# These platform settings decide when collectives are called, so they too must be equal on all ranks.
_COLLECTIVE_SETTINGS = (
    "training.accumulation_steps",
    "run.strategy",
    "run.find_unused_parameters",
    "run.log_every_steps",
    "run.checkpoint_every_steps",
)
_run_counter = count()


@dataclass(frozen=True)
class TrainJob:
    """A call of `train()`: the config, and how to resume."""

    config: Config
    resume: bool | Literal["auto"] = False
    allow_changes: bool = False
    # For "auto": how many unfinished runs with these settings to skip, as they failed to resume.
    runs_to_skip: int = 0
    # "debug" or "overfit", for those flags. Neither shares a folder with a run of another kind.
    trial: str | None = None
    objects: Objects = field(default_factory=Objects)


@dataclass(frozen=True)
class RunFolder:
    """A run's files. Nothing is cached, as another process may be writing them."""

    path: Path

    def record(self) -> dict[str, Any] | None:
        """Read run.json: the run's settings, its data and each of its starts. None if there is none."""
        file = self.path / RECORD
        try:
            record = json.loads(read_latest(file))
            if (version := record["format"]) <= _RECORD_FORMAT:
                return {**record, "settings": dict(record["settings"]), "starts": list(record["starts"])}
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError as error:
            raise ResumeError(f"{file}: {why_unreadable(error)}") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            hint = "Restore it, or start a new run from the checkpoint with model.weights."
            reason = getattr(error, "strerror", None) or error_line(error)
            raise ResumeError(f"{file}: can't be read ({reason}). {hint}") from None
        raise ResumeError(f"{file}: {newer_format_message(version, _RECORD_FORMAT)}")

    def summary(self) -> dict[str, Any]:
        """Read summary.json. Empty unless the latest start has written it."""
        starts = self.starts
        try:
            summary = read_summary(self.path)
        except PermissionError as error:
            # It may say that the run has finished, which must not be missed.
            raise ResumeError(f"{self.path / SUMMARY}: {why_unreadable(error)}") from None
        except (OSError, ValueError, TypeError):
            return {}
        return {**summary, "run_dir": self.path.as_posix()} if summary.get("starts") == starts else {}

    @property
    def starts(self) -> int:
        """How many times the run has been started or resumed."""
        record = self.record()
        return len(record["starts"]) if record else 0

    @property
    def trial(self) -> str | None:
        """The `TrainJob.trial` that made the run."""
        return (self.record() or {}).get("trial")

    @property
    def is_finished(self) -> bool:
        return self.summary().get("status") == "finished"

    @property
    def has_results(self) -> bool:
        """Whether there is anything to lose: metrics, a checkpoint or a finished run."""
        metrics = latest_version(self.path / METRICS)
        has_metrics = metrics.exists() and metrics.stat().st_size > 0
        return has_metrics or any((self.path / FOLDER).glob("[!.]*")) or self.is_finished

    @property
    def last_used(self) -> float:
        files = (latest_version(self.path / name) for name in (RECORD, METRICS))
        return max(file.stat().st_mtime for file in files if file.exists())

    def foreign_file(self) -> str | None:
        """The name of a file that a run would overwrite, though no run has written it."""
        files = [self.path / name for name in (CONFIG, METRICS, SUMMARY, SCORES, EXHIBITS, FOLDER)]
        found = next((file.name for file in (*files, *self._source_copies()) if file.exists()), None)
        return found if self.record() is None else None

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.path / RECORD, {**record, "format": _RECORD_FORMAT})

    def write_config(self, config: Config) -> None:
        settings = stored_form(config)
        # Training from this file starts a new run.
        settings["run"]["dir"] = None
        try:
            text = to_yaml(settings)
        except yaml.representer.RepresenterError as error:
            problem = f"An `args` section holds {error.args[1]!r}, which {CONFIG} can't record."
            raise InputError(f"{problem} Pass numbers, text, lists and dicts.") from None
        write_latest(self.path / CONFIG, text.encode())

    def write_failure(self, error: BaseException) -> None:
        """Mark the run as failed or interrupted, in its summary and its report."""
        blank: dict[str, Any] = {"steps": None, "weights_sha256": None, "metrics": {}, "starts": self.starts}
        before = self.summary() or blank
        if not isinstance(error, KeyboardInterrupt):
            summary = before | {"status": "failed", "error": error_line(error)}
        elif before.get("status") != "finished":
            summary = before | {"status": "interrupted", "error": None}
        else:
            return
        write_summary(self.path, summary)
        # The main rank may have been killed, or have failed after it wrote its report.
        if summary != before and not is_users_report(self.path / REPORT):
            with suppress(Exception):
                write_report([self.path], self.path / REPORT)

    def clear(self) -> None:
        """Remove the files of a run that has no results."""
        files = METRICS, SUMMARY, CONFIG, SPLIT_RECORD
        removed = [remove_folder(folder) for folder in (*self._source_copies(), self.path / FOLDER)]
        removed += [remove_all_versions(self.path / name) for name in files]
        removed.append(discard_report(self.path))
        # Without run.json, a file that is left would look like someone else's.
        if all(removed):
            remove_all_versions(self.path / RECORD)

    def _source_copies(self) -> list[Path]:
        return [self.path / SOURCE, *self.path.glob(f"{SOURCE}-[0-9]*")]


def error_line(error: BaseException) -> str:
    """An error's type and message, without secrets."""
    return sanitize(f"{type(error).__name__}: {error}")


class RunLock(NamedTuple):
    """The folder that a job has been given."""

    folder: RunFolder
    # The summary, if the run has finished and the job has nothing to add to it.
    finished: dict[str, Any] | None = None


@contextmanager
def lock_run_folder(job: TrainJob) -> Iterator[RunLock]:
    """Choose the job's folder, and hold its lock.

    A failure is recorded in the folder. A run that never got going is removed, which frees its name.
    """
    _check_folder_names(job.config)
    named = job.config.run.dir
    path = local_path(named) if named else _run_to_resume(job) if job.resume else None
    if path:
        folder = RunFolder(path)
        _check_same_kind(folder, job)
        if summary := _summary_if_done(folder, job):
            yield RunLock(folder, summary)
            return
        if named and job.resume is True and not folder.starts:
            log.warning("%s holds no run to resume, so a new one starts there.", path)
    existed = path is not None and os.path.isdir(path)  # noqa: PTH112 - never raises
    folder = RunFolder(path or _new_folder(job))
    with _locked(folder, existed):
        # The job that held the lock may have finished the run.
        summary = _summary_if_done(folder, job)
        if not folder.has_results:
            folder.clear()
            folder.write_record({"settings": settings_of(job.config), "starts": []})
        _check_same_experiment(folder, job)
        starts = folder.starts
        try:
            yield RunLock(folder, summary)
        except BaseException as error:
            # The first error is the one to report, so a full disk must not raise another here.
            with suppress(Exception):
                is_abandoned = isinstance(error, InputError | KeyboardInterrupt) and not replay_hint(error)
                if not folder.has_results and (not folder.starts or is_abandoned):
                    folder.clear()
                elif folder.starts > starts and not (folder.is_finished and isinstance(error, LostRankError)):
                    folder.write_failure(error)
            raise
        if not folder.has_results:
            folder.clear()


@contextmanager
def _locked(folder: RunFolder, existed: bool) -> Iterator[None]:
    _check_writable(folder.path)
    if name := folder.foreign_file():
        problem = f"is {folder.path}, which holds {name}, but no {RECORD} to resume from"
        raise SettingError("run.dir", f"{problem}. Name another folder, or leave it null for a new one.")
    is_locked = False
    try:
        with try_lock(folder.path / LOCK, SECONDS_FOR_LOCK) as is_locked:
            if not is_locked:
                hint = "Stop it, or set another run.dir."
                raise ResumeError(f"{folder.path}: another job is training there. {hint}")
            yield
    finally:
        # After the lock is released: Windows can't remove an open file.
        is_cleared = is_locked and not (folder.path / RECORD).exists()
        if is_cleared and remove_file(folder.path / LOCK) and not existed:
            with suppress(OSError):
                folder.path.rmdir()


def _check_folder_names(config: Config) -> None:
    """Loading a config checks run.dir too, but a script may have set it since."""
    folders = {"run.dir": config.run.dir}
    # A download creates the data's folder.
    if config.data.source in CIFAR:
        own_root = config.training.platform_settings.here.data_root
        key = f"training.platform_settings.{os_name()}.data_root" if own_root else "data.root"
        folders[key] = own_root or config.data.root
    for key, folder in folders.items():
        if folder and (problem := name_error(folder)):
            raise SettingError(key, problem)


def _check_writable(folder: Path) -> None:
    if reason := why_unwritable(folder):
        other = "set RUNS_DIR in .env" if in_container() else "set run.dir"
        raise InputError(f"{folder}: can't be written ({reason}). Let this user write there, or {other}.")


def _check_same_kind(folder: RunFolder, job: TrainJob) -> None:
    """Keep trials and real runs apart, even with --allow-changes. A trial with no results is overwritten."""
    found = folder.trial
    if found != job.trial and folder.starts and (folder.has_results or not found):
        theirs, ours = (f"a run of --{trial}" if trial else "a real run" for trial in (found, job.trial))
        hint = f", or go on with it by --{found} --resume" if found else ""
        raise ResumeError(f"{folder.path}: holds {theirs}, and this is {ours}. Set another run.dir{hint}.")


def _check_same_experiment(folder: RunFolder, job: TrainJob) -> None:
    changes = changes_to(folder, job.config)
    if not (job.allow_changes or all(change.lengthens and folder.is_finished for change in changes)):
        raise mismatch_error(folder, "other experiment settings", [str(change) for change in changes])


def _summary_if_done(folder: RunFolder, job: TrainJob) -> dict[str, Any] | None:
    """The summary of a finished run, unless the job gives it more to train."""
    if not folder.is_finished:
        return None
    _check_same_experiment(folder, job)
    summary, changes = folder.summary(), changes_to(folder, job.config)
    training, record = job.config.training, folder.record() or {}
    # max_steps may have ended it in the middle of an epoch.
    whole_epochs = summary["epochs"] - (summary["steps"] == record["settings"]["training"]["max_steps"])
    limits = (summary["steps"], training.max_steps), (whole_epochs, training.epochs)
    has_room = all(limit is None or done < limit for done, limit in limits)
    if summary["stopped_early"]:
        changes = [change for change in changes if change.key not in RUN_LENGTH_KEYS]
    return None if changes and has_room else summary


def changes_to(folder: RunFolder, config: Config) -> list[Change]:
    """The experiment settings in which `config` differs from the run in `folder`."""
    record = folder.record()
    return changes_since(record["settings"], config) if record else []


def changes_since(settings: dict[str, Any], config: Config) -> list[Change]:
    """The experiment settings in which `config` differs from stored `settings`."""
    now = settings_of(config)
    # A callback's own code may say that it does not change the result.
    if any(change.key.startswith("callbacks") for change in diff_settings(settings, now)):
        for index, callback in enumerate(now["callbacks"]):
            if ":" in callback["name"]:
                factory = import_callable(f"callbacks.{index}.name", callback["name"])
                callback["changes_result"] &= bool(getattr(factory, "changes_result", True))
    return diff_settings(settings, now)


def mismatch_error(folder: RunFolder, what: str, differences: list[str]) -> ResumeError:
    """The error for a job that differs in `what` from the run that it would resume."""
    lines = [f"{folder.path}: holds a run with {what}.", *(f"  {line}" for line in differences)]
    hint = "Undo that, pass --allow-changes to go on with it, or set another run.dir for a new run."
    return ResumeError("\n".join(lines), hint)


# Choosing a folder when run.dir is not set


def _run_to_resume(job: TrainJob) -> Path | None:
    """The latest unfinished run with the job's settings. Failing that, --resume takes the latest of any."""
    latest, to_skip = None, job.runs_to_skip
    for folder in unfinished_runs(job.trial):
        if changes_to(folder, job.config):
            latest = latest or folder
        elif to_skip:
            to_skip -= 1
        else:
            return folder.path
    if job.resume != "auto":
        if latest is None:
            raise nothing_to_resume(job.trial)
        return latest.path
    if latest and not job.runs_to_skip:
        first, *others = changes_to(latest, job.config)
        change = f"{first}; {len(others)} more" if others else first
        log.warning("Starting a new run: the unfinished %s has other settings (%s).", latest.path, change)
    else:
        log.warning("Starting a new run: there is no unfinished one that can be continued.")
    return None


def unfinished_runs(trial: str | None = None) -> Iterator[RunFolder]:
    """The unfinished runs under runs/ that no job is training, the latest first."""
    folders = [RunFolder(file.parent) for depth in ("*", "*/*") for file in RUNS.glob(f"{depth}/{RECORD}")]
    for folder in sorted(folders, key=lambda folder: folder.last_used, reverse=True):
        try:
            is_unfinished = not folder.is_finished and folder.starts
            if not is_unfinished or why_unwritable(folder.path) or folder.trial != trial:
                continue
        except ResumeError as error:
            log.warning("%s", error)
            continue
        with try_lock(folder.path / LOCK, SECONDS_FOR_LOCK / 3) as is_free:
            pass
        if is_free:
            yield folder


def nothing_to_resume(trial: str | None = None) -> InputError:
    if trial:
        hint = "Leave out --resume to start one. A real run goes on with checks under --resume run.debug=true"
        return InputError(f"There is no unfinished run of --{trial} in {RUNS}/. {hint}")
    hint = "Name its folder with run.dir, or leave out --resume to start a run."
    return InputError(f"There is no unfinished run in {RUNS}/ that is free to resume. {hint}")


def _new_folder(job: TrainJob) -> Path:
    _check_writable(RUNS)
    names = job.trial, job.config.data.source, job.config.model.name
    return new_dated_folder(*(name.rpartition(":")[2] for name in names if name))


def new_dated_folder(*names: str) -> Path:
    """Create a folder under runs/, named after the time and `names`."""
    stem = re.sub(r"[^\w-]+", "_", "-".join([time.strftime("%Y%m%d-%H%M%S"), *names]))[:80]
    for attempt in count(1):
        path = RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
        # Of two jobs that race for a name, only one can create it.
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


# Several ranks


@contextmanager
def lock_run_folder_on_all_ranks(job: TrainJob, ranks: Ranks, restart_dir: Path | None) -> Iterator[RunLock]:
    """`lock_run_folder` for all ranks: the main one holds the lock.

    A restart runs the same command, which must not mean a new run, nor some other unfinished one. So each
    machine writes the run's path to a marker file in `restart_dir`, a folder that outlasts its restarts.
    """
    _check_same_settings(job.config, ranks)
    marker = _marker_path(restart_dir or _torchrun_log_dir(), job.config)
    restarted = _job_after_restart(job, ranks, marker)
    with ExitStack() as stack:
        try:
            lock = ranks.from_main(lambda: stack.enter_context(lock_run_folder(restarted)))
        except ResumeError as error:
            if restarted.config is job.config:
                raise
            # On a ResumeError auto-resume would start a new run, as when a frozen machine holds the lock.
            raise InputError(str(error)) from None
        if marker and not ranks.local_rank and _read_marker(marker) != str(lock.folder.path):
            with write_atomically(marker) as file:
                file.write(os.fsencode(str(lock.folder.path)))
        _warn_if_not_shared(lock.folder, ranks)
        yield lock


def last_run_folder(restart_dir: Path) -> RunFolder | None:
    """The folder in which this machine's ranks last trained."""
    path = _read_marker(max(restart_dir.glob("run-*"), key=os.path.getmtime, default=None))
    return RunFolder(host_path(path)) if path else None


def _marker_path(restart_dir: Path | None, config: Config) -> Path | None:
    """Each run has its own: a script may train many, and a restart begins again with the first."""
    if restart_dir is None:
        return None
    digest = hashlib.sha256(json.dumps(settings_of(config)).encode()).hexdigest()[:16]
    return restart_dir / f"run-{next(_run_counter)}-{digest}"


def _read_marker(marker: Path | None) -> str | None:
    return os.fsdecode(retry_if_locked(marker.read_bytes)) if marker and marker.exists() else None


def _torchrun_log_dir() -> Path | None:
    """torchrun gives each rank LOGS/attempt_N/RANK/error.json, where LOGS is new for each command."""
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    return attempt.parent if attempt.name.startswith("attempt_") and attempt.is_dir() else None


def _job_after_restart(job: TrainJob, ranks: Ranks, marker: Path | None) -> TrainJob:
    """Point the job at the folder that any rank's marker names. A restart with no markers auto-resumes."""
    is_unmarked = marker is None and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    # The main rank's machine may be the one that has just come back, and knows nothing.
    paths, unmarked = zip(*ranks.gather((_read_marker(marker), is_unmarked)), strict=True)
    if path := next(filter(None, paths), None):
        config = job.config.model_copy(deep=True)
        config.run.dir = path
        return replace(job, config=config)
    return replace(job, resume=job.resume or "auto") if any(unmarked) else job


def _check_same_settings(config: Config, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    mine = settings_of(config)
    main = ranks.gather(mine)[0]
    changes = diff_settings(main, mine)
    for key in _COLLECTIVE_SETTINGS:
        on_main, here = (lookup(settings, tuple(key.split("."))) for settings in (main, mine))
        if on_main != here:
            changes.append(Change(key, on_main, here))
    for rank, theirs in enumerate(ranks.gather(changes)):
        if theirs:
            lines = [
                f"  {key}: {format_value(expected)} on rank 0, {format_value(found)} on rank {rank}"
                for key, expected, found in theirs
            ]
            hint = "Start the same command, with the same config, on every machine."
            raise InputError("\n".join(["The ranks were given different settings.", *lines, hint]))


def _warn_if_not_shared(folder: RunFolder, ranks: Ranks) -> None:
    digest = None
    with suppress(OSError):
        digest = hashlib.sha256(read_latest(folder.path / RECORD)).digest()
    digests = ranks.gather(digest)
    if differing := [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]:
        log.warning(
            "Rank %s does not see %s as rank 0 does. Put it on storage that all machines share: any of them "
            "may get rank 0 at the next start, and one that finds no checkpoint trains from the beginning.",
            differing[0],
            folder.path,
        )


def check_same_data(source: DataSplits, ranks: Ranks) -> dict[str, Any]:
    """Check that all ranks hold the same data, and return its fingerprint."""
    fingerprint = data_fingerprint(source)
    gathered = ranks.gather((fingerprint, list(map(str, class_names(source.splits["train"])))))
    main_data, main_classes = gathered[0]
    for rank, (data, classes) in enumerate(gathered):
        if found := fingerprint_differences(main_data, data) + ["the classes"] * (classes != main_classes):
            lines = [f"gives rank {rank} other data than rank 0:", *found]
            whole = "Give every rank the same whole dataset: each batch is cut later."
            order = "Sort any set or listing of files that numbers the classes or orders the samples."
            raise SettingError("data.source", "\n  ".join(lines) + f"\n{whole} {order}")
    return fingerprint
