"""metrics.jsonl and summary.json, in strict JSON."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.engine.events import Event
from framework.host.files import write_atomically, write_failure

FORMAT = 1
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"


class MetricsFile:
    """One line for each logged step. It holds no timings, so equal runs write equal files."""

    def __init__(self, logged_step: int) -> None:
        self._logged_step = logged_step
        self._path = Path()

    def on_start(self, event: Event) -> None:
        """What came after the checkpoint is about to be logged again."""
        self._path = event.run.dir / METRICS
        kept = [line for line in self._lines() if line["step"] <= self._logged_step]
        self._write([{name: line[name] for name in line if not name.startswith("test/")} for line in kept])

    def on_log(self, event: Event) -> None:
        line = {"format": FORMAT, "step": event.step, "epoch": event.epoch, **event.metrics}
        if event.step == self._logged_step:
            # The test scores join the last step's line.
            lines = self._lines()
            last = lines.pop() if lines and lines[-1]["step"] == event.step else {}
            self._write([*lines, {**last, **line}])
            return
        self._logged_step = event.step
        try:
            with self._path.open("ab") as file:
                file.write(_encoded(line))
        except OSError as error:
            raise write_failure(self._path, error) from None

    def sync(self) -> None:
        with suppress(OSError), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _lines(self) -> list[dict[str, Any]]:
        lines = []
        for text in self._path.read_bytes().splitlines() if self._path.exists() else ():
            # A kill or a full disk may have cut one short.
            with suppress(ValueError, LookupError, TypeError):
                if isinstance((line := json.loads(text))["step"], int):
                    lines.append(line)
        return lines

    def _write(self, lines: list[dict[str, Any]]) -> None:
        with write_atomically(self._path) as file:
            file.writelines(map(_encoded, lines))


def _encoded(line: Mapping[str, Any]) -> bytes:
    return json.dumps(_strict(line)).encode() + b"\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps(_strict(content), indent=2, default=str).encode() + b"\n")


def write_summary(folder: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the summary as a reader of the file will find it."""
    write_json(folder / SUMMARY, {"format": FORMAT, **summary})
    return read_summary(folder)


def read_summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / SUMMARY).read_bytes()))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {name: _strict(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
