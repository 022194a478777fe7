"""A run's JSON files: writing them, and reading them for a report, without secrets. It imports no torch."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.config.edit import settings_of
from framework.config.fields import lookup
from framework.config.schema import Config, names_a_callable
from framework.config.secrets import is_secret, names_a_secret, replace_secrets, secrets_in
from framework.host.errors import HIDDEN, RunError, newer_format_message
from framework.host.files import (
    latest_version,
    read_latest,
    remove_all_versions,
    remove_file,
    restore_usual_name,
    retry_if_locked,
    why_unreadable,
    write_failure,
    write_latest,
)

if TYPE_CHECKING:
    from framework.engine.callbacks import Event

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
RECORD = "run.json"
SCORES = "scores.json"
# The sample batch and the worst predictions that the report shows.
EXHIBITS = "exhibits.json"
REPORT = "report.html"
SWEEP_RECORD = "sweep.json"
LOCK = ".lock"
# The format of metrics.jsonl and summary.json, and the newest of any of these files that can be read.
_FORMAT = 1

# Every report starts like this, which tells it from a user's file of the same name.
REPORT_START = '<!doctype html>\n<html lang="en"><head><meta name="generator" content="Crosstrain">'
# What a row of scores.json stands for, by task.
CLASS_NOUNS = {"classification": "class", "multilabel": "label", "regression": "target"}

# Group 1 of each is hidden. They match more than config/secrets.py does, whose output must still be usable.
_CREDENTIALS = (
    # A URL's user and password, which may contain an @ or a slash. So host:80/@scope counts as one too.
    re.compile(r"://([^\s/:]*:\S*|[^\s/]*)@"),
    # A URL's whole query, which may be a signature. An escaped quote stays, to keep JSON valid.
    re.compile(r"""://[^\s?]{1,2000}\?((?:\\[^\s"]|\\(?!")|[^\s"'\\])+)"""),
    # A field of a connection string.
    re.compile(r"""(?i)[?&;][\w-]*(?:password|pwd|token|secret|signature)=((?:[^\s"'<>&\\]|\\[^"])+)"""),
)

# (step, value) pairs. None stands for NaN or Inf.
Curve = list[tuple[int, float | None]]


