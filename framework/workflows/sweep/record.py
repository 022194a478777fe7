"""A sweep's folder: sweep.json, which is all that a resume needs, and a run folder for each trial."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from framework.config.changes import changes, settings_of
from framework.config.space import Point
from framework.data import fingerprint
from framework.host import successors
from framework.host.errors import InputError, ResumeError, too_new
from framework.host.files import local_path, why_unwritable
from framework.host.locks import try_lock
from framework.report.html.stored import SWEEP_RECORD
from framework.report.json_files import write_json
from framework.workflows import provenance
from framework.workflows.claim import RUNS, SECONDS_FOR_LOCK, changes_to, dated_folder
from framework.workflows.run_folder import LOCK, RunFolder, error_line
from framework.workflows.sweep.goal import Goal
from framework.workflows.sweep.plan import Plan

FORMAT = 1
RECORD, LOG = SWEEP_RECORD, "output.log"
_ANOTHER = "name another folder with --dir for a new sweep"
log = logging.getLogger("crosstrain")


@dataclass
class Trial:
    number: int
    values: Point
    status: Literal["started", "finished", "diverged", "failed"] = "started"
    score: float | None = None
    error: str | None = None
    # What `crosstrain train` would have exited with.
    exit_status: int | None = None


@dataclass
class Sweep:
    method: str
    space: dict[str, str]
    goal: Goal
    # Those of the space's first point, since the config may not be valid with no point at all.
    settings: dict[str, Any]
    data: dict[str, Any]
    environment: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    path: Path = RUNS

    @classmethod
    def of(cls, plan: Plan, goal: Goal, data: dict[str, Any]) -> "Sweep":
        environment = {"source": provenance.survey(plan.first)["source"]}
        return cls(plan.method, plan.space.as_record(), goal, settings_of(plan.first), data, environment)

    @classmethod
    def read(cls, path: Path) -> "Sweep | None":
        try:
            record = json.loads(successors.read(path / RECORD))
            if (version := record.pop("format")) <= FORMAT:
                trials = [Trial(**trial) for trial in record["trials"]]
                return cls(**{**record, "goal": Goal(**record["goal"]), "trials": trials, "path": path})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"can't be read ({error_line(error)})"
            raise ResumeError(f"{path / RECORD}: {problem}. Restore it, or {_ANOTHER}.") from None
        raise ResumeError(f"{path / RECORD}: {too_new(version, FORMAT)}")

    def save(self) -> None:
        record = {"format": FORMAT, **asdict(self), "goal": self.goal._asdict()}
        del record["path"]
        write_json(self.path / RECORD, record)

    def folder(self, trial: Trial) -> RunFolder:
        # One level further down than `train --resume` looks.
        return RunFolder(self.path / "trials" / f"{trial.number:03}")

    def having(self, status: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == status]

    def ranked(self) -> list[Trial]:
        """Those with a score, the best first. Of equals, the earlier one."""
        return sorted(self.having("finished"), key=lambda trial: self.goal.cost(trial.score or 0.0))

    def differences(self, now: "Sweep", plan: Plan) -> list[str]:
        mine, theirs = ({"the method": one.method, **one.space} for one in (self, now))
        pairs = {key: (mine.get(key, "not varied"), theirs.get(key, "not varied")) for key in mine | theirs}
        if lines := [f"{key}: {old} before, {new} now" for key, (old, new) in pairs.items() if old != new]:
            return lines
        found = changes(self.settings, now.settings)
        # The file's `args` reach only the trials that keep its name.
        for trial in [] if found else self.trials:
            with suppress(InputError):
                found += changes_to(self.folder(trial), plan.config(trial.values))
        lines = list(dict.fromkeys(map(str, found))) or fingerprint.differences(self.data, now.data)
        return lines or [f"the goal: {self.goal} before, {now.goal} now"] * (self.goal != now.goal)


@contextmanager
def claimed(wanted: Sweep, plan: Plan, named: str | None) -> Iterator[Sweep]:
    """The sweep that its folder holds, or else `wanted`, locked against other sweeps."""
    path = local_path(named) if named else _earlier_folder(wanted, plan) or _new_folder(plan)
    _require_writable(path)
    holds_others = any(not file.name.startswith(".") for file in path.iterdir())
    if not Sweep.read(path) and (holds_others or path.resolve() == RUNS.resolve()):
        raise InputError(f"argument --dir {path}: is for other things than a sweep. Name a new folder.")
    with try_lock(path / LOCK, SECONDS_FOR_LOCK) as is_ours:
        if not is_ours:
            raise ResumeError(f"{path}: another sweep is running there. Stop it, or {_ANOTHER}.")
        if (sweep := Sweep.read(path)) is None:
            sweep, wanted.path = wanted, path
            sweep.save()
        elif found := sweep.differences(wanted, plan):
            lines = [f"{path}: holds another sweep.", *(f"  {line}" for line in found)]
            raise ResumeError("\n".join([*lines, f"Undo that, or {_ANOTHER}."]))
        for line in provenance.differences(sweep.environment, wanted.environment):
            log.warning("Since the sweep began: %s. Its finished trials keep their scores.", line)
        yield sweep


def _earlier_folder(wanted: Sweep, plan: Plan) -> Path | None:
    unfinished = None
    for file in sorted(RUNS.glob(f"*/{RECORD}"), key=lambda file: -file.stat().st_mtime):
        try:
            sweep = Sweep.read(file.parent)
        except ResumeError as error:
            log.warning("%s", error)
            continue
        if sweep and not (found := sweep.differences(wanted, plan)):
            return sweep.path
        if sweep and sweep.having("started"):
            unfinished = unfinished or f"{sweep.path} differs ({found[0]})"
    if unfinished:
        log.warning("Starting a new sweep: the unfinished %s.", unfinished)
    return None


def _new_folder(plan: Plan) -> Path:
    _require_writable(RUNS)
    source = re.sub(r"[^\w-]+", "_", plan.first.data.source.rpartition(":")[2])[:40]
    return dated_folder("sweep", source)


def _require_writable(folder: Path) -> None:
    if reason := why_unwritable(folder):
        raise InputError(f"{folder}: can't be written ({reason}). Let this user write there, or set --dir.")
