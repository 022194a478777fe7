"""A sweep's state, as sweep.json stores it."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from framework.config.edit import diff_settings, settings_of
from framework.data.fingerprint import fingerprint_differences
from framework.host.errors import InputError, ResumeError, newer_format_message
from framework.host.files import read_latest
from framework.report.run_files import SWEEP_RECORD, write_json
from framework.runs.provenance import record_environment
from framework.runs.run_dir import RUNS, RunFolder, changes_to, error_line
from framework.tools.sweep_plan import Plan, Point

_FORMAT = 2
NEW_FOLDER_HINT = "name another folder with --dir for a new sweep"
# In each run's folder.
LOG = "output.log"


class Goal(NamedTuple):
    """The metric that ranks the trials, and whether its "min" or "max" is best."""

    metric: str
    mode: str

    def cost(self, score: float) -> float:
        """The score, signed so that lower is better."""
        return score if self.mode == "min" else -score

    def __str__(self) -> str:
        return f"the {'lowest' if self.mode == 'min' else 'highest'} {self.metric}"


@dataclass
class Trial:
    number: int
    values: Point
    status: Literal["started", "finished", "diverged", "failed"] = "started"
    score: float | None = None
    error: str | None = None
    # What `crosstrain train` would have exited with.
    exit_status: int | None = None
    # With folds: the validation metrics of each that has ended, by its number.
    folds: dict[str, dict[str, float | None]] = field(default_factory=dict)

    def scores(self, metric: str) -> list[Any]:
        """Of a finished trial: each fold's score, or None where it is undefined."""
        return [self.folds[str(fold)].get(metric) for fold in range(len(self.folds))]


@dataclass
class Sweep:
    """A sweep's state. Its fields, and those of `Trial`, are stored by name in sweep.json."""

    method: str
    space: dict[str, str]
    goal: Goal
    # At the space's first point, since the config may not be valid without the varied values.
    settings: dict[str, Any]
    data: dict[str, Any]
    environment: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    path: Path = RUNS
    folds: int | None = None

    @classmethod
    def of(cls, plan: Plan, goal: Goal, data: dict[str, Any]) -> "Sweep":
        environment = {"source": record_environment(plan.first)["source"]}
        space, settings = plan.space.as_record(), settings_of(plan.first)
        return cls(plan.method, space, goal, settings, data, environment, folds=plan.folds)

    @classmethod
    def read(cls, path: Path) -> "Sweep | None":
        try:
            record = json.loads(read_latest(path / SWEEP_RECORD))
            if (version := record.pop("format")) <= _FORMAT:
                trials = [Trial(**trial) for trial in record["trials"]]
                return cls(**{**record, "goal": Goal(**record["goal"]), "trials": trials, "path": path})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"{path / SWEEP_RECORD}: can't be read ({error_line(error)})"
            raise ResumeError(f"{problem}. Restore it, or {NEW_FOLDER_HINT}.") from None
        raise ResumeError(f"{path / SWEEP_RECORD}: {newer_format_message(version, _FORMAT)}")

    def save(self) -> None:
        record = {"format": _FORMAT, **asdict(self), "goal": self.goal._asdict()}
        del record["path"]
        write_json(self.path / SWEEP_RECORD, record)

    def folders(self, trial: Trial) -> list[RunFolder]:
        """The trial's run, or one for each fold."""
        ends = [f"-fold{fold}" for fold in range(self.folds)] if self.folds else [""]
        # One level deeper than `train --resume` looks, so that it never picks up a trial.
        return [RunFolder(self.path / "trials" / f"{trial.number:03}{end}") for end in ends]

    def with_status(self, status: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == status]

    def ranked(self) -> list[Trial]:
        """The trials with a score, the best first. In a tie, the earlier one wins."""
        return sorted(self.with_status("finished"), key=lambda trial: self.goal.cost(trial.score or 0.0))

    def differences(self, now: "Sweep", plan: Plan) -> list[str]:
        """Why `now` is another sweep than this stored one, as lines. Empty if it can be resumed."""
        mine, theirs = (
            {"the method": one.method, "the folds": one.folds or "none", **one.space} for one in (self, now)
        )
        pairs = {key: (mine.get(key, "not varied"), theirs.get(key, "not varied")) for key in mine | theirs}
        if lines := [f"{key}: {old} before, {new} now" for key, (old, new) in pairs.items() if old != new]:
            return lines
        found = diff_settings(self.settings, now.settings)
        # A section's `args` in the file reach only the trials that keep its `name`, so check each trial.
        for trial in [] if found else self.trials:
            with suppress(InputError):
                found += changes_to(self.folders(trial)[0], plan.config(trial.values))
        if lines := list(dict.fromkeys(map(str, found))) or fingerprint_differences(self.data, now.data):
            return lines
        return [] if self.goal == now.goal else [f"the goal: {self.goal} before, {now.goal} now"]
