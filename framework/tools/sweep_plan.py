"""The parts of a sweep that start without torch: what it tries, and the process that trains its trials.

`Plan` reports a mistake at once. `trial_main` sets up its signals before the slow import.
"""

import gc
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from framework.config.fields import lookup
from framework.config.load import config_loader, locate_setting_errors, reject_unused_settings
from framework.config.schema import Config
from framework.config.secrets import names_a_secret, secrets_in
from framework.host.errors import InputError, Interrupted, RunError, SettingError, describe_error, sanitize
from framework.host.processes import (
    JOB,
    LEAVE,
    OUTCOME,
    POLL_INTERVAL,
    STOP,
    Mailbox,
    StopSignals,
    die_with_parent,
    is_alive,
    leave_console_keys_to_parent,
    signal_main_thread,
)
from framework.host.system import lasting_imports

_MAX_TRIALS, _MAX_ERRORS_SHOWN = 1000, 10

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# It matches a mistyped range too, but neither C:\data nor module:callable.
_LOOKS_LIKE_RANGE = re.compile(rf"(log|float|int):[-+.\d].*|[A-Za-z_-]{{2,}}:{_NUMBER}:{_NUMBER}")

# Varying one of these is refused, as it changes what the trials are compared on.
_MUST_NOT_VARY = {
    "training.monitor": "the metric",
    "training.monitor_mode": "the metric's direction",
    **dict.fromkeys(["data.val_fraction", "data.limit", "data.folds", "data.fold"], "the validation set"),
}
# Varying one of these gives a warning.
_SHOULD_NOT_VARY = {
    "seed": "Unless the source has its own validation set, each seed draws another",
    **dict.fromkeys(["data.source", "data.args", "data.root"], "It may change the validation set"),
    "data.test_fraction": "With groups or folds, it changes the validation set",
}

# The value of each varied key, as it would be typed after `key=`.
Point = dict[str, str]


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
            # A secret or a regular expression is one value, whatever commas it holds.
            is_one_value = key == "data.group" or any(map(names_a_secret, key.split(".")))
            if not is_one_value and (axis := _parse_axis(argument)):
                if keys.count(key) > 1:
                    raise InputError(f"argument {argument}: {key} is given twice. Keep one.")
                self.axes[key] = axis
        self.ranges = {key: axis for key, axis in self.axes.items() if isinstance(axis, Range)}
        # The values to validate: each choice, or a range's ends and a value between them.
        self.examples = {key: a.examples() if isinstance(a, Range) else a for key, a in self.axes.items()}
        self.first: Point = {key: values[0] for key, values in self.examples.items()}

    def overrides(self, point: Point) -> list[str]:
        return [f"{key}={point[key]}" if key in point else argument for key, argument in self._arguments]

    @property
    def size(self) -> float:
        """The number of distinct points."""
        if any(one.kind != "int" for one in self.ranges.values()):
            return math.inf
        return math.prod(len(a) if isinstance(a, list) else a.high - a.low + 1 for a in self.axes.values())

    def grid(self) -> Iterator[Point]:
        return (dict(zip(self.axes, row, strict=True)) for row in product(*self.examples.values()))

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

    def __init__(
        self, file: str, arguments: Sequence[str], trials: int | None, folds: int | None = None
    ) -> None:
        given = {argument.partition("=")[0].strip(): argument for argument in arguments}
        if folds and (clash := given.get("data.folds") or given.get("data.fold")):
            raise InputError(f"argument {clash}: --folds sets that for each run. Remove one of the two.")
        self.space = space = Space([*arguments, *([f"data.folds={folds}", "data.fold=0"] if folds else [])])
        self.method = "grid" if trials is None else "search"
        self._check_size(trials)
        self.total = int(min(trials or _MAX_TRIALS, self.space.size))
        # Read once, so that the file may be edited for another run while the sweep goes on.
        self._load = config_loader(file)
        # The number of runs of each trial, if it is cross-validated. An argument may pick out one fold.
        self.folds = None if "data.fold" in given else self._load(space.overrides(space.first)).data.folds
        if not space.axes and (trials or not self.folds):
            grid, search = "training.optimizer.lr=0.01,0.1", "training.optimizer.lr=log:1e-4:1e-1 --trials 20"
            hint = f"Give choices, as in {grid}, or a range: {search}. To cross-validate, give only --folds 5"
            raise InputError(f"No setting has several values. {hint}.")
        # What `task.name: auto` stands for, by the data's settings, so that each table is read once.
        self._tasks: dict[str, str] = {}
        self.first = self.config(self.space.first)
        # A grid is validated whole; a search by each key's examples, with the other keys at their first.
        points = [{**space.first, key: one} for key in space.axes for one in space.examples[key]]
        self.checked = self._configs(list(space.grid()) if trials is None else points)
        self._settings = [config.model_dump() for config in self.checked]
        self._check_choices_differ()
        self._check_no_secret_varies()
        self._check_trials_compare()

    def config(self, point: Point, fold: int = 0) -> Config:
        config = self._load([*self.space.overrides(point), *([f"data.fold={fold}"] if self.folds else [])])
        config._origins.varied.update(self.space.axes)
        if config.task.name == "auto":
            from framework.runs.auto_task import with_task

            data = config.data.model_dump_json(include={"source", "root", "args", "label_kind"})
            config = with_task(config, self._tasks.get(data))
            self._tasks[data] = config.task.name
        return config

    def varies(self, key: str) -> bool:
        values: list[Any] = [lookup(settings, tuple(key.split("."))) for settings in self._settings]
        return any(value != values[0] for value in values)

    def warnings(self, metric: str) -> list[str]:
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
            for choice in self.space.examples[key]:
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
                    hint = "To train every fold, pass --folds." if key == "data.fold" else "Give one value."
                    raise SettingError(key, f"changes {what}, so trials would not compare. {hint}")


