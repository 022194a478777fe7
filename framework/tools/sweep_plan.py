"""What a sweep tries (`Space` and `Plan`), its record in sweep.json (`Sweep`), and the Optuna search."""

import json
import logging
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

from framework.config.edit import diff_settings, settings_of
from framework.config.fields import lookup
from framework.config.load import config_loader, locate_setting_errors, reject_unused_settings
from framework.config.schema import Config
from framework.config.secrets import names_a_secret, secrets_in
from framework.data.fingerprint import fingerprint_differences
from framework.host.errors import InputError, ResumeError, SettingError, newer_format_message, sanitize
from framework.host.files import local_path, read_latest, try_lock, why_unwritable
from framework.loader.rng import derive_seed
from framework.report.json_logs import write_json
from framework.report.run_files import SWEEP_RECORD
from framework.runs.provenance import environment_differences, record_environment
from framework.runs.run_dir import (
    LOCK,
    RUNS,
    SECONDS_FOR_LOCK,
    RunFolder,
    changes_to,
    error_line,
    new_dated_folder,
)

log = logging.getLogger("crosstrain")

# In each trial's folder.
LOG = "output.log"
_FORMAT = 1
_MAX_TRIALS, _MAX_ERRORS_SHOWN = 1000, 10
_NEW_FOLDER_HINT = "name another folder with --dir for a new sweep"

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# It matches a mistyped range too, but neither C:\data nor module:callable.
_LOOKS_LIKE_RANGE = re.compile(rf"(log|float|int):[-+.\d].*|[A-Za-z_-]{{2,}}:{_NUMBER}:{_NUMBER}")

# Varying one of these is refused, as it changes what the trials are compared on.
_MUST_NOT_VARY = {
    "training.monitor": "the metric",
    "training.monitor_mode": "the metric's direction",
    "data.val_fraction": "the validation set",
    "data.limit": "the validation set",
}
# Varying one of these gives a warning.
_SHOULD_NOT_VARY = {
    "seed": "Unless the source has its own validation set, each seed draws another",
    **dict.fromkeys(["data.source", "data.args", "data.root"], "It may change the validation set"),
}

# The value of each varied key, as it would be typed after `key=`.
Point = dict[str, str]


class Goal(NamedTuple):
    """The metric that ranks the trials, and whether its "min" or "max" is best."""

    metric: str
    mode: str

    def cost(self, score: float) -> float:
        """The score, signed so that lower is better."""
        return score if self.mode == "min" else -score

    def __str__(self) -> str:
        return f"the {'lowest' if self.mode == 'min' else 'highest'} {self.metric}"


@dataclass(frozen=True)
class Range:
    """The values of one key, from log:LOW:HIGH, float:LOW:HIGH or int:LOW:HIGH."""

    kind: str
    low: float
    high: float

    def text(self, value: float) -> str:
        """Round a value for readability, but keep at least a thousand steps in the range."""
        if self.kind == "int":
            return str(round(value))
        width = self.high - self.low
        digits = 3 - math.floor(math.log10(min(value, width) if self.kind == "log" else width))
        return repr(min(max(round(value, digits), self.low), self.high))

    def examples(self) -> list[str]:
        # The inner value is not whole, so that a setting which needs an int refuses the range now.
        inside = [] if self.kind == "int" else [repr(self.low + (self.high - self.low) / math.pi)]
        return [self.text(self.low), self.text(self.high), *inside]

    def __str__(self) -> str:
        return ":".join([self.kind, *(repr(end).removesuffix(".0") for end in (self.low, self.high))])


