"""Chooses a job's run folder, and holds it against other jobs."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

from framework.config.changes import LENGTH, Change, changes, settings_of
from framework.config.references import resolve
from framework.config.schema import Config
from framework.config.values import name_fault
from framework.data.cifar_files import CIFAR
from framework.engine.ranks import LostRankError
from framework.host.errors import InputError, ResumeError, SettingError, replay_offer
from framework.host.files import local_path, remove_file, why_unwritable
from framework.host.locks import try_lock
from framework.host.system import in_container, os_name
from framework.workflows.run_folder import LOCK, RECORD, RunFolder

RUNS = local_path("runs")
# The processes of a job that has just been killed take a moment to go.
SECONDS_FOR_LOCK = 3.0
log = logging.getLogger("crosstrain")


@dataclass(frozen=True)
class Job:
    config: Config
    resume: bool | Literal["auto"] = False
    allow_changes: bool = False
    # For "auto": how many unfinished runs with these settings have turned out not to fit.
    misfits: int = 0
    # "debug" or "overfit", after its flag. Neither shares a folder with a run of another kind.
    trial: str | None = None


class Claim(NamedTuple):
    folder: RunFolder
    # The summary of a finished run that is to stay as it is.
    finished: dict[str, Any] | None = None


@contextmanager
def claimed(job: Job) -> Iterator[Claim]:
    """A failure is recorded in the folder. A run that never got going gives it up, freeing its name."""
    _require_legal_names(job.config)
    named = job.config.run.dir
    path = local_path(named) if named else _unfinished_run(job) if job.resume else None
    if path:
        _require_same_kind(RunFolder(path), job)
    if path and (summary := _finished_summary(RunFolder(path), job)):
        yield Claim(RunFolder(path), summary)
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
            yield Claim(folder, summary)
        except BaseException as error:
            # The first error is the one to report, so a full disk must not raise another here.
            with suppress(Exception):
                is_given_up = isinstance(error, InputError | KeyboardInterrupt) and not replay_offer(error)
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
        if folder and (fault := name_fault(folder)):
            raise SettingError(key, fault)


def trial_of(folder: RunFolder) -> str | None:
    return (folder.record() or {}).get("trial")


def _require_same_kind(folder: RunFolder, job: Job) -> None:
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
    if any(change.key.startswith("callbacks") for change in changes(settings, now)):
        for number, one in enumerate(now["callbacks"]):
            if ":" in one["name"]:
                maker = resolve(f"callbacks.{number}.name", one["name"])
                one["changes_result"] &= bool(getattr(maker, "changes_result", True))
    return changes(settings, now)


def _require_same_experiment(folder: RunFolder, job: Job) -> None:
    found = changes_to(folder, job.config)
    if not (job.allow_changes or all(change.lengthens and folder.is_finished for change in found)):
        raise refusal(folder, "other experiment settings", [str(change) for change in found])


def refusal(folder: RunFolder, what: str, differences: list[str]) -> ResumeError:
    lines = [f"{folder.path}: holds a run with {what}.", *(f"  {line}" for line in differences)]
    cure = "Undo that, pass --allow-changes to go on with it, or set another run.dir for a new run."
    return ResumeError("\n".join([*lines, cure]))


def _finished_summary(folder: RunFolder, job: Job) -> dict[str, Any] | None:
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


def _unfinished_run(job: Job) -> Path | None:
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


def _new_folder(job: Job) -> Path:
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
