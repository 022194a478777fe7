"""The run folder: what it holds, choosing one, and locking it."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from framework.config.edit import LENGTH, Change, diff_settings, settings_of, stored_form
from framework.config.fields import format_value, lookup, name_error
from framework.config.imports import import_callable
from framework.config.schema import Config
from framework.config.yaml_io import to_yaml
from framework.data.dataset import class_names
from framework.data.fingerprint import fingerprint_differences
from framework.data.source import DataSplits, data_fingerprint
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
from framework.report.console import SCORES
from framework.report.html import write_report
from framework.report.json_logs import METRICS, SUMMARY, read_summary, write_json, write_summary
from framework.report.run_files import EXHIBITS, REPORT, discard_report, is_someone_elses

log = logging.getLogger("crosstrain")

FORMAT = 1
CONFIG, RECORD, SOURCE, LOCK = "config.yaml", "run.json", "source", ".lock"

RUNS = local_path("runs")
# The processes of a job that has just been killed take a moment to go.
SECONDS_FOR_LOCK = 3.0

# Platform settings that decide when ranks call on each other.
_IN_STEP = (
    "training.accumulation_steps",
    "run.strategy",
    "run.find_unused_parameters",
    "run.log_every_steps",
    "run.checkpoint_every_steps",
)
_runs_begun = count()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def record(self) -> dict[str, Any] | None:
        """The run's settings, its data, and each of its starts. None if no run has claimed the folder."""
        file = self.path / RECORD
        try:
            record = json.loads(read_latest(file))
            if (version := record["format"]) <= FORMAT:
                return {**record, "settings": dict(record["settings"]), "starts": list(record["starts"])}
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError as error:
            raise ResumeError(f"{file}: {why_unreadable(error)}") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            cure = "Restore it, or start a new run from the checkpoint with model.weights."
            reason = getattr(error, "strerror", None) or error_line(error)
            raise ResumeError(f"{file}: can't be read ({reason}). {cure}") from None
        raise ResumeError(f"{file}: {newer_format_message(version, FORMAT)}")

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.path / RECORD, {**record, "format": FORMAT})

    @property
    def starts(self) -> int:
        record = self.record()
        return len(record["starts"]) if record else 0

    def summary(self) -> dict[str, Any]:
        """Empty unless the latest start has written one."""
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
    def is_finished(self) -> bool:
        return self.summary().get("status") == "finished"

    @property
    def has_results(self) -> bool:
        metrics, saved = latest_version(self.path / METRICS), self.path / FOLDER
        has_lines = metrics.exists() and metrics.stat().st_size > 0
        return has_lines or any(saved.glob("[!.]*")) or self.is_finished

    def stranger(self) -> str | None:
        """A file that a run would overwrite, though none of ours has written it."""
        files = [self.path / name for name in (CONFIG, METRICS, SUMMARY, SCORES, EXHIBITS, FOLDER)]
        found = next((file.name for file in (*files, *self._sources()) if file.exists()), None)
        return found if self.record() is None else None

    def _sources(self) -> list[Path]:
        return [self.path / SOURCE, *self.path.glob(f"{SOURCE}-[0-9]*")]

    @property
    def last_used(self) -> float:
        files = (latest_version(self.path / name) for name in (RECORD, METRICS))
        return max(file.stat().st_mtime for file in files if file.exists())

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

    def note_failure(self, error: BaseException) -> None:
        unknown: dict[str, Any] = {
            "steps": None,
            "weights_sha256": None,
            "metrics": {},
            "starts": self.starts,
        }
        summary = self.summary() or unknown
        is_stop = isinstance(error, KeyboardInterrupt)
        if is_stop and summary.get("status") == "finished":
            return
        end = {
            "status": "interrupted" if is_stop else "failed",
            "error": None if is_stop else error_line(error),
        }
        write_summary(self.path, summary | end)
        # The main rank may have been killed, or have failed after it wrote its report.
        if summary | end != summary and not is_someone_elses(self.path / REPORT):
            with suppress(Exception):
                write_report([self.path], self.path / REPORT)

    def clear(self) -> None:
        """Of a run that has no results."""
        gone = [remove_folder(folder) for folder in (*self._sources(), self.path / FOLDER)]
        gone += [remove_all_versions(self.path / name) for name in (METRICS, SUMMARY, CONFIG, SPLIT_RECORD)]
        gone.append(discard_report(self.path))
        # Without the record, what is left would pass for someone else's.
        if all(gone):
            remove_all_versions(self.path / RECORD)


