"""Writes metrics.jsonl and summary.json, in strict JSON. It imports no torch."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from framework.engine.callbacks import Event

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
_FORMAT = 1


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
