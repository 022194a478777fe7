"""Reads a run folder's logs and settings for a report. It imports no torch."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from framework.config.secrets import is_secret, names_a_secret
from framework.host.errors import HIDDEN, newer_format_message
from framework.host.files import read_latest, remove_all_versions, remove_file, why_unreadable

# A password may itself hold an @ or a slash.
_LOGIN = re.compile(r"://(?:[^\s/:]*:(?!\d+/|[/\\])\S*|[^\s/]*)@")
_QUERY = re.compile(r"(://[^\s?]{1,2000}\?)[^\s\"']+")

REPORT, EXHIBITS = "report.html", "exhibits.json"
OPENING = '<!doctype html>\n<html lang="en"><head><meta name="generator" content="Crosstrain">'

FORMAT = 1
# The modules that write these import torch.
RECORD, SUMMARY, METRICS, SCORES = "run.json", "summary.json", "metrics.jsonl", "scores.json"
SWEEP_RECORD = "sweep.json"
# Steps and values. None stands for a value that was not finite.
Curve = list[tuple[int, float | None]]


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def without_logins(text: str) -> str:
    """A URL loses its user and password, and its query, which may be a signature."""
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(f"://{HIDDEN}@", text)) if "://" in text else text


def shown_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each value is a number, a flag, None or text."""
    leaves = ((key, value) for key, value in _leaves("", settings) if key not in ("format", "run.dir"))
    return {key: HIDDEN if _is_secret(key, value) else _plain(value) for key, value in leaves}


def without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    """An error may quote a setting."""
    for key, value in _leaves("", settings):
        if _is_secret(key, value) and len(str(value)) > 3:
            text = text.replace(str(value), HIDDEN)
    return text


def _is_secret(key: str, value: Any) -> bool:
    *above, own = key.split(".")
    return is_secret(own, value) or any(map(names_a_secret, above))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps([_plain(one) if isinstance(one, str) else one for one in value], ensure_ascii=False)
    return without_logins(value) if isinstance(value, str) else value


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(one, Mapping | list) for one in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}" if key else str(name), inner)
    else:
        yield key, value


def is_someone_elses(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(OPENING)) != OPENING.encode()
    except OSError:
        return os.path.lexists(path)


def discard_report(folder: Path) -> bool:
    """Whether ours are gone."""
    is_gone = is_someone_elses(folder / REPORT) or remove_file(folder / REPORT)
    return remove_all_versions(folder / EXHIBITS) and is_gone


def is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (RECORD, SUMMARY, METRICS))  # noqa: PTH110


def section(holder: Any, *names: str) -> dict[str, Any]:
    """The mapping under these names, or an empty one."""
    for name in names:
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder if isinstance(holder, dict) else {}


class StoredRun:
    def __init__(self, folder: Path, name: str, hide_test: bool) -> None:
        self.name, self._folder = name, folder
        self.splits = ("train", "val") if hide_test else ("train", "val", "test")
        self._hidden = ("test/",) if hide_test else ()
        self.notes: list[str] = []
        record = self._json(RECORD, is_expected=True)
        self.settings = section(record, "settings")
        starts = record.get("starts")
        self.starts = [section(one) for one in starts] if isinstance(starts, list) else []
        self.summary = self._of_latest_start(SUMMARY)
        self.exhibits = self._of_latest_start(EXHIBITS)
        self.status = str(self.summary.get("status", "not ended"))
        # Under a user's task, a file of that name is the user's.
        self.has_own_task = ":" in str(section(self.settings, "task").get("name"))
        self.scores = self._json(SCORES) if self.status == "finished" and not self.has_own_task else {}
        self.curves = self._curves()

    @property
    def metrics(self) -> dict[str, Any]:
        """The final ones, or else the latest."""
        latest = {name: curve[-1][1] for name, curve in self.curves.items() if name != "train/lr"}
        given = section(self.summary, "metrics") or latest
        return {name: value for name, value in given.items() if self._is_shown(name)}

    @property
    def steps(self) -> Any:
        return self.summary.get("steps") or max((one[-1][0] for one in self.curves.values()), default=0)

    @property
    def platform(self) -> dict[str, Any]:
        return section(self.summary, "platform") or section(self.starts and self.starts[-1], "platform")

    @property
    def environment(self) -> dict[str, Any]:
        """A start records it only if it has changed."""
        return next(filter(None, (section(start, "environment") for start in self.starts[::-1])), {})

    def _is_shown(self, metric: str) -> bool:
        return "/" in metric and not metric.startswith(self._hidden) and not metric.endswith("/count")

    def _bytes(self, name: str, is_expected: bool = False) -> bytes | None:
        try:
            return read_latest(self._folder / name)
        except (FileNotFoundError, NotADirectoryError):
            self.notes += [f"{name} is missing."] * is_expected
        except OSError as error:
            self.notes.append(f"{name} {why_unreadable(error)}")
        return None

    def _json(self, name: str, is_expected: bool = False) -> dict[str, Any]:
        if (content := self._bytes(name, is_expected)) is None:
            return {}
        try:
            if (found := json.loads(content))["format"] <= FORMAT:
                return dict(found)
            self.notes.append(f"{name} {newer_format_message(found['format'], FORMAT)}")
        except (ValueError, LookupError, TypeError, RecursionError):
            self.notes.append(f"{name} is damaged, so what it holds is left out.")
        return {}

    def _of_latest_start(self, name: str) -> dict[str, Any]:
        """A file that was held when the run resumed is still there."""
        found = self._json(name)
        return found if not self.starts or found.get("starts") == len(self.starts) else {}

    def _curves(self) -> dict[str, Curve]:
        curves: dict[str, Curve] = defaultdict(list)
        content, damaged = self._bytes(METRICS, is_expected=bool(self.summary.get("steps"))) or b"", 0
        # What follows the last line break is still being written, or was cut short by a kill.
        for text in content.decode(errors="replace").split("\n")[:-1]:
            try:
                line = json.loads(text)
                step = int(line.pop("step"))
                if line.pop("format") > FORMAT:
                    raise ValueError
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                damaged += 1
                continue
            for name, value in line.items():
                curves[name].append((step, value if is_number(value) else None))
        if damaged:
            self.notes.append(f"{METRICS} has {damaged:,} damaged or too new line(s), which are left out.")
        return {name: curve for name, curve in curves.items() if self._is_shown(name)}


def read_runs(folders: Sequence[Path], hide_test: bool) -> list[StoredRun]:
    """Each once, named by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))

    def name(path: Path) -> str:
        others = [other.parts for other in paths if other != path]
        ends = (path.parts[-length:] for length in range(1, len(path.parts) + 1))
        return Path(*next(end for end in ends if all(end != one[-len(end) :] for one in others))).as_posix()

    return [StoredRun(path, name(path), hide_test) for path in paths]
