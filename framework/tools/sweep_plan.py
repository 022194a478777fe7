"""A sweep's search space, its trials' configs, and sweep.json."""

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
    dated_folder,
    error_line,
)

log = logging.getLogger("crosstrain")

# The value of each varied key, as it would be typed after `key=`.
Point = dict[str, str]
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Neither C:\data nor module:callable looks like this.
_MEANT_AS_RANGE = re.compile(rf"(log|float|int):[-+.\d].*|[A-Za-z_-]{{2,}}:{_NUMBER}:{_NUMBER}")
_RANGES = "log:LOW:HIGH, float:LOW:HIGH or int:LOW:HIGH"

MOST_TRIALS = 1000
MOST_FAULTS_SHOWN = 10
_MUST_STAY = {
    "training.monitor": "the metric",
    "training.monitor_mode": "the metric's direction",
    "data.val_fraction": "the validation set",
    "data.limit": "the validation set",
}
_SHOULD_STAY = {
    "seed": "Unless the source has its own validation set, each seed draws another",
    **dict.fromkeys(["data.source", "data.args", "data.root"], "It may change the validation set"),
}

FORMAT = 1
RECORD, LOG = SWEEP_RECORD, "output.log"
_ANOTHER = "name another folder with --dir for a new sweep"


class Goal(NamedTuple):
    metric: str
    mode: str

    def cost(self, score: float) -> float:
        """Lower is better."""
        return score if self.mode == "min" else -score

    def __str__(self) -> str:
        return f"the {'lowest' if self.mode == 'min' else 'highest'} {self.metric}"


@dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float

    def text(self, value: float) -> str:
        """Rounded to be read, though never to fewer than a thousand steps."""
        if self.kind == "int":
            return str(round(value))
        width = self.high - self.low
        digits = 3 - math.floor(math.log10(min(value, width) if self.kind == "log" else width))
        return repr(min(max(round(value, digits), self.low), self.high))

    def samples(self) -> list[str]:
        # The third is not whole, which a setting that counts would refuse.
        inside = [] if self.kind == "int" else [repr(self.low + (self.high - self.low) / math.pi)]
        return [self.text(self.low), self.text(self.high), *inside]

    def __str__(self) -> str:
        return ":".join([self.kind, *(repr(end).removesuffix(".0") for end in (self.low, self.high))])


class Space:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.axes: dict[str, list[str] | Range] = {}
        self._arguments = [(argument.partition("=")[0].strip(), argument) for argument in arguments]
        keys = [key for key, _ in self._arguments]
        for key, argument in self._arguments:
            # A secret is one value, whatever commas it holds.
            if not any(map(names_a_secret, key.split("."))) and (axis := _axis(argument)):
                if keys.count(key) > 1:
                    raise InputError(f"argument {argument}: {key} is given twice. Keep one.")
                self.axes[key] = axis
        if not self.axes:
            grid, search = "training.optimizer.lr=0.01,0.1", "training.optimizer.lr=log:1e-4:1e-1 --trials 20"
            raise InputError(
                f"No setting has several values. Give choices, as in {grid}, or a range: {search}"
            )

    def overrides(self, point: Point) -> list[str]:
        return [f"{key}={point[key]}" if key in point else argument for key, argument in self._arguments]

    @property
    def ranges(self) -> dict[str, Range]:
        return {key: axis for key, axis in self.axes.items() if isinstance(axis, Range)}

    @property
    def size(self) -> float:
        """How many different points it has."""
        if any(one.kind != "int" for one in self.ranges.values()):
            return math.inf
        return math.prod(len(a) if isinstance(a, list) else a.high - a.low + 1 for a in self.axes.values())

    def samples(self, key: str) -> list[str]:
        """Each choice, or the ends of a range and a value between them."""
        axis = self.axes[key]
        return axis.samples() if isinstance(axis, Range) else axis

    @property
    def first(self) -> Point:
        return {key: self.samples(key)[0] for key in self.axes}

    def grid(self) -> Iterator[Point]:
        return (dict(zip(self.axes, row, strict=True)) for row in product(*map(self.samples, self.axes)))

    def as_record(self) -> dict[str, str]:
        return {key: ",".join(a) if isinstance(a, list) else str(a) for key, a in self.axes.items()}