class MetricsFile:
    """Callback that appends a line per logged step. With no timings in it, equal runs write equal files."""

    def __init__(self, logged_step: int) -> None:
        self._logged_step = logged_step
        self._path = Path()
        # The whole file is kept in memory: while another program locks it, it can't be read either.
        self._lines: list[bytes] = []

    def on_start(self, event: "Event") -> None:
        """On a resume, drop the test scores and the steps after the checkpoint: they are logged again."""
        self._path = event.run.dir / METRICS
        kept = [line for line in self._read_lines() if line["step"] <= self._logged_step]
        untested = ({name: line[name] for name in line if not name.startswith("test/")} for line in kept)
        self._lines = list(map(_encode_line, untested))
        self._rewrite()

    def on_log(self, event: "Event") -> None:
        line = {"format": _FORMAT, "step": event.step, "epoch": event.epoch, **event.metrics}
        if event.step == self._logged_step:
            # The test scores join the last step's line.
            if self._lines and json.loads(self._lines[-1])["step"] == event.step:
                line = {**json.loads(self._lines.pop()), **line}
            self._lines.append(_encode_line(line))
            self._rewrite()
            return
        self._logged_step = event.step
        self._lines.append(_encode_line(line))
        try:
            with retry_if_locked(lambda: latest_version(self._path).open("ab")) as file:
                file.write(self._lines[-1])
        except PermissionError:
            self._rewrite()
        except OSError as error:
            raise write_failure(self._path, error) from None

    def on_end(self, event: "Event") -> None:
        restore_usual_name(event.run.dir / METRICS)

    def sync(self) -> None:
        """Flush the file to disk."""
        with suppress(OSError), latest_version(self._path).open("ab") as file:
            os.fsync(file.fileno())

    def _read_lines(self) -> list[dict[str, Any]]:
        try:
            content = read_latest(self._path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise RunError(f"{self._path}: {why_unreadable(error)}") from None
        lines = []
        for text in content.splitlines():
            # A kill or a full disk may have cut a line short.
            with suppress(ValueError, LookupError, TypeError):
                if isinstance((line := json.loads(text))["step"], int):
                    lines.append(line)
        return lines

    def _rewrite(self) -> None:
        write_latest(self._path, b"".join(self._lines))


def write_summary(folder: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    return write_json(folder / SUMMARY, {"format": _FORMAT, **summary})


def read_summary(folder: Path) -> dict[str, Any]:
    """summary.json as it is: it may be missing, or from an earlier start. `StoredRun` handles both."""
    return dict(json.loads(read_latest(folder / SUMMARY)))


def write_json(path: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """Write `content` atomically, and return it as it would be read back."""
    text = json.dumps(_nan_to_none(content), indent=2, default=str)
    write_latest(path, text.encode() + b"\n")
    return dict(json.loads(text))


def _encode_line(line: Mapping[str, Any]) -> bytes:
    return json.dumps(_nan_to_none(line)).encode() + b"\n"


def _nan_to_none(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {name: _nan_to_none(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class StoredRun:
    """What a run's folder holds. A missing or damaged file gives a note, never an exception."""

    def __init__(self, folder: Path, name: str, hide_test: bool) -> None:
        self.name, self._folder = name, folder
        self.splits = ("train", "val") if hide_test else ("train", "val", "test")
        # Warnings about missing or damaged files.
        self.notes: list[str] = []
        record = self._read_json(RECORD, is_expected=True)
        self.settings = section(record, "settings")
        starts = record.get("starts")
        self.starts = [section(one) for one in starts] if isinstance(starts, list) else []
        self.summary = self._read_if_current(SUMMARY)
        self.exhibits = self._read_if_current(EXHIBITS)
        self.status = str(self.summary.get("status", "not ended"))
        # Only built-in tasks write scores.json. Under a user's task, a file of that name is the user's.
        self.has_own_task = names_a_callable(lookup(self.settings, ("task", "name")))
        self.scores = self._read_json(SCORES) if self.status == "finished" and not self.has_own_task else {}
        self.curves = self._read_curves()

        # A run that has not ended has no summary, so its latest logged values stand in.
        latest = {name: curve[-1][1] for name, curve in self.curves.items() if name != "train/lr"}
        metrics = section(self.summary, "metrics") or latest
        self.metrics = {name: value for name, value in metrics.items() if self._is_shown(name)}
        self.steps = self.summary.get("steps") or max((one[-1][0] for one in self.curves.values()), default=0)
        self.platform = section(self.summary, "platform") or section(self.starts, -1, "platform")
        # The latest recorded environment. A start records one only if it has changed.
        self.environment = next(filter(None, (section(one, "environment") for one in self.starts[::-1])), {})

    @property
    def error(self) -> str:
        """The error that ended the run, without any secret setting that it quotes."""
        text = str(self.summary.get("error") or "")
        secrets = [value for key, value in flatten_settings(self.settings) if _is_secret_setting(key, value)]
        for secret in map(str, [*secrets, *secrets_in(self.settings).values()]):
            if len(secret) > 3:
                text = text.replace(secret, HIDDEN)
        return redact(text)

    def _is_shown(self, metric: str) -> bool:
        is_hidden = metric.startswith("test/") and "test" not in self.splits
        return "/" in metric and not is_hidden and not metric.endswith("/count")

    def _read_bytes(self, name: str, is_expected: bool = False) -> bytes | None:
        try:
            return read_latest(self._folder / name)
        except (FileNotFoundError, NotADirectoryError):
            if is_expected:
                self.notes.append(f"{name} is missing.")
        except OSError as error:
            self.notes.append(f"{name} {why_unreadable(error)}")
        return None

    def _read_json(self, name: str, is_expected: bool = False) -> dict[str, Any]:
        if (content := self._read_bytes(name, is_expected)) is None:
            return {}
        try:
            if (found := json.loads(content))["format"] <= _FORMAT:
                return dict(found)
            self.notes.append(f"{name} {newer_format_message(found['format'], _FORMAT)}")
        except (ValueError, LookupError, TypeError, RecursionError):
            self.notes.append(f"{name} is damaged, so its content is left out.")
        return {}

    def _read_if_current(self, name: str) -> dict[str, Any]:
        """Ignore a file from an earlier start, which stays if it was locked when the run resumed."""
        found = self._read_json(name)
        return found if not self.starts or found.get("starts") == len(self.starts) else {}

    def _read_curves(self) -> dict[str, Curve]:
        curves: dict[str, Curve] = defaultdict(list)
        content, damaged = self._read_bytes(METRICS, is_expected=bool(self.summary.get("steps"))) or b"", 0
        # What follows the last line break is still being written, or was cut short by a kill.
        for text in content.decode(errors="replace").split("\n")[:-1]:
            try:
                line = json.loads(text)
                step = int(line.pop("step"))
                if line.pop("format") > _FORMAT:
                    raise ValueError
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                damaged += 1
                continue
            for name, value in line.items():
                curves[name].append((step, value if is_number(value) else None))
        if damaged:
            self.notes.append(f"{METRICS} has {damaged:,} damaged or too new line(s), which are left out.")
        return {name: curve for name, curve in curves.items() if self._is_shown(name)}


def read_runs(folders: Sequence[Path], hide_test: bool) -> list[StoredRun]:
    """Read each distinct folder, and name it by the shortest end of its path that is unique."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))

    def name(path: Path) -> str:
        others = [other.parts for other in paths if other != path]
        ends = (path.parts[-length:] for length in range(1, len(path.parts) + 1))
        return Path(*next(end for end in ends if all(end != one[-len(end) :] for one in others))).as_posix()

    return [StoredRun(path, name(path), hide_test) for path in paths]


def is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (RECORD, SUMMARY, METRICS))  # noqa: PTH110


def enclosing_sweep(run: Path) -> Path | None:
    """The folder of the sweep that made this run, if one did."""
    return next((one for one in run.parents[:3] if os.path.isfile(one / SWEEP_RECORD)), None)  # noqa: PTH113


def is_users_report(path: Path) -> bool:
    """Whether `path` exists, and is not a report that Crosstrain wrote."""
    try:
        with path.open("rb") as file:
            return file.read(len(REPORT_START)) != REPORT_START.encode()
    except OSError:
        return os.path.lexists(path)


def discard_report(folder: Path) -> bool:
    """Delete a run's report and its exhibits, but never a user's file. Return whether they are gone."""
    is_gone = is_users_report(folder / REPORT) or remove_file(folder / REPORT)
    return remove_all_versions(folder / EXHIBITS) and is_gone


def section(data: Any, *names: str | int) -> dict[str, Any]:
    """The nested dict under these keys, or an empty one if it is missing or no dict."""
    found = lookup(data, names)
    return found if isinstance(found, dict) else {}


def is_number(value: Any) -> bool:
    """Whether `value` is a finite int or float, and not a bool."""
    return type(value) in (int, float) and abs(value) < math.inf


def weakest_classes(scores: Mapping[str, Any], count: int) -> list[str]:
    """The `count` classes with the lowest F1 (for regression, R2) in one split of scores.json."""
    classes, key = scores["classes"], "r2" if scores["task"] == "regression" else "f1"
    scored = [name for name in classes if classes[name][key] is not None]
    return sorted(scored, key=lambda name: classes[name][key])[:count]


def confused_pairs(confusion: Mapping[str, Mapping[str, int]]) -> list[tuple[str, str]]:
    """The (true, predicted) pairs off the confusion matrix's diagonal, the most frequent first."""
    pairs = [(true, predicted) for true, row in confusion.items() for predicted in row if predicted != true]
    return sorted(pairs, key=lambda pair: -confusion[pair[0]][pair[1]])


# Settings and secrets


def shown_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten settings for display. Secrets are hidden here too, as older releases stored them as typed."""
    return {
        key: HIDDEN if _is_secret_setting(key, value) else _shown_value(value)
        for key, value in flatten_settings(settings)
        if key not in ("format", "run.dir")
    }


@cache
def default_settings() -> dict[str, Any]:
    return shown_settings(settings_of(Config()))


def all_settings(run: StoredRun) -> dict[str, Any]:
    """The run's settings, with the defaults of those that were added after it was made."""
    own = shown_settings(run.settings)
    return own | {key: one for key, one in default_settings().items() if key not in own and one is not None}


def differing_keys(values: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all of these. A missing key counts as None."""
    keys = dict.fromkeys(key for each in values for key in each)
    return [key for key in keys if any(each.get(key) != values[0].get(key) for each in values)]


def flatten_settings(settings: Mapping[Any, Any], split_lists: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield each setting under its dotted key. With `split_lists`, nested lists give callbacks.0.name."""
    for name, value in settings.items():
        if split_lists and isinstance(value, list) and any(isinstance(one, Mapping | list) for one in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from ((f"{name}.{key}", leaf) for key, leaf in flatten_settings(value, split_lists))
        else:
            yield str(name), value


def redact(text: str) -> str:
    """Replace the logins and queries of URLs, and the passwords of connection strings, with ***."""
    # Matches may overlap, so all are found before any is replaced.
    matches = (match for pattern in _CREDENTIALS for match in pattern.finditer(text))
    hidden = {index for match in matches for index in range(*match.span(1))}
    if not hidden:
        return text
    pieces = groupby(range(len(text)), hidden.__contains__)
    result = "".join(HIDDEN if hides else "".join(text[i] for i in piece) for hides, piece in pieces)
    # A password with a ? in it can keep the real query from matching the first time.
    return result if result == text else redact(result)


def _is_secret_setting(key: str, value: Any) -> bool:
    *parents, name = key.split(".")
    return is_secret(name, value) or any(map(names_a_secret, parents))


def _shown_value(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(list(map(_shown_value, value)), ensure_ascii=False)
    return replace_secrets(redact(value), lambda *_: HIDDEN) if isinstance(value, str) else value
