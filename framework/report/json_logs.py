"""Writes metrics.jsonl and summary.json, in strict JSON."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.engine.callbacks import Event
from framework.host.errors import RunError
from framework.host.files import (
    latest_version,
    read_latest,
    restore_usual_name,
    retry_if_locked,
    why_unreadable,
    write_failure,
    write_latest,
)

FORMAT = 1
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"


class MetricsFile:
    """One line for each logged step. It holds no timings, so equal runs write equal files."""

    def __init__(self, logged_step: int) -> None:
        self._logged_step = logged_step
        self._path = Path()
        # All that the file should hold: a program that locks it keeps us from reading it too.
        self._lines: list[bytes] = []

    def on_start(self, event: Event) -> None:
        """What came after the checkpoint is about to be logged again."""
        self._path = event.run.dir / METRICS
        kept = [line for line in self._stored() if line["step"] <= self._logged_step]
        untested = ({name: line[name] for name in line if not name.startswith("test/")} for line in kept)
        self._lines = list(map(_encoded, untested))
        self._rewrite()

    def on_log(self, event: Event) -> None:
        line = {"format": FORMAT, "step": event.step, "epoch": event.epoch, **event.metrics}
        if event.step == self._logged_step:
            # The test scores join the last step's line.
            if self._lines and json.loads(self._lines[-1])["step"] == event.step:
                line = {**json.loads(self._lines.pop()), **line}
            self._lines.append(_encoded(line))
            self._rewrite()
            return
        self._logged_step = event.step
        self._lines.append(_encoded(line))
        try:
            with retry_if_locked(lambda: latest_version(self._path).open("ab")) as file:
                file.write(self._lines[-1])
        except PermissionError:
            self._rewrite()
        except OSError as error:
            raise write_failure(self._path, error) from None

    def on_end(self, event: Event) -> None:
        restore_usual_name(event.run.dir / METRICS)

    def sync(self) -> None:
        with suppress(OSError), latest_version(self._path).open("ab") as file:
            os.fsync(file.fileno())

    def _stored(self) -> list[dict[str, Any]]:
        try:
            content = read_latest(self._path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise RunError(f"{self._path}: {why_unreadable(error)}") from None
        lines = []
        for text in content.splitlines():
            # A kill or a full disk may have cut one short.
            with suppress(ValueError, LookupError, TypeError):
                if isinstance((line := json.loads(text))["step"], int):
                    lines.append(line)
        return lines

    def _rewrite(self) -> None:
        write_latest(self._path, b"".join(self._lines))


def _encoded(line: Mapping[str, Any]) -> bytes:
    return json.dumps(_strict(line)).encode() + b"\n"


def write_json(path: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the content as a reader of the file will find it."""
    text = json.dumps(_strict(content), indent=2, default=str)
    write_latest(path, text.encode() + b"\n")
    return dict(json.loads(text))


def write_summary(folder: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    return write_json(folder / SUMMARY, {"format": FORMAT, **summary})


def read_summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads(read_latest(folder / SUMMARY)))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {name: _strict(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