class Space:
    """The command's overrides. Those with several choices or a range are its axes."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.axes: dict[str, list[str] | Range] = {}
        self._arguments = [(argument.partition("=")[0].strip(), argument) for argument in arguments]
        keys = [key for key, _ in self._arguments]
        for key, argument in self._arguments:
            # A secret is one value, whatever commas it holds.
            if not any(map(names_a_secret, key.split("."))) and (axis := _parse_axis(argument)):
                if keys.count(key) > 1:
                    raise InputError(f"argument {argument}: {key} is given twice. Keep one.")
                self.axes[key] = axis
        if not self.axes:
            grid, search = "training.optimizer.lr=0.01,0.1", "training.optimizer.lr=log:1e-4:1e-1 --trials 20"
            hint = f"Give choices, as in {grid}, or a range: {search}"
            raise InputError(f"No setting has several values. {hint}")

    def overrides(self, point: Point) -> list[str]:
        return [f"{key}={point[key]}" if key in point else argument for key, argument in self._arguments]

    @property
    def ranges(self) -> dict[str, Range]:
        return {key: axis for key, axis in self.axes.items() if isinstance(axis, Range)}

    @property
    def size(self) -> float:
        """The number of distinct points."""
        if any(one.kind != "int" for one in self.ranges.values()):
            return math.inf
        return math.prod(len(a) if isinstance(a, list) else a.high - a.low + 1 for a in self.axes.values())

    def examples(self, key: str) -> list[str]:
        """Values to validate: each choice, or a range's ends and a value between them."""
        axis = self.axes[key]
        return axis.examples() if isinstance(axis, Range) else axis

    @property
    def first(self) -> Point:
        return {key: self.examples(key)[0] for key in self.axes}

    def grid(self) -> Iterator[Point]:
        return (dict(zip(self.axes, row, strict=True)) for row in product(*map(self.examples, self.axes)))

    def as_record(self) -> dict[str, str]:
        return {key: ",".join(a) if isinstance(a, list) else str(a) for key, a in self.axes.items()}


def _parse_axis(argument: str) -> list[str] | Range | None:
    """The choices or the range in `key=value`, or None if it is a plain override."""
    choices = _split_choices(argument.partition("=")[2])
    if any(map(_LOOKS_LIKE_RANGE.fullmatch, choices)):
        if len(choices) > 1:
            raise InputError(f"argument {argument}: mixes a range with choices. Give one or the other.")
        return _parse_range(argument, choices[0])
    if len(choices) > 1 and not all(choices):
        hint = "Put no space after a comma, null for no value, and quotes around text that holds a comma."
        raise InputError(f"argument {argument}: has an empty choice. {hint}")
    return choices if len(choices) > 1 else None


def _split_choices(text: str) -> list[str]:
    """Split at commas. As in an override, brackets and quotes count only in a value that starts with one."""
    choices, depth, quote = [""], 0, ""
    for character in text:
        so_far = choices[-1].strip()
        if quote:
            is_escaped = quote == '"' and (len(so_far) - len(so_far.rstrip("\\"))) % 2
            quote = "" if character == quote and not is_escaped else quote
        elif character == "," and not depth:
            choices.append("")
            continue
        # YAML writes a single quote inside single quotes twice.
        elif character in "'\"" and (not so_far or (so_far[0] in "[{'" and so_far[-1] in "[{,:'")):
            quote = character
        elif depth or not so_far:
            depth = max(0, depth + (character in "[{") - (character in "]}"))
        choices[-1] += character
    return [choice.strip() for choice in choices]


def _parse_range(argument: str, text: str) -> Range:
    found = re.fullmatch(rf"(log|float|int):({_NUMBER}):({_NUMBER})", text)
    if not found:
        hint = "Write log:LOW:HIGH, float:LOW:HIGH or int:LOW:HIGH, or put text in quotes."
        raise InputError(f"argument {argument}: is not a range. {hint}")
    kind, low, high = found[1], float(found[2]), float(found[3])
    if not 0 < high - low < math.inf:
        raise InputError(f"argument {argument}: must go from a lower number to a higher one. Fix its ends.")
    if kind == "log" and low <= 0:
        raise InputError(f"argument {argument}: a log range can't reach 0. Start above it, or use float:.")
    if kind == "int" and not (low.is_integer() and high.is_integer()):
        raise InputError(f"argument {argument}: an int range needs whole ends. Round them, or use float:.")
    return Range(kind, low, high)