# The process that trains trials, one after another


class TrialResult(NamedTuple):
    exit_status: int
    error: str | None = None


def trial_main(folder: str, parent: str) -> None:
    """Train each job that the sweep posts to the mailbox in `folder`. `parent` is the sweep's process id."""
    die_with_parent()
    leave_console_keys_to_parent()
    mailbox = Mailbox(Path(folder))
    try:
        with StopSignals():
            threading.Thread(
                target=_watch_parent, args=[psutil.Process(int(parent)), mailbox], daemon=True
            ).start()
            _serve(mailbox)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.number)


def _serve(mailbox: Mailbox) -> None:
    with lasting_imports():
        for name in "torch._dynamo", "framework.runs.rank":
            import_module(name)
    number = 1
    while not (mailbox.has(LEAVE) or mailbox.has(STOP)):
        if mailbox.has(f"{JOB}.{number}"):
            mailbox.post(f"{OUTCOME}.{number}", _train(mailbox, number))
            # A run has reference cycles, which would keep its model and data in memory during the next.
            gc.collect()
            number += 1
        time.sleep(POLL_INTERVAL / 5)


def _train(mailbox: Mailbox, number: int) -> TrialResult:
    # On use, so that torch is first imported under `lasting_imports`, with the signals handled.
    from framework.runs.train import train

    config, log = mailbox.read(f"{JOB}.{number}")
    # Redirect the file descriptors, so that workers, ranks and native code write to the log too.
    with Path(log).open("ab") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    try:
        train(config)
    # A user's file may call sys.exit.
    except (Exception, SystemExit) as error:
        print(describe_error(error), file=sys.stderr)
        line = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        return TrialResult(2 if isinstance(error, InputError) else 1, sanitize(line))
    return TrialResult(0)


def _watch_parent(parent: psutil.Process, mailbox: Mailbox) -> None:
    """Turn the sweep's STOP into a SIGTERM, and exit if the sweep dies.

    Windows can't signal a single process, and only Linux ends a child with its parent.
    """
    has_signalled = False
    while is_alive(parent):
        if not has_signalled and mailbox.has(STOP):
            has_signalled = True
            signal_main_thread(signal.SIGTERM)
        time.sleep(POLL_INTERVAL)
    os._exit(1)
