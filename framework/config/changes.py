"""How two runs' experiment settings differ."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from framework.config.components import BUILT_IN_CALLBACKS
from framework.config.schema import Config
from framework.config.secrets import as_variables, without_secrets
from framework.config.section import KeyPath, Section, dotted
from framework.config.values import shown

LENGTH = ("training.epochs", "training.max_steps")
_KEPT_UNDER_AUTO = "training.precision", "training.sync_batch_norm"
_NOT_SET = "not set"


class Change(NamedTuple):
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        before, now = (value if value is _NOT_SET else shown(value) for value in (self.before, self.now))
        return f"{self.key}: {before} before, {now} now"

    @property
    def lengthens(self) -> bool:
        return self.key in LENGTH and (self.now or math.inf) > (self.before or math.inf)


def stored_form(config: Config) -> dict[str, Any]:
    """Every setting, with a variable in place of each secret."""
    return dict(as_variables(config.model_dump(), config._origins.variables))


def settings_of(config: Config) -> dict[str, Any]:
    """The stored form, as strict JSON would give it back."""
    return dict(json.loads(json.dumps(stored_form(config), default=str), parse_constant=str))


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """Both are what `settings_of` gave. A setting that is newer than `before` had its default."""
    found = _in_section(Config, (), without_secrets(before), without_secrets(now))
    return [change for change in found if not _is_harmless(change)]


def _in_section(section: type[Section], path: KeyPath, before: Any, now: Any) -> Iterator[Change]:
    for name, field in section.model_fields.items():
        marks = field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
        if marks.get("x-setting") == "platform":
            continue
        old = before.get(name, {} if field.default_factory else field.default)
        inner, new = section.subsection(name), now[name]
        if inner and isinstance(old, dict) and isinstance(new, dict):
            yield from _in_section(inner, (*path, name), old, new)
        else:
            yield from _in_value((*path, name), old, new)


def _in_value(path: KeyPath, before: Any, now: Any) -> Iterator[Change]:
    if path == ("callbacks",):
        reporting = {one["name"] for one in (*before, *now) if not one.get("changes_result", True)}
        old, own = (_deciding(callbacks, {*BUILT_IN_CALLBACKS, *reporting}) for callbacks in (before, now))
        before, now = list(old.values()), list(own.values())
        if len(before) == len(now):
            before, now = dict(zip(own, before, strict=True)), own
    if isinstance(before, dict) and isinstance(now, dict):
        for name in {**before, **now}:
            yield from _in_value((*path, name), before.get(name, _NOT_SET), now.get(name, _NOT_SET))
    elif before != now:
        yield Change(dotted(path), before, now)


def _deciding(callbacks: list[dict[str, Any]], reporting: set[str]) -> dict[int, Any]:
    numbered = ((place, one) for place, one in enumerate(callbacks) if one["name"] not in reporting)
    return {place: {"name": one["name"], "args": one["args"]} for place, one in numbered}


def _is_harmless(change: Change) -> bool:
    key, before, now = change
    if key == "data.args.root" or (key in _KEPT_UNDER_AUTO and "auto" in (before, now)):
        return True
    if not (isinstance(before, str) and isinstance(now, str)):
        return False
    if key == "model.weights":
        # Every run has a checkpoints/best.pt.
        ends = zip(PureWindowsPath(before).parts[:-4:-1], PureWindowsPath(now).parts[:-4:-1], strict=False)
        return all(old == new for old, new in ends) and _has_moved(before, now)
    (old_file, _, old_name), (new_file, _, new_name) = before.rpartition(":"), now.rpartition(":")
    return old_file.endswith(".py") and old_name == new_name and _has_moved(old_file, new_file)


def _has_moved(before: str, now: str) -> bool:
    """The same file, seen from another folder or machine; not a second file of that name."""
    if PureWindowsPath(before).name.lower() != PureWindowsPath(now).name.lower():
        return False
    try:
        return os.path.samefile(before, now)  # noqa: PTH121
    except OSError:
        return True