class Plan:
    """A config file and a space, validated. With a number of `trials` it is a search, or else a grid."""

    def __init__(self, file: str, arguments: Sequence[str], trials: int | None) -> None:
        self.space, self.method = Space(arguments), "grid" if trials is None else "search"
        self._check_size(trials)
        self.total = int(min(trials or _MAX_TRIALS, self.space.size))
        # Read once, so that the file may be edited for another run while the sweep goes on.
        self._load = config_loader(file)
        self.first = self.config(self.space.first)
        # A grid is validated whole; a search by each key's examples, with the other keys at their first.
        space = self.space
        points = [{**space.first, key: one} for key in space.axes for one in space.examples(key)]
        self.checked = self._configs(list(self.space.grid()) if trials is None else points)
        self._settings = [config.model_dump() for config in self.checked]
        self._check_choices_differ()
        self._check_no_secret_varies()
        self._check_trials_compare()

    def config(self, point: Point) -> Config:
        config = self._load(self.space.overrides(point))
        config._origins.varied.update(self.space.axes)
        return config

    def varies(self, key: str) -> bool:
        values: list[Any] = [lookup(settings, tuple(key.split("."))) for settings in self._settings]
        return any(value != values[0] for value in values)

    def cautions(self, metric: str) -> list[str]:
        """Warnings about varied keys that may make the trials' scores incomparable."""
        reasons = dict(_SHOULD_NOT_VARY)
        # A built-in classification is scored without its label smoothing.
        if metric == "val/loss" and any(one.task.name != "classification" for one in self.checked):
            reasons |= dict.fromkeys(["task.name", "task.args"], "It may change what val/loss means")
        end = "A better score may then not mean better settings."
        return [f"{key} varies. {reason}. {end}" for key, reason in reasons.items() if self.varies(key)]

    def _check_size(self, trials: int | None) -> None:
        if trials is not None:
            if not 0 < trials <= _MAX_TRIALS:
                raise InputError(f"argument --trials {trials}: give a number from 1 to {_MAX_TRIALS}.")
            if find_spec("optuna") is None:
                raise InputError("argument --trials: a search needs Optuna. Run: pip install optuna")
        elif self.space.ranges:
            key, one = next(iter(self.space.ranges.items()))
            hint = "Add --trials 20, say, or list the values for a grid."
            raise InputError(f"argument {key}={one}: a range needs a search. {hint}")
        elif self.space.size > _MAX_TRIALS:
            hint = "Give fewer choices, or search among them with --trials."
            raise InputError(f"The grid has {self.space.size:,} points; {_MAX_TRIALS:,} is the most. {hint}")

    def _configs(self, points: list[Point]) -> list[Config]:
        configs, errors = [], dict[str, None]()
        for point in points:
            try:
                configs.append(self.config(point))
            except InputError as error:
                errors |= dict.fromkeys(self._with_range_hint(line) for line in str(error).splitlines())
        if errors:
            raise InputError("\n".join(list(errors)[:_MAX_ERRORS_SHOWN]))
        return configs

    def _with_range_hint(self, error: str) -> str:
        if not any(error.startswith(f"argument {key}=") for key in self.space.ranges):
            return error
        hint = "Write int:LOW:HIGH, with" if "whole" in error else "Give the range"
        return f"{error} {hint} ends that fit."

    def _check_choices_differ(self) -> None:
        for key, text in self.space.as_record().items():
            seen: dict[str, str] = {}
            for choice in self.space.examples(key):
                settings = repr(self.config({**self.space.first, key: choice}).model_dump())
                if settings in seen:
                    problem = f"{seen[settings]} and {choice} give the same settings"
                    hint = "Remove one of them, or the later argument that replaces both."
                    raise InputError(f"argument {key}={text}: {problem}. {hint}")
                seen[settings] = choice

    def _check_no_secret_varies(self) -> None:
        for key, text in self.space.as_record().items():
            if sanitize(text) != text and any(secrets_in(one.model_dump()) for one in self.checked):
                problem = "its choices hold a secret, which the sweep would store"
                hint = "Give the secret as a setting of its own, or as ${env:NAME}."
                raise InputError(f"argument {key}: {problem}. {hint}")

    def _check_trials_compare(self) -> None:
        for config in self.checked:
            with locate_setting_errors(config):
                reject_unused_settings(config)
                if config.run.dir and config._origins.of(("run", "dir")).argument:
                    hint = "Name the sweep's folder with --dir."
                    raise SettingError("run.dir", f"is set for each trial. {hint}")
                if config.data.overfit:
                    raise SettingError("data.overfit", "validates on training samples. Set it to false.")
                if config.run.nodes > 1:
                    raise SettingError("run.nodes", "must be 1: a sweep runs on one machine.")
        for key, what in _MUST_NOT_VARY.items():
            if self.varies(key):
                with locate_setting_errors(self.first):
                    raise SettingError(key, f"changes {what}, so trials would not compare. Give one value.")