def error_line(error: BaseException) -> str:
    return sanitize(f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class TrainJob:
    config: Config
    resume: bool | Literal["auto"] = False
    allow_changes: bool = False
    # For "auto": how many unfinished runs with these settings have turned out not to fit.
    misfits: int = 0
    # "debug" or "overfit", after its flag. Neither shares a folder with a run of another kind.
    trial: str | None = None


class RunLock(NamedTuple):
    folder: RunFolder
    # The summary of a finished run that is to stay as it is.
    finished: dict[str, Any] | None = None


@contextmanager
def claimed(job: TrainJob) -> Iterator[RunLock]:
    """A failure is recorded in the folder. A run that never got going gives it up, freeing its name."""
    _require_legal_names(job.config)
    named = job.config.run.dir
    path = local_path(named) if named else _unfinished_run(job) if job.resume else None
    if path:
        _require_same_kind(RunFolder(path), job)
    if path and (summary := _finished_summary(RunFolder(path), job)):
        yield RunLock(RunFolder(path), summary)
        return
    if named and job.resume is True and not (path and RunFolder(path).starts):
        log.warning("%s holds no run to resume, so a new one starts there.", path)
    existed = path is not None and os.path.isdir(path)  # noqa: PTH112 - never raises
    folder = RunFolder(path or _new_folder(job))
    _require_writable(folder.path)
    if stranger := folder.stranger():
        problem = f"is {path}, which holds {stranger}, but no {RECORD} to resume from"
        raise SettingError("run.dir", f"{problem}. Name another folder, or leave it null for a new one.")
    with ExitStack() as held:
        # Once the lock is let go: Windows can't remove an open file.
        afterwards = held.enter_context(ExitStack())
        if not held.enter_context(try_lock(folder.path / LOCK, SECONDS_FOR_LOCK)):
            raise ResumeError(
                f"{folder.path}: another job is training there. Stop it, or set another run.dir."
            )
        afterwards.callback(_remove_if_given_up, folder, existed)
        # The job that we waited for may have finished it.
        summary = _finished_summary(folder, job)
        if not folder.has_results:
            folder.clear()
            folder.write_record({"settings": settings_of(job.config), "starts": []})
        _require_same_experiment(folder, job)
        starts = folder.starts
        try:
            yield RunLock(folder, summary)
        except BaseException as error:
            # The first error is the one to report, so a full disk must not raise another here.
            with suppress(Exception):
                is_given_up = isinstance(error, InputError | KeyboardInterrupt) and not replay_hint(error)
                if not folder.has_results and (not folder.starts or is_given_up):
                    folder.clear()
                elif folder.starts > starts and not (folder.is_finished and isinstance(error, LostRankError)):
                    folder.note_failure(error)
            raise
        if not folder.has_results:
            folder.clear()


def _require_legal_names(config: Config) -> None:
    """Reading a config checks run.dir too, but a script may have set it since."""
    folders = {"run.dir": config.run.dir}
    # A download makes the data's folder.
    if config.data.source in CIFAR:
        own_root = config.training.platform_settings.here.data_root
        key = f"training.platform_settings.{os_name()}.data_root" if own_root else "data.root"
        folders[key] = own_root or config.data.root
    for key, folder in folders.items():
        if folder and (fault := name_error(folder)):
            raise SettingError(key, fault)


def trial_of(folder: RunFolder) -> str | None:
    return (folder.record() or {}).get("trial")


def _require_same_kind(folder: RunFolder, job: TrainJob) -> None:
    """Whatever --allow-changes says. Only a trial that has no results may be written over."""
    theirs = trial_of(folder)
    if theirs != job.trial and folder.starts and (folder.has_results or not theirs):
        held, ours = (f"a run of --{trial}" if trial else "a real run" for trial in (theirs, job.trial))
        cure = f", or go on with it by --{theirs} --resume" if theirs else ""
        raise ResumeError(f"{folder.path}: holds {held}, and this is {ours}. Set another run.dir{cure}.")


def _remove_if_given_up(folder: RunFolder, existed: bool) -> None:
    if not (folder.path / RECORD).exists() and remove_file(folder.path / LOCK) and not existed:
        with suppress(OSError):
            folder.path.rmdir()


def changes_to(folder: RunFolder, config: Config) -> list[Change]:
    record = folder.record()
    return changes_since(record["settings"], config) if record else []


def changes_since(settings: dict[str, Any], config: Config) -> list[Change]:
    """If the callbacks differ, each is asked whether it changes the result."""
    now = settings_of(config)
    if any(change.key.startswith("callbacks") for change in diff_settings(settings, now)):
        for number, one in enumerate(now["callbacks"]):
            if ":" in one["name"]:
                maker = import_callable(f"callbacks.{number}.name", one["name"])
                one["changes_result"] &= bool(getattr(maker, "changes_result", True))
    return diff_settings(settings, now)


def _require_same_experiment(folder: RunFolder, job: TrainJob) -> None:
    found = changes_to(folder, job.config)
    if not (job.allow_changes or all(change.lengthens and folder.is_finished for change in found)):
        raise refusal(folder, "other experiment settings", [str(change) for change in found])


def refusal(folder: RunFolder, what: str, differences: list[str]) -> ResumeError:
    lines = [f"{folder.path}: holds a run with {what}.", *(f"  {line}" for line in differences)]
    cure = "Undo that, pass --allow-changes to go on with it, or set another run.dir for a new run."
    return ResumeError("\n".join([*lines, cure]))


def _finished_summary(folder: RunFolder, job: TrainJob) -> dict[str, Any] | None:
    """Unless the job gives the run more to do."""
    if not folder.is_finished:
        return None
    _require_same_experiment(folder, job)
    summary, found = folder.summary(), changes_to(folder, job.config)
    training, record = job.config.training, folder.record() or {}
    # max_steps may have ended it in the middle of an epoch.
    whole_epochs = summary["epochs"] - (summary["steps"] == record["settings"]["training"]["max_steps"])
    ends = (summary["steps"], training.max_steps), (whole_epochs, training.epochs)
    has_room = all(limit is None or done < limit for done, limit in ends)
    if summary["stopped_early"]:
        found = [change for change in found if change.key not in LENGTH]
    return None if found and has_room else summary


def unfinished_runs(trial: str | None = None) -> Iterator[RunFolder]:
    """Those under runs/ that no job is training, the latest first."""
    folders = [RunFolder(file.parent) for depth in ("*", "*/*") for file in RUNS.glob(f"{depth}/{RECORD}")]
    for folder in sorted(folders, key=lambda folder: folder.last_used, reverse=True):
        try:
            if folder.is_finished or not folder.starts or why_unwritable(folder.path):
                continue
            if trial_of(folder) != trial:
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
        cure = "Leave out --resume to start one. A real run goes on with checks under --resume run.debug=true"
        return InputError(f"There is no unfinished run of --{trial} in {RUNS}/. {cure}")
    cure = "Name its folder with run.dir, or leave out --resume to start a run."
    return InputError(f"There is no unfinished run in {RUNS}/ that is free to resume. {cure}")


def _unfinished_run(job: TrainJob) -> Path | None:
    latest, misfits = None, job.misfits
    for folder in unfinished_runs(job.trial):
        if changes_to(folder, job.config):
            latest = latest or folder
        elif (misfits := misfits - 1) < 0:
            return folder.path
    if job.resume != "auto":
        if latest is None:
            raise nothing_to_resume(job.trial)
        return latest.path
    if latest and not job.misfits:
        first, *others = changes_to(latest, job.config)
        why = f"{latest.path} has other settings ({first}{f'; {len(others)} more' if others else ''})"
        log.warning("Starting a new run: the unfinished %s.", why)
    else:
        log.warning("Starting a new run: there is no unfinished one that can be continued.")
    return None


def _new_folder(job: TrainJob) -> Path:
    _require_writable(RUNS)
    parts = job.trial, job.config.data.source, job.config.model.name
    return dated_folder(*(name.rpartition(":")[2] for name in parts if name))


def dated_folder(*names: str) -> Path:
    """A new one under runs/."""
    stem = re.sub(r"[^\w-]+", "_", "-".join([time.strftime("%Y%m%d-%H%M%S"), *names]))[:80]
    for attempt in count(1):
        path = RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
        # Of two jobs that race for a name, only one can make it.
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _require_writable(folder: Path) -> None:
    if reason := why_unwritable(folder):
        other = "set RUNS_DIR in .env" if in_container() else "set run.dir"
        raise InputError(f"{folder}: can't be written ({reason}). Let this user write there, or {other}.")


@contextmanager
def claimed_together(job: TrainJob, ranks: Ranks, memo: Path | None) -> Iterator[RunLock]:
    """The main rank holds the folder. `memo` is a folder that lasts through this machine's restarts."""
    _require_same_settings(job.config, ranks)
    note = _note_in(memo or _torchruns_logs(), job.config)
    as_before = _as_before(job, ranks, note)
    with ExitStack() as held:
        try:
            claim = ranks.from_main(lambda: held.enter_context(claimed(as_before)))
        except ResumeError as refusal:
            if as_before.config is job.config:
                raise
            # Auto-resume would start a new run instead, as when a frozen machine still holds the lock.
            raise InputError(str(refusal)) from None
        if note and not ranks.local_rank and _noted(note) != str(claim.folder.path):
            with write_atomically(note) as file:
                file.write(os.fsencode(str(claim.folder.path)))
        _check_sharing(claim.folder, ranks)
        yield claim


def _require_same_settings(config: Config, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    mine = settings_of(config)
    main = ranks.gather(mine)[0]
    found = diff_settings(main, mine)
    for key in _IN_STEP:
        values = [lookup(settings, tuple(key.split("."))) for settings in (main, mine)]
        found += [Change(key, *values)] if values[0] != values[1] else []
    for rank, theirs in enumerate(ranks.gather(found)):
        if theirs:
            lines = [
                f"  {key}: {format_value(one)} on rank 0, {format_value(other)} on rank {rank}"
                for key, one, other in theirs
            ]
            cure = "Start the same command, with the same config, on every machine."
            raise InputError("\n".join(["The ranks were given different settings.", *lines, cure]))


def noted_folder(memo: Path) -> RunFolder | None:
    """The folder in which this machine's ranks last trained."""
    note = max(memo.glob("run-*"), key=os.path.getmtime, default=None)
    folder = _noted(note)
    return RunFolder(host_path(folder)) if folder else None


def _noted(note: Path | None) -> str | None:
    return os.fsdecode(retry_if_locked(note.read_bytes)) if note and note.exists() else None


def _torchruns_logs() -> Path | None:
    """It gives each rank LOGS/attempt_N/RANK/error.json, where LOGS is new for each command."""
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    return attempt.parent if attempt.name.startswith("attempt_") and attempt.is_dir() else None


def _note_in(memo: Path | None, config: Config) -> Path | None:
    """A script may train many runs, and starts again from its first."""
    if memo is None:
        return None
    digest = hashlib.sha256(json.dumps(settings_of(config)).encode()).hexdigest()[:16]
    return memo / f"run-{next(_runs_begun)}-{digest}"


def _as_before(job: TrainJob, ranks: Ranks, note: Path | None) -> TrainJob:
    """A restart runs the same command, which must not mean a new run, nor some other unfinished one."""
    folder = _noted(note)
    is_blind = note is None and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    # The main rank's machine may be the one that has just come back, and knows nothing.
    folders, blind = zip(*ranks.gather((folder, is_blind)), strict=True)
    if folder := next(filter(None, folders), None):
        config = job.config.model_copy(deep=True)
        config.run.dir = folder
        return replace(job, config=config)
    return replace(job, resume=job.resume or "auto") if any(blind) else job


def _check_sharing(folder: RunFolder, ranks: Ranks) -> None:
    record = None
    with suppress(OSError):
        record = hashlib.sha256(read_latest(folder.path / RECORD)).digest()
    records = ranks.gather(record)
    if strangers := [rank for rank, theirs in enumerate(records) if theirs != records[0]]:
        log.warning(
            "Rank %s does not see %s as rank 0 does. Put it on storage that all machines share: any of them "
            "may get rank 0 at the next start, and one that finds no checkpoint trains from the beginning.",
            strangers[0],
            folder.path,
        )


def same_data(source: DataSplits, ranks: Ranks) -> dict[str, Any]:
    """The data's fingerprint. Ranks that hold different data are refused."""
    own = data_fingerprint(source)
    theirs = ranks.gather((own, list(map(str, class_names(source.splits["train"])))))
    for rank, (data, classes) in enumerate(theirs):
        found = fingerprint_differences(theirs[0][0], data) + ["the classes"] * (classes != theirs[0][1])
        if found:
            lines = [f"gives rank {rank} other data than rank 0:", *found]
            whole = "Give every rank the same whole dataset: each batch is cut later."
            order = "Sort any set or listing of files that numbers the classes or orders the samples."
            raise SettingError("data.source", "\n  ".join(lines) + f"\n{whole} {order}")
    return own