def _axis(argument: str) -> list[str] | Range | None:
    choices = _split(argument.partition("=")[2])
    if any(map(_MEANT_AS_RANGE.fullmatch, choices)):
        if len(choices) > 1:
            raise InputError(f"argument {argument}: mixes a range with choices. Give one or the other.")
        return _range(argument, choices[0])
    if len(choices) > 1 and not all(choices):
        cure = "Put no space after a comma, null for no value, and quotes around text that holds a comma."
        raise InputError(f"argument {argument}: has an empty choice. {cure}")
    return choices if len(choices) > 1 else None


def _split(text: str) -> list[str]:
    """As in an override, brackets and quotes count only in a value that starts with one."""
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


def _range(argument: str, text: str) -> Range:
    found = re.fullmatch(rf"(log|float|int):({_NUMBER}):({_NUMBER})", text)
    if not found:
        raise InputError(f"argument {argument}: is not a range. Write {_RANGES}, or put text in quotes.")
    kind, low, high = found[1], float(found[2]), float(found[3])
    if not 0 < high - low < math.inf:
        raise InputError(f"argument {argument}: must go from a lower number to a higher one. Mend its ends.")
    if kind == "log" and low <= 0:
        raise InputError(f"argument {argument}: a log range can't reach 0. Start above it, or use float:.")
    if kind == "int" and not (low.is_integer() and high.is_integer()):
        raise InputError(f"argument {argument}: an int range needs whole ends. Round them, or use float:.")
    return Range(kind, low, high)


class Plan:
    """With a number of `trials` it is a search, and otherwise a grid."""

    def __init__(self, file: str, arguments: Sequence[str], trials: int | None) -> None:
        self.space, self.method = Space(arguments), "grid" if trials is None else "search"
        self._check_size(trials)
        self.total = int(min(trials or MOST_TRIALS, self.space.size))
        # Read once, so that the file may be edited for another run while the sweep goes on.
        self._load = config_loader(file)
        self.first = self.config(self.space.first)
        points = [
            {**self.space.first, key: one} for key in self.space.axes for one in self.space.samples(key)
        ]
        # What was validated: a whole grid, or each value of a search with the first of the other keys.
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
        reasons = dict(_SHOULD_STAY)
        # A built-in classification is scored without its label smoothing.
        if metric == "val/loss" and any(one.task.name != "classification" for one in self.checked):
            reasons |= dict.fromkeys(["task.name", "task.args"], "It may change what val/loss means")
        end = "A better score may then not mean better settings."
        return [f"{key} varies. {reason}. {end}" for key, reason in reasons.items() if self.varies(key)]

    def _check_size(self, trials: int | None) -> None:
        if trials is not None:
            if not 0 < trials <= MOST_TRIALS:
                raise InputError(f"argument --trials {trials}: give a number from 1 to {MOST_TRIALS}.")
            if find_spec("optuna") is None:
                raise InputError("argument --trials: a search needs Optuna. Run: pip install optuna")
        elif self.space.ranges:
            key, one = next(iter(self.space.ranges.items()))
            cure = "Add --trials 20, say, or list the values for a grid."
            raise InputError(f"argument {key}={one}: a range needs a search. {cure}")
        elif self.space.size > MOST_TRIALS:
            cure = "Give fewer choices, or search among them with --trials."
            raise InputError(f"The grid has {self.space.size:,} points; {MOST_TRIALS:,} is the most. {cure}")

    def _configs(self, points: list[Point]) -> list[Config]:
        configs, faults = [], dict[str, None]()
        for point in points:
            try:
                configs.append(self.config(point))
            except InputError as error:
                faults |= dict.fromkeys(self._with_cure(line) for line in str(error).splitlines())
        if faults:
            raise InputError("\n".join(list(faults)[:MOST_FAULTS_SHOWN]))
        return configs

    def _with_cure(self, fault: str) -> str:
        is_of_range = any(fault.startswith(f"argument {key}=") for key in self.space.ranges)
        if not is_of_range:
            return fault
        return (
            f"{fault} {'Write int:LOW:HIGH, with' if 'whole' in fault else 'Give the range'} ends that fit."
        )

    def _check_choices_differ(self) -> None:
        for key, text in self.space.as_record().items():
            seen: dict[str, str] = {}
            for choice in self.space.samples(key):
                settings = repr(self.config({**self.space.first, key: choice}).model_dump())
                if settings in seen:
                    problem = f"{seen[settings]} and {choice} give the same settings"
                    cure = "Remove one of them, or the later argument that replaces both."
                    raise InputError(f"argument {key}={text}: {problem}. {cure}")
                seen[settings] = choice

    def _check_no_secret_varies(self) -> None:
        for key, text in self.space.as_record().items():
            if sanitize(text) != text and any(secrets_in(one.model_dump()) for one in self.checked):
                cure = "Give the secret as a setting of its own, or as ${env:NAME}."
                raise InputError(
                    f"argument {key}: its choices hold a secret, which the sweep would store. {cure}"
                )

    def _check_trials_compare(self) -> None:
        for config in self.checked:
            with locate_setting_errors(config):
                reject_unused_settings(config)
                if config.run.dir and config._origins.of(("run", "dir")).argument:
                    raise SettingError(
                        "run.dir", "is set for each trial. Name the sweep's folder with --dir."
                    )
                if config.data.overfit:
                    raise SettingError("data.overfit", "validates on training samples. Set it to false.")
                if config.run.nodes > 1:
                    raise SettingError("run.nodes", "must be 1: a sweep runs on one machine.")
        for key, what in _MUST_STAY.items():
            if self.varies(key):
                with locate_setting_errors(self.first):
                    raise SettingError(key, f"changes {what}, so trials would not compare. Give one value.")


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
        environment = {"source": record_environment(plan.first)["source"]}
        return cls(plan.method, plan.space.as_record(), goal, settings_of(plan.first), data, environment)

    @classmethod
    def read(cls, path: Path) -> "Sweep | None":
        try:
            record = json.loads(read_latest(path / RECORD))
            if (version := record.pop("format")) <= FORMAT:
                trials = [Trial(**trial) for trial in record["trials"]]
                return cls(**{**record, "goal": Goal(**record["goal"]), "trials": trials, "path": path})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"can't be read ({error_line(error)})"
            raise ResumeError(f"{path / RECORD}: {problem}. Restore it, or {_ANOTHER}.") from None
        raise ResumeError(f"{path / RECORD}: {newer_format_message(version, FORMAT)}")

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
        found = diff_settings(self.settings, now.settings)
        # The file's `args` reach only the trials that keep its name.
        for trial in [] if found else self.trials:
            with suppress(InputError):
                found += changes_to(self.folder(trial), plan.config(trial.values))
        lines = list(dict.fromkeys(map(str, found))) or fingerprint_differences(self.data, now.data)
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
        for line in environment_differences(sweep.environment, wanted.environment):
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