# sweep.json, and the sweep's folder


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

    @classmethod
    def of(cls, plan: Plan, goal: Goal, data: dict[str, Any]) -> "Sweep":
        environment = {"source": record_environment(plan.first)["source"]}
        return cls(plan.method, plan.space.as_record(), goal, settings_of(plan.first), data, environment)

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
            raise ResumeError(f"{problem}. Restore it, or {_NEW_FOLDER_HINT}.") from None
        raise ResumeError(f"{path / SWEEP_RECORD}: {newer_format_message(version, _FORMAT)}")

    def save(self) -> None:
        record = {"format": _FORMAT, **asdict(self), "goal": self.goal._asdict()}
        del record["path"]
        write_json(self.path / SWEEP_RECORD, record)

    def folder(self, trial: Trial) -> RunFolder:
        # One level deeper than `train --resume` looks, so that it never picks up a trial.
        return RunFolder(self.path / "trials" / f"{trial.number:03}")

    def with_status(self, status: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == status]

    def ranked(self) -> list[Trial]:
        """The trials with a score, the best first. In a tie, the earlier one wins."""
        return sorted(self.with_status("finished"), key=lambda trial: self.goal.cost(trial.score or 0.0))

    def differences(self, now: "Sweep", plan: Plan) -> list[str]:
        """Why `now` is another sweep than this stored one, as lines. Empty if it can be resumed."""
        mine, theirs = ({"the method": one.method, **one.space} for one in (self, now))
        pairs = {key: (mine.get(key, "not varied"), theirs.get(key, "not varied")) for key in mine | theirs}
        if lines := [f"{key}: {old} before, {new} now" for key, (old, new) in pairs.items() if old != new]:
            return lines
        found = diff_settings(self.settings, now.settings)
        # A section's `args` in the file reach only the trials that keep its `name`, so check each trial.
        for trial in [] if found else self.trials:
            with suppress(InputError):
                found += changes_to(self.folder(trial), plan.config(trial.values))
        if lines := list(dict.fromkeys(map(str, found))) or fingerprint_differences(self.data, now.data):
            return lines
        return [] if self.goal == now.goal else [f"the goal: {self.goal} before, {now.goal} now"]


