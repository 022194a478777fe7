"""The config of each trial, and all that can be found wrong with a sweep without torch."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from framework.config.idle import refuse_idle_settings
from framework.config.load import config_loader, placing_faults
from framework.config.schema import Config
from framework.config.secrets import secrets_in
from framework.config.section import lookup
from framework.config.space import Point, Space
from framework.host.errors import InputError, SettingError
from framework.host.messages import safe_to_show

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
            if safe_to_show(text) != text and any(secrets_in(one.model_dump()) for one in self.checked):
                cure = "Give the secret as a setting of its own, or as ${env:NAME}."
                raise InputError(
                    f"argument {key}: its choices hold a secret, which the sweep would store. {cure}"
                )

    def _check_trials_compare(self) -> None:
        for config in self.checked:
            with placing_faults(config):
                refuse_idle_settings(config)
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
                with placing_faults(self.first):
                    raise SettingError(key, f"changes {what}, so trials would not compare. Give one value.")