def propose(space: Space, sweep: Sweep) -> Point:
    """A point that no trial has had. The space must have one left."""
    import optuna

    shapes = {name: _distribution(axis) for name, axis in space.axes.items()}
    seed = derive_seed(sweep.settings["seed"], "sweep", len(sweep.trials)) % 2**32
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # The liar keeps it away from the trials that are running.
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True))
        study.add_trials([_as_optunas(trial, sweep, space, shapes) for trial in sweep.trials])
        point = _ask(study, space, shapes)
    # Training a point again would only repeat its score.
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    while any(trial.values == point for trial in sweep.trials):
        point = _ask(study, space, shapes)
    return point


def _distribution(axis: list[str] | Range) -> Any:
    import optuna

    kinds = optuna.distributions
    if isinstance(axis, list):
        return kinds.CategoricalDistribution(axis)
    if axis.kind == "int":
        return kinds.IntDistribution(int(axis.low), int(axis.high))
    return kinds.FloatDistribution(axis.low, axis.high, log=axis.kind == "log")


def _as_optunas(trial: Trial, sweep: Sweep, space: Space, shapes: dict[str, Any]) -> Any:
    import optuna

    numbers = {
        name: (int if a.kind == "int" else float)(trial.values[name]) for name, a in space.ranges.items()
    }
    outcome: dict[str, Any] = {"state": optuna.trial.TrialState.RUNNING}
    if trial.status != "started":
        # The worst of values, not Optuna's FAIL, which it would learn nothing from.
        outcome = {"value": math.inf if trial.score is None else sweep.goal.cost(trial.score)}
    return optuna.trial.create_trial(params={**trial.values, **numbers}, distributions=shapes, **outcome)


def _ask(study: Any, space: Space, shapes: dict[str, Any]) -> Point:
    values, ranges = study.ask(shapes).params, space.ranges
    return {name: ranges[name].text(values[name]) if name in ranges else values[name] for name in shapes}