@contextmanager
def open_sweep(wanted: Sweep, plan: Plan, named: str | None) -> Iterator[Sweep]:
    """Lock the sweep's folder, and yield the sweep stored there, or else `wanted` as a new one."""
    path = local_path(named) if named else _matching_folder(wanted, plan) or _new_folder(plan)
    _require_writable(path)
    holds_others = any(not file.name.startswith(".") for file in path.iterdir())
    if not Sweep.read(path) and (holds_others or path.resolve() == RUNS.resolve()):
        raise InputError(f"argument --dir {path}: is for other things than a sweep. Name a new folder.")
    with try_lock(path / LOCK, SECONDS_FOR_LOCK) as is_ours:
        if not is_ours:
            raise ResumeError(f"{path}: another sweep is running there. Stop it, or {_NEW_FOLDER_HINT}.")
        if (sweep := Sweep.read(path)) is None:
            sweep, wanted.path = wanted, path
            sweep.save()
        elif found := sweep.differences(wanted, plan):
            lines = [f"{path}: holds another sweep.", *(f"  {line}" for line in found)]
            raise ResumeError("\n".join([*lines, f"Undo that, or {_NEW_FOLDER_HINT}."]))
        for line in environment_differences(sweep.environment, wanted.environment):
            log.warning("Since the sweep began: %s. Its finished trials keep their scores.", line)
        yield sweep


def _matching_folder(wanted: Sweep, plan: Plan) -> Path | None:
    """The newest folder in runs/ that holds this same sweep."""
    unfinished = None
    for file in sorted(RUNS.glob(f"*/{SWEEP_RECORD}"), key=lambda file: -file.stat().st_mtime):
        try:
            sweep = Sweep.read(file.parent)
        except ResumeError as error:
            log.warning("%s", error)
            continue
        if sweep and not (found := sweep.differences(wanted, plan)):
            return sweep.path
        if sweep and sweep.with_status("started"):
            unfinished = unfinished or f"{sweep.path} differs ({found[0]})"
    if unfinished:
        log.warning("Starting a new sweep: the unfinished %s.", unfinished)
    return None


def _new_folder(plan: Plan) -> Path:
    _require_writable(RUNS)
    source = re.sub(r"[^\w-]+", "_", plan.first.data.source.rpartition(":")[2])[:40]
    return new_dated_folder("sweep", source)


def _require_writable(folder: Path) -> None:
    if reason := why_unwritable(folder):
        raise InputError(f"{folder}: can't be written ({reason}). Let this user write there, or set --dir.")


# The search. Optuna is optional, and so imported on use.


def propose(space: Space, sweep: Sweep) -> Point:
    """Ask Optuna for a point that no trial has had. The space must have one left."""
    import optuna

    distributions = {name: _distribution(axis) for name, axis in space.axes.items()}
    seed = derive_seed(sweep.settings["seed"], "sweep", len(sweep.trials)) % 2**32
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # constant_liar keeps it away from the points of the trials that are still running.
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True))
        study.add_trials([_optuna_trial(trial, sweep, space, distributions) for trial in sweep.trials])
        point = _ask(study, space, distributions)
    # Training a point again would only repeat its score.
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    while any(trial.values == point for trial in sweep.trials):
        point = _ask(study, space, distributions)
    return point


def _distribution(axis: list[str] | Range) -> Any:
    import optuna

    kinds = optuna.distributions
    if isinstance(axis, list):
        return kinds.CategoricalDistribution(axis)
    if axis.kind == "int":
        return kinds.IntDistribution(int(axis.low), int(axis.high))
    return kinds.FloatDistribution(axis.low, axis.high, log=axis.kind == "log")


def _optuna_trial(trial: Trial, sweep: Sweep, space: Space, distributions: dict[str, Any]) -> Any:
    import optuna

    params: dict[str, Any] = dict(trial.values)
    for name, axis in space.ranges.items():
        params[name] = int(params[name]) if axis.kind == "int" else float(params[name])
    outcome: dict[str, Any] = {"state": optuna.trial.TrialState.RUNNING}
    if trial.status != "started":
        # A trial with no score gets the worst value: Optuna would learn nothing from its own FAIL.
        outcome = {"value": math.inf if trial.score is None else sweep.goal.cost(trial.score)}
    return optuna.trial.create_trial(params=params, distributions=distributions, **outcome)


def _ask(study: Any, space: Space, distributions: dict[str, Any]) -> Point:
    values, ranges = study.ask(distributions).params, space.ranges
    return {
        name: ranges[name].text(values[name]) if name in ranges else values[name] for name in distributions
    }
